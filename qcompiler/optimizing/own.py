"""A user's own repairs: `Repair`s, plain xDSL patterns, or Python files with repairs."""

import os
import re
import runpy
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from xdsl.pattern_rewriter import (
    GreedyRewritePatternApplier,
    PatternRewriteWalker,
    RewritePattern,
)

from qcompiler.errors import OptionError
from qcompiler.files import user_path
from qcompiler.passes.tfl.repairs.edit import Edit
from qcompiler.passes.tfl.repairs.repair import WHOLE_SUBGRAPH, Repair, repairs_in


def own_repairs(given: Any) -> list[Repair]:
    is_one = isinstance(given, str) or not isinstance(given, Iterable)
    return [found for item in ([given] if is_one else given) for found in _repairs_of(item)]


def _repairs_of(item: object) -> list[Repair]:
    if isinstance(item, RewritePattern):
        return [item if isinstance(item, Repair) else _of_pattern(item)]
    if not isinstance(item, str | os.PathLike):
        raise OptionError(f"repairs has {item!r}: give patterns, or the paths of .py files")
    try:
        names = runpy.run_path(str(user_path(item)))
    except Exception as error:
        raise OptionError(f"cannot run {item}: {type(error).__name__}: {error}") from error
    if not (found := repairs_in(SimpleNamespace(**names))):
        raise OptionError(f"{item} has no repairs: declare one with @tfl.repair")
    return found


def _of_pattern(pattern: RewritePattern) -> Repair:
    def build(subgraph: Any, _: Edit) -> bool:
        walker = PatternRewriteWalker(GreedyRewritePatternApplier([pattern], dce_enabled=False))
        if is_changed := walker.rewrite_region(subgraph.regions[0]):
            PatternRewriteWalker(GreedyRewritePatternApplier([])).rewrite_region(
                subgraph.regions[0]
            )
        return is_changed

    name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "-", type(pattern).__name__).lower()
    return Repair(name, frozenset([WHOLE_SUBGRAPH]), "apply your pattern", build, "always")
