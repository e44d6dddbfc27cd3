"""The changes that a report tries: other options, and the model in 8 bits."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from xdsl.dialects.builtin import ModuleOp

from qcompiler.compiling.modules import export_tflite
from qcompiler.compiling.options import CompileOptions
from qcompiler.compiling.stand_in import in_eight_bits
from qcompiler.report.analysis import Analysis
from qcompiler.report.figures import Figures
from qcompiler.report.origin import Remedy
from qcompiler.runtime.manifest import Manifest
from qcompiler.tflite.reader import read_model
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
        yield Remedy(
            "quantize",
            "The model would be faster in 8 bits",
            "int8 weights, activations, inputs and outputs",
            partial(_quantized, model, summary),
            caveat="That compile had stand-in scales: quantize with your own data, and check the "
            "accuracy with `qcompiler evaluate`.",
        )


def _quantized(model: "SourceModel", summary: Figures) -> Manifest | None:
    source = model.source
    records = read_model(export_tflite(source) if isinstance(source, ModuleOp) else source)
    if not in_eight_bits(records):
        return None
    manifest = replace(model, source=write_model(records)).recompile()
    on_cpu = {node.index for node in manifest.graphs[0].nodes if node.partition is None}
    # With other nodes on the CPU, the stand-in would say more of its scales than of the model.
    return manifest if on_cpu == {fallback.node for fallback in summary.fallbacks} else None
