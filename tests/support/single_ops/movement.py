"""Ops that move data."""

import math

import numpy as np

from tests.support.single_ops.draw import ANY, makes


class _Data:
    """Makes tensors of one kind and, mostly, one scale."""

    def __init__(self, d):
        self.d, self.kind = d, d.choice(ANY)
        self.scales = d.scales(self.kind)

    def input(self, shape, constant=0.03):
        return self.d.operand(shape, self.kind, self.scales, constant)

    def result(self, shape):
        return self.d.result(shape, self.kind, self.d.mostly(self.scales, self.kind))


def _changed(shape, axis, *sizes):
    return [*shape[:axis], *sizes, *shape[axis + 1 :]]


def _indices(d, shape, constant=0.4):
    kind = d.choice(["int32"] * 4 + ["int64"])
    return d.m.constant(np.zeros(shape), kind) if d.chance(constant) else d.input(shape, kind)


@makes("RESHAPE")
def reshape(d, op):
    x, shape = _Data(d), d.shape()
    cut = d.randint(0, len(shape))
    other = [*shape[:cut], *[1] * d.randint(0, 1), math.prod(shape[cut:])]
    shape, other = d.sample([shape, other], 2)
    d.m.op(op, [x.input(shape), d.parameter(other, wide=0)], x.result(other))


@makes("SQUEEZE EXPAND_DIMS")
def unit_axis(d, op):
    x, shape = _Data(d), d.shape(most=4)
    if op == "SQUEEZE":
        d.m.op(op, [x.input([1, *shape])], x.result(shape), squeeze_dims=(0,))
    else:
        d.m.op(op, [x.input(shape), d.parameter(0)], x.result([1, *shape]))


@makes("TRANSPOSE")
def transpose(d, op):
    x, shape = _Data(d), d.shape(least=1)
    order = d.sample(range(len(shape)), len(shape))
    d.m.op(op, [x.input(shape), d.parameter(order, wide=0)], x.result([shape[a] for a in order]))


@makes("CONCATENATION")
def concatenate(d, op):
    x, shape = _Data(d), d.shape(least=1)
    (axis, spelled), sizes = d.axis(shape), [d.size() for _ in range(d.choice([1, 2, 2, 3, 5]))]
    parts = [x.input(_changed(shape, axis, size), 0.2) for size in sizes]
    options = d.activation() if d.chance(0.2) else {}
    d.m.op(op, parts, x.result(_changed(shape, axis, sum(sizes))), axis=spelled, **options)


@makes("PACK UNPACK")
def stack(d, op):
    x, shape = _Data(d), d.shape(least=1)
    axis, spelled = d.axis(shape)
    shape[axis] = count = d.randint(1, 4)
    part = _changed(shape, axis)
    if op == "PACK":
        d.m.op(op, [x.input(part, 0.2) for _ in range(count)], x.result(shape), axis=spelled)
    else:
        d.m.op(op, [x.input(shape)], [x.result(part) for _ in range(count)], axis=spelled)


@makes("SPLIT SPLIT_V")
def split(d, op):
    x, shape, count = _Data(d), d.shape(least=1), d.choice([1, 2, 2, 3, 4])
    axis, spelled = d.axis(shape)
    sizes = [d.size()] * count if op == "SPLIT" else [d.size() for _ in range(count)]
    source, where = x.input(_changed(shape, axis, sum(sizes))), d.parameter(spelled, wide=0)
    given = [-1, *sizes[1:]] if d.chance(0.2) else sizes
    inputs = [where, source] if op == "SPLIT" else [source, d.parameter(given), where]
    d.m.op(op, inputs, [x.result(_changed(shape, axis, size)) for size in sizes])


@makes("SLICE")
def slice_(d, op):
    x, shape = _Data(d), d.shape(least=1)
    starts = [d.choice([0, d.randrange(size)]) for size in shape]
    sizes = [d.choice([-1, d.randint(1, n - at)]) for at, n in zip(starts, shape, strict=True)]
    left = [n - at if size < 0 else size for at, size, n in zip(starts, sizes, shape, strict=True)]
    wide = d.chance(0.08)
    inputs = [x.input(shape), d.parameter(starts, wide), d.parameter(sizes, wide)]
    d.m.op(op, inputs, x.result(left))


@makes("STRIDED_SLICE")
def strided_slice(d, op):
    x, shape = _Data(d), d.shape(least=1, most=5)
    masks = dict.fromkeys(["begin_mask", "end_mask", "shrink_axis_mask"], 0)
    runs, left = [], []
    for axis, size in enumerate(shape):
        low, step = d.randrange(size), d.choice([1, 1, 1, 1, 1, 2, 3, -1])
        high = d.randint(low + 1, size)
        begin, end = (low, high) if step > 0 else (high - 1, low - 1 - size * (low == 0))
        if d.chance(0.1):
            begin -= size
        if step > 0 and d.chance(0.15):
            end = end - size if end < size else d.choice([size + 3, 2**31 - 1])
        if step == 1 and d.chance(0.15):
            masks["shrink_axis_mask"] |= 1 << axis
            runs.append((begin, begin + 1, 1))
            continue
        ends = [begin, end]
        for side, mask in enumerate(["begin_mask", "end_mask"]):
            if d.chance(0.3):
                masks[mask] |= 1 << axis
                ends[side] = None
        runs.append((ends[0] or 0, ends[1] or 0, step))
        left.append(len(range(size)[ends[0] : ends[1] : step]))
    if d.chance(0.1):
        mask = d.choice(["new_axis_mask", "ellipsis_mask"])
        masks = {name: bits << 1 for name, bits in masks.items()} | {mask: 1}
        runs, left = [(0, 0, 1), *runs], [1, *left] if mask == "new_axis_mask" else left
    inputs = [d.parameter(column, wide=0) for column in zip(*runs, strict=True)]
    d.m.op(op, [x.input(shape), *inputs], x.result(left), **masks)


