"""Reading the axes, sizes and types of a node that moves data."""

from collections.abc import Callable, Iterable

from qcompiler.errors import ModelError
from qcompiler.passes.lowering.framework import Rule, Support
from qcompiler.passes.lowering.rules import first_offender
from qcompiler.qhpi import Shape
from qcompiler.tflite.records import PACKED_TYPES, Node, Tensor


def check(node: Node, condition: object, problem: str) -> None:
    if not condition:
        raise ModelError(f"{node}: {problem}")


def integers(node: Node, position: int, count: int | None = None) -> Shape:
    """Return the values of a constant input, of which there must be `count`."""
    tensor = node.input(position)
    if (values := tensor.values).dtype.kind not in "iub":
        raise ModelError(f"{node}: {tensor} holds {tensor.type.lower()}, not integers")
    if count not in (None, values.size):
        raise ModelError(f"{node}: {tensor} has {values.size} values, not {count}")
    return tuple(map(int, values.ravel().tolist()))


def sizes(node: Node, position: int, count: int | None = None) -> Shape:
    """Like `integers`, for values that cannot be negative."""
    values = integers(node, position, count)
    check(node, min(values, default=0) >= 0, f"{node.input(position)} has a negative value")
    return values


def axis_in(node: Node, axis: int, rank: int) -> int:
    """Return an axis as counted from the front."""
    check(node, -rank <= axis < rank, f"the axis {axis} is outside {rank} dimensions")
    return axis % rank


def any_computed(node: Node, positions: Iterable[int]) -> bool:
    return any(node.input(position).data is None for position in positions)


def same_type(tensors: Callable[[Node], Iterable[Tensor]]) -> Rule:
    """Some tensors must have the type of the first result."""

    def offense(node: Node, _: Support) -> str | None:
        wanted = node.output.type
        for tensor in (*tensors(node), node.output):
            if tensor.type != wanted or wanted in PACKED_TYPES:
                return f"{tensor} is {tensor.type.lower()}, for a result of {wanted.lower()}"
        return None

    return Rule(
        "same-type",
        "The data and the results must have one type, of at least 8 bits.",
        "Convert the data in a node of its own.",
        offense,
    )


FILLED_INPUTS = Rule(
    "not-empty",
    "Inputs must have elements.",
    "Replace the node by a constant.",
    first_offender(lambda n: n.present_inputs, lambda t: f"is {t.shape}" if 0 in t.shape else None),
)
