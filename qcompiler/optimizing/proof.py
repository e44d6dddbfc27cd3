"""Runs the source model and a repaired one in LiteRT, and finds the repairs that changed results.

Where tensors differ, the repaired model runs once more, with each node reading the source model's
values. So a repair is judged by its own error, and not by what it was handed.
"""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from qcompiler.compiling.repairing import Candidate, LeftOut, Rewritten
from qcompiler.errors import InputError
from qcompiler.litert.child import LiteRTError
from qcompiler.litert.inputs import seeded_inputs
from qcompiler.litert.interpreter import Kernels
from qcompiler.litert.oracle import OracleResult, run_oracle_calls
from qcompiler.passes.tfl.repairs.mender import Applied
from qcompiler.passes.tfl.repairs.weights import dynamic_range_weights, weights_key
from qcompiler.qhpi import Array
from qcompiler.running.tensors import Quantization, TensorSpec
from qcompiler.tflite.constants import Dequantized
from qcompiler.tflite.reader import ModelSource, read_model
from qcompiler.tflite.records import DTYPES, Subgraph, Tensor
from qcompiler.tflite.writer import model_chunks, write_model
from qcompiler.verifying.measure import Difference, difference

MIN_SNR_DB = 50.0
MIN_ROUNDED_SNR_DB = 20.0
"""For one node of a repair that rounds."""

_OF_XNNPACK = ("Convolution2DTransposeBias", "MaxPoolingWithArgmax2D", "MaxUnpooling2D")
"""MediaPipe's custom ops, which only LiteRT's default delegate has."""

Calls = Sequence[Sequence[Array]]
"""Sets of inputs, which run in turn on one interpreter."""


@dataclass
class Proof:
    """What LiteRT gave for the two files."""

    samples: int = 0
    tensors: int = 0
    """How many were compared, over all samples."""
    snr_db: float = math.inf
    """Of the output that differs most: infinite if all are equal."""
    unproven: set[str] = field(default_factory=set)
    """Custom ops that LiteRT lacks. What follows them was given made-up values in both files."""


class UnrunnableError(InputError):
    """LiteRT fails on the source model."""


class DisprovedError(Exception):
    """`culprits` is empty where it takes a search to find them."""

    def __init__(self, reason: str, culprits: LeftOut | None = None) -> None:
        self.reason, self.culprits = reason, culprits or {}


def spec_of_record(tensor: Tensor) -> TensorSpec:
    found = Quantization(tensor.scale, tensor.zero_point) if tensor.quantization else None
    return TensorSpec(tensor.name, tensor.shape, DTYPES.get(tensor.type, np.dtype(object)), found)


