"""The HTP's fp16, which has no infinity and no NaN.

Its bits are IEEE's up to 65,504. The top exponent holds numbers too, up to 131,008, where results
saturate. NumPy's float16 carries the bits, but only `convert` reads them all rightly.
"""

from functools import cache

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from qcompiler.qhpi.types import Array

IEEE_MAX = 65504.0
MAX = 131008.0
INFINITY = 65536.0
"""What the bits of IEEE's infinity stand for. Constants and matrix products saturate here."""
SMALLEST = 2.0**-24
SMALLEST_NORMAL = 2.0**-14

_TOP_EXPONENT, _EXPONENT_STEP = 0x7C00, 0x0400


def convert(values: ArrayLike, dtype: DTypeLike) -> Array:
    """`astype` without a needless copy, for which float16 is the HTP's. A NaN is stored as 0."""
    values = np.asarray(values)
    if values.dtype == dtype:
        return values
    if values.dtype == np.float16:
        values = np.asarray(_values().take(values.view(np.uint16)))
    return _rounded(values) if np.dtype(dtype) == np.float16 else values.astype(dtype, copy=False)


def as_ieee(stored: Array) -> Array:
    """Give each value past 65,504 as an infinity of its sign, which NumPy would take for a NaN."""
    is_past = np.isnan(stored)
    return (
        np.where(is_past, np.copysign(np.float16("inf"), stored), stored)
        if is_past.any()
        else stored
    )


@cache
def _values() -> Array:
    bits = np.arange(1 << 16, dtype=np.uint16)
    is_top = _is_top(bits)
    bits[is_top] -= _EXPONENT_STEP
    return np.asarray(np.ldexp(bits.view(np.float16).astype(np.float32), is_top))


def _rounded(values: Array) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        stored = values.astype(np.float16)
    bits = stored.view(np.uint16)
    if (is_top := _is_top(bits)).any():
        large = np.nan_to_num(values[is_top].astype(np.float64)).clip(-MAX, MAX)
        halved = (large / 2).astype(np.float16).view(np.uint16)
        bits[is_top] = np.where(large == 0, 0, halved + _EXPONENT_STEP)
    return stored


def _is_top(bits: Array) -> Array:
    return np.asarray(bits & _TOP_EXPONENT == _TOP_EXPONENT)
