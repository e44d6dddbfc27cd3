"""The head of a report: the verdict, the main figures, and where the time goes."""

from collections.abc import Collection, Iterator, Mapping

from qcompiler.report.analysis import Analysis
from qcompiler.report.figures import Figures, SignatureFigures
from qcompiler.report.markup import Html, joined, prose, tag
from qcompiler.report.text import (
    bound_text,
    counted,
    duration,
    has_several,
    input_shapes_text,
    miscomputed_texts,
    obstacle_text,
    obstacles_by_rule,
    package_texts,
    rate_text,
    runtime_text,
    size,
    unmodelled_text,
)

LABELS = {
    "compute": "compute",
    "dma": "DMA",
    "layout": "layout changes",
    "waiting": "waiting",
    "fixed": "calling the NPU",
    "cpu": "on the CPU",
}
_MOST_NOTES = 3


def heading(summary: Figures) -> Html:
    place = f"on {summary.target} ({summary.backend.upper()})"
    if summary.input_shapes and not has_several(summary):
        place += f", at {input_shapes_text(summary)}"
    return tag("h1", summary.model, " ", tag("span", place), title=f"{summary.model} {place}")


def verdict(summary: Figures, next_step: Html | None = None) -> Html:
    """Say first whether the phone takes the model."""
    unit, left = "GPU" if summary.backend == "gpu" else "NPU", len(summary.fallbacks)
    kind, title = "good", f"All of it runs on the {unit}."
    own = f" of {summary.signature or 'the main subgraph'}" * has_several(summary)
    if summary.obstacles:
        kind, title = "obstacles", f"{summary.stack} FAILS to compile this file."
    elif summary.miscomputed:
        kind, title = "obstacles", f"{summary.stack} compiles this file, and gets it WRONG."
    elif left:
        kind = "partial"
        title = f"{left:,} of the {counted(summary.nodes, 'node')}{own} "
        title += f"fall{'s' * (left == 1)} back to the CPU."
    elif summary.other_fallbacks:
        kind, others = "partial", ", ".join(summary.other_fallbacks)
        title = f"All{own} runs on the {unit}, but not all of {others}."
    elif summary.package_nodes:
        kind, title = "partial", f"All of it runs on the {unit}, given the op package's kernels."
    obstacles = [
        tag(
            "p",
            tag("strong", first.requirement),
            prose(f" {first.remedy} [{first.rule}] "),
            tag("small", obstacle_text(first), f", and {len(rest)} more" if rest else None),
        )
        for first, *rest in obstacles_by_rule(summary)
    ]
    caveat = tag("p", "The figures below suppose that it compiled.") if obstacles else None
    wrong = [
        tag("p", prose(f"Here it is right, but {text}"))
        for text in miscomputed_texts(summary.miscomputed)
    ]
    heading = tag("p", tag("b", title))
    return tag(f"div.verdict.{kind}", heading, next_step, obstacles, wrong, caveat)


def signatures(summary: Figures, choices: Collection[str | None] = ()) -> Html:
    """Draw a tile for each signature. Those among `choices` are buttons, which show theirs."""
    if not has_several(summary):
        return Html()
    rows: dict[str | None, SignatureFigures | None] = {None: None} if None in choices else {}
    numbers = {key: number for number, key in enumerate(choices)}
    tiles = (
        tag(
            "button" if key in numbers else "div",
            tag("span.key", key or "the main subgraph"),
            row and (tag("b", duration(row.latency_ms)), (tag("small", t) for t in _brief(row))),
            data_signature=numbers.get(key),
            aria_current="true" if key == summary.signature else None,
        )
        for key, row in [*rows.items(), *summary.signatures.items()]
    )
    return tag("div.signatures", tiles)


def _brief(row: SignatureFigures) -> Iterator[str]:
    if row.first_token_ms is not None:
        yield f"{rate_text(row)}; first token in {duration(row.first_token_ms)}"
    elif row.tokens_per_second:
        yield rate_text(row)
    yield f"bound by {bound_text(row)}"
    if left := row.nodes - row.nodes_delegated:
        yield f"{counted(left, 'node')} on the CPU"


def figures(summary: Figures) -> Html:
    tiles = (
        tag("div", tag("span", label), tag("b", value), tag("small", note))
        for label, value, note in _figures(summary)
    )
    return tag("div.figures", tiles)


def notes(summary: Figures) -> Html:
    """The small print."""
    runtime = f"The verdicts are those of {runtime_text(summary)}."
    if has_several(summary) and summary.input_shapes:
        runtime += f" The inputs are {input_shapes_text(summary)}."
    if summary.unmodelled:
        runtime += f" Unmodelled: {unmodelled_text(summary)}."
    runtime += "".join(f" {text}." for text in package_texts(summary))
    for reason, nodes in summary.widened.items():
        runtime += f" In {counted(len(nodes), 'node')}, {reason}."
    inexact: object = [
        tag("p.inexact", f"The output {output.name!r} may differ from LiteRT's ({output.reason}).")
        for output in summary.inexact_outputs
    ]
    if (count := len(summary.inexact_outputs)) > _MOST_NOTES:
        title = tag("summary", f"{count} outputs may differ from LiteRT's")
        inexact = tag("details", title, inexact)
    return tag("div.notes", tag("p", runtime), inexact)


def _figures(s: Figures) -> Iterator[tuple[str, str, str]]:
    error = f"typically within {s.latency_error[0]:.0%}" if s.latency_error else s.latency_caveat
    label = f"Predicted: {s.signature or 'main'}" if has_several(s) else "Predicted latency"
    yield label, duration(s.latency_ms), error or ""
    if s.latency_is_partial:
        yield "Of that, on the CPU", duration(s.cpu_ms), "a rough estimate"
    for row in () if has_several(s) else s.signatures.values():
        if row.tokens_per_second:
            yield "Speed", rate_text(row), f"bound by {bound_text(row)}"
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
    """Draw the latency as one bar: the critical path by kind, the calls, and the CPU."""
    if not analysis.parts:
        return Html()
    shares = dict.fromkeys(LABELS, 0.0)
    shares |= {"fixed": analysis.fixed_ms, "cpu": analysis.summary.cpu_ms}
    for cost in analysis.costs:
        for kind, cycles in vars(cost.critical).items():
            shares[kind] += analysis.parts[0].microseconds(cycles) / 1e3
    legend = (
        tag("span", tag(f"i.{kind}"), LABELS[kind], " ", tag("b", duration(time)))
        for kind, time in shares.items()
        if time
    )
    return tag("div.split", bar(shares, sum(shares.values())), tag("div.legend", legend))


def bar(parts: Mapping[str, float], whole: float) -> Html:
    return tag(
        "span.bar",
        (
            tag(f"i.{kind}", style=f"width:{value / whole:.2%}", title=LABELS[kind])
            for kind, value in parts.items()
            if value
        ),
    )


def brief(summary: Figures) -> Html:
    """The head of a notebook's card."""
    return joined(heading(summary), verdict(summary), signatures(summary), figures(summary))
