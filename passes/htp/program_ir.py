"""Placed programs as the `htp` dialect, and back."""

from collections.abc import Iterator

from msgspec.structs import astuple
from xdsl.dialects.builtin import (
    ArrayAttr,
    DenseArrayBase,
    IntegerAttr,
    ModuleOp,
    UnitAttr,
    i32,
    i64,
)
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from qcompiler.dialects import htp, qhpi
from qcompiler.dialects.attributes import (
    Box,
    BoxAttr,
    SourceRegionsAttr,
    format_of,
    indices,
    shape_of,
    string,
    tensor_type,
)
from qcompiler.dialects.constants import Constant, ConstantAttr
from qcompiler.dialects.locations import nodes_of
from qcompiler.passes.htp.placement.builder import Placed
from qcompiler.passes.htp.placement.steps import COPY_OP
from qcompiler.passes.qhpi.graph.ir import name_operands, note_ops, read_note
from qcompiler.passes.qhpi.graph.model import Graph
from qcompiler.passes.qhpi.graph.provenance import name_of, stamped
from qcompiler.passes.qhpi.tiling.footprint import in_pages
from qcompiler.passes.settings import configuration
from qcompiler.qhpi import Array, Machine
from qcompiler.qhpi.layouts import stored_bytes
from qcompiler.runtime.program import (
    Buffer,
    Format,
    Launch,
    Memory,
    Note,
    Piece,
    Program,
    Purpose,
    Transfer,
    Unit,
    View,
)
from qcompiler.runtime.program import Region as SourceRegion

_TOKEN = [htp.TokenType()]


def programs(module: ModuleOp) -> Iterator[tuple[htp.ProgramOp, Placed]]:
    for op in module.ops:
        if isinstance(op, htp.ProgramOp):
            yield op, _Reader(configuration(module)[0].machine).read(op)


def write_program(placed: Placed, graph: Graph) -> htp.ProgramOp:
    block = _Writer(placed, graph).write()
    properties = htp.ProgramOp.properties_of(graph.edges)
    op = htp.ProgramOp.create(properties=properties, regions=[Region(block)])
    return stamped(op, graph.own_sources)


class _Writer:
    """Each buffer stands just before the first task that uses it."""

    def __init__(self, placed: Placed, graph: Graph) -> None:
        self._program, self._constants = placed
        self._graph = graph
        self._block = Block()
        self._types = [tensor_type(f.definition, f.any_layout) for f in self._program.formats]
        self._buffers: list[SSAValue] = []
        self._tokens: list[SSAValue] = []

    def write(self) -> Block:
        program = self._program
        self._block.add_ops(note_ops(program.notes))
        for index, value in zip(program.inputs, self._graph.inputs, strict=True):
            self._buffer(index).name_hint = name_of(value.op.sources)
        for index in program.outputs:
            self._buffer(index).name_hint = "output"
        queued = {index: place for place, index in enumerate(program.issue_order)}
        for index, task in enumerate(program.tasks):
            op = self._transfer(task) if isinstance(task, Transfer) else self._launch(task)
            op.cost = htp.CostAttr((float(task.cycles), task.work))
            op.queued = IntegerAttr(queued[index], i64)
            self._tokens.append(self._add(stamped(op, task.nodes)))
            op.done.name_hint = "t"
        return self._block

    def _transfer(self, task: Transfer) -> htp.TaskOp:
        source, target = self._buffer(task.source), self._buffer(task.target)
        target.name_hint = target.name_hint or source.name_hint
        purpose = htp.DirectionAttr(htp.Direction[task.purpose.name])
        properties: dict[str, Attribute] = {"purpose": purpose}
        if task.extent:
            properties["box"] = BoxAttr(Box(task.source_start, task.target_start, task.extent))
        operands = [source, target, *map(self._tokens.__getitem__, task.waits)]
        return htp.TransferOp.create(operands=operands, result_types=_TOKEN, properties=properties)

    def _launch(self, task: Launch) -> htp.TaskOp:
        outs, ins = [*map(self._buffer, task.outputs)], [*map(self._view, task.inputs)]
        labels = qhpi.labels_for(self._graph.registry.ops[task.op], len(ins))
        name_operands(ins, labels, Operation)
        name = name_of(task.nodes) if task.purpose == Purpose.COMPUTE else ins[0].name_hint
        for value in outs:
            value.name_hint = value.name_hint or name
        properties: dict[str, Attribute] = {
            "unit": htp.CoreAttr(htp.Core[task.unit.name]),
            "op": string(task.op),
            "kernel": string(task.kernel),
            "labels": labels,
            "slices": IntegerAttr(task.slices, i64),
            "operandSegmentSizes": DenseArrayBase.from_list(
                i32, [len(outs), len(ins), len(task.waits)]
            ),
        }
        if task.synchronized:
            properties["synchronized"] = UnitAttr()
        operands = [*outs, *ins, *map(self._tokens.__getitem__, task.waits)]
        return htp.LaunchOp.create(operands=operands, result_types=_TOKEN, properties=properties)

    def _view(self, view: View) -> SSAValue:
        buffers, own = (
            [self._buffer(piece.buffer) for piece in view.pieces],
            self._types[view.format],
        )
        if len(buffers) == 1 and buffers[0].type == own and not any(view.pieces[0].origin):
            return buffers[0]
        properties = {"origins": ArrayAttr(indices(piece.origin) for piece in view.pieces)}
        return self._add(
            htp.ViewOp.create(operands=buffers, result_types=[own], properties=properties)
        )

    def _buffer(self, index: int) -> SSAValue:
        for record in self._program.buffers[len(self._buffers) : index + 1]:
            self._buffers.append(self._add(self._buffer_op(record)))
        return self._buffers[index]

    def _buffer_op(self, record: Buffer) -> Operation:
        types = [self._types[record.format]]
        if record.memory == Memory.CONSTANT:
            data = ConstantAttr(Constant(self._constants[record.offset]))
            return htp.ConstantOp.create(result_types=types, properties={"data": data})
        properties: dict[str, Attribute] = {
            "memory": htp.AreaAttr(htp.Area[record.memory.name]),
            "offset": IntegerAttr(record.offset, i64),
        }
        if record.regions:
            regions = tuple(astuple(region)[: 3 if region.part else 2] for region in record.regions)
            properties["source_regions"] = SourceRegionsAttr((regions,))
        return htp.BufferOp.create(result_types=types, properties=properties)

    def _add(self, op: Operation) -> SSAValue:
        self._block.add_op(op)
        return op.results[0]


