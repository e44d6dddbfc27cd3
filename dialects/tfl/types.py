"""The tensor type, and the attributes that hold packed constants and tensors' names.

!tfl.tensor<?1x8x8x3xint8, 0.05:-128>         a free batch of 1; a scale and a zero point
!tfl.tensor<16x8xint4, "9f2c":"41d0" axis 0>  a scale and a zero point for each channel
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from xdsl.ir import Attribute, Data, TypeAttribute
from xdsl.irdl import irdl_attr_definition

from qcompiler.dialects.constants import (
    Constant,
    ConstantAttr,
    number_text,
    parse_constant,
    parse_number,
    print_constant,
)
from qcompiler.errors import ModelError
from qcompiler.tflite import checks
from qcompiler.tflite.constants import PackedConstant
from qcompiler.tflite.records import (
    DTYPES,
    Blocks,
    Compressed,
    Extras,
    Packed,
    Quantization,
    Shape,
    Sparsity,
    Tensor,
)
from qcompiler.tflite.schema import TENSOR_TYPES

if TYPE_CHECKING:
    from xdsl.parser import AttrParser
    from xdsl.printer import Printer

_EXTRAS = {"min": "f", "max": "f", "scale": "f", "zero_point": "q"}
_EXTRAS |= {"custom": "B", "variant": "i", "unranked": "B"}


class Description(NamedTuple):
    """The fields of `records.Tensor` that are neither its identity nor its values."""

    element: str
    shape: Shape
    quantization: Quantization | None = None
    is_variable: bool = False
    shape_signature: Shape | None = None
    is_dynamic: bool = False
    blocks: Blocks | None = None
    extras: Extras = ()


@irdl_attr_definition
class TensorType(Data[Description], TypeAttribute):
    name = "tfl.tensor"

    @staticmethod
    def of(element: Any, shape: Sequence[int], quantization: Any = None) -> TensorType:
        """`element` is a name or a NumPy type. `quantization` is (scales, zero points, axis)."""
        plain = TensorType(Description("", ()))
        return plain.replace(element=element, shape=shape, quantization=quantization)

    @staticmethod
    def of_tensor(tensor: Tensor) -> TensorType:
        return TensorType(description_of(tensor))

    def replace(self, **changes: Any) -> TensorType:
        """Return this type with other fields. What rests on a changed one is dropped with it."""
        old = self.data
        if "element" in changes:
            given = changes["element"]
            changes["element"] = (given if isinstance(given, str) else np.dtype(given).name).upper()
            if "INT" not in changes["element"]:
                changes.setdefault("quantization", None)
        if "shape" in changes:
            changes["shape"] = tuple(map(int, changes["shape"]))
            if changes["shape"] != old.shape:
                old = old._replace(shape_signature=None, extras=())
        if "quantization" in changes:
            changes["quantization"] = _as_stored(changes["quantization"])
            old = old._replace(blocks=None, extras=())
        return TensorType(old._replace(**changes))

    @property
    def element(self) -> str:
        """The schema's name, such as INT8."""
        return self.data.element

    @property
    def dtype(self) -> np.dtype[Any]:
        return DTYPES[self.data.element]

    @property
    def shape(self) -> Shape:
        return self.data.shape

    @property
    def quantization(self) -> Quantization | None:
        return self.data.quantization

    def tensor(self, index: int = -1, name: str = "", value: Attribute | None = None) -> Tensor:
        """Return a record of this type, with the `value` of a constant."""
        element, shape, quantization, is_variable, signature, is_dynamic, blocks, extras = self.data
        data = value.data.array(DTYPES[element], shape) if type(value) is ConstantAttr else None
        packed = value.data if type(value) is PackedAttr else None
        roles = is_variable, signature, is_dynamic
        return Tensor(
            index, name, element, shape, quantization, data, *roles, packed, blocks, extras
        )

    def check(self) -> None:
        """Raise a ModelError for nonsense. Ops call this, so that the error has their location."""
        element, shape, quantization, _, signature, *_ = self.data
        if element not in TENSOR_TYPES:
            raise ModelError(f"{element.lower()} is no element type")
        checks.check_shape(shape, element)
        if signature and len(signature) != len(shape):
            raise ModelError(f"the free dimensions {list(signature)} do not suit {list(shape)}")
        if quantization:
            scales, zero_points, axis = (
                quantization.scales,
                quantization.zero_points,
                quantization.axis,
            )
            if not checks.checked_quantization(scales, zero_points, axis, element, shape):
                raise ModelError(
                    f"{element.lower()} cannot be quantized with the scale {scales[:1]}"
                )

    def print_parameter(self, printer: Printer) -> None:
        element, shape, quantization, is_variable, signature, is_dynamic, blocks, extras = self.data
        free = [size < 0 for size in signature or ()] + [False] * len(shape)
        sizes = "".join(f"{'?' * is_free}{n}x" for is_free, n in zip(free, shape, strict=False))
        printer.print_string(f"<{sizes}{element.lower()}")
        if quantization and not quantization.per_channel:
            scale, zero_point = np.float32(quantization.scales[0]), quantization.zero_points[0]
            printer.print_string(f", {number_text(scale)}:{zero_point}")
        elif quantization:
            _print_numbers(printer, ", ", quantization.scales, "f")
            _print_numbers(printer, ":", quantization.zero_points, "q")
            printer.print_string(f" axis {quantization.axis}")
        printer.print_string(", variable" * is_variable + ", dynamic" * is_dynamic)
        if blocks:
            _print_blocks(printer, blocks)
        for name, numbers in extras:
            printer.print_string(f", {name}")
            if numbers:
                _print_numbers(printer, " ", numbers, _EXTRAS[name])
        printer.print_string(">")

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Description:
        shape, signature, found, extras = [], [], dict[str, Any](), list[Any]()
        parser.parse_punctuation("<")
        while (element := parser.parse_optional_identifier()) is None:
            is_free = parser.parse_optional_punctuation("?")
            shape.append(parser.parse_shape_dimension(allow_dynamic=False))
            signature.append(-1 if is_free else shape[-1])
            parser.parse_shape_delimiter()
        while parser.parse_optional_punctuation(","):
            word = parser.parse_optional_keyword_in({"variable", "dynamic", "blocks", *_EXTRAS})
            if word in ("variable", "dynamic"):
                found[f"is_{word}"] = True
            elif word == "blocks":
                found["blocks"] = _parse_blocks(parser)
            elif word:
                extras.append((word, () if word == "unranked" else _parse_numbers(parser)))
            else:
                found["quantization"] = _parse_quantization(parser)
        parser.parse_punctuation(">")
        found["shape_signature"] = tuple(signature) if -1 in signature else None
        return Description(element.upper(), tuple(shape), extras=tuple(extras), **found)


