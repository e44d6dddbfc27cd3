"""Binds elementwise ops to `native/elementwise.c`, as a list of steps over runs of elements."""

import math
import struct
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from qcompiler.ops.common import require
from qcompiler.ops.elementwise import functions
from qcompiler.ops.elementwise.operand import Operand, multiplier
from qcompiler.ops.elementwise.programs import MOST_LINKS, Link
from qcompiler.ops.elementwise.quantized import sum_scaling
from qcompiler.ops.elementwise.walk import NARROWING, WIDENING, walk_fields
from qcompiler.ops.native import native_call
from qcompiler.ops.pixels import image, result_image
from qcompiler.qhpi import (
    Array,
    ElementType,
    NativeCall,
    OutputDef,
    QuantParameters,
    RuntimeHandle,
    Tensor,
)

Evaluation = Callable[[OutputDef, Sequence[Operand]], Array]


class _Kind(IntEnum):
    """As `enum kind` has them."""

    OFFSET = 0
    LOOK_UP = 1
    LOOK_UP_PAIRS = 2
    TO_HALVES = 3
    TO_FLOATS = 4
    QUANTIZE = 5
    SUM = 6
    ESTIMATED_SUM = 7
    PRODUCT = 8
    FLOAT_ADD = 9
    HARD_SWISH = 17
    INTEGERS = 18
    INTEGERS_TO_FLOATS = 19
    COMPARE = 20


# In the order of their kinds, from FLOAT_ADD on.
_FLOAT_FUNCTIONS = (
    *(functions.ADD, functions.SUBTRACT, functions.MULTIPLY, functions.DIVIDE),
    *(functions.MAXIMUM, functions.MINIMUM, functions.PRELU, functions.SQUARED_DIFFERENCE),
)
_SIGNS = {functions.ADD: 1, functions.SUBTRACT: -1}

_FLOAT_KINDS = {ElementType.FLOAT16: _Kind.TO_HALVES, ElementType.FLOAT32: _Kind.TO_FLOATS}
_STATIC_CASTS = {
    (ElementType.INT32, ElementType.INT64): _Kind.INTEGERS,
    (ElementType.INT64, ElementType.INT32): _Kind.INTEGERS,
    (ElementType.INT32, ElementType.FLOAT32): _Kind.INTEGERS_TO_FLOATS,
}
_INTEGER_RANGES = {ElementType.QUINT8: (0, 255), ElementType.QINT16: (-32768, 32767)}
_STEP = struct.Struct("=16i3f")
_ESTIMATE_BITS = 20


class _Estimate(NamedTuple):
    """(a * a_gain + b * b_gain + bias) >> 20 is the exact sum of two bytes, wherever the bits that
    it drops come to at least `margin`."""

    margin: int = 0
    bias: int = 0
    a_gain: int = 0
    b_gain: int = 0


class _Instruction(NamedTuple):
    """A `struct step`. Each three are for the two operands, then the result."""

    kind: int
    sign: int = 0
    bits: int = 0
    estimate: _Estimate = _Estimate()
    zeros: Sequence[int] = (0, 0, 0)
    multipliers: Sequence[float] = (0, 0, 0)
    bounds: Sequence[float] = (0, 0)
    stepsize: float = 0

    def pack(self) -> bytes:
        mantissas, exponents = zip(*map(multiplier, self.multipliers), strict=True)
        integers = (*self[:3], *self.estimate, *self.zeros, *mantissas, *exponents)
        return _STEP.pack(*integers, *self.bounds, self.stepsize)


@lru_cache(maxsize=1024)
def _packed(*steps: _Instruction) -> Array:
    return np.frombuffer(b"".join(step.pack() for step in steps), f"V{_STEP.size}")


def _call(
    handle: RuntimeHandle,
    result: Tensor,
    operands: Sequence[Tensor],
    steps: Array,
    table: Array | int = 0,
) -> NativeCall | None:
    fields = walk_fields(result, operands)
    return native_call(handle, "elementwise", "elementwise", steps, len(steps), table, *fields)


