import _thread
import ctypes
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qcompiler.errors import BlobError, ExecutionError, InputError, OptionError, PackageError
from qcompiler.qhpi import (
    ElementType,
    Kernel,
    Layout,
    NativeCall,
    Resource,
    Signature,
    Status,
)
from qcompiler.runtime.executor import instruction_sets
from qcompiler.runtime.program import Memory, Piece, Region, View
from tests.support.programs import (
    IMAGE,
    MACHINE,
    ORIGIN,
    PAGE,
    RESIDUAL_RESULT,
    Plan,
    edited,
    kernel,
    residual,
    single_launch,
    total,
)

LONG = 1e6  # Cycles that make a task worth sharing among host threads.
NATIVE = ctypes.CFUNCTYPE(ctypes.c_uint32, ctypes.c_void_p, ctypes.c_uint32, ctypes.c_uint32)
needs_loop = pytest.mark.skipif(instruction_sets() == ["numpy"], reason="the C loop is not built")
every_instruction_set = pytest.mark.parametrize("instruction_set", instruction_sets())


def native(function, divisible=True, **fields):
    """A kernel whose native call is `function(arguments, part, parts)`."""
    pointer = NATIVE(function)
    address = ctypes.cast(pointer, ctypes.c_void_p).value
    call = NativeCall(address, b"odd length", pointer, divisible)
    return kernel(None, precompute=lambda *_: call, **fields)


@every_instruction_set
def test_a_program_runs_again_and_again_and_its_results_are_the_callers(instruction_set):
    executor = residual().executor(instruction_set=instruction_set)
    [first] = executor.run([IMAGE])
    [second] = executor.run([IMAGE + 1], threads=2)
    assert np.array_equal(first, RESIDUAL_RESULT)
    assert np.array_equal(second, RESIDUAL_RESULT + 2)


@needs_loop
def test_a_program_runs_on_the_callers_memory_and_then_on_its_own_again():
    executor, result = residual().executor(), np.zeros_like(RESIDUAL_RESULT)
    executor.run_at([IMAGE.ctypes.data, result.ctypes.data], 1)
    [checked] = executor.run([IMAGE + 1], checked=True)
    assert np.array_equal(result, RESIDUAL_RESULT)
    assert np.array_equal(checked, RESIDUAL_RESULT + 2)


def test_a_precomputation_is_told_of_the_next_large_load():
    plan, told = Plan(), []
    asks = kernel(precompute=lambda handle, *_: told.append(handle.next_load))
    small, large = np.ones((1, 8, 8, 32), np.uint8), np.ones((1, 8, 8, 256), np.uint8)
    x = plan.transfer(plan.constant(small), plan.tcm(0))
    y = plan.launch(plan.tcm(1), x, kernel=asks)
    plan.transfer(plan.constant(small), plan.tcm(2))
    plan.transfer(plan.constant(large), plan.tcm(4, large.shape))
    plan.launch(plan.tcm(3), y, kernel=asks)
    plan.executor()
    assert told == [(large.ctypes.data, large.size), (0, 0)]


@st.composite
def boxes(draw):
    extent, source, target, *starts = ([] for _ in range(5))
    for _ in range(4):
        extent.append(draw(st.integers(1, 4)))
        for shape, start in zip((source, target), starts, strict=True):
            start.append(draw(st.integers(0, 1)))
            shape.append(start[-1] + extent[-1] + draw(st.integers(0, 1)))
    return [tuple(values) for values in (source, target, *starts, extent)]


@pytest.mark.parametrize("instruction_set", {instruction_sets()[0]: 0, "numpy": 0})
@given(boxes(), st.integers(1, 2))
def test_a_transfer_copies_its_box_and_nothing_else(instruction_set, box, threads):
    source_shape, target_shape, source_start, target_start, extent = box
    plan, kind = Plan(), (Layout.FLAT_4, ElementType.QINT16)
    source = plan.buffer(Memory.INPUT, 0, source_shape, *kind)
    target = plan.buffer(Memory.OUTPUT, 0, target_shape, *kind)
    plan.transfer(source, target, source_start, target_start, extent, cycles=LONG)
    values = np.arange(1, 1 + np.prod(source_shape), dtype=np.int16).reshape(source_shape)
    here, there = (
        tuple(slice(at, at + size) for at, size in zip(start, extent, strict=True))
        for start in (source_start, target_start)
    )
    expected = np.zeros(target_shape, np.int16)
    expected[there] = values[here]
    [result] = plan.executor(instruction_set=instruction_set).run([values], threads=threads)
    assert result.tobytes() == expected.tobytes()


