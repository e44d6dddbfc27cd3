"""Real architectures at every TCM size, on every target and at every level."""

import numpy as np
import pytest

import qcompiler as qc
from qcompiler.compiling.options import OPTIMIZATIONS
from qcompiler.runtime.executor import instruction_sets
from qcompiler.targets import list_targets
from tests.support.compare import LEAST_DECIBELS, assert_same, decibels
from tests.support.oracle import random_inputs, reference_outputs, reference_tensors
from tests.support.shared import ZOO_NAMES, model_path, needs_shared, zoo_path

pytestmark = needs_shared

TRAINED = (
    *(f"mlperf_tiny_{task}_int8" for task in ("anomaly", "kws", "resnet8", "vww")),
    *("mobilenet_v1_025_224_uint8", "mobilenet_v1_100_224_features_uint8"),
    *("mobilenet_v2_224_int8", "mobilenet_v2_224_uint8", "micro_speech_int8"),
)
LARGE = tuple(
    f"{name}_int8"
    for name in ("resnet50", "inception_v3", "densenet121", "squeezenet1_1", "efficientnet_b0")
)
VARIED = (
    *("mlperf_tiny_resnet8_int8", "mobilenet_v2_224_int8", "mobilenet_v2_224_uint8"),
    *("kws_ds_cnn_16x8", "yolo_fastest_face_320_int8", "birdcall_attention_int8"),
    *("shufflenet_v2_x0_5_int8", "resnet50_int8"),
)
CHAOTIC = "efficientnet_b0_float32"
NPUS = [target.name for target in list_targets() if target.backend != "gpu" and not target.lender]


def matrix(rows, quick):
    """Make parameters of which only the `quick` ones run by default."""
    return [pytest.param(*row, marks=() if row in quick else pytest.mark.full) for row in rows]


def path_of(name):
    return zoo_path(name) if name in ZOO_NAMES else model_path(name)


def assert_every_tensor_is_exact(name, **options):
    """Random inputs often give a flat output, which alone would show little."""
    path = path_of(name)
    inputs, context = (
        random_inputs(path),
        qc.load(qc.compile(path, runtime="qnn", **options).to_bytes()),
    )
    np.testing.assert_equal(context.run(inputs), reference_outputs(path, inputs))
    expected = reference_tensors(path, inputs)
    read = [t for t in context.inner_tensors(inputs, checked=True) if t.values is not None]
    for tensor in read:
        assert np.ma.allequal(tensor.values, expected[tensor.number]), tensor.spec.name
    assert len(read) >= context.summary.nodes / 3
    return context.summary


@pytest.mark.parametrize(
    ("name", "megabytes"),
    matrix(
        [(name, size) for name in TRAINED + LARGE for size in (8, 2, 1)]
        + [(name, 0.25) for name in TRAINED],
        [("mobilenet_v2_224_int8", 0.25), ("squeezenet1_1_int8", 1), ("efficientnet_b0_int8", 2)],
    ),
)
def test_a_quantized_cnn_is_exact_in_any_tcm(name, megabytes):
    summary = assert_every_tensor_is_exact(name, vtcm_mb=megabytes, strict=True)
    assert summary.tcm_peak_bytes <= megabytes * 2**20


@pytest.mark.parametrize(
    ("name",),
    matrix(
        [(name,) for name in ZOO_NAMES if name != CHAOTIC],
        [("shufflenet_v2_x0_5_int8",), ("quicksrnet_small_int8",), ("mobilenet_v2_float32",)],
    ),
)
def test_a_zoo_model_is_wholly_delegated_and_right(name):
    path = zoo_path(name)
    inputs, context = (
        random_inputs(path),
        qc.load(qc.compile(path, runtime="qnn", strict=True).to_bytes()),
    )
    expected = reference_outputs(path, inputs)
    assert all(len(np.unique(values)) > min(8, values.size // 2) for values in expected)
    if name.endswith("float32") and any(values.dtype.kind != "f" for values in expected):
        assert qc.verify(path, inputs, runtime="qnn").ok  # It tells a near tie from a wrong index.
    else:
        assert_same(context.run(inputs), expected)


@pytest.mark.full
def test_the_float_model_that_misses_does_so_in_litert_too_once_its_input_is_fp16():
    path = zoo_path(CHAOTIC)
    result, inputs = qc.verify(path, runtime="qnn", strict=True), random_inputs(path)
    first = "LOGISTIC" if instruction_sets()[0] == "amx" else "MUL"  # AMX sums in another order.
    assert not result.ok and result.first_difference.op == first
    assert min(layer.isolated.snr_db for layer in result.layers if layer.isolated) > 60
    rounded = [inputs[0].astype(np.float16).astype(np.float32)]
    outputs = (reference_outputs(path, given)[0] for given in (rounded, inputs))
    assert decibels(*outputs) < LEAST_DECIBELS


@pytest.mark.parametrize(
    ("name", "target"),
    matrix(
        [(name, target) for name in VARIED for target in NPUS],
        [("mlperf_tiny_resnet8_int8", target) for target in NPUS],
    ),
)
def test_every_target_is_exact(name, target):
    is_too_wide = target == "sm8250" and name.endswith("16x8")
    if is_too_wide:
        with pytest.raises(qc.UnsupportedError, match="8-bit"):
            qc.compile(path_of(name), runtime="qnn", target=target, strict=True)
    else:
        assert_every_tensor_is_exact(name, target=target, strict=name != "birdcall_attention_int8")


@pytest.mark.parametrize(
    ("name", "megabytes"),
    matrix([(name, size) for name in VARIED for size in (8, 1)], [(VARIED[0], 1)]),
)
def test_every_level_is_exact_and_none_is_slower_than_the_last(name, megabytes):
    cycles = [
        assert_every_tensor_is_exact(name, optimization=level, vtcm_mb=megabytes).cycles
        for level in OPTIMIZATIONS
    ]
    assert cycles == sorted(cycles, reverse=True)


@pytest.mark.parametrize(
    ("name",),
    matrix(
        [
            *[("mlperf_tiny_resnet8_fp32",), ("blazeface_short_128_fp16",)],
            *[("attention_composite_fp32",), ("mobilenet_v2_float32",)],
        ],
        [("mlperf_tiny_resnet8_fp32",)],
    ),
)
def test_the_gpu_rounds_more_at_each_lower_precision(name):
    path = path_of(name)
    inputs, snr = random_inputs(path), {}
    for precision in ("fp32", "hybrid", "fp16"):
        context = qc.compile(path, runtime="qnn", backend="gpu", precision=precision, strict=True)
        pairs = zip(context.run(inputs), reference_outputs(path, inputs), strict=True)
        snr[precision] = min(decibels(*pair) for pair in pairs)
    assert snr["fp32"] > 90 > snr["hybrid"] > LEAST_DECIBELS, snr
    assert snr["hybrid"] > snr["fp16"] > 20, snr