def description_of(t: Tensor) -> Description:
    roles = t.is_variable, t.shape_signature, t.is_dynamic
    return Description(t.type, t.shape, t.quantization, *roles, t.blocks, t.extras)


def value_of(tensor: Tensor) -> Attribute:
    """Return a constant's value as an attribute. Nothing is copied, unpacked or hashed."""
    return PackedAttr(tensor.packed) if tensor.packed else ConstantAttr(Constant(tensor.values))


@irdl_attr_definition
class PackedAttr(Data[Packed]):
    """A constant's bytes as the file has them: `#tfl.packed<"9f2c">`, with the levels if sparse."""

    name = "tfl.packed"

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            print_constant(printer, Constant(self.data.stored))
            if sparsity := self.data.sparsity:
                order, block_map = list(sparsity.traversal_order), list(sparsity.block_map)
                printer.print_string(f", order {order}, block_map {block_map}")
                for level in sparsity.levels:
                    if isinstance(level, Compressed):
                        _print_numbers(printer, ", ", level.segments, level.segments.dtype)
                        _print_numbers(printer, ":", level.indices, level.indices.dtype)
                    else:
                        printer.print_string(f", {level}")

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Packed:
        with parser.in_angle_brackets():
            stored = parse_shared(parser).values.reshape(-1).view(np.uint8)
            if not parser.parse_optional_punctuation(","):
                return PackedConstant(stored)
            order = _parse_list(parser, "order")
            parser.parse_punctuation(",")
            block_map, levels = _parse_list(parser, "block_map"), list[int | Compressed]()
            while parser.parse_optional_punctuation(","):
                if (size := parser.parse_optional_integer()) is None:
                    segments = parse_constant(parser).values
                    parser.parse_punctuation(":")
                    levels.append(Compressed(segments, parse_constant(parser).values))
                else:
                    levels.append(size)
            return PackedConstant(stored, Sparsity(order, block_map, levels))


