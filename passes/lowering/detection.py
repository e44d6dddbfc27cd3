"""The custom op that ends SSD detectors."""

from typing import NamedTuple

import numpy as np

from qcompiler.errors import ModelError, PackageError
from qcompiler.passes.lowering.builder import Builder
from qcompiler.passes.lowering.framework import Lowering, Rule, Support
from qcompiler.passes.lowering.operands import FILLED_INPUTS, check
from qcompiler.passes.lowering.route import reshaped
from qcompiler.passes.lowering.rules import first_offender, types
from qcompiler.passes.lowering.window import shape_of_rank
from qcompiler.qhpi import ElementType, OpRef, OutputDef, Shape, decode_options
from qcompiler.tflite.records import Node

_REALS = ("y_scale", "x_scale", "h_scale", "w_scale", "nms_score_threshold", "nms_iou_threshold")
_COLUMNS = ((0, 4), (4, 1), (5, 1))
"""Where the boxes, the classes and the scores lie in the rows of `q::Detect`."""


class _Options(NamedTuple):
    reals: list[float]
    classes: int
    most: int
    per_detection: int
    per_class: int


def _options(node: Node) -> _Options:
    """Read the options. As in LiteRT, one that is absent is 0."""
    try:
        given = {"detections_per_class": 100, **decode_options(node.custom_options)}
        reals = [float(given.get(name, 0)) for name in _REALS]
        names = ["num_classes", "max_detections", "max_classes_per_detection"]
        names += ["detections_per_class"] * bool(given.get("use_regular_nms"))
        counts = [int(given.get(name, 0)) for name in names]
    except (PackageError, TypeError, ValueError, OverflowError) as error:
        raise ModelError(f"{node}: its options are not a map of numbers: {error}") from error
    for name, count in zip(names, counts, strict=True):
        check(node, 0 < count < 2**31, f"{name} is {count}, and must be a positive int32")
    check(node, 0 < reals[-1] <= 1, f"nms_iou_threshold is {reals[-1]}, outside 0 to 1")
    return _Options(reals, *[*counts, 0][:4])


def _shapes(node: Node) -> list[Shape]:
    options = _options(node)
    encodings, scores = (shape_of_rank(node, node.input(position), 3) for position in (0, 1))
    anchors, boxes = node.input(2).shape, encodings[1]
    fits = encodings[:2] == scores[:2] == (1, boxes) and anchors == (boxes, 4) and encodings[2] >= 4
    check(node, fits, f"the boxes {encodings}, scores {scores} and anchors {anchors} disagree")
    fits = scores[2] - options.classes in (0, 1)
    check(node, fits, f"the scores {scores} are not for {options.classes} classes")
    check(node, len(node.outputs) == 4, f"it gives 4 results, not {len(node.outputs)}")
    places = options.most * options.per_detection
    return [(1, places, 4), (1, places), (1, places), (1,)]


def _lower(builder: Builder, node: Node) -> list[OpRef]:
    """The results stay FLOAT32, since float16 cannot tell all classes or close boxes apart."""
    options, places = _options(node), node.output.shape[1]
    with np.errstate(over="ignore"):
        reals = builder.constant(np.array(options.reals, np.float32))
    inputs = [builder.unrounded(node.input(position)) for position in range(3)]
    inputs += [reals, builder.parameter(*options[1:])]
    rows = builder.op("q::Detect", inputs, OutputDef(ElementType.FLOAT32, (1, 1, places, 7)))
    parts = [rows.slice((0, 0, 0, first), (1, 1, places, count)) for first, count in _COLUMNS]
    parts.append(rows.slice((0, 0, 0, 6), (1, 1, 1, 1)))
    return [reshaped(builder, part, t.shape) for part, t in zip(parts, node.outputs, strict=True)]


def _float_offense(node: Node, support: Support) -> str | None:
    floats = (tensor for tensor in node.present_inputs if tensor.type == "FLOAT32")
    return None if support.floats else next((f"{tensor} is float32" for tensor in floats), None)


_RULES = [
    *(
        types("UINT8", "FLOAT32", position=position, role=role)
        for position, role in enumerate(("box encodings", "scores", "anchors"))
    ),
    Rule(
        "type",
        "The results must be float32.",
        "Export the model with float results here.",
        first_offender(
            lambda node: node.outputs,
            lambda t: None if t.type == "FLOAT32" else f"is {t.type.lower()}",
        ),
    ),
    Rule(
        "float-precision",
        "Float inputs need the fp16 precision, on a target that has fp16.",
        "Give the node uint8 inputs, or compile with precision='fp16' for such a target.",
        _float_offense,
    ),
    FILLED_INPUTS,
]

LOWERINGS = [Lowering("TFLite_Detection_PostProcess", _lower, _shapes, _RULES, computes=False)]
