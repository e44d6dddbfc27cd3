"""Running a program in real memory."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from typing import cast

import numpy as np

from qcompiler.errors import InputError, OptionError
from qcompiler.qhpi import Array, Signature, Tensor
from qcompiler.qhpi.package import Registry
from qcompiler.runtime import dataflow
from qcompiler.runtime.binding import Binder
from qcompiler.runtime.checked import Checker, random_order
from qcompiler.runtime.edges import Edges, NativeRun
from qcompiler.runtime.launches import BoundLaunch
from qcompiler.runtime.memory import Workspace, address_of
from qcompiler.runtime.native import Loop, LoopEntry, instruction_sets
from qcompiler.runtime.program import Launch, Memory, Program, Transfer
from qcompiler.runtime.transfers import BoundTransfer, next_loads

__all__ = ["Executor", "Observer", "checked_threads", "instruction_sets"]

Observer = Callable[[int, Tensor], None]

# Predicted cycles stand in for the host's time. Handing out a part costs it about a microsecond,
# and starting threads about fifty, after which their caches are cold.
_SHARED_LAUNCH_CYCLES = 100
_SHARED_TRANSFER_CYCLES = 1_000
_SHARED_PROGRAM_CYCLES = 200_000
_SHORT_PROGRAM_CYCLES = 500_000
_COPIED_BYTES = 64 << 10  # Asking NumPy for an address takes as long as copying so much.


class Executor:
    """A program bound to memory and kernels. Runs in one workspace take turns."""

    def __init__(
        self,
        program: Program,
        constants: Sequence[Array],
        registry: Registry,
        *,
        instruction_set: str | None = None,
        workspace: Workspace | None = None,
        kept: Mapping[int, Array] | None = None,
    ) -> None:
        """`kept` has the caller's bytes for inputs that are updated in place, by position.

        A run neither copies such an input nor the output that it becomes.
        """
        self._kept = kept or {}
        self.program = program
        self.instruction_set = choose_instruction_set(instruction_set)
        self._constants = constants
        self._registry = registry
        self._workspace = workspace or Workspace()
        self._bind()

    def run(
        self,
        inputs: Sequence[Array],
        *,
        threads: int = 1,
        checked: bool = False,
        seed: int = 0,
        observe: Observer | None = None,
    ) -> list[Array]:
        """Run on the bytes of `inputs`, and return a new uint8 array with each output's bytes.

        `observe(buffer, tensor)` sees each buffer that holds part of a source tensor as soon as
        it is complete, and may change it.
        """
        threads = min(checked_threads(threads), self._useful_threads)
        self._check_sizes(inputs)
        if not (checked or observe) and self._edges and self._edge_bytes > _COPIED_BYTES:
            given = [np.ascontiguousarray(array) for array in inputs]
            results = [np.zeros(data.size, np.uint8) for data, _ in self._outputs]
            self.run_at([*map(address_of, given + results)], threads)
            return results
        with self._workspace.lock:
            self._rebind()
            if self._edges:
                self._edges.move_to(self._edges.planned)
            self._set_inputs(inputs)
            if checked:
                self._guarded(self._run_checked, threads, seed, observe)
            elif observe:
                self._guarded(self._run_observed, threads, observe)
            else:
                self._guarded(self._run_tasks, 0, len(self._tasks), threads)
            return [data if is_kept else data.copy() for data, is_kept in self._outputs]

    @property
    def takes_addresses(self) -> bool:
        """Whether `run_at` can run this program."""
        return self._edges is not None

    def run_at(self, addresses: list[int], threads: int) -> None:
        """Run on the caller's memory: the address of each input, and then of each output."""
        with self._workspace.lock:
            self._rebind()
            assert self._edges
            self._edges.move_to(addresses)
            self._guarded(self._run_tasks, 0, len(self._tasks), min(threads, self._useful_threads))

    def _guarded(self, run: Callable[..., None], *arguments: object) -> None:
        try:
            run(*arguments)
        except BaseException:
            if any(isinstance(task, BoundLaunch) and task.stranded for task in self._tasks):
                self._workspace.abandon()
            raise
        finally:
            if self._loop:
                self._loop.end_threads()

    def _rebind(self) -> None:
        if self._generation != self._workspace.generation:
            self._bind()

    def _bind(self) -> None:
        program, generation = self.program, self._workspace.generation
        binder = Binder(program, self._constants, self._registry, self._workspace, self._kept)
        self._arenas = binder.arenas
        self._inputs = [binder.arenas.bytes_of(buffer) for buffer in program.inputs]
        kept = {id(data) for data in self._kept.values()}
        self._outputs = [
            (binder.arenas.bytes_of(buffer), id(binder.arenas.apart.get(buffer)) in kept)
            for buffer in program.outputs
        ]
        self._edge_bytes = sum(program.buffers[at].size for at in program.inputs + program.outputs)
        transfers = {
            index: BoundTransfer(task, binder.arenas)
            for index, task in enumerate(program.tasks)
            if isinstance(task, Transfer)
        }
        loads, kernels = next_loads(transfers, len(program.tasks)), self.instruction_set
        self._tasks = [
            transfers[index]
            if isinstance(task, Transfer)
            else BoundLaunch(program, index, binder.operands(index, task), kernels, loads[index])
            for index, task in enumerate(program.tasks)
        ]
        steps: list[LoopEntry | None] = [None] * len(program.tasks)
        if self.instruction_set != "numpy":
            steps = list(map(_step, program.tasks, self._tasks))
        self._in_loop = [step is not None for step in steps]
        self._loop = Loop(steps) if any(self._in_loop) else None
        self._edges = Edges.of(program, binder.arenas, self._loop) if self._loop else None
        shared = sum(t.cycles for t, s in zip(program.tasks, steps, strict=True) if s and s.shared)
        self._useful_threads = _host_cores() if shared >= _SHARED_PROGRAM_CYCLES else 1
        self.native_run: NativeRun | None = None
        """`run_at` for C that holds the workspace's lock, if a Ctrl-C can wait for it."""
        is_short = sum(task.cycles for task in program.tasks) < _SHORT_PROGRAM_CYCLES
        if self._edges and self._loop and all(self._in_loop) and is_short:
            self.native_run = self._edges.native_run(self._loop, self._useful_threads)
        self._generation = generation

    def _check_sizes(self, inputs: Sequence[Array]) -> None:
        if len(inputs) != len(self._inputs):
            raise InputError(f"the program takes {len(self._inputs)} inputs, not {len(inputs)}")
        for position, (given, place) in enumerate(zip(inputs, self._inputs, strict=True)):
            if given.nbytes != place.size:
                raise InputError(f"input {position} has {given.nbytes} bytes, not {place.size}")

    def _set_inputs(self, inputs: Sequence[Array]) -> None:
        for position, (given, place) in enumerate(zip(inputs, self._inputs, strict=True)):
            if position not in self._kept or address_of(given) != address_of(place):
                place[:] = given.ravel().view(np.uint8)

    def _run_tasks(self, at: int, stop: int, threads: int) -> None:
        while at < stop:
            if self._loop and self._in_loop[at]:
                at, status = self._loop.run(at, stop, threads)
                if status:
                    raise cast(BoundLaunch, self._tasks[at]).failure(status)
            else:
                self._tasks[at].run(srm_context=id(self))
                at += 1

    def _run_observed(self, threads: int, observe: Observer) -> None:
        done = 0
        for stop, buffer in self._observation_points:
            self._run_tasks(done, stop, threads)
            self._show(buffer, observe)
            done = stop
        self._run_tasks(done, len(self._tasks), threads)

    def _run_checked(self, threads: int, seed: int, observe: Observer | None) -> None:
        def show(buffer: int) -> None:
            if observe and self.program.buffers[buffer].regions:
                self._show(buffer, observe)

        checker = Checker(self.program, self._arenas, show)
        for index in random_order(self.program, seed):
            task = self._tasks[index]
            checker.before(index, isinstance(task, BoundLaunch) and task.kernel.source_destructive)
            self._run_tasks(index, index + 1, threads)
            checker.after(index)
        checker.finish()

    def _show(self, buffer: int, observe: Observer) -> None:
        indirect = Signature().is_indirect(self._arenas.geometry(buffer).layout)
        observe(buffer, self._arenas.output(buffer, indirect))

    @cached_property
    def _observation_points(self) -> list[tuple[int, int]]:
        """For each buffer to observe, how many tasks must have run; in that order."""
        written_by = dataflow.writers(self.program)
        return sorted(
            (max(written_by[index], default=-1) + 1, index)
            for index, buffer in enumerate(self.program.buffers)
            if buffer.regions and (written_by[index] or buffer.memory == Memory.INPUT)
        )


