"""The `qhpi` dialect: an open set of `package::Op` operations over quantized tensors.

%y = qhpi.op "acme::Swish" (%x) {nodes = [3]} : !qhpi.tensor<1x8x8x32xquint8, 128, 0.05>
"""

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, cast

from xdsl.ir import Data, Dialect, SSAValue, TypeAttribute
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
    var_result_def,
)
from xdsl.parser import AttrParser
from xdsl.printer import Printer
from xdsl.traits import IsolatedFromAbove, IsTerminator, Pure
from xdsl.utils.exceptions import VerifyException

from qcompiler.dialects.constants import ConstantAttr
from qcompiler.dialects.literals import LiteralAttr, parse_literal, print_literal
from qcompiler.dialects.syntax import LiteralOp, verify_definition_order
from qcompiler.qhpi import (
    AnyLayout,
    ChunkedLayout,
    ElementType,
    Layout,
    MemLoc,
    OutputDef,
    QuantParameters,
    Shape,
)
from qcompiler.qhpi.package import Registry

_MEMORIES = {"tcm": MemLoc.TCM_ONLY, "ddr": MemLoc.DDR_ONLY}


class TensorFormat(NamedTuple):
    """ANY and DDR_OR_TCM stand for a layout and a memory that are not chosen yet."""

    definition: OutputDef
    layout: AnyLayout = Layout.ANY
    memory: MemLoc = MemLoc.DDR_OR_TCM


@irdl_attr_definition
class TensorType(Data[TensorFormat], TypeAttribute):
    """`<1x8x8x32xquint8, 128, 0.05 as crouton_8 in tcm>`, with zero offset and step size."""

    name = "qhpi.tensor"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> TensorFormat:
        with parser.in_angle_brackets():
            shape = tuple(parser.parse_dimension_list())
            if shape:
                parser.parse_shape_delimiter()
            element = _parse_word(parser, _by_word(ElementType))
            quant = []
            while parser.parse_optional_punctuation(","):
                quant.append(parse_literal(parser))
            spec = TensorFormat(OutputDef(element, shape, QuantParameters(*quant)))
            if parser.parse_optional_keyword("as"):
                if parser.parse_optional_keyword("custom"):
                    spec = spec._replace(layout=ChunkedLayout(len(shape), parse_literal(parser)))
                else:
                    spec = spec._replace(layout=_parse_word(parser, _by_word(Layout)))
            if parser.parse_optional_keyword("in"):
                spec = spec._replace(memory=_parse_word(parser, _MEMORIES))
        return spec

    def print_parameter(self, printer: Printer) -> None:
        (element, shape, quant), layout, memory = self.data
        with printer.in_angle_brackets():
            printer.print_string("".join(f"{size}x" for size in shape) + element.name.lower())
            for item in quant if quant != QuantParameters() else ():
                printer.print_string(", ")
                print_literal(printer, item)
            if isinstance(layout, ChunkedLayout):
                printer.print_string(" as custom ")
                print_literal(printer, layout.dim_info)
            elif layout != Layout.ANY:
                printer.print_string(f" as {layout.name.lower()}")
            if memory != MemLoc.DDR_OR_TCM:
                printer.print_string(" in tcm" if memory == MemLoc.TCM_ONLY else " in ddr")

    def verify(self) -> None:
        if min(self.data.definition.shape, default=0) < 0:
            raise VerifyException("a tensor's sizes must be known")


def _by_word(enumeration: type[ElementType] | type[Layout]) -> dict[str, Any]:
    return {member.name.lower(): member for member in enumeration}


def _parse_word(parser: AttrParser, choices: dict[str, Any]) -> Any:
    word = parser.parse_identifier()
    if word not in choices:
        parser.raise_error(f"expected one of {', '.join(choices)}")
    return choices[word]


def spec_of(value: SSAValue) -> TensorFormat:
    return cast(TensorType, value.type).data


@dataclass(frozen=True)
class Packages:
    """Text holds only the names: whoever parses it hands the packages over again."""

    names: tuple[str, ...]
    registry: Registry | None = field(default=None, compare=False, repr=False)


@irdl_attr_definition
class PackagesAttr(Data[Packages]):
    name = "qhpi.packages"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Packages:
        with parser.in_angle_brackets():
            return Packages(parse_literal(parser))

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            print_literal(printer, self.data.names)


@irdl_op_definition
class GraphOp(LiteralOp):
    """One partition. `inputs` and `outputs` are the source tensors at its edges."""

    name = "qhpi.graph"
    HEAD: ClassVar[tuple[str, ...]] = ("subgraph", "partition")
    subgraph = prop_def(LiteralAttr)
    partition = prop_def(LiteralAttr)
    inputs = prop_def(LiteralAttr)
    outputs = prop_def(LiteralAttr)
    body = region_def("single_block")
    traits = traits_def(IsolatedFromAbove())

    def verify_(self) -> None:
        verify_definition_order(self.body.block)


@irdl_op_definition
class NoteOp(LiteralOp):
    """What a stage decided about a source node."""

    name = "qhpi.note"
    HEAD: ClassVar[tuple[str, ...]] = ("node", "stage", "text")
    node = prop_def(LiteralAttr)
    stage = prop_def(LiteralAttr)
    text = prop_def(LiteralAttr)


