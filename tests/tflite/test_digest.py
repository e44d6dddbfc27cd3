import numpy as np
import pytest

from qcompiler.tflite.digest import constants_digest, structure_digest
from qcompiler.tflite.reader import read_model
from tests.support.models import ModelBuilder


def digests(op="ADD", value=1, size=4, scale=0.5, zero_point=0, swap=False, activation="NONE"):
    m = ModelBuilder()
    x = m.input((size,), "int8", scale=scale, zero_point=zero_point)
    operands = [x, m.constant(np.int8(value), scale=1)][:: -1 if swap else 1]
    y = m.op(op, operands, m.tensor(None, "int8", scale=1), fused_activation_function=activation)
    subgraph = read_model(m.build(y)).subgraphs[0]
    return structure_digest(subgraph), constants_digest(subgraph)


@pytest.mark.parametrize(
    "change",
    [
        {"op": "SUB"},
        {"size": 5},
        {"scale": 0.25},
        {"zero_point": 1},
        {"swap": True},
        {"activation": "RELU"},
    ],
)
def test_a_change_of_structure_changes_that_digest_alone(change):
    assert [a == b for a, b in zip(digests(), digests(**change), strict=True)] == [False, True]


def test_a_change_of_weights_changes_that_digest_alone():
    assert [a == b for a, b in zip(digests(), digests(value=2), strict=True)] == [True, False]
