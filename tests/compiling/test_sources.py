"""A module, or its text, goes wherever a model does."""

import numpy as np
import pytest

import qcompiler as qc
from qcompiler.cli import opt
from qcompiler.cli.main import main
from tests.support.shapes import FLOAT, INT8, pictures


def test_a_module_is_checked_and_evaluated_as_its_file():
    data, module = pictures(2)[0], qc.import_model(INT8)
    expected = qc.evaluate(FLOAT, INT8, data, layer_samples=0)[1]["snr_db"]
    assert qc.evaluate(FLOAT, module, data, layer_samples=0)[1]["snr_db"] == expected
    figures = qc.check(module, reference=qc.import_model(FLOAT), data=data).entry().figures
    assert figures["snr_db"] == expected
    with pytest.raises(qc.OptionError, match="as paths"):
        qc.sweep(module)


def test_commands_take_the_text_of_a_module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("two.npy", pictures(2)[0])
    np.save("one.npy", pictures(1)[0])
    assert opt.main([str(INT8), "-o", "m.mlir"]) == 0
    for command in ("verify", "check"):
        assert main([command, "m.mlir"]) == 0
    assert main(["run", "m.mlir", "--data", "two.npy", "-o", "out"]) == 0
    # The index of the first run must not describe the second's results.
    assert main(["run", "m.mlir", "one.npy", "-o", "out"]) == 0
    assert (tmp_path / "out/samples.csv").read_text().split() == ["row,sample", "0,one.npy"]
