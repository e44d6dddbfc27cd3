"""The true shape of every tensor, worked out by LiteRT's own kernels.

LiteRT prepares nodes in order, and stops at the first whose result has a dynamic shape. So a
delegate that does nothing takes that node and all that depend on it, and LiteRT tries again.
Where that shape rests only on other shapes, one run of the model shows it instead.
"""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from qcompiler.errors import ExecutionError, ModelError
from qcompiler.limits import MAX_PROBE_SECONDS
from qcompiler.litert.bridge import Delegate
from qcompiler.litert.child import LiteRTAbortError, LiteRTError, call_in_child, cpu_limit
from qcompiler.litert.graph import DelegateParams, LiveGraph
from qcompiler.litert.inputs import InputShapes, shapes_by_subgraph
from qcompiler.litert.interpreter import open_interpreter, path_or_bytes
from qcompiler.litert.settled import settled_nodes
from qcompiler.litert.structs import Allocation
from qcompiler.tflite.checks import check_shape
from qcompiler.tflite.reader import ModelSource, read_model
from qcompiler.tflite.records import Model, Node, Shape, Subgraph

Resizes = Mapping[int, Mapping[int, Shape]]
"""The new shapes of inputs, by subgraph and tensor."""
Shapes = dict[int, list[Shape | None]]
"""By subgraph and tensor. None stands for a dynamic shape."""


def refresh_shapes(
    source: ModelSource, model: Model, input_shapes: InputShapes | None = None
) -> None:
    """Set `shape` and `is_dynamic` in `model`, the records of `source`.

    This covers the main subgraph and those of signatures. The results of a custom op that LiteRT
    lacks keep their stored shapes, unless its inputs were resized.
    """
    resizes = shapes_by_subgraph(model, input_shapes)
    found = find_shapes(source, resizes)
    for index in resizes:
        _record(model.subgraphs[index], found[index])


def find_shapes(source: ModelSource, resizes: Resizes) -> Shapes:
    """Return the shapes in some subgraphs, and in the bodies of their composites."""
    source = path_or_bytes(source)
    if len(resizes) > 1:
        try:
            return call_in_child(_find_shapes, source, resizes, may_run=True)
        except LiteRTError:  # Halving leaves the subgraph that is at fault alone.
            items, middle = [*resizes.items()], len(resizes) // 2
            first, second = dict(items[:middle]), dict(items[middle:])
            return find_shapes(source, first) | find_shapes(source, second)
    try:
        # A run that aborts, or never ends, leaves its shapes dynamic.
        with contextlib.suppress(LiteRTAbortError):
            return call_in_child(_find_shapes, source, resizes, may_run=True)
        return call_in_child(_find_shapes, source, resizes, may_run=False)
    except LiteRTError as error:
        ((index, resized),) = resizes.items()
        given = f" for the input shapes {[*resized.values()]}" if resized else ""
        raise ModelError(f"subgraph {index} has no valid shapes{given}: {error}") from error


def _record(subgraph: Subgraph, shapes: Sequence[Shape | None]) -> None:
    for tensor, shape in zip(subgraph.tensors, shapes, strict=False):
        tensor.is_dynamic = shape is None
        if shape is not None and shape != tensor.shape:
            try:
                check_shape(shape, tensor.type)
            except ModelError as error:
                raise ModelError(f"subgraph {subgraph.index}: {tensor}: {error}") from None
            if len(shape) != len(tensor.shape):
                tensor.shape_signature = None
            tensor.shape = shape


def _find_shapes(source: str | bytes, resizes: Resizes, may_run: bool) -> Shapes:
    """Each round takes one interpreter for all subgraphs, as opening one costs as much as all."""
    model = read_model(source)
    searches = {index: _Search(model, index, resized) for index, resized in resizes.items()}
    found: Shapes = {}
    bodies: Shapes = {}
    while searches:
        interpreter = open_interpreter(source, "optimized", [_Probe(searches)])
        for index, search in list(searches.items()):
            if (shapes := search.advance(interpreter._interpreter, may_run)) is not None:
                found[index] = shapes
                bodies |= _body_shapes(interpreter._interpreter, model, model.subgraphs[index])
                del searches[index]
    return found | {index: shapes for index, shapes in bodies.items() if index not in found}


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
        with cpu_limit(MAX_PROBE_SECONDS):
            wrapper.Invoke(subgraph.index)
    except (RuntimeError, ExecutionError):
        return False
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

    def __init__(self, searches: Mapping[int, "_Search"]) -> None:
        super().__init__("probe")
        self._searches = searches

    def choose_nodes(self, graph: LiveGraph) -> list[int]:
        unknown_ops = [node for node in graph.node_indices() if not graph.has_kernel(node)]
        search = self._searches.get(graph.subgraph_index())
        return search.begin(graph, unknown_ops) if search else unknown_ops

    def create_kernel(self, graph: LiveGraph, params: DelegateParams) -> _Idle:
        return _Idle(graph, params.output_tensors)


class _Search:
    """The dynamic tensors of one subgraph, as far as they have been found."""

    graph: LiveGraph

    def __init__(self, model: Model, index: int, resized: Mapping[int, Shape]) -> None:
        self._subgraph = subgraph = model.subgraphs[index]
        self._resized = resized
        self._is_resized = any(subgraph.tensors[at].shape != shape for at, shape in resized.items())
        self._settled = settled_nodes(subgraph, model.subgraphs)
        self._dynamic: set[int] = set()
        self._unknown_ops: set[int] = set()

    def begin(self, graph: LiveGraph, unknown_ops: Sequence[int]) -> list[int]:
        """Start a round, and return the nodes to keep from LiteRT."""
        self.graph, self._unknown_ops = graph, set(unknown_ops)
        waiting = {node.index for node in self._subgraph.nodes if self._is_dynamic(node)}
        return sorted(waiting | self._unknown_ops)

    def advance(self, wrapper: Any, may_run: bool) -> list[Shape | None] | None:
        """Return the shapes, or None if more tensors have turned out to be dynamic."""
        subgraph = self._subgraph
        for at, shape in self._resized.items():
            wrapper.ResizeInputTensor(at, np.array(shape, np.int32), False, subgraph.index)
        wrapper.AllocateTensors(subgraph.index)
        blocker = self._first_blocker()
        if may_run and blocker in self._settled and _runs_on_zeros(wrapper, subgraph, self.graph):
            blocker = self._first_blocker(apart_from=self._settled)
        if blocker:
            _spread(subgraph, blocker, self._dynamic)
            return None
        indices = range(len(subgraph.tensors))
        return [None if at in self._dynamic else self.graph.shape(at) for at in indices]

    def _first_blocker(self, apart_from: Collection[Node] = ()) -> Node | None:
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
