"""The plumbing of a `TfLiteDelegate`, so that a delegate can be written as two Python classes."""

import ctypes
import signal
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, Protocol

from qcompiler.errors import Error, ExecutionError
from qcompiler.litert import structs
from qcompiler.litert.child import LiteRTError
from qcompiler.litert.graph import DelegateParams, LiveGraph


class PartitionKernel(Protocol):
    """Stands in for one partition's nodes."""

    def prepare(self) -> None:
        """Give the outputs their shapes. LiteRT calls this again after the inputs' change."""

    def invoke(self) -> None:
        """Compute the outputs."""

    def free(self) -> None:
        """Let go of everything. The graph must not be touched any more."""


class Delegate(ABC):
    """What `Interpreter(experimental_delegates=[...])` accepts.

    An exception in a method reaches LiteRT as a status and a message, which its Python interface
    raises as a RuntimeError. A delegate lives as long as any of its kernels, and those as long as
    their interpreter, so neither may hold the interpreter.
    """

    def __init__(self, name: str, invoke: Any = None) -> None:
        """`invoke` is a C function for LiteRT to call in place of `INVOKE`."""
        self._name, self._invoke = name.encode(), invoke or INVOKE
        self._failure: BaseException | None = None
        self._struct = structs.TfLiteDelegate(Prepare=_APPLY, flags=structs.ALLOW_DYNAMIC_TENSORS)
        _delegates[self._get_native_delegate_pointer()] = self

    @abstractmethod
    def choose_nodes(self, graph: LiveGraph) -> Sequence[int]:
        """Return the nodes to take over. LiteRT asks once for each subgraph."""

    @abstractmethod
    def create_kernel(self, graph: LiveGraph, params: DelegateParams) -> PartitionKernel:
        """Return the kernel of one partition of the nodes just chosen."""

    def user_data(self, kernel: PartitionKernel) -> int:
        """Return what LiteRT keeps in a kernel's node: any address that is the kernel's own."""
        return id(kernel)

    def original_errors(self) -> AbstractContextManager[None]:
        """Around calls to an interpreter: raise what a method raised, or else a `LiteRTError`."""
        return _OriginalErrors(self)

    def _get_native_delegate_pointer(self) -> int:
        return ctypes.addressof(self._struct)

    def _apply(self, graph: LiveGraph) -> None:
        structs.check_layout(graph.context)
        nodes = structs.int_array(self.choose_nodes(graph))
        registration = structs.TfLiteRegistration(
            _INIT, _FREE, _PREPARE, self._invoke, custom_name=self._name, version=1
        )
        self._failure = None
        status = graph.context.ReplaceNodeSubsetsWithDelegateKernels(
            graph.address, registration, nodes, self._get_native_delegate_pointer()
        )
        if self._failure is not None:  # `init` has no status of its own.
            raise self._failure
        if status != structs.OK:
            raise ExecutionError("LiteRT could not hand its nodes to the delegate")

    def _report(self, text: str) -> None:  # noqa: B027
        """Hear of a failure that LiteRT is being told of."""

    def _guard(self, context: int | None, action: Callable[[], object]) -> int:
        """Run `action`, turning any exception into a status and, given a context, a message."""
        try:
            action()
        except BaseException as error:
            self._failure = error
            if context:
                text = str(error) if isinstance(error, Error) else repr(error)
                self._report(text)
                message = text.replace("%", "%%").encode(errors="replace") + b"\n"
                structs.TfLiteContext.from_address(context).ReportError(context, message)
            return structs.ERROR
        return structs.OK


class _OriginalErrors:
    """It also puts off a Ctrl-C that lands in this module, since ctypes drops what callbacks raise.

    That is where one lands that came while LiteRT was running a node of its own. This is no
    generator, as a Ctrl-C within contextlib would leave that unfinished.
    """

    def __init__(self, delegate: Delegate) -> None:
        self._delegate = delegate
        self._was_interrupted = False
        self._hears_interrupts = (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )

    def __enter__(self) -> None:
        self._delegate._failure = None
        if self._hears_interrupts:
            signal.signal(signal.SIGINT, self._interrupt)

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        failure, self._delegate._failure = self._delegate._failure, None
        if self._hears_interrupts:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if self._was_interrupted and not isinstance(error, KeyboardInterrupt):
            raise KeyboardInterrupt from None  # Whatever LiteRT made of it.
        if isinstance(error, RuntimeError | ValueError):
            if failure is not None:
                raise failure from failure.__cause__
            raise LiteRTError.from_exception(error) from error

    def _interrupt(self, _signal: int, frame: FrameType | None) -> None:
        self._was_interrupted = True
        if frame is None or frame.f_globals is not globals():
            # It may be `signal.signal` that is cut short, on the way in or out.
            signal.signal(signal.SIGINT, signal.default_int_handler)
            raise KeyboardInterrupt


_delegates: "weakref.WeakValueDictionary[int, Delegate]" = weakref.WeakValueDictionary()
_kernels: dict[int, tuple[Delegate, PartitionKernel]] = {}


def apply_delegate(context: int, address: int) -> int:
    """The `Prepare` of every delegate."""
    delegate = _delegates.get(address)
    if delegate is None:
        return structs.ERROR
    return delegate._guard(context, lambda: delegate._apply(LiveGraph(context)))


def _init(context: int, address: int, _length: int) -> int:
    struct = structs.TfLiteDelegateParams.from_address(address)
    delegate, handle = _delegates[struct.delegate], 0

    def create() -> None:
        nonlocal handle
        params = DelegateParams.from_struct(struct, delegate)
        kernel = delegate.create_kernel(LiveGraph(context), params)
        handle = delegate.user_data(kernel)
        _kernels[handle] = delegate, kernel

    delegate._guard(None, create)
    return handle


def _prepare(context: int, node: int) -> int:
    delegate, kernel = _kernels[structs.TfLiteNode.from_address(node).user_data]
    return delegate._guard(context, kernel.prepare)


def _invoke(context: int, node: int) -> int:
    delegate, kernel = _kernels[structs.TfLiteNode.from_address(node).user_data]
    return delegate._guard(context, kernel.invoke)


def _free(_context: int, handle: int) -> None:
    if _kernels and handle in _kernels:  # While Python shuts down, `_kernels` may be None.
        delegate, kernel = _kernels.pop(handle)
        delegate._guard(None, kernel.free)


def forever(callback: Any) -> Any:
    """Keep a callback alive past this module, since an interpreter may be freed later still."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(callback))
    return callback


_APPLY = forever(structs.StatusFunction(apply_delegate))
_INIT = forever(structs.InitFunction(_init))
_PREPARE = forever(structs.StatusFunction(_prepare))
INVOKE = forever(structs.StatusFunction(_invoke))
_FREE = forever(structs.FreeFunction(_free))
