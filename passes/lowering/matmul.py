"""FULLY_CONNECTED and BATCH_MATMUL."""

import math

import numpy as np

from qcompiler.passes.lowering.activation import FUSED_ACTIVATION
from qcompiler.passes.lowering.builder import Builder
from qcompiler.passes.lowering.framework import Lowering, Rule, Support
from qcompiler.passes.lowering.narrow import (
    block_scales,
    fills_bytes,
    kept_narrow,
    packed_rows,
    scales_of,
    zero_points_of,
)
from qcompiler.passes.lowering.operands import check
from qcompiler.passes.lowering.route import reshaped
from qcompiler.passes.lowering.weights import (
    check_bias,
    weight_parameters,
    weight_rules,
    weighted_op,
    weights_of,
)
from qcompiler.passes.lowering.window import shape_of_rank
from qcompiler.qhpi import OpRef, Shape, fill_rank
from qcompiler.tflite.records import Node


def _connected_shapes(node: Node) -> list[Shape]:
    shape, (channels, depth) = node.input(0).shape, shape_of_rank(node, node.input(1), 2)
    keeps_rank = node.options["keep_num_dims"]
    divides = shape[-1:] == (depth,) if keeps_rank else depth and math.prod(shape) % depth == 0
    check(node, divides, f"an input of the shape {shape} has no rows of {depth}")
    check_bias(node, 2, channels)
    return [(*shape[:-1], channels) if keeps_rank else (math.prod(shape) // depth, channels)]


def _lower_connected(builder: Builder, node: Node) -> OpRef:
    x = builder.value(node.input(0))
    narrow = kept_narrow(builder, node.input(1), node.output, 0, by_rows=True)
    if narrow is None or not fills_bytes(narrow):
        return weighted_op(builder, node, "q::QNN_FullyConnected", [x, weights_of(builder, node)])
    matrix, bits = packed_rows(builder, narrow)
    zero_points = np.broadcast_to(zero_points_of(narrow), narrow.shape[0])
    own = [
        builder.constant(scales_of(narrow)),
        builder.parameter(bits),
        builder.constant(zero_points),
    ]
    if (blocks := block_scales(narrow)) is not None:
        own.append(builder.constant(blocks))
    return weighted_op(builder, node, "q::PackedFullyConnected", [x, matrix], parameters=own)


def _format_offense(node: Node, _: Support) -> str | None:
    found = node.options["weights_format"]
    return None if found == "DEFAULT" else f"they are {found}"


def _matrices(node: Node, position: int) -> Shape:
    """Return an operand's shape after any transposition."""
    tensor = node.input(position)
    check(node, len(tensor.shape) >= 2, f"{tensor} has the shape {tensor.shape}, so is no matrix")
    *batches, rows, columns = tensor.shape
    return (*batches, columns, rows) if _is_adjoint(node, position) else tensor.shape


def _is_adjoint(node: Node, position: int) -> bool:
    return bool(node.options[("adj_x", "adj_y")[position]])


def _filled(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def _product_shapes(node: Node) -> list[Shape]:
    left, right = _matrices(node, 0), _matrices(node, 1)
    rank = max(len(left), len(right))
    pairs = list(zip(_filled(left, rank)[:-2], _filled(right, rank)[:-2], strict=True))
    agree = left[-1] == right[-2] and all(a == b or 1 in (a, b) for a, b in pairs)
    check(node, agree, f"matrices of the shapes {left} and {right} cannot be multiplied")
    return [(*(b if a == 1 else a for a, b in pairs), left[-2], right[-1])]


def _oriented(builder: Builder, node: Node, position: int, value: OpRef) -> OpRef:
    if not _is_adjoint(node, position):
        return value
    definition = value.definition.with_shape(fill_rank(_matrices(node, position)))
    if value.is_constant:
        return builder.constant(value.data.swapaxes(-1, -2), definition)
    rank = len(value.shape)
    order = builder.parameter(*range(rank - 2), rank - 1, rank - 2)
    return builder.op("q::QNN_Transpose", [value, order], definition)


def _lower_product(builder: Builder, node: Node) -> OpRef:
    result = builder.definition(node.output)
    left = _oriented(builder, node, 0, builder.value(node.input(0)))
    right = _oriented(builder, node, 1, weights_of(builder, node))
    operands = [reshaped(builder, v, _filled(v.shape, len(result.shape))) for v in (left, right)]
    found = node.input(1).quantization
    if found and found.per_channel and not result.type.is_float:
        builder.inexact("LiteRT's kernel has no scale for each channel, and gives only zeros")
    return builder.op("q::QNN_MatMul", [*operands, *weight_parameters(builder, node)], result)


_PLAIN_WEIGHTS = Rule(
    "weights-format",
    "The weights must not be shuffled.",
    "Export the model again with a current converter.",
    _format_offense,
)
_CONNECTED_TYPES = {
    "FLOAT32": ["FLOAT32"],
    "UINT8": ["UINT8"],
    "INT8": ["INT8", "INT4", "INT2"],
    "INT16": ["INT8", "INT4", "INT2", "INT16"],
}
_PRODUCT_TYPES = {"FLOAT32": ["FLOAT32"], "INT8": ["INT8"], "INT16": ["INT8", "INT16"]}

LOWERINGS = [
    Lowering(
        "FULLY_CONNECTED",
        _lower_connected,
        _connected_shapes,
        [*weight_rules(_CONNECTED_TYPES), _PLAIN_WEIGHTS, FUSED_ACTIVATION],
    ),
    Lowering(
        "BATCH_MATMUL",
        _lower_product,
        _product_shapes,
        weight_rules(_PRODUCT_TYPES),
    ),
]
