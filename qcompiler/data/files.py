"""The files that hold samples, and finding them in a folder."""

import math
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from qcompiler.data import pictures
from qcompiler.data.values import is_quantized
from qcompiler.errors import InputError
from qcompiler.files import AnyPath, user_path
from qcompiler.kinds import ARRAY, HEAD_BYTES
from qcompiler.limits import MAX_LIST_FILE_BYTES, MAX_TENSOR_BYTES
from qcompiler.qhpi import Array
from qcompiler.running.tensors import TensorSpec

SAMPLE_SUFFIXES = frozenset({".npy", ".npz", ".raw", ".bin", *pictures.SUFFIXES})
LABEL_FILES = ("labels.csv", "labels.npy")
"""A folder's own labels, which are no samples."""


class Stored(NamedTuple):
    """An array in a `.npy` file, or in a member of a `.npz` file. Only its header has been read."""

    path: Path
    member: str | None
    shape: tuple[int, ...]

    @classmethod
    def at(cls, path: Path, member: str | None = None) -> "Stored":
        with _opened(path, member) as file:
            return cls(path, member, _header(file)[0])

    def read(self) -> Array:
        with _opened(self.path, self.member) as file:
            return _values(file, *_header(file))

    def rows(self) -> Iterator[Array]:
        """Yield the array along its first axis, with one row in memory at a time."""
        with _opened(self.path, self.member) as file:
            shape, is_fortran, dtype = _header(file)
            if is_fortran:
                yield from _values(file, shape, True, dtype)
            else:
                yield from (_values(file, shape[1:], False, dtype) for _ in range(shape[0]))


def is_array_file(path: Path) -> bool:
    if path.suffix.lower() == ARRAY.suffix:
        return True
    if not os.path.isfile(path):  # noqa: PTH113 (A pipe can be read only once.)
        return False
    with _opened(path) as file:
        return ARRAY.begins(file.read(HEAD_BYTES))


def archive_arrays(path: Path) -> dict[str, Stored]:
    with _reading(path), zipfile.ZipFile(path) as archive:
        members = archive.namelist()
    return {member.removesuffix(".npy"): Stored.at(path, member) for member in members}


def raw_bytes(spec: TensorSpec) -> int:
    return math.prod(spec.shape) * spec.dtype.itemsize


def read_raw(path: Path, spec: TensorSpec) -> Array:
    """The file's size tells the input's own type from real values in float32."""
    types = [spec.dtype, *[np.dtype("float32")] * is_quantized(spec)] * (spec.dtype.kind != "O")
    sizes = {math.prod(spec.shape) * dtype.itemsize: dtype for dtype in reversed(types)}
    with _opened(path) as file:
        content = file.read(max(sizes, default=0) + 1)
    if len(content) not in sizes:
        wanted = f"input {spec.name!r} takes {raw_bytes(spec)}: {spec}"
        raise InputError(f"it has {path.stat().st_size} bytes, and {wanted}")
    return np.frombuffer(content, sizes[len(content)]).reshape(spec.shape)


def read_text(path: AnyPath, what: str) -> str:
    try:
        if user_path(path).stat().st_size > MAX_LIST_FILE_BYTES:
            raise InputError(f"{what} {path} is over {MAX_LIST_FILE_BYTES} bytes")
        return user_path(path).read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {what} {path}: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"{what} {path} is not text: save it as UTF-8") from error


def sample_names(folder: Path) -> list[str]:
    """Return the relative paths of a folder's samples at any depth, with 2 before 10."""

    def refuse(error: OSError) -> None:
        raise InputError(f"cannot read {error.filename}: {error.strerror}")

    found, seen = [], {os.path.realpath(folder)}
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        places = {os.path.realpath(Path(parent, n)): n for n in folders if not _is_hidden(n)}
        folders[:] = [name for place, name in places.items() if place not in seen]
        seen.update(places)
        prefix = "".join(f"{part}/" for part in Path(parent).relative_to(folder).parts)
        found += [prefix + name for name in names if _is_sample(name)]
    return sorted(found, key=_natural)


def _natural(name: str) -> str:
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name) + "\0" + name


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX", "@eaDir"))


def _is_sample(name: str) -> bool:
    suffix = name[name.rfind(".") :].lower()
    return suffix in SAMPLE_SUFFIXES and not _is_hidden(name) and name not in LABEL_FILES


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A zip file and each of its decompressors have errors of their own.
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path}: {cause}") from error


@contextmanager
def _opened(path: Path, member: str | None = None) -> Iterator[IO[bytes]]:
    with _reading(path), path.open("rb") as file:
        if member is None:
            yield file
        else:
            with zipfile.ZipFile(file) as archive, archive.open(member) as inner:
                yield inner


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    is_short = np.lib.format.read_magic(file) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if is_short else np.lib.format.read_array_header_2_0
    try:
        return read(file)
    except Exception as error:  # NumPy parses it as Python, and lets the parser's errors through.
        raise ValueError("its header is damaged") from error


def _values(
    file: IO[bytes], shape: tuple[int, ...], is_fortran: bool, dtype: np.dtype[Any]
) -> Array:
    size = math.prod(shape) * dtype.itemsize
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, not numbers")
    if not 0 <= size <= MAX_TENSOR_BYTES:
        raise ValueError(f"it claims {size} bytes, and the limit is {MAX_TENSOR_BYTES}")
    if len(content := file.read(size)) < size:
        raise ValueError("it is cut short")
    return np.frombuffer(content, dtype).reshape(shape, order="F" if is_fortran else "C")
