"""Seeded damage to models: to what their fields say, and to their bytes."""

import math

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qcompiler.passes.lowering.table import builtin_lowerings
from qcompiler.tflite.records import DTYPES
from qcompiler.tflite.schema import OPERATORS, TENSOR_TYPES

_INTEGERS = (0, 1, 2, 3, 5, 8, 33, 64, 255, 1000, 65536, 2**20, 2**31 - 1, -1, -2, -9, -(2**31))
_FLOATS = (0.0, -1.0, 1e-45, 1e-30, 1e-9, 0.5, 1.0, 3.0, 1e9, 3e38, math.inf, -math.inf, math.nan)


def other_integer(rng, value):
    near = rng.choice([value + 1, value - 1, value * 2, value // 2, -value])
    return int(np.clip(rng.choice([near, rng.choice(_INTEGERS)]), -(2**31), 2**31 - 1))


def other_float(rng):
    return rng.choice(_FLOATS)


def other_list(rng, values, other=other_integer):
    """Change, drop, repeat, add or swap an entry; or, rarely, drop them all."""
    values = [] if values is None else list(map(int, values))
    at, way = rng.randrange(len(values) or 1), rng.random()
    if not values or way < 0.1:
        values.insert(at, other(rng, 1))
    elif way < 0.7:
        values[at] = other(rng, values[at])
    elif way < 0.8:
        del values[at]
    elif way < 0.88:
        values.insert(at, values[at])
    else:
        values[at], values[-1] = values[-1], values[at]
    return values if way < 0.97 else []


def other_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.randrange(len(data))
        data[at] = rng.choice([0, 1, 4, 255, data[at] ^ 1 << rng.randrange(8), rng.randrange(256)])
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.05 else data)


def damaged_model(rng, data):
    if rng.random() < 0.15:
        return other_bytes(rng, data)
    model = schema.ModelT.InitFromPackedBuf(data, 0)
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        graph = rng.choice(model.subgraphs)
        rng.choice(_MUTATIONS)(rng, model, graph)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _refill(model, tensor):
    """Give a constant as many bytes as it now needs, so that the damage gets past the importer."""
    stored, dtype = model.buffers[tensor.buffer], DTYPES.get(TENSOR_TYPES[tensor.type])
    if stored.data is not None and dtype is not None and tensor.shape is not None:
        size = math.prod(map(int, tensor.shape)) * dtype.itemsize
        if 0 <= size <= 1 << 20:
            stored.data = np.resize(stored.data, size)


def _shape(rng, model, graph):
    sources = [t for n, t in enumerate(graph.tensors) if t.buffer or n in list(graph.inputs)]
    tensor = rng.choice(rng.choice([sources, sources, graph.tensors]) or graph.tensors)
    tensor.shape = other_list(rng, tensor.shape)
    _refill(model, tensor)


def _size_everywhere(rng, model, graph):
    sizes = [int(size) for tensor in graph.tensors for size in tensor.shape]
    old = rng.choice(sizes or [1])
    new = other_integer(rng, old)
    for tensor in graph.tensors:
        tensor.shape = [new if size == old else int(size) for size in tensor.shape]
        _refill(model, tensor)


def _type(rng, model, graph):
    common = ["FLOAT32", "FLOAT16", "INT8", "UINT8", "INT16", "INT32", "INT64", "BOOL", "INT4"]
    new = TENSOR_TYPES.index(rng.choice(rng.choice([common, common, TENSOR_TYPES])))
    chosen = rng.choice(graph.tensors)
    for tensor in rng.choice([[chosen], [t for t in graph.tensors if t.type == chosen.type]]):
        tensor.type = new
        _refill(model, tensor)


def _quantization(rng, model, graph):
    tensor = rng.choice(graph.tensors)
    old, new = tensor.quantization, schema.QuantizationParametersT()
    count = rng.choice([1, 1, len(old.scale) if old else 1, *np.clip(tensor.shape, 0, 999)[-1:]])
    new.scale = np.resize(old.scale if old else np.float32(0.1), count)
    new.zeroPoint = np.resize(old.zeroPoint if old else np.int64(0), count)
    new.quantizedDimension = old.quantizedDimension if old else len(tensor.shape) - 1
    way = rng.random()
    if way < 0.5:
        new.scale[-1:] = other_float(rng)
    elif way < 0.7:
        new.zeroPoint[-1:] = other_integer(rng, 127)
    elif way < 0.8:
        new.quantizedDimension = other_integer(rng, 1)
    tensor.quantization = new if way < 0.9 else None


def _option(rng, model, graph):
    node = rng.choice(graph.operators)
    table = node.builtinOptions or node.builtinOptions2
    if node.customOptions is not None and len(node.customOptions):
        node.customOptions = np.frombuffer(other_bytes(rng, node.customOptions), np.uint8)
    elif table is None or not vars(table):
        _shape(rng, model, graph)
    elif rng.random() < 0.05:
        node.builtinOptionsType, node.builtinOptions = 0, None
    else:
        name, value = rng.choice(sorted(vars(table).items()))
        if isinstance(value, bool):
            value = not value
        elif isinstance(value, float):
            value = other_float(rng)
        elif name.endswith(("padding", "Function", "Format", "Type", "mode")):
            value = rng.randrange(-1, 7)
        elif isinstance(value, int):
            value = other_integer(rng, value)
        elif name in ("newShape", "squeezeDims"):
            value = other_list(rng, value)
        setattr(table, name, value)


def _constant(rng, model, graph):
    constants = [t for t in graph.tensors if t.buffer and TENSOR_TYPES[t.type] in DTYPES]
    if not constants:
        return _option(rng, model, graph)
    tensor = rng.choice(constants)
    stored, dtype = model.buffers[tensor.buffer], DTYPES[TENSOR_TYPES[tensor.type]]
    if len(stored.data) and not len(stored.data) % dtype.itemsize:
        values = stored.data.copy().view(dtype)
        at = rng.randrange(values.size)
        new = other_integer(rng, int(values[at])) if dtype.kind in "iub" else other_float(rng)
        with np.errstate(over="ignore"):
            values[at] = np.array(new).astype(dtype)
        stored.data = values.view(np.uint8)


def _wiring(rng, model, graph):
    node = rng.choice(graph.operators)
    owner, side = rng.choice([node, node, node, graph]), rng.choice(["inputs", "inputs", "outputs"])

    def other(rng, _):
        return rng.randrange(-1, len(graph.tensors) + 1)

    setattr(owner, side, other_list(rng, getattr(owner, side), other))


def _role(rng, model, graph):
    """Make a constant an input, an input a constant, or either a variable."""
    index = rng.randrange(len(graph.tensors))
    tensor, inputs = graph.tensors[index], list(graph.inputs)
    if rng.random() < 0.1:
        tensor.isVariable = True
    elif tensor.buffer:
        tensor.buffer, graph.inputs = 0, [*inputs, index]
    elif index in inputs:
        graph.inputs = [other for other in inputs if other != index]
        tensor.buffer = len(model.buffers)
        model.buffers.append(schema.BufferT())
        model.buffers[-1].data = np.frombuffer(rng.randbytes(64), np.uint8)
        _refill(model, tensor)
    else:
        graph.outputs = [*graph.outputs, index]


def _operator(rng, model, graph):
    code = rng.choice(model.operatorCodes)
    lowered = [op for op in builtin_lowerings() if op in OPERATORS]
    code.builtinCode = OPERATORS.index(rng.choice(rng.choice([lowered] * 4 + [OPERATORS])))
    code.deprecatedBuiltinCode = min(code.builtinCode, 127)


_MUTATIONS = (
    *(_shape, _type, _quantization, _option, _constant) * 2,
    *(_size_everywhere, _wiring, _role, _operator),
)
