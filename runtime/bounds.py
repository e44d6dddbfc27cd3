"""Checks that keep any blob, however it was made, inside its memories and lists.

They make a program safe to bind, time and run; `checked.py` finds out whether it is right.
What a view must cover depends on its kernel's storage, so binding checks that.
"""

import math
from collections.abc import Iterable, Sequence

from qcompiler.errors import BlobError, PackageError
from qcompiler.limits import MAX_AREA_BYTES, MAX_BLOCKS, MAX_RANK, MAX_TENSOR_BYTES
from qcompiler.qhpi import Array, ElementType, Layout, Signature, chunked_layout
from qcompiler.runtime.manifest import Graph, Manifest, Partition, needs_litert
from qcompiler.runtime.memory import BufferGeometry
from qcompiler.runtime.program import (
    DDR_ALIGNMENT,
    TCM_PAGE_BYTES,
    Buffer,
    Format,
    Launch,
    Memory,
    Program,
    Transfer,
    Unit,
    View,
)
from qcompiler.targets.figures import machine_fault

_WRITABLE = (Memory.TCM, Memory.OUTPUT, Memory.SCRATCH)
_EDGE_TYPES = {
    1: ("BOOL", "INT4", "INT8", "UINT8"),
    2: ("INT16", "UINT16", "FLOAT16"),
    4: ("INT32", "UINT32", "FLOAT32"),
    8: ("INT64",),
}
"""The types that a partition's inputs and outputs may have, by the size of an element."""


def check_manifest(manifest: Manifest, constants: Sequence[Array]) -> None:
    """Raise BlobError unless every program is safe and every reference leads somewhere."""
    graphs = {graph.index: graph for graph in manifest.graphs}
    if not graphs or len(graphs) != len(manifest.graphs):
        raise BlobError("it has no graph, or two with one index")
    for graph in manifest.graphs:
        _check_graph(graph, constants)
    for entry in manifest.signatures:
        if entry.graph not in graphs:
            raise BlobError(f"signature {entry.key!r} needs graph {entry.graph}, which is missing")
        tensors = [*entry.inputs.values(), *entry.outputs.values()]
        _check_indices(f"signature {entry.key!r}", "tensor", tensors, graphs[entry.graph].tensors)


def check_program(program: Program, constants: Sequence[Array]) -> None:
    """Raise BlobError if a program could lead outside its memories or its lists."""
    if fault := machine_fault(program.machine):
        raise BlobError(f"the machine's {fault}")
    _ProgramCheck(program, constants).run()
    _check_order(program)


def _check_indices(owner: str, kind: str, indices: Iterable[int], items: Sequence[object]) -> None:
    for index in indices:
        if not 0 <= index < len(items):
            raise BlobError(f"{owner} refers to {kind} {index}, and there are {len(items)}")


def _check_graph(graph: Graph, constants: Sequence[Array]) -> None:
    name = f"graph {graph.index}"
    for position, tensor in enumerate(graph.tensors):
        if tensor.index != position:
            raise BlobError(f"{name} lists tensor {tensor.index} at position {position}")
        if not _is_possible(tensor.shape):
            raise BlobError(f"tensor {position} of {name} has the impossible shape {tensor.shape}")
    _check_indices(name, "tensor", (*graph.inputs, *graph.outputs), graph.tensors)
    for position, node in enumerate(graph.nodes):
        if node.index != position:
            raise BlobError(f"{name} lists node {node.index} at position {position}")
        operands = [index for index in (*node.inputs, *node.outputs) if index != -1]
        _check_indices(f"node {position}", "tensor", operands, graph.tensors)
        if node.partition is not None:
            _check_indices(f"node {position}", "partition", [node.partition], graph.partitions)
    for position, partition in enumerate(graph.partitions):
        try:
            check_program(partition.program, constants)
            _check_partition(partition, graph)
        except BlobError as error:
            raise BlobError(f"in partition {position} of {name}, {error}") from error
    if not needs_litert(graph):
        given = set(graph.inputs)
        for position, partition in enumerate(graph.partitions):
            if absent := set(partition.inputs) - given - set(partition.state):
                raise BlobError(f"nothing gives tensor {min(absent)} to partition {position}")
            given.update(partition.outputs)


def _is_possible(shape: Sequence[int]) -> bool:
    """No dimension of an empty tensor may be absurd either."""
    return (
        len(shape) <= MAX_RANK
        and min(shape, default=0) >= 0
        and math.prod(filter(None, shape)) <= MAX_TENSOR_BYTES
    )


