"""Reading a live interpreter as a model, and compiling it to learn which nodes to take."""

import logging
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from qcompiler.compiling.options import CompileOptions, Hooks
from qcompiler.errors import ModelError
from qcompiler.litert.callees import callees
from qcompiler.litert.composites import order_operands
from qcompiler.litert.graph import LiveGraph
from qcompiler.qhpi.package import Registry
from qcompiler.runtime.blob import Blob
from qcompiler.runtime.manifest import Graph
from qcompiler.tflite.records import Model, ModelSignature, Node, Subgraph, Tensor

# The later ones have many divisors, for audio that is cut into frames.
_STAND_IN_SIZES = (64, 256, 1920, 9600, 53_760, 384_000)


@dataclass(frozen=True)
class Plan:
    """A model compiled at the shapes that it was loaded with."""

    model: Model
    """Nodes are numbered by position, and constants are LiteRT's own memory."""
    node_ids: list[tuple[int, ...]]
    """For each subgraph, LiteRT's index of each node. They differ after another delegate."""
    addresses: list[int]
    """Of each subgraph's context."""
    options: CompileOptions
    blob: Blob
    seconds: float

    def graph(self, index: int) -> Graph:
        return next(graph for graph in self.blob.manifest.graphs if graph.index == index)


def plan(
    graphs: Sequence[LiveGraph],
    options: CompileOptions,
    registry: Registry,
    log: logging.Logger,
    has_own_precision: bool = False,
) -> Plan:
    """With `has_own_precision`, floats are computed in the type that the model gives them."""
    start = time.perf_counter()
    subgraphs = list(map(_read, graphs))
    node_ids = [tuple(node.index for node in subgraph.nodes) for subgraph in subgraphs]
    nodes = [node for subgraph in subgraphs for node in subgraph.nodes]
    entries = _entries(graphs, subgraphs)
    callers = {
        node.called_subgraphs[0]: (graph, node)
        for graph, subgraph in zip(graphs, subgraphs, strict=True)
        for node in subgraph.nodes
        if node.op == "STABLEHLO_COMPOSITE" and node.called_subgraphs[0] in range(1, len(graphs))
    }
    for body, (graph, node) in callers.items():
        order_operands(graph, node, graphs[body], subgraphs[body])
    for subgraph in subgraphs:
        for position, node in enumerate(subgraph.nodes):
            node.index = position
    model = Model(subgraphs, [ModelSignature(f"subgraph {at}", at, {}, {}) for at in entries[1:]])
    customs = {node.op for node in nodes if node.is_custom and "CUSTOM" in options.skip_ops}
    options = replace(
        options,
        precision=_own_precision(nodes) if has_own_precision else options.precision,
        skip_ops=[*options.skip_ops, *sorted(customs)],
        skip_nodes=[at for at, index in enumerate(node_ids[0]) if index in options.skip_nodes],
    )

    def build() -> Blob:
        from qcompiler.compiling.driver import compile_npu_share  # It imports xDSL.
        from qcompiler.passes.pipeline import Source

        shaped = [
            _shaped(subgraphs[index], graph, node_ids[index], registry)
            if index in entries
            else _copy(subgraphs[index])
            for index, graph in enumerate(graphs)
        ]
        own = Source(Model(shaped, model.signatures), has_true_shapes=True)
        return compile_npu_share(own, options, registry, Hooks())[0]

    if options.uses_cache:
        from qcompiler.compiling.cache import cached

        blob = cached(model, b"", options, registry, build, log)
    else:
        blob = build()
    addresses = [graph.address for graph in graphs]
    return Plan(model, node_ids, addresses, options, blob, time.perf_counter() - start)


def _read(graph: LiveGraph) -> Subgraph:
    """Where LiteRT preserves all tensors, it tells of each node's edges, inner ones too."""
    subgraph = graph.read()
    made = {tensor for node in subgraph.nodes for tensor in node.outputs}
    subgraph.inputs = sorted(set(subgraph.inputs) - made, key=lambda tensor: tensor.index)
    return subgraph