@irdl_op_definition
class ConstantOp(LiteralOp):
    """Its data is in row-major order, whatever layout it will be packed into."""

    name = "qhpi.constant"
    HEAD: ClassVar[tuple[str, ...]] = ("data",)
    data = prop_def(LiteralAttr)
    result = result_def(TensorType)
    traits = traits_def(Pure())


@irdl_op_definition
class ShapeOp(LiteralOp):
    name = "qhpi.shape"
    result = result_def(TensorType)
    traits = traits_def(Pure())


@irdl_op_definition
class ErrorOp(LiteralOp):
    """A package's error marker, which no valid graph holds."""

    name = "qhpi.error"
    HEAD: ClassVar[tuple[str, ...]] = ("description",)
    description = prop_def(LiteralAttr)
    result = result_def(TensorType)

    def verify_(self) -> None:
        raise VerifyException(self.field("description"))


@irdl_op_definition
class SliceOp(LiteralOp):
    name = "qhpi.slice"
    HEAD: ClassVar[tuple[str, ...]] = ("start",)
    start = prop_def(LiteralAttr)
    holds = opt_prop_def(LiteralAttr)
    source = operand_def(TensorType)
    result = result_def(TensorType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        _verify_box(self.field("start"), _shape(self.result), _shape(self.source))


@irdl_op_definition
class ConcatOp(LiteralOp):
    name = "qhpi.concat"
    HEAD: ClassVar[tuple[str, ...]] = ("axis",)
    axis = prop_def(LiteralAttr)
    holds = opt_prop_def(LiteralAttr)
    parts = var_operand_def(TensorType)
    result = result_def(TensorType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        axis, whole = self.field("axis"), _shape(self.result)
        shapes = [_shape(part) for part in self.parts]
        if (
            not 0 <= axis < len(whole)
            or any(s[:axis] + s[axis + 1 :] != whole[:axis] + whole[axis + 1 :] for s in shapes)
            or sum(shape[axis] for shape in shapes) != whole[axis]
        ):
            raise VerifyException(f"{shapes} do not join into {whole} along axis {axis}")


class _BoxesOp(LiteralOp):
    """Its result is made of one box of each operand: (source start, target start, extent)."""

    boxes = prop_def(LiteralAttr)
    pieces = var_operand_def(TensorType)
    result = result_def(TensorType)

    def verify_(self) -> None:
        boxes, whole = self.field("boxes"), _shape(self.result)
        if len(boxes) != len(self.pieces):
            raise VerifyException("every operand needs a box")
        for piece, (source_start, target_start, extent) in zip(self.pieces, boxes, strict=True):
            _verify_box(source_start, extent, _shape(piece))
            _verify_box(target_start, extent, whole)
        if sum(math.prod(extent) for _, _, extent in boxes) != math.prod(whole):
            raise VerifyException(f"the boxes do not cover {whole}")


@irdl_op_definition
class ViewOp(_BoxesOp):
    """Reads tiles where they lie."""

    name = "qhpi.view"
    traits = traits_def(Pure())


@irdl_op_definition
class CopyOp(_BoxesOp):
    """Gathers tiles into a new buffer, in its result's layout and memory."""

    name = "qhpi.copy"
    nodes = prop_def(LiteralAttr)
    traits = traits_def(Pure())


@irdl_op_definition
class PackageOp(LiteralOp):
    """An op of a package. Its parameters are trailing constant inputs."""

    name = "qhpi.op"
    HEAD: ClassVar[tuple[str, ...]] = ("op",)
    op = prop_def(LiteralAttr)
    nodes = prop_def(LiteralAttr)
    """The source nodes that it works for, the chief one first."""
    holds = opt_prop_def(LiteralAttr)
    """For each result, the (source tensor, start) of whatever it is a part of."""
    prefers = opt_prop_def(LiteralAttr)
    """The position of a kernel with the layouts that were chosen for it."""
    kernel = opt_prop_def(LiteralAttr)
    """The position of its kernel."""
    inputs = var_operand_def(TensorType)
    outputs = var_result_def(TensorType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        if "::" not in self.field("op"):
            raise VerifyException(f"{self.field('op')!r} is not of the form package::Op")
        specs = map(spec_of, (*self.operands, *self.results))
        if self.kernel is not None and any(spec.layout == Layout.ANY for spec in specs):
            raise VerifyException("an op with a kernel needs a layout for every operand")


@irdl_op_definition
class ReturnOp(LiteralOp):
    name = "qhpi.return"
    outputs = var_operand_def(TensorType)
    traits = traits_def(IsTerminator())


def _shape(value: SSAValue) -> Shape:
    return spec_of(value).definition.shape


def _verify_box(start: Shape, extent: Shape, whole: Shape) -> None:
    if not len(start) == len(extent) == len(whole) or any(
        not 0 <= at <= size - length for at, length, size in zip(start, extent, whole, strict=True)
    ):
        raise VerifyException(f"{list(extent)} at {list(start)} does not fit in {list(whole)}")


QHPI = Dialect(
    "qhpi",
    [
        *(GraphOp, NoteOp, ConstantOp, ShapeOp, ErrorOp, SliceOp, ConcatOp),
        *(ViewOp, CopyOp, PackageOp, ReturnOp),
    ],
    [TensorType, ConstantAttr, LiteralAttr, PackagesAttr],
)
