"""A blob's remainder in a LiteRT interpreter, which calls back for each partition."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import numpy as np

from qcompiler.errors import BlobError, ExecutionError, ModelError
from qcompiler.litert.bridge import Delegate, PartitionKernel
from qcompiler.litert.corrections import correct_kernels
from qcompiler.litert.graph import DelegateParams, LiveGraph
from qcompiler.litert.interpreter import Kernels, open_interpreter, read_tensor
from qcompiler.litert.native import Gate, Shortcut, invoke_function
from qcompiler.qhpi import Array
from qcompiler.runtime.executor import Executor
from qcompiler.runtime.manifest import PARTITION_PREFIX, Graph, partition_name
from qcompiler.runtime.memory import address_of
from qcompiler.tflite.reader import read_model
from qcompiler.tflite.records import Tensor

RunPartition = Callable[[Graph, int, Sequence[Array]], list[Array]]
Executors = Mapping[tuple[int, int], Executor]
"""The partitions that have been bound, by their graph's index and their own number."""


class Host:
    """The model's state lives here, from one run to the next. Runs must take turns."""

    def __init__(self, remainder: bytes, graphs: Sequence[Graph], kernels: Kernels) -> None:
        _check(remainder, graphs)
        self._delegate = _PartitionOps(graphs)
        self._open = partial(open_interpreter, remainder, kernels, [self._delegate])
        self._interpreter: Any = None
        self._allocated: set[int] = set()

    def run(
        self,
        graph: Graph,
        inputs: Sequence[Array],
        partition: RunPartition,
        executors: Executors,
        threads: int,
        generation: int,
    ) -> list[Array]:
        """With 0 `threads`, `partition` sees every run. `generation` is the locked workspace's."""

        def allocate(interpreter: Any) -> None:
            interpreter._interpreter.AllocateTensors(graph.index)

        # Lent for one run: kernels outlive their owner's last reference, and would keep it.
        self._delegate.run_partition, self._delegate.executors = partition, executors
        self._delegate.gate.threads, self._delegate.gate.generation = threads, generation
        try:
            with self._delegate.original_errors():
                if self._interpreter is None:
                    self._interpreter = self._open(allocate=allocate)
                elif graph.index not in self._allocated:
                    allocate(self._interpreter)
                self._allocated.add(graph.index)
                wrapper = self._interpreter._interpreter  # Only this takes a subgraph's index.
                for index, array in zip(graph.inputs, inputs, strict=True):
                    if array.size:
                        wrapper.SetTensor(index, np.asarray(array, order="C"), graph.index)
                wrapper.Invoke(graph.index)
                return [read_tensor(wrapper, index, graph.index) for index in graph.outputs]
        finally:
            self._delegate.run_partition, self._delegate.executors = None, {}


def _check(remainder: bytes, graphs: Sequence[Graph]) -> None:
    """A blob may come from anywhere: check its remainder as any model, and against its graphs."""
    try:
        subgraphs = read_model(remainder).subgraphs
    except ModelError as error:
        raise BlobError(f"the blob's remainder is damaged: {error}") from error

    def indices(tensors: Sequence[Tensor]) -> tuple[int, ...]:
        return tuple(tensor.index for tensor in tensors)

    stored = {
        (own.index, node.op): (indices(node.present_inputs), indices(node.outputs))
        for own in subgraphs
        for node in own.nodes
        if node.is_custom and node.op.startswith(PARTITION_PREFIX)
    }
    planned = {
        (graph.index, partition_name(graph.index, number)): (partition.inputs, partition.outputs)
        for graph in graphs
        for number, partition in enumerate(graph.partitions)
    }
    is_sound = stored == planned and all(
        graph.index < len(subgraphs)
        and (own := subgraphs[graph.index])
        and (indices(own.inputs), indices(own.outputs)) == (graph.inputs, graph.outputs)
        and [t.type for t in own.tensors[: len(graph.tensors)]] == [t.type for t in graph.tensors]
        for graph in graphs
    )
    if not is_sound:
        raise BlobError("the blob's remainder does not suit its programs: compile the model again")


