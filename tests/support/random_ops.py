"""The makers of `random_graphs`. Each keeps to the types and scales that LiteRT accepts."""

import math

import numpy as np

from tests.support.random_graphs import BYTES, Value, changed, depth, fits

MAKERS = []


def maker(weight=1, rank=None):
    def register(function):
        def make(g, x):
            if rank is None or len(x.shape) in rank:
                function(g, x)

        MAKERS.extend([make] * weight)
        return function

    return register


def _window(g, x, dilates=True):
    """Return a kernel's size, the result's, and the options."""
    padding = g.choice(["SAME", "VALID"])
    kernel, result, options = [], [], {"padding": padding}
    for axis, size in zip("hw", x.shape[1:3], strict=True):
        taps, stride = g.choice([1, 1, 2, 3, 3, 3, 4, 5]), g.choice([1, 1, 1, 2, 2, 3])
        gap = g.choice([1, 1, 1, 2, 3]) if dilates else 1
        reach = (taps - 1) * gap if padding == "VALID" else 0
        kernel.append(taps)
        result.append(-((reach - size) // stride))
        options |= {f"stride_{axis}": stride} | (
            {f"dilation_{axis}_factor": gap} if dilates else {}
        )
    if g.random() < 0.5 and min(x.shape[1:3]) > 2:  # The commonest windows have their own paths.
        taps, stride = g.choice([1, 3]), g.choice([1, 1, 2])
        reach = taps - 1 if padding == "VALID" else 0
        kernel, result = [taps] * 2, [-((reach - size) // stride) for size in x.shape[1:3]]
        options = {"padding": padding, "stride_h": stride, "stride_w": stride}
    return kernel, result, options


def _weights(g, x, shape, axis, terms, narrow=False):
    """Return weights and a bias."""
    channels, span = shape[axis], 1.7 / terms**0.5
    offsets = g.arrays.normal(0, 0.2 * x.span, channels)
    if not x.quant:
        return [g.arrays.uniform(-span, span, shape).astype("f4"), offsets.astype("f4")]
    dtype = "uint8" if x.dtype == "uint8" else "int4" if narrow and g.random() < 0.15 else "int8"
    low, high = {"uint8": (0, 255), "int8": (-127, 127), "int4": (-7, 7)}[dtype]
    count = channels if dtype != "uint8" and g.random() < 0.8 else 1
    scales = np.float32(g.arrays.uniform(1, 3, count) * span / (high - low))
    zero = g.randint(110, 145) if dtype == "uint8" else 0
    values = g.arrays.integers(low, high + 1, shape)
    weights = g.m.constant(values, dtype, scale=scales, zero_point=zero, axis=axis)
    scales = scales * np.float32(x.quant["scale"])
    bias = g.m.constant(offsets / scales, "int64" if x.dtype == "int16" else "int32", scale=scales)
    return [Value(index, (), "", {}, 0) for index in (weights, bias)]


@maker(8, rank=[4])
def convolution(g, x):
    kernel, result, options = _window(g, x)
    groups = g.choice([1] * 9 + [n for n in (2, 3, 4) if x.shape[3] % n == 0])
    shape = (x.shape[0], *result, -(-depth(g) // groups) * groups)
    filters = (shape[3], *kernel, x.shape[3] // groups)
    if fits(shape, terms := math.prod(filters[1:])):
        inputs = [x, *_weights(g, x, filters, 0, terms, narrow=True)]
        g.op("CONV_2D", inputs, x, shape, span=x.span, **options, **g.fused())


@maker(5, rank=[4])
def depthwise(g, x):
    (kernel, result, options), times = _window(g, x), g.choice([1, 1, 1, 2, 3])
    shape = (x.shape[0], *result, x.shape[3] * times)
    if fits(shape, terms := math.prod(kernel)):
        inputs = [x, *_weights(g, x, (1, *kernel, shape[3]), 3, terms)]
        options |= {"depth_multiplier": times} | g.fused()
        g.op("DEPTHWISE_CONV_2D", inputs, x, shape, span=x.span, **options)


@maker(2, rank=[4])
def transposed_convolution(g, x):
    kernel, strides = ([g.randint(1, most) for _ in "hw"] for most in (4, 3))
    padding = g.choice(["SAME", "VALID"])
    sizes = [
        size * stride if padding == "SAME" else (size - 1) * stride + taps
        for size, stride, taps in zip(x.shape[1:3], strides, kernel, strict=True)
    ]
    shape = (x.shape[0], *sizes, depth(g))
    if fits(shape, terms := math.prod(kernel) * x.shape[3]):
        weights, bias = _weights(g, x, (shape[3], *kernel, x.shape[3]), 0, terms)
        options = {"padding": padding, "stride_h": strides[0], "stride_w": strides[1]}
        g.op("TRANSPOSE_CONV", [shape, weights, x, bias], x, shape, span=x.span, **options)


@maker(3)
def dense(g, x):
    keeps = g.random() < 0.6
    terms = x.shape[-1] if keeps else math.prod(x.shape[g.axis(x) :])
    shape = (*(x.shape[:-1] if keeps else [math.prod(x.shape) // terms]), depth(g))
    if fits(shape, terms):
        inputs = [x, *_weights(g, x, (shape[-1], terms), 0, terms, narrow=True)]
        g.op("FULLY_CONNECTED", inputs, x, shape, span=x.span, keep_num_dims=keeps, **g.fused())


@maker(2, rank=[2, 3, 4])
def matrix_product(g, x):
    adj_x, adj_y, columns = g.random() < 0.3, g.random() < 0.5, depth(g)
    rows, terms = x.shape[-2:][:: -1 if adj_x else 1]
    shape = (*x.shape[:-2], rows, columns)
    if x.dtype != "uint8" and fits(shape, terms):
        batch = [size if g.random() < 0.7 else 1 for size in x.shape[:-2]]
        y = g.partner(x, (*batch, *(terms, columns)[:: -1 if adj_y else 1]))
        span = x.span * y.span * terms**0.5
        g.op("BATCH_MATMUL", [x, y], x, shape, span=span, adj_x=adj_x, adj_y=adj_y)


@maker(4, rank=[4])
def pool(g, x):
    (height, width), result, options = _window(g, x, dilates=False)
    if fits(shape := (x.shape[0], *result, x.shape[3])):
        options |= {"filter_height": height, "filter_width": width} | g.fused()
        g.op(g.choice(["MAX_POOL_2D", "AVERAGE_POOL_2D"]), [x], x, shape, **options)


def _broadcast(g, x, quant=None):
    """Return two operands in either order, and the result's shape."""
    other = x.shape
    if g.random() < 0.5:
        other = [g.choice([size, 1] if size > 1 else [1, 1, 3]) for size in x.shape]
        other = tuple(other[g.choice([0, 0, g.randint(0, len(other))]) :])
    if not fits(np.broadcast_shapes(x.shape, other)):
        other = x.shape
    y = g.partner(x, other, quant)
    return g.choice([[x, y], [y, x]]), np.broadcast_shapes(x.shape, other)


@maker(8)
def arithmetic(g, x):
    name = g.choice(["ADD", "ADD", "SUB", "MUL", "MUL", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE"])
    if name.endswith("IMUM"):
        inputs, shape = _broadcast(g, x, x.quant)
        g.op(name, inputs, x, shape)
    elif name != "SQUARED_DIFFERENCE":
        (a, b), shape = _broadcast(g, x)
        span = a.span * b.span / 2 if name == "MUL" else max(a.span, b.span) * 1.3
        options = {} if name == "MUL" else {"pot_scale_int16": False}
        g.op(name, [a, b], x, shape, span=span, **options, **g.fused())
    elif x.dtype in ("int8", "float32") and len(x.shape) <= 4:
        (a, b), shape = _broadcast(g, x)
        g.op(name, [a, b], x, shape, span=(a.span + b.span) ** 2 / 2)


@maker(rank=[1, 2, 3, 4])
def prelu(g, x):
    if x.dtype != "int16":
        g.op("PRELU", [x, g.constant(x.shape[-1:], x.dtype)], x, span=x.span * 1.5)


@maker(rank=[1, 2, 3, 4])
def choice(g, x):
    if x.dtype in BYTES:
        name = g.choice(["EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"])
        inputs, shape = _broadcast(g, x)
        test = g.op(name, inputs, x, shape, dtype="bool")
        if g.random() < 0.3:
            test = g.op("LOGICAL_NOT", [test], test)
        g.op("SELECT_V2", [test, x, g.partner(x, x.shape, x.quant)], x, shape)


def _fixed(dtype, scale, zero_point):
    """Return the quantization that LiteRT demands of a result, from that of an int8 one."""
    return {
        "int8": {"scale": scale, "zero_point": zero_point},
        "uint8": {"scale": scale, "zero_point": zero_point + 128},
        "int16": {"scale": 1 / 32768, "zero_point": 0},
    }.get(dtype, {})


_CURVES = {
    "int8": "RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1 LEAKY_RELU GELU HARD_SWISH ELU ABS EXP",
    "uint8": "RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1 LEAKY_RELU GELU HARD_SWISH",
    "int16": "RELU RELU6 LEAKY_RELU ABS EXP",
    "float32": "RELU RELU6 RELU_N1_TO_1 LEAKY_RELU GELU HARD_SWISH ELU ABS NEG SQUARE",
}


@maker(6)
def curve(g, x):
    name = g.choice(_CURVES[x.dtype].split())
    options = {"alpha": g.uniform(0, 2)} if name == "LEAKY_RELU" else {}
    g.op(name, [x], x, span=g.choice([None, x.span]), **options)


@maker(3)
def squash(g, x):
    if g.random() < 0.4:
        g.op("TANH", [x], x, span=1, quant=_fixed(x.dtype, 1 / 128, 0))
        return
    gate = g.op("LOGISTIC", [x], x, span=1, quant=_fixed(x.dtype, 1 / 256, -128))
    if g.random() < 0.6:
        g.op("MUL", [x, gate], x, span=x.span)


@maker(2, rank=[1, 2, 3, 4])
def normalize(g, x):
    name = "SOFTMAX" if x.dtype == "int16" else g.choice(["SOFTMAX"] * 3 + ["LOG", "L2"])
    if name == "SOFTMAX":
        beta = g.choice([1.0, 1.0, 0.5])
        g.op(name, [x], x, span=1, quant=_fixed(x.dtype, 1 / 256, -128), beta=beta)
    elif name == "LOG":
        g.op("LOG_SOFTMAX", [x], x, span=8, quant=_fixed(x.dtype, 1 / 16, 127))
    elif x.quant:
        g.op("L2_NORMALIZATION", [x], x, span=1, quant=_fixed(x.dtype, 1 / 128, 0))


@maker(2)
def requantize(g, x):
    if x.quant and g.random() < 0.3:
        real = g.op("DEQUANTIZE", [x], x, dtype="float32")
        g.values.remove(real)  # Arithmetic on it would make the integers after it inexact.
        g.op("QUANTIZE", [real], x, span=x.span, dtype=g.choice([*BYTES, "int16"]))
    elif x.quant:
        kinds = {"uint8": BYTES, "int8": (*BYTES, "int16"), "int16": ("int8", "int16")}
        g.op("QUANTIZE", [x], x, span=x.span, dtype=g.choice(kinds[x.dtype]))


@maker(4)
def reduction(g, x):
    name, keeps = g.choice(["MEAN", "MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"]), g.random() < 0.7
    axes = g.sample(range(len(x.shape)), g.randint(1, min(len(x.shape), 3)))
    axes = [1, 2] if len(x.shape) == 4 and g.random() < 0.4 else axes
    shape = [1 if at in axes else n for at, n in enumerate(x.shape) if keeps or at not in axes]
    count = math.prod(x.shape) // math.prod(shape)
    span = {"MEAN": g.choice([None, x.span / 2]), "SUM": x.span * count**0.5}.get(name)
    g.op(name, [x, axes], x, shape, span=span, keep_dims=keeps)


@maker()
def ranking(g, x):
    axis = g.axis(x)
    if x.dtype in BYTES and g.random() < 0.5:
        shape = x.shape[:axis] + x.shape[axis + 1 :]
        g.op(g.choice(["ARG_MAX", "ARG_MIN"]), [x, axis], x, shape, dtype="int32")
    elif x.dtype in BYTES:
        shape = (*x.shape[:-1], g.randint(1, min(x.shape[-1], 5)))
        best = x._replace(index=g.m.tensor(shape, x.dtype, **x.quant), shape=shape)
        places = Value(g.m.tensor(shape, "int32"), shape, "int32", {}, 0)
        g.node("TOPK_V2", [x, shape[-1]], [best, places])


@maker(3, rank=[4])
def resize(g, x):
    sizes = [g.choice([2 * size, 2 * size, g.randint(1, 40)]) for size in x.shape[1:3]]
    if fits(shape := (x.shape[0], *sizes, x.shape[3])):
        options = g.choice([{}, {"align_corners": True}, {"half_pixel_centers": True}])
        name = g.choice(["RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"])
        g.op(name, [x, sizes], x, shape, **options)


@maker(4)
def pad(g, x):
    name = g.choice(["PAD", "PAD", "PAD", "MIRROR_PAD", "PADV2"])
    axes = [1, 2] if len(x.shape) == 4 and g.random() < 0.6 else range(len(x.shape))
    most = [min(n - 1, 3) if name == "MIRROR_PAD" else 2 for n in x.shape]
    amounts = [[g.randint(0, n) if at in axes else 0 for _ in "ab"] for at, n in enumerate(most)]
    shape = [size + sum(pair) for size, pair in zip(x.shape, amounts, strict=True)]
    if fits(shape):
        fill = [g.constant((1,), x.dtype, x.quant)] if name == "PADV2" else []
        options = {"mode": g.choice(["REFLECT", "SYMMETRIC"])} if name == "MIRROR_PAD" else {}
        padded = g.op(name, [x, amounts, *fill], x, shape, **options)
        if len(shape) == 4 and g.random() < 0.6:
            g.choice([convolution, depthwise, pool])(g, padded)


@maker(4)
def join(g, x):
    axis = g.choice([len(x.shape) - 1, g.axis(x)])
    sizes = [g.choice([x.shape[axis], g.randint(1, 9)]) for _ in range(g.randint(1, 3))]
    if fits(shape := changed(x.shape, axis, x.shape[axis] + sum(sizes))):
        quant = None if x.dtype == "uint8" and g.random() < 0.5 else x.quant
        parts = [x, *(g.partner(x, changed(x.shape, axis, size), quant) for size in sizes)]
        g.op("CONCATENATION", g.sample(parts, len(parts)), x, shape, axis=axis)


@maker(3)
def split(g, x):
    axis = g.axis(x)
    if (size := x.shape[axis]) > 1:
        cuts = [0, *sorted(g.sample(range(1, size), g.randint(1, min(size - 1, 2)))), size]
        sizes = np.diff(cuts).tolist()
        shapes = [changed(x.shape, axis, part) for part in sizes]
        name, inputs = ("SPLIT", [axis, x]) if len({*sizes}) == 1 else ("SPLIT_V", [x, sizes, axis])
        parts = g.several(name, inputs, x, shapes)
        if g.random() < 0.3:
            g.op("CONCATENATION", parts[::-1], x, axis=axis)


@maker()
def stack(g, x):
    axis = g.axis(x)
    if x.shape[axis] <= 3 and len(x.shape) > 1:
        shapes = [x.shape[:axis] + x.shape[axis + 1 :]] * x.shape[axis]
        g.several("UNPACK", [x], x, shapes, axis=axis)
    elif len(x.shape) < 5 and fits(shape := (*x.shape[:axis], 2, *x.shape[axis:])):
        g.op("PACK", [x, g.partner(x, x.shape, x.quant)], x, shape, axis=axis)


@maker(3)
def cut(g, x):
    starts = [g.choice([0, g.randrange(size)]) for size in x.shape]
    stops = [g.choice([n, g.randint(at + 1, n)]) for at, n in zip(starts, x.shape, strict=True)]
    if g.random() < 0.5:
        shape = np.subtract(stops, starts).tolist()
        g.op("SLICE", [x, starts, shape], x, shape)
        return
    steps = [g.choice([1, 1, 2, 3, -1, -2]) for _ in x.shape]
    runs = [
        (start, stop, step) if step > 0 else (stop - 1 - size, start - 1 - size, step)
        for start, stop, step, size in zip(starts, stops, steps, x.shape, strict=True)
    ]
    g.op("STRIDED_SLICE", [x, *zip(*runs, strict=True)], x, [len(range(*run)) for run in runs])


@maker(4)
def reshape(g, x):
    shape, left = [], math.prod(x.shape)
    for _ in range(g.choice([1, 2, 3, 3, 3, 4])):
        shape.append(g.choice([n for n in range(1, 100) if left % n == 0]))
        left //= shape[-1]
    shape = g.choice([(left, *shape), (*shape, left), (1, math.prod(x.shape[:-1]), 1, x.shape[-1])])
    g.op("RESHAPE", [x, shape], x, shape)


@maker(3)
def transpose(g, x):
    order = g.sample(range(len(x.shape)), len(x.shape))
    g.op("TRANSPOSE", [x, order], x, [x.shape[axis] for axis in order])


@maker(3)
def pick(g, x):
    axis, name = g.axis(x), g.choice(["GATHER", "TILE", "REVERSE_V2"])
    places = [g.randrange(x.shape[axis]) for _ in range(g.randint(1, 9))]
    if name == "REVERSE_V2":
        g.op(name, [x, [axis]], x)
    elif name == "GATHER" and fits(shape := changed(x.shape, axis, len(places))):
        g.op(name, [x, places], x, shape, axis=axis)
    elif x.dtype != "int16" and fits(shape := changed(x.shape, axis, 2 * x.shape[axis])):
        g.op("TILE", [x, changed((1,) * len(shape), axis, 2)], x, shape)


@maker(3, rank=[4])
def blocks(g, x):
    (n, h, w, c), block = x.shape, g.choice([2, 2, 3])
    area, ends = block * block, [[0, -h % block], [-w % block, 0]]
    if x.dtype == "int16":
        return
    if c % area == 0 and g.random() < 0.6:
        g.op("DEPTH_TO_SPACE", [x], x, (n, h * block, w * block, c // area), block_size=block)
    elif h % block == w % block == 0:
        g.op("SPACE_TO_DEPTH", [x], x, (n, h // block, w // block, c * area), block_size=block)
    elif fits(shape := (n * area, -(-h // block), -(-w // block), c), 9):
        y = g.op("SPACE_TO_BATCH_ND", [x, [block, block], ends], x, shape)
        inputs = [y, *_weights(g, y, (1, 3, 3, c), 3, 9)]
        y = g.op("DEPTHWISE_CONV_2D", inputs, y, span=y.span, depth_multiplier=1)
        g.op("BATCH_TO_SPACE_ND", [y, [block, block], ends], y, x.shape)


@maker()
def unit_axis(g, x):
    axis = g.axis(x)
    if x.shape[axis] == 1:
        g.op("SQUEEZE", [x], x, x.shape[:axis] + x.shape[axis + 1 :], squeeze_dims=(axis,))
    elif len(x.shape) < 5:
        g.op("EXPAND_DIMS", [x, axis], x, (*x.shape[:axis], 1, *x.shape[axis:]))


@maker(2, rank=[1, 2, 3, 4])
def of_positive(g, x):
    """LiteRT refuses roots and quotients of some values, so a MAXIMUM keeps them above 0."""
    least = round(x.quant["zero_point"] + 3) if x.quant else 0.25
    floor = x._replace(index=g.m.constant([least], x.dtype, **x.quant))
    names = {"uint8": ["DIV"], "float32": ["DIV", "LOG", "SQRT", "RSQRT", "POW"]}
    name = g.choice(names.get(x.dtype, ["DIV", "LOG", "SQRT", "RSQRT"]))
    positive = g.op("MAXIMUM", [x, floor], x)
    inputs = {"DIV": [g.partner(x, x.shape), positive], "POW": [positive, [1.5]]}
    g.op(name, inputs.get(name, [positive]), x, span=4)


@maker(3)
def floats_only(g, x):
    name = g.choice(["SIN", "COS", "ADD_N", "CUMSUM", "LOCAL_RESPONSE_NORMALIZATION", "CONV_3D"])
    if x.quant:
        return
    if name in ("SIN", "COS"):
        g.op(name, [x], x)
    elif name == "ADD_N":
        g.op(name, [x, g.partner(x, x.shape), g.partner(x, x.shape)], x)
    elif name == "CUMSUM":
        g.op(name, [x, g.axis(x)], x, exclusive=g.random() < 0.5, reverse=g.random() < 0.5)
    elif name != "CONV_3D" and len(x.shape) == 4:
        # The reference kernel leaves out a window's last channel, unless the window spans them all.
        g.op(name, [x], x, radius=x.shape[3] + g.randint(0, 5), bias=1.0, alpha=0.1, beta=0.75)
    elif len(x.shape) == 4 and fits(shape := (1, *x.shape[:3], depth(g)), terms := 12 * x.shape[3]):
        volume = g.op("EXPAND_DIMS", [x, 0], x, (1, *x.shape))
        g.op(name, [volume, *_weights(g, x, (2, 2, 3, x.shape[3], shape[4]), 4, terms)], x, shape)


@maker(2, rank=[2, 3, 4])
def by_computed_indices(g, x):
    if x.dtype not in BYTES:
        return
    axis, name = g.axis(x), g.choice(["GATHER", "GATHER_ND", "ONE_HOT", "CAST"])
    axis = 0 if name == "GATHER_ND" else axis
    rest = x.shape[:axis] + x.shape[axis + 1 :]
    shape = {
        "GATHER": (*x.shape[:axis], *rest, *x.shape[axis + 1 :]),
        "GATHER_ND": (*rest, *x.shape[1:]),
        "ONE_HOT": (*rest, x.shape[axis]),
        "CAST": rest,
    }[name]
    if len(shape) > 5 or not fits(shape):
        return
    places = g.op("ARG_MAX", [x, axis], x, rest, dtype="int32")
    if name == "GATHER":
        g.op(name, [x, places], x, shape, axis=axis)
    elif name == "GATHER_ND":
        g.op(name, [x, g.op("RESHAPE", [places, (*rest, 1)], places, (*rest, 1))], x, shape)
    elif name == "ONE_HOT":
        on, off = (g.constant((), x.dtype, x.quant) for _ in "10")
        g.op(name, [places, shape[-1], on, off], x, shape, axis=-1)
    else:
        g.op(name, [g.op("MUL", [places, places], places)], places, dtype="int64")
