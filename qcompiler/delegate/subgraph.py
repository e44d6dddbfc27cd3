"""The kernel that stands in for one partition."""

import logging
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from qcompiler.compiling.compiler import blob_of, warn_of_surprise
from qcompiler.compiling.options import Hooks
from qcompiler.delegate.device import Client
from qcompiler.delegate.partition import DelegatedPartition
from qcompiler.delegate.planning import Plan
from qcompiler.delegate.profiler import Profiler, Subject
from qcompiler.errors import ExecutionError, ModelError, UnsupportedError
from qcompiler.litert.graph import DelegateParams, LiveGraph
from qcompiler.qhpi import Array
from qcompiler.qhpi.package import Registry
from qcompiler.running.options import RunOptions
from qcompiler.running.runner import Runner
from qcompiler.runtime.blob import Blob
from qcompiler.runtime.manifest import Graph
from qcompiler.runtime.memory import Workspace
from qcompiler.tflite.records import DTYPES, Shape

_MOST_SHAPES = 8


class DelegateData(NamedTuple):
    """What the partitions of a delegate share."""

    registry: Registry
    client: Client
    profiler: Profiler
    log: logging.Logger
    threads: int
    workspace: Workspace


class _Runner(Runner):
    """Its partitions wait for the device, and are profiled."""

    def __init__(self, blob: Blob, data: DelegateData, subjects: Mapping[int, Subject]) -> None:
        super().__init__(blob, data.registry, workspace=data.workspace)
        self._data, self._subjects = data, subjects

    def run_partition(
        self,
        graph: Graph,
        number: int,
        inputs: Sequence[Array],
        options: RunOptions,
        observe: Callable[..., None] | None = None,
    ) -> list[Array]:
        subject = self._subjects[number]
        with self._data.client.acquire(subject.timeline.cycles) as conditions:
            results = super().run_partition(graph, number, inputs, options, observe)
        self._data.profiler.executed(subject, conditions)
        return results


@dataclass
class _Compiled:
    """A partition at one set of shapes: one of the whole plan, or else a graph of its own."""

    runner: _Runner
    graph: Graph
    number: int | None

    def run(self, read: Callable[[int], Array], options: RunOptions) -> dict[int, Array]:
        if self.number is None:
            results = self.runner.run(self.graph, [*map(read, self.graph.inputs)], options)
            return dict(zip(self.graph.outputs, results, strict=True))
        partition = self.graph.partitions[self.number]
        inputs = [*map(read, partition.inputs)]
        results = self.runner.run_partition(self.graph, self.number, inputs, options)
        return dict(zip(partition.outputs, results, strict=True))


@dataclass
class _Live:
    """What is valid only as long as the interpreter."""

    graph: LiveGraph
    plan: Plan
    part: DelegatedPartition
    data: DelegateData
    by_shapes: dict[tuple[Shape, ...], _Compiled]
    """The latest last."""


