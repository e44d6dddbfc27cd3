"""Padding, and the moves between space and batch that include it."""

import math

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from qcompiler.passes.lowering.operands import FILLED_INPUTS, check, same_type, sizes
from qcompiler.passes.lowering.route import Amounts, Route, mover
from qcompiler.passes.lowering.rules import at, constant, rank_at_most
from qcompiler.qhpi import Array, Shape
from qcompiler.tflite.records import DTYPES, Node


def amounts_at(node: Node, position: int, rank: int) -> Amounts:
    numbers = sizes(node, position, 2 * rank)
    return list(zip(numbers[::2], numbers[1::2], strict=True))


def _stored(node: Node, value: ArrayLike) -> Array:
    return np.asarray(value).reshape(()).astype(DTYPES.get(node.input(0).type))


def _pad(node: Node, source: Route) -> Route:
    fill, value = node.optional_input(2), np.array(node.output.zero_point)
    if fill is not None:
        check(node, math.prod(fill.shape) == 1, f"{fill} has the shape {fill.shape}, not one value")
        value = value if fill.data is None else fill.data
    return source.pad(amounts_at(node, 1, len(source.shape)), _stored(node, value))


def _mirror_pad(node: Node, source: Route) -> Route:
    amounts, repeats_edge = (
        amounts_at(node, 1, len(source.shape)),
        node.options["mode"] != "REFLECT",
    )
    for pair, size in zip(amounts, source.shape, strict=True):
        fits = max(pair) <= max(size - (not repeats_edge), 0)
        check(node, fits, f"a dimension of {size} is too short to mirror by {max(pair)}")
    return source.mirror(amounts, repeats_edge)


def _blocks(node: Node, source: Route) -> tuple[Shape, Amounts]:
    """Return the block and the amounts. A tensor with one spatial dimension gets a width of 1."""
    spatial = len(source.shape) - 2
    check(node, spatial in (1, 2), f"the shape {source.shape} has neither 3 nor 4 dimensions")
    block = sizes(node, 1, spatial)
    check(node, min(block) > 0, f"the block {block} is empty")
    return (*block, 1)[:2], [*amounts_at(node, 2, spatial), (0, 0)][:2]


def _as_picture(source: Route) -> Route:
    return source if source.shape[3:] else source.reshape((*source.shape[:2], 1, source.shape[2]))


def _like(source: Route, picture: Route) -> Route:
    return picture if source.shape[3:] else picture.reshape((*picture.shape[:2], picture.shape[3]))


def _space_to_batch(node: Node, source: Route) -> Route:
    (high, wide), amounts = _blocks(node, source)
    zero = _stored(node, node.output.zero_point)
    padded = _as_picture(source).pad([(0, 0), *amounts, (0, 0)], zero)
    batch, height, width, depth = padded.shape
    problem = f"the block {(high, wide)} does not divide the padded size {(height, width)}"
    check(node, not (height % high or width % wide), problem)
    rows, columns = height // high, width // wide
    split = padded.reshape((batch, rows, high, columns, wide, depth)).transpose((2, 4, 0, 1, 3, 5))
    return _like(source, split.reshape((high * wide * batch, rows, columns, depth)))


def _batch_to_space(node: Node, source: Route) -> Route:
    (high, wide), crops = _blocks(node, source)
    batch, rows, columns, depth = _as_picture(source).shape
    batch, rest = divmod(batch, high * wide)
    check(node, not rest, f"the block {(high, wide)} does not divide the batch of {source.shape}")
    split = source.reshape((high, wide, batch, rows, columns, depth)).transpose((2, 3, 0, 4, 1, 5))
    whole = split.reshape((batch, rows * high, columns * wide, depth))
    pairs = zip([(0, 0), *crops, (0, 0)], whole.shape, strict=True)
    ranges = [range(before, size - after) for (before, after), size in pairs]
    check(node, all(r.start <= r.stop for r in ranges), f"the crops {crops} exceed {whole.shape}")
    return _like(source, whole.take(ranges))


_PAD = mover(
    "PAD",
    _pad,
    constant("fill value", 2),
    same_type(at(2)),
    FILLED_INPUTS,
    rank_at_most(5),
    constants=("paddings", [1]),
)

LOWERINGS = [
    _PAD,
    replace(_PAD, op="PADV2"),
    mover("MIRROR_PAD", _mirror_pad, rank_at_most(5), constants=("paddings", [1])),
    mover(
        "SPACE_TO_BATCH_ND",
        _space_to_batch,
        FILLED_INPUTS,
        constants=("block and paddings", [1, 2]),
    ),
    mover("BATCH_TO_SPACE_ND", _batch_to_space, constants=("block and crops", [1, 2])),
]
