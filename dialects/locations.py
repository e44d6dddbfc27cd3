"""Provenance. A source node is `loc("3:conv_2d_0")`: its index in the file, and any label.

An op that works for several has them fused, with its primary node first.
"""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

from xdsl.dialects.builtin import (
    ArrayAttr,
    CallSiteLoc,
    FusedLoc,
    LocationAttr,
    NameLoc,
    NoneAttr,
    StringAttr,
    UnknownLoc,
)
from xdsl.ir import Attribute, Operation

_LONGEST_NAME = 40
_NO_WORD, _BEFORE_NUMBER = re.compile(r"[^\w.]+", re.ASCII), re.compile(r"_(?=\d+$)")
_NO_CHILD = NoneAttr()


@lru_cache(maxsize=1 << 12)
def node_location(index: int, label: str = "") -> NameLoc:
    return NameLoc(StringAttr(f"{index}:{label}"), _NO_CHILD)


def fused(locations: Iterable[Attribute]) -> LocationAttr:
    """Join locations in their order, each once."""
    parts = list(dict.fromkeys(part for location in locations for part in parts_of(location)))
    if len(parts) > 1:
        return FusedLoc(ArrayAttr(parts), NoneAttr())
    return parts[0] if parts else UnknownLoc()


def parts_of(location: Attribute) -> Iterator[LocationAttr]:
    if isinstance(location, NameLoc):
        yield location
    elif isinstance(location, FusedLoc) and isinstance(location.locations, ArrayAttr):
        for part in location.locations.data:
            yield from parts_of(part)
    elif isinstance(location, LocationAttr) and not isinstance(location, UnknownLoc):
        yield location


def nodes_of(location: Attribute) -> tuple[int, ...]:
    """Return the source nodes that a location names."""
    nodes: list[int] = []
    for part in parts_of(location):
        if isinstance(part, NameLoc):
            index, colon, _ = part.desc.data.partition(":")
            nodes += [int(index)] if colon and index.isdecimal() else nodes_of(part.location)
        elif isinstance(part, CallSiteLoc):
            nodes += nodes_of(part.caller)
    return tuple(dict.fromkeys(nodes))


def locate(op: Operation) -> str:
    """Name an op for a message, as in `%y = qhpi.op at loc("3:conv_2d_0")`."""
    named = "".join(f"%{result.name_hint} = " for result in op.results[:1] if result.name_hint)
    return named + op.name + ("" if isinstance(op.location, UnknownLoc) else f" at {op.location}")


@lru_cache(maxsize=1 << 12)
def value_name(text: str) -> str | None:
    """Make an SSA name of a tensor's. xDSL would drop a last `_3`, so that becomes `.3`."""
    words = _NO_WORD.sub("_", text.partition(";")[0])[-_LONGEST_NAME:]
    name = _BEFORE_NUMBER.sub(".", words.strip("_."))
    if name.isdigit():  # As in models that came through ONNX. Nothing would be left of `_3`.
        return f"v{name}"
    return f"_{name}" if name[:1].isdigit() else name or None
