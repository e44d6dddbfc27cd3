"""Every TFLite op that the compiler knows."""

from functools import cache
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

from qcompiler.passes.lowering.framework import Lowering


@cache
def builtin_lowerings() -> dict[str, Lowering]:
    """Gather the list `LOWERINGS` of every module in this folder that has one."""
    found = (name for _, name, _ in iter_modules([str(Path(__file__).parent)]))
    names = [name for name in found if name not in ("lower", "dilation")]  # These work on the IR.
    modules = (import_module(f"{__package__}.{name}") for name in names)
    return {own.op: own for module in modules for own in getattr(module, "LOWERINGS", ())}
