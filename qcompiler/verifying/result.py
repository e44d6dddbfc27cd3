"""What `verify` finds."""

from dataclasses import dataclass
from typing import Any, Literal

import msgspec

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
    """How many floats are infinite or NaN where LiteRT's are not."""
    reference_peak: float | None = None
    """The largest magnitude among LiteRT's floats."""


@dataclass(frozen=True)
class Verification:
    """`ok` is the verdict, and `str` gives the report."""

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

    @property
    def ok(self) -> bool:
        """Whether every tensor that must be exact is, and every other output is close."""
        return not any(
            layer.status == "differs" and (layer.is_output or not layer.inexact)
            for layer in self.layers
        )

    @property
    def outputs(self) -> list[Layer]:
        return [layer for layer in self.layers if layer.is_output]

    @property
    def first_difference(self) -> Layer | None:
        return next((layer for layer in self.layers if layer.status == "differs"), None)

    @property
    def first_overflow(self) -> Layer | None:
        return next((layer for layer in self.layers if layer.overflows), None)

    def to_dict(self) -> dict[str, Any]:
        """Return plain data for JSON, with None for each infinity."""
        found = {name: getattr(self, name) for name in ("ok", "first_difference", "first_overflow")}
        return dict(msgspec.json.decode(msgspec.json.encode(found | vars(self))))

    def __str__(self) -> str:
        from qcompiler.verifying.text import verification_text

        return verification_text(self)
