import numpy as np

import qcompiler as qc
from qcompiler.litert.oracle import run_oracle
from qcompiler.tflite.reader import read_model
from tests.support.models import ModelBuilder
from tests.support.shared import model_path


def remainder(**options):
    m = ModelBuilder()
    x = m.input((1, 100), name="x")
    weights = m.constant(np.ones((50, 100), np.float32))
    y = m.op("RELU", [m.op("FULLY_CONNECTED", [x, weights], m.tensor((1, 50)))], m.tensor((1, 50)))
    z = m.op("ADD", [y, m.constant([1.5] * 50)], m.tensor((1, 50)))
    m.signature("serve", {"in": x}, {"out": z})
    source = m.build(z)
    return read_model(source), qc.compile(source, skip_nodes=[2], **options)._blob.remainder


def test_a_partition_becomes_one_node_and_its_weights_go():
    model, written = remainder()
    left = read_model(written)
    custom, add = left.subgraphs[0].nodes
    assert (custom.op, custom.is_custom) == ("qcompiler.partition.0.0", True)
    assert (custom.input(0).index, custom.output.index) == (0, 3)
    assert (add.op, add.input(0).index, add.input(1).values.tolist()) == ("ADD", 3, [1.5] * 50)
    assert left.signatures == model.signatures
    assert len(written) < 1200
    assert written == remainder()[1]
    assert written.index(np.float32(1.5).tobytes()) % 16 == 0


def test_new_input_shapes_carry_over():
    subgraph = read_model(remainder(input_shapes={"x": (3, 100)})[1]).subgraphs[0]
    assert [subgraph.inputs[0].shape, subgraph.nodes[0].output.shape] == [(3, 100), (3, 50)]


def test_a_custom_op_of_xnnpack_gets_the_weights_that_a_partition_dequantizes():
    path = model_path("selfie_segmentation_256_fp16")
    photo = np.load(next(path.parent.glob("*/cats_and_dogs_300.npy"))).reshape(1, 300, 300, 3)
    inputs = [photo[:, 22:278, 22:278] / np.float32(255)]
    (expected,) = run_oracle(path, inputs, kernels="default").outputs
    (actual,) = qc.compile(path).run(inputs)
    assert 10 * np.log10(np.square(expected).sum() / np.square(actual - expected).sum()) >= 35


def test_any_node_on_the_cpu_reads_a_partitions_folded_result_as_a_constant():
    m = ModelBuilder()
    x, halves = m.input((1, 4)), np.arange(8, dtype=np.float16).reshape(2, 4)
    weights = m.op("DEQUANTIZE", [m.constant(halves)], m.tensor((2, 4)))
    y = m.op("RELU", [x], m.tensor((1, 4)))
    z = m.op("FULLY_CONNECTED", [y, weights], m.tensor((1, 2)))
    context = qc.compile(m.build(z), skip_ops=["FULLY_CONNECTED"])
    partition, layer = read_model(context._blob.remainder).subgraphs[0].nodes
    assert len(partition.outputs) == 2
    assert layer.input(1).values.tolist() == halves.tolist()
    assert context.run([np.ones((1, 4), np.float32)])[0].tolist() == [[6, 22]]
