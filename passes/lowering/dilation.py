"""Older converters spell a dilated convolution as a plain one between two moves of blocks:

    SPACE_TO_BATCH_ND -> CONV_2D or DEPTHWISE_CONV_2D -> BATCH_TO_SPACE_ND
becomes
    PAD -> the convolution, dilated -> SLICE

Each result is the sum of the same products. Over one spatial dimension, there is a reshape on
either side of the convolution. Every node keeps its index, and the inner tensors lose theirs.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from qcompiler.passes.lowering.operands import integers
from qcompiler.passes.lowering.pad import amounts_at
from qcompiler.tflite.records import Node, Tensor

_RESHAPES = ("RESHAPE", "EXPAND_DIMS", "SQUEEZE")
_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")
_UNNAMED = -(1 << 32)
"""Added to a tensor's index, it gives one that nothing else has."""


def dilations(nodes: Sequence[Node], outputs: Iterable[Tensor]) -> dict[Node, Node]:
    """Return what to lower in place of some nodes of a partition, whose results are `outputs`."""
    uses = Counter([*outputs, *(tensor for node in nodes for tensor in node.present_inputs)])
    producers = {tensor: node for node in nodes for tensor in node.outputs if uses[tensor] == 1}
    replacements: dict[Node, Node] = {}
    for last in nodes:
        chain = [last]
        if last.op != "BATCH_TO_SPACE_ND" or last.input(0).data is not None:
            continue
        around = [_RESHAPES] * (len(last.output.shape) == 3)
        for allowed in (*around, _CONVOLUTIONS, *around, ("SPACE_TO_BATCH_ND",)):
            producer = producers.get(chain[0].input(0))
            if producer is None or producer.op not in allowed or producer.output.data is not None:
                break
            chain.insert(0, producer)
        else:
            replacements.update(zip(chain, _dilated(chain), strict=False))
    return replacements


def _spatial_axes(chain: list[Node]) -> str:
    """Return the convolution's axes that the blocks lie along, or nothing if they are mixed up."""
    first, convolution, last = chain[0], chain[len(chain) // 2], chain[-1]
    if len(chain) == 3:
        return "hw"
    outer = (first.output.shape, last.input(0).shape)
    inner = (convolution.input(0).shape, convolution.output.shape)
    for axis, other in (("h", 2), ("w", 1)):
        is_flat = convolution.input(1).shape[other] == 1
        if is_flat and inner == tuple((*s[:other], 1, *s[other:]) for s in outer):
            return axis
    return ""


def _dilated(chain: list[Node]) -> list[Node]:
    """Return a node for each of the chain, or none if it is no dilation."""
    first, convolution, last = chain[0], chain[len(chain) // 2], chain[-1]
    axes, block, options = _spatial_axes(chain), integers(first, 1), dict(convolution.options)
    if not axes or block != integers(last, 1) or max(options["stride_h"], options["stride_w"]) > 1:
        return []
    source, result = first.input(0), last.output
    paddings, crops = (np.array(amounts_at(node, 2, len(axes))) for node in (first, last))
    for row, (axis, factor) in enumerate(zip(axes, block, strict=True)):
        taps = convolution.input(1).shape["hw".index(axis) + 1]
        if options["padding"] == "SAME":
            reach = (taps - 1) * options[f"dilation_{axis}_factor"]
            paddings[row] += (reach // 2 * factor, (reach - reach // 2) * factor)
        options[f"dilation_{axis}_factor"] *= factor
    needless = np.minimum(paddings, crops)
    paddings, crops = (np.pad(pairs - needless, ((1, 1), (0, 0))) for pairs in (paddings, crops))
    padded, whole = (
        tuple((amounts.sum(axis=1) + tensor.shape).tolist())
        for amounts, tensor in ((paddings, source), (crops, result))
    )
    shapes = [padded, whole]
    if len(axes) == 1:
        other = 2 if axes == "h" else 1
        shapes[1:1] = [(*shape[:other], 1, *shape[other:]) for shape in shapes]

    made: list[Node] = []
    for node, shape in zip(chain, shapes, strict=False):
        tensor = replace(node.output, index=node.output.index + _UNNAMED, shape=shape)
        if node is convolution:
            inputs, valid = (source, *node.inputs[1:]), {**options, "padding": "VALID"}
            made.append(replace(node, inputs=inputs, outputs=(tensor,), options=valid))
        elif node is first:
            made.append(Node(node.index, "PAD", (source, _constant(paddings)), (tensor,)))
        else:
            made.append(Node(node.index, "RESHAPE", (source, _constant(shape)), (tensor,)))
        source = tensor
    box = (_constant(crops[:, 0]), _constant(result.shape))
    return [*made, Node(last.index, "SLICE", (source, *box), (result,))]


def _constant(values: ArrayLike) -> Tensor:
    data = np.array(values, np.int32)
    return Tensor(-1, "", "INT32", data.shape, data=data)
