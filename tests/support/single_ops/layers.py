"""Convolutions, products, pools and resizes."""

import numpy as np

from tests.support.single_ops.draw import QUANTIZED, makes

_KINDS = ("float32", "int8", "int8", "int16", "int16", "uint8", "float32", "float16")


def _window(d, axes="hw", dilates=True):
    """Return the sizes of an input, a kernel and the result, and the options."""
    padding = d.choice(["SAME", "VALID"])
    sizes, kernel, result, options = [], [], [], {"padding": padding}
    for axis in axes:
        if not sizes or d.chance(0.3):  # Most windows are square.
            taps, stride = d.choice([1, 1, 2, 3, 3, 3, 4, 5, 7, 9]), d.choice([1, 1, 1, 2, 2, 3, 4])
            gap = d.choice([1, 1, 1, 1, 2, 3]) if dilates else 1
        reach = (taps - 1) * gap if padding == "VALID" else 0
        sizes.append(reach + d.randint(1, 20))
        kernel.append(taps)
        result.append(-((reach - sizes[-1]) // stride))
        options[f"stride_{axis}"] = stride
        if dilates:
            options[f"dilation_{axis}_factor"] = gap
    return sizes, kernel, result, options


def _weights(d, kind, shape, axis, scales):
    """Return weights and, mostly, a bias for an input of some kind and scales."""
    narrow = {
        "int8": ["int8"] * 4 + ["int4"],
        "int16": ["int8"] * 5 + ["int4", "int16"],
        "float32": ["float32"] * 7 + ["int8"],
    }
    own, channels = d.choice(narrow.get(kind, [kind])), shape[axis]
    count = channels if own != "uint8" and d.chance(0.6) else 1
    steps = np.linspace(0.01, 0.02, count)
    offset = d.randint(100, 150) if own == "uint8" else 5 * (own == "int8" and d.chance(0.08))
    has_scales = own in (*QUANTIZED, "int4")
    quantization = {"scale": steps, "zero_point": offset, "axis": axis} if has_scales else {}
    weights = d.operand(shape, own, quantization, constant=1 if own == "int4" else 0.9)
    if d.chance(0.15):
        return [weights]
    if not scales:
        return [weights, d.operand([channels], kind, constant=0.95)]
    wide = "int64" if kind == "int16" and d.chance(0.6) else "int32"
    return [weights, d.operand([channels], wide, {"scale": steps * scales["scale"]}, 0.95)]


def _layer(d, op, source, filters, axis, result, **options):
    kind = d.choice(_KINDS)
    scales = d.scales(kind)
    inputs = [d.input(source, kind, scales), *_weights(d, kind, filters, axis, scales)]
    if op == "TRANSPOSE_CONV":
        inputs[:2] = [d.parameter(result, wide=0), inputs[1], inputs[0]]
    d.m.op(op, inputs, d.result(result, kind), **options, **d.activation())


@makes("CONV_2D")
def convolution(d, op):
    sizes, kernel, result, options = _window(d)
    batch, groups, depth = d.choice([1, 1, 2]), d.choice([1, 1, 1, 2, 4]), d.size()
    filters = [groups * d.size(), *kernel, depth]
    source = [batch, *sizes, groups * depth]
    _layer(d, op, source, filters, 0, [batch, *result, filters[0]], **options)


@makes("DEPTHWISE_CONV_2D")
def depthwise(d, op):
    sizes, kernel, result, options = _window(d)
    batch, depth, times = d.choice([1, 1, 2]), d.size(), d.choice([1, 1, 1, 2, 3])
    filters, result = [1, *kernel, depth * times], [batch, *result, depth * times]
    _layer(d, op, [batch, *sizes, depth], filters, 3, result, depth_multiplier=times, **options)


@makes("TRANSPOSE_CONV")
def transposed_convolution(d, op):
    result, kernel, sizes, options = _window(d, dilates=False)
    for at, axis in enumerate("hw"):
        stride = options[f"stride_{axis}"]
        if d.chance(0.7):  # The size that Keras gives. Others of the same input are valid too.
            spare = max(kernel[at] - stride, 0) if options["padding"] == "VALID" else 0
            result[at] = sizes[at] * stride + spare
    batch, filters = d.choice([1, 1, 2]), [d.size(), *kernel, d.size()]
    _layer(d, op, [batch, *sizes, filters[3]], filters, 0, [batch, *result, filters[0]], **options)


@makes("CONV_3D")
def convolution_3d(d, op):
    sizes, kernel, result, options = _window(d, "dhw")
    filters = [*kernel, d.randint(1, 4), d.randint(1, 4)]
    _layer(d, op, [1, *sizes, filters[3]], filters, 4, [1, *result, filters[4]], **options)


@makes("FULLY_CONNECTED")
def dense(d, op):
    shape, keeps, units = d.shape(least=1), d.chance(0.5), d.size()
    rows = shape[:-1] if keeps else [int(np.prod(shape[:-1]))]
    _layer(d, op, shape, [units, shape[-1]], 0, [*rows, units], keep_num_dims=keeps)


@makes("BATCH_MATMUL")
def matrix_product(d, op):
    kind, (*batch, rows, terms), columns = d.kind(*_KINDS), d.shape(least=2), d.size()
    d.keeps_ranks = True  # A result that is stored as a scalar crashes the validator.
    adj_x, adj_y = d.chance(0.2), d.chance(0.5)
    other = [d.choice([size, size, 1]) for size in batch[d.choice([0, 0, len(batch)]) :]]
    first, second = d.choice([(batch, other), (batch, other), (other, batch)])
    left = d.input([*first, *[rows, terms][:: -1 if adj_x else 1]], kind)
    shape = [*second, *[terms, columns][:: -1 if adj_y else 1]]
    if kind in ("int8", "int16", "float32") and d.chance(0.3):
        steps = np.linspace(0.01, 0.02, d.choice([1, columns]))
        right = d.constant(shape, "int8", {"scale": steps, "axis": len(shape) - 1 - adj_y})
    else:
        right = d.operand(shape, kind)
    d.m.op(op, [left, right], d.result([*batch, rows, columns], kind), adj_x=adj_x, adj_y=adj_y)


@makes("AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D")
def pool(d, op):
    sizes, (height, width), result, options = _window(d, dilates=False)
    kind, batch, depth = d.kind(*_KINDS), d.choice([1, 1, 2]), d.size()
    scales = d.scales(kind)
    source = d.input([batch, *sizes, depth], kind, scales)
    options |= {"filter_height": height, "filter_width": width} | d.activation()
    d.m.op(op, [source], d.result([batch, *result, depth], kind, d.mostly(scales, kind)), **options)


@makes("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR")
def resize(d, op):
    kind, shape = d.kind(), d.shape(4, 4)
    scales, sizes = d.scales(kind), [d.choice([2 * n, d.randint(1, 30)]) for n in shape[1:3]]
    options = d.choice([{}, {"align_corners": True}, {"half_pixel_centers": True}])
    result = d.result([shape[0], *sizes, shape[3]], kind, d.mostly(scales, kind))
    d.m.op(op, [d.input(shape, kind, scales), d.parameter(sizes, wide=0)], result, **options)


@makes("LOCAL_RESPONSE_NORMALIZATION")
def response_norm(d, op):
    shape, options = d.shape(4, 4), {"radius": 2, "bias": 1.0, "alpha": 0.1}
    d.m.op(op, [d.input(shape, "float32")], d.result(shape, "float32"), **options)
