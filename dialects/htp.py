"""The `htp` dialect: buffers at addresses, and tasks that wait for each other.

%y = htp.buffer tcm 4096 : !qhpi.tensor<1x8x8x32xquint8, 128, 0.05 as crouton_8>
%t_1 = htp.launch hmx "q::HmxConv" outs(%y) ins(%x, weights %w) after(%t) kernel "convolve" ...
"""

import math
from enum import auto

from xdsl.dialects.builtin import (
    I64,
    ArrayAttr,
    DenseArrayBase,
    IntegerAttr,
    StringAttr,
    UnitAttr,
    i64,
)
from xdsl.dialects.utils import EnumAttribute
from xdsl.ir import (
    Data,
    Dialect,
    ParametrizedAttribute,
    SpacedOpaqueSyntaxAttribute,
    SSAValue,
    TypeAttribute,
)
from xdsl.irdl import (
    AttrSizedOperandSegments,
    IRDLOperation,
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import AttrParser
from xdsl.printer import Printer
from xdsl.traits import IsolatedFromAbove, NoTerminator
from xdsl.utils.exceptions import VerifyException
from xdsl.utils.str_enum import StrEnum

from qcompiler.dialects.attributes import (
    BoxAttr,
    SourceRegionsAttr,
    TensorType,
    format_of,
    shape_of,
)
from qcompiler.dialects.constants import ConstantAttr, number_text, parse_number
from qcompiler.dialects.directives import Each, Values
from qcompiler.dialects.qhpi import REGIONS, RESULT, PartitionOp, verify_call, verify_constant
from qcompiler.qhpi import Layout, Work


class Area(StrEnum):
    """TCM, or a part of DDR."""

    TCM = auto()
    INPUT = auto()
    OUTPUT = auto()
    SCRATCH = auto()


class Core(StrEnum):
    MAIN = auto()
    HVX = auto()
    HMX = auto()
    ALL = auto()


class Direction(StrEnum):
    LOAD = auto()
    STORE = auto()
    SPILL = auto()
    FILL = auto()
    RELOAD = auto()


@irdl_attr_definition
class AreaAttr(EnumAttribute[Area], SpacedOpaqueSyntaxAttribute):
    name = "htp.memory"


@irdl_attr_definition
class CoreAttr(EnumAttribute[Core], SpacedOpaqueSyntaxAttribute):
    name = "htp.unit"


@irdl_attr_definition
class DirectionAttr(EnumAttribute[Direction], SpacedOpaqueSyntaxAttribute):
    name = "htp.purpose"


@irdl_attr_definition
class CostAttr(Data[tuple[float, Work]]):
    """`<167.0 cycles, ddr_bytes = 2048, dma_rows = 1>`: a task's time, and the work it is for."""

    name = "htp.cost"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> tuple[float, Work]:
        with parser.in_angle_brackets():
            cycles, counts = parse_number(parser), {}
            parser.parse_keyword("cycles")
            while parser.parse_optional_punctuation(","):
                if (name := parser.parse_identifier()) not in Work.__struct_fields__:
                    parser.raise_error(f"{name} is no count of work")
                parser.parse_punctuation("=")
                counts[name] = parse_number(parser)
            if not all(0 <= number < math.inf for number in (cycles, *counts.values())):
                parser.raise_error("a cost is finite, and not negative")
        return cycles, Work(**counts)

    def print_parameter(self, printer: Printer) -> None:
        cycles, work = self.data
        counts = "".join(f", {name} = {number_text(n)}" for name, n in work.counts().items())
        printer.print_string(f"<{number_text(cycles)} cycles{counts}>")


@irdl_attr_definition
class TokenType(ParametrizedAttribute, TypeAttribute):
    """The end of a task."""

    name = "htp.token"


@irdl_op_definition
class ProgramOp(PartitionOp):
    """Its tasks stand in a legal order, and `queued` gives the order that the units take."""

    name = "htp.program"
    traits = traits_def(IsolatedFromAbove(), NoTerminator())

    def verify_(self) -> None:
        areas = [op.memory.data for op in self.body.ops if isinstance(op, BufferOp)]
        self.verify_body(areas.count(Area.INPUT), areas.count(Area.OUTPUT))


@irdl_op_definition
class BufferOp(IRDLOperation):
    """One live range of a tile, at one address."""

    name = "htp.buffer"
    memory = prop_def(AreaAttr)
    offset = prop_def(IntegerAttr[I64])
    source_regions = opt_prop_def(SourceRegionsAttr)
    result = result_def(TensorType)
    assembly_format = f"$memory $offset {REGIONS} {RESULT}"

    def verify_(self) -> None:
        _verify_layout(self.result)
        if self.offset.value.data < 0:
            raise VerifyException("an offset cannot be negative")
        if self.source_regions:
            self.source_regions.verify_for(self.results)


@irdl_op_definition
class ConstantOp(IRDLOperation):
    """A buffer of the blob, packed into its type's layout when the blob is emitted."""

    name = "htp.constant"
    data = prop_def(ConstantAttr)
    result = result_def(TensorType)
    assembly_format = f"$data {RESULT}"

    def verify_(self) -> None:
        _verify_layout(self.result)
        verify_constant(self.data, self.result)


@irdl_op_definition
class ViewOp(IRDLOperation):
    """A box over buffers, each with its first element at one of `origins`."""

    name = "htp.view"
    origins = prop_def(ArrayAttr[DenseArrayBase[I64]])
    buffers = var_operand_def(TensorType)
    result = result_def(TensorType)
    custom_directives = (Each,)
    assembly_format = f"custom<Each>($buffers, type($buffers), $origins) {RESULT}"

    def verify_(self) -> None:
        _verify_layout(self.result)
        if [*map(len, self.origins)] != [len(shape_of(self.result))] * len(self.buffers):
            raise VerifyException("every buffer needs an origin of the view's rank")
        if not all(isinstance(value.owner, BufferOp | ConstantOp) for value in self.buffers):
            raise VerifyException("a view must lie over buffers")


class TaskOp(IRDLOperation):
    cost = prop_def(CostAttr)
    queued = prop_def(IntegerAttr[I64])
    """Its place in the order in which the units take their tasks."""
    done = result_def(TokenType)


_AFTER = "(`after` `(` custom<Values>($after, type($after))^ `)`)?"
_TASK = "`queued` $queued `cost` `` $cost attr-dict"


@irdl_op_definition
class LaunchOp(TaskOp):
    name = "htp.launch"
    unit = prop_def(CoreAttr)
    op = prop_def(StringAttr)
    kernel = prop_def(StringAttr)
    labels = opt_prop_def(ArrayAttr[StringAttr])
    slices = prop_def(IntegerAttr[I64], default_value=IntegerAttr(1, i64))
    synchronized = opt_prop_def(UnitAttr)
    """Its slices wait for each other, and so must start together."""
    outs = var_operand_def(TensorType)
    ins = var_operand_def(TensorType)
    after = var_operand_def(TokenType)
    irdl_options = (AttrSizedOperandSegments(as_property=True),)
    custom_directives = (Each, Values)
    assembly_format = (
        "$unit $op `outs` `(` custom<Values>($outs, type($outs)) `)` "
        f"`ins` custom<Each>($ins, type($ins), $labels) {_AFTER} `kernel` $kernel "
        f"(`slices` $slices^)? (`synchronized` $synchronized^)? {_TASK}"
    )

    def verify_(self) -> None:
        if not self.outs or not all(isinstance(value.owner, BufferOp) for value in self.outs):
            raise VerifyException("a launch must write buffers")
        if (slices := self.slices.value.data) < 1 or (self.unit.data == Core.HMX and slices > 1):
            raise VerifyException(f"a launch on {self.unit.data} cannot have {slices} slices")
        info = verify_call(self, self.op.data, self.labels, len(self.ins))
        if info and all(kernel.name != self.kernel.data for kernel in info.kernels):
            raise VerifyException(f"{self.op.data} has no kernel {self.kernel}")


@irdl_op_definition
class TransferOp(TaskOp):
    """A DMA copy of a whole buffer, or of a box."""

    name = "htp.transfer"
    purpose = prop_def(DirectionAttr)
    box = opt_prop_def(BoxAttr)
    source = operand_def(TensorType)
    target = operand_def(TensorType)
    after = var_operand_def(TokenType)
    custom_directives = (Values,)
    assembly_format = (
        "$purpose custom<Values>($source, type($source)) `to` "
        f"custom<Values>($target, type($target)) (`box` $box^)? {_AFTER} {_TASK}"
    )

    def verify_(self) -> None:
        if not isinstance(self.target.owner, BufferOp) or isinstance(self.source.owner, ViewOp):
            raise VerifyException("a transfer must copy one buffer to another")
        if self.box:
            self.box.data.verify(shape_of(self.source), shape_of(self.target))
        elif self.source.type != self.target.type:
            raise VerifyException("a whole buffer can only be copied to one of its own type")


def _verify_layout(value: SSAValue) -> None:
    if format_of(value).layout == Layout.ANY:
        raise VerifyException("its type needs a layout")


HTP = Dialect(
    "htp",
    [ProgramOp, BufferOp, ConstantOp, ViewOp, LaunchOp, TransferOp],
    [TokenType, AreaAttr, CoreAttr, DirectionAttr, CostAttr],
)
