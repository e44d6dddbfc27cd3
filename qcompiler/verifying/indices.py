"""Indices, classes and booleans, which are right or wrong. A near tie may go either way."""

from collections.abc import Mapping

import numpy as np

from qcompiler.qhpi import Array
from qcompiler.runtime.manifest import Graph, NodeInfo, TensorInfo
from qcompiler.verifying.measure import are_whole, rounded_integers
from qcompiler.verifying.reference import Reference

_SEARCHES = {"ARG_MAX": 0, "ARG_MIN": 0, "TOPK_V2": 1}
"""Which result of each holds the indices."""
_COMPARISONS = ("LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL", "EQUAL", "NOT_EQUAL")
_DETECTION = "TFLite_Detection_PostProcess"
_JOINS = ("CONCATENATION", "PACK")
_INDEX_ARITHMETIC = (
    *("CAST", "ADD", "SUB", "MUL", "DIV", "FLOOR", "CEIL", "ROUND", "FLOOR_DIV", "FLOOR_MOD"),
    *(
        "RESHAPE",
        "SQUEEZE",
        "EXPAND_DIMS",
        "TRANSPOSE",
        "SLICE",
        "STRIDED_SLICE",
        "GATHER",
        *_JOINS,
    ),
)
_FP16_STEP = 2.0**-10
_LARGEST_FRACTIONAL = 1024
"""From here on, fp16 holds no fraction."""


def is_decision(node: NodeInfo, tensor: TensorInfo) -> bool:
    """Tell whether a result turns scores into a choice, which the least error may flip."""
    return node.op in (*_SEARCHES, *_COMPARISONS, "CAST") and _is_discrete(tensor, node)


def _is_discrete(tensor: TensorInfo, node: NodeInfo) -> bool:
    if node.op in _SEARCHES:
        return node.outputs.index(tensor.index) == _SEARCHES[node.op]
    return tensor.type in ("BOOL", "INT32", "UINT32", "INT64") and not tensor.scale


class IndexJudge:
    def __init__(
        self, graph: Graph, reference: Reference, ours: Mapping[int, Array], min_snr_db: float
    ) -> None:
        self._graph, self._reference, self._ours = graph, reference, ours
        self._allowed = 10 ** (-max(min_snr_db, 0) / 20)
        self._derived: set[int] = set()
        """Tensors of any type that are worked out from a search's indices alone."""
        for node in graph.nodes:
            variables = {at for at in node.inputs if at >= 0 and at not in reference.constants}
            if node.op in _SEARCHES:
                self._derived.update(node.outputs[_SEARCHES[node.op] :])
            elif node.op in _INDEX_ARITHMETIC and variables and variables <= self._derived:
                self._derived.update(node.outputs)

    def judge(self, node: NodeInfo, index: int, actual: Array) -> tuple[int, int] | None:
        """Count the wrong values and the near ties. Return None if the tensor holds no indices."""
        tensor, expected = self._graph.tensors[index], self._reference.tensors[index]
        if actual.shape != expected.shape:
            return None
        is_class = node.op == _DETECTION and node.outputs.index(index) == 1
        is_float = index in self._derived and expected.dtype.kind == "f" and are_whole(expected)
        if not (is_class or is_float or _is_discrete(tensor, node)):
            return (lost, 0) if (lost := self._lost_in_join(node, actual, expected)) else None
        differs = np.ma.filled(actual != expected, False)
        if not differs.any():
            return 0, 0
        ties = differs & self._are_tied(node, np.ma.getdata(actual), expected)
        return int(differs.sum() - ties.sum()), int(ties.sum())

    def _lost_in_join(self, node: NodeInfo, actual: Array, expected: Array) -> int:
        """Detectors join their indices to boxes, whose ratio of signal to noise would hide them."""
        if node.op not in _JOINS or expected.dtype.kind != "f":
            return 0
        parts = [self._reference.tensors.get(at) for at in self._derived & {*node.inputs}]
        large = [part.ravel() for part in parts if part is not None and rounded_integers(part)]
        if not large:
            return 0
        is_index = np.isin(expected, np.concatenate(large))
        return int(np.count_nonzero(np.ma.filled(actual != expected, False) & is_index))

    def _are_tied(self, node: NodeInfo, actual: Array, expected: Array) -> Array | bool:
        source = node.outputs[2] if node.op == _DETECTION else node.inputs[0]
        scores = self._real(source, self._reference.values(source))
        if scores is None or not node.inexact or source in self._derived:
            return False
        if node.op == "CAST":
            is_next = np.abs(actual.astype(np.int64) - expected) == 1
            return np.asarray(is_next & (np.abs(scores) < _LARGEST_FRACTIONAL))
        if node.op == _DETECTION:
            own = self._real(source, self._ours.get(source))
            return own is not None and self._are_near(own, scores, [source])
        if node.op in _COMPARISONS:
            other = self._real(node.inputs[1], self._reference.values(node.inputs[1]))
            return other is not None and self._are_near(scores, other, list(node.inputs))
        if node.op not in _SEARCHES:
            return False
        if node.op != "TOPK_V2":
            axis = np.asarray(self._reference.values(node.inputs[1])).item()
            scores = np.moveaxis(scores, axis, -1)
        rows = (*scores.shape[:-1], -1)
        picked, best = (
            np.take_along_axis(scores, at.reshape(rows).clip(0, scores.shape[-1] - 1), -1)
            for at in (actual, expected)
        )
        is_inside = (actual >= 0) & (actual < scores.shape[-1])
        return np.asarray(self._are_near(picked, best, [source]).reshape(actual.shape) & is_inside)

    def _are_near(self, a: Array, b: Array, sources: list[int]) -> Array:
        """Two scores may each be off by what the threshold allows, and by no more than was seen."""
        size, allowed, seen = np.maximum(np.abs(a), np.abs(b)), [], []
        for index in sources:
            wanted = self._real(index, self._reference.values(index))
            assert wanted is not None
            is_held = np.abs(wanted) < 2**16  # Masks aside.
            typical = np.sqrt(np.square(wanted[is_held]).sum() / max(is_held.sum(), 1))
            allowed.append(max(self._allowed * typical, self._graph.tensors[index].scale or 0))
            if (own := self._real(index, self._ours.get(index))) is not None:
                seen.append(np.abs(own - wanted)[is_held].max(initial=0))
            else:
                is_given = index in (*self._graph.inputs, *self._reference.constants)
                seen.append(0 if is_given else np.inf)
        limit = np.minimum(np.maximum(max(allowed), self._allowed * size), max(seen))
        with np.errstate(invalid="ignore"):
            return np.asarray((a == b) | (np.abs(a - b) <= 2 * limit + _FP16_STEP * size))

    def _real(self, index: int, stored: Array | None) -> Array | None:
        tensor = self._graph.tensors[index]
        if stored is None or not (stored.dtype.kind == "f" or tensor.scale):
            return None
        centred = np.ma.getdata(stored).astype(np.float64) - (tensor.zero_point or 0)
        return np.asarray(centred * (tensor.scale or 1))
