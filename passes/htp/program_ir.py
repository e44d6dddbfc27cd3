"""Placed programs as the `htp` dialect, and back."""

from collections.abc import Iterator, Mapping
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from qcompiler.dialects import htp, qhpi
from qcompiler.dialects.constants import Constant
from qcompiler.passes.htp.placement.builder import Placed
from qcompiler.passes.qhpi.graph.ir import EDGES, note_ops, read_note, tensor_type
from qcompiler.passes.qhpi.tiling.footprint import in_pages
from qcompiler.passes.settings import configuration
from qcompiler.qhpi import Array, Machine, MemLoc, Shape, Work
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
    Region,
    Transfer,
    Unit,
    View,
)


def programs(module: ModuleOp) -> Iterator[tuple[htp.ProgramOp, Placed]]:
    for op in module.ops:
        if isinstance(op, htp.ProgramOp):
            yield op, _Reader(configuration(module)[0].machine).read(op)


def write_program(placed: Placed, edges: Mapping[str, Any]) -> htp.ProgramOp:
    """Each buffer stands just before the first task that uses it."""
    program, block = placed.program, Block()
    types = [tensor_type(f.definition, f.any_layout, MemLoc.DDR_OR_TCM) for f in program.formats]
    queued = {index: place for place, index in enumerate(program.issue_order)}
    buffers: list[SSAValue] = []
    tokens: list[SSAValue] = []

    def add(op: Operation) -> SSAValue:
        block.add_op(op)
        return op.results[0]

    def buffer(index: int) -> SSAValue:
        for record in program.buffers[len(buffers) : index + 1]:
            buffers.append(add(_buffer_op(record, types[record.format], placed)))
        return buffers[index]

    def view(seen: View) -> SSAValue:
        pieces = [buffer(piece.buffer) for piece in seen.pieces]
        origins = tuple(piece.origin for piece in seen.pieces)
        if len(pieces) == 1 and pieces[0].type == types[seen.format] and not any(origins[0]):
            return pieces[0]
        return add(htp.ViewOp.of(pieces, [types[seen.format]], origins=origins))

    block.add_ops(note_ops(program.notes))
    for index in program.inputs + program.outputs:
        buffer(index)
    for index, task in enumerate(program.tasks):
        fields: dict[str, Any] = {"purpose": task.purpose.name.lower(), "nodes": task.nodes}
        fields |= {
            "cycles": float(task.cycles),
            "work": task.work.counts(),
            "queued": queued[index],
        }
        if isinstance(task, Transfer):
            kind: type[htp.TaskOp] = htp.TransferOp
            operands = [buffer(task.source), buffer(task.target)]
            fields["box"] = (
                (task.source_start, task.target_start, task.extent) if task.extent else None
            )
        else:
            kind, operands = htp.LaunchOp, [*map(buffer, task.outputs), *map(view, task.inputs)]
            fields |= {"unit": task.unit.name.lower(), "op": task.op, "kernel": task.kernel}
            fields |= {"writes": len(task.outputs), "slices": task.slices}
            fields["synchronized"] = task.synchronized or None
        operands += [tokens[wait] for wait in task.waits]
        tokens.append(add(kind.of(operands, [htp.TokenType()], **fields)))
    return htp.ProgramOp.of(body=block, **{name: edges[name] for name in EDGES})


def _buffer_op(record: Buffer, own_type: qhpi.TensorType, placed: Placed) -> Operation:
    if record.memory == Memory.CONSTANT:
        return htp.ConstantOp.of((), [own_type], data=Constant(placed.constants[record.offset]))
    holds = tuple((r.tensor, r.start, r.part)[: 3 if r.part else 2] for r in record.regions) or None
    memory = record.memory.name.lower()
    return htp.BufferOp.of((), [own_type], memory=memory, offset=record.offset, holds=holds)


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
            elif isinstance(op, htp.TaskOp):
                self._indices[op.done] = len(tasks)
                tasks.append(self._task(op))
                queued.append(op.field("queued"))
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
        return self._formats.setdefault(Format.of(*qhpi.spec_of(value)[:2]), len(self._formats))

    def _buffer(self, op: htp.BufferOp | htp.ConstantOp) -> Buffer:
        definition, layout, _ = qhpi.spec_of(op.result)
        size = stored_bytes(definition, layout)
        if isinstance(op, htp.ConstantOp):
            self._constants.append(op.field("data").array(definition.type.dtype, definition.shape))
            return Buffer(Memory.CONSTANT, len(self._constants) - 1, size, self._format(op.result))
        memory = Memory[op.field("memory").upper()]
        holds = tuple(Region(*held) for held in op.field("holds", ()))
        size = in_pages(size) if memory == Memory.TCM else size
        return Buffer(memory, op.field("offset"), size, self._format(op.result), holds)

    def _task(self, op: htp.TaskOp) -> Launch | Transfer:
        purpose, indices = Purpose[op.field("purpose").upper()], self._indices
        common = (op.field("cycles"), tuple(map(indices.__getitem__, op.waits)), op.field("nodes"))
        work = Work(**op.field("work", {}))
        if isinstance(op, htp.TransferOp):
            ends = (indices[op.source], indices[op.target])
            box: tuple[Shape, Shape, Shape] = op.field("box", ((), (), ()))
            return Transfer(purpose, Unit.DMA, *common, *ends, *box, work)
        writes, data = op.field("writes"), op.operands[: len(op.operands) - len(op.waits)]
        return Launch(
            purpose,
            Unit[op.field("unit").upper()],
            *common,
            op.field("op"),
            op.field("kernel"),
            op.field("slices"),
            tuple(indices[value] for value in data[:writes]),
            tuple(map(self._view, data[writes:])),
            op.field("synchronized", False),
            work,
        )

    def _view(self, value: SSAValue) -> View:
        if isinstance(view := value.owner, htp.ViewOp):
            pieces = tuple(
                map(Piece, map(self._indices.__getitem__, view.pieces), view.field("origins"))
            )
        else:
            pieces = (
                Piece(self._indices[value], (0,) * len(qhpi.spec_of(value).definition.shape)),
            )
        return View(self._format(value), pieces)
