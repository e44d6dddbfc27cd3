"""Running a stream of jobs on all cores, or on an executor, with few of them in memory."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future
from itertools import chain
from numbers import Integral
from types import TracebackType
from typing import Any, TypeVar

from qcompiler.errors import ExecutionError, OptionError

_Result = TypeVar("_Result")
_ALONE_SECONDS = 2.0
"""Work that ends sooner would not repay starting processes."""
_EXECUTOR_WORKERS = 16
"""Assumed of an executor, unless `workers` says."""
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1"}


class Workers:
    """`executor`, or else `count` local processes, one a core by default."""

    def __init__(self, executor: Executor | None = None, count: int | None = None) -> None:
        from loky import cpu_count

        if count is not None and not (isinstance(count, Integral) and count >= 1):
            raise OptionError(f"workers is {count!r}: give a whole number, 1 or more")
        self._executor, self._pool = executor, None
        self._count = count or (_EXECUTOR_WORKERS if executor else cpu_count())
        self._alone_seconds = 0.0 if count else _ALONE_SECONDS

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        if self._pool:
            self._pool.shutdown(kill_workers=True)

    def map(
        self, function: Callable[..., _Result], jobs: Iterable[tuple[Any, ...]]
    ) -> Iterator[tuple[tuple[Any, ...], _Result]]:
        """Yield each job's arguments with its result, in order."""
        jobs = iter(jobs)
        for job in jobs:
            if self._executor or (self._count > 1 and self._alone_seconds <= 0):
                yield from self._submitted(function, chain([job], jobs))
                return
            start, result = time.monotonic(), function(*job)
            self._alone_seconds -= time.monotonic() - start
            yield job, result

    def _submitted(
        self, function: Callable[..., _Result], jobs: Iterable[tuple[Any, ...]]
    ) -> Iterator[tuple[tuple[Any, ...], _Result]]:
        if not self._executor:
            from loky import ProcessPoolExecutor  # It needs no `__main__` guard.

            self._executor = self._pool = ProcessPoolExecutor(self._count, env=_ONE_THREAD)
        assert self._executor
        waiting: deque[tuple[tuple[Any, ...], Future[_Result]]] = deque()
        try:
            for job in jobs:
                waiting.append((job, self._executor.submit(function, *job)))
                if len(waiting) > 2 * self._count:
                    yield waiting[0][0], waiting.popleft()[1].result()
            while waiting:
                yield waiting[0][0], waiting.popleft()[1].result()
        except BrokenExecutor as error:
            cause = "perhaps for want of memory: give fewer workers"
            raise ExecutionError(f"a worker's process died, {cause}") from error
        finally:
            for _, future in waiting:
                future.cancel()
