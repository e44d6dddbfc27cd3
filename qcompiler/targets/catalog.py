"""Finding a target by name or by path."""

import os
import re
from functools import cache
from pathlib import Path

from qcompiler.errors import OptionError
from qcompiler.files import AnyPath, user_path
from qcompiler.targets.reader import read_target
from qcompiler.targets.target import BACKENDS, Target

_CHIPS = Path(__file__).parent / "chips"


def list_targets() -> list[Target]:
    """Return the built-in targets by name, the GPU last."""
    return sorted(map(_built_in, sorted(_names())), key=lambda target: target.backend == "gpu")


def load_target(target: str | os.PathLike[str]) -> Target:
    """Return a built-in target by any of its names, or read a target file."""
    if isinstance(target, os.PathLike):
        return _read(target)
    if not isinstance(target, str):
        raise OptionError(f"target is {target!r}: give a name or the path of a target file")
    if target in _names():
        return _built_in(target)
    if Path(target).name != target or target.lower().endswith(".toml"):
        return _read(target)
    if not _find(target) and os.path.isfile(target):  # noqa: PTH113 (Path's raises on long names)
        return _read(target)
    return _named(target)


def for_backend(target: Target, backend: str | None) -> Target:
    """Return the target whose figures hold for a backend: the given one, or the GPU."""
    if backend is None or backend == target.backend:
        return target
    if backend == "gpu":
        return load_target("gpu")
    if backend not in BACKENDS:
        raise OptionError(f"backend is {backend!r}: choose from {', '.join(BACKENDS)}")
    suitable = ", ".join(known.name for known in list_targets() if known.backend == backend)
    raise OptionError(
        f"{target.name} ({target.title}) has no {backend} backend: use its {target.backend} "
        f"backend, or a target that has one: {suitable}"
    )


def _read(path: AnyPath) -> Target:
    return read_target(user_path(path), _named)


def _named(name: str) -> Target:
    if found := _built_in(name) if name in _names() else _find(name):
        return found
    measured = (known for known in list_targets() if not known.lender)
    choices = ", ".join(f"{known.name} ({known.title})" for known in measured)
    raise OptionError(
        f"no target is called {name!r}: give a target file, or one of {choices}, "
        "or another chip that `qcompiler targets` lists"
    )


def _find(name: str) -> Target | None:
    for known in list_targets():
        if _key(name) in map(_key, (known.name, known.title, *known.aliases)):
            return known
    return None


@cache
def _names() -> frozenset[str]:
    return frozenset(path.stem for path in _CHIPS.glob("*.toml"))


@cache
def _built_in(name: str) -> Target:
    return _read(_CHIPS / f"{name}.toml")


def _key(name: str) -> str:
    """Drop case, spacing and brands. A plus stays: the 8+ Gen 1 is another chip."""
    return re.sub(r"qualcomm|snapdragon|dragonwing|[\W_](?<!\+)", "", name.lower())
