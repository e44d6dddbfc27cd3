"""Inputs and outputs in the form that the NPU works in. The app must then follow."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from xdsl.ir import SSAValue
from xdsl.rewriter import Rewriter

from qcompiler.dialects import tfl
from qcompiler.passes.tfl.repairs.edit import Edit, element_of, made_by, shape_of
from qcompiler.passes.tfl.repairs.integers import MOVES
from qcompiler.passes.tfl.repairs.interface import Conversion
from qcompiler.passes.tfl.repairs.repair import WHOLE_SUBGRAPH, Replacement, repair
from qcompiler.passes.tfl.repairs.transposes import Region, bytes_moved, cancel_transposes
from qcompiler.qhpi import Array

_CHANNELS_LAST, _CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def _users(value: SSAValue) -> list[Any]:
    return [use.operation for use in value.uses]


def _is_state(subgraph: Any, value: SSAValue) -> bool:
    """What an app feeds back from an output to an input must keep one form on both sides."""
    others = subgraph.outputs if value in subgraph.inputs else subgraph.inputs
    is_image = (
        len(shape_of(value)) == 4 and shape_of(value)[1] in (1, 3) and len(subgraph.inputs) == 1
    )
    return any(shape_of(other) == shape_of(value) for other in others) and not is_image


def _inputs(subgraph: Any) -> Iterator[tuple[int, Any]]:
    """Yield those whose form may change: each is listed once, and is not handed straight back."""
    indices = [index for index, _ in subgraph.tensor_names("inputs")]
    for at, index in enumerate(indices):
        value = subgraph.inputs[at]
        if indices.count(index) == 1 and value.uses and value not in subgraph.outputs:
            yield at, value


def _outputs(subgraph: Any) -> Iterator[tuple[int, Any]]:
    for at, value in enumerate(outputs := list(subgraph.outputs)):
        if outputs.count(value) == 1 and isinstance(value.owner, tfl.NodeOp):
            yield at, value


def _new_input(
    subgraph: Any, at: int, kind: tfl.TensorType, convert: Conversion, b: Edit
) -> tuple[SSAValue, Edit]:
    """Return the input with its new type, and a builder for what takes it back to the old one."""
    b.mender.interfaces[subgraph.symbol].convert_input(at, convert)
    value = Rewriter.replace_value_with_new_type(subgraph.inputs[at], kind)
    return value, b.at(subgraph.block.first_op)


def _new_output(subgraph: Any, at: int, value: SSAValue, restore: Conversion, b: Edit) -> None:
    b.mender.interfaces[subgraph.symbol].restore_output(at, restore)
    old, is_taken = subgraph.outputs[at], value in (*subgraph.inputs, *subgraph.outputs)
    subgraph.block.last_op.operands[at] = b.copied(value, tfl.type_of(value)) if is_taken else value
    if old.owner.names:  # The index and the name stay with the output.
        names = zip(old.owner.results, old.owner.names, strict=True)
        old.owner.names = [(-1, "") if result is old else name for result, name in names]
    b.mender.erase_if_dead(old.owner)


def _is_index(value: SSAValue) -> bool:
    """Tell whether nothing is done with a float but to move it and cast it to integers."""
    return all(
        element_of(op.results[0]) in ("INT32", "INT64")
        if isinstance(op, tfl.CastOp)
        else getattr(op, "op", None) in MOVES.split() and all(map(_is_index, op.results))
        for op in _users(value)
    )


@repair(WHOLE_SUBGRAPH, "take ids and indices as int32", when="always", allow="interface")
def int32_inputs(subgraph: Any, b: Edit) -> Replacement:
    """An int64 input, or a float that is only cast to integers -> an int32 input, and a CAST"""
    for at, old in _inputs(subgraph):
        if (element := element_of(old)) == "INT64" or (element == "FLOAT32" and _is_index(old)):
            kind, convert = old.type.replace(element="INT32"), partial(np.array, dtype=np.int32)
            value, first = _new_input(subgraph, at, kind, convert, b)
            first.redirect(value, first.cast_to(value, element))
    return bool(b.mender.added)


@repair(WHOLE_SUBGRAPH, "give indices as int32", allow="interface")
def int32_outputs(subgraph: Any, b: Edit) -> Replacement:
    """An output that is CAST(int32) to int64 -> that int32"""
    is_changed = False
    for at, old in _outputs(subgraph):
        cast = made_by(old, "CAST")
        if cast and (element_of(cast.input), element_of(old)) == ("INT32", "INT64"):
            _new_output(subgraph, at, cast.input, partial(np.array, dtype=np.int64), b)
            is_changed = True
    return is_changed


def _quantized(kind: Any, values: Array) -> Array:
    steps, limits = values / np.float32(kind.quantization.scales[0]), np.iinfo(kind.dtype)
    nearest = (
        np.trunc(steps.astype(float) + np.copysign(0.5, steps)) + kind.quantization.zero_points[0]
    )
    return np.asarray(nearest.clip(limits.min, limits.max), kind.dtype)


def _dequantized(kind: Any, values: Array) -> Array:
    steps = values.astype(np.float32) - kind.quantization.zero_points[0]
    return np.asarray(steps * np.float32(kind.quantization.scales[0]))


def _has_one_scale(value: SSAValue) -> bool:
    scales = tfl.type_of(value).quantization
    return bool(scales and not scales.per_channel and tfl.values_of(value) is None)


def _moves_after(value: SSAValue) -> Iterator[Any]:
    """Yield the only reader of a value, then that of its result while they only reorder it."""
    while value.has_one_use():
        yield (op := _users(value)[0])
        if not isinstance(op, tfl.TransposeOp | tfl.ReshapeOp):
            return
        value = op.result


@repair(WHOLE_SUBGRAPH, "take and give quantized values", when="faster", allow="interface")
def quantized_edges(subgraph: Any, b: Edit) -> Replacement:
    """QUANTIZE(float input) -> a quantized input; DEQUANTIZE(x) as an output -> x"""
    is_changed = False
    for at, old in _inputs(subgraph):
        *moves, last = [*_moves_after(old)] or [None]
        is_quantized = isinstance(last, tfl.QuantizeOp) and _has_one_scale(last.result)
        if is_quantized and element_of(old) == "FLOAT32" and not _is_state(subgraph, old):
            kind = last.result.type.replace(shape=shape_of(old))
            value, _ = _new_input(subgraph, at, kind, partial(_quantized, kind), b)
            for move in moves:
                changes = {"element": kind.element, "quantization": kind.quantization}
                value = b.at(move).like(move, value, *move.inputs[1:], **changes)
            b.mender.replace({last.result: value}, b.mender.added, b.at(last))
            is_changed = True
    for at, old in _outputs(subgraph):
        last = made_by(old, "DEQUANTIZE")
        if last and _has_one_scale(last.input) and not _is_state(subgraph, old):
            _new_output(subgraph, at, last.input, partial(_dequantized, last.input.type), b)
            is_changed = True
    return is_changed


def _gains(subgraph: Any, value: SSAValue) -> bool:
    """Tell whether an edge is an image that is transposed to channels last, or from there."""
    if len(shape_of(value)) != 4 or _is_state(subgraph, value) or value.type.data.is_dynamic:  # type: ignore[attr-defined]
        return False
    region, moved = Region(value, _CHANNELS_LAST), bytes_moved(value, _CHANNELS_LAST)
    is_free = all(isinstance(op, tfl.ReturnOp) for op in region.readers(value)[1])
    return bool(is_free and moved and region.saving() + moved > 0)


@repair(WHOLE_SUBGRAPH, "take and give images with channels last", when="faster", allow="interface")
def channels_last(subgraph: Any, b: Edit) -> Replacement:
    """CONV_2D(TRANSPOSE(an input of 1x3x224x224)) -> CONV_2D(an input of 1x224x224x3)"""
    moves = []
    for at, old in _inputs(subgraph):
        if _gains(subgraph, old):
            kind = old.type.replace(shape=np.take(shape_of(old), _CHANNELS_LAST))
            convert = partial(np.transpose, axes=_CHANNELS_LAST)
            value, first = _new_input(subgraph, at, kind, convert, b)
            moves.append(first.permuted(value, _CHANNELS_FIRST))
            first.redirect(value, moves[-1])
    for at, old in _outputs(subgraph):
        if _gains(subgraph, old):
            moves.append(b.permuted(old, _CHANNELS_LAST))
            _new_output(subgraph, at, moves[-1], partial(np.transpose, axes=_CHANNELS_FIRST), b)
    for move in (value.owner for value in moves):
        if move.parent:
            b.mender.visit(move, [cancel_transposes], b.rewriter, depth=1)  # type: ignore[arg-type]
    return bool(moves)
