"""What to change to make a model faster, in plain words.

A saving is only ever that of a compile with the change. Where the time goes is told without one.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from textwrap import fill, indent

from qcompiler.report.analysis import Analysis
from qcompiler.report.causes import Cause, causes
from qcompiler.report.markup import Html, card, prose, tag
from qcompiler.report.origin import Origin
from qcompiler.report.remedies import Trial, trials
from qcompiler.report.text import abridged, counted, duration, printable, size

_LEAST_SHARE = 0.02
_MOST_KERNELS = 2
_MOST_NODES = 8


@dataclass(frozen=True)
class Finding:
    kind: str
    title: str
    detail: str
    cost_ms: float | None
    """What a compile with `change` saves. None where no change was tried."""
    share: float
    """Of the latency: what is saved or else what is spent. For fallbacks, of the operations."""
    nodes: tuple[int, ...]
    """The nodes at fault, the worst first."""
    change: str | None = None
    """The option or the command that was tried."""

    @property
    def _cost(self) -> tuple[str, str]:
        share = f"{self.share:.0%}" if self.share >= 0.005 else "<1%"
        if self.cost_ms is not None:
            return f"saves {duration(self.cost_ms)}", share
        if self.kind == "fallback":
            return "CPU", f"{share} of ops"
        return f"{share} of the time", "no remedy tried"


class Findings(list[Finding]):
    """Fallbacks, then remedies by their saving, then where else the time goes."""

    trials: Sequence[Trial] = ()
    """Every remedy that was tried, useful or not."""

    def __str__(self) -> str:
        return "\n\n".join(map(_text, self)) or "Nothing stands out."

    def _repr_html_(self) -> str:
        return card(self._html())

    def _html(self, brief: bool = False) -> Html:
        items = [_html(finding, brief) for finding in self]
        return tag("ol.findings", items) if items else tag("p.hint", "Nothing stands out.")


def _text(finding: Finding) -> str:
    nodes = ", ".join(map(str, finding.nodes[:_MOST_NODES]))
    more = "..." if finding.nodes[_MOST_NODES:] else ""
    detail = printable(finding.detail) + (f" Nodes: {nodes}{more}" if nodes else "")
    title = "{} [{}, {}]".format(printable(finding.title), *finding._cost)
    return f"{title}\n{indent(fill(detail, 94, break_on_hyphens=False), '  ')}"


def _html(finding: Finding, brief: bool) -> Html:
    cost, share = finding._cost
    meter = tag("span.meter", tag("span", style=f"width:{min(finding.share, 1):.1%}"))
    chips = [tag("button.chip", node, data_node=node) for node in finding.nodes]
    if rest := chips[_MOST_NODES:]:
        chips[_MOST_NODES:] = [tag("details", tag("summary", f"+{len(rest)}"), rest)]
    nodes = tag("div.chips", chips) if chips else None
    detail = None if brief else (tag("p", prose(finding.detail)), nodes)
    return tag(
        f"li.{finding.kind}-finding",
        tag("div.cost", tag("b", cost), tag("span", share), meter),
        tag("div", tag("strong", finding.title), detail),
    )


def find(analysis: Analysis, origin: Origin | None, thorough: bool = True) -> Findings:
    """Unless `thorough`, only the remedies that take one ordinary compile are tried."""
    latency, found = analysis.summary.latency_ms, causes(analysis)
    tried = list(trials(analysis, origin, thorough)) if origin else []
    useful = _useful(tried, _LEAST_SHARE * latency)
    remedies = [_remedy(analysis, trial, found) for trial in useful]
    # A cause is left to the remedy for it, unless that is to change the model for another.
    settings = [trial for trial in useful if trial.remedy.kind != "quantize"]
    found = [
        cause
        for cause in sorted(found, key=lambda cause: -cause.ms)
        if cause.ms >= _LEAST_SHARE * latency or cause.kind == "spills"
        if not any(trial.remedy.kind == cause.kind or trial.cures(cause) for trial in settings)
        or (cause.kind == "spills" and all(trial.remedy.kind != "spills" for trial in settings))
    ]
    surplus = [cause for cause in found if cause.kind == "compute"][_MOST_KERNELS:]
    rest = [_untried(analysis, cause, origin) for cause in found if cause not in surplus]
    findings = Findings([*_fallbacks(analysis, tried), *remedies, *rest])
    findings.trials = tried
    return findings


def _useful(tried: Sequence[Trial], least_ms: float) -> list[Trial]:
    """Of the trials of one family, each asks for more than the last, so must give more."""
    best: dict[str, float] = {}
    useful = []
    for trial in tried:
        family = trial.remedy.family or trial.remedy.change
        needed = 0 if trial.remedy.kind == "spills" else best.get(family, 0) + least_ms
        if trial.saved_ms > needed:
            useful.append(trial)
            best[family] = trial.saved_ms
    return sorted(useful, key=lambda trial: -trial.saved_ms)


def _quoted(trial: Trial) -> str:
    return f"`{trial.remedy.change}`" if trial.remedy.kind == "optimize" else trial.remedy.change


def _fallbacks(analysis: Analysis, tried: Sequence[Trial]) -> Iterator[Finding]:
    fallbacks = {fallback.node: fallback for fallback in analysis.summary.fallbacks}
    for blocker in analysis.summary.blockers:
        first, count = fallbacks[blocker.nodes[0]], len(blocker.nodes)
        who = f"Node {first.node} ({first.op}) falls" if count == 1 else ""
        title = f"{who or f'{count} {first.op} nodes fall'} back to the CPU"
        detail = f"{first.requirement} In node {first.node}, {abridged(first.offense)}."
        cure = next((trial for trial in tried if trial.delegates(first.op, first.rule)), None)
        detail += f" {first.remedy}"
        if cure and _quoted(cure) not in first.remedy:
            detail += f" Tried: with {_quoted(cure)}, none is left there."
        change = cure.remedy.change if cure else None
        yield Finding("fallback", title, detail, None, blocker.share, blocker.nodes, change)


def _remedy(analysis: Analysis, trial: Trial, found: Sequence[Cause]) -> Finding:
    (kind, title, change, *_), before, after = trial.remedy, analysis.summary, trial.after.summary
    detail = f"With {_quoted(trial)}, the latency is {duration(after.latency_ms)}"
    if kind == "spills":
        title = next(cause.title for cause in found if cause.kind == kind)
        left = f"{size(after.spill_bytes)} still" if after.spill_bytes else "no results"
        detail += f" and {left} spill"
    elif 0 < after.partitions < before.partitions:
        detail += f", in {counted(after.partitions, 'partition')}, down from {before.partitions}"
        if kind == "option":
            kind, title = "calls", f"The model is cut into {before.partitions} partitions: {title}"
    detail += "."
    if (node := next(iter(trial.gains), None)) is not None:
        share = trial.gains[node] / analysis.node_ms[node]
        detail += f" Node {node} ({analysis.graph.nodes[node].op}) gains most: {share:.0%}."
    detail = f"{detail} {trial.remedy.caveat}".strip()
    share = trial.saved_ms / before.latency_ms
    return Finding(kind, title, detail, trial.saved_ms, share, tuple(trial.gains), change)


def _untried(analysis: Analysis, cause: Cause, origin: Origin | None) -> Finding:
    summary, detail = analysis.summary, cause.detail
    if cause.kind == "spills" and origin is None:
        detail += " Report on the model, not its blob, to try more VTCM."
    elif cause.kind == "spills" and origin and origin.most_tcm_bytes <= summary.tcm_size_bytes:
        detail = f"That is all that {summary.target} has. {detail}"
    share = summary.latency_ms and cause.ms / summary.latency_ms
    return Finding(cause.kind, cause.title, detail, None, share, cause.nodes)
