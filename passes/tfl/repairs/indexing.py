"""Reading and writing at indices."""

import math
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from qcompiler.dialects import tfl
from qcompiler.passes.tfl.plugin.obstacles import updates_another_axis
from qcompiler.passes.tfl.repairs.edit import (
    Edit,
    around,
    element_of,
    integers,
    made_by,
    shape_of,
    with_size,
)
from qcompiler.passes.tfl.repairs.faults import node_of
from qcompiler.passes.tfl.repairs.repair import Replacement, repair


@repair("GATHER", "gather with a list of indices, or slice")
def gather_by_list(op: Any, b: Edit) -> Replacement:
    """GATHER(x, scalar index) -> RESHAPE(SLICE(x)), or RESHAPE(GATHER(x, [index]))"""
    if op.batch_dims or len(shape_of(op.indices)) == 1:
        return None
    return b.gathered(op.input, op.axis % len(shape_of(op.input)), op.indices)


@repair("GATHER", "gather from all batches at once")
def gather_without_batches(op: Any, b: Edit) -> Replacement:
    """GATHER(x, indices) with batch_dims -> GATHER(x as one table, indices + offsets)"""
    if not op.batch_dims or element_of(op.indices) != "INT32":
        return None
    shape, lookups = shape_of(op.input), shape_of(op.indices)
    batches = math.prod(lookups[: op.batch_dims])
    outer, rows, inner = around(shape, op.axis % len(shape))
    offsets = np.arange(outer, dtype=np.int32).reshape(batches, -1, 1) * rows
    indices = b.reshaped(op.indices, (batches, 1, math.prod(lookups) // batches))
    return b.gathered(b.reshaped(op.input, (outer * rows, inner)), 0, b.add(indices, offsets))


def flat_indices(b: Edit, indices: SSAValue, sizes: tuple[int, ...]) -> Any:
    """Return rows of coordinates as positions in a flat array of those sizes."""
    strides = np.array([math.prod(sizes[at + 1 :]) for at in range(len(sizes))], np.int32)
    if (known := tfl.values_of(indices)) is not None:
        return b.constant((known.reshape(-1, len(sizes)) @ strides).astype(np.int32))
    count = math.prod(shape_of(indices)) // len(sizes)
    rows = b.reshaped(b.cast_to(indices, "INT32"), (count, len(sizes)))
    return b.sum(b.mul(rows, strides), [1]) if len(sizes) > 1 else rows


@repair("GATHER_ND", "write as GATHER, SLICE or RESHAPE")
def gather_nd_as_gather(op: Any, b: Edit) -> Replacement:
    """GATHER_ND(x, coordinates) -> GATHER(x as rows, positions), or RESHAPE(x) if nothing moves"""
    shape, count = shape_of(op.input), (*shape_of(op.indices)[-1:], 0)[0]
    if not count:
        return None
    table = b.reshaped(op.input, (math.prod(shape[:count]), math.prod(shape[count:])))
    return b.gathered(table, 0, flat_indices(b, op.indices, shape[:count]))


@repair("ONE_HOT", "write as a comparison")
def one_hot_as_select(op: Any, b: Edit) -> Replacement:
    """ONE_HOT(indices, depth, on, off) -> SELECT_V2(EQUAL(indices, 0 .. depth), on, off)"""
    shape = shape_of(op.result)
    if element_of(op.indices) != "INT32":
        return None
    outer, depth, inner = around(shape, op.axis % len(shape))
    classes = np.arange(depth, dtype=np.int32).reshape(1, depth, 1)
    is_hot = b.equal(b.reshaped(op.indices, (outer, 1, inner)), classes)
    on, off = (b.reshaped(value, (1, 1, 1)) for value in (op.input, op.off_value))
    return b.selected(is_hot, on, off)


@repair("SELECT", "write as SELECT_V2")
def select_by_rows(op: Any, b: Edit) -> Replacement:
    """SELECT(a condition for each row, x, y) -> SELECT_V2(RESHAPE(condition), x, y)"""
    rank, given = len(shape_of(op.result)), shape_of(op.condition)
    if len(given) != 1 or rank < 2:
        return None
    condition = b.reshaped(op.condition, (*given, *[1] * (rank - 1)))
    return b.selected(condition, op.lhs, op.rhs)


@repair("SCATTER_ND", "give the indices two dimensions")
def scatter_by_rows(op: Any, b: Edit) -> Replacement:
    """SCATTER_ND(indices of any rank, x) -> SCATTER_ND(rows of indices, RESHAPE(x))"""
    *lookups, count = shape_of(op.indices) or (0,)
    if not count or len(lookups) == 1:
        return None
    rows, shape = math.prod(lookups), shape_of(op.result)
    updates = b.reshaped(op.input, (rows, *shape[count:]))
    return b.like(op, b.reshaped(op.indices, (rows, count)), updates, list(shape))


def _start(b: Edit, starts: SSAValue, axis: int) -> SSAValue | int:
    """Exports pack each start from scalars, most of which are constants."""
    if (known := integers(starts)) is not None:
        return known[axis]
    parts = made_by(starts, "PACK", "CONCATENATION")
    if not parts or len(parts.inputs) != shape_of(starts)[0]:
        return b.along(starts, 0, range(axis, axis + 1))
    return (
        known[0] if (known := integers(parts.inputs[axis])) else b.reshaped(parts.inputs[axis], [1])
    )


@repair("DYNAMIC_UPDATE_SLICE", "write a cache with a mask of its positions")
def update_as_select(op: Any, b: Edit) -> Replacement:
    """DYNAMIC_UPDATE_SLICE(cache, new, start)
    -> SELECT_V2(position is not in start .. start + n, cache, GATHER(new, position - start))
    """
    if element_of(op.start_indices) != "INT32" or 0 in shape_of(op.update):
        return None
    shape, update, mask = shape_of(op.input), op.update, None
    for axis, (size, count) in enumerate(zip(shape, shape_of(update), strict=True)):
        if count == size:  # LiteRT moves a start so that the update fits.
            continue
        start, positions = _start(b, op.start_indices, axis), np.arange(size, dtype=np.int32)
        along = with_size([1] * len(shape), axis, size)
        if isinstance(start, int):
            offsets = positions - min(max(start, 0), size - count)
            sources: Any = np.clip(offsets, 0, count - 1)
            is_old = b.constant((sources != offsets).reshape(along))
        else:
            offsets = b.sub(positions, b.minimum(b.maximum(start, 0), size - count))
            sources = b.minimum(b.maximum(offsets, 0), count - 1) if count > 1 else 0
            is_old = b.reshaped(b.not_equal(offsets, sources), along)
        update = b.gathered(update, axis, sources) if count > 1 else update
        mask = b.logical_or(mask, is_old) if mask else is_old
    if mask and op.result.type.quantization and shape_of(update) != shape:
        update = b.broadcast_to(update, list(shape), shape=shape)  # See `broadcast-select`.
    return b.selected(mask, op.input, update) if mask else update


@repair(
    "DYNAMIC_UPDATE_SLICE", "rewrite a cache update that the plugin would get wrong", when="always"
)
def misread_update(op: Any, b: Edit) -> Replacement:
    """DYNAMIC_UPDATE_SLICE that the plugin takes, though not along axis 1 -> SELECT_V2, as above

    That is so for one position of a cache of [1, head, position, depth], as a decoder writes it.
    """
    is_misread = b.mender.is_plugins(op) and updates_another_axis(node_of(op))
    return update_as_select.build(op, b) if is_misread else None
