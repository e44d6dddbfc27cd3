"""Tries the repairs on what a compile has refused, so that a remedy names only one that works."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter

from qcompiler.dialects import tfl
from qcompiler.dialects.tfl.view import View, positions_of
from qcompiler.passes.tfl.judge import MISCOMPUTED, note_obstacles, obstacles_of
from qcompiler.passes.tfl.plugin.rules import RULES
from qcompiler.passes.tfl.repairs.edit import Edit, element_of, shape_of
from qcompiler.passes.tfl.repairs.hints import with_hint
from qcompiler.passes.tfl.repairs.loops import harmless_branches, known_calls
from qcompiler.passes.tfl.repairs.mender import Mender
from qcompiler.passes.tfl.repairs.recurrent import can_unroll, is_float
from qcompiler.passes.tfl.repairs.repair import (
    ALLOWANCES,
    BOTH,
    NEEDS,
    WHOLE_SUBGRAPH,
    chosen_repairs,
)
from qcompiler.passes.tfl.repairs.state import movable_variables
from qcompiler.runtime.manifest import Obstacle

_PLUGINS_RULES = {rule.name for rule in RULES}
_OF_WEIGHTS = ("dynamic-range", "int4-per-channel", "per-channel-dequantize", "blockwise-scales")
_ALWAYS_REPAIRED = {"tensor-names", "shared-composite-body", "signature-mismatch"}
_ALWAYS_REPAIRED |= {"sliding-window", "broadcast-select"}
_MOST_RESHAPED = 5


def name_repairs(module: ModuleOp, views: Sequence[View]) -> None:
    """Amend the remedies of refusals and obstacles. Nothing else in the module changes."""
    obstacles = obstacles_of(module)
    ops: dict[tuple[int, int | None], tfl.NodeOp] = {
        (view.subgraph.index, at): op for view in views for at, op in enumerate(view.ops)
    }
    fatal = {(obstacle.subgraph, obstacle.node) for obstacle in obstacles}
    waiting = [op for place, op in ops.items() if place in fatal or _is_refused(op)]
    mender, allowances = Mender(module), dict[Any, str | None]()
    for allow in (None, *ALLOWANCES):
        left = [op for op in waiting if op not in allowances]
        allowances = dict.fromkeys(_repaired(mender, left, allow), allow) | allowances
    allowances |= _with_state_or_loops(mender, views)
    starts = (op for op in allowances if op.op == "CALL_ONCE")
    initializers = {positions_of(module)[op.callees[0]] for op in starts}
    stateful = [op for op in ops.values() if any(map(_is_variable, op.operands))]
    for op in waiting:
        if op in allowances and op.refusal and _is_refused(op):
            op.refusal = op.refusal | {"remedy": with_hint(op.refusal["remedy"], allowances[op])}

    def hinted(obstacle: Obstacle) -> Obstacle:
        op = ops.get((obstacle.subgraph, obstacle.node))
        is_folded = obstacle.rule == "constant-partition" and op and "folded" in op.properties
        if obstacle.rule in _ALWAYS_REPAIRED or is_folded:
            return replace(obstacle, remedy=with_hint(obstacle.remedy, None))
        if obstacle.rule == "variable-tensor" and stateful and {*stateful} <= allowances.keys():
            allow = max((allowances[own] for own in stateful), key=NEEDS.index)
            return replace(obstacle, remedy=with_hint(obstacle.remedy, allow))
        if obstacle.subgraph in initializers:
            return replace(obstacle, remedy=with_hint(obstacle.remedy, "interface"))
        if op in allowances:
            return replace(obstacle, remedy=with_hint(obstacle.remedy, allowances[op]))
        return obstacle

    def mended(wrong: Obstacle) -> Obstacle:
        op = ops.get((wrong.subgraph, wrong.node))
        is_repaired = op and mender.has_shapes(op)
        return replace(wrong, remedy=with_hint(wrong.remedy, None)) if is_repaired else wrong

    note_obstacles(module, [*map(hinted, obstacles)])
    note_obstacles(module, [*map(mended, obstacles_of(module, MISCOMPUTED))], MISCOMPUTED)


def _with_state_or_loops(mender: Mender, views: Sequence[View]) -> dict[Any, str | None]:
    """Their repairs cannot be undone, so these are only asked whether they would apply."""
    found: dict[Any, str | None] = {}
    for view in (view for view in views if view.ops):
        b = Edit(mender, PatternRewriter(view.ops[0]), view.ops[0])
        variables, _ = movable_variables(view.op, b) or ([], {})
        layers = (op for op in view.ops if can_unroll(op, b))
        found |= dict.fromkeys(variables, "interface")
        found |= {op: "interface" if is_float(op) else BOTH for op in layers}
        calls = (op for op in view.ops if op.op in ("WHILE", "IF"))
        found |= {
            op: None for op in calls if known_calls(op, b) is not None or harmless_branches(op, b)
        }
    return found


def _is_variable(value: SSAValue) -> bool:
    return isinstance(value.type, tfl.TensorType) and value.type.data.is_variable


def _is_refused(op: tfl.NodeOp) -> bool:
    """The user's own choices, such as skip_ops, want no repair."""
    found = op.refusal
    return bool(found and found.get("is_real", True) and found["rule"] not in ("skipped", "placed"))


def _form(mender: Mender, op: tfl.NodeOp) -> Hashable:
    """Layers that are refused for the form of their weights fare alike, so one is tried."""
    faults = tuple(mender.faults(op))
    if op.regions or not faults or faults[0].rule not in _OF_WEIGHTS:
        return op
    inputs = [(element_of(own), type(own.owner) is tfl.ConstantOp) for own in op.inputs if own]
    return op.op, faults, *inputs, *op.options.values()


def _repaired(mender: Mender, ops: Sequence[tfl.NodeOp], allow: str | None) -> set[Any]:
    """Return the ops that a repair replaces, or leaves with nothing to do."""
    repairs = chosen_repairs([allow] if allow else [])
    repairs = [own for own in repairs if own.when == "refused" and WHOLE_SUBGRAPH not in own.ops]
    gone: set[Any] = set()
    read: set[SSAValue] = set()
    tried: dict[Hashable, bool] = {}
    for op in ops:
        if (form := _form(mender, op)) in tried:
            read.update(op.operands)
        elif not mender.faults(op):  # If the plugin refused it, that was for its stored shapes.
            is_stale = mender.settings.runtime == "litert" and mender.has_shapes(op)
            tried[form] = is_stale and (op.refusal or {}).get("rule") in _PLUGINS_RULES
        else:
            attempts = (mender.try_on(op, own, repairs, PatternRewriter(op)) for own in repairs)
            if pending := next(filter(None, attempts), None):
                gone.update(value.owner for value in pending.values)
                read.update(pending.values.values(), *(new.operands for new in mender.added))
                mender.undo(pending)
            is_merged = op.op == "RESHAPE" and mender.faults(op)[0].rule == "max-rank"
            is_merged = is_merged and not shape_of(op.result)[_MOST_RESHAPED:]
            tried[form] = bool(pending) or (is_merged and op.operands[0].owner in gone)
        gone.update([op] * tried[form])
    for op in reversed(ops):
        readers = {use.operation for result in op.results for use in result.uses}
        if readers and readers <= gone and read.isdisjoint(op.results):
            gone.add(op)
    return gone