class _Reader:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._formats: dict[Format, int] = {}
        self._buffers: list[Buffer] = []
        self._constants: list[Array] = []
        self._indices: dict[SSAValue, int] = {}
        """Of each buffer, and of each task."""

    def read(self, program_op: htp.ProgramOp) -> Placed:
        tasks: list[Launch | Transfer] = []
        notes: list[Note] = []
        queued = []
        for op in program_op.body.ops:
            if isinstance(op, qhpi.NoteOp):
                notes.append(read_note(op))
            elif isinstance(op, htp.BufferOp | htp.ConstantOp):
                self._indices[op.result] = len(self._buffers)
                self._buffers.append(self._buffer(op))
            elif isinstance(op, htp.LaunchOp | htp.TransferOp):
                self._indices[op.done] = len(tasks)
                tasks.append(self._task(op))
                queued.append(op.queued.value.data)
        order = sorted(range(len(tasks)), key=queued.__getitem__)
        inputs, outputs = (
            [index for index, buffer in enumerate(self._buffers) if buffer.memory == memory]
            for memory in (Memory.INPUT, Memory.OUTPUT)
        )
        formats = list(self._formats)
        program = Program(
            self._machine, formats, self._buffers, tasks, order, inputs, outputs, notes
        )
        return Placed(program, self._constants)

    def _format(self, value: SSAValue) -> int:
        return self._formats.setdefault(Format.of(*format_of(value)[:2]), len(self._formats))

    def _buffer(self, op: htp.BufferOp | htp.ConstantOp) -> Buffer:
        definition, layout, _ = format_of(op.result)
        size = stored_bytes(definition, layout)
        if isinstance(op, htp.ConstantOp):
            self._constants.append(op.data.data.array(definition.type.dtype, definition.shape))
            return Buffer(Memory.CONSTANT, len(self._constants) - 1, size, self._format(op.result))
        memory = Memory[op.memory.data.name]
        own = op.source_regions.data[0] if op.source_regions else ()
        regions = tuple(SourceRegion(*region) for region in own)
        size = in_pages(size) if memory == Memory.TCM else size
        return Buffer(memory, op.offset.value.data, size, self._format(op.result), regions)

    def _task(self, op: htp.LaunchOp | htp.TransferOp) -> Launch | Transfer:
        index, (cycles, work) = self._indices.__getitem__, op.cost.data
        common = (float(cycles), tuple(map(index, op.after)), nodes_of(op.location))
        if isinstance(op, htp.TransferOp):
            purpose, ends = Purpose[op.purpose.data.name], (index(op.source), index(op.target))
            box = op.box.data if op.box else Box((), (), ())
            return Transfer(purpose, Unit.DMA, *common, *ends, *box, work)
        return Launch(
            Purpose.LAYOUT if op.op.data == COPY_OP else Purpose.COMPUTE,
            Unit[op.unit.data.name],
            *common,
            op.op.data,
            op.kernel.data,
            op.slices.value.data,
            tuple(map(index, op.outs)),
            tuple(map(self._view, op.ins)),
            op.synchronized is not None,
            work,
        )

    def _view(self, value: SSAValue) -> View:
        if isinstance(view := value.owner, htp.ViewOp):
            origins = (origin.get_values() for origin in view.origins)
            pieces = tuple(map(Piece, map(self._indices.__getitem__, view.buffers), origins))
        else:
            pieces = (Piece(self._indices[value], (0,) * len(shape_of(value))),)
        return View(self._format(value), pieces)
