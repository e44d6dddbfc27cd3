"""Finding a target by name or by path."""

import os
import re
from functools import cache
from pathlib import Path

from qcompiler.errors import OptionError
from qcompiler.files import user_path
from qcompiler.targets.reader import read_target
from qcompiler.targets.target import Target

_CHIPS = Path(__file__).parent / "chips"


def list_targets() -> list[Target]:
    """Return the built-in targets by name, the GPU last."""
    return sorted(map(_built_in, sorted(_names())), key=lambda target: target.backend == "gpu")


def load_target(target: str | os.PathLike[str]) -> Target:
    """Return a built-in target by any of its names, or read a target file."""
    if isinstance(target, os.PathLike):
        return read_target(user_path(target))
    if not isinstance(target, str):
        raise OptionError(f"target is {target!r}: give a name or the path of a target file")
    if target in _names():
        return _built_in(target)
    if Path(target).name != target or target.lower().endswith(".toml"):
        return read_target(user_path(target))
    if not _find(target) and os.path.isfile(target):  # noqa: PTH113 (Path's raises on long names)
        return read_target(user_path(target))
    return built_in_target(target)


def built_in_target(name: str) -> Target:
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
    return read_target(_CHIPS / f"{name}.toml")


def _key(name: str) -> str:
    """Drop case, spacing and brands. A plus stays: the 8+ Gen 1 is another chip."""
    return re.sub(r"qualcomm|snapdragon|dragonwing|[\W_](?<!\+)", "", name.lower())
