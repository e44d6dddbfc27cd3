"""C libraries and mapped files, where hosts differ."""

import ctypes
import mmap
import sys
from functools import cache
from importlib.util import find_spec

from qcompiler.limits import MAX_COPIED_BYTES

NATIVE_SETS = ("amx", "avx512vnni", "avx512", "avxvnni", "avx2", "portable")
"""The instruction sets that C kernels are built for, the best first."""
IS_WINDOWS = sys.platform == "win32"


@cache
def c_library() -> ctypes.CDLL:
    """Return the C library that LiteRT's code calls."""
    return ctypes.CDLL("ucrtbase" if IS_WINDOWS else None)


def built_library(module: str) -> ctypes.CDLL | None:
    """Load one of our own, or return None if there was no C compiler to build it."""
    spec = find_spec(module)
    return ctypes.CDLL(spec.origin) if spec and spec.origin else None


def contents(descriptor: int) -> bytes | mmap.mmap:
    """Map a file that is not empty.

    Windows lets nobody replace a mapped file, so there all but a large one are copied.
    """
    mapping = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
    if IS_WINDOWS and len(mapping) <= MAX_COPIED_BYTES:
        with mapping:
            return mapping[:]
    return mapping
