"""Reductions, normalizations and scans, against LiteRT."""

import math

import numpy as np
import pytest

import qcompiler as qc
from qcompiler.passes.lowering.table import builtin_lowerings
from qcompiler.tflite.reader import read_model
from tests.support.compare import assert_matches_litert, assert_same
from tests.support.models import ModelBuilder
from tests.support.movement import QUANTIZATION, data, noise, one_node
from tests.support.oracle import random_inputs, reference_outputs
from tests.support.outcomes import assert_refused, ops_of
from tests.support.shared import model_path, needs_shared

TYPES = ["int8", "uint8", "int16", "float32"]
SMALL_TCM = 0.125
RESULTS = {
    "SOFTMAX": {"int8": (256, -128), "uint8": (256, 0), "int16": (32768, 0)},
    "LOG_SOFTMAX": {"int8": (16, 127), "uint8": (16, 255)},
    "L2_NORMALIZATION": {"int8": (128, 0), "uint8": (128, 128)},
}


def reduction(op, dtype, shape, axes, **options):
    m, given = ModelBuilder(), QUANTIZATION.get(dtype, {})
    cells = math.prod(shape[axis] for axis in {axis % len(shape) for axis in axes})
    spread = {"MEAN": 1.3 / math.sqrt(cells), "SUM": 1.3 * math.sqrt(cells)}.get(op, 1)
    result = m.tensor(None, dtype, **(given and given | {"scale": given["scale"] * spread}))
    inputs = [m.input(shape, dtype, **given), m.constant(axes, "int32")]
    return m.build(m.op(op, inputs, result, **options))


def normalization(op, dtype, shape, result=None, scale=None, **options):
    m, given, result = ModelBuilder(), QUANTIZATION.get(dtype, {}), result or dtype
    x = m.input(shape, dtype, **(given | {"scale": scale} if scale else given))
    steps, zero_point = RESULTS[op].get(result, (None, 0))
    y = m.tensor(None, result, scale=steps and 1 / steps, zero_point=zero_point)
    return m.build(m.op(op, [x], y, **options))


def search(op, dtype, shape, axis, index="int32"):
    m = ModelBuilder()
    inputs = [m.input(shape, dtype, **QUANTIZATION.get(dtype, {})), m.constant(axis)]
    return m.build(m.op(op, inputs, m.tensor(None, index), output_type=index.upper()))


@pytest.mark.parametrize("dtype", [*TYPES, "int32"])
@pytest.mark.parametrize(
    ("op", "shape", "axes"),
    [
        ("MEAN", (2, 50, 31, 35), [1, 2]),
        ("MEAN", (1, 197, 70), [-1]),
        ("SUM", (3, 2, 9, 5, 33), [0, 3, -2]),
        ("REDUCE_MAX", (2, 70_001), [1]),
        ("REDUCE_MIN", (5, 9, 40), [0, 2]),
    ],
)
def test_reduction(op, dtype, shape, axes):
    assert_matches_litert(reduction(op, dtype, shape, axes), vtcm_mb=SMALL_TCM)


@pytest.mark.parametrize("axes", [[], [0, 1, 2]])
def test_mean_over_no_axis_and_over_all(axes):
    assert_matches_litert(reduction("MEAN", "int8", (3, 4, 5), axes, keep_dims=True))


def test_a_mean_larger_than_tcm_streams_through_it():
    model = reduction("MEAN", "int8", (1, 125, 256, 32), [1, 2])
    assert assert_matches_litert(model, vtcm_mb=0.25).summary.spill_bytes == 0


@pytest.mark.parametrize("dtype", ["uint8", "int16"])
def test_partial_sums_that_outgrow_tcm_are_split_again(dtype):
    assert_matches_litert(reduction("MEAN", dtype, (6, 24, 7, 57), [0]), vtcm_mb=0.0625)


def test_a_scalar_has_nothing_to_reduce():
    assert_matches_litert(one_node("SUM", [data(), [0]], "float32"))


def test_the_delegate_runs_a_product_on_the_gpu_only():
    model = reduction("REDUCE_PROD", "float32", (6, 3, 5), [1])
    assert_matches_litert(model, target="gpu")
    assert_refused(model, "htp lacks REDUCE_PROD", runtime="qnn-delegate")


