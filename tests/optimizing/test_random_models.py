"""Repairs keep what LiteRT computes. Here no proof and no timing stands in their way."""

import pytest

import qcompiler as qc
from qcompiler.passes.tfl.repairs.repair import builtin_repairs
from tests.support.random_graphs import random_graph
from tests.support.repairs import assert_kept, faults, inputs_for, outputs_of, repaired, single_op

GRAPHS, OPS = 25, 200
ALWAYS = {own.name for own in builtin_repairs() if own.when == "always"}
"""They mend wrong results, whatever that costs."""


def batches(size, total):
    later = (pytest.param(first, marks=pytest.mark.full) for first in range(size, total, size))
    return pytest.mark.parametrize("first", [0, *later])


def is_changed_and_kept(model, seed):
    try:
        new, names = repaired(model)
    except qc.ModelError:  # Then LiteRT must refuse it too.
        new, names = None, ["refused"]
    if not names:
        return False
    inputs = inputs_for(model, seed)
    try:
        expected = outputs_of(model, inputs)
    except qc.Error:  # LiteRT lacks some types, and refuses some ratios of scales.
        return False
    assert new, seed
    assert_kept(outputs_of(new, inputs), expected, (seed, names))
    return True


@batches(GRAPHS, 5000)
def test_a_random_graph_keeps_its_results(first):
    seeds = range(first, first + GRAPHS)
    assert sum(is_changed_and_kept(random_graph(seed)[0], seed) for seed in seeds)


@batches(OPS, 5000)
def test_a_random_op_that_the_plugin_refuses_keeps_its_results(first):
    models = {seed: single_op(seed) for seed in range(first, first + OPS)}
    # With random sizes and axes for inputs, LiteRT may ask for any amount of memory.
    rules = {seed: faults(model) for seed, model in models.items()}
    refused = [seed for seed in models if rules[seed] and "constant-parameter" not in rules[seed]]
    assert sum(is_changed_and_kept(models[seed], seed) for seed in refused) > OPS / 10


@batches(6, 300)
def test_optimize_never_harms_and_settles_at_once(first):
    for seed in range(first, first + 6):
        model, _ = random_graph(seed)
        inputs = inputs_for(model, seed + 1)
        try:
            expected = outputs_of(model, inputs)
        except qc.Error:
            continue
        result = qc.optimize(model, optimization="prepare")
        before, after = result.before, result.after
        assert_kept(outputs_of(result.model, inputs), expected, seed)
        assert not [change for change in result.left_out if "LiteRT" in change.reason], seed
        assert not after.miscomputed, seed
        is_safer = any(change.name in ALWAYS for change in result.changes)
        if before.partitions and not (before.obstacles or is_safer):
            assert after.partitions <= before.partitions, seed
            assert after.latency_ms <= before.latency_ms, seed
        again = qc.optimize(result.model, optimization="prepare")
        assert (again.changes, again.model) == ([], result.model), seed