@dataclass
class Prover:
    """Compares one signature of two files."""

    source: ModelSource
    meaning: ModelSource
    """What the repairs are held against: the source, or its `weight_only` form."""
    repaired: ModelSource
    signature: str | None
    candidate: Candidate
    entry: Rewritten
    proof: Proof

    def __post_init__(self) -> None:
        self._kernels: Kernels = "auto"
        self._made_up: dict[int, Array] = {}
        """For the results of custom ops that LiteRT lacks, by the source model's tensor."""
        varying = _varying(self.entry.subgraph)
        self._pairs = {new: old for new, old in self.entry.origins.items() if new in varying}
        self._producers = {t.index: n for n in self.entry.subgraph.nodes for t in n.outputs}
        self._rounding = {
            (subgraph, node)
            for own, subgraph, node, _ in self.candidate.applied
            if "rounding" in own.allowances
        }

    def check(self, calls: Calls) -> None:
        """Raise a DisprovedError unless the results agree."""
        try:
            expected = self._run(self.meaning, calls, [*self._pairs.values()])
            stated = expected if self.meaning is self.source else self._run(self.source, calls, [])
        except LiteRTError as error:
            raise UnrunnableError(
                f"the model must run for a change to be proven, and it does not: {error}. "
                "If its inputs are the cause, give real ones as data"
            ) from error
        state = [own.initial for own in self.entry.interface.state]
        inputs = [self._converted(call) for call in calls]
        for at, old in enumerate(expected):
            # State that is passed in has no past inside the interpreter.
            history = [[*inputs[at], *state]] if state else inputs[: at + 1]
            if state or not at:
                results = self._run_repaired(history if state else inputs)
            self._compare(old, new := results[0 if state else at], history)
            outputs = (found.snr_db for _, found in self._output_differences(stated[at], new))
            self.proof.snr_db = min([self.proof.snr_db, *outputs])
            state = [new.outputs[own.output] for own in self.entry.interface.state]
            self.proof.samples += 1

    def _converted(self, call: Sequence[Array]) -> list[Array]:
        changes = self.entry.interface.inputs
        return [changes[at](array) if at in changes else array for at, array in enumerate(call)]

    def _compare(self, old: OracleResult, new: OracleResult, history: Calls) -> None:
        inner = dict(self._differences(old, new))
        outputs = [*self._output_differences(old, new)]
        self.proof.tensors += len(inner) + len(outputs)
        wrong = [pair for pair in outputs if not _is_close(*pair)]
        if not wrong and all(_is_close(*pair) for pair in inner.items()):
            return
        moved = [t.index for t, found in inner.items() if 0 < found.max_error < math.inf]
        given = {index: old.tensors[self._pairs[index]] for index in moved}
        alone = dict(self._differences(old, self._run_repaired(history, given)[-1]))
        culprits: LeftOut = {}
        errors: dict[Tensor, float] = {}
        rounded: set[Tensor] = set()
        for tensor, found in alone.items():
            if found.differing and (makers := self._makers(tensor)):
                rounds = any((own.subgraph, own.node) in self._rounding for own in makers)
                rounded.update([tensor] * rounds)
                errors[tensor] = found.snr_db
                if not _is_close(tensor, found, rounds):
                    culprits |= dict.fromkeys(makers, _text(tensor, found))
        if culprits:
            raise DisprovedError("", culprits)
        for output, found in wrong:
            sources = self._sources(output)
            if rounded.isdisjoint(sources):  # Small errors have added up.
                suspects = (tensor for tensor in errors if tensor in sources)
                worst = min(suspects, key=errors.__getitem__, default=None)
                blamed = self._makers(worst) if worst else ()
                uses = (entry for own in blamed for entry in self.candidate.uses(own.repair))
                raise DisprovedError(reason := _text(output, found), dict.fromkeys(uses, reason))

    def _sources(self, output: Tensor) -> set[Tensor]:
        """Return the tensors that an output may depend on. Through state, that is any."""
        subgraph = self.entry.subgraph
        found = {subgraph.tensors[output.index]}
        for node in reversed(subgraph.nodes):
            if not found.isdisjoint(node.outputs):
                found.update(node.present_inputs)
        state = {subgraph.inputs[own.input] for own in self.entry.interface.state}
        has_past = any(t in state or t.is_variable or t.type == "RESOURCE" for t in found)
        return {*subgraph.tensors} if has_past else found

    def _differences(
        self, old: OracleResult, new: OracleResult
    ) -> Iterator[tuple[Tensor, Difference]]:
        for index, values in new.tensors.items():
            expected = old.tensors.get(self._pairs[index])
            if expected is not None and self._pairs[index] not in self._made_up:
                tensor = self.entry.subgraph.tensors[index]
                yield tensor, difference(values, expected, spec_of_record(tensor))

    def _output_differences(
        self, old: OracleResult, new: OracleResult
    ) -> Iterator[tuple[Tensor, Difference]]:
        changes = self.entry.interface.outputs
        for at, expected in enumerate(old.outputs):
            tensor, values = self.entry.subgraph.outputs[at], new.outputs[at]
            if self._pairs.get(tensor.index) in self._made_up:
                continue
            if at in changes:
                values = changes[at](values)
                tensor = Tensor(tensor.index, tensor.name, values.dtype.name.upper(), values.shape)
            yield tensor, difference(values, expected, spec_of_record(tensor))

    def _makers(self, tensor: Tensor) -> set[Applied]:
        """Return the repairs that made the nodes between a tensor and the compared ones before."""
        nodes = [self._producers[tensor.index]]
        for node in nodes:
            inner = {t.index for t in node.present_inputs} - self._pairs.keys()
            nodes += {self._producers[at] for at in inner if at in self._producers} - {*nodes}
        return {self.entry.makers[n.index] for n in nodes if n.index in self.entry.makers}

    def _run_repaired(
        self, calls: Calls, substitutes: Mapping[int, Array] | None = None
    ) -> list[OracleResult]:
        """What has replaced a custom op that LiteRT lacks gives the same made-up values."""
        given = {
            new: self._made_up[old] for new, old in self._pairs.items() if old in self._made_up
        }
        try:
            return self._run(self.repaired, calls, [*self._pairs], given | dict(substitutes or {}))
        except LiteRTError as error:
            raise DisprovedError(str(error)) from None

    def _run(
        self,
        model: ModelSource,
        calls: Calls,
        tensors: list[int],
        substitutes: Mapping[int, Array] | None = None,
    ) -> list[OracleResult]:
        while True:
            try:
                return run_oracle_calls(
                    model,
                    calls,
                    kernels=self._kernels,
                    all_tensors=tensors,
                    input_shapes={at: array.shape for at, array in enumerate(calls[0])},
                    signature=self.signature,
                    substitutes=substitutes,
                )
            except LiteRTError as error:
                if not error.lacking_op:
                    raise
                if error.lacking_op in _OF_XNNPACK and self._kernels == "auto":
                    self._kernels = "default"
                    continue
                self.proof.unproven.add(error.lacking_op)
                is_source = substitutes is None
                model, made_up = _without(model, error.lacking_op, self.signature, error)
                self._made_up |= made_up if is_source else {}
                calls = [[*call, *made_up.values()] for call in calls]


