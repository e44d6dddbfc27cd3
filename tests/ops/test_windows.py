"""Depthwise convolutions, pools and resizes, against LiteRT."""

import numpy as np
import pytest

import qcompiler as qc
from tests.support.compare import assert_matches_litert
from tests.support.models import ModelBuilder
from tests.support.movement import QUANTIZATION, data, one_node
from tests.support.oracle import random_inputs, reference_outputs
from tests.support.outcomes import assert_refused, ops_of
from tests.support.shared import model_path, needs_shared

TYPES = ["int8", "uint8", "int16", "float32"]
SMALL_TCM = 0.125


def window(kernel, stride=(1, 1), **options):
    sizes = {"filter_height": kernel[0], "filter_width": kernel[1]}
    return {"stride_h": stride[0], "stride_w": stride[1], **sizes, **options}


def source(m, shape, dtype, pad=None, fill=None):
    quantization = QUANTIZATION.get(dtype, {})
    x = m.input(shape, dtype, **quantization)
    if pad is None:
        return x
    inputs = [x, m.constant([(0, 0), *pad, (0, 0)])]
    if fill is not None:
        inputs.append(m.constant(np.array([fill], dtype), **quantization))
    return m.op("PAD" if fill is None else "PADV2", inputs, m.tensor(None, dtype, **quantization))


def depthwise(
    dtype, shape, kernel=(3, 3), stride=(1, 1), dilation=(1, 1), multiplier=1, *,
    weights=None, bias=True, pad=None, fill=None, **options,
):  # fmt: skip
    rng, m, channels = np.random.default_rng(1), ModelBuilder(), shape[3] * multiplier
    x, size = source(m, shape, dtype, pad, fill), (1, *kernel, channels)
    weights = weights or {"int16": "int8"}.get(dtype, dtype)
    limit = 8 if weights == "int4" else 128
    scales = rng.uniform(0.2, 1, channels) / limit
    if weights == "float32":
        w = m.constant(rng.normal(size=size), weights)
    elif weights == "uint8":
        w = m.constant(rng.integers(0, 256, size), weights, scale=scales[0], zero_point=140)
    else:
        w = m.constant(rng.integers(-limit, limit, size), weights, scale=scales, axis=3)
    result, biases = {}, m.constant(rng.normal(size=channels), "float32")
    if given := QUANTIZATION.get(dtype):
        result = given | {"scale": given["scale"] * np.sqrt(np.prod(kernel)) / 2}
        values = rng.integers(-20 * limit, 20 * limit, channels)
        biases = m.constant(
            values, "int64" if dtype == "int16" else "int32", scale=given["scale"] * scales[0]
        )
    options |= {"stride_h": stride[0], "stride_w": stride[1]}
    options |= {"dilation_h_factor": dilation[0], "dilation_w_factor": dilation[1]}
    inputs = [x, w, biases][: 2 + bias]
    return m.build(m.op("DEPTHWISE_CONV_2D", inputs, m.tensor(None, dtype, **result), **options))


def pool(op, dtype, shape, options, pad=None, fill=None):
    m = ModelBuilder()
    x = source(m, shape, dtype, pad, fill)
    return m.build(m.op(op, [x], m.tensor(None, dtype, **QUANTIZATION.get(dtype, {})), **options))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    "details",
    [
        {"shape": (1, 19, 43, 40), "fused_activation_function": "RELU6"},
        {"shape": (2, 21, 18, 13), "kernel": (2, 5), "stride": (2, 3), "multiplier": 7},
        {"shape": (1, 30, 31, 32), "dilation": (4, 2), "padding": "VALID", "bias": False},
    ],
    ids=["plain", "multiplied", "dilated"],
)
def test_depthwise(dtype, details):
    assert_matches_litert(depthwise(dtype, **details), vtcm_mb=SMALL_TCM)


def test_depthwise_with_4_bit_weights():
    assert_matches_litert(depthwise("int8", (1, 9, 9, 33), weights="int4"))


def test_depthwise_with_computed_weights():
    m = ModelBuilder()
    inputs = [m.input(shape) for shape in ((1, 9, 9, 40), (1, 3, 3, 40), (40,))]
    assert_matches_litert(m.build(m.op("DEPTHWISE_CONV_2D", inputs, m.tensor())))


@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_a_window_too_wide_for_tcm_works_in_ddr(dtype):
    model = depthwise(dtype, (1, 82, 82, 3), dilation=(40, 40))
    assert "q::DepthwiseInDdr" in ops_of(assert_matches_litert(model, vtcm_mb=SMALL_TCM))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("op", ["AVERAGE_POOL_2D", "MAX_POOL_2D"])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 21, 19, 35), window((3, 4), (2, 1), fused_activation_function="RELU_N1_TO_1")),
        ((1, 50, 51, 20), window((50, 50), (50, 50), padding="VALID")),
    ],
    ids=["sliding", "global"],
)
def test_pool(op, dtype, shape, options):
    assert_matches_litert(pool(op, dtype, shape, options), vtcm_mb=SMALL_TCM)


