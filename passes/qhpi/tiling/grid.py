"""Resolving slices and concatenations of untiled tensors into boxes of tiles."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import accumulate, product
from operator import add, sub

from msgspec import Struct

from qcompiler.errors import UnsupportedError
from qcompiler.limits import MAX_CONCATENATED
from qcompiler.passes.qhpi.graph.nodes import CONCAT, CONSTANT, SHAPE, SLICE, VIEW, Box, Node, Value
from qcompiler.qhpi import Shape


class TileGrid(Struct, frozen=True):
    """A tensor as a grid of parts."""

    borders: list[list[int]]
    """For each dimension, where each part begins, and then the size."""
    parts: dict[Shape, Value]
    """By position in the grid."""

    @classmethod
    def of(cls, parts: dict[Shape, Value], counts: Shape) -> "TileGrid":
        first = (0,) * len(counts)
        if len(parts) == 1:
            return cls([[0, size] for size in parts[first].shape], parts)
        sizes = (
            [parts[(*first[:dim], at, *first[dim + 1 :])].shape[dim] for at in range(count)]
            for dim, count in enumerate(counts)
        )
        return cls([[0, *accumulate(along)] for along in sizes], parts)

    def under(self, box: Box) -> Iterator[tuple[Value, Box]]:
        """Yield the parts that a box touches, each with its own share of the box."""
        runs = []
        for borders, low, at, length in zip(self.borders, *box, strict=True):
            high, run = low + length, []
            for index in range(bisect_right(borders, low) - 1, bisect_left(borders, high)):
                begin = max(low, borders[index])
                size = min(high, borders[index + 1]) - begin
                run.append((index, begin - borders[index], at + begin - low, size))
            runs.append(run)
        for shares in product(*runs):
            position, *share = zip(*shares, strict=True)
            yield self.parts[position], Box(*share)


def _through(piece: Box, box: Box) -> Box | None:
    """Return what a box of a view takes from one of the view's pieces."""
    runs = []
    for source, place, size, start, target, length in zip(*piece, *box, strict=True):
        low, high = max(place, start), min(place + size, start + length)
        if low >= high:
            return None
        runs.append((source + low - place, target + low - start, high - low))
    return Box(*zip(*runs, strict=True))


class Resolver:
    """Knows the tiles of each tensor so far."""

    def __init__(self) -> None:
        self.grids: dict[Value, TileGrid] = {}
        self._views: dict[object, Value] = {}
        self._regions: dict[Value, set[tuple[object, ...]]] = {}

    def pieces(self, value: Value) -> list[tuple[Value, Box]]:
        """Return the tiles, inputs and constants that make up a value."""
        origin = (0,) * len(value.shape)
        found, pending, joined = [], [(value, Box(origin, origin, value.shape))], 0
        while pending:
            value, box = pending.pop()
            op = value.op
            if op.kind == SLICE:
                start = tuple(map(add, box.source_start, op.detail))
                pending.append((op.operands[0], Box(start, box.target_start, box.extent)))
            elif op.kind == VIEW:
                shares = zip(op.operands, op.detail, strict=True)
                pending += [(t, part) for t, own in shares if (part := _through(own, box))][::-1]
            elif op.kind == CONCAT or value in self.grids:
                tile_grid = self._tile_grid(value)
                if len(tile_grid.parts) == 1:
                    pending.append((tile_grid.parts[origin], box))
                else:
                    parts = list(tile_grid.under(box))
                    pending += reversed(parts)
                    joined += len(parts) - 1 if op.kind == CONCAT else 0
                    if joined >= MAX_CONCATENATED:
                        raise UnsupportedError(
                            f"a tensor is concatenated from more than {MAX_CONCATENATED} parts, "
                            "which is the limit: repeat a tensor with TILE instead"
                        )
            else:
                found.append((value, box))
        return found

    def view(self, value: Value) -> Value:
        """Return a value as one whole tile, or as a view. Equal views are the same object."""
        if value.op.kind in (CONSTANT, SHAPE):
            return value
        if (tile_grid := self.grids.get(value)) and len(tile_grid.parts) == 1:
            (only,) = tile_grid.parts.values()
            is_tile = only.op.is_package_op and only not in self.grids
            if is_tile and only.definition == value.definition:
                return only
        tiles, boxes = zip(*self.pieces(value), strict=True)
        if len(tiles) == 1 and tiles[0].definition == value.definition:
            return tiles[0]  # type: ignore[no-any-return]
        key = (tiles, boxes, value.definition)
        if key not in self._views:
            graph = value.op.graph
            self._views[key] = Node(graph, VIEW, tiles, [value.definition], boxes).results[0]
        return self._views[key]

    def propagate_regions(self, value: Value) -> None:
        """Tell the tiles under a value their source regions."""
        for tile, box in self.pieces(value):
            if tile.op.is_package_op:
                shift = tuple(map(sub, box.target_start, box.source_start))
                part = () if box.extent == tile.shape else ((box.source_start, box.extent),)
                regions = self._regions.get(tile)
                if regions is None:
                    regions = self._regions[tile] = set(tile.regions)
                for region in [(tensor, shift, *part) for tensor, *_ in value.regions]:
                    if region not in regions:
                        regions.add(region)
                        tile.regions += (region,)

    def _tile_grid(self, value: Value) -> TileGrid:
        if value not in self.grids:
            axis, parts = value.op.detail, value.op.operands
            before, after = (0,) * axis, (0,) * (len(value.shape) - axis - 1)
            placed = {(*before, at, *after): part for at, part in enumerate(parts)}
            counts = tuple(len(parts) if dim == axis else 1 for dim in range(len(value.shape)))
            self.grids[value] = TileGrid.of(placed, counts)
        return self.grids[value]
