"""CONV_2D and its transposed and 3-D kin, from model to results."""

import numpy as np
import pytest

import qcompiler as qc
from tests.support.compare import assert_matches_litert, decibels
from tests.support.oracle import random_inputs, reference_outputs
from tests.support.outcomes import assert_refused, ops_of
from tests.support.products import product_model, quantized

KINDS = ["int8", "uint8", "16x8", "float"]
TINY = 0.125


def strides(height, width):
    return {"stride_h": height, "stride_w": width}


def dilations(height, width):
    return {"dilation_h_factor": height, "dilation_w_factor": width}


def conv(kind, shape, weights, **options):
    return product_model("CONV_2D", kind, shape, weights, **options)


def transposed(kind, shape, weights, result, **options):
    return product_model("TRANSPOSE_CONV", kind, shape, weights, result=result, **options)


@pytest.mark.parametrize("kind", [*KINDS, "int4", "16x4", "16x8-narrow"])
def test_every_type_tiles(kind):
    options = {"fused_activation_function": "RELU6"} | strides(2, 1) | dilations(1, 2)
    model = conv(kind, (2, 19, 13, 37), (70, 3, 2, 37), **options)
    assert "q::HmxConv" in ops_of(assert_matches_litert(model, vtcm_mb=TINY))


@pytest.mark.parametrize(
    ("kind", "shape", "weights", "options"),
    [
        ("int8", (1, 45, 39, 3), (40, 7, 7, 3), strides(2, 2)),
        ("uint8", (1, 33, 30, 3), (8, 3, 3, 3), strides(2, 2) | {"padding": "VALID"}),
        ("int8", (1, 160, 144, 3), (40, 16, 16, 3), strides(16, 16)),
        ("16x8", (1, 49, 10, 1), (64, 10, 4, 1), strides(2, 2)),
        ("float", (1, 1, 3000, 1), (1, 1, 250, 1), strides(1, 2)),
        ("uint8", (1, 30, 30, 5), (33, 9, 9, 5), dilations(2, 1)),
    ],
)
def test_shallow_layers_are_folded(kind, shape, weights, options):
    context = assert_matches_litert(conv(kind, shape, weights, **options), vtcm_mb=0.25)
    assert "q::Im2Col" in ops_of(context)


@pytest.mark.parametrize(
    ("kind", "groups", "depth", "outputs"),
    [("int8", 32, 4, 4), ("uint8", 20, 8, 4), ("float", 3, 48, 16), ("int8", 3, 5, 7),
     ("16x8", 2, 64, 64), ("int8", 40, 1, 1)],
)  # fmt: skip
def test_groups(kind, groups, depth, outputs):
    model = conv(kind, (1, 17, 9, groups * depth), (groups * outputs, 3, 3, depth))
    assert_matches_litert(model, vtcm_mb=0.25)


def test_groups_cost_less_than_a_dense_layer():
    models = (conv("int8", (1, 56, 56, 256), (256, 3, 3, depth)) for depth in (8, 256))
    grouped, dense = (qc.compile(model, runtime="qnn").summary.cycles for model in models)
    assert grouped < 0.6 * dense


@pytest.mark.parametrize(
    ("kind", "shape", "weights", "options"),
    [
        *((kind, (1, 9, 4, 500), (33, 3, 3, 500), {}) for kind in KINDS),
        ("int8", (1, 40, 40, 20), (8, 3, 3, 20), dilations(30, 30)),
        ("int8", (1, 5, 5, 20), (8, 11, 13, 20), {}),
        ("uint8", (1, 100, 100, 33), (8, 2, 2, 33), strides(13, 13)),
    ],
)
def test_windows_larger_than_tcm(kind, shape, weights, options):
    assert_matches_litert(conv(kind, shape, weights, **options), vtcm_mb=TINY)


@pytest.mark.parametrize("kind", ["int8", "float"])
@pytest.mark.parametrize("depth", [6, 12])
def test_computed_weights_and_bias(kind, depth):
    model = conv(kind, (1, 9, 9, 12), (10, 3, 3, depth), computed=["weights", "bias"])
    assert_matches_litert(model)


def test_a_pad_becomes_part_of_the_window():
    def pad(m, x):
        amounts = m.constant([[0, 0], [3, 1], [2, 4], [0, 0]])
        return m.op("PAD", [x, amounts], m.tensor(None, "int8", **quantized("int8", 4)))

    model = conv("int8", (1, 9, 9, 20), (8, 3, 3, 20), before=pad, padding="VALID")
    assert "q::QNN_Pad" not in ops_of(assert_matches_litert(model))


@pytest.mark.parametrize(
    ("depth", "options", "op"),
    [
        (3, {"short_conv_hmx": False}, "q::HvxConv"),
        (32, {"short_conv_hmx": False}, "q::HmxConv"),
        (32, {"target": "sm8250"}, "q::HvxConv"),
    ],
)
def test_the_unit(depth, options, op):
    model = conv("uint8", (1, 40, 40, depth), (24, 3, 3, depth))
    assert ops_of(assert_matches_litert(model, **options)) - {"q::Copy"} == {op}