def _check_partition(partition: Partition, graph: Graph) -> None:
    program = partition.program
    worked_for = {node for task in program.tasks for node in task.nodes}
    noted = {note.node for note in program.notes}
    _check_indices("the program", "node", {*partition.nodes, *worked_for, *noted}, graph.nodes)
    held = {region.tensor for buffer in program.buffers for region in buffer.regions}
    _check_indices(
        "the program", "tensor", {*partition.inputs, *partition.outputs, *held}, graph.tensors
    )
    if not set(partition.state) <= set(partition.inputs):
        raise BlobError(f"the variables {partition.state} are not all inputs")
    for tensors, buffers in (
        (partition.inputs, program.inputs),
        (partition.outputs + partition.state, program.outputs),
    ):
        if len(tensors) != len(buffers):
            raise BlobError(f"the tensors {tensors} are paired with the buffers {buffers}")
        for tensor, buffer in zip(tensors, buffers, strict=True):
            shape = graph.tensors[tensor].shape
            stored = program.formats[program.buffers[buffer].format]
            if math.prod(shape) != math.prod(stored.shape):
                raise BlobError(f"tensor {tensor} has the shape {shape}, its buffer {stored.shape}")
            if (name := graph.tensors[tensor].type) not in _EDGE_TYPES[stored.type.size]:
                raise BlobError(f"tensor {tensor} is {name!r}, and its buffer {stored.type.name}")


def _check_order(program: Program) -> None:
    if sorted(program.issue_order) != list(range(len(program.tasks))):
        raise BlobError("the issue order does not list each task once")
    issued = [False] * len(program.tasks)
    for index in program.issue_order:
        for wait in program.tasks[index].waits:
            if not (0 <= wait < index and issued[wait]):
                raise BlobError(f"task {index} waits for task {wait}, which does not come first")
        issued[index] = True


def _checked_geometry(index: int, stored: Format) -> BufferGeometry:
    def fault(text: str) -> BlobError:
        return BlobError(f"format {index} ({stored.type.name}, shape {stored.shape}) {text}")

    if not _is_possible(stored.shape):
        raise fault("has an impossible shape")
    if stored.type in (ElementType.ANY, ElementType.INVALID) or stored.layout == Layout.ANY:
        raise fault("has no definite type and layout")
    if not (0 <= stored.stepsize < math.inf and abs(stored.zero_offset) < 1 << 31):
        raise fault(f"has the stepsize {stored.stepsize} and zero offset {stored.zero_offset}")
    try:
        if mismatch := Signature(layout=stored.any_layout).mismatch(stored.definition):
            raise fault(mismatch)
        geometry = BufferGeometry(stored)
    except PackageError as error:
        raise fault(f"has a wrong layout: {error}") from error
    if geometry.nbytes > 2 * MAX_TENSOR_BYTES:  # Padding may add to a tensor's bytes.
        raise fault("is too large")
    return geometry


