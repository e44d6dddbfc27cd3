"""Convolutions and matrix products, as lowerings and other packages create them.

    q::QNN_Conv2d           x, weights (O, H, W, I), bias, clamp, window, [scales]
    q::QNN_TransposeConv2d  x, weights (O, H, W, I), bias, clamp, window, [scales]
    q::QNN_Conv3d           x, weights (O, D, H, W, I), bias, clamp, window, [scales]
    q::QNN_TransposeConv3d  x, weights (O, D, H, W, I), bias, clamp, window, [scales]
    q::QNN_FullyConnected   x (..., I), weights (1, 1, O, I), bias, clamp, [scales]
    q::QNN_MatMul           x (..., M, K), y (..., K, N), [scales]. Batches of one rank broadcast

x        QUINT8, QINT16, FLOAT16 or FLOAT32, with its channels last. The result has its type.
weights  Of x's type, or QINT8 for any quantized x. With fewer channels than x, they are grouped.
bias     (1, 1, 1, O): a float, or else INT32 or INT64 in steps of x's scale times the weights'.
clamp    A constant (lowest, highest) of stored results.
window   A parameter: (kernel, stride, dilation, before) for each dimension that it slides over.
         Tap k of result i reads position `i * stride + k * dilation - before`, and the result's
         shape says how much padding trails. A transposed convolution adds x's position i into
         that position of the result, and takes no dilation.
scales   A FLOAT32 constant with the weights' scale for each O, in place of their stepsize.
bits     It may follow `scales`: the parameter (2), (4) or (8), for constant QINT8 weights with no
         zero offset that fit in so many bits. They are stored so, and x may then be FLOAT16 too.

Each rounds as LiteRT's op of the same kind does.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from qcompiler.ops.arithmetic.requantize import Rounding, scaling_table
from qcompiler.ops.common import require
from qcompiler.ops.convolution.batches import batched_product
from qcompiler.ops.convolution.dot import dot
from qcompiler.ops.convolution.kernels import POINTWISE, ROUNDED_SUMS, SUMS, WEIGHT_TYPES, Form
from qcompiler.ops.convolution.layer import FEW_PIXELS, Layer, build_layer, reshaped, transposed
from qcompiler.ops.movement.index_map import Axis as Digits
from qcompiler.ops.movement.index_map import IndexMap
from qcompiler.ops.movement.rearrange import mapped, move_of, rearranged
from qcompiler.ops.windows.geometry import PAD, Axis, Window, read_window
from qcompiler.qhpi import Array, ElementType, Op, OpInfo, OpRef, OutputDef, Shape
from qcompiler.qhpi.fp16 import convert


def read_layer(op: Op, window: Window, rounding: Rounding | None = None) -> Layer:
    """Read the operands that all ops with a bias share. The weights stay as they were given."""
    source, weights, bias, clamp, *_ = op.inputs
    result, steps, bits = op.outputs[0], _steps(op, weights), _bits(op)
    require(bias.shape == (1, 1, 1, result.shape[-1]), f"{op.name} needs a bias for each channel")
    require(clamp.is_constant and clamp.data.size == 2, "a clamp is a constant of two bounds")
    if source.type.is_float:
        table = _float_table(op, _float_bias(op, bias), steps if bits else None)
        return Layer(source, weights, table, clamp, window, _float_sums(op), result, bits=bits)
    is_wide = bias.type == ElementType.INT64 or (rounding == Rounding.WIDE and bias.is_constant)
    if rounding is None:
        rounding = Rounding.WIDE if is_wide else Rounding.DOUBLE
    require(source.type.size == 2 or not is_wide, "an INT64 bias needs 16-bit activations")
    require(bias.is_constant or not is_wide, "an INT64 bias must be constant")
    multipliers = source.quant.stepsize * steps / result.quant.stepsize
    known = bias.data if bias.is_constant else np.zeros(bias.shape, np.int32)
    rows = scaling_table(known, multipliers, rounding, is_wide)
    if bias.is_constant:
        table = op.create_constant(rows)
    else:
        rest = op.create_constant(rows[:, :, 1:], bias.definition.with_shape((1, 1, 2, known.size)))
        table = op.concat(2, [bias, rest])
    return Layer(source, weights, table, clamp, window, rounding, result, bits=bits)


def _steps(op: Op, weights: OpRef) -> Array:
    """Return the weights' scale for each channel of the result."""
    scales, channels = op.input("scales"), op.outputs[0].shape[-1]
    steps = scales.data.ravel() if scales else np.array([weights.quant.stepsize])
    require(steps.size in (1, channels), f"{op.name} needs a scale for each channel")
    return np.broadcast_to(steps.astype(np.float64), channels)


