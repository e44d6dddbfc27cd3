"""The litert runtime's verdicts on real files, against those that Qualcomm's compiler gave."""

import csv
import lzma

import pytest

import qcompiler as qc
from qcompiler.litert.child import LiteRTError
from qcompiler.passes.tfl.plugin.verdict import plugin_verdict
from qcompiler.targets import load_target
from qcompiler.tflite.reader import read_model
from tests.support.compare import assert_same
from tests.support.oracle import random_inputs, reference_outputs
from tests.support.random_graphs import random_graph
from tests.support.shared import CACHE, SHARED, export_path

TABLE = SHARED / "peers" / "verdicts.csv"
ROWS = list(csv.DictReader(TABLE.read_text().splitlines())) if TABLE.exists() else []
# Its weights are in another file, which qcompiler refuses to follow.
UNREADABLE = "29_external_weights"
# They compile only at given sizes, and the table has the verdicts at sizes of 1.
FREE_SIZES = ("ncnet_superres_x3_int8", "47_free_length_long_window")
EXACT = ("birdcall_attention_int8", "kws_ds_cnn_16x8", "46_composite_body_has_own_scales")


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


@pytest.mark.parametrize(
    "row",
    [
        pytest.param(row, marks=() if row["model"] in EXACT else pytest.mark.full, id=row["model"])
        for row in ROWS
        if row["model"] not in (UNREADABLE, *FREE_SIZES)
    ],
)
def test_a_compile_gives_that_verdict(row):
    path = export_path(row["model"]) if row["folder"] == "exports" else source_of(row)
    context = qc.compile(path, optimization="prepare")
    summary = context.summary
    assert_agrees(row, summary.obstacles, [f.node for f in summary.fallbacks], summary.partitions)
    if row["model"] in EXACT:
        inputs = random_inputs(path)
        assert_same(context.run(inputs), reference_outputs(path, inputs, kernels="auto"))


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(first, marks=pytest.mark.full) for first in range(12, 600, 12))]
)
def test_random_graphs_stay_exact_across_literts_partitions(first):
    checked = 0
    for seed in range(first, first + 12):
        model, _ = random_graph(seed)
        inputs = random_inputs(model, seed)
        try:
            expected = reference_outputs(model, inputs, kernels="auto")
        except LiteRTError:  # It refuses some ratios of scales.
            continue
        context = qc.compile(model, optimization="prepare")
        if not context.summary.inexact_outputs:
            assert_same(context.run(inputs), expected, f"seed {seed}")
            checked += 1
    assert checked
