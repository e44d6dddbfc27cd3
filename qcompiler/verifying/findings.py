"""What `verify` finds."""

from dataclasses import dataclass
from typing import Any, Literal

from qcompiler.runtime.manifest import Obstacle
from qcompiler.verifying.measure import Difference

Status = Literal["exact", "close", "differs", "fused", "folded", "cpu", "unchecked"]


@dataclass(frozen=True)
class Layer:
    """One result of one node."""

    node: int
    op: str
    tensor: int
    name: str
    type: str
    shape: tuple[int, ...]
    is_output: bool
    status: Status
    inexact: str | None
    """Why it need only be close to LiteRT's. If None, it must be equal."""
    accumulated: Difference | None = None
    """Its error in an ordinary run."""
    isolated: Difference | None = None
    """Its error when each tensor before it is replaced with LiteRT's."""
    saturation: float | None = None
    """The share of a quantized tensor that lies at an end of its range, other than at zero."""
    overflows: int = 0
    """How many floats saturated in fp16. Unless that does harm, the errors leave them out."""
    reference_peak: float | None = None
    """The largest magnitude among LiteRT's floats."""
    at_risk: bool = False
    """It passes 65,504 and was not lost here, though it may be on a device."""
    reference_nans: int = 0
    """How many of LiteRT's floats are NaN. They are not compared."""
    wrong: int | None = None
    """For indices, classes and booleans, which are never merely close: how many are wrong."""
    near_ties: int = 0
    """How many more of them differ only because their scores were all but equal."""
    litert_fault: str | None = None
    """What is wrong with LiteRT's kernel here, if its values were not taken as they came."""

    @property
    def fails(self) -> bool:
        is_judged = self.is_output or not self.inexact or self.wrong is not None
        return self.status == "differs" and is_judged


@dataclass(frozen=True)
class RangeLoss:
    """A tensor that fp16 cannot hold, and that a later one is the worse for."""

    kind: Literal["overflow", "underflow", "rounded integers"]
    layer: Layer
    """An input or a constant is described as a layer of the node that reads it."""
    count: int
    extreme: float
    """LiteRT's largest magnitude or, for an underflow, its smallest but zero."""
    harmed: Layer


@dataclass(frozen=True)
class Remedy:
    """Keywords of `compile` with which the model was verified again, and matched."""

    options: dict[str, Any]
    latency_ms: float
    latency_before_ms: float


@dataclass(frozen=True)
class Repair:
    """A command whose rewritten model was verified on the same inputs, and matched."""

    command: str
    latency_ms: float
    latency_before_ms: float


@dataclass(frozen=True)
class Findings:
    model: str
    target: str
    seed: int | None
    """Of the inputs, unless they were given."""
    min_snr_db: float
    layers: tuple[Layer, ...]
    """In the order of the model's nodes."""
    default_kernels: tuple[tuple[str, Difference], ...] | None
    """The outputs on which LiteRT's default kernels disagree with its reference kernels, or None
    if they cannot run the model."""
    range_loss: RangeLoss | None = None
    """The first one that leads to a mismatch."""
    remedy: Remedy | None = None
    repair: Repair | None = None
    sample: str | None = None
    """With `data`: the first sample that fails, or else the least precise."""
    samples: int = 1
    """How many were run."""
    obstacles: tuple[Obstacle, ...] = ()
    """As in the summary: what runs here, and fails the compile for a phone."""
    miscomputed: tuple[Obstacle, ...] = ()
    """As in the summary: nodes that are right here, and that a phone gets wrong."""

    @property
    def ok(self) -> bool:
        """Whether every tensor that must be exact is, no index is wrong, and outputs are close."""
        return not any(layer.fails for layer in self.layers)

    @property
    def outputs(self) -> list[Layer]:
        return [layer for layer in self.layers if layer.is_output]

    @property
    def first_difference(self) -> Layer | None:
        return next((layer for layer in self.layers if layer.status == "differs"), None)

    @property
    def first_overflow(self) -> Layer | None:
        """The first tensor that saturates in fp16 to some harm. Masks seldom do."""
        return self._first("overflow")

    @property
    def first_underflow(self) -> Layer | None:
        return self._first("underflow")

    def _first(self, kind: str) -> Layer | None:
        return self.range_loss.layer if self.range_loss and self.range_loss.kind == kind else None
