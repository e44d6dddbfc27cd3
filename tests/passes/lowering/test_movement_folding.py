"""The shapes and constants that the ops which move data give at compile time."""

import numpy as np
import pytest

from qcompiler.errors import ModelError
from qcompiler.passes.tfl.fold import fold
from qcompiler.qhpi.package import Registry
from qcompiler.tflite.reader import read_model
from tests.support.models import ModelBuilder
from tests.support.movement import SMALL, case, case_id, data, one_node
from tests.support.oracle import random_inputs, reference_outputs


def folded_outputs(model):
    subgraph = read_model(model).subgraphs[0]
    fold(subgraph, Registry([]))
    return subgraph.outputs


def assert_folds_like_litert(model):
    expected = reference_outputs(model, random_inputs(model))
    for tensor, values in zip(folded_outputs(model), expected, strict=True):
        np.testing.assert_array_equal(tensor.data, values, strict=True)


ONLY_FOLDED = [
    case("STRIDED_SLICE", data(3, 4, 5, 6), [1, 0, 2], [2, 0, 5], [1, 1, 2], ellipsis_mask=2),
    case("STRIDED_SLICE", data(3, 4), [0, 0], [0, 0], [1, 1], ellipsis_mask=1, new_axis_mask=2),
    case("STRIDED_SLICE", data(4), [2], [2], [1]),
    case("STRIDED_SLICE", data(4), [-9], [-9], [-1]),
    case("REVERSE_V2", data(3, 4, 5), [1, 2]),
    case("BROADCAST_TO", data(3, 1), [2, 3, 4]),
    case("CONCATENATION", data(), data(), axis=0),
    case("CONCATENATION", data(0), data(2), axis=0),
    case("RESHAPE", data(0, 3), [-1, 3]),
]


@pytest.mark.parametrize(("op", "operands", "options"), SMALL + ONLY_FOLDED, ids=case_id)
def test_constants_fold(op, operands, options):
    assert_folds_like_litert(one_node(op, operands, "int8", constant=True, **options))


@pytest.mark.parametrize(
    ("op", "operands", "dtype"),
    [
        ("SHAPE", [data(2, 3, 5)], "int32"),
        ("RANK", [data(2, 3, 5)], "int32"),
        ("ZEROS_LIKE", [data(2, 3)], "float32"),
        ("FILL", [[2, 3], 1.5], "float32"),
        ("RANGE", [9, -4, -3], "int32"),
        ("RANGE", [0.1, 77.7, 0.1], "float32"),
        ("BROADCAST_ARGS", [[3, 1, 1], [4, 1]], "int32"),
        ("SEGMENT_SUM", [[[1, 2], [3, 4], [5, 6]], [0, 0, 1]], "int32"),
        ("EMBEDDING_LOOKUP", [[2, 0], [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]], "float32"),
    ],
    ids=case_id,
)
def test_ops_that_only_fold(op, operands, dtype):
    assert_folds_like_litert(one_node(op, operands, dtype))


def test_a_chain_from_a_shape_gives_a_reshape_its_shape():
    m = ModelBuilder()
    x = m.input((3, 4, 5))
    shape = m.op("SHAPE", [x], m.tensor(None, "int32"))
    bounds = [m.constant([n]) for n in (0, 1, 1)]
    batch = m.op("STRIDED_SLICE", [shape, *bounds], m.tensor(None, "int32"), shrink_axis_mask=1)
    packed = m.op("PACK", [batch, m.constant(-1)], m.tensor(None, "int32"))
    (result,) = folded_outputs(m.build(m.op("RESHAPE", [x, packed], m.tensor())))
    assert (result.shape, result.is_dynamic) == ((3, 20), False)


@pytest.mark.parametrize(
    ("faulty", "message"),
    [
        (case("RESHAPE", data(2, 3), [4, -1]), r"\(2, 3\) cannot become \(4, -1\)"),
        (case("RESHAPE", data(2, 3), [-2, -3]), "cannot become"),
        (case("SQUEEZE", data(2, 3), squeeze_dims=(0,)), "is not 1 along"),
        (case("EXPAND_DIMS", data(2), 2), "the axis 2 is outside 2 dimensions"),
        (case("TRANSPOSE", data(2, 3), [0, 0]), "is no permutation"),
        (case("TRANSPOSE", data(2, 3), [0]), "has 1 values, not 2"),
        (case("TRANSPOSE", data(2, 3), [0.0, 1.0]), "holds float32, not integers"),
        (case("TILE", data(2), [-1]), "has a negative value"),
        (case("TILE", data(9, 9), [2**30, 2**30]), "passes the limit"),
        (case("BROADCAST_TO", data(2), [3]), "does not broadcast"),
        (case("DEPTH_TO_SPACE", data(1, 2, 2, 6), block_size=2), "do not divide the depth"),
        (case("SPACE_TO_DEPTH", data(1, 3, 2, 6), block_size=2), "2 does not divide"),
        (case("SLICE", data(4), [2], [3]), "is outside"),
        (case("STRIDED_SLICE", data(4), [0], [4], [0]), "a stride is 0"),
        (case("STRIDED_SLICE", data(4), [4], [5], [1], shrink_axis_mask=1), "index 4 is outside"),
        (case("STRIDED_SLICE", data(4), [0, 0], [1, 1], [1, 1]), "more entries"),
        (case("SPLIT", 0, data(5), results=2), "does not split into 2 equal parts"),
        (case("SPLIT_V", data(5), [-1, 6], 0, results=2), "does not split into"),
        (case("UNPACK", data(3), results=2), "gives 3 results, not 2"),
        (case("CONCATENATION", data(2, 3), data(2, 4), axis=0), "do not join along 0"),
        (case("PACK", data(2), data(3)), "do not join"),
        (case("PADV2", data(2), [[1, 1]], [1, 2]), "not one value"),
        (case("MIRROR_PAD", data(3), [[3, 0]], mode="REFLECT"), "too short to mirror by 3"),
        (case("SPACE_TO_BATCH_ND", data(1, 5, 2), [2], [[0, 0]]), "does not divide the padded"),
        (case("BATCH_TO_SPACE_ND", data(3, 5, 2), [2], [[0, 0]]), "does not divide the batch"),
        (case("BATCH_TO_SPACE_ND", data(2, 1, 2), [2], [[2, 1]]), "crops .* exceed"),
        (case("GATHER", data(2, 3), [[0]] * 3, axis=1, batch_dims=1), "do not share"),
        (case("GATHER_ND", data(2), [[0, 0]]), "cannot index"),
        (case("SCATTER_ND", [[0]], data(2, 3), [4, 3]), "do not suit the shape"),
        (case("TOPK_V2", data(3), 4, results=2), "has no 4 largest"),
        (case("RANGE", 0, 5, 0), "do not lead from 0 to 5"),
        (case("BROADCAST_ARGS", [2], [3]), "disagree"),
    ],
    ids=case_id,
)
def test_nonsense_is_an_error_that_names_the_node(faulty, message):
    op, operands, options = faulty
    with pytest.raises(ModelError, match=rf"node 0 \({op}\).*{message}"):
        folded_outputs(one_node(op, operands, **options))