@pytest.mark.parametrize(
    ("op", "padding", "fill", "is_folded"),
    [
        ("DEPTHWISE_CONV_2D", "SAME", None, True),
        ("DEPTHWISE_CONV_2D", "VALID", 9, False),
        ("MAX_POOL_2D", "VALID", 90, True),
        ("MAX_POOL_2D", "SAME", -128, True),
        ("MAX_POOL_2D", "SAME", 90, False),
        ("AVERAGE_POOL_2D", "VALID", None, True),
        ("AVERAGE_POOL_2D", "SAME", None, False),
    ],
)
def test_a_pad_is_folded_where_no_integer_changes(op, padding, fill, is_folded):
    shape, pad = (1, 40, 45, 32), [(20, 1), (2, 19)]
    if op == "DEPTHWISE_CONV_2D":
        model = depthwise("int8", shape, pad=pad, fill=fill, padding=padding)
    else:
        model = pool(op, "int8", shape, window((3, 3), (2, 2), padding=padding), pad, fill)
    context = assert_matches_litert(model, vtcm_mb=SMALL_TCM)
    assert ("q::QNN_Pad" not in ops_of(context)) == is_folded


def test_a_relu_joins_the_clamp_of_a_pool():
    m = ModelBuilder()
    pooled = m.op("AVERAGE_POOL_2D", [m.input((1, 9, 9, 8))], m.tensor(), **window((2, 2)))
    context = assert_matches_litert(m.build(m.op("RELU", [pooled], m.tensor())))
    assert ops_of(context) - {"q::QNN_Cast", "q::Copy"} == {"q::QNN_PoolAvg2d"}


def test_l2_pool_runs_on_the_gpu_only():
    model = pool("L2_POOL_2D", "float32", (1, 9, 8, 5), window((3, 2), (2, 1)))
    assert_matches_litert(model, target="gpu")
    assert_refused(model, "htp lacks L2_POOL_2D", runtime="qnn-delegate")


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("op", ["RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"])
@pytest.mark.parametrize(
    ("shape", "size", "options"),
    [
        ((2, 9, 50, 35), [47, 33], {"half_pixel_centers": True}),
        ((1, 7, 5, 21), [40, 65], {"align_corners": True}),
        ((1, 101, 90, 3), [3, 7], {}),
    ],
    ids=["centred", "aligned", "shrunk"],
)
def test_resize(op, dtype, shape, size, options):
    assert_matches_litert(one_node(op, [data(*shape), size], dtype, **options), vtcm_mb=SMALL_TCM)


def test_a_step_that_drifts_past_the_input_stops_at_its_edge():
    """LiteRT's last result comes from outside the row, so it is no oracle for that one."""
    model = one_node("RESIZE_BILINEAR", [data(1, 2, 33, 1), [1, 513]])
    inputs = random_inputs(model)
    (expected,) = reference_outputs(model, inputs)
    expected[0, 0, -1] = inputs[0][0, 0, -1]
    np.testing.assert_array_equal(
        qc.compile(model, runtime="qnn", strict=True).run(inputs), [expected]
    )


@pytest.mark.parametrize(
    ("model", "text"),
    [
        (lambda: depthwise("uint8", (1, 4, 4, 2), weights="int8"), "is int8, for data of uint8"),
        (lambda: pool("MAX_POOL_2D", "int32", (1, 4, 4, 2), window((2, 2))), "is int32"),
        (lambda: pool("MAX_POOL_2D", "int8", (4, 4, 2), window((2, 2))), "not 4 dimensions"),
        (lambda: one_node("DEPTHWISE_CONV_2D", [data(1, 4, 4, 2), data(1, 3, 3, 5)]), "2 channels"),
        (lambda: one_node("DEPTHWISE_CONV_2D", [data(1, 4, 4, 2), data(1, 3, 3, 2)]), "zero point"),
        (lambda: one_node("RESIZE_BILINEAR", [data(1, 4, 4, 2), [3, -1]]), "negative"),
    ],
)
def test_refusal(model, text):
    assert_refused(model(), text)


@needs_shared
@pytest.mark.parametrize("case", ["04", "06"])
def test_shared_case(case):
    assert_matches_litert(model_path(case).read_bytes(), vtcm_mb=0.25)


@pytest.mark.full
@pytest.mark.parametrize("seed", range(150))
def test_random_window(seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def pair(*choices):
        return pick(*choices), pick(*choices)

    dtype = pick(*TYPES)
    shape = (pick(1, 1, 2), *pair(1, 7, 16, 33, 90), pick(1, 3, 24, 32, 70))
    kernel, stride = pair(1, 2, 3, 3, 7, 23), pair(1, 1, 2, 3, 11)
    pad = pick(None, [pair(0, 1, 12), pair(0, 1, 12)])
    fits = kernel[0] <= shape[1] and kernel[1] <= shape[2]
    padding = pick("SAME", "VALID") if fits else "SAME"
    if seed % 3 == 0:
        dilation = pair(1, 1, 2, 9) if padding == "SAME" else (1, 1)
        details = kernel, stride, dilation, pick(1, 1, 2, 5)
        model = depthwise(dtype, shape, *details, pad=pad, padding=padding)
    elif seed % 3 == 1:
        options = window(kernel, stride, padding=padding)
        model = pool(pick("AVERAGE_POOL_2D", "MAX_POOL_2D"), dtype, shape, options, pad)
    else:
        op = pick("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
        options = pick({}, {"align_corners": True}, {"half_pixel_centers": True})
        model = one_node(op, [data(*shape), list(pair(1, 2, 14, 31))], dtype, **options)
    assert_matches_litert(model, vtcm_mb=pick(SMALL_TCM, 0.25, 8))
