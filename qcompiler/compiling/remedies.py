"""The changes that a report tries: other options, repairs, and the model in 8 bits."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from xdsl.dialects.builtin import ModuleOp

from qcompiler.compiling.modules import export_tflite
from qcompiler.compiling.options import CompileOptions
from qcompiler.compiling.repairing import Search
from qcompiler.compiling.stand_in import in_eight_bits
from qcompiler.errors import Error
from qcompiler.passes.tfl.repairs.repair import NEEDS, allowances_in, chosen_repairs
from qcompiler.report.analysis import Analysis
from qcompiler.report.origin import Remedy, Repairs
from qcompiler.report.text import size
from qcompiler.runtime.manifest import Manifest
from qcompiler.tflite.reader import ModelSource, map_model, read_model
from qcompiler.tflite.writer import write_model

if TYPE_CHECKING:
    from qcompiler.compiling.origin import SourceModel

_HELD_BACK = {
    "skip_ops": "skip_ops keeps nodes on the CPU",
    "skip_nodes": "skip_nodes keeps nodes on the CPU",
    "max_partitions": "max_partitions keeps nodes on the CPU",
    "precision": "The precision is not the fastest",
    "hvx_threads": "Some vector threads are not used",
    "short_conv_hmx": "Shallow and depthwise layers are kept off the matrix unit",
    "performance_mode": "The clocks are below their highest",
}
"""The options whose default is their fastest value."""
_MOST_BYTES_TO_REPAIR = 1 << 29
_SLACK = 0.1
_MOST_TASKS_FOR_O3 = 600
"""It compiles about ten times as long."""


def remedies(model: "SourceModel", analysis: Analysis, thorough: bool) -> Iterator[Remedy]:
    defaults, summary = CompileOptions(), analysis.summary
    for name, title in _HELD_BACK.items():
        value, default = getattr(model.options, name), getattr(defaults, name)
        if value != default and (value or default):
            build = partial(model.recompile, **{name: default})
            yield Remedy("option", title, f"{name}={default!r}", build)
    levels = ["inference"] * (model.options.optimization == "prepare")
    # At best, a search reaches the lower bound.
    at_best = summary.npu_ms * (1 - summary.lower_bound_cycles / max(summary.cycles, 1))
    tasks = sum(len(part.program.tasks) for part in analysis.parts)
    if thorough and at_best > _SLACK * summary.latency_ms and tasks <= _MOST_TASKS_FOR_O3:
        levels += ["o3"] * (model.options.optimization != "o3")
    for level in levels:
        title = "A longer search finds a faster schedule"
        build = partial(model.recompile, optimization=level)
        yield Remedy("option", title, f"optimization={level!r}", build, "optimization")
    if thorough:
        yield from model.repairs.remedies
        yield Remedy(
            "quantize",
            "The model would be faster in 8 bits",
            "int8 weights, activations, inputs and outputs",
            partial(_quantized, model, analysis.manifest),
            caveat="That compile had stand-in scales: quantize with your own data, and check the "
            "accuracy with `qcompiler evaluate`.",
        )


def _file(model: "SourceModel") -> ModelSource:
    return export_tflite(model.source) if isinstance(model.source, ModuleOp) else model.source


def repairs_of(model: "SourceModel") -> Repairs:
    options = model.options
    if options.skip_ops or options.skip_nodes or options.max_partitions or options.passes:
        return Repairs([], "it takes no skip_ops, skip_nodes, max_partitions or passes")
    try:
        if len(map_model(_file(model))) > _MOST_BYTES_TO_REPAIR:
            return Repairs([], f"the model is over {size(_MOST_BYTES_TO_REPAIR)}")
        return Repairs(list(_repairs(model)))
    except Error as error:
        return Repairs([], str(error))


def _repairs(model: "SourceModel") -> Iterator[Remedy]:
    """Yield what `optimize` would write, with more and more allowed, short of its proof."""
    plain = replace(model.options, dump_ir=None, strict=False)
    search, allowed = Search(_file(model), model.name, plain, model.registry), list[str]()
    for more in NEEDS:
        allow = [*dict.fromkeys([*allowed, *allowances_in(more)])]
        if more and allow == allowed:
            continue
        repairs = chosen_repairs(allow)
        if not any(own.allow == more for own in search.apply(repairs, ()).repairs):
            continue
        if (found := search.best(repairs, {})) is search.source:
            continue
        allowed, flag = allow, f" --allow {','.join(allow)}" * bool(allow)
        names = ", ".join(own.name for own in found.repairs)
        yield Remedy(
            "optimize",
            f"Repairs{f' under{flag}' * bool(flag)} make the model faster",
            f"qcompiler optimize{flag}",
            partial(getattr, found, "manifest"),
            "optimize",
            f"It applies {names}, and leaves out any that fails its proof.",
            keeps_nodes=False,
            repairs={own.name: own.summary for own in found.repairs},
        )


def _quantized(model: "SourceModel", before: Manifest) -> Manifest | None:
    records = read_model(_file(model))
    if not in_eight_bits(records):
        return None
    manifest = replace(model, source=write_model(records)).recompile()
    # With other nodes on the CPU, the stand-in would say more of its scales than of the model.
    return manifest if _on_cpu(manifest) <= _on_cpu(before) else None


def _on_cpu(manifest: Manifest) -> set[tuple[int, int]]:
    return {(g.index, n.index) for g in manifest.graphs for n in g.nodes if n.partition is None}
