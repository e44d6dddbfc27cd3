"""The true shape of every tensor, worked out by LiteRT's own kernels.

LiteRT prepares nodes in order, and stops at the first whose result has a dynamic shape. So a
delegate that does nothing takes that node and all that depend on it, and LiteRT tries again.
Where that shape rests only on other shapes, one run of the model shows it instead.
"""

import signal
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from qcompiler.errors import ExecutionError, ModelError
from qcompiler.limits import MAX_PROBE_SECONDS
from qcompiler.litert.bridge import Delegate
from qcompiler.litert.child import LiteRTAbortError, LiteRTError, call_in_child
from qcompiler.litert.graph import DelegateParams, LiveGraph
from qcompiler.litert.inputs import InputShapes, shapes_by_subgraph
from qcompiler.litert.interpreter import open_interpreter, path_or_bytes
from qcompiler.litert.settled import settled_nodes
from qcompiler.litert.structs import Allocation
from qcompiler.tflite.checks import check_shape
from qcompiler.tflite.reader import ModelSource, read_model
from qcompiler.tflite.records import Model, Node, Shape, Subgraph

Shapes = dict[int, list[Shape | None]]
"""By subgraph and tensor. None stands for a dynamic shape."""


def refresh_shapes(
    source: ModelSource, model: Model, input_shapes: InputShapes | None = None
) -> None:
    """Set `shape` and `is_dynamic` in `model`, the records of `source`.

    This covers the main subgraph and those of signatures. The results of a custom op that LiteRT
    lacks keep their stored shapes, unless its inputs were resized.
    """
    portable = path_or_bytes(source)
    for index, resized in shapes_by_subgraph(model, input_shapes).items():
        try:
            shapes = find_shapes(portable, index, resized)[index]
        except LiteRTError as error:
            given = f" for the input shapes {input_shapes}" if resized else ""
            raise ModelError(f"subgraph {index} has no valid shapes{given}: {error}") from error
        _record(model.subgraphs[index], shapes)


def find_shapes(source: ModelSource, index: int, resized: dict[int, Shape]) -> Shapes:
    """Return the shapes in a subgraph, and in the bodies of its composites."""
    source = path_or_bytes(source)
    try:
        return call_in_child(_find_shapes, source, index, resized, may_run=True)
    except LiteRTAbortError:  # A run that aborts, or never ends, leaves its shapes dynamic.
        return call_in_child(_find_shapes, source, index, resized, may_run=False)


def _record(subgraph: Subgraph, shapes: Sequence[Shape | None]) -> None:
    for tensor, shape in zip(subgraph.tensors, shapes, strict=True):
        tensor.is_dynamic = shape is None
        if shape is not None and shape != tensor.shape:
            try:
                check_shape(shape, tensor.type)
            except ModelError as error:
                raise ModelError(f"subgraph {subgraph.index}: {tensor}: {error}") from None
            if len(shape) != len(tensor.shape):
                tensor.shape_signature = None
            tensor.shape = shape


def _find_shapes(
    source: str | bytes, index: int, resized: dict[int, Shape], may_run: bool
) -> Shapes:
    model = read_model(source)
    subgraph = model.subgraphs[index]
    is_resized = any(subgraph.tensors[at].shape != shape for at, shape in resized.items())
    settled = settled_nodes(subgraph, model.subgraphs) if may_run else set()
    dynamic: set[int] = set()
    while True:
        probe = _Probe(subgraph, dynamic, is_resized)
        interpreter = open_interpreter(source, "optimized", [probe])
        wrapper = interpreter._interpreter
        for at, shape in resized.items():
            wrapper.ResizeInputTensor(at, np.array(shape, np.int32), False, index)
        wrapper.AllocateTensors(index)
        blocker = probe.first_blocker()
        if blocker in settled and _runs_on_zeros(wrapper, subgraph, probe.graph):
            blocker = probe.first_blocker(apart_from=settled)
        if blocker is None:
            indices = range(len(subgraph.tensors))
            found = {index: [None if at in dynamic else probe.graph.shape(at) for at in indices]}
            return found | dict(_body_shapes(wrapper, model, subgraph))
        _spread(subgraph, blocker, dynamic)


