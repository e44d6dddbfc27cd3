"""Turns each partition into a graph of package ops.

    %y = tfl.relu(%x) : !tfl.tensor<1x8xint8, 0.05:-128>
becomes a `qhpi.op`, between casts from and to the source's own bytes. The model's own ops go.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriteWalker

from qcompiler.dialects import tfl
from qcompiler.dialects.locations import value_name
from qcompiler.dialects.tfl.ops import TflOp
from qcompiler.dialects.tfl.view import View, entry_ops, positions_of
from qcompiler.errors import PackageError
from qcompiler.passes.lowering.builder import Builder, edge_definition
from qcompiler.passes.lowering.claims import lowering_for, why_declined
from qcompiler.passes.lowering.norms import Norm, norms
from qcompiler.passes.lowering.rules import lstm_state
from qcompiler.passes.lowering.spelled_norms import SpelledNorm, spelled_norms
from qcompiler.passes.qhpi.graph.model import Callback, Graph
from qcompiler.passes.qhpi.graph.nodes import ERROR, RETURN, Node, Value
from qcompiler.passes.qhpi.graph.provenance import Sources, merged
from qcompiler.passes.qhpi.rewrite import taken_by_plugins
from qcompiler.passes.settings import configuration
from qcompiler.passes.tfl.partition import NpuPartition, npu_partitions
from qcompiler.passes.tfl.regions import read_verdicts
from qcompiler.passes.tfl.support import is_folded
from qcompiler.qhpi import DEFAULT_PACKAGE, ElementType, OpRef, OutputDef
from qcompiler.runtime.program import DECLINED_STAGE, WIDENED_STAGE
from qcompiler.tflite import records

INEXACT = "inexact"
"""The stage of a note that says why a node's integers may differ from LiteRT's."""
_RESHAPE = "q::QNN_Reshape"


@dataclass(frozen=True)
class LowerPass(ModulePass):
    name = "tfl-lower"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        from qcompiler.passes.qhpi.graph.ir import write_graph

        graphs = list(map(write_graph, lowered_graphs(op)))
        for old in [old for old in op.ops if isinstance(old, TflOp)]:
            op.body.block.detach_op(old)
        op.body.block.add_ops(graphs)
        op.attributes = {key: own for key, own in op.attributes.items() if key[:4] != "tfl."}


def lowered_graphs(module: ModuleOp, views: Sequence[View] = ()) -> Iterator[Graph]:
    """Yield the working copy of each partition. `views` are any that were already taken."""
    positions, (settings, registry) = positions_of(module), configuration(module)
    known = {view.op: view for view in views}
    for subgraph_op in entry_ops(module):
        if (dilated := _dilate(subgraph_op)) or not (view := known.get(subgraph_op)):
            view = View(subgraph_op, positions, numbers_new=False)
        ops = {node: own for own, node in view.nodes.items()}
        claimed = [(n.index, why_declined(n, registry)) for n in ops if registry.claims]
        for number, part in enumerate(npu_partitions(view.opened, read_verdicts(view).partitions)):
            edges = {
                "subgraph": view.opened.index,
                "partition": number,
                "inputs": tuple(tensor.index for tensor in part.inputs),
                "outputs": tuple(tensor.index for tensor in _results(part)),
            }
            graph, own = Graph(settings, registry, edges), {node.index for node in part.nodes}
            for index, reason in claimed:
                if reason and index in own:
                    graph.note([index], DECLINED_STAGE, reason)
            yield _lower(part, graph, ops, dilated)


def _results(part: NpuPartition) -> list[records.Tensor]:
    """The new values of variables follow the outputs."""
    return [*part.outputs, *(tensor for tensor in part.inputs if tensor.is_variable)]


def _dilate(subgraph: tfl.SubgraphOp) -> set[object]:
    """Rewrite the partitions' dilated convolutions, and return the ops that now stand for them."""
    bodies = (op.regions[0] for op in subgraph.block.ops if isinstance(op, tfl.PartitionOp))
    regions = [body for body in bodies if any(map(_has_batch_to_space, body.block.ops))]
    if not regions:
        return set()
    from qcompiler.passes.lowering.dilation import DilateConvolution

    walker = PatternRewriteWalker(pattern := DilateConvolution(), apply_recursively=False)
    for region in regions:
        walker.rewrite_region(region)
    return pattern.made


def _has_batch_to_space(op: Operation) -> bool:
    return any(own.name == "tfl.batch_to_space_nd" for own in (op.walk() if op.regions else [op]))


