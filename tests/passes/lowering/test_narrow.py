import numpy as np
import pytest

import qcompiler as qc
from tests.support.compare import assert_matches_litert, assert_same
from tests.support.models import ModelBuilder
from tests.support.narrow import float_product, narrow_constant
from tests.support.oracle import random_inputs, reference_outputs

V79 = {"runtime": "qnn", "target": "sm8750", "strict": True}


def constant_bytes(context):
    """The weights' share of a blob, which its header gives as the offset of its index."""
    return int.from_bytes(context.to_bytes()[24:32], "little")


def compiled_like_twin(model, twin, **options):
    inputs = [x % 40 if x.dtype == np.int32 else x for x in random_inputs(twin)]
    context = qc.compile(model, **V79 | options)
    assert_same(context.run(inputs, checked=True), reference_outputs(twin, inputs))
    return context


@pytest.mark.parametrize(
    ("op", "shape", "weights", "bits", "details"),
    [
        ("FULLY_CONNECTED", (1, 512), (96, 512), 4, {}),
        ("FULLY_CONNECTED", (40, 512), (96, 512), 8, {"zero_points": True}),
        ("FULLY_CONNECTED", (40, 512), (96, 512), 2, {"dequantizes": False}),
        ("FULLY_CONNECTED", (3, 512), (96, 512), 4, {"dequantizes": False, "block": 32}),
        ("FULLY_CONNECTED", (3, 511), (96, 511), 4, {}),
        ("EMBEDDING_LOOKUP", (5,), (96, 512), 4, {"zero_points": True}),
        ("EMBEDDING_LOOKUP", (5,), (96, 512), 2, {"dequantizes": False, "block": 64}),
        ("CONV_2D", (1, 9, 9, 64), (96, 3, 3, 64), 4, {}),
        ("CONV_2D", (1, 9, 9, 64), (96, 3, 3, 64), 8, {"dequantizes": False}),
        ("BATCH_MATMUL", (2, 20, 256), (2, 256, 96), 8, {"dequantizes": False, "axis": 2}),
    ],
    ids=str,
)
def test_weights_of_float_ops_stay_narrow(op, shape, weights, bits, details):
    context = compiled_like_twin(*float_product(op, shape, weights, bits, **details))
    assert constant_bytes(context) < 1.25 * np.prod(weights) * bits / 8
    assert not context.summary.widened


@pytest.mark.parametrize(
    ("op", "shape", "weights", "details", "options", "reason"),
    [
        ("FULLY_CONNECTED", (3, 64), (40, 64), {}, {"runtime": "qnn-delegate"}, "this runtime"),
        ("FULLY_CONNECTED", (3, 64), (40, 64), {"block": 32}, {"target": "sm8650"}, "v79"),
        ("CONV_2D", (1, 5, 5, 8), (4, 3, 3, 8), {"zero_points": True}, {}, "zero points"),
        ("DEPTHWISE_CONV_2D", (1, 5, 5, 8), (1, 3, 3, 8), {"axis": 3}, {}, "no kernel"),
    ],
    ids=str,
)
def test_the_summary_says_where_weights_are_widened(op, shape, weights, details, options, reason):
    summary = compiled_like_twin(
        *float_product(op, shape, weights, 4, **details), **options
    ).summary
    ((text, nodes),) = summary.widened.items()
    assert nodes == (1,)
    assert text.startswith("int4 weights are stored as floats") and reason in text
    assert text in str(summary)


@pytest.mark.parametrize("details", [{}, {"block": 32}])
def test_rows_too_long_for_tcm_are_multiplied_in_parts(details):
    pair = float_product("FULLY_CONNECTED", (2, 8192), (33, 8192), 4, **details)
    compiled_like_twin(*pair, vtcm_mb=1 / 8)


@pytest.mark.parametrize(
    ("dtype", "bits", "rows"), [("int16", 4, 1), ("int16", 2, 9), ("int8", 2, 70)]
)
def test_narrow_integer_products_equal_litert(dtype, bits, rows):
    m = ModelBuilder()
    step = 2.0 ** (3 - 8 * np.dtype(dtype).itemsize)
    x, (weights, _) = m.input((rows, 512), dtype, scale=step), narrow_constant(m, (96, 512), bits)
    model = m.build(m.op("FULLY_CONNECTED", [x, weights, None], m.tensor(None, dtype, scale=step)))
    assert constant_bytes(assert_matches_litert(model, **V79)) < 1.25 * 96 * 512 * bits / 8


def test_dynamic_range_products_are_verified_as_weight_only_and_only_qnn_takes_them():
    model, _ = float_product("FULLY_CONNECTED", (3, 512), (96, 512), 4, dequantizes=False)
    result = qc.verify(model, **V79)
    assert result.ok
    assert result.outputs[0].accumulated.snr_db > 60  # LiteRT's 8-bit inputs would give under 50.
    fallbacks = qc.compile(model, runtime="qnn-delegate").summary.fallbacks
    assert [fallback.rule for fallback in fallbacks] == ["dynamic-range"]


@pytest.mark.parametrize("dtype", ["int4", "int8", "float32"])
def test_signatures_that_tile_a_weight_differently_share_it(dtype):
    main, shape = ModelBuilder(), (1024, 512)
    kind, quant = ("float32", {}) if dtype == "float32" else ("int16", {"scale": 0.01})
    for m, rows in ((main, 1), (main.subgraph(), 200)):
        values = np.random.default_rng(0).integers(-7, 8, shape) * (1 if quant else 0.01)
        inputs = [m.input((rows, 512), kind, **quant), m.constant(values, dtype, **quant), None]
        m.set_outputs(y := m.op("FULLY_CONNECTED", inputs, m.tensor(None, kind, **quant)))
        m.signature(f"rows_{rows}", {"x": inputs[0]}, {"y": y})
    context = qc.compile(main.build(), vtcm_mb=1, **V79)
    stored = np.prod(shape) * {"int4": 0.5, "int8": 1, "float32": 2}[dtype]
    assert len(context._blob.constants) > 10
    assert constant_bytes(context) < 1.15 * stored
    blob = context.to_bytes()
    assert qc.load(blob).to_bytes() == blob
