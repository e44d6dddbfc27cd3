"""Compiling a context's model again, for what a blob does not keep. Compiles are deterministic."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import msgspec

from qcompiler.errors import ModelError, OptionError
from qcompiler.report.figures import Figures
from qcompiler.report.findings import Remedy
from qcompiler.report.summary import summarize
from qcompiler.report.text import duration, size
from qcompiler.runtime.manifest import Manifest
from qcompiler.runtime.program import Purpose

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

_Kept = TypeVar("_Kept")
_MB = 1 << 20


class Origin(Protocol):
    """What a context was compiled from. One that was loaded from a blob has none."""

    @property
    def most_tcm_bytes(self) -> int:
        """All that the chip has."""

    def recompile(
        self, watch: Callable[[str, Any], None] | None = None, vtcm_mb: float | None = None
    ) -> Manifest: ...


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


def spill_remedy(origin: Origin | None, summary: Figures) -> Remedy:
    """Say what size of VTCM ends the spills, and what that saves."""
    if origin:
        with suppress(ModelError):  # The file has gone since.
            return _doubled_until_enough(origin, summary)
    enough = size(summary.tcm_size_bytes + summary.spill_buffer_bytes)
    estimate = f"TCM and the spill area come to {enough}. " * bool(summary.spill_bytes)
    return Remedy(f"{estimate}Report on the model, not its blob, to find the size that ends this.")


def _doubled_until_enough(origin: Origin, summary: Figures) -> Remedy:
    tried, most = summary.tcm_size_bytes, origin.most_tcm_bytes
    smaller = "A smaller input, or fewer long-lived tensors such as skip connections, would help."
    if tried >= most:
        return Remedy(f"That is all that {summary.target} has, so no setting ends this. {smaller}")
    while tried < most:
        tried = min(1 << tried.bit_length(), most)
        manifest = origin.recompile(vtcm_mb=tried / _MB)
        roomier = summarize(manifest)
        outcome = f"the latency is {duration(roomier.latency_ms)}"
        saved = summary.latency_ms - roomier.latency_ms
        if not roomier.spill_bytes and not _reloads(manifest):
            setting = f"vtcm_mb={tried / _MB:.10g}"
            return Remedy(f"{size(tried)} of VTCM ends this: with {setting} {outcome}.", saved)
    left = f"{size(roomier.spill_bytes)} still spill" if roomier.spill_bytes else "it goes on"
    text = f"With all {size(most)} of {summary.target}, {left} and {outcome}. {smaller}"
    return Remedy(text, saved)


def _reloads(manifest: Manifest) -> bool:
    tasks = (task for part in manifest.graphs[0].partitions for task in part.program.tasks)
    return any(task.purpose == Purpose.RELOAD for task in tasks)
