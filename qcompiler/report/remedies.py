"""Tries remedies: each is a compile of the model with one change."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, partial

from qcompiler.errors import Error
from qcompiler.report.analysis import Analysis
from qcompiler.report.causes import Cause, causes, spills
from qcompiler.report.origin import Origin, Remedy
from qcompiler.report.summary import summarize
from qcompiler.report.text import size
from qcompiler.runtime.manifest import Manifest

_MB = 1 << 20


class Trial:
    """A remedy, and what came of it."""

    def __init__(self, remedy: Remedy, before: Analysis, manifest: Manifest) -> None:
        self.remedy, self._before = remedy, before
        self.after = Analysis(manifest, summarize(manifest, before.summary.signature))
        self.saved_ms = before.summary.latency_ms - self.after.summary.latency_ms

    @cached_property
    def gains(self) -> dict[int, float]:
        """The milliseconds that each node gains, the most first."""
        if not self.remedy.keeps_nodes:
            return {}
        pairs = enumerate(zip(self._before.node_ms, self.after.node_ms, strict=True))
        gains = {node: before - after for node, (before, after) in pairs if before > after}
        return dict(sorted(gains.items(), key=lambda pair: -pair[1]))

    def cures(self, cause: Cause) -> bool:
        """Tell whether the remedy takes half of a cause away."""
        return self._left.get(cause[:2], 0) <= cause.ms / 2

    def delegates(self, op: str, rule: str) -> bool:
        return all((left.op, left.rule) != (op, rule) for left in self.after.summary.blockers)

    @cached_property
    def _left(self) -> dict[tuple[object, ...], float]:
        return {cause[:2]: cause.ms for cause in causes(self.after)}


def trials(analysis: Analysis, origin: Origin, thorough: bool) -> Iterator[Trial]:
    yield from _more_tcm(analysis, origin)
    for remedy in origin.remedies(analysis, thorough):
        if trial := _tried(remedy, analysis):
            yield trial


def _tried(remedy: Remedy, analysis: Analysis) -> Trial | None:
    """A change is no remedy if it does not compile, here or on the phone."""
    with suppress(Error):
        manifest = remedy.compile()
        # The model's file may have been replaced since it was compiled.
        if manifest and (not remedy.keeps_nodes or _work(manifest) == _work(analysis.manifest)):
            trial = Trial(remedy, analysis, manifest)
            if len(trial.after.summary.obstacles) <= len(analysis.summary.obstacles):
                return trial
    return None


def _work(manifest: Manifest) -> list[tuple[str, int]]:
    return [(node.op, node.macs) for graph in manifest.graphs for node in graph.nodes]


def _more_tcm(analysis: Analysis, origin: Origin) -> Iterator[Trial]:
    """Try the least size that ends any spills, by doubling, and then all that the chip has."""

    def tried(kind: str, tcm: int) -> Trial | None:
        change = f"vtcm_mb={tcm / _MB:.10g}"
        title = f"{analysis.summary.target} has {size(most)} of VTCM, and {size(own)} is in use"
        build = partial(origin.recompile, vtcm_mb=tcm / _MB)
        return _tried(Remedy(kind, title, change, build, "tcm"), analysis)

    tcm = own = analysis.summary.tcm_size_bytes
    most, overflows = origin.most_tcm_bytes, bool(spills(analysis))
    while overflows and tcm < most:
        tcm = min(1 << tcm.bit_length(), most)
        if (trial := tried("spills", tcm)) is None:
            return
        overflows = bool(spills(trial.after))
        if not overflows or tcm == most:
            yield trial
    if tcm < most and (trial := tried("tcm", most)):
        yield trial
