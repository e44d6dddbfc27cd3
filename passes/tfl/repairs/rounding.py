"""Repairs that compute the same function, and round it otherwise."""

import math
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from qcompiler.dialects import tfl
from qcompiler.passes.tfl.repairs.edit import Edit, element_of, integers, made_by, shape_of
from qcompiler.passes.tfl.repairs.integers import MOVES
from qcompiler.passes.tfl.repairs.repair import Replacement, repair
from qcompiler.passes.tfl.repairs.weights import LAYERS, as_floats, quantized_constant
from qcompiler.qhpi import fp16

_MOST_FFT_LENGTH = 4096
_QUANTIZED_OPS = f"""{LAYERS} BATCH_MATMUL ABS ARG_MAX ARG_MIN AVERAGE_POOL_2D CEIL COS CUMSUM
ELU EXP FLOOR GELU HARD_SWISH LOG LOG_SOFTMAX REDUCE_MIN ROUND RSQRT SIN SOFTMAX SQRT TOPK_V2"""
"""Those that the plugin may refuse, and whose kernels in LiteRT heed their scales."""


@repair("AVERAGE_POOL_2D", "write a 16-bit pool as MEAN or a convolution", allow="rounding")
def pool_as_convolution(op: Any, b: Edit) -> Replacement:
    """AVERAGE_POOL_2D(x) of int16 -> MEAN(x), or DEPTHWISE_CONV_2D(x, weights of 1 / n)"""
    window, (_, *sizes, depth) = (op.filter_height, op.filter_width), shape_of(op.input)
    found, strides = op.input.type.quantization, (op.stride_h, op.stride_w)
    reach = (np.array(shape_of(op.result)[1:3]) - 1) * strides + window
    if element_of(op.input) != "INT16" or not found or (reach > sizes).any():
        return None  # At a padded edge, LiteRT divides by fewer.
    activation = op.fused_activation_function
    if window == tuple(sizes) and activation == "NONE":
        return b.mean(op.input, [1, 2], keep_dims=True, result=op.result.type)
    share = 1 / math.prod(window)
    weights = b.constant(np.ones((1, *window, depth)), "INT8", ([share] * depth, 0, 3))
    bias = b.constant(np.zeros(depth), "INT64", ([share * found.scales[0]] * depth, 0, 0))
    options = {"stride_h": strides[0], "stride_w": strides[1], "padding": "VALID"}
    return b.depthwise_conv_2d(
        op.input,
        weights,
        bias,
        result=op.result.type,
        fused_activation_function=activation,
        **options,
    )


def _magnitude(b: Edit, real: SSAValue, imaginary: SSAValue) -> SSAValue:
    """Dividing by the larger part first keeps the squares in fp16's range."""
    larger = b.maximum(b.maximum(b.abs(real), b.abs(imaginary)), float(fp16.SMALLEST_NORMAL))
    x, y = b.div(real, larger), b.div(imaginary, larger)
    magnitude: SSAValue = b.mul(larger, b.sqrt(b.add(b.mul(x, x), b.mul(y, y))))
    return magnitude


@repair("RFFT2D", "write an FFT as products with cosines and sines", allow="rounding")
def fft_as_product(op: Any, b: Edit) -> Replacement:
    """COMPLEX_ABS(RFFT2D(x)) -> the magnitude of x times cosines and x times sines"""
    lengths, (*outer, size) = integers(op.fft_length), shape_of(op.input)
    if not lengths or lengths[0] != 1 or outer[-1] != 1 or lengths[1] > _MOST_FFT_LENGTH:
        return None
    turns = np.outer(np.arange(lengths[1] // 2 + 1), np.arange(size)) / lengths[1]
    basis = np.exp(-2j * np.pi * turns) * (np.arange(size) < lengths[1])
    rows = b.reshaped(op.input, (math.prod(outer), size))
    parts = [
        b.fully_connected(rows, own.astype(np.float32), None) for own in (basis.real, basis.imag)
    ]
    pending = [(op.result, [b.reshaped(part, shape_of(op.result)) for part in parts])]
    replaced = {}
    for value, (real, imaginary) in pending:
        for reader in [use.operation for use in value.uses]:
            name = getattr(reader, "op", "")
            if name in ("REAL", "IMAG"):
                replaced[reader.result] = real if name == "REAL" else imaginary
            elif name == "COMPLEX_ABS":
                replaced[reader.result] = _magnitude(b, real, imaginary)
            elif name in MOVES.split() and len(reader.results) == 1:
                known = [tfl.values_of(own) for own in reader.inputs[1:]]
                if any(own is None for own in known):
                    return None
                moved = [
                    b.like(reader, own, *known, element="FLOAT32") for own in (real, imaginary)
                ]
                pending.append((reader.result, moved))
            else:
                return None
    return replaced or None


@repair("CAST", "leave out a rounding to bfloat16", allow="rounding", needs_shapes=False)
def no_bfloat16(op: Any, b: Edit) -> Replacement:
    """CAST(CAST(x) to bfloat16) to float32 -> x"""
    first = made_by(op.input, "CAST")
    is_detour = first and element_of(op.input) == "BFLOAT16" and first.input.type == op.result.type
    return first.input if is_detour else None


@repair("FLOOR_MOD", "write as x - y * floor(x / y)", allow="rounding")
def float_remainder(op: Any, b: Edit) -> Replacement:
    """FLOOR_MOD(x, y) of floats -> SUB(x, MUL(FLOOR_DIV(x, y), y))"""
    if element_of(op.result) != "FLOAT32":
        return None
    return b.sub(op.lhs, b.mul(b.floor_div(op.lhs, op.rhs), op.rhs))


@repair(_QUANTIZED_OPS, "run quantized nodes that the NPU lacks in fp16", allow="rounding")
def through_floats(op: Any, b: Edit) -> Replacement:
    """EXP(x) of int16 -> QUANTIZE(EXP(DEQUANTIZE(x)))"""
    data = getattr(op, "input", None) or op.lhs
    is_mixed = op.result.type.quantization and element_of(data) != element_of(op.result)
    if not data.type.quantization or (is_mixed and op.op != "SOFTMAX"):
        return None

    def real(value: SSAValue | None) -> SSAValue | None:
        if value is None or not tfl.type_of(value).quantization:
            return value
        constant = quantized_constant(value)
        return as_floats(b, constant, half=False) if constant else b.dequantize(value)

    types = [
        v.type.replace(element="FLOAT32") if v.type.quantization else v.type for v in op.results
    ]
    plain = {key: "FLOAT32" for key in op.options if key == "quantized_bias_type"}
    built = b.like(op, *map(real, op.inputs), result=types, **plain)
    pairs = zip(built if isinstance(built, tuple) else [built], op.results, strict=True)
    return [
        b.quantize(new, result=old.type) if old.type.quantization else new for new, old in pairs
    ]
