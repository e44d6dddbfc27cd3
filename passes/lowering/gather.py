"""Ops that read a tensor at indices."""

import math
from typing import NamedTuple

import numpy as np

from qcompiler.passes.lowering.builder import Builder
from qcompiler.passes.lowering.framework import Lowering, Rule, Support
from qcompiler.passes.lowering.narrow import (
    block_scales,
    kept_narrow,
    packed_rows,
    scales_of,
    zero_points_of,
)
from qcompiler.passes.lowering.operands import (
    FILLED_INPUTS,
    axis_in,
    check,
    same_type,
)
from qcompiler.passes.lowering.route import Route, reshaped
from qcompiler.passes.lowering.rules import FLOATS, at, types
from qcompiler.passes.lowering.weights import REAL_WEIGHTS, wide_weights
from qcompiler.qhpi import Array, ElementType, OpRef, OutputDef, Shape
from qcompiler.tflite.constants import BITS
from qcompiler.tflite.records import PACKED_TYPES, Node, Tensor

_INDEX_TYPES = ("INT32", "INT64", "INT16")


class Lookup(NamedTuple):
    """Every gather, with its dimensions in groups.

    The table is (batch, outer, indexed, inner), and the result is (batch, outer, lookups, inner).
    """

    batch: Shape
    outer: Shape
    indexed: Shape
    lookups: Shape
    inner: Shape

    @property
    def result(self) -> Shape:
        return self.batch + self.outer + self.lookups + self.inner

    @property
    def strides(self) -> list[int]:
        return [math.prod(self.indexed[dim + 1 :]) for dim in range(len(self.indexed))]

    def lower(self, builder: Builder, table: OpRef, indices: OpRef, like: OutputDef) -> OpRef:
        """The result has the table's type, and is quantized `like` a definition."""
        batch, outer, rows, count, inner = map(math.prod, self)
        inputs = [
            reshaped(builder, table, (batch, outer, rows, inner)),
            reshaped(builder, indices, (batch, count, len(self.indexed))),
            builder.parameter(0, *self.strides),
        ]
        definition = OutputDef(table.type, (batch, outer, count, inner), like.quant)
        return reshaped(builder, builder.op("q::Gather", inputs, definition), self.result)


def _operands(node: Node) -> tuple[Tensor, Tensor]:
    """Return the table and the indices."""
    first, second = node.input(0), node.input(1)
    return (second, first) if node.op == "EMBEDDING_LOOKUP" else (first, second)


def _lookup(node: Node) -> Lookup:
    table, indices = (tensor.shape for tensor in _operands(node))
    if node.op == "GATHER_ND":
        check(node, indices and indices[-1] <= len(table), f"{indices} cannot index {table}")
        return Lookup((), (), table[: indices[-1]], indices[:-1], table[indices[-1] :])
    axis, shared = axis_in(node, node.options.get("axis", 0), len(table)), 0
    if asked := node.options.get("batch_dims", 0):
        shared = asked + len(indices) * (asked < 0)
        fits = 0 <= shared <= min(axis, len(indices)) and table[:shared] == indices[:shared]
        check(node, fits, f"{table} and {indices} do not share {asked} batch dimensions")
    outer, indexed, inner = table[shared:axis], table[axis : axis + 1], table[axis + 1 :]
    return Lookup(table[:shared], outer, indexed, indices[shared:], inner)


def _shapes(node: Node) -> list[Shape]:
    return [_lookup(node).result]


def _constant_rows(node: Node) -> Array | None:
    """Return the rows of each batch, if they are known and inside the table."""
    lookup, indices = _lookup(node), _operands(node)[1]
    if indices.data is None or not indices.data.size or indices.type not in _INDEX_TYPES:
        return None
    limit = math.prod(lookup.indexed)
    terms = indices.data.reshape(math.prod(lookup.batch), -1, len(lookup.indexed)).astype(np.int64)
    rows = np.asarray((terms * lookup.strides).sum(axis=-1))
    return rows if terms.min() >= 0 and max(terms.max(), rows.max()) < limit else None


