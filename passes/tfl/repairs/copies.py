"""Copies that the next op can do without: reshapes, pads and broadcasts."""

from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from qcompiler.dialects import tfl
from qcompiler.passes.tfl.plugin.forms import COMPARISONS
from qcompiler.passes.tfl.repairs.edit import (
    Edit,
    is_alike,
    made_by,
    shape_of,
    without_repeats,
    zero_point_of,
)
from qcompiler.passes.tfl.repairs.repair import Replacement, repair

_BROADCASTING = f"ADD SUB MUL DIV MAXIMUM MINIMUM SQUARED_DIFFERENCE SELECT_V2 {COMPARISONS}"


def _is_copy(op: Any) -> bool:
    return bool(op and op.input.type.quantization == op.result.type.quantization)


@repair("RESHAPE SQUEEZE EXPAND_DIMS", "merge reshapes", when="faster")
def reshape_once(op: Any, b: Edit) -> Replacement:
    """RESHAPE(RESHAPE(x)) -> RESHAPE(x), or x"""
    if _is_copy(earlier := made_by(op.input, "RESHAPE", "SQUEEZE", "EXPAND_DIMS")):
        return b.retyped(earlier.input, op.result.type)
    is_output = any(isinstance(use.operation, tfl.ReturnOp) for use in op.result.uses)
    return op.input if is_alike(op.input.type, op.result.type) and not is_output else None


def _padding(value: SSAValue) -> tuple[SSAValue, Any, float] | None:
    """Return what is padded, by how much, and with which stored value."""
    op = made_by(value, "PAD", "PADV2")
    if not _is_copy(op) or (amounts := tfl.values_of(op.paddings)) is None:
        return None
    fill = np.array(zero_point_of(value)) if op.value is None else tfl.values_of(op.value)
    return None if fill is None else (op.input, amounts, fill.item())


@repair("PAD PADV2", "merge pads", when="faster")
def pad_once(op: Any, b: Edit) -> Replacement:
    """PAD(PAD(x)) -> PAD(x)"""
    inner, outer = _padding(op.input), _padding(op.result)
    if not inner or not outer or inner[2] != outer[2]:
        return None
    return b.like(op, inner[0], (inner[1] + outer[1]).tolist(), *op.inputs[2:])


@repair(
    "CONV_2D DEPTHWISE_CONV_2D MAX_POOL_2D", "use SAME padding in place of a pad", when="faster"
)
def absorb_pad(op: Any, b: Edit) -> Replacement:
    """CONV_2D(PAD(x)) with VALID padding -> CONV_2D(x) with SAME, where that pads alike"""
    if op.padding != "VALID" or not (found := _padding(op.input)):
        return None
    (x, amounts, fill), kind = found, op.input.type
    if op.op == "MAX_POOL_2D":  # Its own padding never wins.
        limits: Any = np.finfo if kind.dtype.kind == "f" else np.iinfo
        is_neutral, spans = fill <= limits(kind.dtype).min, (op.filter_height, op.filter_width)
    else:
        dilations = op.dilation_h_factor, op.dilation_w_factor
        spans = np.multiply(np.subtract(shape_of(op.filter)[1:3], 1), dilations) + 1  # type: ignore[assignment]
        is_neutral = fill == zero_point_of(x)
    sizes, strides = np.array(shape_of(x)[1:3]), np.array([op.stride_h, op.stride_w])
    counts = -(-sizes // strides)
    before = np.maximum((counts - 1) * strides + spans - sizes, 0) // 2
    is_same = (*counts,) == shape_of(op.result)[1:3] and (before == amounts[1:3, 0]).all()
    if not (is_same and is_neutral) or amounts[[0, 3]].any():
        return None
    return b.like(op, x, *op.inputs[1:], padding="SAME")


def _unrepeated(value: SSAValue, b: Edit) -> SSAValue:
    """Return the least that broadcasts to a value."""
    if _is_copy(op := made_by(value, "BROADCAST_TO", "TILE")):
        pairs = zip(shape_of(op.input)[::-1], shape_of(value)[::-1], strict=False)
        return op.input if all(size in (1, whole) for size, whole in pairs) else value
    known = value.owner.values if isinstance(value.owner, tfl.ConstantOp) else None
    scales = tfl.type_of(value).quantization
    if known is None or not known.size or (scales and scales.per_channel):
        return value
    least = without_repeats(known)
    return value if least.size == known.size else b.stored_as(value, least)


@repair(_BROADCASTING, "let an op broadcast by itself", when="faster")
def undo_broadcast(op: Any, b: Edit) -> Replacement:
    """ADD(x, BROADCAST_TO(y)) -> ADD(x, y); also for TILE, and a constant that repeats itself"""
    if op.op == "SELECT_V2" and (op.result.type.quantization or shape_of(op.result)[4:]):
        return None  # Qualcomm's compiler fails on the one, and gets the other wrong.
    for at, value in enumerate(operands := op.inputs):
        trial = [*operands[:at], _unrepeated(value, b), *operands[at + 1 :]]
        if trial != operands and np.broadcast_shapes(*map(shape_of, trial)) == shape_of(op.result):
            return b.like(op, *trial)
    return None
