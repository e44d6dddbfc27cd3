"""A live interpreter gives the same records as its file."""

import numpy as np
import pytest

from qcompiler.litert.bridge import Delegate
from qcompiler.litert.interpreter import open_interpreter
from qcompiler.tflite.digest import constants_digest
from qcompiler.tflite.options import OPTIONS, Enum
from qcompiler.tflite.reader import read_model
from tests.support.compare import assert_matches_litert
from tests.support.models import ModelBuilder
from tests.support.products import blockwise_model
from tests.support.shared import CASE_NAMES, MODEL_NAMES, model_path


class Reader(Delegate):
    def __init__(self):
        super().__init__("reader")
        self.subgraphs = []

    def choose_nodes(self, graph):
        self.subgraphs.append(graph.read())
        return []

    def create_kernel(self, graph, params):
        raise AssertionError("no node was chosen")


def describe_tensor(tensor):
    is_constant = tensor.data is not None
    only_in_files = dict.fromkeys(["packed", "blocks", "extras"])
    return {**vars(tensor), "data": is_constant, "is_dynamic": None, **only_in_files}


def describe_node(node):
    operands = [tensor and tensor.index for tensor in (*node.inputs, None, *node.outputs)]
    only_in_files = dict.fromkeys(["version", "intermediates", "mutating_inputs", "debug_index"])
    if node.op not in OPTIONS:  # The live interpreter's are read only for ops that we lower.
        only_in_files["options"] = None
    return {**vars(node), "inputs": operands, "outputs": None, **only_in_files}


def assert_same_records(source):
    reader = Reader()
    with reader.original_errors():
        interpreter = open_interpreter(source, delegates=[reader])
    assert len(reader.subgraphs) == interpreter.num_subgraphs()
    for stored, live in zip(read_model(source).subgraphs, reader.subgraphs, strict=True):
        assert live.index == stored.index
        assert list(map(describe_node, live.nodes)) == list(map(describe_node, stored.nodes))
        for expected, tensor in zip(stored.tensors, live.tensors, strict=False):
            assert describe_tensor(tensor) == describe_tensor(expected)
            assert expected.data is None or tensor.data.tobytes() == expected.data.tobytes()
        read = {tensor for node in stored.nodes for tensor in node.inputs}
        written = {tensor for node in stored.nodes for tensor in node.outputs}
        assert [t.index for t in live.inputs] == sorted(t.index for t in read & {*stored.inputs})
        outputs = sorted(tensor.index for tensor in written & {*stored.outputs})
        assert [tensor.index for tensor in live.outputs] == outputs
        if all(tensor.data is None for tensor in stored.outputs):
            assert constants_digest(live) == constants_digest(stored)


@pytest.mark.parametrize("name", MODEL_NAMES + CASE_NAMES)
def test_shared_models(name):
    assert_same_records(model_path(name))


def distinct_options(op, flag):
    """Return options in which no two fields are alike, and only one flag is set."""
    options = {}
    for position, (name, _, kind, _) in enumerate(OPTIONS[op].fields):
        if isinstance(kind, Enum):
            options[name] = kind.in_file[min(position + 1, len(kind.in_file) - 1)]
        else:
            values = {int: position + 1, float: position + 0.5, bool: name == flag}
            others = {tuple: (3, -1, 2), str: "odml.attention", bytes: b"\0\1"}
            options[name] = (values | others)[kind]
    return options


def one_node_model(op, **options):
    m = ModelBuilder()
    m.subgraph(), m.subgraph()
    x = m.input((1,))
    if op == "STABLEHLO_COMPOSITE":
        options["composite_attributes"] = list(options["composite_attributes"])
    return m.build(m.op(op, [x], m.tensor((1,)), **options))


@pytest.mark.parametrize("op", OPTIONS)
def test_every_option_is_read_alike_from_the_file_and_from_the_struct(op):
    for flag in [None, *(field.name for field in OPTIONS[op].fields if field.kind is bool)]:
        options = distinct_options(op, flag)
        model = one_node_model(op, **options)
        assert read_model(model).subgraphs[0].nodes[0].options == options
        assert_same_records(model)


@pytest.mark.parametrize(
    "op", ["ADD", "SOFTMAX", "RESHAPE", "SQUEEZE", "MIRROR_PAD", "CAST", "FULLY_CONNECTED", "MEAN"]
)
def test_an_absent_options_table(op):
    assert_same_records(one_node_model(op, table=False))


def test_blockwise_scales_override_the_plain_ones():
    assert_same_records(blockwise_model())
    assert_matches_litert(blockwise_model(), [np.int32([5])], strict=False)


def test_int4_empty_and_custom():
    m = ModelBuilder()
    operands = [m.input((2,)), None, m.constant([-8, 7, 1], "int4", scale=0.5)]
    operands.append(m.constant(np.zeros((0, 3), np.int32)))
    assert_same_records(m.build(m.custom("Acme", operands, m.tensor((2,)), {"gain": 2})))
