"""Fits the batches of a matrix product to the two dimensions that its kernels have.

No operand is copied to broadcast it. The kernels reuse the right operand themselves, and matrices
that share a left operand are set side by side, as the columns of one.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from qcompiler.ops.movement.index_map import Axis, IndexMap
from qcompiler.ops.movement.rearrange import mapped, repeats
from qcompiler.qhpi import Op, OpRef


class _Batch(NamedTuple):
    """A digit of the result's batch index, and whether each operand varies along it."""

    radix: int
    dim: int
    place: int
    in_left: bool
    in_right: bool


def batched_product(op: Op, multiply: Callable[[OpRef, OpRef], OpRef]) -> OpRef:
    """`multiply` takes (A, B, M, K) and (A or 1, B or 1, K, N)."""
    (left, right, *_), (*outer, rows, columns) = op.inputs, op.outputs[0].shape
    rank, depth = len(left.shape), left.shape[-1]
    batches = [batch for dim in range(rank - 2) for batch in _batches(op, dim) if batch.radix > 1]
    beside = [batch for batch in batches if batch.in_right and not batch.in_left]
    kept = [batch for batch in batches if batch.in_left]
    groups = [b for b in kept if b.dim < rank - 3], [b for b in kept if b.dim == rank - 3]
    if any(len({batch.in_right for batch in group}) > 1 for group in groups):
        groups = [b for b in kept if b.in_right], [b for b in kept if not b.in_right]
    if beside:
        op.note(f"{math.prod(b.radix for b in beside)} matrices were set side by side, as one")

    def axis(digits: Sequence[_Batch], *inner: tuple[int, int, int]) -> Axis:
        return Axis.of(*(digit[:3] for digit in digits), *inner)

    origin = (0,) * rank
    matrix = Axis.of((rows, rank - 2, 1)), Axis.of((depth, rank - 1, 1))
    left = mapped(op, left, IndexMap(origin, (*map(axis, groups), *matrix)))
    own = (axis([batch for batch in group if batch.in_right]) for group in groups)
    matrix = Axis.of((depth, rank - 2, 1)), axis(beside, (columns, rank - 1, 1))
    product = multiply(left, mapped(op, right, IndexMap(origin, (*own, *matrix))))

    steps = dict.fromkeys(batches, (0, 0))
    for dim, group, unit in ((0, groups[0], 1), (1, groups[1], 1), (3, beside, columns)):
        for at, batch in enumerate(group):
            steps[batch] = dim, unit * math.prod(later.radix for later in group[at + 1 :])
    axes = [
        Axis.of(*((batch.radix, *steps[batch]) for batch in batches if batch.dim == dim))
        for dim in range(len(outer))
    ]
    matrix = Axis.of((rows, 2, 1)), Axis.of((columns, 3, 1))
    return mapped(op, product, IndexMap((0,) * 4, (*axes, *matrix)))


def _batches(op: Op, dim: int) -> Iterator[_Batch]:
    """Split a dimension where an operand repeats itself, as the keys of grouped attention do."""
    (left, right, *_), result = op.inputs, op.outputs[0]
    in_left, in_right = left.shape[dim] > 1, right.shape[dim] > 1
    for operand, other in ((right, left), (left, right)):
        digits = repeats(operand, dim)
        # Splitting a dimension reshapes the other operand and the result.
        is_cheaper = 2 * operand.definition.size > other.definition.size + result.size
        if any(is_repeat for _, is_repeat in digits) and (len(digits) == 1 or is_cheaper):
            place = operand.shape[dim]
            for radix, is_repeat in digits:
                place //= radix
                varies = (in_left, not is_repeat) if operand is right else (not is_repeat, in_right)
                yield _Batch(radix, dim, place, *varies)
            return
    yield _Batch(result.shape[dim], dim, 1, in_left, in_right)
