"""A TFLite model as plain records, the same from a flatbuffer and from a live interpreter."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qcompiler.errors import ModelError

Shape = tuple[int, ...]

# The tensor types that have a NumPy type. INT4 values are unpacked to a byte each.
DTYPES: Mapping[str, np.dtype[Any]] = {
    name: np.dtype("int8" if name == "INT4" else name.lower())
    for name in (
        *("BOOL", "INT4", "INT8", "INT16", "INT32", "INT64"),
        *("UINT8", "UINT16", "UINT32", "UINT64"),
        *("FLOAT16", "FLOAT32", "FLOAT64", "COMPLEX64", "COMPLEX128"),
    )
}


@dataclass(frozen=True)
class Quantization:
    """real = (stored - zero point) * scale, per tensor or per index along `axis`."""

    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int = 0

    @property
    def per_channel(self) -> bool:
        return len(self.scales) > 1


@dataclass(eq=False)
class Tensor:
    """A tensor of a subgraph, identified by `index`: names may be empty or repeated."""

    index: int
    name: str
    type: str
    """The schema's name, such as INT8, FLOAT32 or RESOURCE."""
    shape: Shape
    quantization: Quantization | None = None
    data: NDArray[Any] | None = field(default=None, repr=False)
    """A constant's dense, read-only values, in `shape`."""
    is_variable: bool = False
    shape_signature: Shape | None = None
    """`shape` with -1 for each dimension that the user may choose, if there is one."""
    is_dynamic: bool = False
    """The shape is known only while the model runs, so `shape` means nothing."""

    @property
    def scale(self) -> float:
        """The first scale, or 1 for a tensor that is not quantized."""
        return self.quantization.scales[0] if self.quantization else 1.0

    @property
    def zero_point(self) -> int:
        """The first zero point, or 0 for a tensor that is not quantized."""
        return self.quantization.zero_points[0] if self.quantization else 0

    @property
    def has_finite_scales(self) -> bool:
        """A quantizer that meets an infinite mask writes an infinite scale."""
        return not self.quantization or math.isfinite(sum(self.quantization.scales))

    @property
    def values(self) -> NDArray[Any]:
        """The data of a tensor that must be a constant."""
        if self.data is None:
            raise ModelError(f"{self} is not a constant")
        return self.data

    def __str__(self) -> str:
        return f"tensor {self.index} ({self.name!r})" if self.name else f"tensor {self.index}"


@dataclass(eq=False)
class Node:
    """An operator of a subgraph."""

    index: int
    op: str
    """The builtin operator's name in the schema, such as CONV_2D, or a custom op's own name."""
    inputs: tuple[Tensor | None, ...]
    """None stands for an optional input that is left out."""
    outputs: tuple[Tensor, ...]
    options: Mapping[str, Any] = field(default_factory=dict)
    """Every field under its schema name, absent ones at their default; enums as their names."""
    is_custom: bool = False
    custom_options: bytes = b""

    def input(self, position: int) -> Tensor:
        """Return an input that the op cannot do without."""
        tensor = self.optional_input(position)
        if tensor is None:
            raise ModelError(f"{self} lacks input {position}")
        return tensor

    def optional_input(self, position: int) -> Tensor | None:
        return self.inputs[position] if position < len(self.inputs) else None

    @property
    def present_inputs(self) -> list[Tensor]:
        return [tensor for tensor in self.inputs if tensor is not None]

    @property
    def called_subgraphs(self) -> list[int]:
        """The subgraphs that a control-flow or composite op runs."""
        return [value for name, value in self.options.items() if name.endswith("_subgraph_index")]

    @property
    def output(self) -> Tensor:
        """The first output."""
        if not self.outputs:
            raise ModelError(f"{self} has no output")
        return self.outputs[0]

    def __str__(self) -> str:
        return f"node {self.index} ({self.op})"


@dataclass(eq=False)
class Subgraph:
    """Nodes in an order that computes each tensor before its use."""

    index: int
    name: str
    tensors: list[Tensor]
    nodes: list[Node]
    inputs: list[Tensor]
    outputs: list[Tensor]

    def over(self, tensors: list[Tensor]) -> "Subgraph":
        """Return a copy whose nodes and edges have these tensors instead, by index."""
        nodes = [
            replace(
                node,
                inputs=tuple(tensor and tensors[tensor.index] for tensor in node.inputs),
                outputs=tuple(tensors[tensor.index] for tensor in node.outputs),
            )
            for node in self.nodes
        ]
        edges = ([tensors[tensor.index] for tensor in side] for side in (self.inputs, self.outputs))
        return Subgraph(self.index, self.name, tensors, nodes, *edges)


@dataclass(frozen=True)
class ModelSignature:
    """A named entry point: a subgraph, with its own names for tensor indices."""

    key: str
    subgraph: int
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]


@dataclass(eq=False)
class Model:
    """Subgraph 0 is the main one."""

    subgraphs: list[Subgraph]
    signatures: list[ModelSignature] = field(default_factory=list)
