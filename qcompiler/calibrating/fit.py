"""Fits machines' figures to measured latencies, inside each figure's range.

The unknowns are the figures' logarithms. A Gaussian prior ties them to their starting values, and
a chip's to the other chips'. Each step simulates every row, and its critical path gives the slopes.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import lsq_linear

from qcompiler.qhpi import Array, Machine
from qcompiler.runtime.timing.replay import FIGURES, OVERHEADS, Replay
from qcompiler.targets import Target
from qcompiler.targets.ranges import figure_ranges

_ALL = (*FIGURES, "call_us")
FITTED = tuple(name for name in _ALL if name != "scalar_operations")  # No built-in op has any.
_COLUMNS = [_ALL.index(name) for name in FITTED]
_SIGNS = np.array([1 if name in (*OVERHEADS, "call_us") else -1 for name in FITTED])
"""Whether more of a figure means more time."""

_NOISE = 0.15
"""Of a row's logarithm. Past it a row counts less and less, so one odd model bends no figure."""
_MOST_STEPS = 25
_TOLERANCE = 1e-3


class Row(NamedTuple):
    target: str
    milliseconds: float
    replay: Replay


class Spread(NamedTuple):
    """The prior's standard deviations of a figure's logarithm."""

    shared: float = 1.0
    """For all chips together."""
    chip: float = 0.25
    """For all of a chip's figures together."""
    unit: float = 0.2
    """For the rates of one unit of a chip."""
    own: float = 0.15


def predict(row: Row, machine: Machine) -> float:
    return float(_milliseconds_by_figure(row, machine).sum())


def fit(rows: Sequence[Row], starts: Mapping[str, Target], spread: Spread) -> dict[str, Machine]:
    """Return each target's fitted machine. The figures of a unit that it lacks stay at 0."""
    ranges = [figure_ranges(target) for target in starts.values()]
    low, high = (np.log([own[name][end] for own in ranges for name in FITTED]) for end in (0, 1))
    given = np.array([getattr(t.machine, name) for t in starts.values() for name in FITTED])
    start = np.log(given.clip(np.exp(low), np.exp(high)))
    prior = _NOISE**2 * np.linalg.inv(_covariance(len(starts), spread))

    def machines(x: Array) -> dict[str, Machine]:
        values = np.where((given > 0) | np.tile(_SIGNS > 0, len(starts)), np.exp(x), 0)
        return {
            name: target.machine._replace(**dict(zip(FITTED, own.tolist(), strict=True)))
            for (name, target), own in zip(
                starts.items(), np.split(values, len(starts)), strict=True
            )
        }

    # First all figures move together, or a device that is far off would seem all outliers.
    offset = np.median(_linearize(rows, machines(start))[0])
    start = (start - offset * np.tile(_SIGNS, len(starts))).clip(low, high)
    x, damping, best = start, 0.02, None
    for _ in range(_MOST_STEPS):
        errors, slopes = _linearize(rows, machines(x))
        loss = _NOISE**2 * np.log1p((errors / _NOISE) ** 2).sum() + (x - start) @ prior @ (
            x - start
        )
        if best is None or loss < best[0]:
            has_settled = best is not None and best[0] - loss < _TOLERANCE * loss
            best, damping = (loss, x, errors, slopes), damping / 2
            if has_settled:
                break
        else:
            damping = 6 * damping + 0.02
        # A damped Gauss-Newton step on Cauchy's loss, which stays inside the ranges.
        _, x, errors, slopes = best
        weighted = slopes.T / (1 + (errors / _NOISE) ** 2)
        root = np.linalg.cholesky(weighted @ slopes + prior + damping * np.eye(len(x)))
        wanted = -np.linalg.solve(root, weighted @ errors + prior @ (x - start))
        x = x + lsq_linear(root.T, wanted, (low - x, high - x), method="bvls").x
    assert best is not None
    return machines(best[1])


def _covariance(chips: int, spread: Spread) -> Array:
    units = np.array(list(map(_unit_of, FITTED)))
    together, apart = np.outer(_SIGNS, _SIGNS), np.eye(len(FITTED))
    of_a_chip = together * (spread.chip**2 + spread.unit**2 * (units[:, None] == units))
    of_all: Array = np.kron(np.ones((chips, chips)), spread.shared**2 * apart)
    of_all += np.kron(np.eye(chips), of_a_chip + spread.own**2 * apart)
    return of_all


def _unit_of(name: str) -> str:
    """HVX's float arithmetic is a unit apart, as it changed most between architectures."""
    if name in OVERHEADS:
        return "overheads"
    return name if name == "hvx_float_bytes" else name.partition("_")[0]


def _linearize(rows: Sequence[Row], machines: Mapping[str, Machine]) -> tuple[Array, Array]:
    """Return the logarithms of predicted over measured times, and their slopes."""
    places = {name: place for place, name in enumerate(machines)}
    errors, slopes = np.zeros(len(rows)), np.zeros((len(rows), len(machines), len(FITTED)))
    for index, row in enumerate(rows):
        parts = _milliseconds_by_figure(row, machines[row.target])
        errors[index] = np.log(parts.sum() / row.milliseconds)
        slopes[index, places[row.target]] = _SIGNS * parts[_COLUMNS] / parts.sum()
    return errors, slopes.reshape(len(rows), -1)


def _milliseconds_by_figure(row: Row, machine: Machine) -> Array:
    """Divide a row's time among `_ALL`; the last element is time that none changes."""
    parts = np.append(row.replay.cycles_by_figure(machine), machine.graph_cycles)
    parts /= machine.clock_ghz * 1e6
    parts[-2:] = machine.call_us / 1e3, parts[-2:].sum()
    return parts
