"""Elementwise ops merge into tables, fused ops and clamps, and still equal LiteRT."""

import numpy as np
import pytest

import qcompiler as qc
from qcompiler.qhpi import OpInfo, OpPackage
from tests.support.compare import assert_matches_litert
from tests.support.elementwise import QUANTIZED, Elementwise, convolved, launched
from tests.support.outcomes import ops_of

SHAPE = (1, 9, 10, 40)


def swish_and_more(m):
    x = m.apply("SUB", m.fixed(), m.variable(*SHAPE))
    swish = m.apply("MUL", x, m.apply("LOGISTIC", x))
    return m.apply(
        "MAXIMUM", m.apply("ADD", swish, m.fixed(), fused_activation_function="RELU6"), x
    )


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_functions_of_one_byte_become_one_table_with_the_casts_at_the_edges(dtype):
    m = Elementwise(dtype)
    context = assert_matches_litert(m.build([swish_and_more(m)]), m.values)
    assert ops_of(context) - {"q::Copy"} == {"q::QNN_Lookup"}


def test_functions_of_one_float_become_one_expression():
    m = Elementwise("float32")
    assert launched(m, [swish_and_more(m)]) == {"FusedUnary"}


def test_an_expression_that_would_be_too_long_is_cut():
    m = Elementwise("float32")
    x = m.variable(*SHAPE)
    for step in range(40):
        x = m.apply("ADD", m.apply("MUL", x, m.apply("LOGISTIC", x)), m.constant(0.1 + step / 200))
    assert launched(m, [x]) == {"FusedUnary"}


def test_a_quantize_that_only_changes_the_sign_vanishes():
    m = Elementwise("int8")
    x = m.given(m.noise(SHAPE, "uint8"), scale=0.5, zero_point=130)
    y = m.apply("QUANTIZE", x, quantization={"scale": 0.5, "zero_point": 2})
    assert launched(m, [m.apply("ADD", y, m.variable(*SHAPE))]) == {"Add"}


@pytest.mark.parametrize("dtype", [*QUANTIZED, "float32"])
def test_a_relu_narrows_the_clamp_of_its_producer(dtype):
    m = Elementwise(dtype)
    same = m.quantization()
    total = m.apply("ADD", m.variable(*SHAPE), m.variable(*SHAPE), quantization=same)
    assert launched(m, [m.apply("RELU6", total, quantization=same)]) == {"Add"}


@pytest.mark.parametrize("dtype", ["int8", "int16", "float32"])
def test_a_relu_folds_into_a_convolution(dtype):
    m = Elementwise(dtype)
    same = m.quantization()
    result = m.apply("RELU", convolved(m, m.variable(*SHAPE), **same), quantization=same)
    assert launched(m, [result]) == {"HmxConv"}


@pytest.mark.parametrize("dtype", ["int8", "int16", "float32"])
def test_a_relu_stays_if_its_input_is_also_an_output_or_has_another_scale(dtype):
    m = Elementwise(dtype)
    same, a, b = m.quantization(), m.variable(*SHAPE), m.variable(*SHAPE)
    total = m.apply("ADD", a, b, quantization=same)
    outputs = [total, m.apply("RELU", total, quantization=same)]
    assert launched(m, [*outputs, m.apply("RELU", m.apply("SUB", a, b))]) & {"Lookup", "Relu"}


@pytest.mark.parametrize("dtype", ["int8", "int16", "float32"])
def test_a_batch_normalization_between_convolutions_is_one_chain(dtype):
    m = Elementwise(dtype)
    same, shared = m.quantization(), convolved(m, m.variable(*SHAPE))
    x = m.apply("MUL", m.fixed(SHAPE[-1]), shared, fused_activation_function="RELU_N1_TO_1")
    x = m.apply("ADD", m.apply("SUB", x, m.fixed(10, 1)), m.fixed(SHAPE[-1]), quantization=same)
    result = convolved(m, m.apply("RELU", x, quantization=same))
    assert launched(m, [shared, result], vtcm_mb=0.0625) == {"HmxConv", "FusedBinary"}


@pytest.mark.parametrize("axis", [2, 3])
@pytest.mark.parametrize("total", ["MEAN", "SUM"])
@pytest.mark.parametrize("spread", [100, 900, 2e-4])
def test_the_squares_of_a_spelled_out_norm_keep_to_the_range_of_fp16(axis, total, spread):
    m = Elementwise("float32")
    values = m.noise((1, 3, 40, 70)) * np.float32(spread)
    x = m.given(values)
    variance = m.apply(total, m.apply("MUL", x, x), m.constant([axis]), keep_dims=True)
    root = m.apply("SQRT", m.apply("ADD", variance, m.constant(2.0**-22)))
    (result,) = qc.compile(m.build([m.apply("DIV", x, root)]), runtime="qnn").run(values)
    squares = np.minimum(np.round(values**2 * 2**24) / 2**24, 131008)
    sums = getattr(squares, total.lower())(axis, keepdims=True).clip(max=131008)
    np.testing.assert_allclose(result, values / np.sqrt(sums + 2.0**-22), rtol=0.08, atol=1e-3)


