"""Ops that give the same elements another shape or order, or repeat them."""

import math

from qcompiler.passes.lowering.framework import Rule
from qcompiler.passes.lowering.operands import axis_in, check, integers, sizes
from qcompiler.passes.lowering.route import Route, mover
from qcompiler.passes.lowering.rules import at, first_offender, rank_at_most, types
from qcompiler.passes.lowering.window import shape_of_rank
from qcompiler.tflite.records import Node, Tensor


def _shape_operand(node: Node) -> list[Tensor]:
    """LiteRT obeys the second input of a RESHAPE only if it is a vector of int32."""
    return [tensor for tensor in at(1)(node) if len(tensor.shape) == 1 and tensor.type == "INT32"]


def _reshape(node: Node, source: Route) -> Route | None:
    if not _shape_operand(node):
        stored = tuple(node.options["new_shape"])
        asked = () if stored == (0,) else stored
    elif node.input(1).data is None:
        return None
    else:
        asked = integers(node, 1)
    count, known = math.prod(source.shape), math.prod(size for size in asked if size != -1)
    if not count:
        count, known = (math.prod(n for n in dims if n > 0) for dims in (source.shape, asked))
        count *= 0 in asked
    shape = tuple(count // max(known, 1) if size == -1 else size for size in asked)
    is_valid = asked.count(-1) < 2 and min(shape, default=0) >= 0
    fits = is_valid and math.prod(shape) == math.prod(source.shape)
    check(node, fits, f"the shape {source.shape} cannot become {asked}")
    return source.reshape(shape)


def _squeeze(node: Node, source: Route) -> Route:
    shape = source.shape
    named = {axis_in(node, axis, len(shape)) for axis in node.options["squeeze_dims"]}
    check(node, all(shape[dim] == 1 for dim in named), f"{shape} is not 1 along {sorted(named)}")
    kept = (size for dim, size in enumerate(shape) if (dim not in named if named else size != 1))
    return source.reshape(tuple(kept))


def _expand_dims(node: Node, source: Route) -> Route:
    axis = axis_in(node, integers(node, 1, 1)[0], len(source.shape) + 1)
    return source.reshape((*source.shape[:axis], 1, *source.shape[axis:]))


def _transpose(node: Node, source: Route) -> Route:
    rank = len(source.shape)
    order = [axis_in(node, axis, rank) for axis in integers(node, 1, rank)]
    check(node, len(set(order)) == rank, f"{order} is no permutation")
    return source.transpose(order)


def _reverse(node: Node, source: Route) -> Route:
    for axis in {axis_in(node, axis, len(source.shape)) for axis in integers(node, 1)}:
        source = source.take_along(axis, range(source.shape[axis])[::-1])
    return source


def _tile(node: Node, source: Route) -> Route:
    return source.tile(sizes(node, 1, len(source.shape)))


def _broadcast_to(node: Node, source: Route) -> Route:
    shape = sizes(node, 1)
    own = (1,) * (len(shape) - len(source.shape)) + source.shape
    pairs = list(zip(own, shape, strict=False))
    fits = len(own) == len(shape) and all(size in (1, wanted) for size, wanted in pairs)
    check(node, fits, f"the shape {source.shape} does not broadcast to {shape}")
    return source.reshape(own).tile([wanted if size == 1 else 1 for size, wanted in pairs])


def _block_size(node: Node) -> int:
    block = int(node.options["block_size"])
    check(node, block > 0, f"the block size {block} is not positive")
    return block


def _depth_to_space(node: Node, source: Route) -> Route:
    (batch, height, width, depth), block = shape_of_rank(node, node.input(0)), _block_size(node)
    depth, rest = divmod(depth, block * block)
    check(node, not rest, f"blocks of {block} x {block} do not divide the depth of {source.shape}")
    split = source.reshape((batch, height, width, block, block, depth))
    return split.transpose((0, 1, 3, 2, 4, 5)).reshape(
        (batch, height * block, width * block, depth)
    )


def _space_to_depth(node: Node, source: Route) -> Route:
    (batch, height, width, depth), block = shape_of_rank(node, node.input(0)), _block_size(node)
    check(node, not (height % block or width % block), f"{block} does not divide {source.shape}")
    rows, columns = height // block, width // block
    split = source.reshape((batch, rows, block, columns, block, depth))
    return split.transpose((0, 1, 3, 2, 4, 5)).reshape((batch, rows, columns, block**2 * depth))


_CONSTANT_SHAPE = Rule(
    "constant-operand",
    "The new shape must be constant.",
    "Export the model with static shapes, or give input_shapes.",
    first_offender(_shape_operand, lambda t: "is computed" if t.data is None else None),
)
_ONE_AXIS = Rule(
    "one-axis",
    "Exactly one axis must be reversed.",
    "Reverse each axis in a node of its own.",
    first_offender(at(1), lambda t: None if t.values.size == 1 else f"names {t.values.size}"),
)

LOWERINGS = [
    mover("RESHAPE", _reshape, _CONSTANT_SHAPE),
    mover("SQUEEZE", _squeeze),
    mover("EXPAND_DIMS", _expand_dims, constants=("axis", [1])),
    mover("TRANSPOSE", _transpose, rank_at_most(5), constants=("permutation", [1])),
    mover(
        "REVERSE_V2",
        _reverse,
        types("INT32", position=1, role="axis"),
        _ONE_AXIS,
        constants=("axis", [1]),
    ),
    mover("TILE", _tile, constants=("multiples", [1])),
    mover("BROADCAST_TO", _broadcast_to, constants=("shape", [1])),
    mover("DEPTH_TO_SPACE", _depth_to_space),
    mover("SPACE_TO_DEPTH", _space_to_depth),
]
