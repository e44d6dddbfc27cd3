"""Each real model and each case with default options: what is delegated, and is it right."""

import wave
from collections import Counter

import numpy as np
import pytest

import qcompiler as qc
from qcompiler.passes.tfl.backends import DELEGATE_OPS
from qcompiler.tflite.reader import read_model
from qcompiler.verifying.verify import verify_context
from tests.support.compare import LEAST_DECIBELS, assert_same, decibels
from tests.support.oracle import random_inputs, reference_outputs
from tests.support.plugins import example
from tests.support.shared import (
    CASE_NAMES,
    MODEL_NAMES,
    SHARED,
    input_shapes,
    model_path,
    needs_shared,
)

pytestmark = needs_shared

OFF_LIST = "off the list"
STATE, CONTROL_FLOW, RESTRICTION = "stateful", "control flow", "a listed restriction"

# Delegated nodes, all nodes, and the cause for each one that is left.
PLACEMENT = {
    "attention_composite_fp32": (8, 8, {}),
    "attention_matmul_16x8": (4, 4, {}),
    "basic_pitch_fp32": (222, 222, {}),
    "birdcall_attention_int8": (106, 106, {}),
    "blazeface_full_sparse_192_fp16": (388, 388, {}),
    "blazeface_short_128_fp16": (164, 164, {}),
    "deeplab_v3_mnv2_513_uint8": (72, 72, {}),
    "dtln_stage1_while_fp32": (13, 15, {CONTROL_FLOW: 2}),
    "dtln_stage2_dynrange": (60, 60, {}),
    "face_landmark_192_fp16": (210, 210, {}),
    "fastestdet_shufflenet_220_int8": (224, 224, {}),
    "keyword_svdf_int8": (8, 15, {STATE: 7}),
    "kws_ds_cnn_16x8": (14, 14, {}),
    "lyra_encoder_int8": (109, 152, {STATE: 42, CONTROL_FLOW: 1}),
    "micro_speech_int8": (4, 4, {}),
    "mlperf_tiny_anomaly_int8": (10, 10, {}),
    "mlperf_tiny_kws_dynrange": (13, 13, {}),
    "mlperf_tiny_kws_int8": (13, 13, {}),
    "mlperf_tiny_resnet8_fp32": (16, 16, {}),
    "mlperf_tiny_resnet8_int8": (16, 16, {}),
    "mlperf_tiny_vww_int8": (31, 31, {}),
    "mnist_cnn_weightonly_int8": (9, 9, {}),
    "mnist_lstm_fp32": (4, 4, {}),
    "mnist_lstm_int8": (4, 4, {}),
    "mobilenet_v1_025_224_fp32": (31, 31, {}),
    "mobilenet_v1_025_224_uint8": (31, 31, {}),
    "mobilenet_v1_100_224_features_uint8": (28, 28, {}),
    "mobilenet_v2_035_96_embedder_dynrange": (66, 66, {}),
    "mobilenet_v2_224_int8": (68, 68, {}),
    "mobilenet_v2_224_uint8": (65, 65, {}),
    "movenet_lightning_192_int8": (157, 157, {}),
    "ncnet_superres_x3_int8": (14, 14, {}),
    "rnnoise_int8": (68, 68, {}),
    "selfie_segmentation_256_fp16": (246, 246, {}),
    "ssd_mobilenet_v1_300_uint8": (64, 64, {}),
    "ssd_mobilenet_v3_320_int8": (174, 174, {}),
    "style_transfer_384_int8": (295, 295, {}),
    "text_sentiment_fp32": (5, 5, {}),
    "toy_llm_kv_cache_fp32": (97, 97, {}),
    "unet_person_128_dynrange": (36, 51, {RESTRICTION: 15}),
    "wakeword_okay_nabu_int8": (36, 55, {STATE: 18, CONTROL_FLOW: 1}),
    "yamnet_int8": (44, 47, {OFF_LIST: 2, RESTRICTION: 1}),
    "yolo_fastest_face_320_int8": (113, 113, {}),
}
# The partly quantized models that miss 35 dB (docs/verifying.md), and where each first does.
MISSES = {"unet_person_128_dynrange": 17, "yamnet_int8": 21}


def compiled(name, **options):
    packages = [example("transpose_conv_bias")] if name.startswith("selfie") else []
    options["input_shapes"] = input_shapes(name)
    blob = qc.compile(model_path(name), runtime="qnn", op_packages=packages, **options).to_bytes()
    return qc.load(blob, op_packages=packages)