def test_an_epsilon_below_the_range_of_fp16_does_not_guard_a_logarithm():
    m = Elementwise("float32")
    x = m.given(np.array([0, 1, 0, 3], np.float32))
    logs = [m.apply("LOG", m.apply("ADD", x, m.constant(guard))) for guard in (1e-10, 1e-6)]
    lost, kept = qc.compile(m.build(logs), runtime="qnn").run(m.values)
    assert lost[0] == -131008 and kept[0] == pytest.approx(np.log(1e-6), abs=0.02)


@pytest.mark.parametrize("op", ["SQUARED_DIFFERENCE", "DIV"])
def test_float_functions_of_one_or_two_bytes_give_litert_s_integers(op):
    m = Elementwise("float32")
    a = m.apply("DEQUANTIZE", m.variable(1, 9, 256, 40, dtype="int8"))
    b = m.apply("DEQUANTIZE", m.given(m.noise((256, 1), "int8"), scale=0.07, zero_point=-128))
    b = m.apply("SQRT", m.apply("ADD", b, m.constant(0.3)))
    outputs = [m.apply("QUANTIZE", x, dtype="int8") for x in (b, m.apply(op, a, b))]
    assert launched(m, outputs, vtcm_mb=0.125) == {"Lookup", "DequantizeOpQuantize"}


def test_a_table_of_floats_equals_the_constant_that_it_holds():
    m = Elementwise("float32")
    x = m.apply("DEQUANTIZE", m.given(np.arange(-2, 3, dtype=np.int8), scale=0.1))
    assert launched(m, [m.apply("EQUAL", m.apply("ABS", x), m.constant(0.1))]) == {"Lookup"}


def test_a_float_op_between_quantized_convolutions():
    m = Elementwise("int8")
    x = m.apply("DEQUANTIZE", convolved(m, m.variable(*SHAPE), scale=1 / 16), dtype="float32")
    x = m.apply("MAXIMUM", x, m.constant(np.arange(-20, 20, dtype=np.float32)), dtype="float32")
    assert "Quantize" in launched(m, [convolved(m, m.apply("QUANTIZE", x))])


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(8, 200))]
)
def test_random_graphs_of_integers(seed):
    m = Elementwise(("int8", "int16")[seed % 4 == 0], seed)
    rng, shared = m.rng, m.quantization()
    shape = (*rng.choice([(1, 1, 150), (2, 9, 13), (1, 20, 7)]).tolist(), SHAPE[-1])
    tensors = [m.variable(*shape)]
    for _ in range(10):
        x = tensors[-1 if rng.random() < 0.7 else rng.integers(len(tensors))]
        result = {"quantization": shared} if rng.random() < 0.5 else {}
        small = [size if rng.random() < 0.4 else 1 for size in shape]
        op = rng.choice(["ADD", "SUB", "MUL", "MUL", "MAXIMUM", "RELU", "RELU6", "TANH", "CONV_2D"])
        if op == "CONV_2D":
            tensors.append(convolved(m, x, **result.get("quantization", {})))
        elif op in ("RELU", "RELU6", "TANH"):
            tensors.append(m.apply(op, x, **{} if op == "TANH" else result))
        else:
            other = (m.fixed, m.fixed, m.variable, lambda *_: int(rng.choice(tensors)))
            operands = [x, other[rng.integers(4)](*small)][:: rng.choice([1, 1, -1])]
            tensors.append(m.apply(op, *operands, **result))
    outputs = list({tensors[-1], tensors[rng.integers(1, 10)]})
    launched(m, outputs, vtcm_mb=float(rng.choice([8, 0.125, 0.0625])))


def custom_op(m, rewrite):
    """Compile a model of one custom op, which `rewrite` replaces."""
    result = m.custom("Gate", [m.variable(*SHAPE)], m.tensor(SHAPE))
    package = OpPackage("acme", [OpInfo("Gate", early_rewrite=rewrite)])
    return qc.compile(m.build([result]), runtime="qnn", op_packages=[package], strict=True)


def test_a_plugin_builds_on_the_public_ops():
    gains = np.linspace(-1, 1, SHAPE[-1]).astype(np.float16)

    def gate(op):
        x = op.inputs[0]
        for name, more in (
            ("Sigmoid", []),
            ("Multiply", [op.create_constant(gains)]),
            ("Relu", []),
        ):
            x = op.create(f"q::QNN_{name}", [x, *more], op.outputs).reference()
        return x

    m = Elementwise("float32")
    (result,) = custom_op(m, gate).run(m.values)
    np.testing.assert_allclose(result, np.maximum(gains / (1 + np.exp(-m.values[0])), 0), atol=2e-3)


@pytest.mark.parametrize(
    ("name", "more", "problem"),
    [
        ("Add", [], r"takes 2 to 3 inputs \(a, b, clamp\?\), not 1"),
        ("Add", [np.zeros(7, np.float16)], "do not broadcast"),
        ("LeakyRelu", [np.zeros(2, np.float32)], "lacks a constant of the right size"),
        ("Lookup", [np.zeros(256, np.float16)], "takes bytes"),
    ],
)
def test_a_plugin_is_told_what_is_wrong_with_its_operands(name, more, problem):
    def rewrite(op):
        return op.create(f"q::QNN_{name}", [*op.inputs, *map(op.create_constant, more)], op.outputs)

    with pytest.raises(qc.Error, match=problem):
        custom_op(Elementwise("float32"), rewrite)
