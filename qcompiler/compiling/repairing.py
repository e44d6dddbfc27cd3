"""Finds the repairs that help a model: none may add a partition, or make it slower."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

from xdsl.context import Context
from xxhash import xxh3_128_digest

from qcompiler.compiling.driver import compile_npu_share, resized, settings_for
from qcompiler.compiling.modules import check_module, file_records
from qcompiler.compiling.options import CompileOptions, Hooks
from qcompiler.dialects.tfl.view import View, entry_ops, entry_views
from qcompiler.passes.settings import configure
from qcompiler.passes.tfl.fold import FoldPass
from qcompiler.passes.tfl.repairs.interface import Interface
from qcompiler.passes.tfl.repairs.mender import Applied, Mender, Probe
from qcompiler.passes.tfl.repairs.repair import Repair
from qcompiler.passes.tfl.repairs.structure import runs_on_npu
from qcompiler.passes.tfl.repairs.sweeps import SpoiltError, mend
from qcompiler.qhpi.package import Registry
from qcompiler.report.summary import Summary, summaries
from qcompiler.report.text import duration
from qcompiler.runtime.manifest import Manifest
from qcompiler.tflite.reader import ModelSource
from qcompiler.tflite.records import Subgraph
from qcompiler.tflite.writer import write_model

LeftOut = dict[Applied, str]
"""Repairs at some places, each with the reason."""


@dataclass
class Rewritten:
    """One signature's subgraph, or the main one, and how it relates to the source model's."""

    subgraph: Subgraph
    origins: dict[int, int]
    """For a computed tensor, the source model's that holds the same values."""
    makers: dict[int, Applied]
    """By node."""
    interface: Interface


@dataclass(eq=False)
class Candidate:
    """A model with some repairs. It is compiled only if that is asked for."""

    model: ModelSource
    compile: Callable[[ModelSource], Manifest]
    applied: list[Applied] = field(default_factory=list)
    entries: dict[str, Rewritten] = field(default_factory=dict)
    """By symbol."""
    alone: set[Applied] = field(default_factory=set)
    """The repairs whose nodes make up a partition by themselves."""

    @cached_property
    def manifest(self) -> Manifest:
        return self.compile(self.model)

    @cached_property
    def summaries(self) -> dict[str | None, Summary]:
        """By signature. The main subgraph's is first, under None if no signature names it."""
        return summaries(self.manifest)

    @property
    def latency_ms(self) -> float:
        return sum(summary.latency_ms for summary in self.summaries.values())

    @property
    def repairs(self) -> list[Repair]:
        return list(dict.fromkeys(entry.repair for entry in self.applied))

    def uses(self, repair: Repair) -> list[Applied]:
        return [entry for entry in self.applied if entry.repair is repair]


