"""Moves tiles into and out of TCM.

Prefetch needs no pass of its own: a load waits only for the last users of its pages, so on pages
that have long been idle it starts early. Loads fill TCM from the top and results from the bottom.
"""

import math
from collections.abc import Collection, Sequence

import numpy as np

from qcompiler.errors import PlanError
from qcompiler.passes.htp.placement.builder import ProgramBuilder
from qcompiler.passes.htp.placement.pages import Pages, sliding
from qcompiler.passes.htp.placement.scratch import Scratch
from qcompiler.passes.htp.placement.tiles import Tile
from qcompiler.passes.qhpi.graph.nodes import CONSTANT
from qcompiler.runtime.program import TCM_PAGE_BYTES, Memory, Note, Purpose, Transfer, Unit
from qcompiler.runtime.timing.costs import transfer_cycles, transfer_work

_CLEAN_BIAS = 2
"""A tile that needs no spill is as good a victim as one that is next used twice as far ahead."""


class Allocator:
    def __init__(self, builder: ProgramBuilder, page_count: int) -> None:
        self.now = 0
        """The step that is being placed."""
        self.notes: dict[Note, None] = {}
        self._builder = builder
        self._pages = Pages(page_count)
        self._scratch = Scratch()
        self._first_pages: dict[Tile, int] = {}
        """Of each tile that is in TCM."""

    def load(self, tile: Tile, pinned: Collection[Tile], sources: tuple[int, ...]) -> bool:
        """Bring a tile in from DDR, unless `pinned` tiles leave no room for it."""
        assert tile.backing is not None
        at = self._builder.earliest_start(Unit.DMA, [tile.backing])
        first = self._room(tile.pages, pinned, at, from_top=True)
        if first is not None:
            self._load_at(tile, first, sources)
        return first is not None

    def reserve(self, tiles: Sequence[Tile], pinned: Collection[Tile], wanted_at: float) -> bool:
        """Find room for all of a step's results or, if `pinned` tiles leave none, for none."""
        size = sum(tile.pages for tile in tiles)
        first = self._room(size, pinned, wanted_at, from_top=False) if size else 0
        if first is not None:
            self._assign_in_a_row(tiles, first)
        return first is not None

    def repack(
        self, results: Sequence[Tile], inputs: Sequence[Tile], sources: tuple[int, ...]
    ) -> None:
        """The last resort: lay a step's operands side by side, from the first page."""
        size = sum(tile.pages for tile in (*results, *inputs))
        if size > self._pages.count:
            raise PlanError(
                f"a task for nodes {sources} needs {size * TCM_PAGE_BYTES} bytes of TCM"
            )
        for tile, first in list(self._first_pages.items()):
            if first < size or tile in inputs:
                self.evict(tile)
        first = self._assign_in_a_row(results, 0)
        for tile in inputs:
            self._load_at(tile, first, sources)
            first += tile.pages

    def reuse_in_place(self, source: Tile, target: Tile) -> None:
        """Put a source-destructive kernel's result on its input."""
        self._assign(target, self._first_pages.pop(source), is_original=True)

    def add_backing(self, tile: Tile, is_original: bool = False) -> int:
        offset, over = self._scratch.take(tile.nbytes, len(self._builder.buffers))
        place = (Memory.SCRATCH, offset, tile.nbytes, over)
        tile.backing = self._builder.add_buffer(tile.value, *place, is_original)
        return tile.backing

    def evict(self, tile: Tile) -> None:
        assert tile.resident is not None
        if tile.backing is None:
            sources = tile.value.op.sources
            self._transfer(Purpose.SPILL, tile, tile.resident, self.add_backing(tile), sources)
            self._note(sources, "part of its result is spilled, since TCM is full")
        self._free(tile)
        tile.resident = None

    def retire(self, tile: Tile) -> None:
        """Free the memory of a tile that has no more uses."""
        if tile in self._first_pages:
            self._free(tile)
        if (
            tile.backing is not None
            and (backing := self._builder.buffers[tile.backing]).memory == Memory.SCRATCH
        ):
            self._scratch.release(backing.offset, backing.size)

    def _room(self, size: int, pinned: Collection[Tile], at: float, from_top: bool) -> int | None:
        first = self._pages.find(size, at, from_top)
        return self._make_room(size, pinned) if first is None else first

    def _make_room(self, size: int, pinned: Collection[Tile]) -> int | None:
        """Clear the run of pages whose next use is farthest off, which is Belady's rule."""
        distances = np.full(self._pages.count, math.inf, np.float32)
        for tile, first in self._first_pages.items():
            distance = (tile.uses[-1] - self.now) * (_CLEAN_BIAS if tile.is_clean else 1)
            distances[first : first + tile.pages] = -1 if tile in pinned else distance
        nearest = sliding(np.minimum, distances, size)
        if nearest.max() < 0:
            return None
        taken = np.concatenate([[0], np.cumsum(distances < math.inf)])
        start = int(
            np.where(nearest == nearest.max(), taken[size:] - taken[:-size], size + 1).argmin()
        )
        for tile, first in list(self._first_pages.items()):
            if first < start + size and start < first + tile.pages:
                self.evict(tile)
        return start

    def _load_at(self, tile: Tile, first: int, sources: tuple[int, ...]) -> None:
        assert tile.backing is not None
        purpose = Purpose.FILL
        if tile.value.op.kind == CONSTANT:
            purpose = Purpose.RELOAD if tile.was_loaded else Purpose.LOAD
            if tile.was_loaded:
                self._note(sources, "weights are loaded again, since TCM is full")
            tile.was_loaded = True
        self._transfer(purpose, tile, tile.backing, self._assign(tile, first), sources)

    def _assign_in_a_row(self, results: Sequence[Tile], first: int) -> int:
        for tile in results:
            self._assign(tile, first, is_original=True)
            first += tile.pages
        return first

    def _assign(self, tile: Tile, first: int, is_original: bool = False) -> int:
        over = self._pages.take(first, tile.pages, len(self._builder.buffers))
        place = (Memory.TCM, first * TCM_PAGE_BYTES, tile.pages * TCM_PAGE_BYTES, over)
        tile.resident = self._builder.add_buffer(tile.value, *place, is_original)
        self._first_pages[tile] = first
        return tile.resident

    def _free(self, tile: Tile) -> None:
        assert tile.resident is not None
        self._pages.release(
            self._first_pages.pop(tile), tile.pages, self._builder.done_at(tile.resident)
        )

    def _transfer(
        self, purpose: Purpose, tile: Tile, source: int, target: int, sources: tuple[int, ...]
    ) -> None:
        builder = self._builder
        # Weights arrive in whole pages, which is how Qualcomm's compiler counts its reads too.
        size = tile.pages * TCM_PAGE_BYTES if tile.value.op.kind == CONSTANT else tile.nbytes
        work, waits = transfer_work(size), builder.waits([source], [target])
        cycles = transfer_cycles(work, builder.machine)
        task = Transfer(purpose, Unit.DMA, cycles, waits, sources, source, target, work=work)
        builder.add_task(task, [source], [target])

    def _note(self, sources: tuple[int, ...], text: str) -> None:
        if sources:
            self.notes[Note(sources[0], "place", text)] = None
