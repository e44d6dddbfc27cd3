"""Loops are unrolled, and `allow="interface"` changes the edges. An app follows `edges`."""

from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import qcompiler as qc
from qcompiler import tfl
from qcompiler.litert.oracle import run_oracle_calls
from qcompiler.passes.tfl.repairs.repair import ALLOWANCES, chosen_repairs
from qcompiler.tflite.reader import read_model
from qcompiler.tflite.writer import write_model
from tests.support.lstm import lstm_model
from tests.support.models import ModelBuilder
from tests.support.repairs import assert_kept, faults, inputs_for, outputs_of, snr_db
from tests.support.shaped import applied, built, noise, ops_in, unread
from tests.support.shared import model_path


def assert_carries_state(model, least_db=90, allow=("interface",)):
    """Feed the new outputs back for three calls, from real zeros."""
    repaired = applied(model, chosen_repairs(allow))
    assert not faults(repaired) and not unread(repaired)
    added = read_model(repaired).subgraphs[0].inputs[1:]
    state = [np.full(own.shape, own.zero_point, own.type.lower()) for own in added]
    calls = [inputs_for(model, seed) for seed in range(3)]
    for call, expected in zip(calls, run_oracle_calls(model, calls), strict=True):
        result, *state = outputs_of(repaired, [*call, *state])
        assert snr_db(result, expected.outputs[0]) > least_db


@pytest.mark.parametrize(
    "details",
    [
        {"cell_clip": 0.5},
        {"time_major": True, "coupled": True, "fused_activation_function": "RELU"},
        {"shape": (2, 7), "peephole": True, "norm": True, "projection": 3, "proj_clip": 0.3},
    ],
)
def test_an_lstm_is_unrolled(details):
    assert_carries_state(lstm_model("float32", **details))


@pytest.mark.parametrize("details", [{}, {"time_major": True, "coupled": True, "peephole": True}])
def test_an_int8_lstm_stays_near(details):
    model = read_model(lstm_model("int8", **details))
    x, *operands = model.subgraphs[0].nodes[0].inputs
    for weights, bias in zip(operands[:4], operands[11:15], strict=True):
        if bias:  # As a converter gives it.
            bias.quantization = replace(bias.quantization, scales=(x.scale * weights.scale,))
    assert_carries_state(write_model(model), least_db=35, allow=ALLOWANCES)


@pytest.mark.parametrize(("rank", "is_float"), [(1, True), (2, True), (2, False)])
def test_an_svdf_is_a_depthwise_convolution(rank, is_float):
    m = ModelBuilder()

    def kind(element, scale, zero_point=0):
        return {} if is_float else {"dtype": element, "scale": scale, "zero_point": zero_point}

    def constant(shape, element, scale):
        return m.constant(noise(*shape) / (1 if is_float else scale), **kind(element, scale))

    inputs = [
        m.input((2, 6), **kind("int8", 0.01, 4)),
        constant((4 * rank, 6), "int8", 0.01),
        constant((4 * rank, 3), "int16", 1e-4),
        constant((4,), "int32", 1e-7),
        m.tensor((2, 12 * rank), is_variable=True, **kind("int16", 1e-3)),
    ]
    y = m.tensor((2, 4), **kind("int8", 0.02, -128))
    m.op("SVDF", inputs, y, rank=rank, fused_activation_function="RELU")
    assert_carries_state(m.build(y), least_db=40, allow=["interface"] if is_float else ALLOWANCES)


def test_unrolling_a_quantized_layer_needs_rounding_too(tmp_path):
    path = model_path("mnist_lstm_int8")
    for allow, needed in [
        ("", "rounding,interface"),
        ("interface", "rounding"),
        ("rounding", "interface"),
    ]:
        result = qc.optimize(path, allow=allow)
        assert result.after.obstacles and not result.edges
        (offer,) = (own for own in result.offers if not own.after.obstacles)
        assert offer.allow == needed and "Give --allow rounding,interface." in str(result)
    assert not qc.optimize(path, allow="rounding,interface").after.obstacles
    qc.compile(path).report.save(page := tmp_path / "page.html", ir=False)
    assert "<code>qcompiler optimize --allow rounding,interface</code> gives" in page.read_text(
        "utf-8"
    )


def test_an_lstm_that_the_runtime_takes_stays_whole():
    assert not qc.optimize(lstm_model("float32"), allow=["interface"], runtime="qnn").changes


