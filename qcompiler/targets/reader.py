"""Reading and checking a target file. `docs/formats.md` describes it."""

import re
import tomllib
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, ValidationError, convert

from qcompiler.errors import OptionError
from qcompiler.limits import MAX_TARGET_FILE_BYTES
from qcompiler.qhpi import Machine
from qcompiler.targets.figures import TCM_PAGE_BYTES, machine_fault
from qcompiler.targets.target import BACKENDS, Accuracy, PerformanceMode, Target

FORMAT_VERSION = 1
GRADES = ("documented", "fitted", "estimated")

_Text = Annotated[str, Meta(min_length=1)]
_Share = Annotated[float, Meta(ge=0, le=100)]
_LIKE = {"hvx_float_bytes": "hvx_arithmetic_bytes", "hvx_permute_bytes": "hvx_copy_bytes"}
"""Figures that a file may leave out, and those whose values they then take."""
_KINDS = {bool: "true or false", int: "a whole number", float: "a number"}


class _Error(Struct, forbid_unknown_fields=True):
    median: _Share
    p90: _Share


class _File(Struct, forbid_unknown_fields=True):
    format: Literal[1]
    name: _Text
    title: _Text
    backend: str
    architecture: _Text
    aliases: tuple[_Text, ...] = ()
    documented: dict[str, Any] = {}
    fitted: dict[str, Any] = {}
    estimated: dict[str, Any] = {}
    error: _Error | None = None
    performance_modes: dict[str, PerformanceMode] = {}


def read_target(path: Path) -> Target:
    try:
        if path.stat().st_size > MAX_TARGET_FILE_BYTES or not path.is_file():
            raise OptionError("it is not a small text file")
        return _target(_parse(path.read_text("utf-8-sig")), path)
    except OSError as error:
        raise OptionError(f"cannot read the target file {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise OptionError(f"the target file {path} is not UTF-8 text: save it as UTF-8") from error
    except (OptionError, ValidationError, ValueError, RecursionError) as error:
        raise OptionError(f"cannot use the target file {path}: {error}") from error


def _parse(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        # The escaped line shows what an editor hides, such as a no-break space.
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1 if place else -1]
        raise OptionError(f"it is not TOML: {error}: {line[:80]!a}") from error


def _target(fields: dict[str, Any], path: Path) -> Target:
    if isinstance(version := fields.get("format"), int) and version > FORMAT_VERSION:
        raise OptionError(
            f"it has format {version}, which is newer than this qcompiler's ({FORMAT_VERSION}): "
            "upgrade qcompiler"
        )
    file = convert(fields, _File)
    if file.backend not in BACKENDS:
        raise OptionError(f"backend is {file.backend!r}: choose from {', '.join(BACKENDS)}")
    machine, grades = _machine(file)
    if fault := machine_fault(machine) or _backend_fault(file.backend, machine):
        raise OptionError(fault)
    modes = _modes()["gpu" if file.backend == "gpu" else "hexagon"]
    for name in file.performance_modes:
        if name not in modes:
            raise OptionError(f"no performance mode is called {name!r}: use {', '.join(modes)}")
    return Target(
        name=file.name,
        title=file.title,
        aliases=file.aliases,
        backend=file.backend,
        architecture=file.architecture,
        machine=machine,
        grades=grades,
        error=Accuracy(file.error.median, file.error.p90) if file.error else None,
        performance_modes=modes | file.performance_modes,
        path=path,
    )


def _machine(file: _File) -> tuple[Machine, dict[str, str]]:
    figures: dict[str, Any] = {}
    grades: dict[str, str] = {}
    for grade in GRADES:
        for name, value in getattr(file, grade).items():
            if name in grades:
                raise OptionError(f"{name} is in both [{grades[name]}] and [{grade}]: keep one")
            figures[name], grades[name] = _figure(name, value), grade
    if missing := [name for name in Machine._fields if name not in figures | _LIKE]:
        raise OptionError(f"it lacks {', '.join(missing)}: add each under [estimated]")
    figures = {name: figures[other] for name, other in _LIKE.items()} | figures
    return Machine(**figures), {name: grades.get(name, "estimated") for name in Machine._fields}


def _figure(name: str, value: object) -> object:
    if name not in Machine._fields:
        close = get_close_matches(name, Machine._fields, 1)
        hint = f"did you mean {close[0]}?" if close else f"use {', '.join(Machine._fields)}"
        raise OptionError(f"no figure is called {name!r}: {hint}")
    kind = Machine.__annotations__[name]
    try:
        return convert(value, kind)
    except ValidationError as error:
        raise OptionError(f"{name} is {value!r}, and must be {_KINDS[kind]}") from error


def _backend_fault(backend: str, machine: Machine) -> str | None:
    if backend == "gpu":
        if machine.tcm_bytes or machine.has_hmx or machine.hvx_threads != 1:
            return "a gpu must have tcm_bytes = 0, hvx_threads = 1 and has_hmx = false"
        return None if machine.has_fp16 else "a gpu must have has_fp16 = true"
    if not machine.tcm_bytes or machine.tcm_bytes % TCM_PAGE_BYTES:
        return f"tcm_bytes is {machine.tcm_bytes}, and must be whole pages of {TCM_PAGE_BYTES}"
    return None


@cache
def _modes() -> dict[str, dict[str, PerformanceMode]]:
    text = (Path(__file__).parent / "modes.toml").read_text("utf-8")
    return convert(tomllib.loads(text), dict[str, dict[str, PerformanceMode]])
