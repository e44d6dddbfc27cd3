"""The Python side of `invoke.c`, by which LiteRT runs short partitions itself."""

import ctypes
from collections.abc import Mapping, Sequence
from ctypes import POINTER, Structure, c_int64, c_void_p
from functools import cache
from typing import Any

import numpy as np

from qcompiler.host import built_library
from qcompiler.litert.bridge import INVOKE, forever
from qcompiler.litert.structs import StatusFunction, TfLiteTensor
from qcompiler.runtime.edges import NativeRun


class Gate(Structure):
    _fields_ = (("threads", c_int64), ("generation", c_int64))


class Shortcut(Structure):
    """A kernel's `user_data`. Until it is filled, and after `clear`, Python is called."""

    _fields_ = (
        ("in_python", StatusFunction),
        ("gate", POINTER(Gate)),
        ("generation", c_int64),
        ("partitions", c_void_p),
        ("count", c_int64),
    )

    def __init__(self, gate: Gate) -> None:
        super().__init__(INVOKE, ctypes.pointer(gate))

    def fill(self, runs: Sequence[tuple[NativeRun, Sequence[int]]], own: Mapping[int, int]) -> None:
        """Each run comes with its tensors. `own` has the addresses of those that LiteRT lacks."""
        size, field = ctypes.sizeof(TfLiteTensor), TfLiteTensor.data.offset
        rows, kept = [], []
        for run, tensors in runs:
            edges = np.array([(at * size + field, own.get(at, 0)) for at in tensors], np.int64)
            rows.append((run.function, run.program, edges.ctypes.data, len(tensors)))
            kept.append((run, edges))
        table = np.array(rows, np.int64)
        self.clear()
        self._kept = table, kept
        self.generation, self.partitions = self.gate.contents.generation, table.ctypes.data
        self.count = len(rows)

    def clear(self) -> None:
        self.count = 0


@cache
def invoke_function() -> Any:
    """Return the `invoke` of kernels whose `user_data` is a `Shortcut`."""
    library = built_library(f"{__name__}._invoke")
    return forever(StatusFunction(("qc_invoke", library))) if library else INVOKE
