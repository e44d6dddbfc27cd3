"""Takes elementwise ops ahead of the moves that feed them. No result changes.

    Relu(Transpose(x))      becomes  Transpose(Relu(x))
    Add(a, BroadcastTo(b))  becomes  Add(a, b)

The op may then fuse with what made `x`, and the move merge with a later one or cancel it.
"""

from collections.abc import Sequence

from qcompiler.ops.movement.index_map import IndexMap
from qcompiler.ops.movement.rearrange import mapped, move_of, rearranged, repeats
from qcompiler.ops.pixels import LANES
from qcompiler.qhpi import Op, OpRef, Shape

_MORE_PADDING = 1.25


def across_moves(op: Op, arity: int) -> Op | OpRef | None:
    operands, parameters = op.inputs[:arity], op.inputs[arity:]
    if not any(map(move_of, operands)):
        return None
    return _without_repeats(op, operands, parameters) or _before_move(op, operands, parameters)


def _without_repeats(op: Op, operands: Sequence[OpRef], parameters: Sequence[OpRef]) -> Op | None:
    for at, value in enumerate(operands):
        others = (*operands[:at], *operands[at + 1 :])
        shape = tuple(
            1 if _is_repeat(value, dim) and any(o.shape[dim] == size for o in others) else size
            for dim, size in enumerate(value.shape)
        )
        if shape != value.shape:
            op.note("it broadcasts an operand itself, in place of reading copies")
            once = mapped(op, value, IndexMap.box((0,) * len(shape), shape))
            return op.create(op.name, [*others[:at], once, *others[at:], *parameters], op.outputs)
    return None


def _is_repeat(value: OpRef, dim: int) -> bool:
    return {is_repeat for _, is_repeat in repeats(value, dim)} == {True}


def _before_move(op: Op, operands: Sequence[OpRef], parameters: Sequence[OpRef]) -> OpRef | None:
    result, computed = op.outputs[0], [value for value in operands if not value.is_constant]
    moves = [move_of(value) for value in computed]
    if len({move and (move[0].shape, move[1]) for move in moves}) > 1 or not moves[0]:
        return None
    source, index_map = moves[0]
    if index_map.shape != result.shape or not _pays(op, source, computed):
        return None
    inputs = [
        _unmoved(op, value, index_map, source.shape) if value.is_constant else value.op.inputs[0]
        for value in operands
    ]
    kept = [
        new for new, old in zip(inputs, operands, strict=True) if new and new.quant == old.quant
    ]
    if len(kept) < len(operands):
        return None
    op.note("was taken ahead of the move before it")
    early = op.create(op.name, [*kept, *parameters], [result.with_shape(source.shape)])
    return rearranged(computed[0].op, early.reference(), index_map, result)


def _pays(op: Op, source: OpRef, moved: Sequence[OpRef]) -> bool:
    result = op.outputs[0]
    if source.definition.size != result.size:
        return source.definition.size < result.size
    return (
        (result.type == source.type or result.type.size < source.type.size)
        and any(value.op.num_uses == 1 for value in moved)
        and _padding(source.shape) <= _MORE_PADDING * _padding(result.shape)
    )


def _padding(shape: Shape) -> float:
    return -(-shape[-1] // LANES) * LANES / shape[-1]


def _unmoved(op: Op, constant: OpRef, index_map: IndexMap, source: Shape) -> OpRef | None:
    """Return a constant that lines up with a move's source as this one does with its result."""
    dims = []
    for size, axis in zip(constant.shape, index_map.axes, strict=True):
        if size > 1:
            dim = axis.digits[0].dim
            if axis.digits != ((size, dim, 1),) or source[dim] != size:
                return None
            dims.append(dim)
    values = constant.data.squeeze().transpose(sorted(range(len(dims)), key=dims.__getitem__))
    shape = tuple(size if dim in dims else 1 for dim, size in enumerate(source))
    return op.create_constant(values.reshape(shape), constant.definition.with_shape(shape))
