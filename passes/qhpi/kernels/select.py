"""Gives each tile its kernel, and each operand the layout and memory that the kernel wants.

    %y = qhpi.op "q::HmxConv"(%x, weights %w) prefers "convolve"
becomes
    %c = qhpi.copy(%x[...] at [...]) : !qhpi.tensor<... as crouton_8 in tcm>
    %y = qhpi.op "q::HmxConv"(%c, weights %w) kernel "convolve" : !qhpi.tensor<... in tcm>

DMA moves only flat boxes, so a copy between DDR and a blocked layout is staged in flat TCM.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from qcompiler.passes.qhpi.graph.model import Graph
from qcompiler.passes.qhpi.graph.nodes import CONSTANT, COPY, SHAPE, VIEW, Box, Node, Value
from qcompiler.passes.qhpi.graph.passes import GraphPass
from qcompiler.passes.qhpi.kernels.matching import (
    matches,
    memory_for,
    no_kernel_error,
    takes_any_layout,
)
from qcompiler.passes.qhpi.kernels.thin_slices import Joined, joined_thin_slices
from qcompiler.passes.qhpi.kernels.views import is_readable_in_place, pieces_of
from qcompiler.passes.qhpi.tiling.footprint import footprint, in_pages
from qcompiler.passes.qhpi.tiling.shapes import check_fit
from qcompiler.qhpi import AnyLayout, Layout, MemLoc, OutputDef, Signature, Storage
from qcompiler.qhpi.layouts import flat_layout, is_flat, layout_name, stored_bytes

TCM, DDR = MemLoc.TCM_ONLY, MemLoc.DDR_ONLY
_MOST_HELD = 0.75
"""The share of TCM that one launch may hold, through whole tiles of which it reads a part."""


@dataclass(frozen=True)
class SelectKernelsPass(GraphPass):
    name = "qhpi-select-kernels"

    def transform(self, graph: Graph) -> None:
        _Selector(graph).run()


class _Selector:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._settings = graph.settings
        self._ops: list[Node] = []
        self._needs: dict[Node, int] = {}
        """The TCM of the tiles that come near to filling it."""
        self._copies: dict[tuple[Value, AnyLayout, MemLoc], Value] = {}
        self._joined: dict[Joined, Value] = {}

    def run(self) -> None:
        graph = self._graph
        if len(graph.registry.packages) > 1:
            graph.link()  # A plugin's predicate may ask for an op's consumers.
        for value in graph.inputs:
            value.layout, value.memory = flat_layout(len(value.shape)), DDR
        chosen = {op: next(matches(op), None) for op in graph.ops}
        if unmatched := [op for op, option in chosen.items() if option is None]:
            raise no_kernel_error(unmatched)
        for op, option in chosen.items():
            assert option is not None
            op.prefers = op.kernel = option.position
            for result, signature, layout in zip(
                op.results, option.outputs, option.output_layouts, strict=True
            ):
                result.layout = layout
                result.memory = memory_for(result, signature, layout, self._settings)
            self._prepare_inputs(op, list(zip(option.inputs, option.input_layouts, strict=True)))
            op.prefers = None
            self._ops.append(op)
            unit, giving = option.kernel.resources.name, layout_name(op.results[0].layout)
            text = f"{op.kind}: kernel {option.kernel.name} on {unit}, giving {giving}"
            graph.note(op.sources, "kernel", text)
        check_fit(graph, self._needs)
        outputs: list[Value] = []
        for value in graph.sink.operands:
            is_ready = value.op.is_package_op and value.memory == DDR and is_flat(value.layout)
            if not is_ready or value in outputs:
                sources = next((t.op.sources for t, _ in pieces_of(value) if t.op.sources), ())
                value = self._gather(value, flat_layout(len(value.shape)), DDR, sources)
            outputs.append(value)
        graph.sink.operands, graph.ops = outputs, self._ops

    def _prepare_inputs(self, op: Node, wanted: list[tuple[Signature, AnyLayout]]) -> None:
        places = [self._place(value, *own) for value, own in zip(op.operands, wanted, strict=True)]
        in_place = [is_there for _, _, is_there in places]
        if self._settings.has_tcm:
            in_tcm = [result for result in op.results if result.memory == TCM]
            held = sum([in_pages(stored_bytes(own.definition, own.layout)) for own in in_tcm])
            for value, (layout, memory, is_there) in zip(op.operands, places, strict=True):
                if memory == TCM:
                    for tile in (
                        value.op.operands if value.op.kind == VIEW and is_there else [value]
                    ):
                        held += in_pages(stored_bytes(tile.definition, layout))
            if held > _MOST_HELD * self._settings.machine.tcm_bytes:
                self._needs[op] = footprint(op).needed
                in_place = [
                    is_there and (value.op.kind != VIEW or memory == DDR)
                    for value, (_, memory, is_there) in zip(op.operands, places, strict=True)
                ]
        for position, (value, (layout, memory, _)) in enumerate(
            zip(op.operands, places, strict=True)
        ):
            if in_place[position]:
                if value.op.kind in (VIEW, SHAPE):
                    value.layout, value.memory = layout, memory
            else:
                op.operands[position] = self._copy(value, layout, memory, op.sources)

    def _place(
        self, value: Value, signature: Signature, layout: AnyLayout
    ) -> tuple[AnyLayout, MemLoc, bool]:
        """Return the layout and the memory of an input, and whether it is there already."""
        if value.op.kind == SHAPE:
            return Layout.SHAPE_ONLY, MemLoc.DDR_OR_TCM, True
        if value.op.kind == CONSTANT:
            return layout, memory_for(value, signature, layout, self._settings), False
        tiles = value.op.operands if value.op.kind == VIEW else [value]
        own = tiles[0].layout
        if takes_any_layout(signature) and own != Layout.ANY:
            suits = (
                signature.storage != Storage.INDIRECT
                if is_flat(own)
                else signature.is_indirect(own)
            )
            layout = own if suits else layout
        memory = memory_for(value, signature, layout, self._settings)
        is_there = all(tile.memory == memory for tile in tiles)
        return layout, memory, is_there and is_readable_in_place(value, signature, layout)

    def _copy(
        self, value: Value, layout: AnyLayout, memory: MemLoc, sources: tuple[int, ...]
    ) -> Value:
        key = (value, layout, memory)
        if key not in self._copies:
            if value.op.kind == CONSTANT:
                data, origin = value.op.detail, value.op.sources
                node = Node(self._graph, CONSTANT, (), [value.definition], data, origin)
                node.results[0].layout, node.results[0].memory = layout, memory
                self._copies[key] = node.results[0]
            else:
                self._copies[key] = self._gather(value, layout, memory, sources)
                if self._copies[key].op.operands[0].memory == memory:
                    self._graph.note(
                        sources, "kernel", f"an input is copied into {layout_name(layout)}"
                    )
        return self._copies[key]

    def _gather(
        self, value: Value, layout: AnyLayout, memory: MemLoc, sources: tuple[int, ...]
    ) -> Value:
        pieces = pieces_of(value)
        if memory == TCM and (found := joined_thin_slices(value, self._settings.machine.tcm_bytes)):
            joined, window = found
            if joined not in self._joined:
                whole, flat = (
                    value.definition.with_shape(joined.shape),
                    flat_layout(len(joined.shape)),
                )
                self._joined[joined] = self._assemble(joined.pieces, whole, flat, DDR, sources)
                text = "an input goes through DDR, as each tile reads a part of more than TCM holds"
                self._graph.note(sources, "kernel", text)
            pieces = [(self._joined[joined], window)]
        return self._assemble(pieces, value.definition, layout, memory, sources)

    def _assemble(
        self,
        parts: Sequence[tuple[Value, Box]],
        definition: OutputDef,
        layout: AnyLayout,
        memory: MemLoc,
        sources: tuple[int, ...],
    ) -> Value:
        flat, origin = flat_layout(len(definition.shape)), (0,) * len(definition.shape)
        pieces = []
        for tile, box in parts:
            if tile.op.kind == CONSTANT:
                tile = self._copy(tile, flat, DDR, sources)
            blocked_end = memory if is_flat(tile.layout) else tile.memory
            if (
                tile.memory != memory
                and is_flat(tile.layout) != is_flat(layout)
                and blocked_end == TCM
            ):
                part = [(tile, Box(box.source_start, origin, box.extent))]
                tile = self._new_copy(part, definition.with_shape(box.extent), flat, TCM, sources)
                box = Box(origin, box.target_start, box.extent)
            pieces.append((tile, box))
        return self._new_copy(pieces, definition, layout, memory, sources)

    def _new_copy(
        self,
        pieces: list[tuple[Value, Box]],
        definition: OutputDef,
        layout: AnyLayout,
        memory: MemLoc,
        sources: tuple[int, ...],
    ) -> Value:
        tiles, boxes = zip(*pieces, strict=True)
        node = Node(self._graph, COPY, tiles, [definition], boxes, sources)
        node.results[0].layout, node.results[0].memory = layout, memory
        self._ops.append(node)
        return node.results[0]