def _body_shapes(
    wrapper: Any, model: Model, caller: Subgraph
) -> Iterator[tuple[int, list[Shape | None]]]:
    composites = (node for node in caller.nodes if node.op == "STABLEHLO_COMPOSITE")
    for index in dict.fromkeys(body for node in composites for body in node.called_subgraphs):
        tensors = range(len(model.subgraphs[index].tensors))
        yield index, [tuple(wrapper.TensorSize(at, index).tolist()) for at in tensors]


def _runs_on_zeros(wrapper: Any, subgraph: Subgraph, graph: LiveGraph) -> bool:
    try:
        for tensor in subgraph.inputs:
            if tensor.data is None:
                graph.array(tensor.index).fill(0)
        signal.setitimer(signal.ITIMER_PROF, MAX_PROBE_SECONDS)  # It ends this child process.
        wrapper.Invoke(subgraph.index)
    except (RuntimeError, ExecutionError):
        return False
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return True


def _spread(subgraph: Subgraph, blocker: Node, dynamic: set[int]) -> None:
    for node in subgraph.nodes[blocker.index :]:
        if node is blocker or any(tensor.index in dynamic for tensor in node.present_inputs):
            dynamic.update(tensor.index for tensor in node.outputs)


class _Idle(NamedTuple):
    graph: LiveGraph
    outputs: Sequence[int]

    def prepare(self) -> None:
        # Strings are dynamic from the start, and would stop LiteRT here.
        for index in self.outputs:
            self.graph.context.tensors[index].allocation_type = Allocation.ARENA

    def invoke(self) -> None:
        pass

    def free(self) -> None:
        pass


class _Probe(Delegate):
    """Takes the nodes that LiteRT cannot prepare: those with dynamic tensors, or with no kernel."""

    graph: LiveGraph

    def __init__(self, subgraph: Subgraph, dynamic: set[int], is_resized: bool) -> None:
        super().__init__("probe")
        self._subgraph = subgraph
        self._dynamic = dynamic
        self._is_resized = is_resized
        self._unknown_ops: set[int] = set()

    def choose_nodes(self, graph: LiveGraph) -> list[int]:
        unknown_ops = [node for node in graph.node_indices() if not graph.has_kernel(node)]
        if graph.subgraph_index() != self._subgraph.index:
            return unknown_ops
        self.graph, self._unknown_ops = graph, set(unknown_ops)
        waiting = {node.index for node in self._subgraph.nodes if self._is_dynamic(node)}
        return sorted(waiting | self._unknown_ops)

    def create_kernel(self, graph: LiveGraph, params: DelegateParams) -> _Idle:
        return _Idle(graph, params.output_tensors)

    def first_blocker(self, apart_from: Collection[Node] = ()) -> Node | None:
        """Return the first node whose results have just turned out to be dynamic."""
        nodes = (node for node in self._subgraph.nodes if node not in apart_from)
        return next(filter(self._blocks, nodes), None)

    def _blocks(self, node: Node) -> bool:
        if self._is_dynamic(node) or not node.outputs:
            return False
        inputs = node.present_inputs
        if node.index in self._unknown_ops:
            return self._is_resized and any(self.graph.shape(at.index) != at.shape for at in inputs)
        # RESHAPE alone waits for its shape without marking its result.
        if node.op == "RESHAPE" and len(inputs) == 2:
            allocation = self.graph.context.tensors[inputs[1].index].allocation_type
            if allocation not in (Allocation.CONSTANT, Allocation.FOLDED):
                return True
        return any(self.graph.is_dynamic(tensor.index) for tensor in node.outputs)

    def _is_dynamic(self, node: Node) -> bool:
        operands = (*node.present_inputs, *node.outputs)
        return any(tensor.index in self._dynamic for tensor in operands)
