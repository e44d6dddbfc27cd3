"""`qc.optimize` and its command, as users meet them."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from xdsl.pattern_rewriter import RewritePattern, op_type_rewrite_pattern

import qcompiler as qc
from qcompiler import tfl
from qcompiler.cli.main import main
from qcompiler.passes.tfl.repairs import weights
from qcompiler.tflite.reader import read_model
from qcompiler.tflite.records import Quantization, Tensor
from tests.support.models import ModelBuilder
from tests.support.repairs import assert_kept, faults, inputs_for, outputs_of
from tests.support.shared import ROOT

EXAMPLE = ROOT / "examples" / "shapes_int4.tflite"
SHAPE = (1, 16, 16, 8)


def chain(*ops, dtype="float32", **scale):
    """ATAN2 and custom ops stay on the CPU. SQUEEZE has a repair."""
    m = ModelBuilder()
    x, shape = m.input(SHAPE, dtype, **scale), SHAPE
    for op in ops:
        y = m.tensor(shape := shape[op == "SQUEEZE" :], dtype, **scale)
        x = m.op(op, [x] * (1 + (op == "ATAN2")), y) if op.isupper() else m.custom(op, [x], y)
    return m.build(x)


def names(changes):
    return [change.name for change in changes]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(EXAMPLE, "model.tflite")


def test_the_command_writes_a_model_that_the_npu_takes_whole(folder, capsys):
    assert main(["optimize", "model.tflite", "-o", "fast.tflite"]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "CONV_2D, 3 nodes: store the same weights as int8" in text
    assert "partitions 4 1 nodes on the CPU 3 of 10 0 of 10" in text
    assert "are identical" in text
    inputs = inputs_for(EXAMPLE, 7)
    assert_kept(outputs_of("fast.tflite", inputs), outputs_of(EXAMPLE, inputs))
    assert read_model("fast.tflite").description == read_model(EXAMPLE).description

    assert main(["optimize", "fast.tflite", "-o", "again.tflite", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["changes"] == []
    assert Path("again.tflite").read_bytes() == Path("fast.tflite").read_bytes()


def test_the_source_is_never_replaced(folder, capsys):
    Path("link.tflite").symlink_to("model.tflite")
    with pytest.raises(qc.OutputError, match="would replace the input"):
        qc.optimize("model.tflite").save("link.tflite")
    assert main(["optimize", "model.tflite", "-o", "./model.tflite"]) == 1
    assert "would replace the input" in capsys.readouterr().err
    assert Path("model.tflite").read_bytes() == EXAMPLE.read_bytes()


def test_the_proof_runs_on_the_users_samples():
    assert qc.optimize(EXAMPLE, data=ROOT / "examples" / "inputs", limit=3).proof.samples == 3


def test_a_result_can_go_to_another_process():
    result = qc.optimize(chain("RELU", "EXP", "RELU", dtype="int16", scale=2**-12))
    assert str(pickle.loads(pickle.dumps(result))) == str(result)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"allow": ["speed"]}, "allow names 'speed': choose from rounding, interface"),
        ({"allow": True}, "allow is True"),
        ({"skip_nodes": [1]}, "does not apply to optimize"),
        ({"mean": 0.5}, "mean says how to read data"),
        ({"seed": -1}, "seed is -1"),
        ({"repairs": [len]}, "give patterns"),
        ({"repairs": "absent.py"}, "cannot run absent.py"),
        ({"repairs": ROOT / "qcompiler" / "version.py"}, "has no repairs"),
        ({"signature": "absent"}, "absent"),
    ],
)
def test_a_wrong_option_is_named(keywords, message):
    with pytest.raises(qc.Error, match=message):
        qc.optimize(EXAMPLE, **keywords)


def test_a_default_run_says_what_rounding_would_gain():
    model = chain("RELU", "EXP", "RELU", dtype="int16", scale=2**-12)
    result = qc.optimize(model)
    (offer,) = (offer for offer in result.offers if offer.allow == "rounding")
    assert (result.changes, result.model) == ([], model)
    assert offer.after.latency_ms == qc.optimize(model, allow="rounding").after.latency_ms
    assert "--allow rounding would give 1 partition, 0 nodes on the CPU" in str(result)


def test_what_is_left_gets_advice_in_the_frameworks_terms():
    result = qc.optimize(chain("TANH", "SQUEEZE", "TANH", "ATAN2"))
    (advice,) = result.advice
    assert (advice.op, advice.nodes) == ("ATAN2", (3,))
    assert "torch.atan2" in advice.text


def test_a_remedy_names_the_command_only_where_it_works():
    def remedies(model, **options):
        return [own.remedy for own in qc.compile(model, **options).summary.fallbacks]

    squeeze, atan2 = remedies(chain("TANH", "SQUEEZE", "ATAN2"))
    assert squeeze.startswith("`qcompiler optimize` repairs this.")
    (exp,) = remedies(model := chain("RELU", "EXP", dtype="int16", scale=2**-12))
    assert exp.startswith("`qcompiler optimize --allow rounding`")
    (without_fp16,) = remedies(model, target="qcs6490")
    (skipped,) = remedies(chain("TANH", "SQUEEZE"), skip_ops=["SQUEEZE"])
    assert "optimize" not in atan2 + without_fp16 + skipped


def test_a_repair_that_would_add_a_partition_is_left_out():
    result = qc.optimize(model := chain("TANH", "ATAN2", "SQUEEZE", "ATAN2"))
    assert (result.model, names(result.left_out)) == (model, ["as-reshape"])
    assert result.left_out[0].reason == "it would make 2 partitions of 1"


def test_a_change_that_fails_the_proof_is_left_out_and_the_rest_is_kept():
    @tfl.repair("ATAN2", "guess")
    def wrong(op, b):
        return b.add(op.lhs, op.rhs)

    # The last node hides the error from the outputs.
    result = qc.optimize(chain("ABS", "SQUEEZE", "ABS", "ATAN2", "SIGN"), repairs=[wrong])
    assert (names(result.changes), names(result.left_out)) == (["as-reshape"], ["wrong"])
    assert "in LiteRT, 't4' would agree only to" in str(result)


@pytest.mark.parametrize(("is_upstream", "factor"), [(False, 1.0), (False, 1.01), (True, 1.01)])
def test_a_rounding_excuses_only_the_outputs_that_it_reaches(is_upstream, factor):
    @tfl.repair("SQUARE", "round", when="always", allow="rounding")
    def rough(op, b):
        return b.mul(b.mul(op.input, op.input), factor)

    @tfl.repair("NEG", "keep 54 dB, which four in a row do not", when="always")
    def drifting(op, b):
        return b.mul(op.input, -1.002)

    m = ModelBuilder()
    squares = m.op("SQUARE", [x := m.input(SHAPE)], m.tensor(SHAPE))
    y = squares if is_upstream else x
    for _ in range(4):
        y = m.op("NEG", [y], m.tensor(SHAPE))
    result = qc.optimize(m.build([squares, y]), allow="rounding", repairs=[rough, drifting])
    assert names(result.left_out) == ([] if is_upstream else ["drifting"])
    assert "rough" in names(result.changes)


def test_a_change_that_litert_cannot_run_is_left_out():
    @tfl.repair("TANH", "use an op that LiteRT has for floats alone", when="always")
    def unrunnable(op, b):
        return b.sin(op.input)

    model = chain("TANH", "SQUEEZE", "RELU", dtype="int8", scale=2**-7)
    result = qc.optimize(model, repairs=[unrunnable])
    assert (names(result.changes), names(result.left_out)) == (["as-reshape"], ["unrunnable"])


@pytest.mark.parametrize(("ops", "when"), [("ATAN2", "refused"), ("subgraph", "always")])
def test_a_repair_that_raises_is_left_out(ops, when):
    @tfl.repair(ops, "trip", when=when)
    def clumsy(op, b):
        b.constant(1)
        return [][0]

    result = qc.optimize(chain("TANH", "SQUEEZE", "TANH", "ATAN2"), repairs=[clumsy])
    assert (names(result.changes), names(result.left_out)) == (["as-reshape"], ["clumsy"])
    assert "IndexError" in result.left_out[0].reason


def test_a_plain_pattern_is_a_repair_too():
    class DropAbs(RewritePattern):
        @op_type_rewrite_pattern
        def match_and_rewrite(self, op: tfl.AbsOp, rewriter):
            tfl.Builder(rewriter, op).replace(op.input)

    assert names(qc.optimize(chain("RELU", "ABS", "TANH"), repairs=DropAbs()).changes) == [
        "drop-abs"
    ]
    assert names(qc.optimize(chain("NEG", "ABS", "TANH"), repairs=DropAbs()).left_out) == [
        "drop-abs"
    ]


def test_a_file_of_repairs_can_replace_a_custom_op(folder, capsys):
    Path("custom.tflite").write_bytes(chain("TANH", "Swish", "TANH"))
    Path("mine.py").write_text(
        "from qcompiler import tfl\n"
        "@tfl.repair('Swish', 'spell out Swish')\n"
        "def swish(op, b):\n"
        "    return b.mul(op.operands[0], b.logistic(op.operands[0]))\n"
    )
    assert main(["optimize", "custom.tflite", "--repair", "mine.py", "-o", "out.tflite"]) == 0
    assert "LiteRT lacks Swish" in capsys.readouterr().out
    assert faults("out.tflite") == []


def lookup(rows, offset=0):
    m = ModelBuilder()
    ids = m.op("ADD", [m.input((9,), "int32"), m.constant(offset)], m.tensor((9,), "int32"))
    table = m.constant(np.ones((rows, 1, 4), np.float32))
    x = m.op("GATHER", [table, ids], m.tensor((9, 1, 4)))
    return m.build(m.op("TANH", [m.op("SQUEEZE", [x], m.tensor((9, 4)))], m.tensor((9, 4))))


def test_seeded_ids_fit_a_small_table():
    assert qc.optimize(lookup(rows=2)).proof.snr_db == np.inf


def test_a_model_that_cannot_run_asks_for_data():
    model = lookup(rows=2, offset=-100)
    with pytest.raises(qc.InputError, match="give real ones as data"):
        qc.optimize(model)
    assert qc.optimize(model, data=[np.full(9, 100, np.int32)]).changes


def test_input_shapes_go_into_the_file():
    m = ModelBuilder()
    free = {"shape_signature": (1, -1, 4)}
    model = m.build(
        m.op("TANH", [m.input((1, 1, 4), name="x", **free)], m.tensor((1, 1, 4), **free))
    )
    result = qc.optimize(model, input_shapes={"x": [1, 9, 4]})
    tensors = read_model(result.model).subgraphs[0].tensors
    assert {(t.shape, t.shape_signature) for t in tensors} == {((1, 9, 4), None)}
    assert qc.optimize(result.model, input_shapes={"x": [1, 9, 4]}).changes == []


def test_only_the_chosen_runtimes_refusals_are_repaired():
    assert qc.optimize(chain("TANH", "SQUEEZE", "TANH"), runtime="qnn-delegate").changes == []
    m = ModelBuilder()
    x = m.op("TANH", [m.input((2, 4))], m.tensor((2, 4)))
    amounts, fill = m.constant([[1, 0], [0, 2]]), m.constant(0.5)
    x = m.op("PADV2", [x, amounts, fill], m.tensor((3, 6)))
    result = qc.optimize(m.build(m.op("TANH", [x], m.tensor((3, 6)))), runtime="qnn-delegate")
    assert (result.before.partitions, result.after.partitions) == (2, 1)


def test_tensors_may_have_numbers_for_names():
    m = ModelBuilder()
    x = m.op("SQUEEZE", [m.input(SHAPE, name="0")], m.tensor(SHAPE[1:], name="495"))
    result = qc.optimize(m.build(m.op("RELU", [x], m.tensor(SHAPE[1:], name="496"))))
    assert (result.before.nodes_delegated, result.after.nodes_delegated) == (1, 2)


def test_an_output_that_must_be_renamed_is_listed_for_the_app():
    m = ModelBuilder()
    y = m.op("TANH", [x := m.input((4,), name="入力")], m.tensor((4,), name="出力"))
    assert "output 0 '出力' is still float32[4], now named '出力_1'" in str(qc.optimize(m.build(y)))
    m.signature("run", {"x": x}, {"y": y})
    result = qc.optimize(m.build())
    assert (names(result.changes), result.edges) == (["tensor-names"], [])


def dynamic_range_layer(zero_point=0):
    """Its weights ignore the first input, so an outlier there only coarsens LiteRT's rounding."""
    m, values = ModelBuilder(), np.random.default_rng(0).integers(-100, 100, (8, 16))
    w = m.constant(values * (np.arange(16) > 0), "int8", scale=0.01, zero_point=zero_point)
    return m.build(m.op("FULLY_CONNECTED", [m.input((1, 16)), w, None], m.tensor((1, 8))))