def halo_plan(allow_padding=True, second_origin=2):
    """Rows 6 to 10 of two tiles of croutons, which lie apart and in reverse."""
    plan, shape = Plan(), (1, 4, 8, 32)
    x = plan.buffer(Memory.INPUT, 0)
    top = plan.launch(plan.tcm(5, IMAGE.shape, Layout.CROUTON_8), x)
    bottom = plan.launch(plan.tcm(1, IMAGE.shape, Layout.CROUTON_8), top)
    pieces = (Piece(top, (0, -6, 0, 0)), Piece(bottom, (0, second_origin, 0, 0)))
    plan.launch(
        plan.buffer(Memory.OUTPUT, 0, shape),
        View(plan.format(shape, Layout.CROUTON_8), pieces),
        kernel=Kernel(total, [Signature(allow_padding=allow_padding)], [Signature()]),
    )
    return plan


def test_a_view_reads_several_tiles_through_one_block_table():
    [result] = halo_plan().executor().run([IMAGE], checked=True)
    assert result.tobytes() == np.concatenate([IMAGE[:, 6:] + 2, IMAGE[:, :2] + 3], 1).tobytes()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"allow_padding": False}, "padding .* which it cannot take"),
        ({"second_origin": 3}, "does not line up"),
        ({"second_origin": 10}, "do not cover"),
    ],
)
def test_a_wrong_view_is_refused_at_load(keywords, message):
    with pytest.raises(BlobError, match=f"task 2 .*{message}"):
        halo_plan(**keywords).executor()


def test_a_direct_view_stays_inside_its_buffer():
    plan = Plan()
    view = View(plan.format(), (Piece(plan.buffer(Memory.INPUT, 0), (0, -1, 0, 0)),))
    plan.launch(plan.tcm(0), view)
    with pytest.raises(BlobError, match="not one run of buffer 0"):
        plan.executor()


@pytest.mark.parametrize(
    ("resources", "expected"),
    [
        (Resource.HVX, [Resource.HVX] * 4),
        (Resource.HMX, [Resource.HMX]),
        (Resource.MAIN, [0]),
    ],
)
def test_each_slice_is_called_on_its_kind_of_thread(resources, expected):
    calls = []

    def record(handle, outputs, inputs):
        calls.append((handle.slice_number, handle.num_slices, handle.thread_resources))

    sliced = kernel(record, resources, multithreaded=resources == Resource.HVX)
    single_launch(sliced).executor().run([IMAGE])
    assert calls == [(number, len(expected), kind) for number, kind in enumerate(expected)]


def test_slices_with_a_sync_block_run_together_on_zeroed_bytes():
    barrier, seen = threading.Barrier(MACHINE.hvx_threads, timeout=20), []

    def meet(handle, outputs, inputs):
        handle.sync_block[handle.slice_number] += 1 + handle.slice_number
        barrier.wait()
        seen.append(handle.sync_block.tolist())

    executor = single_launch(kernel(meet, multithreaded=True, sync_block_size=4)).executor()
    executor.run([IMAGE])
    executor.run([IMAGE])
    assert seen == [[1, 2, 3, 4]] * 8


def test_a_failed_slice_releases_the_slices_that_wait_for_it():
    failures = [ValueError("no")]

    def spin(handle, outputs, inputs):
        if handle.slice_number == 3:
            if failures:
                raise failures.pop()
            total(handle, outputs, inputs)
            handle.sync_block[0] = 1
        while not handle.sync_block[0]:
            pass

    before = threading.active_count()
    executor = single_launch(kernel(spin, multithreaded=True, sync_block_size=1)).executor()
    with pytest.raises(ExecutionError, match=r"task 1 .* failed: ValueError: no"):
        executor.run([IMAGE])
    assert np.array_equal(executor.run([IMAGE])[0], IMAGE.ravel() + 1)
    assert threading.active_count() == before


@pytest.mark.parametrize(
    ("outcome", "message"),
    [
        (lambda: 1 / 0, "failed: ZeroDivisionError"),
        (lambda: Status.ERROR_FATAL, r"returned the status 2 \(ERROR_FATAL\)"),
        (lambda: IMAGE, "returned a value of type ndarray"),
    ],
)
@pytest.mark.parametrize("checked", [False, True])
def test_a_failed_run_leaves_the_executor_usable(outcome, message, checked):
    outcomes = [outcome]

    def once(handle, outputs, inputs):
        return outcomes.pop()() if outcomes else total(handle, outputs, inputs)

    executor = single_launch(kernel(once)).executor()
    with pytest.raises(ExecutionError, match=rf"task 1 \(toy::Op0, kernel once.* {message}"):
        executor.run([IMAGE], checked=checked)
    assert np.array_equal(executor.run([IMAGE], checked=checked)[0], IMAGE.ravel() + 1)


def test_precomputation_runs_once():
    made = []
    prepared = kernel(
        None,
        precompute=lambda _, outputs, inputs: made.append(1) or (outputs, inputs),
        function_with_precomputed_data=lambda handle, data: total(handle, *data),
    )
    executor = single_launch(prepared).executor()
    for _ in range(2):
        assert np.array_equal(executor.run([IMAGE])[0], IMAGE.ravel() + 1)
    assert made == [1]


