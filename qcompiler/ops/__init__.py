"""The built-in op package, `q`: a folder for each family, on the public `qhpi` interface alone."""

from dataclasses import replace
from functools import cache
from importlib import import_module

from qcompiler.qhpi import DEFAULT_PACKAGE, OpPackage

# Each module has a list OPS.
FAMILIES: tuple[str, ...] = (
    "elementwise",
    "convolution.ops",
    "convolution.kernels",
    "convolution.fold_taps",
    "movement.copy",
    "movement.rearrange",
    "movement.pad",
    "movement.mirror",
    "movement.gather",
    "movement.indexed",
    "movement.update",
    "detection",
    "windows.depthwise",
    "windows.pool",
    "reductions.reduce",
    "reductions.normalize",
    "reductions.norms",
    "reductions.scan",
    "windows.resize",
)

VERSION = "2"
"""Blobs name these ops and kernels and hold their parameters, so each keeps its meaning.

Raise this when one is added. Blobs of every earlier version still load.
"""


@cache
def builtin_package() -> OpPackage:
    modules = (import_module(f"{__name__}.{family}") for family in FAMILIES)
    # TFLite's ops reach this package through their lowerings, so it claims none by name.
    ops = (replace(info, claims=()) for module in modules for info in module.OPS)
    return OpPackage(DEFAULT_PACKAGE, ops, VERSION)
