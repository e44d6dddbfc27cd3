"""Every damaged file ends in a `ModelError` that names the place."""

import contextlib
import random

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from qcompiler import limits
from qcompiler.errors import ModelError
from qcompiler.tflite.reader import read_model
from tests.support.models import ModelBuilder
from tests.support.products import blockwise_model

X, WEIGHTS, BIAS, HIDDEN, Y = range(5)


def network():
    m = ModelBuilder()
    m.input((1, 4, 4, 3), "int8", scale=0.05, name="x")
    m.constant(np.ones((2, 1, 1, 3), np.int8), scale=[0.01, 0.02])
    m.constant([1, 2], scale=[0.0005, 0.001])
    m.op("CONV_2D", [X, WEIGHTS, BIAS], m.tensor((1, 4, 4, 2), "int8", scale=0.2))
    m.set_outputs(m.op("SOFTMAX", [HIDDEN], m.tensor((1, 4, 4, 2), "int8", scale=0.2)))
    m.signature("serve", {"x": X}, {"y": Y})
    return m


def level(size=0, segments=None, indices=None):
    metadata = schema.DimensionMetadataT()
    metadata.denseSize = size
    if segments is not None:
        metadata.format = schema.DimensionType.SPARSE_CSR
        metadata.arraySegmentsType = metadata.arrayIndicesType = (
            schema.SparseIndexVector.Int32Vector
        )
        metadata.arraySegments, metadata.arrayIndices = schema.Int32VectorT(), schema.Int32VectorT()
        metadata.arraySegments.values, metadata.arrayIndices.values = segments, indices
    return metadata


def sparse(segments=(0, 1, 2), indices=(1, 0), block=2, shape=(2, 4)):
    m = ModelBuilder()
    m.set_outputs(m.tensor(shape, "int8"))
    m.store(0, bytes([1, 2, 3, 4]))
    sparsity = m.graph.tensors[0].sparsity = schema.SparsityParametersT()
    sparsity.traversalOrder, sparsity.blockMap = [0, 1, 2], [1]
    sparsity.dimMetadata = [level(2), level(0, segments, indices), level(block)]
    return m.build()


def tensor(index):
    return lambda m: m.graph.tensors[index]


def quantization(index):
    return lambda m: m.graph.tensors[index].quantization


def node(index):
    return lambda m: m.graph.operators[index]


def options(index):
    return lambda m: m.graph.operators[index].builtinOptions


DAMAGE = [
    (tensor(X), "shape", [1, -4], r"tensor 0 \('x'\): its shape \[1, -4\] has a negative"),
    (tensor(X), "shape", [1 << 20, 1 << 20], "tensor 0.*passes the limit"),
    (tensor(X), "shape", [0, *[1 << 30] * 3], "tensor 0.*passes the limit"),
    (tensor(X), "shape", [1] * 9, "tensor 0.*9 dimensions, and the limit is 8"),
    (tensor(X), "type", 99, "tensor 0.*type is 99"),
    (tensor(WEIGHTS), "shape", [2, 1, 1, 4], "tensor 1.*6 bytes of data, but 8 INT8 values take 8"),
    (tensor(WEIGHTS), "buffer", 7, "tensor 1.*buffer 7, but there are 3"),
    (tensor(WEIGHTS), "buffer", 0, r"node 0 \(CONV_2D\) reads tensor 1.*no data and no producer"),
    (tensor(WEIGHTS), "externalBuffer", 1, "tensor 1.*in another file"),
    (tensor(WEIGHTS), "isVariable", True, "tensor 1.*both a variable and a constant"),
    (quantization(X), "scale", [-1], "tensor 0.*scale of -1"),
    (quantization(X), "zeroPoint", [200], "tensor 0.*zero point 200 is outside -128 to 127"),
    (quantization(WEIGHTS), "zeroPoint", [0], "tensor 1.*2 scales but 1 zero points"),
    (quantization(WEIGHTS), "quantizedDimension", 3, "tensor 1.*2 scales for axis 3"),
    (quantization(WEIGHTS), "quantizedDimension", -4, "tensor 1.*2 scales for axis -4"),
    (node(0), "inputs", [X, WEIGHTS, 5], "node 0.*tensor 5, but there are 5"),
    (node(0), "inputs", [X, WEIGHTS, -2], "node 0.*tensor -2"),
    (node(0), "inputs", [Y, WEIGHTS, BIAS], "node 0.*before node 1.*cycle"),
    (node(1), "outputs", [HIDDEN], "node 1.*already a result of node 0"),
    (node(1), "outputs", [BIAS], "node 1.*already a constant"),
    (node(1), "outputs", [X], "node 1.*already an input"),
    (node(1), "outputs", [], "the output tensor 4.*no producer"),
    (node(1), "opcodeIndex", 2, "node 1.*operator code 2"),
    (node(0), "builtinOptionsType", 0, "node 0.*stride_w is 0"),
    (options(0), "strideH", 0, "node 0.*stride_h is 0"),
    (options(0), "dilationWFactor", -1, "node 0.*dilation_w_factor is -1"),
    (options(0), "padding", 2, "node 0.*padding is 2"),
    (options(1), "beta", np.nan, "node 1.*beta is not a number"),
    (lambda m: m.graph, "outputs", [-1], "subgraph 0.*tensor -1"),
    (lambda m: m.model, "version", 2, "schema version is 2"),
    (lambda m: m.model, "subgraphs", [], "no subgraph"),
    (lambda m: m.model.buffers[1], "offset", 1 << 40, "tensor 1.*cut short"),
    (lambda m: m.model.signatureDefs[0], "subgraphIndex", 1, "signature 0.*subgraph 1"),
    (lambda m: m.model.signatureDefs[0].inputs[0], "tensorIndex", 9, "signature 0.*tensor 9"),
]


