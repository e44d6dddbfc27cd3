"""The range of each figure of a Hexagon. `ranges.toml` has them, with their sources."""

import math
import tomllib
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from qcompiler.targets.target import Target


class Range(NamedTuple):
    low: float
    high: float
    start: float
    """Where the fit of the built-in chips begins."""
    source: str


def figure_ranges(target: Target) -> dict[str, Range]:
    ranges = {name: Range(**fields) for name, fields in _tables()["figures"].items()}
    # DDR's range is in shares of the peak. An unknown architecture may have any known peak.
    peaks = _tables()["ddr_peak_gb_per_s"]
    peak = peaks.get(target.architecture, max(peaks.values())) / target.machine.clock_ghz
    low, high, start, source = ranges["ddr_bytes"]
    ends = math.ceil(low * peak * 10) / 10, math.floor(high * peak * 10) / 10
    return ranges | {"ddr_bytes": Range(*ends, start * peak, source)}


@cache
def _tables() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
