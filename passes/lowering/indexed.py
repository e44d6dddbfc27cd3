"""Ops that write to indices, or find them."""

import math
from functools import partial
from operator import le

import numpy as np

from qcompiler.passes.lowering.broadcast import of_own_values, own_values
from qcompiler.passes.lowering.builder import Builder, edge_definition
from qcompiler.passes.lowering.framework import Lowering, Rule
from qcompiler.passes.lowering.gather import Lookup
from qcompiler.passes.lowering.operands import (
    FILLED_INPUTS,
    any_computed,
    axis_in,
    check,
    same_type,
    sizes,
)
from qcompiler.passes.lowering.route import reshaped
from qcompiler.passes.lowering.rules import FLOATS, QUANTIZED, at, constant, first_offender, types
from qcompiler.qhpi import OpRef, Shape
from qcompiler.tflite.records import Node, Tensor


def _around_depth(node: Node) -> tuple[Shape, Shape]:
    shape = node.input(0).shape
    axis = axis_in(node, node.options["axis"], len(shape) + 1)
    return shape[:axis], shape[axis:]


def _one_hot_shapes(node: Node) -> list[Shape] | None:
    for tensor in (node.input(2), node.input(3)):
        check(node, math.prod(tensor.shape) == 1, f"{tensor} is not one value")
    outer, inner = _around_depth(node)
    return None if any_computed(node, [1]) else [outer + sizes(node, 1, 1) + inner]


def _one_hot(builder: Builder, node: Node) -> OpRef:
    (outer, inner), (depth,) = map(math.prod, _around_depth(node)), sizes(node, 1)
    off_on = np.concatenate([node.input(3).values, node.input(2).values], axis=None)
    inputs = [
        reshaped(builder, builder.value(node.input(0)), (outer, 1, inner)),
        builder.value(Tensor(-1, "", node.output.type, (2,), data=off_on)),
        builder.parameter(0),
    ]
    definition = builder.definition(node.output).with_shape((1, outer, depth, inner))
    return reshaped(builder, builder.op("q::OneHot", inputs, definition), node.output.shape)


def _scatter_shapes(node: Node) -> list[Shape] | None:
    if any_computed(node, [2]):
        return None
    indices, updates, shape = node.input(0).shape, node.input(1).shape, sizes(node, 2)
    fits = indices and indices[-1] <= len(shape) and updates == indices[:-1] + shape[indices[-1] :]
    check(node, fits, f"the indices {indices} and updates {updates} do not suit the shape {shape}")
    return [shape]


def _scatter(builder: Builder, node: Node) -> OpRef:
    (*leading, terms), shape = node.input(0).shape, node.output.shape
    count, rows, columns = map(math.prod, (leading, shape[:terms], shape[terms:]))
    inputs = [
        reshaped(builder, builder.value(node.input(0)), (count, terms)),
        reshaped(builder, builder.value(node.input(1)), (count, columns)),
        builder.parameter(0, 0, *shape[:terms]),
    ]
    definition = builder.definition(node.output).with_shape((1, 1, rows, columns))
    return reshaped(builder, builder.op("q::Scatter", inputs, definition), shape)


def _update_shapes(node: Node) -> list[Shape]:
    whole, box, start = (node.input(position).shape for position in range(3))
    fits = len(box) == len(whole) and start == (len(whole),) and all(map(le, box, whole))
    check(node, fits, f"an update {box} at a start {start} does not suit the shape {whole}")
    return [whole]


def _update(builder: Builder, node: Node) -> OpRef:
    x, update, start = node.present_inputs
    if 0 in update.shape or update.shape == x.shape:
        return builder.unrounded(x if 0 in update.shape else update)
    is_cache = x in builder.read_once and node.output in builder.outputs
    stored = partial(own_values, builder) if is_cache else builder.unrounded
    whole, box, corner = stored(x), stored(update), builder.value(start)
    if whole.type.is_float:
        # The tensor keeps its type, so that a cache is not converted at every step.
        box = builder.cast(box, whole.definition.with_shape(box.shape))
    if added := len(whole.shape) - len(x.shape):
        zeros = builder.constant(np.zeros(added, corner.type.dtype))
        corner = builder.root.concat(3, [zeros, corner])
    inputs = [whole, box, corner, builder.parameter(*[0] * len(whole.shape), *whole.shape)]
    if not is_cache:
        like = builder.definition(node.output)._replace(type=whole.type)
        return builder.op("q::UpdateSlice", inputs, like)
    builder.root.note("updated in place: its input and its result share their memory")
    updated = builder.op("q::UpdateCache", inputs, edge_definition(node.output))
    return of_own_values(builder, updated, node.output)


def _top_k_shapes(node: Node) -> list[Shape] | None:
    check(node, len(node.outputs) == 2, f"it gives 2 results, not {len(node.outputs)}")
    if any_computed(node, [1]):
        return None
    shape, (k,) = node.input(0).shape, sizes(node, 1, 1)
    check(node, shape and k <= shape[-1], f"the shape {shape} has no {k} largest values")
    return [(*shape[:-1], k)] * 2


def _top_k(builder: Builder, node: Node) -> list[OpRef]:
    source, (values, indices) = node.input(0), node.outputs
    leading, length, k = source.shape[:-1], source.shape[-1], values.shape[-1]
    rows = reshaped(builder, builder.value(source), (math.prod(leading), length))
    definition = builder.definition(indices).with_shape((*rows.shape[:3], k))
    order = builder.op("q::TopK", [rows, builder.parameter(0)], definition)
    found = Lookup(leading, (), (length,), (k,), ()).lower(builder, rows, order, rows.definition)
    return [found, reshaped(builder, order, indices.shape)]


def _index_type_offense(tensor: Tensor) -> str | None:
    return None if tensor.type in ("INT32", "INT16") else f"is {tensor.type.lower()}"


LOWERINGS = [
    Lowering(
        "ONE_HOT",
        _one_hot,
        _one_hot_shapes,
        [
            constant("depth, on value and off value", 1, 2, 3),
            types("INT32", "INT64", role="indices"),
            same_type(at(2, 3)),
        ],
    ),
    Lowering(
        "SCATTER_ND",
        _scatter,
        _scatter_shapes,
        [
            constant("shape", 2),
            types("INT32", role="indices"),
            types(*FLOATS, "INT32", "UINT32", "INT64", position=1, role="updates"),
            same_type(at(1)),
            FILLED_INPUTS,
        ],
    ),
    Lowering(
        "DYNAMIC_UPDATE_SLICE",
        _update,
        _update_shapes,
        [same_type(at(0, 1)), types("INT32", "INT64", position=2, role="start")],
    ),
    Lowering(
        "TOPK_V2",
        _top_k,
        _top_k_shapes,
        [
            constant("k", 1),
            types(*FLOATS, *QUANTIZED, "INT32", "INT64"),
            same_type(at(0)),
            Rule(
                "type",
                "The indices must be int32 or int16.",
                "Export the model with one of those types here.",
                first_offender(lambda node: node.outputs[1:], _index_type_offense),
            ),
        ],
    ),
]
