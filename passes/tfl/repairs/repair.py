"""What a repair is: a function that builds an op's replacement, and when that is wanted."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any, Literal, TypeAlias, cast, get_args

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from qcompiler.errors import OptionError
from qcompiler.passes.tfl.repairs.edit import Edit
from qcompiler.passes.tfl.repairs.mender import Mender

ALLOWANCES = ("rounding", "interface")
BOTH = ",".join(ALLOWANCES)
NEEDS = (None, *ALLOWANCES, BOTH)
"""What a repair may need, as `--allow` takes it, the least first."""
WHOLE_SUBGRAPH = "subgraph"
When = Literal["always", "first", "refused", "faster", "tidy"]
Replacement: TypeAlias = Any
"""A value or a list of them, a dict by old value, or None. For a whole subgraph, a bool."""
Build = Callable[[Any, Edit], Replacement]

_FAMILIES = "weights folding composites moves indexing integers layers arithmetic ranks stablehlo"
_FAMILIES += " rounding loops state recurrent norms ranges positions"
_FAMILIES += " transposes copies edges unread structure"
"""Modules with repairs. Where several repairs match a node, the first that works is taken."""


@dataclass(frozen=True, eq=False)
class Repair(RewritePattern):
    """`build(op, b)` only adds ops, with the builder `b`, and returns what replaces the results.

    It may return a dict instead, to replace later values, or None if it does not apply. A value of
    another shape is reshaped. A repair of a whole subgraph edits it, and returns whether it did.
    """

    name: str
    ops: frozenset[str]
    """Empty for every op."""
    summary: str
    build: Build
    when: When = "refused"
    """
    - refused: on a node that the runtime leaves to the CPU or fails on. New nodes are repaired in
      turn, and all is undone unless the runtime takes them.
    - always: wherever it matches, whatever that costs.
    - first: on a whole subgraph, before the others, unless the model then fares worse.
    - faster: wherever it matches and the new nodes are taken, if the predicted latency falls.
    - tidy: the same, but only in a subgraph that another repair has changed.
    """
    allow: str | None = None
    """One of `NEEDS`. Without "rounding", the proof wants the same results."""
    needs_shapes: bool = True
    """False for one that is right at any size. It also runs in the bodies of loops."""

    def __post_init__(self) -> None:
        if self.allow not in NEEDS:
            raise OptionError(f"allow is {self.allow!r}: choose from {NEEDS}")
        if self.when not in get_args(When):
            raise OptionError(f"when is {self.when!r}: choose from {', '.join(get_args(When))}")

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        """Apply it alone, in a module that has a target and true shapes."""
        Mender(cast(ModuleOp, op.get_toplevel_object())).visit(op, [self], rewriter)

    @property
    def allowances(self) -> set[str]:
        return {*allowances_in(self.allow)}

    @property
    def is_builtin(self) -> bool:
        return self.build.__module__.startswith(f"{__package__}.")


def allowances_in(allow: str | None) -> list[str]:
    return allow.split(",") if allow else []


def repair(ops: str, summary: str, **details: Any) -> Callable[[Build], Repair]:
    """Make a `Repair` of a function, for the ops that are named, such as "SQUEEZE EXPAND_DIMS"."""

    def declare(build: Build) -> Repair:
        name = build.__name__.replace("_", "-")
        return Repair(name, frozenset(ops.split()), summary, build, **details)

    return declare


def repairs_in(module: object) -> list[Repair]:
    return [found for found in vars(module).values() if isinstance(found, Repair)]


@cache
def builtin_repairs() -> tuple[Repair, ...]:
    modules = (import_module(f"{__package__}.{name}") for name in _FAMILIES.split())
    return tuple(dict.fromkeys(found for module in modules for found in repairs_in(module)))


def chosen_repairs(allow: Collection[str], users: Iterable[Repair] = ()) -> list[Repair]:
    return [own for own in (*users, *builtin_repairs()) if own.allowances <= {*allow}]
