"""Floats saturate as on Qualcomm's emulator, whose answers for SM8650 the tables here hold."""

import numpy as np
import pytest

import qcompiler as qc
from qcompiler.qhpi import ElementType, Kernel, Layout, OpInfo, Signature, Storage, fp16
from qcompiler.runtime.executor import instruction_sets
from tests.support.models import ModelBuilder
from tests.support.plugins import chain, compiled

EVERY_HALF = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
ONE = np.ones((1, 1, 1, 1), "f4")


def on_each_set(model, inputs):
    blob = qc.compile(model, strict=True, runtime="qnn").to_bytes()
    return [qc.load(blob, instruction_set=name).run(inputs)[0] for name in instruction_sets()]


def applied(op, *operands, dtype="float32", **options):
    """Numbers become inputs, and arrays constants."""
    m, shape = ModelBuilder(), (1, 2, 3, 40)
    tensors = [m.input(shape, dtype) if np.isscalar(x) else m.constant(x) for x in operands]
    inputs = [np.full(shape, x, dtype) for x in operands if np.isscalar(x)]
    return on_each_set(m.build(m.op(op, tensors, m.tensor(None, dtype), **options)), inputs)


def test_every_pattern_is_a_number_of_its_own():
    values = fp16.convert(EVERY_HALF, np.float32)
    assert (np.diff(values[: 1 << 15]) > 0).all() and values.max() == 131_008
    assert fp16.convert(values, np.float16).tobytes() == EVERY_HALF.tobytes()
    is_ieee = np.isfinite(EVERY_HALF)
    np.testing.assert_array_equal(values[is_ieee], EVERY_HALF[is_ieee])


def test_a_package_that_reads_float16_sees_a_mask_as_an_infinity():
    def exponential(handle, outputs, inputs):
        outputs[0].write(np.exp(inputs[0].read()) + 1)

    halves = Signature(ElementType.FLOAT16, Layout.FLAT_4, Storage.DIRECT)
    op = OpInfo("Op", [Kernel(exponential, [halves], [halves])])
    context = compiled(op, model=chain(shape=(1, 1, 1, 3), dtype="float32"))
    assert context.run([np.float32([[[[0, -70_000, -3e38]]]])])[0].tolist() == [[[[2, 1, 1]]]]


def test_kernels_round_as_the_definition_does():
    values = np.sort(fp16.convert(EVERY_HALF, np.float32))
    ties = (values[1:] + values[:-1]) / 2
    beyond = np.float32([131_040, -2e5, 3e38, np.inf, -np.inf, np.nan])
    reals = np.concatenate([values, ties, np.nextafter(ties, 0), beyond])
    m = ModelBuilder()
    x, y = m.input(reals.shape), m.input(reals.shape)
    expected = fp16.convert(fp16.convert(reals, np.float16), np.float32)
    assert expected[-6:].tolist() == [131_008, -131_008, 131_008, 131_008, -131_008, 0]
    for actual in on_each_set(m.build(m.op("MAXIMUM", [x, y], m.tensor())), [reals, reals]):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("op", "operands", "options", "expected"),
    [
        ("NEG", [70_000], {}, -70_016),
        ("NEG", [200_000], {}, -131_008),
        ("MUL", [300, 300], {}, 89_984),
        ("MUL", [1000, 1000], {}, 131_008),
        ("SUB", [1e9, 1e9], {}, 0),
        ("MUL", [1, ONE * -1e9], {}, -65_536),
        ("MUL", [0, ONE * -np.inf], {}, 0),
        ("DIV", [0, 0], {}, 0),
        ("DIV", [1, 0], {}, 65_504),
        ("DIV", [0.5, 0], {}, 32_752),
        ("SQRT", [1e9], {}, 362),
        ("MEAN", [100_032, np.int32([1, 2])], {}, 100_032),
        ("SOFTMAX", [-3e38], {}, np.float16(1 / 40)),
        ("MAX_POOL_2D", [100_032], {"filter_width": 2}, 100_032),
        ("AVERAGE_POOL_2D", [100_032], {"filter_width": 2}, 100_032),
        ("DEPTHWISE_CONV_2D", [50_016, np.full((1, 1, 1, 40), 2, "f4")], {}, 100_032),
        ("CONV_2D", [2500, np.ones((40, 1, 1, 40), "f4"), np.zeros(40, "f4")], {}, 65_536),
    ],
)
def test_results_saturate(op, operands, options, expected):
    for actual in applied(op, *operands, **options):
        assert (actual == expected).all(), actual.flat[0]


def test_a_float16_output_stays_in_the_range_of_the_hosts():
    for actual in applied("MUL", 300, -300, dtype="float16"):
        assert (actual == -65_504).all()
