"""What LiteRT makes of a model, even of one with custom ops that only an op package knows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qcompiler.litert.child import LiteRTError
from qcompiler.litert.corrections import Correction
from qcompiler.litert.oracle import run_oracle
from qcompiler.qhpi import Array
from qcompiler.running.inner import InnerTensor
from qcompiler.runtime.manifest import Graph
from qcompiler.tflite.constants import integer_source, real_values
from qcompiler.tflite.reader import ModelSource, read_model
from qcompiler.tflite.records import Node, Subgraph, Tensor
from qcompiler.tflite.writer import write_model


class Reference(NamedTuple):
    tensors: Mapping[int, Array]
    """From the `auto` kernels, by index. The results of nodes that LiteRT lacks are absent."""
    constants: Mapping[int, Array]
    corrections: Mapping[int, Correction]
    default_outputs: Mapping[int, Array] | None
    """From the kernels that LiteRT uses unless told otherwise, if they can run the model."""

    def values(self, index: int) -> Array | None:
        return self.tensors.get(index, self.constants.get(index))


def ask_litert(
    source: ModelSource,
    graph: Graph,
    signature: str | None,
    inputs: Sequence[Array],
    ours: Sequence[InnerTensor],
    substitutes: Mapping[int, Array],
) -> Reference:
    """LiteRT goes on from `substitutes`, and from our results for a custom op that it lacks."""
    model = read_model(source)
    subgraph = model.subgraphs[graph.index]
    for tensor, values in zip(subgraph.inputs, inputs, strict=True):
        tensor.shape = values.shape
    found = {tensor.number: tensor.values for tensor in ours}
    lent: dict[int, Array] = {}
    cut = write_model(model) if _as_weight_only(subgraph, graph) else source
    nodes = subgraph.nodes
    while True:
        given = [*inputs, *lent.values()]
        shapes = {position: values.shape for position, values in enumerate(given)}
        try:
            result = run_oracle(
                cut,
                given,
                kernels="auto",
                all_tensors=True,
                input_shapes=shapes,
                signature=signature,
                substitutes=substitutes,
            )
            break
        except LiteRTError as error:
            lacking = [n for n in nodes if n.is_custom and n.op == error.lacking_op]
            if not lacking:
                raise
        lacking = _with_fused_readers(lacking, nodes, found)
        results = ((t.index, found[t.index]) for node in lacking for t in node.outputs)
        # Nothing reads a part that was never computed.
        lent |= {index: np.ma.getdata(values) for index, values in results if values is not None}
        nodes = [node for node in nodes if node not in lacking]
        edges = [*subgraph.inputs, *(subgraph.tensors[index] for index in lent)]
        model.subgraphs[graph.index] = replace(subgraph, inputs=edges, nodes=nodes)
        cut = write_model(model)
    tensors = result.tensors | dict(zip(graph.outputs, result.outputs, strict=True))
    tensors = {index: values for index, values in tensors.items() if index not in lent}
    constants = {t.index: t.data for t in subgraph.tensors if t.data is not None}
    reference = Reference(tensors, constants, result.corrections, {})
    if all(values.dtype.kind == "f" for values in tensors.values()) and not any(
        tensor.quantization for tensor in subgraph.tensors
    ):
        return reference  # These were the default kernels.
    try:
        default = run_oracle(
            cut,
            given,
            kernels="default",
            input_shapes=shapes,
            signature=signature,
            substitutes={
                i: v for i, v in substitutes.items() if not np.array_equal(v, tensors.get(i, v))
            },
        )
    except LiteRTError:
        return reference._replace(default_outputs=None)
    outputs = dict(zip(graph.outputs, default.outputs, strict=True))
    return reference._replace(default_outputs=outputs)


def _as_weight_only(subgraph: Subgraph, graph: Graph) -> bool:
    """Give the NPU's dynamic-range products real weights, and tell whether there were any.

    LiteRT would round their activations to 8 bits, which the NPU does not do.
    """
    count = len(subgraph.tensors)
    for node in subgraph.nodes:
        is_product = graph.nodes[node.index].macs and graph.nodes[node.index].partition is not None
        weights = node.optional_input(1) if is_product else None
        if weights and node.output.type == "FLOAT32" and integer_source(weights):
            real = Tensor(len(subgraph.tensors), "", "FLOAT32", weights.shape)
            real.data = real_values(weights)
            subgraph.tensors.append(real)
            node.inputs = (node.inputs[0], real, *node.inputs[2:])
    return len(subgraph.tensors) > count


def _with_fused_readers(
    lacking: list[Node], nodes: Sequence[Node], found: Mapping[int, Array | None]
) -> list[Node]:
    """LiteRT cannot go on from a result that was fused away, so it does without its readers too."""
    cut: list[Node] = []
    fused: set[int] = set()
    for node in nodes:
        if node in lacking or any(tensor.index in fused for tensor in node.present_inputs):
            cut.append(node)
            fused |= {tensor.index for tensor in node.outputs if found[tensor.index] is None}
    return cut
