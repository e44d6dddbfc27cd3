"""The `htp` dialect: buffers at addresses, and tasks that wait for each other.

%tile = htp.buffer "tcm" 4096 : !qhpi.tensor<1x8x8x32xquint8, 128, 0.05 as crouton_8>
%done = htp.transfer "fill" (%spilled, %tile, %earlier) {cycles = 167.0, ...} : !htp.token
"""

from typing import ClassVar

from xdsl.ir import Dialect, ParametrizedAttribute, SSAValue, TypeAttribute
from xdsl.irdl import (
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.traits import IsolatedFromAbove, NoTerminator
from xdsl.utils.exceptions import VerifyException

from qcompiler.dialects.literals import LiteralAttr
from qcompiler.dialects.qhpi import TensorType, spec_of
from qcompiler.dialects.syntax import LiteralOp, verify_definition_order
from qcompiler.qhpi import Layout

MEMORIES = ("tcm", "input", "output", "scratch")
UNITS = ("main", "hvx", "hmx", "all")


@irdl_attr_definition
class TokenType(ParametrizedAttribute, TypeAttribute):
    """The end of a task."""

    name = "htp.token"


@irdl_op_definition
class ProgramOp(LiteralOp):
    """One partition. Its tasks stand in a legal order; `queued` gives the units' own."""

    name = "htp.program"
    HEAD: ClassVar[tuple[str, ...]] = ("subgraph", "partition")
    subgraph = prop_def(LiteralAttr)
    partition = prop_def(LiteralAttr)
    inputs = prop_def(LiteralAttr)
    outputs = prop_def(LiteralAttr)
    body = region_def("single_block")
    traits = traits_def(IsolatedFromAbove(), NoTerminator())

    def verify_(self) -> None:
        verify_definition_order(self.body.block)


@irdl_op_definition
class BufferOp(LiteralOp):
    """One stay of a tile at one address."""

    name = "htp.buffer"
    HEAD: ClassVar[tuple[str, ...]] = ("memory", "offset")
    memory = prop_def(LiteralAttr)
    offset = prop_def(LiteralAttr)
    holds = opt_prop_def(LiteralAttr)
    result = result_def(TensorType)

    def verify_(self) -> None:
        if self.field("memory") not in MEMORIES:
            raise VerifyException(f"a buffer lies in one of {', '.join(MEMORIES)}")
        if spec_of(self.result).layout == Layout.ANY:
            raise VerifyException("a buffer needs a layout")


@irdl_op_definition
class ConstantOp(LiteralOp):
    """A buffer of the blob, packed into its type's layout when the blob is emitted."""

    name = "htp.constant"
    HEAD: ClassVar[tuple[str, ...]] = ("data",)
    data = prop_def(LiteralAttr)
    result = result_def(TensorType)


@irdl_op_definition
class ViewOp(LiteralOp):
    """A box over buffers, each with its first element at one of `origins`."""

    name = "htp.view"
    origins = prop_def(LiteralAttr)
    pieces = var_operand_def(TensorType)
    result = result_def(TensorType)

    def verify_(self) -> None:
        if len(self.field("origins")) != len(self.pieces):
            raise VerifyException("every buffer needs an origin")


class TaskOp(LiteralOp):
    purpose = prop_def(LiteralAttr)
    cycles = prop_def(LiteralAttr)
    work = opt_prop_def(LiteralAttr)
    nodes = prop_def(LiteralAttr)
    queued = prop_def(LiteralAttr)
    """Its place in the order in which the units take their tasks."""
    done = result_def(TokenType)

    @property
    def waits(self) -> list[SSAValue]:
        return [value for value in self.operands if isinstance(value.type, TokenType)]


@irdl_op_definition
class LaunchOp(TaskOp):
    """Its operands are `writes` output buffers, then inputs, then the tokens that it waits for."""

    name = "htp.launch"
    HEAD: ClassVar[tuple[str, ...]] = ("purpose", "unit", "op", "kernel")
    unit = prop_def(LiteralAttr)
    op = prop_def(LiteralAttr)
    kernel = prop_def(LiteralAttr)
    writes = prop_def(LiteralAttr)
    slices = prop_def(LiteralAttr)
    synchronized = opt_prop_def(LiteralAttr)
    arguments = var_operand_def()

    def verify_(self) -> None:
        if self.field("unit") not in UNITS:
            raise VerifyException(f"a kernel runs on one of {', '.join(UNITS)}")
        written = self.arguments[: self.field("writes")]
        if not written or not all(isinstance(value.owner, BufferOp) for value in written):
            raise VerifyException("a launch must write buffers")
        if self.field("unit") == "hmx" and self.field("slices") != 1:
            raise VerifyException("HMX is one unit, so a launch on it has one slice")


@irdl_op_definition
class TransferOp(TaskOp):
    """A DMA copy of a whole buffer, or of a `box`: (source start, target start, extent)."""

    name = "htp.transfer"
    HEAD: ClassVar[tuple[str, ...]] = ("purpose",)
    box = opt_prop_def(LiteralAttr)
    source = operand_def(TensorType)
    target = operand_def(TensorType)
    after = var_operand_def(TokenType)

    def verify_(self) -> None:
        if not isinstance(self.target.owner, BufferOp):
            raise VerifyException("a transfer must write a buffer")
        if self.box is None and spec_of(self.source) != spec_of(self.target):
            raise VerifyException("a whole buffer can only be copied to one of its own type")


HTP = Dialect("htp", [ProgramOp, BufferOp, ConstantOp, ViewOp, LaunchOp, TransferOp], [TokenType])
