"""A rough time for the nodes that stay on the CPU: a roofline for each."""

import math
import re

from qcompiler.runtime.manifest import Graph, NodeInfo, TensorInfo
from qcompiler.targets.target import Cpu

_PARTIAL_READERS = ("GATHER", "EMBEDDING_LOOKUP", "SLICE", "STRIDED_SLICE", "SHAPE", "RANK")
"""Ops, by the start of their names, that read no more than they write."""


def cpu_times_ms(graph: Graph, cpu: Cpu) -> dict[int, float]:
    """Return the time of each CPU node. One that reads constants alone runs once, and is free."""
    varying, times = set(graph.inputs), {}
    for node in graph.nodes:
        if node.is_folded or (
            node.inputs and varying.isdisjoint(node.inputs) and not _reads_state(node)
        ):
            continue
        varying.update(node.outputs)
        if node.partition is None:
            times[node.index] = _microseconds(node, graph, cpu) / 1e3
    return times


def _reads_state(node: NodeInfo) -> bool:
    return node.op.startswith(("READ_VARIABLE", "RANDOM", "CUSTOM"))


def _microseconds(node: NodeInfo, graph: Graph, cpu: Cpu) -> float:
    inputs = [graph.tensors[index] for index in node.inputs if index >= 0]
    outputs = [graph.tensors[index] for index in node.outputs]
    touched = outputs * 2 if node.op.startswith(_PARTIAL_READERS) else inputs + outputs
    # The weights' type picks the kernel: with 8-bit ones, float activations are quantized too.
    is_narrow = len(inputs) > 1 and _bits(inputs[1]) <= 8 and inputs[0].type != "INT16"
    nanoseconds = max(
        node.macs / (cpu.int8_macs_per_ns if is_narrow else cpu.float_macs_per_ns),
        sum(math.prod(tensor.shape) for tensor in outputs) / cpu.elements_per_ns,
        sum(math.prod(tensor.shape) * _bits(tensor) / 8 for tensor in touched) / cpu.bytes_per_ns,
    )
    return cpu.node_us + nanoseconds / 1e3


def _bits(tensor: TensorInfo) -> int:
    found = re.search(r"\d+", tensor.type)
    return int(found[0]) if found else 8
