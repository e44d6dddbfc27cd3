"""The `tfl` dialect as plain records, for support rules, lowerings, the manifest and the exporter.

A tensor keeps its index through any edit, and a new one takes the next that is free. Nodes are
numbered by position, as the exported file would have them.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import Rewriter

from qcompiler.dialects import tfl
from qcompiler.dialects.locations import fused, locate, node_location, nodes_of, parts_of
from qcompiler.dialects.tfl.ops import TflOp, definition, flat_ops, returned, type_of
from qcompiler.dialects.tfl.types import NamesAttr, TensorType, description_of
from qcompiler.errors import ModelError
from qcompiler.limits import MAX_TENSORS
from qcompiler.tflite.constants import dequantize_lazily
from qcompiler.tflite.digest import constants_digest, structure_digest
from qcompiler.tflite.options import NOT_INLINED
from qcompiler.tflite.records import Model, ModelSignature, Node, Subgraph, Tensor

_DECOMPOSITION = "decomposition_subgraph_index"


class View:
    """One subgraph's records. They are copies, apart from the constants' values."""

    subgraph: Subgraph
    """As a file has it."""
    opened: Subgraph
    """Inlined composites give way to their nodes, under their index. Inner tensors count down."""
    nodes: dict[Operation, Node]
    """The record of each op, in both of those."""

    def __init__(
        self,
        op: tfl.SubgraphOp,
        positions: Mapping[str, int],
        body: Block | None = None,
        *,
        folded: bool = True,
        numbers_new: bool = True,
    ) -> None:
        """`body` stands in for the subgraph's own. New tensors may count down as inner ones do."""
        self.op, self.nodes = op, {}
        self._positions, self._folded = positions, folded
        self._inner = itertools.count(-2, -1)
        self._tensors: dict[SSAValue, Tensor] = {}
        self.by_old_index: dict[int, Tensor] = {}
        block = body or op.block
        tensors = self._number(block, numbers_new)
        self.ops = source_order(block)
        opened = [node for at, own in enumerate(self.ops) for node in self._read(own, at)]
        title: Any = op.properties.get("title", op.properties["sym_name"])
        debug_index: Any = op.properties.get("debug_index")
        self.subgraph = Subgraph(
            positions[op.symbol],
            title.data,
            tensors,
            [self.nodes[own] for own in self.ops],
            [self._tensors[value] for value in block.args],
            [self.tensor(value) for value in returned(block)],
            debug_index.value.data if debug_index else -1,
        )
        self.opened = replace(self.subgraph, nodes=opened)

    def tensor(self, value: SSAValue) -> Tensor:
        if found := self._tensors.get(value) or self._tensors.get(definition(value)):
            return found
        raise ModelError(f"subgraph @{self.op.symbol} uses a value that it does not define")

    def write_types(self) -> None:
        """Give each value the type that its record now has."""
        for value, tensor in list(self._tensors.items()):
            if type_of(value).data != description_of(tensor):
                new = Rewriter.replace_value_with_new_type(value, TensorType.of_tensor(tensor))
                self._tensors[new] = self._tensors.pop(value)

    def write_numbers(self) -> None:
        """Note each node's number in its location, and each result's in its names."""
        for op, node in self.nodes.items():
            if nodes_of(op.location) != (node.index,):
                others = [part for part in parts_of(op.location) if not nodes_of(part)]
                label = op.results[0].name_hint if op.results else None
                op.location = fused([node_location(node.index, label or node.op.lower()), *others])
        for op in flat_ops(self.op.block):
            if isinstance(op, TflOp) and not isinstance(op, tfl.NoValueOp):
                names = tuple([(own.index, own.name) for own in map(self.tensor, op.results)])
                if op.names != names:
                    op.names = names
        self.op.properties["inputs"] = NamesAttr.of(self.subgraph.inputs)

    def _number(self, block: Block, numbers_new: bool) -> list[Tensor]:
        """The subgraph's edges have the first claim on an index. Erased tensors leave blanks."""
        ops = [
            op
            for op in flat_ops(block)
            if isinstance(op, TflOp) and not isinstance(op, tfl.NoValueOp)
        ]
        claims = [
            *zip(block.args, self.op.tensor_names("inputs"), strict=False),
            *zip(map(definition, returned(block)), self.op.tensor_names("outputs"), strict=False),
            *(pair for op in ops for pair in zip(op.results, op.names, strict=False)),
        ]
        taken: dict[int, Tensor] = {}
        names: dict[SSAValue, str] = {}
        for value, (index, name) in claims:
            if value not in self._tensors and 0 <= index < MAX_TENSORS:
                if index not in taken:
                    taken[index] = self._define(value, index, name)
                elif value.owner is block and taken[index].name == name:  # An input listed twice.
                    self._tensors[value] = taken[index]
            if index < 0:
                names.setdefault(value, name)
            if value in self._tensors:
                self.by_old_index.setdefault(index, self._tensors[value])
        tensors = [
            taken.get(at) or Tensor(at, "", "FLOAT32", ())
            for at in range(max(taken, default=-1) + 1)
        ]
        for value in (*block.args, *(result for op in ops for result in op.results)):
            if value not in self._tensors:
                index = len(tensors) if numbers_new else next(self._inner)
                name = names.get(value) or f"{value.name_hint or 'tensor'}_{abs(index)}"
                tensors += [self._define(value, index, name)][:numbers_new]
        return tensors

    def _define(self, value: SSAValue, index: int, name: str) -> Tensor:
        stored = (
            value.owner.properties.get("value") if isinstance(value.owner, tfl.ConstantOp) else None
        )
        tensor = self._tensors[value] = type_of(value).tensor(index, name, stored)
        return tensor

    def _read(self, op: tfl.NodeOp, index: int) -> Iterator[Node]:
        """Note an op's record, and yield the nodes that stand for it in `opened`."""
        inputs = op.inputs
        node = self.nodes[op] = Node(
            index,
            op.op,
            tuple([self.tensor(value) if value else None for value in inputs]),
            tuple([self._tensors[value] for value in op.results]),
            version=op.op_version,
            intermediates=tuple(map(self.tensor, op.operands[len(inputs) :])),
            mutating_inputs=op.mutating_inputs,
            debug_index=op.debug_index,
        )
        if isinstance(op, tfl.CustomOp):
            node.is_custom, node.custom_options = True, op.custom_options
        elif isinstance(op, tfl.OpaqueOp):
            node.raw_options = op.raw_options
        else:
            node.options = self._options(op)
        folded: Any = op.properties.get("folded") if self._folded else None
        for tensor, values in zip(node.outputs, folded or (), strict=False):
            tensor.data = TensorType.of_tensor(tensor).tensor(value=values).data
        if folded is not None and not len(folded):
            dequantize_lazily(node)
        if op.regions and not op.not_inlined:
            yield from self._open(op.regions[0].block, node)
        else:
            yield node

    def _options(self, op: tfl.NodeOp) -> dict[str, Any]:
        options = op.options
        for key, option in op.OPTIONS.items():
            # A live interpreter does not tell what a StableHLO op calls.
            if (option.is_optional or option.is_call) and not options[key]:
                del options[key]
            elif option.is_call:
                called = options[key]
                if isinstance(called, tuple):
                    options[key] = tuple(self._positions[symbol] for symbol in called)
                else:
                    options[key] = self._positions[called]
        return options | {NOT_INLINED: op.not_inlined} if op.not_inlined else options

    def _open(self, body: Block, composite: Node) -> Iterator[Node]:
        self._tensors.update(zip(body.args, composite.present_inputs, strict=True))
        self._tensors.update(zip(returned(body), composite.outputs, strict=True))
        for op in body.ops:
            if isinstance(op, TflOp) and not isinstance(op, tfl.NoValueOp):
                for value, (_, name) in zip(
                    op.results, op.names or itertools.repeat((0, "")), strict=False
                ):
                    if value not in self._tensors:
                        self._define(value, next(self._inner), name)
            if isinstance(op, tfl.NodeOp):
                yield from self._read(op, composite.index)


