"""What the schedules of one signature say about each source node."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from qcompiler.qhpi.layouts import stored_bytes
from qcompiler.report.figures import Figures, tensor_bytes
from qcompiler.report.names import short_names
from qcompiler.report.records import Records
from qcompiler.runtime.manifest import Manifest, NodeInfo, Partition, find_signature
from qcompiler.runtime.program import Launch, Memory, Note, Program, Purpose, Transfer, Unit
from qcompiler.runtime.timing.cpu import cpu_times_ms
from qcompiler.runtime.timing.simulation import NodeTime, Span, Timeline, simulate

if TYPE_CHECKING:
    from networkx import DiGraph

Task = Launch | Transfer

KINDS = {
    Purpose.COMPUTE: "compute",
    Purpose.LAYOUT: "layout change",
    Purpose.LOAD: "load or store",
    Purpose.STORE: "load or store",
    Purpose.SPILL: "spill or fill",
    Purpose.FILL: "spill or fill",
    Purpose.RELOAD: "weights again",
}
_LANES, _INPUTS_WITHOUT_RESIDUAL = 32, 9
_SHOWN = (
    *("node", "layer", "op", "shape", "runs_on", "cycles", "fallback", "compute_cycles"),
    *("dma_cycles", "layout_cycles", "waiting_cycles", "macs", "hmx_padding_share"),
    *("ddr_bytes", "spill_bytes"),
)


@dataclass(frozen=True, eq=False)
class TimedPartition:
    """A partition with its timeline."""

    number: int
    partition: Partition
    timeline: Timeline
    start: float
    """The cycles of the schedules before it."""

    @property
    def program(self) -> Program:
        return self.partition.program

    @cached_property
    def length(self) -> float:
        return max(self.timeline.ends, default=0.0)

    def microseconds(self, cycles: float) -> float:
        return cycles / (self.program.machine.clock_ghz * 1e3)

    def node_of(self, task: Task) -> int:
        """A task that works for no node, such as a copy of an input, counts for the first."""
        return (task.nodes or self.partition.nodes or (0,))[0]

    def is_constant(self, buffer: int) -> bool:
        return self.program.buffers[buffer].memory == Memory.CONSTANT

    def lane(self, span: Span) -> str:
        if not self.program.machine.tcm_bytes:
            return "GPU"
        return f"HVX {span.thread}" if span.unit == Unit.HVX else span.unit.name

    @cached_property
    def ddr_bytes(self) -> list[int]:
        """What each task reads from DDR and writes to it, counted as the summary counts."""
        buffers, formats = self.program.buffers, self.program.formats
        sizes = [stored_bytes(stored.definition, stored.any_layout) for stored in formats]
        seen: set[tuple[Memory, int]] = set()

        def once(buffer: int) -> int:
            record = buffers[buffer]
            key = record.memory, record.offset if self.is_constant(buffer) else buffer
            is_free = record.memory == Memory.TCM or key in seen
            seen.add(key)
            return 0 if is_free else sizes[record.format]

        def moved(task: Task) -> int:
            if isinstance(task, Transfer):
                stored = buffers[task.source].format
                box = math.prod(task.extent) * formats[stored].type.size
                ends = sum(buffers[end].memory != Memory.TCM for end in (task.source, task.target))
                return ends * (box if task.extent else max(sizes[stored], int(task.work.ddr_bytes)))
            read = [(view.pieces[0].buffer, view.format) for view in task.inputs if view.pieces]
            return sum(map(once, task.outputs)) + sum(
                once(buffer) if self.is_constant(buffer) else sizes[stored]
                for buffer, stored in read
                if buffers[buffer].memory != Memory.TCM
            )

        return list(map(moved, self.program.tasks))

    def spilled_bytes(self, index: int) -> int:
        program, task = self.program, self.program.tasks[index]
        if isinstance(task, Transfer):
            source, target = program.buffers[task.source], program.buffers[task.target]
            ends = 1 if source.memory == Memory.TCM else 2
            return self.ddr_bytes[index] // ends if target.memory == Memory.SCRATCH else 0
        written = [program.buffers[buffer] for buffer in task.outputs]
        return sum(
            stored_bytes(stored.definition, stored.any_layout)
            for buffer, record in zip(task.outputs, written, strict=True)
            if record.memory == Memory.SCRATCH and self._first_writers[buffer] == index
            for stored in [program.formats[record.format]]
        )

    @cached_property
    def _first_writers(self) -> dict[int, int]:
        tasks = reversed(list(enumerate(self.program.tasks)))
        return {b: index for index, t in tasks if isinstance(t, Launch) for b in t.outputs}


@dataclass
class NodeCost:
    critical: NodeTime = field(default_factory=NodeTime)
    busy: dict[Unit, float] = field(default_factory=lambda: defaultdict(float))
    """Cycles on each unit, summed over its threads."""
    tasks: list[int] = field(default_factory=list)
    units: Counter[str] = field(default_factory=Counter)
    """Its compute launches, by unit."""
    ddr_bytes: int = 0
    spill_bytes: int = 0

    @property
    def cycles(self) -> int:
        """Its share of the critical path: the sum of the parts as they are shown."""
        return sum(round(part) for part in vars(self.critical).values())


class Analysis:
    def __init__(self, manifest: Manifest, summary: Figures) -> None:
        self.manifest, self.summary = manifest, summary
        self.graph = find_signature(manifest, summary.signature)[0]
        self.parts: list[TimedPartition] = []
        for number, partition in enumerate(self.graph.partitions):
            start = self.parts[-1].start + self.parts[-1].length if number else 0.0
            self.parts.append(TimedPartition(number, partition, simulate(partition.program), start))

    @cached_property
    def dataflow(self) -> "DiGraph[int]":
        """The source nodes, with an edge from each to every node that reads a result of it."""
        from networkx import DiGraph

        found: DiGraph[int] = DiGraph(model=self.manifest.model, target=self.manifest.target)
        producers: dict[int, int] = {}
        for node in self.graph.nodes:
            found.add_node(node.index)
            for index in filter(producers.__contains__, dict.fromkeys(node.inputs)):
                tensor, ends = self.graph.tensors[index], (producers[index], node.index)
                edge = found.get_edge_data(*ends, {"tensors": (), "bytes": 0})
                names, size = (*edge["tensors"], tensor.name), edge["bytes"] + tensor_bytes(tensor)
                found.add_edge(*ends, tensors=names, bytes=size)
            producers |= dict.fromkeys(node.outputs, node.index)
        return found

    @cached_property
    def costs(self) -> list[NodeCost]:
        """By node. A task that works for several counts for the primary one."""
        costs = [NodeCost() for _ in self.graph.nodes]
        for part in self.parts:
            tasks = part.program.tasks
            for node, time in part.timeline.critical_cycles.items():
                own = costs[part.partition.nodes[0] if node is None else node].critical
                for kind, cycles in vars(time).items():
                    setattr(own, kind, getattr(own, kind) + cycles)
            for span in part.timeline.spans:
                costs[part.node_of(tasks[span.task])].busy[span.unit] += span.end - span.start
            for index, task in enumerate(tasks):
                cost = costs[part.node_of(task)]
                cost.tasks.append(index)
                cost.ddr_bytes += part.ddr_bytes[index]
                cost.spill_bytes += part.spilled_bytes(index)
                if task.purpose == Purpose.COMPUTE:
                    cost.units[task.unit.name if part.program.machine.tcm_bytes else "GPU"] += 1
        return costs

    @cached_property
    def hmx_macs(self) -> list[dict[int, float]]:
        """For each part, the multiply-accumulates of each launch on HMX, padding included."""
        return [dict(_charged_macs(part.program)) for part in self.parts]

    @cached_property
    def padding(self) -> dict[int, float]:
        """For each node on HMX, the share of its multiply-accumulates there that are padding."""
        charged: dict[int, float] = defaultdict(float)
        for part, launches in zip(self.parts, self.hmx_macs, strict=True):
            for index, macs in launches.items():
                charged[part.node_of(part.program.tasks[index])] += macs
        nodes = self.graph.nodes
        return {
            node: max(0.0, round(1 - nodes[node].macs / macs, 4))
            for node, macs in charged.items()
            if nodes[node].macs and macs >= 1
        }

    @cached_property
    def node_ms(self) -> list[float]:
        """Each node's time: on the critical path, or on the CPU."""
        on_cpu = cpu_times_ms(self.graph, self.manifest.cpu)
        return [
            on_cpu.get(node.index, 0.0)
            if node.partition is None
            else self.parts[node.partition].microseconds(cost.cycles) / 1e3
            for node, cost in zip(self.graph.nodes, self.costs, strict=True)
        ]

    @property
    def fixed_ms(self) -> float:
        """What calling the NPU costs beyond the schedules."""
        return sum(p.timeline.latency_ms - p.microseconds(p.length) / 1e3 for p in self.parts)

    @cached_property
    def fused_into(self) -> dict[int, int]:
        """For each node that has no task of its own, a node whose tasks work for it."""
        tasks = (task for part in self.parts for task in part.program.tasks)
        return {n: t.nodes[0] for t in tasks for n in t.nodes[1:] if not self.costs[n].tasks}

    @cached_property
    def notes(self) -> dict[int, list[Note]]:
        notes: dict[int, list[Note]] = defaultdict(list)
        for part in self.parts:
            for note in part.program.notes:
                notes[note.node].append(note)
        return dict(notes)

    @cached_property
    def layers(self) -> list[str]:
        """Each node's name, in short."""
        return short_names([node.name for node in self.graph.nodes])

    def runs_on(self, node: NodeInfo) -> str:
        """Name the units that compute a node."""
        cost = self.costs[node.index]
        if node.partition is None:
            return "CPU"
        if cost.tasks:
            return "+".join(sorted(cost.units)) or "copies"
        return "fused" if node.index in self.fused_into else "no work"

    def shape_of(self, node: NodeInfo) -> str:
        shapes = (self.graph.tensors[index].shape for index in node.outputs[:1])
        return "x".join(str(size) for shape in shapes for size in shape)

    def records(self) -> Records:
        return Records(map(self._record, self.graph.nodes, self.costs), _SHOWN)

    def _record(self, node: NodeInfo, cost: NodeCost) -> dict[str, object]:
        split = {f"{kind}_cycles": round(cycles) for kind, cycles in vars(cost.critical).items()}
        return {
            "node": node.index,
            "op": node.op,
            "name": node.name,
            "layer": self.layers[node.index],
            "shape": self.shape_of(node),
            "partition": node.partition,
            "runs_on": self.runs_on(node),
            "cycles": cost.cycles,
            **split,
            "busy_cycles": round(sum(cost.busy.values())),
            "launches": cost.units.total(),
            "macs": node.macs,
            "hmx_padding_share": self.padding.get(node.index),
            "ddr_bytes": cost.ddr_bytes,
            "spill_bytes": cost.spill_bytes,
            "fallback": node.refusal and f"{node.refusal.offense} [{node.refusal.rule}]",
        }


def _charged_macs(program: Program) -> Iterator[tuple[int, float]]:
    for index, task in enumerate(program.tasks):
        if isinstance(task, Launch) and task.unit == Unit.HMX:
            types = [program.formats[view.format].type for view in task.inputs[:2]]
            # The count is for 8-bit weights: wider ones take two passes, which is no padding.
            passes = 2 if all(kind.size == 2 and not kind.is_float for kind in types) else 1
            work = task.work
            macs = work.hmx_int8_macs + work.hmx_int16_macs + work.hmx_fp16_macs
            # Nor are a residual's unit weights, or the zeros beside a depthwise layer's diagonal.
            if task.op.endswith("Fused") and len(task.inputs) > _INPUTS_WITHOUT_RESIDUAL:
                macs -= work.hmx_output_bytes / types[0].size * _LANES
            yield index, macs / (_LANES if task.op.startswith("q::HmxDepthwise") else passes)


def task_name(task: Task) -> str:
    return task.op if isinstance(task, Launch) else task.purpose.name.lower()
