"""The IR of a context."""

import shutil

import pytest
from xdsl.passes import ModulePass

import qcompiler as qc
from tests.support.reports import EXAMPLE, one_convolution


@pytest.fixture(scope="module")
def ir():
    return qc.compile(EXAMPLE).report.ir


def test_stages_are_what_the_passes_dump(ir, tmp_path):
    qc.compile(EXAMPLE, dump_ir=tmp_path)
    dumps = {path.stem[3:]: path.read_text() for path in sorted(tmp_path.glob("*.mlir"))}
    assert list(ir) == list(dumps)
    assert {name: f"{stage}\n" for name, stage in ir.items()} == dumps
    assert [op.name for op in ir["import"].module.ops] == ["tfl.subgraph"]
    ir["htp-schedule"].module.verify()


def test_a_cut_keeps_a_nodes_ops_and_their_constants(ir):
    weights, bias, convolution = str(ir["import"].only(1)).splitlines()
    assert ('"weights_1"' in weights, '"bias_1"' in bias, "tfl.conv_2d" in convolution) == (
        True,
    ) * 3
    assert str(ir.only(range(4, 6))["import"]).count("loc(") == 2
    scheduled = str(ir["htp-schedule"].only(5))
    assert "PoolMax" in scheduled
    assert "htp.buffer" in scheduled
    assert "Conv" not in scheduled


def test_a_difference_ignores_the_numbers_of_values(ir):
    lines = str(ir.only(3).diff("tfl-lower", "qhpi-early-rewrite")).splitlines()
    assert [line[0] for line in lines if "qhpi.op" in line] == ["-", "+"]
    assert not str(ir.only(5).diff("tfl-lower", "qhpi-early-rewrite")).count("PoolMax")
    assert str(ir.diff("import", "import")) == ""


def test_a_users_passes_are_stages():
    class Nothing(ModulePass):
        name = "nothing"

        def apply(self, ctx, op):
            pass

    names = list(qc.compile(EXAMPLE, passes={"qhpi-tile": [Nothing(), Nothing()]}).report.ir)
    assert names[names.index("qhpi-tile") :][:3] == ["qhpi-tile", "nothing", "nothing-2"]


def test_a_restored_context_has_its_ir_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(EXAMPLE.parent)
    for _ in range(2):
        context = qc.compile(EXAMPLE.name, cache_dir=tmp_path, model_token="shapes")
    monkeypatch.chdir(tmp_path)
    assert "htp.launch" in str(context.report.ir["htp-schedule"])


def test_errors(ir, tmp_path):
    with pytest.raises(qc.OptionError, match="no stage 'tile': choose from import"):
        ir["tile"]
    assert "tile" not in ir
    with pytest.raises(qc.OptionError, match="give a node's index"):
        ir.only("3")
    context = qc.compile(path := shutil.copy(EXAMPLE, tmp_path / "model.tflite"))
    with pytest.raises(qc.OptionError, match="a blob holds no IR"):
        _ = qc.load(context.to_bytes()).report.ir
    path.write_bytes(one_convolution((1, 8, 8, 8), 8))
    with pytest.raises(qc.ModelError, match="has changed"):
        _ = context.report.ir
