import numpy as np
import pytest

import qcompiler as qc
from tests.support.compare import assert_matches_litert, assert_same
from tests.support.delegate import htp, interpreter_with, invoke
from tests.support.lstm import add_lstm, lstm_model
from tests.support.models import ModelBuilder
from tests.support.movement import noise
from tests.support.oracle import random_inputs, reference_calls


def assert_keeps_state(model, **options):
    calls = [random_inputs(model, seed) for seed in range(3)]
    expected = reference_calls(model, calls)
    context = qc.load(qc.compile(model, runtime="qnn", **options).to_bytes())
    for turn, (inputs, result) in enumerate(zip(calls, expected, strict=True)):
        assert_same(context.run(inputs, checked=turn == 1), result.outputs, f"call {turn}")
    context.reset()
    assert_same(context.run(calls[0]), expected[0].outputs, "after a reset")
    twin = qc.load(context.to_bytes(), instruction_set="numpy")
    assert_same(twin.run(calls[0]), expected[0].outputs, "in NumPy")
    return context.summary


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize(
    "details",
    [
        {"shape": (3, 7)},
        {"shape": (3, 7), "norm": True, "coupled": True, "cells": 16},
        {"coupled": True, "peephole": True, "cell_clip": 0.7},
        {"time_major": True, "projection": 3, "proj_clip": 0.3},
        {"norm": True, "peephole": True, "cells": 32},
        {"shape": (2, 70, 9), "cells": 150},
    ],
    ids=str,
)
def test_an_lstm_equals_litert_from_call_to_call(dtype, details):
    if dtype == "float32" and "70" in str(details):
        details = details | {"coupled": True, "cell_clip": 0.1}  # Or its errors grow chaotically.
    assert_keeps_state(lstm_model(dtype, **details), strict=True, vtcm_mb=1 / 8)


def test_an_lstm_whose_multipliers_overflow_is_refused():
    m, shape = ModelBuilder(), (2, 4, 7)
    model = m.build(add_lstm(m, m.input(shape, "int8", scale=3e38), shape, "int8")[0])
    [fallback] = qc.compile(model, runtime="qnn").summary.fallbacks
    assert fallback.rule == "multipliers"


def _between_cpu_nodes():
    m, shape = ModelBuilder(), (1, 4, 7)
    x = m.input(shape)
    y, _ = add_lstm(m, m.op("ATAN2", [x, x], m.tensor(shape)), shape, "float32")
    return m.build(m.op("ATAN2", [y, m.constant(np.ones((1, 4, 5), "f4"))], m.tensor((1, 4, 5))))


def test_the_state_lasts_beside_cpu_nodes():
    assert [f.op for f in assert_keeps_state(_between_cpu_nodes()).fallbacks] == ["ATAN2"] * 2


def test_under_the_delegate_the_state_is_the_interpreters():
    model = lstm_model("int8", shape=(3, 7))
    calls = [random_inputs(model, seed) for seed in range(2)]
    expected = reference_calls(model, calls)
    with htp() as npu:
        interpreter = interpreter_with(model, npu)
        assert not npu.summary.fallbacks
        for _ in range(2):
            for inputs, result in zip(calls, expected, strict=True):
                assert_same(invoke(interpreter, inputs), result.outputs)
            interpreter.reset_all_variables()


def test_a_basic_cell_gives_all_its_results_whatever_shapes_are_stored():
    m = ModelBuilder()
    x, previous, state = m.input((2, 3)), m.input((2, 4)), m.input((2, 4))
    weights, bias = m.constant(noise((16, 7), "float32")), m.constant(np.ones(16, np.float32))
    results = [m.tensor(()) for _ in range(4)]
    options = {"kernel_type": "BASIC", "fused_activation_function": "TANH"}
    m.op("LSTM", [x, previous, weights, bias, state], results, **options)
    assert_matches_litert(m.build(results), runtime="qnn")
