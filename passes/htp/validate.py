"""The last word on a schedule: it must be right in every order that its waits allow.

This reads only the finished program, and shares no logic with the passes that made it. Waits are
direct, so each rule is a test of set membership and nothing searches the graph.
"""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from itertools import product

from qcompiler.errors import PlanError
from qcompiler.qhpi import Shape
from qcompiler.qhpi.layouts import is_flat, stored_bytes
from qcompiler.runtime.dataflow import describe_buffer, describe_task
from qcompiler.runtime.program import (
    DDR_ALIGNMENT,
    TCM_PAGE_BYTES,
    Launch,
    Memory,
    Program,
    Purpose,
    Transfer,
    Unit,
)

_TCM, _CONSTANT, _INPUT = Memory.TCM, Memory.CONSTANT, Memory.INPUT


def validate(program: Program) -> None:
    """Raise PlanError for the first fault of a program."""
    try:
        _Validator(program).run()
    except PlanError as error:
        raise PlanError(f"the schedule is unsound: {error}") from None


class _Occupancy:
    """The last buffer to lie in each stretch of one memory."""

    def __init__(self, alignment: int) -> None:
        self._alignment = alignment
        self._starts = [0]
        self._buffers: list[int | None] = [None]

    def occupy(self, buffer: int, start: int, size: int) -> set[int]:
        """Give a range to `buffer`, and return the buffers that it displaces."""
        if not size:
            return set()
        stop = start + size + -size % self._alignment
        starts, buffers = self._starts, self._buffers
        displaced = buffers[bisect_right(starts, start) - 1 : bisect_left(starts, stop)]
        low, high = bisect_left(starts, start), bisect_right(starts, stop)
        starts[low:high], buffers[low:high] = (start, stop), (buffer, buffers[high - 1])
        return {old for old in displaced if old is not None}


