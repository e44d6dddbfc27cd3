"""`evaluate`, on variants of the example and on real exports."""

import csv
import json
import math
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import qcompiler as qc
from qcompiler.cli.main import main
from qcompiler.evaluating.measures import wilson_interval
from qcompiler.evaluating.pairing import pair_tensors
from qcompiler.evaluating.rows import best_text, mark_best
from qcompiler.litert.oracle import run_oracle_calls
from qcompiler.tflite.reader import read_model
from tests.support.models import ModelBuilder
from tests.support.reports import SCRIPT
from tests.support.shapes import FLOAT, IMAGENET, INT8, PHOTOS, broken, pictures
from tests.support.shared import export_path

PICTURES, LABELS = pictures(20)


@pytest.fixture(scope="module")
def rows():
    def top_score(outputs, expected, label):
        return outputs[0][0, label]

    variants = {"int8": INT8, "broken": broken(), "other": one_op("NEG")}
    return qc.evaluate(FLOAT, variants, zip(PICTURES, LABELS, strict=True), metric=top_score)


def one_op(op):
    model = ModelBuilder()
    return model.build([model.op(op, [model.input((1, 4))], model.tensor((1, 4)))])


def test_the_figures_are_those_of_litert_and_numpy(rows):
    stored = np.clip(np.trunc(PICTURES * 128 + np.copysign(0.5, PICTURES)), -128, 127)
    ours, theirs = (
        np.array([r.outputs[0][0] for r in run_oracle_calls(model, inputs[:, None, None])], float)
        for model, inputs in ((INT8, stored.astype("int8")), (FLOAT, PICTURES))
    )
    ours = (ours + 128) / 256
    cosines = (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
    expected = {
        "samples": 20,
        "snr_db": 10 * np.log10(np.sum(theirs**2) / np.sum((ours - theirs) ** 2)),
        "cosine": cosines.mean(),
        "top1_agreement": np.mean(ours.argmax(1) == theirs.argmax(1)),
        "accuracy": np.mean(ours.argmax(1) == LABELS),
        "metric": ours[range(20), LABELS].mean(),
        "latency_ms": qc.compile(INT8).summary.latency_ms,
        "size_bytes": INT8.stat().st_size,
    }
    assert {key: rows[1][key] for key in expected} == pytest.approx(expected, rel=1e-3)
    assert (rows[0]["model"], rows[0]["snr_db"]) == ("shapes_float.tflite", math.inf)


def test_a_broken_layer_is_found_without_names(rows):
    assert [row["quality"] for row in rows] == ["reference", "good", "ruined", None]
    assert [row["first_bad_node"] for row in rows] == [None, None, 6, None]
    assert rows.best["model"] == "int8"
    assert "Best: int8, which has the least predicted latency of the good variants." in str(rows)
    isolated = {x["node"]: x["isolated_snr_db"] for x in rows.layers if x["model"] == "broken"}
    assert isolated[6] < 5 < 25 < min(isolated[0], isolated[7])
    assert "broken departs from the reference at its node 6 (CONV_2D)" in str(rows)
    assert "its inputs have the shapes [[1, 4]]" in rows[3]["error"]


def test_twin_layers_pair_by_their_weights():
    weights = np.random.default_rng(0).normal(size=(2, 8, 8)).astype(np.float32)

    def twins(order, noise):
        model = ModelBuilder()
        x = model.input((1, 8))
        operands = [[x, model.constant(weights[at] + noise), None] for at in order]
        results = [model.op("FULLY_CONNECTED", o, model.tensor((1, 8), name="")) for o in operands]
        return read_model(model.build(results)).subgraphs[0], results

    (first, theirs), (second, ours) = twins((0, 1), 0), twins((1, 0), 0.01)
    assert pair_tensors(first, second, {0: 0}) == {0: 0, ours[0]: theirs[1], ours[1]: theirs[0]}


def test_inputs_and_outputs_pair_by_name():
    def model(names):
        built = ModelBuilder()
        given = {name: built.input((1, 4), name=name) for name in names}
        ops = {"a": "NEG", "b": "ABS"}
        return built.build(
            [built.op(ops[n], [given[n]], built.tensor((1, 4), name=ops[n])) for n in names]
        )

    data = [{"a": [1, 2, 3, 4], "b": [-5, 6, 7, 8]}]
    assert qc.evaluate(model("ab"), model("ba"), data)[1]["snr_db"] == math.inf


def test_the_best_variant_is_the_fastest_good_one_that_works_on_a_phone():
    keys = ("model", "quality", "top1_agreement", "latency_ms", "size_bytes", "cpu_nodes")
    given = [
        ("float", "reference", 1, 3, 9, 0),
        ("small", "good", 1, 5, 1, 4),
        ("whole", "good", 0.95, 2, 3, 0),
        ("rough", "degraded", 0.7, 1, 2, 0),
        ("broken", "ruined", 0, 0.1, 1, 0),
    ]
    blank = dict.fromkeys(("metric", "accuracy", "error", "obstacles"))
    table = {row[0]: dict(zip(keys, row, strict=True)) | blank for row in given}

    def verdict():
        mark_best(rows := [*table.values()])
        (best,) = (row for row in rows[1:] if row["is_best"])
        return best_text(best, rows).replace(", which has the least predicted latency of", ":")

    assert verdict() == "Best: whole: the good variants."
    table["whole"]["obstacles"] = 1
    assert verdict() == (
        "Best: small: the good variants that work on a phone as they are. "
        "It is no faster than the reference."
    )
    del table["small"]
    assert verdict().startswith("Best: whole: the good variants. It needs the remedy above")
    del table["whole"]
    assert verdict() == "Best: rough: the degraded variants. No variant is good."


def test_the_interval_is_wilsons():
    assert wilson_interval(0.9, 100) == pytest.approx((0.8256, 0.9448), abs=1e-4)
    assert wilson_interval(1.0, 24) == pytest.approx((0.8620, 1), abs=1e-4)


def test_any_workers_give_the_same_rows():
    alone = qc.evaluate(FLOAT, INT8, PICTURES, layer_samples=1, workers=1)
    assert qc.evaluate(FLOAT, INT8, PICTURES, layer_samples=1, workers=2) == alone
    with ThreadPoolExecutor(2) as threads:
        assert qc.evaluate(FLOAT, INT8, PICTURES, layer_samples=1, executor=threads) == alone


def test_samples_are_not_kept():
    def peak(count):
        tracemalloc.start()
        data = (np.ones((1, 1 << 18), np.float32) for _ in range(count))
        assert qc.evaluate(model, data=data, layer_samples=0, workers=1)[1]["samples"] == count
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    built = ModelBuilder()
    model = built.build([built.op("NEG", [built.input((1, 1 << 18))], built.tensor((1, 1 << 18)))])
    assert peak(12) + (8 << 20) > peak(48)


def test_the_command_writes_names_as_text(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    name = "=1+<img src=x>.tflite"
    Path(name).write_bytes(broken(SCRIPT))
    np.save("x.npy", PICTURES[:5])
    Path("y.csv").write_text("label\n" + "\n".join(map(str, LABELS[:5])))
    Path("m.py").write_text("def score(outputs, expected, label): return label")
    given = ["evaluate", str(FLOAT), name, "--data", "x.npy", "--labels", "y.csv"]
    assert main([*given, "--metric", "m.py:score", "-o", "e.html", "-o", "e.csv", "--json"]) == 0
    reference, variant = json.loads(capsys.readouterr().out)
    assert (reference["accuracy"], reference["snr_db"], variant["metric"]) == (1, None, 2)
    assert variant["layers"][0]["tensor"] == SCRIPT
    assert [*csv.DictReader(Path("e.csv").read_text().splitlines())][1]["model"] == f"'{name}"
    page = Path("e.html").read_text("utf-8")
    assert "&lt;img src=x&gt;" in page and "<img src=x>" not in page and SCRIPT not in page
    assert main([*given, "-o", "y.csv"]) == 1
    assert "would replace the input" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"data": None}, "give data"),
        ({"data": [PICTURES[0] * np.nan]}, r"data\[0\]: it holds NaN"),
        ({"scores": "logits"}, "choose an output of real values, from 'probabilities'"),
        ({"metric": lambda *_: 1 / 0}, r"the metric failed on data\[0\]: ZeroDivisionError"),
        ({"workers": 0}, "workers is 0"),
        ({"colour": 0}, "there is no option 'colour'"),
    ],
)
def test_a_mistake_is_one_message(keywords, message):
    with pytest.raises(qc.Error, match=message):
        qc.evaluate(FLOAT, **{"data": PICTURES[:2], "layer_samples": 0} | keywords)


