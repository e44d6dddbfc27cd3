"""An op class for each builtin operator, made from the tables of operands and options when needed.

    %y = tfl.conv_2d(%x, %w, %none) <{stride_h = 2 : i32, padding = "VALID"}> : !tfl.tensor<...>

Operands and options are attributes in Python too: `op.filter` is a value, and `op.stride_h = 1`
edits the op. An option at its default is not stored.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, ClassVar, cast

import numpy as np
from xdsl.dialects import builtin
from xdsl.dialects.builtin import ArrayAttr, IntegerAttr, StringAttr, SymbolRefAttr
from xdsl.ir import Attribute, Operation, OpResult, SSAValue
from xdsl.irdl import traits_def
from xdsl.traits import EffectInstance, IsolatedFromAbove, MemoryEffect, get_effects

from qcompiler.dialects.constants import Constant, ConstantAttr
from qcompiler.dialects.tfl.ops import (
    EmptyOp,
    NoValueOp,
    TflOp,
    check_block,
    returned,
    subgraph_named,
    type_of,
)
from qcompiler.dialects.tfl.types import TensorType
from qcompiler.errors import ModelError
from qcompiler.tflite import checks, schema
from qcompiler.tflite.operands import Operands, operands_of
from qcompiler.tflite.options import ALL_OPTIONS, Enum, Field, Stored, stored_as
from qcompiler.tflite.records import RawOptions, names_subgraphs
from qcompiler.tflite.schema import COMPOSITE

if TYPE_CHECKING:
    from xdsl.parser import Parser
    from xdsl.printer import Printer

_RANDOM = ("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL")
_USUALLY_ONE = ("stride_", "depth_multiplier", "beta")
_NUMBER_TYPES: dict[str, Any] = {"?": builtin.i1, "b": builtin.i8, "i": builtin.i32}
_NUMBER_TYPES |= {"q": builtin.i64, "f": builtin.f32}
# What every node may have beside its options: its fields in the file, and what passes note.
_COMMON = (
    Field("op_version", 0, default=1),
    Field("intermediates", 0),  # How many of the last operands are the tensors inside an LSTM.
    Field("mutating_inputs", 0, Stored(tuple, "?")),
    Field("debug_index", 0, default=-1),
    Field("not_inlined", 0, str),
)


class Option:
    """Reads and writes a typed property as a plain value. Subgraphs go by their symbols."""

    def __init__(self, field: Field) -> None:
        self.key, self._kind = field.name, field.kind
        self._type, self._code = stored_as(field.kind)
        self.is_optional = field.default is None
        self.is_call = names_subgraphs(field.name)
        if isinstance(field.kind, Enum):
            self.default: Any = field.kind.in_file[field.default]
        elif self._type in (tuple, bytes, str):
            self.default = self._type()
        else:
            is_one = field.name.startswith(_USUALLY_ONE)
            self.default = None if self.is_call else self._type(is_one or field.default)

    def __get__(self, op: Operation | None, owner: type) -> Any:
        if op is None:
            return self
        attribute = op.properties.get(self.key)
        return self.default if attribute is None else self.plain(attribute)

    def __set__(self, op: Operation, value: Any) -> None:
        if isinstance(value, (list, np.ndarray, bytearray)):
            value = bytes(value) if self._type is bytes else tuple(np.ravel(value).tolist())
        if value == self.default:
            op.properties.pop(self.key, None)
        else:
            op.properties[self.key] = _attribute(self, value)

    def plain(self, attribute: Any) -> Any:
        if type(attribute) is StringAttr and self._type is not bytes:
            return attribute.data
        if isinstance(attribute, (IntegerAttr, builtin.FloatAttr)):
            return self._type(attribute.value.data)
        if isinstance(attribute, SymbolRefAttr):
            return attribute.root_reference.data
        if isinstance(attribute, ArrayAttr):
            return tuple(map(self.plain, attribute.data))
        if isinstance(attribute, builtin.DenseArrayBase):
            values = attribute.get_values()
            return tuple(map(bool, values)) if self._code == "?" else tuple(values)
        return attribute.data.values.tobytes() if self._type is bytes else attribute.data

    def attribute(self, value: Any) -> Attribute:
        if self.is_call:
            is_list = self._type is tuple
            return ArrayAttr(map(SymbolRefAttr, value)) if is_list else SymbolRefAttr(value)
        if self._type is str:
            choices = (
                {*self._kind.in_file, *self._kind.in_runtime}
                if isinstance(self._kind, Enum)
                else None
            )
            if not isinstance(value, str) or (choices and value not in choices):
                raise ValueError(
                    f"choose from {', '.join(sorted(choices))}" if choices else "give text"
                )
            return StringAttr(value)
        if self._type is bytes:
            return ConstantAttr(Constant(np.frombuffer(value, np.uint8)))
        if np.issubdtype(np.asarray(value).dtype, np.floating) and self._code != "f" and value:
            raise ValueError("give whole numbers")
        element = _NUMBER_TYPES[self._code]
        if self._type is tuple:
            return builtin.DenseArrayBase.from_list(element, np.array(value, self._code).tolist())
        number = np.array(value, self._code).item()
        return (builtin.FloatAttr if self._code == "f" else IntegerAttr)(number, element)

    def check(self, attribute: Attribute) -> None:
        try:
            value = self.plain(attribute)
        except (AttributeError, TypeError, ValueError, OverflowError):
            raise ModelError(f"{self.key} cannot be {attribute}") from None
        wanted = _attribute(self, value)
        if type(wanted) is not type(attribute):
            raise ModelError(f"{self.key} cannot be {attribute}: give one such as {wanted}")


@lru_cache(maxsize=1 << 10, typed=True)
def _attribute(option: Option, value: Any) -> Attribute:
    try:
        return option.attribute(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise ModelError(f"{option.key} cannot be {value!r}: {error}") from None


class _Operand:
    def __init__(self, position: int) -> None:
        self._position = position

    def __get__(self, op: NodeOp | None, owner: type) -> Any:
        return self if op is None else [*op.inputs[self._position :], None][0]

    def __set__(self, op: NodeOp, value: SSAValue) -> None:
        op.operands = (*op.operands[: self._position], value, *op.operands[self._position + 1 :])


class _StateEffects(MemoryEffect):
    """A node is pure, unless it is unknown, random, touches state, or calls one that does."""

    @classmethod
    def get_effects(cls, op: Operation) -> frozenset[EffectInstance] | None:
        assert isinstance(op, NodeOp)
        types = (own.type for own in (*op.operands, *op.results))
        tensors = [own.data for own in types if isinstance(own, TensorType)]
        has_state = any(own.is_variable or own.element == "RESOURCE" for own in tensors)
        if has_state or not op.results or isinstance(op, OpaqueOp) or op.op in _RANDOM:
            return None
        callees = [op] if op.regions else [subgraph_named(op, symbol) for symbol in op.callees]
        inner = (own for callee in callees if callee for own in callee.regions[0].block.ops)
        return None if any(get_effects(own) is None for own in inner) else frozenset()


class NodeOp(TflOp):
    """An operator of the model."""

    op: str
    """Its name in the schema, such as CONV_2D, or a custom op's own."""
    OPERANDS: ClassVar[Operands] = operands_of("")
    OPTIONS: ClassVar[Mapping[str, Option]] = {}
    COMMON: ClassVar[Mapping[str, Option]] = {field.name: Option(field) for field in _COMMON}
    PROPERTIES: ClassVar = {"folded": ArrayAttr, "refusal": builtin.DictionaryAttr}
    PROPERTIES |= dict.fromkeys(COMMON, Attribute)
    traits = traits_def(_StateEffects())
    op_version, intermediates, mutating_inputs, debug_index, not_inlined = COMMON.values()

    def __init__(
        self,
        *operands: SSAValue | Operation,
        result: TensorType | Sequence[TensorType],
        location: builtin.LocationAttr | None = None,
        **options: Any,
    ) -> None:
        types = [result] if isinstance(result, TensorType) else result
        values = [own if isinstance(own, SSAValue) else SSAValue.get(own) for own in operands]
        super().__init__(operands=values, result_types=types, location=location)
        for key, value in options.items():
            if not (option := self.OPTIONS.get(key) or self.COMMON.get(key)):
                raise ModelError(f"{self.name} has no {key}: its options are {[*self.OPTIONS]}")
            option.__set__(self, value)

    @property
    def inputs(self) -> list[SSAValue | None]:
        """The operands, with None for one that is left out."""
        operands = tuple(self._operands)[: -self.intermediates or None]
        return [None if isinstance(value.owner, NoValueOp) else value for value in operands]

    @property
    def result(self) -> OpResult[TensorType]:
        return cast(OpResult[TensorType], self.results[0])

    @property
    def options(self) -> dict[str, Any]:
        """Every option as a plain value, as the op's class takes them."""
        return {key: option.__get__(self, NodeOp) for key, option in self.OPTIONS.items()}

    @property
    def callees(self) -> list[str]:
        calls = (own.__get__(self, NodeOp) for own in self.OPTIONS.values() if own.is_call)
        return [
            one for call in calls if call for one in ([call] if isinstance(call, str) else call)
        ]

    @property
    def refusal(self) -> dict[str, Any] | None:
        """Why it runs on the CPU: the fields of a manifest's `Refusal`."""
        entries: Any = self.properties.get("refusal")
        return entries and {
            key: bool(own.value.data) if isinstance(own, IntegerAttr) else getattr(own, "data", own)
            for key, own in entries.data.items()
        }

    @refusal.setter
    def refusal(self, fields: Mapping[str, str | bool] | None) -> None:
        self.properties.pop("refusal", None)
        if fields:
            entries = {
                key: StringAttr(own) if isinstance(own, str) else IntegerAttr.from_bool(own)
                for key, own in fields.items()
            }
            self.properties["refusal"] = builtin.DictionaryAttr(entries)

    def check(self) -> None:
        for key, option in (*self.COMMON.items(), *self.OPTIONS.items()):
            if key in self.properties:
                option.check(self.properties[key])
        checks.check_options(self.options)
        for key in (key for key, value in self.options.items() if value is None):
            raise ModelError(f"it lacks {key}")
        for symbol in self.callees:
            if not subgraph_named(self, symbol):
                raise ModelError(f"there is no subgraph @{symbol}")
        self._check_operands()
        self.expect(None, self.OPERANDS.results, self.op == COMPOSITE and len(self.regions) > 0)
        if self.regions:
            check_block(block := self.regions[0].block)
            if (len(block.args), len(returned(block))) != (len(self.operands), len(self.results)):
                raise ModelError("its body has other operands or results than it has")
        folded: Any = self.properties.get("folded")
        if folded and [type(value) for value in folded] != [ConstantAttr] * len(self.results):
            raise ModelError("folded must have the values of each result")

    def _check_operands(self) -> None:
        names, optional, is_variadic, _ = self.OPERANDS
        if not 0 <= self.intermediates <= len(self.operands):
            raise ModelError(f"it has no {self.intermediates} operands to be intermediates")
        inputs = self.inputs
        if len(inputs) > len(names) and not is_variadic:
            raise ModelError(f"it has {len(inputs)} operands, and takes only {', '.join(names)}")
        named = dict(zip(names, inputs, strict=False))
        for name in names:
            if named.get(name) is None and name not in optional:
                raise ModelError(f"it lacks its operand `{name}`")
        for value in filter(None, inputs):
            if not isinstance(value.type, TensorType):
                raise ModelError(f"{value.type} is no !tfl.tensor")
            if (
                isinstance(value.owner, EmptyOp)
                and not value.type.data.is_variable
                and 0 not in value.type.shape
            ):
                raise ModelError("it reads a tensor that has no data and no producer")
        sides = {type_of(own).element for key in ("lhs", "rhs") if (own := named.get(key))}
        if len(sides) > 1:
            raise ModelError(f"its operands are {' and '.join(sorted(sides))}, not of one type")


