"""Pages that need no network: a whole report, or one view for a notebook."""

import base64
import gzip
import json
from collections.abc import Iterator, Mapping
from typing import Any

from qcompiler.report import overview
from qcompiler.report.analysis import Analysis
from qcompiler.report.findings import Findings
from qcompiler.report.graph import GraphPicture
from qcompiler.report.markup import Html, asset, frame, joined, tag
from qcompiler.report.story import Story
from qcompiler.version import __version__

_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval' blob:; "
    "style-src 'unsafe-inline'; img-src data:"
)
_HINTS = {
    "Findings": "A saving is that of a compile with the change, so savings do not add up. "
    "Where no remedy was tried, the share is what the cause takes of the critical path.",
    "Timeline": "What each unit does, without the fixed cost of calls. Drag to zoom.",
    "TCM": "Each box is a buffer, from its first write to its last read. Click the legend to hide "
    "or show a kind.",
    "Graph": "The nodes in order, each with its share of the critical path or its reason to fall "
    "back.",
    "Roofline": "A node on the slope is held back by DDR; one far under a flat line, by padding "
    "or by work other than products.",
    "Nodes": "Cycles are each node's share of the critical path. Click a heading to sort.",
    "IR": "The program after each pass.",
}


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


def report_page(analysis: Analysis, findings: Findings, ir: Mapping[str, Any] | None) -> str:
    from qcompiler.report import canvas, plots

    summary, figures = analysis.summary, {}
    if analysis.parts:
        figures["Timeline"] = plots.timeline(analysis)
    if analysis.parts and summary.tcm_size_bytes:
        figures["TCM"] = plots.tcm(analysis)
    if analysis.parts and (roofline := plots.roofline(analysis)).renderers:
        figures["Roofline"] = roofline
    views = {
        "Findings": findings._html(),
        **{name: tag("div", id=f"{name}-plot") for name in figures},
        "Graph": GraphPicture(analysis)._html(),
        "Nodes": analysis.records()._html(),
        "IR": tag("div.ir", id="ir") if ir else tag("p", "A blob holds none: report on the model."),
    }
    names = [name for name in _HINTS if name in views]
    top = tag(
        "header",
        overview.heading(summary),
        tag("nav", (tag("a", name, href=f"#{name}") for name in names)),
    )
    head = tag("section", overview.figures(summary), overview.time_split(analysis))
    sections = (
        tag("section", tag("h2", name), tag("p.hint", _HINTS[name]), views[name], id=name)
        for name in names
    )
    hint = tag("p.hint", "Click a node in any view to mark it in all, and to read its story.")
    invitation = overview.costliest(analysis), hint
    body = joined(
        top,
        tag("div.columns", tag("main", head, sections), tag("aside", invitation, id="story")),
        tag("footer", " · ".join(_settings(analysis))),
    )
    data = {
        "plots": canvas.serialized({f"{name}-plot": figure for name, figure in figures.items()}),
        "stories": [Story(analysis, node.index)._html() for node in analysis.graph.nodes],
        "ir": ir,
    }
    title = f"{summary.model} on {summary.target}"
    return document(title, tag("div.report", body), data, canvas.library())


def _settings(analysis: Analysis) -> Iterator[str]:
    yield f"qcompiler {__version__}"
    for name in ("precision", "optimization", "performance_mode", "hvx_threads"):
        yield f"{name} {analysis.manifest.options.get(name)}"
    yield "Times are predictions of a machine model, for the main subgraph."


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
