"""Seeded random single ops, over types, ranks and options."""

from collections.abc import Iterable

from tests.support.models import ModelBuilder
from tests.support.single_ops import arithmetic, layers, movement  # noqa: F401 (They fill MAKERS.)
from tests.support.single_ops.draw import MAKERS, Draw

# Layers have the most forms, and do most of a model's work.
_LAYERS = ["CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL"]
OPS = [*sorted(MAKERS), *_LAYERS * 3]


def side_by_side(seeds: Iterable[int], ops: list[str] = OPS) -> bytes:
    """Return a model with one node for each seed. No two nodes share a tensor."""
    model = ModelBuilder()
    for seed in seeds:
        draw = Draw(seed, model)
        op = draw.choice(ops)
        MAKERS[op](draw, op)
    return model.build()
