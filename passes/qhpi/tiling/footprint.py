"""The TCM that one tile of an op takes, found by building it."""

from msgspec import Struct

from qcompiler.passes.qhpi.graph.callbacks import build
from qcompiler.passes.qhpi.graph.nodes import CONSTANT, Node, Value, walk
from qcompiler.passes.qhpi.kernels.matching import candidates, memory_for
from qcompiler.qhpi import Layout, MemLoc, Shape, Signature, Storage
from qcompiler.qhpi.layouts import stored_bytes
from qcompiler.runtime.program import TCM_PAGE_BYTES

_BLOCKED = Signature(storage=Storage.INDIRECT)


class Footprint(Struct, frozen=True):
    """Bytes of TCM, in whole pages."""

    outputs: int
    inputs: int
    constants: int
    largest: int
    """The largest operand that is no constant."""

    @property
    def total(self) -> int:
        return self.outputs + self.inputs + self.constants

    @property
    def needed(self) -> int:
        """The least TCM that is sure to do: a copy into another layout holds two at once."""
        return max(self.total, 2 * self.largest)

    @property
    def activations(self) -> float:
        """The size that tiles are cut to. A halo may make the inputs three times the output."""
        return max(self.outputs, self.inputs / 3)


def in_pages(size: int) -> int:
    return -(-size // TCM_PAGE_BYTES) * TCM_PAGE_BYTES


def footprint(op: Node) -> Footprint:
    values, settings = op.operands + op.results, op.graph.settings
    if found := candidates(op):
        signatures = (*found[0].inputs, *found[0].outputs)
        sizes = [
            in_pages(stored_bytes(value.definition, layout))
            if memory_for(value, signature, layout, settings) == MemLoc.TCM_ONLY
            else 0
            for value, signature, layout in zip(values, signatures, found[0].layouts, strict=True)
        ]
    else:  # A callback will replace it, with ops that are likely to want blocks.
        layouts = (
            _BLOCKED.layout_for(v.definition) if len(v.shape) == 4 else Layout.FLAT_6
            for v in values
        )
        sizes = [
            in_pages(
                value.definition.nbytes
                if value.is_constant
                else stored_bytes(value.definition, layout)
            )
            for value, layout in zip(values, layouts, strict=True)
        ]
    count = len(op.operands)
    inputs = [s for s, value in zip(sizes, op.operands, strict=False) if value.op.kind != CONSTANT]
    outputs = sizes[count:]
    return Footprint(
        sum(outputs), sum(inputs), sum(sizes[:count]) - sum(inputs), max(inputs + outputs)
    )


def build_tile(op: Node, start: Shape, extent: Shape) -> list[Value]:
    """Return the results of one tile. An op that cannot be tiled is copied whole."""
    if op.info.build_tile:
        results = build(op, "build_tile", op.info.build_tile, start, extent)
        if results != op.results:
            return results
    definitions = [result.definition for result in op.results]
    return Node(op.graph, op.kind, op.operands, definitions, sources=op.sources).results


def new_ops(op: Node, results: list[Value], known: set[Node]) -> list[Node]:
    """Return the package ops of a tile, which take the layouts of `op` if they are its like."""
    made = [node for node in walk((result.op for result in results), known) if node.is_package_op]
    for node in made:
        if node.kind == op.kind:
            node.prefers = op.prefers
    return made


def probe(op: Node, extent: Shape, known: set[Node]) -> Footprint:
    """Measure a tile in the middle of an op, where halos reach out on both sides."""
    whole = op.results[op.info.tile_output].shape
    start = tuple([size // n // 2 * n for size, n in zip(whole, extent, strict=True)])
    footprints = map(footprint, new_ops(op, build_tile(op, start, extent), known))
    return max(footprints, key=lambda found: found.needed, default=Footprint(0, 0, 0, 0))
