"""Seeded random graphs of the supported ops: odd sizes, broadcasts, forks and several outputs.

Each maker takes the graph and a value of it, and adds a node or a few. One that does not suit the
value returns nothing. Scales follow the values' reach, so that a signal gets through to the end.
"""

import math
import random
from typing import NamedTuple

import numpy as np

from tests.support.models import ModelBuilder

TYPES = ("int8", "int8", "int8", "uint8", "uint8", "int16", "int16", "float32")
BYTES = ("int8", "uint8")
_SIZES = (1, 2, 3, 5, 7, 8, 9, 13, 16, 17, 24, 31, 33)
_DEPTHS = (1, 2, 3, 4, 7, 8, 16, 24, 31, 32, 33, 48, 65, 96)
_MOST_ELEMENTS = 120_000
_MOST_MACS = 4_000_000
_FUSED = ("NONE", "NONE", "NONE", "RELU", "RELU6", "RELU_N1_TO_1")


class Value(NamedTuple):
    index: int
    shape: tuple[int, ...]
    dtype: str
    quant: dict
    span: float
    """About how far its real values reach from 0."""


class RandomGraph(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.m, self.arrays = ModelBuilder(), np.random.default_rng(seed)
        self.values, self.unread, self.ops = [], {}, []

    def quant(self, dtype, span):
        if dtype not in (*BYTES, "int16"):
            return {}
        limits = np.iinfo(dtype)
        middle = (limits.min + limits.max + 1) // 2
        zero = self.choice([middle, middle + self.randint(-60, 60), middle - 9, limits.min])
        slack = self.uniform(0.7, 1.3) if self.random() < 0.9 else 2.0 ** self.randint(-6, 4)
        scale = 2 * min(max(span, 0.2), 50) * slack / (limits.max - limits.min)
        return {"scale": scale, "zero_point": 0 if dtype == "int16" else zero}

    def input(self, shape, dtype, quant=None):
        quant = self.quant(dtype, 3) if quant is None else quant
        return Value(self.m.input(shape, dtype, **quant), shape, dtype, quant, 3 if quant else 1)

    def constant(self, shape, dtype, quant=None):
        quant = self.quant(dtype, 2) if quant is None else quant
        values = self.arrays.uniform(-2, 2, shape)
        if quant:
            values = self.arrays.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape)
        return Value(self.m.constant(values, dtype, **quant), shape, dtype, quant, 2)

    def partner(self, x, shape, quant=None):
        """Return another operand: a fork of the graph if there is one, else a new tensor."""
        known = [v for v in self.values if (v.shape, v.dtype) == (shape, x.dtype)]
        known = [value for value in known if quant in (None, value.quant)]
        if known and self.random() < 0.8:
            return self.choice(known)
        return self.choice([self.input, self.constant])(shape, x.dtype, quant)

    def op(self, name, inputs, like, shape=None, *, span=None, dtype=None, quant=None, **options):
        """Add a node. Its result is quantized `like` a value, unless `span` or `quant` is given."""
        return self.several(name, inputs, like, [shape], span, dtype, quant, **options)[0]

    def several(self, name, inputs, like, shapes, span=None, dtype=None, quant=None, **options):
        dtype = dtype or like.dtype
        if quant is None:
            is_same = span is None and dtype == like.dtype
            quant = like.quant if is_same else self.quant(dtype, span or like.span)
        shapes = [like.shape if shape is None else tuple(shape) for shape in shapes]
        results = [
            Value(self.m.tensor(shape, dtype, **quant), shape, dtype, quant, span or like.span)
            for shape in shapes
        ]
        self.node(name, inputs, results, **options)
        return results

    def node(self, name, inputs, results, **options):
        indices = [v.index if isinstance(v, Value) else self.m.constant(v) for v in inputs]
        self.m.op(name, indices, [result.index for result in results], **options)
        self.added(name, indices, results)

    def added(self, name, indices, results):
        for index in indices:
            self.unread.pop(index, None)
        self.unread.update(dict.fromkeys(result.index for result in results))
        self.values += [v for v in results if v.dtype in TYPES and 1 <= len(v.shape) <= 5]
        self.ops.append(name)

    def axis(self, x):
        return self.randrange(len(x.shape))

    def fused(self):
        return {"fused_activation_function": self.choice(_FUSED)}


def random_graph(seed):
    """Return the bytes of a model, and the names of its ops."""
    from tests.support import random_layers  # noqa: F401 (it adds to MAKERS)
    from tests.support.random_ops import MAKERS

    g = RandomGraph(seed)
    picture = (g.choice([1, 1, 1, 2]), g.choice(_SIZES), g.choice(_SIZES), g.choice(_DEPTHS))
    large = (1, g.randint(40, 90), g.randint(40, 90), g.choice(_DEPTHS[:7]))
    deep = (1, g.choice(_SIZES[:6]), g.choice(_SIZES[:6]), g.randint(100, 1100))
    shape = g.choice([picture] * 6 + [picture[1:], picture[2:], large, large, deep, deep[1:]])
    g.values.append(g.input(shape, g.choice(TYPES)))
    for _ in range(g.randint(1, 9)):
        count = len(g.ops)
        while len(g.ops) == count:
            x = g.values[-1] if g.random() < 0.7 else g.choice(g.values)
            g.choice(MAKERS)(g, x)
    inner = [v.index for v in g.values[1:] if g.random() < 0.15]
    return g.m.build(list(dict.fromkeys([*g.unread, *inner]))), g.ops


def fits(shape, terms=1):
    """Tell whether a result has elements, and is small enough for the reference to be quick."""
    count = math.prod(shape)
    return min(shape, default=1) > 0 and count <= _MOST_ELEMENTS and count * terms <= _MOST_MACS


def depth(g):
    return g.choice(_DEPTHS)


def changed(shape, axis, size):
    return (*shape[:axis], size, *shape[axis + 1 :])
