"""One run of a compiled model beside LiteRT's, and what leads to a mismatch."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qcompiler.qhpi import Array, fp16
from qcompiler.running.context import Context
from qcompiler.running.inner import InnerTensor
from qcompiler.running.options import RunOptions
from qcompiler.running.tensors import Inputs, spec_of
from qcompiler.runtime.manifest import Graph
from qcompiler.tflite.reader import ModelSource
from qcompiler.verifying.findings import Layer, RangeLoss
from qcompiler.verifying.judge import Judge, may_rightly_differ
from qcompiler.verifying.measure import Difference, difference, rounded_integers
from qcompiler.verifying.ranges import Tracer
from qcompiler.verifying.reference import Reference, ask_litert
from qcompiler.verifying.result import Verification


class Comparison(NamedTuple):
    result: Verification
    suspects: frozenset[int]
    """The NPU's nodes that add too much error on the way to a mismatch."""


def compare(
    context: Context,
    model: ModelSource,
    inputs: Inputs,
    signature: str | None,
    min_snr_db: float,
    checked: bool = False,
    seed: int = 0,
) -> Comparison:
    """`context` must have been compiled from `model`. `seed` orders a checked run's tasks."""
    graph, arrays, probe = context.probe(inputs, signature)
    how = RunOptions(os.cpu_count() or 1, checked, seed)
    ours = probe.read(arrays, how)
    values = {tensor.number: tensor.values for tensor in ours if tensor.values is not None}
    # Where both results may be right, LiteRT goes on from ours, so that the rest can be compared.
    substitutes = {
        index: values[index]
        for node in graph.nodes
        for index in node.outputs
        if index in values and may_rightly_differ(graph, node, index)
    }
    reference = ask_litert(model, graph, signature, arrays, ours, substitutes)
    manifest = context.manifest
    in_fp16 = manifest.options["precision"] != "fp32"
    judge = Judge(graph, reference, values, min_snr_db, in_fp16)
    layers = clean_layers = judge.layers(ours)
    if any(layer.accumulated and layer.accumulated.differing for layer in layers):
        clean = {
            tensor.number: _with_range_lost(wanted, tensor.values)
            for tensor in ours
            if (wanted := reference.tensors.get(tensor.number)) is not None
            and wanted.shape == tensor.spec.shape
        }
        clean |= {index: np.ma.getdata(given) for index, given in substitutes.items()}
        clean_layers = judge.layers(probe.read(arrays, how, clean))
    layers = [
        replace(layer, isolated=own.accumulated)
        for layer, own in zip(layers, clean_layers, strict=True)
    ]
    needed = _ancestors(graph, {layer.tensor for layer in layers if layer.fails})
    pairs = zip(layers, clean_layers, strict=True)
    poor = [layer for layer, own in pairs if own.status == "differs" and layer.tensor in needed]
    tracer = Tracer(graph, layers, reference)
    losses = [loss for x in poor if x.inexact and in_fp16 for loss in tracer.losses(x)]
    # Saturated values count after all where they do harm.
    saturated = {loss.layer.tensor for loss in losses if loss.kind == "overflow"} & values.keys()
    for at, tensor in enumerate(ours):
        if tensor.number in saturated and (error := _difference(tensor, reference)):
            layers[at] = replace(layers[at], status="differs", accumulated=error)
    # An input or a constant comes before the result of the node that reads it.
    first = min(losses, key=lambda x: (x.layer.node, x.layer.status != "unchecked"), default=None)
    if first:
        final = {layer.tensor: layer for layer in layers if layer.accumulated}
        own = final.get(first.layer.tensor, first.layer)
        if first.kind == "overflow":
            own = replace(own, overflows=first.count)
        first = replace(first, layer=own, harmed=final[first.harmed.tensor])
    described = manifest.model, manifest.target, None, min_snr_db, tuple(layers)
    result = Verification(*described, _disagreements(graph, reference), first)
    return Comparison(result, _suspects(graph, poor, losses))


def _with_range_lost(wanted: Array, own: Array | None) -> Array:
    """Return LiteRT's values, but for what ours lost to the range of fp16.

    The clean run must pass those losses on, to the CPU too, for their harm to show.
    """
    if own is None or own.shape != wanted.shape or wanted.dtype != np.float32:
        return wanted
    stored, sizes = np.ma.getdata(own), np.abs(wanted)
    is_outside = (sizes > fp16.IEEE_MAX) | (sizes < fp16.SMALLEST_NORMAL)
    held = fp16.convert(fp16.convert(wanted, np.float16), np.float32)
    if rounded_integers(wanted):
        is_outside = np.ones_like(is_outside)
    # Matrix products saturate sooner than storage does.
    is_product = (sizes > fp16.INFINITY) & (np.abs(stored) == fp16.INFINITY)
    return np.where(is_product | (is_outside & (stored == held)), stored, wanted)


def _difference(tensor: InnerTensor, reference: Reference) -> Difference | None:
    if tensor.values is None or tensor.number not in reference.tensors:
        return None
    return difference(tensor.values, reference.tensors[tensor.number], tensor.spec)


def _ancestors(graph: Graph, tensors: set[int]) -> set[int]:
    """Return these tensors, and all that they depend on."""
    found = set(tensors)
    for node in reversed(graph.nodes):
        if not found.isdisjoint(node.outputs):
            found.update(node.inputs)
    return found


def _suspects(graph: Graph, poor: Sequence[Layer], losses: Sequence[RangeLoss]) -> frozenset[int]:
    """Return the nodes of the poor layers, and those from each loss to the layer that it harms."""
    tensors = {layer.tensor for layer in poor}
    for harmed in {loss.harmed.tensor for loss in losses}:
        reached = {loss.layer.tensor for loss in losses if loss.harmed.tensor == harmed}
        for node in graph.nodes:
            if not reached.isdisjoint(node.inputs):
                reached.update(node.outputs)
        tensors |= reached & _ancestors(graph, {harmed})
    on_npu = (node for node in graph.nodes if node.partition is not None)
    return frozenset(node.index for node in on_npu if not tensors.isdisjoint(node.outputs))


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
