"""Applies a repair to one node, as a transaction that is undone unless it helps."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter
from xdsl.transforms.dead_code_elimination import is_trivially_dead

from qcompiler.dialects import tfl
from qcompiler.dialects.locations import nodes_of
from qcompiler.dialects.tfl.ops import TflOp
from qcompiler.dialects.tfl.view import entry_ops
from qcompiler.errors import InputError, ModelError
from qcompiler.passes.settings import configuration
from qcompiler.passes.tfl.repairs.edit import Deferred, Edit, is_alike
from qcompiler.passes.tfl.repairs.faults import Fault, faults_of
from qcompiler.passes.tfl.repairs.interface import Interface

if TYPE_CHECKING:
    from qcompiler.passes.tfl.repairs.repair import Repair

_MOST_NESTED = 6
"""Repairs of the nodes that a repair has made."""


class Applied(NamedTuple):
    """A repair at one place of the source model."""

    repair: Repair
    subgraph: str
    node: int | None = None
    op: str = ""


class Extremes(NamedTuple):
    """Of a tensor's magnitudes, zeros aside."""

    least: float
    most: float


Probe = Callable[[str], Mapping[int, Extremes]]
"""Gives a source subgraph's float sums and what they add up, by tensor, on the proof's inputs."""


class Mender:
    """The module must have a target, and `tfl-fold` must have run."""

    def __init__(
        self, module: ModuleOp, left_out: Collection[Applied] = (), probe: Probe | None = None
    ) -> None:
        self.module, self.left_out, self._probe = module, left_out, probe
        self.settings, self.registry = configuration(module)
        self.applied: list[Applied] = []
        self.errors: dict[Applied, str] = {}
        self.makers: dict[Operation, Applied] = {}
        self.interfaces: defaultdict[str, Interface] = defaultdict(Interface)
        self.added: list[Operation] = []
        """The ops that builders have added since the last repair was kept."""
        self.weights: dict[Hashable, Deferred] = {}
        self.entries = entry_ops(module)
        self.origins: dict[tuple[Any, int], int] = {
            (op, at): index
            for subgraph in self.entries
            for op in subgraph.block.ops
            if isinstance(op, tfl.NodeOp)
            for at, (index, _) in enumerate(op.names)
        }
        """The source model's tensor whose values an op's result holds, for the proof."""
        self._faults: dict[Operation, tuple[tuple[SSAValue, ...], list[Fault]]] = {}
        self._named = {
            (op.text("subgraph"), index)
            for op in module.ops
            if isinstance(op, tfl.SignatureOp)
            for index in op.indices("outputs").values()
        }

    def faults(self, op: tfl.NodeOp) -> list[Fault]:
        operands = tuple(op.operands)
        if op not in self._faults or self._faults[op][0] != operands:
            self._faults[op] = operands, faults_of(op, self.settings, self.registry)
        return self._faults[op][1]

    def is_plugins(self, op: tfl.NodeOp) -> bool:
        """Tell whether LiteRT's plugin takes a node, though its compile may then fail."""
        return self.settings.runtime == "litert" and all(own.is_fatal for own in self.faults(op))

    def seen(self, value: Any) -> Extremes | None:
        """Return how far a sum, or what it adds up, has ranged in the source model."""
        index = self.origins.get((value.owner, value.index))
        if index is None or not self._probe:
            return None
        return self._probe(value.owner.parent_op().symbol).get(index)

    def has_shaped(self, subgraph: tfl.SubgraphOp) -> bool:
        """Tell whether a repair has built this subgraph's sizes into it."""
        return any(a.repair.needs_shapes and a.subgraph == subgraph.symbol for a in self.applied)

    def visit(
        self, op: Operation, repairs: Sequence[Repair], rewriter: PatternRewriter, depth: int = 0
    ) -> bool:
        """Apply the first of the repairs that works on a node."""
        if not isinstance(op, tfl.NodeOp) or not isinstance(op.parent_op(), tfl.SubgraphOp):
            return False
        for own in repairs:
            if pending := self.try_on(op, own, repairs, rewriter, depth):
                made = [new for new in self.added[pending.first_op :] if new.parent]
                self.replace(pending.values, made, Edit(self, rewriter, op))
                if not op.results or not any(result.uses for result in op.results):
                    self._erase(op, rewriter)
                if not depth:
                    self.makers |= dict.fromkeys(self.added, self.applied[pending.first_entry])
                    self.added.clear()
                return True
        return False

    def try_on(
        self,
        op: tfl.NodeOp,
        repair: Repair,
        others: Sequence[Repair],
        rewriter: PatternRewriter,
        depth: int = 0,
    ) -> Transaction | None:
        """Build a replacement beside the node. `undo` takes it away again."""
        if (repair.ops and op.op not in repair.ops) or (
            repair.when == "refused" and not self.faults(op)
        ):
            return None
        subgraph = cast(tfl.SubgraphOp, op.parent_op())
        entry = Applied(repair, subgraph.symbol, (*nodes_of(op.location), None)[0], op.op)
        if entry in self.left_out or (repair.needs_shapes and not self.has_shapes(op)):
            return None
        pending = Transaction({}, len(self.added), len(self.applied))
        self.applied += [entry] if not depth or repair.allow else []
        b = Edit(self, rewriter, op)
        try:
            built = repair.build(op, b)
            values = None if built is None else _fitted(op, built, b)
        except Exception as error:
            values = None
            # For a built-in repair, the builder has found that the operands do not suit a new op.
            if not (isinstance(error, ModelError) and repair.is_builtin):
                self.note_error(entry, error)
        if values is not None:
            holder = tfl.ReturnOp(operands=[*values.values()])  # It follows nested repairs.
            for new in reversed(self.added[pending.first_op :]):
                self.erase_if_dead(new, rewriter)
            is_better = repair.when == "always" or self._settle(
                op, pending, others, rewriter, depth
            )
            pending.values.update(zip(values, holder.operands, strict=True))
            holder.drop_all_references()
            if is_better:
                return pending
        self.undo(pending)
        return None

    def note_error(self, entry: Applied, error: Exception) -> None:
        """A repair that trips over an odd node is left out. Bad samples stop everything."""
        if isinstance(error, InputError):
            raise error
        first_line = str(error).partition("\n")[0]
        self.errors[entry] = f"the repair failed: {type(error).__name__}: {first_line}"

    def undo(self, pending: Transaction) -> None:
        for op in self.added[pending.first_op :]:
            if op.parent:
                op.parent.detach_op(op)
                op.drop_all_references()
        del self.added[pending.first_op :], self.applied[pending.first_entry :]

    def replace(
        self, values: Mapping[SSAValue, SSAValue], made: Collection[Operation], b: Edit
    ) -> None:
        """A new value takes the old one's index and name."""
        fresh: set[SSAValue] = {result for op in made for result in op.results}
        for old, new in values.items():
            owner = cast(TflOp, old.owner)
            is_returned = any(isinstance(use.operation, tfl.ReturnOp) for use in old.uses)
            can_stand_in = is_returned and isinstance(new.owner, tfl.NodeOp)
            if new not in fresh and self._is_edge(old) and (not can_stand_in or self._is_edge(new)):
                new = b.at(owner).copied(new, tfl.type_of(old))
                fresh.add(new)
            if new in fresh and owner.names:
                heir = cast(TflOp, new.owner)
                names = list(heir.names or [(-1, "")] * len(heir.results))
                names[heir.results.index(cast(Any, new))] = owner.names[cast(Any, old).index]
                heir.names = names
            if new in fresh:
                new.name_hint = old.name_hint
            if new in fresh and (place := (owner, cast(Any, old).index)) in self.origins:
                self.origins[new.owner, cast(Any, new).index] = self.origins[place]
            fresh.discard(new)
            old.replace_all_uses_with(new)
            owner.names = [
                (-1, "") if own is old else n
                for own, n in zip(owner.results, owner.names, strict=False)
            ]
        for old in values:
            self.erase_if_dead(old.owner, b.rewriter)

    def erase_if_dead(self, op: object, rewriter: PatternRewriter | None = None) -> None:
        if self.is_dead(op):
            self._erase(cast(Operation, op), rewriter)

    def _erase(self, op: Operation, rewriter: PatternRewriter | None) -> None:
        """Erase an op, and all that only it has used."""
        pending = [op]
        while pending:
            if (dead := pending.pop()).parent:
                owners = [value.owner for value in dead.operands]
                (rewriter or PatternRewriter(dead)).erase(dead)
                pending += cast(list[Operation], [*filter(self.is_dead, owners)])

    def is_dead(self, op: object) -> bool:
        if not isinstance(op, TflOp) or not op.parent or not is_trivially_dead(op):
            return False
        return not any(map(self._is_edge, op.results))

    def _is_edge(self, value: SSAValue) -> bool:
        """A signature may name a tensor that its subgraph does not return."""
        op = cast(TflOp, value.owner)
        if any(
            isinstance(use.operation, tfl.ReturnOp) and use.operation.parent for use in value.uses
        ):
            return True
        symbol = getattr(op.parent_op(), "symbol", None)
        return bool(op.names) and (symbol, op.names[cast(Any, value).index][0]) in self._named

    def _settle(
        self,
        op: tfl.NodeOp,
        pending: Transaction,
        repairs: Sequence[Repair],
        rewriter: PatternRewriter,
        depth: int,
    ) -> bool:
        """Repair the new nodes in turn, and tell whether they fare better than the old one."""
        old = self.faults(op)
        was_fatal = any(fault.is_fatal for fault in old)
        needed = [own for own in repairs if own.when == "refused"] * (depth < _MOST_NESTED)
        left: list[Fault] = []
        at = pending.first_op
        while at < len(self.added):
            new, at = self.added[at], at + 1
            if not (isinstance(new, tfl.NodeOp) and new.parent and self.faults(new)):
                continue
            # A reshape of many dimensions goes away once its neighbours are repaired too.
            is_adapter = new.op == "RESHAPE" and self.faults(new) == [Fault("max-rank")]
            if is_adapter and op.op != "RESHAPE":
                continue
            if is_adapter or not self.visit(new, needed, rewriter, depth + 1):
                left += self.faults(new)
            if len(left) >= max(len(old), 1) and not was_fatal:
                return False
        return sum(f.is_fatal for f in left) < max(sum(f.is_fatal for f in old), 1)

    def has_shapes(self, op: tfl.NodeOp) -> bool:
        """A loop's body may be given other shapes than it has stored."""
        types = (value.type for value in (*op.operands, *op.results))
        is_dynamic = any(isinstance(own, tfl.TensorType) and own.data.is_dynamic for own in types)
        return op.parent_op() in self.entries and not is_dynamic


class Transaction(NamedTuple):
    values: dict[SSAValue, SSAValue]
    """The new value for each old one."""
    first_op: int
    first_entry: int


def _fitted(op: tfl.NodeOp, built: Any, b: Edit) -> dict[SSAValue, SSAValue]:
    if not isinstance(built, Mapping):
        values = [built] if isinstance(built, SSAValue) else list(built)
        if len(values) != len(op.results):
            raise ModelError(f"a repair gave {len(values)} values for {len(op.results)} results")
        built = dict(zip(op.results, values, strict=True))
    for old, new in built.items():
        wanted, given = tfl.type_of(old), tfl.type_of(new)
        if (wanted.element, math.prod(wanted.shape)) != (given.element, math.prod(given.shape)):
            raise ModelError(f"a repair of {op.op} gave {given} in place of {wanted}")
    return {
        old: new if is_alike(kind := tfl.type_of(old), tfl.type_of(new)) else b.retyped(new, kind)
        for old, new in built.items()
    }
