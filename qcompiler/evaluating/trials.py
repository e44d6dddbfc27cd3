"""Quantizing a float model in any way, and scoring the result."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qcompiler.errors import ModelError
from qcompiler.evaluating.measures import Sums, decibels, top_classes
from qcompiler.evaluating.models import Subject
from qcompiler.evaluating.quantizer import Ranges, calibrate, quantized_model
from qcompiler.evaluating.rows import accuracy_figures
from qcompiler.evaluating.scoring import Scorer
from qcompiler.litert.child import LiteRTError
from qcompiler.qhpi import Array
from qcompiler.report.summary import Summary
from qcompiler.tflite.reader import read_model
from qcompiler.tflite.writer import write_model

Bits = dict[int, int]
"""Of each quantized node's activations. The other nodes stay floats."""

_RUINOUS = 1e6
_MOST_ROWS = 128


@dataclass(frozen=True)
class Trials:
    scorer: Scorer
    ranges: Ranges
    calls: Sequence[Sequence[Array]]
    expected: Sequence[Sequence[Array]]

    @classmethod
    def of(
        cls, subject: Subject, classes: tuple[int, int] | None, calls: Sequence[Sequence[Array]]
    ) -> "Trials":
        tensors = [t for subgraph in read_model(subject.source).subgraphs for t in subgraph.tensors]
        if any(tensor.quantization and tensor.type.endswith("INT8") for tensor in tensors):
            raise ModelError(f"{subject.name} is quantized already: give the float model")
        for name, count in Counter(tensor.name for tensor in tensors).items():
            if count > 1:
                raise ModelError(
                    f"{subject.name} has {count} tensors called {name!r}, and ai-edge-quantizer "
                    "tells layers by their names: export the model with its names"
                )
        ranges: Ranges = {}
        expected = []
        for call in calls:
            (result,) = subject.in_litert([call], all_tensors=True)
            calibrate(ranges, result.tensors)
            expected.append(result.outputs)
        return cls(Scorer(subject, (), classes), ranges, calls, expected)

    def model(self, bits: Bits, halved: Collection[int] = ()) -> tuple[bytes, list[int]]:
        subject = self.scorer.reference
        source = read_model(subject.source)
        model, sources = quantized_model(source, subject.graph.index, bits, self.ranges, halved)
        return write_model(model), sources

    def refused(self, bits: Bits) -> set[int]:
        """Return the float model's nodes that the runtime leaves to the CPU in this form."""
        subject, (model, sources) = self.scorer.reference, self.model(bits)
        _, context = Subject.compiled("", model, subject.options, subject.signature)
        fallbacks = context.signature_summary(subject.signature).fallbacks
        return {sources[fallback.node] for fallback in fallbacks}

    def noises(self, trials: Sequence[tuple[int, int]]) -> list[float]:
        """Quantize one node at a time, so that it has clean inputs, and run that in LiteRT."""
        found = []
        for node, width in trials:
            try:
                results = self.scorer.reference.in_litert(
                    self.calls, source=self.model({node: width})[0]
                )
            except LiteRTError:
                found.append(math.inf)
                continue
            snr_db = self._figures([result.outputs for result in results])["snr_db"]
            found.append(10 ** (-max(snr_db, decibels(_RUINOUS)) / 10))
        return found

    def on_npu(self, model: bytes) -> tuple[dict[str, float], Summary]:
        subject = self.scorer.reference
        _, context = Subject.compiled("", model, subject.options, subject.signature)
        outputs = []
        for call in self.calls:
            if subject.has_state:
                context.reset()
            outputs.append(context.run(call, signature=subject.signature)[: len(self.expected[0])])
        figures = self._figures(outputs)
        if classes := self.scorer.classes:
            ours, theirs = (np.array([x[classes[0]] for x in s]) for s in (outputs, self.expected))
            likely = _likely_agreement(ours, theirs, classes[1])
            figures["top1_agreement"] = min(figures["top1_agreement"], likely)
        return figures, context.signature_summary(subject.signature)

    def _figures(self, outputs: Sequence[Sequence[Array]]) -> dict[str, Any]:
        sums = Sums({})
        for ours, theirs in zip(outputs, self.expected, strict=True):
            self.scorer.score(sums, ours, theirs)
        return accuracy_figures(sums, self.scorer.reference)


def _likely_agreement(ours: Array, theirs: Array, count: int) -> float:
    """Give each sample every sample's errors, rank for rank: a few may all agree by luck."""
    ours, theirs = (side.reshape(-1, count)[:_MOST_ROWS] for side in (ours, theirs))
    order = np.argsort(-theirs, axis=1, kind="stable")
    ranked, errors = (np.take_along_axis(side, order, 1) for side in (theirs, ours - theirs))
    return float(np.mean([top_classes(ranked + error, count) == 0 for error in errors]))
