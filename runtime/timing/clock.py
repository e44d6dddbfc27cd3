"""The machine's resources in time: when a task that is issued now can start, and when it ends."""

from heapq import heapreplace

from qcompiler.qhpi import Machine
from qcompiler.runtime.program import Launch, Transfer, Unit


class Clock:
    """Takes tasks one at a time. Each starts once it is ready, and its unit and DDR are free.

    DDR is shared: a transfer, or a kernel with operands there, has all of its bandwidth from the
    task's start until its bytes have passed.
    """

    def __init__(self, machine: Machine) -> None:
        self.free = [[0.0] * (machine.hvx_threads if unit == Unit.HVX else 1) for unit in Unit]
        """By unit, a heap of the times from which its threads are idle."""
        if not machine.tcm_bytes:  # A GPU is one unit, which does everything.
            self.free = [[0.0]] * len(Unit)
        self.starts: list[float] = []
        """Of every slice so far. Slices that must start together have one entry."""
        self._ddr_free = 0.0
        self._ddr_rate = machine.ddr_bytes

    def run(self, task: Launch | Transfer, ready: float, cycles: float) -> float:
        """Issue a task whose slices take `cycles` each, and return when the last ends."""
        free, ddr_bytes = self.free[task.unit], task.work.ddr_bytes
        if ddr_bytes and self._ddr_free > ready:
            ready = self._ddr_free
        if task.unit == Unit.ALL:
            first = start = self._take_all(ready, cycles)
        elif len(free) == 1:
            first = start = free[0] if free[0] > ready else ready
            free[0] = start + cycles
        else:
            assert isinstance(task, Launch)
            if task.synchronized:
                ready = max(ready, sorted(free)[task.slices - 1])
            first = start = free[0] if free[0] > ready else ready
            heapreplace(free, start + cycles)
            for _ in range(task.slices - 1):
                if not task.synchronized:
                    self.starts.append(start)
                    start = free[0] if free[0] > ready else ready
                heapreplace(free, start + cycles)
        self.starts.append(start)
        if ddr_bytes:
            self._ddr_free = first + min(ddr_bytes / self._ddr_rate, cycles)
        return start + cycles

    def _take_all(self, ready: float, cycles: float) -> float:
        cores = [self.free[unit] for unit in Unit if unit != Unit.DMA]
        start = max(ready, *map(max, cores))
        for free in cores:
            free[:] = [start + cycles] * len(free)
        return start
