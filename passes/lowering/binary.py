"""Arithmetic, comparisons and selection, with broadcasting, in the types that LiteRT takes."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from qcompiler.passes.lowering.activation import (
    BOUNDS,
    FUSED_ACTIVATION,
    activation_of,
    clamp,
    stored_bounds,
)
from qcompiler.passes.lowering.broadcast import (
    aligned,
    broadcast_shapes,
    folding,
    of_own_values,
    own_values,
    quantized,
    result_type,
    static_cast,
)
from qcompiler.passes.lowering.builder import ELEMENT_TYPES, Builder, edge_definition
from qcompiler.passes.lowering.framework import Lowering, Rule, Support
from qcompiler.passes.lowering.operands import check, same_type
from qcompiler.passes.lowering.route import reshaped
from qcompiler.passes.lowering.rules import FLOATS, QUANTIZED, one_of, rank_at_most, types
from qcompiler.qhpi import Array, ElementType, OpRef, OutputDef, Shape
from qcompiler.tflite.records import PACKED_TYPES, Node, Tensor

_NUMBERS = (*FLOATS, *QUANTIZED, "INT32", "INT64")
_BYTES = ("INT8", "UINT8")
_ON_STORED_INTEGERS = ("FLOOR_DIV", "FLOOR_MOD")

Fold = Callable[[Array, Array], Array | None]


def _has_narrow_slope(node: Node) -> bool:
    return node.op == "PRELU" and [t.type for t in node.present_inputs] == ["INT16", "INT8"]


_ONE_TYPE = same_type(lambda node: node.present_inputs[: 1 if _has_narrow_slope(node) else None])


def _operand(builder: Builder, node: Node, tensor: Tensor) -> OpRef:
    """A float scalar keeps its precision, as an epsilon would vanish in fp16."""
    is_scalar = tensor.data is not None and tensor.data.size == 1
    is_alone = sum(other.data is not None for other in node.present_inputs) == 1
    value = builder.unrounded(tensor) if is_scalar and is_alone else builder.value(tensor)
    return aligned(builder, node, value)


def _lower_arithmetic(builder: Builder, node: Node, name: str) -> OpRef:
    kind, result = node.output.type, builder.definition(node.output)
    is_unscaled = node.op in _ON_STORED_INTEGERS or (
        kind == "INT16" and not node.output.quantization
    )
    if kind in QUANTIZED and is_unscaled:
        return _lower_widened(builder, node, name)
    inputs = [_operand(builder, node, tensor) for tensor in node.present_inputs]
    if kind == "INT16" and node.options.get("pot_scale_int16"):
        inputs = _shifted_if_powers_of_two(builder, inputs, result)
    if _has_narrow_slope(node):
        wide = OutputDef(result.type, inputs[1].shape, inputs[1].quant._replace(zero_offset=0))
        inputs[1] = builder.op("q::QNN_Quantize", inputs[1:], wide)
    return builder.op(name, [*inputs, clamp(builder, node)], result)


def _lower_widened(builder: Builder, node: Node, name: str) -> OpRef:
    """Compute on short integers as int32, and let the result wrap."""
    wide = OutputDef(ElementType.INT32, builder.definition(node.output).shape)
    values = (aligned(builder, node, own_values(builder, t)) for t in node.present_inputs)
    inputs = [static_cast(builder, value, wide) for value in values]
    bounds = builder.constant(stored_bounds(activation_of(node), wide))
    short = static_cast(
        builder, builder.op(name, [*inputs, bounds], wide), edge_definition(node.output)
    )
    return of_own_values(builder, short, node.output)


def _shifted_if_powers_of_two(
    builder: Builder, inputs: list[OpRef], result: OutputDef
) -> list[OpRef]:
    """With such scales LiteRT shifts each term to the result's, and then adds without rounding."""
    powers = [math.log2(value.quant.stepsize) for value in inputs]
    target = math.log2(result.quant.stepsize)
    shifts = [round(target) - round(power) for power in powers]
    if min(shifts) != 0 or any(abs(power - round(power)) >= 1e-3 for power in (*powers, target)):
        return inputs
    return [
        builder.op(
            "q::ShiftRight", [value, builder.parameter(shift)], result.with_shape(value.shape)
        )
        if value.quant != result.quant
        else value
        for value, shift in zip(inputs, shifts, strict=True)
    ]


