"""`optimize`: from a `.tflite` file to one that the runtime takes whole."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from numbers import Integral
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.pattern_rewriter import RewritePattern

from qcompiler.compiling.collector import no_collections
from qcompiler.compiling.options import CompileOptions, check_keywords
from qcompiler.compiling.repairing import Candidate, LeftOut, Search
from qcompiler.compiling.sources import as_file
from qcompiler.compiling.sums import sums_in
from qcompiler.data.dataset import DATA_KEYS, Data, Source
from qcompiler.dialects import tfl
from qcompiler.errors import InputError, OptionError
from qcompiler.files import user_path
from qcompiler.litert.inputs import seeded_inputs
from qcompiler.optimizing.edges import changed_edges
from qcompiler.optimizing.own import own_repairs
from qcompiler.optimizing.proof import (
    Calls,
    DisprovedError,
    Proof,
    Prover,
    UnrunnableError,
    spec_of_record,
    weight_only,
)
from qcompiler.optimizing.result import Offer, Optimization, changes_of
from qcompiler.passes.tfl.repairs.repair import (
    ALLOWANCES,
    NEEDS,
    Repair,
    allowances_in,
    chosen_repairs,
)
from qcompiler.passes.tfl.repairs.weights import float16_layer
from qcompiler.passes.tfl.shapes import for_litert
from qcompiler.qhpi import Array
from qcompiler.running.packages import registry_of
from qcompiler.running.tensors import TensorSpec
from qcompiler.runtime.manifest import find_signature
from qcompiler.tflite.reader import ModelSource, map_model, read_model

NOT_FOR_A_FILE = (
    "strict", "skip_ops", "skip_nodes", "max_partitions", "fold_relu", "passes", "cache_dir",
    "model_token", "dump_ir",
)  # fmt: skip
"""The options of `compile` that say nothing of what the written file needs."""
_CALLS_IN_A_RUN = 2
"""A second call shows whether state carries over. More would only take memory."""
_MOST_MACS_FOR_TWO_SEEDS = 100_000_000


def optimize(
    model: ModelSource | ModuleOp,
    *,
    allow: str | Iterable[str] = (),
    repairs: Iterable[RewritePattern | str | os.PathLike[str]] = (),
    data: Data | Source | None = None,
    signature: str | None = None,
    seed: int = 0,
    **options: Any,
) -> Optimization:
    """Rewrite a model so that the runtime's NPU takes as much of it as it can.

    By default the inputs and outputs keep their form, integers their bytes, and floats 50 dB.
    `allow` may name "rounding" and "interface". `repairs` are patterns of your own, or `.py` files
    with some. Both files are run in LiteRT, on `data` (for the main subgraph, or `signature`) or
    on inputs drawn from `seed`. The other keywords, such as `target`, are those of `compile`
    and of `Data`.
    """
    settings = {name: options.pop(name) for name in DATA_KEYS if name in options}
    if data is None and settings:
        raise OptionError(f"{min(settings)} says how to read data, and there is none")
    check_keywords(options)
    for name in (name for name in options if name in NOT_FOR_A_FILE):
        raise OptionError(f"{name} is an option of compile, and does not apply to optimize")
    allowed = _allowances(allow)
    if not isinstance(seed, Integral) or seed < 0:
        raise OptionError(f"seed is {seed!r}: give a whole number, 0 or more")
    chosen, own = CompileOptions(**options), own_repairs(repairs)
    file, name = as_file(model)
    read_model(file)  # Its errors name the file.
    source = bytes(map_model(file))
    with no_collections():
        search = Search(source, name, chosen, registry_of(chosen.op_packages))
        samples = _Samples(
            search, None if data is None else Data.of(data, **settings), signature, int(seed)
        )
        search.probe = cache(partial(sums_in, search, samples.runs))
        left_out: LeftOut = {}
        found, proof = _proven(search, chosen_repairs(allowed, own), left_out, samples)
    assert isinstance(found.model, bytes)
    return Optimization(
        model=found.model,
        changes=changes_of(dict.fromkeys(found.applied, "")),
        left_out=changes_of(left_out | search.errors),
        signatures={k: (old, found.summaries[k]) for k, old in search.source.summaries.items()},
        edges=[*changed_edges(search, found)],
        size_before=len(source),
        proof=proof,
        source=user_path(model).absolute() if isinstance(model, str | os.PathLike) else None,
        find_offers=partial(_offers, search, own, allowed, left_out),
    )


def _allowances(allow: str | Iterable[str]) -> set[str]:
    names = allow.replace(",", " ").split() if isinstance(allow, str) else allow
    if not isinstance(names, Iterable):
        raise OptionError(f"allow is {allow!r}: give a list of {' and '.join(ALLOWANCES)}")
    for name in (names := list(names)):
        if name not in ALLOWANCES:
            raise OptionError(f"allow names {name!r}: choose from {', '.join(ALLOWANCES)}")
    return set(names)


@dataclass
class _Samples:
    search: Search
    data: Data | None
    signature: str | None
    seed: int
    most_id: int = 7
    """Of seeded ids and positions. A table, as of token types, may have fewer rows."""

    def __post_init__(self) -> None:
        self._manifest = self.search.source.manifest
        self._fed = find_signature(self._manifest, self.signature)[0].index
        if self.data and isinstance(self.data.source, Iterator):  # The proof may run again.
            self.data.source = list(islice(self.data.source, self.data.limit))

    def runs(self) -> Iterator[tuple[str, str | None, Calls]]:
        """Yield each entry's symbol and signature, with inputs for one run."""
        keys = {entry.graph: entry for entry in reversed(self._manifest.signatures)}
        for op, graph in zip(self.search.entries, self._manifest.graphs, strict=True):
            entry, names = keys.get(graph.index), op.tensor_names("inputs")
            specs = [
                spec_of_record(tfl.type_of(value).tensor(*name))
                for value, name in zip(op.inputs, names, strict=True)
            ]
            if self.data and graph.index == self._fed:
                positions = {index: at for at, (index, _) in enumerate(names)}
                aliases = {name: positions[i] for name, i in entry.inputs.items()} if entry else {}
                calls: Iterator[Any] = (
                    sample.inputs() for sample in self.data.samples(specs, aliases)
                )
            else:
                calls = self._seeded(specs, sum(node.macs for node in graph.nodes))
            while some := list(islice(calls, _CALLS_IN_A_RUN)):
                yield op.symbol, entry.key if entry else None, some

    def _seeded(self, specs: Sequence[TensorSpec], macs: int) -> Iterator[list[Array]]:
        for spec in (spec for spec in specs if spec.dtype.kind == "O"):
            raise InputError(f"cannot make up values for input {spec.name!r}: give data")
        count = 1 + (macs <= _MOST_MACS_FOR_TWO_SEEDS)
        for at in range(count):
            arrays = seeded_inputs(specs, self.seed + at)
            are_ids = (own.dtype.kind in "iu" and own.dtype.itemsize > 2 for own in arrays)
            pairs = zip(arrays, are_ids, strict=True)
            yield [np.asarray(own & self.most_id) if is_id else own for own, is_id in pairs]


