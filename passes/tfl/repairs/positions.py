"""Indices and positions that a model carries in floats. fp16 has whole numbers only up to 2,048."""

import math
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from qcompiler.dialects import tfl
from qcompiler.passes.tfl.plugin.forms import COMPARISONS
from qcompiler.passes.tfl.repairs.edit import Edit, element_of, made_by, shape_of
from qcompiler.passes.tfl.repairs.integers import MOVES, WHOLE_IN_FP16, bounds_of
from qcompiler.passes.tfl.repairs.repair import Replacement, repair
from qcompiler.qhpi import Array

_ARITHMETIC = ("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM", "FLOOR_MOD", "FLOOR_DIV")
_JOINS = ("CONCATENATION", "PACK")
_WHOLE_IN_FP32 = 2**24
_MOST_VALUES = 64
_MOST_CHECKED = 1 << 22
"""Up to here, a product with a reciprocal is tried at each place where its whole part steps."""
_TURN, _DIGIT, _DROPPED = 1 << 21, 1 << 10, 1 << 7
"""A turn in fixed point, the base that keeps products in int32, and what fp16 has no use for."""
_LARGEST_PLAIN_ANGLE = 4


def _operation(value: SSAValue, *ops: str) -> Any:
    """Return the node that gives a float32 value, if it is one of `ops` and does not clamp."""
    op = made_by(value, *ops) if element_of(value) == "FLOAT32" else None
    return op if op and op.options.get("fused_activation_function", "NONE") == "NONE" else None


def _moved(op: Any, b: Edit, rebuilt: Any, **changes: Any) -> Any:
    """Build a move of data again, on what `rebuilt` gives for each of its data operands."""
    data = op.inputs if op.op in _JOINS else [op.input]
    new = {value: rebuilt(value) for value in data}
    if len(op.results) > 1 or None in new.values():
        return None
    return b.like(op, *(new.get(value, value) for value in op.inputs), **changes)


