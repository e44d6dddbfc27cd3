"""The one op behind every convolution and matrix product, on the matrix unit or on HVX.

    q::HmxConv, q::HvxConv   x, weights, table, clamp, window, settings, [earlier sums]

`weights` has the shape (height, width, depth, channels), and `table` is a scaling table or, for
floats, a FLOAT32 bias. A product too large for TCM is a chain: every op but the last gives bare
sums, of the type in `SUMS`, and every op but the first adds those before it.

`settings` is (form, rounding). For narrow weights (bits, depth) follow: they are then signed
integers, packed along the depth into QINT8, and a table of floats has their scales as a second row.
"""

import math
from collections.abc import Sequence
from enum import IntEnum
from itertools import chain, product

import numpy as np

from qcompiler.ops.arithmetic.packing import unpacked
from qcompiler.ops.arithmetic.requantize import SCALING, requantize
from qcompiler.ops.common import PARAMETER, in_tcm, require
from qcompiler.ops.convolution.epilogue import with_epilogue
from qcompiler.ops.native import native_call
from qcompiler.ops.pixels import (
    BLOCKED,
    LANES,
    bounds,
    image,
    matrix_products,
    matrix_traffic,
    packed_weights,
    result_image,
)
from qcompiler.ops.windows.geometry import Axis, read_window, taps, tile_input, window_parameter
from qcompiler.qhpi import (
    Array,
    ElementType,
    Kernel,
    Layout,
    NativeCall,
    Op,
    OpInfo,
    OpRef,
    Predicate,
    Resource,
    RuntimeHandle,
    Shape,
    Tensor,
    Work,
    fp16,
)

HMX_CONV, HVX_CONV = "q::HmxConv", "q::HvxConv"
POINTWISE = (Axis(1), Axis(1))
ROUNDED_SUMS = 1
"""The rounding of floats whose sums are rounded to fp16 after every product."""

SUMS = {
    ElementType.QUINT8: ElementType.INT32,
    ElementType.QINT16: ElementType.INT64,
    ElementType.FLOAT16: ElementType.FLOAT32,
}
WEIGHT_TYPES = {
    ElementType.QUINT8: (ElementType.QINT8, ElementType.QUINT8),
    ElementType.QINT16: (ElementType.QINT8, ElementType.QUINT8, ElementType.QINT16),
    ElementType.FLOAT16: (ElementType.FLOAT16,),
    ElementType.FLOAT32: (ElementType.FLOAT32,),
}
"""For each type of input."""

_FUNCTIONS = {ElementType.QUINT8: "convolve_bytes", ElementType.QINT16: "convolve_shorts"}
_MATRIX_TILE = (1, 1, 32)
"""The positions that the matrix unit takes at once from a flat 16-bit matrix."""


class Form(IntEnum):
    DENSE = 0
    GROUPED = 1
    """Each 32 results read `depth` channels of their own."""
    BATCHED = 2
    """The weights' first two dimensions are batches of matrices, which broadcast."""


def _centred(tensor: Tensor) -> Array:
    if tensor.type.is_float:
        return tensor.read_real()
    return tensor.read().astype(np.float64) - tensor.quant.zero_offset  # Exact below 2**53.


def _depth(weights: Tensor | OpRef, settings: Tensor | OpRef) -> int:
    return (*settings.parameter[3:], weights.shape[2])[0]


def _weight_values(weights: Tensor, settings: Tensor) -> Array:
    if not (narrow := settings.parameter[2:]):
        return _centred(weights)
    bits, depth = narrow
    return unpacked(weights.read().swapaxes(2, 3), bits)[..., :depth].swapaxes(2, 3)


