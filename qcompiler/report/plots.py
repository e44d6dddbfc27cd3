"""The timeline, TCM and the roofline, as Bokeh figures. Every data source has a `node` column."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import cycle, pairwise
from typing import Any, NamedTuple

import numpy as np

from qcompiler.report import canvas
from qcompiler.report.analysis import KINDS, Analysis, TimedPartition, task_name
from qcompiler.report.canvas import Figure, models
from qcompiler.report.summary import hmx_peak
from qcompiler.report.text import size
from qcompiler.report.trace import lane_order
from qcompiler.runtime import dataflow
from qcompiler.runtime.program import Buffer, Memory, Purpose, Transfer, Unit
from qcompiler.runtime.timing.traffic import tcm_use

_TASK_COLOURS = {
    "compute": canvas.BLUE,
    "layout change": canvas.PURPLE,
    "load or store": canvas.TEAL,
    "spill or fill": canvas.RED,
    "weights again": canvas.WINE,
}
_BUFFER_COLOURS = {
    "results": canvas.BLUE,
    "copies": canvas.PURPLE,
    "weights and inputs": canvas.TEAL,
    "spilled or filled": canvas.RED,
    "weights again": canvas.WINE,
}
_BUFFER_KINDS = dict(zip(_TASK_COLOURS, _BUFFER_COLOURS, strict=True))
_CRITICAL = "critical path"
_SHADES = (1.0, 0.6)
"""Tasks that run back to back would otherwise merge into one bar."""
_MOST_SEAMS = 150
"""Among more buffers, outlines would wipe out the small ones."""
_MOST_STEPS = 1000
"""A line with more would hide the buffers, so it waits for a click on the legend."""


def timeline(analysis: Analysis) -> Figure:
    bars: dict[str, list[tuple[Any, ...]]] = defaultdict(list)
    shades: dict[str, Iterator[float]] = defaultdict(lambda: cycle(_SHADES))
    for part in analysis.parts:
        spans = sorted(part.timeline.spans, key=lambda span: span.start)
        placed = [(part.lane(span), span) for span in spans]
        for lane, span in [*placed, *((_CRITICAL, own) for own in part.timeline.critical_path)]:
            task, times = part.program.tasks[span.task], _extent(part, span.start, span.end)
            what = f"{task_name(task)}, {span.end - span.start:,.0f} cycles"
            row = part.node_of(task), *times, lane, next(shades[lane]), what
            bars[KINDS[task.purpose]].append(row)
        for span, following in pairwise(part.timeline.critical_path):
            if cycles := following.start - span.end:
                times, what = (
                    _extent(part, span.end, following.start),
                    f"waiting, {cycles:,.0f} cycles",
                )
                node = part.node_of(part.program.tasks[following.task])
                bars["waiting"].append((node, *times, _CRITICAL, 1.0, what))
    lanes = sorted({bar[3] for own in bars.values() for bar in own}, key=lane_order)
    figure = canvas.over_time(
        analysis, max(100 + 24 * len(lanes), 220), y_range=lanes[::-1] or [""]
    )
    figure.ygrid.visible = False
    figure.yaxis.major_tick_line_color = None
    for kind, colour in (_TASK_COLOURS | {"waiting": canvas.AMBER}).items():
        if bars[kind]:
            keys = ("node", "middle", "length", "y", "shade", "what")
            source = canvas.source_of(analysis, keys, bars[kind])
            height = 0.24 if kind == "waiting" else 0.72
            canvas.boxes(figure, source, kind, height, **canvas.paint(colour, "shade"))
    return canvas.finish(figure)


def tcm(analysis: Analysis) -> Figure:
    ranges = [live for part in analysis.parts for live in _live_ranges(part)]
    whole = analysis.summary.tcm_size_bytes
    gap_start, gap = _unused([live.buffer for live in ranges], whole)
    unit, scale = ("MB", 1 << 20) if whole - gap >= 2 << 20 else ("KB", 1 << 10)
    boxes: dict[str, list[tuple[Any, ...]]] = defaultdict(list)
    for kind, node, times, buffer, shape in ranges:
        what = f"{'x'.join(map(str, shape))}, {size(buffer.size)} at {buffer.offset:#x}"
        bottom = buffer.offset - (gap if buffer.offset > gap_start else 0)
        boxes[kind].append(
            (node, *times, (bottom + buffer.size / 2) / scale, buffer.size / scale, what)
        )
    top = max((whole - gap) / scale, 1)
    figure = canvas.over_time(
        analysis, 340, y_range=(0, top), y_axis_label=f"address in TCM ({unit})"
    )
    seams = (
        {"line_color": "#10151e", "line_alpha": 0.6, "line_width": 0.7}
        if len(ranges) <= _MOST_SEAMS
        else {}
    )
    for kind, colour in _BUFFER_COLOURS.items():
        if boxes[kind]:
            keys = ("node", "middle", "length", "y", "height", "what")
            source = canvas.source_of(analysis, keys, boxes[kind])
            canvas.boxes(figure, source, kind, "height", **(canvas.paint(colour) | seams))
    canvas.finish(figure)
    if gap:
        _break_axis(figure, gap_start / scale, gap / scale, f"{size(gap)} never used, left out")
    elif ranges:
        used = [
            (part.microseconds(part.start + at), count / scale)
            for part in analysis.parts
            for at, count in tcm_use(part.timeline)
        ]
        times, amounts = np.array(used).T
        line = figure.step(
            times, amounts, mode="after", color=canvas.AMBER, legend_label="total in use"
        )
        line.visible = len(used) <= _MOST_STEPS
    return figure


def roofline(analysis: Analysis) -> Figure:
    """Plot each node's rate, were it alone with its busiest unit, against what it moves."""
    figure = canvas.blank(
        360,
        x_axis_type="log",
        y_axis_type="log",
        x_axis_label="multiply-accumulates per byte of DDR traffic",
        y_axis_label="multiply-accumulates per cycle",
        tools="pan,box_zoom,reset",
    )
    for axis in figure.axis:
        axis.formatter = models.NumeralTickFormatter(format="0,0.[000]")
    points: dict[str, list[tuple[Any, ...]]] = defaultdict(list)
    machine = analysis.parts[0].program.machine if analysis.parts else None
    for node, cost in zip(analysis.graph.nodes, analysis.costs, strict=True):
        if machine and node.macs and any(cost.busy.values()):
            threads = {Unit.HVX: machine.hvx_threads if machine.tcm_bytes else 1}
            cycles = max(busy / threads.get(unit, 1) for unit, busy in cost.busy.items())
            what = f"{node.macs:,} multiply-accumulates, {size(cost.ddr_bytes)} of DDR traffic"
            unit = "HMX" if "HMX" in cost.units else "HVX" if machine.tcm_bytes else "GPU"
            rates = node.macs / max(cost.ddr_bytes, 1), node.macs / cycles
            points[unit].append((node.index, *rates, what))
    if not machine or not points:
        return figure
    for unit, own in points.items():
        source = canvas.source_of(analysis, ("node", "x", "y", "what"), own)
        looks = canvas.paint(canvas.BLUE if unit == "HMX" else canvas.PURPLE)
        figure.scatter("x", "y", size=9, source=source, legend_label=f"on {unit}", **looks)
    canvas.finish(figure)
    peaks = {"HVX" if machine.tcm_bytes else "GPU": machine.hvx_macs * machine.hvx_threads}
    if machine.has_hmx:
        nodes = (analysis.graph.nodes[point[0]] for point in points["HMX"])
        types = {analysis.graph.tensors[node.outputs[0]].type for node in nodes}
        peaks["HMX"] = max(hmx_peak(machine, kind) for kind in types or {""})
    xs = [point[1] for own in points.values() for point in own]
    ridges = [peak / machine.ddr_bytes for peak in peaks.values()]
    low, high = min(*xs, *ridges) / 2, max(*xs, *ridges) * 2
    for (unit, peak), ridge in zip(peaks.items(), ridges, strict=True):
        line = {"color": canvas.GREY, "line_dash": "solid" if unit == "HMX" else "dashed"}
        label = f"{unit} limit"
        heights = [low * machine.ddr_bytes, peak, peak]
        figure.line([low, ridge, high], heights, legend_label=label, **line)
    return figure