def weight_only(source: ModelSource) -> list[bytes | memoryview]:
    """Return a model whose dynamic-range layers have their weights' real values.

    LiteRT rounds the activations of such a layer to 8 bits, by up to a fifth of their size. That
    would hide the errors of a repair.
    """
    model, stored = read_model(source), dict[Hashable, Dequantized]()
    for subgraph in model.subgraphs:
        for node in subgraph.nodes:
            if weights := dynamic_range_weights(node):
                packed = stored.setdefault(weights_key(weights, ""), Dequantized(weights))
                real = Tensor(len(subgraph.tensors), "", "FLOAT32", weights.shape, packed=packed)
                subgraph.tensors.append(real)
                node.inputs = (node.inputs[0], real, *node.inputs[2:])
    return [*model_chunks(model)]


def _without(
    source: ModelSource, op: str, signature: str | None, error: LiteRTError
) -> tuple[bytes, dict[int, Array]]:
    """Make inputs of a custom op's results, and return seeded values for them."""
    model = read_model(source)
    index = next((own.subgraph for own in model.signatures if own.key == signature), 0)
    subgraph = model.subgraphs[index]
    if not (lacking := [node for node in subgraph.nodes if node.op == op]):
        raise error
    results = [tensor for node in lacking for tensor in node.outputs]
    nodes = [node for node in subgraph.nodes if node not in lacking]
    model.subgraphs[index] = replace(subgraph, inputs=[*subgraph.inputs, *results], nodes=nodes)
    indices = (tensor.index for tensor in results)
    return write_model(model), dict(zip(indices, seeded_inputs(results), strict=True))


def _varying(subgraph: Subgraph) -> set[int]:
    """Return the computed tensors that are no weights, and that LiteRT can hand over."""
    steady: set[Tensor] = set()
    for node in subgraph.nodes:
        if node.inputs and all(t.is_constant or t in steady for t in node.present_inputs):
            steady.update(node.outputs)
    computed = (tensor for node in subgraph.nodes for tensor in node.outputs)
    return {t.index for t in computed if t not in steady and t.type in DTYPES}


def _is_close(tensor: Tensor, found: Difference, rounds: bool = False) -> bool:
    is_near = found.snr_db >= (MIN_ROUNDED_SNR_DB if rounds else MIN_SNR_DB)
    if "FLOAT" in tensor.type or "COMPLEX" in tensor.type:
        return is_near
    if rounds and tensor.quantization:
        return is_near or found.max_error <= 1
    return not found.differing


def _text(tensor: Tensor, found: Difference) -> str:
    name = repr(tensor.name[-40:])
    if "FLOAT" in tensor.type:
        return f"in LiteRT, {name} would agree only to {found.snr_db:.0f} dB"
    return f"in LiteRT, {found.differing:,} of {found.elements:,} values of {name} would change"
