"""Tries whether the model that `qcompiler optimize` would write ends a mismatch."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

import numpy as np

from qcompiler.compiling.compiler import compile_with
from qcompiler.compiling.options import CompileOptions
from qcompiler.compiling.origin import SourceModel
from qcompiler.compiling.repairing import Search
from qcompiler.compiling.sums import sums_in
from qcompiler.errors import Error
from qcompiler.passes.tfl.repairs.edges import int32_inputs
from qcompiler.passes.tfl.repairs.mender import chosen_repairs
from qcompiler.passes.tfl.repairs.ranges import scaled_squares
from qcompiler.qhpi import Array
from qcompiler.running.context import Context
from qcompiler.running.tensors import Inputs
from qcompiler.tflite.reader import ModelSource
from qcompiler.verifying.compare import Comparison
from qcompiler.verifying.remedies import FOR_A_TRIAL
from qcompiler.verifying.result import Repair

_NOT_OF_THE_FILE = ("skip_ops", "skip_nodes", "max_partitions", "fold_relu")


def find_repair(
    context: Context,
    model: ModelSource,
    origin: SourceModel,
    inputs: Inputs,
    signature: str | None,
    check: Callable[[Context, ModelSource, Sequence[Array]], Comparison],
) -> Repair | None:
    """Try the defaults, then int32 for the ids that come in as floats."""
    defaults = {name: getattr(CompileOptions(), name) for name in _NOT_OF_THE_FILE}
    options = replace(origin.options, **FOR_A_TRIAL, **defaults)
    graph, arrays, _ = context.probe(inputs, signature)
    with suppress(Error):
        search = Search(model, origin.name, options, origin.registry)
        graphs = [own.index for own in search.source.manifest.graphs]
        symbol = search.entries[graphs.index(graph.index)].symbol
        search.probe = cache(partial(sums_in, search, lambda: [(symbol, signature, [arrays])]))
        for allow in ([], ["interface"]):
            used = search.apply(repairs := chosen_repairs(allow), ()).repairs
            if not (int32_inputs in used if allow else any(own.when == "always" for own in used)):
                continue
            found = search.best(repairs, {})
            if found is search.source:
                continue
            edges = found.entries[symbol].interface
            given = [edges.inputs.get(at, np.asarray)(array) for at, array in enumerate(arrays)]
            trial = compile_with(found.model, replace(options, input_shapes=None))
            if check(trial, found.model, [*given, *(own.initial for own in edges.state)]).result.ok:
                flags = " --allow interface" * bool(allow) + " --data ..." * (
                    scaled_squares in used
                )
                times = (each.signature_summary(signature).latency_ms for each in (trial, context))
                return Repair(f"qcompiler optimize{flags}", *times)
    return None
