"""The clock's twin in C."""

import ctypes
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec


@cache
def replay_function() -> Callable[..., float] | None:
    """Return `qc_replay`, if it was built."""
    spec = find_spec(f"{__name__}._clock")
    if spec is None or spec.origin is None:
        return None
    function = ctypes.CDLL(spec.origin).qc_replay
    array, count, real = ctypes.c_void_p, ctypes.c_int32, ctypes.c_double
    function.argtypes = [array, count, array, count, count, array, array, real, array, array, array]
    function.restype = real
    return function
