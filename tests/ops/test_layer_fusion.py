"""What is fused into a layer, taken across a move or found to be a norm still equals LiteRT."""

import math

import numpy as np
import pytest

import qcompiler as qc
from qcompiler.runtime.executor import instruction_sets
from qcompiler.runtime.program import Launch
from tests.support.compare import assert_matches_litert
from tests.support.elementwise import Elementwise, convolved, launched

SHAPE = (1, 18, 10, 40)
BOTH_ENDS = {"sets": sorted({instruction_sets()[0], "numpy"}), "runtime": "qnn"}


def depthwise(m, x):
    weights = m.rng.normal(0, 0.2, (1, 3, 3, 40)).astype(np.float32)
    if m.dtype == "float32":
        constants = m.constant(weights), m.constant(weights[0, 0, 0])
    else:
        bias = np.zeros(40, "int64" if m.dtype == "int16" else "int32")
        weights = m.constant((weights * 100).astype(np.int8), scale=0.004)
        constants = weights, m.constant(bias, scale=1.0)
    return m.apply("DEPTHWISE_CONV_2D", x, *constants, depth_multiplier=1)


def integers(m, *values):
    return m.constant(np.array(values, np.int32))


def moved(m, op, x, *values, like=None):
    return m.apply(op, x, integers(m, *values), quantization=like or {})


def launches(context):
    (partition,) = context.manifest.graphs[0].partitions
    program = partition.program
    return [
        (task.op, program.formats[program.buffers[task.outputs[0]].format].shape)
        for task in program.tasks
        if isinstance(task, Launch)
    ]


@pytest.mark.parametrize(
    ("dtype", "layer", "activation"),
    [
        ("int8", convolved, "HARD_SWISH"),
        ("int8", depthwise, "PRELU"),
        ("int8", convolved, None),
        ("int16", convolved, "MUL"),
        ("int16", depthwise, "LEAKY_RELU"),
        ("float32", convolved, "PRELU"),
        ("float32", depthwise, "HARD_SWISH"),
    ],
)
def test_an_activation_a_residual_and_a_relu_join_the_layer(dtype, layer, activation):
    m = Elementwise(dtype)
    same, x = m.quantization(), m.variable(*SHAPE)
    y = layer(m, x)
    if activation:
        slopes = [m.fixed(40)] * (activation in ("PRELU", "MUL"))
        y = m.apply(activation, y, *slopes, **{"alpha": 0.2} if "LEAKY" in activation else {})
    y = m.apply("RELU", m.apply("ADD", x, y, quantization=same), quantization=same)
    name = "HmxConvFused" if layer is convolved else "HmxDepthwiseFused"
    assert launched(m, [y], vtcm_mb=0.0625, **BOTH_ENDS) == {name}


def test_a_relu_after_a_fused_activation_does_not_clamp_the_sums():
    m = Elementwise("float32")
    y = m.apply("RELU", m.apply("MUL", convolved(m, m.variable(*SHAPE)), m.fixed(40)))
    assert launched(m, [y], **BOTH_ENDS) == {"HmxConvFused", "Relu"}


def test_what_the_matrix_unit_cannot_fuse_stays_apart():
    m = Elementwise("float32")
    x = m.variable(*SHAPE)
    shared = convolved(m, x)
    outputs = [m.apply("TANH", convolved(m, x)), shared, m.apply("ADD", shared, x)]
    assert launched(m, outputs, **BOTH_ENDS) == {"HmxConv", "Tanh", "Add"}


def test_a_depthwise_layer_keeps_to_vectors_when_asked():
    m = Elementwise("int8")
    y = depthwise(m, m.variable(*SHAPE))
    assert launched(m, [y], short_conv_hmx=False, **BOTH_ENDS) == {"Depthwise"}


@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_transposes_cancel_across_elementwise_ops(dtype):
    m = Elementwise(dtype)
    a, b, c = (m.quantization() for _ in range(3))
    x = moved(m, "TRANSPOSE", convolved(m, m.variable(*SHAPE), **a), 0, 3, 1, 2, like=a)
    other = moved(m, "TRANSPOSE", m.given(m.noise(SHAPE), **b), 0, 3, 1, 2, like=b)
    x = m.apply("SUB", m.apply("MUL", x, m.apply("LOGISTIC", x)), m.fixed(40, 1, 10))
    x = m.apply("MUL", x, other, quantization=c)
    y = convolved(m, moved(m, "TRANSPOSE", x, 0, 2, 3, 1, like=c))
    assert "Rearrange" not in launched(m, [y], **BOTH_ENDS)


def test_an_elementwise_op_reads_a_broadcast_from_its_source():
    m = Elementwise("float32")
    y = m.apply("SUB", m.variable(*SHAPE), moved(m, "TILE", m.variable(1, 18, 1, 1), 1, 1, 10, 40))
    assert launched(m, [y], **BOTH_ENDS) == {"Subtract"}


