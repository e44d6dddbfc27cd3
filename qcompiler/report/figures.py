"""The figures of a compile: what runs where, how long it takes, and what it moves."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from qcompiler.runtime.manifest import NodeInfo, Obstacle, TensorInfo
from qcompiler.targets import Accuracy
from qcompiler.tflite.records import DTYPES


@dataclass(frozen=True)
class Fallback:
    """A node that runs on the CPU, and why."""

    node: int
    op: str
    name: str
    rule: str
    requirement: str
    offense: str
    remedy: str
    operations: int
    """Its multiply-accumulates, or the elements of its results where those are more."""


@dataclass(frozen=True)
class Blocker:
    """The fallbacks of one op under one rule."""

    op: str
    rule: str
    nodes: tuple[int, ...]
    operations: int
    share: float
    """Of the whole model's operations."""


@dataclass(frozen=True)
class InexactOutput:
    """An output that may differ from LiteRT's."""

    name: str
    reason: str


@dataclass(frozen=True)
class SignatureFigures:
    """A signature in brief. Its own summary has the rest."""

    latency_ms: float
    nodes: int
    nodes_delegated: int
    bound: str
    """What is busy for longest: DDR traffic, HMX, HVX, MAIN, the CPU, or calling the NPU."""
    bound_share: float
    """Of the latency."""
    phase: str | None
    """In a language model, prefill or decode."""
    tokens: int | None
    """That one call takes."""
    tokens_per_second: float | None
    first_token_ms: float | None = None
    """Of a prefill: the wait for the first token after a prompt that fills it."""


@dataclass(frozen=True)
class Figures:
    """Figures for one run of the main subgraph, or of a signature."""

    model: str
    signature: str | None
    """The key of the signature that these figures are for, if one names the subgraph."""
    signatures: dict[str, SignatureFigures]
    """All of the model's."""
    target: str
    backend: str
    runtime: str
    """Whose verdicts these are."""
    stack: str
    """What that runtime's rules were held against."""
    obstacles: tuple[Obstacle, ...]
    """What makes that runtime's own compile of the file fail as a whole."""
    input_shapes: dict[str, tuple[int, ...]]
    nodes: int
    nodes_delegated: int
    partitions: int
    macs: int
    latency_ms: float
    """The whole model's: `npu_ms` and `cpu_ms` together."""
    npu_ms: float
    cpu_ms: float
    """A rough estimate for the nodes that stay on the CPU."""
    latency_error: Accuracy | None
    """The median and 90th percentile of predictions' relative errors, for such a model."""
    latency_caveat: str | None
    """Why there is no `latency_error`."""
    cycles: int
    lower_bound_cycles: int
    """What no schedule of these tiles could beat."""
    roofline_cycles: int
    """What no schedule of any tiles could beat."""
    ddr_read_bytes: int
    ddr_write_bytes: int
    spill_bytes: int
    fill_bytes: int
    spill_buffer_bytes: int
    tcm_peak_bytes: int
    tcm_size_bytes: int
    fallbacks: tuple[Fallback, ...]
    blockers: tuple[Blocker, ...]
    """The costliest first."""
    unmodelled: tuple[Fallback, ...]
    """Nodes that count as delegated, but that run here, and are timed, as if on the CPU."""
    package_nodes: dict[str, tuple[int, ...]]
    """For each op of an op package, the nodes that rest on it. A phone has no such kernel."""
    inexact_outputs: tuple[InexactOutput, ...]
    widened: dict[str, tuple[int, ...]]
    """For each reason why weights take more bits than in the file, the nodes that read them."""
    other_fallbacks: dict[str, int]
    """For each other signature with nodes on the CPU, how many. Its own summary says why."""
    miscomputed: tuple[Obstacle, ...]
    """What the runtime compiles and then gets wrong, in any subgraph. Here it is right."""

    @property
    def latency_is_partial(self) -> bool:
        """Whether some nodes run on the CPU, whose time is only roughly estimated."""
        return self.nodes_delegated < self.nodes or bool(self.unmodelled)

    def to_dict(self) -> dict[str, Any]:
        error = self.latency_error and self.latency_error._asdict()
        return asdict(self) | {
            "latency_error": error,
            "latency_is_partial": self.latency_is_partial,
        }


def stays_on_cpu(node: NodeInfo) -> bool:
    return node.partition is None and (node.refusal is None or node.refusal.is_real)


def tensor_bytes(tensor: TensorInfo) -> int:
    """A tensor that holds no numbers counts for nothing."""
    return math.prod(tensor.shape) * DTYPES[tensor.type].itemsize if tensor.type in DTYPES else 0
