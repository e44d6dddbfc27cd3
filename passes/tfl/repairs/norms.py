"""Spelled-out norms become composites, which the NPU runs as one op with float32 statistics.

Spelled out, a square saturates once its value passes 362, and loses digits under 0.008.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Block, Region, SSAValue

from qcompiler.dialects import tfl
from qcompiler.dialects.tfl.ops import subgraph_named
from qcompiler.dialects.tfl.view import View, positions_of, subgraph_ops
from qcompiler.passes.lowering.norms import Norm
from qcompiler.passes.lowering.operands import integers
from qcompiler.passes.lowering.spelled_norms import Algebra, search, spelled_norms
from qcompiler.passes.tfl.inline import inline_composites
from qcompiler.passes.tfl.repairs.edit import Edit, element_of, shape_of
from qcompiler.passes.tfl.repairs.repair import WHOLE_SUBGRAPH, Replacement, repair
from qcompiler.qhpi import Array
from qcompiler.tflite.records import Node, Shape, Tensor


class _OverAxes(Algebra):
    """The algebra of rows that lie along any axes. Coefficients keep their shapes."""

    def __init__(self, source: Tensor, axes: set[int]) -> None:
        super().__init__(source)
        self.kept = tuple(1 if axis in axes else n for axis, n in enumerate(source.shape))
        self._channels = self._size // math.prod(self.kept)

    def _is_whole(self, tensor: Tensor) -> bool:
        return tensor.shape == self._source.shape

    def _spreads_over_rows(self, tensor: Tensor) -> bool:
        return (1,) * (len(self.kept) - len(tensor.shape)) + tensor.shape == self.kept

    def _sums_rows(self, node: Node) -> bool:
        return _axes(node) == {at for at, n in enumerate(self.kept) if n != self._source.shape[at]}

    def _keeps_coefficients(self, reshape: Node, value: Any) -> bool:
        return all(factor.size == 1 for factor in value.values())

    def _coefficient(self, values: Array, result: Tensor) -> Array | None:
        return values if self._is_whole(result) or self._spreads_over_rows(result) else None


def _axes(total: Node) -> set[int]:
    shape = total.input(0).shape
    axes = integers(total, 1) if total.input(1).is_constant and shape else ()
    return {axis % len(shape) for axis in axes if shape[axis] > 1}


def _algebra_for(source: Tensor, total: Node) -> _OverAxes | None:
    axes = _axes(total)
    is_new = axes and axes != {len(source.shape) - 1} and source.shape == total.input(0).shape
    return _OverAxes(source, axes) if is_new else None


class _Form(NamedTuple):
    """The shape in which a composite sees the norm's input."""

    shape: Shape
    is_instance: bool = False
    """Whether each channel of an image has a mean, in place of each row."""


def _form(norm: Norm, kept: Shape) -> _Form | None:
    """Return None for axes that a composite reaches only through a transpose."""
    shape = norm.source.shape
    axes = [axis for axis, size in enumerate(kept) if size != shape[axis]]
    first, end = axes[0], axes[-1] + 1
    if math.prod(kept[first:end]) > 1:
        return None
    outer, inner = math.prod(shape[:first]), math.prod(shape[end:])
    if inner > 1:
        image = (outer, math.prod(shape[first : end - 1]), shape[end - 1], inner)
        return _Form(image, True) if norm.op == "LayerNorm" else None
    is_plain = first == len(shape) - 1 and 2 <= len(shape) <= 4
    return _Form(shape if is_plain else (1, outer, math.prod(shape[first:])))


