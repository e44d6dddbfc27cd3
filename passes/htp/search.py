"""Tries a few settings of the passes from tiling to scheduling, and keeps the fastest program.

The trials run on plain data and write no IR. Each level's trials include those of the level below,
so a higher one never gives more cycles.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from qcompiler.errors import UnsupportedError
from qcompiler.passes.htp.placement.builder import Placed
from qcompiler.passes.htp.placement.placer import place
from qcompiler.passes.htp.placement.steps import steps_of
from qcompiler.passes.htp.schedule import schedule
from qcompiler.passes.htp.stages import PlacePass, SchedulePass
from qcompiler.passes.qhpi.graph.model import Graph
from qcompiler.passes.qhpi.kernels.select import SelectKernelsPass
from qcompiler.passes.qhpi.rewrite import LateRewritePass
from qcompiler.passes.qhpi.tiling.tile import TilePass
from qcompiler.runtime.program import Program, Purpose
from qcompiler.runtime.timing.bound import busiest_cycles, lower_bound_cycles

Timer = Callable[[str], AbstractContextManager[None]]


class Strategy(NamedTuple):
    """The passes of one trial, which give the same program when they are run on the IR."""

    tile: TilePass = TilePass()
    late_rewrite: LateRewritePass = LateRewritePass()
    select: SelectKernelsPass = SelectKernelsPass()
    place: PlacePass = PlacePass()
    schedule: SchedulePass = SchedulePass()


class _Level(NamedTuple):
    tilings: Sequence[TilePass]
    placements: Sequence[PlacePass]
    """Those after the first are tried only where TCM overflows."""
    schedules: Sequence[SchedulePass]
    stops_early: bool = False
    """Tilings after the first are tried only where the units wait long for each other."""


_SLACK = 1.25
_FINE = TilePass(128, room=0.4)
_BOTH_ORDERS = (SchedulePass(), SchedulePass(by_path=True))
_LEVELS = {
    "prepare": _Level([TilePass()], [PlacePass()], [SchedulePass()]),
    "inference": _Level([TilePass(), _FINE], [PlacePass()], _BOTH_ORDERS, stops_early=True),
    "o3": _Level(
        [*map(TilePass, (32, 16, 64, 128)), _FINE, TilePass(room=0.6), TilePass(room=0)],
        [*map(PlacePass, (0.2, 0, 0.1, 0.35))],
        _BOTH_ORDERS,
    ),
}


def search(graph: Graph, optimization: str, timer: Timer) -> tuple[Strategy, Placed]:
    level = _LEVELS[optimization if graph.settings.has_tcm else "prepare"]
    return min(_trials(graph, level, timer), key=lambda trial: trial[0])[1:]


def _trials(graph: Graph, level: _Level, timer: Timer) -> Iterator[tuple[float, Strategy, Placed]]:
    ops, sink, notes = graph.ops, graph.sink, graph.notes
    ends = []
    for tiling in level.tilings:
        graph.ops, graph.sink, graph.notes = ops, sink, dict(notes)
        strategy = Strategy(tiling)
        try:
            for graph_pass in strategy[:3]:
                with timer(graph_pass.name):
                    graph_pass.transform(graph)
        except UnsupportedError:
            if tiling is level.tilings[0]:
                raise
            continue  # Which nodes are delegated must not depend on the level.
        with timer(PlacePass.name):
            steps = steps_of(graph)
        for placement in level.placements:
            with timer(PlacePass.name):
                program, constants = place(graph, steps, placement.headroom)
            for order in level.schedules:
                with timer(SchedulePass.name):
                    ordered, end = schedule(program, order.by_path)
                ends.append(end)
                yield (
                    end,
                    strategy._replace(place=placement, schedule=order),
                    Placed(ordered, constants),
                )
            if not _overflows(program):
                break
        if level.stops_early and not _is_slack(program, min(ends)):
            return


def _overflows(program: Program) -> bool:
    return any(task.purpose in (Purpose.SPILL, Purpose.RELOAD) for task in program.tasks)


def _is_slack(program: Program, end: float) -> bool:
    """The bound leaves out spills, so it says nothing of the tiles of a program that has some."""
    cycles = end + program.machine.graph_cycles
    bounds = (busiest_cycles, lower_bound_cycles)  # The quick one mostly decides.
    return not _overflows(program) and all(cycles > _SLACK * bound(program) for bound in bounds)
