"""The plugin's rules for indices, axes and the ops that move data."""

import numpy as np

from qcompiler.passes.lowering.framework import Support
from qcompiler.passes.tfl.plugin.forms import (
    FLOATS,
    INDICES,
    REDUCTIONS,
    SOURCE,
    SWEEP,
    data_of,
    dims_of,
    kind_of,
)
from qcompiler.passes.tfl.runtime_rule import RuleBook
from qcompiler.tflite.records import Node, Shape, Tensor

RULES = RuleBook()


@RULES.rule(
    "scalar-index",
    "GATHER ONE_HOT",
    "Indices must have a dimension.",
    "Give the index the shape [1], and RESHAPE the result.",
    SWEEP,
)
def _scalar_index(node: Node, _: Support) -> str | None:
    indices = node.input(*INDICES[node.op])
    is_lost = not indices.shape and node.output.shape
    return f"{indices} is a scalar" if is_lost else None


@RULES.rule(
    "scalar-result",
    "GATHER_ND STRIDED_SLICE UNPACK",
    "The result must have a dimension.",
    "Keep a dimension of 1, and RESHAPE the result.",
    SWEEP,
)
def _scalar_result(node: Node, _: Support) -> str | None:
    return None if node.output.shape else f"{node.output} is a scalar"


@RULES.rule(
    "same-zero-point",
    "BATCH_TO_SPACE_ND GATHER GATHER_ND SPACE_TO_BATCH_ND TILE TOPK_V2 UNPACK",
    "8-bit results must have the zero point of their data.",
    "Rescale in a QUANTIZE of its own.",
    SWEEP,
)
def _same_zero_point(node: Node, _: Support) -> str | None:
    data = data_of(node)
    if kind_of(data) not in ("int8", "uint8"):
        return None
    found = (t for t in node.outputs if t.type == data.type and t.zero_point != data.zero_point)
    return next((f"{tensor} has another than {data}" for tensor in found), None)


def _broadcasts_to(result: Tensor, *shapes: Shape) -> bool:
    try:
        return np.broadcast_shapes(*shapes) == dims_of(result)
    except ValueError:
        return False


@RULES.rule(
    "update-slice",
    "DYNAMIC_UPDATE_SLICE",
    "The update must be one position along axis 1 of 4 dimensions: the builder makes it a SELECT.",
    "Export caches as [batch, position, head, depth], and update one position at a time.",
    SOURCE,
)
def _update_slice(node: Node, _: Support) -> str | None:
    data, update = node.input(0).shape, node.input(1).shape
    if data[1:] and _broadcasts_to(node.output, (data[1], 1, 1), data, update):
        return None
    return f"it puts {update} into {data}"


@RULES.rule(
    "select-rows",
    "SELECT",
    "The condition must broadcast from the last dimension.",
    "RESHAPE the condition to the data's rank, and use SELECT_V2.",
    SWEEP,
)
def _select_rows(node: Node, _: Support) -> str | None:
    is_taken = _broadcasts_to(node.output, *map(dims_of, node.present_inputs))
    return None if is_taken else f"{node.input(0)} has a value for each row"


@RULES.rule(
    "explicit-axes",
    "GATHER STRIDED_SLICE TRANSPOSE",
    "Every axis must be spelled out: no batch_dims, ellipsis, new axis, short list of bounds, or "
    "negative axis in a permutation.",
    "List each axis, counted from the front, and RESHAPE before or after.",
    f"{SOURCE}, {SWEEP}",
)
def _explicit_axes(node: Node, _: Support) -> str | None:
    for name in ("batch_dims", "ellipsis_mask", "new_axis_mask"):
        if node.options.get(name):
            return f"{name} is {node.options[name]}"
    if node.op == "GATHER":
        return None
    listed = node.input(1).values
    is_short = listed.size < len(node.input(0).shape)
    is_negative = node.op == "TRANSPOSE" and (listed < 0).any()
    return f"{node.input(1)} is {listed.tolist()}" if is_short or is_negative else None


@RULES.rule(
    "axis-count",
    f"{REDUCTIONS} REVERSE_V2",
    "There must be an axis. REVERSE_V2 takes just one, as do REDUCE_MAX and REDUCE_MIN of 5 "
    "dimensions of floats.",
    "Use a node for each axis.",
    f"{SOURCE}, {SWEEP}",
)
def _axis_count(node: Node, _: Support) -> str | None:
    data, axes = node.input(0), node.input(1).data
    if axes is None:
        return None
    count = len({*(axes.ravel() % len(dims_of(data)))})
    is_wide = node.op in ("REDUCE_MAX", "REDUCE_MIN") and data.shape[4:] and kind_of(data) in FLOATS
    is_taken = count == 1 or (count and not is_wide and node.op != "REVERSE_V2")
    return None if is_taken else f"its axes are {axes.tolist()}"


@RULES.rule(
    "one-part", "SPLIT", "There must be two parts or more.", "Remove the node.", SWEEP
)  # fmt: skip
def _one_part(node: Node, _: Support) -> str | None:
    return "it has one result" if len(node.outputs) == 1 else None


@RULES.rule(
    "min-rank",
    "BATCH_TO_SPACE_ND SCATTER_ND SPACE_TO_BATCH_ND",
    "Data that is cut into blocks must have 4 dimensions, and SCATTER_ND's indices at least 2.",
    "Add a dimension of 1 with a RESHAPE.",
    SWEEP,
)
def _min_rank(node: Node, _: Support) -> str | None:
    first, least = node.input(0), 2 if node.op == "SCATTER_ND" else 4
    return f"{first} has {len(first.shape)}" if len(first.shape) < least else None
