"""Nonsense is refused, with its line."""

import re

import pytest

from qcompiler.cli.opt import main
from tests.support.shared import ROOT

GRAPH = """!t = !qhpi.tensor<1x8x8x32xquint8>
qhpi.graph subgraph 0 partition 0 inputs [0] outputs [1] {
^bb0(%x: !t):
  %y = OP loc("3:y")
  qhpi.return %y
}"""
PROGRAM = """!t = !qhpi.tensor<1x8x8x32xquint8 as flat_4>
htp.program subgraph 0 partition 0 inputs [0] outputs [] {
  %x = htp.buffer input 0 : !t
  %y = OP loc("3:y")
}"""
TASK = "queued 0 cost<1.0 cycles>"
NONSENSE = {
    'qhpi.op "q::QNN_Conv2d"() : !t': 'at loc("3:y"): q::QNN_Conv2d takes 5 to',
    'qhpi.op "q::QNN_Add"(%x, bias %x) : !t': "input 1 of q::QNN_Add is `b`, not `bias`",
    'qhpi.op "acme::Nothing"(%x) : !t': "no package offers an op called 'acme::Nothing'",
    'qhpi.op "Relu"(%x) : !t': "not of the form package::Op",
    'qhpi.op "q::QNN_Relu"(%x) prefers "fast" : !t': 'has no kernel "fast"',
    'qhpi.op "q::QNN_Relu"(%x) kernel "elementwise" : !t': "needs a layout for every operand",
    'qhpi.op "q::QNN_Relu"(%x) prefers "elementwise" : !qhpi.tensor<1x8x8x32xquint8 as nchw>': (
        "gives FLAT_4, not NCHW"
    ),
    'qhpi.op "q::QNN_Relu"(%x) regions<tensor 1 at [0]> : !t': "regions do not match",
    'qhpi.op "q::QNN_Relu"(%x) : !qhpi.tensor<8xbanana>': "expected one of",
    'qhpi.op "q::QNN_Relu"(%x) : !qhpi.tensor<?xquint8>': "sizes must be known",
    'qhpi.op "q::QNN_Relu"(%x) : !qhpi.tensor<0xquint8>': "needs elements",
    'qhpi.op "q::QNN_Relu"(%x) : !qhpi.tensor<8xquint8 as custom [[5]]>': "this is no layout",
    "qhpi.constant <uint8[2] = [1, 2]> : !t": "2 values of uint8 are no !qhpi.tensor",
    "qhpi.constant <uint8[1] = [1.5]> : !t": "these numbers are no uint8[1]",
    "qhpi.concat %x, %x axis 1 : !t": "do not join",
    "qhpi.slice %x at [0, 0, 0, 0] : !qhpi.tensor<1x8x8x32xint32>": "change the element type",
    "qhpi.view(%x[0:1, 0:4, 0:8, 0:32] at [0, 0, 0, 0]) : !t": "do not cover",
    "htp.buffer tcm -1 : !t": "cannot be negative",
    "htp.buffer cloud 0 : !t": "Expected",
    "htp.buffer tcm 0 : !qhpi.tensor<8xquint8>": "needs a layout",
    "htp.view(%x at [0]) : !t": "an origin of the view's rank",
    f'htp.launch hvx "q::QNN_Relu" outs() ins(%x) kernel "elementwise" {TASK}': "must write",
    f'htp.launch hmx "q::QNN_Relu" outs(%x) ins(%x) kernel "k" slices 2 {TASK}': "have 2 slices",
    f'htp.launch hvx "q::QNN_Relu" outs(%x) ins(%x) kernel "k" {TASK}': 'has no kernel "k"',
    f"htp.transfer load %x to %x box [0:9] at [0] {TASK}": "does not fit",
    f"htp.transfer load %x to %x after(%x) {TASK}": "htp.token",
    "htp.transfer load %x to %x queued 0 cost<1.0 cycles, joules = 2>": "no count of work",
}


@pytest.mark.parametrize("op", NONSENSE)
def test_nonsense_is_refused_with_its_line(op, tmp_path, capsys):
    (path := tmp_path / "bad.mlir").write_text(
        (GRAPH if op.startswith("qhpi") else PROGRAM).replace("OP", op)
    )
    assert main([str(path)]) == 1
    message = capsys.readouterr().err
    assert NONSENSE[op] in message
    assert "bad.mlir:4" in message


def test_the_examples_of_the_docs_are_valid(tmp_path):
    examples = re.findall(r"```mlir\n(.*?)```", (ROOT / "docs" / "ir.md").read_text(), re.S)
    assert len(examples) >= 2
    for text in examples:
        (path := tmp_path / "example.mlir").write_text(text)
        assert main([str(path)]) == 0, text
