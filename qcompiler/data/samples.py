"""One sample, and the samples in one item of a user's data: a file, an array, a batch."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import repeat
from numbers import Number
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qcompiler.data import files, pictures
from qcompiler.data.files import Stored
from qcompiler.data.pictures import Pictures
from qcompiler.data.values import converted, fits, for_input
from qcompiler.errors import InputError
from qcompiler.files import user_path
from qcompiler.qhpi import Array
from qcompiler.running.tensors import TensorSpec

_LABEL_KEYS = ("label", "labels", "y", "target")


class Reading(NamedTuple):
    """The inputs that samples are read for, and how."""

    specs: Sequence[TensorSpec]
    positions: Mapping[str, int]
    """Of the inputs, by name."""
    pictures: Pictures


class Sample(NamedTuple):
    """One run's inputs. Files are read on demand, so another process can be sent it to do that."""

    name: str
    parts: Sequence[Any]
    """For each input: an array, a `Stored` array, a picture, or a picture's or raw file's path."""
    label: Any
    reading: Reading

    @property
    def has_pictures(self) -> bool:
        paths = (part for part in self.parts if isinstance(part, Path))
        return any(path.suffix.lower() in pictures.SUFFIXES for path in paths)

    def read(self) -> list[Array]:
        """Return an array in each input's shape: of real values, or else of the input's type."""
        with named(self.name):
            return list(map(self._read, self.parts, self.reading.specs))

    def inputs(
        self, specs: Sequence[TensorSpec] | None = None, values: Sequence[Array] | None = None
    ) -> list[Array]:
        """Return what the model takes, or another with the same inputs in other types, `specs`.

        `values` from `read` spare reading again.
        """
        given, own = self.read() if values is None else values, self.reading.specs
        with named(self.name):
            return list(map(converted, given, own, own if specs is None else specs))

    def _read(self, part: Any, spec: TensorSpec) -> Array:
        how = self.reading.pictures
        if isinstance(part, Stored):
            part = part.read()
        elif isinstance(part, Path) and part.suffix.lower() not in pictures.SUFFIXES:
            return files.read_raw(part, spec)
        if not isinstance(part, np.ndarray) or (how.is_given and _are_pixels(part)):
            part = how.read(part, spec)
        elif how.is_given and len(self.parts) == 1:
            raise InputError(
                f"it holds {part.dtype}, and size, mean, std and channel_order apply only to "
                "pictures and to arrays of uint8 pixels"
            )
        return for_input(part, spec)


@contextmanager
def named(name: str) -> Iterator[None]:
    """Put a sample's name into the errors that it causes."""
    try:
        yield
    except InputError as error:
        if str(error).startswith(f"cannot read {name}:"):
            raise
        raise InputError(f"{name}: {error}") from error


def samples_in(item: Any, name: str, reading: Reading) -> Iterator[Sample]:
    """Yield the one sample that an item is, or each of those that it stacks."""
    with named(name):
        parts, label = _parts(item, reading)
        count = _stacked(parts, reading)
        if count is None:
            # A generator may fill the same array again before this one is read.
            copies = [part.copy() if isinstance(part, np.ndarray) else part for part in parts]
            yield Sample(name, copies, _plain(label), reading)
            return
        if label is not None and np.shape(label := _array(label))[:1] != (count,):
            raise InputError(f"it has {count} samples, and labels of the shape {label.shape}")
        labels = repeat(None) if label is None else map(_plain, label)
        rows = zip(*(p.rows() if isinstance(p, Stored) else p for p in parts), strict=True)
        for number, (row, own) in enumerate(zip(rows, labels, strict=False)):
            yield Sample(f"{name}[{number}]", list(map(np.array, row)), own, reading)


def count_in(item: Any, name: str, reading: Reading) -> int:
    with named(name):
        count = _stacked(_parts(item, reading)[0], reading)
    return 1 if count is None else count


def _parts(item: Any, reading: Reading) -> tuple[list[Any], Any]:
    """Return what stands for each input, and the label that came with them."""
    specs = reading.specs
    if isinstance(item, str | os.PathLike) and os.fspath(item).lower().endswith(".npz"):
        item = files.archive_arrays(user_path(item))
    if isinstance(item, Mapping):
        return _by_name(item, reading)
    if not _is_list(item):
        item = [item]
    elif len(item) == 2 and (len(specs) == 1 or _is_list(item[0]) or isinstance(item[0], Mapping)):
        return _parts(item[0], reading)[0], item[1]
    if len(item) != len(specs):
        wanted = ", ".join(f"{spec.name!r} {spec}" for spec in specs)
        raise InputError(
            f"the model takes {len(specs)} inputs ({wanted}), not {len(item)}: "
            "give each sample as a .npz file, a dict, a list or a line of an input list"
        )
    return list(map(_part, item)), None


def _by_name(item: Mapping[str, Any], reading: Reading) -> tuple[list[Any], Any]:
    count, positions = len(reading.specs), reading.positions
    label_key = next((key for key in _LABEL_KEYS if key in item and key not in positions), None)
    keys = [key for key in item if key != label_key]
    by_position = {positions[key]: key for key in keys if key in positions}
    if len(by_position) == count:
        keys = [by_position[position] for position in range(count)]
    elif not (len(keys) == count == 1 or keys == [f"arr_{at}" for at in range(count)]):
        raise InputError(f"the inputs are called {list(positions)}, not {keys}")
    return [_part(item[key]) for key in keys], item[label_key] if label_key else None


def _part(given: Any) -> Any:
    if isinstance(given, str | os.PathLike):
        path = user_path(given)
        is_picture = path.suffix.lower() in pictures.SUFFIXES
        if not is_picture and files.is_array_file(path):
            return Stored.at(path)._replace(path=path.absolute())
        return path.absolute()  # A worker may have another working folder.
    if isinstance(given, Stored):
        return given._replace(path=given.path.absolute())
    return given.copy() if type(given).__module__.startswith("PIL.") else _array(given)


def _array(given: Any) -> Array:
    if isinstance(given, Stored):
        return given.read()
    try:
        return np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"it is no array: {error}") from error


def _stacked(parts: Sequence[Any], reading: Reading) -> int | None:
    """Return how many samples the parts stack, or None if they are one."""
    counts = set(map(_rows, parts, reading.specs, repeat(reading.pictures.is_given)))
    if len(counts) > 1:
        shapes = ", ".join(str(list(getattr(part, "shape", ()))) for part in parts)
        raise InputError(f"its inputs hold different numbers of samples: {shapes}")
    return counts.pop() if counts else None


def _rows(part: Any, spec: TensorSpec, may_be_pixels: bool) -> int | None:
    if not isinstance(part, np.ndarray | Stored) or fits(part.shape, spec.shape):
        return None
    is_stack = fits(part.shape[1:], spec.shape) or (may_be_pixels and len(part.shape) == 4)
    return part.shape[0] if part.shape and is_stack else None


def _is_list(item: Any) -> bool:
    """Tell a list of inputs from an array that is written as a list of numbers."""
    if not isinstance(item, list | tuple):
        return False
    return not item or not all(isinstance(value, Number) for value in item)


def _are_pixels(array: Array) -> bool:
    return array.dtype == np.uint8 and array.ndim >= 2


def _plain(label: Any) -> Any:
    if isinstance(label, Stored) or hasattr(label, "__array__"):
        array = _array(label)
        return array.item() if array.size == 1 else array.copy()
    return label
