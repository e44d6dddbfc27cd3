import pytest

from qcompiler.errors import PackageError
from qcompiler.qhpi import ElementType, Layout, MemLoc, OutputDef, Tensor, Work
from qcompiler.runtime.timing.costs import contiguous_runs, launch_cycles, launch_work
from qcompiler.targets import load_target
from tests.support.programs import kernel

MACHINE = load_target("sm8650").machine._replace(
    launch_cycles=10,
    ddr_bytes=4,
    hvx_macs=2,
    hmx_int8_macs=3,
    hmx_input_bytes=1.5,
    hmx_output_bytes=1,
)
IN_DDR = Tensor(
    OutputDef(ElementType.QUINT8, (1, 1, 1, 4000)), Layout.FLAT_4, placement=MemLoc.DDR_ONLY
)


@pytest.mark.parametrize(
    ("cost", "cycles"),
    [
        (40000, 10 + 10000),
        (Work(hvx_macs=8000) * 2 + Work(cycles=8000), 10 + 4000),
        (Work(hmx_int8_macs=9e4, hmx_input_bytes=6e4, hmx_output_bytes=1e4), 10 + 12500),
        (100, 10 + 2000),  # It pays for all that it reads and writes,
        (Work(ddr_bytes=400), 10 + 100),  # unless it says that it needs less.
    ],
)
def test_a_launch_takes_the_longer_of_its_work_and_its_operands_in_ddr(cost, cycles):
    work = launch_work(
        kernel(multithreaded=True, cost=lambda *_: cost), [IN_DDR], [IN_DDR], MACHINE
    )
    assert launch_cycles(work, 4, MACHINE) == cycles


@pytest.mark.parametrize(
    ("cost", "message"),
    [
        (float("nan"), "the cost is nan"),
        (Work(hvx_macs=-1), r"the cost is Work\(hvx_macs=-1\)"),
        (Work(hmx_fp16_macs=1), "counts hmx_fp16_macs, which this machine cannot do"),
    ],
)
def test_a_cost_must_be_work_that_the_machine_can_do(cost, message):
    with pytest.raises(PackageError, match=message):
        launch_work(kernel(cost=lambda *_: cost), [], [], MACHINE._replace(hmx_fp16_macs=0))


@pytest.mark.parametrize(("extent", "runs"), [((1, 3, 4, 5), 1), ((2, 3, 2, 5), 6), ((2,) * 4, 8)])
def test_a_box_is_copied_in_runs(extent, runs):
    assert contiguous_runs(extent, (2, 6, 4, 5), extent) == runs
