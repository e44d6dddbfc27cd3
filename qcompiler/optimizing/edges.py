"""What an app must do otherwise, once repairs have changed or renamed inputs and outputs."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from qcompiler.compiling.repairing import Candidate, Search
from qcompiler.dialects import tfl
from qcompiler.tflite.records import Tensor


@dataclass(frozen=True)
class Edge:
    """An input or an output that is new, or has another form or name."""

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
            converted = getattr(entry.interface, side)
            pairs = zip(getattr(op, side), op.tensor_names(side), strict=True)
            for at, (value, named) in enumerate(pairs):
                old, own = tfl.type_of(value).tensor(*named), getattr(new, side)[at]
                is_renamed = old.name and own.name != old.name and old.index not in aliases
                if is_renamed or at in converted:
                    notes = ["channels last"] * (at in converted and own.shape != old.shape)
                    notes += [f"now named {own.name!r}"] if is_renamed else []
                    name, note = aliases.get(old.index, old.name), ", ".join(notes)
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
