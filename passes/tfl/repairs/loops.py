"""Loops and branches as straight lines of nodes, which the NPU can take."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from xdsl.context import Context
from xdsl.ir import SSAValue
from xdsl.traits import get_effects

from qcompiler.dialects import tfl
from qcompiler.dialects.tfl.ops import subgraph_named
from qcompiler.dialects.tfl.view import View, positions_of
from qcompiler.errors import ModelError
from qcompiler.passes.lowering.claims import lowering_for
from qcompiler.passes.tfl.fold import FoldPass, fold
from qcompiler.passes.tfl.repairs.edit import Edit, is_alike, shape_of
from qcompiler.passes.tfl.repairs.faults import tensor_of
from qcompiler.passes.tfl.repairs.repair import WHOLE_SUBGRAPH, Replacement, repair
from qcompiler.tflite.records import Tensor

_MOST_NODES = 8192
"""That one loop may unroll into."""
_MAY_FAIL = [
    "GATHER",
    "GATHER_ND",
    "EMBEDDING_LOOKUP",
    "SCATTER_ND",
    "DIV",
    "FLOOR_DIV",
    "FLOOR_MOD",
    "POW",
    "RSQRT",
    "SQRT",
    "LOG",
]
"""LiteRT refuses some operands of these, which may be just what a condition rules out."""


def _called(op: Any, symbol: str, arguments: Sequence[Tensor], b: Edit) -> View | None:
    """Work out the shapes in one call, and the values that can be known. None if a shape cannot."""
    callee: Any = subgraph_named(op, symbol)
    view = View(callee, positions_of(b.mender.module), folded=False)
    if len(view.subgraph.inputs) != len(arguments):  # An interpreter hides those that none reads.
        return None
    for tensor, given in zip(view.subgraph.inputs, arguments, strict=True):
        tensor.shape, tensor.data, tensor.is_dynamic = given.shape, given.data, given.is_dynamic
    stored = {tensor: tensor.shape for tensor in view.subgraph.tensors}
    stored |= zip(view.subgraph.inputs, map(shape_of, callee.inputs), strict=True)
    try:
        fold(view.subgraph, b.mender.registry)
    except ModelError:  # LiteRT would fail in that call too.
        return None
    for node in view.subgraph.nodes:
        is_as_stored = all(tensor.shape == stored[tensor] for tensor in node.present_inputs)
        is_sized = is_as_stored or lowering_for(node, b.mender.registry)
        if not is_sized or any(tensor.is_dynamic for tensor in node.outputs):
            return None
    return view


def _arguments(op: Any) -> list[Tensor]:
    return [replace(tensor_of(own), data=tfl.values_of(own), packed=None) for own in op.inputs]


def _condition(tensors: Sequence[Tensor]) -> bool | None:
    """Return the first tensor's one value, if it is known."""
    data = tensors[0].data if tensors else None
    return bool(data.item()) if data is not None and data.size == 1 else None


def known_calls(op: Any, b: Edit) -> list[View] | None:
    """Return the calls that a WHILE or an IF makes, without those of a condition."""
    values = _arguments(op)
    if op.op == "IF":
        if (is_true := _condition(values)) is None:
            return None
        branch = op.then_subgraph_index if is_true else op.else_subgraph_index
        call = _called(op, branch, values[1:], b)
        return [call] if call else None
    calls: list[View] = []
    while test := _called(op, op.cond_subgraph_index, values, b):
        if (goes_on := _condition(test.subgraph.outputs)) is None:
            return None
        if not goes_on:
            return calls
        call = _called(op, op.body_subgraph_index, values, b)
        if not call or (len(calls) + 1) * max(len(call.ops), 1) > _MOST_NODES:
            return None
        calls.append(call)
        values = call.subgraph.outputs
    return None


