"""The geometry of a window that slides over dimensions 1, 2, ... of a channels-last tensor.

It travels as one parameter: (kernel, stride, dilation, before) for each of those dimensions.
Tap `k` of result `i` reads position `i * stride + k * dilation - before`. Whatever lies outside
the input is padding, so the result's shape says how much of it trails.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from qcompiler.ops.common import require
from qcompiler.qhpi import Array, Op, OpRef, Shape

PAD = "q::QNN_Pad"


class Axis(NamedTuple):
    """A window along one dimension."""

    kernel: int
    stride: int = 1
    dilation: int = 1
    before: int = 0

    def reach(self, count: int) -> int:
        """Return how many positions `count` results span, padding included."""
        return (count - 1) * self.stride + (self.kernel - 1) * self.dilation + 1

    def tile(self, start: int, count: int, size: int) -> tuple[int, int, "Axis"]:
        """Return the start and extent of what some results read, and their own window.

        Results that read only padding get one position, placed just out of their reach.
        """
        first, reach = start * self.stride - self.before, self.reach(count)
        low, high = max(first, 0), min(first + reach, size)
        if low >= high:
            return min(low, size - 1), 1, Axis(*self[:3], reach)
        return low, high - low, Axis(self.kernel, self.stride, self.dilation, low - first)

    def is_padded(self, count: int, size: int) -> bool:
        """Tell whether any of `count` results reaches outside an input of `size`."""
        return self.before > 0 or self.reach(count) > size


Window = tuple[Axis, ...]


@lru_cache(maxsize=1024)
def read_window(parameter: tuple[int, ...], rank: int = 2) -> Window:
    """Decode a parameter, and refuse one that no valid graph holds."""
    require(len(parameter) == 4 * rank, f"a window has {4 * rank} numbers, not {len(parameter)}")
    window = tuple([Axis(*parameter[at : at + 4]) for at in range(0, 4 * rank, 4)])
    require(all(min(axis[:3]) > 0 <= axis.before for axis in window), "the window is not positive")
    return window


def window_parameter(op: Op, window: Window) -> OpRef:
    return op.create_parameter(*[number for axis in window for number in axis])


def tile_input(
    source: OpRef, window: Window, start: Shape, extent: Shape, channels: tuple[int, int]
) -> tuple[OpRef, Window]:
    """Return the slice that a box of results reads, and the box's own window.

    `channels` is the start and extent of the input's channels.
    """
    starts, extents, axes = zip(*map(Axis.tile, window, start[1:], extent[1:], source.shape[1:]))  # noqa: B905
    box = (start[0], *starts, channels[0]), (extent[0], *extents, channels[1])
    return source.slice(*box), axes


def padding_before(source: OpRef, window: Window) -> tuple[OpRef, Window, OpRef] | None:
    """If `source` only pads the window's dimensions: what it pads, the wider window, the fill."""
    if source.op.name != PAD:
        return None
    inner, amounts, fill = source.op.inputs[:3]
    pads = amounts.parameter
    if any(pads[:2] + pads[2 + 2 * len(window) :]) or min(pads) < 0 or not fill.is_constant:
        return None
    if inner.quant != source.quant:
        return None
    wider = (a._replace(before=a.before + n) for a, n in zip(window, pads[2::2], strict=False))
    return inner, tuple(wider), fill


def fold_zero_padding(source: OpRef, window: Window) -> tuple[OpRef, Window] | None:
    """Absorb a preceding pad with real zeros, which add nothing to a convolution's sums."""
    found = padding_before(source, window)
    if found is None or found[2].data.item() != source.quant.zero_offset:
        return None
    return found[:2]


def taps(values: Array, window: Window, result: Shape, fill: float = 0) -> Iterator[Array]:
    """Yield what each tap reads for a result of some shape, in row-major order of the taps."""
    along = list(zip(window, result[1:], values.shape[1:], strict=False))
    pads = [(a.before, max(a.reach(count) - a.before - size, 0)) for a, count, size in along]
    if any(map(any, pads)):
        values = np.pad(values, [(0, 0), *pads, (0, 0)], constant_values=fill)
    runs = [
        [
            slice(k * a.dilation, k * a.dilation + (count - 1) * a.stride + 1, a.stride)
            for k in range(a.kernel)
        ]
        for a, count, _ in along
    ]
    for box in product(*runs):
        yield values[(slice(None), *box)]
