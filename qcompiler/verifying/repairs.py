"""Tries whether the model that `qcompiler optimize` would write ends a mismatch."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

from qcompiler.compiling.compiler import compile_with
from qcompiler.compiling.options import CompileOptions
from qcompiler.compiling.origin import SourceModel
from qcompiler.compiling.repairing import Search
from qcompiler.compiling.sums import sums_in
from qcompiler.errors import Error
from qcompiler.passes.tfl.repairs.ranges import scaled_squares
from qcompiler.passes.tfl.repairs.repair import chosen_repairs
from qcompiler.running.context import Context
from qcompiler.running.tensors import Inputs
from qcompiler.tflite.reader import ModelSource
from qcompiler.verifying.compare import Comparison
from qcompiler.verifying.findings import Repair
from qcompiler.verifying.remedies import FOR_A_TRIAL

_NOT_OF_THE_FILE = ("skip_ops", "skip_nodes", "max_partitions", "fold_relu")


def find_repair(
    context: Context,
    model: ModelSource,
    origin: SourceModel,
    inputs: Inputs,
    signature: str | None,
    check: Callable[[Context, ModelSource], Comparison],
) -> Repair | None:
    defaults = {name: getattr(CompileOptions(), name) for name in _NOT_OF_THE_FILE}
    options = replace(origin.options, **FOR_A_TRIAL, **defaults)
    graph, arrays, _ = context.probe(inputs, signature)
    with suppress(Error):
        search = Search(model, origin.name, options, origin.registry)
        graphs = [own.index for own in search.source.manifest.graphs]
        symbol = search.entries[graphs.index(graph.index)].symbol
        search.probe = cache(partial(sums_in, search, lambda: [(symbol, signature, [arrays])]))
        repairs = chosen_repairs(())
        if not any(own.when == "always" for own in search.apply(repairs, ()).repairs):
            return None
        found = search.best(repairs, {})
        trial = compile_with(found.model, replace(options, input_shapes=None))
        if check(trial, found.model).result.ok:
            command = "qcompiler optimize" + " --data ..." * (scaled_squares in found.repairs)
            times = (each.signature_summary(signature).latency_ms for each in (trial, context))
            return Repair(command, *times)
    return None