@pytest.mark.parametrize(
    ("op", "dtype"),
    [("REDUCE_PROD", "int32"), ("SUM", "int64"), ("REDUCE_ANY", "bool"), ("REDUCE_ALL", "bool")],
)
def test_a_reduction_of_constants_folds(op, dtype):
    model = one_node(op, [data(7, 3), [1]], dtype, constant=True)
    folded = builtin_lowerings()[op].fold(read_model(model).subgraphs[0].nodes[0])
    np.testing.assert_array_equal(folded, reference_outputs(model, []), strict=True)


@pytest.mark.parametrize(
    ("op", "dtype", "result"),
    [
        *((op, dtype, dtype) for op, results in RESULTS.items() for dtype in (*results, "float32")),
        ("SOFTMAX", "int8", "int16"),
    ],
)
def test_normalization(op, dtype, result):
    assert_matches_litert(normalization(op, dtype, (2, 3, 70, 77), result), vtcm_mb=SMALL_TCM)


@pytest.mark.parametrize(
    ("op", "dtype", "scale"),
    [
        ("SOFTMAX", "int8", 0.9),
        ("SOFTMAX", "int16", 0.01),
        ("LOG_SOFTMAX", "uint8", 0.9),
        ("LOG_SOFTMAX", "float32", None),
        ("L2_NORMALIZATION", "int8", None),
    ],
)
def test_a_row_longer_than_tcm_is_summed_in_pieces(op, dtype, scale):
    model = normalization(op, dtype, (1, 26_001), scale=scale)
    names = ops_of(assert_matches_litert(model, vtcm_mb=0.0625))
    assert any(name.endswith("Finish") for name in names)


@pytest.mark.parametrize("dtype", TYPES)
def test_softmax_takes_beta_and_five_dimensions(dtype):
    assert_matches_litert(normalization("SOFTMAX", dtype, (2, 3, 2, 4, 5), beta=0.37))


@pytest.mark.parametrize("op", ["SOFTMAX", "LOG_SOFTMAX"])
def test_masked_logits_get_no_weight(op):
    logits = noise((8, 45), "float32")
    logits[:, 1::3] = -np.inf
    assert_matches_litert(normalization(op, "float32", logits.shape), [logits])


@pytest.mark.parametrize("length", [1001, 5000])
def test_a_softmax_of_equal_logits_rounds_to_zero(length):
    """LiteRT's reference kernel aborts on these, and the longer one overflows its sum."""
    context = qc.compile(normalization("SOFTMAX", "int8", (1, length)), runtime="qnn", strict=True)
    assert (context.run([np.full((1, length), 7, np.int8)])[0] == -128).all()


@pytest.mark.parametrize("op", ["ARG_MAX", "ARG_MIN"])
@pytest.mark.parametrize(
    ("dtype", "shape", "axis", "index"),
    [
        ("uint8", (1, 90, 90, 21), 3, "int64"),
        ("int8", (2, 300, 5), -2, "int32"),
        ("int8", (2, 70_000), 1, "int32"),
        ("int32", (2, 5, 3, 2, 70), 4, "int32"),
        ("bool", (50, 3), 1, "int64"),
    ],
)
def test_search(op, dtype, shape, axis, index):
    assert_matches_litert(search(op, dtype, shape, axis, index), vtcm_mb=SMALL_TCM)


def test_a_search_in_ddr_pays_for_all_that_it_reads():
    model = search("ARG_MAX", "int8", (1, 16 << 20), 1, "int32")
    context = qc.compile(model, runtime="qnn", target="sm8850")
    program = context.manifest.graphs[0].partitions[0].program
    assert sum(task.work.ddr_bytes for task in program.tasks) >= 16 << 20
    assert (
        context.summary.cycles
        >= context.summary.roofline_cycles
        > (16 << 20) / program.machine.ddr_bytes
    )


