"""The end of an SSD detector: decoding boxes, and suppressing those that overlap better ones.

`q::Detect` takes encodings (1, 1, boxes, 4 or more), scores (1, 1, boxes, classes and perhaps a
leading background), anchors (1, 1, boxes, 4), a FLOAT32 constant (the scales of y, x, height and
width, the lowest score, the highest overlap), and a parameter (classes, most detections, classes
for each detection, detections for each class). The last is 0 to suppress across classes at once.

It gives one FLOAT32 row of (top, left, bottom, right, class, score, number of detections) for each
place. Places that stay empty hold zeros, but for that number.
"""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from qcompiler.errors import ExecutionError
from qcompiler.ops.common import PARAMETER, anywhere
from qcompiler.qhpi import Array, ElementType, Kernel, OpInfo, Resource, RuntimeHandle, Tensor, Work
from qcompiler.qhpi.fp16 import convert

_OPERATIONS_TO_COMPARE_BOXES = 12


def _corners(encodings: Array, anchors: Array, scales: Array) -> Array:
    """Return the tops, lefts, bottoms and rights. LiteRT works each half out in float64."""
    offsets, anchors = encodings.T[:4] / scales[:, None].astype(np.float64), anchors.T
    centres = (offsets[:2] * anchors[2:] + anchors[:2]).astype(np.float32)
    halves = (0.5 * np.exp(offsets[2:]) * anchors[2:]).astype(np.float32)
    return np.ascontiguousarray(np.concatenate([centres - halves, centres + halves]))


def _survivors(corners: Array, scores: Array, lowest: float, most_overlap: float) -> Iterator[int]:
    """Yield boxes by falling score, but for those that overlap an earlier one too much."""
    order = np.flatnonzero(scores >= lowest)
    order = order[np.argsort(-scores[order], kind="stable")]
    low, high = np.split(corners.take(order, axis=1), 2)
    areas, is_open = np.multiply(*(high - low)), np.ones(order.size, bool)
    while is_open.any():
        best = int(is_open.argmax())
        yield int(order[best])
        sides = np.minimum(high, high[:, best, None]) - np.maximum(low, low[:, best, None])
        shared = np.multiply(*np.maximum(sides, 0))
        is_open &= ~(shared / (areas[best] + areas - shared) > most_overlap)
        is_open[best] = False


def _real(tensor: Tensor, stored: Array) -> Array:
    return tensor.quant.dequantize(stored) if tensor.type.is_quantized else convert(stored, "f")


@np.errstate(all="ignore")
def detect(_: RuntimeHandle, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    encodings, scored, anchors, reals, counts = inputs
    classes, most, per_detection, per_class = counts.parameter
    scales, limits = np.split(reals.read().ravel(), [4])
    corners = _corners(encodings.read_real()[0, 0], anchors.read_real()[0, 0], scales)
    if (corners[:2] > corners[2:]).any():
        raise ExecutionError("an anchor has a negative size")
    stored = scored.read()[0, 0, :, -classes:]
    rows = np.zeros(outputs[0].shape[2:], np.float32)
    if per_class:
        scores = _real(scored, stored)
        found = [
            (*corners[:, box], label, column[box])
            for label, column in enumerate(scores.T)
            for box in islice(_survivors(corners, column, *limits), min(per_class, most))
        ]
        found = sorted(found, key=lambda row: -row[5])[:most]
        count = len(found)
        rows[:count, :6] = np.reshape(found, (count, 6))
    else:
        stored = convert(stored, np.float32) if scored.type.is_float else stored
        best = _real(scored, stored[np.arange(len(stored)), stored.argmax(axis=1)])
        boxes = list(islice(_survivors(corners, best, *limits), most))
        count, scores = len(boxes), _real(scored, stored[boxes])
        labels = np.argsort(-scores, kind="stable")[:, :per_detection]
        places = rows.reshape(most, per_detection, -1)[:count, :classes]
        places[..., :4] = corners.T[boxes, None]
        places[..., 4], places[..., 5] = labels, np.take_along_axis(scores, labels, axis=1)
    rows[:, 6] = count
    outputs[0].write(rows)


def _cost(handle: RuntimeHandle, inputs: Sequence[Tensor]) -> Work:
    """What is suppressed depends on the data, so this is the cost when every box is a candidate."""
    (classes, most, _, per_class), boxes = inputs[4].parameter, inputs[0].shape[2]
    choices = classes * min(per_class, most) if per_class else most
    compared = choices * boxes * _OPERATIONS_TO_COMPARE_BOXES * ElementType.FLOAT32.size
    return Work(hvx_float_bytes=inputs[1].nbytes + compared, hvx_function_elements=2 * boxes)


_KERNEL = Kernel(
    detect,
    [*[anywhere(ElementType.ANY)] * 3, PARAMETER, PARAMETER],
    [anywhere(ElementType.FLOAT32)],
    Resource.HVX,
    cost=_cost,
)

OPS = [OpInfo("Detect", [_KERNEL], inputs="encodings, scores, anchors, thresholds, counts")]
