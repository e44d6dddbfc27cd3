"""Fit the built-in targets to measured latencies, and judge the fit by families left out of it.

    python benchmarks/calibrate.py ZOO/latency.csv MODEL_FOLDER [--write] [--plot docs/latency.png]

The table needs the columns model, target, reference_ms and family. A `models.csv` beside it gives
each model's task. The picture needs the extra `benchmarks`.
"""

import argparse
import csv
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace
from tqdm import tqdm

import qcompiler as qc
from qcompiler.calibrating.calibrate import (
    Case,
    accuracy_of,
    calibrated,
    compile_case,
    fit_without,
    left_out,
)
from qcompiler.calibrating.fit import FITTED, Spread
from qcompiler.calibrating.measurements import read_measurements
from qcompiler.files import write_atomically
from qcompiler.targets import Target, load_target
from qcompiler.targets.ranges import figure_ranges
from qcompiler.targets.writer import target_text

SET_ASIDE = ("deeplab", "hrnet", "inception", "sesr", "swin")
"""Nobody looked at these families' errors while the forms of the costs were chosen."""

Pairs = Sequence[tuple[Case, float]]


def unfitted(target: Target) -> Target:
    """Where the fit starts. It has no fitted figure, or a fold would see its own rows."""
    ranges = figure_ranges(target)
    figures = {name: float(ranges[name].start) for name in FITTED if getattr(target.machine, name)}
    if target.architecture == "v68":  # The first matrix unit is taken to be half as wide.
        figures |= {name: value / 2 for name, value in figures.items() if name.startswith("hmx")}
    return replace(target, machine=target.machine._replace(**figures))


def recompiled(cases: Sequence[Case], starts: Mapping[str, Target]) -> Iterator[tuple[Case, float]]:
    """Predict each case by a compile of its own, for a target fitted without its family."""
    for family in tqdm(sorted({c.measurement.family for c in cases}), "leaving out", disable=None):
        machines = fit_without(family, cases, starts, Spread())
        for case in (case for case in cases if case.measurement.family == family):
            target = calibrated(starts[case.row.target], machines[case.row.target], [])
            with tempfile.TemporaryDirectory() as folder:
                (path := Path(folder, "target.toml")).write_text(target_text(target), "utf-8")
                context = qc.compile(case.measurement.model, target=path, runtime="qnn")
            yield case, context.summary.latency_ms


def print_errors(pairs: Pairs, tasks: Mapping[str, str], targets: Mapping[str, Target]) -> None:
    groupings: list[Callable[[Case], str]] = [
        lambda case: "all",
        lambda case: "set aside" if case.measurement.family in SET_ASIDE else "the other families",
        lambda case: case.kind.partition("_")[0],
        lambda case: case.kind,
        lambda case: tasks.get(case.measurement.model.name, "unknown task"),
        lambda case: case.row.target,
    ]
    print("| Rows | Count | Median | 90th percentile |\n|---|--:|--:|--:|")
    for group_of in groupings:
        for name in sorted({group_of(case) for case, _ in pairs}):
            own = [pair for pair in pairs if group_of(pair[0]) == name]
            print("| {} | {} | {:.1%} | {:.1%} |".format(name, len(own), *accuracy_of(own)))
    covered = 0
    for case, predicted in pairs:
        target = targets[case.row.target]
        stated = target.errors_by_kind.get(case.kind, target.error)
        covered += bool(stated and abs(predicted / case.row.milliseconds - 1) <= stated.p90)
    print(f"\nThe stated 90th percentile covers {covered / len(pairs):.1%} of the rows.\n")


def print_rows(pairs: Pairs) -> None:
    chips = sorted({case.row.target for case, _ in pairs})
    cells: dict[str, dict[str, str]] = defaultdict(dict)
    for case, predicted in pairs:
        error = predicted / case.row.milliseconds - 1
        cells[case.measurement.model.stem][case.row.target] = f"{error:+.0%}"
    print("| Model |", " | ".join(chips), "|\n|---|" + "--:|" * len(chips))
    for model, own in sorted(cells.items()):
        print(f"| {model} |", " | ".join(own.get(chip, "") for chip in chips), "|")


def plot(pairs: Pairs, path: Path) -> None:
    from matplotlib.figure import Figure

    figure, limits = Figure(figsize=(7.6, 5.4), layout="constrained"), (0.07, 400)
    axes = figure.subplots()
    low, high = ([limit * factor for limit in limits] for factor in (0.7, 1.3))
    axes.fill_between(limits, low, high, color="0.9", label="within 30%")
    axes.plot(limits, limits, color="0.6", linewidth=0.8)
    for kind in sorted({case.kind for case, _ in pairs}):
        points = [(case.row.milliseconds, time) for case, time in pairs if case.kind == kind]
        marker = "^" if kind.endswith("transformer") else "o"
        axes.scatter(*zip(*points, strict=True), 12, marker=marker, label=kind.replace("_", " "))
    axes.set(xscale="log", yscale="log", xlim=limits, ylim=limits, aspect="equal")
    axes.set(xlabel="measured (ms)", ylabel="predicted, with its family left out (ms)")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=100, bbox_inches="tight")


def judge(cases: Sequence[Case], arguments: argparse.Namespace) -> None:
    starts = {name: unfitted(load_target(name)) for name in sorted({c.row.target for c in cases})}
    if arguments.recompile:
        pairs = list(recompiled(cases, starts))
    else:
        pairs = list(zip(cases, left_out(cases, starts, Spread()), strict=True))
    machines = fit_without(None, cases, starts, Spread())
    targets = {name: calibrated(starts[name], machines[name], pairs) for name in starts}
    tasks = {}
    if (path := arguments.table.with_name("models.csv")).exists():
        with path.open(encoding="utf-8-sig", newline="") as file:
            tasks = {row["model"]: row["task"] for row in csv.DictReader(file)}
    print_errors(pairs, tasks, targets)
    print_rows(pairs)
    if arguments.write:
        for target in targets.values():
            write_atomically(target.path, [target_text(target).encode()])
    if arguments.plot:
        plot(pairs, arguments.plot)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", type=Path)
    parser.add_argument("models", type=Path, help="the folder of the table's .tflite files")
    parser.add_argument("--recompile", action="store_true", help="compile each left-out row anew")
    parser.add_argument("--write", action="store_true", help="put the fit into the target files")
    parser.add_argument("--plot", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    rows = tqdm(read_measurements(arguments.table, arguments.models), "compiling", disable=None)
    judge([compile_case(r, load_target(r.target or ""), runtime="qnn") for r in rows], arguments)


if __name__ == "__main__":
    main()
