"""Moves a subgraph's nodes into partitions, and out of them again."""

from collections.abc import Sequence
from typing import cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, Region

from qcompiler.dialects import tfl
from qcompiler.dialects.tfl.ops import definition, flat_ops
from qcompiler.dialects.tfl.view import entry_ops, source_order


def dissolve_partitions(module: ModuleOp) -> None:
    for subgraph in entry_ops(module):
        regions = [op for op in subgraph.block.ops if isinstance(op, tfl.PartitionOp)]
        if regions:
            nodes = source_order(subgraph.block)
            for result in (result for op in regions for result in op.results):
                result.replace_all_uses_with(definition(result))
            arrange(subgraph.block, [(False, nodes)])
            for op in regions:
                subgraph.block.erase_op(op)


def arrange(block: Block, groups: Sequence[tuple[bool, Sequence[tfl.NodeOp]]]) -> None:
    """Lay the groups out in order, each after its constants, and as a partition if it says so."""
    ops, end = list(flat_ops(block)), block.last_op
    assert end
    waiting: dict[object, Operation] = {op: op for op in ops if not isinstance(op, tfl.NodeOp)}
    for op in (*ops, end):
        cast(Block, op.parent).detach_op(op)
    for is_partition, nodes in groups:
        for node in nodes:
            owners = (value.owner for value in node.operands)
            block.add_ops([waiting.pop(owner) for owner in owners if owner in waiting])
            if not is_partition:
                block.add_op(node)
        if is_partition:
            block.add_op(_partition_of(nodes))
    block.add_ops([*waiting.values(), end])


def _partition_of(nodes: Sequence[tfl.NodeOp]) -> tfl.PartitionOp:
    members = set(nodes)
    made = (value for node in nodes for value in node.results)
    leaving = [value for value in made if any(use.operation not in members for use in value.uses)]
    op = tfl.PartitionOp(result_types=[value.type for value in leaving])
    for inner, outer in zip(leaving, op.results, strict=True):
        inner.replace_uses_with_if(outer, lambda use: use.operation not in members)
        outer.name_hint = inner.name_hint
    op.add_region(Region(Block([*nodes, tfl.ReturnOp(operands=leaving)])))
    return op
