"""DEPTHWISE_CONV_2D."""

import numpy as np

from qcompiler.passes.lowering.activation import FUSED_ACTIVATION, clamp
from qcompiler.passes.lowering.builder import Builder, is_signed_byte
from qcompiler.passes.lowering.framework import Lowering, Rule, Support
from qcompiler.passes.lowering.operands import FILLED_INPUTS, check, same_type
from qcompiler.passes.lowering.route import reshaped
from qcompiler.passes.lowering.rules import FLOATS, QUANTIZED, at, types
from qcompiler.passes.lowering.weights import REAL_WEIGHTS, check_bias, wide_weights
from qcompiler.passes.lowering.window import WINDOW_SIZE, WindowGeometry, geometry, shape_of_rank
from qcompiler.qhpi import ElementType, OpRef, OutputDef, Shape
from qcompiler.tflite.records import Node

# For each type of data, those of the filter and of the bias.
_OPERAND_TYPES = {
    "INT8": (("INT8", "INT4"), ("INT32",)),
    "UINT8": (("UINT8",), ("INT32",)),
    "INT16": (("INT8",), ("INT64",)),
    **dict.fromkeys(FLOATS, ((*FLOATS, "INT8", "INT4"), FLOATS)),
}


def _geometry(node: Node) -> WindowGeometry:
    return geometry(node, node.input(0).shape[1:3], node.input(1).shape[1:3])


def _shapes(node: Node) -> list[Shape]:
    source, weights = node.input(0), node.input(1)
    batches, _, _, depth = shape_of_rank(node, source)
    one, _, _, channels = shape_of_rank(node, weights)
    suits = one == 1 and depth and channels % depth == 0
    check(node, suits, f"a filter of shape {weights.shape} does not suit {depth} channels")
    check_bias(node, 2, channels)
    return [(batches, *_geometry(node).result, channels)]


def _bias(builder: Builder, node: Node) -> OpRef:
    bias, channels = node.optional_input(2), node.input(1).shape[3]
    is_float = node.input(0).type in FLOATS
    if bias is None:
        return builder.constant(np.zeros(channels, np.float32 if is_float else np.int32))
    if not is_float:
        return builder.constant(bias.values.ravel())
    value = reshaped(builder, builder.unrounded(bias), [channels])
    return builder.cast(value, OutputDef(ElementType.FLOAT32, value.shape))


def _lower(builder: Builder, node: Node) -> OpRef:
    source, weights = node.input(0), wide_weights(node)
    scales = weights.quantization.scales if weights.quantization else (1.0,)
    inputs = [
        builder.value(source),
        builder.value(weights),
        _bias(builder, node),
        clamp(builder, node, foldable=True),
        builder.parameter(*_geometry(node).parameter),
        builder.constant(np.array(scales, np.float32)),
    ]
    return builder.op("q::QNN_DepthWiseConv2d", inputs, node.output)


def _type_offense(node: Node, _: Support) -> str | None:
    source = node.input(0)
    for tensor, allowed in zip(node.inputs[1:], _OPERAND_TYPES[source.type], strict=False):
        if tensor is not None and tensor.type not in allowed:
            return f"{tensor} is {tensor.type.lower()}, for data of {source.type.lower()}"
    return None


def _quantization_offense(node: Node, _: Support) -> str | None:
    weights = node.input(1)
    found = weights.quantization
    if found is None or node.output.type in FLOATS:
        return None
    if is_signed_byte(weights) and any(found.zero_points):
        return f"{weights} has a zero point that is not 0"
    if found.per_channel and not is_signed_byte(weights):
        return f"{weights} is unsigned and has several scales"
    if found.per_channel and (found.axis, len(found.scales)) != (3, weights.shape[3]):
        return f"{weights} has {len(found.scales)} scales along dimension {found.axis}"
    return None


def _bias_offense(node: Node, _: Support) -> str | None:
    bias = node.optional_input(2)
    is_computed = bias is not None and bias.data is None and bias.type not in FLOATS
    return f"{bias} is computed" if is_computed else None


_RULES = (
    REAL_WEIGHTS,
    types(*QUANTIZED, *FLOATS),
    same_type(at(0)),
    FILLED_INPUTS,
    Rule(
        "weight-type",
        "The filter and the bias must have the types that go with the data's.",
        "Use int8 weights with int8 or int16 data and uint8 with uint8; int16 needs an int64 bias.",
        _type_offense,
    ),
    Rule(
        "weight-quantization",
        "Signed weights must be symmetric, and only they may have a scale for each result channel.",
        "Quantize the weights to symmetric int8.",
        _quantization_offense,
    ),
    Rule(
        "constant-operand",
        "An integer bias must be constant.",
        "Add the computed bias in a node of its own.",
        _bias_offense,
    ),
    FUSED_ACTIVATION,
    WINDOW_SIZE,
)

LOWERINGS = [Lowering("DEPTHWISE_CONV_2D", _lower, _shapes, _RULES)]
