"""A TFLite node as the op that claims it sees it, and the cases that stand in for one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np

from qcompiler.errors import PackageError
from qcompiler.qhpi.types import Array, OutputDef, Shape


class SourceTensor(NamedTuple):
    """A tensor as the file has it: its rank is not filled out, and int8 is still signed."""

    dtype: np.dtype[Any]
    shape: Shape
    scales: Array
    """float32: one, or one for each index along `axis`. It is 1 without quantization."""
    zero_points: Array
    """int32, one for each scale."""
    axis: int
    data: Array | None
    """A constant's values."""


class SourceNode(NamedTuple):
    """What `accepts`, `parameters` and `infer_shapes` are given."""

    op: str
    inputs: Sequence[SourceTensor]
    """Without the optional ones that are absent."""
    outputs: Sequence[SourceTensor]
    """Only `parameters` can trust their shapes."""
    options: bytes
    """A custom op's bytes; else a FlexBuffer of a composite's attributes or a builtin's options."""


def decode_options(options: bytes | Array) -> Any:
    """Decode a FlexBuffer, usually into a dict. No bytes at all give an empty one."""
    from flatbuffers import flexbuffers

    data = bytes(options)
    if data and data[-1] not in (1, 2, 4, 8):  # The library would make None of it.
        raise PackageError("the options are not a FlexBuffer, whose last byte is its root's width")
    try:
        return flexbuffers.Loads(data) if data else {}
    except Exception as error:  # The library raises whatever the bytes lead it to.
        raise PackageError(f"the options are not a FlexBuffer: {error}") from None


@dataclass(frozen=True)
class Case:
    """A node, or a small graph, for `qcompiler package check` to try."""

    inputs: Sequence[OutputDef | Array]
    """A definition is filled with seeded values. An array is a constant."""
    options: Mapping[str, Any] | bytes = b""
    """A mapping is stored as a FlexBuffer, and the reference gets it as keywords. Bytes are
    stored as they are, and the reference gets them as `options`."""
    _: KW_ONLY
    graph: Callable[..., Any] | None = None
    """In place of one node: `graph(g, *inputs)` returns the results of builtin ops, such as
    `g.MUL(x, g.LOGISTIC(x))`. What the package makes of them is held against LiteRT."""
    outputs: Sequence[OutputDef] = ()
    """Types and quantizations; the shapes are the reference's. By default an integer result is
    INT32, and any other has the type of input 0, with a quantization that spans its values."""
    constants: Sequence[int] = ()
    """The positions of the definitions that are constants too."""
    between: tuple[float, float] = (-4.0, 4.0)
    """The range of the seeded real values."""
    tolerance: float | None = None
    """The real difference that is allowed from the reference. By default it is one step of a
    quantized result, 1/256 of a float result's largest value, and none for an integer."""
