"""Runs the packages' rewrites: early ones on whole ops, and late ones on tiles.

    %p = qhpi.op "q::QNN_Pad"(%x, ...) loc("0:p")
    %y = qhpi.op "q::QNN_Conv2d"(%p, ...) loc("1:y")
becomes
    %y = qhpi.op "q::HmxConv"(%x, ...) loc(fused["1:y", "0:p"])
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from msgspec import Struct

from qcompiler.passes.qhpi.conversions import CAST, cancel_casts, convert_for_kernels
from qcompiler.passes.qhpi.graph.callbacks import build, check_results, failure
from qcompiler.passes.qhpi.graph.model import Graph
from qcompiler.passes.qhpi.graph.nodes import Node, Value, walk
from qcompiler.passes.qhpi.graph.passes import GraphPass
from qcompiler.passes.qhpi.graph.provenance import merged
from qcompiler.passes.qhpi.tiling.grid import Resolver
from qcompiler.qhpi.package import Pattern
from qcompiler.runtime.program import PACKAGE_STAGE

_MOST_REWRITES = 64
"""How often one op's replacements may be rewritten again, before that counts as a loop."""


@dataclass(frozen=True)
class EarlyRewritePass(GraphPass):
    name = "qhpi-early-rewrite"

    def transform(self, graph: Graph) -> None:
        """Packages go first, so that they see ops as lowering made them."""
        if len(graph.registry.packages) > 1:
            rewrite(graph, _of_plugins)
            rewrite(graph, _conversions)
        rewrite(graph, lambda op: [] if op.is_plugin_op else _own(op, "early_rewrite"))


@dataclass(frozen=True)
class LateRewritePass(GraphPass):
    name = "qhpi-late-rewrite"

    def transform(self, graph: Graph) -> None:
        if rewrite(graph, lambda op: _own(op, "late_rewrite")):
            _resolve_views(graph)


def taken_by_plugins(graph: Graph) -> set[int]:
    """Rewrite a graph as packages would, and return the source nodes that they take."""
    rewrite(graph, _of_plugins)
    return {note.node for note in graph.notes if note.stage == PACKAGE_STAGE}


class _Rewrite(Struct, frozen=True):
    stage: str
    call: Callable[[Node], object]
    owner: str = ""
    """The op whose callback it is, if that is not the one that it rewrites."""


def _own(op: Node, stage: str) -> list[_Rewrite]:
    return [_Rewrite(stage, call)] if (call := getattr(op.info, stage)) else []


def _of_plugins(op: Node) -> list[_Rewrite]:
    patterns = op.graph.registry.patterns.get(op.kind, ())
    own = _own(op, "early_rewrite") if op.is_plugin_op else []
    return [
        *(_Rewrite("patterns", partial(_tried, pattern), owner) for owner, pattern in patterns),
        *own,
    ]


def _tried(pattern: Pattern, op: Node) -> object:
    return op if (made := pattern(op)) is None else made


def _conversions(op: Node) -> list[_Rewrite]:
    if op.kind == CAST:
        return [_Rewrite("conversion", cancel_casts)]
    return [_Rewrite("conversion", convert_for_kernels)] if op.is_plugin_op else []


def _resolve_views(graph: Graph) -> None:
    """Turn the slices and concatenations that rewrites made into views of tiles again."""
    resolver = Resolver()
    for node in graph.nodes():
        if node.is_package_op or node is graph.sink:
            node.operands = [resolver.view(operand) for operand in node.operands]
        elif node.results[0].regions:
            resolver.propagate_regions(node.results[0])
    graph.ops = [node for node in graph.nodes() if node.is_package_op]


def rewrite(graph: Graph, rewrites: Callable[[Node], list[_Rewrite]]) -> bool:
    """Offer every op to its rewrites, producers first, and tell whether any was replaced.

    New ops take their root's place in line.
    """
    if not any(map(rewrites, graph.ops)):
        return False
    live = set(graph.link())
    pending = [(op, 0) for op in reversed(graph.ops)]
    settled = []
    while pending:
        op, depth = pending.pop()
        if op not in live:
            continue
        for own in rewrites(op):
            stage, owner = own.stage, own.owner
            if (results := build(op, stage, own.call, owner=owner)) != op.results:
                break
        else:
            settled.append(op)
            continue
        if depth == _MOST_REWRITES:
            problem = "it never settles: return the op itself to leave it as it is"
            raise failure(op, stage, problem, owner)
        check_results(op, stage, results, owner)
        pending += [(new, depth + 1) for new in reversed(_replace(op, results, live, stage, owner))]
    before, graph.ops = graph.ops, [op for op in settled if op in live]
    return graph.ops != before


def _replace(op: Node, results: list[Value], live: set[Node], stage: str, owner: str) -> list[Node]:
    """Put `results` in the place of `op`'s, and return the package ops that are new."""
    fresh = list(walk((result.op for result in results), live))
    for node in fresh:
        for operand in node.operands:
            if operand.op is op:
                raise failure(op, stage, "its replacement reads the op that it replaces", owner)
            operand.users.append(node)
    for old, new in zip(op.results, results, strict=True):
        for user in old.users:
            user.operands = [new if operand is old else operand for operand in user.operands]
        new.users += old.users
        new.regions += old.regions
        old.users = []
    absorbed = _release(op, live)[1:]
    new_ops = [node for node in fresh if node.is_package_op and node in live]
    for node in new_ops:
        node.sources = merged([other.sources for other in (node, op, *absorbed)], op.sources)
    made = " + ".join(dict.fromkeys(node.kind for node in new_ops)) or "nothing"
    op.graph.note(op.sources, stage, f"{op.kind} became {made}")
    primary = (new_ops[-1] if new_ops else op).sources[:1]
    for other in (op, *absorbed):
        if primary and other.sources[:1] != primary:
            op.graph.note(other.sources, stage, f"fused with node {primary[0]}")
    taker = owner or (op.kind if op.is_plugin_op and stage == "early_rewrite" else "")
    for source in (source for node in (op, *absorbed) for source in node.sources if taker):
        op.graph.note([source], PACKAGE_STAGE, taker)
    return new_ops


def _release(op: Node, live: set[Node]) -> list[Node]:
    """Drop an op and whatever only it needed, and return the package ops among those."""
    dead = [op]
    live.remove(op)
    for node in dead:
        for operand in node.operands:
            operand.users.remove(node)
            producer = operand.op
            if producer in live and not any(result.users for result in producer.results):
                live.remove(producer)
                dead.append(producer)
    return [node for node in dead if node.is_package_op]
