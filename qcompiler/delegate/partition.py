"""The nodes of one of LiteRT's partitions, as a model of their own."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from qcompiler.runtime.manifest import Graph
from qcompiler.tflite.records import Model, Node, Shape, Subgraph


@dataclass(frozen=True)
class DelegatedPartition:
    """Nodes and tensors go by their positions in one subgraph of `model`."""

    model: Model
    subgraph: int
    nodes: tuple[int, ...]
    """With the folded nodes that they read, wherever LiteRT put those."""
    inputs: tuple[int, ...]
    """Some are there only for their shapes."""
    outputs: tuple[int, ...]
    """Without those that only compiled code reads, and has as constants."""

    def as_model(self, shapes: Mapping[int, Shape]) -> Model:
        source = self.model.subgraphs[self.subgraph]
        tensors = [replace(t, shape=shapes.get(t.index, t.shape)) for t in source.tensors]
        nodes = source.over(tensors).nodes
        kept: list[Node] = []
        for node in (nodes[position] for position in self.nodes):
            if node.op == "DENSIFY":  # Records hold constants dense already.
                node.output.data = node.input(0).data
            else:
                kept.append(replace(node, index=len(kept)))
        inputs, outputs = ([tensors[at] for at in side] for side in (self.inputs, self.outputs))
        subgraphs = [Subgraph(0, "", tensors, kept, inputs, outputs)]
        for subgraph in subgraphs:  # The list grows by the body of each composite.
            for position, node in enumerate(subgraph.nodes):
                for index in node.called_subgraphs:
                    options = {**node.options, "decomposition_subgraph_index": len(subgraphs)}
                    subgraph.nodes[position] = replace(node, options=options)
                    body = self.model.subgraphs[index]
                    subgraphs.append(replace(body, index=len(subgraphs), nodes=[*body.nodes]))
        return Model([subgraph.stripped() for subgraph in subgraphs])

    @property
    def positions(self) -> list[int]:
        """The source's position of each node of `as_model`."""
        nodes = self.model.subgraphs[self.subgraph].nodes
        return [position for position in self.nodes if nodes[position].op != "DENSIFY"]


def extract(
    model: Model, graph: Graph, members: Collection[int], taken: Collection[int]
) -> DelegatedPartition:
    """Take `members` out of a compiled graph, of which the delegate has `taken` some nodes."""
    subgraph, own = model.subgraphs[graph.index], set(members)
    wanted = set(subgraph.outputs)
    folded = {t: n for n in subgraph.nodes if graph.nodes[n.index].is_folded for t in n.outputs}
    for node in subgraph.nodes:
        if node.index not in taken:
            wanted.update(node.present_inputs)
        elif node.index not in own and not graph.nodes[node.index].is_folded:
            wanted.update(tensor for tensor in node.present_inputs if tensor not in folded)
    nodes: set[Node] = set()
    pending = [subgraph.nodes[position] for position in sorted(own)]
    outputs = [tensor.index for node in pending for tensor in node.outputs if tensor in wanted]
    while pending:
        if (node := pending.pop()) not in nodes:
            nodes.add(node)
            pending += [folded[tensor] for tensor in node.present_inputs if tensor in folded]
    made = {tensor for node in nodes for tensor in node.outputs}
    read = {tensor for node in nodes for tensor in node.present_inputs if tensor.data is None}
    inputs = sorted(tensor.index for tensor in read - made)
    positions = sorted(node.index for node in nodes)
    return DelegatedPartition(model, graph.index, tuple(positions), tuple(inputs), tuple(outputs))
