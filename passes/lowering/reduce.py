"""Reductions, arg max and min, and cumulative sums: ops along some axes."""

from collections.abc import Callable, Collection

import numpy as np

from qcompiler.passes.lowering.builder import Builder
from qcompiler.passes.lowering.framework import Lowering, Rule, Support
from qcompiler.passes.lowering.operands import (
    any_computed,
    axis_in,
    check,
    integers,
    same_type,
)
from qcompiler.passes.lowering.route import reshaped
from qcompiler.passes.lowering.rules import (
    FLOATS,
    QUANTIZED,
    at,
    constant,
    first_offender,
    rank_at_most,
    types,
)
from qcompiler.qhpi import Array, OpRef, Shape, fill_rank
from qcompiler.tflite.records import Node

_INTEGERS = ("INT32", "INT64")
_SUMS: dict[str, Callable[[Array, Shape], Array]] = {"SUM": np.sum, "MEAN": np.mean}
_CONSTANT_AXIS = constant("axis", 1)
_FILLED_DATA = Rule(
    "not-empty",
    "The data must have elements.",
    "Replace the node by a constant.",
    first_offender(at(0), lambda t: f"is {t.shape}" if 0 in t.shape else None),
)


def _axes(node: Node) -> tuple[int, ...]:
    rank = len(node.input(0).shape)
    return tuple({axis_in(node, axis, rank) for axis in integers(node, 1)}) if rank else ()


def _axis(node: Node) -> int:
    return axis_in(node, integers(node, 1, count=1)[0], len(node.input(0).shape))


def _filled_axis(node: Node) -> int:
    return _axis(node) + max(4 - len(node.input(0).shape), 0)


def _reduced(node: Node, axes: Collection[int], keeps_rank: bool) -> Shape:
    sizes = enumerate(node.input(0).shape)
    return tuple(1 if axis in axes else n for axis, n in sizes if keeps_rank or axis not in axes)


def _lower_along(
    builder: Builder, node: Node, name: str, axes: Collection[int], *parameters: OpRef
) -> OpRef:
    kept = builder.definition(node.output).with_shape(fill_rank(_reduced(node, axes, True)))
    value = builder.op(name, [builder.value(node.input(0)), *parameters], kept)
    return reshaped(builder, value, node.output.shape)


def _plain_constant(node: Node) -> Array | None:
    """Return the data of a node that NumPy computes exactly as LiteRT does."""
    source = node.input(0)
    return source.values if source.type in (*_INTEGERS, "BOOL") and source.values.size else None


def _reduction(op: str, name: str, combine: np.ufunc | None, *rules: Rule) -> Lowering:
    def shapes(node: Node) -> list[Shape] | None:
        if any_computed(node, [1]):
            return None
        return [_reduced(node, _axes(node), node.options["keep_dims"])]

    def fold(node: Node) -> list[Array] | None:
        values, source = _plain_constant(node), node.input(0)
        if node.output.type != source.type:
            return None
        if source.type == "FLOAT32" and source.values.size and op in _SUMS:
            return [_SUMS[op](source.values, _axes(node))]
        if values is None or combine is None:
            return None
        return [combine.reduce(values, _axes(node), values.dtype)]

    def lower(builder: Builder, node: Node) -> OpRef:
        return _lower_along(builder, node, f"q::QNN_{name}", _axes(node))

    general = _CONSTANT_AXIS, same_type(at(0)), _FILLED_DATA
    return Lowering(op, lower, shapes, (*general, *rules), fold=fold)


def _search(op: str, name: str, find: Callable[[Array, int], Array]) -> Lowering:
    def shapes(node: Node) -> list[Shape] | None:
        check(node, node.output.type in _INTEGERS, f"{node.output} cannot hold an index")
        return None if any_computed(node, [1]) else [_reduced(node, [_axis(node)], False)]

    def fold(node: Node) -> list[Array] | None:
        values = _plain_constant(node)
        return None if values is None else [find(values, _axis(node))]

    def lower(builder: Builder, node: Node) -> OpRef:
        axis = builder.parameter(_filled_axis(node))
        return _lower_along(builder, node, name, [_axis(node)], axis)

    rules = _CONSTANT_AXIS, types("INT8", "UINT8", "INT32", "BOOL", *FLOATS), _FILLED_DATA
    return Lowering(op, lower, shapes, rules, fold=fold)


def _sum_shapes(node: Node) -> list[Shape]:
    if not any_computed(node, [1]):
        _axis(node)
    return [node.input(0).shape]


def _lower_sum(builder: Builder, node: Node) -> OpRef:
    flags = (int(node.options[flag]) for flag in ("exclusive", "reverse"))
    inputs = [builder.value(node.input(0)), builder.parameter(_filled_axis(node), *flags)]
    return builder.op("q::QNN_CumulativeSum", inputs, node.output)


def _rescales(node: Node, _: Support) -> str | None:
    given, made = ((t.scale, t.zero_point) for t in (node.input(0), node.output))
    is_same = given == made or node.output.type not in QUANTIZED
    return None if is_same else f"the scale and zero point go from {given} to {made}"


_NUMBERS = types(*QUANTIZED, *_INTEGERS, *FLOATS)
_SAME_QUANTIZATION = Rule(
    "same-quantization",
    "The result must be quantized like the input.",
    "Requantize in a node of its own.",
    _rescales,
)

LOWERINGS = [
    _reduction("MEAN", "ReduceMean", None, _NUMBERS, rank_at_most(5)),
    _reduction("SUM", "ReduceSum", np.add, _NUMBERS),
    _reduction("REDUCE_MAX", "ReduceMax", np.maximum, _NUMBERS, _SAME_QUANTIZATION),
    _reduction("REDUCE_MIN", "ReduceMin", np.minimum, _NUMBERS, _SAME_QUANTIZATION),
    _reduction("REDUCE_PROD", "ReduceProd", np.multiply, types(*_INTEGERS, *FLOATS)),
    _reduction("REDUCE_ANY", "ReduceMax", np.logical_or, types("BOOL")),
    _reduction("REDUCE_ALL", "ReduceMin", np.logical_and, types("BOOL")),
    _search("ARG_MAX", "q::QNN_Argmax", np.argmax),
    _search("ARG_MIN", "q::QNN_Argmin", np.argmin),
    Lowering(
        "CUMSUM",
        _lower_sum,
        _sum_shapes,
        (_CONSTANT_AXIS, types(*_INTEGERS, *FLOATS), same_type(at(0))),
    ),
]
