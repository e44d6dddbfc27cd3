"""A runtime's verdict on one op of the IR, as if all shapes were fixed."""

from collections.abc import Iterator
from typing import NamedTuple

from xdsl.ir import BlockArgument, SSAValue

from qcompiler.dialects import tfl
from qcompiler.dialects.locations import nodes_of
from qcompiler.passes.lowering.framework import Support
from qcompiler.passes.settings import Settings
from qcompiler.passes.tfl import support
from qcompiler.passes.tfl.judge import is_for_package
from qcompiler.passes.tfl.plugin import selection
from qcompiler.passes.tfl.plugin.obstacles import node_obstacles
from qcompiler.qhpi.package import Registry
from qcompiler.tflite.records import Node, Tensor
from qcompiler.tflite.schema import COMPOSITE


class Fault(NamedTuple):
    rule: str
    is_fatal: bool = False
    """Whether the runtime's compile fails on it, and does not just leave it to the CPU."""


def tensor_of(value: SSAValue, index: int = -1) -> Tensor:
    if isinstance(value, BlockArgument) and (caller := value.block.parent_op()) and caller.operands:
        return tensor_of(caller.operands[value.index], index)
    stored = value.owner.properties["value"] if isinstance(value.owner, tfl.ConstantOp) else None
    tensor = tfl.type_of(value).tensor(index, value=stored)
    tensor.shape_signature = None
    return tensor


def node_of(op: tfl.NodeOp, folded: bool = False) -> Node:
    """With `folded`, the operands that were worked out at compile time have their values too."""
    values = op.inputs
    inputs = [tensor_of(value, at) if value else None for at, value in enumerate(values)]
    for tensor, value in zip(inputs, values, strict=True) if folded else ():
        if tensor and not tensor.is_constant:
            tensor.data = tfl.values_of(value)
    is_custom = isinstance(op, tfl.CustomOp)
    return Node(
        (*nodes_of(op.location), -1)[0],
        op.op,
        tuple(inputs),
        tuple(map(tensor_of, op.results)),
        {} if is_custom else op.options,
        is_custom,
        op.custom_options if isinstance(op, tfl.CustomOp) else b"",
    )


def faults_of(op: tfl.NodeOp, settings: Settings, registry: Registry) -> list[Fault]:
    """Return none for an op that runs on the NPU. A composite may have one for each part."""
    if settings.runtime == "litert":
        return list(_plugin_faults(op, settings, registry, may_open=True))
    if "folded" in op.properties:
        return []
    if op.regions:
        return [fault for part in parts_of(op) for fault in faults_of(part, settings, registry)]
    found = support.judge(-1, node_of(op, folded=True), settings, registry)
    return [Fault(found.rule)] if found else []


def parts_of(composite: tfl.NodeOp) -> list[tfl.NodeOp]:
    blocks = (region.block for region in composite.regions)
    return [op for block in blocks for op in block.ops if isinstance(op, tfl.NodeOp)]


def _plugin_faults(
    op: tfl.NodeOp, settings: Settings, registry: Registry, may_open: bool
) -> Iterator[Fault]:
    node, machine = node_of(op), settings.machine
    name = node.options["name"] if op.op == COMPOSITE else None
    refusal = selection.judge(node, Support("htp", machine, machine.has_fp16, "litert"))
    if refusal and (name == selection.NPU_CALL or is_for_package(node, registry)):
        return
    if refusal and may_open and op.regions and name != selection.CPU_CALL:
        for part in parts_of(op):
            yield from _plugin_faults(part, settings, registry, may_open=False)
    elif obstacle := next(node_obstacles(node, refusal), None):
        yield Fault(obstacle.rule, is_fatal=True)
    elif refusal:
        yield Fault(refusal.rule)