def _inlined(
    call: View, arguments: Sequence[SSAValue], shared: dict[Any, SSAValue], b: Edit
) -> list[SSAValue]:
    """`shared` has the copies of the callee's weights, which all calls read."""
    values = {**shared, **dict(zip(call.op.inputs, arguments, strict=True))}
    op: Any
    for op in list(call.op.block.ops)[:-1]:
        if not isinstance(op, tfl.NodeOp):
            if op.results[0] not in shared:
                b.insert(copy := op.clone(values)).properties.pop("names", None)
                shared[op.results[0]] = copy.results[0]
            continue
        tensors = [replace(t, shape_signature=None) for t in call.nodes[op].outputs]
        types = [*map(tfl.TensorType.of_tensor, tensors)]
        if tensors and all(t.is_constant and not t.packed for t in tensors):
            results = [b.constant(t.values, t.type, t.quantization) for t in tensors]
        else:
            operands = [values[value] for value in op.operands]
            if op.op == "CONCATENATION":  # A list of tensors grows by joins with empty slices.
                operands = [own for own in operands if 0 not in shape_of(own)] or operands
            is_idle = op.op in ("CONCATENATION", "CAST") and len(operands) == 1
            if is_idle and is_alike(tfl.type_of(operands[0]), types[0]):
                results = operands
            else:
                properties = {key: own for key, own in op.properties.items() if key != "names"}
                copy = op.create(operands=operands, result_types=types, properties=properties)
                results = list(b.insert(copy).results)
        values.update(zip(op.results, results, strict=True))
    return [values[value] for value in call.op.outputs]


def _substitute(op: Any, values: Sequence[SSAValue], first: int, b: Edit) -> None:
    """Replace a call by the ops that were added from `first` on."""
    mender, pairs = b.mender, zip(op.results, values, strict=True)
    mender.replace({old: new for old, new in pairs if old.uses}, mender.added[first:], b)
    if op.parent:
        b.rewriter.erase(op)
    FoldPass().apply(Context(), mender.module)  # What follows may have a shape only now.


def _control_flow(subgraph: Any, b: Edit) -> Iterator[Any]:
    """Yield each WHILE and IF once, also those that come out of another."""
    seen: set[object] = set()
    while len(b.mender.added) < 4 * _MOST_NODES:
        ops = (op for op in subgraph.block.ops if isinstance(op, tfl.WhileOp | tfl.IfOp))
        if not (op := next((op for op in ops if op not in seen), None)):
            return
        seen.add(op)
        yield op


@repair(WHOLE_SUBGRAPH, "unroll loops whose count is fixed", when="first")
def unroll_loops(subgraph: Any, b: Edit) -> Replacement:
    """WHILE(i < 3) -> its body three times; IF(constant) -> that branch"""
    is_changed = False
    for op in _control_flow(subgraph, b):
        if (calls := known_calls(op, b)) is not None:
            here, first, shared = b.at(op), len(b.mender.added), dict[Any, SSAValue]()
            values = op.operands[op.op == "IF" :]
            for call in calls:
                values = _inlined(call, values, shared, here)
            _substitute(op, values, first, here)
            is_changed = True
    return is_changed


def harmless_branches(op: Any, b: Edit) -> list[View] | None:
    """Return the calls of an IF's two branches, if either may run whatever its condition is."""
    if op.op != "IF" or get_effects(op) is None:
        return None
    branches = [_called(op, symbol, _arguments(op)[1:], b) for symbol in op.callees]
    if not all(branches):
        return None
    first, second = (
        [(t.type, t.shape, t.quantization) for t in own.subgraph.outputs] for own in branches if own
    )
    nodes = (node for own in branches if own for node in own.subgraph.nodes)
    is_guarded = any(node.op in _MAY_FAIL or node.called_subgraphs for node in nodes)
    return None if first != second or is_guarded else [*filter(None, branches)]


@repair(WHOLE_SUBGRAPH, "run both branches of an IF, and select", when="first")
def both_branches(subgraph: Any, b: Edit) -> Replacement:
    """IF(condition, x) -> SELECT_V2(condition, one branch of x, the other)"""
    is_changed = False
    for op in _control_flow(subgraph, b):
        if calls := harmless_branches(op, b):
            here, first = b.at(op), len(b.mender.added)
            results = [_inlined(call, op.operands[1:], {}, here) for call in calls]
            condition = here.reshaped(op.operands[0], ())
            pairs = zip(*results, strict=True)
            _substitute(
                op, [here.select_v2(condition, x, y, result=x.type) for x, y in pairs], first, here
            )
            is_changed = True
    return is_changed