class _PartitionOps(Delegate):
    def __init__(self, graphs: Sequence[Graph]) -> None:
        super().__init__("qcompiler", invoke_function())
        self.run_partition: RunPartition | None = None
        self.executors: Executors = {}
        self.gate = Gate()
        self._partitions = {
            partition_name(graph.index, number): (graph, number)
            for graph in graphs
            for number in range(len(graph.partitions))
        }

    def choose_nodes(self, graph: LiveGraph) -> list[int]:
        correct_kernels(graph, graph.node_indices())
        return [node for node in graph.node_indices() if graph.op_name(node) in self._partitions]

    def create_kernel(self, graph: LiveGraph, params: DelegateParams) -> "_Kernel":
        members = [self._partitions[graph.op_name(node)] for node in params.nodes_to_replace]
        numbers = [number for _, number in members]
        shortcut = Shortcut(self.gate)
        return _Kernel(self, graph, members[0][0], numbers, params.output_tensors, shortcut)

    def user_data(self, kernel: PartitionKernel) -> int:
        return ctypes.addressof(cast(_Kernel, kernel).shortcut)


@dataclass
class _Kernel:
    """LiteRT joins partitions that follow each other, and gives what passes between no memory."""

    owner: _PartitionOps
    live: LiveGraph
    graph: Graph
    numbers: Sequence[int]
    outputs: Sequence[int]
    shortcut: Shortcut
    is_checked: bool = False
    """Whether a run has shown that the tensors are as planned, so that addresses will do."""
    between: dict[int, Array] = field(default_factory=dict)
    """Memory for what passes between."""
    addresses: dict[int, int] = field(default_factory=dict)
    """Those of `between`."""

    def prepare(self) -> None:
        self.is_checked = False
        self.shortcut.clear()
        for index in self.outputs:
            self.live.resize(index, self.graph.tensors[index].shape)

    def invoke(self) -> None:
        self.shortcut.clear()  # What passes between may be about to move.
        tensors, own, threads = self.live.context.tensors, self.addresses, self.owner.gate.threads
        for number in self.numbers:
            if threads and (executor := self._taking_addresses(number)):
                addresses = [own.get(at) or tensors[at].data for at in self._edges(number)]
                if all(addresses):
                    executor.run_at(addresses, threads)
                    continue
            self._run_on_arrays(number)
        if not self.is_checked:
            inputs = (at for n in self.numbers for at in self.graph.partitions[n].inputs)
            self.is_checked = not any(map(self.live.is_dynamic, inputs))
        self._fill_shortcut()

    def _taking_addresses(self, number: int) -> Executor | None:
        executor = self.owner.executors.get((self.graph.index, number))
        is_ready = self.is_checked and not self.graph.partitions[number].state
        return executor if is_ready and executor and executor.takes_addresses else None

    def _edges(self, number: int) -> tuple[int, ...]:
        return self.graph.partitions[number].inputs + self.graph.partitions[number].outputs

    def _fill_shortcut(self) -> None:
        runs = []
        for number in self.numbers:
            executor = self._taking_addresses(number)
            if not (run := executor and executor.native_run):
                return
            runs.append((run, self._edges(number)))
        self.shortcut.fill(runs, self.addresses)

    def _run_on_arrays(self, number: int) -> None:
        assert self.owner.run_partition
        partition, between = self.graph.partitions[number], self.between
        inputs = [between[at] if at in between else self._input(at) for at in partition.inputs]
        results = self.owner.run_partition(self.graph, number, inputs)
        for index, values in zip(partition.outputs, results, strict=True):
            if index in self.outputs:
                self.live.array(index)[...] = values
            else:
                between[index], self.addresses[index] = values, address_of(values)

    def free(self) -> None:
        pass

    def _input(self, index: int) -> Array:
        array, planned = self.live.array(index), self.graph.tensors[index].shape
        if array.shape != planned:
            raise ExecutionError(
                f"the CPU gave tensor {index} the shape {array.shape}, not {planned}, which the "
                "NPU's share was compiled for: leave its consumers to the CPU with skip_nodes"
            )
        return array
