"""Fused activations, which travel as a clamp on an op's stored results."""

from functools import lru_cache

import numpy as np

from qcompiler.passes.lowering.builder import Builder
from qcompiler.passes.lowering.framework import Rule, Support
from qcompiler.qhpi import Array, ElementType, OpRef, OutputDef, QuantParameters
from qcompiler.tflite.records import Node

BOUNDS = {
    "NONE": (-np.inf, np.inf),
    "RELU": (0.0, np.inf),
    "RELU6": (0.0, 6.0),
    "RELU_N1_TO_1": (-1.0, 1.0),
    "RELU_0_TO_1": (0.0, 1.0),
    "TANH": (-np.inf, np.inf),  # LiteRT's kernels take only a range from a fused activation.
}


def stored_bounds(activation: str, result: OutputDef) -> Array:
    """Return the lowest and highest stored value that an activation lets through."""
    is_unbounded = BOUNDS[activation] == BOUNDS["NONE"] and 0 < result.quant.stepsize < np.inf
    return _stored_bounds(
        activation, result.type, QuantParameters() if is_unbounded else result.quant
    )


@lru_cache(maxsize=1 << 8)
def _stored_bounds(activation: str, element: ElementType, quant: QuantParameters) -> Array:
    (low, high), dtype = BOUNDS[activation], element.dtype
    if element.is_quantized:
        bounds = quant.quantize(np.array([low, high]), dtype)
    elif element.is_float:
        bounds = np.array([low, high], dtype)
    else:
        bounds = np.array([max(low, np.iinfo(dtype).min), min(high, np.iinfo(dtype).max)], dtype)
    bounds.flags.writeable = False
    return bounds


def clamp(builder: Builder, node: Node, foldable: bool = False) -> OpRef:
    """Return a node's fused activation as a constant (low, high) in its result's stored type.

    A `foldable` op is one whose clamp the fold_relu option drops, leaving only saturation.
    """
    result = builder.definition(node.output)
    bounds = stored_bounds(activation_of(node), result)
    if activation_of(node) == "TANH":
        builder.root.note("its fused TANH is ignored, as in LiteRT; Qualcomm's plugin applies it")
    if foldable and result.type.is_quantized and builder.root.option_int("fold_relu"):
        whole_range = stored_bounds("NONE", result)
        if not np.array_equal(bounds, whole_range):
            builder.inexact(f"fold relu drops the clamp of {activation_of(node)}")
        bounds = whole_range
    return builder.constant(bounds)


def activation_of(node: Node) -> str:
    return str(node.options.get("fused_activation_function", "NONE"))


def _offense(node: Node, _: Support) -> str | None:
    return None if activation_of(node) in BOUNDS else f"it is {activation_of(node)}"


FUSED_ACTIVATION = Rule(
    "fused-activation",
    "A fused activation must be TANH or of the RELU family.",
    "Make the activation a node of its own.",
    _offense,
)
