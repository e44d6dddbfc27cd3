"""Lists of files as `qtld-net-run` takes them: a line of PATH or NAME:=PATH for each sample."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence

from qcompiler.data.files import raw_bytes, read_text
from qcompiler.errors import InputError
from qcompiler.files import AnyPath, user_path
from qcompiler.running.tensors import TensorSpec

_ITEM = re.compile(r'(?:"[^"]*"|\S)+')


def input_positions(specs: Sequence[TensorSpec], aliases: Mapping[str, int]) -> dict[str, int]:
    """Return the position of each name that means one input."""
    names = [spec.name for spec in specs]
    return {**aliases, **{name: at for at, name in enumerate(names) if names.count(name) == 1}}


def read_list(
    path: AnyPath, specs: Sequence[TensorSpec], aliases: Mapping[str, int]
) -> Iterator[tuple[str, list[str]]]:
    """Yield each line's place, and its files in input order. `aliases` are further names."""
    lines = read_text(path, "the input list").split("\n")
    positions, is_empty = input_positions(specs, aliases), True
    for number, line in enumerate(map(str.strip, lines), 1):
        if line and not line.startswith(("#", "%")):
            place, is_empty = f"{path}, line {number}", False
            is_one_file = len(specs) == 1 and os.path.isfile(located(line, path))  # noqa: PTH113
            yield place, [line] if is_one_file else _paths(line, place, specs, positions)
    if is_empty:
        raise InputError(f"the input list {path} names no files: give a line for each inference")


def located(name: str, list_path: AnyPath) -> str:
    """A path starts from the working folder, as for Qualcomm's tool, or else from the list's."""
    if "\0" in name:
        return name
    name = os.fsdecode(name.encode())  # The list is in UTF-8, whatever the locale is.
    beside = user_path(list_path).parent / name
    is_beside = not os.path.exists(user_path(name)) and os.path.exists(beside)  # noqa: PTH110
    return str(beside) if is_beside else name


def _paths(
    line: str, place: str, specs: Sequence[TensorSpec], positions: Mapping[str, int]
) -> list[str]:
    named: dict[int, str] = {}
    rest = []
    for item in _ITEM.findall(re.sub(r"(?<!\s)\s*:=\s*", ":=", line)):
        name, has_name, path = item.replace('"', "").rpartition(":=")
        if not has_name:
            rest.append(path)
        elif name not in positions:
            raise InputError(f"{place}: the inputs are called {list(positions)}, not {name!r}")
        elif positions[name] in named:
            raise InputError(f"{place}: input {name!r} is given twice")
        else:
            named[positions[name]] = path
    if len(named) + len(rest) != len(specs):
        wanted = ", ".join(f"{spec.name!r} of {raw_bytes(spec)} bytes" for spec in specs)
        raise InputError(
            f"{place}: give one file for each input ({wanted}), not {len(named) + len(rest)}; "
            "spaces separate them, so put a path that has some in double quotes"
        )
    return [named[at] if at in named else rest.pop(0) for at in range(len(specs))]
