"""A program's inputs and outputs in the caller's own memory, which saves a copy of each."""

from qcompiler.runtime.dataflow import reads, writes
from qcompiler.runtime.memory import Arenas
from qcompiler.runtime.native import Loop
from qcompiler.runtime.program import Launch, Memory, Program


class Edges:
    """Points the loop's transfers at other addresses. Kernels keep those they were bound to."""

    def __init__(self, planned: list[int], ends: list[tuple[memoryview, int, int, int]]) -> None:
        self.planned = self._addresses = planned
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
                ends.append((arguments, word, position, arguments[word] - planned[position]))
        return cls(planned, ends)

    def move_to(self, addresses: list[int]) -> None:
        if addresses != self._addresses:
            self._addresses = []  # A Ctrl-C may leave the move half done.
            for arguments, word, position, offset in self._ends:
                arguments[word] = addresses[position] + offset
            self._addresses = addresses
