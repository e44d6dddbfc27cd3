"""Calling a kernel as QHPI says: precomputation, slices, resources and the sync block."""

import ctypes
import queue
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from qcompiler.errors import ExecutionError, PackageError
from qcompiler.qhpi import Array, NativeCall, Resource, RuntimeHandle, Status
from qcompiler.runtime.binding import Operands, callback_error, reason
from qcompiler.runtime.dataflow import describe_task
from qcompiler.runtime.program import Launch, Program, Unit

_NativeFunction = ctypes.CFUNCTYPE(
    ctypes.c_uint32, ctypes.c_char_p, ctypes.c_uint32, ctypes.c_uint32
)
_GRACE_SECONDS = 1.0
"""How long the other slices get to stop, once one has failed."""


class BoundLaunch:
    """A launch with its addresses bound and its precomputation done."""

    def __init__(
        self,
        program: Program,
        index: int,
        operands: Operands,
        instruction_set: str,
        next_load: tuple[int, int] = (0, 0),
    ) -> None:
        self._program, self._index, self._instruction_set = program, index, instruction_set
        self.kernel, self._outputs, self._inputs = operands
        launch = program.tasks[index]
        self.slices = launch.slices if isinstance(launch, Launch) else 1
        self._is_concurrent = bool(self.kernel.sync_block_size) or launch.unit == Unit.ALL
        self._sync_block = _zeroed(self.kernel.sync_block_size)
        self._precomputed = _zeroed(self.kernel.precomputed_data_size)
        self._data = self._precompute(next_load)
        self.call = self._data if isinstance(self._data, NativeCall) else None
        self.stranded = False
        """Whether a slice of a failed launch could not be stopped, and may yet write to memory."""

    @property
    def loop_call(self) -> NativeCall | None:
        """The native call, if the C loop can make it: its threads cannot promise concurrency."""
        return None if self._is_concurrent else self.call

    def run(self, srm_context: int) -> None:
        """Call every slice, from Python."""
        if self._sync_block is not None:
            self._sync_block.fill(0)
        for call in self.call.sequence() if self.call else [None]:
            calls = [partial(self._run_slice, call, own) for own in self._handles(srm_context)]
            if self._is_concurrent and len(calls) > 1:
                self._run_together(calls)
            else:
                for run_slice in calls:
                    run_slice()

    def failure(self, status: object) -> ExecutionError:
        """Word a failed call. A native one has only a number to give, so its twin is asked why."""
        if self.call and self.kernel.function and not self._is_concurrent:
            try:
                whole = replace(self._handle(0, 0, 0), num_slices=1)
                self.kernel.function(whole, self._outputs, self._inputs)
            except Exception as error:
                task = describe_task(self._program, self._index)
                return ExecutionError(f"{task} failed: {reason(error)}")
        return _status_error(self._program, self._index, status)

    def _handles(self, srm_context: int) -> list[RuntimeHandle]:
        """Threads of each kind count their slices from 0."""
        resources, is_exclusive = self.kernel.resources, self.kernel.resources == Resource.EXCLUSIVE
        kind = Resource.HVX if is_exclusive else 0 if resources == Resource.MAIN else resources
        handles = [self._handle(number, kind, srm_context) for number in range(self.slices)]
        if is_exclusive and self.slices > self._program.machine.hvx_threads:
            handles[0].thread_resources = 0  # In a blob of format 1, the main thread is slice 0.
        elif is_exclusive and not self.call:  # A C function could not tell which thread it is on.
            handles.insert(0, replace(handles[0], num_slices=1, thread_resources=0))
        return handles

    def _handle(self, number: int, resources: int, srm_context: int) -> RuntimeHandle:
        return RuntimeHandle(
            self._program.machine,
            self._outputs,
            self.slices,
            number,
            self._sync_block,
            resources,
            srm_context,
            self._precomputed,
            self._instruction_set,
        )

    def _precompute(self, next_load: tuple[int, int]) -> Any:
        kernel = self.kernel
        if not kernel.precompute:
            return None
        handle = self._handle(0, 0, 0)
        handle.next_load = next_load
        try:
            data = kernel.precompute(handle, self._outputs, self._inputs)
            is_status = isinstance(data, int | np.integer) and not isinstance(data, bool)
            if is_status and data:
                raise PackageError(f"it returned the status {_status_text(data)}")
            if isinstance(data, NativeCall):
                if not all(call.function for call in data.sequence()):
                    raise PackageError("its NativeCall has no function")
            elif not (kernel.function or kernel.function_with_precomputed_data):
                raise PackageError("it returned no NativeCall, and the kernel has no function")
        except Exception as error:
            raise callback_error(self._program, self._index, "precompute", error) from error
        return self._precomputed if data is None or is_status else data

    def _run_slice(self, call: NativeCall | None, handle: RuntimeHandle) -> None:
        kernel, number = self.kernel, handle.slice_number
        try:
            if call:
                status = _NativeFunction(call.function)(call.arguments, number, self.slices)
            elif kernel.function_with_precomputed_data:
                status = kernel.function_with_precomputed_data(handle, self._data)
            else:
                assert kernel.function
                status = kernel.function(handle, self._outputs, self._inputs)
        except Exception as error:
            task = describe_task(self._program, self._index)
            raise ExecutionError(f"{task} failed: {reason(error)}") from error
        if status is not None and (not isinstance(status, int | np.integer) or status):
            raise self.failure(status)

    def _run_together(self, calls: Sequence[Callable[[], None]]) -> None:
        """Give each slice a thread. This one only watches, so that Ctrl-C still reaches it."""
        outcomes: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

        def work(run_slice: Callable[[], None]) -> None:
            try:
                run_slice()
                outcomes.put(None)
            except BaseException as error:
                outcomes.put(error)

        threads = [threading.Thread(target=work, args=[call], daemon=True) for call in calls]
        try:
            for thread in threads:
                thread.start()
            for _ in threads:
                if error := outcomes.get():
                    raise error
        except BaseException:
            self.stranded = True  # Stays so if a second Ctrl-C cuts the next line short.
            self.stranded = not _stop(threads)
            raise
        for thread in threads:
            thread.join()


def _status_error(program: Program, index: int, status: object) -> ExecutionError:
    task = describe_task(program, index)
    if not isinstance(status, int | np.integer):
        return ExecutionError(
            f"{task} returned a value of type {type(status).__name__}: "
            "a kernel writes to its outputs, and returns a Status or None"
        )
    return ExecutionError(f"{task} returned the status {_status_text(int(status))}")


def _status_text(status: int) -> str:
    return f"{int(status)} ({Status(status).name})" if status in list(Status) else str(status)


def _stop(threads: list[threading.Thread]) -> bool:
    """End slices that may be waiting for a failed sibling, and tell whether all have ended."""
    running = [thread for thread in threads if thread.is_alive()]
    for thread in running:
        identity = ctypes.c_ulong(thread.ident or 0)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(identity, ctypes.py_object(SystemExit))
    deadline = time.monotonic() + _GRACE_SECONDS
    for thread in running:
        thread.join(max(deadline - time.monotonic(), 0))
    return not any(thread.is_alive() for thread in running)


def _zeroed(size: int) -> Array | None:
    return np.zeros(size, np.uint8) if size else None
