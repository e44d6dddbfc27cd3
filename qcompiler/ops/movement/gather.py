"""Looking rows up in a table, which stays in DDR if it is large. Indices are checked as they come.

    q::Gather  table (batch, outer, rows, columns), indices (1, batch, count, n),
               parameter (first column, n strides)  ->  (batch, outer, count, columns)

The row is the sum of n indices, each times its stride. The result may have fewer columns.
"""

from collections.abc import Sequence

import numpy as np

from qcompiler.errors import ExecutionError
from qcompiler.ops.common import PARAMETER, anywhere, in_tcm, require
from qcompiler.ops.native import native_call
from qcompiler.qhpi import (
    MAX_RANK,
    ElementType,
    Kernel,
    MemLoc,
    NativeCall,
    Op,
    OpInfo,
    Resource,
    RuntimeHandle,
    Shape,
    Tensor,
    Work,
)


def _build_tile(op: Op, start: Shape, extent: Shape) -> Op:
    table, indices, parameter = op.inputs
    first_column, *strides = parameter.parameter
    inputs = [
        table.slice((*start[:2], 0, 0), (*extent[:2], *table.shape[2:])),
        indices.slice((0, start[0], start[2], 0), (1, extent[0], extent[2], len(strides))),
        op.create_parameter(first_column + start[3], *strides),
    ]
    return op.create(op.name, inputs, [op.outputs[0].with_shape(extent)])


def _checked_parameter(output: Tensor, inputs: Sequence[Tensor]) -> tuple[int, Shape]:
    table, indices, parameter = inputs
    first, strides = parameter.parameter[0], parameter.parameter[1:]
    require(len(table.shape) == len(output.shape) == 4, "a gather has four dimensions")
    batch, outer, count, columns = output.shape
    require(table.type.size == output.type.size, "a gather changes the size of elements")
    require(indices.dtype.kind == "i" and indices.type.size > 1, "indices are no integers")
    require(indices.shape == (1, batch, count, len(strides)), "a gather lacks indices")
    require(table.shape[:2] == (batch, outer), "a gather lacks tables")
    require(0 <= first <= table.shape[3] - columns, "a gather leaves its table")
    require(len(strides) <= MAX_RANK and table.shape[2] < 2**31, "a gather's table is too large")
    require(all(0 < stride <= table.shape[2] for stride in strides), "a gather has a bad stride")
    return first, strides


def gather(handle: RuntimeHandle, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    first, strides = _checked_parameter(outputs[0], inputs)
    table, (batches, _, count, columns) = inputs[0].read_bits(), outputs[0].shape
    share, limit = handle.share(count), table.shape[2]
    indices = inputs[1].read()[0, :, share.start : share.stop].astype(np.int64)
    rows = np.where((indices < 0) | (indices >= limit), limit, indices * strides)
    rows = np.minimum(rows, limit).sum(axis=-1)
    if (outside := indices[rows >= limit]).size:
        raise ExecutionError(f"the index {outside[0].tolist()} is outside a table of {limit} rows")
    for batch in range(batches):
        found = table[batch : batch + 1, :, rows[batch], first : first + columns]
        outputs[0].write(found, (batch, 0, share.start, 0))


def _bind(
    handle: RuntimeHandle, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
) -> NativeCall | None:
    output, table, indices = outputs[0], inputs[0], inputs[1]
    (first, strides), size = _checked_parameter(output, inputs), output.type.size
    return native_call(
        handle,
        "gather",
        "gather",
        *(output.address, *output.shape[:3], output.shape[3] * size),
        *(table.address + first * size, table.shape[2], table.shape[3] * size),
        *(indices.address, indices.type.size, len(strides), *strides),
    )


def _cost(handle: RuntimeHandle, inputs: Sequence[Tensor]) -> Work:
    output = handle.outputs[0]
    runs = output.definition.size / output.shape[3] + inputs[1].definition.size
    # Of a table in DDR, only the rows that are looked up are read.
    sizes = ((inputs[0], output.nbytes), (inputs[1], inputs[1].nbytes), (output, output.nbytes))
    in_ddr = sum(size for tensor, size in sizes if tensor.placement == MemLoc.DDR_ONLY)
    return Work(hvx_copy_bytes=output.nbytes, hvx_shuffle_runs=runs, ddr_bytes=in_ddr)


_KERNEL = Kernel(
    gather,
    [anywhere(ElementType.ANY), in_tcm(ElementType.ANY), PARAMETER],
    [in_tcm(ElementType.ANY)],
    Resource.HVX,
    multithreaded=True,
    cost=_cost,
    precompute=_bind,
)

OPS = [OpInfo("Gather", [_KERNEL], inputs="table, indices, strides", build_tile=_build_tile)]
