"""A graph with kernels as a sequence of steps, each of which becomes one task."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from qcompiler.errors import OptionError
from qcompiler.passes.qhpi.graph.callbacks import call
from qcompiler.passes.qhpi.graph.model import Graph
from qcompiler.passes.qhpi.graph.nodes import CONSTANT, COPY, SHAPE, VIEW, Box, Node, Value
from qcompiler.passes.qhpi.kernels.tensors import unplaced
from qcompiler.passes.qhpi.kernels.views import padding_of
from qcompiler.qhpi import (
    ElementType,
    Kernel,
    Layout,
    MemLoc,
    OutputDef,
    Resource,
    Signature,
    Tensor,
    Work,
)
from qcompiler.qhpi.layouts import is_flat
from qcompiler.runtime.program import Unit
from qcompiler.runtime.timing.costs import (
    contiguous_runs,
    launch_cycles,
    launch_work,
    transfer_cycles,
    transfer_work,
)

COPY_OP = "q::Copy"
"""The one op that the compiler knows by name: (source, the box as a parameter)."""
_UNITS = {
    Resource.MAIN: Unit.MAIN,
    Resource.HVX: Unit.HVX,
    Resource.HMX: Unit.HMX,
    Resource.EXCLUSIVE: Unit.ALL,
}


class Step(Struct, frozen=True):
    """A launch, or without a kernel a transfer of `box`."""

    node: Node
    kernel: Kernel | None
    inputs: Sequence[Value]
    reads: list[Value]
    """The tiles under the inputs, each once."""
    box: Box | None
    unit: Unit
    work: Work
    cycles: float


def steps_of(graph: Graph) -> list[Step]:
    """A copy takes a step for each piece. Those bound for DDR follow the piece's producer at
    once, so that it leaves TCM early."""
    maker = _StepMaker(graph)
    stores: dict[Node, list[tuple[Node, int]]] = defaultdict(list)
    moved = set()
    for op in graph.ops:
        if op.kind == COPY and op.results[0].memory == MemLoc.DDR_ONLY:
            for position, tile in enumerate(op.operands):
                if tile.memory == MemLoc.TCM_ONLY:
                    route = [(op, position)]
                    if tile.op.kind == COPY:  # A staging copy, with one piece.
                        route.insert(0, (tile.op, 0))
                        tile = tile.op.operands[0]
                    stores[tile.op] += route
                    moved.update(route)
    steps = []
    for op in graph.ops:
        if op.kind == COPY:
            pieces = [(op, at) for at in range(len(op.operands)) if (op, at) not in moved]
        else:
            steps.append(maker.launch(op))
            pieces = stores[op]
        steps += [maker.piece(*piece) for piece in pieces]
    return steps


class _StepMaker:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._machine = graph.settings.machine
        self._costs: dict[object, tuple[Work, float]] = {}
        self._parameters: dict[Box, Value] = {}

    def launch(self, op: Node) -> Step:
        if op.kernel is None:
            raise OptionError(f"{op.kind} has no kernel yet: run qhpi-select-kernels first")
        return self._launch(op, op.info.kernels[op.kernel], op.operands, None)

    def piece(self, copy: Node, position: int) -> Step:
        source, target, box = copy.operands[position], copy.results[0], copy.detail[position]
        in_tcm = source.memory == target.memory == MemLoc.TCM_ONLY
        if in_tcm or not (is_flat(source.layout) and is_flat(target.layout)):
            kernel = self._graph.registry.ops[COPY_OP].kernels[0]
            return self._launch(copy, kernel, [source, self._parameter(box)], box)
        size = source.definition.with_shape(box.extent).nbytes
        runs = contiguous_runs(box.extent, source.shape, target.shape)
        in_ddr = MemLoc.TCM_ONLY not in (source.memory, target.memory)
        work = transfer_work(size * (2 if in_ddr else 1), runs)  # Read there, and written.
        cycles = transfer_cycles(work, self._machine)
        return Step(copy, None, [source], [source], box, Unit.DMA, work, cycles)

    def _launch(self, op: Node, kernel: Kernel, inputs: list[Value], box: Box | None) -> Step:
        reads = [
            tile
            for value in inputs
            if value.op.kind != SHAPE
            for tile in (value.op.operands if value.op.kind == VIEW else [value])
        ]
        key = (kernel, *map(_seen_by_cost, op.results), *map(_seen_by_cost, inputs))
        if key not in self._costs:
            outputs = _tensors(op.results, kernel.output_signatures(len(op.results)))
            tensors = _tensors(inputs, kernel.input_signatures(len(inputs)))
            machine = self._machine
            work = call(op, "cost", launch_work, kernel, outputs, tensors, machine)
            self._costs[key] = work, launch_cycles(work, kernel.slices(machine), machine)
        unit = _UNITS[kernel.resources]
        return Step(op, kernel, inputs, [*dict.fromkeys(reads)], box, unit, *self._costs[key])

    def _parameter(self, box: Box) -> Value:
        if box not in self._parameters:
            numbers = np.array(box, np.int32).reshape(1, 1, 1, -1)
            definition = OutputDef(ElementType.INT32, numbers.shape)
            value = Node(self._graph, CONSTANT, (), [definition], numbers).results[0]
            value.layout, value.memory = Layout.FLAT_4, MemLoc.DDR_ONLY
            self._parameters[box] = value
        return self._parameters[box]


def _seen_by_cost(value: Value) -> object:
    if value.op.kind == CONSTANT:
        return value
    return value.definition, value.layout, value.memory, padding_of(value)


def _tensors(values: Sequence[Value], signatures: Sequence[Signature]) -> list[Tensor]:
    return [
        unplaced(value, signature, value.layout, value.memory, padding_of(value))
        for value, signature in zip(values, signatures, strict=True)
    ]
