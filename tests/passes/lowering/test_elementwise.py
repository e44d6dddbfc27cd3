"""Each elementwise op against LiteRT, through the whole compiler."""

import itertools

import numpy as np
import pytest

import qcompiler as qc
from tests.support.compare import assert_matches_litert
from tests.support.elementwise import QUANTIZED, TESTS, Elementwise
from tests.support.outcomes import assert_refused, ops_of

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 12))]
BYTES = ("int8", "uint8")
SIGNED = ("int8", "int16")

UNARY = {
    **dict.fromkeys(("RELU", "RELU6", "LEAKY_RELU", "LOGISTIC", "TANH", "GELU"), QUANTIZED),
    **dict.fromkeys(("RELU_N1_TO_1", "RELU_0_TO_1", "HARD_SWISH"), BYTES),
    **dict.fromkeys(("EXP", "LOG", "SQRT", "RSQRT"), SIGNED),
    **dict.fromkeys(("SIN", "COS", "SQUARE", "FLOOR", "CEIL"), ()),
    "ELU": ("int8",),
    "ABS": (*SIGNED, "int32"),
    "NEG": (*SIGNED, "int32", "int64"),
}
BINARY = {
    **dict.fromkeys(("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM"), (*QUANTIZED, "int32", "int64")),
    **dict.fromkeys(TESTS, (*QUANTIZED, "int32", "int64")),
    "DIV": (*QUANTIZED, "int32"),
    "PRELU": QUANTIZED,
    "SQUARED_DIFFERENCE": ("int8", "int32"),
    "POW": ("int32",),
}


def check(m, outputs, **options):
    return assert_matches_litert(m.build(outputs), inputs=m.values, **options)


def every_value(m, dtype):
    if dtype not in QUANTIZED:
        return m.noise((3, 7, 41), dtype)
    return np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, dtype=dtype).reshape(2, -1, 32)


def ops_for(table, dtype):
    return [op for op, types in table.items() if dtype in (*types, "float32")]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("dtype", [*QUANTIZED, "int32", "int64", "float32"])
def test_functions_of_one_tensor(dtype, seed):
    m, outputs = Elementwise(dtype, seed), []
    for op in ops_for(UNARY, dtype):
        values, quantization = every_value(m, dtype), m.quantization()
        if op in ("SQRT", "RSQRT") or (op, dtype) == ("LOG", "float32"):
            values = np.maximum(values, quantization.get("zero_point", 0.125))
        x = m.given(values, **quantization)
        outputs.append(m.apply(op, x, **{"alpha": 0.2} if op == "LEAKY_RELU" else {}))
        if op == "GELU":
            outputs.append(m.apply(op, x, approximate=True))
    check(m, outputs)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("dtype", [*QUANTIZED, "int32", "int64", "float32"])
def test_functions_of_two_tensors(dtype, seed):
    m, outputs = Elementwise(dtype, seed), []
    for op in ops_for(BINARY, dtype):
        a, b = m.noise((200, 255)), m.noise((1, 255))
        first, second = m.quantization(), m.quantization()
        if op == "DIV":
            b[b == second.get("zero_point", 0)] += 1
        elif (op, dtype) == ("PRELU", "int16"):
            b, second = m.noise(b.shape, "int8"), m.quantization("int8", (0.1, 1))
        elif op == "POW":
            a, b = abs(a) % 7 + 1, abs(b) % 4
        outputs.append(m.apply(op, m.given(a, **first), m.given(b, **second)))
    # The reference's quantized DIV has a fault, which `auto` corrects.
    check(m, outputs, kernels="auto" if dtype in QUANTIZED else "reference")


@pytest.mark.parametrize("dtype", [*QUANTIZED, "int32", "float32"])
def test_fused_activations(dtype):
    m = Elementwise(dtype)
    a, b = m.variable(5, 67), m.variable(5, 67)
    cases = itertools.product(("ADD", "SUB", "MUL"), ("RELU", "RELU6", "RELU_N1_TO_1"))
    check(m, [m.apply(op, a, b, fused_activation_function=name) for op, name in cases])


@pytest.mark.parametrize("dtype", ["int8", "int16", "float32"])
def test_broadcasts_between_ranks(dtype):
    m, outputs = Elementwise(dtype), []
    for left, right in [
        ((), ()),
        ((3, 1), (17,)),
        ((), (2, 9, 10, 33)),
        ((2, 9, 10, 33), (2, 1, 1, 33)),
        ((1, 70, 40), (70, 1)),
        ((2, 1, 4, 1, 6), (3, 1, 5, 1)),
        ((2, 3, 1, 2, 1, 5), (4, 1, 3, 5)),
    ]:
        outputs.append(m.apply("SUB", m.variable(*left), m.variable(*right)))
        outputs.append(m.apply("SUB", m.fixed(*left), m.variable(*right)))
        outputs.append(m.apply("MUL", m.variable(*left), m.fixed(*right)))
    check(m, outputs)