class OpaqueOp(NodeOp):
    """An operator that is newer than our schema: `tfl.opaque "BUILTIN_250"`. Its bytes are kept."""

    name = "tfl.opaque"
    OPTIONS: ClassVar = {
        field.name: Option(field)
        for field in (Field("second_union", 0, bool), Field("member", 0), Field("table", 0, bytes))
    }
    PROPERTIES: ClassVar = (
        NodeOp.PROPERTIES | dict.fromkeys(OPTIONS, Attribute) | {"op": StringAttr}
    )
    op = Option(Field("op", 0, str))

    def __init__(self, op: str, *operands: SSAValue | Operation, **keywords: Any) -> None:
        super().__init__(*operands, **keywords)
        self.op = op

    @property
    def raw_options(self) -> RawOptions | None:
        raw = RawOptions(**self.options)
        return raw if raw.table else None

    def check(self) -> None:
        super().check()
        number = self.op.removeprefix(schema.UNKNOWN_OPERATOR)
        if type(self) is OpaqueOp and not (number != self.op and number.isdecimal()):
            raise ModelError(f"{self.op!r} is not {schema.UNKNOWN_OPERATOR} and a number")

    def print_head(self, printer: Printer) -> Sequence[str]:
        printer.print_string(f" {StringAttr(self.op)}")
        return ["op"]

    @classmethod
    def parse_head(cls, parser: Parser) -> dict[str, Attribute]:
        return {"op": StringAttr(parser.parse_str_literal())}


