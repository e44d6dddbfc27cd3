"""The event simulation of a schedule, and a bound on what any schedule of its tasks could do."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from heapq import heappop, heappush
from typing import NamedTuple

from qcompiler.qhpi import Array, Machine, Tensor
from qcompiler.qhpi.package import Registry
from qcompiler.runtime import dataflow
from qcompiler.runtime.binding import Binder, callback_error
from qcompiler.runtime.memory import Arenas
from qcompiler.runtime.program import Launch, Memory, Program, Purpose, Transfer, Unit, View
from qcompiler.targets.costs import contiguous_runs, launch_cycles, transfer_cycles

_AVOIDABLE = (Purpose.SPILL, Purpose.FILL, Purpose.RELOAD)


class Span(NamedTuple):
    """A stretch of one thread's time, in cycles from the start of the schedule."""

    task: int
    unit: Unit
    """Never ALL: such a task has a span on each thread that it holds."""
    thread: int
    start: float
    end: float


@dataclass
class NodeTime:
    """Cycles that go to one source node, by kind."""

    compute: float = 0.0
    dma: float = 0.0
    layout: float = 0.0
    waiting: float = 0.0
    """For word of a task's end, or for memory that another node's task still uses.

    Only the critical path has this.
    """

    @property
    def total(self) -> float:
        return self.compute + self.dma + self.layout + self.waiting

    def add(self, task: Launch | Transfer, cycles: float) -> None:
        if isinstance(task, Transfer):
            self.dma += cycles
        elif task.purpose == Purpose.COMPUTE:
            self.compute += cycles
        else:
            self.layout += cycles


@dataclass(frozen=True, eq=False, repr=False)
class Timeline:
    """When each task of a program runs. Per-node figures list a task under its chief node."""

    program: Program
    spans: list[Span]
    starts: list[float]
    """By task."""
    ends: list[float]
    _causes: list[int]
    """For each span, the span whose end let it start, or -1."""

    @cached_property
    def cycles(self) -> float:
        return max(self.ends, default=0.0) + self.program.machine.graph_cycles

    @property
    def latency_ms(self) -> float:
        machine = self.program.machine
        return self.cycles / (machine.clock_ghz * 1e6) + machine.call_us / 1e3

    @cached_property
    def critical_path(self) -> list[Span]:
        """The spans that set the end, from cycle 0. The only gaps are those of `sync_cycles`."""
        path = []
        at = max(range(len(self.spans)), key=lambda index: self.spans[index].end, default=-1)
        while at >= 0:
            path.append(self.spans[at])
            at = self._causes[at]
        return path[::-1]

    @cached_property
    def critical_cycles(self) -> dict[int | None, NodeTime]:
        """Each node's share of the critical path. With `graph_cycles`, they add up to `cycles`."""
        tasks, path = self.program.tasks, self.critical_path
        producers = dataflow.producers(self.program)
        shares: dict[int | None, NodeTime] = defaultdict(NodeTime)
        for span, following in zip(path, [*path[1:], *path[-1:]], strict=True):
            task, successor = tasks[span.task], tasks[following.task]
            shares[_chief(successor)].waiting += max(following.start - span.end, 0)
            for_memory = span.task in successor.waits and span.task not in producers[following.task]
            if for_memory and span.unit != following.unit and _chief(task) != _chief(successor):
                shares[_chief(successor)].waiting += span.end - span.start
            else:
                shares[_chief(task)].add(task, span.end - span.start)
        return dict(shares)

    @cached_property
    def busy_cycles(self) -> dict[int | None, NodeTime]:
        """Each node's time, summed over all threads."""
        busy: dict[int | None, NodeTime] = defaultdict(NodeTime)
        for span in self.spans:
            task = self.program.tasks[span.task]
            busy[_chief(task)].add(task, span.end - span.start)
        return dict(busy)


def simulate(
    program: Program, cycles: Sequence[float] | None = None, sync_cycles: float | None = None
) -> Timeline:
    """Start each task, in issue order, once its waits have ended and its unit is free.

    `cycles` replaces the tasks' own times, and `sync_cycles` the machine's.
    """
    sync = program.machine.sync_cycles if sync_cycles is None else sync_cycles
    lanes, lanes_of = _lanes(program.machine)
    # Each is a time and the span that ends then.
    free = [(0.0, -1)] * len(lanes)
    done = [(0.0, -1)] * len(program.tasks)
    starts = [0.0] * len(program.tasks)
    spans: list[Span] = []
    causes: list[int] = []
    for index in program.issue_order:
        task = program.tasks[index]
        length = task.cycles if cycles is None else cycles[index]
        ended, last = max([done[wait] for wait in task.waits], default=(-sync, -1))
        ready = (ended + sync, last)
        rounds, width = _occupancy(task, len(lanes_of[task.unit]))
        for turn in range(rounds):
            taken = sorted(lanes_of[task.unit], key=free.__getitem__)[:width]
            start, cause = free[taken[-1]] if free[taken[-1]][0] > ready[0] else ready
            if not turn:
                starts[index] = start
            for lane in taken:
                free[lane] = done[index] = (start + length, len(spans))
                spans.append(Span(index, *lanes[lane], start, start + length))
                causes.append(cause)
    return Timeline(program, spans, starts, [end for end, _ in done], causes)


