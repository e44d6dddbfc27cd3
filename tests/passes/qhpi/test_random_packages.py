"""Seeded graphs of ops with arbitrary signatures, halos and tile rules, in little TCM."""

import random

import numpy as np
import pytest

import qcompiler as qc
from qcompiler.qhpi import (
    NO_TILING,
    ChunkedLayout,
    Kernel,
    Layout,
    MemLoc,
    OpInfo,
    Resource,
    Signature,
    Storage,
)
from tests.support.models import ModelBuilder
from tests.support.plugins import BYTES, assert_gives, compiled, values

LAYOUTS = [
    *[Layout.ANY, Layout.FLAT_4, Layout.CROUTON_8] * 3,
    *(Layout.NCHW, Layout.DEPTH_32, Layout.CROUTON_2X2, Layout.CROUTON_16, Layout.WIDE_CROUTON_8),
    ChunkedLayout(4, [(3, 0), (0, 0), (2, 0), (1, 0), (3, 5), (1, 3)]),
    ChunkedLayout(4, [(3, 0), (3, 4), (0, 0), (1, 0), (2, 0)]),
]


def shifted(x, shift):
    """Move the elements back by `shift`, with zeros from beyond the edges."""
    padded = np.pad(x, [(max(-by, 0), max(by, 0)) for by in shift])
    return padded[
        tuple(slice(max(by, 0), max(by, 0) + n) for by, n in zip(shift, x.shape, strict=True))
    ]


def random_signature(rng):
    layout = rng.choice(LAYOUTS)
    may_be_direct = "CROUTON" not in repr(layout) and rng.random() < 0.3
    storage = Storage.DIRECT if may_be_direct else Storage.DIRECT_OR_INDIRECT
    memory = rng.choice([MemLoc.TCM_ONLY] * 3 + [MemLoc.DDR_ONLY, MemLoc.DDR_OR_TCM])
    return Signature(
        layout=layout, storage=storage, mem_placement=memory, allow_padding=rng.random() < 0.6
    )


def random_op(name, rng):
    """Return an op that computes 3 * a + shifted(b), and that shift."""
    shift = np.array([0, *(rng.choice([0, 0, 1, -1, 3, -9]) for _ in "hwd")])

    def function(handle, outputs, inputs):
        a, b, corner = inputs
        box = tuple(slice(at, at + n) for at, n in zip(corner.parameter, a.shape, strict=True))
        outputs[0].write(a.read() * np.uint8(3) + shifted(b.read(), shift)[box])

    def build_tile(op, start, extent):
        a, b, corner = op.inputs
        first = np.add(start, corner.parameter)
        low = np.maximum(first + np.minimum(shift, 0), 0)
        high = np.minimum(first + extent + np.maximum(shift, 0), b.shape)
        inputs = [
            a.slice(start, extent),
            b.slice(low, high - low),
            op.create_parameter(*first - low),
        ]
        return op.create(op.name, inputs, [op.outputs[0].with_shape(extent)])

    def in_halves(op):
        shape = np.array(op.outputs[0].shape)
        if shape[1] < 12:
            return op
        top = np.array([0, shape[1] // 2, 0, 0])
        parts = [(0 * top, np.where(top, top, shape)), (top, shape - top)]
        return op.concat(1, [build_tile(op, *part).reference() for part in parts])

    a, b, result = (random_signature(rng) for _ in range(3))
    is_in_ddr = MemLoc.DDR_ONLY in (signature.mem_placement for signature in (a, b, result))
    resources = rng.choice(
        [Resource.MAIN, Resource.HVX, Resource.HVX if is_in_ddr else Resource.HMX]
    )
    kernel = Kernel(
        function, [a, b, Signature()], [result], resources, source_destructive=rng.random() < 0.5
    )
    required = (1, rng.choice([1, 1, 3, 8]), rng.choice([1, 4, NO_TILING]), rng.choice([1, 32]))
    info = OpInfo(
        name,
        [kernel],
        early_rewrite=in_halves if rng.random() < 0.15 else None,
        shape_required=lambda op: required,
        build_tile=build_tile,
        late_rewrite=in_halves if rng.random() < 0.3 else None,
        parameters=lambda node: [(0, 0, 0, 0)],
    )
    return info, shift


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(12, 400))]
)
def test_a_random_package_gives_what_numpy_does(seed):
    rng, m, infos = random.Random(seed), ModelBuilder(), []
    shape = (rng.choice([1, 1, 2]), rng.randint(1, 50), rng.randint(1, 30), rng.randint(1, 70))
    x = values(shape)
    known = {m.input(shape, "uint8", **BYTES): x, m.constant(~x // 3, **BYTES): ~x // 3}
    for number in range(rng.randint(1, 5)):
        info, shift = random_op(f"Op{number}", rng)
        a, b = rng.sample([[*known][-1 if number else 0], rng.choice([*known])], 2)
        result = m.custom(info.name, [a, b], m.tensor(shape, "uint8", **BYTES))
        known[result] = known[a] * np.uint8(3) + shifted(known[b], shift)
        infos.append(info)
    outputs = sorted({result, rng.choice([*known][2:])})
    model, vtcm_mb = m.build(outputs), rng.choice([0.125, 0.25, 1, 8])
    try:
        context = compiled(*infos, model=model, vtcm_mb=vtcm_mb)
    except qc.DoesNotFitError:  # Some draws leave no small tile.
        context = compiled(*infos, model=model)
    assert_gives(context, [x], *(known[output] for output in outputs))
