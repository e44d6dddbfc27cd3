"""Holding a compiled model against LiteRT's reference kernels."""

import numpy as np

import qcompiler as qc
from qcompiler.runtime.executor import instruction_sets
from tests.support.oracle import random_inputs, reference_outputs

LEAST_DECIBELS = 35


def decibels(actual, expected):
    """Return the ratio of signal to noise. fp16 saturates for an infinity, and has no NaN."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    same = (actual == expected) | np.isnan(expected)
    same |= np.isinf(expected) & (actual * np.sign(expected) >= 65504)
    if same.all():
        return np.inf
    with np.errstate(all="ignore"):
        noise = np.sum(np.where(same, 0, actual - expected) ** 2)
        return 10 * np.log10(np.sum(expected[np.isfinite(expected)] ** 2) / noise)


def assert_same(outputs, expected, label=""):
    """Integers must be equal, and floats within LEAST_DECIBELS."""
    for position, (actual, wanted) in enumerate(zip(outputs, expected, strict=True)):
        where = f"{label} output {position}"
        assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape), where
        if wanted.dtype.kind == "f":
            assert decibels(actual, wanted) >= LEAST_DECIBELS, (where, decibels(actual, wanted))
        else:
            np.testing.assert_array_equal(actual, wanted, where)


def assert_matches_litert(model, inputs=None, *, sets=None, kernels="reference", **options):
    """Compile strictly and reload; run on each instruction set, and checked. Return the context."""
    inputs = random_inputs(model) if inputs is None else inputs
    expected = reference_outputs(model, inputs, kernels=kernels)
    context = qc.compile(model, **{"strict": True, "runtime": "qnn"} | options)
    blob, packages = context.to_bytes(), options.get("op_packages", ())
    for position, name in enumerate(sets or instruction_sets()):
        loaded = qc.load(blob, op_packages=packages, instruction_set=name)
        assert_same(loaded.run(inputs), expected, name)
        if not position:
            assert_same(loaded.run(inputs, checked=True), expected, "checked")
    summary = context.summary
    assert max(summary.roofline_cycles, summary.lower_bound_cycles) <= summary.cycles
    return context
