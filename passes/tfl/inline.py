"""Opens composites, so that their bodies are lowered like any other nodes."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from qcompiler.errors import ModelError
from qcompiler.limits import MAX_NODES
from qcompiler.tflite.records import Node, Subgraph

COMPOSITE = "STABLEHLO_COMPOSITE"


def inlined_nodes(subgraph: Subgraph, bodies: Mapping[int, Subgraph]) -> Iterator[Node]:
    """Yield the nodes with composites opened. Their inner tensors get negative indices."""
    indices = itertools.count(-2, -1)
    pending = subgraph.nodes[::-1]
    for _ in range(2 * MAX_NODES):
        if not pending:
            return
        node = pending.pop()
        body = bodies.get(node.called_subgraphs[0]) if node.op == COMPOSITE else None
        if body is None or not _matches(node, body):
            yield node
            continue
        own = dict(zip(body.inputs, node.present_inputs, strict=True))
        own.update(zip(body.outputs, node.outputs, strict=True))
        own |= {t: replace(t, index=next(indices)) for t in body.tensors if t not in own}
        for inner in reversed(body.nodes):
            inputs = tuple(tensor and own[tensor] for tensor in inner.inputs)
            outputs = tuple(own[tensor] for tensor in inner.outputs)
            pending.append(replace(inner, index=node.index, inputs=inputs, outputs=outputs))
    raise ModelError(f"the composites open into more than {MAX_NODES} nodes, or hold themselves")


def _matches(node: Node, body: Subgraph) -> bool:
    """Tell whether a body has a composite's operands, and computes each result in a node."""
    outer, inner = (*node.present_inputs, *node.outputs), (*body.inputs, *body.outputs)
    computed = {tensor for inner_node in body.nodes for tensor in inner_node.outputs}
    return len(body.outputs) == len(node.outputs) == len(computed.intersection(body.outputs)) and [
        tensor.type for tensor in outer
    ] == [tensor.type for tensor in inner]
