"""Ops on more dimensions than the NPU takes. The reshapes between two such ops then cancel."""

import math
from typing import Any

import numpy as np

from qcompiler.dialects import tfl
from qcompiler.passes.lowering.slices import strided_ranges
from qcompiler.passes.tfl.repairs.edit import (
    Edit,
    around,
    integers,
    merged_dimensions,
    shape_of,
    with_size,
)
from qcompiler.passes.tfl.repairs.faults import node_of
from qcompiler.passes.tfl.repairs.repair import Replacement, repair
from qcompiler.tflite.records import Shape

ELEMENTWISE = """ABS ADD CAST CEIL COS DEQUANTIZE DIV ELU EQUAL EXP FLOOR FLOOR_DIV FLOOR_MOD GELU
GREATER GREATER_EQUAL HARD_SWISH LEAKY_RELU LESS LESS_EQUAL LOG LOGICAL_AND LOGICAL_NOT LOGICAL_OR
LOGISTIC MAXIMUM MINIMUM MUL NEG NOT_EQUAL POW PRELU QUANTIZE RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1
ROUND RSQRT SELECT SELECT_V2 SIGN SIN SQRT SQUARE SQUARED_DIFFERENCE SUB TANH"""
_SUMMARY = "merge dimensions"


def _is_deep(op: tfl.NodeOp) -> bool:
    """Every op takes four dimensions. Scales for each channel hold on to their axis."""
    types = [tfl.type_of(value) for value in (*filter(None, op.inputs), *op.results)]
    if op.op != "FULLY_CONNECTED" and any(
        t.quantization and t.quantization.per_channel for t in types
    ):
        return False
    return any(len(own.shape) > 4 for own in types) and all(0 not in own.shape for own in types)


@repair(ELEMENTWISE, _SUMMARY)
def flat_elementwise(op: Any, b: Edit) -> Replacement:
    """ADD([a, b, c, d, e, f], [e, f]) -> RESHAPE(ADD([abcd, ef], [1, ef]))"""
    if not _is_deep(op) or (op.op == "SELECT" and shape_of(op.condition) != shape_of(op.result)):
        return None
    shape, *parts = merged_dimensions(shape_of(op.result), [*map(shape_of, op.inputs)])
    if len(shape) == len(shape_of(op.result)):
        return None
    return b.like(op, *map(b.reshaped, op.inputs, parts), shape=shape)


@repair("TRANSPOSE", "transpose fewer dimensions at a time")
def flat_transpose(op: Any, b: Edit) -> Replacement:
    """TRANSPOSE of 6 dimensions -> TRANSPOSEs of 4, each of which swaps two blocks of them"""
    if not _is_deep(op) or (given := integers(op.permutation)) is None:
        return None
    x, sizes = op.input, shape_of(op.input)
    wanted = [axis % len(sizes) for axis in given if sizes[axis] != 1]
    order = sorted(wanted)
    while order != wanted:
        first = next(at for at, axis in enumerate(order) if axis != wanted[at])
        start = end = order.index(wanted[first])
        while end < len(order) and order[end] == wanted[first + end - start]:
            end += 1
        blocks = order[:first], order[first:start], order[start:end], order[end:]
        x = b.reshaped(x, [math.prod(sizes[axis] for axis in block) for block in blocks])
        x, order = b.permuted(x, (0, 2, 1, 3)), blocks[0] + blocks[2] + blocks[1] + blocks[3]
    return x