def lower_bound_cycles(program: Program) -> int:
    """Return what no placement or order of these tiles can beat, however large TCM is."""
    tasks, producers = program.tasks, dataflow.producers(program)
    lengths = [0.0 if task.purpose in _AVOIDABLE else task.cycles for task in tasks]
    sync = program.machine.sync_cycles
    delays = [0.0 if task.purpose in _AVOIDABLE else sync for task in tasks]
    heads: list[float] = []
    for sources, delay in zip(producers, delays, strict=True):
        heads.append(max([heads[at] + lengths[at] + delay for at in sources], default=0.0))
    tails = [0.0] * len(tasks)
    for index in reversed(range(len(tasks))):
        for source in producers[index]:
            tails[source] = max(tails[source], delays[index] + lengths[index] + tails[index])
    bound = max(map(sum, zip(heads, lengths, strict=True)), default=0.0)
    _, lanes_of = _lanes(program.machine)
    for group in {tuple(lanes) for unit, lanes in lanes_of.items() if unit != Unit.ALL}:
        units, threads = [unit for unit in Unit if group[0] in lanes_of[unit]], len(group)
        own = [index for index, task in enumerate(tasks) if task.unit in units and lengths[index]]
        shares = [lengths[i] * math.prod(_occupancy(tasks[i], threads)) / threads for i in own]
        jobs = [(heads[i], share, tails[i]) for i, share in zip(own, shares, strict=True)]
        bound = max(bound, _preemptive_end(jobs))
    return math.floor(bound + program.machine.graph_cycles)


def _preemptive_end(jobs: list[tuple[float, float, float]]) -> float:
    """Return the best end for (head, length, tail) jobs on one unit that may interrupt them.

    Jackson's rule, always to work on the longest tail, gives it.
    """
    now = end = 0.0
    begun: list[tuple[float, float]] = []
    for head, length, tail in [*sorted(jobs), (math.inf, 0.0, 0.0)]:
        while begun and now < head:
            negated_tail, left = heappop(begun)
            if now + left > head:
                heappush(begun, (negated_tail, now + left - head))
                break
            now += left
            end = max(end, now - negated_tail)
        now = head
        heappush(begun, (-tail, length))
    return end


def retime(
    program: Program, constants: Sequence[Array], registry: Registry, machine: Machine
) -> list[float]:
    """Return each task's cycles at the rates of `machine`. Its thread count is not used."""
    machine = machine._replace(hvx_threads=program.machine.hvx_threads)
    binder = Binder(program, constants, registry)
    known: dict[object, float] = {}

    def cost(index: int, launch: Launch) -> float:
        kernel, outputs, inputs = binder.operands(index, launch)
        key = (
            kernel,
            *[(tensor.definition, tensor.layout, tensor.placement) for tensor in outputs],
            *[_seen_by_cost(program, *pair) for pair in zip(launch.inputs, inputs, strict=True)],
        )
        if key not in known:
            try:
                known[key] = launch_cycles(kernel, outputs, inputs, machine)
            except Exception as error:
                raise callback_error(program, index, "cost", error) from error
        return known[key]

    return [
        cost(index, task) if isinstance(task, Launch) else _transfer(task, binder.arenas, machine)
        for index, task in enumerate(program.tasks)
    ]


def _seen_by_cost(program: Program, view: View, tensor: Tensor) -> object:
    """Return what a cost may depend on: a constant's values, and the form of anything else."""
    if view.pieces and program.buffers[view.pieces[0].buffer].memory == Memory.CONSTANT:
        return view.format, program.buffers[view.pieces[0].buffer].offset, view.pieces[0].origin
    return view.format, tensor.placement, tensor.padding


def _transfer(transfer: Transfer, arenas: Arenas, machine: Machine) -> float:
    source, target = arenas.geometry(transfer.source), arenas.geometry(transfer.target)
    if not transfer.extent:
        return transfer_cycles(source.nbytes, 1, machine)
    rows = contiguous_runs(transfer.extent, source.shape, target.shape)
    return transfer_cycles(math.prod(transfer.extent) * source.item_size, rows, machine)


def _lanes(machine: Machine) -> tuple[list[tuple[Unit, int]], dict[Unit, list[int]]]:
    """Return the machine's threads, and the positions of those that serve each unit."""
    if not machine.tcm_bytes:  # A GPU is one unit, which does everything.
        return [(Unit.HVX, 0)], {unit: [0] for unit in Unit}
    threads = {Unit.MAIN: 1, Unit.HVX: machine.hvx_threads, Unit.HMX: 1, Unit.DMA: 1}
    lanes = [(unit, thread) for unit, count in threads.items() for thread in range(count)]
    lanes_of = {unit: [n for n, lane in enumerate(lanes) if lane[0] == unit] for unit in threads}
    lanes_of[Unit.ALL] = [n for n, lane in enumerate(lanes) if lane[0] != Unit.DMA]
    return lanes, lanes_of


def _occupancy(task: Launch | Transfer, threads: int) -> tuple[int, int]:
    """Return how many times a task takes threads of its unit, and how many at once."""
    if task.unit == Unit.ALL:
        return 1, threads
    if isinstance(task, Transfer):
        return 1, 1
    return (1, task.slices) if task.synchronized else (task.slices, 1)


def _chief(task: Launch | Transfer) -> int | None:
    return task.nodes[0] if task.nodes else None