@pytest.mark.parametrize(
    ("kind", "shape", "weights", "result", "options"),
    [
        ("int8", (1, 20, 23, 40), (32, 2, 2, 40), (1, 40, 46, 32), strides(2, 2)),
        ("uint8", (2, 7, 9, 5), (6, 3, 4, 5), (2, 13, 27, 6), strides(2, 3)),
        ("16x8", (1, 7, 5, 9), (3, 5, 1, 9), (1, 17, 13, 3), strides(2, 3) | {"padding": "VALID"}),
        ("float", (1, 9, 9, 8), (4, 3, 3, 8), (1, 9, 9, 4), {"fused_activation_function": "RELU"}),
        ("int8", (1, 1, 1, 8), (4, 3, 2, 8), (1, 4, 5, 4), strides(16000, 16000)),
        ("16x8", (1, 4, 4, 8), (4, 8, 8, 8), (1, 16, 16, 4), strides(4, 4) | {"bias": False}),
        (
            "int8",
            (1, 6, 6, 8),
            (4, 3, 3, 8),
            (1, 12, 12, 4),
            strides(2, 2) | {"computed": ["weights"]},
        ),
    ],
)
def test_transposed(kind, shape, weights, result, options):
    assert_matches_litert(transposed(kind, shape, weights, result, **options), vtcm_mb=TINY)


@pytest.mark.parametrize(
    ("weights", "result", "options"),
    [
        ((3, 3, 2, 5, 7), None, {"stride_d": 2}),
        ((2, 1, 3, 5, 7), None, {"dilation_d_factor": 3, "padding": "VALID", "bias": False}),
        ((3, 2, 3, 4, 5), (2, 12, 9, 23, 4), {"stride_d": 2, "stride_w": 2}),
        ((2, 2, 2, 4, 5), (2, 6, 18, 12, 4), {"stride_h": 2} | dilations(3, 2)),
    ],
)
def test_three_dimensions(weights, result, options):
    op = "CONV_3D_TRANSPOSE" if result else "CONV_3D"
    model = product_model(op, "float", (2, 6, 9, 12, 5), weights, result=result, **options)
    assert_matches_litert(model, vtcm_mb=TINY)


def test_each_gpu_precision_rounds_more_than_the_last():
    model = conv("float", (1, 8, 8, 128), (16, 3, 3, 128))
    inputs = random_inputs(model)
    (expected,) = reference_outputs(model, inputs)
    contexts = (
        qc.compile(model, runtime="qnn", backend="gpu", precision=p)
        for p in ("fp32", "hybrid", "fp16")
    )
    single, hybrid, half = (decibels(context.run(inputs)[0], expected) for context in contexts)
    assert single > 110 > hybrid > half + 10 > 45


def random_model(rng):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    kind, kernel = pick(*KINDS), (pick(1, 1, 2, 3, 3, 5), pick(1, 1, 2, 3, 3, 7))
    depth, outputs = pick(1, 3, 8, 17, 32, 64, 130), pick(1, 4, 16, 32, 50, 100)
    sizes, steps = (
        [pick(1, 2, 7, 16, 21, 70) for _ in range(2)],
        [pick(1, 1, 2, 3) for _ in range(2)],
    )
    options = strides(*steps) | {"fused_activation_function": pick("NONE", "RELU", "RELU6")}
    batch = pick(1, 1, 1, 3)
    if rng.random() < 0.25:
        result = [size * step - rng.integers(step) for size, step in zip(sizes, steps, strict=True)]
        shapes = (batch, *sizes, depth), (outputs, *kernel, depth), (batch, *result, outputs)
        return transposed(kind, *shapes[:2], [int(size) for size in shapes[2]], **options)
    gaps, groups = (pick(1, 1, 2, 9), pick(1, 1, 3)), pick(1, 1, 1, 2, 5)
    if all(size > (k - 1) * gap for size, k, gap in zip(sizes, kernel, gaps, strict=True)):
        options["padding"] = pick("SAME", "VALID")
    shapes = (batch, *sizes, depth * groups), (outputs * groups, *kernel, depth)
    return conv(kind, *shapes, **options, **dilations(*gaps))


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(4, 60))]
)
def test_random_layers(seed):
    rng = np.random.default_rng(seed)
    assert_matches_litert(random_model(rng), vtcm_mb=float(rng.choice([TINY / 2, 0.25, 8])))


@pytest.mark.parametrize(
    ("model", "text"),
    [
        (conv("int8", (1, 4, 4, 5), (4, 1, 1, 2)), "do not suit an input of 5"),
        (conv("int8", (1, 4, 4, 4), (3, 1, 1, 2)), "from 2 channels to 3"),
        (conv("int8", (1, 4, 4, 2), (4, 1, 1, 2), stride_w=0), "stride_w is 0"),
        (conv("16x16", (1, 4, 4, 2), (4, 1, 1, 2)), "is int16"),
        (conv("int8", (1, 4, 4, 2), (1, 1, 1, 2), weight_zero=3), "has the zero point 3"),
        (conv("int8", (1, 4, 4, 2), (4, 1, 1, 2), weight_zero=3), "is not symmetric"),
        (conv("16x8", (1, 4, 4, 2), (4, 1, 1, 2), computed=["bias"]), "is computed"),
        (transposed("int8", (1, 4, 4, 2), (4, 1, 1, 2), (1, 4, 4, 3)), "cannot give a result"),
        (transposed("int8", (1, 4, 4, 2), (4, 1, 1, 2), (1, 4, 5, 4)), "of the shape (1, 4, 5, 4)"),
        (
            product_model(
                "CONV_3D_TRANSPOSE",
                "float",
                (1, 2, 2, 2, 2),
                (3, 3, 3, 2, 2),
                result=(1, 2, 2, 2, 2),
                **dilations(9000, 9000),
            ),
            "gaps filled in",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(model, text):
    assert_refused(model, text)
