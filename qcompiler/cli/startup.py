"""What a short process can leave undone. Only the programs do this: a library must not."""

import atexit
import dataclasses
import gc
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

_LARGE = ("xdsl.", "qcompiler.", "numpy.")


def tune_process(is_compile: bool) -> None:
    """Imports and a compile leave little garbage, and the system frees it faster than Python."""
    gc.set_threshold(0 if is_compile else 50_000)
    atexit.register(_leave_to_the_system)
    if is_compile:  # It multiplies no matrices, so NumPy need not start a thread for each core.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if generate := vars(dataclasses).get("_create_fn"):  # Up to Python 3.12.
        vars(dataclasses)["_create_fn"] = partial(_deferred, generate)
        vars(dataclasses)["_process_class"] = partial(_named, vars(dataclasses)["_process_class"])


def _leave_to_the_system() -> None:
    """Python never frees a frozen cycle, so it then leaves what the large libraries hold."""
    modules = (own for name, own in sys.modules.copy().items() if name.startswith(_LARGE))
    kept: list[object] = [vars(module).copy() for module in modules if module]
    kept.append(kept)
    gc.freeze()


def _named(process: Callable[..., type], cls: type, *choices: Any) -> type:
    """A dataclass with no docstring would get its signature for one, which is slow to work out."""
    if cls.__module__.startswith(_LARGE):
        cls.__doc__ = cls.__doc__ or cls.__name__
    return process(cls, *choices)


def _deferred(generate: Callable[..., Any], name: str, *source: Any, **scope: Any) -> Any:
    """Return a method of a dataclass that is generated at its first call.

    xDSL's classes and ours have over a thousand. Few are ever called, and compiling them all takes
    longer than compiling a small model.
    """
    if not (scope.get("globals") or {}).get("__name__", "").startswith(_LARGE):
        return generate(name, *source, **scope)
    generated: Any = None

    def method(self: object, /, *arguments: Any, **keywords: Any) -> Any:
        nonlocal generated
        if generated is None:
            generated = generate(name, *source, **scope)
            generated.__qualname__ = method.__qualname__
            for owner in (own for own in type(self).__mro__ if vars(own).get(name) is method):
                setattr(owner, name, generated)
        return generated(self, *arguments, **keywords)

    method.__name__ = name
    return method
