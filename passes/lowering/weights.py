"""The rules and operands of ops that multiply by weights, which are always their input 1."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from qcompiler.errors import ModelError
from qcompiler.passes.lowering.activation import clamp
from qcompiler.passes.lowering.builder import Builder, edge_definition
from qcompiler.passes.lowering.framework import Rule, Support
from qcompiler.passes.lowering.narrow import kept_narrow, scales_of
from qcompiler.passes.lowering.operands import FILLED_INPUTS
from qcompiler.passes.lowering.rules import FLOATS
from qcompiler.qhpi import OpRef
from qcompiler.tflite.constants import BITS, Dequantized, integer_source
from qcompiler.tflite.records import Node, Tensor

_BIAS_TYPES = {"INT8": ("INT32",), "UINT8": ("INT32",), "INT16": ("INT64", "INT32")}


def _unreal_offense(node: Node, _: Support) -> str | None:
    weights = node.input(1)
    if node.output.type not in FLOATS or weights.type in FLOATS or integer_source(weights):
        return None
    if weights.type not in BITS:
        return f"{weights} is {weights.type.lower()}"
    return f"{weights} is {'quantized otherwise' if weights.is_constant else 'computed'}"


REAL_WEIGHTS = Rule(
    "integer-weights",
    "Integer weights of a float op must be int2, int4 or int8 constants, with a scale for the "
    "whole, for each channel, or for each block of a row.",
    "Export the model with LiteRT's standard quantization.",
    _unreal_offense,
)


def weight_rules(
    pairs: Mapping[str, Sequence[str]],
    data: int = 0,
    bias: int = 2,
) -> list[Rule]:
    """`pairs` has the weights' types for each type of the data, which is input `data`."""
    pairs = {**pairs, **dict.fromkeys(FLOATS, (*FLOATS, *BITS))}

    def types(node: Node, _: Support) -> str | None:
        source = node.input(data)
        wanted = [
            (source, tuple(pairs)),
            (node.input(1), pairs.get(source.type, ())),
            (node.optional_input(bias), _BIAS_TYPES.get(source.type, FLOATS)),
            (node.output, (source.type,)),
        ]
        offenders = (tensor for tensor, kinds in wanted if tensor and tensor.type not in kinds)
        return next((f"{tensor} is {tensor.type.lower()}" for tensor in offenders), None)

    def quantization(node: Node, _: Support) -> str | None:
        source, weights = node.input(data), node.input(1)
        if source.type in FLOATS:
            return None
        for tensor in (source, weights, node.output):
            if tensor.quantization is None:
                return f"{tensor} has no scale"
            if tensor.type == "INT16" and tensor.zero_point:
                return f"{tensor} has the zero point {tensor.zero_point}"
        found = weights.quantization
        if found and found.per_channel:
            if found.axis != (channel_axis(node) or 0):
                return f"{weights} has a scale for each index of dimension {found.axis}"
            if weights.type == "UINT8" or any(found.zero_points):
                return f"{weights} has a scale for each channel, but is not symmetric"
        return None

    def wide_bias(node: Node, _: Support) -> str | None:
        tensor = node.optional_input(bias)
        is_computed = tensor and tensor.type == "INT64" and tensor.data is None
        return f"{tensor} is computed" if is_computed else None

    listed = "; ".join(f"{kind} with {' or '.join(own)}".lower() for kind, own in pairs.items())
    return [
        REAL_WEIGHTS,
        Rule(
            "type",
            f"The input and the weights must be: {listed}. The result must have the input's type, "
            "and a bias the type of the sums.",
            "Export the model with one of those combinations.",
            types,
        ),
        Rule(
            "quantization",
            "Integers must be quantized, and int16 ones symmetric. "
            "Weights must have one scale, or be symmetric per channel.",
            "Export the model with LiteRT's standard quantization.",
            quantization,
        ),
        Rule(
            "constant-operand",
            "An int64 bias must be constant.",
            "Add the bias in a node of its own.",
            wide_bias,
        ),
        FILLED_INPUTS,
    ]


def check_bias(node: Node, position: int, channels: int) -> None:
    bias = node.optional_input(position)
    if bias is not None and (size := math.prod(bias.shape)) != channels:
        raise ModelError(f"{node}: {bias} has {size} values, for {channels} channels")


def channel_axis(node: Node) -> int | None:
    """Return the dimension of a node's weights that may have a scale for each index."""
    if node.op == "BATCH_MATMUL":
        return len(node.input(1).shape) - 1 - int(node.options["adj_y"])
    return None if node.op.startswith("CONV_3D") else 0


def _narrow(builder: Builder, node: Node) -> Tensor | None:
    return kept_narrow(builder, node.input(1), node.output, channel_axis(node))


def wide_weights(node: Node) -> Tensor:
    """Return a node's weights, as floats if it computes on those."""
    weights = node.input(1)
    if node.output.type not in FLOATS or weights.type in FLOATS:
        return weights
    return Tensor(
        weights.index, weights.name, "FLOAT32", weights.shape, packed=Dequantized(weights)
    )


def weights_of(builder: Builder, node: Node) -> OpRef:
    """Return a node's weights as a value. Constant integers keep their bytes, to save a copy."""
    tensor = _narrow(builder, node) or wide_weights(node)
    if not tensor.is_constant or tensor.type in FLOATS:
        return builder.value(tensor)
    return builder.constant(tensor.values, edge_definition(tensor))


def weight_parameters(builder: Builder, node: Node) -> list[OpRef]:
    """Return the scales and the bits that go with `weights_of`, as far as they are needed."""
    if narrow := _narrow(builder, node):
        return [builder.constant(scales_of(narrow)), builder.parameter(BITS[narrow.type])]
    weights = wide_weights(node)
    is_scaled = weights.quantization and weights.quantization.per_channel
    return (
        [builder.constant(scales_of(weights))] if is_scaled and weights.type not in FLOATS else []
    )


def weighted_op(
    builder: Builder,
    node: Node,
    name: str,
    operands: Sequence[OpRef],
    window: Sequence[int] = (),
    bias_position: int = 2,
    parameters: Sequence[OpRef] | None = None,
) -> OpRef:
    """Make an op that takes `operands`, then a bias, a clamp, any window and the weights' own."""
    channels, bias = node.output.shape[-1], node.optional_input(bias_position)
    if bias is None:
        kind = _BIAS_TYPES.get(node.output.type, FLOATS)[0]
        if node.options.get("quantized_bias_type") == "INT32" and kind == "INT64":
            kind = "INT32"
        offsets = builder.constant(np.zeros(channels, kind.lower()))
    elif bias.data is not None:
        offsets = builder.constant(bias.data.ravel())
    else:
        value = builder.unrounded(bias)
        offsets = builder.op(
            "q::QNN_Reshape", [value], value.definition.with_shape((1, 1, 1, channels))
        )
    inputs = [*operands, offsets, clamp(builder, node, foldable=True)]
    if window:
        inputs.append(builder.parameter(*window))
    inputs += weight_parameters(builder, node) if parameters is None else parameters
    return builder.op(name, inputs, node.output)
