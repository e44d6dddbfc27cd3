"""Users' patterns insert, erase and edit `tfl` ops, and what they leave is what runs."""

import numpy as np
import pytest
from xdsl.context import Context
from xdsl.dialects.builtin import StringAttr
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern
from xdsl.transforms.common_subexpression_elimination import CommonSubexpressionElimination
from xdsl.transforms.dead_code_elimination import DeadCodeElimination

import qcompiler as qc
from qcompiler import tfl
from qcompiler.dialects.locations import nodes_of
from qcompiler.litert.oracle import run_oracle
from qcompiler.tflite.reader import read_model
from tests.support.mixed import accumulator
from tests.support.models import ModelBuilder

X = np.float32([[-4, -1, 2, 8]])


def model():
    """y = -(x + 1)"""
    m = ModelBuilder()
    x = m.input(X.shape, name="x")
    total = m.op("ADD", [x, m.constant([1.0])], m.tensor(X.shape, name="total"))
    y = m.op("NEG", [total], m.tensor(X.shape, name="y"))
    m.signature("serve", {"in": x}, {"out": y})
    return m.build(y)


class Insert(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: tfl.AddOp, rewriter: PatternRewriter):
        if isinstance(op.result.first_use.operation, tfl.NegOp):
            b = tfl.Builder(rewriter, op, after=True)
            b.redirect(op.result, b.mul(op.result, 3))


class Erase(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: tfl.NegOp, rewriter: PatternRewriter):
        rewriter.replace(op, [], [op.input])


class Edit(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: tfl.AddOp, rewriter: PatternRewriter):
        op.fused_activation_function = "RELU"


class NewConstant(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: tfl.AddOp, rewriter: PatternRewriter):
        if tfl.values_of(op.rhs) == 1:
            op.rhs = tfl.Builder(rewriter, op).constant(tfl.values_of(op.rhs) * 5)


class StockReplace(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: tfl.NegOp, rewriter: PatternRewriter):
        rewriter.replace(op, tfl.AbsOp(op.input, result=op.result.type))


EFFECTS = {
    Insert: -(X + 1) * 3,
    Erase: X + 1,
    Edit: -np.maximum(X + 1, 0),
    NewConstant: -(X + 5),
    StockReplace: abs(X + 1),
}


@pytest.mark.parametrize("pattern", EFFECTS)
@pytest.mark.parametrize("stage", ["import", "tfl-fold", "tfl-partition"])
@pytest.mark.parametrize("on_npu", [True, False])
def test_a_pattern_changes_the_results(pattern, stage, on_npu):
    skipped = () if on_npu else ("ADD", "NEG", "MUL", "ABS")
    passes = {stage: [tfl.Patterns(pattern())]}
    context = qc.compile(model(), passes=passes, skip_ops=skipped, runtime="qnn")
    assert {node.partition for node in context.manifest.graphs[0].nodes} == {0 if on_npu else None}
    np.testing.assert_equal(qc.load(context.to_bytes()).run([X])[0], EFFECTS[pattern])
    assert [output.name for output in context.outputs] == ["y"]


@pytest.mark.parametrize("pattern", EFFECTS)
def test_an_edited_module_exports_with_its_names_and_signature(pattern):
    tfl.rewrite(module := qc.import_model(model()), pattern())
    exported = qc.export_tflite(module)
    (found,) = run_oracle(exported, {"in": X}, signature="serve").outputs
    np.testing.assert_equal(found, EFFECTS[pattern])
    np.testing.assert_equal(qc.compile(module).run([X])[0], found)
    (graph,), (signature,) = (records := read_model(exported)).subgraphs, records.signatures
    assert graph.tensors[signature.outputs["out"]].name == "y"
    assert graph.used_tensors() >= {t for t in graph.tensors if not t.is_constant}
    assert len({tensor.name for tensor in graph.tensors} - {""}) == len(graph.tensors)


def test_verify_takes_a_module():
    tfl.rewrite(module := qc.import_model(model()), Erase())
    assert [(layer.op, layer.status) for layer in qc.verify(module, [X]).layers] == [
        ("ADD", "exact")
    ]


def test_an_op_that_a_pattern_puts_into_a_partition_is_judged_too():
    class Atan(RewritePattern):
        @op_type_rewrite_pattern
        def match_and_rewrite(self, op: tfl.NegOp, rewriter: PatternRewriter):
            b = tfl.Builder(rewriter, op)
            b.replace(b.atan2(op.input, np.ones_like(X), shape=X.shape))

    context = qc.compile(model(), passes={"tfl-partition": [tfl.Patterns(Atan())]})
    assert [node.partition for node in context.manifest.graphs[0].nodes] == [0, None]
    np.testing.assert_allclose(context.run([X])[0], np.arctan(X + 1), rtol=1e-6)


def twice():
    """Two composites with the model as their one body."""
    m = ModelBuilder()
    body = m.subgraph()
    total = body.op("ADD", [body.input(X.shape), body.constant([1.0])], body.tensor(X.shape))
    body.set_outputs(body.op("NEG", [total], body.tensor(X.shape)))
    options = {"name": "mine", "decomposition_subgraph_index": 1, "composite_attributes": [0]}
    y = m.input(X.shape)
    for _ in range(2):
        y = m.op("STABLEHLO_COMPOSITE", [y], m.tensor(X.shape), **options)
    return m.build(y)


