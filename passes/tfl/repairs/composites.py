"""Composites. The plugin takes a few whole, opens the others, and wants a body for each."""

from typing import Any, cast

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Operation, SSAValue

from qcompiler.dialects import tfl
from qcompiler.dialects.tfl.ops import returned, subgraph_named
from qcompiler.passes.tfl.plugin.obstacles import updates_another_axis
from qcompiler.passes.tfl.plugin.selection import CPU_CALL
from qcompiler.passes.tfl.repairs.edit import Edit
from qcompiler.passes.tfl.repairs.faults import node_of, parts_of
from qcompiler.passes.tfl.repairs.repair import WHOLE_SUBGRAPH, Replacement, repair
from qcompiler.tflite.schema import COMPOSITE


@repair(COMPOSITE, "open composites, and repair their parts")
def open_composite(op: Any, b: Edit) -> Replacement:
    """STABLEHLO_COMPOSITE with a part that is refused -> the nodes of its body"""
    if not op.regions or op.options["name"] == CPU_CALL:
        return None
    body = op.regions[0].block
    values: dict[SSAValue, SSAValue] = dict(zip(body.args, op.operands, strict=True))
    for part in list(body.ops)[:-1]:
        copy = part.clone(values)
        copy.properties.pop("names", None)  # They are the body's.
        b.insert(copy)
    return [values[result] for result in returned(body)]


@repair(COMPOSITE, "open a composite with a part that the plugin would get wrong", when="always")
def miscomputed_part(op: Any, b: Edit) -> Replacement:
    """STABLEHLO_COMPOSITE with a misread cache update, or an unread result -> its nodes"""
    is_wrong = (
        updates_another_axis(node_of(part)) or not all(result.uses for result in part.results)
        for part in parts_of(op)
    )
    is_unread = not all(result.uses for result in op.results)
    is_needed = (is_unread or any(is_wrong)) and b.mender.is_plugins(op)
    return open_composite.build(op, b) if is_needed else None


@repair(WHOLE_SUBGRAPH, "give each composite a body of its own", needs_shapes=False)
def own_bodies(subgraph: Any, b: Edit) -> Replacement:
    """Two composites with one body -> each with a copy"""
    if b.mender.settings.runtime != "litert":
        return False
    module, seen, is_changed = b.mender.module, set[str](), False
    subgraphs = [op for op in module.ops if isinstance(op, tfl.SubgraphOp)]
    # The exporter writes an opened composite's region in place of its body.
    opened = {op.callees[0] for op in module.walk() if _is_composite(op) and op.regions}  # type: ignore[attr-defined]
    callers: list[Any] = [op for own in subgraphs if own.symbol not in opened for op in own.walk()]
    for op in callers:
        if not _is_composite(op):
            continue
        if (symbol := op.callees[0]) in seen:
            copy = cast(tfl.SubgraphOp, subgraph_named(op, symbol)).clone()
            while subgraph_named(op, symbol):
                symbol += f"_{len(seen)}"
            copy.properties["sym_name"] = StringAttr(symbol)
            module.body.block.insert_op_after(copy, subgraphs[-1])
            op.decomposition_subgraph_index, is_changed = symbol, True
            callers += [] if op.regions else copy.walk()
        seen.add(symbol)
    return is_changed


def _is_composite(op: Operation) -> bool:
    return isinstance(op, tfl.NodeOp) and op.op == COMPOSITE
