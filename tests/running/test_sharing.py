"""What partitions, threads and forked children share."""

import os
import signal
import threading
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import qcompiler as qc
from qcompiler.compiling import driver
from qcompiler.delegate import OpPackageInfo
from qcompiler.litert import child
from qcompiler.qhpi import Kernel, OpInfo, OpPackage
from qcompiler.report import summary
from tests.support.delegate import htp, interpreter_with, invoke
from tests.support.models import ModelBuilder
from tests.support.plugins import FLAT, chain, inverter
from tests.support.shared import ROOT

EXAMPLE = ROOT / "examples" / "shapes_int8.tflite"
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


class Pause:
    """Holds the first thread that calls it, while the test goes on."""

    def __init__(self):
        self._reached, self._released = threading.Event(), threading.Event()

    def __call__(self):
        if not self._reached.is_set():
            self._reached.set()
            self._released.wait(60)

    def before(self, function):
        return lambda *arguments: self() or function(*arguments)

    @contextmanager
    def during(self, action):
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(action)
            try:
                assert self._reached.wait(60)
                yield
            finally:
                self._released.set()
            future.result()


def holds_in_a_fork(condition):
    if not (pid := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        try:
            status = int(not condition())
            child._stop_child()
            os._exit(status)
        finally:
            os._exit(2)
    return os.waitpid(pid, 0)[1] == 0


def test_a_fork_during_verify(monkeypatch):
    monkeypatch.setattr(child._Child, "ask", (pause := Pause()).before(child._Child.ask))
    with pause.during(lambda: qc.verify(EXAMPLE)):
        assert holds_in_a_fork(lambda: qc.verify(EXAMPLE).ok)


def test_a_fork_during_a_cached_property(monkeypatch):
    context = qc.compile(chain(), op_packages=[OpPackage("acme", [inverter()])])
    monkeypatch.setattr(summary, "summarize", (pause := Pause()).before(summary.summarize))
    with pause.during(lambda: context.summary):
        assert holds_in_a_fork(lambda: context.summary.partitions == 1)


def test_a_fork_during_a_delegated_run():
    def invert(handle, outputs, inputs):
        outputs[0].write(~inputs[0].read())

    kernel = Kernel((pause := Pause()).before(invert), [FLAT], [FLAT], name="invert")
    delegate = htp(
        op_package_options=[OpPackageInfo("", OpPackage("acme", [OpInfo("Op", [kernel])]))]
    )
    busy, idle = (interpreter_with(chain(shape=(1, 2, 2, 4)), delegate) for _ in range(2))
    x = np.arange(16).reshape(1, 2, 2, 4).astype(busy.get_input_details()[0]["dtype"])
    with pause.during(lambda: invoke(busy, [x])):
        assert holds_in_a_fork(lambda: np.array_equal(invoke(idle, [x])[0], ~x))


def test_a_threaded_sweep_leaves_the_warning_filters_alone(monkeypatch):
    monkeypatch.setattr(driver, "compile_file", (pause := Pause()).before(driver.compile_file))
    before = list(warnings.filters)
    with ThreadPoolExecutor(1) as pool, pause.during(lambda: qc.sweep(EXAMPLE, executor=pool)):
        assert qc.FallbackWarning not in [f[2] for f in warnings.filters if f not in before]


@pytest.mark.parametrize("route", ["context", "delegate"])
def test_partitions_share_their_memory(route):
    m, quantized = ModelBuilder(), {"dtype": "int8", "scale": 0.1}
    y = m.input(shape := (1, 16, 16, 32), **quantized)
    for _ in range(12):
        y = m.op("ADD", [y, m.constant(np.int8([1]), scale=0.1)], m.tensor(shape, **quantized))
        y = m.op("RELU", [y], m.tensor(shape, **quantized))
    source, x = m.build(y), np.zeros(shape, np.int8)
    context = qc.compile(source, skip_ops=["RELU"])
    assert context.summary.partitions == 12
    tracemalloc.start()
    try:
        if route == "context":
            (result,) = context.run([x])
        else:
            (result,) = invoke(interpreter_with(source, htp(skip_ops=["RELU"])), [x])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (result == 12).all()
    assert peak < 3 * context.summary.tcm_size_bytes
