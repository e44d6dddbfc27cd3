"""What `check` holds a model to, and the same in `pyproject.toml`."""

import math
import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from difflib import get_close_matches
from numbers import Real
from pathlib import Path
from typing import Any

from qcompiler.compiling.options import CompileOptions
from qcompiler.data.dataset import DATA_KEYS
from qcompiler.data.files import read_text
from qcompiler.errors import OptionError
from qcompiler.files import AnyPath, user_path

_SHARES = (
    "min_accuracy",
    "min_top1_agreement",
    "min_cosine",
    "max_regression",
    "max_accuracy_drop",
)
_PATHS = {
    **dict.fromkeys(("reference", "data", "labels", "classes", "baseline", "cache_dir"), ""),
    "target": ".toml",
    "op_packages": ".py",
}
"""The settings that are paths, if they end so."""


@dataclass(frozen=True, kw_only=True)
class Budgets:
    """A share is a fraction or a percentage: 0.05 or "5%"."""

    max_latency_ms: float | None = None
    max_partitions: float | None = None
    max_cpu_nodes: float | None = None
    max_size_mb: float | None = None
    min_accuracy: float | None = None
    min_top1_agreement: float | None = None
    min_snr_db: float | None = None
    min_cosine: float | None = None
    max_regression: float = 0.0
    """The share by which latency and size may pass the baseline's."""
    max_accuracy_drop: float = 0.0
    """By which accuracy and top-1 agreement may fall short of the baseline's."""
    max_snr_drop_db: float = 1.0

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Budgets":
        found = {name: given[name] for name in BUDGET_KEYS if given.get(name) is not None}
        return cls(**{name: number(name, value) for name, value in found.items()})


BUDGET_KEYS = tuple(field.name for field in fields(Budgets))
_SETTINGS = (
    *(*BUDGET_KEYS, *DATA_KEYS, "reference", "data", "baseline", "signature", "scores"),
    *(field.name for field in fields(CompileOptions) if field.name not in ("passes", "dump_ir")),
)


def number(name: str, given: Any) -> float:
    """Return a budget's value, from a number or from text."""
    text = str(given).strip() if isinstance(given, str | Real) else ""
    is_share = name in _SHARES
    is_percentage = is_share and text.endswith("%")
    try:
        value = float(text.removesuffix("%")) / 100 if is_percentage else float(text)
    except ValueError:
        value = math.nan
    # A bare 1 or 5 for an allowance could mean a percentage or a multiple.
    is_doubtful = is_share and name.startswith("max") and value >= 1 and not is_percentage
    most = 1 if is_share and name != "max_regression" else math.inf
    if is_doubtful or not (0 <= value <= most and math.isfinite(value)):
        wanted = "a share, such as 0.05 or 5%" if is_share else "a number, 0 or more, with no unit"
        raise OptionError(f"{name} is {given!r}: give {wanted}")
    return value


def nearest_project() -> Path | None:
    here = Path.cwd()
    files = (folder / "pyproject.toml" for folder in (here, *here.parents))
    return next(filter(Path.is_file, files), None)


def read_project(path: AnyPath) -> tuple[dict[str, Any], dict[Path, dict[str, Any]]]:
    """Return the settings of `[tool.qcompiler.check]`, and those of each model under it."""
    folder = user_path(path).parent
    try:
        tools = _table(tomllib.loads(read_text(path, "the settings")), "tool")
        for name in get_close_matches("qcompiler", tools.keys() - {"qcompiler"}, cutoff=0.8):
            raise OptionError(f"[tool.{name}] is to be spelled [tool.qcompiler]")
        for name in _table(tools, "qcompiler").keys() - {"check"}:
            raise OptionError(f"tool.qcompiler has {name!r}: budgets go in [tool.qcompiler.check]")
        common = _table(_table(tools, "qcompiler"), "check")
        models = _table(common, "models")
        own = {folder / user_path(name): _settings(_table(models, name), folder) for name in models}
        return _settings({k: v for k, v in common.items() if k != "models"}, folder), own
    except (tomllib.TOMLDecodeError, RecursionError, OptionError) as error:
        raise OptionError(f"cannot use {path}: {error}") from error


def _table(parent: Mapping[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(table := parent.get(name, {}), dict):
        raise OptionError(f"{name} is {table!r}: give a table")
    return table


def _settings(table: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """An unknown name is an error, since a mistyped budget would let every model pass."""
    settings = {}
    for key, value in table.items():
        name = re.sub(r"[-\s]", "_", key.strip().lower())
        if name not in _SETTINGS:
            close = get_close_matches(name, _SETTINGS, 1)
            hint = f"did you mean {close[0].replace('_', '-')}?" if close else "see `check --help`"
            hint = "put a model's path in quotes" if isinstance(value, dict) else hint
            raise OptionError(f"there is no setting {key!r}: {hint}")
        if name in settings:
            raise OptionError(f"{key} is given twice")
        if name in BUDGET_KEYS:
            number(name, value)
        is_list = name in ("labels", "classes", "op_packages") and isinstance(value, list)
        if name in _PATHS and not (isinstance(value, str) or is_list):
            raise OptionError(f"{key} is {value!r}: give text, in quotes")
        settings[name] = _anchored(value, _PATHS[name], folder) if name in _PATHS else value
    return settings


def _anchored(value: Any, suffix: str, folder: Path) -> Any:
    if isinstance(value, list) and suffix:
        return [_anchored(one, suffix, folder) for one in value]
    is_path = isinstance(value, str) and value.endswith(suffix)
    return os.path.relpath(folder / user_path(value)) if is_path else value
