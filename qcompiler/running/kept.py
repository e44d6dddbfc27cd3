"""Inputs that stay in a context, each taking an output's place after a run, as a KV cache does."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from qcompiler.errors import InputError
from qcompiler.qhpi import Array
from qcompiler.qhpi.package import Registry
from qcompiler.running.tensors import TensorSpec, spec_of
from qcompiler.runtime.binding import updated_in_place
from qcompiler.runtime.manifest import Graph, Manifest, TensorInfo
from qcompiler.runtime.memory import allocate


class Slot(NamedTuple):
    """Where a kept array stands in one graph, as tensor indices."""

    array: Array
    input: int
    output: int | None


class Kept:
    """Signatures share the array of a name."""

    def __init__(
        self,
        manifest: Manifest,
        registry: Registry,
        names: Iterable[str] | Mapping[str, str] | None,
    ) -> None:
        self.arrays: dict[str, Array] = {}
        self.slots: dict[int, list[Slot]] = {}
        """By the index of a graph."""
        self._zeros: dict[str, int] = {}
        self._writers: dict[int, TensorInfo] = {}
        """The tensor whose values each array holds, by the array's id."""
        sides = {graph.index: _names(manifest, graph) for graph in manifest.graphs}
        if names is None:
            found = (_updated(graph, registry, *sides[graph.index]) for graph in manifest.graphs)
            names = {name: result for pairs in found for name, result in pairs.items()}
            if not names:
                raise InputError(
                    "no input has an output of its name, or is updated in place: "
                    "give keep() a dict of inputs and the outputs that replace them"
                )
        elif not isinstance(names, Mapping):
            names = {name: name for name in ([names] if isinstance(names, str) else names)}
        for name, result in names.items():
            for side, wanted, role in ((0, name, "input"), (1, result, "output")):
                if not any(wanted in own[side] for own in sides.values()):
                    known = sorted({known for own in sides.values() for known in own[side]})
                    raise InputError(f"there is no {role} {wanted!r} to keep: there are {known}")
            for graph in manifest.graphs:
                inputs, outputs = sides[graph.index]
                if name in inputs:
                    self._add(graph, name, inputs[name], outputs.get(result))
        self.reset()

    def note_run(self, graph: Graph, inputs: Sequence[Array]) -> None:
        """Refuse a run that would read kept integers with another scale than they were given."""
        writers = {}
        for array, source, result in self.slots.get(graph.index, ()):
            reader, last = graph.tensors[source], self._writers.get(id(array))
            if last and inputs[graph.inputs.index(source)] is array and not _agree(last, reader):
                raise InputError(
                    f"input {reader.name!r} has scale {reader.scale} and zero point "
                    f"{reader.zero_point}, and its kept values {last.scale} and {last.zero_point}: "
                    "give that input yourself, or quantize the model with one scale for both"
                )
            writers[id(array)] = reader if result is None else graph.tensors[result]
        self._writers |= writers

    def reset(self) -> None:
        self._writers = {}
        for name, array in self.arrays.items():
            array.fill(self._zeros[name])

    def _add(self, graph: Graph, name: str, source: int, result: int | None) -> None:
        spec = spec_of(graph.tensors[source])
        if name not in self.arrays:
            if spec.dtype.kind == "O":
                raise InputError(f"{name!r} cannot be kept, as it holds no numbers")
            self.arrays[name], self._zeros[name] = _array(spec), zero_of(spec)
        array = self.arrays[name]
        for own in (spec, spec_of(graph.tensors[source if result is None else result])):
            if (own.shape, own.dtype) != (array.shape, array.dtype):
                first = f"{array.dtype}{list(array.shape)}"
                raise InputError(
                    f"{name!r} cannot be kept: it is {first}, and {own.name!r} is {own}"
                )
        self.slots.setdefault(graph.index, []).append(Slot(array, source, result))


def zero_of(spec: TensorSpec) -> int:
    """Return the stored value that state starts from."""
    return spec.quantization.zero_point if spec.quantization else 0


def _agree(a: TensorInfo, b: TensorInfo) -> bool:
    """Signatures that were calibrated apart differ in the last bits of their scales."""
    return a.zero_point == b.zero_point and math.isclose(a.scale or 0, b.scale or 0, rel_tol=1e-5)


def _array(spec: TensorSpec) -> Array:
    size = math.prod(spec.shape) * spec.dtype.itemsize
    return allocate(size).view(spec.dtype).reshape(spec.shape)


def _names(manifest: Manifest, graph: Graph) -> tuple[dict[str, int], dict[str, int]]:
    """Return a graph's inputs and outputs by their names in its signature, if it has one."""
    for entry in manifest.signatures:
        if entry.graph == graph.index:
            return entry.inputs, entry.outputs
    inputs, outputs = (
        {graph.tensors[at].name: at for at in s} for s in (graph.inputs, graph.outputs)
    )
    return inputs, outputs


def _updated(
    graph: Graph, registry: Registry, inputs: Mapping[str, int], outputs: Mapping[str, int]
) -> dict[str, str]:
    pairs = {
        partition.inputs[source]: partition.outputs[result]
        for partition in graph.partitions
        for source, result in updated_in_place(partition.program, registry).items()
    }
    named = {index: name for name, index in outputs.items()}
    in_place = {name: named[pairs[at]] for name, at in inputs.items() if pairs.get(at) in named}
    return in_place | {name: name for name in inputs if name in outputs}
