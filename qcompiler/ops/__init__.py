"""The built-in op package, `q`: a folder for each family, on the public `qhpi` interface alone."""

from dataclasses import replace
from functools import cache
from importlib import import_module
from pkgutil import walk_packages

from qcompiler.qhpi import DEFAULT_PACKAGE, OpPackage

VERSION = "2"
"""Blobs name these ops and kernels and hold their parameters, so each keeps its meaning.

Raise this once in a release that adds one. Blobs of every earlier version still load.
"""


@cache
def builtin_package() -> OpPackage:
    """Gather the list `OPS` of every module that has one."""
    found = walk_packages(__path__, f"{__name__}.")
    modules = (import_module(name) for _, name, _ in found if "._" not in name)  # Not the C ones.
    # TFLite's ops reach this package through their lowerings, so it claims none by name.
    ops = (replace(info, claims=()) for module in modules for info in getattr(module, "OPS", ()))
    return OpPackage(DEFAULT_PACKAGE, ops, VERSION)
