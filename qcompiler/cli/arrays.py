"""Tensors as files: `.npy`, or raw bytes in the tensor's own type."""

import io
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from qcompiler.errors import InputError
from qcompiler.files import user_path
from qcompiler.kinds import ARRAY
from qcompiler.qhpi import Array
from qcompiler.running.tensors import TensorSpec


def read_inputs(files: Sequence[str], specs: Sequence[TensorSpec]) -> list[Array]:
    return list(map(read_array, input_paths(files, specs), specs))


def input_paths(files: Sequence[str], specs: Sequence[TensorSpec]) -> list[Path]:
    """Return each input's file. They are given in order, or as NAME=PATH."""
    names = [spec.name for spec in specs]
    named = {
        position: file.removeprefix(f"{name}=")
        for file in files
        for position, name in enumerate(names)
        if name and file.startswith(f"{name}=")
    }
    rest = [file for file in files if not any(n and file.startswith(f"{n}=") for n in names)]
    if not len(files) == len(named) + len(rest) == len(specs):
        wanted = ", ".join(f"{spec.name!r} {spec}" for spec in specs)
        raise InputError(f"give one file for each input ({wanted}), not {len(files)}")
    return [user_path(named[at] if at in named else rest.pop(0)) for at in range(len(specs))]


def read_array(path: Path, spec: TensorSpec) -> Array:
    expected = math.prod(spec.shape) * spec.dtype.itemsize
    try:
        with path.open("rb") as file:
            content = file.read(expected + 1)
        if ARRAY.begins(content) or path.suffix == ARRAY.suffix:
            array: Array = np.lib.format.open_memmap(path, "r")
            is_sample = (1, *array.shape) == spec.shape  # One image is often saved without a batch.
            return array[None] if is_sample else array
    except (OSError, ValueError, EOFError) as error:
        raise InputError(
            f"cannot read {path}: {getattr(error, 'strerror', None) or error}"
        ) from error
    if len(content) != expected:
        raise InputError(
            f"{path} has {path.stat().st_size} bytes, "
            f"and input {spec.name!r} takes {expected}: {spec}"
        )
    return np.frombuffer(content, spec.dtype).reshape(spec.shape)


def npy_bytes(array: Array) -> memoryview:
    np.save(content := io.BytesIO(), array)
    return content.getbuffer()