class _Validator:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._tasks, self._buffers = program.tasks, program.buffers
        self._waits = [set(task.waits) for task in program.tasks]
        self._writers: dict[int, list[int]] = {n: [] for n in range(len(program.buffers))}
        self._readers: dict[int, set[int]] = {n: set() for n in range(len(program.buffers))}

    def run(self) -> None:
        self._check_addresses()
        self._check_issue_order()
        self._find_users()
        self._check_units()
        self._check_data()
        self._check_reuse()

    def _check_addresses(self) -> None:
        formats = self._program.formats
        needs = {n: stored_bytes(f.definition, f.any_layout) for n, f in enumerate(formats)}
        tcm_bytes = self._program.machine.tcm_bytes
        for index, buffer in enumerate(self._buffers):
            if buffer.size < needs.get(buffer.format, math.inf):
                raise PlanError(f"{self._buffer(index)} cannot hold format {buffer.format}")
            in_tcm = buffer.memory == _TCM
            if buffer.offset < 0 or (in_tcm and buffer.offset + buffer.size > tcm_bytes):
                raise PlanError(f"{self._buffer(index)} lies outside its memory")
            if buffer.offset % _alignment(buffer.memory):
                raise PlanError(f"{self._buffer(index)} is misaligned")

    def _check_issue_order(self) -> None:
        """Every wait points backwards in both orders, so no unit can wait for its own queue."""
        if sorted(self._program.issue_order) != list(range(len(self._tasks))):
            raise PlanError("the issue order does not list each task once")
        issued: set[int] = set()
        for index in self._program.issue_order:
            waits = self._waits[index]
            if waits and (max(waits) >= index or not waits <= issued):
                late = max(wait for wait in waits if wait >= index or wait not in issued)
                raise PlanError(f"{self._task(index)} comes before task {late}, which it waits for")
            issued.add(index)

    def _find_users(self) -> None:
        writers, readers = self._writers, self._readers
        for index, task in enumerate(self._tasks):
            try:
                if isinstance(task, Transfer):
                    readers[task.source].add(index)
                    writers[task.target].append(index)
                    continue
                for view in task.inputs:
                    for piece in view.pieces:
                        readers[piece.buffer].add(index)
                for buffer in task.outputs:
                    writers[buffer].append(index)
            except KeyError as error:
                raise PlanError(f"{self._task(index)} uses the missing buffer {error}") from None
        for buffer in (*self._program.inputs, *self._program.outputs):
            if buffer not in writers:
                raise PlanError(f"buffer {buffer}, an input or an output, is missing")

    def _check_units(self) -> None:
        machine = self._program.machine
        threads = machine.hvx_threads
        slices = {Unit.MAIN: 1, Unit.HVX: threads, Unit.HMX: machine.has_hmx, Unit.ALL: threads + 1}
        for index, task in enumerate(self._tasks):
            if isinstance(task, Transfer):
                if task.unit != Unit.DMA:
                    raise PlanError(f"{self._task(index)} is a transfer on {task.unit.name}")
            elif not 0 < task.slices <= slices.get(task.unit, 0):
                raise PlanError(
                    f"{self._task(index)} has {task.slices} slices, and {task.unit.name} can run "
                    f"{slices.get(task.unit, 0):d}"
                )
            elif task.unit == Unit.HMX:
                self._check_hmx_operands(index, task)

    def _check_hmx_operands(self, index: int, launch: Launch) -> None:
        """HMX reaches TCM only. Flat constants are parameters, which the scalar thread reads."""
        pieces = [piece.buffer for view in launch.inputs for piece in view.pieces]
        for buffer in (*launch.outputs, *pieces):
            record = self._buffers[buffer]
            if record.memory != _TCM and not (
                record.memory == _CONSTANT
                and is_flat(self._program.formats[record.format].any_layout)
            ):
                raise PlanError(
                    f"{self._task(index)} runs on HMX, and {self._buffer(buffer)} is not in TCM"
                )

    def _check_data(self) -> None:
        """Each buffer is written whole, once, before anything reads it."""
        inputs, outputs = set(self._program.inputs), set(self._program.outputs)
        for index, buffer in enumerate(self._buffers):
            writers, readers = self._writers[index], self._readers[index]
            if buffer.memory in (_CONSTANT, _INPUT) or index in inputs:
                if writers:
                    raise PlanError(
                        f"{self._task(writers[0])} writes the read-only {self._buffer(index)}"
                    )
                if buffer.memory == _CONSTANT or index in inputs:
                    continue
            if not writers:
                if buffer.size and (readers or index in outputs):
                    raise PlanError(f"{self._buffer(index)} is needed, and nothing writes it")
                continue
            for reader in readers:
                if not self._waits[reader].issuperset(writers):
                    writer = min(set(writers) - self._waits[reader])
                    raise PlanError(
                        f"{self._task(reader)} reads {self._buffer(index)} without waiting for "
                        f"its writer, {self._task(writer)}"
                    )
            if not self._is_written_once(index, [self._tasks[writer] for writer in writers]):
                raise PlanError(
                    f"tasks {writers} do not write each element of {self._buffer(index)} once"
                )

    def _is_written_once(self, buffer: int, writers: list[Launch | Transfer]) -> bool:
        """Only its kernel knows a layout change's share, so that is taken on trust."""
        boxes = [
            (t.target_start, t.extent) for t in writers if isinstance(t, Transfer) and t.extent
        ]
        if len(writers) == 1 and not boxes:
            return True
        shape = self._program.formats[self._buffers[buffer].format].shape
        if any(not len(start) == len(extent) == len(shape) for start, extent in boxes):
            return False
        shares = sum(isinstance(t, Launch) and t.purpose == Purpose.LAYOUT for t in writers)
        if len(boxes) + shares != len(writers):
            return False
        if shares:
            return sum(math.prod(extent) for _, extent in boxes) < math.prod(shape)
        return _tile_exactly(boxes, shape)

    def _check_reuse(self) -> None:
        """A buffer's writers wait for all users of the last buffers there; older ones follow."""
        occupancy = {memory: _Occupancy(_alignment(memory)) for memory in Memory}
        kept = {*self._program.inputs, *self._program.outputs}
        births = [(-1, buffer) for buffer in set(self._program.inputs)]
        births += [(writers[0], buffer) for buffer, writers in self._writers.items() if writers]
        for _, new in sorted(births):
            record = self._buffers[new]
            for old in occupancy[record.memory].occupy(new, record.offset, record.size):
                if old in kept:
                    raise PlanError(
                        f"{self._buffer(new)} overlaps {self._buffer(old)}, an input or an output"
                    )
                users = self._readers[old].union(self._writers[old])
                for writer in self._writers[new]:
                    if unordered := users - self._waits[writer]:
                        self._check_in_place(writer, new, old, unordered)

    def _check_in_place(self, writer: int, new: int, old: int, unordered: set[int]) -> None:
        """The one user that a writer need not wait for is itself, with output 0 on input 0."""
        task = self._tasks[writer]
        if (
            isinstance(task, Launch)
            and task.outputs[0] == new
            and old not in task.outputs
            and self._buffers[new].offset == self._buffers[old].offset
            and [(p.buffer, any(p.origin)) for v in task.inputs[:1] for p in v.pieces]
            == [(old, False)]
        ):
            unordered = unordered - {writer}
        if unordered:
            raise PlanError(
                f"{self._task(writer)} writes {self._buffer(new)} over {self._buffer(old)} while "
                f"{self._task(min(unordered))} may still use it"
            )

    def _task(self, index: int) -> str:
        return describe_task(self._program, index)

    def _buffer(self, index: int) -> str:
        return describe_buffer(self._program, index)


def _alignment(memory: Memory) -> int:
    return TCM_PAGE_BYTES if memory == _TCM else 1 if memory == _CONSTANT else DDR_ALIGNMENT


def _tile_exactly(boxes: list[tuple[Shape, Shape]], shape: Shape) -> bool:
    """Tell whether boxes cover a shape with no gap, overlap or overhang.

    A box is a signed sum of the orthants at its corners, and orthants are linearly independent:
    so the boxes add up to the whole just when their signed corners cancel against its own.
    """
    whole = ((0,) * len(shape), shape)
    cut = [d for d, size in enumerate(shape) if any(s[d] or e[d] != size for s, e in boxes)]
    signs = [math.prod(corner) for corner in product((1, -1), repeat=len(cut))]
    corners: Counter[Shape] = Counter()
    for weight, (start, extent) in [(-1, whole), *[(1, box) for box in boxes]]:
        sides = [(start[dim], start[dim] + extent[dim]) for dim in cut]
        for sign, corner in zip(signs, product(*sides), strict=True):
            corners[corner] += weight * sign
    return not any(corners.values())
