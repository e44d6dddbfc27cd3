"""Ops that join tensors. Each is a view of its inputs, once they are quantized like the result."""

import numpy as np

from qcompiler.passes.lowering.activation import FUSED_ACTIVATION, activation_of, clamp
from qcompiler.passes.lowering.builder import Builder
from qcompiler.passes.lowering.framework import Lowering, Rule, Support
from qcompiler.passes.lowering.operands import axis_in, check, same_type
from qcompiler.qhpi import Array, OpRef, Shape, fill_rank
from qcompiler.tflite.records import Node, Tensor


def _parts(node: Node) -> tuple[int, list[Shape]]:
    """Return the axis, and the shape that each input has within the result."""
    shapes = [node.input(position).shape for position in range(max(len(node.inputs), 1))]
    stacks = node.op == "PACK" or not shapes[0]
    axis = axis_in(node, node.options["axis"], len(shapes[0]) + stacks)
    parts = [(*shape[:axis], 1, *shape[axis:]) for shape in shapes] if stacks else shapes
    rests = {(len(part), part[:axis], part[axis + 1 :]) for part in parts}
    if len(rests) > 1 or (stacks and len(set(shapes)) > 1):
        check(node, False, f"the shapes {list(dict.fromkeys(shapes))} do not join along {axis}")
    return axis, parts


def _shapes(node: Node) -> list[Shape]:
    axis, parts = _parts(node)
    return [(*parts[0][:axis], sum(part[axis] for part in parts), *parts[0][axis + 1 :])]


def _is_rescaled(tensor: Tensor, result: Tensor) -> bool:
    return (tensor.scale, tensor.zero_point) != (result.scale, result.zero_point)


def _table(node: Node, tensor: Tensor) -> Array | None:
    """Return what each stored value becomes, if LiteRT rescales it. Its arithmetic is float32."""
    result = node.output
    if node.op == "PACK" or tensor.type != "UINT8" or not _is_rescaled(tensor, result):
        return None
    with np.errstate(all="ignore"):
        factor = np.float32(tensor.scale) * (np.float32(1) / np.float32(result.scale))
        real = np.arange(256, dtype=np.float32) * factor + np.float32(-tensor.zero_point) * factor
        nearest = np.nan_to_num(np.trunc(real + np.copysign(0.5, real, dtype=np.float64)))
    return np.asarray(np.clip(nearest + result.zero_point, 0, 255), np.uint8)


def _fold(node: Node) -> list[Array] | None:
    inputs, (axis, parts) = node.present_inputs, _parts(node)
    if any(tensor.type != node.output.type for tensor in inputs) or activation_of(node) != "NONE":
        return None
    arrays = []
    for tensor, shape in zip(inputs, parts, strict=True):
        table, values = _table(node, tensor), tensor.values.reshape(shape)
        arrays.append(values if table is None else table[values])
    return [np.concatenate(arrays, axis)]


def _lower(builder: Builder, node: Node) -> OpRef:
    (axis, parts), result = _parts(node), builder.definition(node.output)
    values = []
    for tensor, shape in zip(node.present_inputs, parts, strict=True):
        if not shape[axis]:
            continue
        value, definition = builder.value(tensor), result.with_shape(fill_rank(shape))
        if (table := _table(node, tensor)) is not None:
            value = builder.op("q::QNN_Lookup", [value, builder.constant(table)], definition)
        elif value.definition != definition:
            value = builder.op("q::QNN_Reshape", [value], definition)
        values.append(value)
    joined = builder.root.concat(axis + len(result.shape) - len(parts[0]), values)
    if activation_of(node) == "NONE":
        return joined
    return builder.op("q::QNN_Maximum", [joined, joined, clamp(builder, node)], result)


def _scale_offense(node: Node, _: Support) -> str | None:
    result = node.output
    for tensor in node.present_inputs:
        if _is_rescaled(tensor, result) and (node.op == "PACK" or tensor.type == "INT8"):
            return f"{tensor} has the scale {tensor.scale:g} and zero point {tensor.zero_point}"
    return None


_SAME_TYPE = same_type(lambda node: node.present_inputs)


def _same_quantization(subject: str) -> Rule:
    return Rule(
        "same-quantization",
        f"{subject} must be quantized like the result.",
        "Requantize the input first.",
        _scale_offense,
    )


LOWERINGS = [
    Lowering(
        "CONCATENATION",
        _lower,
        _shapes,
        [_SAME_TYPE, FUSED_ACTIVATION, _same_quantization("Inputs of int8")],
        fold=_fold,
    ),
    Lowering("PACK", _lower, _shapes, [_SAME_TYPE, _same_quantization("Inputs")], fold=_fold),
]
