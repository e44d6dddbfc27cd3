import numpy as np
import pytest

from qcompiler.errors import InputError, OptionError
from qcompiler.litert.child import LiteRTAbortError, LiteRTError
from qcompiler.litert.inputs import seeded_inputs
from qcompiler.litert.oracle import run_oracle, run_oracle_calls
from qcompiler.tflite.reader import read_model
from tests.support.models import ModelBuilder
from tests.support.shared import model_path

X = np.array([1, -2], np.float32)


def two_signatures():
    m = ModelBuilder()
    other = m.subgraph()
    other.set_outputs(other.op("SQUARE", [other.input((2,))], other.tensor()))
    other.signature("square", {"value": 0}, {"result": 1})
    negated = m.op("NEG", [m.input((2,), name="x")], m.tensor())
    return m.build(m.op("RELU", [negated], m.tensor()))


def test_outputs_and_inner_tensors():
    result = run_oracle(two_signatures(), {"x": X}, all_tensors=True)
    np.testing.assert_equal(result.outputs, [[0, 2]])
    np.testing.assert_equal(result.tensors, {0: X, 1: -X, 2: [0, 2]})


def test_a_signature_with_a_new_shape():
    inputs, shapes = {"value": X[:, None]}, {"value": (2, 1)}
    result = run_oracle(two_signatures(), inputs, signature="square", input_shapes=shapes)
    assert result.outputs[0].tolist() == [[1], [4]]


@pytest.mark.parametrize(
    ("inputs", "options", "error", "message"),
    [
        ([X, X], {}, InputError, "takes 1 inputs, not 2"),
        ({"y": X}, {}, InputError, "no input 'y'"),
        ([X], {"signature": "cube"}, OptionError, "no signature 'cube'"),
        ([X], {"kernels": "fast"}, OptionError, "choose from auto"),
        ([X[:1]], {}, LiteRTError, "Dimension mismatch"),
    ],
)
def test_mistakes(inputs, options, error, message):
    with pytest.raises(error, match=message):
        run_oracle(two_signatures(), inputs, **options)


def test_an_abort_is_an_error_and_the_next_call_works(capfd):
    m = ModelBuilder()
    x = m.input((1, 1001), "int8", scale=0.1)
    model = m.build(m.op("SOFTMAX", [x], m.tensor(None, "int8", scale=1 / 256, zero_point=-128)))
    inputs = [np.zeros((1, 1001), np.int8)]
    with pytest.raises(LiteRTAbortError, match="Abort"):
        run_oracle(model, inputs)
    assert (run_oracle(model, inputs, kernels="default").outputs[0] == -128).all()
    assert capfd.readouterr() == ("", "")


def test_state_carries_over_between_calls_but_not_between_runs():
    path = model_path("mnist_lstm_fp32")
    inputs = seeded_inputs(read_model(path).subgraphs[0])
    first, second = run_oracle_calls(path, [inputs, inputs])
    assert (first.outputs[0] != second.outputs[0]).any()
    np.testing.assert_equal(run_oracle(path, inputs).outputs, first.outputs)


def test_seeded_inputs_are_sensible_and_repeatable():
    m = ModelBuilder()
    inputs = [m.input((4000,), dtype) for dtype in ("int8", "int32", "float32", "bool")]
    subgraph = read_model(m.build(inputs)).subgraphs[0]
    codes, ids, reals, flags = arrays = seeded_inputs(subgraph, 1)
    assert (codes.min(), codes.max(), ids.min(), ids.max()) == (-128, 127, 0, 7)
    assert 0.9 < abs(reals).max() <= 1
    assert (reals.dtype, flags.dtype) == (np.float32, bool)
    np.testing.assert_equal(seeded_inputs(arrays, 1), arrays)
    assert (seeded_inputs(subgraph, 2)[0] != codes).any()