def _lower(
    part: NpuPartition,
    graph: Graph,
    ops: Mapping[records.Node, Operation],
    dilated: set[object],
    fuses: bool = True,
) -> Graph:
    """Fill an empty graph. Unless it `fuses`, norms stay spelled out."""
    graph.callback = Callback(DEFAULT_PACKAGE, "lowering", may_build=True)
    is_wide = graph.settings.precision == "fp32"
    builder = Builder(graph.sink, ElementType.FLOAT32 if is_wide else ElementType.FLOAT16)
    reads = Counter(tensor for node in part.nodes for tensor in node.present_inputs)
    builder.outputs = {*part.outputs}
    builder.read_once = {tensor for tensor in part.inputs if reads[tensor] == 1}
    for tensor in part.inputs:
        builder.bind(tensor, graph.add_input(edge_definition(tensor), value_name(tensor.name)))
    layers, spelled = _norms(part, graph, ops) if fuses else ({}, {})
    sources = {node: _sources(node, ops[node]) for node in part.nodes}
    by_index = {node.index: own for node, own in sources.items()}
    for node in part.nodes:
        graph.sources = sources[node]
        if ops[node] in dilated:
            graph.note(graph.sources, "lowering", "part of a dilated convolution")
        if is_folded(node):
            graph.note(graph.sources, "fold", "its result is known at compile time")
        elif node in spelled:
            layer, indices, _ = spelled[node]
            graph.sources = merged([by_index[index] for index in indices], sources[node])
            for index in graph.sources:
                graph.note((index,), "lowering", f"part of a spelled-out {layer.op}")
            _bind(node, layer.lower(builder), builder, graph)
        elif node not in layers:
            _bind(node, _lowered(node, builder, graph), builder, graph)
        elif norm := layers[node]:
            graph.note(graph.sources, "lowering", f"its body is one {norm.op}")
            _bind(node, norm.lower(builder), builder, graph)
    producers = {t: sources[node] for node in part.nodes for t in lstm_state(node)}
    producers |= {tensor: sources[node] for node in part.nodes for tensor in node.outputs}
    outputs = []
    for tensor in _results(part):
        graph.sources = producers[tensor]
        outputs.append(cast(Value, builder.at_edge(tensor)))
    graph.callback = None
    graph.sink = Node(graph, RETURN, outputs, ())
    made = (node for node in graph.nodes() if node.is_package_op)
    graph.ops = sorted(made, key=lambda op: op.sources)  # The file's order, not that of the walk.
    return graph


def _sources(node: records.Node, op: Operation) -> Sources:
    name = op.results[0].name_hint if op.results else None
    return Sources((node.index,), op.location, name, op.attributes)


def _norms(
    part: NpuPartition, graph: Graph, ops: Mapping[records.Node, Operation]
) -> tuple[dict[records.Node, Norm | None], dict[records.Node, SpelledNorm]]:
    """Packages go first, so a trial without these fusions finds the nodes to leave to them."""

    def among(nodes: Sequence[records.Node]) -> tuple[Any, Any]:
        layers = norms(nodes)
        spelled = spelled_norms([node for node in nodes if node not in layers])
        return layers, {node: own for node, own in spelled.items() if not own.cancels}

    found, registry = among(part.nodes), graph.registry
    if any(found) and (registry.patterns or registry.claims):
        trial = Graph(graph.settings, registry, graph.edges)
        taken = taken_by_plugins(_lower(part, trial, ops, set(), fuses=False))
        return among([node for node in part.nodes if node.index not in taken])
    return found


def _lowered(node: records.Node, builder: Builder, graph: Graph) -> OpRef | Sequence[OpRef]:
    lowering = lowering_for(node, graph.registry)
    if lowering is None or lowering.lower is None:
        raise PackageError(f"{node} is in a partition, and has no lowering")
    return lowering.lower(builder, node)


def _bind(
    node: records.Node, built: OpRef | Sequence[OpRef], builder: Builder, graph: Graph
) -> None:
    results = cast(list[Value], [built] if isinstance(built, Value) else built)
    for tensor, value in zip(node.outputs, results, strict=True):
        if value.op.kind == ERROR:
            raise PackageError(f"cannot lower {node}: {value.op.detail}")
        _, shape, quant = builder.definition(tensor)
        if (value.shape, value.quant) != (shape, quant):  # A view of an input, quantized otherwise.
            value = cast(Value, builder.op(_RESHAPE, [value], OutputDef(value.type, shape, quant)))
        if tensor.index >= 0 and not value.is_constant:
            value.regions += ((tensor.index, (0,) * len(value.shape)),)
        builder.bind(tensor, value)
    while builder.deviations:
        graph.note(graph.sources, INEXACT, builder.deviations.pop())
    while builder.widenings:
        graph.note(graph.sources, WIDENED_STAGE, builder.widenings.popitem()[1])
