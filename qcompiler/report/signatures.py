"""Each signature's latency and what bounds it, and a language model's tokens per second."""

import re
from collections import defaultdict
from dataclasses import replace

from qcompiler.report.figures import SignatureFigures, stays_on_cpu
from qcompiler.runtime.manifest import Entry, Graph, Manifest
from qcompiler.runtime.program import Unit
from qcompiler.runtime.timing.bound import demands
from qcompiler.runtime.timing.cpu import cpu_times_ms
from qcompiler.runtime.timing.simulation import simulate

# The names that LiteRT-LM and MediaPipe look for, and the axis of each input that counts tokens.
_PHASE = re.compile(r"(prefill|decode)(_?\d+)?")
_TOKEN_AXES = {"tokens": -1, "token_ids": -1, "input_ids": -1, "embeddings": -2}
_TOKEN_AXES |= {"input_pos": -1, "positions": -1, "position_ids": -1}


def signature_figures(manifest: Manifest) -> dict[str, SignatureFigures]:
    graphs = {graph.index: graph for graph in manifest.graphs}
    entries = [entry for entry in manifest.signatures if entry.graph in graphs]
    rows = {entry.key: _row(manifest, graphs[entry.graph], entry) for entry in entries}
    steps = [row.latency_ms for row in rows.values() if row.phase == "decode"]
    for entry in entries:
        row, has_logits = rows[entry.key], "logits" in entry.outputs
        if row.phase == "prefill" and (has_logits or steps):
            # A prefill that only fills the cache leaves the first logits to a decode.
            wait = row.latency_ms + (0.0 if has_logits else min(steps))
            rows[entry.key] = replace(row, first_token_ms=wait)
    return rows


def _row(manifest: Manifest, graph: Graph, entry: Entry) -> SignatureFigures:
    timelines = [simulate(partition.program) for partition in graph.partitions]
    cpu_ms = sum(cpu_times_ms(graph, manifest.cpu).values(), 0.0)
    latency_ms = sum((timeline.latency_ms for timeline in timelines), 0.0) + cpu_ms
    busy = {"the CPU": cpu_ms, "calling the NPU": latency_ms - cpu_ms}
    for timeline in timelines:
        machine = timeline.program.machine
        cycles: dict[Unit | None, float] = defaultdict(float)
        for task in timeline.program.tasks:
            for resource, demand in demands(task, machine):
                cycles[resource] += demand
        per_ms = machine.clock_ghz * 1e6
        busy["calling the NPU"] -= max(timeline.ends, default=0.0) / per_ms
        cycles[None] = max(cycles[None], cycles.pop(Unit.DMA, 0.0))
        for unit, demand in cycles.items():
            name = "DDR traffic" if unit is None else unit.name
            name = name if machine.tcm_bytes else "the GPU"
            busy[name] = busy.get(name, 0.0) + demand / per_ms
    bound = max(busy, key=busy.__getitem__)
    phase, tokens = _phase(graph, entry)
    return SignatureFigures(
        latency_ms=latency_ms,
        nodes=len(graph.nodes),
        nodes_delegated=len(graph.nodes) - sum(map(stays_on_cpu, graph.nodes)),
        bound=bound,
        bound_share=latency_ms and min(busy[bound] / latency_ms, 1.0),
        phase=phase,
        tokens=tokens,
        tokens_per_second=1e3 * tokens / latency_ms if tokens and latency_ms else None,
    )


def _phase(graph: Graph, entry: Entry) -> tuple[str | None, int | None]:
    """An autoencoder has a `decode` too, but takes no tokens; nor is a whole sequence one step."""
    if match := _PHASE.fullmatch(entry.key):
        for name, axis in _TOKEN_AXES.items():
            shape = graph.tensors[entry.inputs[name]].shape if name in entry.inputs else ()
            if len(shape) >= -axis:
                is_step = shape[axis] == 1 or match[1] == "prefill"
                return (match[1], shape[axis]) if is_step else (None, None)
    return None, None
