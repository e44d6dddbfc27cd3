"""Describes broadcast operands to `native/broadcast.h`, which hands kernels plain runs of each."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from qcompiler.ops.common import require
from qcompiler.qhpi import AnyLayout, Array, Layout, Shape, Tensor, chunked_layout

_RANK = 6
_RUN = 2048
"""The most elements that a kernel is handed at once."""

# For each: the bytes of an element, then those from a row of a block to the next, from a pair of
# columns to the next, between the two columns of a pair, and from a channel to the next.
BLOCKS = {
    Layout.CROUTON_8: (1, 256, 64, 32, 1),
    Layout.WIDE_CROUTON_8: (1, 2048, 64, 32, 1),
    Layout.CROUTON_16: (2, 256, 128, 2, 4),
}
WIDENING = (Layout.CROUTON_8, Layout.CROUTON_16)
NARROWING = WIDENING[::-1]
"""The layouts of an operand and a result whose blocks differ, which this walk cannot pair."""


class _Walked(NamedTuple):
    shape: Shape
    size: int
    layout: AnyLayout | None
    """None if it is flat."""


def walk_fields(result: Tensor, operands: Sequence[Tensor]) -> list[int | Array]:
    """Return the fields of a `struct walk`, but for the places of unused operands."""
    tensors = (result, *operands)
    plan = _plan(*(_Walked(t.shape, t.type.size, None if t.is_flat else t.layout) for t in tensors))
    return [plan, *(t.address if t.is_flat else t.block_addresses for t in tensors)]


@lru_cache(maxsize=1024)
def _plan(result: _Walked, *operands: _Walked) -> Array:
    """Return a `struct plan`."""
    for shape, size, layout in (result, *operands):
        require(
            len(shape) == len(result.shape) <= _RANK
            and all(0 < own in (1, full) for own, full in zip(shape, result.shape, strict=True)),
            f"{shape} does not broadcast to {result.shape}",
        )
        if layout or result.layout:
            block = BLOCKS.get(result.layout) if isinstance(result.layout, Layout) else None
            suits = block and block[0] == size and layout in (None, result.layout)
            require(suits and len(shape) == 4, "a layout does not suit its operand")
    head, routes = _blocks(result, operands) if result.layout else _runs(result, operands)
    return np.array([*head, len(operands), *(field for route in routes for field in route)])


def _strides(shape: Shape, unit: int) -> list[int]:
    """Return row-major strides, with 0 for a dimension that broadcasts."""
    return [unit * math.prod(shape[dim + 1 :]) * (size > 1) for dim, size in enumerate(shape)]


def _filled(values: Sequence[int], filler: int) -> list[int]:
    return [*[filler] * (_RANK - len(values)), *values]


def _runs(result: _Walked, operands: Sequence[_Walked]) -> tuple[list[int], list[list[int]]]:
    # Neighbouring dimensions merge where each operand either has both or broadcasts both.
    merged: list[list[int]] = []
    for sizes in zip(result.shape, *(operand.shape for operand in operands), strict=True):
        if merged and [size > 1 for size in sizes] == [size > 1 for size in merged[-1]]:
            merged[-1] = [a * b for a, b in zip(merged[-1], sizes, strict=True)]
        elif sizes[0] > 1:
            merged.append(list(sizes))
    shape, *shapes = (tuple(sizes[at] for sizes in merged) for at in range(1 + len(operands)))
    routes, repeat = [], 1
    for own, (_, size, _) in zip((shape, *shapes), (result, *operands), strict=True):
        first = next((dim for dim, length in enumerate(own) if length > 1), len(own))
        period = math.prod(shape[first:])
        routes.append([own != shape, 0, size, period, *_filled(_strides(own, size), 0), 0, 0, 0, 0])
        if math.lcm(repeat, period) <= _RUN:
            repeat = math.lcm(repeat, period)
    # Runs of whole periods see the same values of a short operand, which is then gathered once.
    repeat = math.lcm(repeat, 32) if math.lcm(repeat, 32) <= _RUN else repeat
    run = _RUN // repeat * repeat
    return [-(-math.prod(shape) // run), run, 0, 0, 0, *_filled(shape, 1)], routes


def _blocks(result: _Walked, operands: Sequence[_Walked]) -> tuple[list[int], list[list[int]]]:
    assert isinstance(result.layout, Layout)
    blocks, (size, *inner) = chunked_layout(result.layout), BLOCKS[result.layout]
    routes = []
    for shape, _, layout in (result, *operands):
        if layout:
            outer = _strides(blocks.grid(shape), 1)
            within = [
                step * (shape[dim] > 1) for step, dim in zip(inner, (1, 2, 2, 3), strict=True)
            ]
        else:
            strides = _strides(shape, size)
            outer = [step * length for step, length in zip(strides, blocks.chunk, strict=True)]
            within = [strides[1], 2 * strides[2], *strides[2:]]
        is_gathered = not layout or shape[1:] != result.shape[1:]
        routes.append([is_gathered, bool(layout), size, 0, *_filled(outer, 0), *within])
    # The walk stays on one gathered block for as long as it can.
    by_channel = any(shape[1:3] == (1, 1) and shape[3] > 1 for shape, _, _ in operands)
    count = math.prod(blocks.grid(result.shape))
    return [count, 0, *blocks.chunk[1:3], by_channel, *_filled(result.shape, 1)], routes
