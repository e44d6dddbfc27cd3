"""Overwriting a box of a tensor, at a place that is known only as the model runs.

    q::UpdateSlice, q::UpdateCache  x, update, start (1, 1, 1, rank), (*origin, *whole shape)

`x` is the tile at `origin` of the whole tensor. The start is moved until the box lies inside that.
A cache is an input of its partition that becomes an output. It stays in DDR, where the two share
their memory.
"""

import math
from collections.abc import Sequence

import numpy as np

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
    Signature,
    Tensor,
    Work,
)

_ANY = ElementType.ANY
_DDR_BURST_BYTES = 64


def _build_tile(op: Op, start: Shape, extent: Shape) -> Op:
    (x, update, corner, place), rank = op.inputs, len(start)
    origin = map(sum, zip(place.parameter[:rank], start, strict=True))
    place = op.create_parameter(*origin, *place.parameter[rank:])
    inputs = [x.slice(start, extent), update, corner, place]
    return op.create(op.name, inputs, [op.outputs[0].with_shape(extent)])


def _checked_place(result: Tensor, inputs: Sequence[Tensor]) -> tuple[Shape, Shape]:
    """Return the tile's origin, and the greatest start."""
    (x, update, start, place), rank = inputs, len(result.shape)
    require(x.shape == result.shape and len(update.shape) == rank, "an update has the wrong rank")
    require(x.type.size == update.type.size == result.type.size, "an update changes the type")
    require(start.type in (ElementType.INT32, ElementType.INT64), "a start is no integer")
    require(2 * start.definition.size == len(place.parameter) == 2 * rank, "an update has no place")
    latest = tuple(np.subtract(place.parameter[rank:], update.shape).tolist())
    require(min(latest) >= 0, "an update is larger than its tensor")
    return place.parameter[:rank], latest


def update_slice(
    handle: RuntimeHandle, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
) -> None:
    (result,), (x, update, start, *_) = outputs, inputs
    origin, latest = _checked_place(result, inputs)
    corner = np.clip(start.read().ravel(), 0, latest) - origin
    low, high = np.maximum(corner, 0), np.minimum(corner + update.shape, result.shape)
    if x.address != result.address:
        result.write(x.read_bits())
    if (low < high).all():
        box = tuple(map(slice, low - corner, high - corner))
        result.write(update.read_bits()[box], tuple(low.tolist()))


def _bind(
    handle: RuntimeHandle, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
) -> NativeCall | None:
    (result,), (x, update, start, _) = outputs, inputs
    origin, latest = _checked_place(result, inputs)
    require(len(origin) <= MAX_RANK, "an update has too many dimensions")
    dims = zip(result.shape, update.shape, origin, latest, strict=True)
    return native_call(
        handle,
        "gather",
        "update_slice",
        *(result.address, x.address, update.address, result.type.size),
        *(start.address, start.type.size, len(origin), *(n for dim in dims for n in dim)),
    )


def _cost(handle: RuntimeHandle, inputs: Sequence[Tensor]) -> Work:
    """Working in place, it copies only what of the update may fall in this tile."""
    result = handle.outputs[0]
    *rows, length = map(min, inputs[1].shape, result.shape)
    runs, size = math.prod(rows), math.prod(rows) * length * result.type.size
    work = Work(hvx_copy_bytes=size, hvx_shuffle_runs=runs)
    if result.placement != MemLoc.DDR_ONLY:
        return work
    return work + Work(ddr_bytes=max(size, runs * _DDR_BURST_BYTES))


def _kernel(tensor: Signature) -> Kernel:
    return Kernel(
        update_slice,
        [tensor, anywhere(_ANY), anywhere(_ANY), PARAMETER],
        [tensor],
        Resource.HVX,
        source_destructive=True,
        cost=_cost,
        precompute=_bind,
    )


_INPUTS = "x, update, start, place"
_IN_DDR = anywhere(_ANY)._replace(mem_placement=MemLoc.DDR_ONLY)

OPS = [
    OpInfo("UpdateSlice", [_kernel(in_tcm(_ANY))], inputs=_INPUTS, build_tile=_build_tile),
    OpInfo("UpdateCache", [_kernel(_IN_DDR)], inputs=_INPUTS),
]
