"""How far one tensor is from another, and how near to the ends of its range."""

import math
from dataclasses import dataclass

import numpy as np

from qcompiler.qhpi import Array
from qcompiler.running.tensors import TensorSpec


@dataclass(frozen=True)
class Difference:
    elements: int
    differing: int
    max_error: float
    """In steps for integers."""
    snr_db: float
    """The ratio of the reference's power to the error's: infinite if nothing differs."""


def difference(actual: Array, expected: Array, spec: TensorSpec) -> Difference:
    if actual.shape != expected.shape:
        count = max(actual.size, expected.size, 1)
        return Difference(count, count, math.inf, -math.inf)
    actual, expected = _computed_part(actual, expected)
    # A NaN is right where the reference has one.
    differs = (actual != expected) & ((actual == actual) | (expected == expected))
    differing = int(np.count_nonzero(differs))
    if not differing:
        return Difference(actual.size, 0, 0.0, math.inf)
    if expected.dtype.kind not in "biufc":
        return Difference(actual.size, differing, math.inf, -math.inf)
    wide = np.result_type(expected.dtype, np.float64)
    zero = spec.quantization.zero_point if spec.quantization else 0
    with np.errstate(all="ignore"):
        errors = np.abs(actual[differs].astype(wide) - expected[differs])
        errors[np.isnan(errors)] = math.inf
        signal = np.abs(expected[np.isfinite(expected)].astype(wide) - zero)
        snr = 10 * np.log10(np.square(signal).sum() / np.square(errors).sum())
    return Difference(actual.size, differing, float(errors.max()), float(snr))


def saturation(values: Array, spec: TensorSpec) -> float | None:
    """Return the share of a quantized tensor that lies at an end of its type's range.

    An end that stands for zero is not counted: it is where a ReLU is meant to leave its values.
    """
    if not spec.quantization or values.dtype.kind not in "iu" or not values.size:
        return None
    values, limits = np.ma.compressed(values), np.iinfo(values.dtype)
    ends = {limits.min, limits.max} - {spec.quantization.zero_point}
    return sum(int(np.count_nonzero(values == end)) for end in ends) / values.size


def overflows(actual: Array, expected: Array) -> int:
    """Count the floats that are infinite or NaN where the reference's are numbers."""
    if actual.dtype.kind != "f" or actual.shape != expected.shape:
        return 0
    actual, expected = _computed_part(actual, expected)
    return int(np.count_nonzero(~np.isfinite(actual) & np.isfinite(expected)))


def peak(values: Array) -> float | None:
    """Return the largest finite magnitude of a float tensor."""
    if values.dtype.kind != "f":
        return None
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def _computed_part(actual: Array, expected: Array) -> tuple[Array, Array]:
    if not isinstance(actual, np.ma.MaskedArray):
        return actual.ravel(), expected.ravel()
    return actual.compressed(), expected[~actual.mask]