def causes(path, summary):
    """Work out from the file, not from our own rules, why each fallback is bound to be one."""
    nodes, found = read_model(path).subgraphs[0].nodes, Counter()
    for node in (nodes[fallback.node] for fallback in summary.fallbacks):
        tensors = [*node.present_inputs, *node.outputs]
        types = [tensor.type for tensor in node.present_inputs]
        if node.called_subgraphs:
            found[CONTROL_FLOW] += 1
        elif any(tensor.is_variable or tensor.type == "RESOURCE" for tensor in tensors):
            found[STATE] += 1
        elif node.op not in DELEGATE_OPS:
            found[OFF_LIST] += 1
        elif types[:2] == ["FLOAT32", "UINT8"] or types[0] == "COMPLEX64":
            found[RESTRICTION] += 1
        else:
            found[f"no cause for {node}"] += 1
    return found


def test_the_table_covers_the_folder():
    assert sorted(PLACEMENT) == MODEL_NAMES


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_a_model_is_placed_as_listed_and_is_right(name):
    path, context = model_path(name), compiled(name)
    summary, result = context.summary, verify_context(context, path)
    assert (summary.nodes_delegated, summary.nodes, causes(path, summary)) == PLACEMENT[name]
    assert result.ok == (name not in MISSES), str(result)
    assert result.first_overflow is None
    if name in MISSES:
        assert result.first_difference.node == MISSES[name]
        assert min(x.isolated.snr_db for x in result.layers if x.isolated) > LEAST_DECIBELS


@pytest.mark.parametrize("name", MISSES)
def test_a_miss_is_exact_without_fp16_and_litert_misses_too_from_an_fp16_input(name):
    path, context = model_path(name), compiled(name, precision="quantized")
    inputs = random_inputs(path)
    expected = reference_outputs(path, inputs, kernels="auto")
    np.testing.assert_equal(context.run(inputs), expected)
    halves = inputs[0].astype(np.float16).astype(np.float32)
    (rounded,) = reference_outputs(path, [halves], kernels="auto")
    assert decibels(rounded, expected[0]) < LEAST_DECIBELS


@pytest.mark.parametrize("name", CASE_NAMES)
def test_a_case_is_wholly_delegated_and_right(name):
    path, context = model_path(name), compiled(name, strict=True)
    inputs = random_inputs(path)
    assert_same(context.run(inputs, checked=True), reference_outputs(path, inputs))


@pytest.mark.full
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_a_small_tcm_changes_neither_the_placement_nor_the_verdict(name):
    context = compiled(name, vtcm_mb=0.25)
    result = verify_context(context, model_path(name), checked=True)
    assert context.summary.nodes_delegated == PLACEMENT[name][0]
    assert all(x.isolated.snr_db > LEAST_DECIBELS for x in result.layers if x.isolated)
    assert result.ok or name in MISSES, str(result)


def sample(name):
    return np.load(SHARED / "models" / "samples" / f"{name}.npy")


def best(name, x, count=1):
    scores = compiled(name).run([x])[0].ravel()
    order = np.argsort(-scores.astype(float), kind="stable")[:count]
    return [(int(at), scores[at].item()) for at in order]


def test_the_cheeseburger():
    burger = sample("burger_224")
    assert best("mobilenet_v2_224_int8", burger, 2) == [(934, 201), (925, 6)]
    assert best("mobilenet_v2_224_uint8", burger, 2) == [(934, 201), (932, 165)]
    assert best("mobilenet_v1_025_224_uint8", burger) == [(934, 247)]
    real = np.float32(burger / 127.5 - 1)
    assert best("mobilenet_v1_025_224_fp32", real) == [(934, pytest.approx(0.98839, abs=2e-3))]


def test_the_cats_and_dogs():
    detector = compiled("ssd_mobilenet_v1_300_uint8")
    _, classes, scores, _ = detector.run([sample("cats_and_dogs_300")])
    assert (classes[0, :5].tolist(), scores.max()) == ([16, 16, 16, 17, 17], 0.65625)


def test_the_digit():
    digit = sample("digit_7_28")
    assert best("mnist_lstm_int8", (digit ^ 128).view(np.int8)) == [(7, 127)]
    assert best("mnist_lstm_fp32", np.float32(digit / 255)) == [(7, pytest.approx(1, abs=1e-3))]


def test_the_speech():
    with wave.open(str(SHARED / "models" / "samples" / "speech_16k.wav")) as file:
        sound = np.frombuffer(file.readframes(15600), "<i2") / np.float32(32768)
    assert best("yamnet_int8", sound) == [(0, pytest.approx(0.918, abs=0.03))]
    assert compiled("yamnet_int8", precision="quantized").run([sound])[0][0, 0] == 0.91796875
