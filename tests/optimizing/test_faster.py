"""Transposes, reshapes, pads and broadcasts go away, and no result changes."""

import random

import numpy as np
import pytest

import qcompiler as qc
from qcompiler import tfl
from qcompiler.passes.tfl.repairs.repair import chosen_repairs
from tests.support.repairs import assert_kept, inputs_for, outputs_of
from tests.support.shaped import applied, built, noise, ops_in

FASTER = [own for own in chosen_repairs(()) if own.when == "faster"]
FIRST, LAST = [0, 3, 1, 2], [0, 2, 3, 1]
X = noise(1, 6, 8, 4)


def conv(b, x, size=1, **options):
    depth = x.type.shape[3]
    return b.conv_2d(x, noise(4, size, size, depth), noise(4), **{"padding": "VALID"} | options)


def gated(b, x):
    x = b.transpose(x, FIRST)
    gate = b.logistic(b.mean(x, [2, 3], keep_dims=True))
    y = b.add(b.mul(b.mul(x, b.logistic(x)), gate), noise(4, 1, 1))
    return b.transpose(y, LAST)


def joined(b, x):
    low, high = b.split(1, b.transpose(x, FIRST), num_splits=2)
    y = b.concatenation(b.relu(high), low, axis=1)
    y = b.strided_slice(y, [0, 0, 1, 0], [1, 4, 6, 8], [1, 1, 1, 2])
    return b.transpose(b.pad(y, [[0, 0], [0, 0], [1, 0], [0, 2]]), LAST)


def padded(amounts, layer, fill=None):
    def function(b, x):
        sides = [[0, 0], amounts, amounts, [0, 0]]
        return layer(b, b.pad(x, sides) if fill is None else b.padv2(x, sides, fill))

    return function


def pool(b, x):
    return b.max_pool_2d(x, filter_height=3, filter_width=3, padding="VALID")


def strided(b, x):
    return conv(b, x, 3, stride_h=2, stride_w=2)


def flattened(b, x):
    return b.fully_connected(b.reshape(b.transpose(x, FIRST), [1, 192]), noise(3, 192), None)


CASES = {
    "gate": (gated, "MEAN LOGISTIC LOGISTIC MUL MUL ADD"),
    "moves": (joined, "SPLIT RELU CONCATENATION STRIDED_SLICE PAD"),
    "two transposes": (lambda b, x: b.transpose(b.transpose(x, FIRST), FIRST), "TRANSPOSE"),
    "sunk": (lambda b, x: b.mean(b.relu(b.transpose(x, FIRST)), [2, 3]), "RELU MEAN"),
    "no gain": (lambda b, x: b.relu(b.transpose(x, FIRST)), "TRANSPOSE RELU"),
    "flatten": (flattened, "RESHAPE FULLY_CONNECTED"),
    "reshapes": (lambda b, x: b.reshape(b.squeeze(x), [192]), "RESHAPE"),
    "pads": (padded([1, 0], padded([0, 2], lambda b, x: x)), "PAD"),
    "pad": (padded([1, 1], lambda b, x: conv(b, x, 3)), "CONV_2D"),
    "pad at the end": (padded([0, 1], strided), "CONV_2D"),
    "PyTorch's pad": (padded([1, 1], strided), "PAD CONV_2D"),
    "pool": (padded([1, 1], pool, -np.inf), "MAX_POOL_2D"),
    "zeros before a pool": (padded([1, 1], pool), "PAD MAX_POOL_2D"),
    "broadcast": (
        lambda b, x: b.sub(x, b.tile(b.mean(x, [1], keep_dims=True), [1, 6, 1, 1])),
        "MEAN SUB",
    ),
    "needed broadcast": (
        lambda b, x: b.add(b.broadcast_to(x, [2, 6, 8, 4]), noise(4)),
        "BROADCAST_TO ADD",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_what_is_left(name):
    function, left = CASES[name]
    repaired = applied(model := built(function, X), FASTER)
    assert ops_in(repaired) == left.split()
    assert_kept(outputs_of(repaired, [X]), outputs_of(model, [X]))


def random_moves(seed):
    """Return a graph of transposes among the ops that they may cross."""
    draw, is_float = random.Random(seed), seed % 2

    def step(b, x, values):
        shape, axis = x.type.shape, draw.randrange(4)
        alike = [own for own in values if own.type.shape == shape]
        sizes = [draw.choice([1, n]) for n in shape][draw.randrange(4) :]
        numbers = noise(*sizes) if is_float else (noise(*sizes) * 99).astype("i1")
        match draw.randrange(12):
            case 0:
                return b.add(x, draw.choice(alike))
            case 1:
                return b.sub(b.constant(numbers, None, x.type.quantization), x)
            case 2:
                return b.concatenation(x, draw.choice(alike), axis=axis - 4)
            case 3:
                return b.pad(x, [[draw.randrange(2), 0] for _ in shape])
            case 4:
                return b.slice(x, [draw.randrange(n) for n in shape], [-1] * 4)
            case 5:
                return b.reduce_max(x, [axis], keep_dims=True)
            case 6:
                return b.reshape(b.mean(x, [axis - 4]), [1, *shape[:axis], *shape[axis + 1 :]])
            case 7 if shape[axis] > 1:
                return draw.choice(b.split_v(x, [1, -1], axis, num_splits=2))
        return b.transpose(x, draw.choice([FIRST, LAST, FIRST, LAST, draw.sample(range(4), 4)]))

    def graph(b, x):
        values = [x]
        for _ in range(12):
            values.append(step(b, draw.choice(values[-2:]), values))
        return [values[-1], *(own for own in values[1:-1] if not own.uses or draw.random() < 0.1)]

    shape = draw.choice([(1, 3, 3, 3), (2, 3, 4, 5)])
    return built(graph, noise(*shape) if is_float else tfl.TensorType.of("int8", shape, (0.1, 3)))


@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 400), marks=pytest.mark.full)])
def test_random_transposes_keep_their_results(seeds):
    before = after = 0
    for seed in seeds:
        repaired, inputs = applied(model := random_moves(seed), FASTER), inputs_for(model)
        assert_kept(outputs_of(repaired, inputs), outputs_of(model, inputs), seed)
        before += ops_in(model).count("TRANSPOSE")
        after += ops_in(repaired).count("TRANSPOSE")
    assert after < 0.7 * before


def test_a_change_is_kept_only_if_the_latency_falls():
    def layers(b, x):
        return b.relu(b.reshape(b.reshape(x, [48, 4]), [192]))

    assert not qc.optimize(built(layers, X)).changes
    result = qc.optimize(built(lambda b, x: conv(b, joined(b, conv(b, x))), X))
    assert [change.name for change in result.changes] == ["cancel-transposes"]
    assert result.after.latency_ms < result.before.latency_ms
