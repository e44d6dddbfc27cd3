"""Smooth functions of quantized values, from the same tables that LiteRT samples."""

import ctypes
import math
from collections.abc import Callable
from functools import cache

import numpy as np

from qcompiler.host import c_library
from qcompiler.ops.arithmetic.fixed_point import round_away
from qcompiler.ops.elementwise.operand import Definition, Operand, saturated
from qcompiler.qhpi import Array, OutputDef

Curve = Callable[[Array], Array]
"""A function of float32 arrays."""

_SEGMENTS = 512
_FEW = 2 * _SEGMENTS


def from_c_library(name: str, in_bulk: Curve) -> Curve:
    """Return a function that fills tables with the C library's own last bit, as LiteRT's have."""

    def curve(values: Array) -> Array:
        if values.size > _FEW:
            return in_bulk(values)
        results = map(_c_function(name), values.ravel().tolist())
        return np.fromiter(results, np.float32).reshape(values.shape)

    return curve


@cache
def _c_function(name: str) -> Callable[[float], float]:
    return ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)((name, c_library()))


def sampled(curve: Curve) -> Definition:
    """Define a function by its value at each byte, or between 513 samples for 16 bits."""

    def definition(result: OutputDef, x: Operand) -> Array:
        if x.stored.itemsize > 1:
            return _interpolated(curve, result, x)
        every_byte = Operand(np.arange(256, dtype=np.uint8).view(x.stored.dtype), x.quant)
        steps = round_away(curve(every_byte.real) * (1 / np.float32(result.quant.stepsize)))
        return np.asarray(saturated(steps, result)[x.stored.view(np.uint8)])

    return definition


def _interpolated(curve: Curve, result: OutputDef, x: Operand) -> Array:
    ends = np.array([-32768, 32767])
    (first, last), (lowest, highest) = x.quant.dequantize(ends), result.quant.dequantize(ends)
    width, gain = (last - first) / _SEGMENTS, 65536 / (highest - lowest)
    knots = first + np.arange(_SEGMENTS + 1, dtype=np.float32) * width
    exact = curve(knots) * gain
    samples = round_away(exact[:-1])
    # Each sample takes up half of the error in the middle of its segment.
    middles = round_away(curve(knots[:-1] + width / 2) * gain)
    samples -= round_away((round_away((exact[1:] + samples) / 2) - middles) / 2)
    samples = np.append(samples, round_away(curve(last[None]) * gain))
    table = np.clip(np.nan_to_num(samples), -32768, 32767).astype(np.int64)
    segment, within = np.divmod(x.stored.astype(np.int64) + 32768, 128)
    slope = (table[segment + 1] - table[segment]).astype(np.int16)
    return np.asarray(table[segment] + ((slope * within + 64) >> 7))


def sigmoid_16(_: OutputDef, x: Operand) -> Array:
    """The result has a stepsize of 2**-15, whatever it declares."""
    position = _position(x, (0,))
    level = _sigmoid_level(np.abs(position), 9, 0x7FFF << 10)
    return np.where(position >= 0, level + 512, 2**25 - level + 511) >> 10


def tanh_16(_: OutputDef, x: Operand) -> Array:
    """The result has a stepsize of 2**-15, whatever it declares."""
    position = _position(x, (0, 1))
    level = _sigmoid_level(np.abs(position), 8, 0xFFFF << 8) - 2**23
    return np.asarray(np.where(position >= 0, level + 128, 127 - level) >> 8)


def _power_of_two(step: float) -> int | None:
    """Return the exponent of a stepsize that LiteRT takes for a power of two."""
    exponent = math.log2(step)
    return round(exponent) if abs(exponent - round(exponent)) < 1e-3 else None


def _position(x: Operand, exact_shifts: tuple[int, ...]) -> Array:
    """Return the input in steps of 1 / (3 * 4096)."""
    shift = _power_of_two(x.step * 4096)
    if shift is not None and shift in exact_shifts:
        return np.asarray(x.centred * 3 << shift)
    gain, shift = min(x.step * 4096 * 3, 2**30), 0
    while gain <= 32767 / 2 and shift <= 30:
        gain, shift = 2 * gain, shift + 1
    return np.asarray((x.centred * int(gain) + (1 << shift >> 1)) >> shift)


def _sigmoid_level(position: Array, bits: int, ceiling: int) -> Array:
    """Interpolate the sigmoid, sampled at each 24th, between samples that are 2**bits apart."""
    exact = 65536 / (1 + np.exp(np.arange(513) / -48))
    knots, middles = exact[::2], exact[1::2]
    table = np.rint(knots[:-1] + (middles - (knots[:-1] + knots[1:]) / 2) / 2).astype(np.int64)
    table[-1] = 0xFFFF
    segment = np.minimum(position >> bits, 254)
    rise = (table[segment + 1] - table[segment]) * (position - (segment << bits))
    return np.where(position >> bits > 254, ceiling, (table[segment] << bits) + rise)