@repair("MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_ALL REDUCE_ANY", _SUMMARY)
def flat_reduction(op: Any, b: Edit) -> Replacement:
    """SUM(x, [1, 2, 5]) of 6 dimensions -> SUM(x as 4 dimensions, [1, 3])"""
    if not _is_deep(op) or not (axes := integers(op.axes)):
        return None
    x, shape = op.input, shape_of(op.input)
    kept = tuple(1 if {at, at - len(shape)} & {*axes} else n for at, n in enumerate(shape))
    _, sizes, kept = merged_dimensions(shape, [shape, kept])
    axes = [at for at, size in enumerate(kept) if size != sizes[at]]
    if not axes or len(sizes) > 4:  # Bring the axes together.
        order = sorted(range(len(sizes)), key=axes.__contains__)
        x, count = b.permuted(b.reshaped(x, sizes), order), math.prod(kept)
        sizes, kept, axes = (count, math.prod(sizes) // count), (count, 1), [1]
    return b.like(op, b.reshaped(x, sizes), axes, shape=kept, keep_dims=True)


@repair("SOFTMAX LOG_SOFTMAX L2_NORMALIZATION TOPK_V2", _SUMMARY)
def flat_rows(op: Any, b: Edit) -> Replacement:
    """SOFTMAX([a, b, c, d, e, f]) -> RESHAPE(SOFTMAX([abcde, f]))"""
    if not _is_deep(op):
        return None
    *outer, depth = shape_of(op.input)
    x = b.reshaped(op.input, (math.prod(outer), depth))
    return b.like(op, x, *op.inputs[1:], shape=(math.prod(outer), shape_of(op.result)[-1]))


@repair("FULLY_CONNECTED", _SUMMARY)
def flat_layer(op: Any, b: Edit) -> Replacement:
    """FULLY_CONNECTED([a, b, c, d, e], w) -> RESHAPE(FULLY_CONNECTED([abcd, e], w))"""
    if not _is_deep(op):
        return None
    units, depth = shape_of(op.filter)
    rows = math.prod(shape_of(op.input)) // depth
    x = b.reshaped(op.input, (rows, depth))
    return b.like(op, x, *op.inputs[1:], shape=(rows, units), keep_num_dims=False)


@repair("BATCH_MATMUL", _SUMMARY)
def flat_matmul(op: Any, b: Edit) -> Replacement:
    """BATCH_MATMUL([a, b, c, d, m, k], [a, b, c, d, k, n]) -> the same of [abcd, m, k]"""
    shapes = [shape_of(value) for value in (op.result, *op.inputs)]
    if not _is_deep(op):
        return None
    batches = merged_dimensions(shapes[0][:-2], [shape[:-2] for shape in shapes[1:]])
    result, *parts = (batch + shape[-2:] for batch, shape in zip(batches, shapes, strict=True))
    if len(result) == len(shapes[0]):
        return None
    return b.like(op, *map(b.reshaped, op.inputs, parts), shape=result)


@repair("CONCATENATION SPLIT SPLIT_V CUMSUM ARG_MAX ARG_MIN GATHER REVERSE_V2", _SUMMARY)
def flat_axis(op: Any, b: Edit) -> Replacement:
    """CONCATENATION along an axis of 6 -> the same along the middle of [before, axis, after]"""
    given = op.axes if op.op == "REVERSE_V2" else op.axis
    axes = [given] if isinstance(given, int) else integers(given)
    if not _is_deep(op) or len(axes or ()) != 1 or op.options.get("batch_dims"):
        return None
    axis = axes[0] % len(shape_of(op.input))  # type: ignore[index]
    outer, _, inner = around(shape_of(op.input), axis)

    def flat(value: Any) -> Shape:
        return outer, math.prod(shape_of(value)) // (outer * inner), inner

    if op.op == "GATHER":
        return b.gathered(b.reshaped(op.input, flat(op.input)), 1, op.indices)
    if op.op == "CONCATENATION":
        parts = [b.reshaped(part, flat(part)) for part in op.inputs]
        return b.like(op, *parts, axis=1, shape=flat(op.result))
    middle = b.constant(np.ones(shape_of(given), np.int32))
    x = b.reshaped(op.input, flat(op.input))
    operands = [middle if own is given else x if own is op.input else own for own in op.inputs]
    shapes = [(outer, inner)] if op.op.startswith("ARG") else map(flat, op.results)
    types = [own.type.replace(shape=shape) for own, shape in zip(op.results, shapes, strict=True)]
    return b.like(op, *operands, result=types)


@repair("SLICE STRIDED_SLICE", "slice one axis at a time")
def flat_slice(op: Any, b: Edit) -> Replacement:
    """SLICE of 6 dimensions -> a SLICE of [before, axis, after] for each axis that it cuts"""
    if not _is_deep(op) or any(integers(value) is None for value in op.inputs[1:]):
        return None
    x, shape = op.input, shape_of(op.input)
    if op.op == "SLICE":
        ends = zip(integers(op.begin) or (), shape_of(op.result), strict=True)
        ranges = [range(start, start + size) for start, size in ends]
    else:
        ranges = strided_ranges(node_of(op, folded=True), shape)[0]
    for axis, kept in enumerate(ranges):
        x = b.along(b.reshaped(x, around(shape, axis)), 1, kept)
        shape = with_size(shape, axis, len(kept))
    return x


@repair("MIRROR_PAD", "pad one axis at a time")
def flat_mirror(op: Any, b: Edit) -> Replacement:
    """MIRROR_PAD of 5 dimensions -> a MIRROR_PAD of [before, axis, after] for each axis"""
    if not _is_deep(op) or (amounts := tfl.values_of(op.paddings)) is None:
        return None
    x, shape = op.input, shape_of(op.input)
    for axis, pair in enumerate(amounts.tolist()):
        if any(pair):
            x = b.reshaped(x, around(shape, axis))
            shape = with_size(shape, axis, shape[axis] + sum(pair))
            x = b.like(op, x, [[0, 0], pair, [0, 0]], shape=around(shape, axis))
    return x
