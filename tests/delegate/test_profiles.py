"""Profiles, and the votes and priorities that show in them."""

import re
import threading
import time

import numpy as np
import pytest

import qcompiler as qc
from qcompiler.cli.main import main
from qcompiler.delegate import device, read_profile
from qcompiler.runtime.profile import OpProfile, _lint
from qcompiler.runtime.program import Unit
from qcompiler.runtime.timing.simulation import Span
from qcompiler.targets import load_target
from tests.support.delegate import htp, interpreter_with, invoke
from tests.support.mixed import sandwich
from tests.support.oracle import random_inputs
from tests.support.shared import ROOT

EXAMPLE = ROOT / "examples" / "shapes_int8.tflite"
DEVICE = 71  # No other test's delegates vote there.


def profiled(level, model=EXAMPLE, calls=1):
    with htp(profiling=level, htp_performance_mode="burst") as delegate:
        interpreter, summary = interpreter_with(model, delegate), delegate.summary
        for _ in range(calls):
            invoke(interpreter, random_inputs(model))
        return delegate.get_profiling_result(), summary, delegate


def test_a_basic_profile_has_the_summarys_time_and_empties_once_read():
    content, summary, delegate = profiled(1, sandwich(), calls=3)
    assert delegate.get_profiling_result() == profiled(0)[0] == b""
    graphs = read_profile(content).graphs
    assert [(g.nodes, len(g.finalize), len(g.execute), g.ops) for g in graphs] == [
        ([0, 1], 1, 3, []),
        ([3, 4], 1, 3, []),
    ]
    runs = [graph.execute[0].events for graph in graphs]
    assert sum(run["QNN (execute) time"] for run in runs) == pytest.approx(1e3 * summary.npu_ms)
    assert sum(run["Accelerator (execute) time (cycles)"] for run in runs) == summary.cycles
    layers = ("Accelerator", "QNN accelerator", "RPC", "QNN")
    assert np.all(np.diff([runs[0][f"{layer} (execute) time"] for layer in layers]) > 0)


def test_every_node_has_ops_and_the_critical_path_adds_up():
    (detailed,), (linted,) = (read_profile(profiled(level)[0]).graphs for level in (2, 3))
    assert {op.node for op in detailed.ops} == set(range(10))
    for number, op in enumerate(detailed.ops):
        assert re.fullmatch(rf"node_id_{op.node}_op_type_\w+_op_count_\d+:OpId_{number}", op.label)
        assert (op.linting, op.cycles) == (None, linted.ops[number].cycles)
    path = linted.execute[0].events["Critical path (cycles)"]
    critical = sum(op.linting.critical_cycles for op in linted.ops)
    assert critical == pytest.approx(path, abs=len(linted.ops))
    assert {unit for op in linted.ops for unit in op.linting.resources} == {"DMA", "HMX", "HVX"}


def test_waits_and_overlaps():
    ops = [OpProfile(label, 0, "", 0) for label in ("first", "load", "second")]
    first, load, second = (
        Span(0, Unit.HVX, 0, 0, 10),
        Span(1, Unit.DMA, 0, 4, 25),
        Span(2, Unit.HMX, 0, 20, 40),
    )
    _lint(ops, [[first], [load], [second]], {second[:4]: 20})
    lint = ops[2].linting
    assert (lint.critical_cycles, lint.wait_cycles, lint.resources) == (20, 10, ["HMX"])
    assert (lint.overlap.cycles, lint.overlap.ops, lint.wait_overlap.cycles) == (5, ["load"], 10)
    assert ops[0].linting.overlap.cycles == 6


def test_inspect_shows_a_profile(tmp_path, capsys):
    (path := tmp_path / "profile.bin").write_bytes(content := profiled(3, calls=2)[0])
    assert main(["inspect", str(path)]) == 0
    shown = capsys.readouterr().out
    assert (
        "2 execute calls" in shown and "Wait (Scheduler)" in shown and "node_id_0_op_type" in shown
    )
    for damaged, message in [
        (content[:-9], "no profile, or a damaged one"),
        (content.replace(b'"version":1', b'"version":2'), "version 2, which is newer"),
        (b'{"format": "other", "version": 1}', "its format is 'other'"),
    ]:
        with pytest.raises(qc.BlobError, match=message):
            read_profile(damaged)


class Running:
    def __init__(self, **options):
        self.delegate = htp(**{"profiling": 1, "htp_device_id": DEVICE} | options)
        self.interpreter = interpreter_with(sandwich(), self.delegate)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.delegate.close()

    def run(self):
        invoke(self.interpreter, random_inputs(sandwich()))
        return read_profile(self.delegate.get_profiling_result()).graphs[0].execute[0]


def test_manual_votes_and_the_fastest_vote_on_a_device_wins():
    with Running(htp_performance_mode="power_saver") as slow:
        voted = slow.run()
        slow.delegate.performance_release()
        assert (voted.performance_mode, slow.run().performance_mode) == ("power_saver", "default")
        slow.delegate.performance_vote()
        with htp(htp_performance_mode="burst", htp_device_id=DEVICE + 1):
            assert slow.run() == voted
        with htp(htp_performance_mode="burst", htp_device_id=DEVICE):
            assert slow.run().events["QNN (execute) time"] < voted.events["QNN (execute) time"]
        assert slow.run() == voted


def test_an_automatic_vote_lapses_when_idle(monkeypatch):
    power_on = "Time for HVX + HMX power on and acquire"
    monkeypatch.setattr(device, "IDLE_SECONDS", 1000)
    with Running(htp_performance_mode="burst", htp_perf_ctrl_strategy="auto") as auto:
        assert auto.run().events[power_on] > 0
        monkeypatch.setattr(device, "IDLE_SECONDS", 0)
        assert auto.run().events[power_on] == 0
        woken = auto.run()
        assert (woken.performance_mode, woken.events[power_on] > 0) == ("burst", True)


def test_quick_response_needs_burst():
    with Running() as plain:
        assert not plain.delegate.enable_htp_quick_response()
    with Running(htp_performance_mode="burst") as burst:
        usual = burst.run().events["QNN (execute) time"]
        assert burst.delegate.enable_htp_quick_response()
        assert burst.run().events["QNN (execute) time"] < usual


def test_the_highest_priority_goes_first():
    names = ("QNN_PRIORITY_LOW", "QNN_PRIORITY_DEFAULT", "QNN_PRIORITY_HIGH", "QNN_PRIORITY_NORMAL")
    delegates = [htp(graph_priority=name, htp_device_id=DEVICE) for name in names]
    holder, order = device.Client(load_target("sm8650"), DEVICE, "default", False, 0), []

    def take_turn(number):
        with delegates[number]._data.client.acquire(1000) as conditions:
            order.append((number, conditions.waited_us))

    threads = [threading.Thread(target=take_turn, args=[number]) for number in range(4)]
    with holder.acquire(1000):
        for count, thread in enumerate(threads, 1):
            thread.start()
            while len(holder._device.waiting) < count:
                time.sleep(0.001)
    for thread in threads:
        thread.join()
    assert [number for number, _ in order] == [2, 1, 3, 0]
    assert [waited / order[0][1] for _, waited in order] == pytest.approx([1, 2, 3, 4])