def _bits(op: Op) -> int:
    """Check the operands' types. Return the width of weights that stay narrow, or else 0."""
    (source, weights, *_), given = op.inputs, op.input("bits")
    require(source.type == op.outputs[0].type, f"{op.name} cannot change the element type")
    if given is None:
        require(weights.type in WEIGHT_TYPES.get(source.type, ()), f"{op.name} has the wrong types")
        return 0
    is_signed = weights.type == ElementType.QINT8 and not weights.quant.zero_offset
    suits = is_signed and weights.is_constant and source.type in SUMS
    require(suits and given.parameter in ((2,), (4,), (8,)), f"{op.name} has no narrow weights")
    return given.parameter[0] if source.type.is_float or given.parameter[0] < 8 else 0


def _float_table(op: Op, bias: OpRef, scales: Array | None) -> OpRef:
    if scales is None:
        return bias
    if bias.is_constant:
        return op.create_constant(np.array([bias.data.ravel(), scales], np.float32))
    return op.concat(2, [bias, op.create_constant(scales.astype(np.float32))])


def _float_bias(op: Op, bias: OpRef) -> OpRef:
    if bias.is_constant:
        return op.create_constant(convert(bias.data, np.float32))
    if bias.type == ElementType.FLOAT32:
        return bias
    wide = OutputDef(ElementType.FLOAT32, bias.shape)
    return op.create("q::QNN_Cast", [bias], [wide]).reference()


def _float_sums(op: Op) -> int:
    is_half = op.inputs[0].type == ElementType.FLOAT16
    return ROUNDED_SUMS if is_half and op.option_int("fp16_sums") else 0


def _windowed(name: str, rank: int, build: Callable[[Op, Layer], OpRef]) -> OpInfo:
    def rewrite(op: Op) -> OpRef:
        layer = read_layer(op, read_window(op.inputs[4].parameter, rank))
        source, weights, result = layer.source.shape, layer.weights.shape, layer.result.shape
        kernel = tuple(axis.kernel for axis in layer.window)
        require(len(source) == len(result) == 2 + rank, f"{op.name} takes rank {2 + rank}")
        groups, rest = divmod(source[-1], weights[-1])
        agree = weights[:-1] == (result[-1], *kernel) and source[0] == result[0] and not rest
        grouped = groups == 1 or (build is _conv2d and result[-1] % groups == 0)
        require(agree and grouped, f"{op.name} cannot take {source} by {weights} to {result}")
        return build(op, layer)

    return OpInfo(
        name, inputs="x, weights, bias, clamp, window, scales?, bits?", early_rewrite=rewrite
    )


def _conv2d(op: Op, layer: Layer) -> OpRef:
    return build_layer(op, layer._replace(weights=transposed(op, layer.weights, (1, 2, 3, 0))))


def _conv3d(op: Op, layer: Layer) -> OpRef:
    """Take each plane of results as a batch, with the planes that it reads side by side."""
    (batch, planes, *sizes, channels), axis = layer.result.shape, layer.window[0]
    _, given, height, width, depth = layer.source.shape
    after = max(axis.reach(planes) - axis.before - given, 0)
    source = _padded(op, layer.source, [(0, 0), (axis.before, after), (0, 0), (0, 0), (0, 0)])
    axes = (
        Digits.of((batch, 0, 1), (planes, 1, axis.stride)),
        *(Digits.of((height, 2, 1)), Digits.of((width, 3, 1))),
        Digits.of((axis.kernel, 1, axis.dilation), (depth, 4, 1)),
    )
    source = rearranged(op, source, IndexMap((0,) * 5, axes), source.definition)
    weights = transposed(op, layer.weights, (2, 3, 1, 4, 0))
    weights = reshaped(op, weights, (*weights.shape[:2], axis.kernel * depth, channels))
    result = layer.result.with_shape((batch * planes, *sizes, channels))
    flat = layer._replace(source=source, weights=weights, window=layer.window[1:], result=result)
    return reshaped(op, build_layer(op, flat), layer.result.shape)


