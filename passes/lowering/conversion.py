"""QUANTIZE, DEQUANTIZE and CAST. A float32 tensor that they read or write is not rounded."""

import numpy as np

from qcompiler.passes.lowering.broadcast import (
    broadcast_shapes,
    folding,
    of_own_values,
    own_values,
    quantized,
    result_type,
    static_cast,
)
from qcompiler.passes.lowering.builder import Builder, edge_definition
from qcompiler.passes.lowering.framework import Lowering
from qcompiler.passes.lowering.rules import FLOATS, QUANTIZED, types
from qcompiler.qhpi import Array, ElementType, OpRef, OutputDef, QuantParameters
from qcompiler.tflite.constants import has_real_values, real_values
from qcompiler.tflite.records import PACKED_TYPES, Node, Tensor

_CASTABLE = (*FLOATS, *QUANTIZED, "BOOL", "INT32", "UINT32", "INT64")


def _quantized_32(builder: Builder, tensor: Tensor) -> OutputDef:
    quant = QuantParameters(tensor.zero_point, tensor.scale)
    return OutputDef(ElementType.QINT32, builder.definition(tensor).shape, quant)


def _quantize(builder: Builder, node: Node) -> OpRef:
    source, result = node.input(0), node.output
    x = builder.unrounded(source)
    if source.type == "INT32":
        x = static_cast(builder, x, _quantized_32(builder, source))
    if result.type != "INT32":
        return builder.op("q::QNN_Quantize", [x], result)
    wide = builder.op("q::QNN_Quantize", [x], _quantized_32(builder, result))
    return static_cast(builder, wide, builder.definition(result))


def _dequantize(builder: Builder, node: Node) -> OpRef:
    x = builder.unrounded(node.input(0))
    if x.type.is_float:
        return x
    return builder.op("q::QNN_Dequantize", [x], edge_definition(node.output))


def _cast(builder: Builder, node: Node) -> OpRef:
    source, result = node.input(0), edge_definition(node.output)
    x = own_values(builder, source)
    if x.type.is_float and result.type.is_float:
        return builder.cast(x, result) if node.output.type == "FLOAT16" else x
    if node.output.type == "BOOL":
        if not x.type.is_float:
            x = static_cast(builder, x, OutputDef(ElementType.INT64, ()))
        zero = builder.constant(np.zeros((1,) * len(x.shape), x.type.dtype))
        return builder.op("q::QNN_NotEqual", [x, zero], result)
    converted = static_cast(builder, x, result, unsigned=source.type == "UINT32")
    return of_own_values(builder, converted, node.output)


def _per_element(tensor: Tensor) -> tuple[Array, Array]:
    """Return a tensor's scales and zero points, in a shape that broadcasts against it."""
    quantization = tensor.quantization
    if not (quantization and quantization.per_channel):
        return np.array(tensor.scale, np.float32), np.array(tensor.zero_point, np.float32)
    shape = (-1,) + (1,) * (len(tensor.shape) - 1 - quantization.axis)
    scales, zero_points = np.array([quantization.scales, quantization.zero_points], np.float32)
    return scales.reshape(shape), zero_points.reshape(shape)


def _quantize_constant(node: Node, values: Array) -> Array | None:
    result = node.output
    if values.dtype.kind != "f" or result.type not in QUANTIZED or not result.quantization:
        return None
    scales, zero_points = _per_element(result)
    if scales.size > 1 and scales.size != result.shape[result.quantization.axis]:
        return None
    steps = (values.astype(np.float32) / scales).astype(np.float64)
    nearest = np.nan_to_num(np.trunc(steps + np.copysign(0.5, steps)), nan=-np.inf)
    limits = np.iinfo(result.type.lower())
    return np.asarray(np.clip(nearest + zero_points, limits.min, limits.max))


def _dequantize_constant(node: Node, values: Array) -> Array | None:
    source = node.input(0)
    if node.output.type not in FLOATS:
        return None
    if source.type == "FLOAT16":
        return values
    is_real = source.type in (*QUANTIZED, *PACKED_TYPES) and has_real_values(source)
    return real_values(source) if is_real else None


def _cast_constant(node: Node, values: Array) -> Array | None:
    if node.input(0).type not in (*_CASTABLE, *PACKED_TYPES) or node.output.type not in _CASTABLE:
        return None
    truncates = values.dtype.kind == "f" and node.output.type not in (*FLOATS, "BOOL")
    return values.astype(np.int64) if truncates else values


_SAME_SHAPE = broadcast_shapes(1)

LOWERINGS = [
    Lowering(
        "QUANTIZE",
        _quantize,
        _SAME_SHAPE,
        [
            types(*FLOATS, *QUANTIZED, "INT32"),
            result_type(*QUANTIZED, "INT32"),
            quantized(*QUANTIZED, "INT32"),
        ],
        fold=folding(_quantize_constant),
        computes=False,
    ),
    Lowering(
        "DEQUANTIZE",
        _dequantize,
        _SAME_SHAPE,
        [types("FLOAT16", *QUANTIZED), result_type(*FLOATS), quantized(*QUANTIZED)],
        fold=folding(_dequantize_constant),
        computes=False,
    ),
    Lowering(
        "CAST",
        _cast,
        _SAME_SHAPE,
        [types(*_CASTABLE), result_type(*_CASTABLE)],
        fold=folding(_cast_constant),
    ),
]
