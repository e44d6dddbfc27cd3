"""The status of each tensor: how near to LiteRT's it must be, and how near it is."""

import platform
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from qcompiler.litert.corrections import Correction
from qcompiler.qhpi import Array
from qcompiler.running.inner import InnerTensor
from qcompiler.runtime.manifest import Graph, NodeInfo
from qcompiler.verifying.findings import Layer, Status
from qcompiler.verifying.indices import IndexJudge, is_decision
from qcompiler.verifying.measure import difference, overflowed, passes_fp16, peak, saturation
from qcompiler.verifying.reference import Reference

_CORRECTED = ("SOFTMAX", "LOG_SOFTMAX", "RESIZE_BILINEAR", "DIV")
_HOST_DEPENDENT = (("RESIZE_BILINEAR", "UINT8"), ("EXP", "INT16"))
"""LiteRT's own bytes for these differ by a step between x86 and arm64. Ours are x86's on both."""


def _host_dependence(graph: Graph, node: NodeInfo, index: int) -> str | None:
    kind = node.op, graph.tensors[index].type
    if kind == ("POW", "INT32"):
        return "overflows, to a value that depends on the CPU and on the exponent's shape"
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return None if is_x86 or kind not in _HOST_DEPENDENT else "rounds otherwise here than on x86"


def may_rightly_differ(graph: Graph, node: NodeInfo, index: int) -> bool:
    if node.inexact:
        return is_decision(node, graph.tensors[index])
    is_corrected = node.op in _CORRECTED and bool(graph.tensors[index].scale)
    return node.partition is not None and (
        is_corrected or bool(_host_dependence(graph, node, index))
    )


class Judge:
    def __init__(
        self,
        graph: Graph,
        reference: Reference,
        ours: Mapping[int, Array],
        min_snr_db: float,
        in_fp16: bool,
    ) -> None:
        self._in_fp16 = in_fp16
        self._graph, self._reference, self._min_snr_db = graph, reference, min_snr_db
        self._indices = IndexJudge(graph, reference, ours, min_snr_db)

    def layers(self, tensors: Sequence[InnerTensor]) -> list[Layer]:
        layers = []
        # XNNPACK fuses the CPU's floats otherwise when it need not keep them, so they may differ.
        unsure: set[int] = set()
        for tensor in tensors:
            node = self._graph.nodes[tensor.node]
            inexact, is_float = node.inexact, tensor.spec.dtype.kind == "f"
            if is_float and node.partition is not None:
                inexact = inexact or "it is a float on the NPU"
            is_unsure = (is_float and node.partition is None) or not unsure.isdisjoint(node.inputs)
            if is_unsure:
                inexact = inexact or "it comes from floats on the CPU"
            layers.append(self._layer(node, tensor, inexact))
            if is_unsure and layers[-1].status not in ("exact", "folded"):
                unsure.add(tensor.number)
        return layers

    def _layer(self, node: NodeInfo, tensor: InnerTensor, inexact: str | None) -> Layer:
        index, spec, actual = tensor.number, tensor.spec, tensor.values
        expected = self._reference.tensors.get(index)
        values = expected if actual is None else actual
        correction = self._reference.corrections.get(index)
        layer = Layer(
            *(node.index, node.op, index, spec.name, str(spec.dtype)),
            shape=spec.shape if values is None else values.shape,
            is_output=index in self._graph.outputs,
            status="unchecked" if tensor.fate == "read" else tensor.fate,
            inexact=inexact,
            saturation=None if values is None else saturation(values, spec),
            reference_peak=None if expected is None else peak(expected),
            litert_fault=correction and f"its kernel {correction.fault}",
        )
        if self._in_fp16 and node.partition is not None and not node.is_folded:
            is_large = expected is not None and expected.dtype.kind == "f" and passes_fp16(expected)
            layer = replace(layer, at_risk=is_large)
        if actual is None or expected is None:
            return layer
        counts = self._indices.judge(node, index, actual) if inexact else None
        if actual.shape == expected.shape and expected.dtype.kind == "f":
            lost = overflowed(actual, expected)
            nans = int(np.isnan(expected).sum())
            layer = replace(layer, overflows=int(lost.sum()), reference_nans=nans)
            layer = replace(layer, at_risk=layer.at_risk and not layer.overflows)
            if layer.overflows and not layer.is_output:
                actual = np.ma.masked_array(actual, lost)
        elif actual.shape == expected.shape and node.partition is not None:
            actual, layer = self._excused(node, actual, expected, layer, correction)
        error = difference(actual, expected, spec)
        is_close = inexact and (not counts[0] if counts else error.snr_db >= self._min_snr_db)
        is_exact = not (error.differing or layer.overflows)
        status: Status = "exact" if is_exact else "close" if is_close else "differs"
        wrong, ties = counts or (None, 0)
        return replace(layer, status=status, accumulated=error, wrong=wrong, near_ties=ties)

    def _excused(
        self,
        node: NodeInfo,
        actual: Array,
        expected: Array,
        layer: Layer,
        correction: Correction | None,
    ) -> tuple[Array, Layer]:
        """Mask the integers for which LiteRT has no one answer, if ours are as good."""
        dependence = _host_dependence(self._graph, node, layer.tensor)
        if not (correction or dependence):
            return actual, layer
        own = np.ma.getdata(actual).astype(np.int64)
        excused = np.abs(own - expected) == 1
        if node.op == "POW":
            operands = [self._reference.values(index) for index in node.inputs]
            with np.errstate(all="ignore"):
                powers = np.power(*(np.asarray(each, np.float64) for each in operands))
            excused = (np.abs(powers) >= 2**31) & (own == -(2**31)) & (own != expected)
        if correction:
            excused &= correction.elements
        elif excused.any():
            layer = replace(layer, litert_fault=f"its kernel {dependence}")
        return np.ma.masked_array(actual, excused), layer
