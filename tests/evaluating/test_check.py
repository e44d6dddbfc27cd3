"""`qcompiler check`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import qcompiler as qc
from qcompiler.cli.main import main
from tests.support.mixed import on_the_cpu
from tests.support.models import ModelBuilder
from tests.support.shapes import FLOAT, INT8, broken, pictures


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    """Return a function that gives the command's status and its text, in a project's folder."""
    monkeypatch.chdir(tmp_path)
    Path("pyproject.toml").touch()
    shutil.copy(INT8, "m.tflite")
    np.savez("data.npz", *pictures(10)[:1], label=pictures(10)[1])

    def run(*arguments):
        return main(["check", *map(str, arguments)]), "".join(capsys.readouterr())

    return run


def test_each_miss_is_named(check):
    assert check("m.tflite", "--max-latency-ms", 1, "--max-cpu-nodes", 0)[0] == 0
    budgets = ["--max-partitions", 1, "--max-cpu-nodes", 0, "--max-size-mb", 0.01]
    status, text = check("m.tflite", *budgets, "--skip-nodes", 5, "--max-latency-ms", 0.001)
    misses = [line.split(": ")[1] for line in text.splitlines() if line.startswith("FAILS")]
    assert (status, misses) == (3, ["latency", "partitions", "CPU nodes", "size"])
    assert "FAILS: partitions: 2 is over the budget of 1" in text


def test_an_obstacle_always_fails(check):
    model = ModelBuilder()
    result = model.op("ABS", [model.input((4,), name="")], model.tensor((4,), name=""))
    Path("`a`|@b.tflite").write_bytes(model.build([result]))
    status, text = check("`a`|@b.tflite", "--markdown")
    assert status == 3
    assert text.startswith("### `` `a`|@b.tflite `` on `sm8650, litert` **fails**\n")
    assert "\n| latency | " in text and "obstacle [tensor-names]" in text


def test_a_baseline_allows_only_so_much(check):
    given = ["--baseline", "base.json", "--reference", FLOAT, "--data", "data.npz"]
    assert "store one with --update-baseline" in check("m.tflite", *given)[1]
    assert check("m.tflite", *given, "--update-baseline")[0] == 0
    stored = json.loads(Path("base.json").read_text())
    stored["models"]["m.tflite"]["figures"]["latency_ms"] /= 1.04
    Path("base.json").write_text(json.dumps(stored))
    assert check("m.tflite", *given, "--max-regression", "5%")[0] == 0
    Path("m.tflite").write_bytes(broken("x"))
    status, text = check("m.tflite", *given, "--max-regression", "0.03", "--json")
    figures = json.loads(text)["models"][0]["figures"]
    missed = [name for name, figure in figures.items() if not figure["ok"]]
    assert (status, missed) == (3, ["latency_ms", "accuracy", "top1_agreement", "snr_db"])
    assert "the baseline holds accuracy" in check("m.tflite", *given[:2])[1]
    assert "is for sm8650" in check("m.tflite", *given[:2], "--target", "sm8550")[1]
    Path("other.json").write_text("{}")
    assert check(INT8, "--baseline", "other.json", "--update-baseline")[0] == 1
    assert Path("other.json").read_text() == "{}"


def test_budgets_come_from_the_nearest_project(check, monkeypatch):
    Path("pyproject.toml").write_text(
        '[tool.qcompiler.check]\nmax-latency-ms = 1\ntarget = "sm8550"\ndata = "data.npz"\n'
        '[tool.qcompiler.check.models."m.tflite"]\nmax_latency_ms = 0.001\nmin-accuracy = "80%"\n'
    )
    Path("inner").mkdir()
    monkeypatch.chdir("inner")
    status, text = check()
    assert (status, text.count("FAILS: "), "on sm8550" in text) == (3, 1, True)
    assert check("../m.tflite", "--max-latency-ms", 2)[0] == 0


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("max-latncy-ms = 1", "did you mean max-latency-ms?"),
        ("max-latency-ms = nan", "max_latency_ms is nan: give a number"),
        ("max-regression = 5", "give a share, such as 0.05 or 5%"),
        ("min-accuracy = 90", "give a share"),
        ("min-snr-db = 20\ndata = 'data.npz'", "needs samples (--data), the float model"),
        ("[tool.qcompiler.chek]", "budgets go in [tool.qcompiler.check]"),
        ("baseline = 5", "baseline is 5: give text"),
        ("max-size-mb = 1,5", "cannot use"),
    ],
)
def test_a_doubtful_budget_is_an_error(check, setting, message):
    Path("pyproject.toml").write_text(f"[tool.qcompiler.check]\n{setting}\n")
    status, text = check("m.tflite")
    assert (status, message in text) == (1, True), text


def test_the_function_takes_the_same_budgets():
    result = qc.check(INT8, max_partitions=0)
    assert (result.ok, result.misses) == (False, ["partitions: 1 is over the budget of 0"])


def test_every_signature_is_held_to_the_budgets():
    first = ModelBuilder()
    for m, key in ((first, "prefill"), (first.subgraph(), "decode")):
        x = m.input((1, 4), name=f"{key}_x")
        y = m.op("ABS", [x], m.tensor((1, 4))) if m is first else on_the_cpu(m, x, (1, 4))
        m.set_outputs([y])
        m.signature(key, {"x": x}, {"y": y})
    result = qc.check(model := first.build(), max_cpu_nodes=0)
    assert result.misses == ["CPU nodes: 1 is over the budget of 0"]
    assert "worst of 2 signatures" in str(result)
    assert qc.check(model, max_cpu_nodes=0, signature="prefill").ok


def test_accuracy_is_held_in_every_signature(tmp_path):
    def model(last):
        first = ModelBuilder()
        for m, key, op in ((first, "encode", "ABS"), (first.subgraph(), "decode", last)):
            x = m.input((1, 3 if m is first else 4), name=f"{key}_x")
            m.set_outputs([y := m.op(op, [x], m.tensor(m.graph.tensors[x].shape))])
            m.signature(key, {"x": x}, {"y": y})
        return first.build()

    given = {"reference": model("ABS"), "data": tmp_path, "min_snr_db": 20}
    (tmp_path / "encode").mkdir()
    np.save(tmp_path / "encode" / "1.npy", np.ones(3))
    with pytest.raises(qc.OptionError, match="no folder for 'decode'"):
        qc.check(model("NEG"), **given)
    assert qc.check(model("NEG"), signature="encode", **given).ok
    (tmp_path / "decode").mkdir()
    np.save(tmp_path / "decode" / "1.npy", np.ones(4))
    assert qc.check(model("ABS"), **given).ok
    assert qc.check(model("NEG"), **given).misses == ["SNR: -6.0 dB is under the budget of 20.0 dB"]


def test_one_of_several_models_does_not_borrow_a_baseline(check):
    assert check("m.tflite", "--baseline", "base.json", "--update-baseline")[0] == 0
    shutil.copy(INT8, "next.tflite")
    assert check("next.tflite", "--baseline", "base.json")[0] == 0
    status, text = check("m.tflite", "next.tflite", "--baseline", "base.json")
    assert (status, "lacks next.tflite" in text) == (1, True)
