"""What a short process can leave undone. Only the programs do this: a library must not."""

import atexit
import dataclasses
import gc
import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any


def tune_process(is_compile: bool) -> None:
    """Imports and a compile leave little garbage, and the system frees it faster than Python."""
    gc.set_threshold(0 if is_compile else 50_000)
    atexit.register(gc.freeze)
    if is_compile:  # It multiplies no matrices, so NumPy need not start a thread for each core.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if generate := vars(dataclasses).get("_create_fn"):  # Up to Python 3.12.
        vars(dataclasses)["_create_fn"] = partial(_deferred, generate)


def _deferred(generate: Callable[..., Any], name: str, *source: Any, **scope: Any) -> Any:
    """Return a method of a dataclass that is generated at its first call.

    xDSL's classes and ours have over a thousand. Few are ever called, and compiling them all takes
    longer than compiling a small model.
    """
    generated = partial(generate, name, *source, **scope)
    if not (scope.get("globals") or {}).get("__name__", "").startswith(("xdsl.", "qcompiler.")):
        return generated()
    generated_once = cache(generated)

    def method(self: object, /, *arguments: Any, **keywords: Any) -> Any:
        for owner in type(self).__mro__:
            if vars(owner).get(name) is method:
                generated_once().__qualname__ = method.__qualname__
                setattr(owner, name, generated_once())
        return generated_once()(self, *arguments, **keywords)

    method.__name__ = name
    return method
