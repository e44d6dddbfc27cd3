"""Runs a model in LiteRT to see how far its sums range, for the repairs that the data decides."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from qcompiler.compiling.repairing import Search
from qcompiler.litert.child import LiteRTError
from qcompiler.litert.oracle import run_oracle_calls
from qcompiler.passes.tfl.repairs.mender import Extremes
from qcompiler.passes.tfl.shapes import for_litert
from qcompiler.qhpi import Array
from qcompiler.tflite.reader import map_model

Runs = Iterable[tuple[str, str | None, Sequence[Sequence[Array]]]]
"""Each has a subgraph's symbol and signature, and the inputs of some calls."""


def sums_in(search: Search, runs: Callable[[], Runs], symbol: str) -> dict[int, Extremes]:
    """Return the extremes of each SUM and MEAN of a subgraph, and of its terms, by tensor."""
    graph = search.source.manifest.graphs[[op.symbol for op in search.entries].index(symbol)]
    nodes = (node for node in graph.nodes if node.op in ("SUM", "MEAN"))
    wanted = [index for node in nodes for index in (node.inputs[0], *node.outputs)]
    found = dict.fromkeys(wanted, Extremes(math.inf, 0))
    with (
        suppress(LiteRTError),
        for_litert([map_model(search.source.model)]) as model,
    ):  # The proof says why it fails.
        for _, key, calls in (run for run in runs() if run[0] == symbol):
            shapes = {at: array.shape for at, array in enumerate(calls[0])}
            choices: Any = {"all_tensors": wanted, "input_shapes": shapes, "signature": key}
            for result in run_oracle_calls(model, calls, kernels="auto", **choices):
                for index, values in result.tensors.items():
                    sizes, (least, most) = np.abs(values[values != 0], dtype=float), found[index]
                    found[index] = Extremes(sizes.min(initial=least), sizes.max(initial=most))
    return found
