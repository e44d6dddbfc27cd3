"""Sums, squares and guards that fp16 cannot hold, though the results that they lead to fit."""

import math
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from qcompiler.dialects import tfl
from qcompiler.passes.tfl.repairs.edit import Edit, element_of, integers, made_by, shape_of
from qcompiler.passes.tfl.repairs.repair import Replacement, repair
from qcompiler.qhpi import fp16

_RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")
_HEADROOM = 4
"""Other inputs may be larger than those of the proof."""
_FEWEST_STEPS = 256
"""A variance of fewer of fp16's smallest steps has under 50 dB."""


def _number(value: SSAValue) -> float | None:
    known = tfl.values_of(value) if math.prod(shape_of(value)) == 1 else None
    return None if known is None else float(known.item())


def _with_number(value: SSAValue, *ops: str) -> tuple[SSAValue, float] | None:
    """Return x and c, for a float that is `x op c`. A DIV counts as a MUL."""
    op = made_by(value, *ops)
    if not op or element_of(value) != "FLOAT32":
        return None
    if op.options.get("fused_activation_function", "NONE") != "NONE":
        return None
    for x, other in [(op.lhs, op.rhs), (op.rhs, op.lhs)][: 1 if op.op in ("DIV", "POW") else 2]:
        if (number := _number(other)) and math.isfinite(number):
            return x, 1 / number if op.op == "DIV" else number
    return None


def _unshaped(value: SSAValue) -> SSAValue:
    while op := made_by(value, *_RESHAPES):
        value = op.input
    return value


def _count(total: Any) -> int:
    return math.prod(shape_of(total.input)) // max(math.prod(shape_of(total.result)), 1)


@repair("MUL DIV", "take a mean in place of a sum that is scaled down", when="always")
def sum_as_mean(op: Any, b: Edit) -> Replacement:
    """MUL(SUM(x), 1 / n) -> MEAN(x)"""
    scaled = _with_number(op.result, "MUL", "DIV") if b.is_fp16 else None
    total = scaled and made_by(_unshaped(scaled[0]), "SUM")
    if not scaled or not total or not (total.result.has_one_use() and scaled[0].has_one_use()):
        return None
    factor = scaled[1] * _count(total)
    if _count(total) < 2 or abs(factor) > _HEADROOM:
        return None
    mean = b.mean(*total.inputs, keep_dims=total.keep_dims, result=total.result.type)
    return mean if math.isclose(factor, 1, rel_tol=1e-6) else b.mul(mean, factor)


@repair("LOG", "keep a logarithm's guard, which is too small for fp16", when="always")
def guarded_logarithm(op: Any, b: Edit) -> Replacement:
    """LOG(x + 1e-10) -> SELECT_V2(EQUAL(x, 0), log(1e-10), LOG(x + 1e-10)); also with MAXIMUM"""
    guarded = _with_number(_unshaped(op.input), "ADD", "MAXIMUM") if b.is_fp16 else None
    if not guarded or not 0 < guarded[1] < fp16.SMALLEST:
        return None
    floor, user = math.log(guarded[1]), op.result.get_user_of_unique_use()
    if isinstance(user, tfl.SelectV2Op) and math.isclose(
        _number(user.lhs) or 0, floor, rel_tol=1e-6
    ):
        return None
    is_lost = b.less_equal(b.reshaped(guarded[0], shape_of(op.input)), 0.0)
    return b.select_v2(is_lost, floor, b.like(op, op.input), result=op.result.type)


def _squared(value: SSAValue, b: Edit) -> SSAValue | None:
    """Return what a value is the square of."""
    op = made_by(value, "SQUARE", "MUL", "POW", "SQUARED_DIFFERENCE")
    if op and op.op == "SQUARED_DIFFERENCE":
        gap: SSAValue = b.sub(op.lhs, op.rhs)
        return gap
    is_square = op and (
        op.op == "SQUARE" or (_number(op.rhs) == 2 if op.op == "POW" else op.lhs is op.rhs)
    )
    return op.operands[0] if is_square else None


def _leaves_range(total: Any, floor: float, b: Edit) -> bool:
    """`floor` is the guard, in the units of a mean square."""
    squares, sums = b.mender.seen(total.input), b.mender.seen(total.result)
    if squares is None or sums is None:
        return False
    least = sums.least / (_count(total) if total.op == "SUM" else 1) + floor
    is_large = max(squares.most, sums.most) > fp16.IEEE_MAX / _HEADROOM
    return is_large or least < _FEWEST_STEPS * fp16.SMALLEST


@repair("SQRT RSQRT POW", "scale values by their largest before they are squared", when="always")
def scaled_squares(op: Any, b: Edit) -> Replacement:
    """SQRT(SUM(x * x)) -> s * SQRT(SUM((x / s) ** 2)) with s = max |x|, if the data needs it"""
    power = _number(op.rhs) if op.op == "POW" else 0.5 if op.op == "SQRT" else -0.5
    if not b.is_fp16 or power not in (0.5, -0.5) or element_of(op.result) != "FLOAT32":
        return None
    guarded = _unshaped(op.operands[0])
    value, guard = _with_number(guarded, "ADD", "MAXIMUM") or (guarded, 0.0)
    value, factor = _with_number(_unshaped(value), "MUL", "DIV") or (value, 1.0)
    total = made_by(_unshaped(value), "SUM", "MEAN")
    if not total or not (axes := integers(total.axes)) or guard < 0 or factor < 0:
        return None
    factor *= _count(total) if total.op == "SUM" else 1
    if not (x := _squared(total.input, b)) or not _leaves_range(total, guard / factor, b):
        return None
    if (earlier := made_by(x, "DIV")) and made_by(earlier.rhs, "MAXIMUM"):
        return None
    floor = math.sqrt(guard / factor)
    largest = b.reduce_max(b.abs(x), axes, keep_dims=True)
    scale = b.maximum(largest, max(floor, fp16.SMALLEST_NORMAL))
    mean = b.mean(b.mul(x := b.div(x, scale), x), axes, keep_dims=True)
    if guard:
        ratio = b.div(floor, scale)
        mean = b.builtin(made_by(guarded, "ADD", "MAXIMUM").op, mean, b.mul(ratio, ratio))
    root = b.sqrt(mean) if factor == 1 else b.mul(b.sqrt(mean), float(np.sqrt(factor)))
    return b.mul(root, scale) if power > 0 else b.div(b.div(1.0, root), scale)
