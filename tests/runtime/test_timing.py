import itertools
import random

import pytest
from msgspec.structs import replace

from qcompiler.qhpi import Resource, Work
from qcompiler.runtime.program import Memory, Purpose
from qcompiler.runtime.timing.bound import lower_bound_cycles
from qcompiler.runtime.timing.simulation import retime, simulate
from qcompiler.runtime.timing.traffic import Traffic, tcm_use, traffic
from qcompiler.targets import load_target
from tests.support.programs import (
    MACHINE,
    ORIGIN,
    PAGE,
    WEIGHTS,
    Plan,
    kernel,
    random_plan,
    residual,
    single_launch,
)

FIXED = MACHINE.graph_cycles
KERNELS = {
    "main": kernel(resources=Resource.MAIN),
    "hvx": kernel(),
    "sliced": kernel(multithreaded=True),
    "synchronized": kernel(multithreaded=True, sync_block_size=1),
    "hmx": kernel(resources=Resource.HMX),
    "exclusive": kernel(resources=Resource.EXCLUSIVE),
}


def independent(*kinds, machine=MACHINE):
    plan = Plan(machine)
    source = plan.buffer(Memory.INPUT, 0)
    for page, kind in enumerate(kinds):
        plan.launch(plan.tcm(page), source, kernel=KERNELS[kind])
    return plan.program


def test_tasks_start_when_their_waits_end_and_their_unit_is_free():
    timeline = simulate(residual().program)
    assert timeline.starts == [0, 100, 200, 200, 300, 300, 400, 500]
    assert timeline.cycles == 600 + FIXED
    expected_ms = (600 + FIXED) / MACHINE.clock_ghz / 1e6 + MACHINE.call_us / 1000
    assert timeline.latency_ms == pytest.approx(expected_ms)


def test_word_of_an_end_takes_time_to_arrive():
    plan = Plan(MACHINE._replace(sync_cycles=30.0))
    source = plan.buffer(Memory.INPUT, 0)
    first, second, apart = map(plan.tcm, range(3))
    for result, operand in ((first, source), (apart, source), (second, apart)):
        plan.launch(result, operand, kernel=KERNELS["hmx"])
    timeline = simulate(plan.program)
    assert timeline.starts == [0, 100, 230]
    assert sum(share.waiting for share in timeline.critical_cycles.values()) == 30
    assert lower_bound_cycles(plan.program) == 300 + FIXED


@pytest.mark.parametrize(
    ("kinds", "starts", "end"),
    [
        (["main", "hmx", "sliced"], [0, 0, 0], 100),
        (["hvx"] * 5, [0, 0, 0, 0, 100], 200),
        (["hmx", "hmx"], [0, 100], 200),
        (["hvx", "sliced", "hvx"], [0, 0, 100], 200),
        (["hvx", "synchronized", "hvx"], [0, 100, 200], 300),
        (["hmx", "exclusive", "main"], [0, 100, 200], 300),
    ],
)
def test_units_have_their_capacity(kinds, starts, end):
    timeline = simulate(independent(*kinds))
    assert (timeline.starts, timeline.cycles) == (starts, end + FIXED)


def test_a_gpu_runs_one_thing_at_a_time():
    gpu = load_target("gpu").machine
    program = independent("main", "sliced", "exclusive", machine=gpu)
    assert simulate(program).cycles == lower_bound_cycles(program) == 300 + gpu.graph_cycles


def test_an_empty_program_costs_the_fixed_cycles():
    program = Plan().program
    assert simulate(program).cycles == lower_bound_cycles(program) == FIXED
    assert simulate(program).critical_cycles == {}
    assert traffic(program) == Traffic(0, 0, 0, 0, 0, 0)


@pytest.mark.parametrize("seed", range(10))
def test_a_timeline_is_consistent(seed):
    program = random_plan(seed, launches=30)[0].program
    timeline = simulate(program)
    for index, task in enumerate(program.tasks):
        assert all(timeline.ends[wait] <= timeline.starts[index] for wait in task.waits)
    spans = sorted(timeline.spans, key=lambda span: span[1:])
    assert all(a.end <= b.start for a, b in itertools.pairwise(spans) if a[1:3] == b[1:3])
    path = timeline.critical_path
    assert [span.start for span in path] == [0, *[span.end for span in path[:-1]]]
    assert (
        sum(share.total for share in timeline.critical_cycles.values()) + FIXED == timeline.cycles
    )
    assert sum(span.end - span.start for span in spans) == sum(t.cycles for t in program.tasks)
    assert lower_bound_cycles(program) <= timeline.cycles


