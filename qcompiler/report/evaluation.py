"""An evaluation's plots and its page."""

import math
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

from qcompiler.report import canvas
from qcompiler.report.canvas import Figure, models
from qcompiler.report.markup import joined, tag
from qcompiler.report.page import Plot, document
from qcompiler.report.records import cell_text
from qcompiler.report.text import printable
from qcompiler.version import __version__

_Rows = Sequence[Mapping[str, Any]]
_COLOURS = (canvas.BLUE, canvas.TEAL, canvas.PURPLE, canvas.RED, canvas.AMBER, canvas.WINE)
_TOP_DB, _BOTTOM_DB = 80.0, -20.0
_AXES = {"snr_db": "signal to noise (dB)", "top1_agreement": "top-1 agreement"}
_HINTS = {
    "Models": "The reference runs in LiteRT, and each variant as the NPU would run it.",
    "Choice": "Up and to the left is better. The best variant is filled.",
    "Error": "Each tensor against the reference's. Under the dashed line, it has departed.",
    "Layers": "The isolated figure is a node's own, with the reference's tensors for its inputs.",
}


def tradeoff(rows: _Rows, score: str) -> Figure:
    figure = _blank(rows, "predicted latency (ms)", _AXES.get(score, score))
    figure.x_range.start = 0
    for row, colour in zip(rows, _colours(rows), strict=True):
        if row["error"] or row[score] is None or math.isnan(row[score]):
            continue
        x, y = row["latency_ms"], _drawn(row[score]) if score == "snr_db" else row[score]
        figures = (cell_text(key, row[key]) for key in (score, "latency_ms", "size_bytes"))
        source = _source(row, x=[x], y=[y], what=[", ".join(figures)])
        if score == "accuracy":
            figure.segment(x, row["accuracy_low"], x, row["accuracy_high"], color=colour)
        shape, size = ("diamond", 26) if row is rows[0] else ("circle", 13)
        fill = colour if row["is_best"] else None
        paint = {"line_color": colour, "fill_color": fill, "line_width": 2, "size": size}
        _listed(figure, row, figure.scatter("x", "y", source=source, marker=shape, **paint))
    if score in ("accuracy", "top1_agreement"):
        figure.yaxis.formatter = models.NumeralTickFormatter(format="0.[0]%")
    return figure


def along_layers(rows: _Rows, layers: _Rows, bad_db: float) -> Figure:
    figure = _blank(rows, "node of the reference", _AXES["snr_db"])
    dashes = {"line_color": canvas.GREY, "line_dash": "dashed"}
    figure.add_layout(models.Span(location=bad_db, dimension="width", **dashes))
    for row, colour in [*zip(rows, _colours(rows), strict=True)][1:]:
        own = [x for x in layers if x["model"] == row["model"] and x["reference_node"] is not None]
        own.sort(key=lambda layer: layer["reference_node"])
        source = _source(
            row,
            x=[layer["reference_node"] for layer in own],
            y=[_drawn(layer["snr_db"]) for layer in own],
            what=[f"its node {x['node']}, {x['op']}: {x['snr_db']:.1f} dB" for x in own],
        )
        if own:
            dots = figure.scatter("x", "y", source=source, color=colour, size=4)
            _listed(figure, row, dots, figure.line("x", "y", source=source, color=colour))
    return figure


def evaluation_page(title: str, sections: Mapping[str, Any]) -> str:
    """Each section is a `Plot` or markup."""
    plots = {name: view.figure for name, view in sections.items() if isinstance(view, Plot)}
    links = tag("nav", (tag("a", name, href=f"#{name}") for name in sections))
    parts = (
        tag(
            "section",
            (tag("h2", name), tag("p.hint", _HINTS[name])) if name in _HINTS else None,
            tag("div", id=f"{name}-plot") if name in plots else view,
            id=name,
        )
        for name, view in sections.items()
    )
    footer = tag("footer", f"qcompiler {__version__} · Times are predictions of a machine model.")
    body = joined(tag("header", tag("h1", title), links), tag("main", parts), footer)
    data = {"plots": canvas.serialized({f"{name}-plot": plot for name, plot in plots.items()})}
    return document(title, tag("div.report", body), data, canvas.library())


def _blank(rows: _Rows, x_label: str, y_label: str) -> Figure:
    tools = {"tools": "box_zoom,pan,reset", "active_drag": "box_zoom"}
    height = max(320, 60 + 24 * len(rows))
    figure = canvas.blank(height, x_axis_label=x_label, y_axis_label=y_label, **tools)
    # Bokeh escapes the fields of a tooltip.
    figure.add_tools(
        models.HoverTool(renderers=[], tooltips="<b>@model</b><br>@what", visible=False)
    )
    style = {"border_line_color": None, "label_text_color": canvas.GREY, "click_policy": "hide"}
    style["background_fill_color"] = None
    figure.add_layout(models.Legend(label_text_font_size="12px", location="top", **style), "right")
    return figure


def _listed(figure: Figure, row: Mapping[str, Any], *shapes: Any) -> None:
    # Bokeh takes text between pairs of dollar signs for TeX.
    label = printable(row["model"]).replace("$$", "$\u200b$")
    figure.legend[0].items.append(models.LegendItem(label={"value": label}, renderers=[*shapes]))
    figure.select_one(models.HoverTool).renderers.append(shapes[0])


def _source(row: Mapping[str, Any], **columns: list[Any]) -> Any:
    names = [printable(row["model"])] * len(columns["x"])
    return models.ColumnDataSource(columns | {"model": names})


def _colours(rows: _Rows) -> list[str]:
    return [canvas.INK, *(colour for colour, _ in zip(cycle(_COLOURS), rows[1:]))]


def _drawn(snr_db: float) -> float:
    """An exact tensor has no noise, and would be off the plot."""
    return min(max(snr_db, _BOTTOM_DB), _TOP_DB)