def _sums(values: Array, weights: Array, inputs: Sequence[Tensor], shape: Shape) -> Array:
    form, rounding = inputs[5].parameter[:2]
    depth, matrices = weights.shape[2], weights.reshape(-1, *weights.shape[2:])
    sums = np.zeros(shape, values.dtype)
    terms = [(values, weights)]
    if form != Form.BATCHED:
        read = taps(values, read_window(inputs[4].parameter), shape)
        terms = list(zip(read, matrices, strict=True))
    width = LANES if form == Form.GROUPED else shape[3]
    for group, (tap, matrix) in product(range(-(-shape[3] // width)), terms):
        own = np.s_[..., group * width : (group + 1) * width]
        tap = tap[..., group * depth : (group + 1) * depth]
        matrix = matrix[own][..., : tap.shape[3], :]
        if inputs[0].type.is_float and rounding == ROUNDED_SUMS:
            for step in range(tap.shape[3]):
                term = tap[..., step, None] * matrix[..., step, None, :]
                sums[own] = (sums[own] + term).astype(np.float16)
        elif matrix.ndim == 2:
            sums[own] += np.tensordot(tap, matrix, 1)
        else:
            sums[own] += tap @ matrix
    return sums


def stored_bounds(clamp: Tensor) -> tuple[float, float]:
    """The matrix unit saturates sooner than the vector unit: at what its clamp's bits stand for."""
    low, high = bounds(clamp)
    if clamp.type == ElementType.FLOAT16:
        return max(low, -fp16.INFINITY), min(high, fp16.INFINITY)
    return low, high


def _results(result: Tensor, inputs: Sequence[Tensor]) -> Array:
    source, weights, table, clamp, _, settings, *earlier = inputs
    sums = _sums(_centred(source), _weight_values(weights, settings), inputs, result.shape)
    if not source.type.is_float:
        sums = sums.astype(np.int64)
    if earlier:
        sums += earlier[0].read()
    if result.type != source.type:
        return sums
    if source.type.is_float:
        bias, *scales = table.read()[0, 0]
        return np.asarray(np.clip(sums * math.prod(scales) + bias, *stored_bounds(clamp)))
    return requantize(sums, table.read(), result, clamp, settings.parameter[1])


def convolve(handle: RuntimeHandle, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    if handle.slice_number == 0:
        with np.errstate(all="ignore"):
            outputs[0].write(_results(outputs[0], inputs))


def _bind(
    handle: RuntimeHandle, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
) -> NativeCall | None:
    result, (source, weights, table, clamp, parameter, settings, *earlier) = outputs[0], inputs
    window, numbers = read_window(parameter.parameter), settings.parameter
    require(len(numbers) in (2, 4), "a convolution has two or four settings")
    _check(result, inputs, numbers[0], (window[0].kernel, window[1].kernel))
    target = result_image(result)
    is_rounded = numbers[1] == ROUNDED_SUMS
    return native_call(
        handle,
        "conv",
        _FUNCTIONS.get(source.type, "convolve_rounded" if is_rounded else "convolve_floats"),
        *(*image(source), *target, *(image(earlier[0]) if earlier else [0] * len(target))),
        *chain(*window),
        *(weights.address, int(weights.type), weights.quant.zero_offset, *weights.shape[:2]),
        *(_depth(weights, settings), numbers[2] if numbers[2:] else 0),
        *(table.address, table.shape[2], *numbers[:2]),
        *(source.quant.zero_offset, result.quant.zero_offset, *stored_bounds(clamp)),
        *handle.next_load,
    )


def _check(result: Tensor, inputs: Sequence[Tensor], form: int, kernel: Shape) -> None:
    source, weights, table, *_ = inputs
    require(all(len(t.shape) == 4 for t in (result, *inputs[:3])), "a rank is not 4")
    narrow = inputs[5].parameter[2:]
    allowed = (ElementType.QINT8,) if narrow else WEIGHT_TYPES[source.type]
    require(weights.type in allowed, "the weights' type is not the input's")
    require(min(weights.shape) > 0 and source.shape[0] == result.shape[0], "the batches differ")
    require(all(sums.shape == result.shape for sums in inputs[6:]), "the earlier sums' shape")
    depth, channels = _depth(weights, inputs[5]), weights.shape[3]
    if narrow:
        is_packed = narrow[0] in (2, 4, 8) and weights.shape[2] == -(-depth * narrow[0] // 8)
        require(is_packed and not weights.quant.zero_offset, "the weights' packing")
    rows = (1 + bool(narrow),) if source.type.is_float else (3, 2 + source.type.size)
    require(table.shape[:2] == (1, 1) and table.shape[2] in rows, "the table's rows")
    require(channels == result.shape[3] == table.shape[3], "the channels differ")
    require(kernel == ((1, 1) if form == Form.BATCHED else weights.shape[:2]), "the kernel's size")
    if form == Form.GROUPED:
        require(depth % LANES == 0, "a group is not whole blocks")
        require(-(-source.shape[3] // depth) == -(-channels // LANES), "the groups differ")
    else:
        require(source.shape[3] == depth, "the depths differ")


def _is_matrix(op: Op) -> bool:
    source, _, _, _, window, settings, *_ = op.inputs
    return source.shape[1] == window.parameter[0] == 1 or settings.parameter[0] == Form.BATCHED


def _shape_required(op: Op) -> Shape:
    """Cut even a flat result, of sums or of a 16-bit matrix, in whole steps of the matrix unit."""
    size = op.inputs[0].type.size
    if op.name != HVX_CONV and not _is_matrix(op):
        gives_sums = op.outputs[0].type != op.inputs[0].type
        return (1, 8, 8 // size, LANES) if gives_sums else (1, 1, 1, LANES)
    is_pointwise = op.name != HVX_CONV and read_window(op.inputs[4].parameter) == POINTWISE
    return (1, 1, 64 // size if is_pointwise else 1, LANES)


def _build_tile(op: Op, start: Shape, extent: Shape) -> Op:
    inputs = _tile_inputs(op, op.inputs, start, extent)
    return op.create(op.name, inputs, [op.outputs[0].with_shape(extent)])


def _tile_inputs(op: Op, inputs: Sequence[OpRef], start: Shape, extent: Shape) -> list[OpRef]:
    source, weights, table, clamp, parameter, settings, *earlier = inputs
    form, first, count = settings.parameter[0], start[3], extent[3]
    depth = _depth(weights, settings)
    channels, corner, reach = (0, depth), (0, 0), weights.shape[:2]
    if form == Form.GROUPED:
        lowest = first // LANES * depth
        channels = lowest, min(-(-count // LANES) * depth, source.shape[3] - lowest)
    elif form == Form.BATCHED:
        corner = (start[0] % reach[0], start[1] % reach[1])
        reach = (min(extent[0], reach[0]), min(extent[1], reach[1]))
    source, window = tile_input(source, read_window(parameter.parameter), start, extent, channels)
    return [
        source,
        weights.slice((*corner, 0, first), (*reach, weights.shape[2], count)),
        table.slice((0, 0, 0, first), (*table.shape[:3], count)),
        *(clamp, window_parameter(op, window), settings),
        *(sums.slice(start, extent) for sums in earlier),
    ]


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _products(inputs: Sequence[Tensor], unit: int) -> int:
    """Count the products of one result, with the depth padded to `unit`."""
    (height, width), depth = inputs[1].shape[:2], _depth(inputs[1], inputs[5])
    count = 1 if inputs[5].parameter[0] == Form.BATCHED else height * width
    return count * _round_up(depth, unit)


def expansion(element: ElementType, bits: int, count: int, is_native: bool) -> Work:
    """Return the vector work that makes `count` narrow weights fit for activations of a type.

    With `is_native`, the matrix unit unpacks those of integers itself.
    """
    if element.is_float:
        return Work(hvx_arithmetic_bytes=count * ((bits < 8) + element.size * (bits <= 8)))
    return Work(hvx_arithmetic_bytes=count * (bits < 8 and not is_native))


def _expansion(inputs: Sequence[Tensor], on_hmx: bool) -> Work:
    (height, width, _, channels), narrow = inputs[1].shape, inputs[5].parameter[2:]
    bits, depth = narrow or (16, 0)
    is_native = on_hmx and height == width == 1
    return expansion(inputs[0].type, bits, height * width * depth * channels, is_native)


def _hmx_cost(handle: RuntimeHandle, inputs: Sequence[Tensor]) -> Work:
    source, result = inputs[0], handle.outputs[0]
    block = _MATRIX_TILE if source.is_flat else source.block_shape[:3]
    results = math.prod(map(_round_up, result.shape, (*block, LANES)))
    passes = 1 if source.type.is_float else inputs[1].type.size
    products = matrix_products(source, results * _products(inputs, LANES) * passes)
    work = products + matrix_traffic(inputs, results * result.type.size)
    if not inputs[5].parameter[2:]:
        return work
    return work + _expansion(inputs, True) * (1 / handle.machine.hvx_threads)


def _hvx_cost(handle: RuntimeHandle, inputs: Sequence[Tensor]) -> Work:
    source, result = inputs[0], handle.outputs[0]
    results = math.prod(result.shape[:3]) * _round_up(result.shape[3], LANES)
    products = _products(inputs, 1 if source.type.is_float else 4) * source.type.size
    each = Work(hvx_macs=products) + Work.arithmetic(source.type, source.type.size)
    return results * each + _expansion(inputs, False)


def _predicate(layout: Layout, unit: Resource, weight_size: int) -> Predicate:
    def suits(op: Op, inputs: Sequence[Tensor]) -> bool:
        if inputs[1].type.size != weight_size:
            return False
        if layout == Layout.FLAT_6:
            return unit == Resource.HVX or _is_matrix(op)
        window, settings = op.inputs[4:6]
        if unit == Resource.HVX and max(window.parameter[1::4]) > 2:
            return False  # A whole block of results might read more than TCM holds.
        if layout == Layout.WIDE_CROUTON_8:
            return _is_matrix(op) or window.parameter[0::4] == window.parameter[1::4] == (1, 1)
        return settings.parameter[0] != Form.BATCHED

    return suits


def _kernels(unit: Resource, element: ElementType, layout: Layout) -> list[Kernel]:
    source = in_tcm(element, layout, allow_padding=layout != Layout.FLAT_6)
    table = in_tcm(ElementType.FLOAT32) if element.is_float else SCALING
    sums = [in_tcm(SUMS[element])] if element in SUMS else []
    narrow = [ElementType.QINT8] if element == ElementType.FLOAT16 else []
    return [
        Kernel(
            convolve,
            [source, packed_weights(weights), table, PARAMETER, PARAMETER, PARAMETER, *earlier],
            [result],
            unit,
            multithreaded=unit == Resource.HVX,
            cost=_hvx_cost if unit == Resource.HVX else _hmx_cost,
            predicate=_predicate(layout, unit, weights.size),
            precompute=_bind,
        )
        for weights in (*WEIGHT_TYPES[element], *narrow)
        if weights != ElementType.QUINT8
        for earlier in ([], sums)[: 1 + len(sums)]
        for result in (in_tcm(element, layout), *sums)
    ]


def _info(name: str, unit: Resource, layouts: dict[ElementType, tuple[Layout, ...]]) -> OpInfo:
    kernels = [
        kernel
        for element in layouts
        for layout in layouts[element]
        for kernel in _kernels(unit, element, layout)
    ]
    inputs = "x, weights, scaling, clamp, window, form, earlier_sums?"
    return OpInfo(
        name, kernels, inputs=inputs, shape_required=_shape_required, build_tile=_build_tile
    )


_EVERY_LAYOUT = {element: (*BLOCKED.get(element, ()), Layout.FLAT_6) for element in WEIGHT_TYPES}
# 16-bit matrices stay flat, as they have no wide crouton.
_HMX_LAYOUTS = {element: _EVERY_LAYOUT[element][:2] for element in SUMS}

_ON_HMX = _info(HMX_CONV, Resource.HMX, _HMX_LAYOUTS)

OPS = [_ON_HMX, with_epilogue(_ON_HMX, _tile_inputs), _info(HVX_CONV, Resource.HVX, _EVERY_LAYOUT)]
