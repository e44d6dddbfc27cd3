"""Draws the tensors of one random node, in a model that holds many side by side."""

import random

import numpy as np

from tests.support.models import ModelBuilder

QUANTIZED = ("int8", "uint8", "int16")
USUAL = (*("float32", "int8", "int16") * 3, "uint8", "uint8", "int32", "float16")
ANY = (*USUAL, "int32", "int64", "bool", "bool", "plain int8", "plain uint8", "plain int16")
_ACTIVATIONS = (*["NONE"] * 5, "RELU", "RELU", "RELU6", "RELU_N1_TO_1", "TANH")

MAKERS = {}
"""By op: a function of a Draw and the op's name, which adds one node."""


def makes(ops):
    def register(function):
        MAKERS.update(dict.fromkeys(ops.split(), function))
        return function

    return register


class Draw(random.Random):
    """A kind is a type. The three of QUANTIZED have scales, unless they are called plain."""

    def __init__(self, seed, model: ModelBuilder):
        super().__init__(seed)
        self.m = model
        self.keeps_ranks = False

    def chance(self, share):
        return self.random() < share

    def kind(self, *likely):
        """Mostly a kind that the op is met with, and now and then any."""
        return self.choice(ANY if self.chance(0.15) else likely or USUAL)

    def size(self):
        return self.choice([64, 100, 257] if self.chance(0.03) else [1, 1, 2, 3, 4, 5, 8, 12, 16])

    def shape(self, least=0, most=6):
        ranks = [rank for rank in (0, 1, 2, 2, 3, 3, 4, 4, 4, 5, 5, 6) if least <= rank <= most]
        rank = self.choice(ranks)
        return [self.size() if rank < 5 else self.randint(1, 4) for _ in range(rank)]

    def axis(self, shape):
        """Return an axis, and the same as a file may spell it."""
        axis = self.randrange(len(shape))
        return axis, axis - len(shape) * self.chance(0.3)

    def scales(self, kind):
        if kind not in QUANTIZED:
            return {}
        offset = 0 if kind == "int16" or self.chance(0.3) else self.randint(-128, 127)
        scale = 2 ** self.uniform(-8, -2) / (256 if kind == "int16" else 1)
        return {"scale": scale, "zero_point": offset + 128 * (kind == "uint8")}

    def mostly(self, scales, kind):
        """The scales that converters give such a tensor, and now and then others."""
        return scales if self.chance(0.85) else self.scales(kind)

    def input(self, shape, kind, scales=None):
        return self.m.input(shape, kind.split()[-1], **self._or_new(scales, kind))

    def result(self, shape, kind, scales=None):
        """Now and then it has another width than it should, or a converter's placeholder shape."""
        if kind in QUANTIZED and self.chance(0.03):
            kind, scales = self.choice(QUANTIZED), None
        if self.chance(0.02):
            shape = [1] * len(shape) if self.keeps_ranks or self.chance(0.7) else []
        self.m.graph.outputs.append(
            self.m.tensor(shape, kind.split()[-1], **self._or_new(scales, kind))
        )
        return self.m.graph.outputs[-1]

    def constant(self, shape, kind, scales=None):
        return self.m.constant(np.ones(shape), kind.split()[-1], **self._or_new(scales, kind))

    def operand(self, shape, kind, scales=None, constant=0.3):
        return (self.constant if self.chance(constant) else self.input)(shape, kind, scales)

    def parameter(self, values, wide=0.08):
        """Axes, sizes and the like: mostly an int32 constant."""
        if self.chance(0.05):
            return self.m.input(np.shape(values), "int32")
        return self.m.constant(values, "int64" if self.chance(wide) else "int32")

    def activation(self):
        return {"fused_activation_function": self.choice(_ACTIVATIONS)}

    def _or_new(self, scales, kind):
        return self.scales(kind) if scales is None else scales
