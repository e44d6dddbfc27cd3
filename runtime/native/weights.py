"""Converts a model's constants to the types that ops compute on."""

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.typing import DTypeLike

from qcompiler.host import built_library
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
    if not (library := built_library(f"{__package__}._weights")):
        return None
    function = library.qc_round_to_halves
    function.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]
    function.restype = ctypes.c_size_t
    return function
