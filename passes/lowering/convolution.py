"""CONV_2D, TRANSPOSE_CONV, CONV_3D and CONV_3D_TRANSPOSE."""

import math

import numpy as np

from qcompiler.passes.lowering.activation import FUSED_ACTIVATION
from qcompiler.passes.lowering.builder import Builder
from qcompiler.passes.lowering.framework import Lowering, Rule, Support
from qcompiler.passes.lowering.operands import check, sizes
from qcompiler.passes.lowering.rules import constant
from qcompiler.passes.lowering.weights import check_bias, weight_rules, weighted_op, weights_of
from qcompiler.passes.lowering.window import WINDOW_SIZE, WindowGeometry, geometry, shape_of_rank
from qcompiler.qhpi import OpRef, Shape
from qcompiler.tflite.records import Node

_MOST_SPREAD_WEIGHTS = 1 << 26
_ORDERS = {
    "CONV_2D": (0, 1, 2, 3),
    "TRANSPOSE_CONV": (0, 1, 2, 3),
    "CONV_3D": (4, 0, 1, 2, 3),
    "CONV_3D_TRANSPOSE": (3, 0, 1, 2, 4),
}
"""The dimensions of each op's weights that hold the outputs, the taps and the inputs."""


def _weight_shape(node: Node) -> Shape:
    order = _ORDERS[node.op]
    shape = shape_of_rank(node, node.input(1), len(order))
    return tuple([shape[dim] for dim in order])


def _weights(builder: Builder, node: Node) -> OpRef:
    weights, order = weights_of(builder, node), _ORDERS[node.op]
    if len(order) == 4:
        return weights
    definition = weights.definition.with_shape(_weight_shape(node))
    if weights.is_constant:
        return builder.constant(weights.data.transpose(order), definition)
    return builder.op("q::QNN_Transpose", [weights, builder.parameter(*order)], definition)


def _geometry(node: Node) -> WindowGeometry:
    return geometry(node, node.input(0).shape[1:-1], _weight_shape(node)[1:-1])


def _shapes(node: Node) -> list[Shape]:
    channels, *kernel, depth = _weight_shape(node)
    batch, *_, given = shape_of_rank(node, node.input(0), len(kernel) + 2)
    groups = given // depth if depth and given and node.op == "CONV_2D" else 1
    problem = f"weights from {depth} channels to {channels} do not suit an input of {given}"
    check(node, groups * depth == given and channels % groups == 0, problem)
    check_bias(node, 2, channels)
    return [(batch, *_geometry(node).result, channels)]


def _lower(builder: Builder, node: Node) -> OpRef:
    name = "q::QNN_Conv2d" if node.op == "CONV_2D" else "q::QNN_Conv3d"
    operands = [builder.value(node.input(0)), _weights(builder, node)]
    return weighted_op(builder, node, name, operands, _geometry(node).parameter)


def _transposed_shapes(node: Node) -> list[Shape] | None:
    channels, *kernel, depth = _weight_shape(node)
    batch, *given_sizes, given = shape_of_rank(node, node.input(2), len(kernel) + 2)
    check(node, depth == given, f"weights for {depth} channels do not suit an input of {given}")
    check_bias(node, 3, channels)
    if node.input(0).data is None:
        return None
    shape = sizes(node, 0, len(kernel) + 2)
    forward = geometry(node, shape[1:-1], kernel).result
    agrees = (shape[0], *forward, shape[-1]) == (batch, *given_sizes, channels)
    check(node, agrees, f"its input cannot give a result of the shape {shape}")
    return [shape]


def _spans(window: WindowGeometry) -> Shape:
    return tuple((k - 1) * gap + 1 for k, gap in zip(window.kernel, window.dilation, strict=True))


def _lower_transposed(builder: Builder, node: Node) -> OpRef:
    weights = _weights(builder, node)
    window = geometry(node, node.output.shape[1:-1], weights.shape[1:-1])
    if max(window.dilation) > 1:
        spans = _spans(window)
        spread = np.zeros((weights.shape[0], *spans, weights.shape[-1]), weights.type.dtype)
        spread[:, *(slice(None, None, gap) for gap in window.dilation)] = weights.data
        weights = builder.constant(spread)
        window = window._replace(kernel=spans, dilation=(1,) * len(spans))
    name = "q::QNN_TransposeConv2d" if node.op == "TRANSPOSE_CONV" else "q::QNN_TransposeConv3d"
    operands = [builder.value(node.input(2)), weights]
    return weighted_op(builder, node, name, operands, window.parameter, bias_position=3)


def _symmetry_offense(node: Node, _: Support) -> str | None:
    weights = node.input(1)
    is_offset = weights.type != "UINT8" and weights.zero_point
    return f"{weights} has the zero point {weights.zero_point}" if is_offset else None


def _spread_offense(node: Node, _: Support) -> str | None:
    channels, *kernel, depth = _weight_shape(node)
    size = channels * depth * math.prod(_spans(geometry(node, node.output.shape[1:-1], kernel)))
    return f"it would have {size}" if size > _MOST_SPREAD_WEIGHTS else None


_SPREAD = Rule(
    "dilated-filter",
    f"With its gaps filled in, a dilated filter must have at most {_MOST_SPREAD_WEIGHTS} values.",
    "Use a smaller dilation.",
    _spread_offense,
)
_SYMMETRIC = Rule(
    "symmetric-weights",
    "Signed weights must have the zero point 0.",
    "Quantize the weights symmetrically.",
    _symmetry_offense,
)
_HAS_BIAS = Rule(
    "bias",
    "There must be a bias.",
    "Give the node a bias of zeros.",
    lambda node, _: None if node.optional_input(3) else "it has none",
)

_FLOAT = {"FLOAT32": ["FLOAT32"]}
_TYPES = _FLOAT | {"UINT8": ["UINT8"], "INT8": ["INT8"], "INT16": ["INT8"]}
_WITH_INT4 = _TYPES | {"INT8": ["INT8", "INT4"], "INT16": ["INT8", "INT4"]}
_WINDOW = [FUSED_ACTIVATION, WINDOW_SIZE]

LOWERINGS = [
    Lowering("CONV_2D", _lower, _shapes, [*weight_rules(_WITH_INT4), _SYMMETRIC, *_WINDOW]),
    Lowering("CONV_3D", _lower, _shapes, [*weight_rules(_FLOAT), *_WINDOW]),
    Lowering(
        "TRANSPOSE_CONV",
        _lower_transposed,
        _transposed_shapes,
        [constant("output shape", 0), *weight_rules(_TYPES, 2, 3), _SYMMETRIC, *_WINDOW],
    ),
    Lowering(
        "CONV_3D_TRANSPOSE",
        _lower_transposed,
        _transposed_shapes,
        [
            *(constant("output shape", 0), constant("filter", 1), _HAS_BIAS),
            *(*weight_rules(_FLOAT, 2, 3), *_WINDOW, _SPREAD),
        ],
    ),
]
