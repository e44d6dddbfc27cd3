"""Arithmetic that the plugin lacks, in terms of what it has."""

import math
from functools import reduce
from typing import Any

import numpy as np

from qcompiler.dialects import tfl
from qcompiler.passes.tfl.repairs.edit import (
    Edit,
    around,
    element_of,
    integers,
    shape_of,
    without_repeats,
)
from qcompiler.passes.tfl.repairs.repair import Replacement, repair

_MOST_FACTORS = 16
_MOST_BAND_ELEMENTS = 1 << 20


@repair("ADD_N", "write as ADDs")
def add_in_pairs(op: Any, b: Edit) -> Replacement:
    """ADD_N(x, y, z) -> ADD(ADD(x, y), z)"""
    return None if op.result.type.quantization else reduce(b.add, op.inputs)


@repair("MINIMUM", "write as a comparison")
def minimum_as_select(op: Any, b: Edit) -> Replacement:
    """MINIMUM(x, y) of int16 -> SELECT_V2(LESS(x, y), x, y)"""
    scales = {tfl.type_of(value).quantization for value in (*op.inputs, op.result)}
    if element_of(op.result) != "INT16" or len(scales) > 1:
        return None
    return b.select_v2(b.less(op.lhs, op.rhs), op.lhs, op.rhs, result=op.result.type)


@repair("MAXIMUM MINIMUM", "give the constant a shape that broadcasts")
def broadcast_extreme(op: Any, b: Edit) -> Replacement:
    """MAXIMUM(x, a constant of its shape) -> MAXIMUM(x, the constant without its repeats)"""
    if b.mender.faults(op)[0].rule != "constant-extreme":
        return None
    x, constant = op.inputs[:: 1 if isinstance(op.rhs.owner, tfl.ConstantOp) else -1]
    return b.like(op, x, b.stored_as(constant, without_repeats(constant.owner.values)))


@repair("NEG SIGN SQUARED_DIFFERENCE POW", "write with the int32 ops that the NPU has")
def integer_function(op: Any, b: Edit) -> Replacement:
    """NEG(x) -> SUB(0, x); SIGN(x) -> x clamped; POW(x, 2) and SQUARED_DIFFERENCE -> MUL"""
    if element_of(op.result) != "INT32":
        return None
    if op.op in ("NEG", "SIGN"):
        return b.sub(0, op.input) if op.op == "NEG" else b.minimum(b.maximum(op.input, -1), 1)
    if op.op == "SQUARED_DIFFERENCE":
        return b.mul(difference := b.sub(op.lhs, op.rhs), difference)
    powers = integers(op.rhs) or []
    is_small = len(powers) == 1 and 1 <= powers[0] <= _MOST_FACTORS
    return reduce(b.mul, [op.lhs] * powers[0]) if is_small else None


@repair("REDUCE_PROD", "write as MULs of slices")
def product_of_slices(op: Any, b: Edit) -> Replacement:
    """REDUCE_PROD(x) over a short axis -> MUL(MUL(x[0], x[1]), x[2])"""
    axes, x = integers(op.axes), op.input
    if axes is None or x.type.quantization or not shape_of(x):
        return None
    for axis in sorted({axis % len(shape_of(x)) for axis in axes}):
        if not 0 < (count := shape_of(x)[axis]) <= _MOST_FACTORS:
            return None
        x = reduce(b.mul, [b.along(x, axis, range(at, at + 1)) for at in range(count)])
    return x


@repair("MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_ALL REDUCE_ANY", "drop a reduction over no axis")
def no_reduction(op: Any, b: Edit) -> Replacement:
    """SUM(x, []) -> x"""
    is_same = op.input.type.quantization == op.result.type.quantization
    return op.input if integers(op.axes) == [] and is_same else None


@repair("CUMSUM", "write as a plain CUMSUM, reversed or shifted")
def plain_cumsum(op: Any, b: Edit) -> Replacement:
    """CUMSUM, exclusive and reversed -> REVERSE_V2(CUMSUM(REVERSE_V2(x) moved on by one))"""
    if not (op.exclusive or op.reverse) or not (axes := integers(op.axis)):
        return None
    shape = around(shape_of(op.input), axes[0] % len(shape_of(op.input)))
    order = range(shape[1])[:: -1 if op.reverse else 1]
    if op.exclusive and shape[1] == 1:
        return b.stored_as(op.result, np.zeros(shape))
    x = b.along(b.reshaped(op.input, shape), 1, order)
    x = b.padded(x, [(0, 0), (1, -1), (0, 0)]) if op.exclusive else x
    return b.along(b.cumsum(x, 1, shape=shape), 1, order)


@repair("L2_POOL_2D", "write as the root of an average pool")
def l2_pool(op: Any, b: Edit) -> Replacement:
    """L2_POOL_2D(x) -> SQRT(AVERAGE_POOL_2D(MUL(x, x)))"""
    if op.fused_activation_function not in ("NONE", "RELU"):
        return None
    squares = b.mul(op.input, op.input)
    return b.sqrt(b.average_pool_2d(squares, result=op.result.type, **op.options))


@repair("LOCAL_RESPONSE_NORMALIZATION", "sum the squares with a banded matrix")
def response_normalization(op: Any, b: Edit) -> Replacement:
    """LOCAL_RESPONSE_NORMALIZATION(x) -> MUL(x, POW(FULLY_CONNECTED(squares, band), -beta))"""
    *outer, depth = shape_of(op.input)
    if depth**2 > _MOST_BAND_ELEMENTS or op.alpha < 0 or element_of(op.input) != "FLOAT32":
        return None
    x, channels = b.reshaped(op.input, (math.prod(outer), depth)), np.arange(depth)
    band = np.abs(channels - channels[:, None]) <= op.radius
    scaled = b.mul(x, math.sqrt(op.alpha))  # First, so that the squares stay in fp16's range.
    bias = np.full(depth, op.bias, np.float32)
    sums = b.fully_connected(b.mul(scaled, scaled), band.astype(np.float32), bias)
    return b.mul(x, b.pow(sums, -op.beta))


@repair("BUCKETIZE", "count the boundaries that are passed")
def bucketize(op: Any, b: Edit) -> Replacement:
    """BUCKETIZE(x) of int32 -> SUM(CAST(GREATER_EQUAL(x, boundaries)))"""
    ends = np.ceil(op.boundaries)
    if element_of(op.input) != "INT32" or not ends.size or np.abs(ends).max() >= 2**24:
        return None
    x = b.reshaped(op.input, (math.prod(shape_of(op.input)), 1))
    return b.sum(b.cast_to(b.greater_equal(x, ends.astype(np.int32)), "INT32"), [1])


@repair("BROADCAST_TO LEAKY_RELU ONE_HOT PADV2 SCATTER_ND", "cast float16 to float32 and back")
def half_as_float(op: Any, b: Edit) -> Replacement:
    """LEAKY_RELU(float16) -> CAST(LEAKY_RELU(CAST(x) to float32)) back"""
    if element_of(op.result) != "FLOAT16":
        return None
    is_half = [own and element_of(own) == "FLOAT16" for own in op.inputs]
    wide = [
        b.cast_to(v, "FLOAT32") if half else v for v, half in zip(op.inputs, is_half, strict=True)
    ]
    return b.cast(b.like(op, *wide, element="FLOAT32"), result=op.result.type)