def test_grouped_attention_does_not_repeat_its_keys():
    m = Elementwise("float32")
    queries, keys = m.variable(1, 6, 2, 32), m.variable(1, 2, 1, 50, 32)
    repeated = moved(m, "RESHAPE", moved(m, "TILE", keys, 1, 1, 3, 1, 1), 1, 6, 50, 32)
    model = m.build([m.apply("BATCH_MATMUL", queries, repeated, adj_y=True)])
    context = assert_matches_litert(model, m.values, **BOTH_ENDS)
    assert max(math.prod(shape) for _, shape in launches(context)) == 2 * 50 * 32


def test_attention_passes_each_tile_through_its_softmax():
    m = Elementwise("float32")
    scores = m.apply("BATCH_MATMUL", m.variable(1, 750, 32), m.variable(1, 32, 750))
    y = m.apply("BATCH_MATMUL", m.apply("SOFTMAX", scores, beta=1.0), m.variable(1, 750, 32))
    context = qc.compile(m.build([y]), vtcm_mb=2, runtime="qnn", optimization="prepare")
    assert not context.summary.spill_bytes
    tiles = {(op, shape[2]) for op, shape in launches(context) if shape[3] == 750}
    rows = {op: {n for name, n in tiles if name == op} for op in ("q::HmxConv", "q::Softmax")}
    assert rows["q::HmxConv"] == rows["q::Softmax"] and max(rows["q::Softmax"]) < 750


def mean(m, x, keep_dims=True, op="MEAN"):
    return m.apply(op, x, integers(m, -1), keep_dims=keep_dims)


def number(m, value):
    return m.constant(np.float32(value))


def keras_norm(m, x):
    centre = mean(m, x)
    variance = mean(m, m.apply("SQUARED_DIFFERENCE", x, centre))
    gain = m.apply("MUL", m.apply("RSQRT", m.apply("ADD", variance, number(m, 0.5))), m.fixed(40))
    offset = m.apply("SUB", m.fixed(40), m.apply("MUL", centre, gain))
    return m.apply("ADD", m.apply("MUL", x, gain), offset)


def onnx_norm(m, x):
    centred = m.apply("SUB", x, moved(m, "RESHAPE", mean(m, x, False), 1, 18, 10, 1))
    squares = mean(m, m.apply("SQUARE", centred), op="SUM")
    variance = m.apply("ADD", m.apply("MUL", squares, number(m, 1 / 39)), number(m, 0.5))
    return m.apply("DIV", centred, m.apply("SQRT", variance))


def rms_norm(m, x):
    gain = m.apply("RSQRT", m.apply("ADD", mean(m, m.apply("MUL", x, x)), number(m, 0.5)))
    return m.apply("MUL", m.fixed(40), m.apply("MUL", x, gain))


@pytest.mark.parametrize("spelling", [keras_norm, onnx_norm, rms_norm])
def test_a_spelled_out_norm_is_one_op(spelling):
    m = Elementwise("float32")
    x = m.given(m.noise(SHAPE) + 3)
    assert launched(m, [spelling(m, x)], **BOTH_ENDS) == {"RowNorm"}


def uncentred(m, x):
    variance = mean(m, m.apply("SQUARED_DIFFERENCE", x, mean(m, x)))
    return m.apply("MUL", x, m.apply("RSQRT", variance))


def across_rows(m, x):
    gain = m.apply("RSQRT", mean(m, m.apply("SQUARE", x), False))
    return m.apply("MUL", x, gain)


def epsilon_outside(m, x):
    root = m.apply("SQRT", mean(m, m.apply("SQUARE", x)))
    return m.apply("DIV", x, m.apply("ADD", root, number(m, 0.5)))


@pytest.mark.parametrize("spelling", [uncentred, across_rows, epsilon_outside])
def test_what_only_looks_like_a_norm_is_not_one(spelling):
    m = Elementwise("float32")
    x = m.given(m.noise((40, 40)) + 3)
    assert "RowNorm" not in launched(m, [spelling(m, x)], **BOTH_ENDS)


def test_fused_work_counts_for_the_node_that_causes_it():
    m = Elementwise("float32")
    x = m.variable(*SHAPE)
    y = m.apply("ADD", m.apply("HARD_SWISH", convolved(m, x)), x)
    y = moved(m, "TRANSPOSE", moved(m, "RESHAPE", y, 1, 180, 5, 8), 0, 2, 3, 1)
    nodes = qc.compile(m.build([moved(m, "RESHAPE", y, 5, 8, 180)]), runtime="qnn").report.nodes
    assert [node["runs_on"] for node in nodes[:5]] == ["HMX+HVX", *["fused"] * 3, "HVX"]
