"""A table of measured latencies. `docs/targets.md` describes it."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from qcompiler.errors import InputError
from qcompiler.files import AnyPath, user_path
from qcompiler.limits import MAX_MEASUREMENTS_FILE_BYTES

_TIME_COLUMNS = ("reference_ms", "latency_ms", "measured_ms")
_LEAST_MS, _MOST_MS = 1e-3, 1e7


class Measurement(NamedTuple):
    model: Path
    milliseconds: float
    target: str | None
    family: str
    """Models that are left out of a fit together."""


def read_measurements(table: AnyPath, models: AnyPath | None = None) -> list[Measurement]:
    """Models' paths start from the folder `models`, or else from the table's own."""
    path = user_path(table)
    try:
        if path.stat().st_size > MAX_MEASUREMENTS_FILE_BYTES:
            raise InputError(f"it is over {MAX_MEASUREMENTS_FILE_BYTES} bytes")
        return _rows(path.read_text("utf-8-sig"), user_path(models) if models else path.parent)
    except OSError as error:
        raise InputError(f"cannot read the measurements {table}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{table} is not UTF-8 text: save it as CSV in UTF-8") from error
    except (InputError, csv.Error) as error:
        raise InputError(f"cannot use the measurements {table}: {error}") from error


def _rows(text: str, folder: Path) -> list[Measurement]:
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    lines = (cells for line in reader if any(cells := [cell.strip() for cell in line]))
    header = [name.lower().replace(" ", "_") for name in next(lines, [])]
    times = [name for name in header if name in _TIME_COLUMNS]
    if header.count("model") != 1 or len(times) != 1:
        raise InputError("its first row must name the columns model and latency_ms, once each")
    rows = []
    for cells in lines:
        try:
            if any(cells[len(header) :]):
                raise InputError("it has more cells than the header: write decimals with a point")
            rows.append(_measurement(dict(zip(header, cells, strict=False)), times[0], folder))
        except InputError as error:
            raise InputError(f"line {reader.line_num}: {error}") from None
    if not rows:
        raise InputError("it has no rows")
    return rows


def _measurement(row: Mapping[str, str], column: str, folder: Path) -> Measurement:
    if not row.get("model"):
        raise InputError("it names no model")
    try:
        milliseconds = float(row.get(column, ""))
    except ValueError:
        milliseconds = 0.0
    if not _LEAST_MS <= milliseconds <= _MOST_MS:
        raise InputError(f"{column} is {row.get(column, '')!r}: give milliseconds, such as 1.25")
    model = folder / user_path(row["model"])
    return Measurement(
        model, milliseconds, row.get("target") or None, row.get("family") or model.stem
    )
