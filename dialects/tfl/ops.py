"""The base of all `tfl` ops, and those that give a model its structure."""

from __future__ import annotations

import math
from abc import ABCMeta
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

from xdsl.dialects.builtin import DictionaryAttr, IntegerAttr, NoneType, StringAttr, i32
from xdsl.ir import Attribute, Block, BlockArgument, Operation, OpResult, SSAValue
from xdsl.irdl import traits_def
from xdsl.traits import (
    EffectInstance,
    IsolatedFromAbove,
    IsTerminator,
    MemoryEffect,
    MemoryEffectKind,
    Pure,
    RecursiveMemoryEffect,
    SymbolOpInterface,
)
from xdsl.utils.exceptions import VerifyException

from qcompiler.dialects.constants import ConstantAttr, print_constant
from qcompiler.dialects.locations import locate
from qcompiler.dialects.tfl.types import Names, NamesAttr, PackedAttr, TensorType, parse_shared
from qcompiler.errors import ModelError
from qcompiler.qhpi import Array
from qcompiler.tflite.constants import check_size, real_values
from qcompiler.tflite.records import DTYPES

if TYPE_CHECKING:
    from xdsl.parser import Parser
    from xdsl.printer import Printer


class _Nominal(ABCMeta):
    """No class is registered as an op's, and asking the registry makes `isinstance` slow."""

    __instancecheck__ = type.__instancecheck__


class TflOp(Operation, metaclass=_Nominal):
    PROPERTIES: ClassVar[Mapping[str, Any]] = {}
    """The class of each property that the op may have."""
    traits = traits_def()

    @property
    def names(self) -> tuple[tuple[int, str], ...]:
        """Each result's index and name in the file. A new op has none until it is exported."""
        return self.tensor_names("names")

    @names.setter
    def names(self, names: Sequence[tuple[int, str]]) -> None:
        self.properties["names"] = NamesAttr(Names(tuple(names)))

    def tensor_names(self, key: str) -> tuple[tuple[int, str], ...]:
        found = self.properties.get(key)
        return found.data.tensors if isinstance(found, NamesAttr) else ()

    def check(self) -> None:
        """Raise a ModelError if the op, whose properties and types are sound, makes no sense."""

    def verify_(self) -> None:
        try:
            for key, value in self.properties.items():
                if not isinstance(
                    value, NamesAttr if key == "names" else self.PROPERTIES.get(key, ())
                ):
                    known = key in self.PROPERTIES
                    raise ModelError(f"{key} cannot be {value}" if known else f"it has no {key}")
            arguments = [arg for region in self.regions for arg in region.block.args]
            for own in (*self.results, *arguments):
                if isinstance(own.type, TensorType):
                    own.type.check()
                elif not isinstance(self, NoValueOp):
                    raise ModelError(f"{own.type} is no !tfl.tensor")
            if self.names and len(self.names) != len(self.results):
                raise ModelError(f"it names {len(self.names)} of {len(self.results)} results")
            self.check()
        except ModelError as error:
            raise VerifyException(str(error)) from None

    def expect(self, operands: int | None, results: int | None, regions: int = 0) -> None:
        for what, wanted in (("operands", operands), ("results", results), ("regions", regions)):
            if wanted not in (None, found := len(getattr(self, what))):
                raise ModelError(f"it has {found} {what}, and must have {wanted}")

    def print_head(self, printer: Printer) -> Sequence[str]:
        """Print some properties by position, and return their keys."""
        return ()

    @classmethod
    def parse_head(cls, parser: Parser) -> dict[str, Attribute]:
        return {}

    def print(self, printer: Printer) -> None:
        from qcompiler.dialects.tfl.syntax import print_op

        print_op(self, printer)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        from qcompiler.dialects.tfl.syntax import parse_op

        return parse_op(cls, parser)


class SubgraphOp(TflOp):
    """Its arguments are the inputs. The first subgraph of a module is the main one.

    Whatever is passed in or returned takes the index and the name in `inputs` or `outputs`.
    """

    name = "tfl.subgraph"
    PROPERTIES: ClassVar = {"sym_name": StringAttr, "title": StringAttr, "debug_index": IntegerAttr}
    PROPERTIES |= {"inputs": NamesAttr, "outputs": NamesAttr}
    traits = traits_def(IsolatedFromAbove(), SymbolOpInterface())

    @property
    def block(self) -> Block:
        return self.regions[0].block

    @property
    def symbol(self) -> str:
        return cast(StringAttr, self.properties["sym_name"]).data

    @property
    def inputs(self) -> Sequence[SSAValue]:
        return self.block.args

    @property
    def outputs(self) -> Sequence[SSAValue]:
        return returned(self.block)

    def check(self) -> None:
        self.expect(0, 0, 1)
        check_block(self.block)
        if "sym_name" not in self.properties:
            raise ModelError("it has no name")
        if (first := subgraph_named(self, self.symbol)) is not self and first:
            raise ModelError(f"another subgraph is called @{self.symbol}")
        for key, values in (("inputs", self.inputs), ("outputs", self.outputs)):
            if key in self.properties and len(self.tensor_names(key)) != len(values):
                raise ModelError(f"it names {len(self.tensor_names(key))} of {len(values)} {key}")

    def print_head(self, printer: Printer) -> Sequence[str]:
        printer.print_string(" ")
        printer.print_symbol_name(self.symbol)
        return ["sym_name"]

    @classmethod
    def parse_head(cls, parser: Parser) -> dict[str, Attribute]:
        return {"sym_name": parser.parse_symbol_name()}


