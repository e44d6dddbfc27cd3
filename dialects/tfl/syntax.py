"""The text that all `tfl` ops share. A compile that dumps no IR never imports it.

%y = tfl.relu(%x) <{properties}> attributes {a user's own} : types as <7 "name"> {region}
"""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar, cast

from qcompiler.dialects.tfl.types import NamesAttr

if TYPE_CHECKING:
    from xdsl.ir import SSAValue
    from xdsl.parser import Parser
    from xdsl.printer import Printer

    from qcompiler.dialects.tfl.ops import TflOp

_Op = TypeVar("_Op", bound="TflOp")


def print_op(op: TflOp, printer: Printer) -> None:
    shown = {"names", *op.print_head(printer)}
    if op.operands:
        with printer.in_parens():
            printer.print_list(op.operands, lambda value: _print_operand(printer, value))
    if rest := {key: value for key, value in op.properties.items() if key not in shown}:
        with printer.delimited(" <", ">"):
            printer.print_attr_dict(rest)
    printer.print_op_attributes(op.attributes, print_keyword=True)
    if op.results:
        printer.print_string(" : ")
        printer.print_list(op.result_types, printer.print_attribute)
    if op.names:
        printer.print_string(" as ")
        cast(NamesAttr, op.properties["names"]).print_parameter(printer)
    for region in op.regions:
        printer.print_string(" ")
        printer.print_region(region)


def parse_op(kind: type[_Op], parser: Parser) -> _Op:
    properties = kind.parse_head(parser)
    operands = parser.parse_optional_comma_separated_list(
        parser.Delimiter.PAREN, lambda: _parse_operand(parser)
    )
    properties |= parser.parse_optional_properties_dict()
    attributes = parser.parse_optional_attr_dict_with_keyword()
    types = []
    if parser.parse_optional_punctuation(":"):
        types = parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)
    if parser.parse_optional_keyword("as"):
        properties["names"] = NamesAttr(NamesAttr.parse_parameter(parser))
    region = parser.parse_optional_region()
    return kind.create(
        operands=operands or (),
        result_types=types,
        properties=properties,
        attributes=attributes.data if attributes else {},
        regions=[region] if region else (),
    )


def _print_operand(printer: Printer, value: SSAValue) -> None:
    """Only an operand that is defined later needs its type."""
    is_defined = value in printer._ssa_values
    printer.print_ssa_value(value)
    if not is_defined:
        printer.print_string(" : ")
        printer.print_attribute(value.type)


def _parse_operand(parser: Parser) -> SSAValue:
    operand = parser.parse_unresolved_operand()
    if parser.parse_optional_punctuation(":"):
        return parser.resolve_operand(operand, parser.parse_type())
    name = operand.operand_name
    values = dict(enumerate(parser.ssa_values.get(name, ()))) or parser.forward_ssa_references.get(
        name, {}
    )
    if operand.index not in values:
        parser.raise_error("this value is not defined before its use", operand.span)
    return values[operand.index]
