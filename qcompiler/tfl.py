"""All that a rewrite of a model needs: the `tfl` dialect, and a builder. See `docs/ir.md`."""

from typing import Any

from qcompiler.dialects import tfl as _dialect
from qcompiler.dialects.tfl import *  # noqa: F403
from qcompiler.passes.tfl.repairs.repair import Repair, repair
from qcompiler.passes.tfl.rewriting import Builder, Patterns, add_input, add_output, rewrite

__all__ = ["Builder", "Patterns", "Repair", "add_input", "add_output", "repair", "rewrite"]
__all__ += _dialect.__all__


def __getattr__(name: str) -> Any:
    return getattr(_dialect, name)
