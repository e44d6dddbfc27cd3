"""The real files that Qualcomm's compiler splits or refuses. `benchmarks/optimize.py` asks it."""

import csv

import pytest

import qcompiler as qc
from tests.support.shared import SHARED, export_path, input_shapes, model_path

TABLE = SHARED / "peers" / "verdicts.csv"
PATHS = {"models": model_path, "exports": export_path}
WITH_STATE = ("_lstm_", "svdf", "lyra", "wakeword")
FILES = [
    pytest.param(row, id=name, marks=() if name == "kws_ds_cnn_16x8" else pytest.mark.full)
    for row in csv.DictReader(TABLE.read_text().splitlines() if TABLE.exists() else [])
    if row["folder"] in PATHS and (row["cpu_nodes"] or row["compiles"] != "yes")
    if not any(word in (name := row["model"]) for word in WITH_STATE)
]
SLOWER = {
    "smollm2_2l_fp32": "Right results cost its decode step 0.4%: a masked update writes each whole "
    "cache back, and the angles are worked out in int32."
}


@pytest.fixture(scope="module", params=FILES)
def row(request):
    return request.param


@pytest.fixture(scope="module")
def result(row):
    path = PATHS[row["folder"]](row["model"])
    return qc.optimize(path, allow="rounding", input_shapes=input_shapes(path))


def test_the_npu_takes_it_whole_and_a_second_run_changes_nothing(result):
    for before, after in result.signatures.values():
        assert (after.obstacles, after.partitions, after.miscomputed) == ((), 1, ())
        # Only what no remedy promised to repair is left.
        left = [own.op for own in before.fallbacks if "qcompiler optimize" not in own.remedy]
        assert {own.op for own in after.fallbacks} <= {*left}
        assert len(after.fallbacks) <= 2
    assert qc.optimize(result.model, allow="rounding").changes == []


def test_a_file_that_compiled_gets_no_slower(row, result, request):
    if reason := SLOWER.get(row["model"]):
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
    for before, after in result.signatures.values():
        assert before.obstacles or after.latency_ms <= before.latency_ms