class QnnSubgraph:
    """One partition. `params` is its `TfLiteDelegateParams`, in the subgraph `subgraph_index`."""

    def __init__(
        self,
        graph: LiveGraph,
        params: DelegateParams,
        plan: Plan,
        part: DelegatedPartition,
        data: DelegateData,
    ) -> None:
        self.params = params
        self.subgraph_index = part.subgraph
        self._address = graph.address
        self._live: _Live | None = _Live(graph, plan, part, data, {})

    def __repr__(self) -> str:
        nodes = self.params.nodes_to_replace
        return f"<QnnSubgraph of {len(nodes)} nodes, from node {min(nodes)}>"

    def prepare(self) -> None:
        live = self._open()
        shapes = {index: live.graph.shape(index) for index in live.part.inputs}
        key = tuple(shapes.values())
        compiled = live.by_shapes.pop(key, None) or self._planned(shapes) or self._compile(shapes)
        live.by_shapes[key] = compiled
        if len(live.by_shapes) > _MOST_SHAPES:
            del live.by_shapes[next(iter(live.by_shapes))]
        # Inner tensors get their shapes too, since a later partition may fold one's SHAPE.
        nodes = live.plan.model.subgraphs[live.part.subgraph].nodes
        for index in (tensor.index for at in live.part.nodes for tensor in nodes[at].outputs):
            shape = compiled.graph.tensors[index].shape
            is_needed = shape != live.graph.shape(index) or index in live.part.outputs
            if is_needed and not live.graph.is_constant(index):
                live.graph.resize(index, shape)

    def invoke(self) -> None:
        live = self._open()
        compiled = next(reversed(live.by_shapes.values()))

        def read(index: int) -> Array:
            if index in self.params.input_tensors:
                return live.graph.array(index)
            only_shape = compiled.graph.tensors[index]
            return np.zeros(only_shape.shape, DTYPES[only_shape.type])

        results = compiled.run(read, RunOptions(live.data.threads or os.cpu_count() or 1))
        for index in set(live.part.outputs).intersection(self.params.output_tensors):
            live.graph.array(index)[...] = results[index]

    def free(self) -> None:
        self._live = None

    def _open(self) -> _Live:
        if (live := self._live) is None:
            raise ExecutionError("the delegate is closed: make a new one, and a new interpreter")
        return live

    def _planned(self, shapes: Mapping[int, Shape]) -> _Compiled | None:
        """Find the partition of the plan that does the same work."""
        live = self._open()
        graph = live.plan.graph(live.part.subgraph)
        if any(graph.tensors[index].shape != shape for index, shape in shapes.items()):
            return None
        working = {at for at in live.part.nodes if not graph.nodes[at].is_folded}
        for number, partition in enumerate(graph.partitions):
            is_same = working == {at for at in partition.nodes if not graph.nodes[at].is_folded}
            if is_same and set(live.part.outputs) <= set(partition.outputs):
                ids = live.plan.node_ids[graph.index]
                runner = self._runner(live.plan.blob, graph, [number], ids, live.plan.seconds)
                return _Compiled(runner, graph, number)
        return None

    def _compile(self, shapes: Mapping[int, Shape]) -> _Compiled:
        """LiteRT cannot take a node back, so one that no longer fits gets an interpreter inside."""
        from qcompiler.tflite.writer import write_model

        live, start = self._open(), time.perf_counter()
        part, data = live.part, live.data
        ids = [live.plan.node_ids[part.subgraph][position] for position in part.positions]
        data.log.info("compiling nodes %s for the input shapes %s", ids, [*shapes.values()])
        options = replace(live.plan.options, skip_nodes=(), max_partitions=None)
        source = write_model(part.as_model(shapes))
        try:
            blob = blob_of(source, "partition", options, data.registry, Hooks(), data.log)
        except (ModelError, UnsupportedError) as error:
            place = f"at the input shapes {[*shapes.values()]}, counting the nodes {ids} from 0"
            error.args = (f"{place}: {error}",)
            raise
        graph = blob.manifest.graphs[0]
        for node in graph.nodes:
            warn_of_surprise(node, ids[node.index])
            if node.refusal:
                data.log.info(
                    "node %d now runs on the CPU: %s", ids[node.index], node.refusal.offense
                )
        numbers = range(len(graph.partitions))
        runner = self._runner(blob, graph, numbers, ids, time.perf_counter() - start)
        return _Compiled(runner, graph, None)

    def _runner(
        self, blob: Blob, graph: Graph, numbers: Sequence[int], ids: Sequence[int], seconds: float
    ) -> _Runner:
        """The time that `blob` took is shared among its partitions by their nodes."""
        data, subjects = self._open().data, {}
        total = sum(len(part.nodes) for other in blob.manifest.graphs for part in other.partitions)
        for number in numbers:
            partition = graph.partitions[number]
            nodes = {at: (ids[at], graph.nodes[at].op) for at in partition.nodes}
            first, last = ids[partition.nodes[0]], ids[partition.nodes[-1]]
            name = f"subgraph {self.subgraph_index}, nodes {first} to {last}"
            subjects[number] = Subject(name, partition.program, nodes)
            data.profiler.finalized(subjects[number], seconds * len(nodes) / total)
        return _Runner(blob, data, subjects)
