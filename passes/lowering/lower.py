"""Turns each partition into a graph of package ops.

    %y = tfl.op 3 "RELU" (%x) {epoch = 1} : !tfl.tensor<1x8xint8, 0.05, -128>
becomes, between casts from and to the source's own bytes,
    %y = qhpi.op "q::..." (%x, ...) {nodes = [3]} : !qhpi.tensor<1x1x1x8xquint8, 0, 0.05>
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from qcompiler.errors import PackageError
from qcompiler.passes.lowering.builder import Builder, edge_definition
from qcompiler.passes.lowering.claims import lowering_for, why_declined
from qcompiler.passes.lowering.dilation import dilations
from qcompiler.passes.lowering.norms import Norm, norms
from qcompiler.passes.lowering.spelled_norms import SpelledNorm, spelled_norms
from qcompiler.passes.qhpi.graph.ir import write_graph
from qcompiler.passes.qhpi.graph.model import Callback, Graph
from qcompiler.passes.qhpi.graph.nodes import ERROR, RETURN, Node, Value
from qcompiler.passes.qhpi.rewrite import taken_by_plugins
from qcompiler.passes.settings import configuration
from qcompiler.passes.tfl.partition import Cut, cuts, read_verdicts
from qcompiler.passes.tfl.support import is_folded
from qcompiler.qhpi import DEFAULT_PACKAGE, ElementType, OpRef
from qcompiler.runtime.program import DECLINED_STAGE
from qcompiler.tflite import records
from qcompiler.tflite.tfl import read_subgraph, subgraph_ops

INEXACT = "inexact"
"""The stage of a note that says why a node's integers may differ from LiteRT's."""
_RESHAPE = "q::QNN_Reshape"


@dataclass(frozen=True)
class LowerPass(ModulePass):
    name = "tfl-lower"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for subgraph_op in subgraph_ops(op):
            subgraph, graphs = read_subgraph(subgraph_op), []
            for number, cut in enumerate(cuts(subgraph, read_verdicts(subgraph_op).epochs)):
                edges = {
                    "subgraph": subgraph.index,
                    "partition": number,
                    "inputs": tuple(tensor.index for tensor in cut.inputs),
                    "outputs": tuple(tensor.index for tensor in cut.outputs),
                }
                graphs.append(write_graph(lower(cut, Graph(*configuration(op), edges))))
            Rewriter.replace_op(subgraph_op, graphs, [])


def lower(cut: Cut, graph: Graph, fuses: bool = True) -> Graph:
    """Fill an empty graph. Unless it `fuses`, norms stay spelled out."""
    graph.callback = Callback(DEFAULT_PACKAGE, "lowering", may_build=True)
    is_wide = graph.settings.precision == "fp32"
    builder = Builder(graph.sink, ElementType.FLOAT32 if is_wide else ElementType.FLOAT16)
    for tensor in cut.inputs:
        builder.bind(tensor, graph.add_input(edge_definition(tensor)))
    dilated = dilations(cut.nodes, cut.outputs)
    layers, spelled = _norms(cut, graph) if fuses else ({}, {})
    for node in cut.nodes:
        graph.sources = (node.index,)
        if node in dilated:
            graph.note(graph.sources, "lowering", "part of a dilated convolution")
        if is_folded(node):
            graph.note(graph.sources, "fold", "its result is known at compile time")
        elif node in spelled:
            layer, graph.sources = spelled[node]
            for index in graph.sources:
                graph.note((index,), "lowering", f"part of a spelled-out {layer.op}")
            _bind(node, layer.lower(builder), builder, graph)
        elif node not in layers:
            node = dilated.get(node, node)
            _bind(node, _lowered(node, builder, graph), builder, graph)
        elif norm := layers[node]:
            graph.note(graph.sources, "lowering", f"its body is one {norm.op}")
            _bind(node, norm.lower(builder), builder, graph)
    producers = {tensor: node.index for node in cut.nodes for tensor in node.outputs}
    outputs = []
    for tensor in cut.outputs:
        graph.sources = (producers[tensor],)
        outputs.append(cast(Value, builder.at_edge(tensor)))
    graph.callback = None
    graph.sink = Node(graph, RETURN, outputs, ())
    ops = (node for node in graph.nodes() if node.is_package_op)
    graph.ops = sorted(ops, key=lambda op: op.sources)  # The file's order, not that of the walk.
    return graph


def _norms(
    cut: Cut, graph: Graph
) -> tuple[dict[records.Node, Norm | None], dict[records.Node, SpelledNorm]]:
    """Packages go first, so a trial without these fusions finds the nodes to leave to them."""

    def among(nodes: Sequence[records.Node]) -> tuple[Any, Any]:
        layers = norms(nodes)
        return layers, spelled_norms([node for node in nodes if node not in layers])

    found, registry = among(cut.nodes), graph.registry
    if any(found) and (registry.patterns or registry.claims):
        taken = taken_by_plugins(lower(cut, Graph(graph.settings, registry, graph.edges), False))
        return among([node for node in cut.nodes if node.index not in taken])
    return found


def _lowered(node: records.Node, builder: Builder, graph: Graph) -> OpRef | Sequence[OpRef]:
    lowering = lowering_for(node, graph.registry)
    if lowering is None or lowering.lower is None:
        raise PackageError(f"{node} is in a partition, and has no lowering")
    if reason := why_declined(node, graph.registry):
        graph.note(graph.sources, DECLINED_STAGE, reason)
    return lowering.lower(builder, node)


def _bind(
    node: records.Node, built: OpRef | Sequence[OpRef], builder: Builder, graph: Graph
) -> None:
    results = cast(list[Value], [built] if isinstance(built, Value) else built)
    for tensor, value in zip(node.outputs, results, strict=True):
        if value.op.kind == ERROR:
            raise PackageError(f"cannot lower {node}: {value.op.detail}")
        wanted = builder.definition(tensor)._replace(type=value.type)
        if value.definition != wanted:  # A view of an input, under another quantization.
            value = cast(Value, builder.op(_RESHAPE, [value], wanted))
        if tensor.index >= 0 and not value.is_constant:
            value.regions += ((tensor.index, (0,) * len(value.shape)),)
        builder.bind(tensor, value)
    while builder.deviations:
        graph.note(graph.sources, INEXACT, builder.deviations.pop())
