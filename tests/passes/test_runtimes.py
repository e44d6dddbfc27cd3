"""What the three runtimes make of small models. Each verdict of litert was seen in the peer."""

import json

import numpy as np
import pytest
from xdsl.pattern_rewriter import RewritePattern, op_type_rewrite_pattern

import qcompiler as qc
from qcompiler import tfl
from qcompiler.passes.tfl.plugin.obstacles import KINDS
from qcompiler.passes.tfl.plugin.verdict import plugin_verdict
from qcompiler.targets import load_target
from qcompiler.tflite.reader import read_model
from tests.support.compare import assert_matches_litert
from tests.support.models import ModelBuilder
from tests.support.single_ops import side_by_side

Q = {"scale": 0.1}


def verdict(model, target="sm8650"):
    return plugin_verdict(read_model(model), load_target(target).machine)


def rules_of(summary):
    return {fallback.node: fallback.rule for fallback in summary.fallbacks}


# A bit for each of the seeds from 0 on, the lowest first: whether the validator left it to the CPU.
RECORDED = {
    "sm8650": (
        "1030519d261c1bd900522b5bfa1730b741b9030ed980f0aa816a8fb7db0c2d3a5e769c18e4f755af"
        "1cca66129ac04d10586f5566140a86b18844e063e02004c6f88689a69ee02a9d8d799d6d3924defa"
    ),
    "qcs6490": ("3cdf7eb29ac84ff8786f556795db87f38864e0e7e43895c7fa8689e6bee4fa9d8ff9ddffbbe4dffe"),
}


@pytest.mark.parametrize("target", RECORDED)
def test_single_ops_get_the_validators_verdicts(target):
    """After a change to `single_ops`, record them again from `benchmarks/verdicts.py --cache`."""
    count, bits = 4 * len(RECORDED[target]), int(RECORDED[target], 16)
    refused = verdict(side_by_side(range(count)), target).subgraphs[0].refusals
    assert [*refused] == [seed for seed in range(count) if bits >> seed & 1]


def two_branches():
    """The second TANH needs nothing of the SQUEEZE before it."""
    m = ModelBuilder()
    x = m.input((1, 8))
    first = m.op("TANH", [x], m.tensor((1, 8)))
    squeezed = m.op("SQUEEZE", [first], m.tensor((8,)))
    return m.build([squeezed, m.op("TANH", [x], m.tensor((1, 8)))])


def test_litert_is_the_default_and_moves_no_node():
    summary = assert_matches_litert(two_branches(), runtime=None, strict=False).summary
    assert (summary.runtime, rules_of(summary)) == ("litert", {1: "no-builder"})
    assert summary.partitions == 2
    assert "litert, as in LiteRT 2.2.0 with QAIRT 2.51.0" in str(summary)
    assert qc.compile(two_branches(), runtime="qnn", skip_nodes=[1]).summary.partitions == 1


def test_max_partitions_holds_under_litert():
    summary = qc.compile(two_branches(), max_partitions=1).summary
    assert (summary.partitions, rules_of(summary)[2]) == (1, "max-partitions")


def test_other_backends_default_to_the_delegate_and_refuse_litert():
    assert qc.compile(two_branches(), backend="gpu").summary.runtime == "qnn-delegate"
    with pytest.raises(qc.Error, match="litert runtime is known on the htp backend only"):
        qc.compile(two_branches(), backend="gpu", runtime="litert")
    with pytest.raises(qc.Error, match="runtime is 'tflite': choose from litert, qnn-delegate"):
        qc.compile(two_branches(), runtime="tflite")


def test_the_cache_keeps_the_runtimes_apart(tmp_path):
    cached = {"cache_dir": tmp_path, "model_token": "m"}
    for runtime, partitions in [("litert", 2), ("qnn", 1)] * 2:
        summary = qc.compile(two_branches(), runtime=runtime, **cached).summary
        assert (summary.runtime, summary.partitions) == (runtime, partitions)


def test_the_delegate_keeps_to_its_manual():
    m = ModelBuilder()
    x = m.op("LEAKY_RELU", [m.input((1, 8))], m.tensor((1, 8)), alpha=1.5)
    model = m.build([m.op("SIGN", [x], m.tensor((1, 8)))])
    summaries = [qc.compile(model, runtime=name).summary for name in ("qnn-delegate", "qnn", None)]
    assert [*map(rules_of, summaries)] == [{0: "alpha", 1: "backend-op"}, {}, {}]