def subgraph_ops(module: ModuleOp) -> list[tfl.SubgraphOp]:
    return [op for op in module.ops if isinstance(op, tfl.SubgraphOp)]


def positions_of(module: ModuleOp) -> dict[str, int]:
    return {op.symbol: at for at, op in enumerate(subgraph_ops(module))}


def entry_ops(module: ModuleOp) -> list[tfl.SubgraphOp]:
    """Return the subgraphs that are compiled in their own right: the main one, and signatures'."""
    named = {op.text("subgraph") for op in module.ops if isinstance(op, tfl.SignatureOp)}
    return [op for at, op in enumerate(subgraph_ops(module)) if not at or op.symbol in named]


def entry_views(module: ModuleOp, **choices: Any) -> list[View]:
    positions = positions_of(module)
    return [View(op, positions, **choices) for op in entry_ops(module)]


def model_of(module: ModuleOp, views: Sequence[View] = ()) -> Model:
    """Return the whole model, which shares the records of any `views` that were already taken."""
    positions, ops = positions_of(module), subgraph_ops(module)
    if not ops:
        raise ModelError("the module has no tfl.subgraph: it is empty, or has been lowered")
    known = {view.op: view for view in views}
    every = [known.get(op) or View(op, positions, folded=False) for op in ops]
    model = Model([view.subgraph for view in every], _signatures(module, every, positions))
    _outline(model, every, positions)
    attributes: Mapping[str, Any] = module.attributes
    try:
        model.description = (
            attributes["tfl.description"].data if "tfl.description" in attributes else ""
        )
        for name, data in attributes.get("tfl.metadata", ()):
            model.metadata.append((name.data, data.data.values.reshape(-1).view(np.uint8)))
        if archive := attributes.get("tfl.archive"):
            model.archive = archive.data.values.tobytes()
        if alignment := attributes.get("tfl.offset_alignment"):
            model.offset_alignment = alignment.value.data
    except (AttributeError, TypeError, ValueError) as error:
        raise ModelError(f"the module's tfl attributes are invalid: {error}") from None
    model.states_ranks = "tfl.states_ranks" in attributes
    return model


