"""Several elementwise functions in one op. Each kind of program is a FLOAT32 constant.

`q::FusedUnary` is a function of one float tensor, worked out in float32 and rounded once.
`q::FusedBinary` is ((a . b) . c)..., with every result stored and clamped as if each link were an
op of its own.
`q::DequantizeOpQuantize` looks two bytes up in their tables, combines the two floats in float32,
and quantizes the result.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qcompiler.ops.common import require
from qcompiler.ops.elementwise.functions import (
    ADD,
    FUNCTIONS,
    MAXIMUM,
    QUANTIZE,
    Function,
)
from qcompiler.ops.elementwise.operand import Operand
from qcompiler.qhpi import Array, ElementType, OutputDef, QuantParameters
from qcompiler.qhpi.fp16 import SMALLEST, convert

FUSED_UNARY, FUSED_BINARY, DEQUANTIZE_OP_QUANTIZE = (
    "q::FusedUnary",
    "q::FusedBinary",
    "q::DequantizeOpQuantize",
)
MOST_LINKS = 4

_SCALAR = -1
_NUMBERS = {function: number for number, function in enumerate(FUNCTIONS)}


class Expression:
    """A list of distinct terms. Term 0 is the input, and each other is a row: a function's number
    and the terms that it takes, or else a scalar."""

    def __init__(self) -> None:
        self._terms: dict[tuple[float, ...], int] = {}

    def __len__(self) -> int:
        return len(self._terms)

    def scalar(self, value: float) -> int:
        return self._term(_SCALAR, value)

    def apply(self, function: Function, arguments: Sequence[int]) -> int:
        return self._term(_NUMBERS[function], *arguments)

    def include(self, rows: Array) -> int:
        """Add the terms of an encoded expression, and return its last."""
        terms = [0]
        for function, arguments in _decoded(rows):
            if function is None:
                terms.append(self.scalar(arguments[0]))
            else:
                terms.append(self.apply(function, [terms[int(at)] for at in arguments]))
        return terms[-1]

    def unguarded(self, term: int) -> int:
        """Return x for x + c or max(x, c), where c is too small for fp16."""
        rows = [(_SCALAR, 1.0), *self._terms]
        if rows[term][0] in (_NUMBERS[ADD], _NUMBERS[MAXIMUM]):
            pair = [int(at) for at in rows[term][1:3]]
            for x, guard in (pair, pair[::-1]):
                if rows[guard][0] == _SCALAR and abs(rows[guard][1]) < SMALLEST / 2:
                    return x
        return term

    def encode(self, result: int) -> Array:
        return np.array(list(self._terms)[:result], np.float32)

    def _term(self, *row: float) -> int:
        return self._terms.setdefault((*row, 0, 0)[:4], len(self._terms) + 1)


def _function(number: float) -> Function:
    require(number in range(len(FUNCTIONS)), "a program names no function")
    return FUNCTIONS[int(number)]


def _decoded(rows: Array) -> list[tuple[Function | None, list[float]]]:
    decoded = []
    for number, *arguments in rows.reshape(-1, 4).tolist():
        function = None if number == _SCALAR else _function(number)
        count = function.arity + function.scalars if function else 1
        decoded.append((function, arguments[:count]))
    return decoded


def functions_of(expression: Array) -> list[Function]:
    return [function for function, _ in _decoded(expression) if function]


def evaluate_unary(result: OutputDef, operands: Sequence[Operand]) -> Array:
    x, expression = operands
    wide, terms = OutputDef(ElementType.FLOAT32, ()), [Operand(x.real)]
    for function, arguments in _decoded(expression.stored):
        if function is None:
            terms.append(Operand(np.array(arguments, np.float32)))
        else:
            terms.append(Operand(function(wide, [terms[int(at)] for at in arguments])))
    return convert(terms[-1].stored, result.type.dtype)


class Link(NamedTuple):
    """One function of a fused op, with the quantization and the clamp of its result."""

    function: Function
    quant: QuantParameters
    clamp: tuple[float, ...]


def encode_links(links: Sequence[Link]) -> Array:
    rows = [(_NUMBERS[link.function], *link.quant, *link.clamp) for link in links]
    return np.array(rows, np.float32)


def decode_links(rows: Array, clamp: Array) -> list[Link]:
    """The last link has the op's own clamp, which a RELU may have narrowed."""
    links = [
        Link(_function(number), QuantParameters(int(zero), step), tuple(bounds))
        for number, zero, step, *bounds in rows.reshape(-1, 5).tolist()
    ]
    return [*links[:-1], links[-1]._replace(clamp=tuple(clamp.ravel().tolist()))]


def evaluate_binary(result: OutputDef, operands: Sequence[Operand]) -> Array:
    value, second, clamp, rows, *rest = operands
    links = decode_links(rows.stored, clamp.stored)
    for (function, quant, bounds), other in zip(links, (second, *rest), strict=True):
        limits = Operand(np.array(bounds, result.type.dtype))
        value = Operand(function(result._replace(quant=quant), [value, other, limits]), quant)
    return value.stored


def look_up(result: OutputDef, operands: Sequence[Operand]) -> Array:
    x, table = operands
    entries = convert(table.stored.ravel(), result.type.dtype)
    return np.asarray(entries[x.stored.view(np.uint8)])


def link_function(link: Array) -> Function:
    return _function(link.flat[0])


def evaluate_dequantized(result: OutputDef, operands: Sequence[Operand]) -> Array:
    a, b, first, second, link = operands
    wide, clamp = OutputDef(ElementType.FLOAT32, ()), Operand(link.stored.ravel()[-2:])
    reals = [Operand(look_up(wide, pair)) for pair in ((a, first), (b, second))]
    return QUANTIZE(result, [Operand(link_function(link.stored)(wide, [*reals, clamp]))])
