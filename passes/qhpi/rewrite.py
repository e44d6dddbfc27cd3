"""Runs the packages' rewrites: early ones on whole ops, and late ones on tiles.

    %p = qhpi.op "q::QNN_Pad"(%x, ...) loc("0:p")
    %y = qhpi.op "q::QNN_Conv2d"(%p, ...) loc("1:y")
becomes
    %y = qhpi.op "q::HmxConv"(%x, ...) loc(fused["1:y", "0:p"])
"""

from dataclasses import dataclass

from qcompiler.passes.qhpi.graph.callbacks import build, check_results, failure
from qcompiler.passes.qhpi.graph.ir import GraphPass
from qcompiler.passes.qhpi.graph.model import Graph
from qcompiler.passes.qhpi.graph.nodes import Node, Value, walk
from qcompiler.passes.qhpi.graph.provenance import merged
from qcompiler.passes.qhpi.tiling.grid import Resolver

_MOST_REWRITES = 64
"""How often the offspring of one op may be rewritten in turn, before that counts as a loop."""


@dataclass(frozen=True)
class EarlyRewritePass(GraphPass):
    name = "qhpi-early-rewrite"

    def transform(self, graph: Graph) -> None:
        rewrite(graph, "early_rewrite")


@dataclass(frozen=True)
class LateRewritePass(GraphPass):
    name = "qhpi-late-rewrite"

    def transform(self, graph: Graph) -> None:
        if rewrite(graph, "late_rewrite"):
            _resolve_views(graph)


def _resolve_views(graph: Graph) -> None:
    """Turn the slices and concatenations that rewrites made into views of tiles again."""
    resolver = Resolver()
    for node in graph.nodes():
        if node.is_package_op or node is graph.sink:
            node.operands = [resolver.view(operand) for operand in node.operands]
        elif node.results[0].regions:
            resolver.propagate_regions(node.results[0])
    graph.ops = [node for node in graph.nodes() if node.is_package_op]


def rewrite(graph: Graph, stage: str) -> bool:
    """Offer every op to its callback, producers first, and tell whether any was replaced.

    New ops take their root's place in line.
    """
    if not any(getattr(op.info, stage) for op in graph.ops):
        return False
    live = set(graph.link())
    pending = [(op, 0) for op in reversed(graph.ops)]
    settled = []
    while pending:
        op, depth = pending.pop()
        if op not in live:
            continue
        function = getattr(op.info, stage)
        results = build(op, stage, function) if function else op.results
        if results == op.results:
            settled.append(op)
            continue
        if depth == _MOST_REWRITES:
            raise failure(op, stage, "it never settles: return the op itself to leave it as it is")
        check_results(op, stage, results, [result.definition for result in op.results])
        pending += [(new, depth + 1) for new in reversed(_replace(op, results, live, stage))]
    before, graph.ops = graph.ops, [op for op in settled if op in live]
    return graph.ops != before


def _replace(op: Node, results: list[Value], live: set[Node], stage: str) -> list[Node]:
    """Put `results` in the place of `op`'s, and return the package ops that are new."""
    fresh = list(walk((result.op for result in results), live))
    for node in fresh:
        for operand in node.operands:
            if operand.op is op:
                raise failure(op, stage, "its replacement reads the op that it replaces")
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
        # An op that absorbs its consumer, as a convolution does a RELU, stays primary.
        primaries = [other for other in absorbed if other.kind == node.kind != op.kind]
        node.sources = merged([other.sources for other in (*primaries, op, *absorbed)], op.sources)
    made = " + ".join(dict.fromkeys(node.kind for node in new_ops)) or "nothing"
    op.graph.note(op.sources, stage, f"{op.kind} became {made}")
    for other in absorbed:
        if other.sources[:1] != op.sources[:1] and op.sources:
            op.graph.note(other.sources, stage, f"fused with node {op.sources[0]}")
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
