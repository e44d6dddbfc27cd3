"""Cuts a move between two layouts into patches, in which both sides are evenly spaced.

An element's code is the number of its block above `_BLOCK_SHIFT`, and its byte in that block below.
It is a sum with a term for each dimension. Each digit of an index map is a loop, and the edges of
blocks cut it into runs. A patch is one run of each loop, so a plan lists runs and not patches. It
holds no address or position, so tiles of one addressing share it.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from operator import add
from typing import NamedTuple

import numpy as np

from qcompiler.ops.common import require
from qcompiler.ops.movement.index_map import Axis, IndexMap
from qcompiler.qhpi import Array, ChunkedLayout, Shape, Tensor, chunked_layout

_BLOCK_SHIFT = 40
_MOST_LOOPS = 40
_ENDLESS = 1 << 62


class Addressing(NamedTuple):
    """All that the codes of a tensor depend on."""

    shape: Shape
    size: int
    layout: ChunkedLayout | None
    padding: Shape
    indirect: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "Addressing":
        layout = None if tensor.is_flat else chunked_layout(tensor.layout)
        return cls(tensor.shape, tensor.type.size, layout, tensor.padding, tensor.is_indirect)


class _Dimension(NamedTuple):
    """How the code grows with one index."""

    digits: tuple[tuple[int, int], ...]
    """Each radix and what it weighs, fastest first. Within the first, codes are evenly spaced."""
    chunk: int

    def code(self, index: int) -> int:
        code = 0
        for radix, weight in self.digits:
            code += index % radix * weight
            index //= radix
        return code

    def room(self, index: int, stride: int) -> int:
        """Return how many evenly spaced elements there are from `index` on."""
        radix = self.digits[0][0]
        if stride > 0:
            return (radix - 1 - index % radix) // stride + 1
        return index % radix // -stride + 1 if stride else _ENDLESS


@lru_cache(maxsize=1024)
def _dimensions(addressing: Addressing) -> tuple[_Dimension, ...]:
    shape, weight, layout, padding, indirect = addressing
    if layout is None:
        weights = (weight * math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        return tuple(_Dimension(((_ENDLESS, each),), 1) for each in weights)
    grid, blocks = layout.grid(shape, padding), 1 << _BLOCK_SHIFT
    digits: list[list[tuple[int, int]]] = [[] for _ in shape]
    for dim, radix in reversed(layout.dim_info):
        if radix or not indirect:
            digits[dim].append((radix or _ENDLESS, weight))
            weight *= radix or grid[dim]
        else:
            digits[dim] = [*(digits[dim] or [(1, 0)]), (_ENDLESS, blocks)]
            blocks *= grid[dim]
    return tuple(map(_Dimension, map(tuple, digits), layout.chunk))


class _Loop(NamedTuple):
    """Dimensions are numbered through both sides: the source's first, and then the target's."""

    radix: int
    source: int
    source_stride: int
    target: int
    target_stride: int


class _Sides(NamedTuple):
    """The dimensions of the source, which has `rank` of them, and then those of the target."""

    dimensions: tuple[_Dimension, ...]
    rank: int

    @classmethod
    def of(cls, source: Addressing, target: Addressing) -> "_Sides":
        return cls(_dimensions(source) + _dimensions(target), len(source.shape))


class _Nest:
    """The loops of axes that run through all values of their digits."""

    def __init__(self, sides: _Sides, axes: tuple[Axis, ...], phase: Shape) -> None:
        self.dimensions, self.rank = sides
        # Any block will do as the first, if falling loops find enough others before it.
        self.corner = [at + (d.chunk << 32) for at, d in zip(phase, self.dimensions, strict=True)]
        self.loops = []
        for dim, axis in enumerate(axes, self.rank):
            place = 1
            for digit in reversed(axis.digits):
                self.loops.append(_Loop(*digit, dim, place))
                place *= digit.radix
        require(len(self.loops) <= _MOST_LOOPS, "a move has too many digits")

    def groups(self) -> list[list[_Loop]]:
        """Group the loops so that the codes of different groups just add up.

        In each group, the last loop is the one with the longest runs.
        """
        steppers: dict[int, list[tuple[int, _Loop]]] = {}
        for loop in self.loops:
            steppers.setdefault(loop.source, []).append((loop.source_stride, loop))
            steppers.setdefault(loop.target, []).append((loop.target_stride, loop))
        groups = [[loop] for loop in self.loops]
        for dim, steps in steppers.items():
            is_blocked = self.dimensions[dim].chunk > 1
            if is_blocked and len(steps) > 1 and len(tied := self._tied(dim, steps)) > 1:
                joined = [loop for group in groups if not tied.isdisjoint(group) for loop in group]
                groups = [group for group in groups if tied.isdisjoint(group)]
                groups.append(sorted(joined, key=self._longest_run))
        return groups

    def plan(self) -> list[int]:
        """Return a `struct plan`, its loops and its runs."""
        groups, loops, runs, has_twin = self.groups(), list[int](), list[int](), False
        groups.sort(key=lambda group: (group[-1].target, -group[-1].target_stride), reverse=True)
        for *others, along in groups:
            # Any two addresses are evenly spaced, so one loop of 2 need not cut the patches.
            twin = None if has_twin else next((loop for loop in others if loop.radix == 2), None)
            others.sort(key=lambda loop: (loop.target, -loop.target_stride))
            own = self._runs([loop for loop in others if loop != twin], along, twin)
            steps = (
                self.dimensions[along.source].digits[0][1] * along.source_stride,
                self.dimensions[along.target].digits[0][1] * along.target_stride,
            )
            own = _joined(own, steps) if others else own
            loops += (len(own), *steps)
            runs += (number for run in own for number in run)
            has_twin |= twin is not None
        return [len(groups), has_twin, *loops, *runs]

    def _tied(self, dim: int, steps: list[tuple[int, _Loop]]) -> set[_Loop]:
        """Return the loops whose steps along one dimension carry into each other's."""
        digits, chunk = self.dimensions[dim]
        steps.sort(key=lambda step: abs(step[0]))
        for first_free in range(len(steps), -1, -1):
            # The shortest steps are harmless if together they stay within a cell of the others.
            cell = math.gcd(digits[0][0], *(stride for stride, _ in steps[first_free:]))
            reaches = [stride * (loop.radix - 1) for stride, loop in steps[:first_free]]
            low = self.corner[dim] % cell + sum(reach for reach in reaches if reach < 0)
            if 0 <= low < cell - sum(map(abs, reaches)):
                break
        return {loop for stride, loop in steps[first_free:] if stride % chunk}

    def _longest_run(self, loop: _Loop) -> int:
        source = self.dimensions[loop.source].room(0, abs(loop.source_stride))
        count = min(loop.radix, source, self.dimensions[loop.target].room(0, loop.target_stride))
        # Runs without gaps often join up, and are copied in wider pieces.
        return count * 4 if loop.source_stride == loop.target_stride == 1 else count

    def _runs(self, others: list[_Loop], along: _Loop, twin: _Loop | None) -> list[Shape]:
        """Return each run's count, and the codes of it and its twin, counted from the corner's."""
        runs: list[Shape] = []
        source, target = self.dimensions[along.source], self.dimensions[along.target]
        for point in product(*(range(loop.radix) for loop in others)):
            steps = list(zip(others, point, strict=True))
            lines = [self._line(steps, along)]
            if twin:
                lines.append(self._line([*steps, (twin, 1)], along))
            done = 0
            while (count := along.radix - done) > 0:
                codes: Shape = ()
                for read, written, source_rest, target_rest in lines:
                    read += done * along.source_stride
                    written += done * along.target_stride
                    rooms = source.room(read, along.source_stride)
                    count = min(count, rooms, target.room(written, along.target_stride))
                    codes += (source_rest + source.code(read), target_rest + target.code(written))
                runs.append((count, *codes[:2], *codes[-2:]))
                done += count
        return runs

    def _line(self, steps: list[tuple[_Loop, int]], along: _Loop) -> Shape:
        """Return the two indices at which a loop starts, and what the codes hold beside theirs."""
        index, rests = self.corner.copy(), [0, 0]
        for loop, count in steps:
            index[loop.source] += count * loop.source_stride
            index[loop.target] += count * loop.target_stride
        for dim, (at, first) in enumerate(zip(index, self.corner, strict=True)):
            if dim == along.source or dim == along.target:
                rests[dim >= self.rank] -= self.dimensions[dim].code(first)
            elif at != first:
                code = self.dimensions[dim].code
                rests[dim >= self.rank] += code(at) - code(first)
        return index[along.source], index[along.target], *rests


