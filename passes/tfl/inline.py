"""Opens composites, so that their bodies are lowered like any other nodes."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from qcompiler.errors import ModelError
from qcompiler.limits import MAX_NODES
from qcompiler.tflite.records import Node, Subgraph

COMPOSITE = "STABLEHLO_COMPOSITE"
NOT_INLINED = "not_inlined"
"""The option that says why a composite was left whole."""


def inlined_nodes(subgraph: Subgraph, bodies: Mapping[int, Subgraph]) -> Iterator[Node]:
    """Yield the nodes with composites opened. Their inner tensors get negative indices."""
    indices = itertools.count(-2, -1)
    pending = subgraph.nodes[::-1]
    for _ in range(2 * MAX_NODES):
        if not pending:
            return
        node = pending.pop()
        body = bodies.get(node.called_subgraphs[0]) if node.op == COMPOSITE else None
        if body is None:
            yield node
            continue
        if obstacle := _obstacle(node, body):
            yield replace(node, options={**node.options, NOT_INLINED: obstacle})
            continue
        own = dict(zip(body.inputs, node.present_inputs, strict=True))
        own.update(zip(body.outputs, node.outputs, strict=True))
        own |= {t: replace(t, index=next(indices)) for t in body.tensors if t not in own}
        for inner in reversed(body.nodes):
            inputs = tuple(tensor and own[tensor] for tensor in inner.inputs)
            outputs = tuple(own[tensor] for tensor in inner.outputs)
            pending.append(replace(inner, index=node.index, inputs=inputs, outputs=outputs))
    raise ModelError(f"the composites open into more than {MAX_NODES} nodes, or hold themselves")


def _obstacle(node: Node, body: Subgraph) -> str | None:
    """Say why a body's nodes cannot take the composite's own operands, if they cannot."""
    outer, inner = (*node.present_inputs, *node.outputs), (*body.inputs, *body.outputs)
    if (len(node.outputs), len(outer)) != (len(body.outputs), len(inner)):
        return "its body has other operands than it has"
    computed = {tensor for inner_node in body.nodes for tensor in inner_node.outputs}
    for position, result in enumerate(body.outputs):
        if result in body.inputs:
            return f"its result {position} is one of its inputs, unchanged"
        if result not in computed:
            return f"its result {position} is a constant"
        if result in body.outputs[:position]:
            return f"its result {position} repeats an earlier one"
    # LiteRT copies bytes across the edge, so the body reads them with its own scales.
    for given, own in zip(outer, inner, strict=True):
        if given.type != own.type:
            return f"{given} is {given.type}, and {own.type} in its body"
        if given.quantization != own.quantization:
            return f"{given} has another scale or zero point in its body"
    return None
