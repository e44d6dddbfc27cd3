"""Verifying on each of a user's samples."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from qcompiler.data.dataset import Data, with_progress
from qcompiler.qhpi import Array
from qcompiler.running.tensors import TensorSpec
from qcompiler.verifying.result import Verification


def worst_sample(
    check: Callable[[list[Array]], Verification],
    data: Data,
    specs: Sequence[TensorSpec],
    aliases: Mapping[str, int],
) -> Verification:
    """Return the first failure, or else the least precise result."""
    worst: list[Verification] = []
    count = 0
    for sample in with_progress(data.samples(specs, aliases), data.total(specs, aliases)):
        result, count = replace(check(sample.inputs()), sample=sample.name), count + 1
        if not result.ok:
            return replace(result, samples=count)
        worst = [min([*worst, result], key=_snr_db)]
    return replace(worst[0], samples=count)


def _snr_db(result: Verification) -> float:
    errors = (layer.accumulated.snr_db for layer in result.outputs if layer.accumulated)
    return min(errors, default=math.inf)
