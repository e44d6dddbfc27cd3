"""Rules that every node must keep, and makers of the rules that many ops share."""

from collections.abc import Callable, Iterable, Sequence

from qcompiler.passes.lowering.builder import ELEMENT_TYPES
from qcompiler.passes.lowering.framework import Rule, Support
from qcompiler.tflite.records import Node, Tensor

FLOATS = ("FLOAT32", "FLOAT16")
QUANTIZED = ("INT8", "UINT8", "INT16")
MAX_RANK = 6
LSTMS = ("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")


def operands(node: Node) -> list[Tensor]:
    return [*filter(None, node.inputs), *node.outputs]


def lstm_state(node: Node) -> list[Tensor]:
    """Return the output and the cell that an LSTM starts from. Other ops have none."""
    if node.op not in LSTMS or node.is_custom:
        return []
    return at(1, 4)(node) if node.options.get("kernel_type") == "BASIC" else at(18, 19)(node)


def first_offender(
    tensors: Callable[[Node], Iterable[Tensor]], offense: Callable[[Tensor], str | None]
) -> Callable[[Node, Support], str | None]:
    """Make a rule's check out of a check on one tensor."""

    def check(node: Node, _: Support) -> str | None:
        for tensor in tensors(node):
            if text := offense(tensor):
                return f"{tensor} {text}"
        return None

    return check


def at(*positions: int) -> Callable[[Node], list[Tensor]]:
    """Select the inputs at some positions, leaving out absent ones."""
    return lambda node: [t for p in positions if (t := node.optional_input(p)) is not None]


def constant(role: str, *positions: int) -> Rule:
    """The inputs at `positions`, called `role`, must be constants."""
    return Rule(
        "constant-operand",
        f"The {role} must be constant.",
        f"Export the model with static shapes and a constant {role}.",
        first_offender(at(*positions), lambda t: None if t.is_constant else "is computed"),
    )


def types(*allowed: str, position: int = 0, role: str = "input") -> Rule:
    """The input at `position` must have one of the `allowed` types."""
    return one_of(allowed, role, at(position))


def one_of(allowed: Sequence[str], role: str, tensors: Callable[[Node], Iterable[Tensor]]) -> Rule:
    return Rule(
        "type",
        f"The {role} must be one of: {', '.join(allowed).lower()}.",
        "Export the model with one of those types here.",
        first_offender(tensors, lambda t: None if t.type in allowed else f"is {t.type.lower()}"),
    )


def rank_at_most(limit: int) -> Rule:
    return Rule(
        "rank",
        f"Tensors must have at most {limit} dimensions.",
        "Merge dimensions with a reshape first.",
        first_offender(operands, lambda t: f"has {len(t.shape)}" if t.shape[limit:] else None),
    )


def _float_offense(node: Node, support: Support) -> str | None:
    if support.floats:
        return None
    return next((f"{t} is {t.type.lower()}" for t in operands(node) if t.type in FLOATS), None)


FLOAT_PRECISION = Rule(
    "float-precision",
    "Float ops need the fp16 precision, on a target that has fp16.",
    "Quantize the model, or compile with precision='fp16' for such a target.",
    _float_offense,
)


def _hybrid_offense(node: Node, _: Support) -> str | None:
    weights = node.input(2 if node.op in LSTMS else 1)
    is_hybrid = node.output.type in FLOATS and weights.type not in FLOATS
    return f"{weights} is {weights.type.lower()}, for a float input" if is_hybrid else None


DYNAMIC_RANGE = Rule(
    "dynamic-range",
    "Integer weights need quantized activations, not dynamic-range quantization.",
    "Quantize the activations too, with a representative dataset, or keep the weights in float.",
    _hybrid_offense,
)


def _narrow_offense(tensor: Tensor) -> str | None:
    is_refused = tensor.type == "UINT4" or (tensor.type == "INT2" and not tensor.is_constant)
    return f"is {tensor.type}" if is_refused else None


GENERAL_RULES = (
    Rule(
        "static-shape",
        "Shapes must be known before the model runs.",
        "Export the model with static shapes, or give input_shapes.",
        first_offender(operands, lambda t: "has a dynamic shape" if t.is_dynamic else None),
    ),
    Rule(
        "stateless",
        "Tensors must not keep state between runs, apart from an LSTM's own.",
        "Pass the state in and out of the model.",
        first_offender(
            lambda node: [t for t in operands(node) if t.is_variable and t not in lstm_state(node)],
            lambda _: "is a variable",
        ),
    ),
    Rule(
        "weight-bits",
        "Tensors of under 8 bits must have a sign, and those of 2 bits must be constants.",
        "Quantize the weights to int2, int4 or int8.",
        first_offender(operands, _narrow_offense),
    ),
    Rule(
        "element-type",
        f"Tensors must be one of: {', '.join(ELEMENT_TYPES).lower()}.",
        "Export the model with one of those types here.",
        first_offender(operands, lambda t: None if t.type in ELEMENT_TYPES else f"is {t.type}"),
    ),
    Rule(
        "finite-scale",
        "Scales must be finite.",
        "Replace infinite values, such as a mask's, with finite ones, and quantize again.",
        first_offender(operands, lambda t: None if t.has_finite_scales else "has one that is not"),
    ),
    Rule(
        "not-empty",
        "Results must have elements.",
        "Give the model larger inputs or, if it is empty at every size, remove the node.",
        first_offender(lambda n: n.outputs, lambda t: f"is {t.shape}" if 0 in t.shape else None),
    ),
    Rule(
        "per-tensor-activations",
        "Only constants may be quantized per channel.",
        "Quantize activations per tensor.",
        first_offender(
            operands,
            lambda t: (
                "has several scales"
                if not t.is_constant and t.quantization and t.quantization.per_channel
                else None
            ),
        ),
    ),
    rank_at_most(MAX_RANK),
)
