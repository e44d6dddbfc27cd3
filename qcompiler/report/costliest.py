"""The nodes that take most time, each with what to do about it."""

from qcompiler.report.analysis import Analysis
from qcompiler.report.causes import MOVES
from qcompiler.report.findings import Findings
from qcompiler.report.markup import Html, joined, layer, prose, tag
from qcompiler.report.overview import bar
from qcompiler.report.text import duration, size

_MOST_NODES = 8
_NOTABLE = 0.2
"""Of a node's time that a change saves, or of its work that is padding."""


def costliest(analysis: Analysis, findings: Findings) -> Html:
    times = analysis.node_ms
    ranked = sorted((n for n, time in enumerate(times) if time), key=lambda n: -times[n])
    rows = []
    for node in (analysis.graph.nodes[index] for index in ranked[:_MOST_NODES]):
        time, critical = times[node.index], analysis.costs[node.index].critical
        parts = {"cpu": time}
        if node.partition is not None:
            parts = {kind: time * own / critical.total for kind, own in vars(critical).items()}
        cells = (
            layer(analysis.layers[node.index], node.name),
            tag("b", duration(time)),
            tag("span.op", f"{node.index} {node.op}"),
            bar(parts, times[ranked[0]]),
            tag("p.remedy", prose(_remedy(analysis, findings, node.index))),
        )
        rows.append(tag("div", cells, data_node=node.index))
    listed = tag("div.costliest", rows) if rows else tag("p.hint", "No node takes any time.")
    return joined(tag("h2", "The costliest nodes"), listed)


def _remedy(analysis: Analysis, findings: Findings, index: int) -> str:
    """Prefer a change that was tried, and an option to a change of the model."""
    node = analysis.graph.nodes[index]
    if node.refusal:
        own = (f.change for f in findings if f.kind == "fallback" and index in f.nodes)
        change = next(own, None)
        return f"On the CPU. Tried: `{change}` ends that." if change else node.refusal.remedy
    tried = [
        (trial.remedy.kind != "quantize", share, trial.remedy.change)
        for trial in findings.trials
        if trial.saved_ms > 0
        if (share := trial.gains.get(index, 0.0) / analysis.node_ms[index]) >= _NOTABLE
    ]
    if tried:
        is_option, share, change = max(tried)
        return f"Tried: {f'`{change}`' if is_option else 'int8'} takes {share:.0%} off."
    return _advice(analysis, index)


def _advice(analysis: Analysis, index: int) -> str:
    node, cost = analysis.graph.nodes[index], analysis.costs[index]
    kind = max(parts := vars(cost.critical), key=parts.__getitem__)
    if kind == "dma" and cost.spill_bytes:
        return f"It spills {size(cost.spill_bytes)}: shrink its result, or use it sooner."
    if kind == "dma" and 4 * node.constant_bytes >= cost.ddr_bytes:
        return f"It loads {size(cost.ddr_bytes)}: use fewer or narrower weights."
    if kind == "dma":
        return f"It moves {size(cost.ddr_bytes)} through DDR: shrink or quantize its tensors."
    if kind == "layout":
        return "Its operands are copied between layouts: keep channels in multiples of 32."
    if kind == "waiting":
        return "It waits for the tasks before it: use fewer, larger ops."
    if (padding := analysis.padding.get(index, 0.0)) >= _NOTABLE:
        return f"{padding:.0%} of its work is padding: fill blocks of 8 x 8 pixels and 32 channels."
    if node.macs:
        return f"It computes on {analysis.runs_on(node)}: narrow it, or shrink its input."
    if node.op in MOVES:
        return "It only moves data: keep one order of dimensions for longer."
    return "Its time grows with its tensors: apply it where they are smaller."
