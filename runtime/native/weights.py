"""Converts a model's constants to the types that ops compute on."""

import ctypes
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec

import numpy as np
from numpy.typing import DTypeLike

from qcompiler.qhpi import Array


@np.errstate(over="ignore")  # What overflows fp16 reads as 65,536, as on the HTP.
def converted(values: Array, dtype: DTypeLike) -> Array:
    """`astype` without a needless copy, and several times as fast from float32 to float16."""
    is_rounding = values.dtype == np.float32 and dtype == np.float16 and values.flags.c_contiguous
    if not is_rounding or not (function := _round_to_halves()):
        return values.astype(dtype, copy=False)
    halves = np.empty(values.shape, np.float16)
    done = function(values.ctypes.data, halves.ctypes.data, values.size)
    halves.reshape(-1)[done:] = values.reshape(-1)[done:]
    return halves


@cache
def _round_to_halves() -> Callable[[int, int, int], int] | None:
    spec = find_spec(f"{__package__}._weights")
    if spec is None or spec.origin is None:
        return None
    function = ctypes.CDLL(spec.origin).qc_round_to_halves
    function.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]
    function.restype = ctypes.c_size_t
    return function
