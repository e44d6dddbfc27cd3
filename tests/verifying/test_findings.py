"""What `verify` says of fp16's range, of indices, and of LiteRT on other hosts."""

import platform

import numpy as np
import pytest

import qcompiler as qc
from qcompiler.verifying import compare
from tests.support.models import ModelBuilder
from tests.support.oracle import random_inputs

SHAPE = (4, 8)


def verify(model, *inputs, **options):
    return qc.verify(model, list(inputs) or None, runtime="qnn", **options)


def dense(m, x, factor, name=None):
    weights = m.constant(np.eye(8, dtype="f4") * np.float32(factor))
    return m.op("FULLY_CONNECTED", [x, weights], m.tensor(SHAPE, name=name))


def masked_softmax(m, x, value):
    mask = m.constant(np.triu(np.full(SHAPE, value, "f4"), 1))
    return m.op(
        "SOFTMAX", [m.op("ADD", [x, mask], m.tensor(SHAPE, name="masked"))], m.tensor(SHAPE)
    )


@pytest.mark.parametrize("value", [-1e9, -3.4e38, -np.inf])
def test_a_mask_is_passed_over(value):
    m = ModelBuilder()
    result = verify(m.build(masked_softmax(m, m.input(SHAPE), value)))
    assert result.ok and result.layers[0].overflows == 22
    assert result.first_overflow is result.first_difference is None
    assert "overflow" not in str(result)


def test_so_it_is_before_an_overflow_that_does_harm_and_whose_remedy_works():
    m = ModelBuilder()
    x = dense(m, dense(m, masked_softmax(m, m.input(SHAPE), -1e9), 1000), 1000, "large")
    model = m.build(masked_softmax(m, dense(m, x, 1e-5), -1e9))
    result = verify(model)
    assert result.first_overflow.name == result.first_difference.name == "large"
    assert result.remedy.options == {"skip_nodes": [3, 4]} and "--skip-nodes 3,4" in str(result)
    assert verify(model, **result.remedy.options).ok


def test_an_input_or_a_constant_may_be_the_first_to_saturate():
    m = ModelBuilder()
    model = m.build(dense(m, m.input(SHAPE, name="x"), 1e-3))
    assert verify(model, np.full(SHAPE, 1e6, "f4")).first_overflow.name == "x"
    m = ModelBuilder()
    result = verify(m.build(dense(m, m.input(SHAPE), 1e6)), np.full(SHAPE, 0.01, "f4"))
    assert "First fp16 overflow: tensor 1 't1', read by node 0" in str(result)


@pytest.mark.parametrize("on_the_cpu", [0, 1])
def test_an_overflow_is_found_at_the_edge_of_a_partition(on_the_cpu):
    m = ModelBuilder()
    model = m.build(dense(m, dense(m, m.input(SHAPE), 1000, "large"), 1e-3))
    result = verify(model, np.full(SHAPE, 500, "f4"), skip_nodes=[on_the_cpu])
    assert result.first_overflow.name == "large"
    assert result.remedy.options == {"skip_nodes": [0, 1]}


def test_the_first_underflow_is_named():
    m = ModelBuilder()
    x = dense(m, dense(m, m.input(SHAPE), 1e-3), 1e-4, "tiny")
    result = verify(m.build(dense(m, x, 1e4)))
    assert (result.first_underflow.name, result.first_overflow) == ("tiny", None)
    assert "First fp16 underflow" in str(result) and result.remedy


def test_a_square_that_only_our_fusion_keeps_is_at_risk():
    m = ModelBuilder()
    x = m.input(SHAPE)
    square = m.op("MUL", [x, x], m.tensor(SHAPE, name="square"))
    model = m.build(m.op("SQRT", [square], m.tensor(SHAPE)))
    (values,) = random_inputs(model)
    assert "At risk: tensor 1 'square'" in str(verify(model, values * 900))
    assert "At risk" not in str(verify(model, values * 200))


def test_no_remedy_is_given_if_none_works():
    m = ModelBuilder()
    model = m.build(dense(m, m.input(SHAPE), 0.3))
    assert verify(model, min_snr_db=100).remedy.options == {"skip_nodes": [0]}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compare.Verification, "ok", False)
        result = verify(model, min_snr_db=100)
    assert result.remedy is None and "skip" not in str(result)


