"""Finds the float layer and RMS norms that an exporter has spelled out in arithmetic.

    d = x - MEAN(x);  y = d * RSQRT(MEAN(d * d) + epsilon) * gamma + beta
becomes
    %y = "q::QNN_LayerNorm" (%x, gamma, beta, epsilon)

Every exporter has a spelling of its own, so there is no pattern. Each tensor that follows `x` is
worked out as a polynomial in `x` and the statistics of its rows, and is a norm if that polynomial
is one. Quantized norms stay as they are, since each of their steps rounds. Qualcomm's emulator
stores the squares and their sum as fp16, so the fused op is told where they saturate.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import add
from typing import NamedTuple, TypeVar

import numpy as np

from qcompiler.passes.lowering.activation import activation_of
from qcompiler.passes.lowering.norms import Norm
from qcompiler.passes.lowering.operands import integers
from qcompiler.passes.lowering.rules import FLOATS
from qcompiler.qhpi import Array, fp16
from qcompiler.tflite.records import Node, Tensor

_MOST_NODES = 32
_MOST_TERMS = 6
_TOLERANCE = 1e-5
"""A mean may be spelled as a sum times a rounded 1 / n."""
_RESHAPES = ("RESHAPE", "EXPAND_DIMS", "SQUEEZE", "BROADCAST_TO", "TILE")


class _Term(NamedTuple):
    """The power of each factor."""

    x: int = 0
    mean: int = 0
    mean_square: int = 0
    gain: int = 0
    """1 / sqrt(variance + epsilon)."""


_ONE, _X = _Term(), _Term(x=1)
_MEANS = (_ONE, _Term(mean=1), _Term(mean_square=1))
"""Of each power of x."""

_Polynomial = dict[_Term, Array]
"""A coefficient is one number, or one for each channel."""
Found = TypeVar("Found", bound="Algebra")


class SpelledNorm(NamedTuple):
    norm: Norm
    nodes: tuple[int, ...]
    """The nodes that it stands for, the last one first."""
    cancels: bool
    """Whether its variance is a difference of two means, whose rounding no fused op imitates."""


def spelled_norms(nodes: Sequence[Node]) -> dict[Node, SpelledNorm]:
    """Return the nodes whose result is a norm. The steps before one are lowered as usual, and
    dropped unless something else reads them."""
    found: dict[Node, SpelledNorm] = {}
    for last, norm, _ in search(
        nodes, lambda source, _: Algebra(source) if source.shape[-1] > 1 else None
    ):
        found.setdefault(last, norm)
    return found


def search(
    nodes: Sequence[Node], algebra_for: "Callable[[Tensor, Node], Found | None]"
) -> "Iterator[tuple[Node, SpelledNorm, Found]]":
    """Follow each tensor that is summed, or whose squares are, with an algebra for that sum."""
    sums = [node for node in nodes if node.op in ("MEAN", "SUM") and _is_float(node)]
    if not sums:
        return
    producers = {tensor: node for node in nodes for tensor in node.outputs}
    readers: dict[Tensor, list[int]] = defaultdict(list)
    for position, node in enumerate(nodes):
        for tensor in node.present_inputs:
            readers[tensor].append(position)
    for node in sums:
        sources = [node.input(0)]
        for ops in (("SQUARE", "MUL", "POW"), ("ABS",)):
            if (step := producers.get(sources[0])) and step.op in ops:
                sources.insert(0, step.input(0))
        for source in sources:
            is_data = not source.is_constant and math.prod(source.shape) > 1
            if is_data and (algebra := algebra_for(source, node)):
                yield from ((*pair, algebra) for pair in algebra.norms(nodes, readers))


def _is_float(node: Node) -> bool:
    is_plain = activation_of(node) == "NONE"
    is_computed = len(node.outputs) == 1 and not node.output.is_constant
    return is_plain and is_computed and not node.is_custom and node.output.type in FLOATS


def _is_square(node: Node) -> bool:
    if node.op == "POW":
        return node.input(1).data is not None and bool((node.input(1).values == 2).all())
    return node.op == "SQUARE" or (node.op == "MUL" and node.input(0) is node.input(1))


def _sum(a: _Polynomial, b: _Polynomial, sign: int = 1) -> _Polynomial:
    return {term: a.get(term, 0) + sign * b.get(term, 0) for term in a | b}  # type: ignore[misc]


def _product(a: _Polynomial, b: _Polynomial) -> _Polynomial:
    total: _Polynomial = {}
    for term, factor in a.items():
        total = _sum(total, {_Term(*map(add, term, t)): factor * c for t, c in b.items()})
    return total


def _cancel(a: Array | float, b: Array | float) -> bool:
    return bool(np.all(np.abs(a + b) <= _TOLERANCE * np.abs(a)))


class Algebra:
    """Follows one tensor through the nodes after it. Its rows lie along the last dimension."""

    def __init__(self, source: Tensor) -> None:
        self._source = source
        self._channels, self._size = source.shape[-1], math.prod(source.shape)
        self._known: dict[Tensor, _Polynomial] = {source: {_X: np.ones(1)}}
        self._gain: tuple[bool, float] | None = None
        """Whether the variance is about the mean, and the epsilon."""
        self._magnitudes: dict[Tensor, _Polynomial] = {}
        """The results of ABS, which are known only once they are squared."""
        self._ceiling, self._squares_gaps = fp16.MAX, False

    def norms(
        self, nodes: Sequence[Node], readers: Mapping[Tensor, list[int]]
    ) -> Iterator[tuple[Node, SpelledNorm]]:
        pending = list(readers[self._source])
        steps: dict[Tensor, tuple[int, ...]] = {}
        while pending and len(steps) < _MOST_NODES:
            node = nodes[heapq.heappop(pending)]
            if not _is_float(node) or node.output in steps:
                continue
            with np.errstate(all="ignore"):
                value = self._evaluate(node)
            if value is None or len(value) > _MOST_TERMS:
                continue
            earlier = (index for tensor in node.present_inputs for index in steps.get(tensor, ()))
            steps[node.output] = tuple(dict.fromkeys((node.index, *earlier)))
            (self._magnitudes if node.op == "ABS" else self._known)[node.output] = value
            if node.op != "ABS" and (norm := self._as_norm(value, node.output)):
                cancels = norm.op == "LayerNorm" and not self._squares_gaps
                yield node, SpelledNorm(norm, steps[node.output], cancels)
            for position in readers.get(node.output, ()):
                heapq.heappush(pending, position)

    def _evaluate(self, node: Node) -> _Polynomial | None:
        if not (self._is_whole(node.output) or self._is_per_row(node.output)):
            return None
        if node.op in (*_RESHAPES, "MEAN", "SUM"):
            value = self._known.get(node.input(0))
            if node.op in ("BROADCAST_TO", "TILE"):
                return self._operand(node.input(0), node.output)
            if value and node.op in _RESHAPES:
                return value if self._keeps_coefficients(node, value) else None
            return value and self._reduced(node, value)
        operands = [self._operand(tensor, node.output) for tensor in node.present_inputs]
        if _is_square(node):
            base = self._magnitudes.get(node.input(0), operands[0])
            return base and _product(base, base)
        match node.op, operands:
            case "ABS", [dict(a)]:
                return a
            case "ADD" | "MAXIMUM", [dict(a), dict(b)] if guarded := self._guarded(a, b):
                return guarded
            case "ADD" | "SUB", [dict(a), dict(b)]:
                return _sum(a, b, 1 if node.op == "ADD" else -1)
            case "MUL", [dict(a), dict(b)]:
                return _product(a, b)
            case "DIV", [dict(a), dict(b)]:
                return (inverse := self._power(b, -1)) and _product(a, inverse)
            case "SQUARED_DIFFERENCE", [dict(a), dict(b)]:
                return self._power(_sum(a, b, -1), 2)
            case "NEG", [dict(a)]:
                return _sum({}, a, -1)
            case "SQRT" | "RSQRT", [dict(a)]:
                return self._power(a, 0.5 if node.op == "SQRT" else -0.5)
            case "POW", [dict(a), dict(b)] if b.keys() == {_ONE} and b[_ONE].size == 1:
                return self._power(a, b[_ONE].item())
        return None

    def _guarded(self, *pair: _Polynomial) -> _Polynomial | None:
        """Take a vanishing guard, on a sum of squares or on its root, into the epsilon."""
        value, guard = sorted(pair, key=lambda own: own.keys() == {_ONE})
        if guard.keys() != {_ONE} or guard[_ONE].size > 1:
            return None
        if not 0 < guard[_ONE].item() < fp16.SMALLEST or any(
            factor.size > 1 for factor in value.values()
        ):
            return None
        if self._gain and value.keys() == {_Term(gain=-1)}:
            root = guard[_ONE].item() / value[_Term(gain=-1)].item()
            self._gain = self._gain[0], self._gain[1] + root**2
            return value
        return _sum(value, guard) if _MEANS[2] in value else None

    def _is_whole(self, tensor: Tensor) -> bool:
        return math.prod(tensor.shape) == self._size and tensor.shape[-1] == self._channels

    def _is_per_row(self, tensor: Tensor) -> bool:
        return math.prod(tensor.shape) * self._channels == self._size

    def _spreads_over_rows(self, tensor: Tensor) -> bool:
        return tensor.shape[-1:] in ((), (1,))

    def _sums_rows(self, node: Node) -> bool:
        rank = len(node.input(0).shape)
        return rank - 1 in {axis % rank for axis in integers(node, 1)}

    def _keeps_coefficients(self, reshape: Node, value: _Polynomial) -> bool:
        return True

    def _coefficient(self, values: Array, result: Tensor) -> Array | None:
        by_channel = self._is_whole(result) and values.shape[-1:] == (values.size,)
        return values.ravel() if by_channel else None

    def _operand(self, tensor: Tensor, result: Tensor) -> _Polynomial | None:
        """Return an operand's value, if it broadcasts as a norm's would."""
        if tensor.type in FLOATS and (data := tensor.data) is not None:
            values = data.ravel() if data.size == 1 else self._coefficient(data, result)
            return None if values is None else {_ONE: values.astype(np.float64)}
        is_aligned = math.prod(tensor.shape) == math.prod(result.shape)
        by_row = self._is_whole(result) and self._spreads_over_rows(tensor)
        return self._known.get(tensor) if is_aligned or by_row else None

    def _reduced(self, node: Node, value: _Polynomial) -> _Polynomial | None:
        if not self._is_whole(node.input(0)) or not self._is_per_row(node.output):
            return None
        if not node.input(1).is_constant or not self._sums_rows(node):
            return None
        if (square := value.get(_Term(x=2))) is not None and (size := np.abs(square).max()):
            count = self._channels if node.op == "SUM" else 1
            self._ceiling, self._squares_gaps = fp16.MAX / (count * float(size)), len(value) > 1
        total: _Polynomial = {}
        for term, factor in value.items():
            if term.x >= len(_MEANS) or factor.size > 1:
                return None
            total = _sum(
                total, _product({term._replace(x=0): factor}, {_MEANS[term.x]: np.ones(1)})
            )
        return _product(total, {_ONE: np.full(1, self._channels if node.op == "SUM" else 1.0)})

    def _power(self, value: _Polynomial, exponent: float) -> _Polynomial | None:
        if exponent == 2:
            return _product(value, value)
        if exponent == -1 and len(value) == 1:
            ((term, factor),) = value.items()
            return {_Term(gain=-term.gain): 1 / factor} if not any(term[:3]) else None
        return self._root(value, exponent) if abs(exponent) == 0.5 else None

    def _root(self, value: _Polynomial, exponent: float) -> _Polynomial | None:
        """Take the root of `scale * (variance + epsilon)`, or the inverse of that root."""
        terms = (_MEANS[2], _Term(mean=2), _ONE)
        if value.keys() - terms or any(factor.size > 1 for factor in value.values()):
            return None
        scale, centring, offset = (value[t].item() if t in value else 0.0 for t in terms)
        if not (0 < scale < math.inf and offset >= 0) or (
            centring and not _cancel(scale, centring)
        ):
            return None
        gain = (bool(centring), offset / scale)
        if self._gain not in (None, gain):
            return None
        self._gain = gain
        return {_Term(gain=int(-2 * exponent)): np.full(1, scale**exponent)}

    def _as_norm(self, value: _Polynomial, result: Tensor) -> Norm | None:
        scaled, centring = _Term(x=1, gain=1), _Term(mean=1, gain=1)
        if self._gain is None or scaled not in value or value.keys() - {scaled, centring, _ONE}:
            return None
        (is_centred, epsilon), gamma, beta = self._gain, value[scaled], value.get(_ONE, np.zeros(1))
        if is_centred != (centring in value) or (
            is_centred and not _cancel(gamma, value[centring])
        ):
            return None
        if not all(np.isfinite(constant).all() for constant in (gamma, beta, epsilon)):
            return None
        op = "LayerNorm" if is_centred else "RmsNorm"
        return Norm(op, self._source, result, gamma, beta, epsilon, ceiling=self._ceiling)
