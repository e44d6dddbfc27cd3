"""No command or method loses a user's file, and paths mean what users mean by them."""

import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import qcompiler as qc
from qcompiler.cli import main, net_run, opt
from qcompiler.files import write_atomically
from qcompiler.litert.inputs import seeded_inputs
from qcompiler.targets import load_target
from tests.support.mixed import sandwich
from tests.support.models import ModelBuilder
from tests.support.plugins import EXAMPLES, chain

PROGRAMS = {"qcompiler": main.main, "qcompiler-opt": opt.main, "qtld-net-run": net_run.main}
X = np.float32([-1, 2])


def command(line):
    program, *arguments = line.split()
    return PROGRAMS[program](arguments)


def contents():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    m = ModelBuilder()
    source = m.build(m.op("ABS", [m.input((2,), name="x")], m.tensor((2,), name="y")))
    for name in ("m.tflite", "other.tflite", "model.csv"):
        Path(name).write_bytes(source)
    shutil.copy(EXAMPLES / "swish.py", "swish.py")
    shutil.copy(load_target("sm8650").path, "chip.json")
    Path("notes.txt").write_text("mine")
    Path("link.qctx").symlink_to("notes.txt")
    Path("out/Result_0").mkdir(parents=True)
    np.save("out/output_0.npy", X)
    for name in ("x.raw", "out/output_0.raw", "out/Result_0/y.raw"):
        X.tofile(name)
    Path("list").write_text("x.raw\n")
    Path("chained").write_text("out/Result_0/y.raw\n")
    Path("ir.mlir").write_text("builtin.module {}")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("qcompiler compile -o other.tflite m.tflite", "is a TFLite model, and a context blob"),
        ("qcompiler compile m.tflite -o out/../m.tflite", "replace the input m.tflite"),
        ("qcompiler compile m.tflite --op-package swish.py -o swish.py", "the input swish.py"),
        ("qcompiler compile m.tflite -o link.qctx", "a file of another kind"),
        ("qcompiler report m.tflite --target chip.json --trace chip.json", "the input chip.json"),
        ("qcompiler report m.tflite -o new --nodes-csv new", "named for two outputs"),
        ("qcompiler report m.tflite -o new.html --nodes-csv notes.txt", "of another kind"),
        ("qcompiler sweep m.tflite --target chip.json -o chip.json", "the input chip.json"),
        ("qcompiler sweep m.tflite -o model.csv", "is a TFLite model"),
        ("qcompiler run m.tflite out/output_0.npy -o out", "the input out/output_0.npy"),
        ("qcompiler run m.tflite x=out/output_0.raw --raw -o out", "the input out/output_0.raw"),
        ("qcompiler-opt m.tflite -o model.csv", "is a TFLite model"),
        ("qcompiler-opt m.tflite -o m.tflite", "the input m.tflite"),
        ("qcompiler-opt ir.mlir -o ir.mlir", "the input ir.mlir"),
        ("qtld-net-run --model m.tflite --input chained --output out", "the input out/Result_0"),
    ],
)
def test_a_command_changes_nothing(line, message, capsys):
    before = contents()
    assert command(line) == 1
    assert message in capsys.readouterr().err
    assert contents() == before


def test_a_method_replaces_only_a_file_of_its_own_kind():
    context = qc.compile("m.tflite")
    report, before = context.report, contents()
    savers = context.save, report.save, report.save_trace, report.nodes.save_csv
    for save in savers:
        for name in ("m.tflite", "notes.txt", "swish.py"):
            with pytest.raises(qc.OutputError, match="would replace it"):
                save(name)
    assert contents() == before
    for save in savers:
        Path("again").write_bytes(b"")
        save("again")
        save("again")
        assert Path("again").stat().st_size


def test_net_run_leaves_no_earlier_results():
    for name in ("Result_1/deep/z.raw", "Result_2/y.raw", "Result_2/notes.txt", "Result_a/y.raw"):
        Path("out", name).parent.mkdir(parents=True, exist_ok=True)
        Path("out", name).write_bytes(b"old")
    assert command("qtld-net-run --model m.tflite --input list --output out") == 0
    left = {str(path.relative_to("out")) for path in Path("out").glob("Result_*/**/*")}
    assert left == {"Result_0/y.raw", "Result_2/notes.txt", "Result_a/y.raw"}
    assert not Path("out/Result_1").exists()
    assert np.fromfile("out/Result_0/y.raw", "f").tolist() == [1, 2]


def test_a_save_is_synced_before_it_is_renamed(monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_size, contents())))
    write_atomically("notes.txt", [b"new text"])
    assert [(size, files["notes.txt"]) for size, files in synced] == [(8, b"mine")]


@pytest.mark.parametrize(("flags", "status"), [("", 0), ("--strict", 1)])
def test_a_strict_sweep_fails_if_any_compile_does(flags, status):
    assert command(f"qcompiler sweep m.tflite notes.txt -j 1 {flags}") == status


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("list").write_text("~/x.raw\n")
    monkeypatch.chdir("out")
    for line in (
        "qcompiler compile ~/m.tflite -o ~/m.qctx --target ~/chip.json --dump-ir ~/ir "
        "--op-package ~/swish.py",
        "qcompiler compile ~/m.tflite --cache-dir ~/cache --model-token t",
        "qcompiler run ~/m.qctx x=~/x.raw -o ~/run",
        "qcompiler inspect ~/m.qctx",
        "qcompiler verify ~/m.tflite",
        "qcompiler report ~/m.tflite --trace ~/trace.json",
        "qcompiler package new ~/acme",
        "qcompiler-opt ~/ir/00-import.mlir -o ~/again.mlir",
        "qtld-net-run --model ~/m.tflite --input ~/list --output ~/results",
    ):
        assert command(line) == 0, line
    assert not Path("~").exists()
    made = {"cache", "run", "trace.json", "acme", "again.mlir", "results"}
    assert made <= {path.name for path in tmp_path.iterdir()}


def test_a_file_name_that_is_not_utf8():
    name = os.fsdecode(b"mod\xe8le")
    Path(f"{name}.tflite").write_bytes(sandwich())
    context = qc.compile(f"{name}.tflite", cache_dir=name, model_token=name)
    context.save(f"{name}.qctx")
    context.report.save(f"{name}.html")
    assert qc.load(f"{name}.qctx").summary.model == "mod\ufffdle.tflite"
    assert qc.verify(f"{name}.tflite").ok


@pytest.mark.parametrize(
    ("model", "packages"),
    [(sandwich(), []), (chain("Swish"), ["swish.py"])],
    ids=["mixed", "package"],
)
def test_a_context_pickles_as_its_blob(model, packages, monkeypatch):
    context = qc.compile(model, op_packages=packages)
    inputs = seeded_inputs(context.inputs)
    expected = context.run(inputs)
    monkeypatch.chdir("out")
    copy = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(context))))
    assert copy.to_bytes() == context.to_bytes()
    np.testing.assert_equal(copy.run(inputs), expected)


def test_a_missing_folder_is_found_before_the_work(capsys):
    assert command("qcompiler evaluate absent.tflite --data absent -o nowhere/rows.csv") == 1
    assert "there is no folder nowhere" in capsys.readouterr().err