@pytest.mark.full
def test_the_stock_recipes_ruin_mobilenet_v3():
    paths = [export_path(f"mobilenetv3_{kind}") for kind in ("fp32", "w8a8", "w8a16", "wo8")]
    _, w8a8, w8a16, wo8 = qc.evaluate(paths[0], paths[1:], PHOTOS, **IMAGENET)
    assert (w8a8["quality"], wo8["quality"], w8a16["first_bad_node"]) == ("ruined", "good", 10)


@pytest.mark.full
def test_it_runs_on_dask():
    from distributed import Client, LocalCluster

    local = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    local |= {"worker_dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with LocalCluster(n_workers=1, threads_per_worker=2, **local) as cluster, Client(cluster) as to:
        remote = qc.evaluate(FLOAT, INT8, PICTURES, executor=to.get_executor(pure=False))
    assert remote == qc.evaluate(FLOAT, INT8, PICTURES)


def test_state_that_became_an_input_starts_as_the_reference_does():
    m = ModelBuilder()
    start = m.subgraph()

    def total(graph):
        handle = graph.tensor((), "resource")
        return graph.op("VAR_HANDLE", [], handle, table="VarHandleOptions", shared_name="total")

    start.op("ASSIGN_VARIABLE", [total(start), start.constant([5.0, 7.0])], [])
    m.op("CALL_ONCE", [], [], table="CallOnceOptions", init_subgraph_index=start.index)
    x, handle = m.input((2,)), total(m)
    y = m.op("ADD", [x, m.op("READ_VARIABLE", [handle], m.tensor((2,)))], m.tensor((2,)))
    m.op("ASSIGN_VARIABLE", [handle, y], [])
    repaired = qc.optimize(model := m.build(y), allow=["interface"]).model
    assert len(qc.compile(repaired).inputs) == 2
    row = qc.evaluate(model, repaired, np.ones((3, 2), "f4"))[1]
    assert (row["error"], row["snr_db"]) == (None, math.inf)
