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


@pytest.mark.parametrize("row", FILES)
def test_the_npu_takes_it_whole_and_a_second_run_changes_nothing(row):
    path = PATHS[row["folder"]](row["model"])
    result = qc.optimize(path, allow="rounding", input_shapes=input_shapes(path))
    for before, after in result.signatures.values():
        assert (after.obstacles, after.partitions, after.miscomputed) == ((), 1, ())
        # Only what no remedy promised to repair is left.
        left = [own.op for own in before.fallbacks if "qcompiler optimize" not in own.remedy]
        assert {own.op for own in after.fallbacks} <= {*left}
        assert len(after.fallbacks) <= 2
        assert before.obstacles or before.miscomputed or after.latency_ms <= before.latency_ms
    assert qc.optimize(result.model, allow="rounding").changes == []
