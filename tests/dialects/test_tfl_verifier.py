"""Nonsense in the `tfl` dialect is refused, with its line and its location."""

import pytest

import qcompiler as qc
from qcompiler import tfl
from qcompiler.dialects.tfl.nodes import BUILTINS
from qcompiler.tflite.operands import _BY_OP
from tests.support.mixed import sandwich

TEXT = """!t = !tfl.tensor<1x8xfloat32>
tfl.subgraph @main {
^bb0(%x: !t, %i: !tfl.tensor<1x8xint32>):
  %none = tfl.no_value : none
  %y = OP loc("3:y")
  tfl.return(%y)
}"""
NONSENSE = {
    "tfl.conv_2d : !t": "it lacks its operand `input`",
    "tfl.conv_2d(%x, %none) : !t": "it lacks its operand `filter`",
    "tfl.relu(%x, %x) : !t": "it has 2 operands, and takes only input",
    "tfl.unique(%x) : !t": "it has 1 results, and must have 2",
    "tfl.add(%x, %i) : !t": "its operands are FLOAT32 and INT32, not of one type",
    "tfl.relu(%x) : !tfl.tensor<8xbanana>": "banana is no element type",
    "tfl.relu(%x) : i32": "i32 is no !tfl.tensor",
    "tfl.relu(%x) : !tfl.tensor<8xfloat32, 0.5:0>": "float32 cannot be quantized",
    "tfl.relu(%x) : !tfl.tensor<8xint8, 0.5:200>": "its zero point 200 is outside",
    "tfl.relu(%x) : !tfl.tensor<8xint8, float32[2] = [1.0, 2.0]:int64[2] = [0, 0] axis 0>": (
        "it has 2 scales for axis 0"
    ),
    "tfl.relu(%x) <{stride_w = 2 : i32}> : !t": "it has no stride_w",
    "tfl.max_pool_2d(%x) <{stride_w = 0 : i32}> : !t": "stride_w is 0, and must be at least 1",
    "tfl.max_pool_2d(%x) <{stride_w = 1.5 : f32}> : !t": "stride_w cannot be 1.5",
    'tfl.max_pool_2d(%x) <{padding = "WIDE"}> : !t': "padding cannot be 'WIDE': choose from",
    "tfl.while(%x) : !t": "it lacks cond_subgraph_index",
    "tfl.call_once <{init_subgraph_index = @gone}> : !t": "there is no subgraph @gone",
    "tfl.constant float32[2] = [1.0, 2.0] : !t": "its values are float32[2], not",
    "tfl.constant int8[1] = [9] : !tfl.tensor<1xint4>": "do not fit in 4 bits",
    "tfl.constant packed<uint8[1] = [9]> : !tfl.tensor<8xint4>": "it has 1 bytes of data",
    'tfl.opaque "Mine"(%x) : !t': "is not BUILTIN_ and a number",
    'tfl.relu(%x) : !t as <1 "a", 2 "b">': "it names 2 of 1 results",
    "tfl.relu(%y : !t) : !t": "uses a value that is not defined before it",
}


@pytest.mark.parametrize("op", NONSENSE)
def test_nonsense_is_refused_with_its_location(op, tmp_path):
    (path := tmp_path / "bad.mlir").write_text(TEXT.replace("OP", op))
    with pytest.raises(qc.ModelError) as caught:
        qc.import_model(path)
    assert all(part in str(caught.value) for part in ("bad.mlir:", 'loc("3:y")', NONSENSE[op]))


def test_a_broken_module_is_neither_compiled_nor_exported():
    module = qc.import_model(sandwich())
    op = next(op for op in module.walk() if isinstance(op, tfl.Atan2Op))
    op.operands = op.operands[:1]
    for use in (qc.compile, qc.export_tflite):
        with pytest.raises(qc.ModelError, match=r'tfl.atan2 at loc\("2:.*lacks its operand `rhs`'):
            use(module)
    with pytest.raises(qc.ModelError, match="give a module"):
        qc.export_tflite(sandwich())


def test_each_builtin_has_a_class_whose_operands_hide_no_option():
    assert _BY_OP.keys() <= {*BUILTINS}
    for op in BUILTINS:
        kind = tfl.op_class(op)
        assert getattr(tfl, kind.__name__) is kind
        own = [*kind.OPERANDS.names, *kind.OPTIONS.keys() - {"name"}]
        assert len({*own}) == len(own)
        assert not any(hasattr(tfl.NodeOp, name) for name in own)