def _own_precision(nodes: Sequence[Node]) -> str:
    """Half weights behind a DEQUANTIZE still leave a model in float32."""
    computing = (node for node in nodes if node.op not in ("CAST", "DEQUANTIZE", "DENSIFY"))
    types = {tensor.type for node in computing for tensor in node.outputs}
    return "hybrid" if "FLOAT16" in types and "FLOAT32" not in types else "fp32"


def _entries(graphs: Sequence[LiveGraph], subgraphs: Sequence[Subgraph]) -> list[int]:
    """LiteRT does not tell of signatures. They are the subgraphs that no node calls."""
    called = {i for g in subgraphs for node in g.nodes for i in callees(graphs[g.index], node)}
    return [0, *(g.index for g in subgraphs[1:] if g.nodes and g.index not in called)]


def _shaped(source: Subgraph, graph: LiveGraph, ids: Sequence[int], registry: Registry) -> Subgraph:
    """Return a copy with true shapes, from the first guess that makes sense.

    A model that is meant to be resized may have no valid shapes yet. Only a run could show those
    of a counted loop, so the stored ones stand in: a partition is compiled again if they are wrong.
    """
    free = [tensor for tensor in source.inputs if _free_axes(tensor)]
    loops = {node.index for node in source.nodes if _looks_counted(node)}
    for size in (None, *_STAND_IN_SIZES) if free else (None,) if loops else ():
        subgraph = _copy(source)
        for tensor in free if size else ():
            axes = _free_axes(tensor)
            shape = tuple(size or n if axis in axes else n for axis, n in enumerate(tensor.shape))
            subgraph.tensors[tensor.index].shape = shape
        try:
            _infer_shapes(subgraph, graph, ids, registry, loops)
        except ModelError:
            continue
        if not any(0 in t.shape for node in subgraph.nodes for t in node.outputs):
            return subgraph
    subgraph = _copy(source)
    _infer_shapes(subgraph, graph, ids, registry, ())
    return subgraph


def _free_axes(tensor: Tensor) -> list[int]:
    """Leave out the batch. A vector, such as a waveform, has none."""
    told = tensor.shape_signature or ()
    return [axis for axis, size in enumerate(told) if size < 0 and (axis or len(told) == 1)]


def _looks_counted(node: Node) -> bool:
    """A context does not tell which operand of a loop is which in its body, so this is no proof."""
    has_counter = any(t.type == "INT32" and t.data is not None for t in node.present_inputs)
    return node.op == "WHILE" and has_counter and not any(t.shape_signature for t in node.outputs)


def _infer_shapes(
    subgraph: Subgraph,
    graph: LiveGraph,
    ids: Sequence[int],
    registry: Registry,
    as_stored: Collection[int],
) -> None:
    """Lowerings know their own ops' shapes, and LiteRT's kernels those of the others."""
    from qcompiler.passes.lowering.claims import lowering_for
    from qcompiler.passes.tfl.fold import fold

    for node in subgraph.nodes:
        inputs = node.present_inputs
        if node.op != "STABLEHLO_COMPOSITE" and lowering_for(node, registry):
            fold(replace(subgraph, nodes=[node]), registry)
            continue
        shapes = [None if any(t.is_dynamic for t in inputs) else t.shape for t in node.outputs]
        if shapes and None not in shapes and graph.has_kernel(ids[node.index]):
            computed = {t.index: t.shape for t in inputs if not graph.is_constant(t.index)}
            found = graph.result_shapes(ids[node.index], computed)
            shapes = shapes if None in found and node.index in as_stored else found
        for tensor, shape in zip(node.outputs, shapes, strict=True):
            tensor.is_dynamic = None in shapes
            tensor.shape = tensor.shape if shape is None or tensor.is_dynamic else shape
    for node in subgraph.nodes:  # The compiler folds for itself.
        for tensor in node.outputs:
            tensor.data = tensor.packed = None


def _copy(subgraph: Subgraph) -> Subgraph:
    """Copy the constants too, as an exception or a blob may keep them after LiteRT frees them."""
    tensors = [replace(tensor) for tensor in subgraph.tensors]
    for tensor in tensors:
        if tensor.data is not None:
            tensor.data = tensor.data.copy()
            tensor.data.flags.writeable = False
    return subgraph.over(tensors)
