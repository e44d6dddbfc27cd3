"""Joins a blob's programs into whole graphs."""

import os
import threading
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, cast

from qcompiler.errors import BlobError, OptionError
from qcompiler.qhpi import Array
from qcompiler.qhpi.package import Registry
from qcompiler.running.tensors import TensorSpec, spec_of
from qcompiler.runtime.blob import Blob
from qcompiler.runtime.executor import Executor, Observer
from qcompiler.runtime.manifest import Graph, needs_litert
from qcompiler.runtime.memory import Workspace

if TYPE_CHECKING:
    from qcompiler.litert.host import Host

CPU_KERNELS = ("auto", "reference", "optimized", "default")


class RunOptions(NamedTuple):
    threads: int = 1
    checked: bool = False
    seed: int = 0
    cpu_kernels: str = "auto"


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
        self._with_cpu_nodes = {g.index for g in blob.manifest.graphs if needs_litert(g)}
        self._hosts: dict[str, Host] = {}
        self._locks: dict[int, threading.Lock] = {}

    def run(self, graph: Graph, inputs: Sequence[Array], options: RunOptions) -> list[Array]:
        """Return new arrays with a graph's outputs. LiteRT runs its CPU nodes, if it has any."""
        if options.cpu_kernels not in CPU_KERNELS:
            choices = ", ".join(CPU_KERNELS)
            raise OptionError(f"cpu_kernels is {options.cpu_kernels!r}: choose from {choices}")

        run_partition = partial(self.run_partition, options=options)
        if graph.index in self._with_cpu_nodes:
            # A fork may copy a lock that is held, so each process takes its own.
            with self._locks.setdefault(os.getpid(), threading.Lock()):
                return self._host(options.cpu_kernels).run(graph, inputs, run_partition)
        values = dict(zip(graph.inputs, inputs, strict=True))
        fresh: set[int] = set()
        for number, partition in enumerate(graph.partitions):
            results = run_partition(graph, number, [values[index] for index in partition.inputs])
            values.update(zip(partition.outputs, results, strict=True))
            fresh.update(partition.outputs)
        outputs = []
        for index in graph.outputs:
            outputs.append(values[index] if index in fresh else values[index].copy())
            fresh.discard(index)
        return outputs

    def reset(self) -> None:
        """Forget the state that CPU nodes keep from one run to the next."""
        self._hosts = {}

    def run_partition(
        self,
        graph: Graph,
        number: int,
        inputs: Sequence[Array],
        options: RunOptions,
        observe: Observer | None = None,
    ) -> list[Array]:
        self._blob.check_unchanged()
        key = (graph.index, number)
        executor = self._executors.get(key) or self._bind(graph, number)
        threads, checked, seed, _ = options
        results = executor.run(inputs, threads=threads, checked=checked, seed=seed, observe=observe)
        return [
            result.view(spec.dtype).reshape(spec.shape)
            for result, spec in zip(results, self._results[key], strict=True)
        ]

    def _bind(self, graph: Graph, number: int) -> Executor:
        partition, key = graph.partitions[number], (graph.index, number)
        self._results[key] = [spec_of(graph.tensors[index]) for index in partition.outputs]
        executor = Executor(
            partition.program,
            self._blob.constants,
            self._registry,
            instruction_set=self._instruction_set,
            workspace=self._workspace,
        )
        return self._executors.setdefault(key, executor)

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
