"""Operands in assembly formats. They print without types, which on tiles would drown the rest."""

from typing import Any

from xdsl.dialects.builtin import ArrayAttr
from xdsl.ir import Attribute
from xdsl.irdl import IRDLOperation
from xdsl.irdl.declarative_assembly_format import (
    AttributeVariable,
    CustomDirective,
    OperandDirective,
    ParsingState,
    PrintingState,
    TypeDirective,
    VariadicOperandVariable,
    irdl_custom_directive,
)
from xdsl.parser import Parser, UnresolvedOperand
from xdsl.printer import Printer

from qcompiler.dialects.attributes import BoxAttr, indices, parse_indices, string


@irdl_custom_directive
class Values(CustomDirective):
    """`%a, %b`"""

    values: OperandDirective
    types: TypeDirective

    def parse(self, parser: Parser, state: ParsingState) -> None:
        self.values.parse(parser, state)
        self.types.set(state, _types(parser, state, self.values))

    def print(self, printer: Printer, state: PrintingState, op: IRDLOperation) -> None:
        self.values.print(printer, state, op)

    def set_empty(self, state: ParsingState) -> None:
        self.values.set_empty(state)
        self.types.set(state, ())

    def is_present(self, op: IRDLOperation) -> bool:
        return self.values.is_present(op)

    def is_anchorable(self) -> bool:
        return self.values.is_anchorable()


@irdl_custom_directive
class Each(CustomDirective):
    """Operands, each with its entry of an array that the format's variable names:

    `$labels`: `%x, weights %w`; `$boxes`: `%a[0:8] at [0], ...`; `$origins`: `%a at [-8], ...`
    """

    values: VariadicOperandVariable
    types: TypeDirective
    entries: AttributeVariable

    def parse(self, parser: Parser, state: ParsingState) -> None:
        def entry() -> tuple[UnresolvedOperand, Attribute]:
            if self.entries.name == "labels":
                label = string(parser.parse_optional_identifier() or "")
                return parser.parse_unresolved_operand(), label
            operand = parser.parse_unresolved_operand()
            if self.entries.name == "boxes":
                return operand, BoxAttr(BoxAttr.parse_parameter(parser))
            parser.parse_keyword("at")
            return operand, indices(parse_indices(parser))

        pairs = parser.parse_comma_separated_list(parser.Delimiter.PAREN, entry)
        self.values.set(state, [operand for operand, _ in pairs])
        self.types.set(state, _types(parser, state, self.values))
        self.entries.set(state, ArrayAttr([entry for _, entry in pairs]))

    def print(self, printer: Printer, state: PrintingState, op: IRDLOperation) -> None:
        array: Any = self.entries.get(op)
        kind, entries = self.entries.name, array.data if array else ()
        printer.print_string("(")
        for position, value in enumerate(self.values.get(op)):
            entry = entries[position] if position < len(entries) else None
            label = f"{entry.data} " if kind == "labels" and entry and entry.data else ""
            printer.print_string(", " * bool(position) + label)
            printer.print_ssa_value(value)
            if isinstance(entry, BoxAttr):
                entry.print_parameter(printer)
            elif kind == "origins" and entry is not None:
                printer.print_string(f" at {list(entry.get_values())}")
        printer.print_string(")")
        state.should_emit_space, state.last_was_punctuation = True, True


def _types(parser: Parser, state: ParsingState, variable: Any) -> list[Attribute]:
    types = []
    for operand in state.operands[variable.index] or ():
        values = parser.ssa_values.get(operand.operand_name, ())
        if operand.index >= len(values):
            parser.raise_error("this value is not defined before its use", operand.span)
        types.append(values[operand.index].type)
    return types
