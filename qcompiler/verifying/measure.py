"""How far one tensor is from another, and how near to the ends of its range."""

import math
from dataclasses import dataclass

import numpy as np

from qcompiler.qhpi import Array, fp16
from qcompiler.running.tensors import TensorSpec

_AS_INFINITY = 1e30
"""Masks are often written with the largest float."""
_PERCENT = 0.01


@dataclass(frozen=True)
class Difference:
    elements: int
    differing: int
    max_error: float
    """In steps for integers."""
    snr_db: float
    """The ratio of the reference's power to the error's: infinite if nothing differs."""


def difference(actual: Array, expected: Array, spec: TensorSpec) -> Difference:
    """Masked values of `actual` are left out.

    fp16 has no NaN and no infinity. So any value is right for the one, and a saturated value of
    the same sign for the other.
    """
    if actual.shape != expected.shape:
        count = max(actual.size, expected.size, 1)
        return Difference(count, count, math.inf, -math.inf)
    actual, expected = _computed_part(actual, expected)
    differs = (actual != expected) & (expected == expected)
    if expected.dtype.kind == "f" and (is_infinite := _is_infinite(expected)).any():
        signed = actual[is_infinite] * np.sign(expected[is_infinite])
        differs[is_infinite] &= ~(signed >= fp16.IEEE_MAX)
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
        signal = signal[signal < _AS_INFINITY]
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


def overflowed(actual: Array, expected: Array) -> Array:
    """Mark the floats that are past fp16's range in the reference, and were lost."""
    is_past = np.asarray(np.abs(expected) > fp16.IEEE_MAX)
    if is_past.any():
        is_past &= ~np.ma.getmaskarray(actual)
        with np.errstate(all="ignore"):
            is_past &= ~(np.abs(np.ma.getdata(actual) / expected - 1) < _PERCENT)
    return is_past


def passes_fp16(values: Array) -> bool:
    """Tell whether some floats are above IEEE's fp16. One value throughout is only a mask."""
    past = values[(values > fp16.IEEE_MAX) & np.isfinite(values)]
    return past.size == 1 or bool(past.size and np.ptp(past) > 0)


def underflows(values: Array) -> int:
    """Count the floats that are too small for fp16 to hold within a percent."""
    sizes = np.abs(values)
    small = sizes[(sizes > 0) & (sizes < fp16.SMALLEST_NORMAL)]
    return int(np.count_nonzero(np.abs(small.astype(np.float16) / small - 1) > _PERCENT))


def are_whole(values: Array) -> bool:
    return bool(np.all(np.rint(values) == values))


def rounded_integers(values: Array) -> int:
    """If all of these floats are whole numbers, count those that fp16 lacks."""
    if not are_whole(values):
        return 0
    held = values[np.abs(values) <= fp16.IEEE_MAX]
    return int(np.count_nonzero(held.astype(np.float16) != held))


def peak(values: Array) -> float | None:
    """Return the largest finite magnitude of a float tensor."""
    if values.dtype.kind != "f":
        return None
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def _is_infinite(values: Array) -> Array:
    with np.errstate(invalid="ignore"):  # Widening a signalling NaN would warn.
        return np.asarray(np.abs(values) >= np.float64(_AS_INFINITY))


def _computed_part(actual: Array, expected: Array) -> tuple[Array, Array]:
    if not isinstance(actual, np.ma.MaskedArray):
        return actual.ravel(), expected.ravel()
    return actual.compressed(), expected[~np.ma.getmaskarray(actual)]
