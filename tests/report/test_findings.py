"""A finding's saving is that of a compile with its change, and nothing else claims one."""

import ast

import pytest

import qcompiler as qc
from tests.support import mixed
from tests.support.elementwise import Elementwise, convolved
from tests.support.reports import EXAMPLE, one_convolution, squeeze_and_excite
from tests.support.shared import model_path


def finding(context, kind):
    (found,) = [one for one in context.report.findings if one.kind == kind]
    return found


def with_change(model, found, **options):
    name, value = found.change.split("=")
    return qc.compile(model, **options | {name: ast.literal_eval(value)}).summary


def test_the_size_that_a_finding_names_ends_the_spills():
    context = qc.compile(model := squeeze_and_excite(), vtcm_mb=1 / 8)
    found = finding(context, "spills")
    roomy = with_change(model, found)
    assert roomy.spill_bytes == 0
    assert 0 < found.cost_ms == pytest.approx(context.summary.latency_ms - roomy.latency_ms)
    assert qc.compile(model, vtcm_mb=roomy.tcm_size_bytes / 2**21).summary.spill_bytes > 0


def test_partitions_cost_what_merging_them_saves():
    options = {"skip_nodes": [2], "performance_mode": "power_saver"}
    context = qc.compile(EXAMPLE, **options)
    fallback, *rest = context.report.findings
    assert (fallback.nodes, fallback.change) == ((2,), "skip_nodes=()")
    assert finding(context, "calls").title.startswith("The model is cut into 2 partitions")
    tried = [found for found in rest if found.change]
    assert {found.change for found in tried} >= {"skip_nodes=()", "performance_mode='burst'"}
    for found in tried:
        saved = context.summary.latency_ms - with_change(EXAMPLE, found, **options).latency_ms
        assert found.cost_ms == pytest.approx(saved)


def test_weights_that_wait_for_room_are_sent_to_more_vtcm():
    context = qc.compile(model_path("mobilenet_v2_224_int8"), vtcm_mb=1, optimization="prepare")
    findings = context.report._first_findings
    assert findings[0].change == "vtcm_mb=8"
    assert 64 in findings[0].nodes[:8]  # The classifier is among those shown.
    assert all("more VTCM" in found.detail for found in findings if found.kind == "weights")


def test_eight_bits_save_what_the_quantized_model_does():
    def layers(dtype):
        m = Elementwise(dtype)
        x = m.variable(1, 64, 64, 256)
        return m.build([m.apply("ADD", x, convolved(m, convolved(m, x, 256), 256))])

    wide, narrow = (qc.compile(layers(dtype), runtime="qnn") for dtype in ("float32", "int8"))
    saved = wide.summary.latency_ms - narrow.summary.latency_ms
    assert finding(wide, "quantize").cost_ms == pytest.approx(saved, rel=0.02)
    assert "quantize" not in [found.kind for found in narrow.report.findings]


def test_a_repair_saves_what_the_optimized_model_does():
    context = qc.compile(path := model_path("kws_ds_cnn_16x8"))
    fallback, found = (one for one in context.report.findings if one.change == "qcompiler optimize")
    assert (fallback.kind, found.kind) == ("fallback", "optimize")
    repaired = qc.compile(qc.optimize(path).model).summary
    assert found.cost_ms == pytest.approx(context.summary.latency_ms - repaired.latency_ms)


def test_a_blob_promises_no_saving():
    blob = qc.load(qc.compile(squeeze_and_excite(), vtcm_mb=1 / 8).to_bytes())
    assert {(found.cost_ms, found.change) for found in blob.report.findings} == {(None, None)}
    assert "not its blob" in finding(blob, "spills").detail


def test_a_file_that_was_replaced_gives_no_remedy(tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(squeeze_and_excite())
    context = qc.compile(path, vtcm_mb=1 / 8)
    path.write_bytes(one_convolution((1, 8, 8, 8), 8, 1))
    assert finding(context, "spills").cost_ms is None


def test_a_layer_that_wastes_the_matrix_unit_is_named():
    found = finding(qc.compile(one_convolution((1, 64, 64, 256), 4, 5)), "padding")
    assert found.title == "Node 0 (CONV_2D) wastes 88% of the matrix unit on padding"
    assert found.nodes == (0,)


def test_a_fallback_that_nothing_mends_comes_first_and_has_no_price():
    first, *rest = qc.compile(mixed.sandwich()).report.findings
    assert (first.kind, first.nodes, first.cost_ms, first.change) == ("fallback", (2,), None, None)
    assert first.title == "Node 2 (ATAN2) falls back to the CPU"
    assert [found.cost_ms for found in rest if "2 partitions" in found.title] == [None]
