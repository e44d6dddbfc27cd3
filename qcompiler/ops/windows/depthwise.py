"""Depthwise convolution.

    q::QNN_DepthWiseConv2d  x, filter, bias, clamp, window, the filter's FLOAT32 scales
    q::Depthwise            x, filter, per-channel, clamp, window, (multiplier, phase)
    q::HmxDepthwise         the same, on the matrix unit

The first becomes one of the others. The filter is (1, height, width, results), QUINT8 for integers
and else of the type of `x`. `per-channel` is a scaling table for integers, and the FLOAT32 bias for
floats. Result channel `c` reads channel `(c + phase) // multiplier`; only tiles have a phase.

The matrix unit takes each tap as a diagonal matrix of 32 x 32. Though 31 products in 32 are wasted,
it keeps up with the vector threads, and the layers around it need no other unit.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from qcompiler.ops.arithmetic.requantize import SCALING, Rounding, requantize, scaling_table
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
    padded_size,
    room,
    widened,
)
from qcompiler.ops.streaming import with_streaming
from qcompiler.ops.windows.geometry import (
    fold_zero_padding,
    read_window,
    taps,
    tile_input,
    window_parameter,
)
from qcompiler.ops.windows.sliding import sliding, sliding_kernels, tile_bytes, whole_groups
from qcompiler.qhpi import (
    Array,
    ElementType,
    Kernel,
    Layout,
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

_NAME, _ON_HMX = "q::Depthwise", "q::HmxDepthwise"
_INPUTS = "x, weights, scaling, clamp, window, multiplier"
_FEW_PIXELS = 8
_MOST_NATIVE_TAPS = 510


def _prepare(op: Op) -> Op:
    (source, weights, bias, clamp, parameter, scales), result = op.inputs, op.outputs[0]
    if not source.type.is_float:
        multipliers = source.quant.stepsize * scales.data.astype(np.float64) / result.quant.stepsize
        is_wide = source.type == ElementType.QINT16
        bias = op.create_constant(scaling_table(bias.data, multipliers, wide=is_wide))
    window = read_window(parameter.parameter)
    while folded := fold_zero_padding(source, window):
        source, window = folded
    repeat = op.create_parameter(result.shape[3] // source.shape[3], 0)
    inputs = [source, weights, bias, clamp, window_parameter(op, window), repeat]
    on_vectors = op.create(_NAME, inputs, [result])
    if reason := _reason_for_hvx(on_vectors):
        op.note(f"runs on vectors: {reason}")
        return on_vectors
    return op.create(_ON_HMX, inputs, [result])


def _reason_for_hvx(op: Op) -> str | None:
    element, (_, height, width, _) = op.outputs[0].type, op.outputs[0].shape
    if not op.machine.has_hmx:
        return "the machine has no matrix unit"
    if not BLOCKED[element]:
        return f"the matrix unit does not take {element.name}"
    if op.option_int("short_conv_hmx") == 0:
        return "it is shallow, and short conv HMX is off"
    is_wide = op.inputs[0].shape[1] == 1 and element.size == 1
    if height * width <= _FEW_PIXELS or width == 1 or (height == 1 and not is_wide):
        return "it has too few positions to fill a crouton"
    return "a crouton of results reads too much for TCM" if _least_bytes(op) > room(op) else None


def _build_tile(op: Op, start: Shape, extent: Shape) -> Op:
    inputs = _tile_inputs(op, op.inputs, start, extent)
    return op.create(op.name, inputs, [op.outputs[0].with_shape(extent)])


def _tile_inputs(op: Op, inputs: Sequence[OpRef], start: Shape, extent: Shape) -> list[OpRef]:
    source, weights, per_channel, clamp, window, repeat = inputs
    multiplier, phase = repeat.parameter
    first, phase = divmod(start[3] + phase, multiplier)
    channels = first, (extent[3] - 1 + phase) // multiplier + 1
    part, own_window = tile_input(source, read_window(window.parameter), start, extent, channels)

    def own_channels(tensor: OpRef) -> OpRef:
        return tensor.slice((0, 0, 0, start[3]), (*tensor.shape[:3], extent[3]))

    return [
        *(part, own_channels(weights), own_channels(per_channel), clamp),
        *(window_parameter(op, own_window), op.create_parameter(multiplier, phase)),
    ]


def depthwise(result: Tensor, inputs: Sequence[Tensor]) -> Array:
    source, weights, per_channel, clamp, window, repeat = inputs
    multiplier, phase = repeat.parameter
    channels = result.shape[3]
    values = widened(source) - source.quant.zero_offset
    if multiplier > 1:
        values = values[..., (np.arange(channels) + phase) // multiplier]
    factors = widened(weights).reshape(-1, channels) - weights.quant.zero_offset
    sums = np.zeros(result.shape, values.dtype)
    cells = taps(values, read_window(window.parameter), result.shape)
    for cell, factor in zip(cells, factors, strict=True):
        sums += cell * factor
    if source.type.is_float:
        return np.asarray(np.clip(sums + per_channel.read(), *bounds(clamp)))
    rounding = Rounding.WIDE if source.type == ElementType.QINT16 else Rounding.DOUBLE
    return requantize(sums, per_channel.read(), result, clamp, rounding)


def _bind(
    handle: RuntimeHandle, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
) -> NativeCall | None:
    (result,), (source, weights, per_channel, clamp, window, repeat) = outputs, inputs
    down, across = read_window(window.parameter)
    channels, table_rows = result.shape[-1], 1 if source.type.is_float else 2 + source.type.size
    require(weights.shape == (1, down.kernel, across.kernel, channels), "the filter's shape")
    require(per_channel.shape == (1, 1, table_rows, channels), "the bias does not suit the filter")
    multiplier, phase = repeat.parameter
    zero = source.quant.zero_offset
    geometry = sliding(result, source, (down, across), zero, 0, (multiplier, phase))
    if geometry is None or down.kernel * across.kernel > _MOST_NATIVE_TAPS:
        return None
    return native_call(
        handle,
        "depthwise",
        f"depthwise_{source.type.name.lower()}",
        *geometry,
        *image(weights),
        weights.quant.zero_offset,
        per_channel.address,
        result.quant.zero_offset,
        *bounds(clamp),
    )


def _cost(handle: RuntimeHandle, inputs: Sequence[Tensor]) -> Work:
    result = handle.outputs[0]
    products = padded_size(result) * math.prod(inputs[1].shape[:3]) * result.type.size
    return Work.arithmetic(result.type, result.nbytes) + Work(
        hvx_copy_bytes=inputs[0].nbytes, hvx_macs=products
    )


def _hmx_cost(handle: RuntimeHandle, inputs: Sequence[Tensor]) -> Work:
    result = handle.outputs[0]
    products = padded_size(result) * math.prod(inputs[1].shape[:3]) * LANES
    return matrix_products(result, products) + matrix_traffic(inputs, result.nbytes)


def _kernels() -> Iterator[Kernel]:
    for element in BLOCKED:
        weights = in_tcm(element if element.is_float else ElementType.QUINT8)
        per_channel = in_tcm(ElementType.FLOAT32) if element.is_float else SCALING
        others = [weights, per_channel, PARAMETER, PARAMETER, PARAMETER]
        yield from sliding_kernels(depthwise, element, others, _cost, _bind)


def _least_bytes(op: Op) -> int:
    source, weights = op.inputs[:2]
    return (
        tile_bytes(source, op.inputs[4]) + math.prod(weights.shape[:3]) * LANES * weights.type.size
    )


_DEPTHWISE = OpInfo(
    _NAME, [*_kernels()], inputs=_INPUTS, shape_required=whole_groups, build_tile=_build_tile
)
_HMX_KERNELS = [
    replace(kernel, resources=Resource.HMX, multithreaded=False, cost=_hmx_cost)
    for kernel in _DEPTHWISE.kernels
    if kernel.inputs[0].layout != Layout.FLAT_6
]
_HMX_DEPTHWISE = replace(_DEPTHWISE, name=_ON_HMX, kernels=_HMX_KERNELS)

OPS = [
    OpInfo(
        "QNN_DepthWiseConv2d",
        inputs="x, weights, bias, clamp, window, scales",
        early_rewrite=_prepare,
    ),
    *with_streaming(_DEPTHWISE, _least_bytes),
    _HMX_DEPTHWISE,
    with_epilogue(_HMX_DEPTHWISE, _tile_inputs),
]
