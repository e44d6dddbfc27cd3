"""The forms that ordinary files take."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as generated

from qcompiler.tflite.constants import real_values
from qcompiler.tflite.reader import map_model, read_model
from qcompiler.tflite.records import Quantization
from tests.support.models import ModelBuilder
from tests.support.oracle import random_inputs, reference_tensors
from tests.support.shared import MODEL_NAMES, ZOO_NAMES, model_path, zoo_path


def main_graph(source):
    return read_model(source).subgraphs[0]


def test_a_convolution():
    m = ModelBuilder()
    x = m.input((1, 8, 8, 3), "int8", scale=0.5, zero_point=-3, shape_signature=(-1, 8, 8, 3))
    weights = np.arange(6, dtype=np.int8).reshape(2, 1, 1, 3)
    w = m.constant(weights, scale=[0.25, 2], name="a/b;c:0")
    options = {"stride_h": 2, "padding": "VALID", "fused_activation_function": "RELU6"}
    y = m.op("CONV_2D", [x, w, None], m.tensor((1, 4, 8, 2), "int8", scale=1), **options)
    m.signature("serve", {"image": x}, {"features": y})
    source = m.build([y, y, x])
    model = read_model(source)
    (node,) = model.subgraphs[0].nodes
    image, kernel, bias = node.inputs
    assert (image.scale, image.zero_point, image.shape_signature) == (0.5, -3, (-1, 8, 8, 3))
    assert (kernel.name, kernel.quantization) == ("a/b;c:0", Quantization((0.25, 2), (0, 0), 0))
    np.testing.assert_equal(kernel.data, weights)
    assert np.shares_memory(kernel.data, np.frombuffer(source, np.uint8))
    assert not kernel.data.flags.writeable
    assert bias is None
    assert node.options.items() >= (options | {"stride_w": 1, "dilation_h_factor": 1}).items()
    assert [tensor.index for tensor in model.subgraphs[0].outputs] == [y, y, x]
    assert model.signatures[0].inputs == {"image": x}


@pytest.mark.parametrize(
    ("old", "new", "op"), [(19, 0, "RELU"), (0, 19, "RELU"), (127, 150, "GELU")]
)
def test_either_opcode_field_may_hold_the_op(old, new, op):
    m = ModelBuilder()
    m.set_outputs(m.op("RELU", [m.input(())], m.tensor()))
    code = m.model.operatorCodes[0]
    code.deprecatedBuiltinCode, code.builtinCode = old, new
    assert main_graph(m.build()).nodes[0].op == op


def test_an_absent_table_is_zeros_and_an_absent_field_its_default():
    m = ModelBuilder()
    x = m.input((1,))
    outputs = [m.op("ADD", [x, x], m.tensor(), table=table) for table in (False, True)]
    outputs.append(m.op("SOFTMAX", [x], m.tensor(), table=False))
    without, empty, softmax = (node.options for node in main_graph(m.build(outputs)).nodes)
    assert (without["pot_scale_int16"], empty["pot_scale_int16"]) == (False, True)
    assert softmax == {"beta": 0.0}


def test_unusual_constants():
    m = ModelBuilder()
    packed, padded = m.tensor((3,), "int4"), m.tensor((2,), "int8")
    m.store(packed, b"\x78\x0f")
    m.store(padded, b"\x01\x02\0\0")
    outputs = [packed, padded, m.constant(np.float16(1.5)), m.constant(np.zeros((0, 2), "f"))]
    tensors = main_graph(m.build(outputs)).outputs
    assert [tensor.values.tolist() for tensor in tensors] == [[-8, 7, -1], [1, 2], 1.5, []]
    assert tensors[0].type == "INT4"


def test_parameters_that_mean_no_quantization():
    m = ModelBuilder()
    inputs = [
        m.input((1,), "int8", scale=[]),
        m.input((1,), "int32", scale=0),
        m.input((1,), scale=2),
    ]
    assert [tensor.quantization for tensor in main_graph(m.build(inputs)).inputs] == [None] * 3


def test_custom_options_inside_and_after_the_flatbuffer():
    m = ModelBuilder()
    m.set_outputs(m.custom("B", [m.custom("A", [m.input(())], m.tensor(), b"near")], m.tensor()))
    far = m.graph.operators[1]
    far.largeCustomOptionsOffset, far.largeCustomOptionsSize = 1000, 3
    nodes = main_graph(m.build().ljust(1000) + b"far and a zip of labels").nodes
    found = [(node.op, node.is_custom, node.custom_options) for node in nodes]
    assert found == [("A", True, b"near"), ("B", True, b"far")]


def test_cases():
    assert main_graph(model_path("01")).nodes[0].op == "CONV_2D"
    assert main_graph(model_path("02")).nodes[0].inputs[2] is None
    assert main_graph(model_path("12")).nodes[0].input(2).quantization.axis == 0
    assert {tensor.name for tensor in main_graph(model_path("14")).tensors} == {""}
    weights = main_graph(model_path("13")).nodes[0].input(1).values
    assert weights.shape == (512, 512)
    assert weights.tobytes() in model_path("13").read_bytes()


def test_sparse_constants_equal_what_densify_gives():
    path = model_path("blazeface_full_sparse_192_fp16")
    expected = reference_tensors(path.read_bytes(), random_inputs(path))
    nodes = [node for node in main_graph(path).nodes if node.op == "DENSIFY"]
    assert nodes
    for node in nodes:
        np.testing.assert_equal(node.input(0).values, expected[node.output.index])


def assert_agrees_with_generated_accessors(path):
    theirs = generated.Model.GetRootAs(map_model(path))
    for subgraph in read_model(path).subgraphs:
        graph = theirs.Subgraphs(subgraph.index)
        assert len(subgraph.nodes) == graph.OperatorsLength()
        for ours in subgraph.tensors:
            tensor = graph.Tensors(ours.index)
            assert ours.shape == tuple(map(tensor.Shape, range(tensor.ShapeLength())))
            if ours.quantization:
                assert (
                    list(ours.quantization.scales) == tensor.Quantization().ScaleAsNumpy().tolist()
                )
            buffer = theirs.Buffers(tensor.Buffer())
            if buffer.DataLength() and not tensor.Sparsity() and ours.type != "STRING":
                assert ours.values.tobytes() == buffer.DataAsNumpy().tobytes()


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_shared_models(name):
    assert_agrees_with_generated_accessors(model_path(name))


@pytest.mark.full
@pytest.mark.parametrize("name", ZOO_NAMES)
def test_zoo(name):
    assert_agrees_with_generated_accessors(zoo_path(name))


@pytest.mark.filterwarnings("error")
def test_real_values_that_overflow_are_infinite():
    m = ModelBuilder()
    weights = m.constant([-100, 0, 1], "int8", scale=2.0**127)
    model = m.build(m.op("DEQUANTIZE", [weights], m.tensor((3,))))
    tensor = read_model(model).subgraphs[0].tensors[weights]
    assert real_values(tensor).tolist() == [-np.inf, 0, 2.0**127]
