"""`Context.report`: every view of a compile."""

import json
import os
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from qcompiler.files import save
from qcompiler.kinds import PAGE, TRACE
from qcompiler.report import overview
from qcompiler.report.analysis import Analysis
from qcompiler.report.figures import Figures
from qcompiler.report.findings import Findings, find
from qcompiler.report.graph import GraphPicture
from qcompiler.report.markup import card
from qcompiler.report.origin import Origin, Remembered, stages_of
from qcompiler.report.page import Plot, report_page
from qcompiler.report.records import Records
from qcompiler.report.repairs import Offers
from qcompiler.report.story import Story
from qcompiler.report.summary import summaries, summarize
from qcompiler.report.trace import trace_of
from qcompiler.runtime.manifest import Manifest

if TYPE_CHECKING:
    from networkx import DiGraph

    from qcompiler.report.ir import IR

_MOST_BRIEF_FINDINGS = 4


class Report:
    """Views of the main subgraph, or of a signature. Each draws itself in a notebook."""

    def __init__(
        self, manifest: Manifest, summary: Figures, origin: Origin | None, is_alone: bool = False
    ) -> None:
        self._manifest, self.summary, self._origin = manifest, summary, origin
        self._analysis = Analysis(manifest, summary)
        self._is_alone = is_alone or len(manifest.graphs) == 1
        if origin and not self._is_alone:
            self._origin = Remembered(origin)

    def only(self, signature: str) -> "Report":
        """Return the report on one signature."""
        return Report(self._manifest, summarize(self._manifest, signature), self._origin, True)

    @property
    def signatures(self) -> "dict[str | None, Report]":
        """This report first, and then that on each other signature that it covers."""
        return {self.summary.signature: self} | self._others

    @cached_property
    def _others(self) -> "dict[str | None, Report]":
        others = [] if self._is_alone else [*summaries(self._manifest).items()][1:]
        return {key: Report(self._manifest, own, self._origin, True) for key, own in others}

    def __repr__(self) -> str:
        return f"<Report on {self.summary.model} for {self.summary.target}>"

    def _repr_html_(self) -> str:
        summary, first = self.summary, self._first_findings[:_MOST_BRIEF_FINDINGS]
        return card(
            overview.brief(summary),
            overview.time_split(self._analysis),
            overview.notes(summary),
            Findings(first)._html(brief=True),
        )

    @cached_property
    def findings(self) -> Findings:
        """What to change. The model is compiled again with each remedy."""
        return find(self._analysis, self._origin)

    @cached_property
    def _first_findings(self) -> Findings:
        """Merely showing a context must not set off the slow trials."""
        return find(self._analysis, self._origin, thorough=False)

    @property
    def nodes(self) -> Records:
        """A record for each source node, with its share of the critical path by kind."""
        return self._analysis.records()

    @cached_property
    def ir(self) -> "IR":
        """The IR after each pass. The first use compiles the model again; a blob has none."""
        from qcompiler.report.ir import IR, stage_of

        keep = partial(stage_of, subgraph=self._analysis.graph.index)
        return IR(stages_of(self._origin, self._manifest, keep).values())

    def story(self, node: int) -> Story:
        return Story(self._analysis, node)

    def graph(self) -> GraphPicture:
        return GraphPicture(self._analysis)

    def to_networkx(self) -> "DiGraph[int]":
        """Return the source graph. Each node has its record of `nodes` as attributes, and each
        edge the names of its `tensors` and their `bytes`."""
        graph = self._analysis.dataflow.copy()
        graph.add_nodes_from((record["node"], record) for record in self.nodes)
        return graph

    def timeline(self) -> Plot:
        """Plot what each unit does, and the critical path."""
        from qcompiler.report import plots

        return Plot("timeline", plots.timeline(self._analysis))

    def tcm(self) -> Plot:
        """Plot TCM as addresses over time."""
        from qcompiler.report import plots

        return Plot("TCM", plots.tcm(self._analysis))

    def roofline(self) -> Plot:
        from qcompiler.report import plots

        return Plot("roofline", plots.roofline(self._analysis))

    def save(self, path: str | os.PathLike[str], *, ir: bool = True) -> None:
        """Write every view of every signature into one HTML file that needs no network."""
        stages: dict[str, Any] | str = "A blob holds none: report on the model."
        if self._origin and not ir:
            stages = "It was left out of this page, as --no-ir or ir=False asked."
        elif self._origin:
            from qcompiler.report.ir import lines_of, packed

            stages = packed(
                stages_of(self._origin, self._manifest, lambda _, module: lines_of(module))
            )
        views = [
            (own._analysis, own.findings, Offers(self._origin, own.summary))
            for own in self.signatures.values()
        ]
        save(path, PAGE, [report_page(views, stages).encode()])

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the timelines as Chrome trace JSON, for Perfetto."""
        trace = trace_of([report._analysis for report in self.signatures.values()])
        save(path, TRACE, [json.dumps(trace).encode()])
