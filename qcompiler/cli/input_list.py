"""The files of `qtld-net-run`: its list of inputs, and the names of its results."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import BinaryIO, NamedTuple

import numpy as np

from qcompiler.data.files import raw_bytes
from qcompiler.data.lists import located, read_list
from qcompiler.errors import InputError
from qcompiler.files import user_path
from qcompiler.host import IS_WINDOWS
from qcompiler.qhpi import Array
from qcompiler.running.tensors import TensorSpec

_MOST_NAME_BYTES = 200
_MOST_FOLDERS = 16
# A colon starts a drive or a hidden stream, a last dot or space is dropped, and NUL is a device.
_NOT_ON_WINDOWS = re.compile(r'[<>:"|?*]|[. ]$|^(?=(con|prn|aux|nul|(com|lpt)\d) *(\.|$))', re.I)


class InputFile(NamedTuple):
    place: str
    """The list and the line that name it."""
    path: str
    spec: TensorSpec

    def read(self) -> Array:
        with self.opened() as file:
            return np.frombuffer(file.read(), self.spec.dtype).reshape(self.spec.shape)

    @contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        """Open the file, if it has the input's size."""
        try:
            found = user_path(self.path).stat().st_size
            problem = f"{self.path!r} has {found} bytes"
            if found == raw_bytes(self.spec) or user_path(self.path).is_dir():
                with user_path(self.path).open("rb") as file:
                    yield file
                return
        except (OSError, ValueError) as error:
            problem = f"cannot read {self.path!r}: {getattr(error, 'strerror', None) or error}"
        wanted = f"input {self.spec.name!r} takes {raw_bytes(self.spec)} bytes: {self.spec}"
        raise InputError(f"{self.place}: {problem}; {wanted}")


def read_input_list(
    path: str, specs: Sequence[TensorSpec], aliases: Mapping[str, int]
) -> list[list[InputFile]]:
    """Return each inference's files in input order, all checked. `aliases` are further names."""
    for spec in specs:
        if spec.dtype.kind == "O":
            raise InputError(f"input {spec.name!r} has a type that no raw file can hold")
    inferences = [
        [
            InputFile(place, located(name, path), spec)
            for name, spec in zip(paths, specs, strict=True)
        ]
        for place, paths in read_list(path, specs, aliases)
    ]
    for file in itertools.chain(*inferences):
        with file.opened():
            pass
    return inferences


def result_paths(names: Sequence[str]) -> list[PurePosixPath]:
    """Return a relative path for each output. None equals another, even where case is ignored."""
    stems = ["/".join(_safe_parts(name)) for name in names]
    folders = {str(folder).casefold() for stem in stems for folder in PurePosixPath(stem).parents}
    taken, paths = set(folders), {}
    # Outputs that can keep their own names choose first.
    for turn in itertools.count():
        for position, stem in enumerate(stems):
            if position not in paths and (stem or turn):
                suffix = ("", f"_{position}", f"_{position}_{turn}")[min(turn, 2)]
                path = f"{stem or 'output'}{suffix}.raw"
                if path.casefold() not in taken:
                    taken.add(path.casefold())
                    paths[position] = PurePosixPath(path)
        if len(paths) == len(names):
            break
    return [paths[position] for position in range(len(names))]


def _safe_parts(name: str) -> list[str]:
    parts = re.sub(r"[\x00-\x1f\\]", "_", name).split("/", _MOST_FOLDERS)
    parts = [part.replace("/", "_") for part in parts if part]
    parts = [part if part.strip(".") else "_" * len(part) for part in parts]
    parts = [part.encode()[:_MOST_NAME_BYTES].decode(errors="ignore") for part in parts]
    return [_NOT_ON_WINDOWS.sub("_", part) for part in parts] if IS_WINDOWS else parts
