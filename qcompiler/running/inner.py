"""A model's inner tensors, read from the unchanged schedule as their tiles are written."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from qcompiler.qhpi import Array, ElementType, Tensor, fill_rank
from qcompiler.qhpi.fp16 import convert
from qcompiler.qhpi.package import Registry
from qcompiler.running.options import RunOptions
from qcompiler.running.runner import Runner
from qcompiler.running.tensors import TensorSpec, spec_of
from qcompiler.runtime.blob import Blob
from qcompiler.runtime.executor import Observer
from qcompiler.runtime.manifest import Graph, NodeInfo
from qcompiler.runtime.program import Region

Fate = Literal["read", "fused", "folded", "cpu"]
_Box = tuple[slice, ...]


class InnerTensor(NamedTuple):
    """What one result of one node held during a run."""

    number: int
    """The tensor's index in its subgraph."""
    node: int
    spec: TensorSpec
    fate: Fate
    """Only a tensor that was `read` has values. The others were fused away, folded at compile
    time, or kept inside LiteRT."""
    values: Array | None
    """In the model's own type and shape: a masked array if only a part was ever computed."""


class Probe(Runner):
    """Runs one graph from a fresh state, and keeps its tensors."""

    def __init__(
        self, blob: Blob, registry: Registry, graph: Graph, instruction_set: str | None = None
    ) -> None:
        super().__init__(blob, registry, instruction_set)
        self._graph = graph
        self._turns = {index: node.index for node in graph.nodes for index in node.outputs}
        self._clean: Mapping[int, Array] = {}
        self._values: dict[int, Array] = {}
        self._missing: dict[int, Array] = {}

    def read(
        self, inputs: Sequence[Array], options: RunOptions, clean: Mapping[int, Array] | None = None
    ) -> list[InnerTensor]:
        """Return every node's results. Those in `clean` are overwritten once they are read."""
        self.reset()
        self._clean, self._values, self._missing = clean or {}, {}, {}
        outputs = self.run(self._graph, inputs, options)
        self._values = dict(zip(self._graph.outputs, outputs, strict=True)) | self._values
        return [self._described(node, at) for node in self._graph.nodes for at in node.outputs]

    def run_partition(
        self,
        graph: Graph,
        number: int,
        inputs: Sequence[Array],
        options: RunOptions,
        observe: Observer | None = None,
    ) -> list[Array]:
        if graph is not self._graph:
            return super().run_partition(graph, number, inputs, options)
        partition = graph.partitions[number]

        def take(buffer: int, tile: Tensor) -> None:
            regions = partition.program.buffers[buffer].regions
            for region in sorted(regions, key=lambda r: self._turns.get(r.tensor, -1)):
                self._take(region, tile)

        inputs = list(map(self._at_edge, partition.inputs, inputs))
        results = super().run_partition(graph, number, inputs, options, take)
        return list(map(self._at_edge, partition.outputs, results))

    def _at_edge(self, index: int, values: Array) -> Array:
        missing = self._missing.pop(index, None)
        # With clean inputs the edge has a copy of what was overwritten, not of what was computed.
        if index not in self._values or not self._clean:
            self._values[index] = values.copy()
        elif missing is not None:
            self._values[index][missing] = values.reshape(missing.shape)[missing]
        return self._clean.get(index, values)

    def _take(self, region: Region, tile: Tensor) -> None:
        spec = spec_of(self._graph.tensors[region.tensor])
        shape = fill_rank(spec.shape)
        if region.tensor not in self._missing:
            self._values[region.tensor] = np.zeros(shape, spec.dtype)
            self._missing[region.tensor] = np.ones(shape, bool)
        there, here = _overlap(region, tile.shape, shape)
        is_raised = spec.dtype == np.int8 and tile.type == ElementType.QUINT8
        stored = (tile.read_real() if tile.type.is_float else tile.read())[here]
        with np.errstate(over="ignore"):
            self._values[region.tensor][there] = stored ^ 128 if is_raised else stored
        self._missing[region.tensor][there] = False
        if region.tensor in self._clean:
            wanted = convert(self._clean[region.tensor].reshape(shape)[there], tile.dtype)
            tile.write(wanted ^ 128 if is_raised else wanted, tuple(run.start for run in here))

    def _described(self, node: NodeInfo, index: int) -> InnerTensor:
        spec = spec_of(self._graph.tensors[index])
        if (values := self._values.get(index)) is None:
            fate: Fate = "folded" if node.is_folded else "fused"
            return InnerTensor(
                index, node.index, spec, "cpu" if node.partition is None else fate, None
            )
        if (missing := self._missing.get(index)) is not None and missing.any():
            values = np.ma.masked_array(values, missing)
        is_ours = node.partition is not None
        return InnerTensor(
            index, node.index, spec, "read", values.reshape(spec.shape) if is_ours else values
        )


def _overlap(region: Region, tile: Sequence[int], tensor: Sequence[int]) -> tuple[_Box, _Box]:
    """Return what a tile and a tensor share, in the tensor's coordinates and in the tile's."""
    corner, extent = region.part or ((0,) * len(tile), tile)
    there, here = [], []
    for start, first, length, size in zip(region.start, corner, extent, tensor, strict=True):
        low = max(start + first, 0)
        high = max(min(start + first + length, size), low)
        there.append(slice(low, high))
        here.append(slice(low - start, high - start))
    return tuple(there), tuple(here)
