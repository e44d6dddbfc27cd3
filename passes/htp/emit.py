"""Packs the constants of placed programs into one list for a blob, so that each is stored once.

Programs may cut one weight into different tiles. Tiles are therefore compared in granules, of 32
rows or of one group of channels, and those that share some become ranges of one array.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby, pairwise

import numpy as np
import xxhash
from msgspec import Struct
from msgspec.structs import replace

from qcompiler.passes.htp.placement.builder import Placed
from qcompiler.passes.qhpi.kernels.tensors import packed
from qcompiler.qhpi import AnyLayout, Array, chunked_layout
from qcompiler.qhpi.layouts import is_flat
from qcompiler.runtime.program import DDR_ALIGNMENT, Memory, Program
from qcompiler.runtime.sections import joined

_GRANULE_ROWS = 32
_LEAST_GRANULE_BYTES = 512

_Tile = tuple[bytes, ...]
"""The digests of a tile's granules."""


class _Granule(Struct, frozen=True):
    """A range of the first tile that has it."""

    tile: Array
    start: int
    stop: int


class Emitter:
    def __init__(self) -> None:
        self._positions: dict[_Tile, int] = {}
        self._granules: dict[bytes, _Granule] = {}
        self._next: dict[bytes, bytes] = {}
        self._previous: dict[bytes, bytes] = {}
        self._apart: dict[_Tile, Array] = {}
        """The tiles that can be no range, as their granules have other neighbours elsewhere."""

    def emit(self, placed: Placed) -> Program:
        program, buffers = placed.program, []
        for buffer in program.buffers:
            if buffer.memory == Memory.CONSTANT:
                layout = program.formats[buffer.format].any_layout
                buffer = replace(
                    buffer, offset=self._store(placed.constants[buffer.offset], layout)
                )
            buffers.append(buffer)
        return replace(program, buffers=buffers)

    def constants(self) -> list[Array]:
        """Return what the buffers count, once every program is emitted."""
        places: dict[bytes, tuple[Array, int, int]] = {}
        for head in [digest for digest in self._granules if digest not in self._previous]:
            chain = list(self._chain(head))
            granules = [self._granules.pop(digest) for digest in chain]
            whole = joined(_runs(granules))
            borders = accumulate([own.stop - own.start for own in granules], initial=0)
            places |= {d: (whole, *span) for d, span in zip(chain, pairwise(borders), strict=True)}

        def data(tile: _Tile) -> Array:
            if tile in self._apart:
                return self._apart[tile]
            if tile[0] not in places:  # Tiles that follow each other in a circle.
                granules = map(self._granules.__getitem__, tile)
                return np.concatenate([own.tile[own.start : own.stop] for own in granules])
            whole, start, _ = places[tile[0]]
            return whole[start : places[tile[-1]][2]]

        return list(map(data, self._positions))

    def _store(self, values: Array, layout: AnyLayout) -> int:
        data = packed(values, layout)
        step = _granule_bytes(values, layout, data.size)
        spans, memory = [*pairwise([*range(0, data.size or 1, step), data.size])], data.data
        tile = tuple([xxhash.xxh3_128_digest(memory[start:stop]) for start, stop in spans])
        if tile not in self._positions:
            self._positions[tile] = len(self._positions)
            if self._link(tile):
                for digest, span in zip(tile, spans, strict=True):
                    self._granules.setdefault(digest, _Granule(data, *span))
            else:
                self._apart[tile] = data
        return self._positions[tile]

    def _link(self, tile: Sequence[bytes]) -> bool:
        pairs = list(pairwise(tile))
        agrees = all(self._next.get(a, b) == b and self._previous.get(b, a) == a for a, b in pairs)
        if not agrees or len(set(tile)) < len(tile):
            return False
        self._next.update(pairs)
        self._previous.update((b, a) for a, b in pairs)
        return True

    def _chain(self, digest: bytes | None) -> Iterator[bytes]:
        while digest:
            yield digest
            digest = self._next.get(digest)


def _runs(chain: Sequence[_Granule]) -> list[Array]:
    """Return the bytes of a chain. Neighbours that are of one tile lie side by side in it."""
    runs = [list(run) for _, run in groupby(chain, lambda granule: id(granule.tile))]
    return [run[0].tile[run[0].start : run[-1].stop] for run in runs]


def _granule_bytes(values: Array, layout: AnyLayout, nbytes: int) -> int:
    if is_flat(layout):
        size = _GRANULE_ROWS * values.shape[-1] * values.itemsize if values.ndim else 0
    else:
        chunked = chunked_layout(layout)
        size = nbytes // max(chunked.grid(values.shape)[chunked.table_order[0]], 1)
    is_useful = size >= _LEAST_GRANULE_BYTES and size % DDR_ALIGNMENT == 0
    return size if is_useful else max(nbytes, 1)
