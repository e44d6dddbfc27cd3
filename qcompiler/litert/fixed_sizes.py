"""Refuses `input_shapes` for a model that has its old size built into constants.

Exporters turn sizes into constants: `x[:, 1:]` becomes a slice of 63 rows. LiteRT runs such a model
at another size without complaint, on a part of the data. So each node's shapes are compared at both
sizes, and a node must follow its input.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from qcompiler.errors import ModelError, OptionError
from qcompiler.litert.shapes import find_shapes
from qcompiler.tflite.reader import ModelSource
from qcompiler.tflite.records import Model, Node, Shape, Subgraph, Tensor

_REMEDY = "export the model at the new size"
_Shapes = Sequence[Shape]
"""By tensor index."""


def check_resize(source: ModelSource, model: Model, index: int, resized: dict[int, Shape]) -> None:
    """Raise an OptionError that names the first node of a subgraph that keeps its old size."""
    tensors = model.subgraphs[index].tensors
    declared = {at: _as_declared(tensors[at], shape) for at, shape in resized.items()}
    ops = {node.op for subgraph in model.subgraphs for node in subgraph.nodes}
    if declared == resized or ops.isdisjoint({*_CHECKS, "SUM"}):
        return
    try:
        before = find_shapes(source, {index: declared})
    except ModelError:  # The stored size was never valid, so nothing is built for it.
        return
    try:
        after = find_shapes(source, {index: resized})
    except ModelError as error:
        raise ModelError(f"{str(error).rstrip('.')}: {_REMEDY}") from error
    for number in before:
        for node, offense in _offenses(model.subgraphs[number], before[number], after[number]):
            place = f"{node} of subgraph {number}" if number else str(node)
            raise OptionError(
                f"input_shapes cannot resize this model, as its size is built into {place}, which "
                f"{offense}: {_REMEDY}"
            )


def _as_declared(tensor: Tensor, shape: Shape) -> Shape:
    """Return the stored shape, with the new size of each free dimension: the model allows those."""
    if not tensor.shape_signature or len(shape) != len(tensor.shape):
        return tensor.shape
    sizes = zip(tensor.shape_signature, tensor.shape, shape, strict=True)
    return tuple(new if declared == -1 else old for declared, old, new in sizes)


def _offenses(subgraph: Subgraph, old: Any, new: Any) -> Iterator[tuple[Node, str]]:
    producers = {tensor: node for node in subgraph.nodes for tensor in node.outputs}
    for node in subgraph.nodes:
        operands = (*node.present_inputs, *node.outputs)
        is_static = all(None not in (old[t.index], new[t.index]) for t in operands)
        if node.is_custom or not is_static:
            continue
        offense = None
        if node.op in ("MUL", "DIV"):
            offense = _fixed_count(node, producers, old, new)
        elif node.op in _CHECKS:
            data = node.input(0).index
            if old[data] != new[data] and len(old[data]) == len(new[data]):
                offense = _CHECKS[node.op](node, old[data], new[data], old[node.output.index])
        if offense:
            yield node, offense


def _fixed_selection(node: Node, before: Shape, after: Shape, result: Shape) -> str | None:
    """What stops in the first half of an axis, as a class token does, is meant to stop there."""
    if any(operand.data is None for operand in node.present_inputs[1:]):
        return None
    for axis, (size, new_size) in enumerate(zip(before, after, strict=True)):
        if size != new_size:
            end = _end(node, before, axis)
            if 2 * end > size and end == _end(node, after, axis) != new_size:
                return f"reads only the first {end} of {new_size} entries along axis {axis}"
    return None


def _end(node: Node, shape: Shape, axis: int) -> int:
    """Return one more than the last index that a slice or a gather reads along an axis."""
    size, operands = shape[axis], [operand.values for operand in node.present_inputs[1:]]
    match node.op:
        case "SLICE":
            begin, extent = (int(values[axis]) for values in operands)
            return size if extent == -1 else begin + extent
        case "GATHER" if axis == node.options["axis"] % len(shape):
            return int(operands[0].max(initial=-1)) + 1
        case "GATHER_ND" if axis < operands[0].shape[-1]:
            return int(operands[0][..., axis].max(initial=-1)) + 1
        case "STRIDED_SLICE":
            along = np.arange(1, size + 1).reshape(-1, *[1] * (len(shape) - axis - 1))
            taken = np.broadcast_to(along, shape)[tuple(_entries(node))]
            return int(np.max(taken, initial=0))
    return size


def _entries(node: Node) -> Iterator[Any]:
    """Yield a strided slice's index, as NumPy takes it. New axes read nothing."""
    bounds = zip(*(operand.values.tolist() for operand in node.present_inputs[1:]), strict=True)
    for entry, (begin, end, stride) in enumerate(bounds):
        masks = {name for name, bits in node.options.items() if bits >> entry & 1}
        if "ellipsis_mask" in masks:
            yield ...
        elif "new_axis_mask" in masks:
            continue
        elif "shrink_axis_mask" in masks:
            yield slice(begin, begin + 1 or None)
        else:
            stop = None if "end_mask" in masks else end + begin * node.options["offset"]
            yield slice(None if "begin_mask" in masks else begin, stop, stride)


