"""The plugin folds nothing. So what is known before the model runs goes into the file."""

import math
from typing import Any

from xdsl.ir import SSAValue

from qcompiler.dialects import tfl
from qcompiler.passes.lowering.claims import lowering_for
from qcompiler.passes.tfl.fold import fold
from qcompiler.passes.tfl.repairs.edit import Edit
from qcompiler.passes.tfl.repairs.faults import node_of
from qcompiler.passes.tfl.repairs.repair import Replacement, repair
from qcompiler.tflite.records import Subgraph

_SMALL_ELEMENTS = 1 << 12


def _size(value: SSAValue) -> int:
    return math.prod(tfl.type_of(value).shape)


def constants_for(op: tfl.NodeOp, b: Edit) -> list[SSAValue] | None:
    """Return a constant for each result, if all can be worked out."""
    known = [tfl.values_of(result) for result in op.results]
    if not op.regions and any(values is None for values in known):
        if not all(tfl.values_of(value) is not None for value in filter(None, op.inputs)):
            return None
        node = node_of(op, folded=True)
        fold(Subgraph(0, "", [], [node], [], []), b.mender.registry)
        known = [tensor.data for tensor in node.outputs]
    if not known or any(values is None for values in known):
        return None
    return [*map(b.stored_as, op.results, known)]  # type: ignore[arg-type]


@repair("DENSIFY", "store sparse weights densely", needs_shapes=False)
def dense_weights(op: Any, b: Edit) -> Replacement:
    """DENSIFY(sparse constant) -> constant"""
    return constants_for(op, b)


@repair("", "fold what is known before the model runs")
def fold_node(op: Any, b: Edit) -> Replacement:
    """SHAPE(x), or any op on constants -> constant"""
    is_weights = op.op == "DEQUANTIZE" and _size(op.result) > _SMALL_ELEMENTS
    return None if is_weights else constants_for(op, b)


@repair("", "fold the parameters that are known before the model runs")
def fold_operands(op: Any, b: Edit) -> Replacement:
    """PAD(x, PACK(constants)) -> PAD(x, constant)"""
    operands = op.inputs
    for at, value in enumerate(operands):
        is_computed = value is not None and isinstance(value.owner, tfl.NodeOp)
        if is_computed and _size(value) <= _SMALL_ELEMENTS and tfl.values_of(value) is not None:
            operands[at] = b.stored_as(value, tfl.values_of(value))  # type: ignore[arg-type]
    is_plain = not (isinstance(op, tfl.OpaqueOp) or op.callees or op.intermediates)
    return b.like(op, *operands) if is_plain and operands != op.inputs else None


@repair("", "fold what is known before the model runs", when="tidy")
def fold_rest(op: Any, b: Edit) -> Replacement:
    """Any op on constants -> constant, unless the file would grow"""
    inputs = [*filter(None, op.inputs)]
    if op.op == "DEQUANTIZE" or not all(isinstance(v.owner, tfl.ConstantOp) for v in inputs):
        return None
    freed = sum(_size(value) for value in inputs if value.has_one_use())
    is_small = sum(map(_size, op.results)) <= freed + _SMALL_ELEMENTS
    return (
        constants_for(op, b) if is_small and lowering_for(node_of(op), b.mender.registry) else None
    )


@repair("", "remove nodes whose results nothing reads", needs_shapes=False)
def unused_node(op: Any, b: Edit) -> Replacement:
    """An op that nothing reads -> nothing"""
    return {} if b.mender.is_dead(op) else None
