"""What each backend takes, after the operator tables of Qualcomm's QNN delegate manual."""

from collections.abc import Mapping

from qcompiler.passes.lowering.framework import Rule, Support
from qcompiler.passes.lowering.rules import FLOATS, QUANTIZED, operands
from qcompiler.tflite.records import Node, Tensor


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


DELEGATE_OPS = _ops("""
    ABS ADD ADD_N ARG_MAX ARG_MIN AVERAGE_POOL_2D BATCH_MATMUL BATCH_TO_SPACE_ND CAST CEIL
    CONCATENATION CONV_2D CONV_3D CONV_3D_TRANSPOSE COS CUMSUM DEPTH_TO_SPACE DEPTHWISE_CONV_2D
    DEQUANTIZE DIV ELU EQUAL EXP EXPAND_DIMS FLOOR FULLY_CONNECTED GATHER GATHER_ND GELU GREATER
    GREATER_EQUAL HARD_SWISH L2_NORMALIZATION L2_POOL_2D LEAKY_RELU LESS LESS_EQUAL
    LOCAL_RESPONSE_NORMALIZATION LOG LOG_SOFTMAX LOGICAL_AND LOGICAL_NOT LOGICAL_OR LOGISTIC LSTM
    MAX_POOL_2D MAXIMUM MEAN MINIMUM MIRROR_PAD MUL NEG NOT_EQUAL ONE_HOT PACK PAD PADV2 POW PRELU
    QUANTIZE REDUCE_MAX REDUCE_MIN REDUCE_PROD RELU RELU_0_TO_1 RELU6 RELU_N1_TO_1 RESHAPE
    RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 ROUND RSQRT SCATTER_ND SEGMENT_SUM SELECT
    SELECT_V2 SIN SLICE SOFTMAX SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT SPLIT_V SQRT SQUARE
    SQUARED_DIFFERENCE SQUEEZE STRIDED_SLICE SUB SUM TANH TFLite_Detection_PostProcess TILE TOPK_V2
    TRANSPOSE TRANSPOSE_CONV UNPACK
""")
"""The ops that the delegate maps to QNN's. Each backend lacks some of them."""

_HTP_ONLY = _ops("CEIL CONV_3D CONV_3D_TRANSPOSE CUMSUM ONE_HOT SCATTER_ND SEGMENT_SUM")
_NOT_ON_HEXAGON = _ops("L2_POOL_2D REDUCE_PROD ROUND")
_NOT_ON_DSP = _ops("COS EXPAND_DIMS GELU LOGICAL_AND LOGICAL_NOT LOGICAL_OR SIN")

BACKEND_OPS: Mapping[str, frozenset[str]] = {
    "htp": DELEGATE_OPS - _NOT_ON_HEXAGON,
    "dsp": DELEGATE_OPS - _NOT_ON_HEXAGON - _HTP_ONLY - _NOT_ON_DSP,
    "gpu": DELEGATE_OPS - _HTP_ONLY - _ops("GATHER_ND QUANTIZE"),
}

_NOT_IN_16_BITS = _ops("LOCAL_RESPONSE_NORMALIZATION LSTM")
_WEIGHTED = _ops("BATCH_MATMUL CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED TRANSPOSE_CONV")
"""Their weights are input 1."""


def _first_of(tensors: list[Tensor], types: tuple[str, ...]) -> str | None:
    return next((f"{t} is {t.type.lower()}" for t in tensors if t.type in types), None)


def _unless_some(node: Node, types: tuple[str, ...]) -> str | None:
    """Refuse a node that works on plain integers alone: as indices and biases they are welcome."""
    if any(tensor.type in types for tensor in operands(node)):
        return None
    return f"{node.output} is {node.output.type.lower()}"


def _unlisted(node: Node, support: Support) -> str | None:
    is_free = support.backend == "htp" and support.runtime != "qnn-delegate"
    if is_free or node.op in BACKEND_OPS[support.backend]:
        return None
    others = " and ".join(name for name, ops in BACKEND_OPS.items() if node.op in ops)
    return f"{support.backend} lacks {node.op}" + (f", which runs on {others}" if others else "")


def _not_8_bit(node: Node, support: Support) -> str | None:
    if support.backend != "dsp":
        return None
    floats = () if node.op in ("QUANTIZE", "DEQUANTIZE") else FLOATS
    return _first_of(operands(node), ("INT4", "INT16", *floats)) or _unless_some(
        node, ("INT8", "UINT8", "BOOL")
    )


def _not_float(node: Node, support: Support) -> str | None:
    if support.backend != "gpu":
        return None
    computed = [tensor for tensor in operands(node) if not tensor.is_constant]
    return _first_of(computed, QUANTIZED) or _unless_some(node, (*FLOATS, "BOOL"))


def _in_16_bits(node: Node, _: Support) -> str | None:
    return _first_of(list(node.outputs), ("INT16",)) if node.op in _NOT_IN_16_BITS else None


def _wide_weights(node: Node, support: Support) -> str | None:
    weights = node.optional_input(1) if node.op in _WEIGHTED else None
    if weights is None or (support.machine.has_int16_weights and node.output.type == "INT16"):
        return None
    return _first_of([weights], ("INT16",))


BACKEND_RULES: tuple[Rule, ...] = (
    Rule(
        "backend-op",
        "The op must be on the backend's list.",
        "Use a backend that has it, or express it with other ops.",
        _unlisted,
    ),
    Rule(
        "dsp-8-bit",
        "The DSP backend computes on 8-bit quantized tensors only.",
        "Quantize the model to 8 bits, or use a target with the htp backend.",
        _not_8_bit,
    ),
    Rule(
        "gpu-float",
        "The GPU backend computes on floats only.",
        "Use the float model, or the htp backend.",
        _not_float,
    ),
    Rule(
        "16-bit-op",
        "LOCAL_RESPONSE_NORMALIZATION and LSTM must not have 16-bit activations.",
        "Quantize this node to 8 bits, or leave it in float.",
        _in_16_bits,
    ),
    Rule(
        "16-bit-weights",
        "16-bit weights need 16-bit activations, and a v73 or later target.",
        "Quantize the weights to 8 bits, or use sm8550 or a later target.",
        _wide_weights,
    ),
)
