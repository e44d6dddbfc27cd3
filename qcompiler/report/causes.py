"""Where the time goes, read off the critical path. A blob is enough to tell, and promises nothing:
without one cause, other work may well take its place."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from qcompiler.report.analysis import Analysis, Task, TimedPartition
from qcompiler.report.text import counted, size
from qcompiler.runtime.program import Purpose, Transfer, Unit

_NOTABLE_PADDING = 0.2
_OVERFLOW = (Purpose.SPILL, Purpose.FILL, Purpose.RELOAD)
MOVES = ("TRANSPOSE", "RESHAPE", "STRIDED_SLICE", "DEPTH_TO_SPACE", "SPACE_TO_DEPTH", "TILE")

_Weight = Callable[[TimedPartition, Task], float]
"""The share of a task that is due to a cause."""


class Cause(NamedTuple):
    kind: str
    subject: str
    """What tells it from others of its kind."""
    title: str
    detail: str
    ms: float
    nodes: tuple[int, ...]


def causes(analysis: Analysis) -> list[Cause]:
    found = (cause(analysis) for cause in (spills, _padding, _weights, _edges, _layouts, _calls))
    return [*filter(None, found), *_kernels(analysis)]


def _cause(
    analysis: Analysis, kind: str, title: str, detail: str, weight: _Weight, subject: str = ""
) -> Cause:
    times: dict[int, float] = defaultdict(float)
    for part in analysis.parts:
        for span in part.timeline.critical_path:
            task = part.program.tasks[span.task]
            if share := weight(part, task):
                times[part.node_of(task)] += share * part.microseconds(span.end - span.start) / 1e3
    nodes = tuple(sorted(times, key=lambda node: -times[node]))
    return Cause(kind, subject, title, detail, sum(times.values()), nodes)


def _moved(analysis: Analysis, chosen: _Weight) -> int:
    return sum(
        moved
        for part in analysis.parts
        for task, moved in zip(part.program.tasks, part.ddr_bytes, strict=True)
        if chosen(part, task)
    )


def spills(analysis: Analysis) -> Cause | None:
    summary = analysis.summary
    reloaded = _moved(analysis, lambda _, task: task.purpose == Purpose.RELOAD)
    if not (summary.tcm_size_bytes and (summary.spill_bytes or reloaded)):
        return None
    moved = [f"{size(summary.spill_bytes)} of results spill to DDR"] * bool(summary.spill_bytes)
    moved += [f"{size(reloaded)} of weights are loaded again"] * bool(reloaded)
    title = f"{size(summary.tcm_size_bytes)} of TCM is too little: {' and '.join(moved)}"
    detail = "A smaller input, or fewer long-lived tensors such as skip connections, needs less."
    found = _cause(analysis, "spills", title, detail, lambda _, task: task.purpose in _OVERFLOW)
    spilling = (node for node, cost in enumerate(analysis.costs) if cost.spill_bytes)
    return found._replace(nodes=tuple(dict.fromkeys((*found.nodes, *spilling))))


def _padding(analysis: Analysis) -> Cause | None:
    wasteful = {n: share for n, share in analysis.padding.items() if share >= _NOTABLE_PADDING}
    detail = (
        "HMX works on whole blocks of 8 x 8 pixels and of 32 channels. A layer takes no longer "
        "for filling its last block, and less for ending a block sooner."
    )
    found = _cause(
        analysis,
        "padding",
        "",
        detail,
        lambda part, task: wasteful.get(part.node_of(task), 0) if task.unit == Unit.HMX else 0,
    )
    if not found.nodes:
        return None
    worst, others = analysis.graph.nodes[found.nodes[0]], len(found.nodes) - 1
    title = (
        f"Node {worst.index} ({worst.op}) wastes {wasteful[worst.index]:.0%} "
        "of the matrix unit on padding"
    )
    title += f"; {others} more waste{'s' * (others == 1)} a fifth or over" * bool(others)
    return found._replace(title=title, detail=f"Its result is {analysis.shape_of(worst)}. {detail}")


def _weights(analysis: Analysis) -> Cause:
    def chosen(part: TimedPartition, task: Task) -> bool:
        is_load = task.purpose == Purpose.LOAD
        return is_load and isinstance(task, Transfer) and part.is_constant(task.source)

    title = f"The NPU waits for {size(_moved(analysis, chosen))} of weights to arrive from DDR"
    detail = (
        "Each run loads them all, as far ahead of need as TCM has room for. "
        "Fewer or narrower weights load sooner, and so may the same ones with more VTCM."
    )
    return _cause(analysis, "weights", title, detail, chosen)


def _edges(analysis: Analysis) -> Cause:
    def chosen(part: TimedPartition, task: Task) -> bool:
        is_edge = task.purpose in (Purpose.LOAD, Purpose.STORE)
        return is_edge and isinstance(task, Transfer) and not part.is_constant(task.source)

    moved = size(_moved(analysis, chosen))
    title = f"The NPU waits for {moved} of inputs and outputs to cross DDR"
    detail = "Make the tensors at the edges of each partition smaller, or quantize them."
    return _cause(analysis, "edges", title, detail, chosen)


def _layouts(analysis: Analysis) -> Cause:
    title = "Copying tensors between layouts and tiles holds other work up"
    detail = (
        "A kernel needs its input in another layout, or in one piece. Slices and concatenations "
        "of images need no copy where they fall on multiples of 32 channels."
    )
    return _cause(analysis, "layouts", title, detail, lambda _, t: t.purpose == Purpose.LAYOUT)


def _calls(analysis: Analysis) -> Cause:
    count = analysis.summary.partitions
    title = "Calling the NPU has a fixed cost"
    detail = "Every run pays it, whatever the model. A larger batch spreads it over more work."
    if count > 1:
        title = f"The model is cut into {count} partitions, and each call has a fixed cost"
        detail = (
            "Ending the fallbacks between them would leave one call, whose cost is not counted "
            "here, and give the NPU their work."
        )
    ms = analysis.fixed_ms * ((count - 1) / count if count > 1 else 1)
    return Cause("calls", "several" * (count > 1), title, detail, ms, ())


def _kernels(analysis: Analysis) -> Iterator[Cause]:
    nodes = analysis.graph.nodes
    for op in dict.fromkeys(n.op for n in nodes if analysis.costs[n.index].critical.compute):
        own = [node for node in nodes if node.op == op and analysis.costs[node.index].units]
        launches = sum((analysis.costs[node.index].units for node in own), Counter[str]())
        macs, starts = sum(node.macs for node in own), launches.total()
        detail = f"That takes {counted(starts, 'launch', 'launches')}. "
        if macs:
            detail += f"It is {_large(macs)} products: use narrower layers, or smaller inputs."
            if analysis.summary.backend == "htp" and "HMX" not in launches:
                detail += " None uses the matrix unit, and a node's story says why."
        elif op in MOVES:
            detail += "It only moves data: keep one order of dimensions for longer."
        else:
            detail += "The time grows with the tensors: use the op less, or on smaller ones."
        units = " and ".join(sorted(launches))
        title = f"{counted(len(own), f'{op} node')} compute{'s' * (len(own) == 1)} on {units}"

        def chosen(part: TimedPartition, task: Task, op: str = op) -> bool:
            return task.purpose == Purpose.COMPUTE and nodes[part.node_of(task)].op == op

        yield _cause(analysis, "compute", title, detail, chosen, op)


def _large(count: int) -> str:
    for word, scale in (("billion", 1e9), ("million", 1e6)):
        if count >= scale:
            return f"{count / scale:,.1f} {word}"
    return f"{count:,}"
