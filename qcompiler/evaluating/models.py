"""The models of an evaluation, in a form that a worker can be sent and can open."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from qcompiler.compiling.compiler import compile_with
from qcompiler.compiling.options import CompileOptions
from qcompiler.data.values import converted, dequantized, shaped
from qcompiler.evaluating.pairing import Edge, pair_edges, pair_tensors
from qcompiler.litert.oracle import OracleResult, run_oracle_calls
from qcompiler.qhpi import Array
from qcompiler.running.context import Context, load
from qcompiler.running.tensors import TensorSpec, spec_of
from qcompiler.runtime.manifest import Graph, find_signature
from qcompiler.tflite.reader import read_model


@dataclass
class Subject:
    """One model. The order of the reference's inputs and outputs is the order for all."""

    name: str
    source: str | bytes
    options: Mapping[str, Any]
    signature: str | None
    graph: Graph
    """Without its partitions, which are large."""
    edges: tuple[list[Edge], list[Edge]]
    has_state: bool
    blob: str | None = None
    """A file that saves a compile, for the workers that can see it."""
    input_order: Sequence[int] = ()
    output_order: Sequence[int] = ()
    """This model's position for each of the reference's."""
    state: Sequence[Array] = ()
    """Its last inputs, if it is given the state that the reference keeps inside."""
    pairs: Mapping[int, int] = field(default_factory=dict)
    """The reference's tensor for each of this model's that has one."""

    @classmethod
    def compiled(
        cls, name: str, source: str | bytes, options: Mapping[str, Any], signature: str | None
    ) -> tuple["Subject", Context]:
        context = compile_with(source, CompileOptions(**options), warn=False)
        graph, entry = find_signature(context.manifest, signature)

        def edges(indices: Sequence[int], aliases: Mapping[str, int]) -> list[Edge]:
            return [
                ({t.name, *(n for n, at in aliases.items() if at == t.index)} - {""}, t.shape)
                for t in map(graph.tensors.__getitem__, indices)
            ]

        inputs = edges(graph.inputs, entry.inputs if entry else {})
        outputs = edges(graph.outputs, entry.outputs if entry else {})
        has_state = any(
            tensor.is_variable or tensor.type == "RESOURCE"
            for subgraph in read_model(source).subgraphs
            for tensor in subgraph.tensors
        )
        bare = replace(graph, partitions=[])
        subject = cls(name, source, options, signature, bare, (inputs, outputs), has_state)
        subject.input_order, subject.output_order = range(len(inputs)), range(len(outputs))
        return subject, context

    def pair_with(self, reference: "Subject", with_layers: bool = True) -> None:
        if reference.has_state and (added := self.graph.inputs[len(reference.graph.inputs) :]):
            from qcompiler.evaluating.state import first_state  # It imports xDSL.

            specs = [*map(self.spec, added)]
            self.state = first_state(read_model(self.source), self.graph.index, specs)
        edges = self.edges[0][: len(self.edges[0]) - len(self.state)]
        self.input_order = pair_edges(reference.edges[0], edges, "inputs")
        self.output_order = pair_edges(reference.edges[1], self.edges[1], "outputs")
        if with_layers:
            theirs, ours = (
                read_model(s.source).subgraphs[s.graph.index] for s in (reference, self)
            )
            inputs = [self.graph.inputs[at] for at in self.input_order]
            pairs = pair_tensors(
                theirs, ours, dict(zip(inputs, reference.graph.inputs, strict=True))
            )
            outputs = [self.graph.outputs[at] for at in self.output_order]
            self.pairs = pairs | dict(zip(outputs, reference.graph.outputs, strict=True))

    def open(self) -> Context:
        if self.blob and os.path.exists(self.blob):  # noqa: PTH110
            return load(self.blob, op_packages=self.options.get("op_packages", ()))
        return compile_with(self.source, CompileOptions(**self.options), warn=False)

    def spec(self, index: int) -> TensorSpec:
        return spec_of(self.graph.tensors[index])

    def inputs(self, values: Sequence[Array], specs: Sequence[TensorSpec]) -> list[Array]:
        """Return this model's inputs, for values that were read for the reference's `specs`."""
        given = sorted(zip(self.input_order, values, specs, strict=True), key=lambda item: item[0])
        own = [converted(x, spec, self.spec(self.graph.inputs[at])) for at, x, spec in given]
        return [*own, *self.state]

    def real_outputs(self, outputs: Sequence[Array], like: Sequence[Array] = ()) -> list[Array]:
        """Return real values in the reference's order, and in the shapes of its outputs."""
        real = [
            dequantized(outputs[at], self.spec(self.graph.outputs[at])) for at in self.output_order
        ]
        return list(map(shaped_like, real, like)) if like else real

    def in_litert(
        self, calls: Sequence[Sequence[Array]], all_tensors: bool = False, source: bytes = b""
    ) -> list[OracleResult]:
        """Run each call from a fresh state. `source` is a stand-in with the same edges."""
        shapes = {position: shape for position, (_, shape) in enumerate(self.edges[0])}
        return [
            result
            for batch in ([[call] for call in calls] if self.has_state else [calls])
            for result in run_oracle_calls(
                source or self.source,
                batch,
                kernels="auto",
                all_tensors=all_tensors,
                input_shapes=shapes,
                signature=self.signature,
            )
        ]


def shaped_like(values: Array, other: Array) -> Array:
    return values if (moved := shaped(values, other.shape)) is None else moved
