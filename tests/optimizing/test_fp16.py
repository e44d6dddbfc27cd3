"""Models that are wrong in fp16 come out right, and still equal LiteRT's float32."""

import numpy as np
import pytest

import qcompiler as qc
from tests.support.repairs import assert_kept, outputs_of, snr_db
from tests.support.shaped import built, noise, ops_in, unread
from tests.support.shared import fault_inputs, fault_path

SHAPE = (2, 6, 10, 24)
LARGE = noise(*SHAPE) * 900
SCORES = np.random.default_rng(0).permutation(2000).astype("f4")[None].repeat(12, 1) * (
    np.random.default_rng(1).random((1, 24000)) < 0.04
).astype("f4")
SCORES[0, [41 * 301, 41 * 256, 80 * 200, 80 * 201 - 1]] = [2010, 2020, 2030, 2040]
POSITIONS = np.array([[0], [1], [900], [4171], [32767], [-5000]], np.int32)
RATES = (10000.0 ** -np.linspace(0, 1, 8)).astype("f4")


def mean(b, x, axes=(-1,)):
    return b.mean(x, list(axes), keep_dims=True)


def keras_norm(b, x, axes=(-1,)):
    centre = mean(b, x, axes)
    root = b.rsqrt(b.add(mean(b, b.squared_difference(x, centre), axes), 1e-3))
    gain = b.mul(root, noise(24) + 2)
    return b.add(b.mul(x, gain), b.sub(noise(24), b.mul(centre, gain)))


def torch_norm(b, x, axes=(-1,)):
    gap = b.sub(x, mean(b, x, axes))
    y = b.div(gap, b.sqrt(b.add(mean(b, b.pow(gap, 2), axes), 1e-5)))
    return b.mul(y, noise(6, 1, 1) + 2)


def flax_norm(b, x):
    centre = mean(b, x)
    variance = b.sub(mean(b, b.square(x)), b.square(centre))
    return b.mul(b.sub(x, centre), b.rsqrt(b.add(variance, 1e-6)))


def normalize(b, x):
    size = b.abs(x)
    norm = b.maximum(b.sqrt(b.sum(b.mul(size, size), [-1], keep_dims=True)), 1e-12)
    return b.div(x, b.broadcast_to(norm, list(SHAPE)))


def index(b, x):
    return b.cast(
        b.topk_v2(
            x, 4, result=[x.type.replace(shape=(1, 4), element=e) for e in ("float32", "int32")]
        )[1],
        element="float32",
    )


def column(b, x):
    i = index(b, x)
    return b.sub(i, b.mul(b.floor(b.mul(i, 1 / 41)), 41))


def flat_index(b, x):
    y = b.minimum(b.maximum(b.floor(x), 0), 99)
    return b.cast(b.add(b.mul(y, 100), b.reverse_v2(y, [0])), element="int32")


def floats(b, i):
    return b.cast(i, element="float32")


def rope(b, i):
    rows = b.reshape(floats(b, i), [1, 1, 6])
    angles = b.transpose(b.batch_matmul(RATES.reshape(1, 8, 1), rows), [0, 2, 1])
    both = b.concatenation(angles, angles, axis=2)
    return [b.sin(both), b.cos(both)]


