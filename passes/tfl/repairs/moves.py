"""Ops that only move data, written with the moves that the plugin takes."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from qcompiler.dialects import tfl
from qcompiler.passes.lowering.slices import strided_ranges
from qcompiler.passes.tfl.repairs.edit import (
    Edit,
    around,
    element_of,
    integers,
    is_alike,
    made_by,
    shape_of,
    with_size,
    zero_point_of,
)
from qcompiler.passes.tfl.repairs.faults import node_of
from qcompiler.passes.tfl.repairs.repair import Replacement, repair

_MOST_COPIES = 16


@repair("SQUEEZE EXPAND_DIMS SPLIT SPLIT_V UNPACK PACK", "write as RESHAPE")
def as_reshape(op: Any, b: Edit) -> Replacement:
    """SQUEEZE(x), EXPAND_DIMS(x), or a SPLIT or PACK of one part -> RESHAPE(x)"""
    is_whole = len(op.results) == 1 and (op.op != "PACK" or len(op.operands) == 1)
    return op.input if is_whole else None


@repair("RESHAPE", "skip a reshape's middle step")
def merge_reshapes(op: Any, b: Edit) -> Replacement:
    """RESHAPE(RESHAPE(x)) -> RESHAPE(x)"""
    is_idle = is_alike(op.input.type, op.result.type)
    return b.retyped(op.input, op.result.type) if is_idle or made_by(op.input, "RESHAPE") else None


idle_reshapes = replace(merge_reshapes, name="idle-reshapes", when="tidy")
"""Repairs leave reshapes in a row. Merging those needs no timing."""


@repair("CONCATENATION", "leave out empty tensors")
def drop_empty(op: Any, b: Edit) -> Replacement:
    """CONCATENATION(empty, x, y) -> CONCATENATION(x, y)"""
    parts = [part for part in op.inputs if 0 not in shape_of(part)]
    return b.like(op, *parts) if 0 < len(parts) < len(op.inputs) else None


@repair("PACK", "write as CONCATENATION")
def pack_as_concatenation(op: Any, b: Edit) -> Replacement:
    """PACK(x, y) -> CONCATENATION(RESHAPE(x), RESHAPE(y))"""
    shape = shape_of(op.result)
    axis = op.axis % len(shape)
    return b.joined([b.reshaped(part, with_size(shape, axis, 1)) for part in op.inputs], axis)


@repair("UNPACK", "write as slices")
def unpack_as_slices(op: Any, b: Edit) -> Replacement:
    """UNPACK(x) -> RESHAPE(SLICE(x)) for each result"""
    axis = op.axis % len(shape_of(op.input))
    return [b.along(op.input, axis, range(at, at + 1)) for at in range(len(op.results))]


@repair("STRIDED_SLICE", "spell out every axis")
def plain_slice(op: Any, b: Edit) -> Replacement:
    """STRIDED_SLICE with an ellipsis, new or dropped axes -> RESHAPE(SLICE(x))"""
    is_known = all(integers(value) is not None for value in op.inputs[1:])
    masks = op.ellipsis_mask or op.new_axis_mask or op.shrink_axis_mask
    extra = math.prod(shape_of(op.begin)) - len(shape_of(op.input))
    if (
        not is_known
        or not (masks or extra)
        or (op.ellipsis_mask and extra > op.new_axis_mask.bit_count())
    ):
        return None  # LiteRT misreads an ellipsis that stands for no dimension.
    return b.sliced(op.input, strided_ranges(node_of(op, folded=True), shape_of(op.input))[0])


@repair("TRANSPOSE", "count axes from the front")
def plain_permutation(op: Any, b: Edit) -> Replacement:
    """TRANSPOSE(x, [0, -1, 1]) -> TRANSPOSE(x, [0, 2, 1])"""
    order = integers(op.permutation)
    if not order or min(order) >= 0:
        return None
    return b.permuted(op.input, [axis % len(order) for axis in order])


@repair("REVERSE_V2", "reverse one axis at a time")
def reverse_by_axis(op: Any, b: Edit) -> Replacement:
    """REVERSE_V2(x, [1, 2]) -> REVERSE_V2(REVERSE_V2(x, [1]), [2])"""
    if (axes := integers(op.axes)) is None or len(axes) == 1:
        return None
    shape = shape_of(op.input)
    steps = [-1 if {at, at - len(shape)} & {*axes} else 1 for at in range(len(shape))]
    return b.sliced(op.input, [range(n)[::step] for n, step in zip(shape, steps, strict=True)])


@repair("PADV2", "pad with zeros before a max pool of values that are never negative")
def pad_for_max_pool(op: Any, b: Edit) -> Replacement:
    """MAX_POOL_2D(PADV2(RELU(x), lowest)) -> MAX_POOL_2D(PAD(RELU(x)))"""
    pool, source = op.result.get_user_of_unique_use(), op.input.owner
    amounts, fill = tfl.values_of(op.paddings), tfl.values_of(op.value)
    clamps = {getattr(source, key, None) for key in ("op", "fused_activation_function")}
    if not isinstance(pool, tfl.MaxPool2DOp) or amounts is None or fill is None:
        return None
    is_covered = ((1, pool.filter_height, pool.filter_width, 1) > amounts.T).all()
    is_lower = fill.item() <= zero_point_of(op.input) and clamps & {"RELU", "RELU6"}
    if not (is_covered and is_lower and pool.padding == "VALID"):
        return None
    padded = b.pad(op.input, amounts.tolist(), result=op.result.type)
    return {pool.result: b.like(pool, padded)}


@repair("PAD PADV2", "write as CONCATENATION with constants")
def pad_as_concatenation(op: Any, b: Edit) -> Replacement:
    """PADV2(x, amounts, value) -> CONCATENATION(border, x, border) for each axis"""
    amounts, x = tfl.values_of(op.paddings), op.input
    fill = zero_point_of(op.result) if op.value is None else tfl.values_of(op.value)
    if amounts is None:
        return None

    def border(shape: tuple[int, ...]) -> SSAValue:
        if fill is not None:
            return b.stored_as(x, np.full(shape, np.ravel(fill)[0]))
        value = b.reshaped(op.value, [1] * len(shape))
        spread: SSAValue = b.broadcast_to(value, list(shape), shape=shape)
        return spread

    for axis, sizes in enumerate(amounts.tolist()):
        low, high = ([border(with_size(shape_of(x), axis, n))] if n else [] for n in sizes)
        x = b.joined([*low, x, *high], axis)
    return x


@repair("MIRROR_PAD", "write as GATHER")
def mirror_as_gather(op: Any, b: Edit) -> Replacement:
    """MIRROR_PAD(x) of int32 -> GATHER(x, mirrored positions) for each axis"""
    if (amounts := tfl.values_of(op.paddings)) is None or element_of(op.input) != "INT32":
        return None
    x = op.input
    for axis, pair in enumerate(amounts.tolist()):
        x = b.gathered(x, axis, np.pad(np.arange(shape_of(x)[axis]), pair, op.mode.lower()))
    return x


def _repeated(b: Edit, x: SSAValue, axis: int, times: int) -> SSAValue:
    if times <= _MOST_COPIES:
        return b.joined([x] * times, axis)
    return b.gathered(x, axis, np.tile(np.arange(shape_of(x)[axis]), times))


@repair("TILE BROADCAST_TO", "write as CONCATENATION")
def tile_as_concatenation(op: Any, b: Edit) -> Replacement:
    """TILE(x, [1, 3]) -> CONCATENATION(x, x, x)"""
    wanted, x = shape_of(op.result), op.input
    shape = (1,) * (len(wanted) - len(shape_of(x))) + shape_of(x)
    for axis, size in enumerate(wanted if 0 not in wanted else ()):
        if size != shape[axis]:
            x = _repeated(b, b.reshaped(x, around(shape, axis)), 1, size // shape[axis])
            shape = with_size(shape, axis, size)
    return x


@repair("FILL", "write as BROADCAST_TO")
def fill_as_broadcast(op: Any, b: Edit) -> Replacement:
    """FILL(shape, x) -> BROADCAST_TO(x, shape)"""
    shape = shape_of(op.result) or (1,)
    return b.broadcast_to(b.reshaped(op.input, [1] * len(shape)), list(shape), shape=shape)


def _nearest(op: Any, size: int, count: int) -> Any:
    """Return the index that LiteRT reads for each of `count` results, with its float32 steps."""
    is_aligned = op.align_corners and count > 1
    step = np.float32(size - is_aligned) / np.float32(count - is_aligned)
    places = (np.arange(count, dtype=np.float32) + np.float32(0.5 * op.half_pixel_centers)) * step
    return np.minimum(np.floor(places.astype(float) + 0.5 * op.align_corners), size - 1).astype(int)


@repair("RESIZE_NEAREST_NEIGHBOR", "write as copies of rows and columns")
def resize_as_copies(op: Any, b: Edit) -> Replacement:
    """RESIZE_NEAREST_NEIGHBOR(x) -> CONCATENATION(x, x) or GATHER(x), for each axis"""
    x = op.input
    for axis in (2, 1):
        shape, count = shape_of(x), shape_of(op.result)[axis]
        indices, times = _nearest(op, shape[axis], count), count // shape[axis]
        if not np.array_equal(indices, np.arange(shape[axis]).repeat(times)):
            x = b.gathered(x, axis, indices)
        elif axis == 2:  # Side by side in the next dimension, copies are neighbours in this one.
            x = b.reshaped(_repeated(b, x, 3, times), with_size(shape, 2, count))
        else:
            x = _repeated(b, x, 2, times)
    return x


@repair("DEPTH_TO_SPACE SPACE_TO_DEPTH", "write as TRANSPOSE")
def blocks_as_transpose(op: Any, b: Edit) -> Replacement:
    """DEPTH_TO_SPACE(x) -> RESHAPE(TRANSPOSE(RESHAPE(x)))"""
    is_spread, block = op.op == "DEPTH_TO_SPACE", op.block_size
    batch, height, width, depth = shape_of(op.input if is_spread else op.result)
    middle = (width, block) if is_spread else (block, width)
    x = b.reshaped(op.input, (batch * height, *middle, depth // block))
    return b.permuted(x, (0, 2, 1, 3))


@repair("SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND", "write as PAD and TRANSPOSE")
def batches_as_transpose(op: Any, b: Edit) -> Replacement:
    """SPACE_TO_BATCH_ND(x) -> RESHAPE(TRANSPOSE(RESHAPE(PAD(x)))), and the reverse"""
    blocks, amounts = integers(op.block_shape), tfl.values_of(op.operands[2])
    if blocks is None or amounts is None or len(shape_of(op.input)) != len(blocks) + 2:
        return None
    count, amounts = len(blocks), np.pad(amounts.reshape(-1, 2), ((1, 1), (0, 0)))
    batch, *sizes, depth = shape_of(op.result if op.op == "SPACE_TO_BATCH_ND" else op.input)
    batch //= math.prod(blocks)
    order = [*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), 2 * count + 1]
    if op.op == "SPACE_TO_BATCH_ND":
        split = [batch, *(n for pair in zip(sizes, blocks, strict=True) for n in pair), depth]
        is_plain = zero_point_of(op.input) == zero_point_of(op.result)
        x = b.reshaped(b.padded(op.input, amounts.tolist()), split)
        return b.permuted(x, order) if is_plain else None
    x = b.reshaped(op.input, (*blocks, batch, *sizes, depth))
    x = b.permuted(x, np.argsort(order).tolist())
    whole = b.reshaped(x, (batch, *np.multiply(sizes, blocks), depth))
    return b.padded(whole, (-amounts).tolist())
