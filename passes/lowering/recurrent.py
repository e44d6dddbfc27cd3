"""LSTM, which Qualcomm's delegate takes and this compiler does not."""

from qcompiler.passes.lowering.framework import Lowering, Rule
from qcompiler.qhpi import Shape
from qcompiler.tflite.records import Node


def _litert_shapes(node: Node) -> list[Shape] | None:
    """The driver has asked LiteRT for these."""
    return None if any(t.is_dynamic for t in node.outputs) else [t.shape for t in node.outputs]


NOT_IMPLEMENTED = Rule(
    "not-implemented",
    "qcompiler has no LSTM kernel, although Qualcomm's delegate lists the op.",
    "Export the cell unrolled, as fully connected and elementwise ops.",
    lambda node, _: f"it is {node.op}",
)

LOWERINGS = [Lowering("LSTM", None, _litert_shapes, [NOT_IMPLEMENTED])]