def test_litert_folds_nothing_before_its_verdict():
    """The ADD is folded here all the same, and its partition hands the CPU a constant."""
    m = ModelBuilder()
    x = m.input((2, 3), "int8", **Q)
    shape = m.op("SHAPE", [x], m.tensor((2,), "int32"))
    turned = m.op("ADD", [shape, m.constant([1, -1])], m.tensor((2,), "int32"))
    model = m.build([m.op("RESHAPE", [x, turned], m.tensor((), "int8", **Q))])
    summary = assert_matches_litert(model, runtime="litert", strict=False).summary
    assert (rules_of(summary), summary.partitions) == ({0: "no-builder", 2: "stored-shape"}, 1)
    assert not qc.compile(model, runtime="qnn").summary.fallbacks


def test_a_free_dimension_is_1_until_input_shapes_gives_it():
    m = ModelBuilder()
    x = m.input((1, 1, 8, 1), shape_signature=(1, -1, 8, 1))
    y = m.tensor((1, 1, 4, 1), shape_signature=(1, -1, 4, 1))
    options = {"filter_height": 5, "filter_width": 5, "padding": "VALID"}
    model = m.build([m.op("MAX_POOL_2D", [x], y, **options)])
    assert verdict(model).subgraphs[0].refusals[0].rule == "stored-shape"
    qc.compile(model, input_shapes={0: (1, 9, 8, 1)}, strict=True)


def test_a_node_that_only_we_cannot_lower_is_no_fallback():
    m = ModelBuilder()
    x = m.op("RELU", [m.input((1, 4, 4, 2), "int8", **Q)], m.tensor((1, 4, 4, 2), "int8", **Q))
    weights = m.input((2, 1, 1, 2), "int8", scale=[0.01, 0.02])
    bias = m.constant([1, 2], scale=[0.001, 0.002])
    y = m.op("CONV_2D", [x, weights, bias], m.tensor((1, 4, 4, 2), "int8", **Q))
    model = m.build([m.op("RELU", [y], m.tensor((1, 4, 4, 2), "int8", **Q))])
    summary = assert_matches_litert(model, runtime="litert").summary
    assert (summary.fallbacks, summary.nodes_delegated, summary.partitions) == ((), 3, 1)
    assert [node.node for node in summary.unmodelled] == [1]
    assert summary.cpu_ms > 0
    assert "unmodelled" in str(summary)


def test_leaving_floats_to_the_cpu_is_a_fallback_under_litert():
    summary = qc.compile(two_branches(), precision="quantized").summary
    assert rules_of(summary) == {0: "float-precision", 1: "no-builder", 2: "float-precision"}


def weight_only(m, scale=(0.1, 0.2)):
    narrow = m.constant(np.ones((2, 8)), "int8", scale=scale, name="<w>")
    weights = m.op("DEQUANTIZE", [narrow], m.tensor((2, 8)))
    return m.op("FULLY_CONNECTED", [m.input((1, 8)), weights], m.tensor((1, 2)))


def test_an_obstacle_heads_the_summary_fails_strict_and_still_runs():
    m = ModelBuilder()
    model = m.build([weight_only(m)])
    context = assert_matches_litert(model, runtime="litert", strict=False)
    summary = qc.load(context.to_bytes()).summary
    (found,) = json.loads(json.dumps(summary.to_dict()))["obstacles"]
    assert (found["rule"], found["node"], found["tensor"]) == ("per-channel-dequantize", 0, 0)
    assert str(summary).index("FAILS") < str(summary).index("delegated")
    html = summary._repr_html_()
    assert html.index("FAILS") < html.index("&lt;w&gt;") < html.index("Predicted latency")
    with pytest.raises(qc.UnsupportedError, match=r"(?s)fails.*'<w>'.*\[per-channel-dequantize\]"):
        qc.compile(model, strict=True)
    assert not qc.compile(model, runtime="qnn").summary.obstacles
    result = qc.verify(model)
    assert result.ok and result.to_dict()["obstacles"] == [found]
    assert "[per-channel-dequantize]. `qcompiler optimize` repairs" in str(result)
    assert str(result).endswith("But the file FAILS to compile for a phone.")


