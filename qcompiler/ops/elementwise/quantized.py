"""LiteRT's fixed-point arithmetic for quantized elementwise ops. Each is a `Definition`."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from qcompiler.ops.arithmetic.fixed_functions import bit_length, inverse_root, reciprocal
from qcompiler.ops.arithmetic.fixed_point import (
    high_product,
    rounding_shift,
    scale_double,
    split_multiplier,
)
from qcompiler.ops.elementwise.operand import Definition, Operand, multiplier, saturated, scaled
from qcompiler.qhpi import Array, OutputDef


@lru_cache(maxsize=1024)
def sum_scaling(a: float, b: float, result: float, size: int) -> tuple[int, float, float, float]:
    """Return the bits that the terms of a sum are raised by, their multipliers, and the sum's."""
    bits, common = 20 if size == 1 else 15, 2 * max(a, b)
    return bits, a / common, b / common, common / (2**bits * result)


def _sum(result: OutputDef, a: Operand, b: Operand, sign: int) -> Array:
    bits, first, second, last = sum_scaling(a.step, b.step, result.quant.stepsize, result.type.size)
    total = scaled(a.centred << bits, first) + sign * scaled(b.centred << bits, second)
    return saturated(scaled(total, last), result)


def add(result: OutputDef, a: Operand, b: Operand) -> Array:
    return _sum(result, a, b, 1)


def subtract(result: OutputDef, a: Operand, b: Operand) -> Array:
    return _sum(result, a, b, -1)


def multiply(result: OutputDef, a: Operand, b: Operand) -> Array:
    return saturated(scaled(a.centred * b.centred, a.step * b.step / result.quant.stepsize), result)


def divide(result: OutputDef, a: Operand, b: Operand) -> Array:
    """LiteRT refuses to divide by zero, and its shift is undefined outside 0 to 31 bits, as for
    some quotients under half a step. Here the quotient saturates, or rounds to zero."""
    dividend, divisor = np.where(b.centred < 0, -a.centred, a.centred), np.abs(b.centred)
    bits = bit_length(divisor)
    headroom = 31 - bit_length(np.where(dividend < 0, ~dividend, dividend))
    quotient = high_product(dividend << headroom, reciprocal((divisor << (32 - bits)) - 2**31))
    mantissa, exponent = split_multiplier(a.step / (b.step * result.quant.stepsize))
    product, shift = high_product(quotient, mantissa), headroom + bits - 1 - exponent
    steps = rounding_shift(product, np.clip(shift, 0, 33))
    return saturated(np.where(divisor == 0, dividend << 16, steps), result)


def squared_difference(result: OutputDef, a: Operand, b: Operand) -> Array:
    common = 2 * max(a.step, b.step)
    gap = scaled(a.centred << 7, a.step / common) - scaled(b.centred << 7, b.step / common)
    return saturated(scaled(gap * gap, common * common / (2**14 * result.quant.stepsize)), result)


def prelu(result: OutputDef, x: Operand, alpha: Operand) -> Array:
    return np.where(x.centred >= 0, requantize(result, x), multiply(result, x, alpha))


def comparison(compare: Callable[[Array, Array], Array]) -> Definition:
    """LiteRT compares real values rounded to 1/256."""
    return lambda _, a, b: compare(scaled(a.centred << 8, a.step), scaled(b.centred << 8, b.step))


def requantize(result: OutputDef, x: Operand) -> Array:
    return saturated(scaled(x.centred, x.step / result.quant.stepsize), result)


def shift_right(result: OutputDef, x: Operand, bits: Operand) -> Array:
    return saturated(rounding_shift(x.centred, np.clip(bits.stored, 0, 31)), result)


def relu_min_max(result: OutputDef, x: Operand, low: Operand, high: Operand) -> Array:
    bounds = (result.quant.quantize(bound.real, result.type.dtype) for bound in (low, high))
    return np.asarray(np.clip(requantize(result, x), *bounds))


def relu(result: OutputDef, x: Operand) -> Array:
    return np.maximum(requantize(result, x), saturated(np.zeros(()), result))


def leaky_relu(result: OutputDef, x: Operand, alpha: Operand) -> Array:
    slope = alpha.real.item()
    below = scaled(x.centred, x.step * abs(slope) / result.quant.stepsize)
    negative = saturated(-below if slope < 0 else below, result)
    return np.where(x.centred >= 0, requantize(result, x), negative)


def absolute(result: OutputDef, x: Operand) -> Array:
    return saturated(scaled(np.abs(x.centred), x.step / result.quant.stepsize), result)


def sqrt(result: OutputDef, x: Operand) -> Array:
    """LiteRT truncates the root, and refuses negative inputs. Here they count as zero."""
    steps = np.sqrt(np.maximum(x.real, 0)) / np.float32(result.quant.stepsize)
    return saturated(np.trunc(steps), result)


def rsqrt(result: OutputDef, x: Operand) -> Array:
    """For 8 bits. LiteRT refuses negative inputs. Here they count as zero."""
    mantissa, exponent = inverse_root(x.centred)
    inverse = scale_double(1, mantissa, exponent + 20)
    steps = scaled(inverse, 1 / (x.step**0.5 * result.quant.stepsize) / 2**20)
    return saturated(np.where(x.centred > 0, steps, 256), result)


def hard_swish(result: OutputDef, x: Operand) -> Array:
    """For 8 bits, in 16-bit fixed point."""

    def scaled_short(values: Array, mantissa: int) -> Array:
        return np.asarray((values * min((mantissa + 2**15) >> 16, 32767) + 2**14) >> 15)

    def short(values: Array) -> Array:
        return np.asarray(np.clip(values, -32768, 32767))

    value, fine_step = x.centred * 128, np.float32(x.step) / 128
    mantissa, exponent = multiplier(float(fine_step / np.float32(3 / 32768)))
    if exponent > 0:
        gate = short(2 * scaled_short(short(value << (exponent - 1)), mantissa))
    else:
        gate = rounding_shift(scaled_short(value, mantissa), -exponent)
    mantissa, exponent = multiplier(float(fine_step / np.float32(result.quant.stepsize)))
    product = np.trunc(((gate + 32768) >> 1) * scaled_short(value, mantissa) / 32768)
    return saturated(rounding_shift(product * 2 ** max(exponent, 0), max(-exponent, 0)), result)
