"""A bound on what any schedule of a program's tasks could do."""

import math
from collections import defaultdict
from heapq import heappop, heappush

from qcompiler.qhpi import Machine
from qcompiler.runtime import dataflow
from qcompiler.runtime.program import Launch, Program, Purpose, Transfer, Unit

_AVOIDABLE = (Purpose.SPILL, Purpose.FILL, Purpose.RELOAD)


def lower_bound_cycles(program: Program) -> int:
    """Return what no placement or order of these tiles can beat, however large TCM is."""
    tasks, producers = program.tasks, dataflow.producers(program)
    lengths = [0.0 if task.purpose in _AVOIDABLE else task.cycles for task in tasks]
    sync = program.machine.sync_cycles
    delays = [0.0 if task.purpose in _AVOIDABLE else sync for task in tasks]
    heads: list[float] = []
    for sources, delay in zip(producers, delays, strict=True):
        heads.append(max([heads[at] + lengths[at] + delay for at in sources], default=0.0))
    tails = [0.0] * len(tasks)
    for index in reversed(range(len(tasks))):
        for source in producers[index]:
            tails[source] = max(tails[source], delays[index] + lengths[index] + tails[index])
    bound = max(map(sum, zip(heads, lengths, strict=True)), default=0.0)
    jobs: dict[Unit | None, list[tuple[float, float, float]]] = {}
    for task, head, length, tail in zip(tasks, heads, lengths, tails, strict=True):
        if length:
            for resource, busy in demands(task, program.machine):
                jobs.setdefault(resource, []).append((head, busy, tail))
    bound = max([bound, *map(_preemptive_end, jobs.values())])
    return math.floor(bound + program.machine.graph_cycles)


def busiest_cycles(program: Program) -> int:
    """Return a weaker bound than `lower_bound_cycles`: the work of the busiest unit."""
    totals: defaultdict[Unit | None, float] = defaultdict(float)
    for task in program.tasks:
        for resource, busy in () if task.purpose in _AVOIDABLE else demands(task, program.machine):
            totals[resource] += busy
    return math.floor(max(totals.values(), default=0.0) + program.machine.graph_cycles)


def demands(task: Launch | Transfer, machine: Machine) -> list[tuple[Unit | None, float]]:
    """Return how long a task takes each unit, spread over all its threads. None is DDR."""
    if not machine.tcm_bytes:  # A GPU is one unit, which does everything.
        return [(Unit.HVX, task.cycles)]
    needs: list[tuple[Unit | None, float]] = [(task.unit, task.cycles)]
    if task.unit == Unit.ALL:
        needs = [(unit, task.cycles) for unit in (Unit.MAIN, Unit.HVX, Unit.HMX)]
    elif task.unit == Unit.HVX and isinstance(task, Launch):
        needs = [(Unit.HVX, task.cycles * task.slices / machine.hvx_threads)]
    if task.work.ddr_bytes:
        needs.append((None, min(task.work.ddr_bytes / machine.ddr_bytes, task.cycles)))
    return needs


def _preemptive_end(jobs: list[tuple[float, float, float]]) -> float:
    """Return the best end for (head, length, tail) jobs on one unit that may interrupt them.

    Jackson's rule, always to work on the longest tail, gives it.
    """
    now = end = 0.0
    begun: list[tuple[float, float]] = []
    for head, length, tail in [*sorted(jobs), (math.inf, 0.0, 0.0)]:
        while begun and now < head:
            negated_tail, left = heappop(begun)
            if now + left > head:
                heappush(begun, (negated_tail, now + left - head))
                break
            now += left
            end = max(end, now - negated_tail)
        now = head
        heappush(begun, (-tail, length))
    return end
