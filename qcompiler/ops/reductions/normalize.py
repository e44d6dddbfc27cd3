"""Normalizations of the last dimension. `rows.py` says how they are computed and tiled.

    q::QNN_Softmax, q::QNN_LogSoftmax  x, beta as a FLOAT32 constant
    q::QNN_L2Norm                      x, (1 for what was int8, else 0)

Integer results have LiteRT's fixed quantization, whatever they declare.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from qcompiler.ops.arithmetic import fixed_functions as fixed
from qcompiler.ops.arithmetic.fixed_point import (
    high_product,
    rounding_shift,
    scale_double,
    split_multiplier,
)
from qcompiler.ops.common import require
from qcompiler.ops.native import native_call
from qcompiler.ops.pixels import image, result_image
from qcompiler.ops.reductions.rows import LONGEST_NATIVE_ROW, RowFunction, Rows, row_ops
from qcompiler.qhpi import Array, ElementType, NativeCall, OutputDef, RuntimeHandle, Tensor

_BYTE, _SHORT = ElementType.QUINT8, ElementType.QINT16
_KEPT_TYPES = [(element, element) for element in (_BYTE, ElementType.FLOAT16, ElementType.FLOAT32)]
_TABLE_SIZES = {_BYTE: 515, _SHORT: 1028}
_SMALLEST_NORM = np.float32(1e-6)


def _softmax_table(source: OutputDef, beta: float) -> Array:
    """For floats it is beta.

    For 16 bits: a multiplier, then interpolation tables of exp and of 1 / (1 + x).
    For bytes: the exponential of each distance below the peak, then each distance in Q26, then
    the multiplier back from Q26, and the greatest distance that counts.
    """
    if source.type.is_float:
        return np.array([beta], np.float32)
    if source.type == _SHORT:
        step = float(np.float32(source.quant.stepsize) * np.float32(beta)) / (10 / 65535)
        exponentials = fixed.interpolation_table(np.exp, -10, 0)
        reciprocals = fixed.interpolation_table(lambda x: 1 / (1 + x), 0, 1)
        return np.hstack([*split_multiplier(step), exponentials, reciprocals], dtype=np.int32)
    mantissa, exponent = split_multiplier(min(beta * source.quant.stepsize * 2**26, 2**31 - 1))
    distances, left = np.arange(256), max(int(exponent), 0)
    radius = (31 << 26) >> left
    scaled = scale_double(-np.minimum(distances, radius), mantissa, exponent)
    exponentials = np.where(distances <= radius, fixed.exponential(scaled), 0)
    back = split_multiplier(2 ** (31 - left) / max(int(mantissa), 1))
    return np.hstack([exponentials, scaled, *back, radius], dtype=np.int32)


def _exponentials(rows: Rows) -> Array:
    below, table = rows.values - rows.peak, rows.table
    if rows.type.is_float:
        return np.asarray(np.exp(below * table[0]))
    if rows.type == _BYTE:
        return np.asarray(table[-below], np.int64)
    return fixed.interpolate(table[2:515], scale_double(below, table[0], table[1]) + 32767)


def _softmax_terms(rows: Rows) -> Array:
    return rounding_shift(_exponentials(rows), 12) if rows.type == _BYTE else _exponentials(rows)


def _softmax(rows: Rows, total: Array, result: ElementType) -> Array:
    exponentials = _exponentials(rows)
    if result.is_float:
        return np.asarray(exponentials / total)
    length = fixed.bit_length(total)
    if rows.type == _SHORT:
        fraction = ((fixed.normalized(total, 31) + 2**13) >> 14) - 3 * 2**15
        products = exponentials * fixed.interpolate(rows.table[515:], fraction)
        return np.asarray(np.clip(rounding_shift(products, length - 1), 0, 32767))
    inverse, limits = fixed.reciprocal(fixed.normalized(total, 32) - 2**31), np.iinfo(result.dtype)
    steps = rounding_shift(high_product(inverse, exponentials), length + 11 - limits.bits)
    return np.asarray(np.minimum(steps + limits.min, limits.max))


def _log_softmax(rows: Rows, total: Array, result: ElementType) -> Array:
    below = rows.values - rows.peak
    if result.is_float:
        return np.asarray(below * rows.table[0] - np.log(total))
    logarithm, (mantissa, exponent, radius) = fixed.logarithm(total), rows.table[512:]
    too_low = np.maximum(-radius - 1, scale_double(logarithm - 2**31, mantissa, exponent))
    steps = rounding_shift(rows.table[256 - below] - logarithm, 22) + 255
    return np.asarray(np.where(below > too_low, np.clip(steps, 0, 255), 0))


def _l2_norm(rows: Rows, total: Array, result: ElementType) -> Array:
    if result.is_float:
        return np.asarray(rows.values / np.maximum(np.sqrt(total), _SMALLEST_NORM))
    mantissa, exponent = fixed.inverse_root(total)
    # There are 128 steps to 1. The int8 kernel puts that factor in the exponent, so rounds sooner.
    in_exponent = 7 if rows.table[0] else 0
    steps = scale_double(rows.values << (7 - in_exponent), mantissa, exponent + in_exponent)
    return np.asarray(np.clip(steps + 128, 0, 255))


def _bind(
    is_log: bool, handle: RuntimeHandle, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
) -> NativeCall | None:
    (result,), (source, table) = outputs, inputs
    require(source.shape == result.shape, "a softmax changes the shape")
    require(table.nbytes == 4 * _TABLE_SIZES.get(source.type, 1), "a softmax's table")
    if source.shape[-1] > LONGEST_NATIVE_ROW or (is_log and not source.type.is_float):
        return None
    fields = *image(source), *result_image(result), table.read().copy(), is_log
    return native_call(handle, "rows", f"softmax_{source.type.name.lower()}", *fields)


_FUNCTIONS = [
    RowFunction(
        "Softmax",
        _softmax_table,
        _softmax_terms,
        _softmax,
        [*_KEPT_TYPES, (_BYTE, _SHORT), (_SHORT, _SHORT)],
        partial(_bind, False),
    ),
    RowFunction(
        "LogSoftmax",
        _softmax_table,
        _softmax_terms,
        _log_softmax,
        _KEPT_TYPES,
        partial(_bind, True),
    ),
    RowFunction(
        "L2Norm",
        lambda source, is_signed: np.array([is_signed], np.int32),
        lambda rows: np.square(rows.values),
        _l2_norm,
        _KEPT_TYPES,
        setting="is_signed",
        needs_peak=False,
    ),
]

OPS = [info for function in _FUNCTIONS for info in row_ops(function)]
