"""Where a runtime puts a model's nodes, without the rest of a compile."""

from itertools import groupby
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp

from qcompiler.compiling.driver import resized, settings_for
from qcompiler.compiling.options import CompileOptions
from qcompiler.dialects.tfl.view import entry_views
from qcompiler.passes.settings import configure
from qcompiler.passes.tfl.fold import FoldPass
from qcompiler.passes.tfl.judge import obstacles_of
from qcompiler.passes.tfl.regions import PartitionPass, read_verdicts
from qcompiler.running.packages import registry_of
from qcompiler.runtime.manifest import Obstacle, Refusal
from qcompiler.tflite.reader import ModelSource


class Judgement(NamedTuple):
    """The first two are by the index of the main subgraph, or of a signature's."""

    refusals: dict[int, dict[int, Refusal]]
    partitions: dict[int, list[list[int]]]
    obstacles: tuple[Obstacle, ...]


def judge_model(model: ModelSource | ModuleOp, options: CompileOptions) -> Judgement:
    """Give a compile's verdicts, but for nodes that would turn out not to fit in TCM."""
    registry = registry_of(options.op_packages)
    module = resized(model, "model", options, registry).module()
    configure(module, settings_for(options), registry)
    for stage in (FoldPass(), PartitionPass()):
        stage.apply(Context(), module)
    found = Judgement({}, {}, obstacles_of(module))
    for view in entry_views(module):
        ids, refusals = read_verdicts(view)
        on_cpu = {node: refusal for node, refusal in refusals.items() if refusal.is_real}
        if options.chosen_runtime == "litert":  # An unmodelled node does not end a partition.
            groups = groupby(ids, on_cpu.__contains__)
            partitions = [list(nodes) for stays, nodes in groups if not stays]
        else:
            order = groupby(sorted(ids, key=ids.__getitem__), ids.__getitem__)
            partitions = [list(nodes) for partition_id, nodes in order if partition_id % 2]
        found.refusals[view.subgraph.index] = on_cpu
        found.partitions[view.subgraph.index] = partitions
    return found
