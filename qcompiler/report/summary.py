"""Works out a compile's figures from its manifest."""

import math
from collections import defaultdict
from itertools import groupby

from qcompiler.qhpi import Machine
from qcompiler.report.accuracy import stated_error
from qcompiler.report.figures import (
    Blocker,
    Fallback,
    Figures,
    InexactOutput,
    SignatureFigures,
    stays_on_cpu,
    tensor_bytes,
)
from qcompiler.report.packages import package_nodes
from qcompiler.report.signatures import signature_figures
from qcompiler.report.text import summary_text
from qcompiler.runtime.manifest import Graph, Manifest, NodeInfo, Partition, find_signature
from qcompiler.runtime.program import WIDENED_STAGE
from qcompiler.runtime.timing.bound import lower_bound_cycles
from qcompiler.runtime.timing.cpu import cpu_times_ms
from qcompiler.runtime.timing.simulation import simulate
from qcompiler.runtime.timing.traffic import Traffic, traffic


class Summary(Figures):
    """The figures of one run, which print as text and draw themselves in a notebook."""

    def __str__(self) -> str:
        return summary_text(self)

    def _repr_html_(self) -> str:
        from qcompiler.report import markup, overview

        return markup.card(overview.brief(self), overview.notes(self))


def summarize(manifest: Manifest, signature: str | None = None) -> Summary:
    """Return a signature's summary or, for None, the main subgraph's."""
    return _summary(manifest, signature, signature_figures(manifest))


def summaries(manifest: Manifest) -> dict[str | None, Summary]:
    rows = signature_figures(manifest)
    return {key: _summary(manifest, key, rows) for key in entry_keys(manifest)}


def entry_keys(manifest: Manifest) -> list[str | None]:
    """Return a key for each compiled subgraph. The main one's is first: None, if it has none."""
    keys = {entry.graph: entry.key for entry in reversed(manifest.signatures)}
    return list(dict.fromkeys(keys.get(graph.index) for graph in manifest.graphs))


def _summary(
    manifest: Manifest, signature: str | None, rows: dict[str, SignatureFigures]
) -> Summary:
    graph, entry = find_signature(manifest, signature)
    timelines = [simulate(partition.program) for partition in graph.partitions]
    moved = [traffic(timeline.program, timeline) for timeline in timelines]
    totals = {name: [getattr(one, name) for one in moved] for name in Traffic._fields}
    fallbacks, unmodelled = (_fallbacks(graph, is_real) for is_real in (True, False))
    # Only litert has unmodelled nodes, and its partitions are runs of nodes in the file's order.
    runs = sum(not stays for stays, _ in groupby(graph.nodes, stays_on_cpu))
    npu_ms = sum((timeline.latency_ms for timeline in timelines), 0.0)
    cpu_ms = sum(cpu_times_ms(graph, manifest.cpu).values(), 0.0)
    error, caveat = stated_error(manifest, graph, cpu_ms and cpu_ms / (npu_ms + cpu_ms))
    return Summary(
        model=manifest.model,
        signature=entry.key if entry else None,
        signatures=rows,
        target=manifest.target,
        backend=manifest.backend,
        runtime=str(manifest.options.get("runtime", "qnn")),
        stack=manifest.stack,
        obstacles=manifest.obstacles,
        input_shapes={t.name: t.shape for t in map(graph.tensors.__getitem__, graph.inputs)},
        nodes=len(graph.nodes),
        nodes_delegated=len(graph.nodes) - sum(map(stays_on_cpu, graph.nodes)),
        partitions=runs if unmodelled else len(graph.partitions),
        macs=sum(node.macs for node in graph.nodes),
        latency_ms=npu_ms + cpu_ms,
        npu_ms=npu_ms,
        cpu_ms=cpu_ms,
        latency_error=error,
        latency_caveat=caveat,
        cycles=sum(math.ceil(timeline.cycles) for timeline in timelines),
        lower_bound_cycles=sum(lower_bound_cycles(timeline.program) for timeline in timelines),
        roofline_cycles=sum(map(_roofline_cycles, [graph] * len(moved), graph.partitions, moved)),
        ddr_read_bytes=sum(totals["ddr_read_bytes"]),
        ddr_write_bytes=sum(totals["ddr_write_bytes"]),
        spill_bytes=sum(totals["spill_bytes"]),
        fill_bytes=sum(totals["fill_bytes"]),
        spill_buffer_bytes=max(totals["spill_buffer_bytes"], default=0),
        tcm_peak_bytes=max(totals["tcm_peak_bytes"], default=0),
        tcm_size_bytes=manifest.tcm_bytes,
        fallbacks=fallbacks,
        blockers=_blockers(fallbacks, sum(_operations(node, graph) for node in graph.nodes)),
        unmodelled=unmodelled,
        inexact_outputs=tuple(
            InexactOutput(graph.tensors[index].name, f"node {node.index}: {node.inexact}")
            for node in graph.nodes
            for index in node.outputs
            if node.inexact and index in graph.outputs
        ),
        widened=_widened(graph),
        package_nodes=package_nodes(graph),
        miscomputed=manifest.miscomputed or (),
        other_fallbacks={
            other.key: row.nodes - row.nodes_delegated
            for other in manifest.signatures
            if other.graph != graph.index and (row := rows.get(other.key))
            if row.nodes_delegated < row.nodes
        },
    )


