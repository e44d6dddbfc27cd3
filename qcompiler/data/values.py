"""Real values, and the form in which each model stores them."""

from collections.abc import Sequence

import numpy as np

from qcompiler.errors import InputError
from qcompiler.qhpi import Array
from qcompiler.running.tensors import TensorSpec

_CHANNEL_MOVES = ((0, 2, 3, 1), (0, 3, 1, 2))


def is_quantized(spec: TensorSpec) -> bool:
    return spec.quantization is not None and spec.dtype.kind in "iu"


def dequantized(values: Array, spec: TensorSpec) -> Array:
    """Return the real values of a quantized tensor. Any other array comes back as it is."""
    if not spec.quantization or values.dtype.kind not in "iu":
        return values
    scale, zero_point = spec.quantization
    real = np.promote_types(values.dtype, np.float32).type
    result: Array = np.asanyarray((values.astype(real) - real(zero_point)) * real(scale))
    return result


def quantized(real: Array, spec: TensorSpec) -> Array:
    """Round half away from zero and saturate, as LiteRT's QUANTIZE does."""
    assert spec.quantization
    scale, zero_point = spec.quantization
    if np.isnan(real).any():
        raise InputError(f"it holds NaN, which the quantized input {spec.name!r} cannot")
    limits = np.iinfo(spec.dtype)
    with np.errstate(all="ignore"):
        steps = (real / np.float32(scale)).astype(np.float64)
        rounded = np.trunc(steps + np.copysign(0.5, steps)) + zero_point
        return np.asarray(np.clip(rounded, limits.min, limits.max), spec.dtype)


def shaped(values: Array, shape: Sequence[int]) -> Array | None:
    """Add or drop axes of size 1, and move an image's channels, if that gives `shape`."""
    if _long_axes(values.shape) == _long_axes(shape):
        return values.reshape(shape)
    batch = values[None] if values.ndim == 3 else values
    if batch.ndim == 4:
        for order in _CHANNEL_MOVES:
            if (moved := batch.transpose(order)).shape == tuple(shape):
                return moved
    return None


def fits(given: Sequence[int], shape: Sequence[int]) -> bool:
    """Whether `shaped` takes an array of the shape `given`."""
    return shaped(np.broadcast_to(np.int8(0), given), shape) is not None


def _long_axes(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def for_input(values: Array, spec: TensorSpec) -> Array:
    """Return a sample's array in an input's shape: real values, or else the input's own type."""
    if (array := shaped(values, spec.shape)) is None:
        raise InputError(f"it has the shape {list(values.shape)}, and {_takes(spec)}")
    given = array.dtype.newbyteorder("=")
    if spec.dtype.kind == "O":
        return array
    if given == spec.dtype:
        return np.array(array, given, order="C")
    if given.kind == "f" and is_quantized(spec):
        return np.array(array, np.float32, order="C")
    # Narrow integers are most likely pixels, or quantized for some other model.
    is_narrow = given.kind in "iu" and given.itemsize < 4
    if given.kind in "iu" and (is_quantized(spec) or (is_narrow and spec.dtype.kind == "f")):
        pixels = ", or give mean and std if they are pixels" * (given == np.uint8)
        raise InputError(f"it holds {given}, and {_takes(spec)}: save real values{pixels}")
    return _cast(array, spec)


def converted(values: Array, source: TensorSpec, target: TensorSpec) -> Array:
    """Return what `target` takes for values that were read for `source`, of the same meaning."""
    if (array := shaped(values, target.shape)) is None:
        raise InputError(f"it has the shape {list(values.shape)}, and {_takes(target)}")
    is_stored = array.dtype == target.dtype and source.quantization == target.quantization
    if is_stored or target.dtype.kind == "O":
        return np.asarray(array, order="C")
    real = dequantized(array, source)
    return np.asarray(
        quantized(real, target) if is_quantized(target) else _cast(real, target), order="C"
    )


def _cast(array: Array, spec: TensorSpec) -> Array:
    if array.dtype.kind in "biuf" or array.dtype.kind == spec.dtype.kind:
        with np.errstate(all="ignore"):
            cast = array.astype(spec.dtype, order="C")
        if spec.dtype.kind in "fc" or np.array_equal(cast, array):
            return np.asarray(cast)
    raise InputError(f"its {array.dtype} values do not fit, as {_takes(spec)}")


def _takes(spec: TensorSpec) -> str:
    return f"input {spec.name!r} takes {spec}"
