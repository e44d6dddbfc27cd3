"""A program's inputs and outputs in the caller's own memory, which saves a copy of each."""

from typing import NamedTuple

import numpy as np

from qcompiler.qhpi import Array
from qcompiler.runtime.dataflow import reads, writes
from qcompiler.runtime.memory import Arenas, address_of
from qcompiler.runtime.native import Loop, function_address
from qcompiler.runtime.program import Launch, Memory, Program


class NativeRun(NamedTuple):
    """`function(program, addresses, threads)` is `qc_run_at` of `loop.c`."""

    function: int
    program: int
    keep_alive: object


class Edges:
    """Points the loop's transfers at other addresses. Kernels keep those they were bound to."""

    def __init__(self, planned: list[int], ends: list[tuple[Array, int, int, int]]) -> None:
        self.planned = planned
        """Where each input, and then each output, lies in the program's own DDR."""
        self._ends = ends
        """A transfer's arguments, which of them is an address, in which edge, and how far in."""

    @classmethod
    def of(cls, program: Program, arenas: Arenas, loop: Loop) -> "Edges | None":
        """Return None unless the edges are all apart, and only transfers touch them."""
        buffers = [*program.inputs, *program.outputs]
        positions = {buffer: position for position, buffer in enumerate(buffers)}
        has_own_outputs = all(program.buffers[at].memory == Memory.OUTPUT for at in program.outputs)
        if arenas.apart or not has_own_outputs or len(positions) < len(buffers):
            return None
        planned, ends = [*map(arenas.address, buffers)], []
        for index, task in enumerate(program.tasks):
            for word, buffer in enumerate((*reads(task), *writes(task))):
                if program.buffers[buffer].memory not in (Memory.INPUT, Memory.OUTPUT):
                    continue
                if isinstance(task, Launch) or buffer not in positions:
                    return None
                arguments, position = loop.arguments(index), positions[buffer]
                ends.append((arguments, word, position, int(arguments[word]) - planned[position]))
        return cls(planned, ends)

    def move_to(self, addresses: list[int]) -> None:
        for arguments, word, position, offset in self._ends:
            arguments[word] = addresses[position] + offset

    def native_run(self, loop: Loop, useful_threads: int) -> NativeRun:
        rows = [(address_of(arguments[word:]), *rest) for arguments, word, *rest in self._ends]
        ends = np.array(rows, np.int64)
        steps = address_of(loop.table), len(loop.table)
        program = np.array([*steps, useful_threads, address_of(ends), len(ends)], np.int64)
        return NativeRun(function_address("qc_run_at"), address_of(program), (loop, ends, program))
