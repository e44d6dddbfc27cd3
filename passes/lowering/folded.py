"""Ops that the NPU never runs: they become constants, or else stay on the CPU."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from qcompiler.passes.lowering.framework import Lowering, Rule
from qcompiler.passes.lowering.operands import any_computed, check, sizes
from qcompiler.passes.lowering.rules import constant, types
from qcompiler.qhpi import Array, Shape
from qcompiler.tflite.records import Node


def _folded(
    op: str,
    shape: Callable[[Node], Shape],
    values: Callable[[Node], ArrayLike],
    sized_by: Sequence[int] = (),
    rules: Sequence[Rule] = (),
    reads_shapes_only: bool = False,
) -> Lowering:
    """`shape` needs the inputs at `sized_by` to be constants. `values` is broadcast to it."""

    def shapes(node: Node) -> list[Shape] | None:
        return None if any_computed(node, sized_by) else [shape(node)]

    def fold(node: Node) -> list[Array]:
        result = np.asarray(values(node))
        return [result if result.shape == shape(node) else np.full(shape(node), result)]

    return Lowering(op, None, shapes, rules, fold=fold, reads_shapes_only=reads_shapes_only)


def _input_shape(node: Node) -> Shape:
    return node.input(0).shape


def _scalar(node: Node, position: int) -> Array:
    tensor = node.input(position)
    is_number = tensor.values.size == 1 and tensor.values.dtype.kind in "biuf"
    check(node, is_number, f"{tensor} is not one number")
    return tensor.values.reshape(())


def _range_shape(node: Node) -> Shape:
    start, limit, delta = (_scalar(node, position) for position in range(3))
    problem = f"steps of {delta} do not lead from {start} to {limit}"
    if start.dtype.kind != "f":
        check(node, np.isfinite([limit, delta]).all() and int(delta), problem)
        count: float = -((int(start) - int(limit)) // int(delta))
    else:
        with np.errstate(all="ignore"):
            count = float((limit - start) / delta)
    check(node, 0 <= count < 2**31, problem)
    return (math.ceil(count),)


def _range(node: Node) -> Array:
    """LiteRT adds the step again and again, which rounds otherwise than a product."""
    steps = np.full(_range_shape(node), _scalar(node, 2))
    steps[:1] = _scalar(node, 0)
    return np.cumsum(steps, dtype=steps.dtype)


def _broadcast_args(node: Node) -> Shape:
    first, second = sizes(node, 0), sizes(node, 1)
    rank = max(len(first), len(second))
    pairs = list(zip(*((1,) * (rank - len(s)) + s for s in (first, second)), strict=True))
    check(node, all(a == b or 1 in (a, b) for a, b in pairs), f"{first} and {second} disagree")
    return tuple(b if a == 1 else a for a, b in pairs)


def _segment_shape(node: Node) -> Shape:
    shape = _input_shape(node)
    check(node, shape, "it cannot sum a scalar")
    return (max(sizes(node, 1, shape[0]), default=-1) + 1, *shape[1:])


def _segment_sum(node: Node) -> Array:
    data = node.input(0).values
    sums = np.zeros(_segment_shape(node), data.dtype)
    np.add.at(sums, node.input(1).values.ravel(), data)
    return sums


LOWERINGS = [
    _folded("SHAPE", lambda n: (len(_input_shape(n)),), _input_shape, reads_shapes_only=True),
    _folded("RANK", lambda _: (), lambda n: len(_input_shape(n)), reads_shapes_only=True),
    _folded("ZEROS_LIKE", _input_shape, lambda _: 0, reads_shapes_only=True),
    _folded("FILL", lambda n: sizes(n, 0), lambda n: _scalar(n, 1), sized_by=[0]),
    _folded("RANGE", _range_shape, _range, sized_by=[0, 1, 2]),
    _folded("BROADCAST_ARGS", lambda n: (len(_broadcast_args(n)),), _broadcast_args, [0, 1]),
    # The importer has made the constant dense already.
    _folded("DENSIFY", _input_shape, lambda n: n.input(0).values),
    _folded(
        "SEGMENT_SUM",
        _segment_shape,
        _segment_sum,
        sized_by=[1],
        rules=[constant("data and segment ids", 0, 1), types("FLOAT32", "INT32")],
    ),
]
