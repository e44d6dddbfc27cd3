"""Products with the rows of a matrix that lies as a model stores it: packed weights, or a KV cache.

    q::HmxDot, q::HvxDot   x (A, B, M, K), matrix (A or 1, B or 1, O, ...), table, clamp,
                           (bits, rounding), [block scales]  ->  (A, B, M, O)

A row of the matrix is K values of x's type if `bits` is 16, and else QINT8 bytes of packed signed
integers. Nothing is repacked, so a tile is a range of the model's own bytes, which signatures and
an embedding table share. `table` is as for `q::HmxConv`; that of floats may have a third row, of
zero points. Block scales are FLOAT16 (1, 1, O, blocks).
"""

import math
from collections.abc import Sequence

import numpy as np

from qcompiler.ops.arithmetic.packing import dequantized, unpacked
from qcompiler.ops.arithmetic.requantize import SCALING, requantize
from qcompiler.ops.common import PARAMETER, in_tcm, require
from qcompiler.ops.convolution.kernels import expansion, stored_bounds
from qcompiler.ops.convolution.layer import FEW_PIXELS, Layer
from qcompiler.ops.native import native_call
from qcompiler.ops.pixels import (
    LANES,
    image,
    matrix_products,
    matrix_traffic,
    result_image,
    room,
    twin,
)
from qcompiler.qhpi import (
    Array,
    ElementType,
    Kernel,
    NativeCall,
    Op,
    OpInfo,
    OpRef,
    Resource,
    RuntimeHandle,
    Shape,
    Tensor,
    Work,
)

_HMX_DOT, _HVX_DOT = "q::HmxDot", "q::HvxDot"
_BITS = {
    ElementType.QUINT8: (2, 4),
    ElementType.QINT16: (2, 4, 16),
    ElementType.FLOAT16: (2, 4, 8, 16),
}
_HMX_ROW_BYTES = 64
"""The matrix unit takes 64 rows of bytes at once, or 32 of wider values."""