def bind_table(handle: RuntimeHandle, result: Tensor, x: Tensor, table: Array) -> NativeCall | None:
    """Look each element of `x` up by its bits."""
    is_whole = x.type.size <= 2 and table.size == 256**x.type.size
    require(is_whole and table.dtype == result.dtype, "a table lacks entries")
    if (x.layout, result.layout) == WIDENING:
        return _reblock(handle, result, x, table)
    offset = _offset(table.tobytes()) if table.nbytes == 256 else None
    step = (
        _Instruction(_Kind.LOOK_UP)
        if offset is None
        else _Instruction(_Kind.OFFSET, zeros=(0, 0, offset))
    )
    return _call(handle, result, [x], _packed(step), table)


@lru_cache(maxsize=1024)
def _offset(table: bytes) -> int | None:
    """Return the number that a table adds to each byte, if that is all that it does."""
    return table[0] if table == bytes(range(table[0], 256)) + bytes(range(table[0])) else None


def bind_unary(
    handle: RuntimeHandle, evaluate: Evaluation, result: Tensor, inputs: Sequence[Tensor]
) -> NativeCall | None:
    x, *parameters = inputs
    if evaluate is functions.CAST and {x.type, result.type} == {*_FLOAT_KINDS}:
        return _call(handle, result, [x], _packed(_Instruction(_FLOAT_KINDS[result.type])))
    if evaluate is functions.QUANTIZE and x.type.is_float and result.type in _INTEGER_RANGES:
        (zero, stepsize), bounds = result.quant, _INTEGER_RANGES[result.type]
        step = _packed(
            _Instruction(_Kind.QUANTIZE, zeros=(0, 0, zero), bounds=bounds, stepsize=stepsize)
        )
        if (x.layout, result.layout) == NARROWING:
            return _reblock(handle, result, x, step)
        return _call(handle, result, [x], step)
    if evaluate is functions.STATIC_CAST and (kind := _STATIC_CASTS.get((x.type, result.type))):
        is_unsigned = parameters[0].read().any()
        return None if is_unsigned else _call(handle, result, [x], _packed(_Instruction(kind)))
    if x.type.size > 2:
        return None
    table = _table(evaluate, result, [x], parameters)
    if evaluate is functions.HARD_SWISH and x.type == result.type == ElementType.FLOAT16:
        return _call(handle, result, [x], _packed(_Instruction(_Kind.HARD_SWISH)), table)
    return bind_table(handle, result, x, table)


def _reblock(handle: RuntimeHandle, result: Tensor, x: Tensor, detail: Array) -> NativeCall | None:
    """Bind a table from bytes to 16 bits, or a step that quantizes halves to bytes."""
    require(x.shape == result.shape, "an operand does not have the shape of the result")
    return native_call(handle, "elementwise", "reblock", *image(x), *result_image(result), detail)


def bind_comparison(
    handle: RuntimeHandle, function: functions.Function, result: Tensor, inputs: Sequence[Tensor]
) -> NativeCall | None:
    """Bind a test of two integers, such as makes an attention mask."""
    is_test = function in functions.COMPARISONS and result.type.size == 1
    are_integers = {t.type for t in inputs} in ({ElementType.INT32}, {ElementType.INT64})
    if not (is_test and function.plain and are_integers):
        return None
    outcomes = function.plain(np.arange(3), np.ones(3)) @ [1, 2, 4]
    return _call(handle, result, inputs, _packed(_Instruction(_Kind.COMPARE, bits=int(outcomes))))


def bind_pairs(
    handle: RuntimeHandle, evaluate: Evaluation, result: Tensor, inputs: Sequence[Tensor]
) -> NativeCall | None:
    """Any function of two bytes is a table of 65,536 results."""
    a, b, *parameters = inputs
    if not a.type.size == b.type.size == result.type.size == 1:
        return None
    table = _table(evaluate, result, [a, b], parameters)
    return _call(handle, result, [a, b], _packed(_Instruction(_Kind.LOOK_UP_PAIRS)), table)


def _table(
    evaluate: Evaluation, result: Tensor, variables: Sequence[Tensor], parameters: Sequence[Tensor]
) -> Array:
    """Return the result for every bit pattern. It is the host's shortcut, and in no blob."""
    return _shared_table(
        evaluate,
        result.definition.with_shape(()),
        tuple([(variable.type, variable.quant) for variable in variables]),
        tuple([(parameter.type, parameter.read_bits().tobytes()) for parameter in parameters]),
    )


