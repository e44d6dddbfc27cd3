"""How good the schedules are, on the default target. The figures are predicted, not timed."""

import math
from statistics import geometric_mean, median, quantiles

import pytest

import qcompiler as qc
from qcompiler.calibrating.measurements import read_measurements
from qcompiler.tflite.reader import read_model
from tests.support.shared import SHARED, ZOO_NAMES, export_path, model_path, needs_shared, zoo_path

pytestmark = needs_shared

UNET = "unet_int8"


def least_traffic(path):
    """Return the bytes of the constants, the inputs and the outputs."""
    graph = read_model(path).subgraphs[0]
    constants = {tensor for node in graph.nodes for tensor in node.present_inputs}
    edges = sum(math.prod(tensor.shape) for tensor in graph.inputs + graph.outputs)
    return edges + sum(tensor.data.nbytes for tensor in constants if tensor.data is not None)


@pytest.mark.parametrize("megabytes", [8, 1])
def test_mobilenet_v2_spills_nothing(megabytes):
    assert (
        qc.compile(
            model_path("mobilenet_v2_224_int8"), runtime="qnn", vtcm_mb=megabytes
        ).summary.spill_bytes
        == 0
    )


@pytest.mark.parametrize(
    ("name", "megabytes", "qualcomms_bytes"),
    [
        ("densenet121_int8", 1, 0.85e6),
        pytest.param("resnet50_int8", 1, 0.85e6, marks=pytest.mark.full),
        pytest.param("inception_v3_int8", 1, 0.79e6, marks=pytest.mark.full),
        pytest.param(UNET, 8, 108e6, marks=pytest.mark.full),
    ],
)
def test_the_spill_area_is_no_larger_than_qualcomms(name, megabytes, qualcomms_bytes):
    assert (
        qc.compile(zoo_path(name), runtime="qnn", vtcm_mb=megabytes).summary.spill_buffer_bytes
        <= qualcomms_bytes
    )


@pytest.fixture(scope="module")
def summaries():
    names = (name for name in ZOO_NAMES if name.endswith("int8"))
    return {name: qc.compile(zoo_path(name), runtime="qnn").summary for name in names}


@pytest.mark.full
@pytest.mark.xfail(strict=True, reason="not met: see Bounds in docs/latency.md")
def test_the_zoo_is_near_its_lower_bounds(summaries):
    slack = [summary.cycles / summary.lower_bound_cycles for summary in summaries.values()]
    assert geometric_mean(slack) <= 1.15
    assert max(slack) <= 1.35


@pytest.mark.full
def test_the_zoo_moves_little_more_than_it_must(summaries):
    spilling = {name for name, summary in summaries.items() if summary.spill_bytes}
    assert spilling <= {UNET, "ffnet_40s_int8"}  # Qualcomm's compiler spills more of both.
    traffic = [
        (summary.ddr_read_bytes + summary.ddr_write_bytes) / least_traffic(zoo_path(name))
        for name, summary in summaries.items()
        if name != UNET
    ]
    assert geometric_mean(traffic) <= 1.15


def test_waiting_is_a_small_part_of_mobilenet_v2():
    context = qc.compile(zoo_path("mobilenet_v2_int8"), runtime="qnn")
    waiting = sum(node["waiting_cycles"] for node in context.report.nodes)
    assert 0 < waiting < 0.3 * context.summary.cycles


def test_transposes_are_a_small_part_of_a_pytorch_export():
    context = qc.compile(export_path("mobilenetv3_fp32"), runtime="qnn")
    moves = [n["cycles"] for n in context.report.nodes if n["op"] in ("TRANSPOSE", "RESHAPE")]
    assert moves and sum(moves) < 0.3 * context.summary.cycles


@pytest.mark.full
def test_the_default_target_predicts_its_measurements():
    """These rows were fitted, so this only shows a compiler that has drifted from its figures."""
    rows = [row for row in read_measurements(SHARED / "zoo/latency.csv") if row.target == "sm8650"]
    summaries = (qc.compile(zoo_path(row.model.name), runtime="qnn").summary for row in rows)
    errors = [abs(s.latency_ms / r.milliseconds - 1) for s, r in zip(summaries, rows, strict=True)]
    assert median(errors) <= 0.12 and quantiles(errors, n=10)[-1] <= 0.3
