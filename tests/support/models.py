"""Builds small `.tflite` files for tests, with LiteRT's own schema classes.

m = ModelBuilder()
x = m.input((1, 8, 8, 3), "int8", scale=0.05, zero_point=-3)
w = m.constant(weights, scale=[0.01, 0.02], axis=0)
b = m.constant(np.zeros(2, np.int32), scale=[0.0005, 0.001])
y = m.op("CONV_2D", [x, w, b], m.tensor(None, "int8", scale=0.2), padding="VALID")
model = m.build([y])
"""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from qcompiler.tflite.options import OPTIONS

_ENUMS = {
    "padding": schema.Padding,
    "fused_activation_function": schema.ActivationFunctionType,
    "weights_format": schema.FullyConnectedOptionsWeightsFormat,
    "kernel_type": schema.LSTMKernelType,
    "mode": schema.MirrorPadMode,
}
_DEFAULTS = {
    **dict.fromkeys(("stride_w", "stride_h", "stride_d", "filter_width", "filter_height"), 1),
    "beta": 1.0,
    "out_type": "INT32",
    "output_type": "INT32",
}


class ModelBuilder:
    """Tensors are their indices. `model` and `graph` are the schema's objects, open to damage."""

    def __init__(self, name="main", parent=None):
        self.model = parent.model if parent else _empty_model()
        self.index = len(self.model.subgraphs)
        self.graph = schema.SubGraphT()
        self.graph.name = name
        self.graph.tensors, self.graph.operators = [], []
        self.graph.inputs, self.graph.outputs = [], []
        self.model.subgraphs.append(self.graph)

    def subgraph(self, name=""):
        """Return the builder of one more subgraph; its `index` goes in the caller's options."""
        return ModelBuilder(name, self)

    def tensor(
        self, shape=None, dtype="float32", *, scale=None, zero_point=0, axis=0, name=None,
        shape_signature=None, is_variable=False,
    ):  # fmt: skip
        """Add a tensor. With no shape it is stored as a scalar, and LiteRT works the shape out."""
        index = len(self.graph.tensors)
        tensor = schema.TensorT()
        tensor.name = f"t{index}" if name is None else name
        tensor.shape = [int(size) for size in (() if shape is None else shape)]
        tensor.shapeSignature = shape_signature and list(shape_signature)
        type_name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
        tensor.type = getattr(schema.TensorType, type_name.upper())
        tensor.isVariable = is_variable
        if scale is not None:
            tensor.quantization = schema.QuantizationParametersT()
            tensor.quantization.scale = np.array(scale, np.float32, ndmin=1)
            zero_points = np.broadcast_to(zero_point, tensor.quantization.scale.shape)
            tensor.quantization.zeroPoint = zero_points.astype(np.int64)
            tensor.quantization.quantizedDimension = axis
        self.graph.tensors.append(tensor)
        return index

    def input(self, shape, dtype="float32", **details):
        self.graph.inputs.append(self.tensor(shape, dtype, **details))
        return self.graph.inputs[-1]

    def constant(self, values, dtype=None, **details):
        """Add a constant. Python numbers become int32 or float32; "int4" packs int8 values."""
        array = np.asarray(values)
        if dtype is None:
            is_typed = isinstance(values, np.ndarray | np.generic)
            narrow = {"i": "int32", "f": "float32"}.get(array.dtype.kind, array.dtype)
            dtype = array.dtype if is_typed else narrow
        index = self.tensor(array.shape, dtype, **details)
        is_int4 = isinstance(dtype, str) and dtype.lower() == "int4"
        self.store(index, _pack_int4(array) if is_int4 else array.astype(dtype).tobytes())
        return index

    def store(self, tensor, data):
        """Give a tensor a buffer of its own with these bytes."""
        buffer = schema.BufferT()
        buffer.data = np.frombuffer(data, np.uint8)
        self.graph.tensors[tensor].buffer = len(self.model.buffers)
        self.model.buffers.append(buffer)

    def op(self, op, inputs, outputs, /, *, table=True, **options):
        """Add a builtin op, and return `outputs`: one tensor or a list. None is an absent input.

        Options go by their schema names, with enums as names. Strides, dilations and `beta` are 1
        and padding is SAME unless given. `table=False` leaves the options table out, and a name
        such as "VarHandleOptions" picks one that the importer does not declare.
        """
        operator = self._operator(getattr(schema.BuiltinOperator, op), None, inputs, outputs)
        if table is True:
            table = OPTIONS[op].name if op in OPTIONS else None
        assert table or not options, f"{op} has no options table for {options}"
        if table:
            counts = {"values_count": len(inputs)}
            counts["num"] = counts["num_splits"] = len(operator.outputs)
            filled = _options_table(table, _DEFAULTS | counts, options)
            if hasattr(schema.BuiltinOptions, table):
                operator.builtinOptionsType = getattr(schema.BuiltinOptions, table)
                operator.builtinOptions = filled
            else:
                operator.builtinOptions2Type = getattr(schema.BuiltinOptions2, table)
                operator.builtinOptions2 = filled
        return outputs

    def custom(self, name, inputs, outputs, options=b""):
        """Add a custom op. Its options are bytes, or a dict to store as a FlexBuffer."""
        operator = self._operator(schema.BuiltinOperator.CUSTOM, name, inputs, outputs)
        stored = flexbuffers.Dumps(options) if isinstance(options, dict) else options
        operator.customOptions = np.frombuffer(bytes(stored), np.uint8)
        return outputs

    def signature(self, key, inputs, outputs):
        """Name this subgraph as an entry point. `inputs` and `outputs` map names to tensors."""
        signature = schema.SignatureDefT()
        signature.signatureKey, signature.subgraphIndex = key, self.index
        signature.inputs, signature.outputs = _tensor_maps(inputs), _tensor_maps(outputs)
        self.model.signatureDefs.append(signature)

    def set_outputs(self, outputs):
        self.graph.outputs = _as_list(outputs)

    def build(self, outputs=None):
        """Return the bytes of the whole model."""
        if outputs is not None:
            self.set_outputs(outputs)
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def _operator(self, number, custom_name, inputs, outputs):
        codes = self.model.operatorCodes
        known = [(code.builtinCode, code.customCode) for code in codes]
        if (number, custom_name) not in known:
            code = schema.OperatorCodeT()
            code.builtinCode, code.customCode = number, custom_name
            code.deprecatedBuiltinCode = min(number, 127)
            # LiteRT registers this one op from version 2 only.
            code.version = 2 if number == schema.BuiltinOperator.BROADCAST_TO else 1
            codes.append(code)
            known.append((number, custom_name))
        operator = schema.OperatorT()
        operator.opcodeIndex = known.index((number, custom_name))
        operator.inputs = [-1 if tensor is None else tensor for tensor in inputs]
        operator.outputs = _as_list(outputs)
        self.graph.operators.append(operator)
        return operator


