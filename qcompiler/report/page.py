"""Pages that need no network: a whole report, or one view for a notebook."""

import base64
import gzip
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from qcompiler.report import overview
from qcompiler.report.analysis import Analysis
from qcompiler.report.costliest import costliest
from qcompiler.report.findings import Findings
from qcompiler.report.graph import GraphPicture
from qcompiler.report.markup import Html, asset, frame, joined, tag
from qcompiler.report.repairs import Offers
from qcompiler.report.story import Story
from qcompiler.version import __version__

_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval' blob:; "
    "style-src 'unsafe-inline'; img-src data:"
)
_SECTIONS = {
    "Findings": (
        "What to change",
        "Each saving is that of a compile with the change, so they do not add up.",
    ),
    "Optimize": (
        "What optimize would change",
        "Compiled, but not yet proven: the command does that.",
    ),
    "Timeline": ("Timeline", "Each unit's tasks, in alternate shades. Drag to zoom."),
    "TCM": ("TCM", "Each box is a buffer, from its first write to its last read."),
    "Graph": ("Graph", "The nodes in order, each with its time or its reason to fall back."),
    "Roofline": (
        "Roofline",
        "A node on the slope is held back by DDR; one far under a flat line, by padding "
        "or by work other than products.",
    ),
    "Nodes": ("Nodes", "Cycles are each node's share of the critical path. A heading sorts."),
    "IR": ("IR", "The program after each pass."),
}
"""Each one's title and hint, by its name in the menu."""


class Plot:
    """A picture that draws itself in a notebook. `figure` is Bokeh's, and may be changed."""

    def __init__(self, name: str, figure: Any) -> None:
        self._name, self.figure = name, figure

    def __repr__(self) -> str:
        return f"<Plot of the {self._name}>"

    def _repr_html_(self) -> str:
        from qcompiler.report import canvas

        data = {"plots": canvas.serialized({"plot": self.figure})}
        body = tag("div", id="plot")
        return frame(document(self._name, body, data, canvas.library()), self.figure.height + 8)


def ir_page(ir: Mapping[str, Any]) -> str:
    return document("IR", tag("div.ir", id="ir"), {"ir": ir})


def report_page(
    signatures: Sequence[tuple[Analysis, Findings, Offers]], ir: Mapping[str, Any] | str
) -> str:
    """`ir` is the stages, or why there are none."""
    from qcompiler.report import canvas

    first = signatures[0][0]
    keys = [analysis.summary.signature for analysis, _, _ in signatures]
    own = [_signature(*views, keys, ir) for views in signatures]
    links = (tag("a", name, href=f"#{name}") for name in _SECTIONS)
    body = joined(
        tag("header", overview.heading(first.summary), tag("nav", links)),
        # A lone signature is never drawn again, so it is stored once.
        tag("div.columns", own[0]["body"] if own[1:] else own[0].pop("body"), id="signature"),
        tag("footer", " · ".join(_settings(first))),
    )
    data = {"signatures": own, "ir": None if isinstance(ir, str) else ir}
    title = f"{first.summary.model} on {first.summary.target}"
    return document(title, tag("div.report", body), data, canvas.library())


def _signature(
    analysis: Analysis,
    findings: Findings,
    offers: Offers,
    keys: Sequence[str | None],
    ir: Mapping[str, Any] | str,
) -> dict[str, Any]:
    """Return all that the page needs to show one signature."""
    from qcompiler.report import canvas

    summary, graph, figures = analysis.summary, analysis.graph, _figures(analysis)
    box = tag("input", type="search", placeholder="Search names, ops, shapes", aria_label="Search")
    views = {
        "Findings": findings._html(),
        "Optimize": offers.html(),
        **{name: tag("div", id=f"{name}-plot") for name in figures},
        "Graph": GraphPicture(analysis)._html(),
        "Nodes": joined(tag("div.search", box, tag("output")), analysis.records()._html()),
        "IR": tag("p", ir) if isinstance(ir, str) else tag("div.ir", id="ir"),
    }
    sections = [
        tag("section", tag("h2", title), tag("p.hint", hint), views[name], id=name)
        for name, (title, hint) in _SECTIONS.items()
        if name in views
    ]
    head = tag(
        "section",
        overview.verdict(summary, offers.next_step()),
        overview.signatures(summary, keys),
        overview.figures(summary),
        overview.time_split(analysis),
        overview.notes(summary),
    )
    hint = tag("p.hint", "Click a node in any view to mark it in all, and to read its story.")
    close = tag("button.close", "\N{MULTIPLICATION SIGN}", aria_label="Close the story")
    aside = tag(
        "aside",
        tag("section", costliest(analysis, findings), hint, id="Costliest"),
        tag("section", close, tag("div"), id="story", hidden=""),
    )
    return {
        "body": joined(tag("div", head, sections[:2]), aside, tag("div", sections[2:])),
        "plots": canvas.serialized({f"{name}-plot": figure for name, figure in figures.items()}),
        "stories": [Story(analysis, node.index)._html() for node in graph.nodes],
        "layers": [f"{analysis.layers[n.index]} {n.name} {n.op}" for n in graph.nodes],
        "subgraph": graph.index,
        "others": [other.index for other in analysis.manifest.graphs if other is not graph],
    }


def _figures(analysis: Analysis) -> dict[str, Any]:
    from qcompiler.report import plots

    figures = {}
    if analysis.parts:
        figures["Timeline"] = plots.timeline(analysis)
    if analysis.parts and analysis.summary.tcm_size_bytes:
        figures["TCM"] = plots.tcm(analysis)
    if analysis.parts and (roofline := plots.roofline(analysis)).renderers:
        figures["Roofline"] = roofline
    return figures


def _settings(analysis: Analysis) -> Iterator[str]:
    yield f"qcompiler {__version__}"
    for name in ("precision", "optimization", "performance_mode", "hvx_threads"):
        yield f"{name} {analysis.manifest.options.get(name)}"
    yield "Times are predictions of a machine model."


def document(title: str, body: Html, data: dict[str, Any], library: str = "") -> str:
    head = joined(
        Html('<meta charset="utf-8"><meta name="viewport" content="width=device-width">'),
        Html(f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'),
        Html('<link rel="icon" href="data:,">'),
        tag("title", title),
        tag("style", asset("card.css"), asset("page.css")),
    )
    scripts = joined(
        tag("script", _packed(json.dumps(data)), type="application/gzip", id="data"),
        tag("script", _packed(library), type="application/gzip", id="library"),
        tag("script", asset("ir.js"), asset("page.js")),
    )
    page = tag("html", tag("head", head), tag("body.qc", body, scripts), lang="en")
    return f"<!doctype html>{page}"


def _packed(text: str) -> Html:
    """Base 64 cannot close a script's tag, whatever the model's names are."""
    return Html(base64.b64encode(gzip.compress(text.encode(), 4, mtime=0)).decode())
