"""Each sample's label, from a table, a list, its folder or the sample itself."""

import csv
import os
import re
import unicodedata
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from qcompiler.data.dataset import Data
from qcompiler.data.files import LABEL_FILES, Stored, read_text
from qcompiler.data.samples import Sample, named
from qcompiler.data.tables import Rows, table_rows
from qcompiler.errors import InputError
from qcompiler.files import AnyPath, user_path
from qcompiler.running.tensors import TensorSpec

_LABEL_COLUMN = re.compile(r"(true)?(label|class|category|target|y|truth)(id|index|name|s)?")
_FILE_COLUMN = re.compile(r"(file|image|img|picture|photo|sample|input)?(name|path|file|id)?")
_NUMBER = re.compile(r"[+-]?\d+([.,]00?|([.,]\d+)?[eE][+-]?\d+)?")
_GIVE_CLASSES = "give classes (--classes), with a name on each line in the order of the outputs"


class Labels:
    """Labels as indices of a model's `count` classes. If it is no classifier, as they were given.

    Names are numbered by `data.classes`, or else in sorted order, as training tools number them.
    """

    def __init__(self, data: Data, count: int | None) -> None:
        self._data, self._count = data, count
        self._given: Mapping[str, Any] | Sequence[Any] | None = None
        self._longer: dict[str, list[str]] = {}
        """The table's keys, by each of their ends."""
        self._users: dict[str, str] = {}
        """The sample that took each key."""
        self.origin = "the samples"
        """Where they come from, in words."""
        source = data.labels
        if source is None and data.path and data.names:
            source = next(filter(Path.is_file, map(data.path.joinpath, LABEL_FILES)), None)
        if isinstance(source, str | os.PathLike):
            self._given, self.origin = _read_labels(source), str(source)
        elif isinstance(source, Mapping):
            self._given, self.origin = {_key(n): x for n, x in source.items()}, "the given table"
        elif source is not None:
            self._given, self.origin = list(source), "the given list"
        elif data.names and all("/" in name for name in data.names):
            self._given = _folder_labels(data.names)
            self.origin = "the folders' names"
        self._indices = self._numbering(is_required=source is not None)
        if isinstance(self._given, Mapping):
            for key in self._given:
                for tail in _tails(key)[1 : key.count("/") + 1]:
                    self._longer.setdefault(tail, []).append(key)
        elif self._given is not None and data.names and data.names != sorted(data.names):
            raise InputError(
                f"{self.origin} has no file names, and the files of {data.path} sort differently "
                "by letters and by numbers: give each row as file,label"
            )

    def check(self, specs: Sequence[TensorSpec], aliases: Mapping[str, int]) -> None:
        """Find a missing or wrong label before any work is done, if the samples are files."""
        if self._data.path and self._given is not None:
            deque(self.attach(self._data.samples(specs, aliases)), maxlen=0)

    def attach(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        seen = 0
        for sample in samples:
            with named(sample.name):
                label = sample.label if self._given is None else self._find(sample, seen)
                label = label if label is None or self._count is None else self._index(label)
            seen += 1
            yield sample._replace(label=label)
        is_whole = seen != self._data.limit and isinstance(self._given, Sequence)
        if is_whole and len(self._given or ()) != seen:
            raise InputError(
                f"{self.origin} has {len(self._given or ())} labels for {seen} samples"
            )

    def _find(self, sample: Sample, number: int) -> Any:
        given = () if self._given is None else self._given
        if not isinstance(given, Mapping):
            if number >= len(given):
                raise InputError(f"{self.origin} has no label for it, as it has only {len(given)}")
            return given[number]
        in_stack = self._data.names is None and sample.name.endswith("]")
        name = re.sub(r"\[\d+\]$", "", sample.name) if self._data.labels is None else sample.name
        name = _key(name)
        for key in (*_tails(name), *[str(number)] * in_stack):
            if key in given:
                if (other := self._users.setdefault(key, name)) != name:
                    raise InputError(f"{key} in {self.origin} may be {other} too: give its folder")
                return given[key]
        # The table may name folders above the data's own.
        inside = name.removeprefix(_key(f"{self._data.path}/"))
        if len(keys := self._longer.get(inside, [])) != 1:
            found = f"several labels for it: {', '.join(keys[:3])}" if keys else "no label for it"
            raise InputError(f"{self.origin} has {found}")
        return given[keys[0]]

    def _numbering(self, is_required: bool) -> dict[str, int | None]:
        """Return each name's class: None for a name that several classes share."""
        classes, count = self._data.classes, self._count
        if count is None:
            return {}
        if classes is not None:
            names = list(map(_plain, _read_classes(classes)))
            if len(names) != count:
                raise InputError(f"classes has {len(names)} names, and the model {count} classes")
            places = {name: index for index, name in reversed([*enumerate(names)])}
            return {n: index if places[n] == index else None for index, n in enumerate(names)}
        given = self._given.values() if isinstance(self._given, Mapping) else self._given or ()
        names = sorted({_plain(label) for label in given if isinstance(label, str)})
        words = [name for name in names if _whole_number(name) is None]
        if len(words) == len(names) == count:
            return {name: index for index, name in enumerate(names)}
        beyond = [n for n in names if not 0 <= (_whole_number(n) or 0) < count]
        if not is_required and (words or beyond):
            if len(names) > 1:
                text = f"{len(names)} folders cannot name the model's {count} classes"
                warnings.warn(f"{text}: for accuracy, {_GIVE_CLASSES}", stacklevel=4)
            self._given = None
        return {}

    def _index(self, label: Any) -> int:
        count = self._count or 0
        label = label.decode(errors="replace") if isinstance(label, bytes) else label
        if isinstance(label, str) and _plain(label) in self._indices:
            if (index := self._indices[_plain(label)]) is None:
                raise InputError(f"several classes are called {label!r}: give its number")
            return index
        if np.size(label) == count > 1:  # It is one-hot.
            return int(np.argmax(label))
        if (index := _whole_number(label)) is None or not 0 <= index < count:
            hint = " or a name in classes" if self._indices else f"; for names, {_GIVE_CLASSES}"
            problem = f"is no number from 0 to {count - 1}{hint * isinstance(label, str)}"
            raise InputError(f"its label {label!r}, from {self.origin}, {problem}")
        return index


def _whole_number(label: Any) -> int | None:
    """1.200 and 1,200 may be 1200, so a fraction has one or two zeros, or an exponent follows."""
    if isinstance(label, str) and _NUMBER.fullmatch(label):
        label = float(label.replace(",", "."))
    return int(float(label)) if isinstance(label, Real) and float(label).is_integer() else None


def _folder_labels(names: Sequence[str]) -> dict[str, str]:
    """The class is the first folder that not all samples share, as in val/CLASS/images/."""
    shared = len(Path(os.path.commonpath([Path(name).parent for name in names])).parts)
    return {_key(name): name.split("/")[:-1][: shared + 1][-1] for name in names}


def _key(name: object) -> str:
    return _plain(str(name)).replace("\\", "/").removeprefix("./")


def _plain(text: str) -> str:
    """macOS spells a file's accents in two characters, and web pages have their own spaces."""
    decoded = text.encode(errors="surrogateescape").decode(errors="replace")
    return unicodedata.normalize("NFC", decoded).replace("\xa0", " ")


def _tails(key: str) -> list[str]:
    """Return a path and its ends, the longest first, and then the same without the suffix."""
    parts = key.split("/")
    tails = ["/".join(parts[start:]) for start in range(len(parts))]
    return tails + [os.path.splitext(tail)[0] for tail in tails]  # noqa: PTH122


def _read_classes(classes: AnyPath | Sequence[str]) -> list[str]:
    if not isinstance(classes, str | os.PathLike):
        return list(map(str, classes))
    lines = map(str.strip, read_text(classes, "the classes").split("\n"))
    return list(filter(None, lines))


def _read_labels(path: AnyPath) -> dict[str, str] | list[Any]:
    """Return labels by file, or in order if the table has a single column."""
    if user_path(path).suffix.lower() == ".npy":
        array = np.atleast_1d(Stored.at(user_path(path)).read())
        return [row.item() if row.size == 1 else row for row in array]
    try:
        return _labels_of(table_rows(read_text(path, "the labels")))
    except (csv.Error, ValueError) as error:
        raise InputError(f"cannot use the labels {path}: {error}") from error


def _labels_of(rows: Rows) -> dict[str, str] | list[Any]:
    columns, rows = _columns(rows)
    if not rows:
        raise ValueError("it has no rows")
    labels: dict[str, str] = {}
    for line, cells in rows:
        *name, label = (cells[at] if at < len(cells) else "" for at in columns)
        key = _key(name[0] if name else line)
        if label and not key:
            raise ValueError(f"line {line} names no file")
        if label and labels.setdefault(key, label) != label:
            raise ValueError(f"line {line} gives {key} a second label")
    return labels if len(columns) > 1 else [labels.get(str(line), "") for line, _ in rows]


def _columns(rows: Rows) -> tuple[list[int], Rows]:
    """Return the columns of the files, if any, and of the labels, and the rows under the header."""
    width = max((sum(map(bool, cells)) for _, cells in rows), default=1)
    for at, (_, cells) in enumerate(rows[:20]):
        words = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
        labels = [n for n, word in enumerate(words) if _LABEL_COLUMN.fullmatch(word)]
        names = [n for n, word in enumerate(words) if word and _FILE_COLUMN.fullmatch(word)]
        if names and not labels and width == 1:
            raise ValueError("it has no column of labels")
        if labels and (names or width == 1):
            names.sort(key=lambda n: words[n] == "id")
            if len({words[n] for n in labels}) < len(labels):
                raise ValueError(f"it has two columns called {cells[labels[0]]}")
            labels.sort(key=lambda n: words[n].endswith("name"))
            return [*names[:1], labels[0]], [row for row in rows[at + 1 :] if row[1] != cells]
    if width > 2:
        raise ValueError("it has more than two columns: name two of them file and label")
    used = sorted({n for _, cells in rows for n, cell in enumerate(cells) if cell})[:width]
    has_header = len(used) > 1 and _LABEL_COLUMN.fullmatch(rows[0][1][-1].lower())
    return used, rows[1:] if has_header else rows
