"""Integers and truth values of types that the plugin refuses, carried in int32."""

import math
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from xdsl.ir import SSAValue

from qcompiler.dialects import tfl
from qcompiler.passes.tfl.plugin.forms import COMPARISONS
from qcompiler.passes.tfl.repairs.edit import (
    Edit,
    element_of,
    integers,
    is_alike,
    is_widening,
    made_by,
    shape_of,
)
from qcompiler.passes.tfl.repairs.repair import Replacement, repair

MOVES = """RESHAPE SQUEEZE EXPAND_DIMS TRANSPOSE SLICE STRIDED_SLICE SPLIT SPLIT_V UNPACK TILE
BROADCAST_TO REVERSE_V2 GATHER GATHER_ND MIRROR_PAD"""
"""Ops whose results hold only values of the operand `input`."""
_CHOICES = "CONCATENATION PACK SELECT SELECT_V2 MAXIMUM MINIMUM DYNAMIC_UPDATE_SLICE"
_ARITHMETIC = "ADD SUB MUL DIV FLOOR_DIV FLOOR_MOD NEG ABS SUM CUMSUM REDUCE_MAX REDUCE_MIN ONE_HOT"
_PARAMETERS = {"indices", "axis", "axes", "begin", "size", "sizes", "shape", "multiples"}
_PARAMETERS |= {"paddings", "permutation"}
"""LiteRT fails on any of these that does not fit in int32."""
WHOLE_IN_FP16 = 2048
_MOST_DEPTH = 64


class Bounds(NamedTuple):
    low: float = -math.inf
    high: float = math.inf

    @property
    def reach(self) -> float:
        return max(-self.low, self.high)


def bounds_of(
    value: SSAValue, known: dict[SSAValue, Bounds] | None = None, depth: int = 0
) -> Bounds:
    """Return what the stored values lie between, whatever the model's inputs are."""
    known = {} if known is None else known
    if value not in known:
        kind, values = tfl.type_of(value), tfl.values_of(value)
        found = Bounds()
        if values is not None and values.size:
            found = Bounds(values.min().item(), values.max().item())
        elif isinstance(value.owner, tfl.NodeOp) and depth < _MOST_DEPTH and not kind.quantization:
            found = _worked_out(value, lambda own: bounds_of(own, known, depth + 1))
        if kind.element == "BOOL":
            found = Bounds(0, 1)
        elif kind.element in ("INT8", "UINT8", "INT16", "UINT16", "INT32", "UINT32"):
            limits = np.iinfo(kind.dtype)
            if not limits.min <= found.low <= found.high <= limits.max:
                found = Bounds(limits.min, limits.max)
        known[value] = found
    return known[value]


def _worked_out(value: SSAValue, of: Any) -> Bounds:
    op: Any = value.owner
    if op.options.get("fused_activation_function", "NONE") != "NONE":
        return Bounds()
    if op.op in ("ARG_MAX", "ARG_MIN") and (axis := integers(op.axis)):
        return Bounds(0, shape_of(op.input)[axis[0]] - 1)
    if op.op == "TOPK_V2" and value is op.results[1]:
        return Bounds(0, shape_of(op.input)[-1] - 1)
    if op.op in (*MOVES.split(), "REDUCE_MAX", "REDUCE_MIN", "TOPK_V2"):
        return Bounds(*of(op.input))
    if op.op in _CHOICES.split():
        data = op.inputs[1:] if "SELECT" in op.op else op.inputs[: 2 if "UPDATE" in op.op else None]
        return Bounds(min(of(own).low for own in data), max(of(own).high for own in data))
    if op.op == "FLOOR_MOD" and of(op.rhs).low > 0:
        return Bounds(0, of(op.rhs).high - ("INT" in element_of(value)))
    operands = [of(own) for own in op.inputs[:2] if own]
    if not operands or not all(math.isfinite(own.reach) for own in operands):
        return Bounds()
    (low, high), last = operands[0], operands[-1]
    ends: list[float] = []
    match op.op:
        case "CAST" | "FLOOR" | "CEIL" | "ROUND":
            ends = [math.floor(low), math.ceil(high)]
        case "ADD" | "SUB":
            sign = 1 if op.op == "ADD" else -1
            ends = [x + sign * y for x, y in product((low, high), last)]
        case "MUL":
            ends = [x * y for x, y in product((low, high), last)]
        case "DIV" | "FLOOR_DIV" if last.low > 0:
            ratios = [x / y for x, y in product((low, high), last)]
            ends = [math.floor(min(ratios)), math.ceil(max(ratios))]
        case "NEG" | "ABS":
            ends = [-low, -high] if op.op == "NEG" else [0, operands[0].reach]
        case "SUM" | "CUMSUM":
            count = math.prod(shape_of(op.input))
            ends = [0, low * count, high * count]
    return Bounds(min(ends), max(ends)) if ends else Bounds()


def _fits(value: SSAValue) -> bool:
    low, high = bounds_of(value)
    return low >= -(2**31) and high < 2**31


