"""Odd files that stock LiteRT runs, and files that are no model at all."""

import numpy as np
import pytest

import qcompiler as qc
from tests.support.models import ModelBuilder
from tests.support.oracle import random_inputs, reference_outputs
from tests.support.shared import fault_path


@pytest.mark.parametrize(
    ("fault", "offense", "remedy"),
    [
        ("42", "has one that is not", "finite ones"),
        ("46", "another scale or zero point in its body", "without the composite"),
        ("50", "its result 1 is one of its inputs", "without the composite"),
    ],
)
def test_a_node_stays_on_the_cpu_for_a_true_reason(fault, offense, remedy):
    path = fault_path(fault)
    context, inputs = qc.compile(path, runtime="qnn"), random_inputs(path)
    fallback = context.summary.fallbacks[0]
    assert offense in fallback.offense
    assert remedy in fallback.remedy
    for ours, theirs in zip(context.run(inputs), reference_outputs(path, inputs), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=0.01 if ours.dtype.kind == "f" else 0)


@pytest.mark.parametrize("fault", ["09", "10"])
def test_int2_weights_are_delegated(fault):
    assert qc.verify(fault_path(fault), runtime="qnn", strict=True).ok


def test_an_infinite_scale_that_litert_aborts_on_is_an_error():
    m = ModelBuilder()
    operands = [m.input((4,), "int8", scale=0.1), m.constant(np.int8([1]), scale=np.inf)]
    with pytest.raises(qc.ModelError, match="LiteRT"):
        qc.compile(m.build(m.op("ADD", operands, m.tensor((4,), "int8", scale=0.1))), runtime="qnn")


def test_two_names_for_an_output_that_is_listed_twice():
    outputs = qc.compile(fault_path("13"), runtime="qnn").signature_outputs("serving_default")
    assert [spec.name for spec in outputs] == ["a", "same", "b", "reshape_1"]


def test_two_names_for_an_output_that_is_listed_once():
    m = ModelBuilder()
    x = m.input((2,))
    y = m.op("ABS", [x], m.tensor())
    m.signature("both", {"x": x}, {"a": y, "b": y})
    context = qc.compile(m.build(y), runtime="qnn")
    assert [spec.name for spec in context.signature_outputs("both")] == ["a", "b"]
    np.testing.assert_equal(context.run([np.float32([-1, 2])], signature="both"), [[1, 2]] * 2)


def compiled_for_an_npu():
    m = ModelBuilder()
    return m.build(m.custom("DISPATCH_OP", [m.input((1,))], m.tensor((1,))))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer: fetch"),
        (compiled_for_an_npu(), r"node 0 \(DISPATCH_OP\): the model is already compiled for"),
    ],
    ids=["lfs", "compiled"],
)
def test_another_kind_of_file_is_named(content, message):
    with pytest.raises(qc.ModelError, match=message):
        qc.compile(content, runtime="qnn")
