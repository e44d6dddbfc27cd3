"""A TFLite model as plain records, the same from a flatbuffer and from a live interpreter."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from qcompiler.errors import ModelError

Shape = tuple[int, ...]

# The tensor types that have a NumPy type. Packed ones are unpacked to a byte each.
PACKED_TYPES = ("INT2", "INT4")
DTYPES: Mapping[str, np.dtype[Any]] = {
    name: np.dtype("int8" if name in PACKED_TYPES else name.lower())
    for name in (
        *("BOOL", *PACKED_TYPES, "INT8", "INT16", "INT32", "INT64"),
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


@dataclass(frozen=True, eq=False)
class Blocks:
    """Quantization whose scales and zero points are constants, with an entry for each block."""

    size: int
    scales: "Tensor"
    zero_points: "Tensor | None" = None
    axis: int = 0
    dimensions: tuple[int, ...] = ()
    """A block's shape, if the file gives one. In multi-axis quantization, the quantized axes."""
    is_multi_axis: bool = False


class Compressed(NamedTuple):
    """A sparse level: parent `p` has the entries `indices[segments[p] : segments[p + 1]]`."""

    segments: NDArray[Any]
    indices: NDArray[Any]


class Sparsity(NamedTuple):
    """The tensor's axes, then those inside a block, are stored as a tree of levels."""

    traversal_order: Sequence[int]
    block_map: Sequence[int]
    """The tensor's axis that each axis of a block divides."""
    levels: Sequence[int | Compressed]
    """In traversal order. A number is the size of a dense level."""


class Packed(Hashable, Protocol):
    """A constant's bytes, where they are not its values: sparse, narrow, or of no NumPy type."""

    sparsity: Sparsity | None

    @property
    def stored(self) -> NDArray[np.uint8]: ...

    def dense(self, type_name: str, shape: Shape) -> NDArray[Any] | None: ...


class RawOptions(NamedTuple):
    """The options of an operator that is newer than our schema."""

    second_union: bool
    member: int
    table: bytes


Extras = tuple[tuple[str, tuple[float, ...]], ...]


class _Unpacked:
    """`Tensor.data` where none was given, so that nothing is unpacked until it is read."""

    def __get__(self, tensor: "Tensor | None", owner: type) -> NDArray[Any] | None:
        return tensor.packed.dense(tensor.type, tensor.shape) if tensor and tensor.packed else None


@dataclass(eq=False, repr=False)
class Tensor:
    """A tensor of a subgraph, identified by `index`: names may be empty or repeated."""

    index: int
    name: str
    type: str
    """The schema's name, such as INT8, FLOAT32 or RESOURCE."""
    shape: Shape
    quantization: Quantization | None = None
    data: NDArray[Any] | None = _Unpacked()  # type: ignore[assignment]
    """A constant's dense, read-only values, in `shape`."""
    is_variable: bool = False
    shape_signature: Shape | None = None
    """`shape` with -1 for each dimension that the user may choose, if there is one."""
    is_dynamic: bool = False
    """The shape is known only while the model runs, so `shape` means nothing."""
    packed: Packed | None = None
    blocks: Blocks | None = None
    extras: Extras = ()
    """What a file says of it that no kernel uses, such as `min` and `max`."""

    def __post_init__(self) -> None:
        if self.packed and vars(self)["data"] is None:
            del self.data

    @property
    def is_constant(self) -> bool:
        """Unlike `data`, this unpacks nothing, and holds for types that NumPy lacks."""
        return self.packed is not None or self.data is not None

    @property
    def is_blank(self) -> bool:
        """Whether it only holds the place of a tensor that was erased."""
        return not (self.name or self.shape or self.is_constant or self.extras)

    @property
    def is_blockwise(self) -> bool:
        return self.blocks is not None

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

    def __repr__(self) -> str:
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
    version: int = 1
    intermediates: tuple[Tensor, ...] = ()
    """They hold no data, only the scales inside a quantized LSTM."""
    mutating_inputs: tuple[bool, ...] = ()
    debug_index: int = -1
    raw_options: RawOptions | None = None

    def input(self, position: int) -> Tensor:
        """Return an input that the op cannot do without."""
        if position >= len(self.inputs) or (tensor := self.inputs[position]) is None:
            raise ModelError(f"{self} lacks input {position}")
        return tensor

    def optional_input(self, position: int) -> Tensor | None:
        return self.inputs[position] if position < len(self.inputs) else None

    @property
    def present_inputs(self) -> list[Tensor]:
        return [*filter(None, self.inputs)]

    @property
    def called_subgraphs(self) -> list[int]:
        """The subgraphs that a control-flow or composite op runs."""
        calls = (value for name, value in self.options.items() if names_subgraphs(name))
        return [at for value in calls for at in (value if isinstance(value, tuple) else [value])]

    @property
    def output(self) -> Tensor:
        """The first output."""
        if not self.outputs:
            raise ModelError(f"{self} has no output")
        return self.outputs[0]

    def __str__(self) -> str:
        return f"node {self.index} ({self.op})"


def names_subgraphs(option: str) -> bool:
    return option.endswith(("_subgraph_index", "_subgraph_indices", "called_computations"))


@dataclass(eq=False)
class Subgraph:
    """Nodes in an order that computes each tensor before its use."""

    index: int
    name: str
    tensors: list[Tensor]
    nodes: list[Node]
    inputs: list[Tensor]
    outputs: list[Tensor]
    debug_index: int = -1

    def over(self, tensors: list[Tensor]) -> "Subgraph":
        """Return a copy whose nodes and edges have these tensors instead, by index."""
        nodes = [
            replace(
                node,
                inputs=tuple(tensor and tensors[tensor.index] for tensor in node.inputs),
                outputs=tuple(tensors[tensor.index] for tensor in node.outputs),
                intermediates=tuple(tensors[tensor.index] for tensor in node.intermediates),
            )
            for node in self.nodes
        ]
        inputs, outputs = ([tensors[t.index] for t in side] for side in (self.inputs, self.outputs))
        return replace(self, tensors=tensors, nodes=nodes, inputs=inputs, outputs=outputs)

    def used_tensors(self) -> set[Tensor]:
        used = {*self.inputs, *self.outputs}
        for node in self.nodes:
            used.update(node.present_inputs, node.outputs, node.intermediates)
        return used

    def stripped(self) -> "Subgraph":
        """Return a copy whose unused tensors keep only their index and type."""
        used = self.used_tensors()
        parameters = (
            own for t in used if t.blocks for own in (t.blocks.scales, t.blocks.zero_points)
        )
        used.update(*[self.tensors[own.index :][:1] for own in parameters if own])
        kept = [t if t in used else Tensor(t.index, "", t.type, ()) for t in self.tensors]
        return replace(self, tensors=kept)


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
    description: str = ""
    metadata: list[tuple[str, NDArray[np.uint8]]] = field(default_factory=list)
    """By name. Those of the oldest files have none."""
    archive: bytes = b""
    """The zip file that is appended to the model."""
    offset_alignment: int = 0
    """Of weights that follow the flatbuffer and are named by offset, or 0 if none are."""
    states_ranks: bool = True
    """Whether tensors set `has_rank`, which older converters did not know."""

    @property
    def entries(self) -> list[int]:
        """The subgraphs that are run, and compiled, in their own right."""
        return sorted({0, *(signature.subgraph for signature in self.signatures)})