@pytest.mark.parametrize(
    "dtype", ["int8", "float32", pytest.param("int16", marks=pytest.mark.full)]
)
@pytest.mark.parametrize("shape", [(1, 45, 50, 67), (2, 70_003)])
def test_tensors_larger_than_tcm(dtype, shape):
    m = Elementwise(dtype)
    x, rows = m.variable(*shape), m.variable(*shape[:-1], 1)
    scaled = m.apply("ADD", m.apply("MUL", m.apply("SUB", x, rows), m.fixed(shape[-1])), m.fixed())
    chosen = m.apply("SELECT_V2", m.variable(shape[-1], dtype="bool"), x, rows)
    check(m, [m.apply("ADD", m.apply("TANH", scaled), x), chosen], vtcm_mb=0.125)


@pytest.mark.parametrize("op", ["ADD", "SUB"])
@pytest.mark.parametrize("powers", [(-12, -15), (-14, -12), (-12, -12)])
def test_int16_sums_with_powers_of_two_shift_before_they_add(op, powers):
    m = Elementwise("int16")
    a, b = (m.given(m.noise((9, 99)), scale=2.0**power) for power in powers)
    result = {"scale": 2**-12}
    check(m, [m.apply(op, a, b, quantization=result, pot_scale_int16=pot) for pot in (True, False)])


def test_int16_without_a_scale_is_a_plain_integer():
    m = Elementwise("int16")
    m.quantization = lambda *_: {}
    a, b = m.variable(9, 99), m.variable(99)
    outputs = [m.apply(op, a, b) for op in ("ADD", "MUL", "MAXIMUM")]
    check(m, [*outputs, m.apply("ABS", a), m.apply("NEG", a)])


@pytest.mark.parametrize("dtype", [*QUANTIZED, "int32", "int64", "bool", "float32"])
def test_selection(dtype):
    m = Elementwise(dtype)
    a, b = m.variable(4, 5, 6), m.variable(4, 5, 6)
    conditions = [m.variable(*shape, dtype="bool") for shape in ((4, 5, 6), (4,), ())]
    outputs = [m.apply("SELECT", condition, a, b) for condition in conditions]
    wide = m.variable(2, 3, 1, 5, 1, dtype="bool")
    check(m, [*outputs, m.apply("SELECT_V2", wide, m.fixed(), b)])


def test_logic():
    m = Elementwise("bool")
    a, b = m.variable(7, 9), m.variable(9)
    outputs = [m.apply(op, a, b) for op in ("LOGICAL_AND", "LOGICAL_OR", "EQUAL", "NOT_EQUAL")]
    check(m, [*outputs, m.apply("LOGICAL_NOT", a), m.apply("LOGICAL_AND", a, m.fixed())])


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_add_n(dtype):
    m = Elementwise(dtype)
    check(m, [m.apply("ADD_N", m.variable(3, 50), m.fixed(3, 50), m.variable(3, 50))])


@pytest.mark.parametrize("seed", SEEDS)
def test_quantize_and_dequantize(seed):
    m, outputs = Elementwise("float32", seed), []
    for source, target in itertools.product((*QUANTIZED, "float32"), QUANTIZED):
        if (source, target) != ("int16", "uint8"):
            outputs.append(m.apply("QUANTIZE", m.given(every_value(m, source)), dtype=target))
    sums = m.given(m.noise((99,), "int32") * 997, scale=1e-4)
    outputs += [m.apply("QUANTIZE", sums, dtype=target) for target in SIGNED]
    outputs += [m.apply("DEQUANTIZE", m.variable(99, dtype=source)) for source in QUANTIZED]
    check(m, outputs)


def test_float32_is_not_rounded_into_quantize_or_out_of_dequantize():
    m = Elementwise("int16")
    reals = m.rng.uniform(-2, 2, 999).astype(np.float32)
    integers = m.apply("QUANTIZE", m.given(reals), quantization={"scale": 1e-4})
    outputs = [integers, m.apply("DEQUANTIZE", integers, dtype="float32")]
    stored, restored = check(m, outputs, precision="quantized").run(m.values)
    np.testing.assert_array_equal(restored, stored * np.float32(1e-4))