class CustomOp(OpaqueOp):
    """`tfl.custom "Name"`, with its options as the bytes that its kernel reads."""

    name = "tfl.custom"
    custom_options = Option(Field("custom_options", 0, bytes))
    OPTIONS: ClassVar = {"custom_options": custom_options}
    PROPERTIES: ClassVar = NodeOp.PROPERTIES | {"custom_options": Attribute, "op": StringAttr}


BUILTINS = tuple(op for op in schema.OPERATORS if op != "CUSTOM")


@cache
def op_class(op: str) -> type[NodeOp]:
    """Return the class of a builtin: that of CONV_2D is `Conv2DOp`, and prints as `tfl.conv_2d`."""
    operands = operands_of(op)
    fields = ALL_OPTIONS[op].fields if op in ALL_OPTIONS else ()
    options = {field.name: Option(field) for field in fields}
    members: dict[str, Any] = {key: _Operand(at) for at, key in enumerate(operands.names)}
    members |= options | {"name": f"tfl.{op.lower()}", "op": op, "OPERANDS": operands}
    members |= {
        "OPTIONS": options,
        "PROPERTIES": NodeOp.PROPERTIES | dict.fromkeys(options, Attribute),
    }
    if op == COMPOSITE:
        members["traits"] = traits_def(_StateEffects(), IsolatedFromAbove())
    words = (word if word[0].isdigit() else word.capitalize() for word in op.split("_"))
    return type(f"{''.join(words)}Op", (NodeOp,), members | {"__module__": __name__})
