"""What an app must do otherwise, once `allow="interface"` has changed inputs and outputs."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from qcompiler.compiling.repairing import Candidate, Search
from qcompiler.dialects import tfl
from qcompiler.tflite.records import Tensor


@dataclass(frozen=True)
class Edge:
    """An input or an output that is new, or has another form."""

    signature: str | None
    side: str
    position: int
    name: str
    before: str | None
    after: str
    note: str = ""


def changed_edges(search: Search, found: Candidate) -> Iterator[Edge]:
    manifest = search.source.manifest
    signatures = {entry.graph: entry for entry in reversed(manifest.signatures)}
    for op, graph in zip(search.entries, manifest.graphs, strict=True) if found.entries else ():
        entry, signature = found.entries[op.symbol], signatures.get(graph.index)
        key, new = signature.key if signature else None, entry.subgraph
        for side in ("inputs", "outputs"):
            aliases = {at: name for name, at in getattr(signature, side, {}).items()}
            for at in sorted(getattr(entry.interface, side)):
                old = tfl.type_of(getattr(op, side)[at]).tensor(*op.tensor_names(side)[at])
                own, name = getattr(new, side)[at], aliases.get(old.index, old.name)
                note = "channels last" * (own.shape != old.shape)
                yield Edge(key, side[:-1], at, name, _form(old), _form(own), note)
        for state in entry.interface.state:
            given, kept = new.inputs[state.input], new.outputs[state.output]
            first = f"metadata {state.metadata!r}" if state.metadata else f"all {given.zero_point}"
            note = f"{first} at first, then the last {kept.name}"
            yield Edge(key, "input", state.input, given.name, None, _form(given), note)
            yield Edge(key, "output", state.output, kept.name, None, _form(kept))


def _form(tensor: Tensor) -> str:
    form = f"{tensor.type.lower()}[{'x'.join(map(str, tensor.shape))}]"
    if not tensor.quantization:
        return form
    return f"{form} (scale {np.float32(tensor.scale)!s}, zero point {tensor.zero_point})"
