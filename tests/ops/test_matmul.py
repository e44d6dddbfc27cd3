"""FULLY_CONNECTED and BATCH_MATMUL, from model to results."""

import numpy as np
import pytest

import qcompiler as qc
from tests.support.compare import assert_matches_litert
from tests.support.models import ModelBuilder
from tests.support.outcomes import assert_refused, ops_of
from tests.support.products import KINDS, product_model

TINY = 0.125


def connected(kind, shape, weights, **options):
    return product_model("FULLY_CONNECTED", kind, shape, weights, **options)


def matmul(kind, left, right, computed=("weights",), **options):
    return product_model("BATCH_MATMUL", kind, left, right, computed=computed, **options)


@pytest.mark.parametrize("kind", KINDS)
def test_every_type_tiles(kind):
    options = {"keep_num_dims": True, "fused_activation_function": "RELU"}
    model = connected(kind, (2, 70, 101), (70, 101), **options)
    assert "q::HmxConv" in ops_of(assert_matches_litert(model, vtcm_mb=TINY))


@pytest.mark.parametrize(
    ("kind", "shape", "weights", "options"),
    [
        ("int8", (1, 5, 4, 6), (7, 40), {"bias": False}),
        ("int8", (3, 40), (7, 40), {"per_channel": False, "weight_zero": 9}),
        ("int8", (70, 1, 1, 33), (9, 33), {"keep_num_dims": True}),
        ("uint8", (2, 3, 2, 4, 9), (9, 9), {"keep_num_dims": True}),
        ("16x8", (20, 40), (7, 40), {"bias": False}),
        ("int8", (20, 41), (35, 41), {"computed": ["weights", "bias"]}),
        ("float", (20, 41), (35, 41), {"computed": ["weights", "bias"]}),
        *((kind, (2, 9000), (40, 9000), {}) for kind in ("int8", "16x16", "float")),
    ],
)
def test_fully_connected(kind, shape, weights, options):
    assert_matches_litert(connected(kind, shape, weights, **options), vtcm_mb=TINY)


def test_a_few_rows_stay_flat():
    assert ops_of(qc.compile(connected("int8", (1, 512), (100, 512)), runtime="qnn")) >= {
        "q::HvxConv"
    }


def test_ties_round_as_each_op_does():
    sums = np.array([-10, -6, -5, -2, -1, 1, 2, 5, 6, 10], np.int8)
    for op, shape, expected in [
        ("FULLY_CONNECTED", (10, 1), [-3, -2, -1, -1, 0, 0, 1, 1, 2, 3]),
        ("BATCH_MATMUL", (10, 1), [-3, -2, -1, -1, 0, 1, 1, 2, 2, 3]),
    ]:
        m = ModelBuilder()
        inputs = [m.input(shape, "int8", scale=1), m.constant([[1]], "int8", scale=1)]
        model = m.build([m.op(op, inputs, m.tensor(None, "int8", scale=4))])
        context = assert_matches_litert(model, [sums.reshape(shape)])
        assert context.run([sums.reshape(shape)])[0].ravel().tolist() == expected


@pytest.mark.parametrize(
    ("kind", "left", "right", "options"),
    [
        ("int8", (1, 2, 133, 64), (1, 2, 64, 133), {"weight_zero": -20}),
        ("int8", (2, 3, 33, 70), (3, 35, 33), {"adj_x": True, "adj_y": True, "weight_zero": 5}),
        ("16x16", (2, 40, 300), (2, 50, 300), {"adj_y": True}),
        ("16x8", (4, 1, 20), (4, 20, 9), {"computed": ()}),
        ("float", (70, 50), (2, 3, 50, 41), {}),
        ("float", (2, 3, 17, 50), (41, 50), {"adj_y": True, "computed": ()}),
        ("int8", (2, 1, 3, 10, 6), (1, 4, 1, 6, 5), {}),
        ("16x8", (1, 3, 2, 10, 6), (2, 1, 2, 6, 5), {}),
        ("int8", (3, 2, 2, 10, 6), (1, 2, 1, 6, 5), {}),
        ("int8", (2, 4, 20, 6), (2, 1, 6, 5), {"computed": ()}),
        ("int8", (2, 20, 3000), (2, 3000, 40), {"weight_zero": 3}),
    ],
)
def test_batch_matmul(kind, left, right, options):
    assert_matches_litert(matmul(kind, left, right, **options), vtcm_mb=TINY)


def test_a_left_operand_that_broadcasts_is_not_copied():
    batched = assert_matches_litert(matmul("float", (1, 2, 200, 32), (200, 2, 32, 1))).summary
    plain = qc.compile(matmul("float", (2, 200, 32), (2, 32, 200)), runtime="qnn").summary
    assert batched.cycles < 1.5 * plain.cycles
    assert batched.tcm_peak_bytes < 200 * 2 * 200 * 32


def test_dynamic_range_is_refused_with_a_remedy():
    m = ModelBuilder()
    inputs = [m.input((1, 8)), m.constant(np.ones((4, 8)), "int8", scale=0.1)]
    model = m.build([m.op("FULLY_CONNECTED", inputs, m.tensor())])
    assert_refused(model, "representative dataset", runtime="qnn-delegate")


@pytest.mark.parametrize(
    ("model", "text"),
    [
        (connected("int8", (3, 5), (2, 4)), "has no rows of 4"),
        (connected("uint8", (4, 16), (4, 16), weights_format="SHUFFLED4x16INT8"), "shuffled"),
        (matmul("int8", (3, 5), (4, 2)), "cannot be multiplied"),
        (matmul("int8", (2, 3, 4), (3, 4, 2)), "cannot be multiplied"),
        (matmul("uint8", (3, 4), (4, 2)), "is uint8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(model, text):
    assert_refused(model, text)


def test_a_scaled_16_bit_sum_wraps_at_32_bits_as_literts_does():
    m = ModelBuilder()
    a, b = (m.input((1, 8, 64), "int16", scale=1e-3) for _ in "ab")
    y = m.op("BATCH_MATMUL", [a, b], m.tensor(None, "int16", scale=3e-7), adj_y=True)
    assert_matches_litert(m.build(y))