def _empty_model():
    model = schema.ModelT()
    model.version = 3
    model.buffers = [schema.BufferT()]
    model.subgraphs, model.operatorCodes, model.signatureDefs = [], [], []
    return model


def _as_list(tensors):
    return [tensors] if isinstance(tensors, int) else list(tensors)


def _pack_int4(array):
    halves = np.append(array.ravel(), [0] * (array.size % 2)).astype(np.int8).view(np.uint8) & 15
    return (halves[0::2] | halves[1::2] << 4).tobytes()


def _tensor_maps(tensors):
    entries = [schema.TensorMapT() for _ in tensors]
    for entry, (name, index) in zip(entries, tensors.items(), strict=True):
        entry.name, entry.tensorIndex = name, index
    return entries


def _options_table(name, defaults, options):
    table = getattr(schema, f"{name}T")()
    for field, value in (defaults | options).items():
        first, *rest = field.split("_")
        attribute = first + "".join(word.capitalize() for word in rest)
        if not hasattr(table, attribute):
            assert field not in options, f"{name} has no field {field}"
            continue
        if isinstance(value, str) and (field in _ENUMS or field.endswith("type")):
            value = getattr(_ENUMS.get(field, schema.TensorType), value)
        setattr(table, attribute, list(value) if isinstance(value, tuple) else value)
    return table
