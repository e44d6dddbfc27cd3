"""Which tensor of the reference each tensor of a variant stands for."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from qcompiler.data.values import fits
from qcompiler.errors import InputError
from qcompiler.qhpi import Array
from qcompiler.tflite.records import Node, Subgraph, Tensor

CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")
_LEAST_COSINE = 0.9
"""Of weights that are the same but for rounding, even to 4 bits."""
_SAMPLED_WEIGHTS = 4096

Edge = tuple[set[str], Sequence[int]]
"""An input's or an output's names, in the file and in its signature, and its shape."""


def pair_edges(reference: Sequence[Edge], variant: Sequence[Edge], side: str) -> list[int]:
    """Return the variant's position for each of the reference's: by name, or else in order."""
    found: dict[int, int] = {}
    tests: tuple[Callable[[set[str], set[str]], object], ...] = (
        lambda ours, theirs: ours == theirs,
        lambda ours, theirs: ours & theirs,
        lambda ours, theirs: True,
    )
    for test in tests:
        for at, (names, shape) in enumerate(reference):
            free = (
                position
                for position, (own_names, own_shape) in enumerate(variant)
                if position not in found.values()
                and test(names, own_names)
                and fits(own_shape, shape)
            )
            if at not in found and (position := next(free, None)) is not None:
                found[at] = position
    if len(found) < len(reference) or (side == "inputs" and len(variant) > len(reference)):
        ours, theirs = ([list(shape) for _, shape in edges] for edges in (variant, reference))
        raise InputError(f"its {side} have the shapes {ours}, and the reference's {theirs}")
    return [found[at] for at in range(len(reference))]


def pair_tensors(
    reference: Subgraph, variant: Subgraph, inputs: Mapping[int, int]
) -> dict[int, int]:
    """Return the reference's tensor for each of the variant's that has one, `inputs` included.

    A node goes with one of the same op and shape that has its name, or its weights, or the same
    inputs. A conversion's result is the tensor that it converts.
    """
    theirs, ours = _Structure(reference), _Structure(variant)
    unpaired: dict[object, list[Node]] = defaultdict(list)
    for node in theirs.nodes:
        unpaired[_form(node)].append(node)
    pairs = {own: theirs.origin(other) for own, other in inputs.items()}

    def likeness(node: Node, other: Node) -> tuple[bool, float, int]:
        cosine = _cosine(ours.weights(node), theirs.weights(other))
        read = [pairs.get(ours.origin(t.index)) for t in ours.activations(node)]
        shared = sum(theirs.origin(t.index) in read for t in theirs.activations(other))
        is_like = cosine is None or cosine >= _LEAST_COSINE
        has_name = bool(node.output.name) and node.output.name == other.output.name
        # Converters number their names, so two files may give one name to different layers.
        return has_name and (is_like or shared > 0), is_like * round(cosine or 0, 2), shared

    for node in ours.nodes:
        scores = {other: likeness(node, other) for other in unpaired[_form(node)]}
        best = max(scores, key=scores.__getitem__, default=None)
        if best and any(scores[best]):
            unpaired[_form(node)].remove(best)
            pairs |= {a.index: b.index for a, b in zip(node.outputs, best.outputs, strict=True)}
    converted = {own: pairs.get(ours.origin(own)) for own in ours.sources}
    return pairs | {own: other for own, other in converted.items() if other is not None}


def _form(node: Node) -> object:
    return node.op, tuple(tensor.shape for tensor in node.outputs)


class _Structure:
    """A subgraph without its conversions, and without the nodes that only prepare weights."""

    def __init__(self, subgraph: Subgraph) -> None:
        self.sources: dict[int, int] = {}
        self.nodes: list[Node] = []
        self._tensors = subgraph.tensors
        self._weights: dict[Node, Array | None] = {}
        self._fixed = {tensor.index for tensor in subgraph.tensors if tensor.is_constant}
        for node in subgraph.nodes:
            if node.op in CONVERSIONS:
                self.sources[node.output.index] = self.origin(node.input(0).index)
            if not self.activations(node):
                self._fixed.update(tensor.index for tensor in node.outputs)
            elif node.outputs and node.op not in CONVERSIONS:
                self.nodes.append(node)

    def origin(self, index: int) -> int:
        return self.sources.get(index, index)

    def activations(self, node: Node) -> list[Tensor]:
        return [tensor for tensor in node.present_inputs if tensor.index not in self._fixed]

    def weights(self, node: Node) -> Array | None:
        """Return some of the real values of a node's matrix or filter, if it has one."""
        if node not in self._weights:
            stored = (self._tensors[self.origin(t.index)] for t in node.present_inputs)
            found = (t for t in stored if len(t.shape) > 1 and t.is_constant and t.type != "INT32")
            self._weights[node] = _sampled(tensor) if (tensor := next(found, None)) else None
        return self._weights[node]


def _sampled(tensor: Tensor) -> Array | None:
    if tensor.is_blockwise or (data := tensor.data) is None or not data.size:
        return None
    places = np.linspace(0, data.size - 1, min(data.size, _SAMPLED_WEIGHTS)).astype(np.intp)
    values = data.flat[places].astype(np.float64)
    if own := tensor.quantization:
        channels = np.unravel_index(places, data.shape)[own.axis] if own.per_channel else 0
        values -= np.take(own.zero_points, channels, mode="clip")
        values *= np.take(own.scales, channels)
    return np.asarray(values)


def _cosine(ours: Array | None, theirs: Array | None) -> float | None:
    if ours is None or theirs is None:
        return None
    with np.errstate(all="ignore"):
        norms = np.linalg.norm(ours) * np.linalg.norm(theirs)
        return float(np.nan_to_num(ours @ theirs / norms)) if ours.size == theirs.size else 0.0
