"""What elementwise functions are defined on: arrays of stored values, with their quantization."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qcompiler.ops.arithmetic.fixed_point import scale_double
from qcompiler.qhpi import Array, OutputDef, QuantParameters
from qcompiler.qhpi.fp16 import convert


class Operand(NamedTuple):
    stored: Array
    quant: QuantParameters = QuantParameters()

    @property
    def centred(self) -> Array:
        """The stored integers, less the zero offset."""
        return self.stored.astype(np.int64) - self.quant.zero_offset

    @property
    def step(self) -> float:
        return self.quant.stepsize

    @property
    def real(self) -> Array:
        if self.stored.dtype.kind == "f":
            return convert(self.stored, np.float32)
        return self.quant.dequantize(self.stored)


Definition = Callable[..., Array]
"""`definition(result: OutputDef, *operands: Operand)` gives the stored results."""


def multiplier(real: float) -> tuple[int, int]:
    """A quick `split_multiplier` of one number. No scale takes the exponent beyond a shift."""
    fraction, exponent = math.frexp(real if 0 <= real < 2**29 else 2**29)
    mantissa = math.floor(fraction * 2**31 + 0.5)
    if mantissa == 2**31:
        mantissa, exponent = 2**30, exponent + 1
    return (mantissa, exponent) if exponent >= -31 else (0, 0)


def scaled(values: Array, real: float) -> Array:
    return scale_double(values, *multiplier(real))


def saturated(centred: Array, result: OutputDef) -> Array:
    """Return the stored values for a number of steps from zero."""
    limits = np.iinfo(result.type.dtype)
    stored = np.clip(centred + result.quant.zero_offset, limits.min, limits.max)
    return np.asarray(stored, result.type.dtype)
