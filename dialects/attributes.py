"""The tensor type and the attributes that `qhpi` and `htp` share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from xdsl.dialects.builtin import DenseArrayBase, StringAttr, i64
from xdsl.ir import Data, SpacedOpaqueSyntaxAttribute, SSAValue, TypeAttribute
from xdsl.irdl import irdl_attr_definition
from xdsl.utils.exceptions import VerifyException

from qcompiler.dialects.constants import number_text, parse_number
from qcompiler.errors import Error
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

if TYPE_CHECKING:
    from xdsl.parser import AttrParser
    from xdsl.printer import Printer

Choice = TypeVar("Choice")

_ELEMENTS = {e.name.lower(): e for e in ElementType if e.size or e == ElementType.UNKNOWN}
_LAYOUTS = {e.name.lower(): e for e in Layout if e not in (Layout.ANY, Layout.INVALID)}
_MEMORIES = {"tcm": MemLoc.TCM_ONLY, "ddr": MemLoc.DDR_ONLY}

string = lru_cache(maxsize=1 << 12)(StringAttr)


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
            if min(shape, default=0) < 0:
                parser.raise_error("a tensor's sizes must be known")
            element, quant = _parse_word(parser, _ELEMENTS), QuantParameters()
            if parser.parse_optional_punctuation(","):
                zero_offset = parser.parse_integer()
                parser.parse_punctuation(",")
                quant = QuantParameters(zero_offset, float(parse_number(parser)))
            found = TensorFormat(OutputDef(element, shape, quant))
            if parser.parse_optional_keyword("as"):
                found = found._replace(layout=_parse_layout(parser, len(shape)))
            if parser.parse_optional_keyword("in"):
                found = found._replace(memory=_parse_word(parser, _MEMORIES))
        return found

    def print_parameter(self, printer: Printer) -> None:
        (element, shape, quant), layout, memory = self.data
        text = "".join(f"{size}x" for size in shape) + element.name.lower()
        if quant != QuantParameters():
            text += f", {quant.zero_offset}, {number_text(float(quant.stepsize))}"
        if isinstance(layout, ChunkedLayout):
            text += f" as custom {[list(pair) for pair in layout.dim_info]}"
        elif layout != Layout.ANY:
            text += f" as {layout.name.lower()}"
        if memory != MemLoc.DDR_OR_TCM:
            text += " in tcm" if memory == MemLoc.TCM_ONLY else " in ddr"
        printer.print_string(f"<{text}>")


@lru_cache(maxsize=1 << 12)
def tensor_type(
    definition: OutputDef, layout: AnyLayout = Layout.ANY, memory: MemLoc = MemLoc.DDR_OR_TCM
) -> TensorType:
    return TensorType(TensorFormat(definition, layout, memory))


def format_of(value: SSAValue) -> TensorFormat:
    return cast(TensorType, value.type).data


def shape_of(value: SSAValue) -> Shape:
    return format_of(value).definition.shape


def _parse_word(parser: AttrParser, choices: Mapping[str, Choice]) -> Choice:
    start, word = parser.pos, parser.parse_identifier()
    if word not in choices:
        parser.raise_error(f"expected one of {', '.join(choices)}", start)
    return choices[word]


def _parse_layout(parser: AttrParser, rank: int) -> AnyLayout:
    if (layout := _parse_word(parser, _LAYOUTS)) != Layout.CUSTOM:
        return layout
    pairs: Any = parser.parse_comma_separated_list(
        parser.Delimiter.SQUARE, lambda: parse_indices(parser)
    )
    try:
        return ChunkedLayout(rank, pairs)
    except (Error, TypeError, ValueError) as error:
        parser.raise_error(f"this is no layout: {error}")


class Box(NamedTuple):
    """The part of an operand that a view or a copy takes, and where it goes in the result."""

    source_start: Shape
    target_start: Shape
    extent: Shape

    def verify(self, source: Shape, target: Shape) -> None:
        verify_inside(self.source_start, self.extent, source)
        verify_inside(self.target_start, self.extent, target)


@irdl_attr_definition
class BoxAttr(Data[Box], SpacedOpaqueSyntaxAttribute):
    """`[0:1, 7:8, 0:16, 0:32] at [0, 0, 0, 0]`: ranges of the source, and their place."""

    name = "qhpi.box"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Box:
        start, extent = _parse_ranges(parser)
        parser.parse_keyword("at")
        return Box(start, parse_indices(parser), extent)

    def print_parameter(self, printer: Printer) -> None:
        start, place, extent = self.data
        printer.print_string(f"{_ranges(start, extent)} at {list(place)}")


SourceRegions = tuple[tuple[Any, ...], ...]
"""Each has the fields of a `runtime.program.Region`: (tensor, start), and perhaps its part."""


@irdl_attr_definition
class SourceRegionsAttr(Data[tuple[SourceRegions, ...]]):
    """`<tensor 5 at [0, 8, 0, 0]>`: where a result lies in tensors of the model.

    `part [ranges]` says that only so much of it does, and `|` begins the next result's.
    """

    name = "qhpi.regions"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> tuple[SourceRegions, ...]:
        def region() -> tuple[Any, ...] | None:
            if not parser.parse_optional_keyword("tensor"):
                return None
            tensor = parser.parse_integer(allow_negative=False)
            parser.parse_keyword("at")
            found = (tensor, parse_indices(parser))
            return (
                (*found, _parse_ranges(parser)) if parser.parse_optional_keyword("part") else found
            )

        results: list[SourceRegions] = []
        with parser.in_angle_brackets():
            while not results or parser.parse_optional_punctuation("|"):
                own = parser.parse_optional_undelimited_comma_separated_list(
                    region, lambda: parser.expect(region, "expected `tensor`")
                )
                results.append(tuple(own or ()))
        return tuple(results)

    def print_parameter(self, printer: Printer) -> None:
        def text(tensor: int, start: Shape, part: tuple[Shape, Shape] | None = None) -> str:
            return f"tensor {tensor} at {list(start)}" + (f" part {_ranges(*part)}" if part else "")

        results = (", ".join(text(*region) for region in own) for own in self.data)
        printer.print_string(f"<{' | '.join(results)}>")

    def verify_for(self, results: Sequence[SSAValue]) -> None:
        if len(self.data) != len(results) or any(
            len(start) != len(shape_of(result))
            for own, result in zip(self.data, results, strict=True)
            for _, start, *_ in own
        ):
            raise VerifyException("its source regions do not match its results")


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
        names = parser.parse_comma_separated_list(parser.Delimiter.ANGLE, parser.parse_str_literal)
        return Packages(tuple(names))

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            printer.print_list(self.data.names, printer.print_string_literal)


def indices(values: Iterable[int]) -> DenseArrayBase[Any]:
    return DenseArrayBase.from_list(i64, list(values))


def parse_indices(parser: AttrParser) -> Shape:
    return tuple(parser.parse_comma_separated_list(parser.Delimiter.SQUARE, parser.parse_integer))


def verify_inside(start: Shape, extent: Shape, whole: Shape) -> None:
    if not len(start) == len(extent) == len(whole) or any(
        length < 1 or not 0 <= at <= size - length
        for at, length, size in zip(start, extent, whole, strict=True)
    ):
        raise VerifyException(f"{list(extent)} at {list(start)} does not fit in {list(whole)}")


def _ranges(start: Shape, extent: Shape) -> str:
    return f"[{', '.join(f'{at}:{at + size}' for at, size in zip(start, extent, strict=False))}]"


def _parse_ranges(parser: AttrParser) -> tuple[Shape, Shape]:
    def one() -> tuple[int, int]:
        start = parser.parse_integer()
        parser.parse_punctuation(":")
        return start, parser.parse_integer() - start

    ranges = parser.parse_comma_separated_list(parser.Delimiter.SQUARE, one)
    return tuple(start for start, _ in ranges), tuple(extent for _, extent in ranges)
