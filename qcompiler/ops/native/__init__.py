"""The C kernels: a library for each `.c` file, with a function for each instruction set."""

import ctypes
import struct
from functools import cache

import numpy as np

from qcompiler.host import NATIVE_SETS, built_library
from qcompiler.qhpi import Array, NativeCall, RuntimeHandle


def native_call(
    handle: RuntimeHandle, library: str, function: str, *fields: int | float | Array
) -> NativeCall | None:
    """Bind `function` to a struct of 8-byte fields: int64_t, double, or a pointer to an array.

    Returns None where native code is not to be used, so that the NumPy twin runs.
    """
    address = _address(library, function, handle.instruction_set)
    if address is None:
        return None
    layout, pointers = _layout(tuple(map(type, fields)))
    values, arrays = list(fields), [np.ascontiguousarray(fields[at]) for at in pointers]
    for at, array in zip(pointers, arrays, strict=True):
        values[at] = array.ctypes.data
    return NativeCall(address, layout.pack(*values), arrays)


@cache
def _layout(kinds: tuple[type, ...]) -> tuple[struct.Struct, list[int]]:
    """Return the struct for fields of these types, and the positions of its pointers."""
    codes = "".join("d" if issubclass(kind, float) else "q" for kind in kinds)
    pointers = [at for at, kind in enumerate(kinds) if issubclass(kind, np.ndarray)]
    return struct.Struct(f"={codes}"), pointers


@cache
def _address(library: str, function: str, instruction_set: str) -> int | None:
    """Find the best of `function_avx512`, `function_avx2` and so on that the host may run."""
    loaded = built_library(f"{__name__}._{library}")
    if instruction_set not in NATIVE_SETS or not loaded:
        return None
    # An AVX-512 host may lack AVX-VNNI, so a kernel that has the one has the other too.
    names = (f"{function}_{name}" for name in NATIVE_SETS[NATIVE_SETS.index(instruction_set) :])
    found = next(getattr(loaded, name) for name in names if hasattr(loaded, name))
    return ctypes.cast(found, ctypes.c_void_p).value
