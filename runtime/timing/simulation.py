"""The event simulation of a schedule."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from qcompiler.qhpi import Machine
from qcompiler.runtime import dataflow
from qcompiler.runtime.program import Launch, Program, Purpose, Transfer, Unit
from qcompiler.runtime.timing.clock import Clock
from qcompiler.runtime.timing.costs import launch_cycles, transfer_cycles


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
    """For synchronization, or for memory that another node's task still uses.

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
    """When each task of a program runs. Per-node figures list a task under its primary node."""

    program: Program
    starts: list[float]
    """By task."""
    ends: list[float]
    _slice_starts: list[float]
    """The clock's."""

    @cached_property
    def cycles(self) -> float:
        return max(self.ends, default=0.0) + self.program.machine.graph_cycles

    @property
    def latency_ms(self) -> float:
        machine = self.program.machine
        return self.cycles / (machine.clock_ghz * 1e6) + machine.call_us / 1e3

    @cached_property
    def spans(self) -> list[Span]:
        """In issue order. A slice takes the thread that has been idle longest."""
        lanes, lanes_of = _lanes(self.program.machine)
        free, starts, spans = [0.0] * len(lanes), iter(self._slice_starts), []
        for index in self.program.issue_order:
            task = self.program.tasks[index]
            own = lanes_of[task.unit]
            slices = min(task.slices, len(own)) if isinstance(task, Launch) else 1
            if task.unit == Unit.ALL:
                widths = [len(own)]
            else:
                widths = (
                    [slices] if isinstance(task, Launch) and task.synchronized else [1] * slices
                )
            for width, start in zip(widths, starts, strict=False):
                for lane in sorted(own, key=free.__getitem__)[:width]:
                    free[lane] = start + task.cycles
                    spans.append(Span(index, *lanes[lane], start, free[lane]))
        return spans

    @cached_property
    def critical_path(self) -> list[Span]:
        """The spans that set the end, from cycle 0. The only gaps are those of `sync_cycles`.

        One that held up the next by its use of DDR is cut off where that use ends.
        """
        spans = self.spans
        if not spans:
            return []
        last = max(range(len(spans)), key=lambda index: spans[index].end)
        path = [spans[last]]
        for span in reversed(spans[:last]):
            if path[-1].start and (end := self._release(span, path[-1])) is not None:
                path.append(span._replace(end=end))
        return path[::-1]

    def _release(self, span: Span, later: Span) -> float | None:
        """Return when a span let go of what a later one was last to wait for, if it had that."""
        machine = self.program.machine
        task, waiter = self.program.tasks[span.task], self.program.tasks[later.task]
        if span.end + machine.sync_cycles == later.start and span.task in waiter.waits:
            return span.end
        if span.end == later.start and (span.unit == later.unit or waiter.unit == Unit.ALL):
            return span.end
        if task.work.ddr_bytes and waiter.work.ddr_bytes:
            held = min(task.work.ddr_bytes / machine.ddr_bytes, task.cycles)
            if span.start + held == later.start:
                return later.start
        return None

    @cached_property
    def critical_cycles(self) -> dict[int | None, NodeTime]:
        """Each node's share of the critical path. With `graph_cycles`, they add up to `cycles`."""
        tasks, path = self.program.tasks, self.critical_path
        producers = dataflow.producers(self.program)
        shares: dict[int | None, NodeTime] = defaultdict(NodeTime)
        for span, following in zip(path, [*path[1:], *path[-1:]], strict=True):
            task, successor = tasks[span.task], tasks[following.task]
            shares[_primary(successor)].waiting += max(following.start - span.end, 0)
            for_memory = span.task in successor.waits and span.task not in producers[following.task]
            if for_memory and span.unit != following.unit and _primary(task) != _primary(successor):
                shares[_primary(successor)].waiting += span.end - span.start
            else:
                shares[_primary(task)].add(task, span.end - span.start)
        return dict(shares)


def simulate(program: Program) -> Timeline:
    """Give the tasks to the clock in issue order."""
    tasks, sync, clock = program.tasks, program.machine.sync_cycles, Clock(program.machine)
    starts, ends = [0.0] * len(tasks), [0.0] * len(tasks)
    for index in program.issue_order:
        task, first = tasks[index], len(clock.starts)
        ready = max(map(ends.__getitem__, task.waits)) + sync if task.waits else 0.0
        ends[index] = clock.run(task, ready, task.cycles)
        starts[index] = clock.starts[first]
    return Timeline(program, starts, ends, clock.starts)


def retime(program: Program, machine: Machine) -> Program:
    """Return a program with its work priced at the rates of another machine, on its own threads."""
    machine = machine._replace(hvx_threads=program.machine.hvx_threads)
    tasks = [
        replace(task, cycles=launch_cycles(task.work, task.slices, machine))
        if isinstance(task, Launch)
        else replace(task, cycles=transfer_cycles(task.work, machine))
        for task in program.tasks
    ]
    return replace(program, machine=machine, tasks=tasks)


def _lanes(machine: Machine) -> tuple[list[tuple[Unit, int]], dict[Unit, list[int]]]:
    """Return the machine's threads, and the positions of those that serve each unit."""
    if not machine.tcm_bytes:  # A GPU is one unit, which does everything.
        return [(Unit.HVX, 0)], {unit: [0] for unit in Unit}
    threads = {Unit.MAIN: 1, Unit.HVX: machine.hvx_threads, Unit.HMX: 1, Unit.DMA: 1}
    lanes = [(unit, thread) for unit, count in threads.items() for thread in range(count)]
    lanes_of = {unit: [n for n, lane in enumerate(lanes) if lane[0] == unit] for unit in threads}
    lanes_of[Unit.ALL] = [n for n, lane in enumerate(lanes) if lane[0] != Unit.DMA]
    return lanes, lanes_of


def _primary(task: Launch | Transfer) -> int | None:
    return task.nodes[0] if task.nodes else None
