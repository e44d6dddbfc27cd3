"""What a rewrite pattern on the `tfl` dialect builds with. `docs/ir.md` has an example."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import (
    GreedyRewritePatternApplier,
    PatternRewriter,
    PatternRewriteWalker,
    RewritePattern,
)
from xdsl.rewriter import InsertPoint

from qcompiler.dialects import tfl
from qcompiler.dialects.locations import fused, nodes_of
from qcompiler.dialects.tfl.importer import data_op
from qcompiler.dialects.tfl.nodes import BUILTINS
from qcompiler.dialects.tfl.ops import TflOp
from qcompiler.dialects.tfl.types import Names, NamesAttr
from qcompiler.errors import ModelError
from qcompiler.passes.lowering.table import builtin_lowerings
from qcompiler.passes.tfl.plugin.forms import COMPARISONS
from qcompiler.tflite.records import Node

Operand = SSAValue | ArrayLike | None
"""An array, a list or a number becomes a constant. None leaves an optional operand out."""


class Builder:
    """Builds ops in front of `op`, or with `after` behind it. They take its location.

    Each builtin is a method: `b.add(x, 1.0, fused_activation_function="RELU")` returns the result.
    It has the type of the op's data operand, and the shape that the op gives. The keywords
    `element`, `shape` and `quantization` change that, and `result` gives whole types.
    """

    def __init__(
        self, rewriter: PatternRewriter, op: Operation, *others: Operation, after: bool = False
    ) -> None:
        """`others` are further ops whose work the new ones take over."""
        self._rewriter, self._op = rewriter, op
        self._location = fused(own.location for own in (op, *others))
        self._place = InsertPoint.before(op.next_op or op) if after else InsertPoint.before(op)
        self._made: set[object] = set()

    def constant(
        self, values: ArrayLike, element: Any = None, quantization: Any = None, name: str = ""
    ) -> SSAValue:
        """`values` are the stored ones, and are copied. Python's numbers take 32 bits."""
        array = np.asarray(values)
        if element is None and not isinstance(values, np.ndarray | np.generic):
            element = (
                {"i": "INT32", "f": "FLOAT32"}.get(array.dtype.kind) if array.size else "INT32"
            )
        own = tfl.TensorType.of(
            array.dtype if element is None else element, array.shape, quantization
        )
        tensor = own.tensor(name=name)
        tensor.data = np.array(array, own.dtype, order="C")
        if own.dtype.kind != "f" and not np.array_equal(tensor.data, array):
            raise ModelError(f"these values do not fit {own.element}: {np.ravel(array)[:8]}")
        tensor.data.flags.writeable = False
        return self._insert(data_op(tensor)).results[0]

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.upper() not in BUILTINS:
            raise AttributeError(f"TFLite has no builtin {name.upper()}")
        return partial(self.builtin, name.upper())

    def builtin(self, op: str, /, *operands: Operand, result: Any = None, **keywords: Any) -> Any:
        """Return the op's result, or a tuple if it has several."""
        changes = {
            k: keywords.pop(k) for k in ("element", "shape", "quantization") if k in keywords
        }
        kind = tfl.op_class(op)
        values = self._values(operands, kind.OPERANDS.names)
        if result is None:
            untyped = kind(*values, result=(), **keywords)
            result = _result_types(untyped, changes, (*nodes_of(self._location), -1)[0])
            untyped.erase()
        return self._results(kind(*values, result=result, **keywords))

    def custom(self, op: str, /, *operands: Operand, result: Any, options: bytes = b"") -> Any:
        values = self._values(operands, ())
        return self._results(tfl.CustomOp(op, *values, result=result, custom_options=options))

    def replace(self, *values: SSAValue) -> None:
        """Replace the op's results, and erase it. New values take their names over."""
        old = self._op
        for value, name in zip(values, old.names if isinstance(old, TflOp) else (), strict=False):
            if value.owner in self._made and isinstance(owner := value.owner, TflOp):
                names = owner.names or [(-1, "")] * len(owner.results)
                pairs = zip(owner.results, names, strict=True)
                owner.names = [name if own is value else kept for own, kept in pairs]
        for value, result in zip(values, old.results, strict=False):
            if value.owner in self._made:
                value.name_hint = result.name_hint
        self._rewriter.replace(old, [], values)

    def redirect(self, old: SSAValue, new: SSAValue) -> None:
        """Have the readers of `old` read `new`, apart from the ops that were built here."""
        self._rewriter.replace_uses_with_if(old, new, lambda use: use.operation not in self._made)

    def _values(self, operands: Sequence[Operand], names: Sequence[str]) -> list[SSAValue]:
        """A Python number beside a tensor, as in `b.mul(x, 2)`, takes that tensor's type."""
        sides = [at for at, name in enumerate(names[: len(operands)]) if name in ("lhs", "rhs")]
        partners = [tfl.type_of(v) for at in sides if isinstance(v := operands[at], SSAValue)]
        values = []
        for at, operand in enumerate(operands):
            if operand is None:
                operand = self._insert(tfl.NoValueOp()).results[0]
            elif not isinstance(operand, SSAValue):
                is_plain = not isinstance(operand, np.ndarray | np.generic)
                like = partners[0] if partners and at in sides and is_plain else None
                if like and like.quantization:
                    raise ModelError(f"{operand} needs a scale: make it with `constant`")
                operand = self.constant(operand, like and like.element)
            values.append(operand)
        return values

    def _results(self, op: tfl.NodeOp) -> Any:
        op.location = self._location
        for result in op.results:
            result.name_hint = op.name.removeprefix("tfl.")
        self._insert(op)
        return op.results[0] if len(op.results) == 1 else tuple(op.results)

    def _insert(self, op: Operation) -> Operation:
        self._made.add(op)
        return self._rewriter.insert(op, self._place)


