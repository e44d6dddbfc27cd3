"""The types and ranks at which Qualcomm's validator takes each op that the plugin translates.

The sweep of `benchmarks/verdicts.py` found them. They are the same from v68 to v81.
"""

from collections.abc import Mapping

from qcompiler.tflite.records import Node, Shape, Tensor
from qcompiler.tflite.schema import COMPOSITE

FLOATS = ("float32", "float16")
QUANTIZED = ("int8", "uint8", "int16")

# For each kind of data, the most dimensions. "float" is both widths, and "8-bit" both signs.
_FORMS = {
    "ABS RELU6 RELU_0_TO_1 RELU_N1_TO_1 REDUCE_MIN": "float:5 8-bit:5 int32:5",
    """ADD DIV MUL SQUARE SUB SUM SELECT SELECT_V2 GATHER EMBEDDING_LOOKUP DYNAMIC_UPDATE_SLICE
    NOT_EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL""": "float:5 8-bit:5 int16:5 int32:5",
    "ARG_MAX TOPK_V2": "float:4 8-bit:4 int32:4",
    """ARG_MIN AVERAGE_POOL_2D BATCH_TO_SPACE_ND DEPTH_TO_SPACE DEPTHWISE_CONV_2D HARD_SWISH LOG
    RESIZE_NEAREST_NEIGHBOR SPACE_TO_BATCH_ND SPACE_TO_DEPTH""": "float:4 8-bit:4",
    "BATCH_MATMUL LOGISTIC MEAN PAD PRELU QUANTIZE RELU SOFTMAX UNPACK": "float:5 8-bit:5 int16:5",
    "BROADCAST_TO": "float32:5 8-bit:5 int16:5 int32:5 bool:4",
    "CAST": "float:5 8-bit:5 int32:5 uint32:5 int64:5 bool:5 plain_uint8:5 plain_int16:5",
    "CEIL COS FLOOR LOG_SOFTMAX NEG ROUND SIGN SIN": "float:4 uint8:4",
    "CONCATENATION SPLIT SPLIT_V": "float:5 8-bit:5 int16:5 int32:5 bool:5",
    """CONV_2D ELU FLOOR_DIV FULLY_CONNECTED L2_NORMALIZATION MAX_POOL_2D RESIZE_BILINEAR TANH
    TRANSPOSE_CONV odml.l2_norm""": "float:4 8-bit:4 int16:4",
    "CONV_3D PACK": "float:5 8-bit:5",
    "CUMSUM": "float:4 uint8:5 int32:4",
    "DEQUANTIZE": "float16:5 8-bit:5 int16:5",
    "EQUAL": "float32:4 float16:5 8-bit:5 int16:5 int32:5",
    "EXP POW": "float:5 uint8:5",
    "FLOOR_MOD": "int32:5",
    "GATHER_ND": "float:4 8-bit:5 int32:5",
    "GELU SQRT": "float:5 8-bit:4 int16:4",
    "L2_POOL_2D": "",
    "LEAKY_RELU": "float32:5 8-bit:5 int16:5",
    "LOGICAL_AND LOGICAL_NOT": "bool:4 uint8:4",
    "LOGICAL_OR": "bool:4 8-bit:4",
    "MAXIMUM": "float:4 8-bit:5 int16:5 int32:5",
    "MINIMUM": "float:4 8-bit:5 int32:5",
    "MIRROR_PAD SQUARED_DIFFERENCE": "float:4 8-bit:5 int16:5",
    "ONE_HOT": "float32:3 8-bit:3",
    "PADV2": "float32:5 8-bit:5",
    "REDUCE_ALL REDUCE_ANY": "bool:5",
    "REDUCE_MAX": "float:5 8-bit:5 int16:5 int32:4",
    "RESHAPE": "float:5 8-bit:5 int16:5 int32:5 bool:5 plain_uint8:5",
    "REVERSE_V2 SLICE STRIDED_SLICE": "float:5 8-bit:5 int16:5 int32:5 plain_uint8:5",
    "RSQRT": "float:5 8-bit:5 int16:4",
    "SCATTER_ND": "float32:5 8-bit:5 int16:5 int32:5",
    "TILE": "float:5 8-bit:5 int32:4 bool:4",
    "TRANSPOSE": "float:5 8-bit:5 int16:4 int32:4 bool:5",
    "odml.group_norm": "float:4 uint8:4",
    "odml.rms_norm": "float32:4 uint8:4 int16:4",
}
_GROUPS = {"float": FLOATS, "8-bit": ("int8", "uint8")}

