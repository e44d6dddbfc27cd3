import numpy as np
import pytest

from qcompiler.runtime.program import Launch
from tests.support.compare import assert_matches_litert
from tests.support.models import ModelBuilder
from tests.support.norms import norm_composite
from tests.support.oracle import random_inputs


def _model(name, shape, between_convolutions=False, **details):
    m = ModelBuilder()
    x = m.input(shape)

    def mixed(x):
        weights = np.random.default_rng(0).normal(0, 0.2, (shape[-1], 1, 1, shape[-1]))
        operands = [m.constant(values, "float32") for values in (weights, np.ones(shape[-1]))]
        return m.op("CONV_2D", [x, *operands], m.tensor(shape))

    around = mixed if between_convolutions else lambda x: x
    return m, around(norm_composite(m, name, around(x), shape, **details))


def _ops(context):
    (partition,) = context.manifest.graphs[0].partitions
    return {task.op for task in partition.program.tasks if isinstance(task, Launch)}


@pytest.mark.parametrize(
    ("name", "shape", "details", "op"),
    [
        ("rms_norm", (1, 5, 70), {}, "q::RowNorm"),
        ("l2_norm", (3, 33), {}, "q::RowNorm"),
        ("group_norm", (2, 9, 40), {}, "q::RowNorm"),
        ("group_norm", (1, 9, 7, 40), {"between_convolutions": True}, "q::RowNorm"),
        ("group_norm", (2, 9, 40), {"groups": 1}, "q::GroupNorm"),
        ("group_norm", (3, 12), {"groups": 2}, "q::GroupNorm"),
        (
            "group_norm",
            (2, 9, 7, 120),
            {"groups": 10, "between_convolutions": True},
            "q::GroupNorm",
        ),
    ],
)
def test_a_norm_composite_is_one_op(name, shape, details, op):
    m, y = _model(name, shape, **details)
    ops = _ops(assert_matches_litert(m.build(y), runtime="qnn", vtcm_mb=1 / 8))
    assert op in ops
    assert "q::Reduce" not in ops


@pytest.mark.parametrize("size", [1e-4, 3000])
def test_statistics_keep_their_range(size):
    m, y = _model("rms_norm", (4, 256), epsilon=1e-9)
    model = m.build(y)
    assert_matches_litert(model, [random_inputs(model)[0] * np.float32(size)], runtime="qnn")


@pytest.mark.parametrize(
    ("name", "shape", "groups"),
    [("rms_norm", (2, 30000), None), ("group_norm", (1, 40, 50, 24), 4)],
)
def test_what_outgrows_tcm_is_normalized_in_steps(name, shape, groups):
    m, y = _model(name, shape, groups=groups)
    assert "q::Reduce" in _ops(assert_matches_litert(m.build(y), runtime="qnn", vtcm_mb=1 / 8))


def test_a_body_that_belies_its_name_is_obeyed():
    m, y = _model("rms_norm", (6, 6))
    axis = m.model.subgraphs[1].operators[1].inputs[1]
    m.model.buffers[m.model.subgraphs[1].tensors[axis].buffer].data = np.zeros(4, np.uint8)
    assert "q::RowNorm" not in _ops(assert_matches_litert(m.build(y), runtime="qnn"))
