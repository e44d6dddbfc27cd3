"""The one syntax of all three dialects.

%results = dialect.op head literals (%operands) {name = literal} : result types
"""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Attribute, Block, Region, SSAValue
from xdsl.irdl import IRDLOperation
from xdsl.parser import Parser
from xdsl.printer import Printer

from qcompiler.dialects.literals import (
    LiteralAttr,
    parse_literal,
    parse_optional_mapping,
    print_literal,
)
from qcompiler.dialects.verify import verify_definition_order as verify_definition_order


class LiteralOp(IRDLOperation):
    """An op whose properties are all literals. Those named in HEAD print first, by position."""

    HEAD: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def of(
        cls,
        operands: Sequence[SSAValue] = (),
        types: Sequence[Attribute] = (),
        body: Block | None = None,
        location: LocationAttr | None = None,
        **fields: Any,
    ) -> Self:
        """Make an op. Fields that are None are left out."""
        return cls.create(
            operands=operands,
            result_types=types,
            properties={k: LiteralAttr(v) for k, v in fields.items() if v is not None},
            regions=() if body is None else [Region(body)],
            location=location,
        )

    def field(self, name: str, default: Any = None) -> Any:
        """Return a property's plain value."""
        attribute = self.properties.get(name)
        return attribute.data if isinstance(attribute, LiteralAttr) else default

    def set_field(self, name: str, value: Any) -> None:
        self.properties[name] = LiteralAttr(value)

    def print(self, printer: Printer) -> None:
        for name in self.HEAD:
            printer.print_string(" ")
            print_literal(printer, self.field(name))
        if self.operands:
            printer.print_string(" ")
            with printer.in_parens():
                printer.print_list(self.operands, printer.print_ssa_value)
        if rest := {name: self.field(name) for name in self.properties if name not in self.HEAD}:
            printer.print_string(" ")
            print_literal(printer, rest)
        if self.results:
            printer.print_string(" : ")
            printer.print_list(self.result_types, printer.print_attribute)
        if self.regions:
            printer.print_string(" body ")
            printer.print_region(self.regions[0])

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        fields = {name: parse_literal(parser) for name in cls.HEAD}
        operands = parser.parse_optional_comma_separated_list(
            parser.Delimiter.PAREN, lambda: _parse_operand(parser)
        )
        fields |= parse_optional_mapping(parser) or {}
        types = []
        if parser.parse_optional_punctuation(":"):
            types = parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)
        op = cls.of(operands or (), types, **fields)
        if parser.parse_optional_keyword("body"):
            op.add_region(parser.parse_region())
        return op


def _parse_operand(parser: Parser) -> SSAValue:
    """Operands are printed without their types, so they must be defined already."""
    operand = parser.parse_unresolved_operand()
    values = parser.ssa_values.get(operand.operand_name, ())
    if operand.index >= len(values):
        parser.raise_error("this value is not defined before its use", operand.span)
    return values[operand.index]
