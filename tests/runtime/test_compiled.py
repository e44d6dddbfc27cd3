"""The runtime's checks and timing, on a program that the compiler made."""

import random

import numpy as np
import pytest

import qcompiler as qc
from qcompiler.errors import PlanError
from qcompiler.passes.htp.validate import validate
from qcompiler.running.packages import registry_of
from qcompiler.runtime.blob import read_blob
from qcompiler.runtime.executor import Executor
from qcompiler.runtime.program import TCM_PAGE_BYTES, Memory
from qcompiler.runtime.timing.simulation import retime
from qcompiler.targets import list_targets
from tests.support.compare import assert_matches_litert
from tests.support.models import ModelBuilder
from tests.support.programs import edited, without_each_wait
from tests.support.shared import ROOT

MODEL = ROOT / "examples" / "shapes_int8.tflite"
PICTURE = np.load(ROOT / "examples" / "inputs" / "ring.npy")


@pytest.fixture(scope="module")
def compiled():
    blob = read_blob(qc.compile(MODEL, runtime="qnn", vtcm_mb=0.0625).to_bytes())
    return blob.manifest.graphs[0].partitions[0].program, blob.constants, registry_of(())


@pytest.mark.parametrize(
    "target", [t.name for t in list_targets() if t.backend != "gpu" and not t.lender]
)
def test_every_hexagon_gives_the_reference_bytes(target):
    assert_matches_litert(MODEL, [PICTURE], target=target, sets=[None])


def test_timing_again_at_the_same_rates_changes_nothing(compiled):
    program = compiled[0]
    assert retime(program, program.machine) == program


def test_the_validator_and_a_checked_run_agree_on_damaged_plans(compiled):
    program, *rest = compiled
    [expected] = Executor(*compiled).run([PICTURE])
    generator = random.Random(0)
    plans = generator.sample(list(without_each_wait(program)), 10)
    in_tcm = [pair for pair in enumerate(program.buffers) if pair[1].memory == Memory.TCM]
    for index, buffer in generator.choices(in_tcm, k=30):
        offset = generator.randrange(0, program.machine.tcm_bytes - buffer.size + 1, TCM_PAGE_BYTES)
        plans.append(edited(program, "buffers", index, offset=offset))
    refused = 0
    for plan in plans:
        try:
            validate(plan)
        except PlanError:
            refused += 1
            with pytest.raises(PlanError):
                Executor(plan, *rest).run([PICTURE], checked=True)
        else:
            assert np.array_equal(Executor(plan, *rest).run([PICTURE], checked=True)[0], expected)
    assert refused >= 20


def test_a_copy_within_ddr_pays_for_its_read_and_its_write():
    m, quant = ModelBuilder(), {"dtype": "int8", "scale": 0.1}
    x = m.input((1, 20000), **quant)
    model = m.build(m.op("RESHAPE", [x, m.constant([20000], "int32")], m.tensor((20000,), **quant)))
    context = qc.compile(model, runtime="qnn")
    [copy] = context.manifest.graphs[0].partitions[0].program.tasks
    assert copy.work.ddr_bytes == 40000
    assert context.summary.roofline_cycles <= context.summary.cycles
