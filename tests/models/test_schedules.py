"""How good the schedules are, on the default target. The figures are predicted, not timed."""

import math
from statistics import geometric_mean

import pytest

import qcompiler as qc
from qcompiler.tflite.reader import read_model
from tests.support.shared import ZOO_NAMES, model_path, needs_shared, zoo_path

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


@pytest.mark.full
def test_the_zoo_is_near_its_bounds():
    summaries = {
        n: qc.compile(zoo_path(n), runtime="qnn").summary for n in ZOO_NAMES if n.endswith("int8")
    }
    slack = [summary.cycles / summary.lower_bound_cycles for summary in summaries.values()]
    assert geometric_mean(slack) <= 1.15
    assert max(slack) <= 1.35
    del summaries[UNET]
    assert not any(summary.spill_bytes for summary in summaries.values())
    traffic = [
        (summary.ddr_read_bytes + summary.ddr_write_bytes) / least_traffic(zoo_path(name))
        for name, summary in summaries.items()
    ]
    assert geometric_mean(traffic) <= 1.15
