"""The plugin's rules for the builders, types, ranks and shapes of all ops."""

import math
from collections.abc import Iterator, Mapping, Sequence

from qcompiler.errors import ModelError
from qcompiler.passes.lowering.framework import Support
from qcompiler.passes.lowering.rules import operands
from qcompiler.passes.lowering.table import builtin_lowerings
from qcompiler.passes.tfl.plugin.forms import (
    CASTS,
    COMPARISONS,
    FLOATS,
    INDICES,
    MAX_RANKS,
    PRODUCTS,
    QUANTIZED,
    SOURCE,
    SWEEP,
    bias_of,
    data_of,
    dims_of,
    kind_of,
    op_of,
    type_text,
)
from qcompiler.passes.tfl.runtime_rule import RuleBook
from qcompiler.tflite.records import Node, Shape, Tensor
from qcompiler.tflite.schema import COMPOSITE

RULES = RuleBook()
_BINARY = f"{COMPARISONS} ADD SUB MUL DIV MAXIMUM MINIMUM POW PRELU SQUARED_DIFFERENCE"


@RULES.rule(
    "custom-op",
    "",
    "A custom op must be claimed by an op package.",
    "Pass a package that claims it in op_packages.",
    SOURCE,
)
def _custom_op(node: Node, _: Support) -> str | None:
    return f"{node.op} is a custom op" if node.is_custom else None


@RULES.rule(
    "no-builder",
    "",
    "The plugin must have a builder for the op. It folds nothing, not even SHAPE or DENSIFY.",
    "Export with fixed sizes and dense weights, and write SQUEEZE and EXPAND_DIMS as RESHAPE.",
    SOURCE,
    lifted="SQUEEZE gets one after 2.2.0 (LiteRT pull request 8909).",
)
def _no_builder(node: Node, _: Support) -> str | None:
    return None if op_of(node) in MAX_RANKS else f"{op_of(node)} has no builder"


_PARAMETERS = {
    op: positions
    for ops, positions in {
        "MEAN SUM REDUCE_MAX REDUCE_MIN ARG_MAX ARG_MIN CUMSUM TOPK_V2": (1,),
        "MIRROR_PAD PAD REVERSE_V2 TILE TRANSPOSE": (1,),
        "BATCH_TO_SPACE_ND PADV2 SLICE SPACE_TO_BATCH_ND SPLIT_V": (1, 2),
        "ONE_HOT STRIDED_SLICE": (1, 2, 3),
        "SCATTER_ND": (2,),
        "SPLIT": (0,),
    }.items()
    for op in ops.split()
}


def _is_reshape(node: Node) -> bool:
    """The builders make a RESHAPE of a PACK or SPLIT_V that has one part."""
    parts = {"PACK": node.inputs, "SPLIT_V": node.outputs}.get(node.op, ())
    return len(parts) == 1


def _forms(node: Node) -> Mapping[str, int]:
    """Scalars become vectors, so a PACK of them is a CONCATENATION."""
    if _is_reshape(node):
        return MAX_RANKS["RESHAPE"]
    is_join = node.op == "PACK" and not node.input(0).shape
    return MAX_RANKS["CONCATENATION" if is_join else op_of(node)]


@RULES.rule(
    "constant-parameter",
    " ".join(_PARAMETERS),
    "Axes, sizes, paddings and fill values must be constants in the file.",
    "Export with fixed sizes, so that nothing computes them.",
    SOURCE,
)
def _computed_parameter(node: Node, _: Support) -> str | None:
    tensors = [] if _is_reshape(node) else map(node.optional_input, _PARAMETERS[node.op])
    return next((f"{t} is computed" for t in tensors if t and t.data is None), None)


@RULES.rule(
    "dynamic-range",
    f"{PRODUCTS} EMBEDDING_LOOKUP",
    "Integer weights need quantized activations, not dynamic-range quantization.",
    "Quantize the activations too, with a representative dataset, or keep the weights in float.",
    SWEEP,
    lifted="FULLY_CONNECTED is taken after 2.2.0 (LiteRT pull request 9413).",
)
def _dynamic_range(node: Node, _: Support) -> str | None:
    weights, result = node.input(1), node.output
    if kind_of(result) in FLOATS and kind_of(weights) not in FLOATS:
        return f"{type_text(result)}, and {type_text(weights)}"
    return None


@RULES.rule(
    "int64",
    "",
    "Data, indices and results must not be int64. CAST may go between int32 and int64.",
    "Export indices, positions and masks as int32.",
    SWEEP,
)
def _int64(node: Node, _: Support) -> str | None:
    indices = map(node.input, INDICES.get(node.op, ()))
    tensors = (data_of(node), *indices, *node.outputs)
    if node.op == "CAST" and {tensor.type for tensor in tensors} & {"INT32", "UINT32"}:
        return None
    return next((type_text(tensor) for tensor in tensors if tensor.type == "INT64"), None)


@RULES.rule(
    "int16-depthwise",
    "DEPTHWISE_CONV_2D",
    "A depthwise convolution must not have 16-bit activations.",
    "Write it as a CONV_2D with a group for each channel, or quantize it to 8 bits.",
    SWEEP,
)
def _int16_depthwise(node: Node, _: Support) -> str | None:
    return type_text(data_of(node)) if data_of(node).type == "INT16" else None


