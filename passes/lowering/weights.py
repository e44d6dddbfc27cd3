"""The rules and operands of ops that multiply by weights, which are always their input 1."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from qcompiler.passes.lowering.activation import clamp
from qcompiler.passes.lowering.builder import Builder, edge_definition
from qcompiler.passes.lowering.framework import Rule, Support
from qcompiler.passes.lowering.operands import FILLED_INPUTS, check
from qcompiler.passes.lowering.rules import DYNAMIC_RANGE, FLOATS
from qcompiler.qhpi import OpRef
from qcompiler.tflite.records import Node, Tensor

_BIAS_TYPES = {"INT8": ("INT32",), "UINT8": ("INT32",), "INT16": ("INT64", "INT32")}


def weight_rules(
    pairs: Mapping[str, Sequence[str]],
    data: int = 0,
    bias: int = 2,
    channel_axis: Callable[[Node], int] = lambda _: 0,
) -> list[Rule]:
    """`pairs` has the weights' types for each type of the data, which is input `data`."""
    pairs = {**pairs, **dict.fromkeys(FLOATS, FLOATS)}  # The NPU stores either as fp16.

    def dynamic_range(node: Node, _: Support) -> str | None:
        source, weights = node.input(data), node.input(1)
        is_hybrid = source.type in FLOATS and weights.type in ("INT8", "UINT8", "INT4")
        return f"{weights} is {weights.type.lower()}, for a float input" if is_hybrid else None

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
            if found.axis != channel_axis(node):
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
        replace(DYNAMIC_RANGE, offense=dynamic_range),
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
    size = channels if bias is None else int(np.prod(bias.shape))
    check(node, size == channels, f"{bias} has {size} values, for {channels} channels")


def weights_of(builder: Builder, tensor: Tensor) -> OpRef:
    """Return weights as a value. Constant integers keep their bytes, which saves a copy."""
    if tensor.data is None or tensor.type in FLOATS:
        return builder.value(tensor)
    return builder.constant(tensor.data, edge_definition(tensor))


def weighted_op(
    builder: Builder,
    node: Node,
    name: str,
    operands: Sequence[OpRef],
    window: Sequence[int] = (),
    bias_position: int = 2,
) -> OpRef:
    """Make an op that takes `operands`, then a bias, a clamp, any window and any scales."""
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
    found = node.input(1).quantization
    if found and found.per_channel and node.output.type not in FLOATS:
        inputs.append(builder.constant(np.array(found.scales, np.float32)))
    return builder.op(name, inputs, node.output)
