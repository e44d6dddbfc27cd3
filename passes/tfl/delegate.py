"""What the QNN TFLite delegate asks of a node, beyond its backend: the `qnn-delegate` runtime."""

from qcompiler.passes.lowering.framework import Support
from qcompiler.passes.lowering.rules import DYNAMIC_RANGE, operands
from qcompiler.passes.tfl.runtime_rule import RuleBook
from qcompiler.tflite.records import Node

STACK = "the QNN delegate's manual of 2024"
RULES = RuleBook()
_MANUAL = "the delegate's manual"
_BYTES = ("INT8", "UINT8")
_TYPES: dict[str, dict[int, tuple[str, ...]]] = {
    "ADD_N": {0: ("FLOAT32", "INT32")},
    "CONV_3D": {0: ("FLOAT32",)},
    "COS": {0: ("FLOAT32",)},
    "ELU": {0: ("FLOAT32", "INT8")},
    "GATHER_ND": {0: ("INT32", *_BYTES), 1: ("INT32",)},
    "ONE_HOT": {0: ("INT32",), 2: ("FLOAT32", *_BYTES)},
    "PADV2": {0: _BYTES},
    "RELU_0_TO_1": {0: ("FLOAT32", *_BYTES)},
    "SCATTER_ND": {0: ("INT32",), 1: ("FLOAT32", "UINT32")},
}
"""By op, then by the position of an input."""


def _limit_types(op: str, position: int, allowed: tuple[str, ...]) -> None:
    requirement = f"Input {position} must be one of: {', '.join(allowed).lower()}."

    @RULES.rule("type", op, requirement, "Export the model with one of those types here.", _MANUAL)
    def check(node: Node, _: Support) -> str | None:
        tensor = node.input(position)
        return None if tensor.type in allowed else f"{tensor} is {tensor.type.lower()}"


for _op, _inputs in _TYPES.items():
    for _position, _allowed in _inputs.items():
        _limit_types(_op, _position, _allowed)


_PRODUCTS = "BATCH_MATMUL CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED TRANSPOSE_CONV"
RULES.rule(DYNAMIC_RANGE.name, _PRODUCTS, DYNAMIC_RANGE.requirement, DYNAMIC_RANGE.remedy, _MANUAL)(
    DYNAMIC_RANGE.offense
)


@RULES.rule(
    "weight-bits",
    "FULLY_CONNECTED",
    "Weights must have at least 4 bits.",
    "Quantize the weights to int4 or int8.",
    _MANUAL,
)
def _two_bits(node: Node, _: Support) -> str | None:
    return f"{node.input(1)} is INT2" if node.input(1).type == "INT2" else None


@RULES.rule(
    "alpha", "LEAKY_RELU", "The slope must be from 0 to 1.", "Use a PRELU instead.", _MANUAL
)
def _alpha(node: Node, _: Support) -> str | None:
    return None if 0 <= node.options["alpha"] <= 1 else f"it is {node.options['alpha']:g}"


@RULES.rule(
    "rank",
    "ADD MEAN PAD",
    "On the HTP, tensors must have at most 5 dimensions.",
    "Merge dimensions with a reshape first.",
    "the HTP backend's manual",
)
def _rank(node: Node, support: Support) -> str | None:
    found = (tensor for tensor in operands(node) if tensor.shape[5:] and support.backend == "htp")
    return next((f"{tensor} has {len(tensor.shape)}" for tensor in found), None)
