"""Applies repairs to a module, each as a transaction that is undone unless it helps."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter
from xdsl.transforms.dead_code_elimination import is_trivially_dead

from qcompiler.dialects import tfl
from qcompiler.dialects.locations import nodes_of
from qcompiler.dialects.tfl.ops import TflOp
from qcompiler.dialects.tfl.view import entry_ops, subgraph_ops
from qcompiler.errors import InputError, ModelError
from qcompiler.passes.settings import configuration
from qcompiler.passes.tfl.fold import forget_results
from qcompiler.passes.tfl.repairs.edit import Deferred, Edit, is_alike
from qcompiler.passes.tfl.repairs.faults import Fault, faults_of
from qcompiler.passes.tfl.repairs.interface import Interface
from qcompiler.passes.tfl.repairs.repair import WHOLE_SUBGRAPH, Repair, builtin_repairs
from qcompiler.tflite.schema import COMPOSITE

_MOST_NESTED = 6
"""Repairs of the nodes that a repair has made."""
_MOST_SWEEPS = 32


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


class SpoiltError(ModelError):
    """A repair of a whole subgraph has failed, and may have left it half edited."""


class Mender:
    """The module must have a target, and `tfl-fold` must have run."""

    def __init__(
        self,
        module: ModuleOp,
        repairs: Iterable[Repair],
        left_out: Collection[Applied] = (),
        probe: Probe | None = None,
    ) -> None:
        self._probe = probe
        self.module, self.repairs, self._left_out = module, list(repairs), left_out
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

    @classmethod
    def of(cls, op: Operation, repairs: Iterable[Repair]) -> "Mender":
        return cls(cast(ModuleOp, op.get_toplevel_object()), repairs)

    def faults(self, op: tfl.NodeOp) -> list[Fault]:
        operands = tuple(op.operands)
        if op not in self._faults or self._faults[op][0] != operands:
            self._faults[op] = operands, faults_of(op, self.settings, self.registry)
        return self._faults[op][1]

    def seen(self, value: Any) -> Extremes | None:
        """Return how far a sum, or what it adds up, has ranged in the source model."""
        index = self.origins.get((value.owner, value.index))
        if index is None or not self._probe:
            return None
        return self._probe(value.owner.parent_op().symbol).get(index)

    def run(self) -> None:
        """What keeps the results is tried before what rounds them."""
        used = _reached(self.module)
        on_nodes = [own for own in self.repairs if WHOLE_SUBGRAPH not in own.ops]
        whole = [own for own in self.repairs if own not in on_nodes]
        always = [own for own in on_nodes if own.when == "always"]
        needed = [own for own in on_nodes if own.when == "refused"]
        exact = [own for own in needed if own.allow != "rounding"]
        faster = [own for own in on_nodes if own.when == "faster"]
        early = [own for own in whole if own.when in ("first", "always")]
        for subgraph in self._judged():
            if subgraph in used and subgraph not in _reached(self.module):
                continue  # The body of a loop that has been unrolled.
            self._visit_whole(subgraph, early)
            self._sweep(subgraph, always)
            self._sweep(subgraph, exact)
            self._sweep(subgraph, needed if needed != exact else [])
            if self.has_shaped(subgraph):
                self._sweep(subgraph, [*needed, *(o for o in on_nodes if o.when == "tidy")])
            self._sweep(subgraph, faster)
            self._visit_whole(subgraph, [own for own in whole if own not in early])
        if self.applied:
            for subgraph in used - _reached(self.module):
                self.module.body.block.erase_op(subgraph)
            for op in [op for own in subgraph_ops(self.module) for op in own.block.ops]:
                if not isinstance(op, tfl.NodeOp):
                    self.erase_if_dead(op)
        forget_results(self.module)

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
    ) -> "Transaction | None":
        """Build a replacement beside the node. `undo` takes it away again."""
        if (repair.ops and op.op not in repair.ops) or (
            repair.when == "refused" and not self.faults(op)
        ):
            return None
        subgraph = cast(tfl.SubgraphOp, op.parent_op())
        entry = Applied(repair, subgraph.symbol, (*nodes_of(op.location), None)[0], op.op)
        if entry in self._left_out or (repair.needs_shapes and not self.has_shapes(op)):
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
            if not (isinstance(error, ModelError) and repair in builtin_repairs()):
                self._note(entry, error)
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

    def _note(self, entry: Applied, error: Exception) -> None:
        """A repair that trips over an odd node is left out. Bad samples stop everything."""
        if isinstance(error, InputError):
            raise error
        first_line = str(error).partition("\n")[0]
        self.errors[entry] = f"the repair failed: {type(error).__name__}: {first_line}"

    def undo(self, pending: "Transaction") -> None:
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
        pending: "Transaction",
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

    def _judged(self) -> list[tfl.SubgraphOp]:
        """The bodies of composites are repaired where they are opened."""
        ops = (op for op in self.module.walk() if isinstance(op, tfl.op_class(COMPOSITE)))
        bodies = {op.callees[0] for op in ops}
        return [
            op for op in subgraph_ops(self.module) if op in self.entries or op.symbol not in bodies
        ]

    def _sweep(self, subgraph: tfl.SubgraphOp, repairs: Sequence[Repair]) -> None:
        """Most nodes are taken as they are, and no other repair names their op."""
        unasked = [own for own in repairs if own.when != "refused"]
        named = {name for own in unasked for name in own.ops or ["any"]}

        def may_match(op: Operation) -> bool:
            if not isinstance(op, tfl.NodeOp) or not op.parent:
                return False
            return bool(named & {op.op, "any"} or (len(unasked) < len(repairs) and self.faults(op)))

        for _ in range(_MOST_SWEEPS if repairs else 0):
            nodes = filter(may_match, list(subgraph.block.ops))
            if not sum(self.visit(op, repairs, PatternRewriter(op)) for op in nodes):
                return

    def _visit_whole(self, subgraph: tfl.SubgraphOp, repairs: Sequence[Repair]) -> None:
        for own in repairs:
            entry, end = Applied(own, subgraph.symbol), cast(Operation, subgraph.block.last_op)
            if entry in self._left_out or (own.needs_shapes and subgraph not in self.entries):
                continue
            try:
                is_changed = own.build(subgraph, Edit(self, PatternRewriter(end), end))
            except Exception as error:
                self._note(entry, error)
                raise SpoiltError(self.errors[entry]) from error
            if is_changed:
                self.applied.append(entry)
                self.makers |= dict.fromkeys(self.added, entry)
            for new in reversed(self.added):
                self.erase_if_dead(new)
            self.added.clear()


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


def _reached(module: ModuleOp) -> set[tfl.SubgraphOp]:
    by_symbol = {op.symbol: op for op in subgraph_ops(module)}
    reached = entry_ops(module)
    for subgraph in reached:
        nodes = (op for op in subgraph.walk() if isinstance(op, tfl.NodeOp))
        reached += {by_symbol[symbol] for op in nodes for symbol in op.callees} - {*reached}
    return {*reached}


def chosen_repairs(allow: Collection[str], users: Iterable[Repair] = ()) -> list[Repair]:
    return [own for own in (*users, *builtin_repairs()) if own.allow in (None, *allow)]
