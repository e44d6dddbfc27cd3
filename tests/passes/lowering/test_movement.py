"""The ops that move data, compiled and run against LiteRT."""

import re

import numpy as np
import pytest

import qcompiler as qc
from qcompiler.passes.lowering.framework import Support
from qcompiler.passes.lowering.table import builtin_lowerings
from qcompiler.qhpi import OpInfo, OpPackage
from qcompiler.runtime.blob import read_blob
from qcompiler.runtime.program import Launch, Unit
from qcompiler.tflite.reader import read_model
from tests.support.compare import assert_matches_litert
from tests.support.models import ModelBuilder
from tests.support.movement import LARGE, QUANTIZATION, SMALL, case, case_id, data, noise, one_node

OTHER_TYPES = ["uint8", "int16", "int32", "int64", "bool", "float32"]
# What LiteRT's kernel, or else the delegate, does not take.
MISSING_TYPES = {
    "bool": "DEPTH_TO_SPACE SPACE_TO_DEPTH SPLIT SPLIT_V PACK MIRROR_PAD SPACE_TO_BATCH_ND "
    "BATCH_TO_SPACE_ND GATHER_ND",
    "int16": "DEPTH_TO_SPACE SPACE_TO_DEPTH GATHER_ND",
    "int64": "SPLIT UNPACK GATHER_ND",
    "float32": "GATHER_ND",
}


def typed(cases, types):
    return [
        (dtype, *each)
        for dtype in types
        for each in cases
        if each[0] not in MISSING_TYPES.get(dtype, "").split()
    ]


def launched_ops(context):
    (partition,) = context.manifest.graphs[0].partitions
    return [task.op for task in partition.program.tasks if isinstance(task, Launch)]


@pytest.mark.parametrize(("op", "operands", "options"), SMALL, ids=case_id)
def test_int8(op, operands, options):
    assert_matches_litert(one_node(op, operands, **options))


@pytest.mark.full
@pytest.mark.parametrize(
    ("dtype", "op", "operands", "options"), typed(SMALL, OTHER_TYPES), ids=case_id
)
def test_other_types(dtype, op, operands, options):
    assert_matches_litert(one_node(op, operands, dtype, **options))


@pytest.mark.parametrize(("op", "operands", "options"), LARGE, ids=case_id)
def test_tensors_larger_than_tcm(op, operands, options):
    assert_matches_litert(one_node(op, operands, "uint8", **options), vtcm_mb=0.25)


@pytest.mark.full
@pytest.mark.parametrize(
    ("dtype", "op", "operands", "options"), typed(LARGE, ["int16"]), ids=case_id
)
def test_a_tiny_tcm(dtype, op, operands, options):
    assert_matches_litert(one_node(op, operands, dtype, **options), vtcm_mb=1 / 8)


def rescaling_concatenation(dtype, constant=False):
    m, parts = ModelBuilder(), []
    values = np.arange(256).astype(dtype).reshape(1, 2, 4, 32)
    for scale, zero_point in ((0.1, 100), (0.05, 3), (0.37, 120), (0.1, 99)):
        details = {"scale": scale, "zero_point": zero_point * (dtype != "int16")}
        parts.append(
            m.constant(values, **details) if constant else m.input(values.shape, dtype, **details)
        )
    result = m.tensor(None, dtype, scale=0.1, zero_point=100 * (dtype != "int16"))
    m.op("CONCATENATION", parts, result, axis=3)
    if constant:
        result = m.op(
            "ADD", [result, m.input((1,), dtype, scale=1e-3)], m.tensor(None, dtype, scale=0.1)
        )
    return m.build(result), [np.zeros(1, dtype)] if constant else [values] * 4


@pytest.mark.parametrize(
    ("dtype", "constant"), [("uint8", False), ("uint8", True), ("int16", False)]
)
def test_a_concatenation_rescales_uint8_and_copies_int16(dtype, constant):
    assert_matches_litert(*rescaling_concatenation(dtype, constant))


def test_a_concatenation_takes_constant_empty_and_repeated_parts():
    m, quantization = ModelBuilder(), QUANTIZATION["int8"]
    x = m.input((2, 3), "int8", **quantization)
    some, none = (m.constant(noise((2, n), "int8"), **quantization) for n in (5, 0))
    result = m.tensor(None, "int8", **quantization)
    assert_matches_litert(m.build(m.op("CONCATENATION", [x, none, some, x], result, axis=1)))


@pytest.mark.parametrize("op", ["PAD", "PADV2"])
def test_padding_takes_the_fill_or_else_the_zero_point_of_the_result(op):
    m, after = ModelBuilder(), {"scale": 0.2, "zero_point": 40}
    inputs = [m.input((2, 3), "int8", **QUANTIZATION["int8"]), m.constant([[1, 0], [2, 1]])]
    inputs += [m.constant(np.int8(-77), **after)] * (op == "PADV2")
    assert_matches_litert(m.build(m.op(op, inputs, m.tensor(None, "int8", **after))))


@pytest.mark.parametrize("dtype", ["int16", "float32"])
def test_floats_on_their_way_to_a_quantize_are_not_rounded(dtype):
    m = ModelBuilder()
    x = m.input((40, 50), dtype, **QUANTIZATION.get(dtype, {}))
    if dtype == "int16":
        x = m.op("DEQUANTIZE", [x], m.tensor())
    x = m.op("MIRROR_PAD", [x, m.constant([[1, 2], [3, 0]])], m.tensor())
    x = m.op("TRANSPOSE", [x, m.constant([1, 0])], m.tensor())
    assert_matches_litert(m.build(m.op("QUANTIZE", [x], m.tensor(None, "int16", scale=0.0011))))


