"""DMA transfers, as copies of runs of bytes."""

import struct
from collections.abc import Mapping
from functools import cached_property

import numpy as np

from qcompiler.qhpi import Array, NativeCall
from qcompiler.runtime import native
from qcompiler.runtime.memory import Arenas
from qcompiler.runtime.program import Transfer

_LEAST_PREFETCHED_BYTES = 16 << 10


class BoundTransfer:
    """A transfer as runs of bytes along strided axes. `check_program` has seen that they fit."""

    def __init__(self, transfer: Transfer, arenas: Arenas) -> None:
        self._transfer, self._arenas = transfer, arenas
        self._source_at = self._target_at = 0
        self._axes = [
            (arenas.geometry(transfer.source).nbytes if all(transfer.extent) else 0, 1, 1)
        ]
        """Each one's count, and its steps in the source and the target. The run comes first."""
        if transfer.extent and all(transfer.extent):
            self._narrow_to_box()

    @property
    def loop_call(self) -> NativeCall | None:
        """The same copy as a native call, with the arguments of `struct copy` in loop.c."""
        if not (function := native.function_address("qc_copy")):
            return None
        source = self._arenas.address(self._transfer.source) + self._source_at
        target = self._arenas.address(self._transfer.target) + self._target_at
        fields = [source, target, self._axes[0][0], len(self._axes) - 1]
        for axis in self._axes[1:]:
            fields += axis
        return NativeCall(function, struct.pack(f"{len(fields)}q", *fields), self._arenas)

    @property
    def cold_run(self) -> tuple[int, int]:
        """The address and size of the source, if that is one run which is unlikely to be cached."""
        source, arenas = self._transfer.source, self._arenas
        if self._axes[1:] or not (source in arenas.apart or arenas.is_constant(source)):
            return 0, 0
        return arenas.address(source) + self._source_at, self._axes[0][0]

    def run(self, srm_context: int) -> None:
        np.copyto(*self._ends)

    @cached_property
    def _ends(self) -> tuple[Array, Array]:
        counts, source_steps, target_steps = zip(*reversed(self._axes), strict=True)
        source, target = map(self._arenas.bytes_of, (self._transfer.source, self._transfer.target))
        return (
            np.ndarray(counts, np.uint8, target, self._target_at, target_steps),
            np.ndarray(counts, np.uint8, source, self._source_at, source_steps),
        )

    def _narrow_to_box(self) -> None:
        transfer = self._transfer
        source, target = map(self._arenas.geometry, (transfer.source, transfer.target))
        axes = self._axes = [(source.item_size, 1, 1)]
        for axis in zip(
            transfer.extent[::-1], source.strides[::-1], target.strides[::-1], strict=True
        ):
            count, source_step, target_step = axes[-1]
            if axis[1:] == (count * source_step, count * target_step):
                axes[-1] = (count * axis[0], source_step, target_step)
            elif axis[0] > 1:
                axes.append(axis)
        self._source_at = source.offset(transfer.source_start)
        self._target_at = target.offset(transfer.target_start)


def next_loads(transfers: Mapping[int, BoundTransfer], tasks: int) -> list[tuple[int, int]]:
    """Return, for each task, the source of the first large load after it."""
    loads = [(0, 0)]
    for index in range(tasks - 1, 0, -1):
        run = transfers[index].cold_run if index in transfers else (0, 0)
        loads.append(run if run[1] >= _LEAST_PREFETCHED_BYTES else loads[-1])
    return loads[::-1]