class _ProgramCheck:
    def __init__(self, program: Program, constants: Sequence[Array]) -> None:
        self._program = program
        self._buffers = program.buffers
        self._constants = constants
        self._geometries = [_checked_geometry(*pair) for pair in enumerate(program.formats)]
        self._blocks_of = [_block_count(geometry) for geometry in self._geometries]
        self._blocks = 0

    def run(self) -> None:
        program = self._program
        # No plan needs more of an area than all of its buffers side by side.
        room = dict.fromkeys(Memory, 0)
        for buffer in self._buffers:
            room[buffer.memory] += buffer.size + TCM_PAGE_BYTES
        room = {memory: min(size, MAX_AREA_BYTES) for memory, size in room.items()}
        room[Memory.TCM] = program.machine.tcm_bytes
        for index, buffer in enumerate(self._buffers):
            if fault := self._buffer_fault(buffer, room[buffer.memory]):
                raise BlobError(f"buffer {index} {fault}")
        _check_indices("the program", "buffer", program.inputs + program.outputs, self._buffers)
        for index in program.inputs + program.outputs:
            if not self._geometry(index).is_flat:
                raise BlobError(f"buffer {index} is an input or an output, and is not flat")
        if any(self._buffers[index].memory != Memory.INPUT for index in program.inputs):
            raise BlobError("an input lies outside the input area")
        for index, task in enumerate(program.tasks):
            fault = (
                self._launch_fault(task) if isinstance(task, Launch) else self._transfer_fault(task)
            )
            if fault:
                raise BlobError(f"task {index} {fault}")
        if self._blocks > MAX_BLOCKS:
            raise BlobError(f"the block tables have {self._blocks} entries, over {MAX_BLOCKS}")

    def _geometry(self, buffer: int) -> BufferGeometry:
        return self._geometries[self._buffers[buffer].format]

    def _buffer_fault(self, buffer: Buffer, room: int) -> str | None:
        if not 0 <= buffer.format < len(self._geometries):
            return f"has the format {buffer.format}, which is missing"
        geometry = self._geometries[buffer.format]
        if not geometry.item_size or not 0 <= buffer.size - geometry.nbytes <= TCM_PAGE_BYTES:
            return f"has {buffer.size} bytes, and its format takes {geometry.nbytes}"
        for region in buffer.regions:
            if {*map(len, (region.start, *(region.part or ())))} != {len(geometry.shape)}:
                return "holds a region of another rank"
        if buffer.memory == Memory.CONSTANT:
            if not 0 <= buffer.offset < len(self._constants):
                return f"is constant {buffer.offset}, which is missing"
            if (size := self._constants[buffer.offset].nbytes) < geometry.nbytes:
                return (
                    f"takes {geometry.nbytes} bytes of constant {buffer.offset}, which has {size}"
                )
        elif buffer.offset % (TCM_PAGE_BYTES if buffer.memory == Memory.TCM else DDR_ALIGNMENT):
            return f"is misaligned, at {buffer.offset} in {buffer.memory.name}"
        elif not 0 <= buffer.offset <= room - buffer.size:
            return f"ends at {buffer.offset + buffer.size}, outside {buffer.memory.name}"
        return None

    def _target_fault(self, buffer: int) -> str | None:
        if not 0 <= buffer < len(self._buffers):
            return f"writes buffer {buffer}, which is missing"
        if (memory := self._buffers[buffer].memory) not in _WRITABLE:
            return f"writes buffer {buffer}, in the {memory.name} area"
        return None

    def _launch_fault(self, launch: Launch) -> str | None:
        threads = self._program.machine.hvx_threads
        most = threads if launch.unit == Unit.HVX else threads + 1 if launch.unit == Unit.ALL else 1
        if launch.unit == Unit.DMA or not 1 <= launch.slices <= most:
            return f"is a launch of {launch.slices} slices on {launch.unit.name}"
        if not launch.outputs:
            return "has no output"
        for buffer in launch.outputs:
            if fault := self._target_fault(buffer):
                return fault
            self._blocks += self._blocks_of[self._buffers[buffer].format]
        for view in launch.inputs:
            if fault := self._view_fault(view):
                return fault
        return None

    def _view_fault(self, view: View) -> str | None:
        if not 0 <= view.format < len(self._geometries):
            return f"reads a view of format {view.format}, which is missing"
        if not view.pieces:
            return "reads a view of nothing" if self._geometries[view.format].nbytes else None
        self._blocks += self._blocks_of[view.format]
        for piece in view.pieces:
            if not 0 <= piece.buffer < len(self._buffers):
                return f"reads buffer {piece.buffer}, which is missing"
            if len(piece.origin) != len(self._geometry(piece.buffer).shape):
                return f"reads buffer {piece.buffer} at {piece.origin}, which has another rank"
        if len(view.pieces) > 1:
            memories = {self._buffers[piece.buffer].memory for piece in view.pieces}
            if len(memories) > 1 or Memory.CONSTANT in memories:
                return "reads a view that spans several memories or constants"
        return None

    def _transfer_fault(self, transfer: Transfer) -> str | None:
        if transfer.unit != Unit.DMA:
            return f"is a transfer on {transfer.unit.name}"
        if not 0 <= transfer.source < len(self._buffers):
            return f"reads buffer {transfer.source}, which is missing"
        if fault := self._target_fault(transfer.target):
            return fault
        source, target = self._geometry(transfer.source), self._geometry(transfer.target)
        extent = transfer.extent
        if not extent:
            same = source.nbytes == target.nbytes
            return None if same else f"copies {source.nbytes} bytes over {target.nbytes}"
        if not (source.is_flat and target.is_flat and source.item_size == target.item_size):
            return "copies a box between buffers that are not flat and alike"
        for start, shape in (
            (transfer.source_start, source.shape),
            (transfer.target_start, target.shape),
        ):
            if not len(start) == len(extent) == len(shape) or not all(
                0 <= at <= at + count <= size
                for at, count, size in zip(start, extent, shape, strict=True)
            ):
                return f"copies the box {extent} at {start}, outside the shape {shape}"
        return None


def _block_count(geometry: BufferGeometry) -> int:
    if geometry.is_flat or not geometry.nbytes:
        return 0
    layout = chunked_layout(geometry.layout)
    return geometry.nbytes // (layout.block_size * geometry.item_size) if layout.is_blocked else 0
