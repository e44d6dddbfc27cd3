"""What Windows needs. Where this is not Windows, its branches are switched on."""

import errno
import shutil
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest

import qcompiler as qc
from qcompiler import host
from qcompiler.cli import input_list, program
from qcompiler.litert import interpreter
from qcompiler.tflite.reader import map_model
from tests.support.shared import ROOT

MODEL = ROOT / "examples/shapes_int8.tflite"
INPUTS = [np.load(ROOT / "examples/inputs/ring.npy")]


@pytest.fixture
def on_windows(monkeypatch):
    for module in (host, input_list, interpreter, program):
        monkeypatch.setattr(module, "IS_WINDOWS", True)


def test_files_in_use_can_be_written_over(on_windows, tmp_path):
    model, blob = Path(shutil.copy(MODEL, tmp_path / "模型.tflite")), tmp_path / "模型.qctx"
    compiled = qc.compile(model)
    compiled.save(blob)
    loaded, data, litert = qc.load(blob), map_model(model), interpreter.open_interpreter(model)
    loaded.save(blob)
    for path in (model, blob):
        path.write_bytes(bytes(path.stat().st_size))
    assert data == MODEL.read_bytes()
    litert.allocate_tensors()
    litert.set_tensor(litert.get_input_details()[0]["index"], INPUTS[0])
    litert.invoke()
    scores = litert.get_tensor(litert.get_output_details()[0]["index"])
    np.testing.assert_array_equal(loaded.run(INPUTS)[0], scores)


def test_results_have_names_that_windows_keeps_apart(on_windows):
    names = ["Call:0", "Call_0", "C:/x", "nul", "COM1.a/y", "a./b", "a/b", 'w<>"|?*', "console"]
    paths = input_list.result_paths(names)
    assert [str(path).removesuffix(".raw") for path in paths] == [
        *("Call_0", "Call_0_1", "C_/x", "_nul", "_COM1.a/y", "a_/b", "a/b", "w______", "console")
    ]
    assert not any(PureWindowsPath(path).anchor for path in paths)


def test_wildcards_are_expanded(on_windows, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("b[1].npy", "a[1].npy", "a1.npy"):
        Path(name).touch()
    found = program.expanded(["run", "?[1].npy", "*.raw"])
    assert found == ["run", "a[1].npy", "b[1].npy", "*.raw"]


def test_only_a_broken_pipe_ends_a_program_quietly(on_windows):
    def open_a_bad_name():
        raise OSError(errno.EINVAL, "Invalid argument", "a?")

    assert program._is_broken_pipe(OSError(errno.EINVAL, "Invalid argument"))
    with pytest.raises(OSError, match="Invalid"):
        program.guarded("qcompiler", open_a_bad_name)
