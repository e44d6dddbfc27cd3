"""`evaluate`: a float model in LiteRT and its variants on the NPU, on the user's samples."""

import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from itertools import islice
from numbers import Integral
from typing import Any, TypeAlias

from qcompiler.compiling.options import CompileOptions, check_keywords
from qcompiler.compiling.sources import AnyModel, as_file
from qcompiler.compiling.sweeps import anchored, short_names
from qcompiler.data.dataset import DATA_KEYS, Data, Source, inputs_of, with_progress
from qcompiler.data.files import raw_bytes
from qcompiler.data.labels import Labels
from qcompiler.data.samples import Sample
from qcompiler.errors import Error, OptionError
from qcompiler.evaluating import rows as figures
from qcompiler.evaluating.measures import Sums, class_count
from qcompiler.evaluating.models import Subject
from qcompiler.evaluating.result import Evaluation
from qcompiler.evaluating.scoring import Scorer, Scores
from qcompiler.evaluating.workers import Workers
from qcompiler.litert.interpreter import path_or_bytes
from qcompiler.qhpi import Array
from qcompiler.report.text import counted
from qcompiler.running.context import Context
from qcompiler.tflite.reader import map_model

Metric = Callable[[list[Array], list[Array], Any], float]
Variants: TypeAlias = "AnyModel | Iterable[AnyModel] | Mapping[str, AnyModel]"

LAYER_SAMPLES = 4
_BATCH_BYTES, _MOST_IN_BATCH = 8 << 20, 64


