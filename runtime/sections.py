"""Constants that are ranges of one array stay so, in a file and in a copy."""

import mmap
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from qcompiler.qhpi import Array
from qcompiler.runtime.program import DDR_ALIGNMENT


class Sections(NamedTuple):
    arrays: list[Array]
    """Bytes, in the order of their first constants."""
    ranges: list[tuple[int, int, int]]
    """Of each constant: its section, its start there, and its size."""

    def constants(self) -> list[Array]:
        return [self.arrays[section][start : start + size] for section, start, size in self.ranges]


def sections_of(constants: Sequence[Array]) -> Sections:
    """Merge the constants that overlap in memory."""
    flat = [np.ascontiguousarray(constant).reshape(-1).view(np.uint8) for constant in constants]
    addresses = [array.ctypes.data for array in flat]
    leaders, sizes, leader = [0] * len(flat), dict[int, int](), -1
    for at in sorted(range(len(flat)), key=addresses.__getitem__):
        start = addresses[at] - addresses[leader]
        if leader < 0 or start >= sizes[leader] or start % DDR_ALIGNMENT:
            leader, start = at, 0
        leaders[at], sizes[leader] = leader, max(sizes.get(leader, 0), start + flat[at].size)
    numbers = {leader: number for number, leader in enumerate(dict.fromkeys(leaders))}
    ranges = [
        (numbers[leader], addresses[at] - addresses[leader], flat[at].size)
        for at, leader in enumerate(leaders)
    ]
    return Sections([_extended(flat[leader], sizes[leader]) for leader in numbers], ranges)


def joined(pieces: Sequence[Array]) -> Array:
    """Return byte arrays end to end, without a copy if that is how they lie."""
    places = ((piece.ctypes.data, piece.size, _owner(piece)) for piece in pieces)
    if all(at + size == b[0] and owner is b[2] for (at, size, owner), b in pairwise(places)):
        return _extended(pieces[0], sum(piece.size for piece in pieces))
    whole = np.concatenate(pieces)
    whole.flags.writeable = False
    return whole


def is_borrowed(array: Array) -> bool:
    """Tell whether an array lies in another's memory, such as a model's bytes or its file."""
    return not isinstance(_owner(array), np.ndarray)


def _extended(first: Array, size: int) -> Array:
    return first if size == first.size else as_strided(first, (size,), (1,), writeable=False)


def _owner(holder: object) -> object:
    while (base := getattr(holder, "base", None)) is not None:
        holder = base
    if isinstance(holder, memoryview) and isinstance(holder.obj, mmap.mmap | bytes):
        return holder.obj
    return holder
