"""Layers' names, cut to the part that tells them apart."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

# PyTorch's exporter writes each module as its class's path, an underscore and its own name.
_CLASS_PATH = re.compile(r"^(?:\w+\.)+_?[A-Z][^_.]*_(?=.)|^(?:\w+\.)+(?=_?[A-Z])")
_MOST_ADDED = 2
_LONGEST, _DEEPEST = 1000, 24


def short_names(names: Sequence[str]) -> list[str]:
    """Converters join the names of fused ops, and a counter, with semicolons. The first is kept,
    and a later one only where it tells two layers apart."""
    parts = {name: [*map(_path, name.split(";"))] for name in names}
    paths = [own[0] for own in parts.values()]
    while root := _common_root(paths):
        paths = [path[1:] if path[:1] == (root,) and path[1:] else path for path in paths]
    paths = _without_tails(paths)
    labels = dict(zip(parts, _without_prefix(["/".join(path) for path in paths]), strict=True))
    for _ in range(_MOST_ADDED):
        alike = defaultdict(list)
        for name, label in labels.items():
            alike[label].append(name)
        for group in (group for group in alike.values() if group[1:]):
            shared = set.intersection(*({*parts[name]} for name in group))
            for name in group:
                if rest := [path for path in parts[name][1:] if path and path not in shared]:
                    labels[name] += f";{'/'.join(rest[-1][-2:])}"
    return [labels[name] for name in names]


def _path(name: str) -> tuple[str, ...]:
    steps = name[-_LONGEST:].split("/")[-_DEEPEST:]
    return tuple(_CLASS_PATH.sub("", step) for step in steps if step)


def _common_root(paths: list[tuple[str, ...]]) -> str | None:
    """An input or an output often lies outside the folder that holds all the rest."""
    roots = Counter(path[0] for path in paths if path[1:])
    for root, count in roots.most_common(1):
        if count > 1 and count >= 0.9 * roots.total():
            return root
    return None


def _without_tails(paths: list[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """Drop last steps that recur, such as `Relu6`, while no other layer shares what is left."""
    distinct = set(paths)
    steps = Counter(step for path in distinct for step in set(path))
    folders = Counter(path[:end] for path in distinct for end in range(1, len(path) + 1))

    def cut(path: tuple[str, ...]) -> tuple[str, ...]:
        while folders[path[:-1]] == 1 and steps[path[-1]] > 1 and not path[-2].isdigit():
            path = path[:-1]
        return path

    return [*map(cut, paths)]


def _without_prefix(labels: list[str]) -> list[str]:
    """Drop the whole words that all begin with."""
    prefix = os.path.commonprefix(labels) if labels[1:] else ""  # noqa: RUF071 (they are no paths)
    length = 1 + max(map(prefix.rfind, "_.:-"))
    return [label[length:] or label for label in labels]
