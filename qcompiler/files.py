"""Users' paths, and writing to them so that nothing is lost.

`save` writes one output. A command calls `check_outputs` first too, to fail before its work.
"""

import contextlib
import os
import re
import shutil
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from qcompiler.errors import OutputError
from qcompiler.host import IS_WINDOWS
from qcompiler.kinds import HEAD_BYTES, IR, MODEL, RAW, Kind, kind_of

AnyPath = str | os.PathLike[str]

_DESCRIPTORS = "/proc/self/fd"
_REMEDY = "give the output another name"
_BUNDLE_NAME = re.compile(r"\.(task|litertlm)(#|$)", re.IGNORECASE)


def user_path(path: AnyPath) -> Path:
    """Return a path as its user means it, with `~` for the home folder."""
    # Path.expanduser raises for a file that is merely called ~name, and both do for a NUL.
    return Path(path if "\0" in os.fsdecode(path) else os.path.expanduser(path))  # noqa: PTH111


def split_member(path: AnyPath) -> tuple[Path, str | None]:
    """Split `BUNDLE#MODEL`, unless a file has that whole name."""
    whole = os.fspath(user_path(path))
    if not os.path.lexists(whole):
        for at in (at for at, letter in enumerate(whole) if letter == "#"):
            if os.path.isfile(whole[:at]):  # noqa: PTH113 (Path's raises for a long name)
                return Path(whole[:at]), whole[at + 1 :]
    return Path(whole), None


def file_name(path: AnyPath) -> str:
    """Return a file's name as text that can be stored, even if its bytes are not UTF-8."""
    return os.fsencode(Path(path).name).decode(errors="replace")


def save(path: AnyPath, kind: Kind, chunks: Iterable[bytes | memoryview]) -> None:
    """Write a file whole or not at all, and never over a file of another kind."""
    check_outputs([(path, kind)])
    write_atomically(path, chunks)


def check_outputs(
    outputs: Iterable[tuple[AnyPath | None, Kind]],
    inputs: Iterable[AnyPath] = (),
    makes_folders: bool = False,
) -> None:
    """Refuse an output that would replace an input, another output or a file of another kind.

    Refuse a model under a bundle's name too. An output of None was not asked for. An input that is
    no file, such as a chip, is passed over.
    """
    read = {_identity(split_member(path)[0]): path for path in inputs}
    written = set()
    for path, kind in outputs:
        if path is None or "\0" in os.fspath(path):  # Writing has words for the latter.
            continue
        if kind in (MODEL, IR) and _BUNDLE_NAME.search(Path(path).name):
            raise OutputError(
                f"{path} names a bundle, and only the model would be written, with no tokenizer or "
                "other member: write a .tflite file, then pack that with the tool that made the "
                "bundle (qc.read_bundle gives the other members)"
            )
        if identity := _identity(path):
            if identity in read:
                raise OutputError(f"{path} would replace the input {read[identity]}: {_REMEDY}")
            _check_kind(path, kind)
        elif os.path.exists(user_path(path)):  # noqa: PTH110 (Path's raises for a long name)
            continue  # A device, such as /dev/null, takes any number of outputs.
        elif not (makes_folders or os.path.isdir(folder := user_path(path).parent)):  # noqa: PTH112
            raise OutputError(f"cannot write {path}: there is no folder {folder}")
        if (place := os.path.realpath(user_path(path))) in written:
            raise OutputError(f"{path} is named for two outputs: {_REMEDY}")
        written.add(place)


def _identity(path: AnyPath) -> tuple[int, int] | None:
    """Tell regular files apart, whatever links or spellings lead to them."""
    try:
        status = user_path(path).stat()
    except (OSError, ValueError):
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


def _check_kind(path: AnyPath, kind: Kind) -> None:
    """A file whose first bytes tell nothing, as when it is damaged, goes by its suffix."""
    target = user_path(path).resolve()
    try:
        with target.open("rb") as file:
            head = file.read(HEAD_BYTES)
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror}") from error
    has_suffix, found = target.suffix.lower() == kind.suffix, kind_of(head)
    if kind == RAW and has_suffix and found != MODEL:  # A tensor may begin with any short mark.
        return
    if head and found != kind and (found or not has_suffix):
        what = found.name if found else "a file of another kind"
        raise OutputError(f"{path} is {what}, and {kind.name} would replace it: {_REMEDY}")


def write_atomically(path: AnyPath, chunks: Iterable[bytes | memoryview]) -> None:
    """Write `chunks` beside `path`, then move the finished file into place.

    A device or a pipe, such as /dev/stdout, must stay what it is, and takes them directly.
    """
    if "\0" in os.fspath(path):
        raise OutputError(f"cannot write {path!r}: it is not a path")
    target = user_path(path)
    try:
        if target.exists() and not target.is_file():
            with target.open("wb") as stream:
                stream.writelines(chunks)
        else:
            _replace(Path(os.path.realpath(target)), chunks)
    except OSError as error:
        may_be_open = IS_WINDOWS and isinstance(error, PermissionError)
        hint = "; if a program has it open, close it there" * may_be_open
        raise OutputError(f"cannot write {path}: {error.strerror}{hint}") from error


def _replace(target: Path, chunks: Iterable[bytes | memoryview]) -> None:
    partial = target.parent / f".{os.urandom(8).hex()}.partial"
    try:
        if (nameless := _nameless_file(target.parent)) is None:
            with partial.open("xb") as file:
                _fill(file, chunks)
        else:
            with os.fdopen(nameless, "wb") as file:
                _fill(file, chunks)
                # Any directory descriptor makes Python use linkat, which follows the link.
                os.link(f"{_DESCRIPTORS}/{nameless}", partial, src_dir_fd=nameless)
        with contextlib.suppress(OSError):
            shutil.copymode(target, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _fill(file: BinaryIO, chunks: Iterable[bytes | memoryview]) -> None:
    """Without the sync, a power cut could keep the rename and lose the content."""
    file.writelines(chunks)
    file.flush()
    os.fsync(file.fileno())


def _nameless_file(folder: Path) -> int | None:
    """Open a file that vanishes if the process is killed, where the system has such files."""
    if hasattr(os, "O_TMPFILE") and Path(_DESCRIPTORS).is_dir():
        with contextlib.suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666)
    return None


def make_folder(path: AnyPath) -> None:
    try:
        user_path(path).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OutputError(f"cannot make the folder {path}: {error.strerror}") from error