HAZARDS = {
    "layer norm, Keras": (keras_norm, LARGE),
    "layer norm, PyTorch": (torch_norm, LARGE),
    "layer norm, Flax": (flax_norm, LARGE),
    "instance norm, channels last": (lambda b, x: keras_norm(b, x, (1, 2)), LARGE),
    "instance norm, channels first": (lambda b, x: torch_norm(b, x, (2, 3)), LARGE),
    "layer norm, channels first": (lambda b, x: torch_norm(b, x, (1,)), LARGE),
    "normalize": (normalize, LARGE / 4),
    "normalize, tiny": (normalize, LARGE * 1e-7 * 2),
    "scaled sum": (lambda b, x: b.div(b.sum(b.abs(x), [1, 2, 3]), 720), LARGE),
    "log": (lambda b, x: b.log(b.add(b.relu(x), 1e-10)), LARGE),
    "log of a clamp": (lambda b, x: b.log(b.maximum(x, 1e-12)), LARGE),
    "remainder": (lambda b, x: b.floor_mod(index(b, x), 80), SCORES),
    "inexact reciprocal": (column, SCORES),
    "flat index": (flat_index, np.array([98.5, 77.25, 3, 41], "f4")),
    "truncation": (lambda b, i: b.cast(b.div(floats(b, i), 256), element="int32"), POSITIONS),
    "comparison": (lambda b, i: b.equal(floats(b, i), b.add(floats(b, i), 1)), POSITIONS),
    "rope": (rope, POSITIONS),
    "scaled rope": (lambda b, i: b.sin(b.mul(b.div(floats(b, i), 4), RATES)), POSITIONS),
}
NEEDS_DATA = {"layer norm, channels first"}


def are_right(outputs, expected):
    pairs = zip(outputs, expected, strict=True)
    return all(snr_db(a, b) > 50 if b.dtype.kind == "f" else (a == b).all() for a, b in pairs)


@pytest.mark.parametrize("name", HAZARDS)
def test_a_hazard_is_repaired(name):
    function, x = HAZARDS[name]
    model = built(function, x)
    expected = outputs_of(model, [x])
    assert not are_right(qc.compile(model, runtime="qnn").run([x]), expected)
    data = [[x]] if name in NEEDS_DATA else None
    result = qc.optimize(model, data=data)
    assert_kept(outputs_of(result.model, [x]), expected)
    assert are_right(qc.compile(result.model, strict=True).run([x]), expected)
    assert not unread(result.model) and not qc.optimize(result.model, data=data).changes


@pytest.mark.parametrize("power", ["sqrt", "rsqrt"])
@pytest.mark.parametrize("size", [1, 2e-7])
def test_squares_are_scaled_only_where_the_data_needs_it(power, size):
    def norm(b, x):
        return getattr(b, power)(b.add(b.sum(b.square(x), [1, 3]), 1e-9))

    model, x = built(norm, LARGE), LARGE * np.float32(size)
    assert not qc.optimize(model).changes
    repaired = qc.optimize(model, data=[[x]]).model
    assert are_right(qc.compile(repaired).run([x]), outputs_of(model, [x]))
    assert qc.verify(model, [x]).repair.command == "qcompiler optimize --data ..."


def test_a_target_without_fp16_needs_no_such_repair():
    assert not qc.optimize(built(keras_norm, LARGE), target="qcs6490").changes


@pytest.mark.parametrize(
    ("values", "factor"),
    [(np.array([7, 2**31 + 5], "i8"), 1), (np.array([7, 3_000_000], "i4"), 1000)],
)
def test_a_float_past_int32_is_not_compared_in_int32(values, factor):
    def is_late(b, time):
        return b.greater(b.mul(b.cast(time, element="float32"), float(factor)), 9000.0)

    (late,) = outputs_of(qc.optimize(built(is_late, values)).model, [values])
    assert late.tolist() == [False, True]


def test_no_result_is_left_unread_in_a_repaired_model():
    def parts(b, x):
        return [b.floor_mod(index(b, x), 80), b.relu(b.split(1, x, num_splits=3)[1])]

    model = qc.optimize(source := built(parts, SCORES)).model
    assert {"SELECT_V2", "SLICE"} <= {*ops_in(model)} and "SPLIT" not in ops_in(model)
    assert_kept(outputs_of(model, [SCORES]), outputs_of(source, [SCORES]))


@pytest.mark.parametrize(
    "name",
    [
        "15_topk_index_as_float",
        "25_rope_positions",
        "43_topk_row_through_float",
        "44_rms_norm_with_pow",
    ],
)
def test_verify_names_the_command_that_it_has_tried(name):
    result = qc.verify(fault_path(name), fault_inputs(name), runtime="qnn")
    assert not result.ok and "tried: after `qcompiler optimize` it matches" in str(result)