@pytest.mark.parametrize(
    ("precompute", "message"),
    [
        (lambda *_: [][0], "IndexError"),
        (lambda *_: Status.UNSUPPORTED, r"it returned the status 1 \(UNSUPPORTED\)"),
        (lambda *_: 7, "it returned the status 7"),
        (lambda *_: NativeCall(0, b""), "its NativeCall has no function"),
        (lambda *_: None, "it returned no NativeCall"),
    ],
)
def test_a_failed_precomputation_is_the_packages_error(precompute, message):
    with pytest.raises(PackageError, match=f"precompute failed: {message}"):
        single_launch(kernel(None, precompute=precompute)).executor()


def test_a_package_that_has_changed_is_refused():
    plan = single_launch()
    with pytest.raises(PackageError, match="no kernel 'gone'"):
        plan.executor(edited(plan.program, "tasks", 1, kernel="gone"))
    with pytest.raises(BlobError, match="2 slices, and its kernel takes 1"):
        plan.executor(edited(plan.program, "tasks", 1, slices=2))


@every_instruction_set
@pytest.mark.parametrize("threads", [1, 2])
def test_an_indivisible_native_call_is_made_once_a_slice(instruction_set, threads):
    calls, statuses = [], [7]

    def function(arguments, part, parts):
        calls.append((ctypes.string_at(arguments, 10), part, parts))
        return statuses.pop() if statuses and part == 3 else 0

    plan = single_launch(native(function, divisible=False, multithreaded=True), cycles=LONG)
    executor = plan.executor(instruction_set=instruction_set)
    with pytest.raises(ExecutionError, match=r"task 1 .* returned the status 7"):
        executor.run([IMAGE], threads=threads)
    calls.clear()
    executor.run([IMAGE], threads=threads)
    assert sorted(calls) == [(b"odd length", part, 4) for part in range(4)]


@needs_loop
def test_host_threads_share_a_divisible_call(monkeypatch):
    monkeypatch.setattr("qcompiler.runtime.executor._host_cores", lambda: 3)
    barrier, calls = threading.Barrier(3, timeout=20), []

    def function(arguments, part, parts):
        barrier.wait()
        calls.append((part, parts))
        return 0

    single_launch(native(function), cycles=LONG).executor().run([IMAGE], threads=100)
    assert sorted(calls) == [(0, 3), (1, 3), (2, 3)]


@needs_loop
@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_interrupts_the_c_loop(threads, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    plan, shape, calls = Plan(), (1, 1, 1, 8 << 20), []
    source, target = plan.buffer(Memory.INPUT, 0, shape), plan.buffer(Memory.OUTPUT, 0, shape)
    started = threading.Event()
    plan.launch(plan.tcm(0), source, kernel=native(lambda *_: started.set() or 0))
    plan.transfer(source, target, cycles=LONG)
    plan.tasks += plan.tasks[-1:] * 5000  # Seconds of copying, with no Python in between.
    plan.launch(plan.tcm(1), source, kernel=native(lambda *_: calls.append(1) or 0))
    executor = plan.executor()

    def press():
        started.wait()
        threading.Timer(0.05, _thread.interrupt_main).start()

    threading.Thread(target=press).start()
    with pytest.raises(KeyboardInterrupt):
        executor.run([np.zeros(shape, np.uint8)], threads=threads)
    assert not calls


def test_runs_from_several_threads_do_not_mix():
    executor = residual().executor()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: executor.run([IMAGE + n])[0], range(100)))
    assert all(np.array_equal(got, RESIDUAL_RESULT + 2 * n) for n, got in enumerate(results))


@pytest.mark.parametrize("checked", [False, True])
def test_an_observer_sees_a_buffer_before_it_is_reused_and_may_change_it(checked):
    plan, seen = residual(), {}
    program = edited(plan.program, "buffers", 6, regions=(Region(0, ORIGIN),))

    def observe(buffer, tensor):
        seen[buffer] = tensor.read().ravel().copy()
        tensor.write(0)

    [result] = plan.executor(program).run([IMAGE], observe=observe, checked=checked)
    assert list(seen) == [6]
    assert np.array_equal(seen[6], RESIDUAL_RESULT - IMAGE.ravel() - 1)
    assert np.array_equal(result, IMAGE.ravel() + 1)


def test_wrong_arguments():
    plan = residual()
    with pytest.raises(InputError, match="takes 1 inputs, not 0"):
        plan.executor().run([])
    with pytest.raises(InputError, match=f"has 256 bytes, not {PAGE}"):
        plan.executor().run([IMAGE[:, 0]])
    with pytest.raises(OptionError, match="threads is 0"):
        plan.executor().run([IMAGE], threads=0)
    with pytest.raises(OptionError, match="cannot run the instruction set 'mmx'"):
        plan.executor(instruction_set="mmx")


def test_the_runtime_imports_neither_xdsl_nor_litert():
    script = (
        "import sys; from qcompiler.runtime import blob, executor; "
        "from qcompiler.runtime.timing import simulation, traffic; "
        "sys.exit(bool({'xdsl', 'ai_edge_litert'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
