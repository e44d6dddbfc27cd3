"""Convolutions and fused activations, written so that each result is the same sum."""

import struct
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from qcompiler.dialects import tfl
from qcompiler.passes.tfl.repairs.edit import Edit, element_of, shape_of, zero_point_of
from qcompiler.passes.tfl.repairs.repair import Replacement, repair

_FUSING = """CONV_2D CONV_3D DEPTHWISE_CONV_2D TRANSPOSE_CONV FULLY_CONNECTED ADD SUB MUL DIV
AVERAGE_POOL_2D MAX_POOL_2D"""
_CLAMPS = {"RELU": (0, np.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}


def _stored_bounds(name: str, result: SSAValue) -> list[Any]:
    """Return where LiteRT clamps, with None for an end that the type has anyway."""
    kind = tfl.type_of(result)
    if not kind.quantization:
        return [None if np.isinf(end) else end for end in _CLAMPS[name]]
    scale = np.float32(kind.quantization.scales[0])
    steps = (np.array(_CLAMPS[name], np.float32) / scale).astype(float)
    ends, limits = np.trunc(steps + np.copysign(0.5, steps)), np.iinfo(kind.dtype)
    return [end if limits.min < end < limits.max else None for end in ends + zero_point_of(result)]


def _clamped(b: Edit, x: SSAValue, low: Any, high: Any) -> SSAValue:
    for op, end in (("MAXIMUM", low), ("MINIMUM", high)):
        x = x if end is None else b.builtin(op, x, b.stored_as(x, end))
    return x


@repair(
    _FUSING, "fuse a plain RELU, where the result's range ends at the bound", needs_shapes=False
)
def clamp_as_relu(op: Any, b: Edit) -> Replacement:
    """CONV_2D with a fused RELU6, whose results cannot pass 6 -> CONV_2D with a fused RELU"""
    if (name := op.fused_activation_function) not in ("RELU6", "RELU_N1_TO_1"):
        return None
    low, high = _stored_bounds(name, op.result)
    if high is not None or (name != "RELU6" and low is not None):
        return None
    return b.like(op, *op.inputs, fused_activation_function="RELU" if name == "RELU6" else "NONE")


@repair("DEPTHWISE_CONV_2D", "write as CONV_2D, with a group for each channel", needs_shapes=False)
def depthwise_as_grouped(op: Any, b: Edit) -> Replacement:
    """DEPTHWISE_CONV_2D(x, [1, h, w, n]) -> CONV_2D(x, [n, h, w, 1])"""
    found, taps = op.filter.type.quantization, tfl.values_of(op.filter)
    if (element_of(op.input), element_of(op.filter)) != ("INT16", "INT8"):
        return None
    if taps is None or not found or any(found.zero_points):
        return None
    scales = found.scales, found.zero_points, 0
    weights = b.constant(taps.transpose(3, 1, 2, 0), "INT8", scales)
    options = {key: value for key, value in op.options.items() if key != "depth_multiplier"}
    bias = op.bias or _no_bias(b, op.input, weights)
    return b.conv_2d(op.input, weights, bias, result=op.result.type, op_version=6, **options)


def _no_bias(b: Edit, x: SSAValue, weights: SSAValue) -> SSAValue:
    data, found = (tfl.type_of(own).quantization for own in (x, weights))
    assert data
    assert found
    scales = np.multiply(found.scales, data.scales[0])
    element = "INT64" if element_of(x) == "INT16" else "INT32"
    return b.constant(np.zeros(shape_of(weights)[0]), element, (scales, 0, 0))


@repair(_FUSING, "clamp in nodes of their own")
def unfused_clamp(op: Any, b: Edit) -> Replacement:
    """ADD with a fused RELU6 -> MINIMUM(MAXIMUM(ADD, 0), 6)"""
    if (name := op.fused_activation_function) not in _CLAMPS:
        return None
    low, high = _stored_bounds(name, op.result)
    keeps_relu = name == "RELU6" and op.result.type.quantization
    x = b.like(op, *op.inputs, fused_activation_function="RELU" if keeps_relu else "NONE")
    return _clamped(b, x, None if keeps_relu else low, high)


@repair(" ".join(_CLAMPS), "write as MINIMUM and MAXIMUM")
def clamp_as_extremes(op: Any, b: Edit) -> Replacement:
    """RELU6(x) -> MINIMUM(RELU(x), 6)"""
    low, high = _stored_bounds(op.op, op.result)
    if op.op in ("RELU6", "RELU_0_TO_1") and op.result.type.quantization:  # It may rescale too.
        return _clamped(b, b.relu(op.input, result=op.result.type), None, high)
    is_real = op.result.type.quantization or element_of(op.result) in ("FLOAT32", "INT32")
    is_plain = op.input.type.quantization == op.result.type.quantization
    return _clamped(b, op.input, low, high) if is_real and is_plain else None


@repair("DEPTHWISE_CONV_2D", "convolve at every pixel, then take the strides")
def strides_as_slice(op: Any, b: Edit) -> Replacement:
    """DEPTHWISE_CONV_2D with dilations and strides -> STRIDED_SLICE(the same with strides of 1)"""
    strides, dilations = (op.stride_h, op.stride_w), (op.dilation_h_factor, op.dilation_w_factor)
    if max(strides) == 1 or max(dilations) == 1:
        return None
    batch, *counts, depth = shape_of(op.result)
    dense = (np.array(counts) - 1) * strides + 1
    reach = (np.array(shape_of(op.filter)[1:3]) - 1) * dilations
    lacking = dense + reach - shape_of(op.input)[1:3]
    before = np.maximum(lacking, 0) // 2 * (op.padding == "SAME")
    x = b.padded(op.input, [(0, 0), *zip(before, lacking - before, strict=True), (0, 0)])
    plain = {"stride_h": 1, "stride_w": 1, "padding": "VALID"}
    y = b.like(op, x, *op.inputs[1:], shape=(batch, *dense, depth), **plain)
    steps = zip(shape_of(y), (1, *strides, 1), strict=True)
    return b.sliced(y, [range(0, size, step) for size, step in steps])


def _cropped(op: Any) -> Any:
    """Return how many rows and columns LiteRT drops from the start of a TRANSPOSE_CONV's sums."""
    sizes, strides = np.array(shape_of(op.result)[1:3]), np.array([op.stride_h, op.stride_w])
    total = (sizes - 1) // strides * strides + shape_of(op.filter)[1:3] - sizes
    return np.maximum(total, 0) // 2 * (op.padding == "SAME")


def _window(b: Edit, y: SSAValue, starts: Any, shape: tuple[int, ...]) -> SSAValue:
    pairs = zip((0, *map(int, starts), 0), shape, strict=True)
    return b.sliced(y, [range(start, start + size) for start, size in pairs])


@repair("TRANSPOSE_CONV", "use VALID padding, and crop")
def valid_transpose_conv(op: Any, b: Edit) -> Replacement:
    """TRANSPOSE_CONV with SAME padding -> SLICE(TRANSPOSE_CONV with VALID padding)"""
    if op.padding != "SAME" or element_of(op.input) == "INT16":
        return None
    starts, wanted = _cropped(op), shape_of(op.result)
    spread = (np.array(shape_of(op.input)[1:3]) - 1) * (op.stride_h, op.stride_w)
    sizes = np.maximum(spread + shape_of(op.filter)[1:3], starts + wanted[1:3]).tolist()
    shape = [wanted[0], *sizes, wanted[3]]
    return _window(
        b, b.like(op, shape, *op.inputs[1:], shape=shape, padding="VALID"), starts, wanted
    )


@repair("TRANSPOSE_CONV", "write as CONV_2D, with channels for each position in a stride")
def transpose_conv_as_conv(op: Any, b: Edit) -> Replacement:
    """TRANSPOSE_CONV(x) with strides of 2 -> depth to space of CONV_2D(x) with 4 times the depth"""
    taps, found, bias = (
        tfl.values_of(op.filter),
        op.filter.type.quantization,
        tfl.values_of(op.bias),
    )
    if taps is None or not (found and op.input.type.quantization) or (op.bias and bias is None):
        return None
    if element_of(op.filter) != "UINT8" and any(found.zero_points):
        return None
    strides, starts, wanted = (
        np.array([op.stride_h, op.stride_w]),
        _cropped(op),
        shape_of(op.result),
    )
    copies, (depth, *kernel, inputs) = int(strides.prod()), taps.shape
    spans = -(-np.array(kernel) // strides)
    tails = [(0, 0), *((0, n) for n in spans * strides - kernel), (0, 0)]
    taps = np.pad(taps, tails, constant_values=found.zero_points[0])
    taps = taps.reshape(depth, spans[0], strides[0], spans[1], strides[1], inputs)[:, ::-1, :, ::-1]

    def tiled(values: Any, element: str, old: Any) -> SSAValue:
        times = copies if old and old.per_channel else 1
        return b.constant(values, element, old and (old.scales * times, old.zero_points * times, 0))

    taps = taps.transpose(2, 4, 0, 1, 3, 5).reshape(-1, *spans, inputs)
    weights = tiled(taps, taps.dtype.name, found)
    if bias is None:
        biases = _no_bias(b, op.input, weights)
    else:
        biases = tiled(np.tile(bias, copies), element_of(op.bias), op.bias.type.quantization)
    first, end = starts // strides, -(-(starts + wanted[1:3]) // strides)
    amounts = zip(spans - 1 - first, end - shape_of(op.input)[1:3], strict=True)
    x, (rows, columns) = b.padded(op.input, [(0, 0), *amounts, (0, 0)]), end - first
    kind = op.result.type.replace(shape=(wanted[0], rows, columns, copies * depth))
    activation = {"fused_activation_function": op.fused_activation_function}
    y = b.conv_2d(x, weights, biases, result=kind, padding="VALID", **activation)
    y = b.reshaped(y, (wanted[0] * rows, columns, strides[0], strides[1] * depth))
    y = b.reshaped(b.permuted(y, (0, 2, 1, 3)), (wanted[0], *(end - first) * strides, depth))
    return _window(b, y, starts % strides, wanted)


@repair("Convolution2DTransposeBias", "write MediaPipe's custom op as TRANSPOSE_CONV")
def mediapipe_transpose_conv(op: Any, b: Edit) -> Replacement:
    """Convolution2DTransposeBias(x, w, bias) -> TRANSPOSE_CONV(shape, w, x, bias)"""
    if len(op.custom_options) < 12 or len(op.operands) != 3 or len(op.results) != 1:
        return None
    (x, weights, bias), fields = op.operands, struct.unpack_from("<3i", op.custom_options)
    options = {"padding": "SAME" if fields[0] == 1 else "VALID"}
    options |= {"stride_w": fields[1], "stride_h": fields[2]}
    shape = list(shape_of(op.result))
    return b.transpose_conv(shape, weights, x, bias, result=op.result.type, op_version=3, **options)
