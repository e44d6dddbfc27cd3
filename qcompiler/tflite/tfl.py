"""Records to the `tfl` dialect, and back."""

from dataclasses import dataclass
from typing import IO, Any, cast

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, NameLoc, NoneAttr, StringAttr
from xdsl.ir import Block, SSAValue
from xdsl.utils.frontend import Frontend

from qcompiler.dialects import tfl
from qcompiler.dialects.literals import Constant
from qcompiler.tflite.reader import read_model
from qcompiler.tflite.records import DTYPES, Model, Node, Quantization, Subgraph, Tensor


@dataclass(frozen=True)
class TfliteFrontend(Frontend):
    name = "tflite"

    def parse(self, ctx: Context, input: IO[bytes], input_name: str) -> ModuleOp:
        return import_model(read_model(input.read()))


def import_model(model: Model) -> ModuleOp:
    """Return a model as IR. Its main subgraph and those of its signatures are the entries."""
    entries = {model.subgraphs[0].index} | {signature.subgraph for signature in model.signatures}
    return ModuleOp([subgraph_op(graph, graph.index in entries) for graph in model.subgraphs])


def subgraph_op(subgraph: Subgraph, is_entry: bool) -> tfl.SubgraphOp:
    block = Block(arg_types=[_type(tensor) for tensor in subgraph.inputs])
    values: dict[Tensor, SSAValue] = dict(zip(subgraph.inputs, block.args, strict=True))

    def value(tensor: Tensor) -> SSAValue:
        if tensor not in values:
            op = tfl.TensorOp.of(
                types=[_type(tensor)],
                index=tensor.index,
                title=tensor.name,
                data=None if tensor.data is None else Constant(tensor.data),
                is_variable=tensor.is_variable or None,
            )
            block.add_op(op)
            values[tensor] = op.result
        return values[tensor]

    for node in subgraph.nodes:
        op = _node_op(node, [value(tensor) for tensor in node.present_inputs])
        block.add_op(op)
        values.update(zip(node.outputs, op.results, strict=True))
    block.add_op(tfl.ReturnOp.of([value(tensor) for tensor in subgraph.outputs]))
    return tfl.SubgraphOp.of(
        body=block,
        index=subgraph.index,
        title=subgraph.name,
        tensors=tuple((tensor.index, tensor.name) for tensor in subgraph.inputs),
        is_entry=is_entry or None,
    )


def _node_op(node: Node, operands: list[SSAValue]) -> tfl.NodeOp:
    folded = tuple(Constant(t.data) for t in node.outputs if t.data is not None)
    label = f"{node.index}:{node.outputs[0].name if node.outputs else ''}"
    custom_options = np.frombuffer(node.custom_options, np.uint8)
    return tfl.NodeOp.of(
        operands,
        [_type(tensor) for tensor in node.outputs],
        location=NameLoc(StringAttr(label), NoneAttr()),
        index=node.index,
        op=node.op,
        options=node.options or None,
        custom_options=Constant(custom_options) if node.is_custom else None,
        absent=tuple(at for at, tensor in enumerate(node.inputs) if tensor is None) or None,
        tensors=tuple((tensor.index, tensor.name) for tensor in node.outputs),
        folded=folded or None,
    )


def _type(tensor: Tensor) -> tfl.TensorType:
    quantization: Any = ()
    if (source := tensor.quantization) and source.per_channel:
        quantization = (Constant(source.scales), Constant(source.zero_points), source.axis)
    elif source:
        quantization = (tensor.scale, tensor.zero_point)
    spec = tfl.TensorSpec(tensor.type, tensor.shape, quantization, tensor.is_dynamic)
    return tfl.TensorType(spec)


def read_subgraph(op: tfl.SubgraphOp) -> Subgraph:
    """Return fresh records, with a node for each `tfl.op`. `tensors` has only those in use."""
    tensors: dict[SSAValue, Tensor] = {}

    def define(value: SSAValue, index: int, name: str, data: Constant | None = None) -> Tensor:
        element, shape, quantization, is_dynamic = cast(tfl.TensorType, value.type).data
        array = None if data is None else data.array(DTYPES.get(element, np.dtype("u1")), shape)
        tensors[value] = Tensor(
            index, name, element, shape, _quantization(quantization), array, is_dynamic=is_dynamic
        )
        return tensors[value]

    block = op.body.block
    inputs = [define(arg, *name) for arg, name in zip(block.args, op.field("tensors"), strict=True)]
    nodes, outputs = [], []
    for inner in block.ops:
        operands: list[Tensor | None] = [tensors[value] for value in inner.operands]
        if isinstance(inner, tfl.TensorOp):
            tensor = define(inner.result, *map(inner.field, ("index", "title", "data")))
            tensor.is_variable = inner.field("is_variable", False)
        elif isinstance(inner, tfl.NodeOp):
            for position in inner.field("absent", ()):
                operands.insert(position, None)
            folded = inner.field("folded") or [None] * len(inner.results)
            described = zip(inner.results, inner.field("tensors"), folded, strict=True)
            custom = inner.field("custom_options")
            nodes.append(
                Node(
                    inner.field("index"),
                    inner.field("op"),
                    tuple(operands),
                    tuple(define(value, at, name, data) for value, (at, name), data in described),
                    inner.field("options", {}),
                    is_custom=custom is not None,
                    custom_options=b"" if custom is None else bytes(custom.values),
                )
            )
        else:
            outputs = [tensors[value] for value in inner.operands]
    return Subgraph(
        op.field("index"), op.field("title"), [*tensors.values()], nodes, inputs, outputs
    )


def subgraph_ops(module: ModuleOp) -> list[tfl.SubgraphOp]:
    return [op for op in module.ops if isinstance(op, tfl.SubgraphOp)]


def node_ops(subgraph: tfl.SubgraphOp) -> list[tfl.NodeOp]:
    return [op for op in subgraph.body.block.ops if isinstance(op, tfl.NodeOp)]


def _quantization(stored: tuple[Any, ...]) -> Quantization | None:
    match stored:
        case (Constant() as scales, Constant() as zero_points, axis):
            return Quantization(_tuple(scales.values), _tuple(zero_points.values), axis)
        case (scale, zero_point):
            return Quantization((scale,), (zero_point,))
    return None


def _tuple(values: Any) -> tuple[Any, ...]:
    return tuple(values.tolist()) if isinstance(values, np.ndarray) else values
