"""Kernels that ask for a type which no lowering gives."""

import numpy as np
import pytest

from qcompiler.qhpi import ElementType, Kernel, OpInfo
from tests.support.models import ModelBuilder
from tests.support.plugins import FLAT, SHAPE, assert_gives, chain, compiled, pointwise


def taking(element, function, count=1):
    signature = FLAT._replace(element_type=element)
    return OpInfo("Op", [Kernel(function, [signature] * count, [signature])], build_tile=pointwise)


@pytest.mark.parametrize(
    ("dtype", "element", "zero_offset"),
    [("int16", ElementType.QUINT16, 32771), ("int8", ElementType.QINT8, 3)],
)
def test_integers_change_their_sign_and_keep_their_real_values(dtype, element, zero_offset):
    def relu(handle, outputs, inputs):
        assert (inputs[0].type, inputs[0].quant.zero_offset) == (element, zero_offset)
        outputs[0].write(np.maximum(inputs[0].read(), zero_offset))

    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max, SHAPE, dtype, endpoint=True)
    context = compiled(taking(element, relu), model=chain("Op", "Op", dtype=dtype), vtcm_mb=0.03)
    assert_gives(context, [x], np.maximum(x, 3))


def test_a_float32_kernel_meets_no_rounding_to_float16():
    def add(handle, outputs, inputs):
        outputs[0].write(inputs[0].read() + inputs[1].read())

    x, y = np.random.default_rng(0).uniform(-1e6, 1e6, (2, *SHAPE)).astype(np.float32)
    m = ModelBuilder()
    once = m.custom("Op", [m.input(SHAPE), m.constant(y)], m.tensor(SHAPE))
    model = m.build([m.custom("Op", [once, once], m.tensor(SHAPE))])
    assert_gives(compiled(taking(ElementType.FLOAT32, add, 2), model=model), [x], 2 * (x + y))
