"""Random graphs equal LiteRT in every tensor, and give the same bytes through the delegate.

`python -m tests.models.test_random_graphs FIRST COUNT` tries other seeds, and lists what fails.
"""

import random
import sys
from collections import Counter

import pytest

import qcompiler as qc
from qcompiler.litert.child import LiteRTError
from qcompiler.qhpi.fp16 import IEEE_MAX
from qcompiler.runtime.executor import instruction_sets
from qcompiler.verifying.text import verification_text
from qcompiler.verifying.verify import verify_context
from tests.support.compare import LEAST_DECIBELS
from tests.support.delegate import htp, interpreter_with, invoke
from tests.support.oracle import random_inputs, reference_outputs
from tests.support.random_graphs import random_graph

CHUNK = 25
QUICK_GRAPHS, ALL_GRAPHS = 100, 5000


def check_graph(seed):
    """Return False for a graph that LiteRT itself refuses, as it does some ratios of scales."""
    model, ops = random_graph(seed)
    inputs, choose = random_inputs(model, seed), random.Random(-seed - 1).choice
    try:
        reference_outputs(model, inputs)
    except LiteRTError:
        return False
    megabytes, threads = choose([8, 1, 1 / 4, 1 / 4, 1 / 8, 1 / 16]), choose([1, 2, 4])
    skipped = [choose(range(len(ops)))] if choose(range(5)) == 0 else []
    options = {"vtcm_mb": megabytes, "hvx_threads": threads, "skip_nodes": skipped}
    compiled = qc.compile(model, runtime="qnn", **options)
    assert {f.rule for f in compiled.summary.fallbacks} <= {"skipped", "feeds-cpu"}, (
        compiled.summary
    )
    assert compiled.summary.roofline_cycles <= compiled.summary.cycles
    context = qc.load(compiled.to_bytes(), instruction_set=choose(instruction_sets()))
    result = verify_context(context, model, inputs, seed, checked=True)
    reach = max((layer.reference_peak or 1 for layer in result.layers), default=1)
    # Past fp16's range, LiteRT's own tensors are no clean inputs. `verify` must say where.
    last = result.first_overflow.node if reach > IEEE_MAX and result.first_overflow else len(ops)
    judged = [layer for layer in result.layers if layer.node <= last]
    assert all(_is_right(layer, reach) for layer in judged), verification_text(result, True)
    assert all(layer.accumulated for layer in result.outputs)
    machine = {"htp_vtcm_size": megabytes, "htp_num_hvx_threads": threads}
    with htp(htp_precision="fp16", skip_node_ids=skipped, **machine) as npu:
        outputs = invoke(interpreter_with(model, npu), inputs)
        # The delegate takes fewer ops, and widens more weights.
        if npu.summary.fallbacks != compiled.summary.fallbacks or npu.summary.widened:
            compiled = qc.compile(model, runtime="qnn-delegate", **options)
        assert npu.summary.fallbacks == compiled.summary.fallbacks
    expected = compiled.run(inputs, cpu_kernels="reference")
    assert [y.tobytes() for y in outputs] == [y.tobytes() for y in expected]
    return True


def _is_right(layer, reach):
    """Floats are judged from clean inputs, as a random graph may amplify any error. A sum that
    cancels has no signal left, so it is held to fp16's rounding of the largest values."""
    if layer.accumulated is None:
        return True
    if layer.op == "BATCH_MATMUL" and layer.litert_fault:
        return layer.accumulated.max_error <= 1
    if layer.type != "float32":
        return not layer.accumulated.differing
    return layer.isolated.snr_db >= LEAST_DECIBELS or layer.isolated.max_error <= reach / 1024


@pytest.mark.parametrize(
    "first",
    [
        pytest.param(first, marks=() if first < QUICK_GRAPHS else pytest.mark.full)
        for first in range(0, ALL_GRAPHS, CHUNK)
    ],
)
def test_random_graphs_equal_litert(first):
    compared = 0
    for seed in range(first, first + CHUNK):
        try:
            compared += check_graph(seed)
        except Exception as error:
            error.add_note(f"seed {seed}: {' '.join(random_graph(seed)[1])}")
            raise
    assert compared >= 0.8 * CHUNK


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    tally = Counter()
    for seed in range(first, first + count):
        try:
            tally["equal" if check_graph(seed) else "refused by LiteRT"] += 1
        except Exception as error:
            tally["failed"] += 1
            print(f"seed {seed}:", *random_graph(seed)[1], f"\n{type(error).__name__}: {error}\n")
    print(dict(tally))
    sys.exit(bool(tally["failed"]))
