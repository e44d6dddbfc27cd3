"""The order of a composite's operands in its body, which a context does not tell.

The composite's kernel copies shapes into its body and out again. So it is prepared once with
a different shape on every operand, while the body's own kernels do nothing.
"""

from ctypes import addressof, byref, c_int

from qcompiler.litert import structs
from qcompiler.litert.graph import LiveGraph
from qcompiler.tflite.records import Node, Subgraph, Tensor

_IDLE = structs.StatusFunction(lambda _context, _node: structs.OK)


def order_operands(graph: LiveGraph, node: Node, live_body: LiveGraph, body: Subgraph) -> None:
    """Sort the edges of `body`. One that stays a riddle loses its outputs, and is not inlined."""
    inputs, outputs = node.present_inputs, node.outputs
    if len(inputs) == len(outputs) == len(body.inputs) == len(body.outputs) == 1:
        return
    if not inputs or len(outputs) > len(body.outputs):
        body.outputs = []
        return
    results = _prepare_marked(graph, node, live_body, body)
    by_mark = {live_body.shape(tensor.index): tensor for tensor in (*body.inputs, *body.outputs)}
    for tensor in body.outputs:
        live_body.resize(tensor.index, tensor.shape)
    graph.result_shapes(node.index, {})  # This gives the body its true shapes again.
    found = [by_mark.get(_mark(position)) for position in range(len(inputs))]
    is_whole = set(found) >= set(body.inputs) and all(shape in by_mark for shape in results)
    body.inputs = [own or _unread(body, given) for own, given in zip(found, inputs, strict=True)]
    body.outputs = [by_mark[shape] for shape in results] if is_whole and results else []


def _prepare_marked(
    graph: LiveGraph, node: Node, live_body: LiveGraph, body: Subgraph
) -> list[tuple[int, ...]]:
    """Return the shapes that the results get. New tensors stand in for the operands."""
    count, first = len(node.present_inputs), c_int()
    graph.call("AddTensors", count + len(node.outputs), byref(first))
    stand_ins = range(first.value, first.value + count + len(node.outputs))
    for position, tensor in enumerate((*node.present_inputs, *node.outputs)):
        fresh = graph.context.tensors[stand_ins[position]]
        fresh.type = graph.context.tensors[tensor.index].type
        fresh.allocation_type = structs.Allocation.ARENA
        graph.resize(stand_ins[position], _mark(position))
    for position, tensor in enumerate(body.outputs, len(stand_ins)):
        live_body.resize(tensor.index, _mark(position))
    live, registration = graph.node_and_registration(node.index)
    marked = structs.TfLiteNode.from_buffer_copy(live)
    edges = structs.int_array(stand_ins[:count]), structs.int_array(stand_ins[count:])
    marked.inputs, marked.outputs = map(addressof, edges)
    kernels = [live_body.node_and_registration(inner.index)[1] for inner in body.nodes]
    originals = [structs.TfLiteRegistration.from_buffer_copy(kernel) for kernel in kernels]
    try:
        for kernel in kernels:
            kernel.prepare = _IDLE
        with graph.muted(), live_body.muted():
            failed = registration.prepare(graph.address, addressof(marked))
    finally:
        for kernel, original in zip(kernels, originals, strict=True):
            kernel.prepare = original.prepare
    return [] if failed else list(map(graph.shape, stand_ins[count:]))


def _mark(position: int) -> tuple[int, ...]:
    """Return a small shape of a rank that no model has."""
    return (1,) * 8 + (position + 1,)


def _unread(body: Subgraph, like: Tensor) -> Tensor:
    body.tensors.append(Tensor(len(body.tensors), "", like.type, like.shape))
    return body.tensors[-1]
