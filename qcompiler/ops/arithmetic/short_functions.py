"""The 16-bit logistic and tanh of LiteRT's integer LSTM, as tables. Results are in Q15."""

import math
from functools import cache

import numpy as np

from qcompiler.ops.arithmetic.fixed_point import rounding_shift
from qcompiler.qhpi import Array

_ONE = 32767
_SIZES = np.arange(32769)


def logistic(values: Array) -> Array:
    """Of Q12 values."""
    above = _logistic_table()[np.abs(values)]
    return np.where(values < 0, _ONE - above, above)


def tanh(values: Array, bits: int) -> Array:
    """Of values with `bits` fractional bits."""
    return np.asarray(np.sign(values) * _tanh_table(bits)[np.abs(values)])


@cache
def _logistic_table() -> Array:
    table = np.minimum(2 * _doubled_inverse(_decay(12)), _ONE)
    return np.where(_SIZES == 0, 1 << 14, table)


@cache
def _tanh_table(bits: int) -> Array:
    return np.asarray(np.minimum(4 * (_doubled_inverse(_decay(bits - 1)) - 2**13), _ONE))


def _q(real: float, bits: int = 15) -> int:
    return round(math.ldexp(real, bits))


def _product(a: Array | int, b: Array | int) -> Array:
    return np.asarray((np.multiply(a, b) + 2**14) >> 15)


def _decay(bits: int) -> Array:
    """Return exp(-size / 2**bits): a series about -1/8, then a factor for each higher bit."""
    quarter = 1 << bits - 2
    near = -_SIZES % quarter - quarter
    t = (near << 15 - bits) + 2**12
    square = _product(t, t)
    higher = rounding_shift(_product(square, square), 2) + _product(square, t)
    series = t + rounding_shift(_product(higher, _q(1 / 3)) + square, 1)
    result = np.minimum(_q(math.exp(-1 / 8)) + _product(_q(math.exp(-1 / 8)), series), _ONE)
    for power in range(-2, 15 - bits):
        further = _product(result, _q(math.exp(-(2.0**power))))
        result = np.where((near + _SIZES) >> (bits + power) & 1, further, result)
    return np.asarray(result)


def _doubled_inverse(values: Array) -> Array:
    """Return 2 / (1 + x) in Q13, by Newton's method."""
    half = (values + _ONE + 1) >> 1
    guess = _q(48 / 17, 13) + _product(half, _q(-32 / 17, 13))
    for _ in range(3):
        guess = guess + 4 * _product(guess, 2**13 - _product(half, guess))
    return guess
