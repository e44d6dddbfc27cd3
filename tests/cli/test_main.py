"""The commands `compile`, `run`, `inspect` and `targets`, and `qcompiler-opt`."""

import io
import json
import sys

import numpy as np
import pytest

from qcompiler.cli import opt
from qcompiler.cli.main import main
from tests.support import mixed
from tests.support.models import ModelBuilder
from tests.support.oracle import reference_outputs
from tests.support.shared import ROOT

EXAMPLE = str(ROOT / "examples" / "shapes_int8.tflite")
RING = str(ROOT / "examples" / "inputs" / "ring.npy")


@pytest.fixture
def blob(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["compile", EXAMPLE, "-o", "shapes.qctx", "--vtcm-mb", "0.5"]) == 0
    assert "10 of 10 nodes, in 1 partition" in capsys.readouterr().out
    return "shapes.qctx"


def test_json_is_alone_on_standard_output(capsys):
    main(["compile", EXAMPLE, "--json", "--time-passes", "--input-shape", "2x32x32x3"])
    out, err = capsys.readouterr()
    assert json.loads(out)["nodes_delegated"] == 10
    assert "qhpi-tile" in err


def test_run_takes_npy_and_raw_files(blob):
    (expected,) = reference_outputs(EXAMPLE, [np.load(RING)])
    np.load(RING).tofile("ring.raw")
    assert main(["run", blob, "-o", "a", "--checked", RING, "--seed", "3"]) == 0
    assert main(["run", EXAMPLE, "picture=ring.raw", "-o", "b", "--raw"]) == 0
    np.testing.assert_array_equal(np.load("a/output_0.npy"), expected)
    np.testing.assert_array_equal(np.fromfile("b/output_0.raw", np.int8), expected[0])


def test_inspect_tells_a_nodes_story(blob, capsys):
    main(["inspect", blob])
    assert "'picture': int8[1, 32, 32, 3], scale 0.0078125" in capsys.readouterr().out
    main(["inspect", blob, "--node", "1"])
    assert "on HMX" in capsys.readouterr().out
    assert main(["inspect", blob, "--node", "1", "--json"]) == 1
    assert "summary alone" in capsys.readouterr().err


def test_a_printed_target_is_a_target_file(tmp_path, capsys):
    main(["targets"])
    assert "Snapdragon 8 Gen 3" in capsys.readouterr().out
    main(["targets", "8 Gen 2"])
    (mine := tmp_path / "mine.toml").write_text(capsys.readouterr().out)
    main(["compile", EXAMPLE, "--target", str(mine), "--json"])
    assert json.loads(capsys.readouterr().out)["target"] == "sm8550"


def test_a_tensors_name_cannot_steer_the_terminal(tmp_path, capsys):
    model = ModelBuilder()
    source = model.input((4,), "uint8", scale=1)
    result = model.op("RELU", [source], model.tensor((4,), "uint8", scale=1, name="\x1b[2J"))
    (tmp_path / "model.tflite").write_bytes(model.build([result]))
    (tmp_path / "x").write_bytes(bytes(4))
    assert main(["run", str(tmp_path / "model.tflite"), str(tmp_path / "x")]) == 0
    assert "\\x1b[2J" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compile", "absent.tflite"], "cannot read the model absent.tflite"),
        (["compile", EXAMPLE, "-o", "no/such/folder"], "cannot write no/such/folder"),
        (["compile", "shapes.qctx", "-o", "shapes.qctx"], "would replace the input"),
        (["run", "shapes.qctx"], "give one file for each input"),
        (["run", "shapes.qctx", "absent.npy"], "cannot read absent.npy"),
        (["run", "shapes.qctx", EXAMPLE], "input 'picture' takes 3072"),
        (["run", "shapes.qctx", RING, "--vtcm-mb", "1"], "--vtcm-mb cannot apply"),
        (["inspect", "shapes.qctx", "--node", "10"], "there is no node 10"),
    ],
)
def test_a_failure_is_one_message(blob, arguments, message, capsys):
    assert main(arguments) == 1
    out, err = capsys.readouterr()
    assert not out
    assert message in err
    assert err.count("\n") == 1


def test_opt_takes_a_model_through_a_pass(capsys):
    assert opt.main([EXAMPLE, "--through", "htp-schedule", "-p", "htp-validate"]) == 0
    assert 'htp.launch hmx "q::HmxConv"' in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-p", "tfl-lower"], "run tfl-partition first"),
        (["--through", "tfl-lower", "-p", "htp-place"], "run qhpi-select-kernels first"),
        (["--through", "tfl-lower", "-p", "qhpi-tile{tiles_in_tcm=0}"], "1 or more"),
    ],
)
def test_opt_refuses_passes_that_cannot_run(flags, message, capsys):
    assert opt.main([EXAMPLE, *flags]) == 1
    assert message in capsys.readouterr().err


def test_opt_keeps_the_settings_of_a_dump(tmp_path, capsys):
    assert opt.main([EXAMPLE, "--vtcm-mb", "1", "-o", dump := str(tmp_path / "a.mlir")]) == 0
    assert opt.main([dump, "--hvx-threads", "2"]) == 1
    assert "holds its own settings" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "passes", "message"),
    [("", "no-such-pass", "cannot run the passes"), ("qhpi.graph ?", "", "broken.mlir:1")],
)
def test_opt_words_its_failures(text, passes, message, tmp_path, capsys):
    (path := tmp_path / "broken.mlir").write_text(text)
    assert opt.main([str(path), "-p", passes]) == 1
    assert message in capsys.readouterr().err


def test_names_that_the_output_cannot_encode_are_escaped(tmp_path, monkeypatch):
    (model := tmp_path / "zo\u00eb.tflite").write_bytes(mixed.sandwich())
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["compile", str(model)]) == 0
    assert rb"zo\xeb.tflite" in sys.stdout.buffer.getvalue()


def test_a_message_cannot_steer_the_terminal(capsys):
    assert main(["inspect", "\x1b[2J.qctx"]) == 1
    assert r"\x1b[2J.qctx" in capsys.readouterr().err
