"""Ops that walk along one dimension, which tiles keep whole. If it is very long they work in DDR.

q::QNN_Argmax, q::QNN_Argmin  x, (axis,). The result has 1 for that dimension.
q::QNN_CumulativeSum          x, (axis, exclusive, reverse)
q::QNN_Lrn                    x, FLOAT32 (radius, bias, alpha, beta)
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from qcompiler.ops.common import PARAMETER, in_tcm, require
from qcompiler.ops.native import native_call
from qcompiler.ops.pixels import (
    BLOCKED,
    LANES,
    Definition,
    image,
    padded_size,
    result_image,
    vector_kernel,
    widened,
)
from qcompiler.ops.reductions.rows import (
    LONGEST_NATIVE_ROW,
    build_row_tile,
    rows_fit_in_blocks,
    whole_rows,
)
from qcompiler.ops.streaming import with_streaming
from qcompiler.qhpi import (
    NO_TILING,
    Array,
    ElementType,
    Kernel,
    NativeCall,
    Op,
    OpInfo,
    RuntimeHandle,
    Shape,
    Tensor,
    Work,
)

_FLAT = in_tcm(ElementType.ANY)
_INDICES = (ElementType.INT32, ElementType.INT64)
_SEARCHED = (ElementType.QUINT8, ElementType.INT32, ElementType.FLOAT16, ElementType.FLOAT32)


def _whole_axis(op: Op) -> Shape:
    axis = op.inputs[1].parameter[0]
    return tuple(NO_TILING if dim == axis else 1 for dim in range(len(op.outputs[0].shape)))


def _build_tile(op: Op, start: Shape, extent: Shape) -> Op:
    source, parameter = op.inputs
    axis = parameter.parameter[0]
    part = source.slice(start, (*extent[:axis], source.shape[axis], *extent[axis + 1 :]))
    return op.create(op.name, [part, parameter], [op.outputs[0].with_shape(extent)])


def _least_bytes(op: Op, axis: int) -> int:
    """Return the TCM for a vector's worth of walks along an axis, and for their results."""
    source = op.inputs[0]
    beside = min(math.prod(source.shape[axis + 1 :]), LANES)
    return 2 * source.shape[axis] * beside * source.type.size


def _along_axis(name: str, parameter: str, kernels: Sequence[Kernel]) -> list[OpInfo]:
    info = OpInfo(
        name, kernels, inputs=("x", parameter), shape_required=_whole_axis, build_tile=_build_tile
    )
    return with_streaming(info, lambda op: _least_bytes(op, op.inputs[1].parameter[0]))


def _first_highest(values: Array, axis: int) -> Array:
    if values.dtype.kind == "f":
        values = np.fmax(values, -np.inf)  # LiteRT passes over NaNs.
    return np.asarray(values.argmax(axis, keepdims=True))


def argmax(result: Tensor, inputs: Sequence[Tensor]) -> Array:
    return _first_highest(widened(inputs[0]), *inputs[1].parameter)


def argmin(result: Tensor, inputs: Sequence[Tensor]) -> Array:
    values = widened(inputs[0])
    return _first_highest(-values if inputs[0].type.is_float else ~values, *inputs[1].parameter)


def _bind_search(
    is_min: bool, handle: RuntimeHandle, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
) -> NativeCall | None:
    (result,), (source, axis) = outputs, inputs
    if axis.parameter != (len(source.shape) - 1,) or source.shape[-1] > LONGEST_NATIVE_ROW:
        return None
    require(result.shape == (*source.shape[:-1], 1), "a search needs an index for each row")
    fields = *image(source), *result_image(result), is_min
    return native_call(handle, "rows", f"search_{source.type.name.lower()}", *fields)


def _search_cost(handle: RuntimeHandle, inputs: Sequence[Tensor]) -> Work:
    """A comparison, and a choice of the value and of its index."""
    return Work.arithmetic(inputs[0].type, 3 * inputs[0].nbytes)


def _search(name: str, definition: Definition, is_min: bool) -> list[OpInfo]:
    bind, rows_fit = partial(_bind_search, is_min), rows_fit_in_blocks(1)

    def fits(op: Op, inputs: Sequence[Tensor]) -> bool:
        return op.inputs[1].parameter == (3,) and rows_fit(op, inputs)

    def kernels() -> Iterator[Kernel]:
        for index in map(in_tcm, _INDICES):
            for element in (ElementType.QUINT8, ElementType.FLOAT16):
                inputs = [in_tcm(element, BLOCKED[element][0], allow_padding=True), PARAMETER]
                yield vector_kernel(definition, inputs, index, _search_cost, bind, fits)
            for element in _SEARCHED:
                inputs = [in_tcm(element), PARAMETER]
                yield vector_kernel(definition, inputs, index, _search_cost, bind)

    return _along_axis(name, "axis", [*kernels()])


def cumulative_sum(result: Tensor, inputs: Sequence[Tensor]) -> Array:
    axis, is_exclusive, is_reversed = inputs[1].parameter
    order = slice(None, None, -1 if is_reversed else 1)
    values = np.moveaxis(widened(inputs[0]), axis, 0)[order]
    sums = values.cumsum(0, np.float32 if result.type.is_float else result.dtype)
    if is_exclusive:
        sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
    return np.moveaxis(sums[order], 0, axis)


def _sum_cost(handle: RuntimeHandle, inputs: Sequence[Tensor]) -> Work:
    return Work.arithmetic(inputs[0].type, 2 * inputs[0].nbytes)


def local_response(result: Tensor, inputs: Sequence[Tensor]) -> Array:
    radius, bias, alpha, beta = inputs[1].read().ravel()
    values, depth = inputs[0].read_real(), result.shape[-1]
    squares, sums = np.square(values), np.zeros_like(values)
    reach = min(int(radius), depth - 1)
    for shift in range(-reach, reach + 1):
        low, high = max(-shift, 0), depth - max(shift, 0)
        sums[..., low:high] += squares[..., low + shift : high + shift]
    return np.asarray(values * (bias + alpha * sums) ** -beta)


def _response_cost(handle: RuntimeHandle, inputs: Sequence[Tensor]) -> Work:
    source = inputs[0]
    neighbours = 2 * min(inputs[1].get(0, 0, 0, 0), source.shape[-1]) + 1
    return Work(
        hvx_float_bytes=neighbours * source.nbytes, hvx_function_elements=2 * padded_size(source)
    )


_SUM = vector_kernel(cumulative_sum, [_FLAT, PARAMETER], _FLAT, _sum_cost)
_RESPONSE = vector_kernel(local_response, [_FLAT, PARAMETER], _FLAT, _response_cost)
_LRN = OpInfo(
    "QNN_Lrn",
    [_RESPONSE],
    inputs="x, coefficients",
    shape_required=whole_rows,
    build_tile=build_row_tile,
)

OPS = [
    *_search("QNN_Argmax", argmax, is_min=False),
    *_search("QNN_Argmin", argmin, is_min=True),
    *_along_axis("QNN_CumulativeSum", "scan", [_SUM]),
    *with_streaming(_LRN, lambda op: _least_bytes(op, 3)),
]