def _widened(graph: Graph) -> dict[str, tuple[int, ...]]:
    found: dict[str, list[int]] = defaultdict(list)
    for note in (note for partition in graph.partitions for note in partition.program.notes):
        if note.stage == WIDENED_STAGE:
            found[note.text].append(note.node)
    return {reason: tuple(nodes) for reason, nodes in found.items()}


def _fallbacks(graph: Graph, is_real: bool) -> tuple[Fallback, ...]:
    return tuple(
        Fallback(
            n.index, n.op, n.name, r.rule, r.requirement, r.offense, r.remedy, _operations(n, graph)
        )
        for n in graph.nodes
        if (r := n.refusal) and r.is_real == is_real
    )


def _operations(node: NodeInfo, graph: Graph) -> int:
    return max(node.macs, sum(math.prod(graph.tensors[index].shape) for index in node.outputs))


def _blockers(fallbacks: tuple[Fallback, ...], total: int) -> tuple[Blocker, ...]:
    groups: dict[tuple[str, str], list[Fallback]] = defaultdict(list)
    for fallback in fallbacks:
        groups[fallback.op, fallback.rule].append(fallback)
    blockers = []
    for (op, rule), members in groups.items():
        operations = sum(member.operations for member in members)
        nodes = tuple(member.node for member in members)
        blockers.append(Blocker(op, rule, nodes, operations, operations / max(total, 1)))
    return tuple(sorted(blockers, key=lambda blocker: -blocker.operations))


def hmx_peak(machine: Machine, result_type: str) -> float:
    """Return the matrix unit's multiply-accumulates in a cycle, for a node with such a result."""
    if "FLOAT" in result_type:
        return machine.hmx_fp16_macs
    return machine.hmx_int16_macs if "INT16" in result_type else machine.hmx_int8_macs


def _roofline_cycles(graph: Graph, partition: Partition, moved: Traffic) -> int:
    """Useful products at the peak of all units, or weights, inputs and outputs through DDR once."""
    machine, compute, weights = partition.program.machine, 0.0, 0
    for node in (graph.nodes[index] for index in partition.nodes):
        if node.macs and node.outputs:
            kind = graph.tensors[node.outputs[0]].type
            peak = hmx_peak(machine, kind) * machine.has_hmx
            compute += node.macs / (peak + machine.hvx_macs * machine.hvx_threads)
            weights += node.constant_bytes // (2 if kind == "FLOAT32" else 1)
    edges = sum(tensor_bytes(graph.tensors[at]) for at in partition.inputs + partition.outputs)
    # Shared weights, and inputs that are only partly read, need fewer bytes than they count for.
    needed = min(weights + edges, moved.ddr_read_bytes + moved.ddr_write_bytes)
    return math.floor(max(compute, needed / machine.ddr_bytes) + machine.graph_cycles)
