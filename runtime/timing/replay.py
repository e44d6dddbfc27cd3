"""One schedule under many machines: its length, and how that divides among their figures."""

from itertools import pairwise

import numpy as np

from qcompiler.qhpi import Array, Machine, Work
from qcompiler.runtime.program import Launch, Program, Transfer
from qcompiler.runtime.timing.costs import PRODUCTS, RATES
from qcompiler.runtime.timing.native import replay_function
from qcompiler.runtime.timing.simulation import retime, simulate

OVERHEADS = ("dma_row_cycles", "dma_start_cycles", "launch_cycles", "sync_cycles")
FIGURES = (*RATES, "ddr_bytes", *OVERHEADS)
_DDR, _ROW, _START, _LAUNCH, _SYNC, _FIXED = range(len(RATES), len(FIGURES) + 1)
_PRODUCTS, _READS = [RATES.index(name) for name in PRODUCTS], RATES.index("hmx_input_bytes")

_Kind = tuple[Work, int]
"""A task's work and its slices, of which a transfer has none."""


class Replay:
    """A program's counted work, in arrays. Tasks of one kind take the same time on any machine."""

    def __init__(self, program: Program) -> None:
        self._program = program
        kinds: dict[_Kind, int] = {}
        places = {index: place for place, index in enumerate(program.issue_order)}
        rows, waits = [], list[int]()
        for task in map(program.tasks.__getitem__, program.issue_order):
            slices = task.slices if isinstance(task, Launch) else 0
            kind = kinds.setdefault((task.work, slices), len(kinds))
            together = isinstance(task, Launch) and task.synchronized
            rows.append((kind, task.unit, slices or 1, together, len(waits)))
            waits += map(places.__getitem__, task.waits)
        self._kinds = kinds
        self._tasks = np.array([*rows, (0, 0, 0, 0, len(waits))], np.int32)
        self._waits = np.array(waits, np.int32)
        self._counts = np.array(list(map(_counts, kinds))).reshape(len(kinds), _FIXED + 1)
        self._is_launch = np.array([slices > 0 for _, slices in kinds], bool)

    def cycles_by_figure(self, machine: Machine) -> Array:
        """Divide the critical path among `FIGURES`; the last element is time that none changes.

        The length is linear in each figure's price, so these are its exact slopes too.
        """
        prices = [1 / rate if (rate := getattr(machine, n)) else 0 for n in FIGURES[: _DDR + 1]]
        parts = self._counts * [*prices, *(getattr(machine, name) for name in OVERHEADS), 1]
        ddr = parts[:, _DDR].copy()
        # Of the things that `launch_cycles` overlaps, only the longer counts.
        reads = parts[:, _READS] > parts[:, _PRODUCTS].sum(axis=1)
        parts[np.ix_(reads, _PRODUCTS)] = parts[~reads, _READS] = 0
        streams = self._is_launch & (ddr > parts[:, :_DDR].sum(axis=1) + parts[:, _FIXED])
        parts[streams, :_DDR] = parts[streams, _FIXED] = parts[self._is_launch & ~streams, _DDR] = 0
        path = self._critical_path(machine, parts.sum(axis=1), ddr)
        total: Array = path[: len(ddr)] @ parts
        total[_DDR] += path[len(ddr) : -1] @ ddr
        total[_SYNC] = path[-1] * machine.sync_cycles
        return total

    def _critical_path(self, machine: Machine, cycles: Array, ddr: Array) -> Array:
        """Count its slices of each kind, then its uses of DDR alone, and last its syncs."""
        path, replay = np.zeros(2 * len(cycles) + 1), replay_function()
        if replay is None or not machine.tcm_bytes:
            return self._simulated_path(machine, path)
        ends = np.empty((len(self._tasks), 2))
        slices = np.empty((self._tasks[:, 2].sum(), 3), np.int32)
        replay(
            *(self._tasks.ctypes.data, len(self._tasks) - 1, self._waits.ctypes.data),
            *(self._program.machine.hvx_threads, len(cycles), cycles.ctypes.data, ddr.ctypes.data),
            *(machine.sync_cycles, ends.ctypes.data, slices.ctypes.data, path.ctypes.data),
        )
        return path

    def _simulated_path(self, machine: Machine, path: Array) -> Array:
        timeline = simulate(retime(self._program, machine))
        for span in timeline.critical_path:
            task = timeline.program.tasks[span.task]
            kind = self._kinds[task.work, 0 if isinstance(task, Transfer) else task.slices]
            path[kind + len(self._kinds) * (span.end < span.start + task.cycles)] += 1
        path[-1] = sum(b.start > a.end for a, b in pairwise(timeline.critical_path))
        return path


def _counts(kind: _Kind) -> list[float]:
    """Return what one slice has of each of `FIGURES`, and its plain cycles."""
    work, slices = kind
    own = [getattr(work, name) / (slices or 1) for name in RATES]
    rows = 0 if slices else work.dma_rows
    return [*own, work.ddr_bytes, rows, not slices, slices > 0, 0, work.cycles / (slices or 1)]