class SignatureOp(TflOp):
    """An entry point: a subgraph, with names of its own for the indices of its tensors."""

    name = "tfl.signature"
    PROPERTIES: ClassVar = {"key": StringAttr, "subgraph": StringAttr}
    PROPERTIES |= {"inputs": DictionaryAttr, "outputs": DictionaryAttr}

    def __init__(self, key: str, subgraph: str, **sides: Mapping[str, int]) -> None:
        super().__init__(properties={"key": StringAttr(key), "subgraph": StringAttr(subgraph)})
        for side, indices in sides.items():
            self.set_indices(side, indices)

    def set_indices(self, side: str, indices: Mapping[str, int]) -> None:
        self.properties[side] = DictionaryAttr({k: IntegerAttr(v, i32) for k, v in indices.items()})

    def text(self, key: str) -> str:
        return cast(StringAttr, self.properties[key]).data

    def indices(self, side: str) -> dict[str, int]:
        entries: Any = self.properties[side]
        return {name: index.value.data for name, index in entries.data.items()}

    def check(self) -> None:
        self.expect(0, 0)
        if missing := self.PROPERTIES.keys() - self.properties.keys():
            raise ModelError(f"it lacks {min(missing)}")
        if not subgraph_named(self, self.text("subgraph")):
            raise ModelError(f"there is no subgraph @{self.text('subgraph')}")
        sides = (cast(DictionaryAttr, self.properties[side]).data for side in ("inputs", "outputs"))
        if not all(isinstance(index, IntegerAttr) for side in sides for index in side.values()):
            raise ModelError("its inputs and outputs must be the indices of tensors")

    def print_head(self, printer: Printer) -> Sequence[str]:
        printer.print_string(f" {self.properties['key']} ")
        printer.print_symbol_name(self.text("subgraph"))
        return ["key", "subgraph"]

    @classmethod
    def parse_head(cls, parser: Parser) -> dict[str, Attribute]:
        key = StringAttr(parser.parse_str_literal())
        return {"key": key, "subgraph": parser.parse_symbol_name()}


class ConstantOp(TflOp):
    name = "tfl.constant"
    PROPERTIES: ClassVar = {"value": (ConstantAttr, PackedAttr)}
    traits = traits_def(Pure())

    @property
    def values(self) -> Array | None:
        """Dense and read-only, or None for a type that NumPy lacks."""
        return type_of(self.results[0]).tensor(value=self.properties["value"]).data

    def check(self) -> None:
        self.expect(0, 1)
        value, own = self.properties.get("value"), type_of(self.results[0])
        if value is None or own.data.is_variable:
            raise ModelError("it has no value" if value is None else "a constant is no variable")
        if isinstance(value, ConstantAttr):
            values = value.data.values
            if own.element not in DTYPES or (values.dtype, values.size) != (
                own.dtype,
                math.prod(own.shape),
            ):
                raise ModelError(f"its values are {values.dtype}{list(values.shape)}, not {own}")
            if own.element == "INT4" and values.size and not -8 <= values.min() <= values.max() < 8:
                raise ModelError("its values do not fit in 4 bits")
        elif isinstance(value, PackedAttr) and value.data.sparsity:
            value.data.dense(own.element, own.shape)
        elif isinstance(value, PackedAttr) and own.element in DTYPES:
            check_size(value.data.stored.size, own.element, math.prod(own.shape))

    def print_head(self, printer: Printer) -> Sequence[str]:
        if isinstance(value := self.properties.get("value"), ConstantAttr):
            printer.print_string(" ")
            print_constant(printer, value.data)
        elif value:
            printer.print_string(" packed")
            cast(PackedAttr, value).print_parameter(printer)
        return ["value"]

    @classmethod
    def parse_head(cls, parser: Parser) -> dict[str, Attribute]:
        if parser.parse_optional_keyword("packed"):
            return {"value": PackedAttr(PackedAttr.parse_parameter(parser))}
        return {"value": ConstantAttr(parse_shared(parser))}


