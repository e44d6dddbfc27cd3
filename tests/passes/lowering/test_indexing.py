"""Ops whose indices come from data or go into it, compiled and run against LiteRT."""

import numpy as np
import pytest

import qcompiler as qc
from qcompiler.errors import ExecutionError, ModelError
from tests.support.models import ModelBuilder
from tests.support.movement import QUANTIZATION, noise
from tests.support.oracle import reference_outputs


def assert_equals_litert(model, inputs, **keywords):
    """Floats must be equal too, so the inputs are to be exact in float16."""
    context = qc.compile(model, runtime="qnn", strict=True, **keywords)
    expected = reference_outputs(model, inputs)
    for checked in (False, True):
        for given, wanted in zip(context.run(inputs, checked=checked), expected, strict=True):
            np.testing.assert_array_equal(given, wanted, strict=True)


def gather_model(op, table, indices, dtype="int8", index_type="int32", **options):
    m, quantization = ModelBuilder(), QUANTIZATION.get(dtype, {})
    inputs = [m.input(table, dtype, **quantization), m.input(indices, index_type)]
    return m.build(m.op(op, inputs, m.tensor(None, dtype, **quantization), **options))


def indices_below(limits, shape, dtype="int32"):
    return np.asarray(np.random.default_rng(1).integers(0, limits, shape), dtype)


@pytest.mark.parametrize(
    ("table", "indices", "dtype", "index_type", "options"),
    [
        ((9, 5), (), "int8", "int32", {"axis": 0}),
        ((3, 9, 2), (4, 2), "int16", "int64", {"axis": 1}),
        ((2, 3, 9), (2, 700), "int64", "int16", {"axis": 2, "batch_dims": 1}),
        ((9000, 33), (3, 2000), "float32", "int32", {"axis": 0}),
        ((70, 9000), (5000,), "uint8", "int32", {"axis": 1}),
    ],
)
def test_gather(table, indices, dtype, index_type, options):
    model = gather_model("GATHER", table, indices, dtype, index_type, **options)
    inputs = [noise(table, dtype), indices_below(table[options["axis"]], indices, index_type)]
    assert_equals_litert(model, inputs, vtcm_mb=0.25)


def test_gather_nd():
    table, indices = (90, 80, 50), (7, 900, 2)
    inputs = [noise(table, "int8"), indices_below(table[:2], indices)]
    assert_equals_litert(gather_model("GATHER_ND", table, indices), inputs, vtcm_mb=0.25)


@pytest.mark.parametrize("index", [-1, 9, 2**32, -(2**63), 2**63 - 1])
def test_an_index_outside_the_table_fails_that_run_alone(index):
    context = qc.compile(
        gather_model("GATHER", (9, 5), (3,), "int8", "int64"), runtime="qnn", strict=True
    )
    table = noise((9, 5), "int8")
    with pytest.raises(ExecutionError, match=rf"node 0.*index \[{index}\] is outside a table of 9"):
        context.run([table, np.array([0, index, 8])])
    assert np.array_equal(context.run([table, np.array([0, 3, 8])])[0], table[[0, 3, 8]])


@pytest.mark.parametrize(
    ("shape", "depth", "axis", "dtype"),
    [((3, 5), 7, 0, "uint8"), ((3, 5), 7, 1, "float32"), ((4,), 100_000, -1, "int8")],
)
def test_one_hot(shape, depth, axis, dtype):
    m, quantization = ModelBuilder(), QUANTIZATION.get(dtype, {})
    on, off = (m.constant(np.array(value, dtype), **quantization) for value in (100, 3))
    inputs = [m.input(shape, "int32"), m.constant(depth), on, off]
    model = m.build(m.op("ONE_HOT", inputs, m.tensor(None, dtype, **quantization), axis=axis))
    assert_equals_litert(model, [indices_below(depth + 2, shape) - 1], vtcm_mb=0.25)


def scatter_model(indices, shape):
    m = ModelBuilder()
    updates = m.input(indices[:-1] + shape[indices[-1] :])
    inputs = [m.input(indices, "int32"), updates, m.constant(list(shape))]
    return m.build(m.op("SCATTER_ND", inputs, m.tensor()))