def _joined(runs: list[Shape], steps: Shape) -> list[Shape]:
    """Join each run to the one before if it goes on where that one ends."""
    joined = runs[:1]
    for run in runs[1:]:
        count, *codes = joined[-1]
        if run[1:] == tuple(
            code + count * step for code, step in zip(codes, steps * 2, strict=True)
        ):
            joined[-1] = (count + run[0], *codes)
        else:
            joined.append(run)
    return joined


def check_move(source: Addressing, target: Addressing, index_map: IndexMap, start: Shape) -> None:
    require(source.size == target.size > 0, "a move changes the size of elements")
    require(source.shape and index_map.fits(source.shape), "a move leaves its source")
    shape = index_map.shape
    fits = len(start) == len(shape) == len(target.shape) and all(
        0 <= at <= limit - size and size > 0
        for at, size, limit in zip(start, shape, target.shape, strict=True)
    )
    require(fits, "a move leaves its target")


def _pieces(
    source: Addressing, target: Addressing, index_map: IndexMap, start: Shape
) -> Iterator[tuple[tuple[Axis, ...], Shape]]:
    """Yield each piece's axes, and its first index on both sides as counted in their blocks."""
    for offset, (origin, axes) in index_map.pieces():
        corner = (*origin, *map(add, start, offset))
        yield axes, tuple(map(add, corner, source.padding + target.padding))


@lru_cache(maxsize=1024)
def _plan(sides: _Sides, axes: tuple[Axis, ...], phase: Shape) -> Array:
    return np.array(_Nest(sides, axes, phase).plan(), np.int64)


@lru_cache(maxsize=1024)
def plans(
    source: Addressing, target: Addressing, index_map: IndexMap, start: Shape
) -> list[tuple[Array, int, int]]:
    """Return the plans that together make a move, each with the codes at which it begins."""
    check_move(source, target, index_map, start)
    sides, found = _Sides.of(source, target), []
    for axes, corner in _pieces(source, target, index_map, start):
        phase = tuple([at % dim.chunk for at, dim in zip(corner, sides.dimensions, strict=True)])
        terms = list(map(_Dimension.code, sides.dimensions, corner))
        found.append(
            (_plan(sides, axes, phase), sum(terms[: sides.rank]), sum(terms[sides.rank :]))
        )
    return found


@lru_cache(maxsize=1024)
def irregularity(source: Addressing, target: Addressing, index_map: IndexMap) -> int:
    """Return how many lines of runs a plan must list for one group of loops, at most."""
    origin = (0,) * len(target.shape)
    sides, pieces = _Sides.of(source, target), _pieces(source, target, index_map, origin)
    groups = (group for piece in pieces for group in _Nest(sides, *piece).groups())
    return max((math.prod(loop.radix for loop in group[:-1]) for group in groups), default=1)