def _signatures(
    module: ModuleOp, views: Sequence[View], positions: Mapping[str, int]
) -> list[ModelSignature]:
    signatures = []
    for op in (op for op in module.ops if isinstance(op, tfl.SignatureOp)):
        position = positions[op.text("subgraph")]
        tensors, sides = views[position].by_old_index, [op.indices("inputs"), op.indices("outputs")]
        for name in (name for side in sides for name in side if side[name] not in tensors):
            raise ModelError(f"signature {op.text('key')!r} has no tensor for its name {name!r}")
        inputs, outputs = ({name: tensors[at].index for name, at in s.items()} for s in sides)
        signatures.append(ModelSignature(op.text("key"), position, inputs, outputs))
    return signatures


def _outline(model: Model, views: list[View], positions: Mapping[str, int]) -> None:
    """Make a subgraph of each inlined body. Those that are still alike share one.

    The first takes the place of the subgraph that it came from, unless other nodes call that.
    """
    bodies: list[tuple[Node, View]] = []
    for view in (every := list(views)):
        for op in (op for op in view.ops if op.regions):
            callee = views[view.nodes[op].options[_DECOMPOSITION]].op
            every.append(View(callee, positions, op.regions[0].block, folded=False))
            bodies.append((view.nodes[op], every[-1]))
    copies = Counter(body.subgraph.index for _, body in bodies)
    free = set(copies) - {*model.entries}
    staying = [view for view in views if view.subgraph.index not in free] + every[len(views) :]
    for view in staying if free else ():
        calls = (view.nodes[op].called_subgraphs for op in view.ops if not op.regions)
        called = free.intersection(itertools.chain(*calls))
        free -= called
        staying += [views[at] for at in called]
    places: dict[object, int] = {}
    for node, body in reversed(bodies):  # The digest of a body covers where those within it went.
        own, origin = body.subgraph, body.subgraph.index
        key = origin, copies[origin] > 1 and (structure_digest(own), constants_digest(own))
        if key not in places:
            places[key] = own.index = origin if origin in free else len(model.subgraphs)
            model.subgraphs[own.index : own.index + 1] = [own]
            free.discard(origin)
        node.options = {**node.options, _DECOMPOSITION: places[key]}


def source_order(block: Block) -> list[tfl.NodeOp]:
    """Return a block's nodes in the order that they had before partitions gathered them."""
    ops = [op for op in flat_ops(block) if isinstance(op, tfl.NodeOp)]
    if not any(isinstance(op, tfl.PartitionOp) for op in block.ops):
        return ops
    keys: dict[Any, tuple[int, int]] = {}
    number = -1
    for position, op in enumerate(ops):
        number = (*nodes_of(op.location), number)[0]
        keys[op] = number, position
    edges: list[Any] = [(definition(value).owner, op) for op in ops for value in op.operands]
    edges = [edge for edge in edges if edge[0] in keys]
    if all(keys[producer] < keys[consumer] for producer, consumer in edges):
        return sorted(ops, key=keys.__getitem__)
    import networkx as nx  # A pass has rewired the nodes since.

    graph: Any = nx.DiGraph(edges)
    graph.add_nodes_from(ops)
    try:
        return list(nx.lexicographical_topological_sort(graph, keys.__getitem__))
    except nx.NetworkXUnfeasible:
        raise ModelError(f"{locate(nx.find_cycle(graph)[0][0])} depends on itself") from None
