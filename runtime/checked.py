"""Checked runs: every access is held against the plan, and free memory is poisoned."""

import math
import random
from collections.abc import Callable, Iterator

import numpy as np
import xxhash

from qcompiler.errors import PlanError
from qcompiler.qhpi import Array
from qcompiler.runtime import dataflow
from qcompiler.runtime.memory import Arenas, high_water_marks
from qcompiler.runtime.program import (
    DDR_ALIGNMENT,
    TCM_PAGE_BYTES,
    Launch,
    Memory,
    Program,
    Purpose,
    Transfer,
)

POISON = 0xFF
"""As a float of any width, it is a NaN."""

_NOBODY = -1
_GUARD_BYTES = 256
"""How far on each side of its outputs a launch is watched. Other strays are found later."""


def random_order(program: Program, seed: int) -> Iterator[int]:
    """Yield the tasks in a random order that respects their waits, and nothing else."""
    generator = random.Random(seed)
    unmet = [len(task.waits) for task in program.tasks]
    waiters: list[list[int]] = [[] for _ in program.tasks]
    for index, task in enumerate(program.tasks):
        for wait in task.waits:
            waiters[wait].append(index)
    ready = [index for index, count in enumerate(unmet) if not count]
    while ready:
        choice = generator.randrange(len(ready))
        ready[choice], ready[-1] = ready[-1], ready[choice]
        index = ready.pop()
        yield index
        for waiter in waiters[index]:
            unmet[waiter] -= 1
            if not unmet[waiter]:
                ready.append(waiter)


