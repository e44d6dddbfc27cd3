"""`verify`: compile a model, run it beside LiteRT, and compare every tensor."""

import os
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

from qcompiler.compiling.compiler import compile
from qcompiler.errors import InputError, OptionError
from qcompiler.litert.inputs import seeded_inputs
from qcompiler.qhpi import Array
from qcompiler.running.context import Context
from qcompiler.running.inner import InnerTensor
from qcompiler.running.runner import RunOptions
from qcompiler.running.tensors import Inputs, spec_of
from qcompiler.runtime.manifest import Graph
from qcompiler.tflite.reader import ModelSource
from qcompiler.verifying.measure import Difference, difference, overflows, peak, saturation
from qcompiler.verifying.reference import Reference, ask_litert
from qcompiler.verifying.result import Layer, Status, Verification

MIN_SNR_DB = 35.0


def verify(
    model: ModelSource,
    inputs: Inputs | None = None,
    *,
    seed: int = 0,
    signature: str | None = None,
    min_snr_db: float = MIN_SNR_DB,
    checked: bool = False,
    **options: Any,
) -> Verification:
    """Compare each tensor of a model with what LiteRT's reference kernels give.

    Without `inputs`, they are drawn from `seed`. Integers must be equal. Floats, and integers
    that come after them, must reach `min_snr_db`. The other keywords are those of `compile`.
    """
    context = compile(model, **options)
    return verify_context(context, model, inputs, seed, signature, min_snr_db, checked)


def verify_context(
    context: Context,
    model: ModelSource,
    inputs: Inputs | None = None,
    seed: int = 0,
    signature: str | None = None,
    min_snr_db: float = MIN_SNR_DB,
    checked: bool = False,
) -> Verification:
    """`context` must have been compiled from `model`."""
    if not isinstance(seed, Integral) or seed < 0:
        raise OptionError(f"seed is {seed!r}: give a whole number, 0 or more")
    if not isinstance(min_snr_db, Real) or min_snr_db != min_snr_db:
        raise OptionError(f"min_snr_db is {min_snr_db!r}: give a number")
    given = _made_up(context, signature, seed) if inputs is None else inputs
    graph, arrays, probe = context.probe(given, signature)
    how = RunOptions(os.cpu_count() or 1, checked, seed)
    ours = probe.read(arrays, how)
    reference = ask_litert(model, graph, signature, arrays, ours)
    layers = [_layer(graph, tensor, reference.tensors, min_snr_db) for tensor in ours]
    if any(layer.accumulated and layer.accumulated.differing for layer in layers):
        clean = {
            tensor.number: wanted
            for tensor in ours
            if (wanted := reference.tensors.get(tensor.number)) is not None
            and wanted.shape == tensor.spec.shape
        }
        for position, tensor in enumerate(probe.read(arrays, how, clean)):
            isolated = _difference(tensor, reference.tensors)
            layers[position] = replace(layers[position], isolated=isolated)
    manifest = context.manifest
    return Verification(
        manifest.model,
        manifest.target,
        int(seed) if inputs is None else None,
        float(min_snr_db),
        tuple(layers),
        _disagreements(graph, reference),
    )


def _made_up(context: Context, signature: str | None, seed: int) -> list[Array]:
    specs = context.signature_inputs(signature)
    for spec in specs:
        if spec.dtype.kind == "O":
            raise InputError(f"cannot make up values for input {spec.name!r}: supply inputs")
    return seeded_inputs(specs, seed)


def _difference(tensor: InnerTensor, reference: Mapping[int, Array]) -> Difference | None:
    if tensor.values is None or tensor.number not in reference:
        return None
    return difference(tensor.values, reference[tensor.number], tensor.spec)


def _layer(
    graph: Graph, tensor: InnerTensor, reference: Mapping[int, Array], min_snr_db: float
) -> Layer:
    node, spec = graph.nodes[tensor.node], tensor.spec
    error, expected = _difference(tensor, reference), reference.get(tensor.number)
    inexact = node.inexact
    if spec.dtype.kind == "f" and node.partition is not None:
        inexact = inexact or "it is a float on the NPU"
    status: Status = "unchecked" if tensor.fate == "read" else tensor.fate
    if error:
        is_close = inexact and error.snr_db >= min_snr_db
        status = "exact" if not error.differing else "close" if is_close else "differs"
    values = expected if tensor.values is None else tensor.values
    return Layer(
        *(node.index, node.op, tensor.number, spec.name, str(spec.dtype)),
        shape=spec.shape if values is None else values.shape,
        is_output=tensor.number in graph.outputs,
        status=status,
        inexact=inexact,
        accumulated=error,
        isolated=error,
        saturation=None if values is None else saturation(values, spec),
        overflows=0 if values is None or expected is None else overflows(values, expected),
        reference_peak=None if expected is None else peak(expected),
    )


def _disagreements(graph: Graph, reference: Reference) -> tuple[tuple[str, Difference], ...] | None:
    if reference.default_outputs is None:
        return None
    found = []
    for index, values in reference.default_outputs.items():
        spec = spec_of(graph.tensors[index])
        error = difference(values, reference.tensors.get(index, values), spec)
        if error.differing:
            found.append((spec.name, error))
    return tuple(found)
