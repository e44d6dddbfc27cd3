"""The `.tflite` file that is left for LiteRT once the NPU has taken its partitions."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qcompiler.errors import ModelError
from qcompiler.tflite.reader import ModelSource, map_model
from qcompiler.tflite.records import Model, Subgraph
from qcompiler.tflite.schema import FILE_IDENTIFIER

_BUFFER_ALIGNMENT = 16


class Partition(NamedTuple):
    """Nodes to replace with one custom op called `name`, which has these tensors as operands."""

    name: str
    nodes: Sequence[int]
    inputs: Sequence[int]
    outputs: Sequence[int]


def write_remainder(
    source: ModelSource, model: Model, steps: Mapping[int, Sequence[Partition | int]]
) -> bytes:
    """Return `source` with the given subgraphs reduced to their steps, and no unused weights.

    A step is a partition or the index of a node that stays; nodes in no step are dropped.
    Tensor indices and signatures are unchanged. Shapes and inputs are those of `model`, the
    records of `source`, so that new input shapes carry over.
    """
    data = map_model(source)
    try:
        file = schema.ModelT.InitFromPackedBuf(data, 0)
    except Exception as error:  # The generated classes trust the parts that the reader skips.
        raise ModelError(f"the model has a damaged table: {error}") from error
    for subgraph, graph in zip(model.subgraphs, file.subgraphs, strict=True):
        graph.tensors, graph.operators = graph.tensors or [], graph.operators or []
        if subgraph.index in steps:
            graph.operators = [
                _custom_node(file, step) if isinstance(step, Partition) else graph.operators[step]
                for step in steps[subgraph.index]
            ]
        graph.inputs = [tensor.index for tensor in subgraph.inputs]
        _update_tensors(graph, subgraph)
        _strip_unused_tensors(graph)
    _keep_used_operator_codes(file)
    _keep_used_buffers(file, data)
    # Metadata is of no use to a run, and may speak of nodes by their old positions.
    file.metadata = file.metadataBuffer = None
    builder = flatbuffers.Builder()
    builder.Finish(file.Pack(builder), FILE_IDENTIFIER)
    return bytes(builder.Output())


def _custom_node(file: Any, partition: Partition) -> Any:
    code, node = schema.OperatorCodeT(), schema.OperatorT()
    code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.CUSTOM
    code.customCode = partition.name
    file.operatorCodes = [*(file.operatorCodes or ()), code]
    node.opcodeIndex = len(file.operatorCodes) - 1
    node.inputs, node.outputs = list(partition.inputs), list(partition.outputs)
    return node


def _update_tensors(graph: Any, subgraph: Subgraph) -> None:
    for tensor, record in zip(graph.tensors, subgraph.tensors, strict=True):
        tensor.shape, tensor.shapeSignature = record.shape, record.shape_signature
        if tensor.quantization and tensor.quantization.details is None:
            axis = record.quantization.axis if record.quantization else 0
            tensor.quantization.quantizedDimension = axis


def _strip_unused_tensors(graph: Any) -> None:
    used = set(_used_tensors(graph))
    for index, tensor in enumerate(graph.tensors):
        if index not in used:
            tensor.buffer = 0
            tensor.quantization = tensor.sparsity = None


def _used_tensors(graph: Any) -> Iterator[int]:
    lists = [graph.inputs, graph.outputs]
    for node in graph.operators:
        lists += [node.inputs, node.outputs, node.intermediates]
    for indices in lists:
        yield from () if indices is None else map(int, indices)
    # Blockwise quantization keeps its parameters in tensors of their own.
    for tensor in graph.tensors:
        details = tensor.quantization and tensor.quantization.details
        yield from (getattr(details, field, -1) for field in ("scales", "zeroPoints"))


def _keep_used_operator_codes(file: Any) -> None:
    positions: dict[int, int] = {}
    for graph in file.subgraphs:
        for node in graph.operators:
            node.opcodeIndex = positions.setdefault(node.opcodeIndex, len(positions))
    file.operatorCodes = [file.operatorCodes[index] for index in positions]


def _keep_used_buffers(file: Any, data: memoryview) -> None:
    """Drop the other buffers, and bring in what was stored after the flatbuffer."""
    positions = {0: 0}
    for graph in file.subgraphs:
        for tensor in graph.tensors:
            tensor.buffer = positions.setdefault(tensor.buffer, len(positions))
        for node in graph.operators:
            if (start := node.largeCustomOptionsOffset) > 1 and node.customOptions is None:
                stored = data[start : start + node.largeCustomOptionsSize]
                node.customOptions = np.frombuffer(stored, np.uint8)
            node.largeCustomOptionsOffset = node.largeCustomOptionsSize = 0
    used = [file.buffers[index] for index in positions if index]
    file.buffers = [_AlignedBuffer(None)] + [
        _AlignedBuffer(data[old.offset : old.offset + old.size] if old.offset > 1 else old.data)
        for old in used
    ]


class _AlignedBuffer(NamedTuple):
    """Stands in for the schema's `BufferT`, which does not align its data."""

    data: Any

    def Pack(self, builder: Any) -> Any:
        buffer = schema.BufferT()
        if self.data is not None and len(self.data):
            builder.Prep(_BUFFER_ALIGNMENT, len(self.data))
            buffer.data = np.frombuffer(self.data, np.uint8)
        return buffer.Pack(builder)
