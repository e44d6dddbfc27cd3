"""Looks for options that end a mismatch, by compiling and verifying with them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from qcompiler.compiling.compiler import compile_with
from qcompiler.compiling.options import CompileOptions
from qcompiler.errors import Error
from qcompiler.running.context import Context
from qcompiler.runtime.manifest import find_signature
from qcompiler.tflite.reader import ModelSource
from qcompiler.verifying.compare import Comparison
from qcompiler.verifying.findings import Remedy

_MOST_ROUNDS = 3
FOR_A_TRIAL: dict[str, Any] = {
    "cache_dir": None,
    "model_token": None,
    "dump_ir": None,
    "strict": False,
}


def find_remedy(
    context: Context,
    model: ModelSource,
    options: CompileOptions,
    signature: str | None,
    found: Comparison,
    check: Callable[[Context], Comparison],
) -> Remedy | None:
    """Try the least change first: unfolded ReLUs, the suspects on the CPU, then no fp16 at all."""
    graph = find_signature(context.manifest, signature)[0]

    def attempt(**changes: Any) -> Remedy | frozenset[int]:
        """Return a remedy, or else the nodes that are suspect now."""
        try:
            trial = compile_with(model, replace(options, **FOR_A_TRIAL, **changes))
            result, suspects = check(trial)
        except Error:
            return frozenset()
        if not result.ok:
            return suspects
        times = (each.signature_summary(signature).latency_ms for each in (trial, context))
        return Remedy(changes, *times)

    if options.fold_relu and isinstance(outcome := attempt(fold_relu=False), Remedy):
        return outcome
    skipped = set(found.suspects)
    for _ in range(_MOST_ROUNDS if skipped else 0):
        if graph.index == 0:
            outcome = attempt(skip_nodes=sorted({*options.skip_nodes, *skipped}))
        else:  # Only the main subgraph's nodes can be named.
            ops = {graph.nodes[index].op for index in skipped}
            outcome = attempt(skip_ops=sorted({*options.skip_ops, *ops}))
        if isinstance(outcome, Remedy):
            return outcome
        # With no new suspect, the error is in what the NPU hands these nodes.
        read = {index for node in skipped for index in graph.nodes[node].inputs}
        makers = {n.index for n in graph.nodes if read & {*n.outputs} and not n.is_folded}
        if not (more := outcome - skipped or makers - skipped):
            break
        skipped |= more
    widest = "fp32" if options.chip.backend == "gpu" else "quantized"
    if options.precision != widest and any(layer.inexact for layer in found.result.layers):
        outcome = attempt(precision=widest)
        return outcome if isinstance(outcome, Remedy) else None
    return None
