"""The C loop that runs native calls and transfers."""

import ctypes
from bisect import bisect_right
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from qcompiler.host import NATIVE_SETS, built_library
from qcompiler.qhpi import Array, NativeCall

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
    usable = library.qc_instruction_sets() if library else 1
    worst_first = ("numpy", *reversed(NATIVE_SETS))  # As the bits are numbered.
    return [name for bit, name in enumerate(worst_first) if usable >> bit & 1][::-1]


@cache
def function_address(name: str) -> int:
    """Return where a function of `loop.c` is, or 0 if that was not built."""
    library = _library()
    return (library and ctypes.cast(library[name], ctypes.c_void_p).value) or 0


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
        self.table = np.array(rows, np.uint64)
        self._table_address = self.table.ctypes.data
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

    def arguments(self, step: int) -> Array:
        """Return the words that a step's call is given, which may be changed between runs."""
        row = self._first_rows[step]
        return self._arguments[self._first_words[row] : self._first_words[row + 1]]

    def end_threads(self) -> None:
        """End the threads that `run` started."""
        if self._pool:
            self._library.qc_end_pool(self._pool)


@cache
def _library() -> ctypes.CDLL | None:
    if not (library := built_library(f"{__name__}._loop")):
        return None
    pool, status = ctypes.POINTER(ctypes.c_void_p), ctypes.POINTER(ctypes.c_uint32)
    library.qc_run.argtypes = [ctypes.c_void_p, *[ctypes.c_int64] * 3, pool, status]
    library.qc_run.restype = ctypes.c_int64
    library.qc_end_pool.argtypes = [pool]
    library.qc_end_pool.restype = None
    return library