def _fixed_result(node: Node, before: Shape, after: Shape, result: Shape) -> str | None:
    if node.input(1).data is None or before[1:3] == after[1:3]:
        return None
    return "gives {}x{} pixels, whatever its input's size".format(*result[1:3])


def _fixed_window(node: Node, before: Shape, after: Shape, result: Shape) -> str | None:
    """Global pooling is stored as a window of the input's size."""
    window = node.options["filter_height"], node.options["filter_width"]
    is_usual = max(window) <= (3 if node.op == "MAX_POOL_2D" else 1)
    if window == before[1:3] != after[1:3] and result[1:3] == (1, 1) and not is_usual:
        return "pools {}x{} pixels, where all of {}x{} were meant".format(*window, *after[1:3])
    return None


def _fixed_row(node: Node, before: Shape, after: Shape, result: Shape) -> str | None:
    """A reshape with a fixed batch, or a fixed row, mixes the batch with other dimensions."""
    if node.op == "RESHAPE" and _new_shape(node)[:1] == [*before[:1]] != [*after[:1]]:
        return f"packs a batch of {after[0]} into one of {before[0]}"
    row = math.prod(before[1:])
    is_flattened = len(result) == 2 < len(before) and result[0] == before[0] and row != before[-1]
    keeps_row = node.op != "RESHAPE" or _new_shape(node)[:1] == [-1]
    if is_flattened and keeps_row and row != math.prod(after[1:]):
        return f"cuts each sample into rows of {row} values"
    return None


def _new_shape(reshape: Node) -> list[int]:
    """Return the constant that a RESHAPE goes by, or nothing if it is computed."""
    if (operand := reshape.optional_input(1)) is None:
        return list(reshape.options["new_shape"] or ())
    return [] if operand.data is None else operand.data.ravel().tolist()


def _fixed_count(
    node: Node, producers: dict[Tensor, Node], old: _Shapes, new: _Shapes
) -> str | None:
    """A mean is often exported as a sum, scaled by the number of its terms."""
    for total, factor in (node.present_inputs, node.present_inputs[::-1]):
        while (source := producers.get(total)) and source.op in ("RESHAPE", "QUANTIZE"):
            total = source.input(0)
        if not source or source.op != "SUM" or factor.data is None or factor.data.size != 1:
            continue
        count, new_count = (
            math.prod(shapes[source.input(0).index]) // max(math.prod(shapes[total.index]), 1)
            for shapes in (old, new)
        )
        value = (factor.data.item() - factor.zero_point) * factor.scale
        gain = value * count if node.op == "MUL" else value / max(count, 1)
        if count != new_count and math.isclose(gain, 1, rel_tol=0.01):
            return f"divides a sum of {new_count} terms by {count}"
    return None


_CHECKS: dict[str, Callable[[Node, Shape, Shape, Shape], str | None]] = {
    **dict.fromkeys(("SLICE", "STRIDED_SLICE", "GATHER", "GATHER_ND"), _fixed_selection),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), _fixed_result),
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D"), _fixed_window),
    **dict.fromkeys(("RESHAPE", "FULLY_CONNECTED"), _fixed_row),
}
"""Each takes the shape of the data before and after the resize, and that of the old result."""
