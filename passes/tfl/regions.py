"""Writes where each node runs: the NPU's nodes go into regions, and the CPU's say why they do not.

%y = tfl.partition : !tfl.tensor<...> {
  %0 = tfl.conv_2d(%x, %w, %b)
  tfl.return(%0)
}
%z = tfl.where(%y) <{refusal = {rule = "op-list", ...}}>
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import ValidationError, convert, structs
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from qcompiler.dialects import tfl
from qcompiler.dialects.locations import locate
from qcompiler.dialects.tfl.view import View, entry_ops, entry_views
from qcompiler.errors import ModelError, OptionError
from qcompiler.passes.settings import configuration
from qcompiler.passes.tfl.arranging import arrange, dissolve_partitions
from qcompiler.passes.tfl.judge import MISCOMPUTED, OBSTACLES
from qcompiler.passes.tfl.partition import Verdicts, partition
from qcompiler.runtime.manifest import Refusal

_PLACED = Refusal(
    "placed",
    "The node must be in a partition.",
    "a pass put it outside",
    "Run that pass before tfl-partition, or have it put the node into a partition.",
)


@dataclass(frozen=True)
class PartitionPass(ModulePass):
    """A node that has a refusal already stays on the CPU."""

    name = "tfl-partition"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        partition_module(op)


def partition_module(module: ModuleOp, views: Sequence[View] = ()) -> Sequence[View]:
    """Return the entries' views, or those given. They still hold, as regions change no record."""
    settings, registry = configuration(module)
    dissolve_partitions(module)
    views, verdicts = views or entry_views(module), []
    for view in views:
        view.write_numbers()
        verdicts.append(partition(view.opened, settings, registry, _refusals(view)))
        refusals = verdicts[-1].refusals
        for index, node in enumerate(view.ops):
            node.refusal = structs.asdict(refusals[index]) if index in refusals else None
    if module.attributes.keys() & {OBSTACLES, MISCOMPUTED} or any(own.refusals for own in verdicts):
        from qcompiler.passes.tfl.repairs.trial import name_repairs

        name_repairs(module, views)
    for view, (partitions, _) in zip(views, verdicts, strict=True):
        groups: dict[int, list[tfl.NodeOp]] = defaultdict(list)
        for index, node in enumerate(view.ops):
            groups[partitions[index]].append(node)
        arrange(view.op.block, [(bool(at % 2), groups[at]) for at in sorted(groups)])
    return views


def read_verdicts(view: View) -> Verdicts:
    partitions, partition_id = dict[int, int](), 0
    for op in view.op.block.ops:
        if isinstance(op, tfl.PartitionOp):
            members = (own for own in op.regions[0].block.ops if isinstance(own, tfl.NodeOp))
            partitions |= {view.nodes[own].index: partition_id + 1 for own in members}
            partition_id += 2
        elif isinstance(op, tfl.NodeOp):
            if not op.refusal:
                raise OptionError(f"{locate(op)} has no place yet: run tfl-partition first")
            partitions[view.nodes[op].index] = partition_id
    on_cpu = {
        index: found for index, found in _refusals(view).items() if partitions[index] % 2 == 0
    }
    return Verdicts(dict(sorted(partitions.items())), on_cpu)


def keep_placement(module: ModuleOp) -> None:
    """Note what a user's pass has left outside the partitions, so that it stays on the CPU."""
    for subgraph in entry_ops(module):
        for op in subgraph.block.ops:
            if isinstance(op, tfl.NodeOp) and not op.refusal:
                op.refusal = structs.asdict(_PLACED)


def _refusals(view: View) -> dict[int, Refusal]:
    refusals: dict[int, Refusal] = {}
    for index, op in enumerate(view.ops):
        try:
            refusals |= {index: convert(op.refusal, Refusal)} if op.refusal else {}
        except ValidationError as error:
            raise ModelError(f"{locate(op)}: its refusal is invalid: {error}") from None
    return refusals
