import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from qcompiler.errors import PlanError
from qcompiler.passes.htp.validate import validate
from qcompiler.qhpi import Layout, Resource
from qcompiler.runtime.program import Memory, Piece, Unit, View
from tests.support.programs import (
    MACHINE,
    ORIGIN,
    PAGE,
    SHAPE,
    WEIGHTS,
    Plan,
    edited,
    kernel,
    random_plan,
    residual,
    without_each_wait,
)


@pytest.mark.parametrize("seed", range(20))
def test_a_sound_plan_passes_and_none_of_its_waits_can_go(seed):
    program = (random_plan(seed)[0] if seed else residual()).program
    validate(program)
    for damaged in without_each_wait(program):
        with pytest.raises(PlanError, match=r"without waiting for its writer|may still use it"):
            validate(damaged)


@pytest.mark.parametrize(
    ("field", "index", "changes", "message"),
    [
        ("buffers", 3, {"offset": 0}, r"task 1 .* writes buffer 3 .* over buffer 1 .* task 0"),
        ("buffers", 4, {"offset": PAGE}, r"task 2 .* writes buffer 4 .* over buffer 3 .* task 2"),
        ("buffers", 1, {"size": PAGE + 1}, "may still use it"),
        ("buffers", 4, {"offset": MACHINE.tcm_bytes}, "buffer 4 .* outside its memory"),
        ("buffers", 4, {"offset": 2 * PAGE + 128}, "buffer 4 .* misaligned"),
        ("buffers", 5, {"offset": 64}, "buffer 5 .* misaligned"),
        ("buffers", 4, {"size": 100}, "cannot hold format 0"),
        ("buffers", 4, {"memory": Memory.SCRATCH}, "runs on HMX, and buffer 4 .* not in TCM"),
        ("buffers", 5, {"memory": Memory.INPUT}, "writes the read-only buffer 5"),
        ("tasks", 0, {"source": 99}, "missing buffer 99"),
        ("tasks", 0, {"unit": Unit.HVX}, "a transfer on HVX"),
        ("tasks", 0, {"waits": (1,)}, "task 0 .* comes before task 1"),
        ("tasks", 4, {"slices": 5}, "5 slices, and HVX can run 4"),
        ("tasks", 7, {"target": 5}, "without waiting for its writer"),
        ("tasks", 1, {"target": 7}, "buffer 3 .* nothing writes it"),
    ],
)
def test_damage_is_named(field, index, changes, message):
    with pytest.raises(PlanError, match=message):
        validate(edited(residual().program, field, index, **changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"issue_order": [0, 1, 2, 3, 4, 5, 6, 6]}, "does not list each task once"),
        ({"issue_order": [0, 1, 2, 4, 3, 5, 6, 7]}, "task 4 .* comes before task 3"),
        ({"machine": MACHINE._replace(has_hmx=False)}, "HMX can run 0"),
        ({"outputs": [9, 1]}, "overlaps buffer 1 .* an input or an output"),
        ({"outputs": [10]}, "buffer 10, an input or an output, is missing"),
    ],
)
def test_faults_of_the_whole_program(changes, message):
    with pytest.raises(PlanError, match=message):
        validate(replace(residual().program, **changes))


def test_an_output_must_be_written():
    plan = residual()
    plan.buffer(Memory.OUTPUT, PAGE)
    with pytest.raises(PlanError, match="nothing writes it"):
        validate(plan.program)


def test_work_in_place_must_lie_exactly_on_its_input():
    plan, half = Plan(), (1, 4, 8, 32)
    x = plan.transfer(plan.buffer(Memory.INPUT, 0), plan.tcm(0))
    plan.launch(plan.tcm(0, half), View(plan.format(half), (Piece(x, (0, -4, 0, 0)),)))
    with pytest.raises(PlanError, match="may still use it"):
        validate(plan.program)


def test_hmx_reads_parameters_from_ddr_but_not_weights():
    plan = Plan()
    plan.launch(plan.tcm(0), plan.constant(WEIGHTS), kernel=kernel(resources=Resource.HMX))
    validate(plan.program)
    blocked = edited(plan.program, "formats", 0, layout=Layout.CROUTON_8)
    with pytest.raises(PlanError, match=r"constant 0.* is not in TCM"):
        validate(blocked)


@given(st.integers(0, 2), st.sampled_from([-1, 0, 1]), st.sampled_from([-1, 0, 1]))
def test_stores_must_tile_their_output(which, shift, growth):
    boxes = [[0, 0, 3, 8], [3, 0, 4, 5], [3, 5, 4, 3], [7, 0, 1, 8]]
    boxes[which][0] += abs(shift)
    boxes[which][2] += growth
    plan, count = Plan(), np.zeros((10, 8), int)
    source, target = plan.buffer(Memory.INPUT, 0), plan.buffer(Memory.OUTPUT, 0)
    for row, column, height, width in boxes:
        plan.transfer(source, target, ORIGIN, (0, row, column, 0), (1, height, width, SHAPE[3]))
        count[row : row + height, column : column + width] += 1
    if (count[:8] == 1).all() and not count[8:].any():
        validate(plan.program)
    else:
        with pytest.raises(PlanError, match="do not write each element of buffer 1"):
            validate(plan.program)