@dataclass(frozen=True)
class Names:
    """The index and the name of some tensors in the file. An index of -1 is chosen later.

    All are equal, so that CSE merges ops that differ only in what their results are called.
    """

    tensors: tuple[tuple[int, str], ...] = field(compare=False)


@irdl_attr_definition
class NamesAttr(Data[Names]):
    name = "tfl.names"

    @staticmethod
    def of(tensors: Sequence[Tensor]) -> NamesAttr:
        return NamesAttr(Names(tuple([(tensor.index, tensor.name) for tensor in tensors])))

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            for position, (index, name) in enumerate(self.data.tensors):
                printer.print_string(f"{', ' * bool(position)}{index} ")
                printer.print_string_literal(name)

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Names:
        tensors = parser.parse_comma_separated_list(
            parser.Delimiter.ANGLE, lambda: (parser.parse_integer(), parser.parse_str_literal())
        )
        return Names(tuple(tensors))


def parse_shared(parser: AttrParser) -> Constant:
    """Parse a constant. Those of one text that are equal share their memory, and so a buffer."""
    constant = parse_constant(parser)
    seen: dict[Constant, Constant] = vars(parser).setdefault("tfl_constants", {})
    return seen.setdefault(constant, constant)


def _as_stored(given: Any) -> Quantization | None:
    """Round the scales as a file would, so that a module and its export compute alike."""
    if given is None:
        return None
    scales, zero_points, *axis = vars(given).values() if isinstance(given, Quantization) else given
    scales = np.asarray(scales, np.float32).ravel()
    zero_points = np.broadcast_to(zero_points, scales.shape)
    own_axis = int(axis[0]) if axis and scales.size > 1 else 0
    return Quantization(tuple(scales.tolist()), tuple(map(int, zero_points)), own_axis)


def _parse_quantization(parser: AttrParser) -> Quantization | None:
    if parser.parse_optional_keyword("inf"):
        scale: float | None = math.inf
    else:
        scale = math.nan if parser.parse_optional_keyword("nan") else parser.parse_optional_number()
    scales = _parse_numbers(parser) if scale is None else scale
    parser.parse_punctuation(":")
    if scale is not None:
        return _as_stored((scales, parse_number(parser)))
    zero_points = _parse_numbers(parser)
    parser.parse_keyword("axis")
    return _as_stored((scales, zero_points, parser.parse_integer()))


def _print_blocks(printer: Printer, blocks: Blocks) -> None:
    kind = "axes" if blocks.is_multi_axis else "shape"
    printer.print_string(f", blocks {blocks.size} axis {blocks.axis} {kind} {[*blocks.dimensions]}")
    for word, tensor in (("scales", blocks.scales), ("zero_points", blocks.zero_points)):
        if tensor:
            printer.print_string(f" {word} ")
            parts = NamesAttr.of([tensor]), TensorType.of_tensor(tensor), value_of(tensor)
            printer.print_list(parts, printer.print_attribute, " ")


def _parse_blocks(parser: AttrParser) -> Blocks:
    def tensor() -> Tensor:
        names, own, value = (parser.parse_attribute() for _ in range(3))
        if not (
            isinstance(names, NamesAttr) and names.data.tensors and isinstance(own, TensorType)
        ):
            parser.raise_error("expected a tensor's name, type and value")
        return own.tensor(*names.data.tensors[0], value)

    size = parser.parse_integer()
    parser.parse_keyword("axis")
    axis = parser.parse_integer()
    is_multi_axis = bool(parser.parse_optional_keyword("axes"))
    dimensions = _parse_list(parser, None if is_multi_axis else "shape")
    parser.parse_keyword("scales")
    scales = tensor()
    zero_points = tensor() if parser.parse_optional_keyword("zero_points") else None
    return Blocks(size, scales, zero_points, axis, dimensions, is_multi_axis)


def _print_numbers(printer: Printer, before: str, numbers: Any, dtype: Any) -> None:
    printer.print_string(before)
    print_constant(printer, Constant(np.asarray(numbers, dtype)))


def _parse_numbers(parser: AttrParser) -> tuple[Any, ...]:
    return tuple(parse_constant(parser).values.ravel().tolist())


def _parse_list(parser: AttrParser, keyword: str | None) -> tuple[int, ...]:
    if keyword:
        parser.parse_keyword(keyword)
    return tuple(parser.parse_comma_separated_list(parser.Delimiter.SQUARE, parser.parse_integer))
