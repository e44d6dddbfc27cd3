"""Handles on the graph, for rewrites, tiling callbacks and predicates.

A handle is valid only during the callback that received it. A request that cannot be met gives an
error marker, which passes through whatever is built on it and ends the compile with its text.
"""

from collections.abc import Sequence
from typing import Protocol

from numpy.typing import ArrayLike

from qcompiler.qhpi.machine import Machine
from qcompiler.qhpi.types import Array, ElementType, OutputDef, QuantParameters, Shape


class OpRef(Protocol):
    """A tensor, named by its producer and result number. Equal tensors are the same object."""

    @property
    def op(self) -> "Op": ...

    @property
    def output_number(self) -> int: ...

    @property
    def definition(self) -> OutputDef: ...

    @property
    def shape(self) -> Shape: ...

    @property
    def type(self) -> ElementType: ...

    @property
    def quant(self) -> QuantParameters: ...

    @property
    def is_constant(self) -> bool: ...

    @property
    def consumers(self) -> Sequence["Op"]:
        """In a rewrite, the ops that read this tensor. `$Output` stands for leaving the graph."""

    @property
    def data(self) -> Array:
        """The read-only values of a constant, in `shape`."""

    @property
    def parameter(self) -> tuple[int, ...]:
        """The integers of a constant, as `Op.create_parameter` took them."""

    def slice(self, start: Shape, extent: Shape) -> "OpRef":
        """Return a box of this tensor. A slice of a constant is a constant."""


class Op(Protocol):
    """An operation of the graph."""

    @property
    def name(self) -> str:
        """`package::Op`; `<internal>` for the compiler's own ops; `$Const`, `$Shape`, `$Error`."""

    @property
    def inputs(self) -> Sequence[OpRef]:
        """The data inputs, then the parameters."""

    @property
    def input_names(self) -> Sequence[str]:
        """A name for each input, or none at all if its `OpInfo` gives none."""

    def input(self, name: str) -> OpRef | None:
        """Return the first input of this name, if there is one."""

    @property
    def outputs(self) -> Sequence[OutputDef]: ...

    @property
    def is_constant(self) -> bool: ...

    @property
    def constant_data(self) -> Array | None: ...

    @property
    def is_error(self) -> bool: ...

    @property
    def error_description(self) -> str | None: ...

    @property
    def num_uses(self) -> int:
        """How many ops read a result of this one. Being a graph output counts as one."""

    @property
    def machine(self) -> Machine:
        """The machine that the graph is prepared for."""

    def output_error_description(self, definition: OutputDef) -> str | None:
        """Return the text of the error marker that a definition came from, if it did."""

    def producer_for(self, name: str) -> bool:
        """Tell whether an op called `name` reads a result of this one."""

    def option_int(self, name: str) -> int | None:
        """Return an option, such as `tcm_size` or `tcm_size_for_tiling`, or None if unknown."""

    def reference(self, output_number: int = 0) -> OpRef:
        """Return one result."""

    def create(self, name: str, inputs: Sequence[OpRef], outputs: Sequence[OutputDef]) -> "Op":
        """Make an op, named `package::Op`, of any registered package. `q::` may be left out.

        Its time counts for this op's source node, so make a fused op from its costliest part.
        """

    def create_constant(
        self, data: ArrayLike | bytes, definition: OutputDef | None = None
    ) -> OpRef:
        """Make a constant. Without `definition`, it has the array's type and (filled) shape.

        With one, the array's bits are taken as they are, and so are bytes.
        Writable arrays are copied; read-only ones, such as other constants' data, are shared.
        """

    def create_parameter(self, *values: int) -> OpRef:
        """Make an INT32 constant of shape (1, 1, 1, n)."""

    def create_shape(self, shape: Shape) -> OpRef:
        """Make a tensor that has a shape and no data."""

    def create_multi_output(self, inputs: Sequence[OpRef]) -> "Op":
        """Make an op whose results are `inputs`, to stand in for one with several results."""

    def create_error(self, description: str) -> "Op":
        """Make an error marker."""

    def concat(self, axis: int, inputs: Sequence[OpRef]) -> OpRef:
        """Join tensors of one type and quantization. Like a slice, it is a view where it can be."""

    def note(self, text: str) -> None:
        """Say what this callback did, for the story of the op's source nodes."""
