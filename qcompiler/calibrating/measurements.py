"""A table of measured latencies. `docs/targets.md` describes it."""

import csv
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from qcompiler.data.files import read_text
from qcompiler.data.tables import Rows, table_rows
from qcompiler.errors import InputError
from qcompiler.files import AnyPath, user_path

_TIME_COLUMNS = ("reference_ms", "latency_ms", "measured_ms")
_LEAST_MS, _MOST_MS = 1e-3, 1e7
_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")
"""This comma may be either kind, so it is refused."""


class Measurement(NamedTuple):
    model: Path
    milliseconds: float
    target: str | None
    family: str
    """Models that are left out of a fit together."""


def read_measurements(table: AnyPath, models: AnyPath | None = None) -> list[Measurement]:
    """Models' paths start from the folder `models`, or else from the table's own."""
    text = read_text(table, "the measurements")
    try:
        return _rows(table_rows(text), user_path(models) if models else user_path(table).parent)
    except (InputError, csv.Error) as error:
        raise InputError(f"cannot use the measurements {table}: {error}") from error


def _rows(rows: Rows, folder: Path) -> list[Measurement]:
    lines = iter(rows)
    for _, cells in lines:  # A title may stand above the header.
        header = [re.sub(r"\W+", "_", name.lower()).strip("_") for name in cells]
        times = [name for name in header if name in _TIME_COLUMNS]
        if header.count("model") == len(times) == 1:
            break
    else:
        raise InputError("its header must name the columns model and latency_ms, once each")
    found = []
    for line, cells in lines:
        try:
            if any(cells[len(header) :]):
                raise InputError("it has more cells than the header: write decimals with a point")
            found.append(_measurement(dict(zip(header, cells, strict=False)), times[0], folder))
        except InputError as error:
            raise InputError(f"line {line}: {error}") from None
    if not found:
        raise InputError("it has no rows")
    return found


def _measurement(row: Mapping[str, str], column: str, folder: Path) -> Measurement:
    if not row.get("model"):
        raise InputError("it names no model")
    text = row.get(column, "").removesuffix("ms").strip()
    try:
        milliseconds = float(text if _THOUSANDS.fullmatch(text) else text.replace(",", "."))
    except ValueError:
        milliseconds = 0.0
    if not _LEAST_MS <= milliseconds <= _MOST_MS:
        raise InputError(f"{column} is {row.get(column, '')!r}: give milliseconds, such as 1.25")
    model = folder / user_path(row["model"])
    if not os.path.exists(model):  # noqa: PTH110 (Path's raises for a long name)
        model = folder / user_path(_plain(row["model"]))
    target, family = (_plain(row.get(name, "")) for name in ("target", "family"))
    return Measurement(model, milliseconds, target or None, family or model.stem)


def _plain(text: str) -> str:
    """A cell that was copied from a page may have no-break spaces, or ones of no width."""
    return re.sub(r"\s", " ", re.sub("[\u200b\u2060\ufeff]", "", text)).strip()
