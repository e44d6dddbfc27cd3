import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import qcompiler as qc
from qcompiler.runtime.blob import Blob, blob_chunks
from qcompiler.runtime.executor import Executor, instruction_sets
from tests.support.mixed import QUANTIZED, accumulator, dense, sandwich
from tests.support.models import ModelBuilder
from tests.support.oracle import random_inputs, reference_calls, reference_outputs


def reloaded(model, **options):
    return qc.load(qc.compile(model, precision="quantized", **options).to_bytes())


@pytest.mark.parametrize("kernels", ["reference", "optimized", "default"])
def test_cpu_nodes_run_between_partitions(kernels):
    context, inputs = reloaded(sandwich()), random_inputs(sandwich())
    assert (context.summary.partitions, context.summary.nodes_delegated) == (2, 4)
    outputs = context.run(inputs, cpu_kernels=kernels)
    np.testing.assert_equal(outputs, reference_outputs(sandwich(), inputs))


def test_later_runs_in_litert_s_own_memory_follow_their_inputs():
    context = reloaded(sandwich())
    for seed in range(5):
        inputs = random_inputs(sandwich(), seed)
        outputs = context.run(inputs, checked=seed == 2)
        np.testing.assert_equal(outputs, reference_outputs(sandwich(), inputs))


@pytest.mark.skipif(instruction_sets() == ["numpy"], reason="the C loop is not built")
def test_litert_runs_short_partitions_itself_and_python_words_their_failures(monkeypatch):
    m = ModelBuilder()
    x, index = m.input((1, 8), **QUANTIZED), m.input((1,), "int32")
    y = m.op("NEG", [m.op("NEG", [index], m.tensor((1,), "int32"))], m.tensor((1,), "int32"))
    model = m.build(m.op("GATHER", [dense(m, x, 4), y], m.tensor((1, 1), **QUANTIZED), axis=1))
    context = reloaded(model, skip_ops=["NEG"], runtime="qnn")
    calls = [[random_inputs(model, at)[0], np.int32([at])] for at in range(4)]
    expected = [reference_outputs(model, inputs) for inputs in calls]
    context.run(calls[0])
    with pytest.raises(qc.ExecutionError, match=r"Gather.*index \[9\] is outside"):
        context.run([calls[0][0], np.int32([9])])
    context.run(calls[0])
    monkeypatch.setattr(Executor, "_guarded", None)
    np.testing.assert_equal([context.run(inputs) for inputs in calls], expected)


def test_unknown_cpu_kernels_are_refused():
    with pytest.raises(qc.OptionError, match="cpu_kernels is 'fast': choose from auto"):
        reloaded(sandwich()).run(random_inputs(sandwich()), cpu_kernels="fast")


def test_state_lasts_across_calls_and_signatures():
    context = reloaded(accumulator())
    calls = [random_inputs(accumulator(), seed) for seed in range(3)]
    expected = [result.outputs for result in reference_calls(accumulator(), calls)]
    np.testing.assert_equal([context.run(inputs) for inputs in calls], expected)
    np.testing.assert_equal(context.run([], signature="peek"), expected[-1])
    context.reset()
    np.testing.assert_equal(context.run(calls[0]), expected[0])


def test_threads_take_turns():
    context = reloaded(sandwich())
    calls = [random_inputs(sandwich(), seed) for seed in range(40)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(context.run, calls))
    np.testing.assert_equal(outputs, [r.outputs for r in reference_calls(sandwich(), calls)])


def test_a_run_follows_a_failed_one():
    m = ModelBuilder()
    x, index = m.input((1, 8), **QUANTIZED), m.input((1,), "int32")
    model = m.build(m.op("GATHER", [dense(m, x, 4), index], m.tensor((1, 1), **QUANTIZED), axis=1))
    context, ones = reloaded(model, skip_ops=["GATHER"]), np.ones((1, 8), np.int8)
    with pytest.raises(qc.ExecutionError, match=r"LiteRT failed: .*out of bounds"):
        context.run([ones, np.int32([9])])
    inputs = [ones, np.int32([2])]
    np.testing.assert_equal(context.run(inputs), reference_outputs(model, inputs))


def test_a_context_that_ran_is_freed():
    context = reloaded(sandwich())
    context.run(random_inputs(sandwich()))
    runner = weakref.ref(context._runner)
    del context
    gc.collect()
    assert runner() is None


def test_litert_is_not_imported_for_a_model_that_is_all_on_the_npu(tmp_path):
    m = ModelBuilder()
    qc.compile(m.build(dense(m, m.input((1, 8), **QUANTIZED), 4))).save(tmp_path / "m.qctx")
    script = (
        "import sys, numpy, qcompiler; qcompiler.load('m.qctx').run([numpy.ones((1, 8), 'i1')]);"
        "assert not {'ai_edge_litert', 'xdsl'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("remainder", "message"),
    [
        (None, "no model for LiteRT"),
        (b"TFL3" * 9, "remainder is damaged"),
        (sandwich(), "does not suit its programs"),
    ],
    ids=["missing", "damaged", "other"],
)
def test_a_remainder_is_checked_before_litert_sees_it(remainder, message):
    blob = reloaded(sandwich())._blob
    with pytest.raises(qc.BlobError, match=message):
        damaged = b"".join(blob_chunks(Blob(blob.manifest, blob.constants, remainder)))
        qc.load(damaged).run(random_inputs(sandwich()))
