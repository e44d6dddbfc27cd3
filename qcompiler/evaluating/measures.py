"""Measures that are sums over samples, so that a set of any size takes the same memory."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from qcompiler.qhpi import Array

_Z_95 = NormalDist().inv_cdf(0.975)
_MASKED = 1e30
"""Values beyond this are a mask's stand-in for infinity."""


@dataclass
class Sums:
    """Named sums of real numbers. Those of several batches of samples add up."""

    totals: dict[Hashable, float]

    def __getitem__(self, key: Hashable) -> float:
        return self.totals.get(key, 0.0)

    def add(self, key: Hashable, value: float) -> None:
        self.totals[key] = self[key] + float(value)

    def merge(self, other: "Sums") -> None:
        for key, value in other.totals.items():
            self.add(key, value)

    def mean(self, key: Hashable) -> float | None:
        count = self["count", key]
        return self[key] / count if count else None

    def observe(self, key: Hashable, value: float) -> None:
        """Add one value to a mean."""
        self.add(key, value)
        self.add(("count", key), 1)

    def compare(self, key: Hashable, actual: Array, expected: Array) -> None:
        """Add a pair of tensors to the `snr_db` and the `cosine` of `key`."""
        ours, theirs = _comparable(actual, expected)
        with np.errstate(all="ignore"):
            errors, signal = ours - theirs, theirs @ theirs
            noise, norms = errors @ errors, math.sqrt(signal * (ours @ ours))
            cosine = ours @ theirs / norms if norms else float(noise == 0)
        self.add(("signal", key), float(signal))
        self.add(("noise", key), noise if noise == noise else math.inf)
        self.observe(("cosine", key), cosine if cosine == cosine else 0)

    def noise_ratio(self, key: Hashable) -> float | None:
        if ("noise", key) not in self.totals:
            return None
        signal, noise = self["signal", key], self["noise", key]
        return noise / signal if signal else math.inf if noise else 0.0

    def snr_db(self, key: Hashable) -> float | None:
        ratio = self.noise_ratio(key)
        return None if ratio is None else decibels(ratio)


def decibels(noise_ratio: float) -> float:
    return -10 * math.log10(noise_ratio) if noise_ratio else math.inf


def _comparable(actual: Array, expected: Array) -> tuple[Array, Array]:
    """Leave out what was never computed, and where the reference itself has no number."""
    theirs = np.ravel(expected).astype(np.float64)
    if actual.size != expected.size:
        return np.full_like(theirs, np.nan), np.nan_to_num(theirs, posinf=0, neginf=0)
    ours = np.ma.getdata(actual).ravel().astype(np.float64)
    kept = (np.abs(theirs) < _MASKED) & ~np.ma.getmaskarray(actual).ravel()
    return (ours, theirs) if kept.all() else (ours[kept], theirs[kept])


def top_classes(scores: Array, count: int) -> Array:
    """Return the top class of each row of scores, or -1 for a row with a NaN."""
    rows = scores.reshape(-1, count)
    return np.where(np.isnan(rows).any(axis=1), -1, rows.argmax(axis=1))


def class_count(shape: Sequence[int], is_chosen: bool = False) -> int | None:
    """An output scores classes if it is a vector or a batch of them, or if the user says so."""
    long = [size for size in shape if size > 1]
    if len(long) == 1 and (len(shape) != 2 or shape[-1] > 1):
        return long[0]
    return shape[-1] if long and shape[-1] > 1 and (is_chosen or len(shape) == 2) else None


def wilson_interval(share: float, count: float) -> tuple[float, float]:
    """Return the 95% confidence interval of a share, which holds near 0 and 1 too."""
    spread = _Z_95**2 / count
    centre = (share + spread / 2) / (1 + spread)
    half = math.sqrt(spread * share * (1 - share) + spread**2 / 4) / (1 + spread)
    return max(0.0, min(centre - half, share)), min(1.0, max(centre + half, share))