def _in_int32(op: Any, b: Edit, narrowed: list[SSAValue]) -> list[SSAValue]:
    """Build an op with int32 in place of some of its operands and results."""
    operands = [b.cast_to(own, "INT32") if own in narrowed else own for own in op.inputs]
    types = [
        own.type.replace(element="INT32") if own in narrowed else own.type for own in op.results
    ]
    options = {key: types[0].element for key in op.options if key == "output_type"}
    built = b.like(op, *operands, result=types, **options)
    pairs = zip(built if isinstance(built, tuple) else [built], op.results, strict=True)
    return [b.cast(new, result=old.type) if old in narrowed else new for new, old in pairs]


def _narrowed(op: Any, b: Edit, trusts: bool) -> Replacement:
    wide = [own for own in (*op.inputs, *op.results) if own and element_of(own) == "INT64"]
    wide = [own for own in wide if own is not getattr(op, "bias", None)]
    roles = dict(zip(op.inputs, op.OPERANDS.names, strict=False))
    is_free = op.op == "ONE_HOT"  # It takes any index.
    data = [own for own in wide if is_free or roles.get(own) not in _PARAMETERS]
    if not wide or isinstance(op, tfl.OpaqueOp) or op.callees:
        return None
    understood = f"{MOVES} {_CHOICES} {COMPARISONS} {_ARITHMETIC} CAST ARG_MAX ARG_MIN TOPK_V2 PAD"
    if data and op.op not in understood.split():
        return None
    for own in data:
        is_open = trusts and tfl.values_of(own) is None
        if not (_fits(own) or is_open):
            return None
    if op.op != "CAST":
        return _in_int32(op, b, wide)
    is_float = "FLOAT" in element_of(op.input) + element_of(op.result)
    if is_float and WHOLE_IN_FP16 < bounds_of(op.input).reach < (2**31 if trusts else math.inf):
        return None  # The CPU holds such a number exactly, and fp16 would not.
    if "INT32" in (element_of(op.input), element_of(op.result)):
        return None
    kind = op.result.type.replace(element="INT32", quantization=None)
    is_narrowing = element_of(op.input) == "INT64"
    middle = b.cast_to(op.input, "INT32") if is_narrowing else b.cast(op.input, result=kind)
    return b.cast(middle, result=op.result.type)


@repair("", "work in int32, which holds every value that the int64 can have")
def int64_as_int32(op: Any, b: Edit) -> Replacement:
    """ARG_MAX(x) of int64 -> CAST(ARG_MAX(x) of int32), and so on for what reads it"""
    return _narrowed(op, b, trusts=False)


@repair("", "work in int32, supposing that the int64 values fit", allow="rounding")
def int64_trusted(op: Any, b: Edit) -> Replacement:
    """EQUAL(int64 input, 0) -> EQUAL(CAST(input) to int32, 0)"""
    return _narrowed(op, b, trusts=True)


@repair("CAST", "drop casts that undo each other", when="tidy")
def cast_pair(op: Any, b: Edit) -> Replacement:
    """CAST(CAST(x) to a wider type) back -> x"""
    first = made_by(op.input, "CAST")
    is_undone = first and is_alike(first.input.type, op.result.type) and is_widening(first)
    return first.input if is_undone else None


@repair(
    f"{MOVES} {_CHOICES} {COMPARISONS} PAD PADV2 ARG_MAX ARG_MIN REDUCE_MAX REDUCE_MIN",
    "carry truth values and bytes in int32",
)
def small_as_int32(op: Any, b: Edit) -> Replacement:
    """GATHER(bool) -> CAST(GATHER(CAST(bool) to int32)) back"""
    data = getattr(op, "input", None) or op.lhs
    kind = tfl.type_of(data)
    if kind.element not in ("BOOL", "INT8", "UINT8", "INT16") or kind.quantization:
        return None
    if op.op == "RESHAPE":
        return None
    values = (*op.inputs["SELECT" in op.op :], *op.results[op.op in COMPARISONS.split() :])
    return _in_int32(op, b, [own for own in values if own and element_of(own) == kind.element])


@repair("CAST", "cast in two steps")
def cast_in_steps(op: Any, b: Edit) -> Replacement:
    """CAST(int32) to float16 -> CAST(CAST(int32) to float32), or through int32"""
    sides = element_of(op.input), element_of(op.result)
    middle = "FLOAT32" if "FLOAT16" in sides else "INT32"
    is_exact = middle == "FLOAT32" or sides[0] in ("BOOL", "INT8", "UINT8", "INT16", "UINT16")
    if not is_exact or {middle, "INT64", "BFLOAT16"} & {*sides}:
        return None
    step = b.cast(op.input, result=tfl.TensorType.of(middle, shape_of(op.input)))
    return b.cast(step, result=op.result.type)


@repair("ARG_MIN", "write as ARG_MAX")
def least_as_greatest(op: Any, b: Edit) -> Replacement:
    """ARG_MIN(x) of int32 -> ARG_MAX(SUB(-1, x))"""
    if element_of(op.input) != "INT32":
        return None
    return b.arg_max(b.sub(-1, op.input), op.axis, result=op.result.type, **op.options)


@repair("FLOOR_DIV", "take off the remainder, then divide")
def exact_division(op: Any, b: Edit) -> Replacement:
    """FLOOR_DIV(x, y) of int32 -> DIV(SUB(x, FLOOR_MOD(x, y)), y)"""
    if element_of(op.result) != "INT32" or bounds_of(op.rhs).low <= 0:
        return None
    return b.div(b.sub(op.lhs, b.floor_mod(op.lhs, op.rhs)), op.rhs)
