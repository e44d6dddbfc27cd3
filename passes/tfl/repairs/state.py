"""The plugin fails on a model that keeps state. So the app keeps it, and passes it in and out."""

from collections import Counter
from typing import Any

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ArrayAttr, StringAttr
from xdsl.ir import SSAValue

from qcompiler.dialects import tfl
from qcompiler.dialects.constants import Constant, ConstantAttr
from qcompiler.dialects.tfl.ops import subgraph_named
from qcompiler.dialects.tfl.view import subgraph_ops
from qcompiler.passes.lowering.slices import strided_ranges
from qcompiler.passes.tfl.fold import FoldPass
from qcompiler.passes.tfl.plugin.obstacles import slides_window
from qcompiler.passes.tfl.repairs.edit import Edit, made_by, shape_of
from qcompiler.passes.tfl.repairs.faults import node_of
from qcompiler.passes.tfl.repairs.interface import State
from qcompiler.passes.tfl.repairs.repair import WHOLE_SUBGRAPH, Replacement, repair
from qcompiler.passes.tfl.rewriting import add_input, add_output
from qcompiler.qhpi import Array


class Carried:
    """A new input, `state_0`, which starts as real zeros. `leave` adds `state_0_next`."""

    def __init__(self, subgraph: Any, kind: tfl.TensorType, b: Edit, initial: Array | None = None):
        self._subgraph, self._b = subgraph, b
        self._kind = tfl.TensorType.of(kind.element, kind.shape, kind.quantization)
        self._states = b.mender.interfaces[subgraph.symbol].state
        self._name = _free_name(subgraph, b)
        zeros = np.full(
            kind.shape, kind.quantization.zero_points[0] if kind.quantization else 0, kind.dtype
        )
        self._initial = zeros if initial is None else initial
        self._key = (
            "" if np.array_equal(self._initial, zeros) else f"{subgraph.symbol}/{self._name}"
        )
        if self._key:
            attributes: Any = b.mender.module.attributes
            stored = ConstantAttr(Constant(np.frombuffer(self._initial.tobytes(), np.uint8)))
            entry = ArrayAttr([StringAttr(self._key), stored])
            attributes["tfl.metadata"] = ArrayAttr([*attributes.get("tfl.metadata", ()), entry])
        self._position = len(subgraph.inputs)
        self.value = add_input(subgraph, self._kind, self._name)
        self.value.name_hint = self._name

    def leave(self, value: SSAValue) -> None:
        subgraph, b = self._subgraph, self._b.at(self._subgraph.block.last_op)
        self._states.append(State(self._position, len(subgraph.outputs), self._initial, self._key))
        value = b.retyped(value, self._kind)
        is_computed = isinstance(value.owner, tfl.NodeOp) and value not in subgraph.outputs
        add_output(
            subgraph, value if is_computed else b.copied(value, self._kind), f"{self._name}_next"
        )


def _free_name(subgraph: Any, b: Edit) -> str:
    taken = {name for side in ("inputs", "outputs") for _, name in subgraph.tensor_names(side)}
    for op in (op for op in b.mender.module.ops if isinstance(op, tfl.SignatureOp)):
        if op.text("subgraph") == subgraph.symbol:
            taken |= {*op.indices("inputs"), *op.indices("outputs")}
    names = (f"state_{number}" for number in range(len(taken) + 1))
    return next(name for name in names if not taken & {name, f"{name}_next"})


def _key(op: Any) -> tuple[str, str] | None:
    """Return the variable that a handle stands for, or that a node reads or assigns."""
    op = op.resource.owner if isinstance(op, tfl.ReadVariableOp | tfl.AssignVariableOp) else op
    return (op.container, op.shared_name) if isinstance(op, tfl.VarHandleOp) else None


def _initial_values(callees: list[Any]) -> dict[Any, SSAValue] | None:
    """Return None if the initializers do anything but assign constants."""
    nodes = [op for own in callees for op in own.block.ops if isinstance(op, tfl.NodeOp)]
    assigned = {_key(op): op.value for op in nodes if isinstance(op, tfl.AssignVariableOp)}
    is_plain = all(_key(op) for op in nodes)
    return (
        assigned
        if is_plain and all(tfl.values_of(v) is not None for v in assigned.values())
        else None
    )


def movable_variables(subgraph: Any, b: Edit) -> tuple[list[Any], dict[Any, SSAValue]] | None:
    """Return the nodes that handle variables, and their first values, if no others share them."""
    ops: list[Any] = [op for op in subgraph.block.ops if _key(op) or isinstance(op, tfl.CallOnceOp)]
    callees = [subgraph_named(op, op.callees[0]) for op in ops if isinstance(op, tfl.CallOnceOp)]
    if not any(map(_key, ops)) or (initial := _initial_values(callees)) is None:
        return None
    others = (own for own in subgraph_ops(b.mender.module) if own not in (subgraph, *callees))
    handles = [op.result for op in ops if op.op == "VAR_HANDLE"]
    is_shared = {*map(_key, ops)} & {_key(op) for own in others for op in own.walk()} - {None}
    if is_shared or not all(_key(use.operation) for own in handles for use in own.uses):
        return None
    shapes = {key: shape_of(value) for key, value in initial.items()}
    for op in ops:
        if op.op == "READ_VARIABLE" and _key(op) not in shapes:
            return None
        is_sized = op.op == "ASSIGN_VARIABLE" and not op.value.type.data.is_dynamic
        if is_sized and shapes.setdefault(_key(op), shape_of(op.value)) != shape_of(op.value):
            return None
    return ops, initial


@repair(WHOLE_SUBGRAPH, "pass resource variables in and out", when="always", allow="interface")
def variables_as_edges(subgraph: Any, b: Edit) -> Replacement:
    """READ_VARIABLE(v) ... ASSIGN_VARIABLE(v, x) -> a new input ... x as a new output"""
    if not (found := movable_variables(subgraph, b)):
        return False
    ops, initial = found
    writes = Counter(_key(op) for op in ops if op.op == "ASSIGN_VARIABLE")
    current: dict[Any, SSAValue] = {}
    carried: dict[Any, Carried] = {}
    for op in ops:
        key, here = _key(op), b.at(op)
        if op.op == "ASSIGN_VARIABLE":
            current[key] = op.value
        elif op.op == "READ_VARIABLE":
            shape = shape_of(initial.get(key) or current[key])
            kind = tfl.TensorType.of(op.result.type.element, shape, op.result.type.quantization)
            if key not in current and writes[key]:
                carried[key] = Carried(subgraph, kind, b, tfl.values_of(initial[key]))
                current[key] = carried[key].value
            elif key not in current:
                current[key] = here.stored_as(op.result, tfl.values_of(initial[key]))  # type: ignore[arg-type]
            b.mender.replace({op.result: here.retyped(current[key], kind)}, (), here)
    for key, state in carried.items():
        state.leave(current[key])
    for op in reversed(ops):
        b.rewriter.erase(op)
    FoldPass().apply(Context(), b.mender.module)
    return True


@repair("STRIDED_SLICE", "slide a window of state with a plain SLICE", when="always")
def plain_window(op: Any, b: Edit) -> Replacement:
    """STRIDED_SLICE(CONCATENATION(state, x)), on which Qualcomm's compiler fails -> SLICE"""
    join = made_by(op.input, "CONCATENATION")
    if not (join and b.mender.is_plugins(op) and slides_window(node := node_of(op), node_of(join))):
        return None
    return b.sliced(op.input, strided_ranges(node, shape_of(op.input))[0])