@pytest.mark.parametrize("source", [*QUANTIZED, "bool", "int32", "uint32", "int64", "float32"])
def test_casts(source):
    m = Elementwise(source)
    values = m.noise((5, 40))
    x = m.given(abs(values) * np.float32(9.0001) if source == "float32" else values)
    targets = (*QUANTIZED, "bool", "int32", "uint32", "int64", "float32")
    check(m, [m.apply("CAST", x, dtype=target) for target in targets])


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "int64", "float32"])
def test_functions_of_constants_are_worked_out_at_compile_time(dtype):
    m = Elementwise(dtype)

    def positive():
        quantization = {**m.quantization(), "zero_point": 0}
        return m.constant(np.maximum(m.noise((3, 5)) % 9, 1), **quantization)

    values = [m.apply(op, positive()) for op in ops_for(UNARY, dtype)]
    binary = [op for op in ops_for(BINARY, dtype) if op not in (*TESTS, "PRELU")]
    if dtype in ("int32", "float32"):
        binary += ["FLOOR_DIV", "FLOOR_MOD", "ADD_N"]
        values.append(m.apply("SIGN", m.fixed(3, 5)))
    values += [m.apply(op, m.fixed(3, 5), positive()) for op in binary]
    values.append(
        m.apply("SELECT", m.apply("LESS", m.fixed(3), m.fixed(3)), positive(), positive())
    )
    values.append(m.apply("CAST", m.apply("CAST", m.fixed(3, 5), dtype="float32")))
    x = m.variable(3, 5)
    launched = ops_of(check(m, [m.apply("MINIMUM", x, value) for value in values]))
    assert launched <= {"q::QNN_Minimum", "q::QNN_Cast", "q::Copy"}


def test_constant_weights_are_dequantized_and_quantized_per_channel():
    m = Elementwise("float32")
    x, scales = m.variable(2, 6), [0.01, 0.02, 0.03]
    stored = m.constant(m.noise((3, 6), "int8"), scale=scales)
    trained = m.op("QUANTIZE", [m.fixed(3, 6)], m.tensor((3, 6), "int8", scale=scales))
    halves = m.constant(m.noise((3, 6), "float16"))
    weights = [m.apply("DEQUANTIZE", tensor) for tensor in (stored, trained, halves)]
    check(m, [m.apply("FULLY_CONNECTED", x, tensor, None) for tensor in weights])


def test_values_that_stop_litert_have_defined_results():
    m, unit = Elementwise("int8"), {"scale": 1.0}
    x, zeros = (m.given(np.array(values, np.int8), **unit) for values in ([-4, 0, 4], [0, 0, 0]))
    wide, wide_zeros = (m.given(values.astype(np.int32)) for values in m.values[:2])
    reals = m.given(np.array([np.nan, np.inf, -1e12], np.float32))
    outputs = [
        m.apply("DIV", x, zeros, quantization=unit),
        m.apply("DIV", wide, wide_zeros, dtype="int32"),
        m.apply("SQRT", x, quantization=unit),
        m.apply("RSQRT", x, quantization={"scale": 0.25}),
        m.apply("QUANTIZE", reals),
    ]
    results = qc.compile(m.build(outputs), runtime="qnn", strict=True).run(m.values)
    expected = [[-128, 0, 127], [0, 0, 0], [0, 0, 2], [127, 127, 2], [-128, 127, -128]]
    assert [result.tolist() for result in results] == expected


def test_the_gpu_computes_in_float32_and_has_round():
    m = Elementwise("float32")
    x = m.given(np.array([[0.5, 1.5, -2.5, 1000.4], [70001.5, 2.4, 0, 1]], np.float32))
    y = m.apply("ADD", m.apply("ROUND", x), m.given(np.ones(4, np.float32)))
    (result,) = check(m, [y], backend="gpu", precision="fp32").run(m.values)
    assert result.tolist() == [[1, 3, -1, 1001], [70003, 3, 1, 2]]


@pytest.mark.parametrize(
    ("node", "text"),
    [
        (lambda m: m.apply("ADD", m.variable(2, 3), m.variable(2)), "do not broadcast"),
        (lambda m: m.apply("ADD", m.variable(2)), "takes 2 inputs"),
        (lambda m: m.apply("ADD_N", m.variable(2), m.variable(1)), "differ in shape"),
        (lambda m: m.apply("SELECT", *map(m.variable, (2, 3, 3))), "do not agree"),
        (lambda m: m.apply("ADD", m.variable(2), m.variable(2, dtype="uint8")), "is uint8"),
        (lambda m: m.apply("LESS", m.variable(2), m.variable(2, dtype="uint8")), "one type"),
        (lambda m: m.apply("LESS", m.variable(2), m.variable(2), dtype="int8"), "one of: bool"),
        (lambda m: m.apply("ADD", m.variable(*[2] * 6), m.variable(2)), "at most 5 dimensions"),
        (lambda m: m.apply("MUL", m.variable(2), m.constant(m.noise(2))), "has no scale"),
        (
            lambda m: m.apply("MUL", m.variable(2), m.constant(m.noise(2), scale=[1, 2])),
            "has several scales",
        ),
        (lambda m: m.apply("COS", m.variable(2)), "one of: float32"),
    ],
)
def test_refusals(node, text):
    m = Elementwise("int8")
    assert_refused(m.build([node(m)]), text)
