"""Arrays in the IR: small ones in the text, and large ones in files beside it, by their digest.

#qhpi.data<uint8[2] = [0, 255]>
#qhpi.data<"9f2c41d07be3a515">
"""

from __future__ import annotations

import math
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash
from xdsl.ir import Data
from xdsl.irdl import irdl_attr_definition

from qcompiler.errors import ModelError
from qcompiler.qhpi import Array

if TYPE_CHECKING:
    from xdsl.parser import AttrParser
    from xdsl.printer import Printer

WEIGHTS_FOLDER = "weights"
"""Beside an `.mlir` file, this folder has a `<key>.npy` for each large constant."""
_MOST_INLINE = 16
_MOST_READ_BYTES = 4 << 20


class Constant:
    """An array, or the path of one. Equal contents are equal, so that CSE merges them."""

    def __init__(self, values: Any) -> None:
        self._values = values

    @property
    def values(self) -> Array:
        if isinstance(path := self._values, Path):
            try:
                # Each mapping holds a file descriptor, and a model may have thousands of arrays.
                is_large = path.stat().st_size > _MOST_READ_BYTES
                self._values = np.load(path, mmap_mode="r" if is_large else None)
                self._values.flags.writeable = False
            except (OSError, ValueError, EOFError) as error:
                raise ModelError(f"cannot read the weights {path}: {error}") from error
        return np.asarray(self._values)

    @cached_property
    def key(self) -> str:
        if isinstance(self._values, Path):
            return self._values.stem
        digest = xxhash.xxh3_64(f"{self.values.dtype}{self.values.shape}".encode())
        digest.update(np.ascontiguousarray(self.values).reshape(-1).view(np.uint8).data)
        return digest.hexdigest()

    @property
    def is_inline(self) -> bool:
        """A NaN goes to a file, since its text would lose its sign and payload."""
        if isinstance(self._values, Path) or (values := self.values).size > _MOST_INLINE:
            return False
        return values.dtype.kind in "biuf" and not np.isnan(values).any()

    def array(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
        """Return the values as a read-only array of this type and shape."""
        array = self.values
        if (array.dtype, array.shape) != (dtype, shape):
            array = np.asarray(array, dtype).reshape(shape)
            array.flags.writeable = False
        return array

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and (self is other or self.key == other.key)

    def __hash__(self) -> int:
        return hash(self.key)


@irdl_attr_definition
class ConstantAttr(Data[Constant]):
    name = "qhpi.data"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Constant:
        with parser.in_angle_brackets():
            return parse_constant(parser)

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            print_constant(printer, self.data)


def print_constant(printer: Printer, constant: Constant) -> None:
    if constant.is_inline:
        values = constant.values
        numbers = ", ".join(map(number_text, values.ravel()))
        printer.print_string(f"{values.dtype}{list(values.shape)} = [{numbers}]")
    else:
        printer.print_string_literal(constant.key)
        getattr(printer, "weights", {})[constant.key] = constant  # An `IRPrinter` keeps them.


def parse_constant(parser: AttrParser) -> Constant:
    start = parser.pos
    if (key := parser.parse_optional_str_literal()) is not None:
        if not key.isalnum():
            parser.raise_error("the key of a weights file is letters and digits", start)
        return Constant(Path(parser.lexer.input.name).parent / WEIGHTS_FOLDER / f"{key}.npy")
    dtype, square = parser.parse_identifier(), parser.Delimiter.SQUARE
    shape = parser.parse_comma_separated_list(square, parser.parse_integer)
    parser.parse_punctuation("=")
    numbers = parser.parse_comma_separated_list(square, lambda: parse_number(parser))
    try:
        values = np.array(numbers, dtype).reshape(shape)
        if values.dtype.kind != "f" and values.ravel().tolist() != numbers:
            raise ValueError("not all of them have that type")
    except (TypeError, ValueError, OverflowError) as error:
        parser.raise_error(f"these numbers are no {dtype}{shape}: {error}", start)
    values.flags.writeable = False
    return Constant(values)


def number_text(number: Any) -> str:
    """Return the shortest text that reads back as this number, in its own precision."""
    if not isinstance(number, float | np.floating):
        return str(int(number))
    mantissa, e, exponent = str(number).partition("e")
    return mantissa + ".0" * bool(e and "." not in mantissa) + e + exponent  # As MLIR wants it.


def parse_number(parser: AttrParser) -> int | float:
    sign = -1 if parser.parse_optional_punctuation("-") else 1
    for word, value in (("inf", math.inf), ("nan", math.nan)):
        if parser.parse_optional_keyword(word):
            return sign * value
    return sign * parser.parse_number()
