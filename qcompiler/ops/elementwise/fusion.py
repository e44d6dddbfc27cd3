"""The early rewrite of elementwise ops. No step of it changes an integer result."""

from collections.abc import Sequence

import numpy as np

from qcompiler.ops.common import require
from qcompiler.ops.elementwise import functions, programs
from qcompiler.ops.elementwise.across_moves import across_moves
from qcompiler.ops.elementwise.functions import BY_OP, Function
from qcompiler.ops.elementwise.into_layers import fuse_activation, fuse_residual
from qcompiler.ops.elementwise.operand import Operand
from qcompiler.ops.elementwise.programs import (
    DEQUANTIZE_OP_QUANTIZE,
    FUSED_BINARY,
    FUSED_UNARY,
    Expression,
    Link,
)
from qcompiler.qhpi import Array, ElementType, Op, OpRef, OutputDef
from qcompiler.qhpi.fp16 import INFINITY, convert

LOOKUP = "q::QNN_Lookup"

_BYTES = np.arange(256, dtype=np.uint8)
_LINKS = (functions.ADD, functions.SUBTRACT, functions.MULTIPLY)
_COMMUTATIVE = (functions.ADD, functions.MULTIPLY)
_MOST_TERMS = 32


def rewrite(op: Op) -> Op | OpRef:
    function, inputs, result = BY_OP[op.name], op.inputs, op.outputs[0]
    _check(op, function)
    grows = result.size > max(value.definition.size for value in inputs)
    if all(value.is_constant for value in inputs) and not grows:
        values = function(result, [Operand(value.data, value.quant) for value in inputs])
        return op.create_constant(values, result)
    return (
        across_moves(op, function.arity)
        or (function is not functions.MULTIPLY and fuse_activation(op, function))
        or _as_table(op, function)
        or _fuse_dequantize_op_quantize(op, function)
        or _as_clamp(op, function)
        or _fuse_unary(op, function)
        or _as_canonical(op, function)
        or _fuse_binary(op, function)
        or fuse_activation(op, function)
        or fuse_residual(op, function)
        or op
    )


def rewrite_unary(op: Op) -> Op | OpRef:
    return across_moves(op, 1) or op


def rewrite_lookup(op: Op) -> Op | OpRef:
    (x, table), result = op.inputs, op.outputs[0]
    require(x.type.size == 1 and x.shape == result.shape, "a look-up takes bytes of its own shape")
    require(
        table.is_constant
        and table.definition.size == 256
        and table.type in (result.type, _unrounded(result).type),
        "a table is a constant of 256 results",
    )
    source, indices = _tabulated(x)
    entries = table.data.ravel()[indices.view(np.uint8)]
    if source.is_constant:
        operands = [Operand(source.data), Operand(entries)]
        return op.create_constant(programs.look_up(result, operands), result)
    if source is not x:
        op.note("merged with the table before it")
        return _lookup(op, source, entries)
    if moved := across_moves(op, 1):
        return moved
    if x.definition != result or result.type != ElementType.QUINT8:
        return x if x.definition == result and np.array_equal(entries, indices) else op
    low, high = entries[0], entries[-1]
    if not np.array_equal(entries, np.clip(_BYTES, low, high)):
        return op
    return x if (low, high) == (0, 255) else _clamp_producer(op, low, high) or op


def _check(op: Op, function: Function) -> None:
    inputs, shape = op.inputs, op.outputs[0].shape
    count = function.arity + function.scalars
    shapes = [value.shape for value in inputs[: function.arity]]
    require(
        all(len(own) == len(shape) for own in shapes)
        and all(
            {*sizes} - {1} == {size} - {1} for size, *sizes in zip(shape, *shapes, strict=True)
        ),
        f"the shapes {shapes} do not broadcast to {shape}",
    )
    sizes = [value.is_constant and value.definition.size for value in inputs[function.arity :]]
    wanted = [1] * function.scalars + [2] * (len(inputs) - count)
    require(sizes == wanted, f"{op.name} lacks a constant of the right size")


def _is_scalar(value: OpRef) -> bool:
    return value.is_constant and value.definition.size == 1


def _variables(op: Op, function: Function) -> list[OpRef]:
    return [value for value in op.inputs[: function.arity] if not _is_scalar(value)]