def test_waiting_for_memory_is_charged_to_the_node_that_waits():
    plan = Plan()
    source = plan.buffer(Memory.INPUT, 0)
    plan.launch(plan.tcm(0), source, kernel=KERNELS["hmx"], cycles=70.0, node=1)
    plan.launch(plan.tcm(0), source, cycles=5.0, node=2)
    shares = simulate(plan.program).critical_cycles
    assert (list(shares), shares[2].waiting, shares[2].compute) == ([2], 70, 5)


def test_no_order_of_a_tiny_graph_beats_the_bound_and_many_meet_it():
    met = 0
    for seed in range(40):
        generator, plan = random.Random(seed), Plan(MACHINE._replace(hvx_threads=2))
        values = [plan.buffer(Memory.INPUT, 0)]
        for page in range(6):
            chosen, cycles = generator.choice(list(KERNELS.values())), generator.randrange(1, 99)
            sources = generator.choices(values, k=2)
            values.append(plan.launch(plan.tcm(page), *sources, kernel=chosen, cycles=cycles))
        program = plan.program
        best = min(
            simulate(replace(program, issue_order=order)).cycles
            for order in itertools.permutations(range(6))
            if all(set(program.tasks[t].waits) <= set(order[:n]) for n, t in enumerate(order))
        )
        assert lower_bound_cycles(program) <= best
        met += lower_bound_cycles(program) == best
    assert met >= 10


def test_the_bound_leaves_out_spills_fills_and_reuse():
    program = residual().program
    moves = (Purpose.SPILL, Purpose.FILL)
    tasks = [
        replace(task, cycles=900.0) if task.purpose in moves else task for task in program.tasks
    ]
    slowed = replace(program, tasks=tasks)
    assert lower_bound_cycles(slowed) == 600 + FIXED < simulate(slowed).cycles


def test_a_program_is_timed_again_under_other_rates():
    program = single_launch(kernel(multithreaded=True)).program
    works = [Work(ddr_bytes=PAGE, dma_rows=1), Work(hvx_macs=PAGE, cycles=40), Work()]
    tasks = [replace(task, work=work) for task, work in zip(program.tasks, works, strict=True)]
    rates = {"hvx_macs": 2, "launch_cycles": 7, "ddr_bytes": 16, "dma_start_cycles": 10}
    machine = MACHINE._replace(**rates, dma_row_cycles=3, hvx_threads=1)
    retimed = retime(replace(program, tasks=tasks), machine)
    cycles = [10 + PAGE / 16 + 3, 7 + (PAGE / 2 + 40) / 4, 10]
    assert [task.cycles for task in retimed.tasks] == cycles
    assert simulate(retimed).cycles == sum(cycles) + FIXED


def test_a_kernel_and_a_transfer_share_ddr():
    plan = Plan(MACHINE._replace(ddr_bytes=32.0))
    source = plan.buffer(Memory.INPUT, 0)
    plan.launch(plan.tcm(0), source, node=1)
    plan.transfer(source, plan.tcm(1))
    program = plan.program
    assert simulate(program).starts == [0, 0]
    tasks = [replace(task, work=Work(ddr_bytes=PAGE)) for task in program.tasks]
    timeline = simulate(replace(program, tasks=tasks))
    assert timeline.starts == [0, 64]
    assert {node: t.total for node, t in timeline.critical_cycles.items()} == {1: 64, 0: 100}
    assert lower_bound_cycles(timeline.program) == 128 + FIXED


def test_traffic_counts_loads_stores_spills_and_fills():
    program = residual().program
    assert traffic(program) == Traffic(3 * PAGE, 2 * PAGE, PAGE, PAGE, PAGE, 3 * PAGE)
    use = [(0, 1), (100, 2), (200, 3), (300, 3), (400, 2), (500, 1), (600, 0)]
    assert tcm_use(simulate(program)) == [(cycle, pages * PAGE) for cycle, pages in use]


def test_traffic_counts_kernels_that_work_in_ddr_and_boxes():
    plan = Plan()
    source, weights = plan.buffer(Memory.INPUT, 0), plan.constant(WEIGHTS)
    between = plan.launch(plan.buffer(Memory.SCRATCH, 0), source, weights)
    result = plan.launch(plan.tcm(0), between)
    target = plan.buffer(Memory.OUTPUT, 0, (1, 1, 8, 32))
    plan.transfer(result, target, ORIGIN, ORIGIN, (1, 1, 8, 32), purpose=Purpose.STORE)
    assert traffic(plan.program) == Traffic(3 * PAGE, PAGE + 256, PAGE, PAGE, PAGE, PAGE)
