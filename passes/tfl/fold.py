"""Inlines composites, works out every shape again, and folds what is known at compile time.

    %s = tfl.shape(%x) : !tfl.tensor<int32>
becomes
    %s = tfl.shape(%x) <{folded = [#qhpi.data<int32[2] = [1, 8]>]}> : !tfl.tensor<2xint32>

A folded node stays in the graph, since a consumer on the CPU still needs it. Under the litert
runtime, the plugin's verdict is noted first, while the shapes are still the file's.
Dequantized weights are not worked out until they are read, so their `folded` is empty.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ArrayAttr, ModuleOp, UnitAttr
from xdsl.passes import ModulePass

from qcompiler.dialects.constants import Constant, ConstantAttr
from qcompiler.dialects.tfl.view import View, entry_views, model_of
from qcompiler.errors import ModelError
from qcompiler.limits import FOLDED_GROWTH, MAX_FOLDED_BYTES
from qcompiler.passes.lowering.claims import lowering_for
from qcompiler.passes.lowering.framework import Lowering
from qcompiler.passes.settings import configuration
from qcompiler.passes.tfl.arranging import dissolve_partitions
from qcompiler.passes.tfl.inline import close_claimed, inline_composites
from qcompiler.passes.tfl.judge import MISCOMPUTED, OBSTACLES, judge_module
from qcompiler.passes.tfl.shapes import TRUE_SHAPES, for_litert, needs_litert
from qcompiler.passes.tfl.support import is_folded
from qcompiler.qhpi.package import Registry
from qcompiler.tflite.checks import check_shape
from qcompiler.tflite.constants import dequantize_lazily
from qcompiler.tflite.records import DTYPES, Model, Node, Subgraph, Tensor

_MOST_GROWTH_BYTES = 16 << 20
"""By how much a folded result may outgrow four times its inputs."""


@dataclass(frozen=True)
class FoldPass(ModulePass):
    """It works on the subgraphs that are compiled in their own right, and may run again."""

    name = "tfl-fold"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        fold_module(op)


def fold_module(module: ModuleOp) -> list[View]:
    """Return the views of the entries if they still hold, which with composites they may not."""
    settings, registry = configuration(module)
    dissolve_partitions(module)
    views: list[View] = []
    if settings.runtime == "litert" and not settings.is_resized:
        judge_module(module, views := entry_views(module, folded=False))
    if (has_composites := inline_composites(module)) or not views:
        views = entry_views(module, folded=False)
    nodes = [node for view in views for node in view.opened.nodes]
    if TRUE_SHAPES not in module.attributes and needs_litert(nodes, registry):
        _ask_litert(module, views)
    module.attributes[TRUE_SHAPES] = UnitAttr()
    for view in views:
        fold(view.opened, registry)
        _write_folded(view)
        view.write_types()
        close_claimed(view, registry)
    if settings.runtime == "litert" and settings.is_resized:
        judge_module(module, entry_views(module, folded=False))
    return [] if has_composites else views


def _write_folded(view: View) -> None:
    leaves = set(view.opened.nodes)
    for op, node in view.nodes.items():
        if node in leaves:
            op.properties.pop("folded", None)
            if is_folded(node):
                values = (ConstantAttr(Constant(t.values)) for t in node.outputs if not t.packed)
                op.properties["folded"] = ArrayAttr(values)


def forget_results(module: ModuleOp) -> None:
    """Undo what passes have noted on a model, which may have been edited since."""
    dissolve_partitions(module)
    for key in (OBSTACLES, MISCOMPUTED, TRUE_SHAPES):
        module.attributes.pop(key, None)
    for op in module.walk():
        for key in ("folded", "refusal"):
            op.properties.pop(key, None)


def fold(subgraph: Subgraph, registry: Registry) -> None:
    """Fold records in place. Each node reads what was worked out for those before it."""
    budget = _Budget(subgraph)
    for node in subgraph.nodes:
        _fold_node(node, registry, budget)


def _ask_litert(module: ModuleOp, views: list[View]) -> None:
    """It is not told of a resize that has made a custom op's results dynamic, so those stay so."""
    from qcompiler.litert.shapes import refresh_shapes
    from qcompiler.tflite.writer import model_chunks

    model = model_of(module, views)
    dynamic = [tensor for view in views for tensor in view.subgraph.tensors if tensor.is_dynamic]
    with for_litert(list(model_chunks(Model(model.subgraphs, model.signatures)))) as source:
        refresh_shapes(source, model)
    for tensor in dynamic:
        tensor.is_dynamic = True


def _fold_node(node: Node, registry: Registry, budget: "_Budget") -> None:
    """Set the shapes of a node's results if it has a lowering, and their data if it is known."""
    lowering = lowering_for(node, registry)
    if lowering is None:
        return
    shapes = None if any(t.is_dynamic for t in node.present_inputs) else lowering.shapes(node)
    if shapes is not None and len(shapes) != len(node.outputs):
        raise ModelError(f"{node} has {len(node.outputs)} outputs, not {len(shapes)}")
    for tensor in node.outputs:
        tensor.is_dynamic = shapes is None
    if shapes is None:
        return
    for tensor, shape in zip(node.outputs, shapes, strict=True):
        tensor.shape = _checked(node, tensor, tuple(map(int, shape)))
        if len(shape) != len(tensor.shape_signature or ()):
            tensor.shape_signature = None
    budget.charge(node, lowering)
    if lowering.fold and not dequantize_lazily(node) and _is_foldable(node, lowering):
        for tensor, values in zip(node.outputs, lowering.fold(node) or (), strict=False):
            tensor.data = np.asarray(values, DTYPES[tensor.type]).reshape(tensor.shape)
            tensor.data.flags.writeable = False


class _Budget:
    """Bounds what this pass and the rewrites compute from constants: each may outgrow the last."""

    def __init__(self, subgraph: Subgraph) -> None:
        read = {t for node in subgraph.nodes for t in node.present_inputs if t.is_constant}
        stored = {t.packed or t.values.ctypes.data: _bytes([t]) for t in read}
        self._known: set[Tensor] = set()
        self._left = self._limit = MAX_FOLDED_BYTES + FOLDED_GROWTH * sum(stored.values())

    def charge(self, node: Node, lowering: Lowering) -> None:
        inputs = [] if lowering.reads_shapes_only else node.present_inputs
        is_known = all(tensor in self._known or _has_values(tensor) for tensor in inputs)
        if is_known and _grows_modestly(node, inputs):
            self._known.update(node.outputs)
            self._left -= _bytes(node.outputs)
            if self._left < 0:
                raise ModelError(
                    f"{node}: what the model computes from constants alone passes the limit of "
                    f"{self._limit} bytes"
                )


def _has_values(tensor: Tensor) -> bool:
    """Asking for `data` would unpack it."""
    return tensor.is_constant and tensor.type in DTYPES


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
    if not lowering.reads_shapes_only and any(not _has_values(t) or t.is_variable for t in inputs):
        return False
    if not all(tensor.has_finite_scales for tensor in (*inputs, *node.outputs)):
        return False
    constants = (tensor for tensor in inputs if _has_values(tensor))
    return all(t.type in DTYPES for t in node.outputs) and _grows_modestly(node, constants)
