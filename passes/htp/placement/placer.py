"""Walks the steps once, giving addresses and adding loads, spills, fills and reuse edges."""

from collections.abc import Collection, Sequence

from qcompiler.passes.htp.placement.allocator import Allocator
from qcompiler.passes.htp.placement.builder import Placed, ProgramBuilder
from qcompiler.passes.htp.placement.scratch import aligned
from qcompiler.passes.htp.placement.steps import COPY_OP, Step
from qcompiler.passes.htp.placement.tiles import Tile, early_evictions, tiles_of
from qcompiler.passes.qhpi.graph.model import Graph
from qcompiler.passes.qhpi.graph.nodes import CONSTANT, COPY, SHAPE, VIEW, Value
from qcompiler.passes.qhpi.kernels.views import origin_of
from qcompiler.qhpi import Array
from qcompiler.runtime.program import (
    TCM_PAGE_BYTES,
    Launch,
    Memory,
    Piece,
    Program,
    Purpose,
    Transfer,
    View,
)


def place(graph: Graph, steps: Sequence[Step], headroom: float) -> Placed:
    """Where TCM overflows, `headroom` is the share to keep free, by sending tiles out early."""
    return _Placer(graph, steps, headroom).run()


class _Placer:
    def __init__(self, graph: Graph, steps: Sequence[Step], headroom: float) -> None:
        self._graph, self._steps = graph, steps
        self._machine = graph.settings.machine
        self._page_count = self._machine.tcm_bytes // TCM_PAGE_BYTES
        self._builder = ProgramBuilder(self._machine)
        self._allocator = Allocator(self._builder, self._page_count)
        self._tiles = tiles_of(steps)
        self._constants: list[Array] = []
        self._evictions: Collection[tuple[Value, int]] = ()
        may_overflow = sum(tile.pages for tile in self._tiles.values()) > self._page_count
        if headroom and may_overflow and any(early_evictions(steps, self._page_count)):
            self._evictions = set(early_evictions(steps, int(self._page_count * (1 - headroom))))

    def run(self) -> Placed:
        graph, builder = self._graph, self._builder
        inputs = self._lay_out(graph.inputs, Memory.INPUT)
        outputs = self._lay_out(graph.sink.operands, Memory.OUTPUT)
        for index, step in enumerate(self._steps):
            self._allocator.now = index
            self._place(index, step)
        order = list(range(len(builder.tasks)))
        formats, notes = builder.stored_formats(), list(graph.notes | self._allocator.notes)
        program = Program(
            self._machine, formats, builder.buffers, builder.tasks, order, inputs, outputs, notes
        )
        return Placed(program, self._constants)

    def _lay_out(self, values: Sequence[Value], memory: Memory) -> list[int]:
        buffers, offset = [], 0
        for value in values:
            tile = self._tiles.setdefault(value, Tile(value))
            tile.backing = self._builder.add_buffer(value, memory, offset, tile.nbytes, (), True)
            buffers.append(tile.backing)
            offset += aligned(tile.nbytes)
        return buffers

    def _place(self, index: int, step: Step) -> None:
        reads = [self._tiles[value] for value in step.reads]
        writes = [self._tiles[value] for value in step.node.results]
        for tile in reads:
            if tile.backing is None and tile.value.op.kind == CONSTANT:
                position = len(self._constants)
                tile.backing = self._builder.add_buffer(
                    tile.value, Memory.CONSTANT, position, tile.nbytes
                )
                self._constants.append(tile.value.op.detail)
        for tile in writes:
            if tile.backing is None and not tile.pages:
                self._allocator.add_backing(tile, is_original=True)
        self._allocate(step, reads, writes)
        self._add_task(step, reads, writes)
        for tile in reads + writes:
            tile.uses.pop()
            if not tile.uses:
                self._allocator.retire(tile)
            elif (tile.value, index) in self._evictions and tile.uses[-1] > index + 1:
                self._allocator.evict(tile)

    def _allocate(self, step: Step, reads: list[Tile], writes: list[Tile]) -> None:
        """Bring the inputs into TCM, and find room for the outputs."""
        allocator, sources = self._allocator, step.node.sources
        fresh = [tile for tile in writes if tile.pages and tile.resident is None]
        pinned = {*reads, *writes}
        if not self._is_tight_copy(step, fresh) and all(
            allocator.load(tile, pinned, sources)
            for tile in reads
            if tile.pages and tile.resident is None
        ):
            if self._may_overwrite(step, reads, writes):
                allocator.reuse_in_place(reads[0], fresh.pop(0))
            at = self._builder.earliest_start(step.unit, map(_buffer, reads))
            if allocator.reserve(fresh, pinned, at):
                return
        allocator.repack(fresh, [tile for tile in reads if tile.pages], sources)

    def _is_tight_copy(self, step: Step, fresh: list[Tile]) -> bool:
        """Tell whether a copy's target, if put in the middle, could lock a later piece out."""
        if step.node.kind != COPY or not fresh or len(step.node.operands) == 1:
            return False
        largest = max(self._tiles[piece].pages for piece in step.node.operands)
        return 2 * largest + fresh[0].pages > self._page_count

    def _may_overwrite(self, step: Step, reads: list[Tile], writes: list[Tile]) -> bool:
        if not (step.kernel and step.kernel.source_destructive and reads and len(writes) == 1):
            return False
        source, target = reads[0], writes[0]
        return (
            source.value is step.inputs[0]
            and len(source.uses) == 1
            and source.pages == target.pages > 0
            and (source.nbytes, source.value.shape) == (target.nbytes, target.value.shape)
            and source.value.layout == target.value.layout
            and not any(
                source.value in other.op.operands
                for other in step.inputs[1:]
                if other.op.kind == VIEW
            )
        )

    def _add_task(self, step: Step, reads: list[Tile], writes: list[Tile]) -> None:
        builder, node = self._builder, step.node
        sources, targets = list(map(_buffer, reads)), tuple(map(_buffer, writes))
        common = (step.unit, step.cycles, builder.waits(sources, targets), node.sources)
        task: Launch | Transfer
        if step.kernel is None:
            assert step.box
            ends = (builder.buffers[sources[0]].memory, builder.buffers[targets[0]].memory)
            task = Transfer(_purpose(*ends), *common, sources[0], targets[0], *step.box, step.work)
        else:
            task = Launch(
                Purpose.LAYOUT if node.kind == COPY else Purpose.COMPUTE,
                *common,
                COPY_OP if node.kind == COPY else node.kind,
                step.kernel.name,
                step.kernel.slices(self._machine),
                targets,
                tuple(map(self._view, step.inputs)),
                step.kernel.sync_block_size > 0,
                step.work,
            )
        builder.add_task(task, sources, targets)

    def _view(self, value: Value) -> View:
        if value.op.kind in (VIEW, SHAPE):
            pieces = zip(value.op.operands, value.op.detail or (), strict=True)
            placed = [Piece(_buffer(self._tiles[tile]), origin_of(box)) for tile, box in pieces]
        else:
            placed = [Piece(_buffer(self._tiles[value]), (0,) * len(value.shape))]
        return View(self._builder.format(value), tuple(placed))


def _buffer(tile: Tile) -> int:
    buffer = tile.resident if tile.pages else tile.backing
    assert buffer is not None
    return buffer


def _purpose(source: Memory, target: Memory) -> Purpose:
    if target == Memory.TCM:
        return Purpose.FILL if source == Memory.SCRATCH else Purpose.LOAD
    return Purpose.STORE if target == Memory.OUTPUT else Purpose.SPILL
