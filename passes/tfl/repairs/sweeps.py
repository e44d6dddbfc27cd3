"""Takes repairs through a module: which kinds come first, and until none matches."""

from collections.abc import Sequence
from typing import cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.pattern_rewriter import PatternRewriter

from qcompiler.dialects import tfl
from qcompiler.dialects.tfl.view import entry_ops, subgraph_ops
from qcompiler.errors import ModelError
from qcompiler.passes.tfl.fold import forget_results
from qcompiler.passes.tfl.repairs.edit import Edit
from qcompiler.passes.tfl.repairs.mender import Applied, Mender
from qcompiler.passes.tfl.repairs.repair import WHOLE_SUBGRAPH, Repair
from qcompiler.tflite.schema import COMPOSITE

_MOST_SWEEPS = 32


class SpoiltError(ModelError):
    """A repair of a whole subgraph has failed, and may have left it half edited."""


def mend(mender: Mender, repairs: Sequence[Repair]) -> None:
    module = mender.module
    used = _reached(module)
    for subgraph in _judged(mender):
        if subgraph not in used or subgraph in _reached(module):  # Else its loop was unrolled.
            _mend_subgraph(mender, subgraph, repairs)
    if mender.applied:
        for subgraph in used - _reached(module):
            module.body.block.erase_op(subgraph)
        for op in [op for own in subgraph_ops(module) for op in own.block.ops]:
            if not isinstance(op, tfl.NodeOp):
                mender.erase_if_dead(op)
    forget_results(module)


def _mend_subgraph(mender: Mender, subgraph: tfl.SubgraphOp, repairs: Sequence[Repair]) -> None:
    """What keeps the results is tried before what rounds them."""
    whole = [own for own in repairs if WHOLE_SUBGRAPH in own.ops]
    early = [own for own in whole if own.when in ("first", "always")]
    always, needed, tidy, faster = (
        [own for own in repairs if own.when == when and own not in whole]
        for when in ("always", "refused", "tidy", "faster")
    )
    exact = [own for own in needed if "rounding" not in own.allowances]
    _visit_whole(mender, subgraph, early)
    _sweep(mender, subgraph, always)
    _sweep(mender, subgraph, exact)
    _sweep(mender, subgraph, needed if needed != exact else [])
    if mender.applied:
        _sweep(mender, subgraph, always + (needed + tidy if mender.has_shaped(subgraph) else []))
    _sweep(mender, subgraph, faster)
    _visit_whole(mender, subgraph, [own for own in whole if own not in early])


def _sweep(mender: Mender, subgraph: tfl.SubgraphOp, repairs: Sequence[Repair]) -> None:
    """Most nodes are taken as they are, and no other repair names their op."""
    unasked = [own for own in repairs if own.when != "refused"]
    named = {name for own in unasked for name in own.ops or ["any"]}

    def may_match(op: Operation) -> bool:
        if not isinstance(op, tfl.NodeOp) or not op.parent:
            return False
        return bool(named & {op.op, "any"} or (len(unasked) < len(repairs) and mender.faults(op)))

    for _ in range(_MOST_SWEEPS if repairs else 0):
        nodes = filter(may_match, list(subgraph.block.ops))
        if not sum(mender.visit(op, repairs, PatternRewriter(op)) for op in nodes):
            return


def _visit_whole(mender: Mender, subgraph: tfl.SubgraphOp, repairs: Sequence[Repair]) -> None:
    for own in repairs:
        entry, end = Applied(own, subgraph.symbol), cast(Operation, subgraph.block.last_op)
        if entry in mender.left_out or (own.needs_shapes and subgraph not in mender.entries):
            continue
        try:
            is_changed = own.build(subgraph, Edit(mender, PatternRewriter(end), end))
        except Exception as error:
            mender.note_error(entry, error)
            raise SpoiltError(mender.errors[entry]) from error
        if is_changed:
            mender.applied.append(entry)
            mender.makers |= dict.fromkeys(mender.added, entry)
        for new in reversed(mender.added):
            mender.erase_if_dead(new)
        mender.added.clear()


def _judged(mender: Mender) -> list[tfl.SubgraphOp]:
    """The bodies of composites are repaired where they are opened."""
    ops = (op for op in mender.module.walk() if isinstance(op, tfl.op_class(COMPOSITE)))
    bodies = {op.callees[0] for op in ops}
    subgraphs = subgraph_ops(mender.module)
    return [op for op in subgraphs if op in mender.entries or op.symbol not in bodies]


def _reached(module: ModuleOp) -> set[tfl.SubgraphOp]:
    by_symbol = {op.symbol: op for op in subgraph_ops(module)}
    reached = entry_ops(module)
    for subgraph in reached:
        nodes = (op for op in subgraph.walk() if isinstance(op, tfl.NodeOp))
        reached += {by_symbol[symbol] for op in nodes for symbol in op.callees} - {*reached}
    return {*reached}
