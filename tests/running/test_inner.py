"""Inner tensors are read from the schedule that gives the outputs."""

import numpy as np
import pytest

import qcompiler as qc
from tests.support.mixed import QUANTIZED, accumulator, dense, on_the_cpu, sandwich
from tests.support.models import ModelBuilder
from tests.support.oracle import random_inputs, reference_tensors
from tests.support.shared import ROOT


def read_and_checked(model, checked=False, **options):
    inputs = random_inputs(model)
    context, expected = (
        qc.compile(model, runtime="qnn", **options),
        reference_tensors(model, inputs),
    )
    tensors = qc.load(context.to_bytes()).inner_tensors(inputs, checked=checked)
    for tensor in tensors:
        assert (tensor.values is not None) == (tensor.fate == "read")
        if tensor.values is not None:
            wanted = expected[tensor.number]
            assert (tensor.values.dtype, tensor.values.shape) == (wanted.dtype, wanted.shape)
            assert np.ma.allequal(tensor.values, wanted), tensor.spec.name
    return tensors


@pytest.mark.parametrize("checked", [False, True])
@pytest.mark.parametrize("megabytes", [8, 1 / 16])
def test_tiles_are_put_together_in_the_models_own_type(megabytes, checked):
    model = (ROOT / "examples" / "shapes_int8.tflite").read_bytes()
    tensors = read_and_checked(model, checked, vtcm_mb=megabytes)
    assert sum(type(tensor.values) is np.ndarray for tensor in tensors) >= len(tensors) - 2


def test_a_tensor_that_was_never_stored_says_why():
    m = ModelBuilder()
    x, wide = m.input((1, 8), **QUANTIZED), m.tensor((1, 8))
    gate = m.op("LOGISTIC", [x], m.tensor((1, 8), "int8", scale=1 / 256, zero_point=-128))
    swish = m.op("MUL", [x, gate], m.tensor((1, 8), **QUANTIZED))
    m.op("DEQUANTIZE", [m.constant(np.ones((1, 8), "f2"))], wide)
    y = m.op("ADD", [m.op("DEQUANTIZE", [swish], m.tensor((1, 8))), wide], m.tensor((1, 8)))
    z = on_the_cpu(m, on_the_cpu(m, y, (1, 8)), (1, 8))
    tensors = qc.compile(m.build([swish, z]), runtime="qnn").inner_tensors([np.ones((1, 8), "i1")])
    fates = {tensor.number: tensor.fate for tensor in tensors}
    assert [fates[t] for t in (gate, swish, wide, y)] == ["fused", "read", "folded", "read"]
    assert [tensor.fate for tensor in tensors[-2:]] == ["cpu", "read"]


def test_every_partition_is_read_and_what_the_cpu_hands_it():
    assert [tensor.fate for tensor in read_and_checked(sandwich())].count("read") >= 4


def test_a_join_of_slices_takes_only_its_own_parts_of_a_tile():
    m = ModelBuilder()
    whole = dense(m, m.input((1, 8), **QUANTIZED), 12)
    parts = [
        m.op("SLICE", [whole, *map(m.constant, ([0, at], [1, 3]))], m.tensor((1, 3), **QUANTIZED))
        for at in (7, 1)
    ]
    joined = m.op("CONCATENATION", parts, m.tensor((1, 6), **QUANTIZED), axis=1)
    assert read_and_checked(m.build(dense(m, joined, 4)))[3].fate == "read"


def test_a_part_that_nothing_reads_is_masked():
    m = ModelBuilder()
    shape, part = (1, 128, 32, 32), (1, 8, 32, 32)
    x, y = (m.input(shape, **QUANTIZED) for _ in "xy")
    total = m.op("ADD", [x, y], m.tensor(shape, **QUANTIZED))
    top = m.op("SLICE", [total, *map(m.constant, ([0] * 4, part))], m.tensor(part, **QUANTIZED))
    values = read_and_checked(m.build(top), vtcm_mb=0.25)[0].values
    assert not values.mask[:, :8].any() and values.mask[:, -8:].all()


def test_it_starts_from_a_fresh_state_and_leaves_the_contexts_alone():
    context, inputs = qc.compile(accumulator(), runtime="qnn"), random_inputs(accumulator())
    (first,) = context.run(inputs)
    np.testing.assert_array_equal(context.inner_tensors(inputs)[-1].values, first)
    np.testing.assert_allclose(context.run(inputs)[0], 2 * first, rtol=2e-3)