def _prove(search: Search, candidate: Candidate, samples: _Samples) -> Proof | None:
    if candidate is search.source:
        return None
    proof = Proof()
    with ExitStack() as files:
        old = meaning = files.enter_context(for_litert([map_model(search.source.model)]))
        new = files.enter_context(for_litert([map_model(candidate.model)]))
        if candidate.uses(float16_layer):
            meaning = files.enter_context(for_litert(weight_only(old)))
        for symbol, key, calls in samples.runs():
            Prover(old, meaning, new, key, candidate, candidate.entries[symbol], proof).check(calls)
    return proof


def _proven(
    search: Search, repairs: Sequence[Repair], left_out: LeftOut, samples: _Samples
) -> tuple[Candidate, Proof | None]:
    """Each failure leaves something more out, so this ends at the source model at the latest."""
    while True:
        candidate = search.best(repairs, left_out)
        try:
            return candidate, _prove(search, candidate, samples)
        except UnrunnableError:
            if not samples.most_id:
                raise
            samples.most_id //= 4
        except DisprovedError as failure:
            left_out |= failure.culprits or dict.fromkeys(
                _blamed(search, candidate, repairs, left_out, samples), failure.reason
            )


def _blamed(
    search: Search,
    candidate: Candidate,
    repairs: Sequence[Repair],
    left_out: LeftOut,
    samples: _Samples,
) -> list[Any]:
    """Add one repair after another, until the proof fails with nothing to point at."""
    for count, own in enumerate(used := candidate.repairs[:-1], start=1):
        later = {entry for entry in candidate.applied if entry.repair not in used[:count]}
        try:
            _prove(search, search.apply(repairs, {*left_out, *later}), samples)
        except DisprovedError as failure:
            if not failure.culprits:
                return candidate.uses(own)
    return candidate.uses(candidate.repairs[-1])


def _offers(
    search: Search, own: Sequence[Repair], allowed: set[str], left_out: LeftOut
) -> list[Offer]:
    offers = []
    for name in filter(None, NEEDS):
        if (more := {*allowances_in(name)}) & allowed:
            continue
        repairs = chosen_repairs(allowed | more, own)
        gained = {each for each in repairs if each.allowances - allowed == more}
        with no_collections():
            if gained.isdisjoint(search.apply(repairs, left_out).repairs):
                continue
            found = search.best(repairs, dict(left_out))
        if entries := [entry for entry in found.applied if entry.repair in gained]:
            changes, (summary, *_) = (
                changes_of(dict.fromkeys(entries, "")),
                found.summaries.values(),
            )
            offers.append(Offer(name, changes, summary, len(map_model(found.model))))
    return offers
