"""Timing and tables, for the benchmarks."""

import os
import platform
import re
import statistics
import time
from importlib.metadata import version
from pathlib import Path

from qcompiler.runtime.executor import instruction_sets


def host():
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    return (
        f"{found[1] if found else platform.machine()}, {os.cpu_count()} cores, "
        f"{instruction_sets()[0]} kernels, Python {platform.python_version()}, "
        f"LiteRT {version('ai-edge-litert')}."
    )


def seconds(function, *arguments, **keywords):
    start = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - start


def best_of(*functions, budget=2.0, rounds=3):
    """Return each function's least time. They take turns, so that all see the same machine."""
    times, deadline = [], time.perf_counter() + budget
    while len(times) < rounds or time.perf_counter() < deadline:
        times.append([seconds(function) for function in functions])
    return [min(own) for own in zip(*times, strict=True)]


def milliseconds(time):
    return f"{time * 1e3:.3g} ms" if time < 1 else f"{time * 1e3:.0f} ms"


def mean(ratios):
    return f"**{statistics.geometric_mean(ratios):.2f}**"


def print_table(title, header, rows):
    print(f"### {title}\n")
    for row in (header, ["---", *["--:"] * (len(header) - 1)], *rows):
        print(f"| {' | '.join([*row, *[''] * (len(header) - len(row))])} |")
    print(flush=True)
