"""By default a CPU node has the reference's bits where those are sound, and never aborts."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import qcompiler as qc
from qcompiler.cli.net_run import main as net_run
from qcompiler.delegate import BackendType, Options, QnnDelegate
from tests.support.compare import decibels
from tests.support.models import ModelBuilder
from tests.support.oracle import random_inputs, reference_outputs
from tests.support.products import product_model

PLACES = {"npu": {"strict": True, "runtime": "qnn"}, "cpu": {"skip_nodes": [0]}}
each_place = pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)


def softmax(shape, op="SOFTMAX", dtype="int8", scale=1 / 256, zero_point=-128):
    m = ModelBuilder()
    x = m.input(shape, "int8", scale=0.1)
    return m.build(m.op(op, [x], m.tensor(shape, dtype, scale=scale, zero_point=zero_point)))


def flat_and_peaked(length):
    rows = np.random.default_rng(0).integers(-128, 128, (3, length), np.int8)
    rows[1] = 5
    return rows


def test_integers_have_the_references_bits_and_not_xnnpacks():
    model = product_model("CONV_2D", "int8", (1, 32, 32, 16), (32, 3, 3, 16))
    context, inputs = qc.compile(model, skip_nodes=[0]), random_inputs(model)
    (expected,) = reference_outputs(model, inputs)
    np.testing.assert_array_equal(context.run(inputs)[0], expected)
    assert (context.run(inputs, cpu_kernels="default")[0] != expected).any()


@pytest.mark.parametrize("skipped", [[], [0, 1]], ids=["npu", "cpu"])
def test_a_dequantized_activation_has_the_references_last_bit(skipped):
    m, shape, step = ModelBuilder(), (1, 256), 3 / 255
    x = m.input(shape, "uint8", scale=step / 8, zero_point=83)  # One in eight is a tie.
    y = m.op("DEQUANTIZE", [x], m.tensor(shape))
    model = m.build(m.op("QUANTIZE", [y], m.tensor(shape, "int8", scale=step, zero_point=-128)))
    inputs, options = [np.arange(256, dtype=np.uint8)[None]], {"skip_nodes": skipped}
    outputs = qc.compile(model, runtime="qnn", **options).run(inputs)
    np.testing.assert_equal(outputs, reference_outputs(model, inputs))
    assert qc.verify(model, inputs, runtime="qnn", **options).ok


def test_so_do_those_in_the_branch_of_an_if():
    m = ModelBuilder()
    branch, details = m.subgraph(), {"dtype": "int8", "scale": 0.1}
    terms = [branch.input((4096,), **details), branch.input((4096,), "int8", scale=0.07)]
    branch.set_outputs(branch.op("ADD", terms, branch.tensor((4096,), "int8", scale=0.2)))
    given = [
        m.input((1,), "bool"),
        m.input((4096,), **details),
        m.input((4096,), "int8", scale=0.07),
    ]
    indices = {"then_subgraph_index": 1, "else_subgraph_index": 1}
    model = m.build(m.op("IF", given, m.tensor((4096,), "int8", scale=0.2), **indices))
    context, inputs = qc.compile(model), random_inputs(model)
    (expected,) = reference_outputs(model, inputs)
    np.testing.assert_array_equal(context.run(inputs)[0], expected)
    assert (context.run(inputs, cpu_kernels="default")[0] != expected).any()


@each_place
@pytest.mark.parametrize("length", [512, 1000, 2048, 5000])
def test_a_long_flat_row_gets_its_values_and_the_others_the_references(place, length):
    model, rows = softmax((3, length)), flat_and_peaked(length)
    (actual,) = qc.compile(model, **place).run([rows])
    assert (actual[1] == -128).all()
    (expected,) = reference_outputs(softmax((2, length)), [rows[::2]])
    np.testing.assert_array_equal(actual[::2], expected)
    result = qc.verify(model, [rows], **place)
    assert result.ok and "LiteRT's fault, not qcompiler's" in str(result)


@each_place
@pytest.mark.parametrize(
    ("details", "expected"),
    [
        ({"op": "LOG_SOFTMAX", "scale": 1 / 16, "zero_point": 127}, 127 - 16 * np.log(8192)),
        ({"dtype": "int16", "scale": 2**-16, "zero_point": -32768}, 8 - 32768),
    ],
)
def test_a_sum_of_exponentials_does_not_overflow(place, details, expected):
    model, rows = softmax((3, 8192), **details), flat_and_peaked(8192)
    assert (qc.compile(model, **place).run([rows])[0][1] == round(expected)).all()
    assert qc.verify(model, [rows], **place).ok


def test_a_flat_row_aborts_neither_net_run_nor_an_interpreter_with_the_delegate(tmp_path):
    (path := tmp_path / "m.tflite").write_bytes(softmax((1, 1000)))
    np.zeros(1000, np.int8).tofile(tmp_path / "x.raw")
    (tmp_path / "list.txt").write_text(str(tmp_path / "x.raw"))
    flags = ["--model", path, "--input", tmp_path / "list.txt", "--output", tmp_path / "out"]
    assert net_run(list(map(str, flags))) == 0
    (written,) = (tmp_path / "out" / "Result_0").iterdir()
    assert written.read_bytes() == b"\x80" * 1000

    delegate = QnnDelegate(Options(backend_type=BackendType.HTP_BACKEND, skip_node_ids=[0]))
    interpreter = Interpreter(
        str(path),
        experimental_delegates=[delegate],
        experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
    )
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, np.zeros((1, 1000), np.int8))
    interpreter.invoke()
    assert (interpreter.get_tensor(1) == -128).all()


@each_place
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("scales", [(0.02, 0.05, 0.4), (0.001, 0.5, 0.3), (1.0, 1e-5, 1e-5)])
def test_a_quantized_quotient_is_right(place, dtype, scales):
    m, zero = ModelBuilder(), 128 * (dtype == "uint8")
    a, b = np.meshgrid(np.arange(-128, 128), np.setdiff1d(np.arange(-128, 128), 0))
    tensors = [m.input(a.shape, dtype, scale=scale, zero_point=zero) for scale in scales[:2]]
    model = m.build(m.op("DIV", tensors, m.tensor(None, dtype, scale=scales[2], zero_point=zero)))
    inputs = [(values + zero).astype(dtype) for values in (a, b)]
    exact = np.clip(a * scales[0] / (b * scales[1] * scales[2]), -128, 127)
    assert np.abs(qc.compile(model, **place).run(inputs)[0] - (exact + zero)).max() < 0.76
    assert np.abs(reference_outputs(model, inputs)[0] - (exact + zero)).max() > 10
    result = qc.verify(model, inputs, **place)
    assert result.ok and "past 31 bits" in result.outputs[0].litert_fault


@each_place
def test_a_resize_stays_inside_its_input(place):
    m, details = ModelBuilder(), {"dtype": "int8", "scale": 0.1}
    x = m.input((1, 33, 33, 2), **details)
    model = m.build(m.op("RESIZE_BILINEAR", [x, m.constant([513, 513])], m.tensor(**details)))
    (values,) = random_inputs(model)
    (actual,) = qc.compile(model, **place).run([values])
    np.testing.assert_array_equal(actual[0, -1, -1], values[0, -1, -1])
    result = qc.verify(model, [values], **place)
    assert result.ok and result.outputs[0].litert_fault == "its kernel reads past its input"


@each_place
def test_a_product_may_have_a_scale_for_each_channel(place):
    m, scales = ModelBuilder(), [0.01, 0.02, 0.04]
    weights = m.constant(np.ones((1, 3, 4), np.int8), scale=scales, axis=1)
    operands = [m.input((1, 2, 4), "int8", scale=0.5, zero_point=-3), weights]
    model = m.build(m.op("BATCH_MATMUL", operands, m.tensor(None, "int8", scale=0.1), adj_y=True))
    inputs = [np.full((1, 2, 4), 7, np.int8)]
    assert qc.compile(model, **place).run(inputs)[0].tolist() == [[[2, 4, 8]] * 2]
    assert qc.verify(model, inputs, **place).ok


def test_a_dynamic_range_depthwise_may_have_one_scale():
    weights = np.random.default_rng(0).integers(-127, 128, (1, 3, 3, 128), np.int8)

    def model(filter_, **details):
        m = ModelBuilder()
        operands = [
            m.input((1, 6, 6, 128)),
            m.constant(filter_, **details),
            m.constant([0.0] * 128),
        ]
        return m.build(m.op("DEPTHWISE_CONV_2D", operands, m.tensor(), depth_multiplier=1))

    hybrid = model(weights, scale=0.01)
    inputs = random_inputs(hybrid)
    (expected,) = reference_outputs(model(weights * np.float32(0.01)), inputs)
    assert decibels(qc.compile(hybrid, skip_nodes=[0]).run(inputs)[0], expected) > 40


def test_a_sum_on_which_every_kernel_aborts_is_an_error():
    m = ModelBuilder()
    x = m.input((4,), "int8", scale=1.0)
    model = m.build(m.op("ADD", [x, x], m.tensor((4,), "int8", scale=1e-7)))
    with pytest.raises(qc.Error, match="would abort"):
        qc.compile(model, skip_nodes=[0]).run([np.zeros(4, np.int8)])
