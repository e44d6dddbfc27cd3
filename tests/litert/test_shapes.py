import numpy as np
import pytest

from qcompiler.errors import ModelError, OptionError
from qcompiler.litert import shapes as module
from qcompiler.litert.shapes import refresh_shapes
from qcompiler.tflite.reader import read_model
from tests.support.models import ModelBuilder
from tests.support.oracle import random_inputs, reference_tensors
from tests.support.shared import model_path


def shapes(source, input_shapes=None, subgraph=0):
    model = read_model(source)
    refresh_shapes(source, model, input_shapes)
    return [None if t.is_dynamic else t.shape for t in model.subgraphs[subgraph].tensors]


def flattening():
    m = ModelBuilder()
    x = m.input((1, 2, 3), name="x", shape_signature=(-1, 2, 3))
    return m.build(m.op("RESHAPE", [x, m.constant([-1, 6])], m.tensor((9, 9))))


def test_stale_shapes_are_worked_out_again():
    assert shapes(flattening())[-1] == (1, 6)


@pytest.mark.parametrize("key", ["x", 0])
def test_input_shapes(key):
    assert shapes(flattening(), {key: [4, 2, 3]}) == [(4, 2, 3), (2,), (4, 6)]


@pytest.mark.parametrize(
    ("input_shapes", "error", "message"),
    [
        ({"y": (1,)}, OptionError, "names 'y', but the inputs are 'x'"),
        ({"x": (-1, 2, 3)}, OptionError, "negative dimension"),
        ({"x": "1,2,3"}, OptionError, "list of integers"),
        ({"x": (1, 5)}, ModelError, "no valid shapes for the input shapes.*RESHAPE"),
    ],
)
def test_bad_input_shapes(input_shapes, error, message):
    with pytest.raises(error, match=message):
        shapes(flattening(), input_shapes)


def test_only_what_depends_on_a_dynamic_result_is_dynamic():
    m = ModelBuilder()
    x, size = m.input((2, 3)), m.input((2,), "int32")
    first = m.op("RESHAPE", [x, size], m.tensor((3, 2)))
    after = m.op("ABS", [first], m.tensor((3, 2)))
    beside = m.op("NEG", [x], m.tensor())
    second = m.op("RESHAPE", [beside, size], m.tensor())
    last = m.op("ABS", [beside], m.tensor())
    assert shapes(m.build([after, second, last]))[2:] == [None, None, (2, 3), None, (2, 3)]


def test_an_unknown_custom_op_keeps_its_stored_shape_until_it_is_resized():
    m = ModelBuilder()
    y = m.custom("Acme", [m.input((1, 4))], m.tensor((1, 8)))
    source = m.build(m.op("ABS", [y], m.tensor()))
    assert shapes(source) == [(1, 4), (1, 8), (1, 8)]
    assert shapes(source, {0: (2, 4)}) == [(2, 4), None, None]


def test_each_signature_is_covered():
    m = ModelBuilder()
    second = m.subgraph()
    x = second.input((5,))
    second.set_outputs(
        y := second.op("ADD", [x, second.constant(np.ones((2, 1), "f"))], second.tensor())
    )
    second.signature("second", {"x": x}, {"y": y})
    assert shapes(m.build(m.op("ABS", [m.input((1,))], m.tensor())), subgraph=1)[y] == (2, 5)


def test_real_models():
    assert shapes(model_path("12"))[-1] == (1, 8, 8, 8)
    assert None not in shapes(model_path("selfie_segmentation_256_fp16"))


def test_a_shape_computed_from_shapes_is_known_even_where_litert_does_not_fold_it():
    m = ModelBuilder()
    x = m.input((2, 3))
    size = m.op("SHAPE", [x], m.tensor((2,), "int32"))
    turned = m.op("REVERSE_V2", [size, m.constant([0])], m.tensor((2,), "int32"))
    y = m.op("ABS", [m.op("RESHAPE", [x, turned], m.tensor())], m.tensor())
    found = m.op("WHERE", [m.op("LESS", [y, y], m.tensor(None, "bool"))], m.tensor(None, "int64"))
    result = shapes(m.build([y, found]), {0: (4, 5)})
    assert (result[y], result[found]) == ((5, 4), None)


@pytest.mark.parametrize("name", ["birdcall_attention_int8", "ncnet_superres_x3_int8"])
def test_stale_models_get_the_shapes_of_a_real_run(name):
    path = model_path(name)
    found, tensors = shapes(path), reference_tensors(path, random_inputs(path))
    assert {at: found[at] for at in tensors} == {at: array.shape for at, array in tensors.items()}


def signatures(count, broken=None):
    m = ModelBuilder()
    for index in range(count):
        own = m.subgraph() if index else m
        x, size = own.input((index + 1,)), own.constant([7 if index == broken else -1, 1])
        own.set_outputs(y := own.op("RESHAPE", [x, size], own.tensor()))
        own.signature(f"s{index}", {"x": x}, {"y": y})
    return m.build()


def test_one_interpreter_serves_all_signatures(monkeypatch):
    opened, original = [], module.open_interpreter
    monkeypatch.setattr(module, "call_in_child", lambda call, *a, **k: call(*a, **k))
    monkeypatch.setattr(module, "open_interpreter", lambda *a: opened.append(1) or original(*a))
    assert (shapes(signatures(20), subgraph=13)[-1], len(opened)) == ((14, 1), 1)


def test_the_signature_that_has_no_shapes_is_named():
    with pytest.raises(ModelError, match="subgraph 3 has no valid shapes"):
        shapes(signatures(5, broken=3))
