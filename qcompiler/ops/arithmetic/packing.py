"""Signed integers of 2, 4 or 8 bits, packed along the last axis with the first in the low bits."""

import numpy as np

from qcompiler.qhpi import Array


def unpacked(packed: Array, bits: int) -> Array:
    signed = packed.view(np.int8)
    if bits == 8:
        return signed
    fields = [signed << left >> (8 - bits) for left in range(8 - bits, -1, -bits)]
    return np.stack(fields, -1).reshape(*packed.shape[:-1], -1)


def packed(values: Array, bits: int) -> Array:
    """Zeros fill each row's last byte."""
    fields, count = values.view(np.uint8) & (1 << bits) - 1, 8 // bits
    result = fields[..., ::count].copy()
    for place in range(1, count):
        own = fields[..., place::count]
        result[..., : own.shape[-1]] |= own << place * bits
    return result.view(np.int8)


def dequantized(values: Array, scales: Array) -> Array:
    """Each row has one scale, or one for each block of its values."""
    blocks = values.reshape(*values.shape[:-1], scales.shape[-1], -1)
    return np.asarray(blocks * scales[..., None], np.float32).reshape(values.shape)