@RULES.rule(
    "int16-op",
    " ".join(op for op, forms in MAX_RANKS.items() if "int16" not in forms and forms),
    "The op must not have 16-bit activations.",
    "Quantize this node to 8 bits or leave it in float, whichever it takes.",
    SWEEP,
)
def _int16_op(node: Node, _: Support) -> str | None:
    is_refused = kind_of(data_of(node)) == "int16" and "int16" not in _forms(node)
    return type_text(data_of(node)) if is_refused else None


@RULES.rule(
    "data-type",
    "",
    "The data must have a type that is listed for the op.",
    "Export this node with one of those types.",
    SWEEP,
)
def _data_type(node: Node, _: Support) -> str | None:
    data, forms = data_of(node), _forms(node)
    if kind_of(data) in forms:
        return None
    return f"{type_text(data)}, and {op_of(node)} takes {', '.join(forms) or 'no type'}"


def _result_kinds(node: Node) -> tuple[str, ...]:
    kind = kind_of(data_of(node))
    if node.op in COMPARISONS.split():
        return ("bool",)
    match node.op:
        case "CAST":
            return CASTS[kind]
        case "ARG_MAX" | "ARG_MIN":
            return ("int32",)
        case "QUANTIZE":
            return QUANTIZED
        case "DEQUANTIZE":
            return FLOATS
        case "EMBEDDING_LOOKUP" if kind in QUANTIZED:
            return QUANTIZED
    return (kind,)


@RULES.rule(
    "result-type",
    "",
    "A result must have its data's type, or one that the op can convert to.",
    "Convert in a node of its own: a QUANTIZE, or a CAST to int32.",
    SWEEP,
)
def _result_type(node: Node, _: Support) -> str | None:
    results = node.outputs[:1] if node.op == "TOPK_V2" else node.outputs
    found = (tensor for tensor in results if kind_of(tensor) not in _result_kinds(node))
    return next((f"{type_text(data_of(node))}, and {type_text(tensor)}" for tensor in found), None)


def _allowed_kinds(node: Node) -> Iterator[tuple[Tensor | None, tuple[str, ...]]]:
    """Yield the inputs besides the data, each with the kinds that it may have."""
    kind = kind_of(data_of(node))
    for position in INDICES.get(node.op, ()):
        yield node.input(position), ("int32", "uint32")
    if node.op in _BINARY.split():
        yield node.input(1), (kind,)
    if node.op in PRODUCTS.split():
        yield node.input(1), (kind, "int8") if kind in QUANTIZED else (kind,)
        yield bias_of(node), ("int32", "int64") if kind in QUANTIZED else (kind,)


@RULES.rule(
    "operand-type",
    " ".join([_BINARY, PRODUCTS, *INDICES]),
    "Operands must have the data's type, and indices be int32. Quantized data may have int8 "
    "weights, and needs an integer bias.",
    "Convert the operand in a node of its own.",
    SWEEP,
)
def _operand_type(node: Node, _: Support) -> str | None:
    found = (t for t, kinds in _allowed_kinds(node) if t and kind_of(t) not in kinds)
    return next((f"{type_text(data_of(node))}, and {type_text(tensor)}" for tensor in found), None)


@RULES.rule(
    "no-fp16",
    "",
    "Floats need a chip that has fp16. Without it, float32 may still go through CAST, DEQUANTIZE, "
    "ONE_HOT, QUANTIZE, RESHAPE and TRANSPOSE.",
    "Quantize the model, or choose such a target.",
    SWEEP,
)
def _no_fp16(node: Node, support: Support) -> str | None:
    if support.machine.has_fp16 or node.op == "QUANTIZE":
        return None
    is_exempt = node.op in ("CAST", "DEQUANTIZE", "ONE_HOT", "RESHAPE", "TRANSPOSE")
    floats = ("FLOAT16",) if is_exempt or _is_reshape(node) else ("FLOAT16", "FLOAT32")
    return next((type_text(tensor) for tensor in operands(node) if tensor.type in floats), None)


@RULES.rule(
    "max-rank",
    "",
    "Tensors must have no more dimensions than are listed for the op and the type.",
    "Merge dimensions with a RESHAPE first. That too takes at most 5.",
    SWEEP,
)
def _max_rank(node: Node, _: Support) -> str | None:
    limit = _forms(node)[kind_of(data_of(node))]
    found = (t for t in operands(node) if len(t.shape) > limit)
    return next((f"{t} has {len(t.shape)}, and {limit} are the most" for t in found), None)


@RULES.rule(
    "stored-shape",
    "",
    "The shapes in the file must agree with each other, with 1 for each free dimension.",
    "Export with fixed sizes: the plugin works out no shapes.",
    f"{SOURCE}, {SWEEP}",
)
def _stored_shape(node: Node, _: Support) -> str | None:
    stored = [dims_of(tensor) for tensor in node.outputs]
    if node.op == "RESHAPE":
        is_whole = math.prod(stored[0]) == math.prod(node.input(0).shape)
        return None if is_whole else f"it makes {stored[0]} of {node.input(0).shape}"
    if node.op == COMPOSITE:
        shapes: Sequence[Shape] | None = [node.input(0).shape]
    else:
        lowering = builtin_lowerings().get(node.op)
        try:
            shapes = lowering.shapes(node) if lowering else None
        except ModelError as error:
            return str(error).removeprefix(f"{node}: ")
    for tensor, shape in zip(node.outputs, shapes or (), strict=False):
        if dims_of(tensor) != (tuple(shape) or (1,)):
            return f"{tensor} is stored as {tensor.shape}, and should be {tuple(shape)}"
    return None
