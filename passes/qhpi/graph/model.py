"""A partition's graph, which makes nodes for packages and keeps their handles in check."""

from collections.abc import Sequence
from operator import add
from typing import Any

from msgspec import Struct

from qcompiler.errors import PackageError
from qcompiler.passes.qhpi.graph.nodes import (
    CONSTANT,
    ERROR,
    INPUT,
    RETURN,
    SLICE,
    Node,
    Value,
    walk,
)
from qcompiler.passes.qhpi.graph.provenance import Sources
from qcompiler.passes.settings import Settings
from qcompiler.qhpi import (
    DEFAULT_PACKAGE,
    Array,
    ElementType,
    OpRef,
    OutputDef,
    QuantParameters,
    Shape,
)
from qcompiler.qhpi.package import Registry, is_public
from qcompiler.runtime.program import Note

_MOST_SHARED_BYTES = 1024
"""Equal constants up to this size are one value."""


class Callback(Struct, frozen=True):
    """The package code that is running."""

    package: str
    stage: str
    may_build: bool


class Graph:
    """A partition. `ops` lists its package ops and copies in the order in which they are to run;
    constants and views hang off their operands."""

    def __init__(self, settings: Settings, registry: Registry, edges: dict[str, Any]) -> None:
        self.settings = settings
        self.registry = registry
        self.edges = edges
        """Which partition this is, and the source tensors of its inputs and outputs."""
        self.own_sources: tuple[int, ...] = ()
        """For the location and the attributes of the graph's own op."""
        self.inputs: list[Value] = []
        self.ops: list[Node] = []
        self.sink = Node(self, RETURN, (), ())
        self.notes: dict[Note, None] = {}
        self.callback: Callback | None = None
        self.sources: tuple[int, ...] = ()
        """The source nodes that new ops work for."""
        self.known_values: dict[object, Value] = {}
        self.errors: dict[int, str] = {}
        """The text of each error marker, by the number that its definition carries."""
        self.options = {
            **settings.options,
            "tcm_size": settings.machine.tcm_bytes,
            "tcm_size_for_tiling": settings.tiling_bytes,
        }

    def check_handle(self, builds: bool = False) -> Callback:
        if self.callback is None:
            raise PackageError("an op handle was used after the callback that received it ended")
        if builds and not self.callback.may_build:
            raise PackageError(f"{self.callback.stage} may inspect the graph, but not build on it")
        return self.callback

    def may_name(self, kind: str) -> bool:
        return is_public(kind) or self.check_handle().package == DEFAULT_PACKAGE

    def own(self, references: Sequence[OpRef]) -> list[Value]:
        self.check_handle(builds=True)
        values = []
        for reference in references:
            if not isinstance(reference, Value) or reference.op.graph is not self:
                raise PackageError(
                    "inputs must be tensors of this graph, such as op.inputs[0] or "
                    f"op.create(...).reference(), not {list(references)}"
                )
            values.append(reference)
        return values

    def plain(self, definitions: Sequence[OutputDef]) -> Sequence[OutputDef]:
        """A plugin's shapes may be lists, and its numbers NumPy's, which no blob can hold."""
        if self.check_handle().package == DEFAULT_PACKAGE:
            return definitions
        if not all(isinstance(definition, OutputDef) for definition in definitions):
            raise PackageError(f"results must be a list of OutputDef, not {definitions}")
        return [
            OutputDef(ElementType(kind), tuple(map(int, shape)), QuantParameters(int(z), float(s)))
            for kind, shape, (z, s) in definitions
        ]

    def note(self, sources: Sequence[int], stage: str, text: str) -> None:
        if sources:
            self.notes[Note(sources[0], stage, text)] = None

    def add_input(self, definition: OutputDef, name: str | None = None) -> Value:
        sources = Sources(name=name)
        self.inputs.append(Node(self, INPUT, (), [definition], sources=sources).results[0])
        return self.inputs[-1]

    def error(self, description: str) -> Value:
        number = len(self.errors) + 1
        self.errors[number] = description
        definition = OutputDef(ElementType.INVALID, (), QuantParameters(number))
        return Node(self, ERROR, (), [definition], description).results[0]

    def constant(self, array: Array, definition: OutputDef, sources: tuple[int, ...] = ()) -> Value:
        key = (definition, array.tobytes()) if array.nbytes <= _MOST_SHARED_BYTES else None
        if (value := self.known_values.get(key)) is None:
            if array.shape != definition.shape or array.dtype != definition.type.dtype:
                array = array.view(definition.type.dtype).reshape(definition.shape)
            value = Node(self, CONSTANT, (), [definition], array, sources).results[0]
            if key:
                self.known_values[key] = value
        return value

    def slice(self, value: Value, start: Shape, extent: Shape) -> Value:
        definition = value.definition.with_shape(extent)
        if value.op.kind != CONSTANT:
            return Node(self, SLICE, [value], [definition], start).results[0]
        # Every row of tiles asks for the same weights, and must find them already in TCM.
        key = (value, start, extent)
        if key not in self.known_values:
            box = tuple(map(slice, start, map(add, start, extent)))
            self.known_values[key] = self.constant(
                value.op.detail[box], definition, value.op.sources
            )
        return self.known_values[key]

    def nodes(self) -> list[Node]:
        """Return every node that the outputs need, producers first and `ops` in their order."""
        needed = set(walk([self.sink], set()))
        return list(walk([*filter(needed.__contains__, self.ops), self.sink], set()))

    def normalize(self) -> None:
        """Forget what the IR would not keep, so that the next pass need not go through it."""
        nodes = self.nodes()
        self.ops = [node for node in nodes if node.is_package_op]
        self.known_values = {}
        for value in (*self.inputs, *(node.results[0] for node in nodes if node.kind == CONSTANT)):
            value.regions = ()

    def link(self) -> list[Node]:
        """Work out every value's users, and return `nodes()`."""
        nodes = self.nodes()
        for node in nodes:
            for result in node.results:
                result.users = []
            for operand in node.operands:
                operand.users.append(node)
        return nodes
