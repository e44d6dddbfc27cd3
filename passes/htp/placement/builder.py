"""A program in the making: its buffers, its tasks, and a running guess at their times."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from qcompiler.passes.qhpi.graph.nodes import Value
from qcompiler.qhpi import AnyLayout, Array, Machine, OutputDef
from qcompiler.runtime.program import (
    Buffer,
    Format,
    Launch,
    Memory,
    Program,
    Purpose,
    Region,
    Transfer,
    Unit,
)
from qcompiler.runtime.timing.clock import Clock


class Placed(NamedTuple):
    """A program whose constants are not packed yet."""

    program: Program
    constants: Sequence[Array]
    """The row-major values that the CONSTANT buffers count."""


class ProgramBuilder:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.formats: dict[tuple[OutputDef, AnyLayout], int] = {}
        self.buffers: list[Buffer] = []
        self.tasks: list[Launch | Transfer] = []
        self._writers: list[list[int]] = []
        self._users: list[list[int]] = []
        self._hazards: list[list[int]] = []
        """For each buffer, the tasks that used its memory before."""
        self._ends: list[float] = []
        """When each task ends, with the synchronization latency."""
        self._clock = Clock(machine)

    def format(self, value: Value) -> int:
        return self.formats.setdefault((value.definition, value.layout), len(self.formats))

    def add_buffer(
        self,
        value: Value,
        memory: Memory,
        offset: int,
        size: int,
        over: Iterable[int] = (),
        is_original: bool = False,
    ) -> int:
        """Add a buffer that lies `over` dead ones. Only a tile's first has source regions."""
        regions = tuple([Region(*fields) for fields in value.regions]) if is_original else ()
        self.buffers.append(Buffer(memory, offset, size, self.format(value), regions))
        self._hazards.append([task for old in over for task in self._users[old]])
        self._writers.append([])
        self._users.append([])
        return len(self.buffers) - 1

    def waits(self, reads: Iterable[int], writes: Iterable[int]) -> tuple[int, ...]:
        waits = {task for buffer in reads for task in self._writers[buffer]}
        for buffer in writes:
            waits.update(self._hazards[buffer])
        return tuple(sorted(waits))

    def add_task(
        self, task: Launch | Transfer, reads: Iterable[int], writes: Iterable[int]
    ) -> None:
        index, ready = len(self.tasks), max(map(self._ends.__getitem__, task.waits), default=0.0)
        end = ready + task.cycles
        # The order is not set yet, so err on the early side: the scheduler lets loads pass the
        # writes that wait for a kernel, and may fill a core's stalls with later tasks.
        if task.purpose not in (Purpose.SPILL, Purpose.STORE):
            end = max(end, self._clock.run(task, ready * (task.unit == Unit.DMA), task.cycles))
        self._ends.append(end + self.machine.sync_cycles)
        self.tasks.append(task)
        for buffer in reads:
            self._users[buffer].append(index)
        for buffer in writes:
            self._users[buffer].append(index)
            self._writers[buffer].append(index)

    def earliest_start(self, unit: Unit, reads: Iterable[int]) -> float:
        """Guess when a task could start if memory were no object, erring on the early side."""
        ready = [self._ends[task] for buffer in reads for task in self._writers[buffer]]
        start = max([self._clock.free[unit][0], *ready])
        return max(start - self.machine.sync_cycles, 0.0)

    def done_at(self, buffer: int) -> float:
        return max(map(self._ends.__getitem__, self._users[buffer]), default=0.0)

    def stored_formats(self) -> list[Format]:
        return [Format.of(*key) for key in self.formats]
