"""Packs the constants of placed programs into one list for a blob, each stored once."""

import xxhash
from msgspec.structs import replace

from qcompiler.passes.htp.placement.builder import Placed
from qcompiler.passes.qhpi.kernels.tensors import packed
from qcompiler.qhpi import Array
from qcompiler.runtime.program import Memory, Program


class Emitter:
    def __init__(self) -> None:
        self.constants: list[Array] = []
        self._positions: dict[bytes, int] = {}

    def emit(self, placed: Placed) -> Program:
        program, buffers = placed.program, []
        for buffer in program.buffers:
            if buffer.memory == Memory.CONSTANT:
                layout = program.formats[buffer.format].any_layout
                position = self._store(packed(placed.constants[buffer.offset], layout))
                buffer = replace(buffer, offset=position)
            buffers.append(buffer)
        return replace(program, buffers=buffers)

    def _store(self, data: Array) -> int:
        position = self._positions.setdefault(
            xxhash.xxh3_128_digest(data.data), len(self.constants)
        )
        if position == len(self.constants):
            self.constants.append(data)
        return position
