"""From measurements to targets with fitted figures, and errors from models left out of the fit."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from qcompiler.calibrating.fit import FITTED, Row, Spread, fit, predict
from qcompiler.calibrating.measurements import Measurement
from qcompiler.compiling.compiler import compile
from qcompiler.errors import Error, InputError
from qcompiler.qhpi import Machine
from qcompiler.report.accuracy import kind_of
from qcompiler.runtime.timing.replay import Replay
from qcompiler.targets import Accuracy, Target
from qcompiler.targets.ranges import figure_ranges


class Case(NamedTuple):
    """A measurement, with the counted work of its compile."""

    measurement: Measurement
    kind: str
    row: Row


def compile_case(measurement: Measurement, target: Target, **options: Any) -> Case:
    try:
        context = compile(measurement.model, target=target.path, strict=True, **options)
    except Error as error:
        raise InputError(f"cannot calibrate on {measurement.model.name}: {error}") from error
    graph = context.manifest.graphs[0]
    if len(graph.partitions) != 1:
        raise InputError(f"cannot calibrate on {measurement.model.name}: it is not one NPU call")
    replay = Replay(graph.partitions[0].program)
    return Case(measurement, kind_of(graph), Row(target.name, measurement.milliseconds, replay))


def fit_without(
    family: str | None, cases: Iterable[Case], starts: Mapping[str, Target], spread: Spread
) -> dict[str, Machine]:
    return fit([case.row for case in cases if case.measurement.family != family], starts, spread)


def left_out(cases: Sequence[Case], starts: Mapping[str, Target], spread: Spread) -> list[float]:
    """Predict each case by figures that were fitted without its family."""
    families = {case.measurement.family for case in cases}
    fits = {family: fit_without(family, cases, starts, spread) for family in families}
    return [predict(c.row, fits[c.measurement.family][c.row.target]) for c in cases]


def accuracy_of(pairs: Iterable[tuple[Case, float]]) -> Accuracy:
    errors = [abs(predicted / case.row.milliseconds - 1) for case, predicted in pairs]
    return Accuracy(*(round(float(error), 3) for error in np.percentile(errors, (50, 90))))


def calibrated(target: Target, machine: Machine, pairs: Sequence[tuple[Case, float]]) -> Target:
    """Return a target with fitted figures, and with the errors of the left-out `pairs`.

    A chip has few rows of one kind, so a kind's error is over all chips, or the chip's if more.
    """
    figures: dict[str, Any] = {
        name: float(np.clip(float(f"{value:.3g}"), low, high))
        for name, (low, high, _, _) in figure_ranges(target).items()
        if name in FITTED and (value := getattr(machine, name))
    }
    own = [pair for pair in pairs if pair[0].row.target == target.name]
    error = accuracy_of(own) if own else None
    kinds = defaultdict(list)
    for pair in pairs:
        kinds[pair[0].kind].append(pair)
    by_kind = {
        kind: Accuracy(*map(max, accuracy_of(members), error))
        for kind, members in sorted(kinds.items())
        if error
    }
    return replace(
        target,
        machine=target.machine._replace(**figures),
        grades={**target.grades, **dict.fromkeys(figures, "fitted")},
        lender=None,
        error=error,
        errors_by_kind=by_kind,
        is_edited=False,
    )
