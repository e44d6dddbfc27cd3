"""Resizing of height and width. It works on stored values, whatever the result's quantization.

    q::QNN_ResizeBilinear, q::QNN_ResizeNearestNeighbor  x, (align corners, half-pixel, is signed)

Each becomes `q::Resample` (x, rows, columns, (method, origin, top, left)). `rows` and `columns` are
(1, 1, 3, results): the two positions that each result lies between, and the second one's weight.
A tile's input begins at position (top, left). Fixed point rounds away from `origin`.
"""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from qcompiler.ops.arithmetic.fixed_point import round_away, rounding_shift
from qcompiler.ops.common import PARAMETER, require
from qcompiler.ops.native import native_call
from qcompiler.ops.pixels import (
    BLOCKED,
    bytes_spanned,
    image,
    pixel_block,
    pixel_runs,
    result_image,
)
from qcompiler.ops.streaming import with_streaming
from qcompiler.ops.windows.sliding import sliding_kernels, whole_groups
from qcompiler.qhpi import (
    Array,
    ElementType,
    NativeCall,
    Op,
    OpInfo,
    RuntimeHandle,
    Shape,
    Tensor,
    Work,
)
from qcompiler.qhpi.fp16 import convert

_NAME = "q::Resample"
_ONE = 1024
"""In the fixed point of weights."""
_HALF = np.float32(0.5)


class _Method(IntEnum):
    NEAREST = 0
    FIXED = 1
    FLOAT = 2
    """A weight is the bits of a float32."""


def _table(method: _Method, size: int, count: int, aligns: int, is_centred: int) -> Array:
    """Place `count` results along an input of `size`, with LiteRT's roundings."""
    span, steps = (size - 1, count - 1) if aligns and count > 1 else (size, count)
    if method == _Method.FIXED:
        step = (_ONE * span + steps // 2) // steps
        at = np.maximum(np.arange(count) * step + is_centred * (step // 2 - _ONE // 2), 0)
        low, high, weight = at // _ONE, -(-at // _ONE), at % _ONE
    else:
        centres = np.arange(count, dtype=np.float32) + (_HALF if is_centred else 0)
        at = centres * (np.float32(span) / np.float32(steps))
        if method == _Method.NEAREST:
            low = high = round_away(at) if aligns else np.floor(at)
            weight = np.zeros(count, np.int32)
        else:
            at -= _HALF if is_centred else 0
            low, high = np.maximum(np.floor(at), 0), np.ceil(at)
            weight = (at - low).view(np.int32)
    return np.array([low.clip(0, size - 1), high.clip(0, size - 1), weight], np.int32)


def _public(name: str, is_bilinear: bool) -> OpInfo:
    def rewrite(op: Op) -> Op:
        (source, parameter), result = op.inputs, op.outputs[0]
        aligns, is_centred, is_signed = parameter.parameter
        method = _Method.FIXED if is_signed else _Method.FLOAT
        method = method if is_bilinear else _Method.NEAREST
        sizes = zip(source.shape[1:3], result.shape[1:3], strict=True)
        tables = [op.create_constant(_table(method, *pair, aligns, is_centred)) for pair in sizes]
        origin = 128 if is_signed and source.type == ElementType.QUINT8 else 0
        return op.create(
            _NAME, [source, *tables, op.create_parameter(method, origin, 0, 0)], [result]
        )

    return OpInfo(name, inputs="x, sampling", early_rewrite=rewrite)


def _build_tile(op: Op, start: Shape, extent: Shape) -> Op:
    source, *tables, parameter = op.inputs
    method, origin, top, left = parameter.parameter
    own = [t.slice((0, 0, 0, start[d]), (1, 1, 3, extent[d])) for d, t in enumerate(tables, 1)]
    first = [int(table.data[0, 0, 0, 0]) for table in own]
    lengths = [int(table.data[0, 0, 1, -1]) - at + 1 for table, at in zip(own, first, strict=True)]
    corner = start[0], first[0] - top, first[1] - left, start[3]
    part = source.slice(corner, (extent[0], *lengths, extent[3]))
    inputs = [part, *own, op.create_parameter(method, origin, *first)]
    return op.create(op.name, inputs, [op.outputs[0].with_shape(extent)])


def resample(result: Tensor, inputs: Sequence[Tensor]) -> Array:
    source, (method, origin, top, left) = inputs[0].read_bits(), inputs[3].parameter
    (*rows, down), (*columns, across) = inputs[1].read()[0, 0], inputs[2].read()[0, 0]
    if method == _Method.NEAREST:
        return source[:, rows[0] - top][:, :, columns[0] - left]
    if method == _Method.FIXED:
        source, one = source.astype(np.int64) - origin, _ONE
    else:
        source, one = convert(source, np.float32), 1
        down, across = down.view(np.float32), across.view(np.float32)
    lines = [
        source[:, row - top] * weight[:, None, None]
        for row, weight in zip(rows, (one - down, down), strict=True)
    ]
    total = np.zeros(result.shape, source.dtype)
    for column, weight in zip(columns, (one - across, across), strict=True):
        for line in lines:
            total += line[:, :, column - left] * weight[:, None]
    if method == _Method.FIXED:
        return rounding_shift(total, 20) + int(origin)
    return total if result.type.is_float else np.asarray(total + _HALF, np.int32)


def _bind(
    handle: RuntimeHandle, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
) -> NativeCall | None:
    (result,), (source, rows, columns, parameter) = outputs, inputs
    require(len(source.shape) == len(result.shape) == 4, "a resize needs four dimensions")
    require(source.shape[::3] == result.shape[::3], "a resize changes batches or channels")
    require(len(parameter.parameter) == 4, "a resize has four parameters")
    for table, count in zip((rows, columns), result.shape[1:3], strict=True):
        require(table.nbytes == 12 * count, "a resize's table does not suit its result")
    tables = rows.read().copy(), columns.read().copy()
    fields = *image(source), *result_image(result), *tables, *parameter.parameter
    return native_call(handle, "resize", f"resample_{source.type.name.lower()}", *fields)


def _cost(handle: RuntimeHandle, inputs: Sequence[Tensor]) -> Work:
    written = handle.outputs[0].nbytes
    # A blend takes a multiplication and an addition, and a result takes three.
    steps = 0 if inputs[3].parameter[0] == _Method.NEAREST else 6
    moved = inputs[0].nbytes + written
    runs = pixel_runs(handle.outputs[0]) / 2  # Neighbouring pixels are stored in pairs.
    return Work(hvx_copy_bytes=moved, hvx_shuffle_runs=runs) + Work.arithmetic(
        inputs[0].type, steps * written
    )


def _least_bytes(op: Op) -> int:
    """Return the TCM that a block of results reads, which is much if the picture shrinks a lot."""
    source, result = op.inputs[0], op.outputs[0]
    along = zip(source.shape[1:3], result.shape[1:3], pixel_block(source.type), strict=True)
    lengths = [min(size * side // count + 2, size) for size, count, side in along]
    return bytes_spanned(source.type, lengths)


_KERNELS = [
    kernel
    for element in BLOCKED
    for kernel in sliding_kernels(resample, element, [PARAMETER] * 3, _cost, _bind)
]
_RESAMPLE = OpInfo(
    _NAME,
    _KERNELS,
    inputs="x, rows, columns, method",
    shape_required=whole_groups,
    build_tile=_build_tile,
)

OPS = [
    *with_streaming(_RESAMPLE, _least_bytes),
    _public("QNN_ResizeBilinear", is_bilinear=True),
    _public("QNN_ResizeNearestNeighbor", is_bilinear=False),
]
