"""The plugin's rules for weights, biases, windows and fused activations."""

from qcompiler.passes.lowering.framework import Support
from qcompiler.passes.tfl.plugin.forms import (
    CONVOLUTIONS,
    LAYERS,
    MAX_RANKS,
    PRODUCTS,
    SOURCE,
    SWEEP,
    bias_of,
    dims_of,
    is_per_channel,
    kind_of,
    type_text,
)
from qcompiler.passes.tfl.runtime_rule import RuleBook
from qcompiler.tflite.records import Node

RULES = RuleBook()
_FUSING = f"{LAYERS} ADD SUB MUL DIV CONCATENATION AVERAGE_POOL_2D MAX_POOL_2D"


def _steps(node: Node, form: str) -> list[int]:
    return [node.options[name] for axis in "dhw" if (name := form.format(axis)) in node.options]


@RULES.rule(
    "int16-clamp",
    _FUSING,
    "With 16-bit activations, a fused activation must not be RELU6 or RELU_N1_TO_1.",
    "Fuse a RELU or nothing instead, which is the same where the result's range ends at the bound.",
    SWEEP,
)
def _int16_clamp(node: Node, _: Support) -> str | None:
    activation = node.options["fused_activation_function"]
    is_clamp = activation in ("RELU6", "RELU_N1_TO_1") and node.output.type == "INT16"
    return f"it has a fused {activation}" if is_clamp else None


@RULES.rule(
    "fused-activation",
    _FUSING,
    "A fused activation must take the result's type and rank as an op of its own.",
    "Apply the activation in a node of its own.",
    f"{SOURCE}, {SWEEP}",
)
def _fused_activation(node: Node, _: Support) -> str | None:
    activation, result = node.options["fused_activation_function"], node.output
    forms = MAX_RANKS.get(activation)
    if forms is None or len(dims_of(result)) <= forms.get(kind_of(result), 0):
        return None
    return f"it has a fused {activation}, on {len(result.shape)} dimensions of {kind_of(result)}"


@RULES.rule(
    "int16-weights",
    PRODUCTS,
    "Only BATCH_MATMUL multiplies 16 bits by 16 bits, and only from v73 on.",
    "Quantize the weights, or the second operand, to 8 bits.",
    SWEEP,
)
def _int16_weights(node: Node, support: Support) -> str | None:
    is_taken = node.op == "BATCH_MATMUL" and support.machine.has_int16_weights
    return type_text(node.input(1)) if node.input(1).type == "INT16" and not is_taken else None


@RULES.rule(
    "int4-per-channel",
    "CONV_2D TRANSPOSE_CONV",
    "A convolution's int4 weights must have one scale.",
    "Store the same values as int8.",
    f"{SOURCE}, {SWEEP}",
)
def _int4_per_channel(node: Node, _: Support) -> str | None:
    weights = node.input(1)
    is_refused = weights.type in ("INT2", "INT4") and is_per_channel(weights)
    return f"{weights} has a scale for each channel" if is_refused else None


@RULES.rule(
    "int2-weights",
    PRODUCTS,
    "2-bit weights with one scale need 16-bit activations.",
    "Store the same values as int4.",
    SWEEP,
)
def _int2_weights(node: Node, _: Support) -> str | None:
    weights = node.input(1)
    is_refused = weights.type == "INT2" and node.output.type != "INT16"
    return type_text(weights) if is_refused and not is_per_channel(weights) else None


@RULES.rule(
    "symmetric-weights",
    PRODUCTS,
    "Weights with a scale for each channel must be symmetric.",
    "Quantize the weights symmetrically.",
    SWEEP,
)
def _asymmetric_weights(node: Node, _: Support) -> str | None:
    found = node.input(1).quantization
    middle = 128 if node.input(1).type == "UINT8" else 0
    is_refused = found and found.per_channel and {*found.zero_points} != {middle}
    return f"{node.input(1)} has zero points other than {middle}" if is_refused else None


@RULES.rule(
    "constant-bias",
    CONVOLUTIONS,
    "A convolution with a scale for each channel must have a constant bias.",
    "Add the bias in a node of its own.",
    SWEEP,
)
def _computed_bias(node: Node, _: Support) -> str | None:
    bias = bias_of(node)
    is_refused = bias and bias.data is None and is_per_channel(node.input(1))
    return f"{bias} is computed" if is_refused else None


@RULES.rule(
    "bias-form",
    LAYERS,
    "A bias must have one dimension, and a scale if the data has one.",
    "Store it so.",
    SWEEP,
)
def _bias_form(node: Node, _: Support) -> str | None:
    if (bias := bias_of(node)) and bias.shape[1:]:
        return f"{bias} is {bias.shape}"
    is_plain = bias and node.output.quantization and not bias.quantization
    return f"{bias} has no scale" if is_plain else None


@RULES.rule(
    "int64-bias",
    LAYERS,
    "An int64 bias must be a constant of a CONV_2D or FULLY_CONNECTED, and fit in int32.",
    "Store the bias as int32.",
    f"{SOURCE}, {SWEEP}",
    lifted="TRANSPOSE_CONV narrows its bias too after 2.2.0 (LiteRT pull request 9213).",
)
def _int64_bias(node: Node, _: Support) -> str | None:
    bias = bias_of(node)
    if bias is None or bias.type != "INT64":
        return None
    is_narrowed = node.op in ("CONV_2D", "FULLY_CONNECTED") and bias.data is not None
    fits = is_narrowed and (bias.values == bias.values.astype("i4")).all()
    return None if fits else type_text(bias)


@RULES.rule(
    "dilation",
    "CONV_3D DEPTHWISE_CONV_2D",
    "A dilation needs strides of 1 in height and width, and must not be along CONV_3D's depth. A "
    "quantized 3x3 DEPTHWISE_CONV_2D may have strides and dilations that are all 2.",
    "Spread the taps over a larger kernel of zeros.",
    SWEEP,
)
def _dilation(node: Node, _: Support) -> str | None:
    dilations, strides = _steps(node, "dilation_{}_factor"), _steps(node, "stride_{}")
    is_3x3 = node.output.quantization and node.input(1).shape[1:3] == (3, 3)
    if max(dilations) == 1 or (is_3x3 and dilations == strides == [2, 2]):
        return None
    is_refused = max(*strides[-2:], *dilations[:-2]) > 1
    return f"it has dilations of {dilations} and strides of {strides}" if is_refused else None


@RULES.rule(
    "transpose-conv-padding",
    "TRANSPOSE_CONV",
    "The result must have the size that the plugin's padding gives, which it takes from the input.",
    "Use VALID padding, and SLICE or PAD the result.",
    f"{SOURCE}, {SWEEP}",
)
def _transpose_conv_padding(node: Node, _: Support) -> str | None:
    sizes = (tensor.shape[1:3] for tensor in (node.input(2), node.input(1), node.output))
    for size, taps, stored, stride in zip(*sizes, _steps(node, "stride_{}"), strict=False):
        padding = max(taps - 1 - (size - 1) % stride, 0) * (node.options["padding"] == "SAME")
        expected = (size - 1) * stride + taps - padding
        if not 0 <= stored - expected < (1 if padding else stride):
            return f"{node.output} has a size of {stored}, where the plugin makes {expected}"
    return None
