"""A model's records to the `tfl` dialect. Constants stay where they lie."""

import re
from collections.abc import Sequence

import numpy as np
from xdsl.dialects.builtin import ArrayAttr, IntegerAttr, ModuleOp, StringAttr, UnitAttr, i32
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from qcompiler.dialects import tfl
from qcompiler.dialects.constants import Constant, ConstantAttr
from qcompiler.dialects.locations import node_location, value_name
from qcompiler.dialects.tfl.types import NamesAttr, TensorType, value_of
from qcompiler.tflite.records import Model, Node, Subgraph, Tensor, names_subgraphs
from qcompiler.tflite.schema import UNKNOWN_OPERATOR


def module_of(model: Model, name: str = "model") -> ModuleOp:
    """`name` is what summaries call the model."""
    symbols = symbols_of(model.subgraphs)
    ops: list[Operation] = [_subgraph_op(subgraph, symbols) for subgraph in model.subgraphs]
    ops += [
        tfl.SignatureOp(own.key, symbols[own.subgraph], inputs=own.inputs, outputs=own.outputs)
        for own in model.signatures
    ]
    metadata = [ArrayAttr([StringAttr(key), _bytes(data)]) for key, data in model.metadata]
    attributes = {
        "tfl.name": StringAttr(name),
        "tfl.description": model.description and StringAttr(model.description),
        "tfl.metadata": metadata and ArrayAttr(metadata),
        "tfl.archive": model.archive and _bytes(model.archive),
        "tfl.offset_alignment": model.offset_alignment and IntegerAttr(model.offset_alignment, i32),
        "tfl.states_ranks": model.states_ranks and UnitAttr(),
    }
    return ModuleOp(ops, {k: v for k, v in attributes.items() if isinstance(v, Attribute)})


def _bytes(data: bytes | np.ndarray) -> ConstantAttr:
    return ConstantAttr(Constant(np.frombuffer(data, np.uint8)))


def symbols_of(subgraphs: Sequence[Subgraph]) -> list[str]:
    """A file's names for its subgraphs may be empty or repeated."""
    symbols: dict[str, None] = {}
    for subgraph in subgraphs:
        is_plain = re.fullmatch(r"[A-Za-z_][\w.]*", subgraph.name, re.ASCII)
        symbol = subgraph.name if is_plain else "subgraph" if subgraph.index else "main"
        while symbol in symbols:
            symbol += f"_{subgraph.index}"
        symbols[symbol] = None
    return list(symbols)


def _subgraph_op(subgraph: Subgraph, symbols: Sequence[str]) -> tfl.SubgraphOp:
    block = Block(arg_types=map(TensorType.of_tensor, subgraph.inputs))
    values: dict[Tensor | None, SSAValue] = {}

    def define(tensors: Sequence[Tensor], results: Sequence[SSAValue]) -> None:
        for tensor, result in zip(tensors, results, strict=True):
            values[tensor], result.name_hint = result, value_name(tensor.name)

    def value(tensor: Tensor | None) -> SSAValue:
        if tensor not in values:
            block.add_op(op := data_op(tensor) if tensor else tfl.NoValueOp())
            values[tensor] = op.results[0]
        return values[tensor]

    define(subgraph.inputs, block.args)
    for node in subgraph.nodes:
        operands = [value(tensor) for tensor in (*node.inputs, *node.intermediates)]
        block.add_op(op := _node_op(node, operands, symbols))
        define(node.outputs, op.results)
    for tensor in subgraph.tensors:  # Some are there for no node, as the scales of blocks are.
        value(tensor)
    block.add_op(tfl.ReturnOp(operands=[value(tensor) for tensor in subgraph.outputs]))
    symbol = symbols[subgraph.index]
    properties: dict[str, Attribute] = {"sym_name": StringAttr(symbol)}
    if subgraph.name != symbol:
        properties["title"] = StringAttr(subgraph.name)
    if subgraph.debug_index >= 0:
        properties["debug_index"] = IntegerAttr(subgraph.debug_index, i32)
    properties |= {
        "inputs": NamesAttr.of(subgraph.inputs),
        "outputs": NamesAttr.of(subgraph.outputs),
    }
    return tfl.SubgraphOp(properties=properties, regions=[Region(block)])


def data_op(tensor: Tensor) -> Operation:
    """Return the op of a tensor that no node computes."""
    kind = tfl.ConstantOp if tensor.is_constant else tfl.EmptyOp
    properties = {"value": value_of(tensor)} if tensor.is_constant else {}
    op = kind(result_types=[TensorType.of_tensor(tensor)], properties=properties)
    if tensor.index >= 0 or tensor.name:
        op.names = [(tensor.index, tensor.name)]
    op.results[0].name_hint = value_name(tensor.name)
    return op


def _node_op(node: Node, operands: Sequence[SSAValue], symbols: Sequence[str]) -> tfl.NodeOp:
    label = value_name(node.outputs[0].name) if node.outputs else None
    fields = {
        "result": [TensorType.of_tensor(tensor) for tensor in node.outputs],
        "location": node_location(node.index, label or node.op.lower()[:40]),
        "op_version": node.version,
        "intermediates": len(node.intermediates),
        "mutating_inputs": node.mutating_inputs,
        "debug_index": node.debug_index,
        **node.options,
    }
    for key in filter(names_subgraphs, node.options):
        called = fields[key]
        fields[key] = (
            [symbols[at] for at in called] if isinstance(called, tuple) else symbols[called]
        )
    if node.is_custom:
        op: tfl.NodeOp = tfl.CustomOp(
            node.op, *operands, custom_options=node.custom_options, **fields
        )
    elif node.op.startswith(UNKNOWN_OPERATOR):
        raw = node.raw_options._asdict() if node.raw_options else {}
        op = tfl.OpaqueOp(node.op, *operands, **raw, **fields)
    else:
        op = tfl.op_class(node.op)(*operands, **fields)
    op.properties["names"] = NamesAttr.of(node.outputs)
    return op