class _LiveRange(NamedTuple):
    """A buffer in TCM."""

    kind: str
    node: int
    times: tuple[float, float]
    """The middle and the length of the time from its first write to its last read."""
    buffer: Buffer
    shape: tuple[int, ...]


def _extent(part: TimedPartition, start: float, end: float) -> tuple[float, float]:
    return part.microseconds(part.start + (start + end) / 2), part.microseconds(end - start)


def _unused(buffers: list[Buffer], whole: int) -> tuple[int, int]:
    """Return the start and size of a run of addresses so large and empty as to hide the rest."""
    reached, gaps = 0, []
    for start, length in [*sorted((b.offset, b.size) for b in buffers), (whole, 0)]:
        gaps.append((start - reached, reached))
        reached = max(reached, start + length)
    length, start = max(gaps)
    margin = (whole - length) // 20 // 1024 * 1024
    return (start + margin, length - 2 * margin) if 0.6 * whole < length < whole else (0, 0)


def _break_axis(figure: Figure, at: float, skipped: float, text: str) -> None:
    figure.yaxis.formatter = models.CustomJSTickFormatter(
        args={"at": at, "skipped": skipped},
        code="return (tick > at ? tick + skipped : tick).toLocaleString('en')",
    )
    figure.add_layout(models.Span(location=at, line_color=canvas.GREY, line_dash="dotted"))
    looks = {"text_font_size": "11px", "text_color": canvas.GREY}
    place = {"x": 8, "x_units": "screen", "y": at, "text_baseline": "bottom"}
    figure.add_layout(models.Label(text=text, **place, **looks))


def _live_ranges(part: TimedPartition) -> Iterator[_LiveRange]:
    program, line = part.program, part.timeline
    users = zip(program.buffers, dataflow.writers(program), dataflow.readers(program), strict=True)
    for buffer, writers, readers in users:
        if buffer.memory == Memory.TCM and writers:
            writer = program.tasks[writers[0]]
            tasks = (program.tasks[reader] for reader in readers)
            spills = any(isinstance(t, Transfer) and t.purpose == Purpose.SPILL for t in tasks)
            kind = _BUFFER_KINDS[KINDS[Purpose.SPILL if spills else writer.purpose]]
            birth = min(line.starts[task] for task in writers)
            death = max(line.ends[task] for task in writers + readers)
            life = _extent(part, birth, death)
            shape = program.formats[buffer.format].shape
            yield _LiveRange(kind, part.node_of(writer), life, buffer, shape)
