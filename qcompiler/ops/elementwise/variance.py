"""Keeps a spelled-out variance in float32, from the squares to the function that takes their sum.

In fp16 the square of 256 overflows, and that of 0.005 loses digits, though a normalization's result
would have been fine.
"""

import numpy as np

from qcompiler.ops.elementwise import functions
from qcompiler.ops.elementwise.programs import FUSED_UNARY, ends_in_square
from qcompiler.qhpi import ElementType, Op, OpRef, OutputDef

_REDUCE, _REARRANGE = "q::Reduce", "q::Rearrange"
_LONGEST_PATH = 8
"""Of ops from a sum to its use. An expression has 32 terms, so only an endless chain takes more."""


def _wide(value: OpRef) -> OutputDef:
    return OutputDef(ElementType.FLOAT32, value.shape)


def _is_private_half(value: OpRef) -> bool:
    return value.type == ElementType.FLOAT16 and value.op.num_uses == 1


def wide_squares(op: Op, value: OpRef) -> OpRef:
    """Return what a sum should read: `value`, or the same in float32 if it holds squares."""
    if not _is_private_half(value):
        return value
    name, inputs = value.op.name, value.op.inputs
    if name == functions.SQUARED_DIFFERENCE.op and np.isinf(inputs[2].data).all():
        gap = op.create(functions.SUBTRACT.op, inputs, [value.definition])
        name, inputs = functions.SQUARE.op, [gap.reference()]
    elif name != functions.SQUARE.op and not (
        name == FUSED_UNARY and ends_in_square(inputs[1].data)
    ):
        return value
    op.note("its squares stay in float32")
    return value.op.create(name, inputs, [_wide(value)]).reference()


def unrounded_sum(op: Op, value: OpRef, reach: int = _LONGEST_PATH) -> OpRef | None:
    """Return `value` in float32, if it comes from a float32 sum through nothing but expressions."""
    producer = value.op
    if producer.name not in (_REDUCE, _REARRANGE, FUSED_UNARY) or not _is_private_half(value):
        return None
    source, *parameters = producer.inputs
    if producer.name == _REDUCE:
        parameters[0] = op.create_constant(parameters[0].data.astype(np.float32))
    if source.type != ElementType.FLOAT32:
        wide = (
            None if producer.name == _REDUCE or not reach else unrounded_sum(op, source, reach - 1)
        )
        if wide is None:
            return None
        source = wide
    return producer.create(producer.name, [source, *parameters], [_wide(value)]).reference()
