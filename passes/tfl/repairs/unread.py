"""Results that nothing reads, which the plugin makes outputs of its compiled graph."""

from typing import Any

from qcompiler.passes.tfl.repairs.edit import Edit, integers, shape_of
from qcompiler.passes.tfl.repairs.repair import Replacement, repair


def _has_unread(op: Any, b: Edit) -> bool:
    return len({bool(result.uses) for result in op.results}) > 1 and b.mender.is_plugins(op)


@repair("", "remove nodes whose results nothing reads", when="always", needs_shapes=False)
def unread_node(op: Any, b: Edit) -> Replacement:
    """An op that the plugin takes, and that nothing reads -> nothing"""
    return {} if b.mender.is_dead(op) and b.mender.is_plugins(op) else None


@repair("TOPK_V2", "read both results, so that the compiled graph gains no output", when="always")
def read_both(op: Any, b: Edit) -> Replacement:
    """The indices of TOPK_V2(x) alone -> SELECT_V2(LESS(values, values), indices, indices)"""
    if not _has_unread(op, b):
        return None
    at, results = bool(op.results[1].uses), b.like(op, *op.inputs)
    never, kept = b.less(results[1 - at], results[1 - at]), results[at]
    return {op.results[at]: b.select_v2(never, kept, kept, result=kept.type)}


@repair("SPLIT SPLIT_V UNPACK", "slice out only the parts that are read", when="always")
def slice_what_is_read(op: Any, b: Edit) -> Replacement:
    """SPLIT(x), with a part that nothing reads -> SLICE(x) for each other part"""
    axes = [op.axis] if op.op == "UNPACK" else integers(op.axis)
    if not axes or not _has_unread(op, b):
        return None
    axis, start, parts = axes[0] % len(shape_of(op.input)), 0, {}
    for result in op.results:
        kept = range(start, start := start + (1 if op.op == "UNPACK" else shape_of(result)[axis]))
        if result.uses:
            parts[result] = b.along(op.input, axis, kept)
    return parts
