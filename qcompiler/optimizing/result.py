"""What `optimize` returns."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from qcompiler.files import AnyPath, check_outputs, save
from qcompiler.kinds import MODEL
from qcompiler.optimizing.advice import Advice, advice_for
from qcompiler.optimizing.edges import Edge
from qcompiler.optimizing.proof import Proof
from qcompiler.optimizing.text import optimization_text
from qcompiler.passes.tfl.repairs.mender import Applied
from qcompiler.report.summary import Summary


@dataclass(frozen=True)
class Change:
    """One repair, wherever it was applied."""

    name: str
    summary: str
    allow: str | None
    ops: tuple[str, ...]
    nodes: dict[str, tuple[int, ...]]
    """The source model's, by subgraph. There are none for a change to a subgraph as a whole."""
    reason: str = ""
    """Why it was left out, if it was."""


@dataclass(frozen=True)
class Offer:
    """What allowing more would give. It has been compiled, and not proven."""

    allow: str
    changes: list[Change]
    after: Summary
    size: int


@dataclass(repr=False)
class Optimization:
    model: bytes
    """The `.tflite` file. With no changes, it is the source's bytes."""
    changes: list[Change]
    left_out: list[Change]
    signatures: dict[str | None, tuple[Summary, Summary]]
    """Before and after. The main subgraph's are first, under None if no signature names it."""
    edges: list[Edge]
    """The inputs and outputs that an app must now treat otherwise."""
    size_before: int
    proof: Proof | None
    """None where nothing changed."""
    source: Path | None
    find_offers: Callable[[], list[Offer]] = field(compare=False)

    @property
    def before(self) -> Summary:
        return next(iter(self.signatures.values()))[0]

    @property
    def after(self) -> Summary:
        return next(iter(self.signatures.values()))[1]

    @property
    def size_after(self) -> int:
        return len(self.model)

    @cached_property
    def offers(self) -> list[Offer]:
        """Each takes a compile, so they are worked out when first asked for."""
        return self.find_offers()

    @property
    def advice(self) -> list[Advice]:
        """What to change in the source model, for what is still not on the NPU."""
        return advice_for({key: after for key, (_, after) in self.signatures.items()})

    def save(self, path: AnyPath) -> None:
        """Write the file, whole or not at all, and never over its source."""
        check_outputs([(path, MODEL)], [self.source] if self.source else [])
        save(path, MODEL, [self.model])

    def to_dict(self) -> dict[str, Any]:
        proof: Any = self.proof and asdict(self.proof) | {"unproven": sorted(self.proof.unproven)}
        if proof and not math.isfinite(proof["snr_db"]):
            proof["snr_db"] = None
        return {
            "changes": [*map(asdict, self.changes)],
            "left_out": [*map(asdict, self.left_out)],
            "before": self.before.to_dict(),
            "after": self.after.to_dict(),
            "signatures": {
                key: {"before": old.to_dict(), "after": new.to_dict()}
                for key, (old, new) in [*self.signatures.items()][1:]
            },
            "edges": [*map(asdict, self.edges)],
            "size_before": self.size_before,
            "size_after": self.size_after,
            "proof": proof and proof | {"identical": self.proof.snr_db == math.inf},  # type: ignore[union-attr]
            "offers": [asdict(own) | {"after": own.after.to_dict()} for own in self.offers],
            "advice": [*map(asdict, self.advice)],
        }

    def __getstate__(self) -> dict[str, Any]:
        """A copy for another process has no search to go on with."""
        return {"offers": self.offers, **vars(self), "find_offers": list}

    def __repr__(self) -> str:
        return optimization_text(self)


def changes_of(reasons: Mapping[Applied, str]) -> list[Change]:
    """Gather the places of each repair."""
    groups: dict[tuple[str, str, str | None], list[Applied]] = defaultdict(list)
    for entry in reasons:
        groups[entry.repair.name, entry.repair.summary, entry.repair.allow].append(entry)
    changes = []
    for fields, entries in groups.items():
        nodes = {
            symbol: tuple(sorted({e.node for e in entries if e.subgraph == symbol} - {None}))  # type: ignore[type-var]
            for symbol in dict.fromkeys(entry.subgraph for entry in entries)
        }
        ops = tuple(dict.fromkeys(entry.op for entry in entries if entry.op))
        changes.append(Change(*fields, ops, nodes, reasons[entries[0]]))  # type: ignore[arg-type]
    return changes
