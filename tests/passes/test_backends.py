import numpy as np
import pytest

from qcompiler.passes.lowering.framework import Support
from qcompiler.passes.tfl.backends import BACKEND_RULES, DELEGATE_OPS
from qcompiler.targets import load_target
from qcompiler.tflite.records import Node, Tensor
from qcompiler.tflite.schema import OPERATORS


def test_the_list_has_98_ops_under_their_tflite_names():
    assert len(DELEGATE_OPS) == 98
    assert DELEGATE_OPS - set(OPERATORS) == {"TFLite_Detection_PostProcess"}


@pytest.mark.parametrize(
    ("target", "op", "types", "refusal"),
    [
        ("sm8650", "CONV_2D", "INT8 INT8= INT32= INT8", None),
        ("sm8650", "ROUND", "FLOAT32 FLOAT32", "backend-op: htp lacks ROUND, which runs on gpu"),
        ("sm8650", "WHERE", "BOOL INT64", "backend-op: htp lacks WHERE"),
        ("sm8650", "LOCAL_RESPONSE_NORMALIZATION", "INT16 INT16", "16-bit-op: tensor 1 is int16"),
        ("sm8550", "FULLY_CONNECTED", "INT16 INT16= INT16", None),
        ("sm8550", "FULLY_CONNECTED", "INT8 INT16= INT8", "16-bit-weights: tensor 1 is int16"),
        ("sm8450", "FULLY_CONNECTED", "INT16 INT16= INT16", "16-bit-weights: tensor 1 is int16"),
        ("sm8450", "FULLY_CONNECTED", "INT16 INT8= INT16", None),
        ("sm8250", "CONV_2D", "UINT8 UINT8= INT32= UINT8", None),
        ("sm8250", "QUANTIZE", "FLOAT32 INT8", None),
        ("sm8250", "QUANTIZE", "INT8 INT16", "dsp-8-bit: tensor 1 is int16"),
        ("sm8250", "ADD", "INT32 INT32 INT32", "dsp-8-bit: tensor 2 is int32"),
        ("sm8250", "RELU", "FLOAT32 FLOAT32", "dsp-8-bit: tensor 0 is float32"),
        ("sm8250", "GELU", "INT8 INT8", "backend-op: dsp lacks GELU, which runs on htp and gpu"),
        ("gpu", "GATHER", "FLOAT32= INT32 FLOAT32", None),
        ("gpu", "CONV_2D", "INT8 INT8= INT8", "gpu-float: tensor 0 is int8"),
        ("gpu", "CEIL", "FLOAT32 FLOAT32", "backend-op: gpu lacks CEIL, which runs on htp"),
    ],
)
def test_verdicts(target, op, types, refusal):
    """The last type is the result's, and = marks a constant."""
    *inputs, output = [
        Tensor(index, "", name.rstrip("="), (1,), data=np.zeros(1) if "=" in name else None)
        for index, name in enumerate(types.split())
    ]
    node, chip = Node(0, op, tuple(inputs), (output,)), load_target(target)
    support = Support(chip.backend, chip.machine, floats=True, runtime="qnn-delegate")
    offenses = (f"{r.name}: {text}" for r in BACKEND_RULES if (text := r.offense(node, support)))
    assert next(offenses, None) == refusal
