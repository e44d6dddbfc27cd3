"""Finds the composites that are one normalization layer, such as `odml.rms_norm`.

LiteRT runs a composite's body, and exporters do not agree on what a name and its attributes mean:
`odml.group_norm` with one group may be a LayerNorm or not. So the body decides. It suggests the
constants, and is then tried against each layer on a sample input. Quantized bodies stay as they
are, since each of their steps rounds.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from qcompiler.passes.lowering.builder import Builder
from qcompiler.passes.lowering.route import reshaped
from qcompiler.passes.lowering.rules import FLOATS
from qcompiler.passes.lowering.table import builtin_lowerings
from qcompiler.qhpi import Array, ElementType, OpRef, Shape
from qcompiler.tflite.records import Node, Tensor

_MOST_NODES = 32


class Norm(NamedTuple):
    op: str
    source: Tensor
    result: Tensor
    gamma: Array
    beta: Array
    epsilon: float
    groups: int = 1
    ceiling: float = 0
    """Where the variance saturates, if the model stores its squares."""

    def evaluate(self, x: Array) -> Array:
        count = len(x) if self.op == "GroupNorm" else x.size // x.shape[-1]
        y = x.reshape(count, -1, self.groups, x.shape[-1] // self.groups)
        if self.op != "RmsNorm":
            y = y - y.mean((1, 3), keepdims=True)
        y = y / np.sqrt((y * y).mean((1, 3), keepdims=True) + self.epsilon)
        return np.asarray(y.reshape(x.shape) * self.gamma + self.beta)

    def lower(self, builder: Builder) -> OpRef:
        x = builder.value(self.source)
        constants = (self.gamma, self.beta, self.epsilon)
        inputs = [builder.constant(np.array(values, np.float32)) for values in constants]
        if self.op == "GroupNorm":
            x = reshaped(builder, x, _as_image(self.source.shape))
            inputs.append(builder.parameter(self.groups))
        elif self.ceiling and x.type == ElementType.FLOAT16:
            inputs.append(builder.constant(np.array(self.ceiling, np.float32)))
        value = builder.op(f"q::QNN_{self.op}", [x, *inputs], x.definition)
        return reshaped(builder, value, self.result.shape)


def norms(nodes: Sequence[Node]) -> dict[Node, Norm | None]:
    """Map the last node of each such body to its layer, and its other nodes to None."""
    found: dict[Node, Norm | None] = {}
    for _, members in groupby(nodes, lambda node: node.index):
        body = [node for node in members if node.outputs and not node.output.is_constant]
        if 2 < len(body) <= _MOST_NODES and (norm := _norm_of(body)):
            found |= dict.fromkeys(body[:-1]) | {body[-1]: norm}
    return found


def _as_image(shape: Shape) -> Shape:
    batch, *pixels, channels = shape
    return (batch, math.prod(pixels[:-1]), math.prod(pixels[-1:]), channels)


def _norm_of(body: Sequence[Node]) -> Norm | None:
    inner, result = {tensor for node in body for tensor in node.outputs}, body[-1].output
    sources = {t for node in body for t in node.present_inputs if not t.is_constant} - inner
    if len(sources) != 1 or any(tensor.index >= 0 for tensor in inner - {result}):
        return None
    (source,) = sources
    if source.shape != result.shape or any(t.type not in FLOATS for t in (source, *inner)):
        return None
    candidates = list(_candidates(body, source, result)) if source.shape else []
    if not candidates:
        return None
    # Values of this size make the result depend on epsilon, and a mean tells RMS from variance.
    size = math.sqrt(candidates[0].epsilon) or 1
    pattern = np.cos(np.arange(1, 1014, dtype=np.float32) ** 2) + 0.5
    ramp = np.linspace(size, 3 * size, math.prod(source.shape), dtype=np.float32)
    sample = (np.resize(pattern, ramp.size) * ramp).reshape(source.shape)
    with np.errstate(all="ignore"):
        if (expected := _evaluate(body, source, sample)) is None:
            return None
        slack = 1e-3 * np.abs(expected).max()
        return next(
            (n for n in candidates if abs(n.evaluate(sample) - expected).max() <= slack), None
        )


def _candidates(body: Sequence[Node], source: Tensor, result: Tensor) -> Iterator[Norm]:
    channels = source.shape[-1]

    def constant(op: str, size: int, default: float) -> Array:
        operands = (t.data for node in body if node.op == op for t in node.present_inputs)
        fitting = (data.ravel() for data in operands if data is not None and data.size == size)
        return next(fitting, np.array([default])).astype(np.float32)

    sums = [node for node in body if node.op in ("SUM", "MEAN")]
    epsilon = constant("ADD", 1, 0).item()
    if not sums or not 0 <= epsilon < math.inf:
        return
    gamma, beta = constant("MUL", channels, 1), constant("ADD", channels, 0)
    yield (rms := Norm("RmsNorm", source, result, gamma, beta, epsilon))
    yield rms._replace(op="LayerNorm")
    yield rms._replace(gamma=gamma / math.sqrt(channels), epsilon=epsilon / channels)  # L2.
    groups = math.prod(sums[-1].output.shape) // source.shape[0]
    if len(source.shape) > 1 and groups and channels % groups == 0:
        yield rms._replace(op="GroupNorm", groups=groups)


def _evaluate(body: Sequence[Node], source: Tensor, sample: Array) -> Array | None:
    """Fold the body in float32, as if its input were a constant."""

    def widened(tensor: Tensor, data: Array | None) -> Tensor:
        if tensor.type not in FLOATS:
            return tensor
        values = None if data is None else data.astype(np.float32, copy=False)
        return replace(tensor, type="FLOAT32", data=values)

    known = {source: sample}
    for node in body:
        lowering = builtin_lowerings().get(node.op)
        if not (lowering and lowering.fold) or math.prod(node.output.shape) > sample.size:
            return None
        inputs = tuple(t and widened(t, known.get(t, t.data)) for t in node.inputs)
        outputs = tuple(widened(tensor, None) for tensor in node.outputs)
        if not (results := lowering.fold(replace(node, inputs=inputs, outputs=outputs))):
            return None
        known |= {t: a.reshape(t.shape) for t, a in zip(node.outputs, results, strict=True)}
    return known[body[-1].output]