class Checker:
    """Follows one run, from when its inputs are in place. It raises PlanError.

    `on_complete` is called with each buffer once it is written, and may change it.
    """

    def __init__(
        self, program: Program, arenas: Arenas, on_complete: Callable[[int], None]
    ) -> None:
        self._program = program
        self._arenas = arenas
        self._on_complete = on_complete
        self._writers = dataflow.writers(program)
        self._readers = dataflow.readers(program)
        self._unwritten = [len(tasks) for tasks in self._writers]
        self._unread = [len(tasks) for tasks in self._readers]
        self._done = [False] * len(program.tasks)
        self._kept = {*program.inputs, *program.outputs}
        self._digests: dict[int, int] = {}
        """Of each buffer that is complete and live."""
        self._displaced: dict[int, list[int]] = {}
        """For each buffer that has been begun, the buffers that last lay there."""
        self._guards: list[tuple[int, Array, bytes]] = []
        self._owners: dict[Memory, Array] = {}
        """The last buffer in each granule of each memory."""
        for memory, end in high_water_marks(program).items():
            granules = -(-end // _granule(memory)) + 1
            self._owners[memory] = np.full(granules, _NOBODY, np.int32)
            if memory != Memory.INPUT:
                arenas.areas[memory][: granules * _granule(memory)] = POISON
        for buffer in program.inputs:
            if self._take(buffer):
                raise PlanError(f"the input {self._buffer(buffer)} overlaps another")
            self._complete(buffer)

    def before(self, index: int, source_destructive: bool) -> None:
        task = self._program.tasks[index]
        waits = set(task.waits)
        for buffer in dataflow.reads(task):
            self._check_read(index, waits, buffer)
        in_place = dataflow.overwritten_input(self._program, task) if source_destructive else None
        for position, buffer in enumerate(dataflow.writes(task)):
            self._check_write(index, waits, buffer, None if position else in_place)
        if isinstance(task, Launch):
            self._guards = self._guards_of(task)

    def after(self, index: int) -> None:
        task = self._program.tasks[index]
        self._done[index] = True
        for buffer, guard, before in self._guards:
            if guard.tobytes() != before:
                raise PlanError(
                    f"{self._task(index)} wrote outside its output, {self._buffer(buffer)}"
                )
        self._guards = []
        overwritten = {old for new in dataflow.writes(task) for old in self._displaced[new]}
        if isinstance(task, Launch) and task.outputs[0] in self._arenas.apart:
            overwritten.add(task.inputs[0].pieces[0].buffer)
        for buffer in dataflow.reads(task):
            if isinstance(task, Launch) and buffer not in overwritten and self._changed(buffer):
                raise PlanError(f"{self._task(index)} wrote to its input, {self._buffer(buffer)}")
            self._unread[buffer] -= 1
            self._free_if_dead(buffer)
        for buffer in dataflow.writes(task):
            self._unwritten[buffer] -= 1
            if not self._unwritten[buffer]:
                self._check_coverage(buffer)
                self._complete(buffer)
                self._free_if_dead(buffer)

    def finish(self) -> None:
        for buffer in self._program.outputs:
            if self._is_stored(buffer) and buffer not in self._digests:
                raise PlanError(f"no task writes the output, {self._buffer(buffer)}")
            if self._changed(buffer):
                raise PlanError(f"a kernel wrote outside its operands, into {self._buffer(buffer)}")
        for memory in (Memory.TCM, Memory.SCRATCH):
            self._check_poison(memory, 0, self._owners[memory].size * _granule(memory))

    def _check_read(self, index: int, waits: set[int], buffer: int) -> None:
        if self._is_stored(buffer):
            if not self._writers[buffer] and buffer not in self._program.inputs:
                raise PlanError(
                    f"{self._task(index)} reads {self._buffer(buffer)}, which nothing writes"
                )
            for writer in self._writers[buffer]:
                if writer not in waits:
                    raise PlanError(
                        f"{self._task(index)} reads {self._buffer(buffer)} without waiting for "
                        f"its writer, {self._task(writer)}"
                    )
        # Many transfers may each take a little of a large buffer: the last one checks it.
        thorough = isinstance(self._program.tasks[index], Launch) or self._unread[buffer] == 1
        if thorough and self._changed(buffer):
            raise PlanError(
                f"{self._task(index)} reads {self._buffer(buffer)}, which has changed since it "
                "was written: an earlier kernel wrote outside its operands"
            )

    def _check_write(self, index: int, waits: set[int], buffer: int, in_place: int | None) -> None:
        first = buffer not in self._displaced
        if first:
            self._displaced[buffer] = self._take(buffer)
        for old in self._displaced[buffer]:
            clash = f"{self._task(index)} writes {self._buffer(buffer)} over {self._buffer(old)}"
            if old in self._kept or old in dataflow.writes(self._program.tasks[index]):
                raise PlanError(f"{clash}, which is an output")
            for user in self._writers[old] + self._readers[old]:
                if user not in waits and not (user == index and old == in_place):
                    state = "without waiting for" if self._done[user] else "which is still live for"
                    raise PlanError(f"{clash}, {state} {self._task(user)}")
        if first and in_place not in self._displaced[buffer]:
            record = self._program.buffers[buffer]
            self._check_poison(record.memory, record.offset, record.offset + record.size)

    def _check_coverage(self, buffer: int) -> None:
        """See that transfers of boxes write each element once. A launch's share is not known."""
        tasks = [self._program.tasks[writer] for writer in self._writers[buffer]]
        boxes = [task for task in tasks if isinstance(task, Transfer) and task.extent]
        partial = sum(
            isinstance(task, Launch) and task.purpose != Purpose.COMPUTE for task in tasks
        )
        sound = len(tasks) == 1 or len(tasks) == len(boxes) + partial
        if sound and boxes:
            written = np.zeros(self._arenas.geometry(buffer).shape, np.bool_)
            for box in boxes:
                corners = zip(box.target_start, box.extent, strict=True)
                written[tuple(slice(at, at + size) for at, size in corners)] = True
            count = np.count_nonzero(written)
            disjoint = count == sum(math.prod(box.extent) for box in boxes)
            sound = bool(disjoint and (partial or count == written.size))
        if not sound:
            raise PlanError(
                f"tasks {self._writers[buffer]} do not write each element of "
                f"{self._buffer(buffer)} exactly once"
            )

    def _check_poison(self, memory: Memory, start: int, stop: int) -> None:
        free = self._arenas.areas[memory][start:stop]
        if free.min(initial=POISON) != POISON:
            at = start + int(np.argmax(free != POISON))
            raise PlanError(
                f"a kernel wrote outside its operands, to free memory at {at} in {memory.name}"
            )

    def _guards_of(self, launch: Launch) -> list[tuple[int, Array, bytes]]:
        """Return the bytes around each output, as far as they belong to no other output."""
        records = [self._program.buffers[buffer] for buffer in launch.outputs]
        guards = []
        for buffer, record in zip(launch.outputs, records, strict=True):
            start, stop = record.offset, record.offset + self._arenas.geometry(buffer).nbytes
            others = [r for r in records if r.memory == record.memory and r is not record]
            low = max(
                [0, start - _GUARD_BYTES, *(r.offset + r.size for r in others if r.offset < start)]
            )
            high = min([stop + _GUARD_BYTES, *(r.offset for r in others if r.offset >= start)])
            area = self._arenas.areas[record.memory]
            guards += [
                (buffer, side, side.tobytes()) for side in (area[low:start], area[stop:high])
            ]
        return guards

    def _take(self, buffer: int) -> list[int]:
        """Make a buffer the owner of its memory, and return the previous owners."""
        owners = self._granules(buffer)
        previous = sorted(set(owners.tolist()) - {_NOBODY})
        owners[:] = buffer
        return previous

    def _complete(self, buffer: int) -> None:
        self._on_complete(buffer)
        self._digests[buffer] = self._digest(buffer)

    def _free_if_dead(self, buffer: int) -> None:
        record = self._program.buffers[buffer]
        if self._unread[buffer] or buffer in self._kept or not self._is_stored(buffer):
            return
        del self._digests[buffer]
        # A launch in place has taken the first granules over; its own bytes may end before they do.
        owners = self._granules(buffer)
        taken = 0 if owners[0] == buffer else self._arenas.geometry(int(owners[0])).nbytes
        self._arenas.areas[record.memory][record.offset + taken : record.offset + record.size] = (
            POISON
        )

    def _changed(self, buffer: int) -> bool:
        digest = self._digest(buffer)
        return self._digests.setdefault(buffer, digest) != digest

    def _digest(self, buffer: int) -> int:
        return xxhash.xxh3_64_intdigest(self._arenas.bytes_of(buffer).data)

    def _granules(self, buffer: int) -> Array:
        record = self._program.buffers[buffer]
        granule = _granule(record.memory)
        stop = -(-(record.offset + record.size) // granule)
        return self._owners[record.memory][record.offset // granule : stop]

    def _is_stored(self, buffer: int) -> bool:
        """Tell whether a buffer has bytes that a run must put in place."""
        record = self._program.buffers[buffer]
        return record.memory != Memory.CONSTANT and record.size > 0

    def _task(self, index: int) -> str:
        return dataflow.describe_task(self._program, index)

    def _buffer(self, index: int) -> str:
        return dataflow.describe_buffer(self._program, index)


def _granule(memory: Memory) -> int:
    return TCM_PAGE_BYTES if memory == Memory.TCM else DDR_ALIGNMENT
