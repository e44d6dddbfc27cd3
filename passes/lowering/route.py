"""An op that only moves data is described once, as a route of simple steps.

The route gives the shape of the result, folds a constant, and lowers to the graph.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from qcompiler.passes.lowering.builder import Builder
from qcompiler.passes.lowering.framework import Lowering, Rule
from qcompiler.passes.lowering.operands import any_computed, check, same_type
from qcompiler.passes.lowering.rules import constant
from qcompiler.qhpi import Array, OpRef, OutputDef, Shape, fill_rank
from qcompiler.tflite.records import Node, Tensor

_DEQUANTIZE = "q::QNN_Dequantize"

Amounts = Sequence[tuple[int, int]]
"""A number before and a number after, for each dimension."""


class _Move(NamedTuple):
    op: str
    parameter: Sequence[int]
    """For the shape as it is filled out."""
    shape: Shape
    apply: Callable[[Array], Array]
    fill: Array | None = None


class Route(NamedTuple):
    """Each method returns the route with one more step."""

    shape: Shape
    steps: tuple[_Move, ...] = ()

    def reshape(self, shape: Sequence[int]) -> "Route":
        return self._then("Reshape", (), shape, lambda values: values.reshape(shape))

    def transpose(self, order: Sequence[int]) -> "Route":
        parameter = [*range(self._added), *(dim + self._added for dim in order)]
        shape = [self.shape[dim] for dim in order]
        return self._then("Transpose", parameter, shape, lambda values: values.transpose(order))

    def take(self, ranges: Sequence[range]) -> "Route":
        """Keep some indices of each dimension."""
        filled = [range(1)] * self._added + list(ranges)
        parameter = [number for r in filled for number in (r.start, r.stop, r.step)]
        box = tuple(
            slice(r.start, r.stop if r.stop >= 0 or not r else None, r.step) for r in ranges
        )
        shape = [len(indices) for indices in ranges]
        return self._then("StridedSlice", parameter, shape, lambda values: values[box])

    def take_along(self, axis: int, indices: range) -> "Route":
        return self.take([indices if d == axis else range(n) for d, n in enumerate(self.shape)])

    def tile(self, multiples: Sequence[int]) -> "Route":
        shape = [size * times for size, times in zip(self.shape, multiples, strict=True)]
        parameter = fill_rank(tuple(multiples))
        return self._then("Tile", parameter, shape, lambda values: np.tile(values, multiples))

    def pad(self, amounts: Amounts, fill: Array) -> "Route":
        """Surround the data with one stored value, which has the type of the data."""

        def apply(values: Array) -> Array:
            return np.pad(values, amounts, constant_values=fill.item())

        return self._grow("Pad", amounts, (), apply, fill)

    def mirror(self, amounts: Amounts, repeats_edge: bool) -> "Route":
        def apply(values: Array) -> Array:
            return np.pad(values, amounts, "symmetric" if repeats_edge else "reflect")

        return self._grow("MirrorPad", amounts, (int(repeats_edge),), apply)

    def fold(self, values: Array) -> Array:
        for step in self.steps:
            values = np.asarray(step.apply(values))
        return values

    def lower(self, builder: Builder, source: Tensor, result: Tensor) -> OpRef:
        """A move alone rounds no float, so that a QUANTIZE after it gives LiteRT's integers."""
        if any(step.fill is not None for step in self.steps):
            return self._build(builder, builder.value(source), builder.definition(result), result)
        value = builder.unrounded(source)
        if value.op.name != _DEQUANTIZE:
            definition = builder.definition(result)._replace(type=value.type)
            return self._build(builder, value, definition, result)
        (narrow,) = value.op.inputs
        moved = self._build(builder, narrow, narrow.definition, result)
        return builder.op(_DEQUANTIZE, [moved], value.definition.with_shape(moved.shape))

    def _build(self, builder: Builder, value: OpRef, like: OutputDef, result: Tensor) -> OpRef:
        for op, parameter, shape, _, fill in self.steps:
            if op == "Reshape" and fill_rank(shape) == value.shape:
                continue
            inputs = [value, builder.parameter(*parameter)] if parameter else [value]
            if fill is not None:
                inputs.append(builder.value(Tensor(-1, "", result.type, (), data=fill)))
            value = builder.op(f"q::QNN_{op}", inputs, like.with_shape(fill_rank(shape)))
        return value

    @property
    def _added(self) -> int:
        return max(4 - len(self.shape), 0)

    def _grow(
        self,
        op: str,
        amounts: Amounts,
        more: Shape,
        apply: Callable[[Array], Array],
        fill: Array | None = None,
    ) -> "Route":
        if not any(map(any, amounts)):
            return self
        parameter = [0, 0] * self._added + [number for pair in amounts for number in pair]
        shape = [size + sum(pair) for size, pair in zip(self.shape, amounts, strict=True)]
        return self._then(op, [*parameter, *more], shape, apply, fill)

    def _then(
        self,
        op: str,
        parameter: Sequence[int],
        shape: Sequence[int],
        apply: Callable[[Array], Array],
        fill: Array | None = None,
    ) -> "Route":
        return Route(tuple(shape), (*self.steps, _Move(op, parameter, tuple(shape), apply, fill)))


def reshaped(builder: Builder, value: OpRef, shape: Sequence[int]) -> OpRef:
    """Return a value in another shape, which is filled out."""
    definition = value.definition.with_shape(fill_rank(tuple(shape)))
    if definition.shape == value.shape:
        return value
    return builder.op("q::QNN_Reshape", [value], definition)


def mover(
    op: str,
    describe: Callable[[Node, Route], Route | list[Route] | None],
    *rules: Rule,
    data: int = 0,
    constants: tuple[str, Sequence[int]] = ("", ()),
) -> Lowering:
    """Make the lowering of an op that takes the input at `data` along a route to each result.

    `describe` runs only if the inputs that `constants` names and lists are known.
    """
    role, positions = constants

    def routes(node: Node) -> list[Route] | None:
        if any_computed(node, positions):
            return None
        found = describe(node, Route(node.input(data).shape))
        found = [found] if isinstance(found, Route) else found
        if found is not None:
            stored = len(node.outputs)
            check(node, len(found) == stored, f"it gives {len(found)} results, not {stored}")
        return found

    def shapes(node: Node) -> list[Shape] | None:
        found = routes(node)
        return None if found is None else [route.shape for route in found]

    def fold(node: Node) -> list[Array] | None:
        source, found = node.input(data), routes(node)
        if found is None or any(result.type != source.type for result in node.outputs):
            return None
        return [route.fold(source.values) for route in found]

    def lower(builder: Builder, node: Node) -> list[OpRef]:
        pairs = zip(routes(node) or (), node.outputs, strict=True)
        return [route.lower(builder, node.input(data), result) for route, result in pairs]

    own = [constant(role, *positions)] if positions else []
    one_type = same_type(lambda node: [node.input(data), *node.outputs])
    return Lowering(op, lower, shapes, [*own, one_type, *rules], fold=fold)
