"""What placement knows about each tile, and which tiles to send out of TCM ahead of need."""

import heapq
from collections.abc import Iterator, Sequence

from qcompiler.passes.htp.placement.steps import Step
from qcompiler.passes.qhpi.graph.nodes import CONSTANT, Value
from qcompiler.qhpi import MemLoc
from qcompiler.qhpi.layouts import stored_bytes
from qcompiler.runtime.program import TCM_PAGE_BYTES


class Tile:
    __slots__ = ("backing", "nbytes", "pages", "resident", "uses", "value", "was_loaded")

    def __init__(self, value: Value) -> None:
        self.value = value
        self.nbytes = stored_bytes(value.definition, value.layout)
        self.pages = -(-self.nbytes // TCM_PAGE_BYTES) if value.memory == MemLoc.TCM_ONLY else 0
        """0 for a tile that stays in DDR."""
        self.uses: list[int] = []
        """The steps that have yet to read or write it, the next one last."""
        self.resident: int | None = None
        """Its buffer in TCM."""
        self.backing: int | None = None
        """Its buffer in DDR."""
        self.was_loaded = False

    @property
    def is_clean(self) -> bool:
        """Whether it can leave TCM without a spill."""
        return self.backing is not None or self.value.op.kind == CONSTANT


def tiles_of(steps: Sequence[Step]) -> dict[Value, Tile]:
    tiles: dict[Value, Tile] = {}
    for index in reversed(range(len(steps))):
        for value in steps[index].reads + steps[index].node.results:
            if value not in tiles:
                tiles[value] = Tile(value)
            tiles[value].uses.append(index)
    return tiles


def early_evictions(steps: Sequence[Step], pages: int) -> Iterator[tuple[Value, int]]:
    """Yield the tiles that Belady's rule drops from a TCM of `pages`, each with its last step.

    If they leave right after that step, their spills overlap work and make room for prefetches.
    """
    tiles = tiles_of(steps)
    last_used: dict[Value, int] = {}
    farthest: list[tuple[int, int, int, Value]] = []
    used = 0
    for index, step in enumerate(steps):
        operands = [value for value in step.reads + step.node.results if tiles[value].pages]
        used += sum(tiles[value].pages for value in operands if value not in last_used)
        last_used.update(dict.fromkeys(operands, index))
        while used > pages and farthest:
            *_, since, _, victim = heapq.heappop(farthest)
            if last_used.get(victim) == since:
                yield victim, last_used.pop(victim)
                used -= tiles[victim].pages
        for position, value in enumerate(operands):
            uses = tiles[value].uses
            uses.pop()
            if uses:
                heapq.heappush(farthest, (-uses[-1], index, position, value))
            else:
                del last_used[value]
                used -= tiles[value].pages