class _Integers:
    """Works out in int32 the floats that always hold whole numbers."""

    def __init__(self, b: Edit) -> None:
        self._b = b
        self._found: dict[SSAValue, SSAValue | None] = {}
        self.has_index = False
        """Whether a cast integer may pass fp16's whole numbers."""
        self.has_product = False
        """Whether a product may."""
        self.may_wrap = False
        """Whether a value may pass int32, where a float would only lose digits."""

    def of(self, value: SSAValue) -> SSAValue | None:
        if value not in self._found and len(self._found) < _MOST_VALUES:
            self._found[value] = None
            self._found[value] = self._built(value)
        return self._found.get(value)

    def _built(self, value: SSAValue) -> Any:
        b, known = self._b, tfl.values_of(value)
        if known is not None:
            is_whole = (np.abs(known) < _WHOLE_IN_FP32).all() and (known == np.round(known)).all()
            return b.constant(known.astype(np.int32)) if is_whole else None
        if op := _operation(value, "CAST"):
            if "FLOAT" in element_of(op.input) or op.input.type.quantization:
                return None
            reach = bounds_of(op.input).reach
            self.has_index |= reach > WHOLE_IN_FP16
            self.may_wrap |= reach > 2**31
            return b.cast_to(op.input, "INT32")
        if op := _operation(value, "FLOOR", "CEIL", "ROUND"):
            exact = self.quotient(op.input, floors=True) if op.op == "FLOOR" else None
            return exact or self.of(op.input) or b.cast_to(value, "INT32")
        if op := _operation(value, *MOVES.split(), *_JOINS):
            return _moved(op, b, self.of, element="INT32")
        if not (op := _operation(value, *_ARITHMETIC)):
            return None
        if not (lhs := self.of(op.lhs)) or not (rhs := self.of(op.rhs)):
            return None
        if op.op.startswith("FLOOR") and bounds_of(op.rhs).low <= 0:
            return None
        if op.op == "MUL":
            reaches = [bounds_of(side).reach for side in op.inputs]
            if min(reaches) >= _WHOLE_IN_FP32:
                return None
            self.has_product |= bounds_of(value).reach > WHOLE_IN_FP16
            self.may_wrap |= min(reaches) * min(max(reaches), _WHOLE_IN_FP32) > 2**31
        return b.builtin(op.op, lhs, rhs)

    def quotient(self, value: SSAValue, floors: bool) -> Any:
        """Return the whole part of `i / n` or `i * (1 / n)`. Unless it `floors`, towards zero."""
        b, op = self._b, _operation(value, "DIV", "MUL", "RESHAPE")
        if op and op.op == "RESHAPE":
            return _moved(op, b, lambda own: self.quotient(own, floors), element="INT32")
        if not op:
            return None
        x, other = op.inputs[:: -1 if op.op == "MUL" and tfl.values_of(op.rhs) is None else 1]
        known = tfl.values_of(other)
        if known is None or known.size != 1 or not 2**-24 < (number := known.item()) < 2**24:
            return None
        n = round(exact := number if op.op == "DIV" else 1 / number)
        if not math.isclose(n, exact, rel_tol=2**-22 * (op.op == "MUL")) or not (i := self.of(x)):
            return None
        i, (low, high) = b.reshaped(i, shape_of(value)), bounds_of(x)
        multiples = np.arange(0, min(max(-low, high), _MOST_CHECKED) + 1, n, dtype=np.int32)
        is_short = multiples.astype(np.float32) * np.float32(number) < np.arange(multiples.size)
        if op.op == "MUL" and is_short.any():
            if low < 0 or high > _MOST_CHECKED:
                return None
            # The source model's rounding gives one less at these multiples, and so must we.
            firsts = b.constant((multiples + is_short).astype(np.int32))
            first = b.reshaped(b.gathered(firsts, 0, whole := b.div(i, n)), shape_of(value))
            return b.sub(whole, b.cast_to(b.less(i, first), "INT32"))
        if low >= 0:
            return b.div(i, n)
        # The emulator's DIV rounds a negative number down or towards zero, by its divisor.
        i = i if floors else b.add(i, b.mul(b.minimum(b.maximum(i, -1), 0), 1 - n))
        return b.div(b.sub(i, b.floor_mod(i, n)), n)


@repair(
    f"CAST FLOOR FLOOR_DIV FLOOR_MOD SUB {COMPARISONS}",
    "work out in int32 the indices that were carried in floats",
    when="always",
)
def indices_as_integers(op: Any, b: Edit) -> Replacement:
    """FLOOR(DIV(CAST(index), 80)) -> CAST(DIV(index, 80)), and so for all that makes them small"""
    if not b.is_fp16 or element_of(op.operands[0]) != "FLOAT32":
        return None
    integers, result = _Integers(b), op.result.type
    if op.op in COMPARISONS.split():
        sides = [integers.of(side) for side in op.inputs]
        is_needed = integers.has_index and not integers.may_wrap
        return b.like(op, *sides) if all(sides) and is_needed else None
    if op.op == "CAST":
        is_index = result.element in ("INT32", "INT64") and not result.quantization
        exact = integers.quotient(op.input, False) or integers.of(op.input) if is_index else None
    elif op.op == "SUB" and any(tfl.values_of(side) is not None for side in op.inputs):
        return None
    else:
        exact = integers.quotient(op.input, True) if op.op == "FLOOR" else integers.of(op.result)
    if not exact or not (integers.has_index or (op.op == "CAST" and integers.has_product)):
        return None
    # An index that fits its type is right even where the steps towards it have wrapped around.
    is_safe = not integers.may_wrap or result.element == "INT32"
    return b.cast_to(exact, result.element) if is_safe else None


