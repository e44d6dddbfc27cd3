"""Reading a `qhpi.graph` into a working copy of plain objects, and writing it back."""

from collections.abc import Iterable, Iterator

from xdsl.dialects.builtin import ArrayAttr, IntegerAttr, ModuleOp, StringAttr, i64
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from qcompiler.dialects import qhpi
from qcompiler.dialects.attributes import (
    BoxAttr,
    SourceRegionsAttr,
    format_of,
    indices,
    string,
    tensor_type,
)
from qcompiler.dialects.constants import Constant, ConstantAttr
from qcompiler.passes.qhpi.graph import nodes as kinds
from qcompiler.passes.qhpi.graph.model import Graph
from qcompiler.passes.qhpi.graph.nodes import Node, Value
from qcompiler.passes.qhpi.graph.provenance import Sources, merged, name_of, stamped
from qcompiler.passes.settings import configuration
from qcompiler.qhpi import Layout
from qcompiler.runtime.program import Note

_OPS: dict[str, type[Operation]] = {
    kinds.CONSTANT: qhpi.ConstantOp,
    kinds.SHAPE: qhpi.ShapeOp,
    kinds.SLICE: qhpi.SliceOp,
    kinds.CONCAT: qhpi.ConcatOp,
    kinds.VIEW: qhpi.ViewOp,
    kinds.COPY: qhpi.CopyOp,
    kinds.RETURN: qhpi.ReturnOp,
}
_KINDS = {op: kind for kind, op in _OPS.items()}


def graphs(module: ModuleOp) -> Iterator[tuple[qhpi.GraphOp, Graph]]:
    for op in list(module.ops):
        if isinstance(op, qhpi.GraphOp):
            graph = Graph(*configuration(module), op.edges)
            graph.own_sources = Sources.of(op)
            _read_body(op.body.block, graph)
            yield op, graph


def _read_body(block: Block, graph: Graph) -> None:
    values: dict[SSAValue, Value] = {}
    for argument in block.args:
        own = format_of(argument)
        value = values[argument] = graph.add_input(own.definition, argument.name_hint)
        value.layout, value.memory = own.layout, own.memory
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
    # An op that a user's pass added may name no source node. It counts for the op before it.
    last = next((op.sources for op in graph.ops if op.sources), (0,))
    for node in graph.ops:
        if node.is_package_op and not node.sources:
            node.sources = merged([node.sources, last[:1]], node.sources)
        last = node.sources or last


def _read_node(op: Operation, operands: list[Value], graph: Graph) -> Node:
    formats = [format_of(result) for result in op.results]
    kind = op.op.data if isinstance(op, qhpi.PackageOp) else _KINDS[type(op)]
    node = Node(graph, kind, operands, [own.definition for own in formats], None, Sources.of(op))
    for result, own in zip(node.results, formats, strict=True):
        result.layout, result.memory = own.layout, own.memory
    if isinstance(op, qhpi.ConstantOp):
        node.detail = op.data.data.array(node.results[0].type.dtype, node.results[0].shape)
    elif isinstance(op, qhpi.PackageOp):
        node.prefers, node.kernel = (_position(node, name) for name in (op.prefers, op.kernel))
        for result in () if op.kernel else node.results:
            result.layout = Layout.ANY  # Until it has a kernel, `prefers` alone stands for that.
    elif isinstance(op, qhpi.BoxesOp):
        node.detail = tuple(box.data for box in op.boxes)
    elif isinstance(op, qhpi.SliceOp):
        node.detail = op.start.get_values()
    elif isinstance(op, qhpi.ConcatOp):
        node.detail = op.axis.value.data
    if isinstance(regions := op.properties.get("source_regions"), SourceRegionsAttr):
        for result, own_regions in zip(node.results, regions.data, strict=True):
            result.regions = own_regions
    return node


def _position(node: Node, kernel: StringAttr | None) -> int | None:
    return None if kernel is None else qhpi.kernel_names(node.info).index(kernel.data)


def write_graph(graph: Graph) -> qhpi.GraphOp:
    block = Block(arg_types=[tensor_type(v.definition, v.layout, v.memory) for v in graph.inputs])
    values: dict[Value, SSAValue] = dict(zip(graph.inputs, block.args, strict=True))
    for value, argument in values.items():
        argument.name_hint = name_of(value.op.sources)
    block.add_ops(note_ops(graph.notes))
    for node in graph.nodes():
        if node.kind != kinds.INPUT:
            op = _write_node(node, [values[operand] for operand in node.operands])
            values.update(zip(node.results, op.results, strict=True))
            block.add_op(stamped(op, node.sources))
    properties = qhpi.GraphOp.properties_of(graph.edges)
    op = qhpi.GraphOp.create(properties=properties, regions=[Region(block)])
    return stamped(op, graph.own_sources)


def _write_node(node: Node, operands: list[SSAValue]) -> Operation:
    layouts = [result.layout for result in node.results]
    properties: dict[str, Attribute] = {}
    if node.is_package_op:
        labels = qhpi.labels_for(node.info, len(operands))
        properties = {"op": string(node.kind), "labels": labels}
        name_operands(operands, labels, qhpi.ConstantOp)
        if node.kernel is not None:
            properties["kernel"] = string(qhpi.kernel_names(node.info)[node.kernel])
        elif node.prefers is not None:
            properties["prefers"] = string(qhpi.kernel_names(node.info)[node.prefers])
            definitions = [result.definition for result in node.results]
            layouts = qhpi.result_layouts(node.info.kernels[node.prefers], definitions)
    elif node.kind == kinds.CONSTANT:
        properties["data"] = ConstantAttr(Constant(node.detail))
    elif node.kind == kinds.SLICE:
        properties["start"] = indices(node.detail)
    elif node.kind == kinds.CONCAT:
        properties["axis"] = IntegerAttr(node.detail, i64)
    elif node.kind in (kinds.VIEW, kinds.COPY):
        properties["boxes"] = ArrayAttr(map(BoxAttr, node.detail))
    regions = tuple(result.regions for result in node.results)
    if any(regions) and (node.is_package_op or node.kind in (kinds.SLICE, kinds.CONCAT)):
        properties["source_regions"] = SourceRegionsAttr(regions)
    types = [
        tensor_type(result.definition, layout, result.memory)
        for result, layout in zip(node.results, layouts, strict=True)
    ]
    kind = _OPS.get(node.kind, qhpi.PackageOp)
    return kind.create(operands=operands, result_types=types, properties=properties)


def name_operands(operands: Iterable[SSAValue], labels: ArrayAttr[StringAttr], kind: type) -> None:
    """A value that the compiler made, such as a window or a table, is called after its role."""
    for operand, label in zip(operands, labels.data, strict=True):
        if label.data and not operand.name_hint and isinstance(operand.owner, kind):
            operand.name_hint = label.data


def note_ops(notes: Iterable[Note]) -> Iterator[qhpi.NoteOp]:
    for note in notes:
        stage, text = string(note.stage), string(note.text)
        properties = {"node": IntegerAttr(note.node, i64), "stage": stage, "text": text}
        yield qhpi.NoteOp.create(properties=properties)


def read_note(op: qhpi.NoteOp) -> Note:
    return Note(op.node.value.data, op.stage.data, op.text.data)
