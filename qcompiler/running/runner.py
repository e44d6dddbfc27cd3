"""Joins a blob's programs into whole graphs."""

import os
import threading
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np

from qcompiler.errors import BlobError, OptionError
from qcompiler.qhpi import Array
from qcompiler.qhpi.package import Registry
from qcompiler.running.kept import Slot, zero_of
from qcompiler.running.options import RunOptions
from qcompiler.running.tensors import TensorSpec, spec_of
from qcompiler.runtime.binding import updated_in_place
from qcompiler.runtime.blob import Blob
from qcompiler.runtime.executor import Executor, Observer, checked_threads
from qcompiler.runtime.manifest import Graph, Partition, needs_litert
from qcompiler.runtime.memory import Workspace, address_of

if TYPE_CHECKING:
    from qcompiler.litert.host import Host

CPU_KERNELS = ("auto", "reference", "optimized", "default")


class Runner:
    """Each program is bound at its first run. All share one workspace, as they share one NPU."""

    def __init__(
        self,
        blob: Blob,
        registry: Registry,
        instruction_set: str | None = None,
        workspace: Workspace | None = None,
    ) -> None:
        self._blob = blob
        self._registry = registry
        self._instruction_set = instruction_set
        self._workspace = workspace or Workspace()
        self._executors: dict[tuple[int, int], Executor] = {}
        self._results: dict[tuple[int, int], list[TensorSpec]] = {}
        graphs = blob.manifest.graphs
        self._with_cpu_nodes = {g.index for g in graphs if needs_litert(g)}
        self._stateful = {g.index for g in graphs if any(p.state for p in g.partitions)}
        self._one_program = {g.index for g in graphs if _is_one_program(g)}
        self._slots: Mapping[int, Sequence[Slot]] = {}
        self._variables: dict[tuple[int, int], Array] = {}
        """Those of graphs without CPU nodes. LiteRT holds the others'."""
        self._hosts: dict[str, Host] = {}
        self._locks: dict[int, threading.Lock] = {}

    def run(self, graph: Graph, inputs: Sequence[Array], options: RunOptions) -> list[Array]:
        """Return new arrays with a graph's outputs. LiteRT runs its CPU nodes, if it has any."""
        if options.cpu_kernels not in CPU_KERNELS:
            choices = ", ".join(CPU_KERNELS)
            raise OptionError(f"cpu_kernels is {options.cpu_kernels!r}: choose from {choices}")

        slots = self._slots.get(graph.index, ())
        is_stateful = slots or graph.index in self._stateful
        if not is_stateful and graph.index not in self._with_cpu_nodes:
            return self._run_on_npu(graph, inputs, options)
        # A fork may copy a lock that is held, so each process takes its own.
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            for array, source, _ in slots:
                _store(array, inputs[graph.inputs.index(source)])
            kept = {slot.input: slot.array for slot in slots}
            inputs = list(map(kept.get, graph.inputs, inputs))
            if graph.index in self._with_cpu_nodes:
                outputs = self._run_in_litert(graph, inputs, options)
            else:
                outputs = self._run_on_npu(graph, inputs, options)
            for array, _, result in slots:
                if result is not None:
                    position = graph.outputs.index(result)
                    outputs[position] = _store(array, outputs[position])
            return outputs

    def keep(self, slots: Mapping[int, Sequence[Slot]]) -> None:
        """Give each graph's kept arrays. A run takes them as inputs, and returns them."""
        self._slots, self._executors = slots, {}

    def _run_in_litert(
        self, graph: Graph, inputs: Sequence[Array], options: RunOptions
    ) -> list[Array]:
        # A subclass with a `run_partition` of its own must see every run.
        is_plain = type(self).run_partition is Runner.run_partition and not options.checked
        threads = checked_threads(options.threads)
        self._blob.check_unchanged()
        host, workspace = self._host(options.cpu_kernels), self._workspace
        run, bound = partial(self.run_partition, options=options), self._executors
        with workspace.lock:
            return host.run(graph, inputs, run, bound, threads * is_plain, workspace.generation)

    def _run_on_npu(
        self, graph: Graph, inputs: Sequence[Array], options: RunOptions
    ) -> list[Array]:
        if graph.index in self._one_program:
            return self.run_partition(graph, 0, inputs, options)
        values = dict(zip(graph.inputs, inputs, strict=True))
        fresh: set[int] = set()
        for number, partition in enumerate(graph.partitions):
            values |= {at: self._variable(graph, at) for at in partition.state if at not in values}
            given = [values[index] for index in partition.inputs]
            results = self.run_partition(graph, number, given, options)
            values.update(zip(partition.outputs, results, strict=True))
            fresh.update(partition.outputs)
        outputs = []
        for index in graph.outputs:
            outputs.append(values[index] if index in fresh else values[index].copy())
            fresh.discard(index)
        return outputs

    def reset(self) -> None:
        """Forget the variables that last from one run to the next."""
        self._hosts, self._variables = {}, {}

    def _variable(self, graph: Graph, index: int) -> Array:
        spec = spec_of(graph.tensors[index])
        start = np.full(spec.shape, zero_of(spec), spec.dtype)
        return self._variables.setdefault((graph.index, index), start)

    def run_partition(
        self,
        graph: Graph,
        number: int,
        inputs: Sequence[Array],
        options: RunOptions,
        observe: Observer | None = None,
    ) -> list[Array]:
        """Return a partition's outputs. Its variables are written where they lie in `inputs`."""
        self._blob.check_unchanged()
        partition, key = graph.partitions[number], (graph.index, number)
        executor = self._executors.get(key) or self._bind(graph, number)
        threads, checked, seed, _ = options
        results = executor.run(inputs, threads=threads, checked=checked, seed=seed, observe=observe)
        results = [
            result.view(spec.dtype).reshape(spec.shape)
            for result, spec in zip(results, self._results[key], strict=True)
        ]
        if not partition.state:
            return results
        for index, values in zip(partition.state, results[len(partition.outputs) :], strict=True):
            inputs[partition.inputs.index(index)][...] = values
        return results[: len(partition.outputs)]

    def _bind(self, graph: Graph, number: int) -> Executor:
        partition, key = graph.partitions[number], (graph.index, number)
        self._results[key] = [
            spec_of(graph.tensors[at]) for at in partition.outputs + partition.state
        ]
        executor = Executor(
            partition.program,
            self._blob.constants,
            self._registry,
            instruction_set=self._instruction_set,
            workspace=self._workspace,
            kept=self._updated_in_place(graph, partition),
        )
        return self._executors.setdefault(key, executor)

    def _updated_in_place(self, graph: Graph, partition: Partition) -> dict[int, Array]:
        """Return the kept bytes that a partition may write, as nothing else needs the old ones."""
        slots = {(s.input, s.output): s.array for s in self._slots.get(graph.index, ())}
        if not slots or graph.index in self._with_cpu_nodes or len(graph.partitions) > 1:
            return {}
        edges = partition.inputs, partition.outputs + partition.state
        return {
            source: slots[pair].reshape(-1).view(np.uint8)
            for source, result in updated_in_place(partition.program, self._registry).items()
            if (pair := (edges[0][source], edges[1][result])) in slots
            and pair[0] not in graph.outputs
        }

    def _host(self, kernels: str) -> "Host":
        from qcompiler.litert.host import Host
        from qcompiler.litert.interpreter import Kernels

        remainder, hosts = self._blob.remainder, self._hosts
        if not remainder:
            raise BlobError("the blob has CPU nodes, but no model for LiteRT to run them from")
        if kernels not in hosts:
            self._blob.check_unchanged()
            graphs = self._blob.manifest.graphs
            hosts[kernels] = Host(bytes(remainder), graphs, cast(Kernels, kernels))
        return hosts[kernels]


def _is_one_program(graph: Graph) -> bool:
    edges = [(partition.inputs, partition.outputs) for partition in graph.partitions]
    return edges == [(graph.inputs, graph.outputs)]


def _store(array: Array, values: Array) -> Array:
    if address_of(values) != address_of(array) or values.strides != array.strides:
        array[...] = values
    return array
