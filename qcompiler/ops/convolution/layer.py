"""Fits a convolution to the machine: picks its unit, repacks it, and splits it to fit in TCM."""

import math
from typing import NamedTuple

import numpy as np

from qcompiler.ops.arithmetic.packing import packed
from qcompiler.ops.convolution.im2col import im2col
from qcompiler.ops.convolution.kernels import HMX_CONV, HVX_CONV, POINTWISE, SUMS, Form
from qcompiler.ops.pixels import LANES
from qcompiler.ops.windows.geometry import Window, fold_zero_padding, window_parameter
from qcompiler.qhpi import Op, OpRef, OutputDef, Shape

FEW_PIXELS = 8
"""So few would leave most of a crouton empty, and HVX keeps up with the weights' transfer."""
_BLOCK_BYTES = 2048


class Layer(NamedTuple):
    """The operands and result of `q::HmxConv`."""

    source: OpRef
    weights: OpRef
    table: OpRef
    clamp: OpRef
    window: Window
    rounding: int
    result: OutputDef
    form: Form = Form.DENSE
    bits: int = 0
    """Of weights that are to stay narrow. Until the op is made, each has a byte of its own."""


def reshaped(op: Op, value: OpRef, shape: Shape) -> OpRef:
    definition = value.definition.with_shape(shape)
    if value.is_constant:
        return op.create_constant(value.data.reshape(shape), definition)
    if value.shape == shape:
        return value
    return op.create("q::QNN_Reshape", [value], [definition]).reference()


def transposed(op: Op, value: OpRef, order: Shape) -> OpRef:
    """Permute the dimensions. A constant's values stay where they are until they are packed."""
    definition = value.definition.with_shape(tuple(value.shape[dim] for dim in order))
    if value.is_constant:
        return op.create_constant(value.data.transpose(order), definition)
    inputs = [value, op.create_parameter(*order)]
    return op.create("q::QNN_Transpose", inputs, [definition]).reference()


def build_layer(op: Op, layer: Layer) -> OpRef:
    """Make the ops that compute a layer. It is grouped if its weights are shallower than `x`."""
    if layer.form != Form.BATCHED and (found := fold_zero_padding(layer.source, layer.window)):
        layer = layer._replace(source=found[0], window=found[1])
    if layer.weights.shape[2] < layer.source.shape[3]:
        return _grouped(op, layer)
    shape = layer.result.shape
    if _is_better_as_rows(layer):
        op.note("its positions were laid out as the rows of one matrix, to fill the croutons")
        rows = (1, 1, math.prod(shape[:3]))
        source = reshaped(op, layer.source, (*rows, layer.source.shape[3]))
        matrix = layer._replace(source=source, result=layer.result.with_shape((*rows, shape[3])))
        return reshaped(op, build_layer(op, matrix), shape)
    if reason := _reason_for_hvx(op, layer):
        op.note(f"runs on vectors: {reason}")
        return _chain(op, layer, HVX_CONV)
    if layer.form == Form.DENSE:
        source, weights, window = im2col(op, layer.source, layer.weights, layer.window, shape)
        layer = layer._replace(source=source, weights=weights, window=window)
    budget = _budget(op)
    if _least_tile_bytes(layer) > budget and _least_tile_bytes(_least_part(layer)) > budget:
        op.note("runs on vectors: with such strides, a crouton of results reads too much for TCM")
        return _chain(op, layer, HVX_CONV)
    return _chain(op, layer, HMX_CONV)


def _budget(op: Op) -> int:
    return op.option_int("tcm_size_for_tiling") or 0


