"""Compiling a context's model again, for what a blob does not keep. Compiles are deterministic."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

import msgspec

from qcompiler.errors import ModelError, OptionError
from qcompiler.report.analysis import Analysis
from qcompiler.runtime.manifest import Manifest

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

_Kept = TypeVar("_Kept")


class Remedy(NamedTuple):
    """A change that may make a model faster."""

    kind: str
    title: str
    change: str
    """As a user would make it: an option, or a command."""
    compile: Callable[[], Manifest | None]
    """Gives None where the change does not apply."""
    family: str = ""
    """Shared by remedies of which each goes further than the last."""
    caveat: str = ""
    keeps_nodes: bool = True
    """Whether the changed model has the same nodes."""
    repairs: Mapping[str, str] = {}
    """What each repair of `optimize` does, by name."""


class Repairs(NamedTuple):
    """What `optimize` would write, with more and more allowed."""

    remedies: list[Remedy]
    untried: str = ""
    """Why that is unknown, if it is."""


class Origin(Protocol):
    """What a context was compiled from. One that was loaded from a blob has none."""

    @property
    def most_tcm_bytes(self) -> int:
        """All that the chip has."""

    @property
    def repairs(self) -> Repairs: ...

    def recompile(
        self, watch: Callable[[str, Any], None] | None = None, **changes: Any
    ) -> Manifest:
        """Compile again, with some options changed."""

    def remedies(self, analysis: Analysis, thorough: bool) -> Iterable[Remedy]:
        """Return the changes to try, besides more TCM."""


class Remembered:
    """Compiles each change once, for all of a model's signatures."""

    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._compiled: dict[str, Any] = {}

    @property
    def most_tcm_bytes(self) -> int:
        return self._origin.most_tcm_bytes

    @property
    def repairs(self) -> Repairs:
        return self._origin.repairs

    def recompile(
        self, watch: Callable[[str, Any], None] | None = None, **changes: Any
    ) -> Manifest:
        build = partial(self._origin.recompile, watch, **changes)
        return build() if watch else self._once(repr(changes), build)

    def remedies(self, analysis: Analysis, thorough: bool) -> Iterable[Remedy]:
        for remedy in self._origin.remedies(analysis, thorough):
            yield remedy._replace(compile=partial(self._once, remedy.change, remedy.compile))

    def _once(self, change: str, build: Callable[[], _Kept]) -> _Kept:
        if change not in self._compiled:
            self._compiled[change] = build()
        found: _Kept = self._compiled[change]
        return found


def stages_of(
    origin: Origin | None, first: Manifest, keep: "Callable[[str, ModuleOp], _Kept]"
) -> dict[str, _Kept]:
    """Return what `keep` makes of the module after each stage."""
    stages: dict[str, _Kept] = {}

    def watch(name: str, module: "ModuleOp") -> None:
        if name == "import":  # An earlier attempt found a node that does not fit.
            stages.clear()
        names = (name, *(f"{name}-{count}" for count in range(2, len(stages) + 2)))
        unique = next(candidate for candidate in names if candidate not in stages)
        stages[unique] = keep(unique, module)

    if origin is None:
        raise OptionError("a blob holds no IR: compile the model itself to see it")
    again = origin.recompile(watch)
    if msgspec.msgpack.encode(again.graphs) != msgspec.msgpack.encode(first.graphs):
        raise ModelError(
            f"{first.model} now compiles to another program, so its IR is lost: "
            "the model, its target or a pass has changed; compile it again"
        )
    return stages
