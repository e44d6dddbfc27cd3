"""Older converters spell a dilated convolution as a plain one between two moves of blocks:

    SPACE_TO_BATCH_ND -> CONV_2D or DEPTHWISE_CONV_2D -> BATCH_TO_SPACE_ND
becomes
    PAD -> the convolution, dilated -> SLICE

Each result is the sum of the same products. Over one spatial dimension, there is a reshape on
either side of the convolution. Every node keeps its location, and the inner tensors are new.
"""

from typing import Any

import numpy as np
from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from qcompiler.dialects import tfl
from qcompiler.passes.tfl.rewriting import Builder

_RESHAPES = ("RESHAPE", "EXPAND_DIMS", "SQUEEZE")
_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")


class DilateConvolution(RewritePattern):
    def __init__(self) -> None:
        self.made: set[object] = set()

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter) -> None:
        chain = _sandwich(op) if isinstance(op, tfl.BatchToSpaceNdOp) else []
        if not chain:
            return
        first, convolution, last = chain[0], chain[len(chain) // 2], chain[-1]
        axes, options = _spatial_axes(chain), convolution.options
        block, paddings, same_block, crops = (
            tfl.values_of(value) for own in (first, last) for value in own.operands[1:3]
        )
        if block is None or paddings is None or same_block is None or crops is None:
            return
        is_strided = max(options["stride_h"], options["stride_w"]) > 1
        if block.size != len(axes) or not np.array_equal(block, same_block) or is_strided:
            return
        paddings, crops = paddings.reshape(-1, 2).astype(int), crops.reshape(-1, 2)
        for row, (axis, factor) in enumerate(zip(axes, block.ravel().tolist(), strict=True)):
            taps = _shape(convolution.filter)["hw".index(axis) + 1]
            if options["padding"] == "SAME":
                reach = (taps - 1) * options[f"dilation_{axis}_factor"]
                paddings[row] += (reach // 2 * factor, (reach - reach // 2) * factor)
            options[f"dilation_{axis}_factor"] *= factor
        needless = np.minimum(paddings, crops)
        paddings, crops = (np.pad(own - needless, ((1, 1), (0, 0))) for own in (paddings, crops))
        shapes = [
            paddings.sum(axis=1) + _shape(first.input),
            crops.sum(axis=1) + _shape(last.result),
        ]
        if len(axes) == 1:
            shapes[1:1] = [np.insert(shape, 2 if axes == "h" else 1, 1) for shape in shapes]

        value = first.input
        for old, shape in zip(chain, shapes, strict=False):
            b, result = Builder(rewriter, old), old.result.type.replace(shape=shape)
            if old is convolution:
                valid = options | {"padding": "VALID", "op_version": max(old.op_version, 2)}
                value = b.builtin(old.op, value, *old.operands[1:], result=result, **valid)
            elif old is first:
                value = b.pad(value, paddings.tolist(), result=result)
            else:
                value = b.reshape(value, shape.tolist(), result=result)
            value.owner.attributes.update(old.attributes)
            value.name_hint = old.result.name_hint
            self.made.add(value.owner)
        b = Builder(rewriter, last)
        value = b.slice(value, crops[:, 0].tolist(), _shape(last.result), result=last.result.type)
        self.made.add(value.owner)
        b.replace(value)
        for old in reversed(chain[:-1]):
            rewriter.erase(old)


def _shape(value: SSAValue) -> tuple[int, ...]:
    return tfl.type_of(value).shape


def _sandwich(last: Any) -> list[Any]:
    """Return the ops from the first move of blocks to the last, if they serve nothing else."""
    chain = [last]
    around = [_RESHAPES] * (len(_shape(last.result)) == 3)
    for allowed in (*around, _CONVOLUTIONS, *around, ("SPACE_TO_BATCH_ND",)):
        value = chain[0].input
        producer = value.owner
        is_private = value.has_one_use() and producer.parent is last.parent
        is_wanted = any(isinstance(producer, tfl.op_class(op)) for op in allowed)
        if not is_private or not is_wanted or tfl.values_of(value) is not None:
            return []
        chain.insert(0, producer)
    return chain


def _spatial_axes(chain: list[Any]) -> str:
    """Return the convolution's axes that the blocks lie along, or nothing if they are mixed up."""
    first, convolution, last = chain[0], chain[len(chain) // 2], chain[-1]
    if len(chain) == 3:
        return "hw"
    outer = (_shape(first.result), _shape(last.input))
    inner = (_shape(convolution.input), _shape(convolution.result))
    for axis, other in (("h", 2), ("w", 1)):
        is_flat = _shape(convolution.filter)[other] == 1
        if is_flat and inner == tuple((*s[:other], 1, *s[other:]) for s in outer):
            return axis
    return ""