def test_an_rnn_is_unrolled():
    m = ModelBuilder()
    inputs = [m.input((2, 3, 6)), *(m.constant(noise(*shape)) for shape in [(4, 6), (4, 4), (4,)])]
    inputs.append(m.tensor((2, 4), is_variable=True))
    options = {"table": "SequenceRNNOptions", "fused_activation_function": "TANH"}
    y = m.op("UNIDIRECTIONAL_SEQUENCE_RNN", inputs, m.tensor((2, 3, 4)), **options)
    assert_carries_state(m.build(y))


def test_resource_variables_go_through_the_signature():
    m = ModelBuilder()
    start = m.subgraph()

    def handle(graph, name):
        resource = graph.tensor((), "resource")
        return graph.op("VAR_HANDLE", [], resource, table="VarHandleOptions", shared_name=name)

    for name, value in (("total", 5.0), ("gain", 2.0)):
        start.op("ASSIGN_VARIABLE", [handle(start, name), start.constant([value] * 2)], [])
    m.op("CALL_ONCE", [], [], table="CallOnceOptions", init_subgraph_index=start.index)
    x, total, gain = m.input((2,)), handle(m, "total"), handle(m, "gain")
    scaled = m.op("MUL", [x, m.op("READ_VARIABLE", [gain], m.tensor((2,)))], m.tensor((2,)))
    added = m.op("ADD", [scaled, m.op("READ_VARIABLE", [total], m.tensor((2,)))], m.tensor((2,)))
    m.op("ASSIGN_VARIABLE", [total, added], [])
    y = m.op("READ_VARIABLE", [total], m.tensor((2,)))
    m.signature("step", {"x": x}, {"y": y})
    model = m.build(y)
    assert [offer.allow for offer in qc.optimize(model).offers] == ["interface"]
    result = qc.optimize(model, allow=["interface"])
    assert "metadata 'main/state_0' at first, then the last state_0_next" in repr(result)
    assert not faults(result.model)
    state = dict(read_model(result.model).metadata)["main/state_0"].view("f4")
    step = Interpreter(model_content=result.model).get_signature_runner("step")
    for expected in (7, 9):
        outputs = step(x=np.ones(2, "f4"), state_0=state)
        assert outputs["y"].tolist() == [expected] * 2
        state = outputs["state_0_next"]


@pytest.mark.parametrize("name", ["wakeword_okay_nabu_int8", "dtln_stage1_while_fp32"])
def test_a_real_model_with_state_or_loops_is_taken_whole(name):
    result = qc.optimize(model_path(name), allow=["interface"])
    assert not unread(result.model)
    assert not faults(result.model) and result.proof.snr_db == np.inf
    assert "wakeword" not in name or "plain-window" in [own.name for own in result.changes]


def test_an_image_comes_and_goes_quantized_with_channels_last():
    def layer(b, x):
        x = b.quantize(b.transpose(x, [0, 2, 3, 1]), element="int8", quantization=(0.01, 3))
        pooled = b.max_pool_2d(x, filter_height=2, filter_width=2, stride_h=2, stride_w=2)
        return b.dequantize(b.transpose(pooled, [0, 3, 1, 2]))

    model = built(layer, x := noise(1, 3, 64, 48))
    assert not qc.optimize(model).edges
    result = qc.optimize(model, allow=["interface"])
    assert ops_in(result.model) == ["MAX_POOL_2D"]
    assert "was float32[1x3x64x48], is int8[1x64x48x3] (scale 0.01, zero point 3)" in repr(result)
    (y,) = outputs_of(result.model, [(np.round(x / 0.01) + 3).astype("i1").transpose(0, 2, 3, 1)])
    assert_kept([(y.transpose(0, 3, 1, 2) - np.float32(3)) / 100], outputs_of(model, [x]))


def test_what_an_app_feeds_back_keeps_its_form():
    def step(b, cache, x):
        return [b.transpose(b.add(cache, x), [0, 2, 3, 1]), b.relu(cache)]

    model = built(step, noise(1, 3, 64, 48), noise(1))
    assert {edge.name for edge in qc.optimize(model, allow=["interface"]).edges} <= {"y0"}