def evaluate(
    reference: AnyModel,
    variants: Variants = (),
    data: Data | Source | None = None,
    *,
    metric: Metric | None = None,
    scores: int | str | None = None,
    signature: str | None = None,
    layer_samples: int = LAYER_SAMPLES,
    executor: Executor | None = None,
    workers: int | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Evaluation:
    """Return a row for the reference, run in LiteRT, and one for each variant, run on the NPU.

        evaluate("float.tflite", ["int8.tflite"], data="photos", mean=0.5, std=0.5)

    `variants` may be a dict, by name. With none, the reference itself is run on the NPU.
    `metric(outputs, expected, label)` scores one sample from real values, higher for better.
    `scores` is the output that scores classes. Layers are compared on the first `layer_samples`.
    The work goes to `executor`, or else to `workers` local processes. Other keywords are those of
    `Data` and of `compile`. A variant that cannot be compiled or run gives a row with an `error`.
    """
    data, options = split_keywords(data, options)
    if not isinstance(layer_samples, Integral) or layer_samples < 0:
        raise OptionError(f"layer_samples is {layer_samples!r}: give a whole number, 0 or more")
    if metric is not None and not callable(metric):
        raise OptionError(f"metric is {metric!r}: give a function of outputs, expected and label")
    pool, models = Workers(executor, workers), named_models(reference, variants)
    first = _Entry(models[0][0])
    context = first.compile(models[0][1], options, signature)
    base = first.subject
    assert base
    classes, taken = scored_classes(base, scores), inputs_of(context, signature)
    is_one_row = classes and math.prod(base.edges[1][classes[0]][1]) == classes[1]
    labels = Labels(data, classes[1] if classes and is_one_row else None)
    labels.check(*taken)
    entries = [first, *(_Entry(name) for name, _ in models[1:])]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, pool:
        running, contexts = [], []
        for entry, (_, source) in zip(entries[1:], models[1:], strict=True):
            try:
                contexts.append(entry.compile(source, options, signature, base, layer_samples > 0))
                running.append(entry)
            except Error as error:
                entry.row["error"] = " ".join(str(error).split())
        subjects = [entry.subject for entry in running if entry.subject]
        scorer = Scorer(base, subjects, classes, keeps_outputs=metric is not None)
        batches = _batches(labels.attach(data.samples(*taken)), base, layer_samples)
        bar = with_progress(None, data.total(*taken), progress)
        with scorer.sharing(contexts, folder), bar:
            for (batch, _), found in pool.map(scorer, batches):
                for number, entry in enumerate((first, *running)):
                    entry.collect(found, number, batch, metric)
                bar.update(len(batch))
    layers = [layer for entry in entries for layer in entry.finish(base)]
    first.row["quality"] = "reference"
    figures.mark_best(rows := [entry.row for entry in entries])
    remarks = [remark for entry in entries[1:] for remark in entry.remarks]
    if first.row["accuracy"] is not None:
        remarks.append(f"Accuracy is by {labels.origin}; low to high is its 95% interval.")
    elif data.labels is not None and metric is None:
        remarks.append("The labels were not used: no output scores classes. Give a metric.")
    count, target = counted(first.samples, "sample"), context.manifest.target
    sources = [*(source for _, source in models if isinstance(source, str)), *data.named_files()]
    return Evaluation(
        rows, layers, f"Against {base.name} on {count}, for {target}", remarks, sources
    )


class _Entry:
    """One model's row, as it fills."""

    def __init__(self, name: str) -> None:
        self.row: figures.Row = dict.fromkeys(figures.KEYS) | {"model": name}
        self.subject: Subject | None = None
        self.remarks: list[str] = []
        self.samples, self._sums = 0, Sums({})

    def compile(
        self,
        source: str | bytes,
        options: Mapping[str, Any],
        signature: str | None,
        reference: Subject | None = None,
        with_layers: bool = False,
    ) -> Context:
        self.subject, context = Subject.compiled(self.row["model"], source, options, signature)
        summary = context.signature_summary(signature)
        self.row |= figures.cost_figures(source, summary)
        self.remarks = figures.obstacle_remarks(self.subject.name, summary)
        if reference:
            self.subject.pair_with(reference, with_layers)
        return context

    def collect(
        self, scores: Scores, number: int, batch: Sequence[Sample], metric: Metric | None
    ) -> None:
        """The metric runs in this process and in order, so it may be any function."""
        self._sums.merge(scores.sums[number])
        self.samples += len(batch)
        self.row["error"] = self.row["error"] or scores.errors.get(number)
        if metric and not self.row["error"]:
            for given in zip(scores.outputs[number], scores.outputs[0], batch, strict=True):
                self._sums.observe("metric", _measured(metric, *given))

    def finish(self, reference: Subject) -> list[figures.Row]:
        """Complete the row, and return those of the model's layers."""
        if self.row["error"] or not self.subject:
            return []
        layers = list(figures.layer_rows(self._sums, self.subject, reference))
        self.row |= figures.accuracy_figures(self._sums, reference)
        self.row |= figures.first_bad(layers, self.row["quality"])
        self.row["samples"] = self.samples
        return layers


def split_keywords(data: Any, keywords: Mapping[str, Any]) -> tuple[Data, dict[str, Any]]:
    """Return the data with its own keywords, and those of `compile`, all checked."""
    if data is None:
        raise OptionError("give data (--data): a folder of samples, an array or an iterable")
    options = {name: value for name, value in keywords.items() if name not in DATA_KEYS}
    check_keywords(options)
    CompileOptions(**options)
    for name in {"model_token", "dump_ir"} & options.keys():
        raise OptionError(f"{name} is for one model, and several are compiled here")
    return Data.of(data, **{name: keywords.get(name) for name in DATA_KEYS}), anchored(options)


def scored_classes(reference: Subject, scores: int | str | None) -> tuple[int, int] | None:
    """Return the output that scores classes, and their count."""
    edges = reference.edges[1]
    for at, (names, shape) in enumerate(edges):
        spec = reference.spec(reference.graph.outputs[at])
        count = class_count(shape, scores is not None)
        is_chosen = scores is None or scores == at or scores in names
        if is_chosen and count and (spec.quantization or spec.dtype.kind == "f"):
            return at, count
    if scores is not None:
        known = ", ".join(f"{'/'.join(map(repr, sorted(n)))} {list(shape)}" for n, shape in edges)
        raise OptionError(f"scores is {scores!r}: choose an output of real values, from {known}")
    return None


def named_models(reference: AnyModel, variants: Variants) -> list[tuple[str, str | bytes]]:
    given: list[Any]
    if isinstance(variants, Mapping):
        given, own = list(variants.values()), list(map(str, variants))
    else:
        is_one = isinstance(variants, str | bytes | os.PathLike) or not isinstance(
            variants, Iterable
        )
        given, own = [variants] if is_one else list(variants), []  # type: ignore[arg-type]
    models = [reference, *(given or [reference])]
    files = [as_file(model)[0] for model in models]
    for file in files:
        map_model(file)  # A mistyped path is worth knowing before the work.
    short = short_names([os.fspath(m) for m in models if isinstance(m, str | os.PathLike)])
    names = [
        short[os.fspath(model)] if isinstance(model, str | os.PathLike) else f"model {number}"
        for number, model in enumerate(models)
    ]
    names[1:] = own or (names[1:] if given else [f"{names[0]} on the NPU"])
    names = [f"{n} ({at})" if n in names[1:at] else n for at, n in enumerate(names)]
    return list(zip(names, map(path_or_bytes, files), strict=True))


def _batches(
    samples: Iterator[Sample], reference: Subject, layer_samples: int
) -> Iterator[tuple[list[Sample], bool]]:
    """Batches depend only on the model, so the sums are the same with any number of workers."""
    yield from (([sample], True) for sample in islice(samples, layer_samples))
    edges = (*reference.graph.inputs, *reference.graph.outputs)
    each = sum(raw_bytes(reference.spec(index)) for index in edges)
    while batch := list(islice(samples, min(_BATCH_BYTES // (each + 1) + 1, _MOST_IN_BATCH))):
        yield batch, False


def _measured(metric: Metric, outputs: list[Array], expected: list[Array], sample: Sample) -> float:
    try:
        return float(metric(outputs, expected, sample.label))
    except Exception as error:
        raise OptionError(f"the metric failed on {sample.name}: {error!r}") from error
