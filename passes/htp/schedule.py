"""List scheduling: the order in which each unit takes its tasks.

Whenever a unit falls idle it takes, of the tasks that are ready, the one that placement met first,
which keeps to its plan for memory; or else a core takes the one with the longest path to the end.
Only the order comes from predicted times: what a task waits for does not change.
"""

import math
from collections.abc import Sequence
from heapq import heappop, heappush
from operator import attrgetter

from msgspec.structs import replace

from qcompiler.runtime.program import Program, Unit
from qcompiler.runtime.timing.clock import Clock

_NEXT_START = attrgetter("next_start")


def schedule(program: Program, by_path: bool = False) -> tuple[Program, float]:
    """Return the program with its issue order, and the cycle at which its last task ends."""
    tasks = program.tasks
    successors: list[list[int]] = [[] for _ in tasks]
    for index, task in enumerate(tasks):
        for wait in task.waits:
            successors[wait].append(index)
    ranks: Sequence[float] = range(len(tasks))
    if by_path:  # Not for transfers: loads that run ahead of the plan hold up those that it needs.
        tails = _negated_tails(program, successors)
        ranks = [at if task.unit == Unit.DMA else tails[at] for at, task in enumerate(tasks)]
    clock = Clock(program.machine)
    queues = [_Queue(clock.free[unit]) for unit in Unit]
    unmet, ready_at = [len(task.waits) for task in tasks], [0.0] * len(tasks)
    for index, task in enumerate(tasks):
        if not task.waits:
            queues[task.unit].release(index, 0.0)
    order, sync = [], program.machine.sync_cycles
    for _ in tasks:
        queue = min(queues, key=_NEXT_START)
        index = queue.take(ranks)
        task = tasks[index]
        end = clock.run(task, ready_at[index], task.cycles) + sync
        for changed in queues if task.unit == Unit.ALL else (queue,):
            changed.update()
        order.append(index)
        for successor in successors[index]:
            if end > ready_at[successor]:
                ready_at[successor] = end
            unmet[successor] -= 1
            if not unmet[successor]:
                queues[tasks[successor].unit].release(successor, ready_at[successor])
    return replace(program, issue_order=order), max(map(max, clock.free))


class _Queue:
    """A unit's tasks whose waits have all been issued."""

    def __init__(self, free: list[float]) -> None:
        self._free = free
        self.next_start = math.inf
        self._coming: list[tuple[float, int]] = []
        self._ready: list[tuple[float, int]] = []

    def release(self, index: int, ready_at: float) -> None:
        heappush(self._coming, (ready_at, index))
        self.update()

    def take(self, ranks: Sequence[float]) -> int:
        while self._coming and self._coming[0][0] <= self.next_start:
            index = heappop(self._coming)[1]
            heappush(self._ready, (ranks[index], index))
        return heappop(self._ready)[1]

    def update(self) -> None:
        if self._ready:
            self.next_start = max(self._free[0], self.next_start)
        else:
            self.next_start = max(self._free[0], self._coming[0][0]) if self._coming else math.inf


def _negated_tails(program: Program, successors: list[list[int]]) -> list[float]:
    tasks, sync = program.tasks, program.machine.sync_cycles
    tails = [0.0] * len(tasks)
    for index in reversed(range(len(tasks))):
        after = min(map(tails.__getitem__, successors[index]), default=0.0)
        tails[index] = after - sync - tasks[index].cycles
    return tails