def _is_better_as_rows(layer: Layer) -> bool:
    if layer.form != Form.DENSE or layer.window != POINTWISE:
        return False
    batch, height, width, _ = layer.result.shape
    pixels = batch * height * width
    if layer.source.shape[:3] != (batch, height, width) or pixels in range(FEW_PIXELS + 1):
        return False
    blocks = batch * min(-(-height // 8) * -(-width // 8), height * -(-width // 64))
    return blocks > 3 * -(-pixels // 64)


def _reason_for_hvx(op: Op, layer: Layer) -> str | None:
    if not op.machine.has_hmx:
        return "the machine has no matrix unit"
    if layer.source.type not in SUMS:
        return f"the matrix unit does not take {layer.source.type.name}"
    rows = layer.result.shape[2:3] if layer.form == Form.BATCHED else layer.result.shape[:3]
    if math.prod(rows) <= FEW_PIXELS:
        return "it has too few positions to fill a crouton"
    if op.option_int("short_conv_hmx") == 0 and layer.weights.shape[2] < LANES:
        return "it is shallow, and short conv HMX is off"
    return None


def _grouped(op: Op, layer: Layer) -> OpRef:
    """Merge groups until they fill whole blocks, with zero weights between them."""
    *kernel, depth, channels = layer.weights.shape
    groups = layer.source.shape[3] // depth
    outputs = channels // groups
    if not layer.weights.is_constant:
        return _group_by_group(op, layer, outputs)
    merged = min(LANES // math.gcd(LANES, depth, outputs), groups)
    if merged > 1:
        op.note(f"every {merged} of its {groups} groups were merged, to fill the croutons")
        weights = layer.weights
        shape = (groups, outputs, *kernel, merged, depth)
        spread = np.full(shape, weights.quant.zero_offset, weights.type.dtype)
        own = weights.data.transpose(3, 0, 1, 2).reshape(groups, outputs, *kernel, depth)
        for place in range(merged):
            spread[place::merged, ..., place, :] = own[place::merged]
        spread.flags.writeable = False
        values = spread.reshape(channels, *kernel, -1).transpose(1, 2, 3, 0)
        weights = op.create_constant(values, weights.definition.with_shape(values.shape))
        layer = layer._replace(weights=weights)
    if merged == groups:
        return build_layer(op, layer)
    layer = layer._replace(form=Form.GROUPED)
    if merged * outputs != LANES or _least_tile_bytes(layer) > _budget(op):
        return _group_by_group(op, layer, merged * outputs)
    return _chain(op, layer, HVX_CONV if _reason_for_hvx(op, layer) else HMX_CONV)


def _group_by_group(op: Op, layer: Layer, outputs: int) -> OpRef:
    depth, channels = layer.weights.shape[2:]
    parts = []
    for group, first in enumerate(range(0, channels, outputs)):
        source = _slice(layer.source, 3, group * depth, depth)
        weights = _slice(_slice(layer.weights, 3, first, outputs), 2, 0, source.shape[3])
        result = layer.result.with_shape((*layer.result.shape[:3], weights.shape[3]))
        table = _slice(layer.table, 3, first, outputs)
        part = layer._replace(source=source, weights=weights, table=table, result=result)
        parts.append(build_layer(op, part._replace(form=Form.DENSE)))
    return op.concat(3, parts)


def _slice(value: OpRef, dim: int, first: int, most: int) -> OpRef:
    start, extent = [0] * 4, list(value.shape)
    start[dim], extent[dim] = first, min(most, extent[dim] - first)
    return value.slice(tuple(start), tuple(extent))


def _chain(op: Op, layer: Layer, name: str) -> OpRef:
    is_blocked = name == HMX_CONV or max(axis.stride for axis in layer.window) <= 2
    parts = _split(layer, _budget(op), is_blocked) if layer.source.type in SUMS else [layer]
    if len(parts) > 1:
        op.note(f"its sums are made in {len(parts)} parts, as one tile would not fit in TCM")
    earlier: list[OpRef] = []
    for part in parts:
        result = layer.result
        if part is not parts[-1]:
            result = OutputDef(SUMS[result.type], result.shape)
        narrow = (layer.bits, part.weights.shape[2]) if layer.bits else ()
        settings = op.create_parameter(layer.form, layer.rounding, *narrow)
        part = part._replace(weights=_packed(op, part.weights, layer.bits))
        inputs = [*part[:4], window_parameter(op, part.window), settings, *earlier]
        earlier = [op.create(name, inputs, [result]).reference()]
    return earlier[0]


def _packed(op: Op, weights: OpRef, bits: int) -> OpRef:
    if bits in (0, 8):
        return weights
    values = packed(weights.data.transpose(3, 0, 1, 2), bits).transpose(1, 2, 3, 0)
    return op.create_constant(values, weights.definition.with_shape(values.shape))


def _split(layer: Layer, budget: int, is_blocked: bool, sums_bytes: int = 0) -> list[Layer]:
    """Halve a layer's depth, and then its taps, until the least tile of each part fits."""
    if _least_tile_bytes(layer, is_blocked) + sums_bytes <= budget:
        return [layer]
    depth = layer.weights.shape[2]
    if depth > LANES:
        dim, half = 2, -(-depth // (2 * LANES)) * LANES
    else:
        dim = max((0, 1), key=lambda dim: layer.window[dim].reach(1))
        half = -(-layer.window[dim].kernel // 2)
        if layer.window[dim].kernel == 1:
            return [layer]
    sums_bytes = 2 * _BLOCK_BYTES * 4
    halves = (_part(layer, dim, first, half) for first in (0, half))
    return [part for each in halves for part in _split(each, budget, is_blocked, sums_bytes)]


def _part(layer: Layer, dim: int, first: int, most: int) -> Layer:
    """Keep some of the weights along one of their dimensions, with what they read."""
    if dim == 2:
        source = _slice(layer.source, 3, first, most)
        return layer._replace(source=source, weights=_slice(layer.weights, 2, first, most))
    if layer.form == Form.BATCHED:
        return layer
    weights, axis = _slice(layer.weights, dim, first, most), layer.window[dim]
    axis = axis._replace(kernel=weights.shape[dim], before=axis.before - first * axis.dilation)
    start, extent, axis = axis.tile(0, layer.result.shape[1 + dim], layer.source.shape[1 + dim])
    window = (axis, layer.window[1]) if dim == 0 else (layer.window[0], axis)
    source = _slice(layer.source, 1 + dim, start, extent)
    return layer._replace(source=source, weights=weights, window=window)


def _least_part(layer: Layer) -> Layer:
    return _part(_part(_part(layer, 0, 0, 1), 1, 0, 1), 2, 0, LANES)


def _least_tile_bytes(layer: Layer, is_blocked: bool = True) -> int:
    """Bound the operands of one block of results."""
    depth, size = layer.weights.shape[2], layer.source.type.size
    block = (8, 8 // size) if is_blocked and size <= 2 else (1, 1)
    positions = 1
    for axis, extent, whole in zip(layer.window, block, layer.source.shape[1:], strict=False):
        skew = 0 if axis == POINTWISE[0] else extent - 1
        positions *= -(-(min(axis.reach(extent), whole) + skew) // extent) * extent
    weights = math.prod(axis.kernel for axis in layer.window) * LANES * layer.weights.type.size
    return (positions * size + weights) * -(-depth // LANES) * LANES + 2 * _BLOCK_BYTES
