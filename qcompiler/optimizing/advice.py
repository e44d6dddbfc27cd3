"""What to change in the source model, for the nodes that no repair has moved to the NPU."""

from collections.abc import Mapping
from dataclasses import dataclass

from qcompiler.passes.tfl.repairs.hints import allowance_in, without_hint
from qcompiler.report.figures import Figures

_DATA_SHAPES = (
    "Its result's size depends on the data. Keep a fixed size: use torch.where(mask, x, 0) or "
    "topk in place of nonzero, unique or x[mask] (in Keras, ops.where with three arguments)."
)
_SUPPRESSION = (
    "Non-maximum suppression belongs on the CPU. It is cheapest as the last node, or in your app: "
    "export boxes and scores without torchvision.ops.nms or tf.image.non_max_suppression."
)
_STATE = (
    "Pass the state in and out: return it from forward() and take it as an argument, in place of a "
    "buffer (in Keras, stateful=False with return_state=True)."
)
_RECURRENT = (
    "Export the layer unrolled: loop over nn.LSTMCell or nn.GRUCell in forward(), or set "
    "unroll=True in Keras."
)
_BY_OPS = {
    "WHERE UNIQUE SPARSE_TO_DENSE": _DATA_SHAPES,
    "NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 TFLite_Detection_PostProcess": _SUPPRESSION,
    "VAR_HANDLE READ_VARIABLE ASSIGN_VARIABLE CALL_ONCE SVDF": _STATE,
    """LSTM RNN UNIDIRECTIONAL_SEQUENCE_LSTM UNIDIRECTIONAL_SEQUENCE_RNN BIDIRECTIONAL_SEQUENCE_LSTM
    BIDIRECTIONAL_SEQUENCE_RNN""": _RECURRENT,
    "WHILE STABLEHLO_WHILE": "Export one step, and loop in your app; or give the loop a fixed "
    "count, with a Python loop in place of torch.while_loop (in Keras, unroll=True).",
    "IF STABLEHLO_CASE": "Compute both branches and choose with torch.where, in place of "
    "torch.cond or tf.cond; or export a signature for each.",
    "RFFT2D COMPLEX_ABS REAL IMAG": "Write torch.stft or tf.signal.stft as a Conv1d with fixed "
    "cosine and sine weights, or compute the spectrogram in your app.",
    "RANDOM_UNIFORM RANDOM_STANDARD_NORMAL MULTINOMIAL": "Call model.eval() before exporting (in "
    "Keras, training=False). Pass noise in as an input, and sample in your app.",
    "HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE SKIP_GRAM": "Tokenize in your app: "
    "move TextVectorization and StringLookup out of the model, and pass int32 ids.",
    "STABLEHLO_SORT": "Use torch.topk in place of sort or argsort.",
    "STABLEHLO_SCATTER": "Assign along one axis (x[:, i] = y), or use torch.where with a mask.",
    "STABLEHLO_REDUCE_WINDOW": "Use nn.MaxPool2d or nn.AvgPool2d with no dilation or ceil_mode.",
    "ATAN2": "Compute torch.atan2 or torch.angle in your app, from the two parts.",
    "CONV_3D_TRANSPOSE": "Replace nn.ConvTranspose3d with nn.Upsample and nn.Conv3d.",
}
_BY_OP = {op: text for ops, text in _BY_OPS.items() for op in ops.split()}
_BY_RULE = {
    "int64": "Trace with int32 ids and masks, and call .int() on the results of argmax and topk.",
    "max-rank": "Merge dimensions with reshape or flatten, so that no tensor has more than 5: "
    "inputs and outputs neither.",
    "constant-parameter": "Compute sizes from x.shape as Python ints, and export without "
    "dynamic_shapes (in Keras, give Input a batch_size).",
    "stored-shape": "Its shape depends on the data. Replace the node where that begins.",
    "dynamic-range": "Quantize statically, with calibration data (a static recipe in "
    "ai-edge-quantizer, or a representative_dataset), or export in float.",
    "blockwise-scales": "Quantize with CHANNELWISE granularity, or export in float.",
    "no-fp16": "This chip has no floats: quantize every layer statically, with calibration data.",
    "variable-tensor": _RECURRENT,
}


@dataclass(frozen=True)
class Advice:
    """Some nodes of the optimized model that stay on the CPU, or an obstacle with none."""

    signature: str | None
    op: str
    rule: str
    nodes: tuple[int, ...]
    offense: str
    text: str


def advice_for(summaries: Mapping[str | None, Figures]) -> list[Advice]:
    found: dict[object, Advice] = {}
    for obstacle in next(iter(summaries.values())).obstacles:
        text = _text(obstacle.remedy, _BY_RULE.get(obstacle.rule))
        found.setdefault(obstacle.rule, Advice(None, "", obstacle.rule, (), obstacle.offense, text))
    for key, summary in summaries.items():
        fallbacks = {fallback.node: fallback for fallback in summary.fallbacks}
        for blocker in summary.blockers:
            first = fallbacks[blocker.nodes[0]]
            text = _text(first.remedy, _BY_OP.get(first.op) or _BY_RULE.get(first.rule))
            if first.op.startswith("Flex"):
                text = f"Replace tf.raw_ops.{first.op[4:]}, and convert without SELECT_TF_OPS."
            fields = first.op, first.rule, blocker.nodes, first.offense, text
            found[key, first.op, first.rule] = Advice(key, *fields)
    return list(found.values())


def _text(remedy: str, in_framework_terms: str | None) -> str:
    text, allow = in_framework_terms or without_hint(remedy), allowance_in(remedy)
    return f"Give --allow {allow}. Or: {text}" if allow else text