class Search:
    def __init__(
        self, source: ModelSource, name: str, options: CompileOptions, registry: Registry
    ) -> None:
        self._name, self._options, self._registry = name, options, registry
        self.source = Candidate(source, lambda model: self._compile(model, options))
        self._module = module = resized(source, name, options, registry).module()
        configure(module, settings_for(options), registry)
        FoldPass().apply(Context(), module)
        self.entries = entry_ops(module)
        """The source model's subgraphs, with true shapes."""
        self.probe: Probe | None = None
        self.errors: LeftOut = {}
        """The repairs that have raised one."""
        self._seen: dict[bytes, Candidate] = {}
        """By the digest of its file, which is then compiled once."""
        self._applied = cache(self._apply)

    def best(self, repairs: Sequence[Repair], left_out: LeftOut) -> Candidate:
        """Return the best model that the repairs give. Those that harm are added to `left_out`."""
        fastest = self.apply(repairs, left_out)
        needed = [own for own in repairs if own.when != "faster"]
        has_faster = any(own.when == "faster" for own in fastest.repairs)
        plain = first = self.apply(needed, left_out) if has_faster else fastest
        while harm := self._harm(plain, self.source):
            left_out |= dict.fromkeys(self._culprits(plain, needed, left_out), harm)
            plain = self.apply(needed, left_out)
        if has_faster and plain is not first:
            fastest = self.apply(repairs, left_out)
        is_faster = has_faster and fastest.latency_ms < plain.latency_ms
        return fastest if is_faster and not _loss(fastest, plain) else plain

    def apply(self, repairs: Sequence[Repair], left_out: Collection[Applied]) -> Candidate:
        return self._applied(tuple(repairs), frozenset({*left_out, *self.errors}))

    def _apply(self, repairs: Sequence[Repair], left_out: Collection[Applied]) -> Candidate:
        mender = Mender(module := self._module.clone(), left_out, self.probe)
        try:
            mend(mender, repairs)
        except SpoiltError:
            self.errors |= mender.errors
            return self.apply(repairs, left_out)
        self.errors |= mender.errors
        if not mender.applied:
            return self.source
        check_module(module)
        views = entry_views(module, folded=False)
        data = write_model(file_records(module, views), merge_equal=True)
        if data == self.source.model:
            return self.source
        fixed = replace(self._options, input_shapes=None)
        candidate = Candidate(data, lambda model: self._compile(model, fixed), mender.applied)
        candidate.entries = {view.op.symbol: _rewritten(view, mender) for view in views}
        for run in (run for view in views for run in runs_on_npu(view.op, mender.faults)):
            if all(op in mender.makers for op in run):
                candidate.alone.update(mender.makers[op] for op in run)
        if (twin := self._seen.setdefault(xxh3_128_digest(data), candidate)) is not candidate:
            candidate.compile = lambda _: twin.manifest
        return candidate

    def _compile(self, model: ModelSource, options: CompileOptions) -> Manifest:
        source = resized(model, self._name, options, self._registry)
        return compile_npu_share(source, options, self._registry, Hooks())[0].manifest

    def _harm(self, candidate: Candidate, source: Candidate) -> str | None:
        """What the repairs that always apply have cost is no harm."""
        harm = self._worse(candidate, source) if _optional(candidate.applied) else None
        required = [own for own in candidate.repairs if own.when == "always"]
        return self._worse(candidate, self.apply(required, ())) if harm and required else harm

    def _worse(self, candidate: Candidate, source: Candidate) -> str | None:
        """Anything beats a file that the runtime fails on, or of which it takes nothing."""
        before, after = (len(own.manifest.obstacles) for own in (source, candidate))
        if after > before:
            return f"the runtime would fail: {candidate.manifest.obstacles[0].offense}"
        is_idle = not any(summary.partitions for summary in source.summaries.values())
        return None if after < before or is_idle else _loss(candidate, source)

    def _culprits(
        self, candidate: Candidate, repairs: Sequence[Repair], left_out: LeftOut
    ) -> list[Applied]:
        """Return what to leave out next: those alone, else the repair missed least."""
        pairs = _pairs(candidate, self.source)
        if any(new.partitions > old.partitions for new, old in pairs) and candidate.alone:
            return list(candidate.alone)
        uses = [found for own in candidate.repairs if (found := _optional(candidate.uses(own)))]
        trials = [(self.apply(repairs, {*left_out, *found}), found) for found in uses]

        def cost(trial: Candidate) -> tuple[bool, int, float]:
            partitions = sum(summary.partitions for summary in trial.summaries.values())
            return bool(self._harm(trial, self.source)), partitions, trial.latency_ms

        return min(trials, key=lambda trial: cost(trial[0]))[1]


def _optional(entries: Iterable[Applied]) -> list[Applied]:
    """Shapes are fixed because the user or another repair needs them to be."""
    optional = (entry for entry in entries if entry.repair.when in ("refused", "first"))
    return [entry for entry in optional if entry.repair.name != "fixed-shapes"]


def _pairs(new: Candidate, old: Candidate) -> Iterator[tuple[Summary, Summary]]:
    return ((new.summaries[key], summary) for key, summary in old.summaries.items())


def _loss(candidate: Candidate, other: Candidate) -> str | None:
    for new, old in _pairs(candidate, other):
        if new.partitions > max(old.partitions, 1):
            return f"it would make {new.partitions} partitions of {old.partitions}"
        if new.latency_ms > old.latency_ms * (1 + 1e-9):
            times = map(duration, (new.latency_ms, old.latency_ms))
            return "the model would be slower: {} against {}".format(*times)
    return None


def _rewritten(view: View, mender: Mender) -> Rewritten:
    origins = {
        tensor.index: mender.origins[op, at]
        for op in view.ops
        for at, tensor in enumerate(view.nodes[op].outputs)
        if (op, at) in mender.origins
    }
    makers = {at: mender.makers[op] for at, op in enumerate(view.ops) if op in mender.makers}
    return Rewritten(view.subgraph, origins, makers, mender.interfaces[view.op.symbol])
