"""What the summary says of the whole model's time, and of its error."""

import re

import numpy as np
import pytest

import qcompiler as qc
from qcompiler.report import plots
from qcompiler.targets import load_target
from tests.support.models import ModelBuilder
from tests.support.shared import ROOT, zoo_path

MODEL = ROOT / "examples" / "shapes_int8.tflite"


def test_a_chip_that_runs_none_of_a_model_takes_the_cpus_time():
    whole = qc.compile(MODEL, runtime="qnn")
    none = qc.compile(MODEL, runtime="qnn", skip_nodes=range(whole.summary.nodes))
    assert (whole.summary.cpu_ms, whole.summary.npu_ms) == (0, whole.summary.latency_ms)
    summary, cpu = none.summary, load_target("sm8650").cpu
    assert (summary.npu_ms, summary.latency_ms) == (0, summary.cpu_ms)
    least = summary.macs / cpu.int8_macs_per_ns / 1e6 + summary.nodes * cpu.node_us / 1e3
    assert least <= summary.cpu_ms < 2 * least
    assert "CPU (accuracy unknown: no error was measured for the CPU, which takes 100%" in str(
        summary
    )
    figures = {row["figure"]: row for row in qc.compare(whole, none).figures}
    assert figures["latency_ms"]["ratio"] == summary.cpu_ms / whole.summary.npu_ms
    assert (figures["cpu_ms"]["after"], figures["latency_is_partial"]["after"]) == (
        summary.cpu_ms,
        True,
    )


def test_a_blob_keeps_the_cpu_of_its_target():
    slow, fast = (
        qc.compile(MODEL, runtime="qnn", target=name, skip_nodes=[0])
        for name in ("qcs6490", "sm8850")
    )
    assert qc.load(slow.to_bytes()).summary.cpu_ms == slow.summary.cpu_ms > fast.summary.cpu_ms
    assert slow.summary.latency_ms == slow.summary.npu_ms + slow.summary.cpu_ms


@pytest.mark.parametrize(
    ("options", "caveat"),
    [
        ({"vtcm_mb": 1}, "less VTCM"),
        ({"hvx_threads": 1}, "fewer HVX threads"),
        ({"performance_mode": "balance"}, "clocks below burst"),
        ({"target": "sm7550"}, "borrowed from qcs6490"),
        ({"target": "sm8250"}, "this target, which is uncalibrated"),
        ({"target": ROOT / "tests/released/1/target.toml"}, "of an earlier release"),
    ],
)
def test_no_error_is_stated_where_nothing_was_measured(options, caveat):
    summary = qc.compile(MODEL, runtime="qnn", **options).summary
    assert summary.latency_error is None and caveat in summary.latency_caveat
    assert "typically" not in str(summary) + summary._repr_html_()


def test_no_error_is_stated_for_4_bit_weights():
    builder = ModelBuilder()
    x, y = builder.input((1, 64), "int8", scale=0.1), builder.tensor((1, 32), "int8", scale=0.5)
    weights = builder.constant(np.ones((32, 64), np.int8), "int4", scale=0.01)
    builder.op("FULLY_CONNECTED", [x, weights, None], y)
    summary = qc.compile(builder.build([y]), runtime="qnn", strict=True).summary
    assert summary.latency_error is None and "4 bits" in summary.latency_caveat


@pytest.mark.parametrize(
    ("name", "kind"),
    [("mobilenet_v2_int16", "int16_cnn"), ("bert_minilm_l6_float32", "float_transformer")],
)
def test_the_error_is_that_of_the_models_kind(name, kind):
    summary = qc.compile(zoo_path(name), runtime="qnn", optimization="prepare").summary
    assert summary.latency_error == load_target("sm8650").errors_by_kind[kind]


def test_a_copy_of_a_target_file_keeps_its_error_until_a_figure_is_edited(tmp_path):
    text, path = load_target("sm8650").path.read_text(), tmp_path / "mine.toml"
    path.write_text(text.replace("sm8650", "mine"))
    assert qc.compile(MODEL, runtime="qnn", target=path).summary.latency_error.median > 0
    path.write_text(re.sub(r"clock_ghz = .*", "clock_ghz = 3.0", text))
    summary = qc.compile(MODEL, runtime="qnn", target=path).summary
    assert summary.latency_error is None and "edited" in summary.latency_caveat


def test_the_roofline_of_float16_products_has_the_fp16_peak():
    m = ModelBuilder()
    sides = [m.input((1, 1024, 1024), "float16") for _ in range(2)]
    model = m.build(m.op("BATCH_MATMUL", sides, m.tensor((1, 1024, 1024), "float16")))
    half = qc.compile(model, runtime="qnn", strict=True, optimization="prepare")
    machine = load_target("sm8650").machine
    peak = machine.hmx_fp16_macs + machine.hvx_macs * machine.hvx_threads
    assert half.summary.roofline_cycles == int(1024**3 / peak + machine.graph_cycles)
    limit = plots.roofline(half.report._analysis).renderers[-1]
    assert limit.data_source.data["y"][-1] == machine.hmx_fp16_macs
