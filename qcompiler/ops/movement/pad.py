"""Padding with a constant.

`q::QNN_Pad` takes (x, parameter (before0, after0, before1, after1, ...), fill), where `fill` is a
constant of one element that holds the stored value.
"""

from collections.abc import Sequence

from qcompiler.ops.common import require
from qcompiler.ops.movement.index_map import IndexMap
from qcompiler.ops.movement.moves import Move, kernels_in_each_layout
from qcompiler.ops.movement.rearrange import rearranged
from qcompiler.qhpi import Op, OpInfo, OpRef, Shape, Tensor


def _build_tile(op: Op, start: Shape, extent: Shape) -> Op | OpRef:
    source, amounts, fill = op.inputs
    corner, reach, own = [], [], list[int]()
    for at, size, before, limit in zip(
        start, extent, amounts.parameter[::2], source.shape, strict=True
    ):
        low, high = max(at - before, 0), min(at + size - before, limit)
        if high <= low:
            return rearranged(op, fill, IndexMap.repeat(len(fill.shape), extent), op.outputs[0])
        corner.append(low)
        reach.append(high - low)
        own += (low + before - at, at + size - before - high)
    inputs = [source.slice(tuple(corner), tuple(reach)), op.create_parameter(*own), fill]
    return op.create(op.name, inputs, [op.outputs[0].with_shape(extent)])


def _moves(output: Tensor, inputs: Sequence[Tensor]) -> list[Move]:
    """Return the move of the input, and one of the fill to each side of it."""
    source, amounts, fill = inputs
    rank, before = len(source.shape), amounts.parameter[::2]
    require(len(before) == len(output.shape) == rank, "a pad needs two amounts a dimension")
    moves = [Move(source, IndexMap.box((0,) * rank, source.shape), before)]
    for dim, size in enumerate(output.shape):
        for low, high in ((0, before[dim]), (before[dim] + source.shape[dim], size)):
            if low < high:
                extent = (*source.shape[:dim], high - low, *output.shape[dim + 1 :])
                start = (*before[:dim], low, *[0] * (rank - 1 - dim))
                moves.append(Move(fill, IndexMap.repeat(len(fill.shape), extent), start))
    return moves


OPS = [
    OpInfo(
        "QNN_Pad",
        kernels_in_each_layout("pad", _moves, 2),
        inputs="x, padding, fill",
        build_tile=_build_tile,
    )
]