def _fold(node: Node) -> list[Array] | None:
    lookup, table, rows = _lookup(node), _operands(node)[0], _constant_rows(node)
    if rows is None or table.type != node.output.type:
        return None
    batch, outer, limit, _, inner = map(math.prod, lookup)
    values = table.values.reshape(batch, outer, limit, inner)
    return [np.take_along_axis(values, rows[:, None, :, None], axis=2).reshape(lookup.result)]


def _evenly_spaced(rows: Array | None) -> range | None:
    if rows is None:
        return None
    first, count = int(rows[0, 0]), rows.shape[1]
    step = int(rows[0, 1]) - first if count > 1 else 1
    if step and (rows == first + step * np.arange(count)).all():
        return range(first, first + step * (count - 1) + (1 if step > 0 else -1), step)
    return None


def _lower(builder: Builder, node: Node) -> OpRef:
    lookup, (table, indices) = _lookup(node), _operands(node)
    if len(lookup.indexed) == 1 and (rows := _evenly_spaced(_constant_rows(node))):
        route = Route(table.shape).take_along(len(lookup.batch + lookup.outer), rows)
        return route.reshape(lookup.result).lower(builder, table, node.output)
    values, like = builder.value(table), builder.definition(node.output)
    return lookup.lower(builder, values, builder.value(indices), like)


def _lower_embedding(builder: Builder, node: Node) -> OpRef:
    """Only the rows that are looked up are rounded or dequantized, not the table."""
    lookup, (table, indices), result = _lookup(node), _operands(node), node.output
    positions, like = builder.value(indices), builder.definition(result)
    if result.type not in FLOATS or not (narrow := kept_narrow(builder, table, result, 0, True)):
        return lookup.lower(builder, builder.unrounded(wide_weights(node)), positions, like)

    def rows(values: OpRef) -> OpRef:
        if values.shape[2] < table.shape[0]:
            return values
        own = lookup._replace(inner=values.shape[3:])
        return own.lower(builder, values, positions, values.definition)

    matrix, bits = packed_rows(builder, narrow)
    blocks, zero_points = block_scales(narrow), zero_points_of(narrow)
    scales = scales_of(narrow)[:, None] if blocks is None else blocks
    zero_points = zero_points[: None if zero_points.any() else 1, None]
    inputs = [*map(rows, (matrix, builder.constant(scales), builder.constant(zero_points)))]
    wide = OutputDef(ElementType.FLOAT32, (*inputs[0].shape[:3], math.prod(lookup.inner)))
    reals = builder.op("q::Unpack", [*inputs, builder.parameter(bits)], wide)
    return reshaped(builder, reals, result.shape)


def _table_offense(node: Node, _: Support) -> str | None:
    table, result = node.input(1), node.output
    if (
        table.type in (BITS if result.type in FLOATS else ())
        or table.type == result.type not in PACKED_TYPES
    ):
        return None
    return f"{table} is {table.type.lower()}, for a result of {result.type.lower()}"


_TABLE_TYPE = Rule(
    "type",
    "The table must have the result's type, or signed integers for a result of floats.",
    "Export the model with LiteRT's standard quantization.",
    _table_offense,
)


def _gather(op: str, *rules: Rule) -> Lowering:
    shared = [same_type(at(0)), FILLED_INPUTS]
    return Lowering(op, _lower, _shapes, [*rules, *shared], fold=_fold)


LOWERINGS = [
    _gather("GATHER", types(*_INDEX_TYPES, position=1, role="indices")),
    _gather("GATHER_ND", types(*_INDEX_TYPES, position=1, role="indices")),
    Lowering(
        "EMBEDDING_LOOKUP",
        _lower_embedding,
        _shapes,
        [types("INT32", role="indices"), _TABLE_TYPE, REAL_WEIGHTS, FILLED_INPUTS],
        fold=_fold,
    ),
]
