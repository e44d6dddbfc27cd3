"""Nodes and their values, which are also the `Op` and `OpRef` that packages see."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from qcompiler.dialects.attributes import Box as Box
from qcompiler.errors import PackageError
from qcompiler.qhpi import (
    DEFAULT_PACKAGE,
    MAX_RANK,
    AnyLayout,
    Array,
    ElementType,
    Layout,
    Machine,
    MemLoc,
    OpInfo,
    OpRef,
    OutputDef,
    Shape,
    fill_rank,
)

if TYPE_CHECKING:
    from qcompiler.passes.qhpi.graph.model import Graph

# The compiler's own kinds of node. Every other kind is a package's `package::Op`.
INPUT, RETURN = "$Input", "$Output"
CONSTANT, SHAPE, ERROR = "$Const", "$Shape", "$Error"
SLICE, CONCAT, MULTI_OUTPUT = "$Slice", "$Concat", "$MultiOutput"
VIEW, COPY = "$View", "$Copy"

_NAMED = (CONSTANT, SHAPE, ERROR, RETURN)
_MOST_DIMENSIONS = 6

Form = tuple[ElementType, int, bool, bool]
"""All that signatures ask of a tensor: its type and rank, whether a scalar, whether a constant."""


class Value:
    """One result of a node."""

    __slots__ = (
        *("definition", "form", "is_constant", "layout", "memory", "op"),
        *("output_number", "quant", "regions", "shape", "type", "users"),
    )

    def __init__(self, op: "Node", output_number: int, definition: OutputDef) -> None:
        self.op = op
        self.output_number = output_number
        self.definition = definition
        self.type, self.shape, self.quant = definition
        self.is_constant = op.kind == CONSTANT
        self.form: Form = self.type, len(self.shape), math.prod(self.shape) == 1, self.is_constant
        self.layout: AnyLayout = Layout.ANY
        self.memory = MemLoc.DDR_OR_TCM
        self.regions: tuple[tuple[Any, ...], ...] = ()
        """The source tensors that this is a part of, each as the fields of a `Region`."""
        self.users: list[Node] = []
        """Once for each use, from when `Graph.link` is called."""

    def __repr__(self) -> str:
        return f"<{self.type.name}{list(self.shape)} from {self.op.kind}>"

    @property
    def consumers(self) -> Sequence["Node"]:
        self.op.graph.check_handle()
        return tuple(dict.fromkeys(self.users))

    @property
    def data(self) -> Array:
        if not self.is_constant:
            raise PackageError(f"{self} is not a constant")
        array: Array = self.op.detail
        return array

    @property
    def parameter(self) -> tuple[int, ...]:
        return tuple(self.data.ravel().tolist())

    def slice(self, start: Shape, extent: Shape) -> "Value":
        graph = self.op.graph
        graph.check_handle(builds=True)
        start, extent = tuple(map(int, start)), tuple(map(int, extent))
        if self.op.kind == ERROR or (extent == self.shape and start == (0,) * len(extent)):
            return self
        if len(start) == len(extent) == len(self.shape):
            for at, length, size in zip(start, extent, self.shape, strict=True):
                if at < 0 or length < 1 or at + length > size:
                    break
            else:
                return graph.slice(self, start, extent)
        return graph.error(f"the slice {extent} at {start} does not fit in {self.shape}")


class Node:
    """An op. `detail` is a constant's array, a slice's start, a concatenation's axis, an error's
    description, or the boxes of a view or a copy."""

    __slots__ = (
        *("detail", "graph", "is_package_op", "kernel", "kind"),
        *("operands", "prefers", "results", "sources"),
    )

    def __init__(
        self,
        graph: "Graph",
        kind: str,
        operands: Sequence[Value],
        definitions: Iterable[OutputDef],
        detail: Any = None,
        sources: tuple[int, ...] = (),
    ) -> None:
        self.graph = graph
        self.kind = kind
        self.is_package_op = kind[0] != "$"
        self.operands = list(operands)
        self.results = [Value(self, at, own) for at, own in enumerate(definitions)]
        self.detail = detail
        self.sources = sources
        self.prefers: int | None = None
        self.kernel: int | None = None

    def __repr__(self) -> str:
        return f"<{self.kind} for nodes {list(self.sources)}>"

    @property
    def is_plugin_op(self) -> bool:
        return self.is_package_op and not self.kind.startswith(f"{DEFAULT_PACKAGE}::")

    @property
    def info(self) -> OpInfo:
        return self.graph.registry.ops[self.kind]

    # What follows is the `Op` protocol.

    @property
    def name(self) -> str:
        is_visible = self.graph.may_name(self.kind) if self.is_package_op else self.kind in _NAMED
        return self.kind if is_visible else "<internal>"

    @property
    def inputs(self) -> Sequence[Value]:
        self.graph.check_handle()
        return tuple(self.operands)

    @property
    def input_names(self) -> Sequence[str]:
        names = self.info.input_names if self.is_package_op else None
        return names.of(len(self.operands)) if names else ()

    def input(self, name: str) -> Value | None:
        names = self.input_names
        return self.inputs[names.index(name)] if name in names else None

    @property
    def outputs(self) -> Sequence[OutputDef]:
        self.graph.check_handle()
        return () if self.kind == ERROR else [result.definition for result in self.results]

    @property
    def is_constant(self) -> bool:
        return self.kind == CONSTANT

    @property
    def constant_data(self) -> Array | None:
        return self.detail if self.kind == CONSTANT else None

    @property
    def is_error(self) -> bool:
        return self.kind == ERROR

    @property
    def error_description(self) -> str | None:
        return self.detail if self.kind == ERROR else None

    @property
    def num_uses(self) -> int:
        self.graph.check_handle()
        return self.consumer_count

    @property
    def consumer_count(self) -> int:
        return len({user for result in self.results for user in result.users})

    @property
    def machine(self) -> Machine:
        return self.graph.settings.machine

    def output_error_description(self, definition: OutputDef) -> str | None:
        self.graph.check_handle()
        return self.graph.errors.get(definition.quant.zero_offset) if definition.is_error else None

    def producer_for(self, name: str) -> bool:
        self.graph.check_handle()
        return any(user.name == name for result in self.results for user in result.users)

    def option_int(self, name: str) -> int | None:
        self.graph.check_handle()
        return self.graph.options.get(name)

    def reference(self, output_number: int = 0) -> Value:
        self.graph.check_handle()
        if self.kind == ERROR:
            return self.results[0]
        values = self.operands if self.kind == MULTI_OUTPUT else self.results
        if 0 <= output_number < len(values):
            return values[output_number]
        return self.graph.error(f"{self.kind} has no result {output_number}")

    def create(self, name: str, inputs: Sequence[OpRef], outputs: Sequence[OutputDef]) -> "Node":
        graph = self.graph
        operands = graph.own(inputs)
        for operand in operands:
            if operand.op.kind == ERROR:
                return operand.op
        name = name if "::" in name else f"{DEFAULT_PACKAGE}::{name}"
        if name not in graph.registry.ops or not graph.may_name(name):
            return graph.error(f"no package offers an op called {name!r}").op
        names = graph.registry.ops[name].input_names
        if names and (objection := names.objection(len(operands))):
            return graph.error(f"{name} {objection}").op
        outputs = graph.plain(outputs)
        if not outputs or not all(map(_is_storable, outputs)):
            causes = filter(None, map(self.output_error_description, outputs))
            return graph.error(next(causes, f"{name} cannot have the results {list(outputs)}")).op
        sources = self.sources if self.is_package_op and self.sources else graph.sources
        return Node(graph, name, operands, outputs, sources=sources)

    def create_constant(
        self, data: ArrayLike | bytes, definition: OutputDef | None = None
    ) -> Value:
        self.graph.check_handle(builds=True)
        array = np.frombuffer(data, np.uint8) if isinstance(data, bytes) else np.asarray(data)
        if definition:
            (definition,) = self.graph.plain([definition])
            if isinstance(data, bytes) and len(data) == definition.nbytes > 0:
                array = array.view(definition.type.dtype)
        definition = definition or OutputDef(ElementType.of(array.dtype), fill_rank(array.shape))
        if not definition.type.size:
            cause = self.output_error_description(definition)
            return self.graph.error(cause or f"a constant cannot have the type {array.dtype}")
        if array.size != definition.size or array.itemsize != definition.type.size:
            problem = f"{array.size} values of {array.dtype} cannot make the constant {definition}"
            return self.graph.error(problem)
        if array.flags.writeable:
            array = array.copy(order="K")
            array.flags.writeable = False
        return self.graph.constant(array, definition)

    def create_parameter(self, *values: int) -> Value:
        self.graph.check_handle(builds=True)
        known = self.graph.known_values
        if values not in known:
            known[values] = self.create_constant(np.array(values, np.int32))
        return known[values]

    def create_shape(self, shape: Shape) -> Value:
        self.graph.check_handle(builds=True)
        definition = OutputDef(ElementType.UNKNOWN, tuple(map(int, shape)))
        if len(shape) > MAX_RANK or min(shape, default=0) < 0:
            return self.graph.error(f"{tuple(shape)} is no shape")
        return Node(self.graph, SHAPE, (), [definition]).results[0]

    def create_multi_output(self, inputs: Sequence[OpRef]) -> "Node":
        values = self.graph.own(inputs) or [self.graph.error("a multi-output op needs an input")]
        errors = (value.op for value in values if value.op.kind == ERROR)
        definitions = [value.definition for value in values]
        return next(errors, None) or Node(self.graph, MULTI_OUTPUT, values, definitions)

    def create_error(self, description: str) -> "Node":
        self.graph.check_handle(builds=True)
        return self.graph.error(description).op

    def concat(self, axis: int, inputs: Sequence[OpRef]) -> Value:
        parts = self.graph.own(inputs)
        for part in parts:
            if part.op.kind == ERROR:
                return part
        kinds = {(p.type, p.quant, p.shape[:axis], p.shape[axis + 1 :]) for p in parts}
        if len(kinds) != 1 or not all(0 <= axis < len(part.shape) for part in parts):
            described = [part.definition for part in parts]
            return self.graph.error(f"cannot concatenate {described} along axis {axis}")
        if len(parts) == 1:
            return parts[0]
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        definition = parts[0].definition.with_shape(tuple(shape))
        return Node(self.graph, CONCAT, parts, [definition], axis).results[0]

    def note(self, text: str) -> None:
        self.graph.note(self.graph.sources, self.graph.check_handle().stage, str(text))


def _is_storable(definition: OutputDef) -> bool:
    element, shape, _ = definition
    return element.size > 0 and len(shape) <= _MOST_DIMENSIONS and (not shape or min(shape) > 0)


def walk(roots: Iterable[Node], seen: set[Node]) -> Iterator[Node]:
    """Yield what `roots` need and `seen` lacks, producers first, adding each to `seen`."""
    for root in roots:
        if root in seen:
            continue
        seen.add(root)
        stack = [(root, iter(root.operands))]
        while stack:
            for operand in stack[-1][1]:
                if (producer := operand.op) not in seen:
                    seen.add(producer)
                    if producer.operands:
                        stack.append((producer, iter(producer.operands)))
                        break
                    yield producer
            else:
                yield stack.pop()[0]


class Origins(dict[Value, tuple[Value, ...]]):
    """For each value, the inputs and results of ops that lie under its slices and joins."""

    def __missing__(self, value: Value) -> tuple[Value, ...]:
        pending = [value]
        while pending:
            top = pending[-1]
            if top.op.kind not in (SLICE, CONCAT):
                self[pending.pop()] = () if top.op.kind in (CONSTANT, SHAPE) else (top,)
            elif unknown := [part for part in top.op.operands if part not in self]:
                pending += unknown
            else:
                under = (origin for part in top.op.operands for origin in self[part])
                self[pending.pop()] = tuple(dict.fromkeys(under))
        return self[value]
