"""`check`: hold a model to budgets and to a baseline."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from qcompiler.compiling.compiler import compile_with
from qcompiler.compiling.options import CompileOptions, check_keywords
from qcompiler.compiling.sources import AnyModel, as_file
from qcompiler.data.dataset import DATA_KEYS, Data, Source
from qcompiler.errors import ExecutionError, OptionError
from qcompiler.evaluating.baseline import Entry, read_entry
from qcompiler.evaluating.budgets import BUDGET_KEYS, Budgets
from qcompiler.evaluating.rows import cost_figures
from qcompiler.files import AnyPath
from qcompiler.report.markdown import code, markdown_table
from qcompiler.report.records import cell_text, heading
from qcompiler.report.summary import summaries, summarize
from qcompiler.report.text import (
    miscomputed_texts,
    obstacle_text,
    obstacles_by_rule,
    printable,
    table,
)

_COSTS = ("latency_ms", "partitions", "cpu_nodes", "size_bytes")
_AGAINST_REFERENCE = ("top1_agreement", "snr_db", "cosine")
_SCORES = ("accuracy", *_AGAINST_REFERENCE)
_EXACT_DB = 999.0
"""JSON has no infinity."""
_ROUNDING = 1e-9


class Figure(NamedTuple):
    name: str
    value: float
    budget: float | None
    baseline: float | None
    allowed: float | None
    """The worst value that the baseline allows."""

    def misses(self) -> Iterator[str]:
        sign, word = (1, "over") if self.name in _COSTS else (-1, "under")
        for what, limit in (
            ("the budget of", self.budget),
            ("the baseline's limit of", self.allowed),
        ):
            if limit is not None and sign * (self.value - limit) > _ROUNDING * abs(limit):
                value, bound = (self.text(x) for x in (self.value, limit))
                if value == bound:
                    value, bound = f"{self.value:.9g}", f"{limit:.9g}"
                yield f"{heading(self.name)}: {value} is {word} {what} {bound}"

    def text(self, value: float | None) -> str:
        return cell_text(
            self.name, math.inf if (self.name, value) == ("snr_db", _EXACT_DB) else value
        )

    def cells(self) -> list[str]:
        change = (self.value - self.baseline) / abs(self.baseline) if self.baseline else 0
        return [
            *(heading(self.name), *map(self.text, (self.value, self.budget, self.baseline))),
            f"{change:+.1%}" if change else "",
            "FAILS" if any(self.misses()) else "" if self.budget is self.allowed is None else "ok",
        ]


@dataclass(frozen=True)
class CheckResult:
    """`ok` is the verdict, and `misses` says why not."""

    model: str
    conditions: str
    figures: tuple[Figure, ...]
    obstacles: tuple[str, ...]
    signatures: int
    """How many were checked. Each figure is the worst among them."""

    @property
    def misses(self) -> list[str]:
        return [*self.obstacles, *(miss for figure in self.figures for miss in figure.misses())]

    @property
    def ok(self) -> bool:
        return not self.misses

    def entry(self) -> Entry:
        """Return what a baseline keeps of this result."""
        return Entry(self.conditions, {figure.name: figure.value for figure in self.figures})

    def to_dict(self) -> dict[str, Any]:
        figures = {f.name: f._asdict() | {"ok": not any(f.misses())} for f in self.figures}
        return {**vars(self), "ok": self.ok, "misses": self.misses, "figures": figures}

    def to_markdown(self) -> str:
        verdict = "passes" if self.ok else "**fails**"
        lines = [f"### {code(self.model)} on {code(self.conditions)} {verdict}", ""]
        lines += [markdown_table(self._rows()), ""]
        lines += [f"- {code(obstacle)}" for obstacle in self.obstacles]
        lines += [f"- {miss}" for miss in self.misses[len(self.obstacles) :]]
        return "\n".join(lines).rstrip() + "\n"

    def __str__(self) -> str:
        is_held = any((f.budget, f.baseline) != (None, None) for f in self.figures)
        passed = "OK" if is_held else "OK: it has no obstacle. No budget or baseline was given."
        verdict = [f"FAILS: {printable(miss)}" for miss in self.misses] or [passed]
        title = printable(f"{self.model} on {self.conditions}")
        return "\n".join((title, table(self._rows(), "<>>>>", "  "), *verdict))

    def _rows(self) -> list[tuple[str, ...]]:
        value = f"worst of {self.signatures} signatures" if self.signatures > 1 else "value"
        names = ("", value, "budget", "baseline", "change", "")
        columns = zip(names, *(figure.cells() for figure in self.figures), strict=True)
        return [*zip(*(column for column in columns if any(column[1:])), strict=True)]


def check(
    model: AnyModel,
    *,
    reference: "AnyModel | None" = None,
    data: Data | Source | None = None,
    baseline: AnyPath | None = None,
    signature: str | None = None,
    scores: int | str | None = None,
    **keywords: Any,
) -> CheckResult:
    """Hold a model to budgets, such as `max_latency_ms=2`, and to a stored `baseline`.

    Each signature must meet them, or else `signature` alone, and an obstacle always fails. Budgets
    for accuracy need `data`, and all but `min_accuracy` need the float model as `reference`. For
    several signatures, `data` holds a folder named after each. The other keywords are those of
    `Data` and of `compile`.
    """
    budgets = Budgets.of(keywords)
    options = {k: v for k, v in keywords.items() if k not in (*BUDGET_KEYS, *DATA_KEYS)}
    check_keywords(options)
    source, name = as_file(model)
    manifest = compile_with(source, CompileOptions(**options), warn=False).manifest
    held = [summarize(manifest, signature)] if signature else [*summaries(manifest).values()]
    summary, path = held[0], model if isinstance(model, str | os.PathLike) else name
    conditions = ", ".join(filter(None, (summary.target, summary.runtime, signature)))
    stored = Entry(conditions, {}) if baseline is None else read_entry(baseline, path)
    if stored.conditions != conditions:
        raise OptionError(f"the baseline {baseline} is for {stored.conditions}, not {conditions}")
    costs = [cost_figures(source, own) for own in held]
    values = {key: max(own[key] for own in costs) for key in _COSTS}
    if data is not None:
        for key in ("cache_dir", "model_token"):  # A token stands for one model.
            options.pop(key, None)
        whole = Data.of(data, **{name: keywords.get(name) for name in DATA_KEYS})
        for entry, samples in _by_signature(whole, [own.signature for own in held]).items():
            how = {"signature": entry, "scores": scores, **options}
            for measure, value in _scores(model, reference, samples, how).items():
                values[measure] = min(value, values.get(measure, value))
    figures = (_figure(name, values.get(name), budgets, stored) for name in (*_COSTS, *_SCORES))
    obstacles = (
        f"obstacle [{first.rule}]: {obstacle_text(first)}{f', and {len(rest)} more' * bool(rest)}. "
        + first.remedy
        for first, *rest in obstacles_by_rule(summary)
    )
    faults = (*obstacles, *miscomputed_texts(summary.miscomputed))
    return CheckResult(name, conditions, tuple(filter(None, figures)), faults, len(held))


def _by_signature(data: Data, keys: Sequence[str | None]) -> dict[str | None, Data]:
    """Signatures take different inputs, so each of several needs a folder of its own."""
    found = {}
    for key in keys:
        own = data.subfolder(name := key or "main")
        if own is None and keys[1:]:
            raise OptionError(
                f"the model has {len(keys)} signatures, and the data has no folder for {name!r}: "
                "add one of that name, or give --signature"
            )
        found[key] = own or data
    return found


def _scores(
    model: AnyModel, reference: "AnyModel | None", data: Data, how: Mapping[str, Any]
) -> dict[str, float]:
    """Against itself a ruined model would be perfect, so without a reference only labels count."""
    from qcompiler.evaluating.evaluate import evaluate

    first = model if reference is None else reference
    row = evaluate(first, [model], data, layer_samples=0, **how)[1]
    if row["error"]:
        raise ExecutionError(f"cannot evaluate {row['model']}: {row['error']}")
    names = ["accuracy"] if reference is None else _SCORES
    return {n: min(max(row[n], -_EXACT_DB), _EXACT_DB) for n in names if row[n] is not None}


def _figure(name: str, value: float | None, budgets: Budgets, stored: Entry) -> Figure | None:
    if name == "size_bytes":
        budget = budgets.max_size_mb and budgets.max_size_mb * 2**20
    else:
        budget = getattr(budgets, f"{'max' if name in _COSTS else 'min'}_{name}")
    baseline = stored.figures.get(name)
    if value is None:
        if budget is None and baseline is None:
            return None
        needs = "labels (--labels)" if name == "accuracy" else "the float model (--reference)"
        classes = ", and an output that scores classes" * (name in ("accuracy", "top1_agreement"))
        holder = "a budget" if budget is not None else "the baseline"
        raise OptionError(f"{holder} holds {name}, which needs samples (--data), {needs}{classes}")
    if baseline is None or name == "cosine":  # It says nothing that the ratio to noise does not.
        return Figure(name, value, budget, baseline, None)
    allowed = {
        **dict.fromkeys(("latency_ms", "size_bytes"), baseline * (1 + budgets.max_regression)),
        **dict.fromkeys(("accuracy", "top1_agreement"), baseline - budgets.max_accuracy_drop),
        "snr_db": baseline - budgets.max_snr_drop_db,
    }
    return Figure(name, value, budget, baseline, allowed.get(name, baseline))
