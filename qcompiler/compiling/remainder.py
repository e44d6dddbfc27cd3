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
        own = _with_folded_constants(subgraphs[graph.index], folded, graph, verdicts)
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


def _with_folded_constants(
    subgraph: Subgraph, folded: Subgraph, graph: Graph, verdicts: Verdicts
) -> Subgraph:
    """Give the CPU's nodes a partition's folded results as constants, such as dequantized weights.

    XNNPACK takes no layer whose weights are computed, and its custom ops then fail.
    """
    tensors, nodes = list(subgraph.tensors), list(subgraph.nodes)
    read = {tensor for at in verdicts.refusals for tensor in nodes[at].present_inputs}
    constants: dict[Tensor | None, Tensor] = {}
    for at in (at for partition in graph.partitions for at in partition.outputs):
        if tensors[at] in read and (known := folded.tensors[at]).is_constant:
            index = len(tensors)
            tensors.append(
                Tensor(index, "", known.type, known.shape, known.quantization, known.data)
            )
            constants[tensors[at]] = tensors[index]
    for at in verdicts.refusals:
        inputs = tuple([constants.get(tensor, tensor) for tensor in nodes[at].inputs])
        nodes[at] = replace(nodes[at], inputs=inputs)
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
