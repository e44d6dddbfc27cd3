"""What a blob says about a compile: its options, its target and its graphs."""

from msgspec import UNSET

from qcompiler.compiling.options import CompileOptions
from qcompiler.passes.describe import describe_graph
from qcompiler.passes.pipeline import Compiled
from qcompiler.passes.tfl.support import STACKS
from qcompiler.qhpi.package import Registry
from qcompiler.runtime.manifest import Entry, Graph, Manifest
from qcompiler.runtime.program import Launch
from qcompiler.version import __version__


def manifest_of(
    compiled: Compiled, name: str, options: CompileOptions, registry: Registry
) -> Manifest:
    graphs = [
        describe_graph(compiled.model.subgraphs[opened.index], opened, verdicts, compiled.programs)
        for opened, verdicts in compiled.subgraphs
    ]
    return Manifest(
        __version__,
        name,
        options.chip.name,
        options.chip.backend,
        options.machine.tcm_bytes,
        options.chip.error,
        options.recorded(),
        _needed_packages(graphs, registry),
        graphs,
        [
            Entry(s.key, s.subgraph, dict(s.inputs), dict(s.outputs))
            for s in compiled.model.signatures
        ],
        cpu=options.chip.cpu,
        errors_by_kind=dict(options.chip.errors_by_kind),
        unmeasured=options.chip.unmeasured(options.machine),
        stack=STACKS.get(options.chosen_runtime, ""),
        obstacles=compiled.obstacles,
        miscomputed=compiled.miscomputed or UNSET,
    )


def _needed_packages(graphs: list[Graph], registry: Registry) -> dict[str, str]:
    tasks = (task for graph in graphs for part in graph.partitions for task in part.program.tasks)
    ops = {task.op for task in tasks if isinstance(task, Launch)}
    names = sorted({op.partition("::")[0] for op in ops})
    return {name: registry.packages[name].version for name in names}