def _is_plain(node: Node, allowed: Sequence[str]) -> bool:
    """Tell whether a node's inputs are numbers of one type, which NumPy takes as LiteRT does."""
    kind, *others = {tensor.type for tensor in node.present_inputs}
    return not others and kind in allowed and kind not in QUANTIZED


def _arithmetic(
    op: str, name: str, allowed: Sequence[str], fold: Fold, *rules: Rule, scaled: Sequence[str] = ()
) -> Lowering:
    def compute(node: Node, a: Array, b: Array) -> Array | None:
        if not _is_plain(node, allowed) or node.output.type != node.input(0).type:
            return None
        values, activation = fold(a, b), activation_of(node)
        if values is None or activation not in BOUNDS:
            return None
        return np.asarray(np.clip(values, *stored_bounds(activation, edge_definition(node.output))))

    return Lowering(
        op,
        lambda builder, node: _lower_arithmetic(builder, node, f"q::QNN_{name}"),
        broadcast_shapes(2),
        [types(*allowed), _ONE_TYPE, *([quantized(*scaled)] if scaled else []), *rules],
        fold=folding(compute),
    )


def _dividing(on_floats: Fold, on_integers: Fold) -> Fold:
    """LiteRT refuses to divide an integer by zero."""
    return lambda a, b: (
        on_floats(a, b) if a.dtype.kind == "f" else on_integers(a, b) if b.all() else None
    )


def _power(a: Array, b: Array) -> Array | None:
    if a.dtype.kind == "f":
        return np.asarray(a**b)
    return None if (b < 0).any() else np.asarray(a.astype(np.float64) ** b).astype(a.dtype)


def _lower_add_n(builder: Builder, node: Node) -> OpRef:
    total, *terms = (builder.value(tensor) for tensor in node.present_inputs)
    for term in terms:
        total = builder.op("q::QNN_Add", [total, term], node.output)
    return total


def _add_n_shapes(node: Node) -> list[Shape]:
    shapes = broadcast_shapes(None)(node)
    check(node, {t.shape for t in node.present_inputs} == {*shapes}, "its inputs differ in shape")
    return shapes


def _add_n_constants(node: Node, *arrays: Array) -> Array | None:
    return reduce(np.add, arrays) if _is_plain(node, ("FLOAT32", "INT32")) else None


def _types_differ(node: Node, _: Support) -> str | None:
    a, b = node.present_inputs
    return None if a.type == b.type else f"{a} is {a.type.lower()} and {b} is {b.type.lower()}"


_COMPARABLE = Rule(
    "same-type", "The inputs must have one type.", "Convert one of them first.", _types_differ
)


def _test(op: str, name: str, allowed: Sequence[str], fold: Fold) -> Lowering:
    def lower(builder: Builder, node: Node) -> OpRef:
        values = [builder.unrounded(tensor) for tensor in node.present_inputs]
        if values[0].type != values[1].type:
            # Rounding both keeps equal values equal.
            values = [builder.value(tensor) for tensor in node.present_inputs]
        if node.input(0).type == "INT16" and op not in ("EQUAL", "NOT_EQUAL"):
            # LiteRT orders these by their stored values, whatever their scales.
            values = [static_cast(builder, v, OutputDef(v.type, ())) for v in values]
        inputs = [aligned(builder, node, value) for value in values]
        return builder.op(f"q::QNN_{name}", inputs, node.output)

    rules = [types(*allowed), _COMPARABLE, result_type("BOOL")]
    if "INT8" in allowed:
        rules.append(quantized(*_BYTES))
    compute = folding(lambda node, a, b: fold(a, b) if _is_plain(node, allowed) else None)
    return Lowering(op, lower, broadcast_shapes(2), rules, fold=compute)


def _condition_shape(node: Node) -> Shape:
    """A condition of SELECT with one dimension chooses along the first."""
    own, rank = node.input(0).shape, len(node.input(1).shape)
    return own + (1,) * (rank - 1) if node.op == "SELECT" and len(own) == 1 else own


