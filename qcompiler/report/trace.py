"""The timeline in Chrome's trace format, which Perfetto opens."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from qcompiler.report.analysis import Analysis, TimedPartition, task_name
from qcompiler.report.text import has_several, signature_title
from qcompiler.runtime.timing.traffic import tcm_use

Event = dict[str, Any]

_HOST, _CRITICAL = "host", "critical path"


def trace_of(analyses: Iterable[Analysis]) -> dict[str, Any]:
    """Each signature is a process."""
    events = [
        event | {"pid": pid} for pid, own in enumerate(analyses, 1) for event in _process(own)
    ]
    return {"displayTimeUnit": "ns", "traceEvents": events}


def _process(analysis: Analysis) -> list[Event]:
    """Partitions follow each other with no gap, as only the NPU's time is simulated."""
    events: list[Event] = []
    start = 0.0
    for part in analysis.parts:
        end = start + part.timeline.latency_ms * 1e3
        events += _events(analysis, part, start, end)
        start = end
    tracks = sorted({event["tid"] for event in events if "tid" in event}, key=lane_order)
    for event in events:
        if "tid" in event:
            event["tid"] = tracks.index(event["tid"]) + 1
    title = f"{analysis.manifest.model} on {analysis.manifest.target}"
    title += f": {signature_title(analysis.summary)}" * has_several(analysis.summary)
    names = [_metadata("process_name", 0, name=title)]
    for tid, track in enumerate(tracks, 1):
        names.append(_metadata("thread_name", tid, name=track))
        names.append(_metadata("thread_sort_index", tid, sort_index=tid))
    return names + events


def lane_order(lane: str) -> tuple[int, int, str]:
    units = (_HOST, _CRITICAL, "GPU", "HMX", "HVX", "MAIN", "DMA")
    return next(n for n, unit in enumerate(units) if lane.startswith(unit)), len(lane), lane


def _events(analysis: Analysis, part: TimedPartition, start: float, end: float) -> Iterator[Event]:
    first = end - part.microseconds(part.length)
    yield _slice(_HOST, f"call partition {part.number}", "call", start, first)
    placed = [(part.lane(span), span) for span in part.timeline.spans]
    for track, span in [*placed, *((_CRITICAL, own) for own in part.timeline.critical_path)]:
        task = part.program.tasks[span.task]
        node = analysis.graph.nodes[part.node_of(task)]
        details = {
            "node": node.index,
            "op": node.op,
            "tensor": node.name,
            "task": span.task,
            "cycles": round(span.end - span.start),
            "ddr_bytes": part.ddr_bytes[span.task],
        }
        times = [min(first + part.microseconds(at), end) for at in (span.start, span.end)]
        name, kind = f"node {node.index}: {task_name(task)}", task.purpose.name.lower()
        yield _slice(track, name, kind, *times) | {"args": details}
    for cycle, used in tcm_use(part.timeline):
        at = round(first + part.microseconds(cycle), 3)
        yield {"ph": "C", "name": "TCM", "ts": at, "args": {"bytes": used}}


def _slice(track: str, name: str, kind: str, start: float, end: float) -> Event:
    # Viewers count whole nanoseconds, and must not find neighbours overlapping by a rounding.
    start, end = round(start, 3), round(end, 3)
    length = round(end - start, 3)
    if start + length > end:
        length = end - start - math.ulp(end)
    times = {"ts": start, "dur": length}
    return {"ph": "X", "tid": track, "name": name, "cat": kind, **times}


def _metadata(kind: str, tid: int, /, **details: object) -> Event:
    return {"ph": "M", "tid": tid, "name": kind, "args": details}