def test_a_long_name_is_abridged_in_the_text_alone():
    m, name = ModelBuilder(), "module/" * 30 + "conv"
    y = m.op("NEG", [m.input((4,), "int64", name=name)], m.tensor((4,), "int64"))
    summary = qc.compile(m.build([y])).summary
    assert name in summary.fallbacks[0].offense
    assert f"('...{name[-48:]}') is int64" in str(summary)


def named(m, first, second):
    return m.op("TANH", [m.input((1, 4), name=first)], m.tensor((1, 4), name=second))


def constants_for_the_cpu(m):
    wide = m.op("DEQUANTIZE", [m.constant(np.ones((1, 4), "f2"))], m.tensor((1, 4)))
    return m.op("ADD_N", [m.input((1, 4)), wide], m.tensor((1, 4)))


def cumsum(m, kind):
    return m.op("CUMSUM", [m.input((2, 8), kind), m.constant(1)], m.tensor((2, 8), kind), reverse=1)


def maximum(m, shape):
    inputs = [m.input((2, 8), "int8", **Q), m.constant(np.ones(shape), "int8", **Q)]
    return m.op("MAXIMUM", inputs, m.tensor((2, 8), "int8", **Q))


def composites(m, count):
    body, x = m.subgraph(), m.input((1, 4))
    body.set_outputs(body.op("TANH", [body.input((1, 4))], body.tensor((1, 4))))
    for _ in range(count):
        options = {"name": "x.y", "decomposition_subgraph_index": body.index}
        x = m.op("STABLEHLO_COMPOSITE", [x], m.tensor((1, 4)), **options)
    return x


@pytest.mark.parametrize(
    ("build", "obstacle"),
    [
        (lambda m: weight_only(m, scale=0.1), None),
        (lambda m: named(m, "", "y"), None),
        (lambda m: named(m, "", ""), "tensor-names"),
        (lambda m: named(m, "a:0", "a/0"), "tensor-names"),
        (constants_for_the_cpu, "constant-partition"),
        (lambda m: cumsum(m, "float32"), "float-cumsum"),
        (lambda m: cumsum(m, "int32"), None),
        (lambda m: maximum(m, (2, 8)), "constant-extreme"),
        (lambda m: maximum(m, (8,)), None),
        (lambda m: composites(m, 1), None),
        (lambda m: composites(m, 2), "shared-composite-body"),
        (lambda m: m.op("TANH", [m.input((1, 0, 4))], m.tensor((1, 0, 4))), "empty-tensor"),
        (lambda m: m.op("REAL", [m.input((4,), "complex64")], m.tensor((4,))), "tensor-type"),
        (lambda m: m.op("NEG", [m.tensor((4,), is_variable=True)], m.tensor()), "variable-tensor"),
    ],
)
def test_obstacles(build, obstacle):
    m = ModelBuilder()
    found = verdict(m.build([build(m)])).obstacles
    assert {one.rule for one in found} == {obstacle} - {None}
    assert all(one.remedy == KINDS[obstacle].remedy for one in found)


def test_a_partition_of_constants_still_runs_here():
    m = ModelBuilder()
    model = m.build([constants_for_the_cpu(m)])
    assert assert_matches_litert(model, runtime="litert", strict=False).summary.partitions == 1


def test_a_node_that_a_users_pass_has_mended_is_judged_again():
    class Unfuse(RewritePattern):
        @op_type_rewrite_pattern
        def match_and_rewrite(self, op: tfl.AddOp, rewriter):
            op.fused_activation_function = "RELU"

    m = ModelBuilder()
    x, y = m.input((1, 8), "int16", **Q), m.tensor((1, 8), "int16", **Q)
    model = m.build([m.op("ADD", [x, x], y, fused_activation_function="RELU6")])
    assert rules_of(qc.compile(model).summary) == {0: "int16-clamp"}
    for stage in ("import", "tfl-fold"):
        qc.compile(model, strict=True, passes={stage: [tfl.Patterns(Unfuse())]})