def _transposed_conv(op: Op, layer: Layer) -> OpRef:
    """Convolve once for each position within a stride, as more channels, then interleave those."""
    require(all(axis.dilation == 1 for axis in layer.window), f"{op.name} takes no dilation")
    (batch, *sizes, channels), rank = layer.result.shape, len(layer.window)
    # A longer stride than this only takes every position but the first further out of the result.
    along = zip(layer.window, sizes, strict=True)
    layer = layer._replace(
        window=tuple(a._replace(stride=min(a.stride, a.before + n)) for a, n in along)
    )
    window, counts, phases, taps, pads = [], [], [], [], []
    for dim, (kernel, stride, _, before) in enumerate(layer.window, 1):
        count = max(-(-kernel // stride), before // stride + 1)
        window.append(Axis(count, before=count - 1 - before // stride))
        counts.append(-(-(before % stride + sizes[dim - 1]) // stride))
        phases.append((stride, dim, 1))
        taps.append(Digits.of((count, dim, -stride)))
        pads.append((0, count * stride - kernel))
    weights = _padded(op, layer.weights, [(0, 0), *pads, (0, 0)])
    last = (size - axis.stride for size, axis in zip(weights.shape[1:], layer.window, strict=False))
    outer, inner = Digits.of(*phases, (channels, 0, 1)), Digits.of((weights.shape[-1], rank + 1, 1))
    weights = _mapped(op, weights, IndexMap((0, *last, 0), (outer, *taps, inner)))
    rows, copies = layer.table.shape[2], Digits.of((outer.size // channels, 0, 0), (channels, 3, 1))
    table_axes = (Digits.of(), Digits.of(), Digits.of((rows, 2, 1)), copies)
    table = _mapped(op, layer.table, IndexMap((0,) * 4, table_axes))
    result = layer.result.with_shape((batch, *counts, outer.size))
    dense = layer._replace(weights=weights, table=table, window=tuple(window), result=result)
    merged = (_conv2d if rank == 2 else _conv3d)(op, dense)

    axes, step = [], outer.size
    for dim, axis in enumerate(layer.window, 1):
        step //= axis.stride
        digits = Digits.of((counts[dim - 1], dim, 1), (axis.stride, rank + 1, step)).digits
        axes.append(Digits(digits, axis.before % axis.stride, sizes[dim - 1]))
    axes = [Digits.of((batch, 0, 1)), *axes, Digits.of((channels, rank + 1, 1))]
    return _mapped(op, merged, IndexMap((0,) * (rank + 2), tuple(axes)))


def _mapped(op: Op, value: OpRef, index_map: IndexMap) -> OpRef:
    if value.is_constant:
        definition = value.definition.with_shape(index_map.shape)
        return op.create_constant(index_map.apply(value.data), definition)
    if index_map.is_box:
        return value.slice(index_map.origin, index_map.shape)
    return rearranged(op, value, index_map, value.definition)


def _padded(op: Op, value: OpRef, pads: list[tuple[int, int]]) -> OpRef:
    """Pad with real zeros."""
    shape: Shape = tuple(size + sum(pad) for size, pad in zip(value.shape, pads, strict=True))
    if shape == value.shape:
        return value
    definition, zero = value.definition.with_shape(shape), value.quant.zero_offset
    if value.is_constant:
        return op.create_constant(np.pad(value.data, pads, constant_values=zero), definition)
    fill = op.create_constant(np.array(zero, value.type.dtype), definition.with_shape((1,) * 4))
    amounts = op.create_parameter(*[amount for pad in pads for amount in pad])
    return op.create(PAD, [value, amounts, fill], [definition]).reference()


def _fully_connected(op: Op) -> OpRef:
    layer = read_layer(op, (), Rounding.FLOAT if op.inputs[1].type.size == 1 else Rounding.WIDE)
    source, (*ones, channels, depth), shape = layer.source, layer.weights.shape, layer.result.shape
    rows = math.prod(shape[:-1])
    agree = ones == [1, 1] and channels == shape[-1] and source.definition.size == rows * depth
    require(agree, f"{op.name} cannot take {source.shape} by {layer.weights.shape} to {shape}")
    if source.shape[3:] != (depth,):
        source = reshaped(op, source, (1, 1, rows, depth))
    weights = transposed(op, layer.weights, (0, 1, 3, 2))
    result = layer.result.with_shape((*source.shape[:3], channels))
    layer = layer._replace(source=source, weights=weights, window=POINTWISE, result=result)
    return reshaped(op, build_layer(op, layer), shape)


def _matmul(op: Op) -> OpRef:
    (left, right, *_), result = op.inputs, op.outputs[0]
    require(len(left.shape) == len(right.shape) >= 4, f"{op.name} takes one rank, of 4 or more")
    pairs = list(zip(left.shape[:-2], right.shape[:-2], strict=True))
    agree = left.shape[-1] == right.shape[-2] and all(a == b or 1 in (a, b) for a, b in pairs)
    agree &= result.shape == (*map(max, pairs), left.shape[-2], right.shape[-1])
    require(agree, f"{op.name} cannot multiply {left.shape} by {right.shape}")
    return batched_product(op, partial(_product, op))


def _product(op: Op, left: OpRef, right: OpRef) -> OpRef:
    result = op.outputs[0].with_shape((*left.shape[:3], right.shape[3]))
    dtype, zeros = result.type.dtype, np.zeros(result.shape[3], np.float32)
    bits, steps = _bits(op), np.resize(_steps(op, right), zeros.size)  # Matrices lie side by side.
    if left.type.is_float:
        rounding, limits = _float_sums(op), (-np.inf, np.inf)
        table = np.array([zeros, steps], np.float32) if bits else zeros
    else:
        is_wide = left.type.size == 2
        rounding = Rounding.WIDE if is_wide else Rounding.DOUBLE
        multiplier = left.quant.stepsize * steps / result.quant.stepsize
        table = scaling_table(zeros, multiplier, rounding, is_wide)
        limits = (np.iinfo(dtype).min, np.iinfo(dtype).max)
    constants = op.create_constant(table), op.create_constant(np.array(limits, dtype))
    form = Form.DENSE if right.shape[:2] == (1, 1) else Form.BATCHED
    layer = Layer(left, right, *constants, POINTWISE, rounding, result, form, bits)
    return _by_rows(op, layer) or build_layer(op, layer)


def _by_rows(op: Op, layer: Layer) -> OpRef | None:
    """Multiply a few rows by a transposed matrix, such as a KV cache, without transposing it."""
    right, move = layer.weights, move_of(layer.weights)
    if not move or layer.source.shape[2] > FEW_PIXELS or right.type != layer.source.type:
        return None
    if [digit[1:] for digit in move[1].axes[2].digits[-1:]] != [(len(move[0].shape) - 1, 1)]:
        return None
    axes = (Digits.of((right.shape[dim], dim, 1)) for dim in (0, 1, 3, 2))
    rows = mapped(op, right, IndexMap((0,) * 4, tuple(axes)))
    return dot(op, layer._replace(weights=rows, bits=8 * right.type.size))


OPS = [
    _windowed("QNN_Conv2d", 2, _conv2d),
    _windowed("QNN_Conv3d", 3, _conv3d),
    _windowed("QNN_TransposeConv2d", 2, _transposed_conv),
    _windowed("QNN_TransposeConv3d", 3, _transposed_conv),
    OpInfo(
        "QNN_FullyConnected",
        inputs="x, weights, bias, clamp, scales?, bits?",
        early_rewrite=_fully_connected,
    ),
    OpInfo("QNN_MatMul", inputs="a, b, scales?, bits?", early_rewrite=_matmul),
]