@pytest.mark.parametrize("op", ["ARG_MAX", "TOPK_V2"])
def test_a_near_tie_may_go_either_way_and_the_rest_is_still_compared(op):
    m = ModelBuilder()
    x, index = dense(m, m.input(SHAPE), 1), m.tensor(None, "int32")
    m.op(op, [x, m.constant(1)], index if op == "ARG_MAX" else [m.tensor(), index])
    rows = m.op("GATHER", [m.constant(np.eye(8, dtype="f4")), index], m.tensor())
    model, scores = m.build([index, rows]), np.zeros(SHAPE, "f4")
    scores[:, 2], scores[:, 5] = 1, 1.0001
    result = verify(model, scores)
    assert result.ok and [(x.wrong, x.near_ties) for x in result.outputs[:1]] == [(0, 4)]
    assert "4 near ties went the other way" in str(result) and "bit for bit" not in str(result)
    scores[:, 2], scores[:, 5] = 7e4, 9e4
    result = verify(model, scores)
    assert not result.ok and result.outputs[0].wrong == 4 and result.first_overflow.node == 0


def test_an_index_that_is_joined_to_floats_is_still_right_or_wrong():
    m = ModelBuilder()
    x = m.input((1, 5000))
    values, index = m.op("TOPK_V2", [x, m.constant(1)], [m.tensor(), m.tensor(None, "int32")])
    model = m.build(m.op("CONCATENATION", [values, m.op("CAST", [index], m.tensor())], m.tensor()))
    assert verify(model, np.eye(1, 5000, 4096, "f4")).ok
    result = verify(model, np.eye(1, 5000, 4097, "f4"))
    assert not result.ok and result.range_loss.kind == "rounded integers"


def host_dependent(op):
    m = ModelBuilder()
    details = {
        "RESIZE_BILINEAR": {"dtype": "uint8", "scale": 0.1},
        "EXP": {"dtype": "int16", "scale": 1e-4},
    }[op]
    x = m.input((1, 4, 4, 2), **details)
    more = {"RESIZE_BILINEAR": [m.constant([7, 7])], "EXP": []}[op]
    return m.build(m.op(op, [x, *more], m.tensor(**details)))


@pytest.mark.parametrize("op", ["RESIZE_BILINEAR", "EXP"])
def test_litert_may_differ_from_itself_on_arm64(op, monkeypatch):
    model, ask_litert = host_dependent(op), compare.ask_litert

    def verdict(machine, steps):
        def on_another_cpu(*arguments):
            reference = ask_litert(*arguments)
            values = reference.tensors[max(reference.tensors)]
            values[values < (100 if op != "EXP" else 30_000)] += steps
            return reference

        monkeypatch.setattr(compare, "ask_litert", on_another_cpu)
        monkeypatch.setattr(platform, "machine", lambda: machine)
        return verify(model, *random_inputs(model))

    assert verdict("aarch64", 1).ok and "than on x86" in str(verdict("arm64", 1))
    assert not verdict("aarch64", 2).ok and not verdict("x86_64", 1).ok


@pytest.mark.parametrize("exponent", [[30], [30, 30, 30]])
def test_an_integer_power_overflows_to_the_lowest_value_on_every_host(exponent):
    m = ModelBuilder()
    model = m.build(
        m.op("POW", [m.input((3,), "int32"), m.constant(exponent)], m.tensor(None, "int32"))
    )
    bases = np.int32([2, 3, -3])
    (powers,) = qc.compile(model, runtime="qnn", strict=True).run([bases])
    assert powers.tolist() == [2**30, -(2**31), -(2**31)]
    result = verify(model, bases)
    assert result.ok and (len(exponent) > 1 or "overflows" in result.outputs[0].litert_fault)


def test_int8_attention_with_rows_of_2048():
    m, int8 = ModelBuilder(), {"dtype": "int8", "scale": 0.02}
    q, k, v = (m.input(shape, **int8) for shape in ((1, 8, 16), (1, 16, 2048), (1, 2048, 16)))
    scores = m.op("BATCH_MATMUL", [q, k], m.tensor(None, "int8", scale=0.3))
    weights = m.op("SOFTMAX", [scores], m.tensor(None, "int8", scale=1 / 256, zero_point=-128))
    model = m.build(m.op("BATCH_MATMUL", [weights, v], m.tensor(None, **int8)))
    inputs = random_inputs(model)
    inputs[0][0, :4] = 0
    result = verify(model, *inputs)
    assert [layer.status for layer in result.layers] == ["exact"] * 3
    assert "aborts" in result.layers[1].litert_fault
