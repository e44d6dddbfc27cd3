"""Inlines composites, works out every shape again, and folds what is known at compile time.

    %s = tfl.op 0 "SHAPE" (%x) : !tfl.tensor<int32>
becomes
    %s = tfl.op 0 "SHAPE" (%x) {folded = [dense [1, 8]]} : !tfl.tensor<2xint32>

A folded node stays in the graph, since a consumer on the CPU still needs it.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from qcompiler.errors import ModelError
from qcompiler.limits import FOLDED_GROWTH, MAX_FOLDED_BYTES
from qcompiler.passes.lowering.claims import lowering_for
from qcompiler.passes.lowering.framework import Lowering
from qcompiler.passes.settings import configuration
from qcompiler.passes.tfl.inline import inlined_nodes
from qcompiler.qhpi.package import Registry
from qcompiler.tflite.checks import check_shape
from qcompiler.tflite.records import DTYPES, Node, Subgraph, Tensor
from qcompiler.tflite.tfl import read_subgraph, subgraph_op, subgraph_ops

_MOST_GROWTH_BYTES = 16 << 20
"""By how much a folded result may outgrow four times its inputs."""


@dataclass(frozen=True)
class FoldPass(ModulePass):
    """Only the subgraphs that are compiled in their own right remain."""

    name = "tfl-fold"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        _, registry = configuration(op)
        subgraphs = {old: read_subgraph(old) for old in subgraph_ops(op)}
        bodies = {subgraph.index: subgraph for subgraph in subgraphs.values()}
        for old, subgraph in subgraphs.items():
            if old.field("is_entry"):
                inlined = replace(subgraph, nodes=list(inlined_nodes(subgraph, bodies)))
                fold(inlined, registry)
                Rewriter.replace_op(old, subgraph_op(inlined, is_entry=True))
            else:
                Rewriter.erase_op(old)


def fold(subgraph: Subgraph, registry: Registry) -> None:
    """Set the shape of every result that has a lowering, and the data of those that are known."""
    budget = _Budget(subgraph)
    for node in subgraph.nodes:
        lowering = lowering_for(node, registry)
        if lowering is None:
            continue
        inputs = node.present_inputs
        shapes = None if any(t.is_dynamic for t in inputs) else lowering.shapes(node)
        if shapes is not None and len(shapes) != len(node.outputs):
            raise ModelError(f"{node} has {len(node.outputs)} outputs, not {len(shapes)}")
        for position, tensor in enumerate(node.outputs):
            tensor.is_dynamic = shapes is None
            if shapes is not None:
                tensor.shape = _checked(node, tensor, tuple(map(int, shapes[position])))
        if shapes is not None:
            budget.charge(node, lowering)
        if shapes is not None and lowering.fold and _is_foldable(node, lowering):
            for tensor, values in zip(node.outputs, lowering.fold(node) or (), strict=False):
                tensor.data = np.asarray(values, DTYPES[tensor.type]).reshape(tensor.shape)
                tensor.data.flags.writeable = False


class _Budget:
    """Bounds what this pass and the rewrites compute from constants: each may outgrow the last."""

    def __init__(self, subgraph: Subgraph) -> None:
        read = (tensor.data for node in subgraph.nodes for tensor in node.present_inputs)
        stored = {data.ctypes.data: data.nbytes for data in read if data is not None}
        self._known: set[Tensor] = set()
        self._left = self._limit = MAX_FOLDED_BYTES + FOLDED_GROWTH * sum(stored.values())

    def charge(self, node: Node, lowering: Lowering) -> None:
        inputs = [] if lowering.reads_shapes_only else node.present_inputs
        is_known = all(tensor in self._known or tensor.data is not None for tensor in inputs)
        if is_known and _grows_modestly(node, inputs):
            self._known.update(node.outputs)
            self._left -= _bytes(node.outputs)
            if self._left < 0:
                raise ModelError(
                    f"{node}: what the model computes from constants alone passes the limit of "
                    f"{self._limit} bytes"
                )


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(math.prod(t.shape) * DTYPES[t.type].itemsize for t in tensors if t.type in DTYPES)


def _grows_modestly(node: Node, known_inputs: Iterable[Tensor]) -> bool:
    return _bytes(node.outputs) <= 4 * _bytes(known_inputs) + _MOST_GROWTH_BYTES


def _checked(node: Node, tensor: Tensor, shape: tuple[int, ...]) -> tuple[int, ...]:
    if shape != tensor.shape:
        try:
            check_shape(shape, tensor.type)
        except ModelError as error:
            raise ModelError(f"{node}, {tensor}: {error}") from None
    return shape


def _is_foldable(node: Node, lowering: Lowering) -> bool:
    inputs = node.present_inputs
    if not lowering.reads_shapes_only and any(t.data is None or t.is_variable for t in inputs):
        return False
    if not all(tensor.has_finite_scales for tensor in (*inputs, *node.outputs)):
        return False
    constants = (tensor for tensor in inputs if tensor.data is not None)
    return all(t.type in DTYPES for t in node.outputs) and _grows_modestly(node, constants)
