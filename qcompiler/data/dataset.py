"""`Data`: where samples come from."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from functools import cached_property
from itertools import islice
from numbers import Integral
from pathlib import Path
from typing import Any

from qcompiler.data import files
from qcompiler.data.lists import input_positions, located, read_list
from qcompiler.data.pictures import Numbers, Pictures
from qcompiler.data.samples import Reading, Sample, count_in, samples_in
from qcompiler.errors import InputError, OptionError
from qcompiler.files import AnyPath, user_path
from qcompiler.running.context import Context
from qcompiler.running.tensors import TensorSpec
from qcompiler.runtime.manifest import find_signature

Source = AnyPath | Iterable[Any]
DATA_KEYS = ("labels", "classes", "size", "mean", "std", "channel_order", "limit")


class Data:
    """Samples for a model, read one at a time. `docs/data.md` has every form.

    `source` is a folder, a list of files, a stacked array or any iterable. `labels` are a CSV
    file, a dict by sample or a list in order; `classes` names the model's outputs, in a file or a
    list. A picture is resized to `size` (its shorter side, or height and width) and cropped to the
    input, and becomes `(pixels / 255 - mean) / std`, with its channels in `channel_order`.
    """

    def __init__(
        self,
        source: Source,
        *,
        labels: AnyPath | Mapping[str, Any] | Sequence[Any] | None = None,
        classes: AnyPath | Sequence[str] | None = None,
        size: int | Sequence[int] | None = None,
        mean: Numbers | None = None,
        std: Numbers | None = None,
        channel_order: str = "rgb",
        limit: int | None = None,
    ) -> None:
        is_indexed, is_blank = hasattr(source, "__getitem__"), type(source) is str and not source
        if not (isinstance(source, os.PathLike | Iterable) or is_indexed) or is_blank:
            raise OptionError(f"data is {source!r}: give a folder, a file, an array or an iterable")
        if limit is not None and not (isinstance(limit, Integral) and limit >= 1):
            raise OptionError(f"limit is {limit!r}: give a whole number, 1 or more")
        self.source, self.labels, self.classes, self.limit = source, labels, classes, limit
        self.pictures = Pictures(size, mean, std, channel_order)
        self.path = user_path(source) if isinstance(source, str | os.PathLike) else None

    def __repr__(self) -> str:
        return f"<Data from {self.path or type(self.source).__name__}>"

    @classmethod
    def of(cls, data: "Data | Source", **settings: Any) -> "Data":
        """Return `data` itself if it is a `Data` already. Settings of None were not given."""
        settings = {name: value for name, value in settings.items() if value is not None}
        if not isinstance(data, Data):
            return cls(data, **settings)
        for name in settings:
            raise OptionError(f"data is a Data already: give {name} to that")
        return data

    @cached_property
    def names(self) -> list[str] | None:
        """The relative paths of the samples, if the source is a folder."""
        if self.path is None or not os.path.isdir(self.path):  # noqa: PTH112 (Path's may raise)
            return None
        if not (names := files.sample_names(self.path)):
            raise InputError(f"{self.path} has no samples: .npy, .npz, .raw or .bin, or pictures")
        return names

    def subfolder(self, name: str) -> "Data | None":
        """Return the samples of a folder in this one, if it has any, with the same settings."""
        if not (self.path and any(own.startswith(f"{name}/") for own in self.names or ())):
            return None
        settings = vars(self) | vars(self.pictures)
        return Data(self.path / name, **{key: settings[key] for key in DATA_KEYS})

    def samples(
        self, specs: Sequence[TensorSpec], aliases: Mapping[str, int] | None = None
    ) -> Iterator[Sample]:
        """Yield the samples for a model's inputs. `aliases` gives further names a position."""
        reading = self._reading(specs, aliases)
        found = (s for item, name in self._items(reading) for s in samples_in(item, name, reading))
        is_empty = True
        for sample in islice(found, self.limit):
            is_empty = False
            yield sample
        if is_empty:
            raise InputError(f"{self.path or 'the data'} has no samples")

    def total(
        self, specs: Sequence[TensorSpec], aliases: Mapping[str, int] | None = None
    ) -> int | None:
        """Return about how many samples there are, for a progress bar, if that is quick to tell."""
        reading = self._reading(specs, aliases)
        if self._is_one_item:
            count = count_in(*next(self._items(reading)), reading)
        elif self.path:
            count = len(self.names) if self.names else sum(1 for _ in self._items(reading))
        elif isinstance(self.source, Sized):
            count = len(self.source)
        else:
            return self.limit
        return min(count, self.limit or count)

    def named_files(self) -> list[AnyPath]:
        """Return the files that are read beside the samples' own: lists, labels and classes."""
        given = [self.path, self.labels, self.classes]
        given += [self.path / name for name in files.LABEL_FILES] if self.path else []
        return [path for path in given if isinstance(path, str | os.PathLike)]

    def paths(
        self, specs: Sequence[TensorSpec], aliases: Mapping[str, int] | None = None
    ) -> Iterator[AnyPath]:
        """Yield the files that will be read, for `check_outputs`."""
        yield from self.named_files()
        if self.path or isinstance(self.source, list):
            for item, _ in self._items(self._reading(specs, aliases)):
                parts = item if isinstance(item, list | tuple) else [item]
                yield from (path for path in parts if isinstance(path, str | os.PathLike))

    def _reading(self, specs: Sequence[TensorSpec], aliases: Mapping[str, int] | None) -> Reading:
        return Reading(specs, input_positions(specs, aliases or {}), self.pictures)

    @property
    def _is_one_item(self) -> bool:
        if self.path:
            return self.names is None and self.path.suffix.lower() in files.SAMPLE_SUFFIXES
        return isinstance(self.source, Mapping) or hasattr(self.source, "__array__")

    def _items(self, reading: Reading) -> Iterator[tuple[Any, str]]:
        """Yield each item with its name."""
        if self._is_one_item:
            yield self.source, str(self.path or "data")
        elif self.path and self.names:
            yield from ((path, str(path)) for path in map(self.path.joinpath, self.names))
        elif self.path:
            for place, names in read_list(self.path, reading.specs, reading.positions):
                paths = [user_path(located(name, self.path)) for name in names]
                for path in paths:
                    if not os.path.isfile(path):  # noqa: PTH113
                        raise InputError(f"{place}: there is no file {str(path)!r}")
                yield paths[0] if len(paths) == 1 else paths, str(paths[0])
        else:
            for number, item in enumerate(self.source):  # type: ignore[arg-type]
                yield item, _name_of(item) or f"data[{number}]"


def inputs_of(
    context: Context, signature: str | None = None
) -> tuple[list[TensorSpec], dict[str, int]]:
    """Return the arguments of `Data.samples` for a compiled model."""
    graph, entry = find_signature(context.manifest, signature)
    own = {graph.tensors[index].name: index for index in graph.inputs}
    names = (own if len(own) == len(graph.inputs) else {}) | (entry.inputs if entry else {})
    aliases = {name: graph.inputs.index(at) for name, at in names.items() if at in graph.inputs}
    return context.signature_inputs(signature), aliases


def with_progress(
    samples: Iterable[Any] | None,
    total: int | None,
    shown: bool | None = None,
    unit: str = "sample",
) -> Any:
    """By default the bar shows in a terminal, once a second has passed."""
    from tqdm import tqdm

    hidden = None if shown is None else not shown
    return tqdm(samples, total=total, unit=unit, leave=False, disable=hidden, delay=not shown)


def _name_of(item: Any) -> str | None:
    first = item[0] if isinstance(item, list | tuple) and item else item
    return str(Path(first)) if isinstance(first, str | os.PathLike) else None
