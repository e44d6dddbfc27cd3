"""Gives each composite its own copy of its body, whose nodes are then lowered like any others.

    %y = tfl.stablehlo_composite(%x) <{name = "odml.gelu", decomposition_subgraph_index = @gelu}>
gains the region
    {^bb0(%a): %b = tfl.gelu(%a)  tfl.return(%b)}

The composite stays one node: a runtime judges it whole, and its body is never split.
"""

from functools import cache

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation
from xdsl.pattern_rewriter import PatternRewriter, PatternRewriteWalker, RewritePattern
from xdsl.rewriter import InsertPoint, Rewriter

from qcompiler.dialects import tfl
from qcompiler.dialects.tfl.ops import returned
from qcompiler.dialects.tfl.view import View, entry_ops, subgraph_ops
from qcompiler.errors import ModelError
from qcompiler.limits import MAX_COMPOSITE_DEPTH, MAX_NODES
from qcompiler.passes.lowering.claims import is_taken
from qcompiler.passes.tfl.support import is_folded
from qcompiler.qhpi.package import Registry
from qcompiler.tflite.schema import COMPOSITE


def inline_composites(module: ModuleOp) -> bool:
    """Tell whether there are any."""
    entries = [op for op in entry_ops(module) if _composites(op.block)]
    pattern = InlineComposite(module) if entries else None
    for entry in entries:
        assert pattern
        if pattern.size(entry.symbol, 0) > MAX_NODES:
            raise ModelError(f"the composites open into more than {MAX_NODES} nodes")
        PatternRewriteWalker(pattern, apply_recursively=False).rewrite_region(entry.regions[0])
    return bool(entries)


def close_claimed(view: View, registry: Registry) -> None:
    """Keep whole the composites that packages take. Their bodies have given their shapes by now."""
    for op, node in view.nodes.items():
        is_computed = op.regions and not is_folded(node)
        if isinstance(op, tfl.NodeOp) and is_computed and is_taken(node, registry):
            op.not_inlined = "an op package takes it whole"


class InlineComposite(RewritePattern):
    def __init__(self, module: ModuleOp) -> None:
        self._bodies = {op.symbol: op.regions[0] for op in subgraph_ops(module)}
        self.size = cache(self._size)

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        if isinstance(op, tfl.op_class(COMPOSITE)):
            self._inline(op, 1)

    def _inline(self, op: tfl.NodeOp, depth: int) -> None:
        body = op.regions[0] if op.regions else self._bodies[op.callees[0]]
        too_deep = f"it lies within {MAX_COMPOSITE_DEPTH} others" * (depth > MAX_COMPOSITE_DEPTH)
        op.not_inlined = too_deep or _obstacle(op, body.block) or ""
        if not op.not_inlined and not op.regions:
            op.add_region(body.clone())
            _copy_constants(op)
            for inner in op.regions[0].walk():
                if isinstance(inner, tfl.NodeOp):
                    inner.location = op.location
            for inner in _composites(op.regions[0].block):
                self._inline(inner, depth + 1)

    def _size(self, symbol: str, depth: int) -> int:
        """Count the nodes that a subgraph opens into, before any is copied."""
        block = self._bodies[symbol].block
        inner = _composites(block) if depth < MAX_COMPOSITE_DEPTH else []
        own = sum(isinstance(op, tfl.NodeOp) for op in block.ops) - len(inner)
        return own + sum(max(self.size(op.callees[0], depth + 1), 1) for op in inner)


def _composites(block: Block) -> list[tfl.NodeOp]:
    return [op for op in block.ops if isinstance(op, tfl.op_class(COMPOSITE))]


def _copy_constants(op: tfl.NodeOp) -> None:
    """Give a body its own copy of each constant that it reads with another scale."""
    body = op.regions[0].block
    for given, own in zip(op.operands, body.args, strict=True):
        if tfl.type_of(given).quantization != tfl.type_of(own).quantization:
            assert isinstance(given.owner, tfl.ConstantOp)
            Rewriter.insert_op(copy := given.owner.clone(), InsertPoint.at_start(body))
            kind = tfl.type_of(given).replace(quantization=tfl.type_of(own).quantization)
            own.replace_all_uses_with(Rewriter.replace_value_with_new_type(copy.results[0], kind))


def _obstacle(op: tfl.NodeOp, body: Block) -> str | None:
    """Say why a body's nodes cannot take the composite's own operands, if they cannot."""
    results = list(returned(body))
    is_alike = (len(op.operands), len(op.results)) == (len(body.args), len(results))
    if not is_alike or not results or None in op.inputs:
        return "its body has other operands than it has"
    for position, result in enumerate(results):
        if result.owner is body:
            return f"its result {position} is one of its inputs, unchanged"
        if not isinstance(result.owner, tfl.NodeOp):
            return f"its result {position} is a constant"
        if result in results[:position]:
            return f"its result {position} repeats an earlier one"
    # LiteRT copies bytes across the edge, so the body reads them with its own scales.
    for side, outer, inner in (("input", op.operands, body.args), ("result", op.results, results)):
        for position, pair in enumerate(zip(outer, inner, strict=True)):
            given, own = map(tfl.type_of, pair)
            if given.element != own.element:
                return f"its {side} {position} is {given.element}, and {own.element} in its body"
            is_constant = isinstance(pair[0].owner, tfl.ConstantOp)
            if given.quantization != own.quantization and not is_constant:
                return f"its {side} {position} has another scale or zero point in its body"
    return None