def _result_types(op: tfl.NodeOp, changes: dict[Any, Any], index: int) -> list[tfl.TensorType]:
    data = getattr(op, "input", None) or getattr(op, "lhs", None) or next(iter(op.operands), None)
    lowering = builtin_lowerings().get(op.op)
    if data is None or not (lowering or "shape" in changes):
        raise ModelError(f"give the result of {op.name} with `shape=` or `result=`")
    like = tfl.type_of(data).data
    element = (
        "BOOL" if op.op in COMPARISONS.split() else "FLOAT32" if op.op == "DEQUANTIZE" else None
    )
    element = element or op.options.get("output_type") or op.options.get("out_type")
    base = tfl.TensorType.of(like.element, (), like.quantization)
    if element:
        base = base.replace(element=element, quantization=None)
    base = base.replace(**changes)
    count = op.OPERANDS.results or op.options.get("num_splits") or op.options.get("num") or 1
    if "shape" in changes or not lowering:
        return [base] * count
    inputs = tuple(
        replace(tfl.type_of(value).tensor(at), data=tfl.values_of(value)) if value else None
        for at, value in enumerate(op.inputs)
    )
    outputs = tuple(base.tensor() for _ in range(count))
    if (shapes := lowering.shapes(Node(index, op.op, inputs, outputs, op.options))) is None:
        raise ModelError(f"the shape of {op.name} rests on data: give it with `shape=`")
    return [base.replace(shape=shape) for shape in shapes]


def add_input(subgraph: tfl.SubgraphOp, type: tfl.TensorType, name: str) -> SSAValue:
    """Give a subgraph, and its signatures, one more input."""
    _add_edge(subgraph, "inputs", name)
    return subgraph.block.insert_arg(type, len(subgraph.inputs))


def add_output(subgraph: tfl.SubgraphOp, value: SSAValue, name: str) -> None:
    """Give a subgraph, and its signatures, one more output."""
    _add_edge(subgraph, "outputs", name)
    cast(Operation, subgraph.block.last_op).operands = (*subgraph.outputs, value)


def _add_edge(subgraph: tfl.SubgraphOp, side: str, name: str) -> None:
    ops = (op for op in subgraph.walk() if isinstance(op, TflOp))
    taken = (
        own for op in ops for key in ("names", "inputs", "outputs") for own in op.tensor_names(key)
    )
    index = 1 + max((at for at, _ in taken), default=-1)
    names = subgraph.tensor_names(side) or ((-1, ""),) * len(getattr(subgraph, side))
    subgraph.properties[side] = NamesAttr(Names((*names, (index, name))))
    for op in cast(Block, subgraph.parent).ops:
        if isinstance(op, tfl.SignatureOp) and op.text("subgraph") == subgraph.symbol:
            op.set_indices(side, op.indices(side) | {name: index})


@dataclass(frozen=True, init=False)
class Patterns(ModulePass):
    """A pass that applies patterns until none matches, and erases what they leave unused."""

    name = "patterns"
    patterns: tuple[RewritePattern, ...]

    def __init__(self, *patterns: RewritePattern) -> None:
        object.__setattr__(self, "patterns", patterns)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        PatternRewriteWalker(GreedyRewritePatternApplier([*self.patterns])).rewrite_module(op)


def rewrite(module: ModuleOp, *patterns: RewritePattern) -> None:
    Patterns(*patterns).apply(Context(), module)
