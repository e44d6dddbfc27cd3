"""The head of a report: the main figures, and where the time goes."""

from collections.abc import Iterator, Mapping

from qcompiler.report.analysis import Analysis
from qcompiler.report.figures import Figures
from qcompiler.report.markup import Html, joined, tag
from qcompiler.report.text import (
    counted,
    duration,
    has_several,
    input_shapes_text,
    obstacle_text,
    obstacles_by_rule,
    obstacles_title,
    package_texts,
    runtime_text,
    signature_rows,
    size,
    unmodelled_text,
)

LABELS = {
    "compute": "compute",
    "dma": "DMA",
    "layout": "layout changes",
    "waiting": "waiting",
    "fixed": "calling the NPU",
}
_MOST_NODES = 12


def heading(summary: Figures) -> Html:
    place = f"on {summary.target} ({summary.backend.upper()})"
    if summary.input_shapes:
        place += f", at {input_shapes_text(summary)}"
    return tag("h1", summary.model, " ", tag("span", place))


def figures(summary: Figures) -> Html:
    tiles = (
        tag("div", tag("span", label), tag("b", value), tag("small", note))
        for label, value, note in _figures(summary)
    )
    inexact = (
        tag("p.hint", f"The output {output.name!r} may differ from LiteRT's ({output.reason}).")
        for output in summary.inexact_outputs[:1]
    )
    runtime = f"The verdicts are those of {runtime_text(summary)}."
    if summary.unmodelled:
        runtime += f" Unmodelled: {unmodelled_text(summary)}."
    runtime += "".join(f" {text}." for text in package_texts(summary))
    return joined(
        _obstacles(summary),
        _signatures(summary),
        tag("div.figures", tiles),
        tag("p.hint", runtime),
        inexact,
    )


def _signatures(summary: Figures) -> Html:
    if not has_several(summary):
        return Html()
    head, *rows = signature_rows(summary)
    cells = (tag("tr", (tag("td", text) for text in row)) for row in rows)
    return tag("table.records", tag("tr", (tag("th", text) for text in head)), cells)


def _obstacles(summary: Figures) -> Html:
    items = [
        tag(
            "p",
            tag("strong", first.requirement),
            f" {first.remedy} [{first.rule}] ",
            tag("small", obstacle_text(first), f", and {len(rest)} more" if rest else None),
        )
        for first, *rest in obstacles_by_rule(summary)
    ]
    return tag("div.obstacles", tag("b", obstacles_title(summary)), items) if items else Html()


def _figures(s: Figures) -> Iterator[tuple[str, str, str]]:
    error = f"typically within {s.latency_error[0]:.0%}" if s.latency_error else s.latency_caveat
    label = (
        f"Predicted latency of {s.signature or 'main'}" if has_several(s) else "Predicted latency"
    )
    yield label, duration(s.latency_ms), error or ""
    if s.latency_is_partial:
        yield "Of that, on the CPU", duration(s.cpu_ms), "a rough estimate"
    yield "Nodes delegated", f"{s.nodes_delegated} of {s.nodes}", counted(s.partitions, "partition")
    if s.cycles:
        above = s.cycles / max(s.lower_bound_cycles, 1) - 1
        yield "Cycles", f"{s.cycles:,}", f"{above:.0%} over the lower bound"
        spills = f"{size(s.spill_bytes)} spilled" if s.spill_bytes else "no spills"
        moved = size(s.ddr_read_bytes + s.ddr_write_bytes)
        yield "DDR traffic", moved, spills if s.tcm_size_bytes else "read and written"
    if s.cycles and s.tcm_size_bytes:
        yield "TCM at the peak", size(s.tcm_peak_bytes), f"of {size(s.tcm_size_bytes)}"


def time_split(analysis: Analysis) -> Html:
    """Draw the NPU's time as one bar: the critical path by kind, and the calls."""
    if not analysis.parts:
        return Html()
    shares = dict.fromkeys(LABELS, 0.0) | {"fixed": analysis.fixed_ms}
    for cost in analysis.costs:
        for kind, cycles in vars(cost.critical).items():
            shares[kind] += analysis.parts[0].microseconds(cycles) / 1e3
    legend = (
        tag("span", tag(f"i.{kind}"), LABELS[kind], " ", tag("b", duration(time)))
        for kind, time in shares.items()
        if time
    )
    return tag("div.split", bar(shares, sum(shares.values())), tag("div.legend", legend))


def costliest(analysis: Analysis) -> Html:
    """List the nodes with most of the critical path."""
    timed = [pair for pair in enumerate(analysis.costs) if pair[1].cycles]
    timed.sort(key=lambda pair: -pair[1].cycles)
    rows = [
        tag(
            "div",
            tag("span.index", index),
            tag("span", analysis.graph.nodes[index].op),
            bar(vars(cost.critical), timed[0][1].critical.total),
            tag("span.index", duration(analysis.parts[0].microseconds(cost.cycles) / 1e3)),
            data_node=index,
        )
        for index, cost in timed[:_MOST_NODES]
    ]
    return joined(tag("h3", "The costliest nodes"), tag("div.costliest", rows)) if rows else Html()


def bar(parts: Mapping[str, float], whole: float) -> Html:
    return tag(
        "span.bar",
        (
            tag(f"i.{kind}", style=f"width:{value / whole:.2%}", title=LABELS[kind])
            for kind, value in parts.items()
            if value
        ),
    )
