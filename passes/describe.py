"""What a blob says about a source subgraph: each node's size, place and exactness."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from qcompiler.passes.lowering.lower import INEXACT
from qcompiler.passes.lowering.rules import FLOATS
from qcompiler.passes.lowering.table import builtin_lowerings
from qcompiler.passes.tfl.partition import Verdicts
from qcompiler.passes.tfl.support import is_folded
from qcompiler.runtime.manifest import Graph, NodeInfo, Partition, TensorInfo
from qcompiler.runtime.program import Program
from qcompiler.tflite.constants import BITS, integer_source
from qcompiler.tflite.records import DTYPES, Node, Subgraph, Tensor


def describe_graph(
    original: Subgraph,
    folded: Subgraph,
    verdicts: Verdicts,
    programs: Sequence[tuple[Mapping[str, Any], Program]],
) -> Graph:
    """`folded` has the same tensors as `original`, and its composites opened."""
    on_npu = sorted(
        {partition_id for partition_id in verdicts.partitions.values() if partition_id % 2}
    )
    numbers = {partition_id: number for number, partition_id in enumerate(on_npu)}
    members: list[list[int]] = [[] for _ in on_npu]
    for index, partition_id in verdicts.partitions.items():
        if partition_id in numbers:
            members[numbers[partition_id]].append(index)
    partitions = [
        _partition(members[edges["partition"]], edges, program)
        for edges, program in programs
        if edges["subgraph"] == original.index
    ]
    inexact = _inexact_nodes(folded, verdicts, partitions)
    macs, constant_bytes = [0] * len(original.nodes), [0] * len(original.nodes)
    for node in folded.nodes:
        if not is_folded(node):
            macs[node.index] += _macs(node)
            constant_bytes[node.index] += sum(map(_constant_bytes, node.present_inputs))
    computed = {node.index for node in folded.nodes if not is_folded(node)}
    nodes = [
        NodeInfo(
            node.index,
            node.op,
            node.outputs[0].name if node.outputs else "",
            tuple([-1 if tensor is None else tensor.index for tensor in node.inputs]),
            _indices(node.outputs),
            macs[node.index],
            constant_bytes[node.index],
            numbers.get(verdicts.partitions[node.index]),
            verdicts.refusals.get(node.index),
            inexact.get(node.index),
            node.index not in computed,
        )
        for node in original.nodes
    ]
    tensors = list(map(_describe_tensor, original.tensors))
    edges = _indices(original.inputs), _indices(original.outputs)
    return Graph(original.index, original.name, *edges, tensors, nodes, partitions)


def _partition(nodes: Sequence[int], edges: Mapping[str, Any], program: Program) -> Partition:
    """An output that is also an input is a variable."""
    inputs = edges["inputs"]
    outputs = tuple([index for index in edges["outputs"] if index not in inputs])
    return Partition(tuple(nodes), inputs, outputs, program, edges["outputs"][len(outputs) :])


def _constant_bytes(tensor: Tensor) -> int:
    """Count weights in the bits that the file gives them."""
    if not tensor.is_constant or tensor.type not in DTYPES:
        return 0
    kind = (integer_source(tensor) or tensor).type
    return math.prod(tensor.shape) * BITS.get(kind, 8 * DTYPES[kind].itemsize) // 8


def _describe_tensor(tensor: Tensor) -> TensorInfo:
    quantization = (tensor.scale, tensor.zero_point) if tensor.quantization else (None, None)
    return TensorInfo(tensor.index, tensor.name, tensor.type, tensor.shape, *quantization)


def _indices(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple([tensor.index for tensor in tensors])


def _inexact_nodes(
    graph: Subgraph, verdicts: Verdicts, partitions: list[Partition]
) -> dict[int, str]:
    """Say why a node's results may differ from LiteRT's, by its own doing or an earlier node's."""
    notes = (note for partition in partitions for note in partition.program.notes)
    reasons = {note.node: note.text for note in notes if note.stage == INEXACT}
    causes: dict[Tensor, int] = {}
    for node in graph.nodes:
        if is_folded(node):
            continue
        if node.index not in verdicts.refusals and _computes_on_floats(node):
            reasons.setdefault(node.index, "it computes in floating point")
        earlier = [causes[tensor] for tensor in node.present_inputs if tensor in causes]
        if earlier or node.index in reasons:
            causes.update(dict.fromkeys(node.outputs, min(earlier, default=node.index)))
            reasons.setdefault(node.index, f"it comes after node {min(earlier, default=0)}")
    return reasons


def _computes_on_floats(node: Node) -> bool:
    lowering = builtin_lowerings().get(node.op)
    tensors = (*node.present_inputs, *node.outputs)
    return (lowering is None or lowering.computes) and any(t.type in FLOATS for t in tensors)


def _macs(node: Node) -> int:
    """Count a node's useful multiply-accumulates."""
    match node.op, [() if tensor is None else tensor.shape for tensor in node.inputs]:
        case "CONV_2D" | "FULLY_CONNECTED", [_, [_, *depth], *_]:
            return math.prod(node.output.shape) * math.prod(depth)
        case "DEPTHWISE_CONV_2D" | "CONV_3D", [_, [*depth, _], *_]:
            return math.prod(node.output.shape) * math.prod(depth)
        case "TRANSPOSE_CONV" | "CONV_3D_TRANSPOSE", [_, weights, [*pixels, _], *_]:
            return math.prod(pixels) * math.prod(weights)
        case "BATCH_MATMUL", [[*_, rows, columns], _]:
            return math.prod(node.output.shape) * (rows if node.options["adj_x"] else columns)
    return 0