def _select_shapes(node: Node) -> list[Shape]:
    own = [node.input(position).shape for position in range(3)]
    if node.op == "SELECT_V2" or all(math.prod(shape) == 1 for shape in own):
        return broadcast_shapes(3)(node)
    check(node, (len(node.inputs), len(node.outputs)) == (3, 1), "it takes 3 inputs")
    agree = own[1] == own[2] and own[0] in (own[1], own[1][:1], ())
    check(node, agree, f"the shapes {own[0]}, {own[1]} and {own[2]} do not agree")
    return [own[1]]


def _lower_select(builder: Builder, node: Node) -> OpRef:
    condition, *choices = (builder.value(tensor) for tensor in node.present_inputs)
    inputs = [reshaped(builder, condition, _condition_shape(node)), *choices]
    return builder.op("q::QNN_Select", [aligned(builder, node, v) for v in inputs], node.output)


def _select_constants(node: Node, condition: Array, a: Array, b: Array) -> Array | None:
    if condition.dtype != bool or {t.type for t in node.present_inputs[1:]} != {node.output.type}:
        return None
    return np.where(condition.reshape(_condition_shape(node)), a, b)


def _select(op: str) -> Lowering:
    rules = [
        types("BOOL", role="condition"),
        one_of([k for k in ELEMENT_TYPES if k not in PACKED_TYPES], "result", lambda n: n.outputs),
        same_type(lambda node: node.present_inputs[1:]),
    ]
    return Lowering(op, _lower_select, _select_shapes, rules, fold=folding(_select_constants))


_INTEGRAL = (*FLOATS, "INT8", "INT16", "INT32")

LOWERINGS = [
    _arithmetic("ADD", "Add", _NUMBERS, np.add, FUSED_ACTIVATION, rank_at_most(5), scaled=_BYTES),
    _arithmetic("SUB", "Subtract", _NUMBERS, np.subtract, FUSED_ACTIVATION, scaled=QUANTIZED),
    _arithmetic("MUL", "Multiply", _NUMBERS, np.multiply, FUSED_ACTIVATION, scaled=_BYTES),
    _arithmetic(
        "DIV",
        "Divide",
        (*FLOATS, *QUANTIZED, "INT32"),
        _dividing(np.divide, lambda a, b: (a - np.fmod(a, b)) // b),
        FUSED_ACTIVATION,
        scaled=QUANTIZED,
    ),
    _arithmetic("MAXIMUM", "Maximum", _NUMBERS, np.maximum),
    _arithmetic("MINIMUM", "Minimum", _NUMBERS, np.minimum),
    _arithmetic("POW", "Power", (*FLOATS, "INT32"), _power),
    _arithmetic(
        "PRELU",
        "Prelu",
        (*FLOATS, *QUANTIZED),
        lambda x, slope: np.where(x >= 0, x, x * slope),
        scaled=QUANTIZED,
    ),
    _arithmetic(
        "SQUARED_DIFFERENCE",
        "SquaredDifference",
        (*FLOATS, "INT8", "INT32"),
        lambda a, b: np.square(a - b),
        scaled=("INT8",),
    ),
    _arithmetic(
        "FLOOR_DIV",
        "FloorDivide",
        _INTEGRAL,
        _dividing(lambda a, b: np.floor(a / b), np.floor_divide),
    ),
    _arithmetic("FLOOR_MOD", "FloorMod", (*_INTEGRAL, "INT64"), _dividing(np.mod, np.mod)),
    Lowering(
        "ADD_N",
        _lower_add_n,
        _add_n_shapes,
        [types("FLOAT32", "INT32"), _ONE_TYPE],
        fold=folding(_add_n_constants),
    ),
    _test("EQUAL", "Equal", (*_NUMBERS, "BOOL"), np.equal),
    _test("NOT_EQUAL", "NotEqual", (*_NUMBERS, "BOOL"), np.not_equal),
    _test("LESS", "Less", _NUMBERS, np.less),
    _test("LESS_EQUAL", "LessEqual", _NUMBERS, np.less_equal),
    _test("GREATER", "Greater", _NUMBERS, np.greater),
    _test("GREATER_EQUAL", "GreaterEqual", _NUMBERS, np.greater_equal),
    _test("LOGICAL_AND", "And", ("BOOL",), np.logical_and),
    _test("LOGICAL_OR", "Or", ("BOOL",), np.logical_or),
    _select("SELECT"),
    _select("SELECT_V2"),
]
