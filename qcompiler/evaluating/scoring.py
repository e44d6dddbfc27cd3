"""What a worker does: run a batch of samples through every model, and return only sums."""

import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qcompiler.data.samples import Sample, named
from qcompiler.data.values import converted, dequantized, fits
from qcompiler.errors import Error, ExecutionError, InputError
from qcompiler.evaluating.measures import Sums, top_classes
from qcompiler.evaluating.models import Subject, shaped_like
from qcompiler.litert.child import LiteRTError
from qcompiler.litert.oracle import OracleResult
from qcompiler.qhpi import Array
from qcompiler.running.context import Context
from qcompiler.running.options import RunOptions

_opened = threading.local()
"""A worker's contexts, kept from one batch to the next."""


class Scores(NamedTuple):
    """For the reference, and then for each variant."""

    sums: list[Sums]
    errors: dict[int, str]
    outputs: list[list[list[Array]]]
    """By model and sample, if they were asked for."""


@dataclass
class Scorer:
    reference: Subject
    variants: Sequence[Subject]
    classes: tuple[int, int] | None
    """The output that scores classes, and how many."""
    keeps_outputs: bool = False
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    @contextmanager
    def sharing(self, contexts: Sequence[Context], folder: str) -> Iterator[None]:
        """Spare workers the compiles: this thread takes `contexts`, and others their blobs."""
        for number, (variant, context) in enumerate(zip(self.variants, contexts, strict=True)):
            context.save(blob := Path(folder, f"{number}.qctx"))
            variant.blob = str(blob)
        _opened.contexts = {self.token: contexts}
        try:
            yield
        finally:
            _opened.contexts = {}

    def __call__(self, samples: Sequence[Sample], with_layers: bool) -> Scores:
        if self.token not in getattr(_opened, "contexts", ()):
            _opened.contexts = {self.token: [variant.open() for variant in self.variants]}
        values = list(map(checked_values, samples))
        results = self._ask_litert(samples, values, with_layers)
        expected = [self.reference.real_outputs(result.outputs) for result in results]
        scores = Scores([Sums({})], {}, [expected])
        for sample, outputs in zip(samples, expected, strict=True):
            self.score(scores.sums[0], outputs, outputs, sample.label)
        contexts = _opened.contexts[self.token]
        for number, (variant, context) in enumerate(zip(self.variants, contexts, strict=True), 1):
            scores.sums.append(sums := Sums({}))
            scores.outputs.append([])
            for sample, given, result, wanted in zip(
                samples, values, results, expected, strict=True
            ):
                try:
                    inputs = variant.inputs(given, sample.reading.specs)
                    if variant.has_state:
                        context.reset()
                    stored = context.run(inputs, signature=variant.signature, threads=1)
                    if with_layers:
                        self._score_layers(sums, variant, context, inputs, result)
                except Error as error:
                    scores.errors[number] = f"{sample.name}: {error}"
                    break
                scores.outputs[-1].append(outputs := variant.real_outputs(stored, wanted))
                self.score(sums, outputs, wanted, sample.label)
        return scores if self.keeps_outputs else scores._replace(outputs=[])

    def score(
        self, sums: Sums, outputs: Sequence[Array], expected: Sequence[Array], label: Any = None
    ) -> None:
        for position, (ours, theirs) in enumerate(zip(outputs, expected, strict=True)):
            if theirs.dtype.kind in "biuf":
                sums.compare(("output", position), ours, theirs)
        if self.classes:
            position, count = self.classes
            ours, theirs = (top_classes(side[position], count) for side in (outputs, expected))
            sums.observe("top1_agreement", float(np.mean(ours == theirs)))
            if label is not None and np.size(label) == ours.size:
                sums.observe("accuracy", float(np.mean(ours == np.ravel(label))))

    def _ask_litert(
        self, samples: Sequence[Sample], values: Sequence[list[Array]], all_tensors: bool
    ) -> list[OracleResult]:
        calls = [sample.inputs(values=own) for sample, own in zip(samples, values, strict=True)]
        try:
            return self.reference.in_litert(calls, all_tensors)
        except LiteRTError as error:
            if len(samples) > 1:  # Find the sample that it fails on.
                for sample, own in zip(samples, values, strict=True):
                    self._ask_litert([sample], [own], all_tensors)
            raise ExecutionError(f"{samples[0].name}, in {self.reference.name}: {error}") from None

    def _score_layers(
        self,
        sums: Sums,
        variant: Subject,
        context: Context,
        inputs: list[Array],
        result: OracleResult,
    ) -> None:
        """Compare each tensor in an ordinary run, and with the reference's before each node."""
        wanted = {
            own: dequantized(values, self.reference.spec(other))
            for own, other in variant.pairs.items()
            if (values := result.tensors.get(other)) is not None and values.dtype.kind in "iuf"
        }
        _, arrays, probe = context.probe(inputs, variant.signature)
        tensors = [t for t in probe.read(arrays, RunOptions()) if t.number in wanted]
        found = {t.number: t.values for t in tensors if t.values is not None}
        # LiteRT has the same values for its own nodes, and for integers that were fused away.
        hidden = [
            t for t in tensors if t.values is None and (t.fate == "cpu" or t.spec.quantization)
        ]
        if hidden:
            try:
                inside = variant.in_litert([inputs], all_tensors=True)[0].tensors
            except LiteRTError:
                inside = {}
            found |= {t.number: inside[t.number] for t in hidden if t.number in inside}
        clean = {}
        for index, values in found.items():
            spec, real = variant.spec(index), wanted[index]
            sums.compare(("layer", index), shaped_like(dequantized(values, spec), real), real)
            is_real = real.dtype.kind == "f" and (spec.quantization or spec.dtype.kind == "f")
            if is_real and fits(real.shape, spec.shape) and not np.isnan(real).any():
                clean[index] = converted(real, spec, spec)
        for tensor in probe.read(arrays, RunOptions(), clean):
            if tensor.values is not None and tensor.number in clean:
                real, own = wanted[tensor.number], dequantized(tensor.values, tensor.spec)
                sums.compare(("isolated", tensor.number), shaped_like(own, real), real)


def checked_values(sample: Sample) -> list[Array]:
    values = sample.read()
    if any(array.dtype.kind == "f" and np.isnan(array).any() for array in values):
        with named(sample.name):
            raise InputError("it holds NaN")
    return values
