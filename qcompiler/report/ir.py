"""The IR after each pass, as text that knows its source nodes."""

import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from qcompiler.dialects import qhpi, tfl
from qcompiler.dialects.locations import nodes_of
from qcompiler.errors import OptionError
from qcompiler.passes.dump import IRPrinter
from qcompiler.report.markup import frame
from qcompiler.report.page import ir_page

Nodes = int | Iterable[int]


class Line(NamedTuple):
    text: str
    nodes: tuple[int, ...]
    """The nodes that it works for, the primary one first."""
    subgraph: int | None = None


class Stage:
    """The IR after one pass. `str` gives its text."""

    def __init__(self, name: str, module: ModuleOp, lines: Callable[[], list[Line]]) -> None:
        self.name = name
        self.module = module
        """The whole xDSL module, even where the text is cut to some nodes."""
        self._read = lines

    def __repr__(self) -> str:
        return f"<IR after {self.name}>"

    def __str__(self) -> str:
        return "\n".join(line.text for line in self._lines)

    def _repr_html_(self) -> str:
        return _viewer([self])

    def only(self, nodes: Nodes) -> "Stage":
        """Keep the ops of one source node, or of several, with their buffers and constants."""
        kept = _node_set(nodes)
        return Stage(
            self.name,
            self.module,
            lambda: [line for line in self._lines if not kept.isdisjoint(line.nodes)],
        )

    @cached_property
    def _lines(self) -> list[Line]:
        return self._read()


class Difference:
    """Two stages, line against line. Value numbers and the order of lines are ignored."""

    def __init__(self, before: Stage, after: Stage) -> None:
        self._before, self._after = before, after

    def __repr__(self) -> str:
        return f"<IR from {self._before.name} to {self._after.name}>"

    def __str__(self) -> str:
        """Return the lines that went, each after a `-`, and those that came, after a `+`."""
        before, after = self._before._lines, self._after._lines
        gone = [f"-{line.text}" for line in _missing(before, after)]
        return "\n".join([*gone, *(f"+{line.text}" for line in _missing(after, before))])

    def _repr_html_(self) -> str:
        return _viewer([self._before, self._after], is_difference=True)


class IR(Mapping[str, Stage]):
    """The stages of a compile by name, in order."""

    def __init__(self, stages: Iterable[Stage]) -> None:
        self._stages = {stage.name: stage for stage in stages}

    def __getitem__(self, name: str) -> Stage:
        if name not in self._stages:
            raise _NoStageError(f"there is no stage {name!r}: choose from {', '.join(self)}")
        return self._stages[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._stages)

    def __len__(self) -> int:
        return len(self._stages)

    def __repr__(self) -> str:
        return f"<IR after {', '.join(self)}>"

    def _repr_html_(self) -> str:
        return _viewer(list(self.values()))

    def only(self, nodes: Nodes) -> "IR":
        """Cut every stage to one source node, or to several, such as `range(3, 6)`."""
        kept = _node_set(nodes)
        return IR(stage.only(kept) for stage in self.values())

    def diff(self, before: str, after: str) -> Difference:
        return Difference(self[before], self[after])


class _NoStageError(OptionError, KeyError):
    __str__ = OptionError.__str__


def stage_of(name: str, module: ModuleOp, subgraph: int = 0) -> Stage:
    """Keep a module that the next pass will change. It is printed only if someone looks."""
    copy = module.clone()

    def lines() -> list[Line]:
        return [own if own.subgraph == subgraph else Line(own.text, ()) for own in lines_of(copy)]

    return Stage(name, copy, lines)


def lines_of(module: ModuleOp) -> list[Line]:
    printer = _LinePrinter(stream=(text := io.StringIO()))
    printer.print_op(module)
    sources, subgraphs = _sources(module), _subgraphs(module)
    ops = {position: op for op, position in printer.positions}
    lines, position, subgraph = [], 0, None
    for line in text.getvalue().split("\n"):
        op = ops.get(position + len(line) - len(line.lstrip(" ")), module)
        if op.parent_op() is module or not line.startswith(" "):
            subgraph = subgraphs.get(op)
        lines.append(Line(line, sources.get(op, ()), subgraph))
        position += len(line) + 1
    return lines


def packed(stages: Mapping[str, Sequence[Line]]) -> dict[str, Any]:
    """Return stages for the viewer. One that repeats the last is given as null."""
    listed = list(stages.values())
    lines = [None if n and own == listed[n - 1] else own for n, own in enumerate(listed)]
    return {"names": list(stages), "lines": lines}


class _LinePrinter(IRPrinter):
    @cached_property
    def positions(self) -> list[tuple[Operation, int]]:
        return []

    def print_op(self, op: Operation) -> None:
        assert self.stream
        self.positions.append((op, self.stream.tell()))
        super().print_op(op)


def _sources(module: ModuleOp) -> dict[Operation, tuple[int, ...]]:
    """An op that names no nodes, such as a constant or a buffer, has those of its users."""
    found: dict[Operation, tuple[int, ...]] = {}
    for outer in module.ops:
        inherited: dict[object, dict[int, None]] = {}
        for op in reversed(list(outer.walk())[1:]):
            found[op] = _own_nodes(op) or tuple(reversed(inherited.get(op, {})))
            for operand in op.operands:
                inherited.setdefault(operand.owner, {}).update(dict.fromkeys(found[op][::-1]))
    return found


def _subgraphs(module: ModuleOp) -> dict[Operation, int]:
    whole = (op for op in module.ops if isinstance(op, tfl.SubgraphOp))
    found: dict[Operation, int] = {op: index for index, op in enumerate(whole)}
    found |= {op: op.subgraph.value.data for op in module.ops if isinstance(op, qhpi.PartitionOp)}
    return found


def _own_nodes(op: Operation) -> tuple[int, ...]:
    return (op.node.value.data,) if isinstance(op, qhpi.NoteOp) else nodes_of(op.location)


def _missing(lines: list[Line], others: list[Line]) -> Iterator[Line]:
    """Counting is linear, where a sequence match of 20,000 similar lines takes minutes."""
    left = Counter(_unnumbered(line) for line in others)
    for line in lines:
        left[key := _unnumbered(line)] -= 1
        if left[key] < 0:
            yield line


def _unnumbered(line: Line) -> tuple[str, tuple[int, ...]]:
    return re.sub(r"%[\w.$-]+", "%", line.text), line.nodes[:1]


def _node_set(nodes: Nodes) -> set[int]:
    listed: list[Any] = list(nodes) if isinstance(nodes, Iterable) else [nodes]
    if not all(isinstance(node, Integral) for node in listed):
        raise OptionError(f"nodes is {nodes!r}: give a node's index, or several")
    return set(map(int, listed))


def _viewer(stages: list[Stage], is_difference: bool = False) -> str:
    names = [stage.name for stage in stages]
    if is_difference and names[0] == names[1]:
        names[0] += " "
    data = packed({name: stage._lines for name, stage in zip(names, stages, strict=True)})
    return frame(ir_page(data | {"difference": is_difference}), 480)