def _body(b: Edit, norm: Norm, form: _Form, operands: list[SSAValue]) -> str:
    """Add the subgraph that LiteRT runs for the composite, and return its symbol."""
    module, block = b.mender.module, Block(arg_types=[value.type for value in operands])
    subgraphs, symbol = subgraph_ops(module), norm.op.lower()
    while subgraph_named(module, symbol := f"{symbol}_{len(subgraphs)}"):
        pass
    body = tfl.SubgraphOp(properties={"sym_name": StringAttr(symbol)}, regions=[Region(block)])
    block.add_op(end := tfl.ReturnOp())
    module.body.block.insert_op_after(body, subgraphs[-1])
    (x, gamma, *beta), b = block.args, b.at(end)
    axes = [1, 2] if form.is_instance else [len(form.shape) - 1]
    x = b.sub(x, b.mean(x, axes, keep_dims=True)) if beta else x
    variance = b.mean(b.mul(x, x), axes, keep_dims=True)
    y = b.mul(b.mul(x, b.rsqrt(b.add(variance, norm.epsilon))), gamma)
    end.operands = [b.add(y, *beta) if beta else y]
    return symbol


def _composite(b: Edit, x: SSAValue, norm: Norm, form: _Form) -> SSAValue:
    from flatbuffers import flexbuffers

    shape, depth, is_centred = shape_of(x), form.shape[-1], norm.op == "LayerNorm"
    gamma, beta = (values.astype(np.float32) for values in (norm.gamma, norm.beta))
    # The composite takes one number for each channel. Any other gain or offset comes after it.
    is_inside = all(v.size == 1 or v.size == v.shape[-1] == depth for v in (gamma, beta))
    inner = [gamma, beta] if is_inside else [np.float32(1), np.float32(0)]
    constants = [b.constant(np.broadcast_to(v.ravel(), depth)) for v in inner[: 1 + is_centred]]
    operands = [b.reshaped(x, form.shape), *constants]
    attributes: dict[str, float] = {"epsilon": norm.epsilon}
    if is_centred:
        groups = depth if form.is_instance else 1
        attributes |= {"num_groups": groups, "channel_axis": len(form.shape) - 1}
    y = b.stablehlo_composite(
        *operands,
        result=operands[0].type,
        name="odml.group_norm" if is_centred else "odml.rms_norm",
        composite_attributes=flexbuffers.Dumps(attributes),
        decomposition_subgraph_index=_body(b, norm, form, operands),
    )
    y = b.reshaped(y, shape)
    y = y if is_inside else b.mul(y, gamma)
    y = b.add(y, beta) if beta.any() and not (is_inside and is_centred) else y
    return b.reshaped(y, norm.result.shape)


@repair(
    WHOLE_SUBGRAPH,
    "make spelled-out norms composites, whose squares cannot saturate",
    when="always",
)
def norms_as_composites(subgraph: Any, b: Edit) -> Replacement:
    """MUL(x, RSQRT(MEAN(x * x) + epsilon)), in any spelling -> odml.rms_norm or odml.group_norm"""
    mender, ops = b.mender, subgraph.block.ops
    if not b.is_fp16 or not any(isinstance(op, tfl.MeanOp | tfl.SumOp) for op in ops):
        return False
    view = View(subgraph, positions_of(mender.module))
    nodes = [n for n in view.subgraph.nodes if not any(t.is_dynamic for t in n.outputs)]
    found = {last: (own.norm, axes.kept) for last, own, axes in search(nodes, _algebra_for)}
    found |= {
        last: (own.norm, (*own.norm.source.shape[:-1], 1))
        for last, own in spelled_norms(nodes).items()
    }
    results = (result for op in view.ops for result in op.results)
    values = {view.tensor(value): value for value in (*subgraph.inputs, *results)}
    for op in reversed(view.ops):  # The last step of a norm leaves the earlier ones unused.
        if op.parent and view.nodes[op] in found and element_of(op.result) == "FLOAT32":
            norm, kept = found[view.nodes[op]]
            if form := _form(norm, kept):
                y = _composite(here := b.at(op), values[norm.source], norm, form)
                mender.replace({op.result: y}, mender.added, here)
    inline_composites(mender.module)
    return bool(mender.added)
