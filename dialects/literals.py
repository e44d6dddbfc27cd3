"""Plain Python values as properties, so that passes compute on tuples and not on attributes."""

import math
import re
from collections.abc import Mapping
from typing import Any

from xdsl.ir import Data
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from qcompiler.dialects.constants import Constant as Constant
from qcompiler.dialects.constants import parse_constant, print_constant


@irdl_attr_definition
class LiteralAttr(Data[Any]):
    """A number, string, constant, or a tuple or string-keyed mapping of those."""

    name = "qhpi.literal"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Any:
        with parser.in_angle_brackets():
            return parse_literal(parser)

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            print_literal(printer, self.data)

    def __hash__(self) -> int:
        return hash(tuple(self.data) if isinstance(self.data, Mapping) else self.data)


_WORDS = {"none": None, "true": True, "false": False, "inf": math.inf, "nan": math.nan}


def print_literal(printer: Printer, value: Any) -> None:
    match value:
        case None | bool():
            printer.print_string(str(value).lower())
        case int():
            printer.print_string(str(int(value)))
        case float():
            # MLIR wants a point before any exponent.
            printer.print_string(re.sub(r"^(-?\d+)e", r"\1.0e", repr(float(value))))
        case str():
            printer.print_string_literal(value)
        case Constant():
            printer.print_string("dense ")
            print_constant(printer, value)
        case Mapping():
            with printer.in_braces():
                printer.print_list(value.items(), lambda item: _print_entry(printer, *item))
        case _:
            with printer.in_square_brackets():
                printer.print_list(value, lambda item: print_literal(printer, item))


def _print_entry(printer: Printer, key: str, value: Any) -> None:
    printer.print_identifier_or_string_literal(key)
    printer.print_string(" = ")
    print_literal(printer, value)


def parse_literal(parser: AttrParser) -> Any:
    items = parser.parse_optional_comma_separated_list(
        parser.Delimiter.SQUARE, lambda: parse_literal(parser)
    )
    if items is not None:
        return tuple(items)
    if (mapping := parse_optional_mapping(parser)) is not None:
        return mapping
    if (text := parser.parse_optional_str_literal()) is not None:
        return text
    if parser.parse_optional_punctuation("-"):
        return -parse_literal(parser)
    word = parser.parse_optional_identifier()
    if word is None:
        return parser.parse_number()
    if word == "dense":
        return parse_constant(parser)
    if word not in _WORDS:
        parser.raise_error(f"expected a literal, not {word}")
    return _WORDS[word]


def parse_optional_mapping(parser: AttrParser) -> dict[str, Any] | None:
    def entry() -> tuple[str, Any]:
        key = parser.parse_identifier_or_str_literal()
        parser.parse_punctuation("=")
        return key, parse_literal(parser)

    entries = parser.parse_optional_comma_separated_list(parser.Delimiter.BRACES, entry)
    return None if entries is None else dict(entries)
