"""Chooses the shape of each op's tiles.

Large weights are cut by output channels. Then come full-width stripes of rows, small enough for
neighbouring ops to overlap on different units; then width and channels, where a stripe is still
large; then whatever makes one tile's operands fit in half of TCM. Last, an op's tiles are lined up
with those that it reads, so that a run such as attention's product, softmax and product passes
each tile straight on.
"""

import math
from collections.abc import Callable, Iterator

from msgspec import Struct

from qcompiler.errors import DoesNotFitError
from qcompiler.limits import MAX_TILES
from qcompiler.passes.qhpi.graph.callbacks import call, failure
from qcompiler.passes.qhpi.graph.model import Graph
from qcompiler.passes.qhpi.graph.nodes import Node, Origins
from qcompiler.passes.qhpi.kernels.matching import candidates
from qcompiler.passes.qhpi.tiling.footprint import Footprint, footprint, probe
from qcompiler.qhpi import NO_TILING, Shape, chunked_layout
from qcompiler.qhpi.layouts import is_flat

_WEIGHT_TILES = 16
"""TCM holds this many tiles of weights, so that the next few can load under the present one."""
_WIDE_TILES = 16
"""A stripe is cut across once it takes more than this share of TCM."""
_FADING = 0.75
"""How much of an op's number of stripes its neighbour should have."""
_CROUTON_ROWS = 8
_OVERLAP = "the overlap of units"
_THINNER, _THICKER = 4, 2
"""How far an op goes from the tiles that would suit it, to line up with its producer's."""


class Tiling(Struct, frozen=True):
    """How one op is cut."""

    shape: Shape
    reasons: tuple[str, ...]
    whole: Footprint
    stripe: Footprint
    """Of a full-width stripe of tiles."""
    tile: Footprint
    row_dims: int
    """How many leading dimensions tell one stripe from another."""
    follows_channels: bool = False
    """Whether it is cut by channels like its producer, and each tile reads one of that op's."""


def choose_tilings(graph: Graph, untiled: list[Node], tile_bytes: int) -> dict[Node, Tiling]:
    known = set(untiled)
    tilings: dict[Node, Tiling] = {}
    count = 0
    for op in graph.ops:
        tiling = tilings[op] = _Tiler(op, known).tiling(tile_bytes, _tiles_read(op, tilings))
        if not graph.settings.has_tcm or tiling.tile.needed <= graph.settings.machine.tcm_bytes:
            count += math.prod(grid(op, tiling.shape))
        if count > MAX_TILES:
            raise DoesNotFitError(
                f"up to node {max(op.sources, default=0)} the model would take {count} tiles, over "
                f"the limit of {MAX_TILES}: raise vtcm_mb, or make its tensors smaller"
            )
    for op, stripes in _barriers(tilings):
        tilings[op] = _Tiler(op, known).tiling(int(tilings[op].whole.activations / stripes))
    if graph.settings.has_tcm:
        check_fit(graph, {op: tiling.tile.needed for op, tiling in tilings.items()})
    return tilings


def _tiles_read(op: Node, tilings: dict[Node, Tiling]) -> tuple[Shape, Shape] | None:
    """Return the shape of an op's first operand and of its tiles, if it has several."""
    source = op.operands[0] if op.operands else None
    if source is None or source.op not in tilings or len(source.op.results) > 1:
        return None
    tile = tilings[source.op].shape
    return None if tile == source.shape else (source.shape, tile)


def _barriers(tilings: dict[Node, Tiling]) -> Iterator[tuple[Node, float]]:
    """Yield the ops whose thick stripes would stall the thin ones on both sides, with a count."""
    stripes = {op: math.prod(grid(op, t.shape)[: t.row_dims]) for op, t in tilings.items()}
    origins = Origins()
    producers = {
        op: [o.op for operand in op.operands for o in origins[operand] if o.op in stripes]
        for op in stripes
    }
    before, after = dict.fromkeys(stripes, 1.0), dict.fromkeys(stripes, 1.0)
    for op in stripes:
        before[op] = max([stripes[op], *(before[other] * _FADING for other in producers[op])])
    for op in reversed(stripes):
        after[op] = max(after[op], stripes[op])
        for other in producers[op]:
            after[other] = max(after[other], after[op] * _FADING)
        if (wanted := min(before[op], after[op])) >= 2 * stripes[op]:
            yield op, wanted


