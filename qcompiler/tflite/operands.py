"""Each builtin operator's operands, by name, and how many results it has."""

from functools import cache
from typing import NamedTuple


class Operands(NamedTuple):
    names: tuple[str, ...]
    optional: frozenset[str]
    is_variadic: bool
    """Whether any number of operands may follow the named ones."""
    results: int | None
    """None stands for any number."""


# `?` marks an optional operand, and `...` any more. There is one result, unless `->` says.
# An operator that is not listed, as are control flow and StableHLO, takes and gives any number.
_DECLARED = {
    """ABS AVERAGE_POOL_2D BITCAST BUCKETIZE CAST CEIL COMPLEX_ABS COS DENSIFY DEPTH_TO_SPACE
    DEQUANTIZE ELU EXP FAKE_QUANT FLOOR GELU HARD_SWISH IMAG L2_NORMALIZATION L2_POOL_2D LEAKY_RELU
    LOCAL_RESPONSE_NORMALIZATION LOG LOGICAL_NOT LOGISTIC LOG_SOFTMAX MATRIX_DIAG MAX_POOL_2D NEG
    QUANTIZE RANK REAL RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 ROUND RSQRT SHAPE SIGN SIN SKIP_GRAM
    SOFTMAX SPACE_TO_DEPTH SQRT SQUARE SQUEEZE TANH WHERE ZEROS_LIKE""": "input",
    """ADD ATAN2 BITWISE_XOR BROADCAST_ARGS DIV EQUAL FLOOR_DIV FLOOR_MOD GREATER GREATER_EQUAL LESS
    LESS_EQUAL LOGICAL_AND LOGICAL_OR MAXIMUM MINIMUM MUL NOT_EQUAL POW RIGHT_SHIFT
    SQUARED_DIFFERENCE SUB""": "lhs rhs",
    "ADD_N CONCATENATION PACK": "input ...",
    "ARG_MAX ARG_MIN CUMSUM EXPAND_DIMS": "input axis",
    "MEAN SUM REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD REVERSE_V2": "input axes",
    "ASSIGN_VARIABLE": "resource value -> 0",
    "BATCH_MATMUL": "input other",
    "BATCH_TO_SPACE_ND": "input block_shape crops",
    "BIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_RNN LSTM": "input ... -> any",
    "BROADCAST_TO": "input shape",
    "CALL_ONCE": "-> 0",
    "CONV_2D CONV_3D DEPTHWISE_CONV_2D": "input filter bias?",
    "FULLY_CONNECTED": "input filter bias? -> any",  # Shuffled weights bring a second result.
    "CONV_3D_TRANSPOSE TRANSPOSE_CONV": "output_shape filter input bias?",
    "DILATE": "input dilations padding_value",
    "DYNAMIC_UPDATE_SLICE": "input update start_indices",
    "EMBEDDING_LOOKUP": "indices input",
    "EMBEDDING_LOOKUP_SPARSE": "ids indices dense_shape weights input",
    "FILL": "shape input",
    "GATHER GATHER_ND": "input indices",
    "HASHTABLE VAR_HANDLE": "",
    "HASHTABLE_FIND": "resource keys default_value",
    "HASHTABLE_IMPORT": "resource keys values -> 0",
    "HASHTABLE_LOOKUP": "lookup keys input -> 2",
    "HASHTABLE_SIZE READ_VARIABLE": "resource",
    "LSH_PROJECTION": "seeds input weights?",
    "MATRIX_SET_DIAG": "input diagonal",
    "MIRROR_PAD": "input paddings",
    "MULTINOMIAL": "input num_samples",
    "NON_MAX_SUPPRESSION_V4": "boxes scores limit iou_threshold score_threshold -> 2",
    "NON_MAX_SUPPRESSION_V5": "boxes scores limit iou_threshold score_threshold sigma -> 3",
    "ONE_HOT": "indices depth input off_value",
    "PAD PADV2": "input paddings value?",
    "PRELU": "input alpha",
    "RANDOM_STANDARD_NORMAL RANDOM_UNIFORM": "shape",
    "RANGE": "start limit delta",
    "RESHAPE": "input shape?",
    "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR": "input size",
    "REVERSE_SEQUENCE": "input lengths",
    "RFFT2D": "input fft_length",
    "RNN UNIDIRECTIONAL_SEQUENCE_RNN": "input weights recurrent_weights bias state",
    "SCATTER_ND": "indices input shape",
    "SEGMENT_SUM": "input segment_ids",
    "SELECT SELECT_V2": "condition lhs rhs",
    "SLICE": "input begin size",
    "SPACE_TO_BATCH_ND": "input block_shape paddings",
    "SPARSE_TO_DENSE": "indices shape input default_value",
    "SPLIT": "axis input -> any",
    "SPLIT_V": "input sizes axis -> any",
    "STRIDED_SLICE": "input begin end strides",
    "SVDF": "input feature_weights time_weights bias? state",
    "TILE": "input multiples",
    "TOPK_V2": "input k -> 2",
    "TRANSPOSE": "input permutation",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "input ...",
    "UNIQUE": "input -> 2",
    "UNPACK": "input -> any",
    """UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN UNSORTED_SEGMENT_PROD
    UNSORTED_SEGMENT_SUM""": "input segment_ids num_segments",
}
_BY_OP = {op: text for ops, text in _DECLARED.items() for op in ops.split()}


@cache
def operands_of(op: str) -> Operands:
    operands, _, results = _BY_OP.get(op, "... -> any").partition("->")
    words = operands.replace("...", "").split()
    return Operands(
        tuple(word.rstrip("?") for word in words),
        frozenset(word[:-1] for word in words if word.endswith("?")),
        "..." in operands,
        None if "any" in results else int(results or 1),
    )
