"""Reading a `qhpi.graph` into plain objects, and writing it back."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from qcompiler.dialects import qhpi
from qcompiler.dialects.constants import Constant
from qcompiler.dialects.syntax import LiteralOp
from qcompiler.errors import PackageError
from qcompiler.passes.qhpi.graph import nodes as kinds
from qcompiler.passes.qhpi.graph.model import Graph
from qcompiler.passes.qhpi.graph.nodes import Box, Node, Value
from qcompiler.passes.settings import configuration
from qcompiler.qhpi import AnyLayout, MemLoc, OutputDef
from qcompiler.runtime.program import Note

EDGES = ("subgraph", "partition", "inputs", "outputs")
_KINDS: dict[type[LiteralOp], str] = {
    qhpi.ConstantOp: kinds.CONSTANT,
    qhpi.ShapeOp: kinds.SHAPE,
    qhpi.SliceOp: kinds.SLICE,
    qhpi.ConcatOp: kinds.CONCAT,
    qhpi.ViewOp: kinds.VIEW,
    qhpi.CopyOp: kinds.COPY,
    qhpi.ReturnOp: kinds.RETURN,
}
_OPS = {kind: op for op, kind in _KINDS.items()}


@dataclass(frozen=True)
class GraphPass(ModulePass):
    """A pass that works on each graph's plain form, and writes the IR once."""

    @abstractmethod
    def transform(self, graph: Graph) -> None: ...

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for graph_op, graph in graphs(op):
            self.transform(graph)
            Rewriter.replace_op(graph_op, write_graph(graph))


def graphs(module: ModuleOp) -> Iterator[tuple[qhpi.GraphOp, Graph]]:
    for op in list(module.ops):
        if isinstance(op, qhpi.GraphOp):
            graph = Graph(*configuration(module), {name: op.field(name) for name in EDGES})
            _read_body(op.body.block, graph)
            yield op, graph


def _read_body(block: Block, graph: Graph) -> None:
    values: dict[SSAValue, Value] = {}
    for argument in block.args:
        spec = qhpi.spec_of(argument)
        value = values[argument] = graph.add_input(spec.definition)
        value.layout, value.memory = spec.layout, spec.memory
    for op in block.ops:
        if isinstance(op, qhpi.NoteOp):
            graph.notes[read_note(op)] = None
            continue
        node = _read_node(op, [values[operand] for operand in op.operands], graph)
        values.update(zip(op.results, node.results, strict=True))
        if node.kind == kinds.RETURN:
            graph.sink = node
        elif node.is_package_op or node.kind == kinds.COPY:
            graph.ops.append(node)


def _read_node(op: Operation, operands: list[Value], graph: Graph) -> Node:
    if not isinstance(op, qhpi.PackageOp) and type(op) not in _KINDS:
        raise PackageError(f"a graph cannot hold {op.name}")
    assert isinstance(op, LiteralOp)
    specs = [qhpi.spec_of(result) for result in op.results]
    kind = _KINDS.get(type(op)) or op.field("op")
    node = Node(graph, kind, operands, [spec.definition for spec in specs])
    for result, spec in zip(node.results, specs, strict=True):
        result.layout, result.memory = spec.layout, spec.memory
    if kind == kinds.CONSTANT:
        node.detail = op.field("data").array(node.results[0].type.dtype, node.results[0].shape)
        return node
    if node.is_package_op:
        if kind not in graph.registry.ops:
            raise PackageError(f"no package offers an op called {kind!r}")
        node.prefers, node.kernel = op.field("prefers"), op.field("kernel")
    elif kind in (kinds.VIEW, kinds.COPY):
        node.detail = tuple(Box(*box) for box in op.field("boxes"))
    elif op.HEAD:
        node.detail = op.field(op.HEAD[0])
    node.sources = op.field("nodes", ())
    for result, holds in zip(node.results, op.field("holds", ()), strict=False):
        result.regions = holds
    return node


def write_graph(graph: Graph) -> qhpi.GraphOp:
    block = Block(arg_types=[_type_of(value) for value in graph.inputs])
    values: dict[Value, SSAValue] = dict(zip(graph.inputs, block.args, strict=True))
    block.add_ops(note_ops(graph.notes))
    for node in graph.nodes():
        if node.kind != kinds.INPUT:
            op = _write_node(node, [values[operand] for operand in node.operands])
            values.update(zip(node.results, op.results, strict=True))
            block.add_op(op)
    return qhpi.GraphOp.of(body=block, **graph.edges)


def _write_node(node: Node, operands: list[SSAValue]) -> Operation:
    types = [_type_of(result) for result in node.results]
    holds = tuple(result.regions for result in node.results)
    held = holds if any(holds) else None
    match node.kind:
        case kinds.CONSTANT:
            return qhpi.ConstantOp.of((), types, data=Constant(node.detail))
        case kinds.SLICE:
            return qhpi.SliceOp.of(operands, types, start=node.detail, holds=held)
        case kinds.CONCAT:
            return qhpi.ConcatOp.of(operands, types, axis=node.detail, holds=held)
        case kinds.VIEW:
            return qhpi.ViewOp.of(operands, types, boxes=node.detail)
        case kinds.COPY:
            return qhpi.CopyOp.of(operands, types, boxes=node.detail, nodes=node.sources)
        case kinds.SHAPE | kinds.RETURN:
            return _OPS[node.kind].of(operands, types)
    return qhpi.PackageOp.of(
        operands,
        types,
        op=node.kind,
        nodes=node.sources,
        holds=held,
        prefers=node.prefers,
        kernel=node.kernel,
    )


def note_ops(notes: Iterable[Note]) -> list[qhpi.NoteOp]:
    return [qhpi.NoteOp.of(node=note.node, stage=note.stage, text=note.text) for note in notes]


def read_note(op: qhpi.NoteOp) -> Note:
    return Note(*map(op.field, op.HEAD))


def _type_of(value: Value) -> qhpi.TensorType:
    return tensor_type(value.definition, value.layout, value.memory)


@lru_cache(maxsize=1 << 12)
def tensor_type(definition: OutputDef, layout: AnyLayout, memory: MemLoc) -> qhpi.TensorType:
    return qhpi.TensorType(qhpi.TensorFormat(definition, layout, memory))
