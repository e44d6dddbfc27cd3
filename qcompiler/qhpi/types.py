"""The enumerations and small values of `qhpi.h`, with the header's numbers."""

import math
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]
"""Sizes, or offsets, one for each dimension. Ranks below 4 are filled out with leading ones."""

MAX_RANK = 8
DEFAULT_PACKAGE = "q"
NO_TILING = 0xFFFFFFFF
"""In a required tile shape: this dimension must stay whole."""


class Status(IntEnum):
    """What a kernel or a registration returns. A kernel may also return None for success."""

    SUCCESS = 0
    UNSUPPORTED = 1
    ERROR_FATAL = 2
    REGISTRATION_WARNING = 3
    REGISTRATION_ERROR = 4


class ElementType(IntEnum):
    """How one element is stored. Types that start with Q are quantized."""

    UNKNOWN = 0
    QUINT8 = 1
    QUINT16 = 2
    QINT16 = 3
    FLOAT32 = 4
    INT32 = 5
    QINT32 = 6
    QINT8 = 7
    FLOAT16 = 8
    INT64 = 9
    ANY = 240
    INVALID = 241

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy type of the stored values."""
        return _DTYPES[self]

    @cached_property
    def size(self) -> int:
        """Bytes per element, or 0 for a type that stores nothing."""
        return _SIZES.get(self, 0)

    @cached_property
    def is_quantized(self) -> bool:
        return self.name.startswith("Q")

    @cached_property
    def is_float(self) -> bool:
        return self in (ElementType.FLOAT16, ElementType.FLOAT32)

    @classmethod
    def of(cls, dtype: np.dtype[Any]) -> "ElementType":
        """Return the type that stores `dtype`, or INVALID if none does."""
        return _TYPES.get(dtype, cls.INVALID)


_DTYPES: dict[ElementType, np.dtype[Any]] = {
    element: np.dtype(element.name.removeprefix("Q").lower())
    for element in ElementType
    if ElementType.UNKNOWN < element < ElementType.ANY
}
_SIZES = {element: dtype.itemsize for element, dtype in _DTYPES.items()}
_TYPES = {dtype: element for element, dtype in _DTYPES.items() if element != ElementType.QINT32}


class MemLoc(IntEnum):
    """Where a tensor may be, or is."""

    DDR_ONLY = 0
    TCM_ONLY = 1
    DDR_OR_TCM = 2
    INVALID = 0x7FFFFFFF


class Storage(IntEnum):
    """Whether a tensor is one run of bytes, or blocks behind a table."""

    DIRECT = 0
    INDIRECT = 1
    DIRECT_OR_INDIRECT = 2


class Resource(IntEnum):
    """The kind of thread that a kernel runs on."""

    MAIN = 1
    HVX = 2
    HMX = 4
    EXCLUSIVE = 0xF


class QuantParameters(NamedTuple):
    """real = (stored - zero_offset) * stepsize."""

    zero_offset: int = 0
    stepsize: float = 1.0

    def dequantize(self, stored: Array) -> Array:
        """Return the real values, as float32."""
        centred = stored.astype(np.int64) - self.zero_offset
        return np.asarray(centred.astype(np.float32) * np.float32(self.stepsize))

    def quantize(self, real: Array, dtype: np.dtype[Any]) -> Array:
        """Return the nearest stored values, with ties away from zero and saturation."""
        steps = (real.astype(np.float32) / np.float32(self.stepsize)).astype(np.float64)
        nearest = np.nan_to_num(np.trunc(steps + np.copysign(0.5, steps)), nan=-np.inf)
        limits = np.iinfo(dtype)
        return np.asarray(np.clip(nearest + self.zero_offset, limits.min, limits.max), dtype)


class OutputDef(NamedTuple):
    """One result of an op."""

    type: ElementType
    shape: Shape
    quant: QuantParameters = QuantParameters()

    def with_shape(self, shape: Shape) -> "OutputDef":
        return tuple.__new__(OutputDef, (self.type, tuple(shape), self.quant))  # Twice as fast.

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes of the elements, without any layout's padding."""
        return math.prod(self.shape) * self.type.size

    @property
    def is_error(self) -> bool:
        return self.type == ElementType.INVALID


def fill_rank(shape: Shape) -> Shape:
    """Fill a shape out to four dimensions with leading ones, as the HTP does."""
    return (1,) * (4 - len(shape)) + tuple(shape)
