"""Ops that write to indices, or find them. A tile's parameter says where it begins.

q::OneHot   indices (1, outer, 1, inner), constant (off, on), (first,)  ->  (1, outer, depth, inner)
q::Scatter  indices (1, 1, count, n), updates (1, 1, count, columns),
            (first row, first column, the n sizes that make up the rows)  ->  (1, 1, rows, columns)
q::TopK     x (1, 1, rows, columns), (first,)  ->  the columns by falling value (1, 1, rows, k)
"""

import math
from collections.abc import Sequence

import numpy as np

from qcompiler.errors import ExecutionError
from qcompiler.ops.common import PARAMETER, anywhere, in_tcm
from qcompiler.qhpi import (
    ElementType,
    Kernel,
    Op,
    OpInfo,
    Resource,
    RuntimeHandle,
    Shape,
    Tensor,
    Work,
)
from qcompiler.qhpi.fp16 import convert

_ANY = ElementType.ANY


def one_hot(_: RuntimeHandle, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    (off, on), (first,) = inputs[1].read_bits().ravel(), inputs[2].parameter
    positions = np.arange(first, first + outputs[0].shape[2])[:, None]
    outputs[0].write(np.where(inputs[0].read() == positions, on, off))


def _one_hot_tile(op: Op, start: Shape, extent: Shape) -> Op:
    indices, values, first = op.inputs
    part = indices.slice((*start[:2], 0, start[3]), (*extent[:2], 1, extent[3]))
    inputs = [part, values, op.create_parameter(first.parameter[0] + start[2])]
    return op.create(op.name, inputs, [op.outputs[0].with_shape(extent)])


def _one_hot_cost(handle: RuntimeHandle, _: Sequence[Tensor]) -> Work:
    return Work(hvx_arithmetic_bytes=2 * handle.outputs[0].nbytes)


def scatter(_: RuntimeHandle, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    """Updates to one place add up, in their order."""
    indices, updates = inputs[0].read()[0, 0], inputs[1].read_bits()[0, 0]
    first_row, first_column, *sizes = inputs[2].parameter
    if (outside := indices[((indices < 0) | (indices >= sizes)).any(axis=1)]).size:
        raise ExecutionError(f"the index {outside[0].tolist()} is outside the shape {sizes}")
    height, width = outputs[0].shape[2:]
    rows = np.ravel_multi_index(tuple(indices.T), sizes) - first_row
    here = (rows >= 0) & (rows < height)
    sums = np.zeros((height, width), np.float32 if outputs[0].type.is_float else updates.dtype)
    terms = convert(updates[here, first_column : first_column + width], sums.dtype)
    with np.errstate(all="ignore"):
        np.add.at(sums, rows[here], terms)
        outputs[0].write(sums)


def _scatter_tile(op: Op, start: Shape, extent: Shape) -> Op:
    row, column, *sizes = op.inputs[2].parameter
    inputs = [*op.inputs[:2], op.create_parameter(row + start[2], column + start[3], *sizes)]
    return op.create(op.name, inputs, [op.outputs[0].with_shape(extent)])


def _scatter_cost(handle: RuntimeHandle, inputs: Sequence[Tensor]) -> Work:
    indices, updates, parameter = inputs
    output = handle.outputs[0]
    share = output.definition.size / (math.prod(parameter.parameter[2:]) * updates.shape[3])
    return Work.arithmetic(updates.type, share * updates.nbytes) + Work(
        hvx_copy_bytes=output.nbytes, hvx_shuffle_runs=indices.definition.size
    )


def top_k(_: RuntimeHandle, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    """Of equal values, the earlier comes first."""
    values, (first,) = inputs[0].read_bits(), inputs[1].parameter
    if inputs[0].type == ElementType.FLOAT16:
        # These integers have the order of the floats, and NumPy sorts them by radix.
        bits = values.view(np.int16)
        values = np.where(bits < 0, -(bits & 0x7FFF), bits)
    order = np.argsort(-values if values.dtype.kind == "f" else ~values, kind="stable")
    outputs[0].write(order[..., first : first + outputs[0].shape[3]])


def _top_k_tile(op: Op, start: Shape, extent: Shape) -> Op:
    source, first = op.inputs
    rows = source.slice((*start[:3], 0), (*extent[:3], source.shape[3]))
    inputs = [rows, op.create_parameter(first.parameter[0] + start[3])]
    return op.create(op.name, inputs, [op.outputs[0].with_shape(extent)])


def _top_k_cost(handle: RuntimeHandle, inputs: Sequence[Tensor]) -> Work:
    """A merging network: each element passes a comparison for each stage of a sort of k."""
    depth = math.log2(inputs[1].parameter[0] + handle.outputs[0].shape[3]) + 1
    with_indices = inputs[0].nbytes + inputs[0].definition.size * ElementType.INT32.size
    return Work(hvx_arithmetic_bytes=with_indices * depth * (depth + 1) / 2)


_ONE_HOT = Kernel(
    one_hot, [in_tcm(_ANY), PARAMETER, PARAMETER], [in_tcm(_ANY)], Resource.HVX, cost=_one_hot_cost
)
_SCATTER = Kernel(
    scatter,
    [anywhere(ElementType.INT32), anywhere(_ANY), PARAMETER],
    [in_tcm(_ANY)],
    Resource.HVX,
    cost=_scatter_cost,
)
_TOP_K = Kernel(top_k, [anywhere(_ANY), PARAMETER], [in_tcm(_ANY)], Resource.HVX, cost=_top_k_cost)

OPS = [
    OpInfo("OneHot", [_ONE_HOT], inputs="indices, values, first", build_tile=_one_hot_tile),
    OpInfo("Scatter", [_SCATTER], inputs="indices, updates, rows", build_tile=_scatter_tile),
    OpInfo("TopK", [_TOP_K], inputs="x, first", build_tile=_top_k_tile),
]