def _tabulated(value: OpRef) -> tuple[OpRef, Array]:
    """Return the tensor that `value` is a table of, perhaps itself, and that table."""
    producer = value.op
    if producer.name == LOOKUP:
        return producer.inputs[0], producer.inputs[1].data.ravel()
    if producer.name == functions.CAST.op and _flips(producer):
        return producer.inputs[0], (_BYTES ^ np.uint8(128)).view(value.type.dtype)
    return value, _BYTES.view(value.type.dtype)


def _flips(cast: Op) -> bool:
    return {cast.inputs[0].type, cast.outputs[0].type} == {ElementType.QINT8, ElementType.QUINT8}


def _unrounded(result: OutputDef) -> OutputDef:
    """Tables hold floats in float32, so that only the last of a run rounds."""
    return result._replace(type=ElementType.FLOAT32) if result.type.is_float else result


def _lookup(op: Op, source: OpRef, table: Array) -> Op:
    result = op.outputs[0] if table.dtype != np.float32 else _unrounded(op.outputs[0])
    constant = op.create_constant(table, result.with_shape((1, 1, 1, 256)))
    return op.create(LOOKUP, [source, constant], op.outputs)


def _as_table(op: Op, function: Function) -> Op | None:
    """A function of one 8-bit tensor, by however many paths, has only 256 results."""
    tables = {value: _tabulated(value) for value in _variables(op, function)}
    source, *others = {source for source, _ in tables.values()}
    if others or source.type.size != 1:
        return None
    if function is functions.CAST and source in tables and _flips(op):
        return None
    operands = [
        Operand(tables[value][1] if value in tables else value.data.ravel(), value.quant)
        for value in op.inputs
    ]
    if function.arity == 2 and not function.clamped:
        # A comparison's constant is rounded, so what it is compared with must be too.
        pairs = zip(operands, op.inputs, strict=True)
        operands = [Operand(convert(x.stored, value.type.dtype), x.quant) for x, value in pairs]
    return _lookup(op, source, function(_unrounded(op.outputs[0]), operands))


def _fuse_dequantize_op_quantize(op: Op, function: Function) -> Op | None:
    """Converters leave some ops in float, between DEQUANTIZE and QUANTIZE. In one op, in float32,
    they give LiteRT's integers."""
    producer = op.inputs[0].op
    inner = BY_OP.get(producer.name)
    if function is not functions.QUANTIZE or op.outputs[0].type.size > 1 or not inner:
        return None
    if not (inner.clamped and producer.outputs[0].type.is_float and producer.num_uses == 1):
        return None
    if any(value.op.name != LOOKUP for value in producer.inputs[:2]):
        return None
    (a, first), (b, second) = (value.op.inputs for value in producer.inputs[:2])
    link = op.create_constant(programs.encode_links(_links(producer)[0]))
    return op.create(DEQUANTIZE_OP_QUANTIZE, [a, b, first, second, link], op.outputs)


def _clamp_producer(op: Op, low: float, high: float) -> Op | None:
    """Return the producer of the op's input with a narrower clamp, if it has one to narrow."""
    producer = op.inputs[0].op
    clamp = producer.input("clamp")
    if not (clamp and clamp.is_constant and clamp.definition.size == 2):
        return None
    if producer.num_uses > 1 or list(producer.outputs) != list(op.outputs):
        return None
    inputs = list(producer.inputs)
    with np.errstate(over="ignore"):
        narrowed = np.clip(clamp.data, low, high).astype(clamp.type.dtype)
    inputs[producer.input_names.index("clamp")] = op.create_constant(narrowed, clamp.definition)
    op.note("folded into the clamp of its producer")
    return producer.create(producer.name, inputs, op.outputs)


def _as_clamp(op: Op, function: Function) -> Op | None:
    """Fold a RELU of floats or of 16-bit integers. One of bytes is a table by now."""
    if function not in (functions.RELU, functions.RELU_MIN_MAX):
        return None
    result = op.outputs[0]
    bounds = np.array([bound.data.item() for bound in op.inputs[1:]] or (0, np.inf), np.float32)
    if result.type.is_float:
        return _clamp_producer(op, *bounds)
    if result.type.is_quantized:
        return _clamp_producer(op, *result.quant.quantize(bounds, result.type.dtype))
    return None


def _is_float_arithmetic(op: Op) -> bool:
    """Tell whether an op could be a term of an expression."""
    function = BY_OP.get(op.name)
    if function is None or function.plain is None or not op.outputs[0].type.is_float:
        return False
    return {value.type for value in _variables(op, function)} == {op.outputs[0].type}