@pytest.mark.parametrize(("part", "field", "value", "message"), DAMAGE)
def test_a_damaged_field(part, field, value, message):
    m = network()
    setattr(part(m), field, value)
    with pytest.raises(ModelError, match=message):
        read_model(m.build())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "empty"),
        (b"GIF89a, a picture", "not a TFLite model"),
        (network().build()[:300], "cut short"),
    ],
    ids=["missing", "empty", "foreign", "cut"],
)
def test_a_bad_file_is_named(tmp_path, content, message):
    path = tmp_path / "bad.tflite"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(ModelError, match=rf"bad\.tflite.*{message}"):
        read_model(path)


@pytest.mark.parametrize(("callee", "message"), [(0, "calls itself"), (4, "calls subgraph 4")])
def test_bad_calls(callee, message):
    m = network()
    m.op("CALL_ONCE", [], [], init_subgraph_index=callee)
    with pytest.raises(ModelError, match=message):
        read_model(m.build())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"scales": 5}, "scales in tensor 5, but there are 5"),
        ({"zeroPoints": -2}, "zero points in tensor -2"),
        ({"blockSize": 0}, "size of at least 1"),
        ({"blocks": 0}, "its scales are in tensor 1.*no elements"),
    ],
)
def test_damaged_blockwise_quantization(damage, message):
    with pytest.raises(ModelError, match=f"tensor 0.*{message}"):
        read_model(blockwise_model(**damage))


def test_sparse_blocks():
    assert read_model(sparse()).subgraphs[0].outputs[0].values.tolist() == [
        [0, 0, 1, 2],
        [3, 4, 0, 0],
    ]


@pytest.mark.parametrize(
    "damage",
    [
        {"indices": (2, 0)},
        {"indices": (-1, 0)},
        {"segments": (0, 3, 2)},
        {"segments": ()},
        {"block": 0},
    ],
)
def test_damaged_sparsity(damage):
    with pytest.raises(ModelError, match=r"tensor 0.*sparse"):
        read_model(sparse(**damage))


def test_a_tiny_sparse_constant_cannot_claim_all_memory():
    with pytest.raises(ModelError, match="bytes of expanded constants"):
        read_model(sparse(shape=(2, 1 << 29)))


class Aliased:
    """Packs a table once, however many times it is listed."""

    def __init__(self, table):
        self.table, self.offset = table, None

    def Pack(self, builder):
        self.offset = self.offset or self.table.Pack(builder)
        return self.offset


def test_too_many_nodes():
    m = network()
    m.graph.operators = [Aliased(m.graph.operators[0])] * 1000
    m.model.subgraphs = [Aliased(m.graph)] * (limits.MAX_NODES // 1000 + 1)
    with pytest.raises(ModelError, match=f"nodes, and the limit is {limits.MAX_NODES}"):
        read_model(m.build())


def test_one_big_table_listed_many_times():
    m = ModelBuilder()
    m.tensor((10_000,), "int8", scale=np.ones(10_000))
    m.graph.tensors = [Aliased(m.graph.tensors[0])] * 2000
    with pytest.raises(ModelError, match=f"pass the limit of {limits.MAX_DESCRIPTION_BYTES}"):
        read_model(m.build())


@pytest.mark.parametrize("source", [network().build(), sparse()], ids=["network", "sparse"])
def test_mutations_give_a_model_or_a_model_error(source):
    generator, accepted = random.Random(0), 0
    for _ in range(2500):
        mutant = bytearray(source)
        for _ in range(generator.randint(1, 3)):
            value = generator.choice([0, 1, 127, 128, 255, generator.randrange(256)])
            mutant[generator.randrange(len(mutant))] = value
        with contextlib.suppress(ModelError):
            read_model(mutant)
            accepted += 1
    assert 0 < accepted < 2500
