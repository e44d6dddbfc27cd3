"""Transposes cancel across the ops between them, or sink to where the data is smaller.

PyTorch's exports wrap each convolution in a pair, to reach channels last and to come back.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.ir import Operation, SSAValue

from qcompiler.dialects import tfl
from qcompiler.passes.lowering.slices import strided_ranges
from qcompiler.passes.tfl.repairs.edit import Edit, integers, made_by, shape_of
from qcompiler.passes.tfl.repairs.faults import node_of
from qcompiler.passes.tfl.repairs.ranks import ELEMENTWISE
from qcompiler.passes.tfl.repairs.repair import Replacement, repair

_ELEMENTWISE = frozenset(ELEMENTWISE.split()) - {"PRELU", "SELECT"}
_PADS, _SPLITS = ("PAD", "PADV2", "MIRROR_PAD"), ("SPLIT", "SPLIT_V")
_SLICES = ("SLICE", "STRIDED_SLICE")
_REDUCTIONS = ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")


def _permutation(op: Any) -> list[int] | None:
    is_plain = (
        isinstance(op, tfl.TransposeOp)
        and op.input.type.quantization == op.result.type.quantization
    )
    order = integers(op.permutation) if is_plain else None
    return order and [axis % len(order) for axis in order]


def _pick(items: Sequence[Any], order: Sequence[int]) -> list[Any]:
    return [items[axis] for axis in order]


def bytes_moved(value: SSAValue, order: Sequence[int]) -> int:
    """A transpose of a constant costs nothing, nor does one that moves only dimensions of 1."""
    shape = (1,) * (len(order) - len(shape_of(value))) + shape_of(value)
    moving = [axis for axis in order if shape[axis] != 1]
    if moving == sorted(moving) or isinstance(value.owner, tfl.ConstantOp):
        return 0
    return math.prod(shape) * tfl.type_of(value).dtype.itemsize


def _data(op: Any) -> list[SSAValue]:
    return op.inputs if op.op in _ELEMENTWISE or op.op == "CONCATENATION" else [op.input]


class Region:
    """The ops around a value that work as well with their dimensions in another `order`."""

    def __init__(self, seed: SSAValue, order: Sequence[int]) -> None:
        self.order, self._back = list(order), np.argsort(order).tolist()
        self.ops: set[Operation] = set()
        self.values = [seed]
        seen = {seed}
        for value in self.values:  # It grows.
            if len(shape_of(value)) < len(order) or isinstance(value.owner, tfl.ConstantOp):
                continue
            for op in (value.owner, *(use.operation for use in value.uses)):
                if isinstance(op, tfl.NodeOp) and op not in self.ops and self._takes(op, value):
                    self.ops.add(op)
                    edges = [*_data(op), *(() if self._is_exit(op) else op.results)]
                    self.values += [own for own in dict.fromkeys(edges) if own not in seen]
                    seen.update(edges)

    def _takes(self, op: Any, value: SSAValue) -> bool:
        has_axes = op.op in (*_PADS, *_SPLITS, *_SLICES, *_REDUCTIONS)
        if not (has_axes or op.op in _ELEMENTWISE or op.op == "CONCATENATION"):
            return False
        data, rank = _data(op), len(self.order)
        types = [tfl.type_of(own).data for own in (*data, *op.results)]
        if any(
            t.is_dynamic or t.blocks or (t.quantization and t.quantization.per_channel)
            for t in types
        ):
            return False
        if value not in (*data, *op.results) or max(len(t.shape) for t in types) != rank:
            return False
        if any(tfl.values_of(own) is None for own in op.inputs if own and own not in data):
            return False
        if self._is_exit(op):
            gone = {axis % rank for axis in integers(op.axes) or ()}
            left = [axis for axis in self.order if axis not in gone]
            return value is op.input and left == sorted(left)
        is_ragged = op.op == "STRIDED_SLICE" and (op.new_axis_mask or op.shrink_axis_mask)
        return not is_ragged and all(0 not in own.shape for own in types)

    def _is_exit(self, op: Any) -> bool:
        """The result of a reduction that drops its axes is the same in both orders."""
        return op.op in _REDUCTIONS and not op.keep_dims

    def readers(self, value: SSAValue) -> tuple[list[Any], list[Operation]]:
        """Return those outside the region: the transposes, and the others."""
        outside = [
            op for op in dict.fromkeys(use.operation for use in value.uses) if op not in self.ops
        ]
        transposes = [op for op in outside if len(_permutation(op) or ()) == len(self.order)]
        return transposes, [op for op in outside if op not in transposes]

    def _source(self, value: SSAValue) -> tuple[SSAValue, list[int]]:
        """Return what a value from outside is best transposed from, and by which order."""
        earlier: Any = value.owner
        first = _permutation(earlier) or ()
        is_merged = len(first) == len(self.order)
        return (earlier.input, _pick(first, self.order)) if is_merged else (value, self.order)

    def saving(self) -> float:
        """Count the bytes that are no longer transposed."""
        saved, inside = 0, set(self.values)
        for value in self.values:
            transposes, others = self.readers(value)
            if value.owner in self.ops:
                saved -= bytes_moved(value, self.order) * bool(others)
            else:
                source, order = self._source(value)
                saved -= bytes_moved(source, order)
                if source is not value and not others:
                    saved += bytes_moved(source, _permutation(value.owner) or ())
            for op in transposes:
                if op.result in inside:
                    return -math.inf
                merged = _pick(self._back, own := _permutation(op) or ())
                sizes = _pick(shape_of(value), self.order)
                moving = [axis for axis in merged if sizes[axis] != 1]
                saved += bytes_moved(value, own)
                saved -= (moving != sorted(moving)) * math.prod(sizes) * value.type.dtype.itemsize  # type: ignore[attr-defined]
        return saved

    def rebuilt(self, b: Edit, block: Sequence[Operation]) -> dict[SSAValue, SSAValue]:
        """Return what replaces each value that leaves the region."""
        new: dict[SSAValue, SSAValue] = {}
        found: dict[SSAValue, SSAValue] = {}
        transposes = {op for value in self.values for op in self.readers(value)[0]}
        op: Any
        for op in (op for op in block if op in self.ops or op in transposes):
            here = b.at(op)
            for value in (value for value in _data(op) if value not in new):
                new[value] = _transposed(here, *self._source(value))
            if op in transposes:
                order = _pick(self._back, _permutation(op) or ())
                found[op.result] = here.permuted(new[op.input], order)
            elif self._is_exit(op):
                axes = [self._back[axis] for axis in integers(op.axes) or ()]
                found[op.result] = here.like(op, new[op.input], axes)
            else:
                built = self._like(op, here, [new[value] for value in _data(op)])
                new.update(zip(op.results, built if len(op.results) > 1 else [built], strict=True))
                wanted = (result for result in op.results if self.readers(result)[1])
                found |= {result: here.permuted(new[result], self._back) for result in wanted}
        return found

    def _like(self, op: Any, b: Edit, data: list[SSAValue]) -> Any:
        order, back = self.order, self._back
        types = [own.type.replace(shape=_pick(shape_of(own), order)) for own in op.results]
        if op.op == "STRIDED_SLICE":
            ranges, _ = strided_ranges(node_of(op, folded=True), shape_of(op.input))
            return b.sliced(data[0], _pick(ranges, order))
        if op.op in (*_PADS, "SLICE"):
            lists = op.inputs[1 : 3 if op.op == "SLICE" else 2]
            data = [*data, *(b.constant(tfl.values_of(own)[order]) for own in lists)]  # type: ignore[index]
            data += op.inputs[len(data) :]
        elif op.op in _SPLITS:
            axis = b.constant(back[(integers(op.axis) or [0])[0]])
            data = [axis, *data] if op.op == "SPLIT" else [*data, op.sizes, axis]
        elif op.op in _REDUCTIONS:
            data = [*data, b.constant(sorted(back[axis] for axis in integers(op.axes) or ()))]
        options = {"axis": back[op.axis]} if op.op == "CONCATENATION" else {}
        return b.like(op, *data, result=types, **options)


def _transposed(b: Edit, value: SSAValue, order: Sequence[int]) -> SSAValue:
    shape = (1,) * (len(order) - len(shape_of(value))) + shape_of(value)
    if math.prod(shape) == 1 and len(shape_of(value)) < len(order):
        return value
    if isinstance(value.owner, tfl.ConstantOp) and (known := value.owner.values) is not None:
        return b.stored_as(value, known.reshape(shape).transpose(order))
    return b.permuted(b.reshaped(value, shape), order)


@repair("TRANSPOSE", "cancel transposes, or move them to where there is less data", when="faster")
def cancel_transposes(op: Any, b: Edit) -> Replacement:
    """TRANSPOSE(RELU(ADD(TRANSPOSE(x), TRANSPOSE(y)))) -> RELU(ADD(x, y))"""
    order = _permutation(op)
    if not order or tfl.values_of(op.input) is not None:
        return None
    regions = Region(op.input, order), Region(op.result, np.argsort(order).tolist())
    best = max(regions, key=Region.saving)
    return best.rebuilt(b, list(op.parent.ops)) if best.saving() > 0 else None


@repair("FULLY_CONNECTED", "reorder a layer's weights, in place of its input", when="faster")
def transpose_into_weights(op: Any, b: Edit) -> Replacement:
    """FULLY_CONNECTED(RESHAPE(TRANSPOSE(x)), w) -> FULLY_CONNECTED(RESHAPE(x), w reordered)"""
    flat, weights = made_by(op.input, "RESHAPE"), op.filter
    move = flat and made_by(flat.input, "TRANSPOSE")
    if not (order := _permutation(move)) or not isinstance(weights.owner, tfl.ConstantOp):
        return None
    if not all(value.has_one_use() for value in (op.input, move.result, weights)):
        return None
    units, depth = shape_of(weights)
    first = next(axis for axis, own in enumerate([*order, -1]) if axis != own)
    if math.prod(sizes := shape_of(move.result)[first:]) != depth or weights.type.data.blocks:
        return None
    if op.weights_format != "DEFAULT" or (known := weights.owner.values) is None:
        return None
    moved = known.reshape(units, *sizes).transpose(0, *np.argsort(order[first:]) + 1)
    rows = b.reshaped(move.input, shape_of(op.input))
    return b.like(op, rows, b.stored_as(weights, moved.reshape(units, depth)), *op.inputs[2:])