def _multiple(value: SSAValue, b: Edit) -> tuple[SSAValue, Array] | None:
    """Return the int32 positions and the constants whose broadcast product a value is."""
    integers = _Integers(b)
    if (positions := integers.of(value)) and (integers.has_index or made_by(value, "CAST")):
        return positions, np.ones(())
    op = _operation(value, "MUL", "DIV", "RESHAPE", "BATCH_MATMUL", "FULLY_CONNECTED")
    if not op:
        return None
    if op.op == "RESHAPE":
        found = _multiple(op.input, b)
        is_uniform = found and found[1].size == 1
        return (
            (b.reshaped(found[0], shape_of(value)), found[1].reshape(()))
            if found and is_uniform
            else None
        )
    x, other = op.inputs[:2]
    is_swapped = op.op in ("MUL", "BATCH_MATMUL") and tfl.values_of(other) is None
    x, other = (other, x) if is_swapped else (x, other)
    if not (found := _multiple(x, b)) or (known := tfl.values_of(other)) is None:
        return None
    positions, rates = found
    if op.op in ("MUL", "DIV"):
        return positions, rates * known if op.op == "MUL" else rates / known
    if rates.size > 1 or element_of(other) != "FLOAT32":
        return None
    if op.op == "FULLY_CONNECTED":  # A product over one element is an outer product.
        is_outer = known.shape[-1] == 1 and op.bias is None
        rows = (*shape_of(value)[:-1], 1)
        return (b.reshaped(positions, rows), rates * known.ravel()) if is_outer else None
    is_outer = shape_of(op.input)[-1] == 1 and not (op.adj_x or op.adj_y)
    return (positions, rates * known) if is_outer else None


def _within_a_turn(positions: SSAValue, rates: Array, b: Edit) -> Any:
    """Return `positions * rates`, less the whole turns, in [-pi, pi)."""
    shape = np.broadcast_shapes(shape_of(positions), rates.shape)
    order = np.argsort(shape, kind="stable").tolist()  # Vectors lie along the last dimension.
    positions = b.reshaped(
        positions, (1,) * (len(shape) - len(shape_of(positions))) + shape_of(positions)
    )
    positions, rates = (
        b.permuted(positions, order),
        np.array(rates, ndmin=len(shape)).transpose(order),
    )

    def steps(count: int) -> Array:
        turns = (rates * count / math.tau + 0.5) % 1 - 0.5
        return np.asarray(np.round(turns * _TURN), np.int32)

    low = b.floor_mod(positions, _DIGIT)
    high = b.div(b.sub(positions, low), _DIGIT)
    phase = b.add(b.mul(low, steps(1)), b.add(b.mul(high, steps(_DIGIT)), (_TURN + _DROPPED) // 2))
    centred = b.sub(b.div(b.floor_mod(phase, _TURN), _DROPPED), _TURN // _DROPPED // 2)
    angles = b.mul(b.cast_to(centred, "FLOAT32"), math.tau * _DROPPED / _TURN)
    return b.permuted(angles, np.argsort(order).tolist())


def _small_angle(value: SSAValue, b: Edit, found: dict[SSAValue, Any]) -> Any:
    if value not in found and len(found) < _MOST_VALUES:
        found[value] = None
        if op := _operation(value, *MOVES.split(), *_JOINS):
            found[value] = _moved(op, b, lambda own: _small_angle(own, b, found))
        elif tfl.values_of(value) is None and (product := _multiple(value, b)):
            positions, rates = product
            reach = bounds_of(positions).reach
            is_reduced = reach * np.abs(rates).max(initial=0) <= _LARGEST_PLAIN_ANGLE
            if not is_reduced and np.isfinite(rates).all():
                found[value] = b.reshaped(_within_a_turn(positions, rates, b), shape_of(value))
    return found.get(value)


@repair("SIN COS", "take whole turns off the angles of positions, in int32", when="always")
def angles_in_turns(op: Any, b: Edit) -> Replacement:
    """SIN(CAST(position) * frequencies) -> SIN(CAST(position * steps mod a turn) * a step)"""
    if not b.is_fp16 or not (angle := _small_angle(op.input, b, {})):
        return None
    readers = (use.operation for use in op.input.uses)
    waves = [own for own in readers if isinstance(own, tfl.SinOp | tfl.CosOp)]
    return {wave.result: b.like(wave, angle) for wave in waves}
