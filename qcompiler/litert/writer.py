"""Records to a `.tflite` file. It suits only ops whose options `importer/options.py` declares."""

from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qcompiler.tflite.options import OPTIONS, Enum, read_options
from qcompiler.tflite.records import Model, Node, Tensor
from qcompiler.tflite.schema import FILE_IDENTIFIER, OPERATORS, TENSOR_TYPES

_SCHEMA_VERSION = 3
_LOWEST_VERSIONS = {"BROADCAST_TO": 2}


def write_model(model: Model) -> bytes:
    """Tensors keep their indices. Those that a subgraph does not use are left blank."""
    file = schema.ModelT()
    file.version, file.buffers, file.subgraphs = _SCHEMA_VERSION, [schema.BufferT()], []
    codes: dict[tuple[str, bool], int] = {}
    for subgraph in model.subgraphs:
        graph = schema.SubGraphT()
        used = {*subgraph.inputs, *subgraph.outputs}
        used.update(t for node in subgraph.nodes for t in (*node.present_inputs, *node.outputs))
        graph.tensors = [
            _tensor(tensor, file) if tensor in used else schema.TensorT()
            for tensor in subgraph.tensors
        ]
        graph.inputs = [tensor.index for tensor in subgraph.inputs]
        graph.outputs = [tensor.index for tensor in subgraph.outputs]
        graph.operators = [
            _operator(node, codes.setdefault((node.op, node.is_custom), len(codes)))
            for node in subgraph.nodes
        ]
        file.subgraphs.append(graph)
    file.operatorCodes = [_operator_code(*code) for code in codes]
    builder = flatbuffers.Builder()
    builder.Finish(file.Pack(builder), FILE_IDENTIFIER)
    return bytes(builder.Output())


def _tensor(record: Tensor, file: Any) -> Any:
    tensor = schema.TensorT()
    tensor.name, tensor.shape = record.name, list(record.shape)
    tensor.type, tensor.isVariable = TENSOR_TYPES.index(record.type), record.is_variable
    if source := record.quantization:
        tensor.quantization = schema.QuantizationParametersT()
        tensor.quantization.scale = np.array(source.scales, np.float32)
        tensor.quantization.zeroPoint = np.array(source.zero_points, np.int64)
        tensor.quantization.quantizedDimension = source.axis
    if record.data is not None and record.data.size:
        stored = record.data.ravel().view(np.uint8)
        if record.type == "INT4":
            halves = np.pad(stored & 15, (0, stored.size % 2))
            stored = halves[0::2] | halves[1::2] << 4
        tensor.buffer = len(file.buffers)
        file.buffers.append(schema.BufferT())
        file.buffers[-1].data = stored
    return tensor


def _operator_code(op: str, is_custom: bool) -> Any:
    code = schema.OperatorCodeT()
    code.builtinCode = OPERATORS.index("CUSTOM" if is_custom else op)
    code.deprecatedBuiltinCode = min(code.builtinCode, np.iinfo(np.int8).max)
    code.customCode, code.version = op if is_custom else None, _LOWEST_VERSIONS.get(op, 1)
    return code


def _operator(node: Node, code: int) -> Any:
    operator = schema.OperatorT()
    operator.opcodeIndex = code
    operator.inputs = [-1 if tensor is None else tensor.index for tensor in node.inputs]
    operator.outputs = [tensor.index for tensor in node.outputs]
    if node.is_custom:
        operator.customOptions = np.frombuffer(node.custom_options, np.uint8)
    elif (declared := OPTIONS.get(node.op)) and node.options != read_options(declared, None):
        table = getattr(schema, f"{declared.name}T")()
        for name, _, kind, _ in declared.fields:
            first, *rest = name.split("_")
            value = node.options[name]
            stored = kind.in_file.index(value) if isinstance(kind, Enum) else value
            setattr(table, first + "".join(map(str.capitalize, rest)), stored)
        if declared.second_union:
            table.compositeAttributes = [0]  # LiteRT wants some, and only delegates read them.
            operator.builtinOptions2Type, operator.builtinOptions2 = declared.member, table
        else:
            operator.builtinOptionsType, operator.builtinOptions = declared.member, table
    return operator
