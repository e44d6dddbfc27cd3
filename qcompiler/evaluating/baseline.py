"""The figures that later checks are held against. `docs/formats.md` describes the file."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import msgspec

from qcompiler.data.files import read_text
from qcompiler.errors import InputError
from qcompiler.files import AnyPath, save, user_path
from qcompiler.kinds import JSON


class Entry(msgspec.Struct):
    conditions: str
    """The chip, the runtime and any chosen signature, which a check must share."""
    figures: dict[str, float]


class _File(msgspec.Struct):
    baseline: Literal[1]
    """The format's version."""
    models: dict[str, Entry]


def read_entry(path: AnyPath, model: AnyPath, is_alone: bool = True) -> Entry:
    """A model that is checked alone may have a baseline's only entry under any name."""
    if not os.path.exists(user_path(path)):  # noqa: PTH110 (Path's raises for a long name)
        raise InputError(f"there is no baseline {path}: store one with --update-baseline")
    models, key = _read(path), _key(path, model)
    if key not in models and not (is_alone and len(models) == 1):
        raise InputError(f"the baseline {path} lacks {key}: add it with --update-baseline")
    return models.get(key) or next(iter(models.values()))


def store_entries(path: AnyPath, entries: Mapping[AnyPath, Entry]) -> None:
    """Other models keep theirs."""
    models = _read(path) if os.path.isfile(user_path(path)) else {}  # noqa: PTH113
    models |= {_key(path, model): entry for model, entry in entries.items()}
    text = msgspec.json.encode(_File(1, dict(sorted(models.items()))))
    save(path, JSON, [msgspec.json.format(text), b"\n"])


def _read(path: AnyPath) -> dict[str, Entry]:
    try:
        return msgspec.json.decode(read_text(path, "the baseline"), type=_File).models
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path} is no baseline that this version reads: {error}") from error


def _key(path: AnyPath, model: AnyPath) -> str:
    relative = Path(os.path.relpath(user_path(model), user_path(path).parent))
    return os.fsencode(relative.as_posix()).decode(errors="replace")
