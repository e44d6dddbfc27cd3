"""Repairs as a pass, for `qcompiler-opt`."""

from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from qcompiler.errors import ModelError, OptionError
from qcompiler.passes.tfl.fold import FoldPass
from qcompiler.passes.tfl.repairs.mender import Mender
from qcompiler.passes.tfl.repairs.repair import builtin_repairs, chosen_repairs
from qcompiler.passes.tfl.repairs.sweeps import mend


@dataclass(frozen=True)
class RepairPass(ModulePass):
    """`tfl-repair{only=as-reshape}` or `tfl-repair{allow=rounding}`. It proves nothing."""

    name = "tfl-repair"
    only: tuple[str, ...] = ()
    allow: tuple[str, ...] = ()

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        known = {own.name: own for own in builtin_repairs()}
        for name in (name for name in self.only if name not in known):
            raise OptionError(f"there is no repair {name!r}: choose from {', '.join(known)}")
        FoldPass().apply(ctx, op)
        alone = [known[name] for name in self.only]
        alone = [replace(own, when="always") if own.when == "tidy" else own for own in alone]
        mend(mender := Mender(op), alone or chosen_repairs(self.allow))
        for entry, reason in mender.errors.items():
            raise ModelError(f"{entry.repair.name}, on node {entry.node}: {reason}")
