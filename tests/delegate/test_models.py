"""Every shared model gives LiteRT's bytes, through the delegate and through a reloaded blob."""

import numpy as np
import pytest

import qcompiler as qc
from qcompiler.delegate import QnnSubgraph
from tests.support.compare import assert_same
from tests.support.delegate import delegated_nodes, htp, interpreter_with, invoke
from tests.support.oracle import random_inputs, reference_calls, reference_outputs
from tests.support.shared import MODEL_NAMES, model_path

QUICK = ("keyword_svdf_int8", "wakeword_okay_nabu_int8", "mnist_lstm_int8", "micro_speech_int8")
NEEDS_A_PACKAGE, NEEDS_A_SIZE = "selfie_segmentation_256_fp16", "ncnet_superres_x3_int8"


def matrix(quick):
    names = (name for name in MODEL_NAMES if name not in (NEEDS_A_PACKAGE, NEEDS_A_SIZE))
    return [pytest.param(name, marks=() if name in quick else pytest.mark.full) for name in names]


def as_bytes(outputs):
    return [(array.dtype, array.shape, array.tobytes()) for array in outputs]


def verdicts(summary):
    return [(fallback.node, fallback.rule) for fallback in summary.fallbacks]


@pytest.mark.parametrize("name", matrix(QUICK))
def test_three_successive_calls(name):
    path = model_path(name)
    calls = [random_inputs(path, seed) for seed in range(3)]
    context = qc.load(qc.compile(path, runtime="qnn-delegate", precision="quantized").to_bytes())
    with htp() as delegate:
        interpreter = interpreter_with(path, delegate)
        assert verdicts(delegate.summary) == verdicts(context.summary)
        assert sum(map(len, delegated_nodes(delegate))) == context.summary.nodes_delegated
        for inputs, expected in zip(calls, reference_calls(path, calls), strict=True):
            assert as_bytes(invoke(interpreter, inputs)) == as_bytes(expected.outputs)
            assert as_bytes(context.run(inputs, cpu_kernels="reference")) == as_bytes(
                expected.outputs
            )


@pytest.mark.parametrize("name", matrix(["attention_composite_fp32"]))
def test_in_fp16_the_delegate_gives_what_compile_gives(name):
    path = model_path(name)
    context = qc.compile(path, runtime="qnn-delegate")
    with htp(htp_precision="fp16") as delegate:
        interpreter, inputs = interpreter_with(path, delegate), random_inputs(path)
        assert verdicts(delegate.summary) == verdicts(context.summary)
        outputs = context.run(inputs, cpu_kernels="reference")  # As the interpreter's are.
        assert as_bytes(invoke(interpreter, inputs)) == as_bytes(outputs)


@pytest.mark.parametrize("name", matrix(["keyword_svdf_int8"]))
def test_each_partition_compiles_alone_as_after_a_resize(name, monkeypatch):
    monkeypatch.setattr(QnnSubgraph, "_planned", lambda *_: None)
    path = model_path(name)
    inputs = random_inputs(path)
    with htp(htp_precision="fp16") as delegate:
        assert_same(
            invoke(interpreter_with(path, delegate), inputs),
            qc.compile(path, runtime="qnn-delegate").run(inputs, cpu_kernels="reference"),
        )


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("ncnet_superres_x3_int8", (1, 37, 50, 3)),
        ("mlperf_tiny_resnet8_int8", (3, 32, 32, 3)),
        ("birdcall_attention_int8", (2, 64, 300, 1)),
        ("kws_ds_cnn_16x8", (4, 490)),
        ("mlperf_tiny_kws_dynrange", (2, 49, 10, 1)),
        ("basic_pitch_fp32", (2, 43844, 1)),
    ],
)
def test_resized_models(name, shape):
    path = model_path(name)
    inputs = [np.resize(random_inputs(path)[0], shape)]
    expected = reference_outputs(path, inputs, input_shapes={0: shape})
    assert as_bytes(invoke(interpreter_with(path, htp()), inputs)) == as_bytes(expected)
