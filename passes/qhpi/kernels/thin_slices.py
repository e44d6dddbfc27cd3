"""Views that take a thin slice of each of many tiles, as the tiles of a transpose do.

If those tiles overflow TCM, each reader would fill them all again, and the work would grow as the
square of their number. So they are joined once, in DDR, and each reader takes one box from there.
"""

from operator import add, sub
from typing import NamedTuple

from qcompiler.passes.qhpi.graph.nodes import Box, Value
from qcompiler.passes.qhpi.kernels.views import origin_of, pieces_of, shows_only
from qcompiler.qhpi import MemLoc, Shape
from qcompiler.qhpi.layouts import stored_bytes

_THIN = 4
"""A view takes thin slices if its tiles hold this many times its own elements."""


class Joined(NamedTuple):
    """Whole tiles, side by side."""

    pieces: tuple[tuple[Value, Box], ...]
    shape: Shape


def joined_thin_slices(view: Value, tcm_bytes: int) -> tuple[Joined, Box] | None:
    """Return the tensor that a view of thin slices should be read from, and its box there."""
    pieces = pieces_of(view)
    tiles = [tile for tile, _ in pieces]
    if (
        any(tile.memory != MemLoc.TCM_ONLY for tile in tiles)
        or sum(tile.definition.size for tile in tiles) < _THIN * view.definition.size
        or sum(stored_bytes(tile.definition, tile.layout) for tile in tiles) <= tcm_bytes
        or not all(shows_only(box, tile.shape, view.shape) for tile, box in pieces)
    ):
        return None
    starts = [origin_of(box) for _, box in pieces]
    ends = [tuple(map(add, start, tile.shape)) for start, tile in zip(starts, tiles, strict=True)]
    low, high = (
        tuple(map(pick, zip(*at, strict=True))) for pick, at in ((min, starts), (max, ends))
    )
    origin = (0,) * len(low)
    placed = tuple(
        (tile, Box(origin, tuple(map(sub, start, low)), tile.shape))
        for tile, start in zip(tiles, starts, strict=True)
    )
    window = Box(tuple(map(sub, origin, low)), origin, view.shape)
    return Joined(placed, tuple(map(sub, high, low))), window