def check_fit(graph: Graph, needs: dict[Node, int]) -> None:
    tcm = graph.settings.machine.tcm_bytes
    most: dict[int, int] = {}
    for op, needed in needs.items():
        if needed > tcm:
            most[op.sources[0]] = max(needed, most.get(op.sources[0], 0))
    if most:
        reasons = {node: f"it needs {size} bytes, and TCM has {tcm}" for node, size in most.items()}
        node = max(most, key=most.__getitem__)
        kind = next(op.kind for op in needs if op.sources[0] == node and needs[op] == most[node])
        enough = math.ceil(most[node] / 2**20 * 1000) / 1000
        message = f"node {node} ({kind}) does not fit: {reasons[node]}; vtcm_mb={enough} would do"
        raise DoesNotFitError(message, reasons, graph.edges["subgraph"])


def grid(op: Node, shape: Shape) -> Shape:
    """Return the number of tiles along each dimension."""
    whole = op.results[op.info.tile_output].shape
    return tuple([-(-size // length) for size, length in zip(whole, shape, strict=True)])


class _Tiler:
    def __init__(self, op: Node, known: set[Node], keeps_blocks: bool = True) -> None:
        if op.info.tile_output >= len(op.results):
            raise failure(op, "tile_output", f"the op has no result {op.info.tile_output}")
        self._conflict = ""
        """Why a dimension stays whole, if the op's own rules for it cannot both be kept."""
        self._keeps_blocks = keeps_blocks
        self._op = op
        self._known = known
        self._whole = self._shape = op.results[op.info.tile_output].shape
        self._probes: dict[Shape, Footprint] = (
            {self._whole: footprint(op)} if candidates(op) else {}
        )
        self._reasons: dict[str, None] = {}
        self._required: Shape = ()
        self._steps: Shape = ()
        """Where tiles may start: at multiples of the required shape, and of whole blocks."""

    def tiling(self, tile_bytes: int, read: tuple[Shape, Shape] | None = None) -> Tiling:
        settings, rank = self._op.graph.settings, len(self._whole)
        tcm = settings.machine.tcm_bytes
        whole = stripe = self._measure(self._whole)
        # With one row, as in a matrix, the next dimension plays the part of rows.
        row_dims = next((dim + 1 for dim in range(1, rank - 1) if self._whole[dim] > 1), rank)
        is_small = whole.activations <= tile_bytes and whole.constants <= tcm // _WEIGHT_TILES
        if settings.tile_counts and self._op.info.build_tile and rank:
            self._cut_into(settings.tile_counts)
        elif settings.has_tcm and self._op.info.build_tile and rank and not is_small:
            self._steps = self._required_steps()
            self._cut_rows(row_dims, tile_bytes)
            # Weights that several stripes use stay for long, so smaller tiles would gain nothing.
            limit = tcm // _WEIGHT_TILES * (1 if self._shape == self._whole else 2)
            self._cut(rank - 1, lambda f: f.constants, limit, "its weights")
            if row_dims < rank and self._shape[-1] < self._whole[-1]:
                self._shape = (*self._whole[:-1], self._shape[-1])
                self._cut_rows(row_dims, tile_bytes)  # Narrower tiles can be taller.
            for dim in range(row_dims, rank):
                limit = max(tile_bytes, tcm // _WIDE_TILES)
                self._cut(dim, lambda f: f.activations, limit, "the size of a stripe")
            self._shrink_to(settings.tiling_bytes)
        follows = False
        if read and len(read[0]) == rank and self._op.info.build_tile and not settings.tile_counts:
            follows = self._follow_channels(*read)
            if not follows:
                self._follow_rows(*read)
        if not settings.tile_counts:
            stripe = self._measure((*self._shape[:row_dims], *self._whole[row_dims:]))
        tile = self._measure(self._shape)
        if self._conflict and tile.needed > settings.tiling_bytes and self._keeps_blocks:
            # Tiles that start inside blocks cost copies, which is better than not fitting.
            return _Tiler(self._op, self._known, keeps_blocks=False).tiling(tile_bytes)
        if self._conflict and tile.needed > tcm:
            problem = f"it conflicts with shape_required: {self._conflict}, so no tile fits in TCM"
            raise failure(self._op, "shape_legalized", problem)
        if self._conflict:
            self._reasons[f"a conflict: {self._conflict}"] = None
        return Tiling(self._shape, tuple(self._reasons), whole, stripe, tile, row_dims, follows)

    def _cut_rows(self, row_dims: int, tile_bytes: int) -> None:
        for dim in range(row_dims):
            self._cut(dim, lambda f: f.activations, tile_bytes, _OVERLAP)

    def _follow_channels(self, source: Shape, tile: Shape) -> bool:
        if source != self._whole or tile[-1] == source[-1] or not self._is_legal(tile):
            return False
        own, whole_rows = self._measure(tile), self._measure((*tile[:-1], source[-1]))
        reads_own_channels = own.inputs <= 1.25 * whole_rows.inputs * tile[-1] / source[-1]
        return reads_own_channels and self._adopt(tile)

    def _follow_rows(self, source: Shape, tile: Shape) -> None:
        """A flat operand that spans two tiles is copied, where a blocked one has a block table."""
        if not any(is_flat(option.input_layouts[0]) for option in candidates(self._op)[:1]):
            return
        if source[:-1] != self._whole[:-1]:
            return
        self._steps = self._steps or self._required_steps()
        most = _THICKER * math.prod(self._shape[:-1])
        shape = (*tile[:-1], self._shape[-1])
        for dim, step in enumerate(self._steps[:-1]):
            if (excess := math.prod(shape[:-1]) / most) > 1:
                lengths = range(int(shape[dim] / excess) // step * step, 0, -step)
                nested = (n for n in lengths if shape[dim] % n == 0 or shape[dim] == source[dim])
                shape = (*shape[:dim], next(nested, min(step, shape[dim])), *shape[dim + 1 :])
        if self._shape != self._whole and self._is_legal(shape):
            self._adopt(shape)

    def _is_legal(self, shape: Shape) -> bool:
        self._steps = self._steps or self._required_steps()
        along = zip(shape, self._steps, self._whole, strict=True)
        is_aligned = all(length % step == 0 or length == size for length, step, size in along)
        return is_aligned and self._legalized(shape) == shape

    def _adopt(self, shape: Shape) -> bool:
        counts = math.prod(grid(self._op, shape)), math.prod(grid(self._op, self._shape))
        if counts[0] > _THINNER * counts[1] or counts[1] > _THINNER * counts[0]:
            return False
        if shape != self._shape:
            if self._measure(shape).needed > self._op.graph.settings.tiling_bytes:
                return False
            self._reasons.pop(_OVERLAP, None)
            self._shape, self._reasons["the tiles that it reads"] = shape, None
        return True

    def _cut_into(self, counts: Shape) -> None:
        self._steps = self._required_steps()
        counts = ((1,) * len(self._whole) + counts)[-len(self._whole) :]
        along = zip(self._whole, counts, self._steps, strict=True)
        self._shape = self._legalized(
            tuple(-(-size // (n * step)) * step for size, n, step in along)
        )
        self._reasons["tile_counts"] = None

    def _cut(self, dim: int, size: Callable[[Footprint], float], limit: int, reason: str) -> None:
        """Cut one dimension until the part of `size` that depends on it is within the limit."""
        now = size(self._measure(self._shape))
        if now <= limit or (thinnest := self._with(dim, 1)) == self._shape:
            return
        saved = now - size(self._measure(thinnest))
        growth = saved / (self._shape[dim] - thinnest[dim])
        if growth * self._shape[dim] > limit:
            self._shape = self._with(dim, int(limit / growth))
            self._reasons[reason] = None

    def _shrink_to(self, limit: int) -> None:
        while (now := self._measure(self._shape).needed) > limit:
            halves = [self._with(dim, (size + 1) // 2) for dim, size in enumerate(self._shape)]
            best = min(halves, key=lambda shape: self._measure(shape).needed)
            if self._measure(best).needed >= now:
                # One cut alone may save nothing, as when it is two operands that are large.
                best = self._legalized(self._steps)
                if self._measure(best).needed >= now or now <= 2 * limit:
                    return
            self._shape = best
            self._reasons["the size of TCM"] = None

    def _with(self, dim: int, most: int) -> Shape:
        """Return the shape with one dimension cut evenly, to at most `most` if that is legal."""
        size, step = self._whole[dim], self._steps[dim]
        if most > _CROUTON_ROWS and _CROUTON_ROWS % step == 0:
            step = _CROUTON_ROWS  # A consumer's croutons are then full.
        count = -(-size // max(most // step * step, step))
        length = min(-(-size // (count * step)) * step, self._shape[dim])
        return self._legalized((*self._shape[:dim], length, *self._shape[dim + 1 :]))

    def _legalized(self, proposed: Shape) -> Shape:
        op, shape = self._op, tuple(map(min, proposed, self._whole))
        if op.info.shape_legalized is None:
            return shape
        least: Shape = ()
        while True:  # Round by the legalizer and by the steps in turn, until both are content.
            legal = tuple(call(op, "shape_legalized", _ints, op.info.shape_legalized, op, shape))
            if len(legal) != len(shape) or any(map(int.__lt__, legal, shape)):
                problem = f"it shrinks {shape} to {legal}, and may only enlarge"
                raise failure(op, "shape_legalized", problem)
            if legal != shape:
                self._reasons["its shape_legalized"] = None
            legal = tuple(map(min, legal, self._whole))
            along = zip(legal, self._steps, self._whole, strict=True)
            shape = tuple(min(-(-length // step) * step, size) for length, step, size in along)
            least = least or legal
            if shape == legal:
                break
        for dim, size in enumerate(self._whole):
            if proposed[dim] <= self._steps[dim] < size == shape[dim] > least[dim]:
                self._conflict = (
                    f"its shape_legalized allows no multiple of {self._steps[dim]} "
                    f"under {size} along dimension {dim}"
                )
        return shape

    def _required_steps(self) -> Shape:
        op, rank = self._op, len(self._whole)
        required: Shape = ()
        if op.info.shape_required:
            required = call(op, "shape_required", _ints, op.info.shape_required, op)
        if required and (len(required) != rank or min(required) < 0):
            raise failure(op, "shape_required", f"{required} does not suit the shape {self._whole}")
        self._required = tuple(max(step, 1) for step in required) or (1,) * rank
        if NO_TILING in required:
            self._reasons["NO_TILING in its shape_required"] = None
        chunk = (1,) * rank
        for option in candidates(op)[:1] if self._keeps_blocks else ():
            if not is_flat(layout := option.output_layouts[op.info.tile_output]):
                chunk = chunked_layout(layout).chunk
        return tuple(map(min, map(math.lcm, self._required, chunk), self._whole))

    def _measure(self, shape: Shape) -> Footprint:
        if shape not in self._probes:
            self._probes[shape] = probe(self._op, shape, self._known)
        return self._probes[shape]


def _ints(function: Callable[..., Shape], *arguments: object) -> Shape:
    return tuple(map(int, function(*arguments)))
