"""What the plots share: Bokeh, their colours, their axes and their tools."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from qcompiler.errors import OptionError
from qcompiler.report.analysis import Analysis

try:
    from bokeh import embed, plotting, resources
    from bokeh import models as models
except ImportError as error:
    raise OptionError("plots need Bokeh: install qcompiler with its extra `report`") from error

Figure = Any

BLUE, TEAL, PURPLE, RED, AMBER = "#3b6fd4", "#1a9e8a", "#9a62d6", "#e0503c", "#eda62b"
WINE, INK, GREY = "#b0456a", "#6f7c93", "#667085"
"""Shapes keep their colours in the dark theme. page.css gives text and lines new ones."""
_MOST_ZOOM = 20_000
"""Beyond it, the ends of a long task lie too far off the screen to be drawn exactly."""


def serialized(figures: dict[str, Figure]) -> dict[str, Any]:
    return {name: embed.json_item(figure) for name, figure in figures.items()}


def library() -> str:
    """Return BokehJS, to go inside a page."""
    inline = resources.Resources(mode="inline", components=["bokeh"], log_level="warn")
    return "\n".join(inline.js_raw)


def source_of(analysis: Analysis, keys: Sequence[str], rows: list[tuple[Any, ...]]) -> Any:
    columns: dict[str, Any] = {}
    for key, values in zip(keys, zip(*rows, strict=True), strict=True):
        kind = np.int32 if key == "node" else np.float64
        columns[key] = list(values) if isinstance(values[0], str) else np.array(values, kind)
    columns["op"] = [analysis.graph.nodes[node].op for node in columns["node"]]
    return models.ColumnDataSource(columns)


def paint(colour: str, alpha: float | str = 0.85) -> dict[str, Any]:
    """A marked node's shapes get a thicker outline, so that the thinnest can be seen."""
    return {
        "fill_color": colour,
        "fill_alpha": alpha,
        "line_color": colour,
        "line_alpha": alpha,
        "line_width": 0.3,
        "selection_fill_color": colour,
        "selection_fill_alpha": alpha,
        "selection_line_color": colour,
        "selection_line_width": 1.5,
        "nonselection_fill_alpha": 0.25,
        "nonselection_line_alpha": 0.15,
    }


def blank(height: int, **settings: Any) -> Figure:
    figure = plotting.figure(
        height=height,
        sizing_mode="stretch_width",
        toolbar_location="right",
        min_border_left=84,
        outline_line_color="#e3e7ee",
        lod_threshold=None,
        **settings,
    )
    figure.toolbar.logo = None
    figure.js_on_event("reset", models.CustomJS(code="window.markAgain?.()"))
    figure.grid.grid_line_color = "#eef1f5"
    for axis in figure.axis:
        axis.update(
            axis_line_color=None,
            minor_tick_line_color=None,
            major_tick_line_color="#cfd5df",
            major_label_text_color=GREY,
            axis_label_text_color=GREY,
            axis_label_text_font_style="normal",
            axis_label_text_font_size="12px",
        )
    return figure


def over_time(analysis: Analysis, height: int, **settings: Any) -> Figure:
    end = sum(part.microseconds(part.length) for part in analysis.parts) or 1
    figure = blank(
        height,
        x_range=models.Range1d(0, end, bounds=(0, end), min_interval=end / _MOST_ZOOM, name="time"),
        x_axis_label="time in the schedule (µs)",
        tools="xbox_zoom,xpan,xwheel_zoom,reset",
        active_drag="xbox_zoom",
        **settings,
    )
    figure.xaxis.formatter = models.NumeralTickFormatter(format="0,0.[000]")
    for part in analysis.parts[1:]:
        at = part.microseconds(part.start)
        figure.add_layout(
            models.Span(location=at, dimension="height", line_color=GREY, line_dash="dashed")
        )
    return figure


def boxes(figure: Figure, source: Any, kind: str, height: float | str, **looks: Any) -> None:
    """Bokeh's bars and quads are clamped to the frame, where those outside it leave slivers."""
    sides = {"x": "middle", "width": "length", "y": "y", "height": height}
    figure.rect(source=source, legend_label=kind, **sides, **looks)


def finish(figure: Figure) -> Figure:
    """Let the shapes so far be hovered over and clicked, and put the legend above them."""
    shapes = list(figure.renderers)
    if not shapes:
        return figure
    tip = "<b>node @node</b> @op<br>@what"
    click = models.CustomJS(code="window.markClicked?.(cb_data.source)")
    figure.add_tools(
        models.HoverTool(renderers=shapes, tooltips=tip, limit=1, visible=False),
        models.TapTool(renderers=shapes, behavior="inspect", callback=click, visible=False),
    )
    legend = figure.legend[0]
    legend.update(
        orientation="horizontal",
        click_policy="hide",
        location="left",
        border_line_color=None,
        background_fill_color=None,
        inactive_fill_color="#8590a3",
        inactive_fill_alpha=0.3,
        label_text_color=GREY,
        label_text_font_size="12px",
        glyph_height=14,
        glyph_width=14,
        spacing=14,
        padding=0,
        margin=4,
    )
    figure.center.remove(legend)
    figure.add_layout(legend, "above")
    return figure
