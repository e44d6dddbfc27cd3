"""Verifying on each of a user's samples."""

import math
from collections.abc import Callable, Mapping, Sequence

from qcompiler.data.dataset import Data, with_progress
from qcompiler.qhpi import Array
from qcompiler.running.tensors import TensorSpec
from qcompiler.verifying.result import Verification


def worst_sample(
    check: Callable[[list[Array]], Verification],
    data: Data,
    specs: Sequence[TensorSpec],
    aliases: Mapping[str, int],
) -> tuple[Verification, str | None, int]:
    """Return the first failure or else the least precise result, its sample, and how many ran."""
    worst: list[tuple[Verification, str]] = []
    count = 0
    for sample in with_progress(data.samples(specs, aliases), data.total(specs, aliases)):
        result, count = check(sample.inputs()), count + 1
        if not result.ok:
            return result, sample.name, count
        worst = [min([*worst, (result, sample.name)], key=lambda pair: _snr_db(pair[0]))]
    return *worst[0], count


def _snr_db(result: Verification) -> float:
    errors = (layer.accumulated.snr_db for layer in result.outputs if layer.accumulated)
    return min(errors, default=math.inf)
