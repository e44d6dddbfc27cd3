"""Ops on matrices of signed integers that are packed along their rows, as a model stores them.

    q::PackedFullyConnected  x, matrix (1, 1, O, bytes), bias, clamp, scales, (bits),
                             [zero points (O), [block scales (1, 1, O, blocks)]]
    q::Unpack                rows (..., bytes), scales (..., blocks), zero points (..., 1), (bits)

The first is `q::QNN_FullyConnected`; only a float x takes its last two inputs. The second gives the
real values of some rows, such as those that were looked up in an embedding table.
"""

import math
from collections.abc import Sequence

import numpy as np

from qcompiler.ops.arithmetic.packing import dequantized, unpacked
from qcompiler.ops.arithmetic.requantize import Rounding
from qcompiler.ops.common import PARAMETER, in_tcm, require
from qcompiler.ops.convolution.dot import dot
from qcompiler.ops.convolution.kernels import expansion
from qcompiler.ops.convolution.layer import reshaped
from qcompiler.ops.convolution.ops import read_layer
from qcompiler.ops.pixels import vector_kernel
from qcompiler.ops.reductions.rows import whole_rows
from qcompiler.qhpi import (
    Array,
    ElementType,
    Op,
    OpInfo,
    OpRef,
    RuntimeHandle,
    Shape,
    Tensor,
    Work,
    fp16,
)


def _fully_connected(op: Op) -> Op | OpRef:
    layer, zeros = read_layer(op, (), Rounding.FLOAT), op.input("zero_points")
    (bits,), blocks, shape = op.inputs[5].parameter, op.inputs[7:], layer.result.shape
    rows, depth = math.prod(shape[:-1]), layer.weights.shape[3] * 8 // bits
    agree = layer.weights.shape[:3] == (1, 1, shape[-1])
    require(agree and layer.source.definition.size == rows * depth, f"{op.name}'s shapes differ")
    is_symmetric = zeros is None or not zeros.data.any()
    matrix = layer._replace(
        source=reshaped(op, layer.source, (1, 1, rows, depth)),
        table=layer.table if zeros is None or is_symmetric else op.concat(2, [layer.table, zeros]),
        result=layer.result.with_shape((1, 1, rows, shape[-1])),
    )
    if product := dot(op, matrix, blocks):
        return reshaped(op, product, shape)
    (x, weights, bias, clamp, *narrow), values = op.inputs[:6], unpacked(layer.weights.data, bits)
    definition = weights.definition.with_shape(values.shape)
    if blocks or not is_symmetric:
        op.note("its weights are widened, as no kernel takes them in so little TCM")
        values = dequantized(values, blocks[0].data if blocks else np.ones(1, np.float32))
        values = (values - op.inputs[6].data.reshape(-1, 1)) * narrow[0].data.reshape(-1, 1)
        values, narrow = fp16.convert(values, x.type.dtype), []
        definition = x.definition.with_shape(values.shape)
    inputs = [x, op.create_constant(values, definition), bias, clamp, *narrow]
    return op.create("q::QNN_FullyConnected", inputs, op.outputs)


def unpack(_: Tensor, inputs: Sequence[Tensor]) -> Array:
    rows, scales, zeros, bits = inputs
    return dequantized(unpacked(rows.read(), *bits.parameter) - zeros.read(), scales.read_real())


def _unpack_tile(op: Op, start: Shape, extent: Shape) -> Op:
    def rows(value: OpRef) -> OpRef:
        corner = [at % size for at, size in zip(start, value.shape, strict=True)]
        return value.slice(tuple(corner), (*map(min, extent, value.shape[:-1]), value.shape[-1]))

    inputs = [*map(rows, op.inputs[:3]), op.inputs[3]]
    return op.create(op.name, inputs, [op.outputs[0].with_shape(extent)])


def _unpack_cost(handle: RuntimeHandle, inputs: Sequence[Tensor]) -> Work:
    result = handle.outputs[0]
    widening = expansion(result.type, inputs[3].parameter[0], result.definition.size, False)
    return widening + Work.arithmetic(result.type, result.nbytes)


_FLAT = in_tcm(ElementType.ANY)

OPS = [
    OpInfo(
        "PackedFullyConnected",
        inputs="x, matrix, bias, clamp, scales, bits, zero_points?, block_scales?",
        early_rewrite=_fully_connected,
    ),
    OpInfo(
        "Unpack",
        [vector_kernel(unpack, [_FLAT, _FLAT, _FLAT, PARAMETER], _FLAT, _unpack_cost)],
        inputs="rows, scales, zero_points, bits",
        shape_required=whole_rows,
        build_tile=_unpack_tile,
    ),
]