def test_int64_edges_become_int32():
    def step(b, ids):
        rows = b.gather(noise(9, 5), ids)
        return [b.arg_max(rows, 1, output_type="INT64"), b.equal(ids, 0)]

    result = qc.optimize(built(step, tfl.TensorType.of("int64", (4,))), allow=["interface"])
    assert [(e.side, e.after) for e in result.edges] == [
        ("input", "int32[4]"),
        ("output", "int32[4]"),
    ]
    assert not faults(result.model) and "CAST" not in ops_in(result.model)


def test_ids_that_come_in_as_floats_become_int32():
    def step(b, x):
        return b.gather(noise(9, 5), b.cast(b.reshape(x, [4]), element="int32"))

    result = qc.optimize(built(step, noise(2, 2)), allow=["interface"])
    assert [edge.after for edge in result.edges] == ["int32[2x2]"]
    assert ops_in(result.model) == ["RESHAPE", "GATHER"]


def loop(count=None):
    """Return a model that appends a row at each step. With no `count`, that is an input."""
    m = ModelBuilder()
    graphs = test, body = m.subgraph(), m.subgraph()
    (i, n, _), (j, limit, rows) = (
        [g.input((), "int32"), g.input((), "int32"), g.input((1, 4), shape_signature=(-1, 4))]
        for g in graphs
    )
    test.set_outputs(test.op("LESS", [i, n], test.tensor((), "bool")))
    row = body.op("GATHER", [body.constant(noise(9, 1, 4)), j], body.tensor((1, 4)))
    grown = body.op("CONCATENATION", [row, rows], body.tensor((2, 4), shape_signature=(-1, 4)))
    body.set_outputs(
        [body.op("ADD", [j, body.constant(1)], body.tensor((), "int32")), limit, grown]
    )
    results = [
        m.tensor((), "int32"),
        m.tensor((), "int32"),
        m.tensor((1, 4), shape_signature=(-1, 4)),
    ]
    operands = [
        m.constant(0),
        m.input((), "int32") if count is None else m.constant(count),
        m.input((1, 4)),
    ]
    m.op("WHILE", operands, results, cond_subgraph_index=test.index, body_subgraph_index=body.index)
    return m.build(m.op("TANH", [results[2]], m.tensor((1, 4), shape_signature=(-1, 4))))


@pytest.mark.parametrize("count", [0, 3])
def test_a_counted_loop_is_unrolled(count):
    result, inputs = qc.optimize(model := loop(count)), [noise(1, 4)]
    assert ops_in(result.model) == ["CONCATENATION"] * count + ["TANH"]
    assert len(read_model(result.model).subgraphs) == 1 and not faults(result.model)
    assert_kept(outputs_of(result.model, inputs), outputs_of(model, inputs))


def test_a_loop_whose_count_is_an_input_stays():
    assert "WHILE" in ops_in(applied(loop(), chosen_repairs(())))


def branching(second, is_known):
    m = ModelBuilder()
    for op in ("TANH", second):
        branch = m.subgraph()
        branch.set_outputs(branch.op(op, [branch.input((4,))], branch.tensor((4,))))
    operands = [m.constant(np.array(False)) if is_known else m.input((1,), "bool"), m.input((4,))]
    y = m.op("IF", operands, m.tensor((4,)), then_subgraph_index=1, else_subgraph_index=2)
    return m.build(y)


def test_a_constant_condition_leaves_its_branch():
    assert ops_in(qc.optimize(branching("RELU", is_known=True)).model) == ["RELU"]


def test_both_branches_run_unless_one_may_fail():
    repaired = qc.optimize(model := branching("RELU", is_known=False)).model
    assert not faults(repaired)
    for inputs in ([np.array([condition]), noise(4)] for condition in (True, False)):
        assert_kept(outputs_of(repaired, inputs), outputs_of(model, inputs))
    assert "IF" in ops_in(applied(branching("RSQRT", is_known=False), chosen_repairs(())))


def test_a_compile_names_the_command_for_state_and_counted_loops():
    def remedies(model):
        summary = qc.compile(model).summary
        return [own.remedy for own in (*summary.fallbacks, *summary.obstacles)]

    for model in (lstm_model("float32"), model_path("wakeword_okay_nabu_int8")):
        needed = [own for own in remedies(model) if "STRIDED_SLICE" not in own]
        assert all("`qcompiler optimize --allow interface`" in own for own in needed)
    assert "`qcompiler optimize`" in remedies(loop(3))[0]
    assert "optimize" not in remedies(loop())[0]
    assert not any("interface" in own for own in remedies(model_path("keyword_svdf_int8")))
