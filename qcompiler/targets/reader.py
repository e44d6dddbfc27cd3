"""Reading and checking a target file. `docs/formats.md` describes it."""

import re
import tomllib
from collections.abc import Callable
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

import xxhash
from msgspec import Meta, Struct, ValidationError, convert

from qcompiler.errors import OptionError
from qcompiler.limits import MAX_TARGET_FILE_BYTES
from qcompiler.qhpi import Machine
from qcompiler.targets.figures import TCM_PAGE_BYTES, machine_fault
from qcompiler.targets.target import BACKENDS, Accuracy, Cpu, CpuFigure, PerformanceMode, Target

FORMAT_VERSION = 2
GRADES = ("documented", "fitted", "estimated", "borrowed")

_Text = Annotated[str, Meta(min_length=1)]
_Share = Annotated[float, Meta(ge=0, le=100)]
_LIKE = {"hvx_float_bytes": "hvx_arithmetic_bytes", "hvx_permute_bytes": "hvx_copy_bytes"}
"""Figures that a file may leave out, and those whose values they then take."""
_FORMAT_1_ERRORS = {
    (0.13, 0.28),
    (0.16, 0.31),
    (0.13, 0.3),
    (0.1, 0.23),
    (0.1, 0.27),
    (0.18, 0.46),
    (0.08, 0.21),
}
"""Those of the built-in files of format 1. Copies carry them, with nothing to show an edit."""
_KINDS = {bool: "true or false", int: "a whole number", float: "a number"}


class _Error(Struct, forbid_unknown_fields=True):
    median: _Share
    p90: _Share


class _Errors(_Error, forbid_unknown_fields=True):
    figures: str | None = None
    """The digest of the figures that they were measured for."""
    by_kind: dict[str, _Error] = {}


class _File(Struct, forbid_unknown_fields=True):
    format: Literal[1, 2]
    name: _Text
    title: _Text
    backend: str | None = None
    architecture: _Text | None = None
    like: str | None = None
    aliases: tuple[_Text, ...] = ()
    documented: dict[str, Any] = {}
    fitted: dict[str, Any] = {}
    estimated: dict[str, Any] = {}
    borrowed: dict[str, Any] = {}
    cpu: dict[str, CpuFigure] = {}
    error: _Errors | None = None
    performance_modes: dict[str, PerformanceMode] = {}


def read_target(path: Path, built_in: Callable[[str], Target]) -> Target:
    """`built_in` finds the chip that a file is `like`."""
    try:
        if path.stat().st_size > MAX_TARGET_FILE_BYTES or not path.is_file():
            raise OptionError("it is not a small text file")
        return _target(_parse(path.read_text("utf-8-sig")), path, built_in)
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


def _target(fields: dict[str, Any], path: Path, built_in: Callable[[str], Target]) -> Target:
    if isinstance(version := fields.get("format"), int) and version > FORMAT_VERSION:
        raise OptionError(
            f"it has format {version}, which is newer than this qcompiler's ({FORMAT_VERSION}): "
            "upgrade qcompiler"
        )
    file = convert(fields, _File)
    lender = None if file.like is None else built_in(file.like)
    backend = file.backend or (lender and lender.backend)
    architecture = file.architecture or (lender and lender.architecture)
    if not backend or not architecture:
        raise OptionError("it needs a backend and an architecture, or a chip that it is `like`")
    if backend not in BACKENDS:
        raise OptionError(f"backend is {backend!r}: choose from {', '.join(BACKENDS)}")
    machine, grades = _machine(file, lender)
    if fault := machine_fault(machine) or _backend_fault(backend, machine):
        raise OptionError(fault)
    modes = default_modes(backend)
    for name in file.performance_modes:
        if name not in modes:
            raise OptionError(f"no performance mode is called {name!r}: use {', '.join(modes)}")
    for name in file.cpu.keys() - Cpu._fields:
        raise OptionError(f"[cpu] has no figure called {name!r}: use {', '.join(Cpu._fields)}")
    is_edited = _is_edited(file, machine)
    error = None if is_edited else file.error
    return Target(
        name=file.name,
        title=file.title,
        aliases=file.aliases,
        backend=backend,
        architecture=architecture,
        machine=machine,
        grades=grades,
        lender=lender.name if lender else None,
        cpu=(lender.cpu if lender else Cpu())._replace(**file.cpu),
        error=_accuracy(error) if error else None,
        errors_by_kind={k: _accuracy(e) for k, e in error.by_kind.items()} if error else {},
        is_edited=is_edited,
        performance_modes=modes | file.performance_modes,
        path=path,
    )


def figures_digest(machine: Machine) -> str:
    """Figures at their defaults are left out, so that a release can add one."""
    usual = Machine._field_defaults
    stated = [(name, float(v)) for name, v in machine._asdict().items() if v != usual.get(name)]
    return xxhash.xxh32_hexdigest(repr(stated).encode())


def _is_edited(file: _File, machine: Machine) -> bool:
    if file.error is None:
        return False
    if file.format == 1 and _accuracy(file.error) in _FORMAT_1_ERRORS:
        return True
    return file.error.figures not in (None, figures_digest(machine))


def _accuracy(error: _Error) -> Accuracy:
    return Accuracy(error.median, error.p90)


def _machine(file: _File, lender: Target | None) -> tuple[Machine, dict[str, str]]:
    figures: dict[str, Any] = {}
    grades: dict[str, str] = {}
    for grade in GRADES:
        for name, value in getattr(file, grade).items():
            if name in grades:
                raise OptionError(f"{name} is in both [{grades[name]}] and [{grade}]: keep one")
            figures[name], grades[name] = _figure(name, value), grade
    if lender:
        figures = lender.machine._asdict() | figures
    needed = (name for name in Machine._fields if name not in Machine._field_defaults)
    if missing := [name for name in needed if name not in figures]:
        raise OptionError(f"it lacks {', '.join(missing)}: add each under [estimated]")
    figures = {name: figures[other] for name, other in _LIKE.items()} | figures
    unstated = "borrowed" if lender else "estimated"
    return Machine(**figures), {name: grades.get(name, unstated) for name in Machine._fields}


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


def default_modes(backend: str) -> dict[str, PerformanceMode]:
    return _modes()["gpu" if backend == "gpu" else "hexagon"]


@cache
def _modes() -> dict[str, dict[str, PerformanceMode]]:
    text = (Path(__file__).parent / "modes.toml").read_text("utf-8")
    return convert(tomllib.loads(text), dict[str, dict[str, PerformanceMode]])
