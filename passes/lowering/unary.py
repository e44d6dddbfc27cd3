"""Activations, and the other functions of one tensor. Each takes the types that LiteRT's does."""

from collections.abc import Callable, Sequence

import numpy as np

from qcompiler.passes.lowering.activation import BOUNDS
from qcompiler.passes.lowering.broadcast import (
    broadcast_shapes,
    folding,
    of_own_values,
    own_values,
    quantized,
    scalar,
    static_cast,
)
from qcompiler.passes.lowering.builder import Builder, edge_definition
from qcompiler.passes.lowering.framework import Lowering
from qcompiler.passes.lowering.operands import same_type
from qcompiler.passes.lowering.rules import FLOATS, QUANTIZED, types
from qcompiler.qhpi import Array, ElementType, OpRef, OutputDef
from qcompiler.tflite.records import Node

_BYTES, _SIGNED = ("INT8", "UINT8"), ("INT8", "INT16")


def _lower(builder: Builder, node: Node, name: str) -> OpRef:
    source, result, scalars = node.input(0), node.output, list[float]()
    if source.type in _SIGNED and (node.op == "NEG" or not source.quantization):
        # LiteRT takes the stored values as plain integers, and lets the result wrap.
        wide = static_cast(builder, own_values(builder, source), OutputDef(ElementType.INT32, ()))
        wide = builder.op(f"q::QNN_{name}", [wide], wide.definition)
        return of_own_values(builder, static_cast(builder, wide, edge_definition(result)), result)
    if name == "ReluMinMax":
        scalars += BOUNDS[node.op]
    elif name == "LeakyRelu":
        scalars.append(node.options["alpha"])
    elif name == "Gelu" and node.options["approximate"]:
        name = "GeluTanh"
    inputs = [builder.value(source), *(scalar(builder, value) for value in scalars)]
    return builder.op(f"q::QNN_{name}", inputs, result)


def _unary(
    op: str,
    name: str,
    allowed: Sequence[str],
    fold: Callable[[Array], Array] | None = None,
    *,
    scaled: Sequence[str] = QUANTIZED,
) -> Lowering:
    """`fold` is for plain numbers. Other constants are worked out when the graph is rewritten."""

    def compute(node: Node, values: Array) -> Array | None:
        kind = node.input(0).type
        if fold is None or kind != node.output.type or kind in QUANTIZED or kind not in allowed:
            return None
        return fold(values.astype(np.float32) if kind == "FLOAT16" else values)

    own = [types(*allowed), same_type(lambda node: node.present_inputs)]
    if needed := [kind for kind in scaled if kind in allowed]:
        own.append(quantized(*needed))
    return Lowering(
        op,
        lambda builder, node: _lower(builder, node, name),
        broadcast_shapes(1),
        own,
        fold=folding(compute),
    )


def _relu(op: str, allowed: Sequence[str]) -> Lowering:
    name = "Relu" if op == "RELU" else "ReluMinMax"
    return _unary(op, name, (*FLOATS, *allowed), lambda x: np.clip(x, *BOUNDS[op]))


LOWERINGS = [
    _relu("RELU", QUANTIZED),
    _relu("RELU6", QUANTIZED),
    _relu("RELU_N1_TO_1", _BYTES),
    _relu("RELU_0_TO_1", _BYTES),
    _unary("LEAKY_RELU", "LeakyRelu", (*FLOATS, *QUANTIZED)),
    _unary("LOGISTIC", "Sigmoid", (*FLOATS, *QUANTIZED), lambda x: 1 / (1 + np.exp(-x))),
    _unary("TANH", "Tanh", (*FLOATS, *QUANTIZED), np.tanh),
    _unary("GELU", "Gelu", (*FLOATS, *QUANTIZED)),
    _unary("ELU", "Elu", ("FLOAT32", "INT8")),
    _unary("HARD_SWISH", "HardSwish", (*FLOATS, *_BYTES)),
    _unary("EXP", "Exp", (*FLOATS, *_SIGNED), np.exp),
    _unary("LOG", "Log", (*FLOATS, *_SIGNED), np.log),
    _unary("SQRT", "Sqrt", (*FLOATS, *_SIGNED), np.sqrt),
    _unary("RSQRT", "Rsqrt", (*FLOATS, *_SIGNED), lambda x: 1 / np.sqrt(x)),
    _unary("SIN", "Sin", FLOATS, np.sin),
    _unary("COS", "Cos", FLOATS, np.cos),
    _unary("SQUARE", "Square", FLOATS, np.square),
    _unary("FLOOR", "Floor", FLOATS, np.floor),
    _unary("CEIL", "Ceil", FLOATS, np.ceil),
    _unary("ROUND", "Round", FLOATS, np.rint),
    _unary("SIGN", "Sign", (*FLOATS, "INT32"), np.sign),
    _unary("ABS", "Abs", (*FLOATS, *_SIGNED, "INT32"), np.abs, scaled=("INT8",)),
    _unary("NEG", "Negate", (*FLOATS, *_SIGNED, "INT32", "INT64"), np.negative, scaled=()),
    _unary("LOGICAL_NOT", "Not", ("BOOL",), np.logical_not),
]
