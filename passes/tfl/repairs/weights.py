"""Weights in forms that the plugin refuses, stored in forms that it takes."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from qcompiler.dialects import tfl
from qcompiler.passes.tfl.repairs.edit import Edit, element_of, shape_of
from qcompiler.passes.tfl.repairs.faults import node_of, tensor_of
from qcompiler.passes.tfl.repairs.repair import Replacement, repair
from qcompiler.qhpi import Array, fp16
from qcompiler.tflite.constants import has_real_values, real_values
from qcompiler.tflite.records import PACKED_TYPES, Node, Tensor

LAYERS = "CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV FULLY_CONNECTED"
_PRODUCTS = f"{LAYERS} BATCH_MATMUL"
_NARROW = (*PACKED_TYPES, "INT8")


def _is_quantized(tensor: Tensor) -> bool:
    is_real = tensor.is_constant and has_real_values(tensor) and tensor.has_finite_scales
    return is_real and tensor.type != "UINT4"


def quantized_constant(value: SSAValue) -> Tensor | None:
    return tensor if _is_quantized(tensor := tensor_of(value)) else None


def weights_key(tensor: Tensor, form: str) -> Hashable:
    """Tensors that share their bytes and scales get one key, for as long as one is alive."""
    parts = (tensor, tensor.blocks.scales, tensor.blocks.zero_points) if tensor.blocks else [tensor]
    places = tuple(part.packed or part.values.ctypes.data for part in parts if part)
    return form, places, tensor.type, tensor.shape, tensor.quantization


def dynamic_range_weights(node: Node) -> Tensor | None:
    """Return a float layer's integer weights, as LiteRT's kernels read them."""
    if node.op not in _PRODUCTS.split() or node.output.type != "FLOAT32":
        return None
    if node.options.get("fused_activation_function") in ("TANH", "SIGN_BIT"):
        return None  # LiteRT's float kernels leave these out.
    weights = node.input(1)
    if not _is_quantized(weights) or (
        weights.quantization and any(weights.quantization.zero_points)
    ):
        return None  # Those kernels ignore a zero point, so it is unclear what the model means.
    if weights.type == "UINT8":  # The oldest converters gave signed weights that type.
        return replace(weights, type="INT8", data=weights.values.view(np.int8))
    return weights


def as_floats(b: Edit, tensor: Tensor, half: bool = True) -> SSAValue:
    """Return real values, stored as float16 behind a DEQUANTIZE where its range holds them."""
    scales = tensor.blocks.scales.values if tensor.blocks else tensor.quantization.scales  # type: ignore[union-attr]
    fits = tensor.type in (*_NARROW, "UINT8") and np.abs(scales).max() < fp16.IEEE_MAX / 256
    kind = tfl.TensorType.of("FLOAT16" if half and fits else "FLOAT32", tensor.shape)
    stored = b.weights(
        kind, lambda: real_values(tensor).astype(kind.dtype), weights_key(tensor, kind.element)
    )
    if kind.element == "FLOAT32":
        return stored
    widened: SSAValue = b.dequantize(stored, result=kind.replace(element="FLOAT32"))
    return widened


def _as_int8(b: Edit, tensor: Tensor, quantization: Any) -> SSAValue:
    kind = tfl.TensorType.of("INT8", tensor.shape, quantization)
    return b.weights(kind, lambda: tensor.values, weights_key(tensor, "INT8"))


def _row_scales(table: Tensor) -> Array | None:
    """Return the scales of a symmetric table by row and block, if they lie so."""
    if blocks := table.blocks:
        is_symmetric = blocks.zero_points is None or not blocks.zero_points.values.any()
        return blocks.scales.values.reshape(table.shape[0], -1) if is_symmetric else None
    found = table.quantization
    if not found or any(found.zero_points) or found.axis:
        return None
    return np.resize(found.scales, (table.shape[0], 1))


def _looked_up(b: Edit, table: Tensor, indices: SSAValue) -> SSAValue | None:
    if table.type not in _NARROW or len(table.shape) != 2 or (scales := _row_scales(table)) is None:
        return None
    # Steps of 1/128 keep the rows within 1, and the scales clear of fp16's subnormals.
    rows = b.gathered(_as_int8(b, table, (2.0**-7, 0)), 0, indices)
    factors = b.gathered(b.constant(scales.astype(np.float32) * 2**7), 0, indices)
    blocks = b.reshaped(b.dequantize(rows), (*shape_of(factors), table.shape[1] // scales.shape[1]))
    product: SSAValue = b.mul(blocks, b.reshaped(factors, (*shape_of(factors), 1)))
    return product


@repair("EMBEDDING_LOOKUP DEQUANTIZE", "look up int8 rows, then scale them")
def narrow_lookup(op: Any, b: Edit) -> Replacement:
    """EMBEDDING_LOOKUP(ids, table of int8 with a scale for each row), or of its DEQUANTIZE
    -> MUL(DEQUANTIZE(GATHER(table, ids)), GATHER(scales, ids))
    """
    table = quantized_constant(op.input)
    if table is None or element_of(op.result) != "FLOAT32":
        return None
    if op.op == "EMBEDDING_LOOKUP":
        return _looked_up(b, table, op.indices)
    lookup: Any = op.result.get_user_of_unique_use()
    is_lookup = isinstance(lookup, tfl.EmbeddingLookupOp) or (
        isinstance(lookup, tfl.GatherOp) and not (lookup.axis or lookup.batch_dims)
    )
    if not is_lookup or tfl.type_of(lookup.indices).data.is_dynamic:
        return None
    rows = _looked_up(b := b.at(lookup), table, lookup.indices)
    return rows and {lookup.result: b.retyped(rows, lookup.result.type)}


def _dequantized(op: Any, b: Edit, half: bool) -> SSAValue | None:
    source = quantized_constant(op.input)
    if source is None or element_of(op.result) != "FLOAT32":
        return None
    if op.op == "DEQUANTIZE":
        return as_floats(b, source, half)
    rows: SSAValue = b.like(op, op.indices, as_floats(b, source, half))
    return rows


@repair("DEQUANTIZE EMBEDDING_LOOKUP", "store the weights as float16", needs_shapes=False)
def float16_weights(op: Any, b: Edit) -> Replacement:
    """DEQUANTIZE(int8 with a scale for each channel or block) -> DEQUANTIZE(float16)"""
    return _dequantized(op, b, half=True)


@repair("DEQUANTIZE EMBEDDING_LOOKUP", "store the weights as float32", needs_shapes=False)
def float32_weights(op: Any, b: Edit) -> Replacement:
    """DEQUANTIZE(int8 with a scale for each channel or block) -> float32, where float16 fails"""
    return _dequantized(op, b, half=False)


@repair(_PRODUCTS, "store the same weights as int8", needs_shapes=False)
def int8_weights(op: Any, b: Edit) -> Replacement:
    """CONV_2D(x, int4 or int2 weights) -> CONV_2D(x, int8 weights)"""
    weights = quantized_constant(op.operands[1])
    if not weights or weights.blocks or weights.type not in PACKED_TYPES:
        return None
    if op.op == "DEPTHWISE_CONV_2D" and element_of(op.input) == "INT16":
        return None  # LiteRT reads these as if they were bytes.
    operands = [op.inputs[0], _as_int8(b, weights, weights.quantization), *op.inputs[2:]]
    return b.like(op, *operands) if op.result.type.quantization else None


@repair("CAST", "store bfloat16 weights as float32", needs_shapes=False)
def bfloat16_weights(op: Any, b: Edit) -> Replacement:
    """CAST(bfloat16 constant) -> float32 constant"""
    source = tensor_of(op.input)
    if source.type != "BFLOAT16" or not source.packed or element_of(op.result) != "FLOAT32":
        return None
    halves = source.packed.stored.view(np.uint16)[: np.prod(source.shape, dtype=int)]
    return b.weights(
        op.result.type,
        lambda: (halves.astype(np.uint32) << 16).view("f4"),
        weights_key(source, "FLOAT32"),
    )


@repair(LAYERS, "store the bias as a list, with its scale", needs_shapes=False)
def plain_bias(op: Any, b: Edit) -> Replacement:
    """CONV_2D(x, w, bias of [1, n], or without a scale) -> CONV_2D(x, w, bias of [n])"""
    if op.bias is None or (known := tfl.values_of(op.bias)) is None:
        return None
    found, (data, weights) = tfl.type_of(op.bias).quantization, (op.input.type, op.filter.type)
    if known.ndim < 2 and (found or not data.quantization):
        return None
    if not found and data.quantization and weights.quantization:
        scales: Any = np.multiply(weights.quantization.scales, data.quantization.scales[0])
    else:
        scales = found and found.scales
    quantization = None if scales is None else (scales, 0, 0)
    bias = b.constant(known.ravel(), element_of(op.bias), quantization)
    return b.like(op, *op.inputs[:-1], bias)


@repair(
    _PRODUCTS,
    "run dynamic-range layers in fp16, with float16 weights",
    allow="rounding",
    needs_shapes=False,
)
def float16_layer(op: Any, b: Edit) -> Replacement:
    """CONV_2D(float32, int8 or int4 weights) -> CONV_2D(float32, DEQUANTIZE(float16 weights))

    LiteRT rounds such a layer's activations to 8 bits as it runs. The new layer does not.
    """
    weights = dynamic_range_weights(node_of(op))
    if not weights:
        return None
    floats = {"op_version": 5 if op.op == "FULLY_CONNECTED" else min(op.op_version, 3)}
    floats |= {key: False for key in op.options if key == "asymmetric_quantize_inputs"}
    return b.like(op, op.inputs[0], as_floats(b, weights), *op.inputs[2:], **floats)
