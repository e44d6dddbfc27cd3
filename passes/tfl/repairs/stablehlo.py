"""The StableHLO ops that PyTorch's exporter leaves in a file. The plugin takes none of them."""

import math
from typing import Any, cast

import numpy as np

from qcompiler.dialects import tfl
from qcompiler.dialects.tfl.ops import subgraph_named
from qcompiler.passes.tfl.repairs.edit import Edit, around, element_of, shape_of, with_size
from qcompiler.passes.tfl.repairs.indexing import flat_indices
from qcompiler.passes.tfl.repairs.repair import Replacement, repair

_TWINS = {"ADD": "ADD", "MULTIPLY": "MUL", "MAXIMUM": "MAXIMUM", "MINIMUM": "MINIMUM"}
_MOST_MATCHES = 1 << 22


@repair(" ".join(f"STABLEHLO_{op}" for op in _TWINS), "write as TFLite's own op")
def stablehlo_arithmetic(op: Any, b: Edit) -> Replacement:
    """STABLEHLO_ADD(x, y) -> ADD(x, y)"""
    if op.result.type.quantization:
        return None
    return b.builtin(_TWINS[op.op.removeprefix("STABLEHLO_")], *op.inputs, result=op.result.type)


@repair("STABLEHLO_PAD", "write as GATHER from the data and its padding")
def stablehlo_pad(op: Any, b: Edit) -> Replacement:
    """STABLEHLO_PAD(x, value) -> GATHER(PADV2(x, value)) for each axis with gaps, or PADV2 alone"""
    x, fill = op.inputs
    steps = zip(op.edge_padding_low, op.edge_padding_high, op.interior_padding, strict=True)
    for axis, (low, high, gap) in enumerate(steps):
        shape, size = shape_of(x), shape_of(op.result)[axis]
        is_plain = not gap and min(low, high) >= 0
        amounts = np.zeros((len(shape), 2), np.int32)
        amounts[axis] = (low, high) if is_plain else (0, 1)
        if amounts.any():
            x = b.padv2(x, amounts, fill, shape=amounts.sum(axis=1) + shape)
        if not is_plain:
            source, rest = np.divmod(np.arange(size) - low, gap + 1)
            is_data = (rest == 0) & (source >= 0) & (source < shape[axis])
            x = b.gathered(x, axis, np.where(is_data, source, shape[axis]))
    return x


@repair("STABLEHLO_SCATTER", "write with a mask of the positions")
def stablehlo_scatter(op: Any, b: Edit) -> Replacement:
    """STABLEHLO_SCATTER(x, indices, new), as `x[:, indices] = new` gives it
    -> SELECT_V2(an index names this position, GATHER(new, the last that does), x)
    """
    if (
        len(op.inputs) != 3
        or element_of(op.inputs[1]) != "INT32"
        or not op.scatter_dims_to_operand_dims
    ):
        return None
    (x, indices, updates), axes = op.inputs, op.scatter_dims_to_operand_dims
    shape, lookups, first = shape_of(x), shape_of(indices)[: op.index_vector_dim], axes[0]
    end = first + len(axes)
    windows = (*range(first), *range(first + len(lookups), len(shape_of(updates))))
    if not (
        axes == op.inserted_window_dims == tuple(range(first, end))
        and op.index_vector_dim >= len(shape_of(indices)) - 1
        and op.update_window_dims == windows
        and shape_of(updates) == (*shape[:first], *lookups, *shape[end:])
    ):
        return None
    flat = around((*shape[:first], math.prod(shape[first:end]), *shape[end:]), first)
    rows, count = flat[1], math.prod(lookups)
    body = cast(tfl.SubgraphOp, subgraph_named(op, op.update_computation_subgraph_index))
    steps = [own.op for own in body.block.ops if isinstance(own, tfl.NodeOp)]
    known = tfl.values_of(indices)
    is_inside = known is not None and ((known >= 0) & (known < shape[first:end])).all()
    if rows * count > _MOST_MATCHES or not (len(axes) == 1 or is_inside):
        return None  # A coordinate that is out of range must not land in another row.
    positions = b.reshaped(flat_indices(b, indices, shape[first:end]), (1, count))
    matches = b.equal(np.arange(rows, dtype=np.int32)[:, None], positions)
    x, updates = b.reshaped(x, flat), b.reshaped(updates, with_size(flat, 1, count))
    if steps in (["STABLEHLO_ADD"], ["ADD"]) and element_of(x) == "FLOAT32":
        return b.add(x, b.batch_matmul(b.cast_to(matches, "FLOAT32"), updates))
    if steps or body.outputs[0] is not body.inputs[1]:
        return None
    numbers = b.mul(b.cast_to(matches, "INT32"), np.arange(1, count + 1, dtype=np.int32))
    last = b.reduce_max(numbers, [1])
    chosen = b.gathered(updates, 1, b.maximum(b.sub(last, 1), 0))
    return b.select_v2(b.reshaped(b.greater(last, 0), (1, rows, 1)), chosen, x)
