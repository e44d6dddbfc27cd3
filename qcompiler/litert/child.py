"""Calls that run in a child process, because LiteRT's kernels abort on some models and inputs.

One child serves every call, and a new one takes over when it dies.
"""

import atexit
import contextlib
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from typing import IO, Any, ParamSpec, TypeVar, cast

from qcompiler.errors import Error, ExecutionError

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_LOG_TAIL_BYTES = 500
_WATCH_SECONDS = 0.1


class LiteRTError(ExecutionError):
    """LiteRT refused a model, or failed while running it."""

    lacking_op: str | None = None
    """The custom op for which it has no kernel, if that is the cause."""

    @classmethod
    def from_exception(cls, error: Exception) -> "LiteRTError":
        if unresolved := re.search(r"unresolved custom op: (.+?)\.?$", str(error), re.MULTILINE):
            failure = cls(
                f"LiteRT has no kernel for the custom op {unresolved[1]}, which is on the CPU: "
                "it can run only on the NPU, with an op package that takes it"
            )
            failure.lacking_op = unresolved[1]
            return failure
        return cls(f"LiteRT failed: {' '.join(str(error).split())}")


class LiteRTAbortError(LiteRTError):
    """LiteRT ended its process."""


class _Child:
    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as child; child._serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={
                **os.environ,
                "PYTHONPATH": os.pathsep.join(map(str, filter(None, sys.path))),
                "OPENBLAS_NUM_THREADS": "1",
            },
        )
        self._requests = cast(IO[bytes], self._process.stdin)
        self._replies = cast(IO[bytes], self._process.stdout)

    def ask(self, request: bytes) -> tuple[Any, Exception | None]:
        self._log.seek(0)
        self._log.truncate()
        try:
            self._requests.write(request)
            self._requests.flush()
            return cast(tuple[Any, Exception | None], pickle.load(self._replies))
        except (OSError, EOFError, pickle.UnpicklingError):  # A broken pipe is EINVAL on Windows.
            raise LiteRTAbortError(self._cause_of_death()) from None

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        for stream in (self._requests, self._replies, self._log):
            with contextlib.suppress(OSError):
                stream.close()

    def _cause_of_death(self) -> str:
        status = self._process.wait()
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        self._log.seek(0)
        last_words = self._log.read()[-_LOG_TAIL_BYTES:].decode(errors="replace").strip()
        return f"LiteRT ended its process ({cause})" + (f": {last_words}" if last_words else "")


# By process id, so that a forked process neither talks to its parent's child nor waits for it.
_children: dict[int, _Child] = {}
_locks: dict[int, threading.Lock] = {}


def call_in_child(
    function: Callable[_Arguments, _Result], *args: _Arguments.args, **kwargs: _Arguments.kwargs
) -> _Result:
    """Call a module-level function in the child, which keeps LiteRT's log lines to itself."""
    request = pickle.dumps((function, args, kwargs), pickle.HIGHEST_PROTOCOL)
    with _locks.setdefault(os.getpid(), threading.Lock()):
        if os.getpid() not in _children:
            _children[os.getpid()] = _Child()
        try:
            result, error = _children[os.getpid()].ask(request)
        except BaseException:
            _stop_child()
            raise
    if error is not None:
        raise error
    return cast(_Result, result)


@contextlib.contextmanager
def cpu_limit(seconds: float) -> Iterator[None]:
    """In the child: end it if the block takes longer. LiteRT runs without the GIL."""
    deadline, is_done = time.process_time() + seconds, threading.Event()

    def watch() -> None:
        while not is_done.wait(_WATCH_SECONDS):
            if time.process_time() > deadline:
                os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        is_done.set()


@atexit.register
def _stop_child() -> None:
    if child := _children.pop(os.getpid(), None):
        child.close()


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        function, args, kwargs = pickle.load(sys.stdin.buffer)
        pickle.dump(_answer(function, args, kwargs), replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()


def _answer(function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, Exception | None]:
    try:
        return function(*args, **kwargs), None
    except Error as error:
        return None, error
    except (RuntimeError, ValueError, MemoryError) as error:
        return None, LiteRTError.from_exception(error)
