"""Convolutions between SPACE_TO_BATCH_ND and BATCH_TO_SPACE_ND."""

import numpy as np
import pytest

import qcompiler as qc
from qcompiler import tfl
from qcompiler.passes.lowering.dilation import DilateConvolution
from tests.support.compare import assert_matches_litert
from tests.support.models import ModelBuilder
from tests.support.movement import QUANTIZATION, noise


def sandwich(op, shape, block, paddings, crops, kernel=(3, 3), axis=None, leak=False, **options):
    m, before, after = ModelBuilder(), QUANTIZATION["int8"], {"scale": 0.4, "zero_point": 9}
    block = m.constant(block)
    x = m.input(shape, "int8", **before)
    x = m.op(
        "SPACE_TO_BATCH_ND", [x, block, m.constant(paddings)], m.tensor(None, "int8", **before)
    )
    if axis:
        x = m.op("EXPAND_DIMS", [x, m.constant(axis)], m.tensor(None, "int8", **before))
    depth = shape[-1]
    weights = noise((depth if op == "CONV_2D" else 1, *kernel, depth), "int8").clip(-127)
    inputs = [
        x,
        m.constant(weights, scale=0.01),
        m.constant(np.arange(depth, dtype="i"), scale=5e-4),
    ]
    x = inner = m.op(op, inputs, m.tensor(None, "int8", **after), **{"padding": "VALID"} | options)
    if axis:
        x = m.op("SQUEEZE", [x], m.tensor(None, "int8", **after), squeeze_dims=(axis,))
    x = m.op("BATCH_TO_SPACE_ND", [x, block, m.constant(crops)], m.tensor(None, "int8", **after))
    return m.build([x, inner] if leak else x)


def dilation_of(model):
    module = qc.compile(model, runtime="qnn").report.ir["tfl-fold"].module
    tfl.rewrite(module, pattern := DilateConvolution())
    options = [op.options for op in pattern.made]
    convolutions = (own for own in options if "dilation_h_factor" in own)
    return next(((o["dilation_h_factor"], o["dilation_w_factor"]) for o in convolutions), None)


PICTURE = ((2, 13, 11, 5), [2, 3], [[2, 3], [3, 4]], [[0, 1], [0, 1]])
CROPPED = ((1, 12, 18, 5), [2, 3], [[0, 0], [3, 0]], [[3, 1], [1, 2]])
SEQUENCE = ((1, 30, 6), [4], [[8, 2]], [[0, 2]])


@pytest.mark.parametrize(
    ("op", "geometry", "options", "dilation"),
    [
        ("CONV_2D", PICTURE, {}, (2, 3)),
        ("DEPTHWISE_CONV_2D", PICTURE, {"fused_activation_function": "RELU"}, (2, 3)),
        ("CONV_2D", CROPPED, {"padding": "SAME", "kernel": (2, 4), "dilation_h_factor": 3}, (6, 3)),
        ("CONV_2D", SEQUENCE, {"axis": 1, "kernel": (1, 3)}, (1, 4)),
        ("DEPTHWISE_CONV_2D", SEQUENCE, {"axis": 2, "kernel": (3, 1)}, (4, 1)),
        ("CONV_2D", PICTURE, {"stride_w": 2}, None),
        ("CONV_2D", PICTURE, {"leak": True}, None),
    ],
)
def test_a_sandwich_becomes_a_dilation_if_that_is_the_same(op, geometry, options, dilation):
    model = sandwich(op, *geometry, **options)
    assert dilation_of(model) == dilation
    summary = assert_matches_litert(model).summary
    assert summary.nodes_delegated == summary.nodes
