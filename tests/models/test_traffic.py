"""What moving data costs, beside the figures of Qualcomm's compiler."""

import csv
from statistics import median

import pytest

import qcompiler as qc
from tests.support.shared import (
    SHARED,
    export_path,
    fault_path,
    input_shapes,
    model_path,
    needs_shared,
)

pytestmark = needs_shared


def test_a_channel_first_export_spends_little_on_moves():
    context = qc.compile(export_path("mobilenetv3_fp32"), runtime="qnn")
    moves = [node for node in context.report.nodes if node["op"] in ("TRANSPOSE", "RESHAPE")]
    assert 0 < sum(node["cycles"] for node in moves) < 0.3 * context.summary.cycles


def test_a_product_with_a_broadcast_left_operand_holds_no_copies():
    assert qc.compile(fault_path("48"), runtime="qnn").summary.tcm_peak_bytes < 1 << 20


@pytest.mark.full
def test_where_qualcomm_spills_nothing_we_spill_nothing_and_read_as_much():
    with (SHARED / "peers" / "verdicts.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["spill_bytes"] == "0"]
    gaps = []
    for row in rows:
        name = row["model"]
        if row["folder"] == "models" and not input_shapes(name):
            summary = qc.compile(model_path(name)).summary
        elif row["folder"] == "exports":
            summary = qc.compile(export_path(name)).summary
        else:
            continue
        assert summary.spill_bytes == 0, name
        gaps.append(abs(summary.ddr_read_bytes / int(row["ddr_read_bytes"]) - 1))
    assert median(gaps) <= 0.1
