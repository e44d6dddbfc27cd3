"""`qcompiler ops`, and the page that it generates."""

import json

import pytest

from qcompiler.cli.main import main
from qcompiler.passes.tfl.backends import DELEGATE_OPS
from tests.support.shared import ROOT


def printed(capsys, *arguments):
    assert main(["ops", *arguments]) == 0
    return capsys.readouterr().out


def test_the_committed_page_is_current(capsys):
    page = (ROOT / "docs" / "supported-ops.md").read_text()
    assert page == printed(capsys, "--markdown"), "run `qcompiler ops --markdown`, and save it"


def test_the_htp_has_the_delegates_list_but_for_the_known_gaps(capsys):
    ops = {entry["op"]: entry for entry in json.loads(printed(capsys, "--json"))["ops"]}
    gaps = {op for op in DELEGATE_OPS if "htp" not in ops[op]["backends"]}
    assert len(DELEGATE_OPS) == 98
    assert gaps == {"L2_POOL_2D", "REDUCE_PROD", "ROUND", "SEGMENT_SUM"}
    assert ops["SEGMENT_SUM"]["folds"]  # The delegate takes it with constant operands only.


def test_the_list_has_a_column_for_each_runtime(capsys):
    rows = [line.split() for line in printed(capsys).splitlines()]
    assert rows[0] == ["op", "litert", "qnn-delegate", "qnn"]
    assert ["GELU", "yes", "htp,", "gpu", "yes"] in rows
    assert ["SHAPE", "-", "folds", "folds"] in rows


@pytest.mark.parametrize("name", ["REVERSE_V2", "ReverseV2"])
def test_one_op_shows_its_rules_and_remedies(capsys, name):
    text = printed(capsys, name)
    assert "[one-axis] Exactly one axis must be reversed.\n      Reverse each" in text
    assert "[static-shape]" in text
    assert "[axis-count]" in text


def test_an_unknown_op_is_one_message(capsys):
    assert main(["ops", "SOFTMAXX"]) == 1
    assert "did you mean SOFTMAX" in capsys.readouterr().err
