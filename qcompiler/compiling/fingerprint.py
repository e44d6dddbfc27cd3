"""What an op package is made of, as plain data that is the same in every process."""

import contextlib
from collections.abc import Mapping
from dataclasses import is_dataclass
from enum import Enum
from functools import partial
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType

import numpy as np
import xxhash

from qcompiler.qhpi.package import OpPackage


def fingerprint(root: object) -> object:
    """Follow containers, dataclasses and closures. A function counts with its file's content."""
    seen: dict[int, tuple[object, str | None]] = {}
    files: dict[str, str] = {}

    def visit(value: object) -> object:
        if value is None or isinstance(value, str | bytes | int | float | Enum | np.generic):
            return repr(value)
        if id(value) not in seen:
            seen[id(value)] = value, None  # What a cycle finds. Holding `value` keeps its id.
            seen[id(value)] = value, xxhash.xxh3_64_hexdigest(ascii(parts(value)).encode())
        return seen[id(value)][1]

    def parts(value: object) -> object:
        match value:
            case np.ndarray():
                return value.shape, value.dtype.str, xxhash.xxh3_64_hexdigest(value.tobytes())
            case PurePath():
                return str(value)
            case list() | tuple() | range():
                return [*map(visit, value)]
            case set() | frozenset():
                return sorted(repr(visit(member)) for member in value)
            case Mapping():
                return visit([*value.items()])
            case partial():
                return visit([value.func, value.args, value.keywords])
            case MethodType():
                return visit([value.__func__, value.__self__])
            case FunctionType():
                return visit(
                    [value.__code__, value.__defaults__, value.__kwdefaults__, *_captured(value)]
                )
            case CodeType():
                if value.co_filename not in files:
                    files[value.co_filename] = _file_digest(value.co_filename)
                return files[value.co_filename], visit(
                    [value.co_code, value.co_names, value.co_consts]
                )
        if isinstance(value, OpPackage):
            return visit([value.name, value.version, value.ops])
        if is_dataclass(value) and not isinstance(value, type):
            return visit([getattr(value, name) for name in value.__dataclass_fields__])
        if callable(value) and not isinstance(value, type) and hasattr(value, "__dict__"):
            return type(value).__qualname__, visit([type(value).__call__, vars(value)])
        return type(value).__qualname__

    return visit(root)


def _captured(function: FunctionType) -> list[object]:
    """Return a function's closure and, where no file tells of them, the globals that it names."""
    values = []
    if not Path(function.__code__.co_filename).is_file():
        values = [function.__globals__.get(name) for name in _names(function.__code__)]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It is not assigned yet.
            values.append(cell.cell_contents)
    return values


def _names(code: CodeType) -> list[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for nested in inner for name in _names(nested))]


def _file_digest(name: str) -> str:
    try:
        return xxhash.xxh3_64_hexdigest(Path(name).read_bytes())
    except OSError:  # As in a notebook.
        return ""