def checked_threads(threads: object) -> int:
    if not isinstance(threads, int | np.integer) or threads < 1:
        raise OptionError(f"threads is {threads!r}: give a whole number, 1 or more")
    return int(threads)


def _step(task: Launch | Transfer, bound: BoundLaunch | BoundTransfer) -> LoopEntry | None:
    if (call := bound.loop_call) is None:
        return None
    if isinstance(bound, BoundTransfer):
        return LoopEntry(call, 1, task.cycles >= _SHARED_TRANSFER_CYCLES)
    return LoopEntry(call, bound.slices, task.cycles >= _SHARED_LAUNCH_CYCLES)


def _host_cores() -> int:
    """Count the cores that this process may use: waiting threads spin, so more would hurt."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def choose_instruction_set(instruction_set: str | None) -> str:
    available = instruction_sets()
    if instruction_set is None:
        if available == ["numpy"]:
            _warn_of_missing_library()
        return available[0]
    if instruction_set not in available:
        raise OptionError(
            f"this host cannot run the instruction set {instruction_set!r}: "
            f"choose one of {', '.join(available)}"
        )
    return instruction_set


@cache
def _warn_of_missing_library() -> None:
    warnings.warn(
        "qcompiler was installed without its C kernels, so models run in NumPy, which is much "
        "slower. To get them, install a C compiler and then qcompiler again.",
        RuntimeWarning,
        stacklevel=2,
    )