def chain(shape, *steps):
    m, quantization = ModelBuilder(), QUANTIZATION["uint8"]
    x = m.input(shape, "uint8", **quantization)
    for op, operand in steps:
        x = m.op(op, [x, m.constant(operand)], m.tensor(None, "uint8", **quantization))
    return m.build(x)


@pytest.mark.parametrize(
    ("steps", "launches"),
    [
        ([("TRANSPOSE", [0, 3, 1, 2]), ("TRANSPOSE", [0, 2, 3, 1])], 0),
        ([("RESHAPE", [-1]), ("RESHAPE", [1, 6, 4, 48])], 0),
        ([("RESHAPE", [24, 48]), ("TRANSPOSE", [1, 0]), ("RESHAPE", [1, 48, 6, 4]),
          ("TRANSPOSE", [0, 2, 3, 1])], 0),
        ([("RESHAPE", [1, 6, 4, 2, 24]), ("TRANSPOSE", [0, 1, 2, 4, 3]),
          ("RESHAPE", [1, 6, 4, 48])], 1),
        ([("RESHAPE", [1, 4, 6, 48]), ("RESHAPE", [1, 6, 4, 48])], 0),
    ],
)  # fmt: skip
def test_transposes_and_reshapes_merge_or_cancel(steps, launches):
    context = assert_matches_litert(chain((1, 6, 4, 48), *steps))
    assert context.summary.nodes_delegated == len(steps)
    assert launched_ops(context).count("q::Rearrange") == launches


@pytest.mark.parametrize(
    ("claimed", "op", "parameter", "options"),
    [
        ("DEPTH_TO_SPACE", "q::QNN_DepthToSpace", (2, 2), {"block_size": 2}),
        ("SPACE_TO_DEPTH", "q::QNN_SpaceToDepth", (2, 2), {"block_size": 2}),
        ("CONCATENATION", "q::QNN_Concat", (2,), {"axis": 2}),
    ],
)
def test_ops_that_only_packages_create(claimed, op, parameter, options):
    operands = [data(1, 4, 6, 8)] * (2 if claimed == "CONCATENATION" else 1)

    def rewrite(own):
        inputs = [*own.inputs[: len(operands)], own.create_parameter(*parameter)]
        return own.create(op, inputs, own.outputs)

    package = OpPackage("acme", [OpInfo("Move", early_rewrite=rewrite, claims=claimed)])
    assert_matches_litert(one_node(claimed, operands, **options), op_packages=[package])


def test_a_shuffle_of_planes_leaves_out_those_between_its_groups():
    steps = [("RESHAPE", [2, 60, 50, 50]), ("TRANSPOSE", [1, 0, 2, 3]), ("RESHAPE", [120, 50, 50])]
    model = chain((120, 50, 50), ("REVERSE_V2", [0]), *steps)
    assert assert_matches_litert(model, vtcm_mb=0.25).summary.ddr_read_bytes < 2 * 120 * 50 * 50


def test_a_transpose_reads_the_channels_of_a_pixel_together():
    def dma_cycles(order):
        context = qc.compile(
            chain((1, 256, 256, 3), ("TRANSPOSE", order)), runtime="qnn", vtcm_mb=1
        )
        (partition,) = read_blob(context.to_bytes()).manifest.graphs[0].partitions
        return sum(task.cycles for task in partition.program.tasks if task.unit == Unit.DMA)

    assert dma_cycles([0, 3, 1, 2]) < 2 * dma_cycles([0, 2, 1, 3])


@pytest.mark.parametrize(
    ("refused", "dtype", "message"),
    [
        (case("TRANSPOSE", data(2, 3), data(2)), "int32", "permutation must be constant"),
        (case("RESHAPE", data(2, 3), data(2)), "int32", "shape must be constant"),
        (case("TRANSPOSE", data(*[2] * 6), [1, 0, 2, 3, 4, 5]), "int8", "at most 5 dimensions"),
        (case("REVERSE_V2", data(2, 3), [0, 1]), "int8", "one axis"),
        (case("STRIDED_SLICE", data(2, 3), [0], [0], [1], ellipsis_mask=1), "int8", "no ellipsis"),
        (case("PADV2", data(2), [[1, 1]], data()), "int8", "fill value must be constant"),
        (case("SEGMENT_SUM", data(2), [0, 0]), "float32", "segment ids must be constant"),
    ],
    ids=case_id,
)
def test_a_refusal_says_which_restriction_is_broken(refused, dtype, message):
    op, operands, options = refused
    subgraph = read_model(one_node(op, operands, dtype, **options)).subgraphs[0]
    lowering, support = builtin_lowerings()[op], Support("htp", None, floats=True)
    broken = (rule for rule in lowering.rules if rule.offense(subgraph.nodes[0], support))
    assert re.search(message, next(broken).requirement)


def test_int8_parts_of_another_scale_are_refused():
    subgraph = read_model(rescaling_concatenation("int8")[0]).subgraphs[0]
    support, rule = (
        Support("htp", None, floats=True),
        builtin_lowerings()["CONCATENATION"].rules[-1],
    )
    assert "scale 0.05 and zero point 3" in rule.offense(subgraph.nodes[0], support)
