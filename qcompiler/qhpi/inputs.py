"""The names of an op's inputs, such as "x, weights, bias, scales?" or "parts..., axis"."""

import re
from collections.abc import Sequence

_NAME = re.compile(r"([A-Za-z_]\w*)(\?|\.\.\.)?", re.ASCII)


class InputNames:
    """`name?` may be left out, from the end, and `name...` stands for any number of inputs."""

    def __init__(self, names: str | Sequence[str]) -> None:
        words = names.replace(",", " ").split() if isinstance(names, str) else list(names)
        parts = [match.groups("") for word in words if (match := _NAME.fullmatch(word))]
        self._names, marks = [name for name, _ in parts], [mark for _, mark in parts]
        self._text = ", ".join(words)
        self._least = marks.count("")
        self._variadic = marks.index("...") if "..." in marks else None
        if len(set(self._names)) != len(words):
            raise ValueError(f"its inputs must be distinct identifiers, not {self}")
        if self._least < len(marks) - 1 if "..." in marks else "?" in marks[: self._least]:
            raise ValueError("its inputs may have one `name...`, or else `name?`s at the end")

    def __str__(self) -> str:
        return self._text

    def objection(self, count: int) -> str | None:
        """Say why an op cannot have this many inputs, if it cannot."""
        least, most = self._least, len(self._names)
        if least <= count and (count <= most or self._variadic is not None):
            return None
        more = " or more" if self._variadic is not None else f" to {most}" * (most > least)
        return f"takes {least}{more} inputs ({self}), not {count}"

    def of(self, count: int) -> list[str]:
        """Return a name for each of `count` inputs."""
        names, at = self._names, self._variadic
        if at is None:
            return names[:count]
        return [*names[:at], *[names[at]] * (count - self._least), *names[at + 1 :]]