@makes("PAD PADV2 MIRROR_PAD")
def pad(d, op):
    x, shape = _Data(d), d.shape(least=1)
    most = [min(size - 1, 3) if op == "MIRROR_PAD" else 2 for size in shape]
    amounts = [[d.randint(0, n), d.randint(0, n)] if d.chance(0.6) else [0, 0] for n in most]
    fill = [x.input(d.choice([[], [1]]), constant=0.9)] if op == "PADV2" else []
    options = {"mode": d.choice(["REFLECT", "SYMMETRIC"])} if op == "MIRROR_PAD" else {}
    result = x.result(np.add(shape, np.sum(amounts, axis=1)))
    d.m.op(op, [x.input(shape), d.parameter(amounts), *fill], result, **options)


@makes("TILE BROADCAST_TO")
def repeat(d, op):
    x, shape = _Data(d), d.shape(least=1)
    if op == "TILE":
        times = [d.choice([1, 1, 2, 3]) for _ in shape]
        d.m.op(op, [x.input(shape), d.parameter(times)], x.result(np.multiply(shape, times)))
    else:
        source = [d.choice([size, 1]) for size in shape[d.choice([0, 0, 1]) :]]
        d.m.op(op, [x.input(source), d.parameter(shape)], x.result(shape))


@makes("REVERSE_V2")
def reverse(d, op):
    x, shape = _Data(d), d.shape(least=1)
    axes = [0, 1] if shape[1:] and d.chance(0.2) else [d.axis(shape)[1]]
    d.m.op(op, [x.input(shape), d.parameter(axes, wide=0)], x.result(shape))


@makes("GATHER")
def gather(d, op):
    x, shape, picks = _Data(d), d.shape(least=1, most=5), d.shape(most=3)
    axis, spelled = d.axis(shape)
    batch = int(axis > 0 and d.chance(0.1))
    inputs = [x.input(shape, 0.3), _indices(d, shape[:batch] + picks)]
    d.m.op(op, inputs, x.result(_changed(shape, axis, *picks)), axis=spelled, batch_dims=batch)


@makes("GATHER_ND SCATTER_ND")
def by_coordinates(d, op):
    x, shape, picks = _Data(d), d.shape(least=1, most=5), d.shape(most=3)
    depth = d.randint(1, len(shape))
    indices, slices = _indices(d, [*picks, depth]), picks + shape[depth:]
    if op == "GATHER_ND":
        d.m.op(op, [x.input(shape, 0.2), indices], x.result(slices))
    else:
        d.m.op(op, [indices, x.input(slices), d.parameter(shape, wide=0)], x.result(shape))


@makes("EMBEDDING_LOOKUP")
def embedding(d, op):
    x, shape, count = _Data(d), d.shape(least=2, most=4), d.size()
    indices, result = d.input([count], "int32"), [count, *shape[1:]]
    if d.chance(0.4):
        scales = {"scale": np.linspace(0.01, 0.02, d.choice([1, shape[0]]))}
        table = d.constant(shape, d.choice(["int8", "int8", "int4"]), scales)
        d.m.op(op, [indices, table], d.result(result, d.choice(["float32", "int8", "int16"])))
    else:
        d.m.op(op, [indices, x.input(shape, 0.9)], x.result(result))


@makes("ONE_HOT")
def one_hot(d, op):
    x, shape, depth = _Data(d), d.shape(most=4), d.size()
    axis = d.choice([len(shape), d.randint(0, len(shape))])
    inputs = [_indices(d, shape, 0), d.parameter(depth, wide=0), *(x.input([], 0.95) for _ in "10")]
    result = x.result([*shape[:axis], depth, *shape[axis:]])
    d.m.op(op, inputs, result, axis=-1 if axis == len(shape) else axis)


@makes("DYNAMIC_UPDATE_SLICE")
def update_slice(d, op):
    x, shape = _Data(d), d.shape(least=1, most=5)
    axis = d.choice([min(1, len(shape) - 1), d.randrange(len(shape))])
    update = _changed(shape, axis, d.choice([1, d.randint(1, shape[axis])]))
    d.m.op(op, [x.input(shape), x.input(update), _indices(d, [len(shape)])], x.result(shape))


@makes("DEPTH_TO_SPACE SPACE_TO_DEPTH")
def depth_blocks(d, op):
    x, (n, h, w, c), block = _Data(d), d.shape(4, 4), d.choice([1, 2, 2, 3, 4])
    shapes = [[n, h, w, c * block * block], [n, h * block, w * block, c]]
    source, result = shapes if op == "DEPTH_TO_SPACE" else shapes[::-1]
    d.m.op(op, [x.input(source)], x.result(result), block_size=block)


@makes("BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND")
def batch_blocks(d, op):
    x, (n, *sizes, c) = _Data(d), d.shape(3, 4)
    blocks = [d.randint(1, 3) for _ in sizes]
    ends = [[d.choice([0, d.randrange(block)]), 0] for block in blocks]
    spread = np.multiply(sizes, blocks) - np.sum(ends, axis=1)
    shapes = [[n * math.prod(blocks), *sizes, c], [n, *spread, c]]
    source, result = shapes if op == "BATCH_TO_SPACE_ND" else shapes[::-1]
    inputs = [x.input(source), d.parameter(blocks, wide=0), d.parameter(ends, wide=0)]
    d.m.op(op, inputs, x.result(result))
