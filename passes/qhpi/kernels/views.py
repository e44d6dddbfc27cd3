"""When a kernel can read tiles where they lie."""

from collections.abc import Sequence
from operator import sub

from qcompiler.passes.qhpi.graph.nodes import CONSTANT, VIEW, Box, Value
from qcompiler.qhpi import AnyLayout, Shape, Signature, chunked_layout
from qcompiler.qhpi.layouts import is_flat
from qcompiler.runtime.timing.costs import contiguous_runs


def pieces_of(value: Value) -> Sequence[tuple[Value, Box]]:
    if value.op.kind == VIEW:
        return list(zip(value.op.operands, value.op.detail, strict=True))
    origin = (0,) * len(value.shape)
    return [(value, Box(origin, origin, value.shape))]


def origin_of(box: Box) -> Shape:
    """Return where a piece's first element lies in the view."""
    return tuple(map(sub, box.target_start, box.source_start))


def padding_of(value: Value) -> Shape | None:
    """Return where a view begins inside its first block."""
    if value.op.kind != VIEW or is_flat(value.layout):
        return None
    return _padding(value.op.detail[0], chunked_layout(value.layout).chunk)


def is_readable_in_place(value: Value, signature: Signature, layout: AnyLayout) -> bool:
    if value.op.kind != VIEW:
        return value.layout == layout and value.op.kind != CONSTANT
    pieces = pieces_of(value)
    if any(tile.layout != layout or tile.op.kind == CONSTANT for tile, _ in pieces):
        return False
    tile, box = pieces[0]
    if len(pieces) == 1 and tile.shape == value.shape:
        return True
    if is_flat(layout):
        return len(pieces) == 1 and contiguous_runs(box.extent, box.extent, tile.shape) == 1
    if not signature.is_indirect(layout):
        return False
    chunk = chunked_layout(layout).chunk
    padding = _padding(box, chunk)
    if any(padding) and (padding[-1] or not signature.allow_padding):
        return False
    return all(
        _padding(box, chunk) == padding and shows_only(box, tile.shape, value.shape)
        for tile, box in pieces
    )


def _padding(box: Box, chunk: Shape) -> Shape:
    return tuple(
        [(s - t) % c for s, t, c in zip(box.source_start, box.target_start, chunk, strict=True)]
    )


def shows_only(box: Box, tile: Shape, view: Shape) -> bool:
    """Tell whether the rest of a tile lies outside the view, as a block table shows all of it."""
    for source, target, length, tile_size, view_size in zip(*box, tile, view, strict=True):
        if (source and target) or (source + length < tile_size and target + length < view_size):
            return False
    return True
