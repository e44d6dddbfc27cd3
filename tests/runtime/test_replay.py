import random

import pytest
from msgspec.structs import replace

from qcompiler.qhpi import Work
from qcompiler.runtime.program import Launch
from qcompiler.runtime.timing import replay
from qcompiler.runtime.timing.replay import FIGURES, Replay
from qcompiler.runtime.timing.simulation import retime, simulate
from tests.support.programs import MACHINE, random_plan

SLOW = MACHINE._replace(sync_cycles=37.0, ddr_bytes=3.1, hmx_input_bytes=50, hmx_int8_macs=60)


def worked(seed):
    generator, program = random.Random(seed), random_plan(seed, launches=40)[0].program

    def work(task):
        own = (
            ("hvx_macs", "hvx_copy_bytes", "hmx_input_bytes", "hmx_int8_macs", "cycles")
            if isinstance(task, Launch)
            else ("dma_rows",)
        )
        names = [name for name in (*own, "ddr_bytes") if generator.random() < 0.6]
        return Work(**{name: generator.uniform(1, 9000) for name in names})

    return replace(program, tasks=[replace(task, work=work(task)) for task in program.tasks])


@pytest.mark.parametrize("is_native", [True, False])
@pytest.mark.parametrize("seed", range(12))
def test_a_replay_ends_when_the_simulation_does(seed, is_native, monkeypatch):
    if not is_native:
        monkeypatch.setattr(replay, "replay_function", lambda: None)
    program = worked(seed)
    end = max(simulate(retime(program, SLOW)).ends)
    assert Replay(program).cycles_by_figure(SLOW).sum() == pytest.approx(end, rel=1e-12)


@pytest.mark.parametrize("name", ["ddr_bytes", "hvx_copy_bytes", "launch_cycles", "sync_cycles"])
def test_a_figures_share_is_the_slope_of_the_time(name):
    program = worked(0)
    parts = Replay(program).cycles_by_figure(SLOW)
    factor = 1.000001 if name.endswith("cycles") else 1 / 1.000001
    dearer = SLOW._replace(**{name: getattr(SLOW, name) * factor})
    gain = max(simulate(retime(program, dearer)).ends) - parts.sum()
    assert 0 < parts[FIGURES.index(name)] == pytest.approx(gain * 1e6, rel=1e-3)