def test_a_dynamic_range_layer_is_proven_against_its_real_weights(monkeypatch):
    outlier = np.array([[400] + [0.5, 1, -0.7] * 5], np.float32)
    result = qc.optimize(dynamic_range_layer(), allow="rounding", data=[outlier])
    assert names(result.changes) == ["float16-layer"] and result.proof.snr_db < 6

    right = weights.real_values
    monkeypatch.setattr(weights, "real_values", lambda tensor: right(tensor) * 1.2)
    (wrong,) = qc.optimize(dynamic_range_layer(), allow="rounding").left_out
    assert "only to 14 dB" in wrong.reason


def test_a_dynamic_range_layer_with_a_zero_point_that_litert_ignores_stays():
    assert qc.optimize(dynamic_range_layer(zero_point=3), allow="rounding").changes == []


def test_only_weights_that_share_their_bytes_share_a_key():
    """An int4 constant that a repair has made is packed into a new array at each reading."""
    arrays = [np.full((8, 16), value, np.int8) for value in range(8)]
    scales = Quantization((0.1,), (0,))
    tensors = [Tensor(0, "w", "INT4", (8, 16), scales, own) for own in (*arrays, arrays[0])]
    keys = [weights.weights_key(tensor, "INT8") for tensor in tensors]
    assert len({*keys}) == 8 and keys[0] == keys[-1]
