"""The C loop that runs native calls and transfers."""

import ctypes
from bisect import bisect_right
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from qcompiler.qhpi import NativeCall

_WORST_FIRST = ("numpy", "portable", "avx2", "avx512", "avx512vnni", "amx")
_NO_CALL = NativeCall(0, b"")


class LoopEntry(NamedTuple):
    """One native call in the loop's table."""

    call: NativeCall
    slices: int
    shared: bool
    """Whether it is long enough to be worth several host threads."""


def instruction_sets() -> list[str]:
    """List what kernels can use on this host, best first. The last is "numpy": no native code."""
    library = _library()
    return list(_WORST_FIRST[library.qc_instruction_level() if library else 0 :: -1])


@cache
def copy_function() -> int | None:
    """Return the address of the native call that makes a transfer, if the loop was built."""
    library = _library()
    return ctypes.cast(library.qc_copy, ctypes.c_void_p).value if library else None


class Loop:
    """A table of steps, with None for each task that Python runs. One run uses it at a time."""

    def __init__(self, steps: Sequence[LoopEntry | None]) -> None:
        library = _library()
        assert library
        self._library = library
        self._steps = steps  # They keep alive what their arguments point at.
        calls = [step.call.sequence() if step else [_NO_CALL] for step in steps]
        self._first_rows = [0, *accumulate(map(len, calls))]
        flat = [(step, call) for step, own in zip(steps, calls, strict=True) for call in own]
        blocks = [call.arguments + bytes(-len(call.arguments) % 8) for _, call in flat]
        self._arguments = np.frombuffer(b"".join(blocks), np.int64).copy()
        self._first_words = [0, *accumulate(len(block) // 8 for block in blocks)]
        rows, address = [], self._arguments.ctypes.data
        for (step, call), block in zip(flat, blocks, strict=True):
            if step:
                parts = 0 if call.divisible else step.slices
                rows.append((call.function, address, parts, step.shared))
            else:
                rows.append((0, 0, 0, False))
            address += len(block)
        self._table = np.array(rows, np.uint64)
        self._table_address = self._table.ctypes.data
        self._status = ctypes.c_uint32()
        self._pool = ctypes.c_void_p()

    def run(self, start: int, stop: int, threads: int) -> tuple[int, int]:
        """Run steps for a while. Return the next one and 0, or the failed one and its status."""
        row, end = self._first_rows[start], self._first_rows[stop]
        while True:
            row = self._library.qc_run(
                self._table_address, row, end, threads, self._pool, self._status
            )
            reached = bisect_right(self._first_rows, row) - 1
            if self._status.value or row == self._first_rows[reached]:
                return reached, self._status.value

    def arguments(self, step: int) -> memoryview:
        """Return the words that a step's call is given, which may be changed between runs."""
        row = self._first_rows[step]
        return self._arguments[self._first_words[row] : self._first_words[row + 1]].data

    def end_threads(self) -> None:
        """End the threads that `run` started."""
        if self._pool:
            self._library.qc_end_pool(self._pool)


@cache
def _library() -> ctypes.CDLL | None:
    spec = find_spec(f"{__name__}._loop")
    if spec is None or spec.origin is None:
        return None
    library = ctypes.CDLL(spec.origin)
    pool, status = ctypes.POINTER(ctypes.c_void_p), ctypes.POINTER(ctypes.c_uint32)
    library.qc_run.argtypes = [ctypes.c_void_p, *[ctypes.c_int64] * 3, pool, status]
    library.qc_run.restype = ctypes.c_int64
    library.qc_end_pool.argtypes = [pool]
    library.qc_end_pool.restype = None
    return library
