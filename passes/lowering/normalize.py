"""Softmax, and the other normalizations of the last dimension."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from qcompiler.passes.lowering.builder import Builder, is_signed_byte
from qcompiler.passes.lowering.framework import Lowering, Rule, Support
from qcompiler.passes.lowering.operands import check, same_type
from qcompiler.passes.lowering.rules import FLOATS, QUANTIZED, at, types
from qcompiler.passes.lowering.window import shape_of_rank
from qcompiler.qhpi import OpRef, Shape
from qcompiler.tflite.records import Node

_BYTES_AND_FLOATS = types("INT8", "UINT8", *FLOATS), same_type(at(0))


def _shapes(node: Node) -> list[Shape]:
    source = node.input(0)
    check(node, source.shape, f"{source} is a scalar, with no dimension to normalize")
    return [source.shape]


def _lower(name: str, settings: Callable[[Node], list[float]]) -> Callable[[Builder, Node], OpRef]:
    def lower(builder: Builder, node: Node) -> OpRef:
        constant = builder.constant(np.array(settings(node), np.float32))
        return builder.op(name, [builder.value(node.input(0)), constant], node.output)

    return lower


def _fixed_quantization(wanted: Mapping[str, tuple[int, int]]) -> Rule:
    """`wanted` has, for some types, the steps to 1 and the zero point."""

    def offense(node: Node, _: Support) -> str | None:
        result = node.output
        if result.type not in wanted or result.type != node.input(0).type:
            return None
        steps, zero_point = wanted[result.type]
        if result.zero_point == zero_point and math.isclose(result.scale * steps, 1, rel_tol=1e-3):
            return None
        return f"{result} has the scale {result.scale:g} and the zero point {result.zero_point}"

    listed = ", ".join(f"(1/{n}, {zero}) for {name.lower()}" for name, (n, zero) in wanted.items())
    return Rule(
        "result-quantization",
        f"The result's scale and zero point must be {listed}.",
        "Quantize the model again with LiteRT's converter.",
        offense,
    )


def _result_offense(node: Node, _: Support) -> str | None:
    source, result = node.input(0), node.output
    if result.type == source.type or (result.type == "INT16" and source.type in QUANTIZED):
        return None
    return f"{result} is {result.type.lower()}, for an input of {source.type.lower()}"


def _beta_offense(node: Node, _: Support) -> str | None:
    beta = node.options["beta"]
    return None if node.input(0).type in FLOATS or 0 <= beta < math.inf else f"it is {beta}"


def _activation_offense(node: Node, _: Support) -> str | None:
    activation = node.options["fused_activation_function"]
    return None if activation == "NONE" else f"it has {activation}"


def _response_shapes(node: Node) -> list[Shape]:
    radius = node.options["radius"]
    check(node, radius >= 0, f"the radius {radius} is negative")
    return [shape_of_rank(node, node.input(0))]


def _response(node: Node) -> list[float]:
    """The window reaches the radius both ways, as in LiteRT's default kernel.

    LiteRT's reference kernel stops one channel short.
    """
    return [node.options[name] for name in ("radius", "bias", "alpha", "beta")]


_SOFTMAX_RULES = (
    types(*QUANTIZED, *FLOATS),
    Rule(
        "result-type",
        "The result must have the input's type, or be int16 for a quantized input.",
        "Convert the result in a node of its own.",
        _result_offense,
    ),
    _fixed_quantization({"INT8": (256, -128), "INT16": (32768, 0)}),
    Rule(
        "softmax-beta",
        "In a quantized softmax, beta must be finite and not negative.",
        "Scale the input in a node of its own.",
        _beta_offense,
    ),
)
_NO_ACTIVATION = Rule(
    "fused-activation",
    "The op must have no fused activation.",
    "Make the activation a node of its own.",
    _activation_offense,
)

LOWERINGS = [
    Lowering(
        "SOFTMAX",
        _lower("q::QNN_Softmax", lambda node: [node.options["beta"]]),
        _shapes,
        _SOFTMAX_RULES,
    ),
    Lowering(
        "LOG_SOFTMAX",
        _lower("q::QNN_LogSoftmax", lambda node: [1.0]),
        _shapes,
        (*_BYTES_AND_FLOATS, _fixed_quantization({"INT8": (16, 127), "UINT8": (16, 255)})),
    ),
    Lowering(
        "L2_NORMALIZATION",
        _lower("q::QNN_L2Norm", lambda node: [is_signed_byte(node.input(0))]),
        _shapes,
        (
            *_BYTES_AND_FLOATS,
            _fixed_quantization({"INT8": (128, 0), "UINT8": (128, 128)}),
            _NO_ACTIVATION,
        ),
    ),
    Lowering(
        "LOCAL_RESPONSE_NORMALIZATION",
        _lower("q::QNN_Lrn", _response),
        _response_shapes,
        (types(*FLOATS), same_type(at(0))),
    ),
]
