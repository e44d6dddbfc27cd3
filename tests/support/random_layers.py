"""More makers of `random_graphs`: the ops of language models, and of today's exporters."""

import numpy as np

from tests.support.lstm import add_lstm
from tests.support.narrow import narrow_constant
from tests.support.norms import norm_composite
from tests.support.random_graphs import BYTES, Value, changed, depth, fits
from tests.support.random_ops import maker


def _computed_integers(g, values, dtype="int32"):
    """Return a value that the compiler cannot fold: these numbers, plus 0 times an input."""
    shape = np.shape(values)
    zeros = g.op("MUL", [x := g.input(shape, "int32"), np.zeros(shape, np.int32)], x)
    numbers = g.op("ADD", [zeros, np.asarray(values, np.int32)], x)
    return numbers if dtype == "int32" else g.op("CAST", [numbers], x, dtype=dtype)


@maker(2)
def norm(g, x):
    if x.quant or x.shape[-1] < 3:
        return
    name = g.choice(["rms_norm", "l2_norm", "group_norm", "group_norm"])
    divisors = [n for n in (1, 2, 3, 4, 8, 32) if x.shape[-1] % n == 0 and x.shape[-1] > 2 * n]
    groups = g.choice([None, *divisors]) if name == "group_norm" and x.shape[1:] else None
    epsilon = g.choice([1e-2, 1e-3])  # Enough that a row of equal values is not all rounding.
    y = norm_composite(g.m, name, x.index, x.shape, groups=groups, epsilon=epsilon)
    g.added(name, [x.index], [x._replace(index=y, span=3)])


@maker(2, rank=[2, 3, 4])
def embedding(g, x):
    places = _computed_integers(g, g.arrays.integers(0, x.shape[0], g.randint(1, 9)))
    if not x.quant and g.random() < 0.6:
        dtype, shape = g.choice(["int8", "int4"]), (x.shape[0], 2 * depth(g))
        scales = g.arrays.uniform(0.1, 0.3, g.choice([1, shape[0]]))
        index = g.m.constant(g.arrays.integers(-7, 8, shape), dtype, scale=scales)
        table = Value(index, shape, dtype, {}, 2)
    else:
        table = g.choice([x, g.constant(x.shape, x.dtype, x.quant)])
    if fits(shape := changed(table.shape, 0, places.shape[0])):
        g.op("EMBEDDING_LOOKUP", [places, table], x, shape)


@maker(2)
def update(g, x):
    box = tuple(g.choice([size, 1, g.randint(1, size)]) for size in x.shape)
    start = [g.randint(-1, size) for size in x.shape]
    if g.random() < 0.8:
        start = _computed_integers(g, start, g.choice(["int32", "int64"]))
    g.op("DYNAMIC_UPDATE_SLICE", [x, g.partner(x, box, x.quant), start], x)


@maker(rank=[1, 2, 3, 4])
def broadcast(g, x):
    shape = [size if size > 1 else g.randint(1, 4) for size in (1, *x.shape)][g.randint(0, 1) :]
    if fits(shape):
        g.op("BROADCAST_TO", [x, shape], x, shape)


@maker(2, rank=[1, 2, 3, 4])
def any_or_all(g, x):
    if x.dtype in BYTES:
        name, test = g.choice([("REDUCE_ANY", "EQUAL"), ("REDUCE_ALL", "NOT_EQUAL")])
        flags = g.op(test, [x, g.constant((1,), x.dtype, x.quant)], x, dtype="bool")
        axes = g.sample(range(len(x.shape)), g.randint(1, min(len(x.shape), 2)))
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        flags = g.op(name, [flags, axes], flags, shape, keep_dims=True)
        g.op("SELECT_V2", [flags, x, g.partner(x, x.shape, x.quant)], x)


@maker(3, rank=[1, 2, 3, 4])
def steps(g, x):
    """These jump, so they get numbers that fp16 holds exactly."""
    if x.dtype not in BYTES:
        return
    name = g.choice(["ROUND", "SIGN", "FLOOR_DIV", "FLOOR_MOD"])
    dtype = "float32" if name == "ROUND" else g.choice(["float32", "int32"])
    y = g.op("CAST", [x], x, dtype=dtype)
    if dtype == "float32":
        y = g.op("MUL", [y, 0.25], y, span=64)
    divisors = g.arrays.choice([-7, -2, 3, 5], x.shape[-1:]).astype(dtype)
    g.op(name, [y, divisors] if name.startswith("FLOOR") else [y], y)


@maker(rank=[2, 3, 4])
def gather_points(g, x):
    terms, count = g.randint(1, len(x.shape)), g.randint(1, 9)
    if fits(shape := (count, *x.shape[terms:])):
        places = _computed_integers(g, g.arrays.integers(0, x.shape[:terms], (count, terms)))
        g.op("GATHER_ND", [x, places], x, shape)


@maker(3)
def weight_only(g, x):
    shape = (*x.shape[:-1], depth(g))
    if x.dtype == "float32" and fits(shape, x.shape[-1]):
        size, seed = (shape[-1], x.shape[-1]), g.randint(0, 99)
        narrow, _ = narrow_constant(
            g.m, size, g.choice([4, 8]), zero_points=g.random() < 0.3, seed=seed
        )
        weights = Value(g.m.op("DEQUANTIZE", [narrow], g.m.tensor(size)), size, x.dtype, {}, 1)
        g.op("FULLY_CONNECTED", [x, weights], x, shape, span=x.span, keep_num_dims=True)


@maker(rank=[2, 3])
def product_by_channel(g, x):
    size = (x.shape[-1], depth(g) + 1)
    if x.dtype in ("int8", "int16") and fits(shape := (*x.shape[:-1], size[1]), size[0]):
        weights = Value(narrow_constant(g.m, size, 8, axis=1)[0], size, "int8", {}, 1)
        g.op("BATCH_MATMUL", [x, weights], x, shape, span=x.span)
        g.values.pop()  # LiteRT has no integers for it, so nothing exact can follow.


@maker(rank=[2, 3])
def lstm(g, x):
    if x.dtype == "int8" or (x.dtype == "float32" and x.shape[1] < 10 and x.span < 5):
        cells, flags = g.choice([4, 16, 33]), ("coupled", "peephole", "norm")[: 2 + bool(x.quant)]
        details = {flag: g.random() < 0.3 for flag in flags}
        y, quant = add_lstm(g.m, x.index, x.shape, x.dtype, cells=cells, cell_clip=3, **details)
        g.added("LSTM", [x.index], [Value(y, (*x.shape[:-1], cells), x.dtype, quant, 1)])
