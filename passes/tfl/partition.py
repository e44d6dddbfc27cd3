"""Decides where each node runs, in as few partitions as dependencies allow.

Partitions are numbered in the order in which they run: the even ones are the CPU's, and the odd
ones the NPU's. Each node goes into the first that it can.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from qcompiler.passes.lowering.builder import ELEMENT_TYPES
from qcompiler.passes.settings import Settings
from qcompiler.passes.tfl.support import is_folded, judge, refusal
from qcompiler.qhpi.package import Registry
from qcompiler.runtime.manifest import Refusal
from qcompiler.tflite.records import Node, Subgraph, Tensor


class Verdicts(NamedTuple):
    """Both are by node index."""

    partitions: dict[int, int]
    refusals: dict[int, Refusal]


class NpuPartition(NamedTuple):
    """The nodes of one partition, and the tensors at its edges."""

    partition_id: int
    nodes: list[Node]
    inputs: list[Tensor]
    outputs: list[Tensor]


def partition(
    subgraph: Subgraph,
    settings: Settings,
    registry: Registry,
    refused: Mapping[int, Refusal] = {},
) -> Verdicts:
    """`refused` has the runtime's verdicts on the file, by node index.

    The nodes of an inlined composite share an index, and so go together or not at all.
    """
    units: dict[int, list[Node]] = defaultdict(list)
    refusals = {
        node: refusal(rule, offense)
        for graph, node, rule, offense in settings.failures
        if graph == subgraph.index
    }
    for node in subgraph.nodes:
        units[node.index].append(node)
        if found := judge(subgraph.index, node, settings, registry, refused.get(node.index)):
            refusals.setdefault(node.index, found)
    keeps_order = settings.runtime == "litert"
    draw = _in_file_order if keeps_order else _earliest
    partitions = draw(subgraph, units, refusals)
    sizes = Counter(partition_id for partition_id in partitions.values() if partition_id % 2)
    if 0 < settings.max_partitions < len(sizes):
        kept = dict(sizes.most_common(settings.max_partitions))
        for index, partition_id in partitions.items():
            may_move = not keeps_order and all(map(is_folded, units[index]))
            if partition_id % 2 and partition_id not in kept and not may_move:
                refusals[index] = refusal("max-partitions", f"there are {len(sizes)} partitions")
        partitions = draw(subgraph, units, refusals)
    return Verdicts(partitions, refusals)


def _in_file_order(
    _: Subgraph, units: dict[int, list[Node]], refusals: dict[int, Refusal]
) -> dict[int, int]:
    """Return each node's partition as LiteRT does, which moves no node past another."""
    partitions, partition_id = {}, 0
    for index in units:
        partitions[index] = partition_id = partition_id + (partition_id % 2 == (index in refusals))
    return partitions


def _earliest(
    subgraph: Subgraph, units: dict[int, list[Node]], refusals: dict[int, Refusal]
) -> dict[int, int]:
    """Return each node's partition, and refuse the folded nodes that the CPU needs."""
    readers: dict[Tensor, list[int]] = defaultdict(list)
    for node in subgraph.nodes:
        for tensor in node.present_inputs:
            readers[tensor].append(node.index)
    folded = {
        index: [reader for tensor in nodes[-1].outputs for reader in readers[tensor]]
        for index, nodes in reversed(units.items())
        if all(map(is_folded, nodes))
    }
    has_partition = any(index not in refusals and index not in folded for index in units)
    for index, consumers in folded.items():
        results = [tensor for tensor in units[index][-1].outputs if tensor in subgraph.outputs]
        if refused := [consumer for consumer in consumers if consumer in refusals]:
            refusals.setdefault(index, refusal("feeds-cpu", f"node {refused[0]} is on the CPU"))
        elif not has_partition or any(t.type not in ELEMENT_TYPES or 0 in t.shape for t in results):
            refusals.setdefault(index, refusal("feeds-cpu", "no partition can give its result"))

    partitions: dict[int, int] = {}
    ready: dict[Tensor, int] = {}
    last_effect = 0
    for index, nodes in units.items():
        on_npu = index not in refusals
        if on_npu and index in folded:
            continue
        needs = (t for n in nodes for t in n.present_inputs if not (t.is_constant and on_npu))
        partition_id = max((ready.get(tensor, 0) for tensor in needs), default=0)
        has_effects = any(map(_has_effects, nodes))
        partition_id = max(partition_id, last_effect if has_effects else 0)
        partitions[index] = partition_id = partition_id + (partition_id % 2 != on_npu)
        last_effect = partition_id if has_effects else last_effect
        ready.update((tensor, partition_id) for node in nodes for tensor in node.outputs)
    first = min(
        (partition_id for partition_id in partitions.values() if partition_id % 2), default=1
    )
    for index, consumers in folded.items():
        if index not in partitions:
            partitions[index] = min((partitions.get(c, first) for c in consumers), default=first)
    return dict(sorted(partitions.items()))


def _has_effects(node: Node) -> bool:
    """Tell whether a node may touch state, so that its order among such nodes matters."""
    tensors = (*node.present_inputs, *node.outputs)
    return (
        not node.outputs
        or bool(node.called_subgraphs)
        or any(tensor.is_variable or tensor.type == "RESOURCE" for tensor in tensors)
    )


def npu_partitions(subgraph: Subgraph, partitions: dict[int, int]) -> Sequence[NpuPartition]:
    """Return the partitions, in the order in which they run."""
    members: dict[int, list[Node]] = defaultdict(list)
    made_in: dict[Tensor, int] = {}
    leaving, shared = set(subgraph.outputs), set()
    for node in subgraph.nodes:
        partition_id = partitions[node.index]
        members[partition_id].append(node)
        made_in.update((tensor, partition_id) for tensor in node.outputs)
        foreign = [tensor for tensor in node.present_inputs if made_in.get(tensor) != partition_id]
        shared.update(foreign)
        if partition_id % 2 == 0:
            leaving.update(foreign)
        elif not is_folded(node):  # Another partition keeps its own copy of a constant.
            leaving.update(tensor for tensor in foreign if not tensor.is_constant)
    found = []
    for partition_id, nodes in sorted(members.items()):
        if partition_id % 2:
            needs = (tensor for node in nodes if not is_folded(node) for tensor in _computed(node))
            inputs = [
                tensor for tensor in dict.fromkeys(needs) if made_in.get(tensor) != partition_id
            ]
            made = [tensor for node in nodes for tensor in node.outputs]
            outputs = [t for t in made if t in leaving] or [t for t in made if t in shared]
            found.append(NpuPartition(partition_id, nodes, inputs, outputs))
    return found


def _computed(node: Node) -> list[Tensor]:
    return [tensor for tensor in node.present_inputs if not tensor.is_constant]