@pytest.mark.parametrize(
    ("indices", "shape"), [((40, 2), (3, 4)), ((5, 900, 2), (60, 70, 40)), ((4, 1), (3, 90_000))]
)
def test_scatter_adds_up_updates(indices, shape):
    updates = indices_below(99, indices[:-1] + shape[indices[-1] :], "float32")
    inputs = [updates, indices_below(shape[: indices[-1]], indices)]
    assert_equals_litert(scatter_model(indices, shape), inputs, vtcm_mb=0.25)


def test_scattering_outside_the_result_is_an_error():
    context = qc.compile(scatter_model((1, 2), (3, 4)), runtime="qnn", strict=True)
    with pytest.raises(ExecutionError, match=r"index \[0, 4\] is outside the shape \[3, 4\]"):
        context.run([np.ones(1, np.float32), np.array([[0, 4]], np.int32)])


@pytest.mark.parametrize(
    ("shape", "k", "dtype"),
    [
        ((2, 3, 300), 40, "int8"),
        ((700, 500), 3, "uint8"),
        ((200_000,), 5, "float32"),
        ((2, 9000), 9000, "int16"),
        ((9,), 1, "int64"),
    ],
)
def test_top_k_breaks_ties_as_litert_does(shape, k, dtype):
    m, quantization = ModelBuilder(), QUANTIZATION.get(dtype, {})
    results = [m.tensor(None, dtype, **quantization), m.tensor(None, "int32")]
    m.op("TOPK_V2", [m.input(shape, dtype, **quantization), m.constant(k)], results)
    assert_equals_litert(m.build(results), [noise(shape, dtype)], vtcm_mb=0.25)


def detector(boxes, dtype, **options):
    def quantized(scale, zero_point=0):
        return {"scale": scale, "zero_point": zero_point} if dtype == "uint8" else {}

    m, anchors = ModelBuilder(), noise((boxes, 4), "uint8", 5)
    inputs = [
        m.input((1, boxes, 4), dtype, **quantized(0.02, 128)),
        m.input((1, boxes, 7), dtype, **quantized(1 / 256)),
        m.constant(anchors if dtype == "uint8" else anchors / np.float32(256), **quantized(0.004)),
    ]
    options = {
        "y_scale": 10.0,
        "x_scale": 9.0,
        "h_scale": 5.0,
        "w_scale": 4.0,
        "num_classes": 6,
        "nms_score_threshold": 0.2,
        "nms_iou_threshold": 0.3,
        "max_detections": 12,
        "max_classes_per_detection": 1,
        **options,
    }
    outputs = [m.tensor() for _ in range(4)]
    return m.build(m.custom("TFLite_Detection_PostProcess", inputs, outputs, options))


@pytest.mark.parametrize(
    ("boxes", "dtype", "options"),
    [
        (300, "uint8", {}),
        (300, "uint8", {"use_regular_nms": True, "detections_per_class": 3}),
        (3, "uint8", {"use_regular_nms": True, "nms_score_threshold": 0.9, "num_classes": 7}),
        (20_000, "float32", {"max_classes_per_detection": 2}),
    ],
)
def test_detections_are_those_of_litert(boxes, dtype, options):
    rng = np.random.default_rng(2)
    scores = noise((1, boxes, 7), "uint8") if dtype == "uint8" else rng.random((1, boxes, 7), "f")
    inputs = [noise((1, boxes, 4), dtype, 1), scores]
    assert_equals_litert(detector(boxes, dtype, **options), inputs, vtcm_mb=0.25)


def test_a_detector_that_finds_nothing_gives_zeros():
    model = detector(9, "uint8", nms_score_threshold=2.0)
    context = qc.compile(model, runtime="qnn", strict=True, precision="quantized")
    results = context.run([noise((1, 9, 4), "uint8"), noise((1, 9, 7), "uint8")])
    assert [result.shape for result in results] == [(1, 12, 4), (1, 12), (1, 12), (1,)]
    assert not any(result.any() for result in results)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_detections": -1}, "max_detections is -1"),
        ({"nms_iou_threshold": 0.0}, "nms_iou_threshold is 0.0"),
        ({"num_classes": 3}, "not for 3 classes"),
        ({"y_scale": [1, 2]}, "not a map of numbers"),
    ],
)
def test_a_detector_with_bad_options_is_an_error(options, message):
    with pytest.raises(ModelError, match=message):
        qc.compile(detector(9, "uint8", **options), runtime="qnn")