def dot(op: Op, layer: Layer, scales: Sequence[OpRef] = ()) -> OpRef | None:
    """Make the op for a layer whose weights are such a matrix, if a kernel takes it."""
    x, matrix, bits = layer.source, layer.weights, layer.bits
    is_few = x.shape[2] <= FEW_PIXELS or not op.machine.has_hmx
    rows = 1 if is_few else _HMX_ROW_BYTES // x.type.size
    least = rows * x.shape[3] * x.type.size
    least += LANES * sum(value.shape[3] * value.type.size for value in (matrix, *scales))
    has_offset = matrix.quant.zero_offset or (x.type.size == 2 and x.quant.zero_offset)
    is_rounded = x.type.is_float and layer.rounding
    if bits not in _BITS.get(x.type, ()) or has_offset or is_rounded or 2 * least > room(op):
        return None
    if scales and x.shape[3] % (scales[0].shape[3] * 32 // bits):
        return None
    if is_few:
        op.note("runs on vectors: it has too few rows to fill the matrix unit")
    settings = op.create_parameter(bits, layer.rounding)
    inputs = [x, matrix, layer.table, layer.clamp, settings, *scales]
    return op.create(_HVX_DOT if is_few else _HMX_DOT, inputs, [layer.result]).reference()


def dot_rows(result: Tensor, inputs: Sequence[Tensor]) -> Array:
    x, matrix, table, clamp, settings, *scales = inputs
    bits, rounding = settings.parameter
    rows = matrix.read_real() if matrix.type.is_float else matrix.read()
    rows = rows if bits == 16 else unpacked(rows, bits)
    if not x.type.is_float:
        sums = (x.read().astype(np.float64) - x.quant.zero_offset) @ rows.swapaxes(2, 3)
        return requantize(sums, table.read(), result, clamp, rounding)
    terms = np.zeros((3, result.shape[3]), np.float32)
    terms[1], terms[: table.shape[2]] = 1, table.read()[0, 0]
    bias, scale, zero = terms
    rows = dequantized(rows, scales[0].read_real()) if scales else rows
    sums = x.read_real() @ (rows - zero[:, None]).swapaxes(2, 3)
    return np.asarray(np.clip(sums * scale + bias, *stored_bounds(clamp)))


def _bind(
    handle: RuntimeHandle, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
) -> NativeCall | None:
    (result,), (x, matrix, table, clamp, settings, *scales) = outputs, inputs
    require(all(len(t.shape) == 4 for t in (result, x, matrix, *scales)), "a rank is not 4")
    require(len(settings.parameter) == 2, "a product has two settings")
    (bits, rounding), depth, channels = settings.parameter, x.shape[3], result.shape[3]
    require(bits in _BITS[x.type], "the matrix has the wrong width")
    require(matrix.type == (x.type if bits == 16 else ElementType.QINT8), "the matrix's type")
    row_bits = 8 * matrix.type.size * matrix.shape[3]
    require((matrix.shape[2], row_bits) == (channels, depth * bits), "the matrix's shape")
    require(x.shape[:3] == result.shape[:3], "the rows differ")
    rows = (1, 2, 3) if x.type.is_float else (3, 2 + x.type.size)
    require(table.shape in [(1, 1, count, channels) for count in rows], "the table's shape")
    blocks = scales[0].shape[3] if scales else 0
    if scales:
        is_even = bits < 16 and blocks and depth % (blocks * 32 // bits) == 0
        require(is_even and scales[0].shape[:3] == (1, 1, channels), "the blocks are uneven")
    return native_call(
        handle,
        "dot",
        f"dot_{x.type.name.lower()}",
        *(*image(x), *result_image(result), *image(matrix)),
        *(table.address, table.shape[2], bits, rounding),
        *(x.quant.zero_offset, result.quant.zero_offset, *stored_bounds(clamp)),
        *(scales[0].address if scales else 0, blocks),
        *handle.next_load,
    )


def _build_tile(op: Op, start: Shape, extent: Shape) -> Op:
    x, matrix, table, clamp, settings, *scales = op.inputs
    first, count = start[3], extent[3]

    def rows(value: OpRef) -> OpRef:
        corner = [at % size for at, size in zip(start, value.shape[:2], strict=False)]
        reach = map(min, extent, value.shape[:2])
        return value.slice((*corner, first, 0), (*reach, count, value.shape[3]))

    inputs = [
        x.slice((*start[:3], 0), (*extent[:3], x.shape[3])),
        rows(matrix),
        table.slice((0, 0, 0, first), (*table.shape[:3], count)),
        *(clamp, settings, *map(rows, scales)),
    ]
    return op.create(op.name, inputs, [op.outputs[0].with_shape(extent)])


def _expansion(inputs: Sequence[Tensor], on_hmx: bool) -> Work:
    x, matrix, _, _, settings, *scales = inputs
    count = math.prod(matrix.shape[:3]) * x.shape[3]
    scaling = Work.arithmetic(x.type, count * x.type.size * len(scales))
    return expansion(x.type, settings.parameter[0], count, on_hmx) + scaling


def _hmx_cost(handle: RuntimeHandle, inputs: Sequence[Tensor]) -> Work:
    x, result = inputs[0], handle.outputs[0]
    units = (1, 1, _HMX_ROW_BYTES // x.type.size, LANES, LANES)
    *padded, depth = (
        -(-n // u) * u for n, u in zip((*result.shape, x.shape[3]), units, strict=True)
    )
    results, shared = math.prod(padded), 1 / handle.machine.hvx_threads
    moved = matrix_traffic(inputs, results * result.type.size)
    return matrix_products(x, results * depth) + moved + _expansion(inputs, True) * shared


def _hvx_cost(handle: RuntimeHandle, inputs: Sequence[Tensor]) -> Work:
    x, results = inputs[0], handle.outputs[0].definition.size
    each = Work(hvx_macs=x.shape[3] * x.type.size) + Work.arithmetic(x.type, x.type.size)
    return results * each + _expansion(inputs, False)


def _info(name: str, unit: Resource) -> OpInfo:
    kernels = [
        Kernel(
            twin(dot_rows),
            [in_tcm(element), in_tcm(ElementType.ANY), table, PARAMETER, PARAMETER, *scales],
            [in_tcm(element)],
            unit,
            multithreaded=unit == Resource.HVX,
            cost=_hvx_cost if unit == Resource.HVX else _hmx_cost,
            precompute=_bind,
        )
        for element in _BITS
        for table in [in_tcm(ElementType.FLOAT32) if element.is_float else SCALING]
        for scales in ([], [in_tcm(element)])[: 1 + element.is_float]
    ]

    def shape_required(op: Op) -> Shape:
        rows = _HMX_ROW_BYTES // op.inputs[0].type.size if unit == Resource.HMX else 1
        return (1, 1, rows, LANES)

    inputs = "x, matrix, scaling, clamp, form, block_scales?"
    return OpInfo(
        name, kernels, inputs=inputs, shape_required=shape_required, build_tile=_build_tile
    )


OPS = [_info(_HMX_DOT, Resource.HMX), _info(_HVX_DOT, Resource.HVX)]