class _Allocates(MemoryEffect):
    @classmethod
    def get_effects(cls, op: Operation) -> set[EffectInstance]:
        return {EffectInstance(MemoryEffectKind.ALLOC, op.results[0])}


class EmptyOp(TflOp):
    """A tensor with neither data nor a producer: a variable, an intermediate, or an unused one."""

    name = "tfl.empty"
    traits = traits_def(_Allocates())

    def check(self) -> None:
        self.expect(0, 1)


class NoValueOp(TflOp):
    """Stands for an optional operand that is left out."""

    name = "tfl.no_value"
    traits = traits_def(Pure())

    def __init__(self) -> None:
        super().__init__(result_types=[NoneType()])
        self.results[0].name_hint = "none"

    def check(self) -> None:
        self.expect(0, 1)


class PartitionOp(TflOp):
    """The nodes that the NPU runs in one call. Those outside any partition are the CPU's."""

    name = "tfl.partition"
    traits = traits_def(RecursiveMemoryEffect())

    def check(self) -> None:
        self.expect(0, None, 1)
        if not isinstance(self.parent_op(), SubgraphOp) or self.regions[0].block.args:
            raise ModelError("it must lie directly in a subgraph, and have no arguments")
        if [value.type for value in returned(self.regions[0].block)] != [*self.result_types]:
            raise ModelError("what it returns does not have the types of its results")


class ReturnOp(TflOp):
    name = "tfl.return"
    traits = traits_def(IsTerminator(), Pure())

    def check(self) -> None:
        self.expect(None, 0)
        if not all(isinstance(value.type, TensorType) for value in self.operands):
            raise ModelError("it must return tensors")


def type_of(value: SSAValue) -> TensorType:
    return cast(TensorType, value.type)


def returned(block: Block) -> Sequence[SSAValue]:
    if not isinstance(last := block.last_op, ReturnOp):
        raise ModelError("its body does not end in tfl.return")
    return last.operands


def definition(value: SSAValue) -> SSAValue:
    """Look through the edges of partitions, to the value as its op defines it."""
    while isinstance(value, OpResult) and isinstance(value.op, PartitionOp):
        value = returned(value.op.regions[0].block)[value.index]
    return value


def values_of(value: SSAValue | None) -> Array | None:
    """Return the values of a constant, or of a result that was folded, or else None."""
    if value is None:
        return None
    owner = (value := definition(value)).owner
    if isinstance(owner, ConstantOp):
        return owner.values
    if isinstance(value, BlockArgument):  # That of an inlined composite is its operand.
        parent = value.block.parent_op()
        return values_of(parent.operands[value.index]) if parent and parent.operands else None
    if not isinstance(value, OpResult):
        return None
    if value.op.regions:
        return values_of(returned(value.op.regions[0].block)[value.index])
    folded: Any = value.op.properties.get("folded")
    if folded is not None and not len(folded):  # Dequantized weights.
        source = type_of(value.op.operands[0]).tensor()
        source.data = values_of(value.op.operands[0])
        return None if source.data is None else real_values(source)
    return type_of(value).tensor(value=folded.data[value.index]).data if folded else None


def subgraph_named(op: Operation, symbol: str) -> SubgraphOp | None:
    """Find a subgraph in the module that holds an op."""
    module = op.get_toplevel_object()
    others = module.regions[0].block.ops if isinstance(module, Operation) and module.regions else ()
    named = (own for own in others if getattr(own.properties.get("sym_name"), "data", 0) == symbol)
    return next((own for own in named if isinstance(own, SubgraphOp)), None)


def flat_ops(block: Block) -> Iterator[Operation]:
    """Yield the ops of a block and of its partitions, without those and the terminators."""
    for op in block.ops:
        if isinstance(op, PartitionOp):
            yield from flat_ops(op.regions[0].block)
        elif not isinstance(op, ReturnOp):
            yield op


def check_block(block: Block, outside: frozenset[SSAValue] | set[SSAValue] = frozenset()) -> None:
    """Refuse a use before its definition, which xDSL's own verifier accepts.

    Folded ops do not run, so partitioning may put them after their readers or before their inputs.
    """
    defined = {*outside, *block.args}
    returned(block)
    for op in block.ops:
        if not isinstance(op, TflOp) or isinstance(op, SubgraphOp | SignatureOp):
            raise ModelError(f"{locate(op)} cannot be in a subgraph")
        if isinstance(op, PartitionOp):
            check_block(op.regions[0].block, defined)
        for value in (value for value in op.operands if value not in defined):
            is_folded = op.results and all(values_of(own) is not None for own in op.results)
            if not is_folded and values_of(value) is None:
                raise ModelError(f"{locate(op)} uses a value that is not defined before it")
        defined.update(op.results)
