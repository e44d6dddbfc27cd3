"""Replaces each op with its tiles, in the order in which they are to run.

    %y = qhpi.op "q::HmxConv"(%x, weights %w) : !qhpi.tensor<1x16x8x32x...>
becomes
    %v0 = qhpi.view(%x0[...] at [...], %x1[...] at [...]) : !qhpi.tensor<1x9x8x32x...>
    %y0 = qhpi.op "q::HmxConv"(%v0, weights %w) : !qhpi.tensor<1x8x8x32x...>
    ...

Each tile is built once: a halo is a view of the neighbouring tiles.
"""

import math
from dataclasses import dataclass
from itertools import product
from operator import mul, sub

from msgspec import Struct

from qcompiler.errors import OptionError
from qcompiler.passes.qhpi.graph.callbacks import check_quantization, failure
from qcompiler.passes.qhpi.graph.model import Graph
from qcompiler.passes.qhpi.graph.nodes import RETURN, Node, Origins, Value
from qcompiler.passes.qhpi.graph.passes import GraphPass
from qcompiler.passes.qhpi.tiling.footprint import build_tile, new_ops
from qcompiler.passes.qhpi.tiling.grid import Resolver, TileGrid
from qcompiler.passes.qhpi.tiling.groups import choose_groups, is_by_channels
from qcompiler.passes.qhpi.tiling.shapes import Tiling, choose_tilings, grid
from qcompiler.qhpi import Shape


@dataclass(frozen=True)
class TilePass(GraphPass):
    name = "qhpi-tile"

    tiles_in_tcm: int = 32
    """How many tiles of activations TCM is to hold."""
    room: float = 0.9
    """The share of TCM that a group of ops may plan to fill. With 0, ops run one by one."""

    def __post_init__(self) -> None:
        if self.tiles_in_tcm < 1:
            raise OptionError(f"tiles_in_tcm is {self.tiles_in_tcm}: give 1 or more")

    def transform(self, graph: Graph) -> None:
        """Untiled nodes stay as they are, so that a search may tile them again."""
        untiled = graph.link()
        tilings = choose_tilings(
            graph, untiled, graph.settings.machine.tcm_bytes // self.tiles_in_tcm
        )
        groups = choose_groups(graph, tilings, self.room) if self.room else [[o] for o in graph.ops]
        known, resolver = set(untiled), Resolver()
        tiles = {op: _build_tiles(op, tilings[op], resolver, known) for op in graph.ops}
        for node in untiled:
            for result in node.results:
                if result.regions:
                    resolver.propagate_regions(result)
        roots = _roots(graph, groups, tiles, tilings)
        graph.sink = Node(graph, RETURN, [resolver.view(v) for v in graph.sink.operands], ())
        graph.ops = roots
        graph.ops = [node for node in graph.nodes() if node.is_package_op]


class _Tile(Struct, frozen=True):
    position: Shape
    progress: float
    """The share of the op's stripes that are done with this tile's."""
    ops: list[Node]


def _build_tiles(op: Node, tiling: Tiling, resolver: Resolver, known: set[Node]) -> list[_Tile]:
    main = op.results[op.info.tile_output]
    counts = grid(op, tiling.shape)
    per_stripe, count = math.prod(counts[tiling.row_dims :]), math.prod(counts)
    tiles: list[_Tile] = []
    parts: list[dict[Shape, Value]] = [{} for _ in op.results]
    for position in product(*map(range, counts)):
        start = tuple(map(mul, position, tiling.shape))
        extent = tuple(map(min, tiling.shape, map(sub, main.shape, start)))
        results = build_tile(op, start, extent)
        _check_tile(op, results, extent)
        made = new_ops(op, results, known)
        for node in made:
            if any(operand.op is op for operand in node.operands):
                raise failure(op, "build_tile", "a tile reads the op that it replaces")
            node.operands = [resolver.view(operand) for operand in node.operands]
        for part, result in zip(parts, results, strict=True):
            part[position] = result
        tiles.append(_Tile(position, (len(tiles) // per_stripe + 1) * per_stripe / count, made))
    for result, part in zip(op.results, parts, strict=True):
        resolver.grids[result] = _tile_grid(op, result, part, counts)
    shape = "x".join(map(str, tiling.shape))
    story = f"{count} tiles of {shape}, set by {' and '.join(tiling.reasons)}"
    op.graph.note(
        op.sources, "tile", f"{op.kind}: {story if count > 1 else f'one tile of {shape}'}"
    )
    return tiles


def _check_tile(op: Node, results: list[Value], extent: Shape) -> None:
    if [(r.type, len(r.shape)) for r in results] != [(r.type, len(r.shape)) for r in op.results]:
        raise failure(op, "build_tile", f"it gave {results} for a part of {op.results}")
    if (shape := results[op.info.tile_output].shape) != extent:
        raise failure(op, "build_tile", f"it gave the shape {shape} for the extent {extent}")
    check_quantization(op, "build_tile", results)


def _tile_grid(op: Node, result: Value, parts: dict[Shape, Value], counts: Shape) -> TileGrid:
    """Lay out one result's parts. Beside `tile_output`, a result may repeat along a dimension."""
    if result.output_number == op.info.tile_output:
        return TileGrid.of(parts, counts)
    if len(result.shape) == len(counts):
        first = next(iter(parts.values())).shape
        along = zip(counts, first, result.shape, strict=True)
        tile_grid = TileGrid.of(parts, tuple(1 if own == size else n for n, own, size in along))
        if tuple(borders[-1] for borders in tile_grid.borders) == result.shape:
            return tile_grid
    elif len(parts) == 1:
        return TileGrid.of({(0,) * len(result.shape): parts.popitem()[1]}, (1,) * len(result.shape))
    problem = f"the tiles of result {result.output_number} do not add up to {result.shape}"
    raise failure(op, "build_tile", problem)


def _roots(
    graph: Graph,
    groups: list[list[Node]],
    tiles: dict[Node, list[_Tile]],
    tilings: dict[Node, Tiling],
) -> list[Node]:
    """Return the tiles that leave each group, stripe by stripe. Their producers follow."""
    group_of = {op: number for number, group in enumerate(groups) for op in group}
    origins = Origins()
    leaving = {
        origin.op
        for op in (*graph.ops, graph.sink)
        for operand in op.operands
        for origin in origins[operand]
        if group_of.get(origin.op) != group_of.get(op)
    }
    roots = []
    for group in groups:
        wanted = [tile for op in group if op in leaving for tile in tiles[op]]
        whole = tilings[group[0]].whole
        if whole.constants > whole.inputs and is_by_channels(group, tilings):
            wanted.sort(key=lambda tile: tile.position[-1:])  # Each slice of weights loads once.
        else:
            wanted.sort(key=lambda tile: tile.progress)
        roots += [op for tile in wanted for op in tile.ops]
    return roots
