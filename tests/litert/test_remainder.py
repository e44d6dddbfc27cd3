import numpy as np
import pytest

from qcompiler.litert.remainder import Partition, write_remainder
from qcompiler.litert.shapes import refresh_shapes
from qcompiler.tflite.digest import constants_digest, structure_digest
from qcompiler.tflite.reader import read_model
from tests.support.models import ModelBuilder
from tests.support.oracle import random_inputs, reference_outputs
from tests.support.shared import model_path

PARTITION = Partition("npu_0", nodes=[0, 1], inputs=[0], outputs=[3])


def source():
    m = ModelBuilder()
    x = m.input((1, 100), name="x")
    weights = m.constant(np.ones((50, 100), np.float32))
    y = m.op("RELU", [m.op("FULLY_CONNECTED", [x, weights], m.tensor((1, 50)))], m.tensor((1, 50)))
    z = m.op("ADD", [y, m.constant([1.5])], m.tensor((1, 50)))
    m.signature("serve", {"in": x}, {"out": z})
    return m.build(z)


def test_a_partition_becomes_one_node_and_its_weights_go():
    model = read_model(source())
    written = write_remainder(source(), model, {0: [PARTITION, 2]})
    remainder = read_model(written)
    custom, add = remainder.subgraphs[0].nodes
    assert (custom.op, custom.is_custom) == ("npu_0", True)
    assert (custom.input(0).index, custom.output.index) == (0, 3)
    assert (add.op, add.input(0).index, add.input(1).values.tolist()) == ("ADD", 3, [1.5])
    assert remainder.signatures == model.signatures
    assert len(written) < 1000
    assert written == write_remainder(source(), read_model(source()), {0: [PARTITION, 2]})
    assert written.index(np.float32(1.5).tobytes()) % 16 == 0


def test_new_input_shapes_carry_over():
    model = read_model(source())
    refresh_shapes(source(), model, {"x": (3, 100)})
    subgraph = read_model(write_remainder(source(), model, {0: [PARTITION, 2]})).subgraphs[0]
    assert [subgraph.inputs[0].shape, subgraph.nodes[0].output.shape] == [(3, 100), (3, 50)]


@pytest.mark.parametrize(
    "name",
    [
        *("13", "01", "dtln_stage1_while_fp32", "attention_composite_fp32", "mnist_lstm_int8"),
        *("wakeword_okay_nabu_int8", "toy_llm_kv_cache_fp32", "blazeface_full_sparse_192_fp16"),
    ],
)
def test_with_no_partition_the_model_is_as_it_was(name):
    path = model_path(name)
    model = read_model(path)
    written = write_remainder(path, model, {0: range(len(model.subgraphs[0].nodes))})
    for before, after in zip(model.subgraphs, read_model(written).subgraphs, strict=True):
        assert structure_digest(before) == structure_digest(after)
        assert constants_digest(before) == constants_digest(after)
    inputs = random_inputs(path)
    np.testing.assert_equal(reference_outputs(written, inputs), reference_outputs(path, inputs))