def _source(value: OpRef) -> OpRef:
    """Return the tensor that `value` is an expression of, perhaps itself."""
    producer = value.op
    is_unary = _is_float_arithmetic(producer) and BY_OP[producer.name].arity == 1
    return producer.inputs[0] if is_unary or producer.name == FUSED_UNARY else value


def _scalar_for(op: Op, constant: OpRef) -> float:
    """A scalar keeps float32's digits, but saturates as any constant of an fp16 op does."""
    real: float = convert(constant.data, np.float32).item()
    is_half = op.outputs[0].type == ElementType.FLOAT16
    return min(max(real, -INFINITY), INFINITY) if is_half else real


def _add_term(expression: Expression, op: Op, source: OpRef) -> int:
    if op.name == FUSED_UNARY:
        return expression.include(op.inputs[1].data)

    def term(value: OpRef) -> int:
        if value is source:
            return 0
        if value.is_constant:
            return expression.scalar(_scalar_for(op, value))
        return _add_term(expression, value.op, source)

    function = BY_OP[op.name]
    count = function.arity + function.scalars
    terms = [term(value) for value in op.inputs[:count]]
    if function.op == "q::QNN_Log" and op.outputs[0].type == ElementType.FLOAT16:
        terms = [expression.unguarded(terms[0])]  # A phone loses the guard, and so must we.
    last = expression.apply(function, terms)
    for clamp in op.inputs[count:]:
        if np.isfinite(clamp.data).any():
            bounds = map(expression.scalar, clamp.data.ravel().tolist())
            last = expression.apply(functions.RELU_MIN_MAX, [last, *bounds])
    return last


def _fuse_unary(op: Op, function: Function) -> Op | None:
    """Functions of one float tensor run as one, so nothing between them rounds or overflows."""
    if not _is_float_arithmetic(op):
        return None
    variables = _variables(op, function)
    # The furthest source is the best, if the expression is not too long.
    for source in (*map(_source, variables), variables[0]):
        if not all(source in (value, _source(value)) for value in variables):
            continue
        if function.arity == 1 and source is variables[0]:
            return None
        expression = Expression()
        last = _add_term(expression, op, source)
        if len(expression) <= _MOST_TERMS:
            program = op.create_constant(expression.encode(last))
            return op.create(FUSED_UNARY, [source, program], op.outputs)
    return None


def _as_canonical(op: Op, function: Function) -> Op | None:
    """Give an op its clamp, and put first the operand that the result can overwrite."""
    if not function.clamped:
        return None
    (a, b, *clamp), result = op.inputs, op.outputs[0]
    swaps = function in _COMMUTATIVE and _weight(b) > _weight(a)
    if clamp and not swaps:
        return None
    if not clamp:
        dtype = result.type.dtype
        limits = (
            (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        )
        clamp = [op.create_constant(np.array(limits, dtype))]
    return op.create(op.name, [*((b, a) if swaps else (a, b)), *clamp], op.outputs)


def _weight(value: OpRef) -> tuple[int, bool]:
    return value.definition.size, not value.is_constant


def _links(op: Op) -> tuple[list[Link], Sequence[OpRef]]:
    """Return an op as the links of a fused op, with their operands."""
    a, b, clamp, *rest = op.inputs
    if op.name == FUSED_BINARY:
        return programs.decode_links(rest[0].data, clamp.data), (a, b, *rest[1:])
    return [Link(BY_OP[op.name], op.outputs[0].quant, tuple(clamp.data.ravel().tolist()))], (a, b)


def _fuse_binary(op: Op, function: Function) -> Op | None:
    """A sum or product with a small constant, as in a normalization, joins the one before it."""
    if function not in _LINKS:
        return None
    (x, constant, clamp), result = op.inputs, op.outputs[0]
    producer = x.op
    if not (
        (producer.name == FUSED_BINARY or BY_OP.get(producer.name) in _LINKS)
        and producer.num_uses == 1
        and constant.is_constant
        and constant.definition.size < result.size
        and x.shape == result.shape
        and result.type.size <= 2
    ):
        return None
    links, (a, b, *rest) = _links(producer)
    if len(links) == programs.MOST_LINKS or {a.type, b.type, x.type, constant.type} != {
        result.type
    }:
        return None
    rows = op.create_constant(programs.encode_links(links + _links(op)[0]))
    return op.create(FUSED_BINARY, [a, b, clamp, rows, *rest, constant], op.outputs)
