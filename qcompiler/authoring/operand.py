"""A tensor of a case, in real values, and as a model has it."""

from typing import NamedTuple

import numpy as np

from qcompiler.qhpi import Array, ElementType, OutputDef, QuantParameters
from qcompiler.qhpi.fp16 import convert
from qcompiler.tflite.records import Quantization, Tensor

LEAST_RANGE = 0.25
"""A few results near zero must not set a tolerance that no kernel could meet."""


class Operand(NamedTuple):
    definition: OutputDef
    real: Array
    is_constant: bool = False

    def stored(self) -> Array:
        """Return the nearest values that the definition can hold."""
        element, _, quant = self.definition
        if element.is_quantized:
            return quant.quantize(self.real, element.dtype)
        return np.array(convert(self.real, element.dtype))

    def rounded(self) -> "Operand":
        return self._replace(real=real_values(self.definition, self.stored()))

    def in_file(self, is_signed: bool) -> Array:
        """Return the values as a model has them."""
        stored = self.stored()
        if self.definition.type == ElementType.QUINT8 and is_signed:
            return (stored ^ np.uint8(128)).view(np.int8)
        return stored.astype(np.float32) if self.definition.type.is_float else stored

    def from_file(self, data: Array, is_signed: bool) -> Array:
        """Return the real values of a model's bytes."""
        values = data.view(self.in_file(is_signed).dtype).reshape(self.real.shape)
        stored = values.view(np.uint8) ^ np.uint8(128) if values.dtype == np.int8 else values
        return real_values(self.definition, stored)

    def tensor(self, index: int, is_signed: bool) -> Tensor:
        values, (element, shape, quant) = np.asarray(self.in_file(is_signed)), self.definition
        values.flags.writeable = False
        zero_point = quant.zero_offset - (128 if values.dtype == np.int8 else 0)
        found = Quantization((quant.stepsize,), (zero_point,)) if element.is_quantized else None
        data = values if self.is_constant else None
        return Tensor(index, f"t{index}", values.dtype.name.upper(), tuple(shape), found, data)


def real_values(definition: OutputDef, stored: Array) -> Array:
    element, _, quant = definition
    if element.is_quantized:
        return np.asarray((stored.astype(np.float64) - quant.zero_offset) * quant.stepsize)
    return convert(stored, np.float64) if element.is_float else stored


def bounds(real: Array) -> tuple[float, float]:
    finite = real[np.isfinite(real)]
    return float(finite.min(initial=0)), float(finite.max(initial=0))


def spanning(element: ElementType, real: Array) -> QuantParameters:
    low, high = bounds(real)
    if element == ElementType.QUINT8:
        step = float(np.float32(max(high - low, LEAST_RANGE) / 254))
        return QuantParameters(int(np.ceil(-low / step)), step)
    if element == ElementType.QINT16:
        return QuantParameters(0, float(np.float32(max(high, -low, LEAST_RANGE) / 32767)))
    return QuantParameters()
