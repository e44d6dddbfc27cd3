"""The litert runtime's verdicts on real files, against those that Qualcomm's compiler gave."""

import csv
import lzma

import pytest

import qcompiler as qc
from qcompiler.passes.tfl.plugin.verdict import plugin_verdict
from qcompiler.targets import load_target
from qcompiler.tflite.reader import read_model
from tests.support.shared import CACHE, SHARED

TABLE = SHARED / "peers" / "verdicts.csv"
ROWS = list(csv.DictReader(TABLE.read_text().splitlines())) if TABLE.exists() else []
# Its weights are in another file, which qcompiler refuses to follow.
UNREADABLE = "29_external_weights"


def source_of(row):
    """An export's skeleton is its file with blank weights, and no rule reads those."""
    name = f"{row['model']}.tflite"
    if row["folder"] != "exports":
        return SHARED / row["folder"] / name
    if (CACHE / "exports" / name).exists():
        return CACHE / "exports" / name
    with lzma.open(SHARED / "exports" / f"{name}.skeleton") as file:
        file.readline()
        return file.read()


def assert_agrees(row, obstacles, cpu_nodes, partitions):
    assert bool(obstacles) == (row["compiles"] == "no")
    if row["cpu_nodes"] != "unknown":
        assert cpu_nodes == [int(node) for node in row["cpu_nodes"].split()]
        assert partitions == int(row["partitions"])


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row["model"])
def test_the_verdict_on_a_file_is_qualcomms(row):
    if row["model"] == UNREADABLE:
        with pytest.raises(qc.Error, match="another file"):
            read_model(source_of(row))
        return
    verdict = plugin_verdict(read_model(source_of(row)), load_target("sm8650").machine)
    main = verdict.subgraphs[0]
    assert_agrees(row, verdict.obstacles, [*main.refusals], len(main.partitions))
