"""Random graphs of toy ops, through tiling, placement and scheduling, in small memories."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qcompiler as qc
from qcompiler.passes.htp.placement.pages import sliding
from qcompiler.passes.htp.placement.scratch import Scratch, aligned
from qcompiler.passes.htp.schedule import schedule
from qcompiler.runtime.blob import read_blob
from qcompiler.runtime.timing.simulation import simulate
from tests.passes import toy
from tests.support.models import ModelBuilder

UNARY = ["Flat", "Blocked", "Either", "InPlace", "Alone", "Below", "Twice", "Late"]


def random_graph(seed):
    """Return a model, an input for it, and what NumPy makes of that."""
    generator = random.Random(seed)
    shape = (1, generator.randint(1, 50), generator.randint(1, 30), generator.randint(1, 70))
    model, source = ModelBuilder(), np.random.default_rng(seed).integers(0, 256, shape, np.uint8)
    values = {model.input(shape, "uint8", scale=1): source}
    for _ in range(generator.randint(1, 14)):
        op = generator.choice([*UNARY, "Mix", "Mix", "Mix"])
        operands = [generator.choice(list(values)[-2:]), generator.choice(list(values))]
        a, b = (values[operand] for operand in operands)
        result = model.tensor(shape, "uint8", scale=1)
        model.custom(op, operands[: 1 + (op == "Mix")], result)
        below = a + np.pad(a[:, 1:], [(0, 0), (0, 1), (0, 0), (0, 0)])
        values[result] = {"Mix": a * np.uint8(3) + b, "Below": below, "Twice": a, "Late": a}.get(
            op, ~a
        )
    outputs = [result, generator.choice(list(values))]
    return model.build(outputs), source, [values[output] for output in outputs]


@settings(max_examples=40)
@given(st.integers(0, 1 << 30), st.sampled_from([0.012, 0.03, 0.1, 0.5]))
def test_any_plan_gives_numpys_result(seed, vtcm_mb):
    model, source, expected = random_graph(seed)
    context = qc.compile(
        model, runtime="qnn", vtcm_mb=vtcm_mb, op_packages=[toy.package], strict=True
    )
    for output, wanted in zip(
        context.run([source], checked=True, seed=seed), expected, strict=True
    ):
        np.testing.assert_array_equal(output, wanted)
    summary = context.summary
    assert summary.roofline_cycles <= summary.lower_bound_cycles <= summary.cycles
    assert summary.tcm_peak_bytes <= summary.tcm_size_bytes


@pytest.mark.parametrize("seed", range(4))
def test_a_higher_level_never_gives_more_cycles(seed):
    model = random_graph(seed)[0]
    cycles = [
        qc.compile(
            model, runtime="qnn", vtcm_mb=0.06, op_packages=[toy.package], optimization=level
        ).summary.cycles
        for level in ("prepare", "inference", "o3")
    ]
    assert cycles == sorted(cycles, reverse=True)


@pytest.mark.parametrize("by_path", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_the_scheduler_foresees_the_simulated_end(seed, by_path):
    context = qc.compile(
        random_graph(seed)[0], runtime="qnn", vtcm_mb=0.06, op_packages=[toy.package]
    )
    program = read_blob(context.to_bytes()).manifest.graphs[0].partitions[0].program
    ordered, end = schedule(program, by_path)
    assert end == max(simulate(ordered).ends)


@given(st.lists(st.integers(0, 9), min_size=1, max_size=40), st.integers(1, 40))
def test_sliding_maximum(values, size):
    size = min(size, len(values))
    expected = [max(values[at : at + size]) for at in range(len(values) - size + 1)]
    assert sliding(np.maximum, np.array(values), size).tolist() == expected


@given(st.lists(st.tuples(st.integers(1, 900), st.integers(0, 5)), max_size=40))
def test_scratch_is_first_fit_and_knows_who_lay_there(requests):
    scratch, live, last_owner = Scratch(), {}, {}
    for buffer, (size, victim) in enumerate(requests):
        if victim < len(live):
            scratch.release(*live.pop(list(live)[victim]))
        taken = {at for start, own in live.values() for at in range(start, start + own, 128)}
        start, over = scratch.take(size, buffer)
        fits = (at for at in range(0, 1 << 16, 128) if taken.isdisjoint(range(at, at + size, 128)))
        assert start == next(fits)
        granules = range(start, start + aligned(size), 128)
        assert over == {last_owner[at] for at in granules if at in last_owner}
        last_owner |= dict.fromkeys(granules, buffer)
        live[buffer] = (start, size)
