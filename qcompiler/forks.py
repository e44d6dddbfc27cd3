"""A forked child has only the thread that forked, so what other threads held is never released."""

import os
import sys
import threading
import weakref
from collections.abc import Callable
from functools import cached_property
from types import MethodType
from typing import Any, cast

_methods: weakref.WeakKeyDictionary[object, Callable[[Any], None]] = weakref.WeakKeyDictionary()
_had_threads = False


def after_fork(method: Callable[[], None]) -> None:
    """Call a bound method in each forked child, for as long as its object lives."""
    _methods[cast(MethodType, method).__self__] = cast(MethodType, method).__func__


def _before() -> None:
    global _had_threads
    _had_threads = threading.active_count() > 1


def _in_child() -> None:
    for owner, function in list(_methods.items()):
        function(owner)
    if _had_threads and sys.version_info < (3, 12):
        _unlock_cached_properties()


def _unlock_cached_properties() -> None:
    """Up to Python 3.11, each has one lock for all the objects of its class."""
    modules = [m for name, m in sys.modules.items() if name.startswith(("qcompiler.", "xdsl."))]
    classes = (v for module in modules for v in vars(module).values() if issubclass(type(v), type))
    for member in (member for cls in classes for member in vars(cls).values()):
        if type(member) is cached_property:
            vars(member)["lock"] = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_child=_in_child)
