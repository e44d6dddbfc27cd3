"""Python's garbage collector, which a compile keeps waiting."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_is_paused = False


@contextmanager
def no_collections() -> Iterator[None]:
    """A compile frees next to nothing until it ends, and collections would take a third of it."""
    global _is_paused
    if not gc.isenabled():
        yield
        return
    try:
        _is_paused = True
        gc.disable()
        yield
    finally:
        _resume()


def _resume() -> None:
    global _is_paused
    if _is_paused:
        gc.enable()
        _is_paused = False


if hasattr(os, "register_at_fork"):  # In a child, the compile that paused it may never end.
    os.register_at_fork(after_in_child=_resume)
