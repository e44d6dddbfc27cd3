"""EXCLUSIVE kernels, which run on the main thread and on HVX at once."""

import time

import msgspec
import pytest

import qcompiler as qc
from qcompiler.qhpi import Kernel, OpInfo, OpPackage, Resource
from qcompiler.runtime.blob import blob_chunks, read_blob
from tests.support.plugins import FLAT, chain, compiled, launches, program_of, values

HVX = Resource.HVX


def exclusive(function, multithreaded=False):
    kernel = Kernel(function, [FLAT], [FLAT], Resource.EXCLUSIVE, multithreaded=multithreaded)
    return OpInfo("Op", [kernel])


def recorder(calls):
    return lambda h, *_: calls.append((h.thread_resources, h.slice_number, h.num_slices))


@pytest.mark.parametrize(
    ("multithreaded", "expected"),
    [(False, [(0, 0, 1), (HVX, 0, 1)]), (True, [(0, 0, 1), (HVX, 0, 2), (HVX, 1, 2)])],
)
def test_each_kind_of_thread_counts_its_slices_from_0(multithreaded, expected):
    compiled(exclusive(recorder(calls := []), multithreaded), hvx_threads=2).run([values()])
    assert sorted(calls) == expected


def test_threads_may_wait_on_a_word_in_a_tensor():
    def function(handle, outputs, inputs):
        words, deadline = outputs[0].raw_data.reshape(-1), time.monotonic() + 20
        if handle.thread_resources:
            words[0] = 42
            return
        while words[0] != 42 and time.monotonic() < deadline:
            time.sleep(0.001)
        words[1] = words[0] + 1

    (result,) = compiled(exclusive(function)).run([values()], threads=1)
    assert result.ravel()[:2].tolist() == [42, 43]


def test_a_stored_launch_that_counts_the_main_thread_runs_as_it_did():
    packages = [OpPackage("acme", [exclusive(recorder(calls := []))])]
    blob = read_blob(
        qc.compile(chain(), runtime="qnn", op_packages=packages, hvx_threads=2).to_bytes()
    )
    tasks, (launch,) = program_of(blob).tasks, launches(blob)
    tasks[tasks.index(launch)] = msgspec.structs.replace(launch, slices=3)
    qc.load(b"".join(blob_chunks(blob)), op_packages=packages).run([values()])
    assert sorted(calls) == [(0, 0, 3), (HVX, 1, 3), (HVX, 2, 3)]