MAX_RANKS: Mapping[str, Mapping[str, int]] = {
    op: {
        kind: int(rank)
        for name, rank in (form.split(":") for form in forms.split())
        for kind in _GROUPS.get(name, [name.replace("_", " ")])
    }
    for ops, forms in _FORMS.items()
    for op in ops.split()
}
"""By op, then by the kind of its data. The plugin has a builder for just these ops."""

_COMMON_CASTS = ("float32", "int32", "uint32", "bool", "int8", "uint8", "plain uint8")
CASTS: Mapping[str, tuple[str, ...]] = {
    **dict.fromkeys(["int8", "uint8"], _COMMON_CASTS),
    **dict.fromkeys(["float32", "bool", "plain uint8"], (*_COMMON_CASTS, "float16")),
    "float16": ("float32", "float16", "int32"),
    "int32": (*_COMMON_CASTS, "float16", "int64"),
    "uint32": (*_COMMON_CASTS, "int64"),
    "int64": ("int32", "uint32"),
    "plain int16": ("int32",),
}
"""What CAST may make of each kind."""

SOURCE, SWEEP = "the plugin's source", "the validator"
"""Where a rule was seen."""

CONVOLUTIONS = "CONV_2D CONV_3D DEPTHWISE_CONV_2D TRANSPOSE_CONV"
LAYERS = f"{CONVOLUTIONS} FULLY_CONNECTED"
PRODUCTS = f"{LAYERS} BATCH_MATMUL"
COMPARISONS = "EQUAL NOT_EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL"
REDUCTIONS = "MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_ALL REDUCE_ANY"

INDICES = {
    **dict.fromkeys(["EMBEDDING_LOOKUP", "ONE_HOT", "SCATTER_ND"], (0,)),
    **dict.fromkeys([*REDUCTIONS.split(), "CUMSUM", "GATHER", "GATHER_ND", "REVERSE_V2"], (1,)),
    "DYNAMIC_UPDATE_SLICE": (2,),
    "SLICE": (1, 2),
    "STRIDED_SLICE": (1, 2, 3),
}
"""The inputs that hold indices, axes or bounds, which must be int32."""
_DATA_POSITIONS = {
    **dict.fromkeys(["EMBEDDING_LOOKUP", "SCATTER_ND", "SELECT", "SELECT_V2", "SPLIT"], 1),
    **dict.fromkeys(["ONE_HOT", "TRANSPOSE_CONV"], 2),
}


def op_of(node: Node) -> str:
    """A composite goes by its own name."""
    return str(node.options["name"]) if node.op == COMPOSITE else node.op


def data_of(node: Node) -> Tensor:
    """Return the input whose type is the op's."""
    return node.input(_DATA_POSITIONS.get(node.op, 0))


def kind_of(tensor: Tensor) -> str:
    """QNN has one type for a narrow integer with scales, and another for a plain one."""
    kind = "int8" if tensor.type in ("INT2", "INT4") else tensor.type.lower()
    return f"plain {kind}" if kind in QUANTIZED and not tensor.quantization else kind


def is_per_channel(tensor: Tensor) -> bool:
    return bool(tensor.quantization and tensor.quantization.per_channel)


def type_text(tensor: Tensor) -> str:
    lack = " without a scale" if kind_of(tensor).startswith("plain") else ""
    return f"{tensor} is {tensor.type.lower()}{lack}"


def dims_of(tensor: Tensor) -> Shape:
    """QNN has no scalars."""
    return tensor.shape or (1,)


def bias_of(node: Node) -> Tensor | None:
    return node.optional_input(3 if node.op == "TRANSPOSE_CONV" else 2)
