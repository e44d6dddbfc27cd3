"""TFLite's sliding windows: SAME and VALID padding, and the shapes that they give."""

from collections.abc import Sequence
from typing import NamedTuple

from qcompiler.errors import ModelError
from qcompiler.passes.lowering.framework import Rule, Support
from qcompiler.qhpi import Shape
from qcompiler.tflite.records import Node, Tensor

_MAX_REACH = 1 << 14


class WindowGeometry(NamedTuple):
    """Each field has a number for each spatial dimension."""

    kernel: Shape
    stride: Shape
    dilation: Shape
    before: Shape
    result: Shape

    @property
    def parameter(self) -> list[int]:
        """The window as ops take it: (kernel, stride, dilation, before) for each dimension."""
        return [number for axis in zip(*self[:4], strict=True) for number in axis]


def geometry(node: Node, sizes: Sequence[int], kernel: Sequence[int]) -> WindowGeometry:
    """Slide a kernel over the spatial `sizes`, two or three, as the node's options say."""
    axes = "dhw"[-len(sizes) :]
    stride = tuple([node.options[f"stride_{axis}"] for axis in axes])
    dilation = tuple([node.options.get(f"dilation_{axis}_factor", 1) for axis in axes])
    for name, values in (("kernel size", kernel), ("stride", stride), ("dilation", dilation)):
        if min(values) < 1:
            raise ModelError(f"{node} has the {name} {tuple(values)}, which must be positive")
    padding = node.options["padding"]
    if padding not in ("SAME", "VALID"):
        raise ModelError(f"{node} has the padding {padding}, which must be SAME or VALID")
    before, result = [], []
    for size, taps, step, gap in zip(sizes, kernel, stride, dilation, strict=True):
        span = (taps - 1) * gap + 1
        count = -(-size // step) if padding == "SAME" else max((size - span) // step + 1, 0)
        before.append(max((count - 1) * step + span - size, 0) // 2)
        result.append(count)
    return WindowGeometry(tuple(kernel), stride, dilation, tuple(before), tuple(result))


def shape_of_rank(node: Node, tensor: Tensor, rank: int = 4) -> Shape:
    """Return the shape of an operand that must have some rank."""
    if len(tensor.shape) != rank:
        raise ModelError(f"{node}: {tensor} has the shape {tensor.shape}, not {rank} dimensions")
    return tensor.shape


def _reach_offense(node: Node, _: Support) -> str | None:
    for name, value in node.options.items():
        if name.startswith(("stride_", "dilation_", "filter_")) and value > _MAX_REACH:
            return f"{name} is {value}"
    return None


WINDOW_SIZE = Rule(
    "window-size",
    f"Strides, dilations and pooling windows must be at most {_MAX_REACH}.",
    "Use a smaller window.",
    _reach_offense,
)
