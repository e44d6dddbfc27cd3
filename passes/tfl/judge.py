"""Notes the plugin's verdict on a module: a refusal on each node that it leaves, and its obstacles.

%s = tfl.shape(%x)
becomes
%s = tfl.shape(%x) <{refusal = {rule = "no-builder", ...}}>
"""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial

from msgspec import convert, structs
from xdsl.dialects.builtin import ModuleOp

from qcompiler.dialects.tfl.view import View, model_of
from qcompiler.passes.lowering.claims import is_claimed, is_taken, lowering_for
from qcompiler.passes.settings import attribute_of, configuration, plain_of
from qcompiler.passes.tfl.plugin.rules import RULES
from qcompiler.passes.tfl.plugin.verdict import plugin_verdict
from qcompiler.qhpi.package import Registry
from qcompiler.runtime.manifest import Obstacle
from qcompiler.tflite.records import Node
from qcompiler.tflite.schema import COMPOSITE

OBSTACLES, MISCOMPUTED = "tfl.obstacles", "tfl.miscomputed"
# A pass may have mended what an earlier verdict found. Folding only hides the stored shapes.
_JUDGED_AGAIN = {rule.name for rule in RULES} - {"stored-shape"}


def judge_module(module: ModuleOp, views: Sequence[View]) -> None:
    """`views` are those of the entries, with nothing folded."""
    settings, registry = configuration(module)
    model = model_of(module, views)
    if settings.is_resized:  # Its free dimensions have their sizes now.
        for tensor in (tensor for subgraph in model.subgraphs for tensor in subgraph.tensors):
            tensor.shape_signature = None
    verdict = plugin_verdict(model, settings.machine, partial(is_for_package, registry=registry))
    for view in views:
        refusals = verdict.subgraphs[view.subgraph.index].refusals
        for index, op in enumerate(view.ops):
            if not op.refusal or op.refusal.get("rule") in _JUDGED_AGAIN:
                op.refusal = structs.asdict(refusals[index]) if index in refusals else None
    note_obstacles(module, verdict.obstacles)
    note_obstacles(module, verdict.miscomputed, MISCOMPUTED)


def is_for_package(node: Node, registry: Registry) -> bool:
    if node.op == COMPOSITE:  # One that is declined is judged as any other.
        return is_taken(node, registry)
    lowering = lowering_for(node, registry)
    return lowering is not None and is_claimed(node, lowering)


def note_obstacles(module: ModuleOp, obstacles: Sequence[Obstacle], key: str = OBSTACLES) -> None:
    module.attributes.pop(key, None)
    if obstacles:
        module.attributes[key] = attribute_of(map(asdict, obstacles))


def obstacles_of(module: ModuleOp, key: str = OBSTACLES) -> tuple[Obstacle, ...]:
    found = module.attributes.get(key)
    return convert(plain_of(found), tuple[Obstacle, ...]) if found else ()
