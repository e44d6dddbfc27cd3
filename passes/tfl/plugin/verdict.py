"""The plugin's verdict on a whole file, from its records alone."""

from collections.abc import Callable
from typing import NamedTuple

from qcompiler.passes.lowering.framework import Support
from qcompiler.passes.tfl.plugin.obstacles import find_miscomputed, find_obstacles
from qcompiler.passes.tfl.plugin.selection import Selection, select
from qcompiler.qhpi import Machine
from qcompiler.runtime.manifest import Obstacle
from qcompiler.tflite.records import Model, Node
from qcompiler.tflite.schema import COMPOSITE


class PluginVerdict(NamedTuple):
    subgraphs: dict[int, Selection]
    """By index: all but the bodies of composites. Each has its `refusals` and `partitions`."""
    obstacles: list[Obstacle]
    miscomputed: list[Obstacle]


def plugin_verdict(
    model: Model, machine: Machine, is_claimed: Callable[[Node], bool] = lambda _: False
) -> PluginVerdict:
    """Judge a model as its file has it. A node that an op package claims counts as taken."""
    support = Support("htp", machine, machine.has_fp16, "litert")
    graphs = {graph.index: graph for graph in model.subgraphs}
    nodes = (node for graph in model.subgraphs for node in graph.nodes)
    bodies = {node.called_subgraphs[0] for node in nodes if node.op == COMPOSITE}
    bodies -= {*model.entries}
    selections = {
        index: select(graph, graphs, support, is_claimed)
        for index, graph in graphs.items()
        if index not in bodies
    }
    miscomputed = [found for own in selections.values() for found in find_miscomputed(own)]
    return PluginVerdict(selections, find_obstacles(model, [*selections.values()]), miscomputed)
