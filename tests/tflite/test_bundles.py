import io
import struct
import zipfile

import numpy as np
import pytest

import qcompiler as qc
from qcompiler import limits
from qcompiler.cli.main import main
from qcompiler.compiling import driver
from qcompiler.tflite.reader import map_model
from tests.support.bundles import MODEL, TOKENIZER, litertlm, task
from tests.support.reports import one_convolution

SMALL, WIDE = one_convolution((1, 4, 4, 8), 8), one_convolution((1, 4, 4, 8), 40)
ONE = {
    "litertlm": litertlm((TOKENIZER, None, b"words"), (MODEL, "tf_lite_prefill_decode", SMALL)),
    "task": task({"METADATA": b"x", "TF_LITE_PREFILL_DECODE": SMALL}),
    "nested": task({"a.task": task({"m.tflite": SMALL})}),
    "finder": task({"m.tflite": SMALL, "__MACOSX/._m.tflite": b"\0\5"}, b"", zipfile.ZIP_DEFLATED),
}


@pytest.mark.parametrize("kind", ONE)
def test_a_bundle_is_its_model(kind, tmp_path):
    (path := tmp_path / "c#.bundle").write_bytes(ONE[kind])
    assert map_model(path) == map_model(ONE[kind]) == SMALL
    assert (map_model(ONE[kind]).obj is ONE[kind]) == (kind != "finder"), "only that is copied"


def test_several_models_are_listed_and_one_is_picked(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "two.task").write_bytes(task({"a.tflite": SMALL, "b.task": task({"c": WIDE})}))
    with pytest.raises(
        qc.ModelError, match=r"2 models.*'two.task#0'.*0: 'a.tflite'.*1: 'b.task/c'"
    ):
        qc.compile("two.task")
    with pytest.raises(qc.ModelError, match="has no model '2'"):
        qc.compile("two.task#2")
    assert map_model("two.task#1") == map_model("two.task#b.task/c") == WIDE
    assert qc.read_bundle("two.task")["a.tflite"].read() == SMALL
    assert qc.export_tflite(qc.import_model("two.task#1")) == qc.export_tflite(
        qc.import_model(WIDE)
    )
    for command in ("compile", "verify", "report", "optimize", "check"):
        assert not main([command, "two.task#1"]), capsys.readouterr().err
    assert main(["compile", "two.task#1", "-o", "two.task"]) == 1
    assert "would replace the input" in capsys.readouterr().err


def test_sections_of_one_name_stay_apart():
    members = qc.read_bundle(litertlm((MODEL, None, SMALL), (2, None, WIDE), (MODEL, None, WIDE)))
    assert {name: own.read() for name, own in members.items()} == {
        "model.0": SMALL,
        "model.1": WIDE,
    }


def test_weights_stay_mapped_at_any_alignment(tmp_path, monkeypatch):
    monkeypatch.setattr(driver, "MAX_COPIED_BYTES", 0)
    (path := tmp_path / "odd.task").write_bytes(task({"odd": WIDE}))
    x = [np.arange(128, dtype=np.int8).reshape(1, 4, 4, 8)]
    np.testing.assert_equal(qc.compile(f"{path}#odd").run(x), qc.compile(WIDE).run(x))


def patched(data, at, new):
    return data[:at] + new + data[at + len(new) :]


def nested(depth):
    return task({"inner": nested(depth - 1)}) if depth else SMALL


def bomb():
    stream = io.BytesIO(task({"m": SMALL}, b"", zipfile.ZIP_DEFLATED))
    return patched(stream.getvalue(), stream.getvalue().rfind(b"PK\1\2") + 24, b"\0\0\0\xf0")


DAMAGE = {
    "cut short or damaged": lambda: ONE["litertlm"][:20],
    "section 'tf_lite_prefill_decode' lies from": lambda: ONE["litertlm"][:2100],
    "version 2, not 1": lambda: patched(ONE["litertlm"], 8, b"\2"),
    "bytes in its header": lambda: patched(ONE["litertlm"], 24, struct.pack("<Q", 2**63)),
    "header is damaged": lambda: patched(ONE["litertlm"], 32, b"\xff\xff"),
    "no TFLite model, but 'hf_tokenizer'": lambda: litertlm((TOKENIZER, None, b"")),
    "no TFLite model, but nothing": lambda: task({}, b""),
    "not a TFLite model": lambda: litertlm((MODEL, None, ONE["task"])),
    "zip archive is cut short": lambda: ONE["task"][:-30],
    "fails its checksum": lambda: patched(
        d := task({"m": bytes(SMALL + bytes(9999))}), len(d) - 99, b"\1"
    ),
    "is encrypted": lambda: patched(d := ONE["task"], d.rfind(b"PK\1\2") + 8, b"\1"),
    "neither stored nor deflated": lambda: task({"m": SMALL}, b"", zipfile.ZIP_BZIP2),
    "is compressed from": bomb,
    "5 bundles within each other": lambda: nested(limits.MAX_BUNDLE_DEPTH + 1),
    "1025 files": lambda: task(dict.fromkeys(map(str, range(1025)), b"")),
    "bytes in its directory": lambda: task({str(n) * 30_000: b"" for n in range(10, 30)}),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named(message):
    with pytest.raises(qc.ModelError, match=message):
        qc.compile(DAMAGE[message]())


@pytest.mark.parametrize("suffix", ["task", "litertlm"])
def test_a_model_is_never_written_under_a_bundles_name(tmp_path, capsys, suffix):
    (source := tmp_path / f"a.{suffix}").write_bytes(ONE[suffix])
    result, module = qc.optimize(source), qc.import_model(source)
    for output in (str(source), f"{source}#0", str(tmp_path / f"new.{suffix.upper()}")):
        assert main(["optimize", str(source), "-o", output]) == 1
        assert "write a .tflite file, then pack that" in capsys.readouterr().err
        with pytest.raises(qc.OutputError, match="no tokenizer"):
            result.save(output)
        with pytest.raises(qc.OutputError, match="no tokenizer"):
            qc.export_tflite(module, output)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [ONE[suffix]]
    result.save(tmp_path / f"a.{suffix}.tflite")
    assert (tmp_path / f"a.{suffix}.tflite").read_bytes() == SMALL
