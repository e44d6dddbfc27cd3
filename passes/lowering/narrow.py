"""Which integer weights stay as narrow as the file has them, and how ops are given them.

Qualcomm's compiler, as LiteRT's plugin drives it, keeps int4 weights of integer ops in 4 bits. It
widens int2 to 8 bits, and weight-only ones to fp16: its own count of DDR bytes shows that. Under
the `qnn` runtime all stay narrow, and dynamic-range products become weight-only ones.
"""

import math

import numpy as np

from qcompiler.passes.lowering.builder import Builder
from qcompiler.passes.lowering.rules import FLOATS
from qcompiler.qhpi import Array, ElementType, OpRef, OutputDef, fill_rank
from qcompiler.tflite.constants import BITS, integer_source, stored_bytes
from qcompiler.tflite.records import Tensor


def kept_narrow(
    builder: Builder, weights: Tensor, like: Tensor, axis: int | None, by_rows: bool = False
) -> Tensor | None:
    """Return the integers behind some weights, if they stay narrow in an op that computes `like`.

    The op takes a scale for each index of `axis`. `by_rows`, it takes zero points and blocks too.
    """
    source, is_float = integer_source(weights), like.type in FLOATS
    if source is None or (not is_float and source.type == "INT8"):
        return None
    found, option = source.quantization, builder.root.option_int
    if (is_float or source.type == "INT2") and not option("narrow_weights"):
        reason = "this runtime does not keep them narrow"
    elif source.blocks and by_rows and not option("block_expansion"):
        reason = "expanding blocks on the NPU takes v79 or later"
    elif source.blocks and not (by_rows and _has_plain_blocks(source)):
        reason = "no kernel takes such blocks"
    elif found and ((found.per_channel and found.axis != axis) or axis is None):
        reason = "their op has no kernel for narrow weights with such scales"
    elif found and any(found.zero_points) and not (by_rows and is_float):
        reason = "their op has no kernel for narrow weights with zero points"
    else:
        return source
    builder.widen(weights, like, reason)
    return None


def _has_plain_blocks(tensor: Tensor) -> bool:
    blocks = tensor.blocks
    assert blocks
    is_symmetric = blocks.zero_points is None or not blocks.zero_points.values.any()
    return is_symmetric and blocks.scales.type == "FLOAT16" and blocks.size % 16 == 0


def fills_bytes(tensor: Tensor) -> bool:
    """Tell whether each row begins on a byte, in the bytes that the file has."""
    is_dense = not (tensor.packed and tensor.packed.sparsity)
    return is_dense and math.prod(tensor.shape[1:]) * BITS[tensor.type] % 8 == 0


def packed_rows(builder: Builder, tensor: Tensor) -> tuple[OpRef, int]:
    """Return a matrix's rows as bytes, with the bits of a value. They are not copied."""
    rows, bits = tensor.shape[0], BITS[tensor.type] if fills_bytes(tensor) else 8
    data = stored_bytes(tensor) if fills_bytes(tensor) else tensor.values.reshape(-1)
    data = data[: math.prod(tensor.shape) * bits // 8].reshape(rows, -1)
    return builder.constant(data, OutputDef(ElementType.QINT8, fill_rank(data.shape))), bits


def scales_of(tensor: Tensor) -> Array:
    """Return one scale, or one for each channel. It is 1 where blocks have their own."""
    return np.array(tensor.quantization.scales if tensor.quantization else [1], np.float32)


def zero_points_of(tensor: Tensor) -> Array:
    return np.array(tensor.quantization.zero_points if tensor.quantization else [0], np.float32)


def block_scales(tensor: Tensor) -> Array | None:
    return tensor.blocks.scales.values.reshape(tensor.shape[0], -1) if tensor.blocks else None