@pytest.mark.parametrize("stage", ["import", "tfl-fold", "tfl-partition"])
@pytest.mark.parametrize("skipped", [(), (0,)])
def test_a_pattern_reaches_into_composites(stage, skipped):
    passes = {stage: [tfl.Patterns(Erase())]}
    context = qc.compile(twice(), passes=passes, skip_nodes=skipped, runtime="qnn")
    np.testing.assert_equal(context.run([X])[0], X + 2)


def test_inlined_bodies_share_a_subgraph_until_one_is_edited():
    module = qc.compile(twice(), runtime="qnn").report.ir["tfl-fold"].module
    assert len(read_model(qc.export_tflite(module)).subgraphs) == 2
    next(op for op in module.walk() if isinstance(op, tfl.AddOp)).fused_activation_function = "RELU"
    exported = qc.export_tflite(module)
    assert len(read_model(exported).subgraphs) == 3
    np.testing.assert_equal(run_oracle(exported, [X]).outputs[0], np.maximum(X + 1, 0) - 1)


def test_the_builder_works_out_types_and_keeps_locations_names_and_attributes():
    class Respell(RewritePattern):
        @op_type_rewrite_pattern
        def match_and_rewrite(self, op: tfl.NegOp, rewriter: PatternRewriter):
            b = tfl.Builder(rewriter, op)
            column = b.quantize(
                b.transpose(op.input, [1, 0]), element="int8", quantization=(0.5, 3)
            )
            assert column.type == tfl.TensorType.of(np.int8, (4, 1), (0.5, 3))
            weights = b.constant([[-2], [1]], "int4", quantization=([0.5, 0.25], 0, 0))
            pair = b.fully_connected(column, weights, None)
            pair.owner.attributes["my.mark"] = StringAttr("kept")
            left, right = b.split(1, b.dequantize(pair), num_splits=2)
            assert (right.type.element, right.type.shape) == ("FLOAT32", (4, 1))
            b.replace(b.reshape(left, X.shape))

    tfl.rewrite(module := qc.import_model(model()), Respell())
    nodes = [op for op in module.walk() if isinstance(op, tfl.NodeOp)]
    assert [nodes_of(op.location) for op in nodes] == [(0,)] + [(1,)] * 6
    assert nodes[-1].names == ((3, "y"),)
    np.testing.assert_equal(run_oracle(qc.export_tflite(module), [X]).outputs[0], -(X + 1))
    assert "my.mark" in str(qc.compile(module, runtime="qnn").report.ir["htp-validate"])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda b, x: b.add(x, x, stride=2), "tfl.add has no stride: its options are"),
        (lambda b, x: b.add(x, x, fused_activation_function="GELU"), "choose from NONE, RELU"),
        (lambda b, x: b.constant([300], "int8"), "do not fit INT8"),
        (lambda b, x: b.where(x), "give the result of tfl.where"),
        (lambda b, x: b.add(x, [1.0, 2.0, 3.0]), r"node 1 \(ADD\)"),
        (lambda b, x: b.add(b.constant([1], "int8", (0.5, 0)), 1), "needs a scale"),
    ],
)
def test_the_builder_names_a_mistake(build, message):
    op = next(op for op in qc.import_model(model()).walk() if isinstance(op, tfl.NegOp))
    with pytest.raises(qc.ModelError, match=message):
        build(tfl.Builder(PatternRewriter(op), op), op.input)


def test_new_inputs_and_outputs_join_the_signature():
    subgraph = (module := qc.import_model(model())).ops.first
    add = next(op for op in module.walk() if isinstance(op, tfl.AddOp))
    add.rhs = tfl.add_input(subgraph, add.lhs.type, "state")
    tfl.add_output(subgraph, add.result, "next")
    exported = qc.export_tflite(module)
    assert [*read_model(exported).signatures[0].outputs] == ["out", "next"]
    outputs = run_oracle(exported, {"in": X, "state": 2 * X}, signature="serve").outputs
    np.testing.assert_equal(outputs, [-3 * X, 3 * X])


def test_stock_cse_and_dce_merge_and_erase_only_what_is_pure():
    m = ModelBuilder()
    x = m.input(X.shape)
    twins = [m.op("ADD", [x, m.constant([1.0])], m.tensor(X.shape)) for _ in range(2)]
    noise = [m.op("RANDOM_UNIFORM", [m.constant([4])], m.tensor((4,))) for _ in range(2)]
    m.op("ABS", [x], m.tensor(X.shape))
    pure, stateful = (
        qc.import_model(m.build([m.op("MUL", twins, m.tensor(X.shape)), *noise])),
        qc.import_model(accumulator()),
    )
    before = [op.name for op in stateful.walk()]
    for module in (pure, stateful):
        CommonSubexpressionElimination().apply(Context(), module)
        DeadCodeElimination().apply(Context(), module)
    left = [node.op for node in read_model(qc.export_tflite(pure)).subgraphs[0].nodes]
    assert left == ["ADD", "RANDOM_UNIFORM", "RANDOM_UNIFORM", "MUL"]
    assert [op.name for op in stateful.walk()] == before
