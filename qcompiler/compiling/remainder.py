"""The `.tflite` file that is left for LiteRT once the NPU has taken its partitions."""

from collections.abc import Sequence
from dataclasses import replace

from qcompiler.passes.pipeline import Compiled
from qcompiler.passes.tfl.partition import Verdicts
from qcompiler.runtime.manifest import Graph, partition_name
from qcompiler.tflite.records import Model, Node, Subgraph, Tensor
from qcompiler.tflite.writer import write_model


def write_remainder(compiled: Compiled, graphs: Sequence[Graph]) -> bytes:
    """Each partition becomes a custom op. Indices stay, and what no node needs any more goes."""
    model = compiled.model
    subgraphs = list(model.subgraphs)
    for graph, (folded, verdicts) in zip(graphs, compiled.subgraphs, strict=True):
        own = _with_custom_weights(subgraphs[graph.index], folded, graph, verdicts)
        subgraphs[graph.index] = _with_partitions(own, graph, verdicts)
    called = set(reached := model.entries)
    for index in reached:
        new = {at for node in subgraphs[index].nodes for at in node.called_subgraphs} - called
        called |= new
        reached += new
    kept = [
        own.stripped() if own.index in called else Subgraph(own.index, "", [], [], [], [])
        for own in subgraphs
    ]
    # Metadata is of no use to a run, and may speak of nodes by their old positions.
    return write_model(Model(kept, model.signatures, states_ranks=False), merge_equal=True)


def _with_custom_weights(
    subgraph: Subgraph, folded: Subgraph, graph: Graph, verdicts: Verdicts
) -> Subgraph:
    """XNNPACK's custom ops need constant weights, even those that a partition dequantizes."""
    tensors, nodes = list(subgraph.tensors), list(subgraph.nodes)
    handed_over = {at for partition in graph.partitions for at in partition.outputs}

    def as_constant(tensor: Tensor | None) -> Tensor | None:
        if not tensor or tensor.index not in handed_over or tensor.type != "FLOAT32":
            return tensor
        if (values := folded.tensors[tensor.index].data) is None:
            return tensor
        tensors.append(constant := Tensor(len(tensors), "", tensor.type, values.shape))
        constant.data = values
        return constant

    for at in sorted(verdicts.refusals):
        if nodes[at].is_custom:
            nodes[at] = replace(nodes[at], inputs=tuple(map(as_constant, nodes[at].inputs)))
    return replace(subgraph, tensors=tensors, nodes=nodes)


def _with_partitions(subgraph: Subgraph, graph: Graph, verdicts: Verdicts) -> Subgraph:
    steps = [(verdicts.partitions[at], subgraph.nodes[at]) for at in sorted(verdicts.refusals)]
    for number, partition in enumerate(graph.partitions):
        inputs, outputs = (
            tuple(subgraph.tensors[at] for at in side)
            for side in (partition.inputs, partition.outputs)
        )
        node = Node(-1, partition_name(graph.index, number), inputs, outputs, is_custom=True)
        steps.append((verdicts.partitions[partition.nodes[0]], node))
    return replace(subgraph, nodes=[node for _, node in sorted(steps, key=lambda step: step[0])])