@lru_cache(maxsize=128)
def _shared_table(
    evaluate: Evaluation,
    result: OutputDef,
    variables: Sequence[tuple[ElementType, QuantParameters]],
    parameters: Sequence[tuple[ElementType, bytes]],
) -> Array:
    patterns = [np.arange(256**t.size, dtype=f"u{t.size}").view(t.dtype) for t, _ in variables]
    grids = np.meshgrid(*patterns, indexing="xy", sparse=True)
    operands = [Operand(grid, quant) for grid, (_, quant) in zip(grids, variables, strict=True)]
    operands += [Operand(np.frombuffer(data, element.dtype)) for element, data in parameters]
    table = evaluate(result, operands)
    require(table.size == math.prod(map(len, patterns)), "a program ignores its input")
    return table.ravel()


def bind_links(
    handle: RuntimeHandle, result: Tensor, operands: Sequence[Tensor], links: Sequence[Link]
) -> NativeCall | None:
    """Bind arithmetic, or return None if there is none in C for these functions and types."""
    require(0 < len(links) == len(operands) - 1 <= MOST_LINKS, "a fused op lacks operands")
    if any(operand.type != result.type for operand in operands):
        return None
    steps = _steps(result.type, tuple([operand.quant for operand in operands]), tuple(links))
    return None if steps is None else _call(handle, result, operands, steps)


@lru_cache(maxsize=1024)
def _steps(
    element: ElementType, quants: Sequence[QuantParameters], links: Sequence[Link]
) -> Array | None:
    steps, (left, *rights) = [], quants
    for link, right in zip(links, rights, strict=True):
        require(len(link.clamp) == 2, "a clamp has two bounds")
        if element.is_float and link.function in _FLOAT_FUNCTIONS:
            kind = _Kind.FLOAT_ADD + _FLOAT_FUNCTIONS.index(link.function)
            steps.append(_Instruction(kind, bounds=link.clamp))
        elif element in _INTEGER_RANGES and link.function in (*_SIGNS, functions.MULTIPLY):
            steps.append(_quantized_step(link, left, right, element.size))
        else:
            return None
        left = link.quant
    return _packed(*steps)


def _quantized_step(link: Link, a: QuantParameters, b: QuantParameters, size: int) -> _Instruction:
    result, zeros = link.quant, (a.zero_offset, b.zero_offset, link.quant.zero_offset)
    if link.function is functions.MULTIPLY:
        multipliers = (0, 0, a.stepsize * b.stepsize / result.stepsize)
        return _Instruction(_Kind.PRODUCT, zeros=zeros, multipliers=multipliers, bounds=link.clamp)
    sign = _SIGNS[link.function]
    scaling = sum_scaling(a.stepsize, b.stepsize, result.stepsize, size)
    step = _Instruction(_Kind.SUM, sign, scaling[0], _Estimate(), zeros, scaling[1:], link.clamp)
    gains = (a.stepsize / result.stepsize, sign * b.stepsize / result.stepsize)
    estimate = size == 1 and _estimate(gains, zeros, scaling[-1])
    return step._replace(kind=_Kind.ESTIMATED_SUM, estimate=estimate) if estimate else step


def _estimate(gains: Sequence[float], zeros: Sequence[int], last: float) -> _Estimate | None:
    """Return None if the estimate could overflow. `last` is LiteRT's multiplier of the sum."""
    unit = 2**_ESTIMATE_BITS
    a, b = (gain * unit for gain in gains)
    if not ((abs(a) + abs(b) + 2 * unit) * 256 < 2**31 and 0 <= min(zeros) <= max(zeros) < 256):
        return None
    a_gain, b_gain = round(a), round(b)
    # Our error is that of the gains, about the middle byte. LiteRT's is under a step of its sum for
    # each term, and its last two roundings move a threshold by as much as one more.
    error = math.ceil(128 * (abs(a_gain - a) + abs(b_gain - b)) + 3 * last * unit) + 4
    middle = (128 - zeros[0]) * a + (128 - zeros[1]) * b + (zeros[2] + 0.5) * unit
    return _Estimate(2 * error, round(middle) - 128 * (a_gain + b_gain) + error, a_gain, b_gain)
