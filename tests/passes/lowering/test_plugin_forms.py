"""Forms that Qualcomm's plugin takes and LiteRT's reference kernels do not compute."""

import numpy as np
import pytest

import qcompiler as qc
from tests.support.compare import assert_matches_litert, assert_same
from tests.support.models import ModelBuilder
from tests.support.movement import data, noise, one_node
from tests.support.oracle import random_inputs, reference_outputs


def run(model, inputs):
    return qc.compile(model, runtime="qnn", strict=True).run(inputs, checked=True)


@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_a_concatenation_applies_its_activation(dtype):
    parts = [noise((2, 3), dtype, seed) for seed in (0, 1)]
    model = one_node("CONCATENATION", [data(2, 3)] * 2, dtype, fused_activation_function="RELU")
    zero = -3 if dtype == "int8" else 0
    np.testing.assert_array_equal(run(model, parts)[0], np.maximum(np.concatenate(parts), zero))


def test_a_fused_tanh_is_ignored_as_in_litert():
    model = one_node("ADD", [data(2, 3)] * 2, "int8", fused_activation_function="TANH")
    assert_matches_litert(model, runtime="qnn")


@pytest.mark.parametrize(("dtype", "batch", "adj_y"), [("int8", 1, False), ("int16", 3, True)])
def test_a_matrix_product_takes_a_scale_for_each_column(dtype, batch, adj_y):
    m, scales = ModelBuilder(), np.linspace(0.001, 0.004, 40, dtype=np.float32)
    x, weights = noise((3, 10, 16), dtype), noise((batch, 16, 40), "int8")
    stored = weights.swapaxes(1, 2) if adj_y else weights
    right = m.constant(stored, scale=scales, axis=1 if adj_y else 2)
    inputs = [m.input(x.shape, dtype, scale=0.1), right]
    model = m.build(m.op("BATCH_MATMUL", inputs, m.tensor(None, dtype, scale=0.4), adj_y=adj_y))
    exact = x.astype(float) @ weights * scales / 4
    assert np.abs(run(model, [x])[0] - exact).max() < (1 if dtype == "int8" else 1.5)


@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        ("FULLY_CONNECTED", [(9, 20), (6, 20), (6,)]),
        ("CONV_2D", [(1, 5, 5, 8), (6, 3, 3, 8), (6,)]),
        ("BATCH_MATMUL", [(2, 9, 20), (2, 20, 6)]),
    ],
)
def test_products_take_float16_tensors(op, shapes):
    half, single = (one_node(op, [data(*s) for s in shapes], t) for t in ("float16", "float32"))
    inputs = random_inputs(half)
    (expected,) = reference_outputs(single, [x.astype(np.float32) for x in inputs])
    assert_same(run(half, inputs), [expected.astype(np.float16)])


def test_an_update_of_a_result_that_is_an_output_too_leaves_that_as_it_was():
    m = ModelBuilder()
    x = m.op("TANH", [m.input((1, 9, 4))], m.tensor((1, 9, 4)))
    operands = [x, m.input((1, 2, 4)), m.input((3,), "int32")]
    model = m.build([m.op("DYNAMIC_UPDATE_SLICE", operands, m.tensor((1, 9, 4))), x])
    assert_matches_litert(model, [*random_inputs(model)[:2], np.int32([0, 3, 0])])


def test_an_update_crosses_tiles():
    m = ModelBuilder()
    operands = [m.input((4, 200, 300), "int16"), m.input((3, 150, 7), "int16")]
    y = m.op("DYNAMIC_UPDATE_SLICE", [*operands, m.input((3,), "int32")], m.tensor(None, "int16"))
    model = m.build(y)
    inputs = [*random_inputs(model)[:2], np.array([9, 21, 250], np.int32)]
    assert_matches_litert(model, inputs, runtime="qnn", vtcm_mb=1 / 8)
