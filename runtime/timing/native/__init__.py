"""The clock's twin in C."""

import ctypes
from collections.abc import Callable
from functools import cache

from qcompiler.host import built_library


@cache
def replay_function() -> Callable[..., float] | None:
    """Return `qc_replay`, if it was built."""
    if not (library := built_library(f"{__name__}._clock")):
        return None
    function = library.qc_replay
    array, count, real = ctypes.c_void_p, ctypes.c_int32, ctypes.c_double
    function.argtypes = [array, count, array, count, count, array, array, real, array, array, array]
    function.restype = real
    return function
