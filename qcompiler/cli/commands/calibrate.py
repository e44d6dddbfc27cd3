"""`qcompiler calibrate`."""

import argparse
import json
from collections.abc import Sequence

from msgspec.structs import replace
from tqdm import tqdm

from qcompiler.calibrating import calibrate
from qcompiler.calibrating.fit import FITTED, Spread, predict
from qcompiler.calibrating.measurements import Measurement, read_measurements
from qcompiler.compiling.options import RUNTIMES, CompileOptions
from qcompiler.errors import InputError, OptionError
from qcompiler.files import check_outputs, file_name, save, user_path
from qcompiler.kinds import TARGET
from qcompiler.report.records import Records
from qcompiler.report.text import counted, echo, printable
from qcompiler.targets import Target, load_target
from qcompiler.targets.ranges import figure_ranges
from qcompiler.targets.target import LEAST_FAMILIES
from qcompiler.targets.writer import target_text

_SPREAD = Spread(shared=0.0, chip=0.7, unit=0.4, own=0.25)
"""A device may be far from the chip that it starts from, but mostly as a whole."""
_AT_LIMIT = 1.02


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("measurements", help="a CSV file with the columns model and latency_ms")
    parser.add_argument("-o", "--output", metavar="TOML", help="where to save the target file")
    parser.add_argument("--models", metavar="FOLDER", help="by default, the table's own folder")
    parser.add_argument(
        "--target", help="the chip or target file to start from, and whose rows to take"
    )
    parser.add_argument(
        "--runtime", choices=RUNTIMES, default="qnn", help="the one that was measured"
    )
    parser.add_argument("--json", action="store_true", help="print the result alone, as JSON")


def run(arguments: argparse.Namespace) -> None:
    rows = read_measurements(arguments.measurements, arguments.models)
    start, rows = _rows_of_one_target(rows, arguments.target)
    inputs = [arguments.measurements, start.path, *(row.model for row in rows)]
    check_outputs([(arguments.output, TARGET)], inputs)
    compiling = tqdm(rows, unit="compile", leave=False, disable=None)
    cases = [calibrate.compile_case(row, start, runtime=arguments.runtime) for row in compiling]
    starts, pairs = {start.name: start}, []
    if len({row.family for row in rows}) >= LEAST_FAMILIES:
        pairs = list(zip(cases, calibrate.left_out(cases, starts, _SPREAD), strict=True))
    machine = calibrate.fit_without(None, cases, starts, _SPREAD)[start.name]
    target = calibrate.calibrated(start, machine, pairs)
    if arguments.output:
        name = file_name(user_path(arguments.output).stem)
        target = replace(target, name=name, title=f"{start.title}, calibrated", aliases=())
        save(arguments.output, TARGET, [target_text(target).encode()])
    records = Records(
        {
            "model": file_name(case.measurement.model),
            "measured_ms": case.row.milliseconds,
            "before_ms": predict(case.row, start.machine),
            "fitted_ms": predict(case.row, target.machine),
            "left_out_ms": pairs[index][1] if pairs else None,
        }
        for index, case in enumerate(cases)
    )
    if arguments.json:
        error = target.error and target.error._asdict()
        result = {"figures": target.machine._asdict(), "error": error, "rows": records}
        print(json.dumps(result | {"at_limit": _at_limit(target)}, indent=2))
    else:
        echo(f"{records}\n\n{_verdict(target, start, len(rows), arguments.output)}")


def _rows_of_one_target(
    rows: list[Measurement], name: str | None
) -> tuple[Target, list[Measurement]]:
    chips = {row.target: load_target(row.target) for row in rows if row.target}
    names = sorted({chip.name for chip in chips.values()})
    if name is None and len(names) > 1:
        raise OptionError(f"the rows are of {', '.join(names)}: choose one with --target")
    start = load_target(name or next(iter(chips), CompileOptions.target))
    if start.backend == "gpu":
        raise OptionError("only a Hexagon can be calibrated, and the target is a GPU")
    own = [row for row in rows if not row.target or chips[row.target].name == start.name]
    if not own:
        raise InputError(f"no row is of {start.name}: the table has {', '.join(names)}")
    return start, own


def _at_limit(target: Target) -> Sequence[str]:
    ranges, figures = figure_ranges(target), target.machine._asdict()
    return [
        name
        for name in FITTED
        if figures[name]
        and not ranges[name][0] * _AT_LIMIT < figures[name] < ranges[name][1] / _AT_LIMIT
    ]


def _verdict(target: Target, start: Target, count: int, output: str | None) -> str:
    lines = [f"Fitted to {counted(count, 'measurement')}, from {start.name}."]
    if target.error:
        lines.append(
            "Models left out of the fit: within {:.0%} typically, {:.0%} nine times in ten.".format(
                *target.error
            )
        )
    else:
        lines.append(f"No error is stated: that takes {LEAST_FAMILIES} families of models.")
    if at_limit := _at_limit(target):
        lines.append(f"At an end of their ranges: {', '.join(at_limit)}.")
    lines.append(
        f"Compile with --target {output}." if output else "Give -o to save the target file."
    )
    return "\n".join(map(printable, lines))
