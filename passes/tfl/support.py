"""Whether one node may run on the NPU, and if not, why."""

from msgspec import structs

from qcompiler.passes.lowering.claims import is_claimed, lowering_for
from qcompiler.passes.lowering.framework import Lowering, Support
from qcompiler.passes.lowering.rules import FLOAT_PRECISION, GENERAL_RULES
from qcompiler.passes.settings import Settings
from qcompiler.passes.tfl import delegate
from qcompiler.passes.tfl.backends import BACKEND_RULES
from qcompiler.passes.tfl.plugin import rules as plugin
from qcompiler.passes.tfl.runtime_rule import first_broken
from qcompiler.qhpi.package import Registry
from qcompiler.runtime.manifest import Refusal
from qcompiler.tflite.options import NOT_INLINED
from qcompiler.tflite.records import Node

STACKS = {"litert": plugin.STACK, "qnn-delegate": delegate.STACK}
"""What each runtime's rules were held against. Those of qnn are our own."""

_REASONS = {
    "op-list": (
        "qcompiler must have a lowering for the op.",
        "Replace it with listed ops (see `qcompiler ops`).",
    ),
    "custom-op": (
        "A custom op must be claimed by an op package.",
        "Pass a package that claims it in op_packages.",
    ),
    "composite": (
        "A composite's body must compute each result, with the composite's types and scales.",
        "Export that part of the model as plain ops, without the composite.",
    ),
    "skipped": ("The node must not be skipped.", "Take it out of skip_ops and skip_nodes."),
    "max-partitions": (
        "Its partition must be among the largest that max_partitions allows.",
        "Raise max_partitions.",
    ),
    "feeds-cpu": (
        "A node with a constant result must have all its consumers on the NPU.",
        "Let the node that reads it run on the NPU.",
    ),
    "fits-tcm": (
        "Its smallest tile must fit in TCM.",
        "Raise vtcm_mb or, if the target has no more, make the node smaller.",
    ),
    "kernel": (
        "A kernel must accept its operands.",
        "Add such a kernel to the op package, or change the node's types.",
    ),
}


def refusal(rule: str, offense: str) -> Refusal:
    """Word a refusal that no lowering's rule gives."""
    requirement, remedy = _REASONS[rule]
    return Refusal(rule, requirement, offense, remedy)


def judge(
    subgraph: int,
    node: Node,
    settings: Settings,
    registry: Registry,
    refused: Refusal | None = None,
) -> Refusal | None:
    """Return why a node stays on the CPU, or None if nothing about the node itself says so.

    `refused` is the verdict of the plugin, which judges the file before anything is folded.
    """
    if node.op in settings.skip_ops:
        return refusal("skipped", f"{node.op} is in skip_ops")
    if subgraph == 0 and node.index in settings.skip_nodes:
        return refusal("skipped", f"{node.index} is in skip_nodes")
    if refused:
        return refused
    lowering = None if is_folded(node) else lowering_for(node, registry)
    claimed = bool(lowering and is_claimed(node, lowering))
    found = _own_refusal(node, lowering, claimed, settings)
    if found and settings.runtime == "litert" and not claimed:
        is_chosen = found.rule == FLOAT_PRECISION.name and settings.precision == "quantized"
        return structs.replace(found, is_real=is_chosen)
    return found


def _own_refusal(
    node: Node, lowering: Lowering | None, claimed: bool, settings: Settings
) -> Refusal | None:
    if is_folded(node):
        return None
    if lowering is None and NOT_INLINED in node.options:
        return refusal("composite", node.options[NOT_INLINED])
    if lowering is None and node.is_custom:
        return refusal("custom-op", f"{node.op} is a custom op")
    if lowering is None:
        return refusal("op-list", f"{node.op} has no NPU kernel here")
    rules = list(GENERAL_RULES)
    if not claimed and lowering.lower:
        rules += BACKEND_RULES
        rules += delegate.RULES.of(node.op) if settings.runtime == "qnn-delegate" else ()
    rules += [*lowering.rules, *[FLOAT_PRECISION] * lowering.computes]
    support = Support(settings.backend, settings.machine, settings.floats, settings.runtime)
    if found := first_broken(rules, node, support):
        return found
    return None if lowering.lower else refusal("op-list", f"{node.op} has a computed operand")


def is_folded(node: Node) -> bool:
    return bool(node.outputs) and node.outputs[0].is_constant
