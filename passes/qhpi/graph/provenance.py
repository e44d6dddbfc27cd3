"""What the working copy of an op remembers of the IR, so that no pass loses it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Self, TypeVar

from xdsl.dialects.builtin import LocationAttr, NameLoc, UnknownLoc
from xdsl.ir import Attribute, Operation

from qcompiler.dialects.locations import fused, node_location, nodes_of, parts_of, value_name

AnyOp = TypeVar("AnyOp", bound=Operation)

_DATA = ("qhpi.constant", "qhpi.shape")


class Sources(tuple[int, ...]):
    """The source nodes that an op works for, the primary one first.

    Passes hand this tuple on to rewrites, tiles, copies and tasks, and the op's location, name and
    attributes go with it.
    """

    location: LocationAttr
    name: str | None
    attributes: Mapping[str, Attribute]

    def __new__(
        cls,
        nodes: Iterable[int] = (),
        location: LocationAttr | None = None,
        name: str | None = None,
        attributes: Mapping[str, Attribute] = {},
    ) -> Self:
        self = super().__new__(cls, nodes)
        self.location = location or fused(map(node_location, self))
        self.name, self.attributes = name, attributes
        return self

    @classmethod
    def of(cls, op: Operation) -> "Sources":
        name = op.results[0].name_hint if op.results else None
        is_located = not isinstance(op.location, UnknownLoc)
        # Data is shared by the ops that read it, so it works for no node, wherever it came from.
        nodes = nodes_of(op.location) if is_located and op.name not in _DATA else ()
        return cls(nodes, op.location, name, dict(op.attributes))


def sources_of(nodes: tuple[int, ...]) -> Sources:
    return nodes if isinstance(nodes, Sources) else Sources(nodes)


def merged(parts: Sequence[tuple[int, ...]], root: tuple[int, ...]) -> tuple[int, ...]:
    """Return the sources of an op that replaces several. Its results are those of `root`."""
    if all(part is root for part in parts):
        return root
    whole = list(map(sources_of, parts))
    return Sources(
        dict.fromkeys(node for part in whole for node in part),
        fused(part.location for part in whole),
        sources_of(root).name,
        {key: value for part in reversed(whole) for key, value in part.attributes.items()},
    )


def stamped(op: AnyOp, nodes: tuple[int, ...], names_results: bool = True) -> AnyOp:
    """Give a new op the location, the attributes and the name of what it was made from."""
    if nodes or isinstance(nodes, Sources):
        sources = sources_of(nodes)
        op.location = sources.location
        op.attributes.update(sources.attributes)
        for result in op.results if names_results else ():
            result.name_hint = name_of(sources)
    return op


def name_of(nodes: tuple[int, ...]) -> str | None:
    """Without a name of its own, a value is called after its primary node's label."""
    sources = sources_of(nodes)
    if sources.name or not sources:
        return sources.name
    first = next(parts_of(sources.location), None)
    return value_name(first.desc.data.partition(":")[2]) if isinstance(first, NameLoc) else None
