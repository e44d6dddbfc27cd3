"""Profiles: the events of Qualcomm's profiler, taken from the simulated timeline.

`docs/formats.md` describes the file.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Annotated, Literal, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta, Struct

from qcompiler.errors import BlobError
from qcompiler.qhpi import Array
from qcompiler.runtime.program import Count, Launch, Memory, Program, Unit
from qcompiler.runtime.timing.simulation import Span, Timeline

FORMAT = "qcompiler-profile"
FORMAT_VERSION = 1

Level = Literal["basic", "detailed", "linting"]
Events = dict[str, Annotated[float, Meta(ge=0, le=1e18)]]
"""By name. A name that holds the word "time" is in microseconds, unless it says cycles."""

_MOST_CONTRIBUTORS = 10


class Conditions(NamedTuple):
    """The state of the device during one run."""

    mode: str
    clock_ghz: float
    call_us: float
    power_on_us: float
    waited_us: float


class Overlap(Struct):
    cycles: Count
    ops: list[str]
    """The labels of those that overlap the longest."""


class Linting(Struct):
    critical_cycles: Count
    wait_cycles: Count
    overlap: Overlap
    wait_overlap: Overlap
    resources: list[str]


class OpProfile(Struct, omit_defaults=True):
    label: str
    node: Count
    type: str
    cycles: Count
    """Summed over threads."""
    linting: Linting | None = None


class Execution(Struct):
    performance_mode: str
    events: Events


class GraphProfile(Struct):
    """One partition at one set of input shapes."""

    name: str
    backend: str
    nodes: list[Count]
    finalize: list[Events]
    execute: list[Execution]
    ops: list[OpProfile]
    """The same in every run."""


class _Header(Struct):
    format: str
    version: int


class Profile(_Header):
    level: Level
    target: str
    graphs: list[GraphProfile]


def encode_profile(level: Level, target: str, graphs: list[GraphProfile]) -> bytes:
    return msgspec.json.encode(Profile(FORMAT, FORMAT_VERSION, level, target, graphs))


def read_profile(content: bytes) -> Profile:
    """Decode what `QnnDelegate.get_profiling_result` returns."""
    try:
        text = bytes(content).decode("utf-8-sig")
        header = msgspec.json.decode(text, type=_Header)
        if header.format != FORMAT:
            raise BlobError(f"this is no profile: its format is {header.format!r}")
        if header.version > FORMAT_VERSION:
            raise BlobError(
                f"the profile has format version {header.version}, which is newer than this "
                f"qcompiler's ({FORMAT_VERSION}): upgrade qcompiler"
            )
        return msgspec.json.decode(text, type=Profile)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise BlobError(f"this is no profile, or a damaged one: {error}") from error


def finalize_events(program: Program, host_us: float) -> Events:
    """The accelerator's part is one pass over the constants. `host_us` is the compile's time."""
    machine = program.machine
    constants = {b.offset: b.size for b in program.buffers if b.memory == Memory.CONSTANT}
    accelerator = sum(constants.values()) / machine.ddr_bytes / (1e3 * machine.clock_ghz)
    events = _nested("finalize", accelerator, machine.call_us)
    events["QNN (finalize) time"] += host_us
    return events


def execute_events(timeline: Timeline, conditions: Conditions, level: Level) -> Execution:
    mode, clock_ghz, call_us, power_on_us, waited_us = conditions
    busy_us = timeline.cycles / (1e3 * clock_ghz)
    events = _nested("execute", busy_us + power_on_us + waited_us, call_us) | {
        "Accelerator (execute excluding wait) time": busy_us,
        "Accelerator (execute) time (cycles)": int(np.ceil(timeline.cycles)),
        "Time for initial VTCM acquire": waited_us,
        "Time for HVX + HMX power on and acquire": power_on_us,
        "Number of HVX threads used": len({s.thread for s in timeline.spans if s.unit == Unit.HVX}),
        "Num times yield occured": 0,  # Qualcomm's spelling. A partition is never interrupted.
    }
    if level == "linting":
        events["Critical path (cycles)"] = int(np.ceil(max(timeline.ends, default=0)))
    return Execution(mode, events)


def _nested(phase: str, accelerator_us: float, call_us: float) -> Events:
    """A target has one figure for a call, which is split evenly over the three outer layers."""
    layers = ("Accelerator", "QNN accelerator", "RPC", "QNN")
    return {
        f"{layer} ({phase}) time": accelerator_us + call_us * depth / 3
        for depth, layer in reversed(list(enumerate(layers)))
    }


def op_profiles(
    timeline: Timeline, nodes: Mapping[int, tuple[int, str]], level: Level
) -> list[OpProfile]:
    """`nodes` has the id and the op to show for each node. One that was fused has no cycles."""
    if level == "basic":
        return []
    groups: dict[int, dict[str, list[Span]]] = {node: defaultdict(list) for node in nodes}
    for span in sorted(timeline.spans, key=lambda span: span.start):
        task = timeline.program.tasks[span.task]
        name = task.op.removeprefix("q::") if isinstance(task, Launch) else "DMA"
        groups[task.nodes[0] if task.nodes else min(nodes)][name].append(span)
    ops: list[OpProfile] = []
    spans: list[list[Span]] = []
    for node, (shown, op) in nodes.items():
        for count, (name, own) in enumerate((groups[node] or {op: []}).items()):
            label = f"node_id_{shown}_op_type_{name}_op_count_{count}:OpId_{len(ops)}"
            ops.append(OpProfile(label, shown, name, _cycles(own)))
            spans.append(own)
    if level == "linting":
        path = timeline.critical_path
        gains = np.diff([0, *(span.end for span in path)]).tolist()  # Each with the gap before it.
        _lint(ops, spans, {span[:4]: gain for span, gain in zip(path, gains, strict=True)})
    return ops


def _lint(ops: list[OpProfile], spans: list[list[Span]], critical: Mapping[object, float]) -> None:
    """An op lasts from its first span to its last, and waits from the end of those before it."""
    flat = [(span.start, span.end, owner) for owner, own in enumerate(spans) for span in own]
    table = np.array(sorted(flat), float).reshape(-1, 3)
    done = 0.0
    for owner in sorted(range(len(ops)), key=lambda at: spans[at][0].start if spans[at] else 0):
        own = spans[owner]
        start = own[0].start if own else done
        end = max((span.end for span in own), default=done)
        others = table[table[:, 2] != owner]
        previous = min(done, start)
        ops[owner].linting = Linting(
            round(sum(critical.get(span[:4], 0) for span in own)),
            round(start - previous),
            _overlap(others, start, end, ops),
            _overlap(others, previous, start, ops),
            sorted({span.unit.name for span in own} - {Unit.MAIN.name}),
        )
        if any(span.unit != Unit.DMA for span in own):  # Transfers go on in the background.
            done = max(done, end)


def _overlap(table: Array, start: float, end: float, ops: list[OpProfile]) -> Overlap:
    """Measure the part of a stretch that is under any span of `table`, which is sorted."""
    starts, ends = table[:, 0].clip(start, end), table[:, 1].clip(start, end)
    covered_until = np.maximum.accumulate(np.append(start, ends))[:-1]
    covered = (ends - np.maximum(starts, covered_until)).clip(0).sum()
    shares = np.bincount(table[:, 2].astype(int), ends - starts)
    longest = np.argsort(-shares, kind="stable")[:_MOST_CONTRIBUTORS]
    return Overlap(round(float(covered)), [ops[at].label for at in longest if shares[at]])


def _cycles(spans: list[Span]) -> int:
    return round(sum(span.end - span.start for span in spans))