@pytest.mark.parametrize("op", ["ARG_MAX", "ARG_MIN"])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_search_of_floats_passes_over_nans_as_litert_does(op, axis):
    model, values = search(op, "float32", (40, 40), axis), noise((40, 40), "float32").round(1)
    values[noise((40, 40), "float32", seed=1) > 1] = np.nan
    found = qc.compile(model, runtime="qnn", strict=True).run([values])
    np.testing.assert_array_equal(found, reference_outputs(model, [values]))


@pytest.mark.parametrize(
    ("dtype", "shape", "axis", "options"),
    [
        ("float32", (30, 50, 33), 1, {"exclusive": True}),
        ("int32", (2, 50_000), -1, {"reverse": True}),
        ("int64", (5, 7), 0, {"exclusive": True, "reverse": True}),
    ],
)
def test_cumulative_sum(dtype, shape, axis, options):
    model = one_node("CUMSUM", [data(*shape), axis], dtype, **options)
    assert_matches_litert(model, vtcm_mb=SMALL_TCM)


@pytest.mark.parametrize("radius", [2, 50])
def test_local_response_normalization(radius):
    """The reference kernel leaves out the window's last channel, so it is no oracle here."""
    options = {"radius": radius, "bias": 1.5, "alpha": 4.0, "beta": 0.75}
    model = one_node("LOCAL_RESPONSE_NORMALIZATION", [data(1, 50, 50, 37)], "float32", **options)
    inputs = random_inputs(model)
    expected = reference_outputs(model, inputs, kernels="optimized")
    assert_same(
        qc.compile(model, runtime="qnn", strict=True, vtcm_mb=SMALL_TCM).run(inputs), expected
    )


def rescaled_maximum():
    m = ModelBuilder()
    inputs = [m.input((3, 4), "int8", scale=0.1), m.constant([1])]
    return m.build(m.op("REDUCE_MAX", inputs, m.tensor(None, "int8", scale=0.2)))


@pytest.mark.parametrize(
    ("model", "text"),
    [
        (lambda: one_node("MEAN", [data(3, 4), [2]]), "axis 2 is outside"),
        (lambda: one_node("MEAN", [data(*[2] * 6), [2]]), "has 6"),
        (rescaled_maximum, "quantized like the input"),
        (lambda: one_node("ARG_MAX", [data(3, 4), 1]), "cannot hold an index"),
        (lambda: one_node("SOFTMAX", [data(3, 4)]), "zero point -3"),
        (lambda: one_node("SOFTMAX", [data()]), "is a scalar"),
        (lambda: normalization("SOFTMAX", "int8", (4,), "uint8"), "for an input of int8"),
        (lambda: normalization("SOFTMAX", "int8", (4,), beta=-1.0), "it is -1"),
    ],
)
def test_refusal(model, text):
    assert_refused(model(), text)


@needs_shared
@pytest.mark.parametrize("case", ["08", "11", pytest.param("15", marks=pytest.mark.full)])
def test_shared_case(case):
    assert_matches_litert(model_path(case).read_bytes(), vtcm_mb=0.25)


@pytest.mark.full
@pytest.mark.parametrize("seed", range(120))
def test_random_reduction(seed):
    rng = np.random.default_rng(seed)
    shape = (400_000,)
    while math.prod(shape) >= 400_000:
        shape = tuple(rng.choice([1, 2, 5, 33, 64, 300, 4000], rng.integers(1, 6)).tolist())
    axes = np.flatnonzero(rng.random(len(shape)) < 0.5).tolist()
    op = str(rng.choice(["MEAN", "MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"]))
    dtype = str(rng.choice([*TYPES, "int64"]))
    model = reduction(op, dtype, shape, axes, keep_dims=bool(seed % 2))
    assert_matches_litert(model, vtcm_mb=float(rng.choice([SMALL_TCM, 0.25, 8])))


@pytest.mark.full
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(("op", "dtype"), [(op, d) for op in RESULTS for d in RESULTS[op]])
def test_random_normalization(op, dtype, seed):
    rng = np.random.default_rng(seed)
    depth, scale = int(rng.choice([1, 2, 3, 10, 200])), 10 ** rng.uniform(-3.5, 0.5)
    assert_matches_litert(normalization(op, dtype, (100_000 // depth, depth), scale=scale))
