"""A model as it would be in 8 bits, good for timing alone: its scales come from no data."""

import numpy as np

from qcompiler.tflite.records import Model, Node, Quantization, Tensor

_WIDE = ("FLOAT32", "INT16")
_MOST_WEIGHTS = 1 << 28
_ACTIVATION = Quantization((1 / 256,), (-128,))
"""What LOGISTIC and SOFTMAX must give. With one scale throughout, every move and join is legal."""
_FIXED = {
    "TANH": Quantization((1 / 128,), (0,)),
    "L2_NORMALIZATION": Quantization((1 / 128,), (0,)),
    "LOG_SOFTMAX": Quantization((16 / 256,), (127,)),
}
_BIAS_POSITIONS = {"CONV_2D": 2, "DEPTHWISE_CONV_2D": 2, "FULLY_CONNECTED": 2, "TRANSPOSE_CONV": 3}
_WITH_OWN_SCALES = (*_BIAS_POSITIONS, "BATCH_MATMUL", "ADD", "SUB", "MUL", "DIV", "PRELU")


def in_eight_bits(model: Model) -> bool:
    """Retype the records of a float32 or 16-bit model. Return False for any other."""
    nodes = [node for subgraph in model.subgraphs for node in subgraph.nodes]
    tensors = {tensor for node in nodes for tensor in (*node.present_inputs, *node.outputs)}
    layers = [node for node in nodes if node.op in _BIAS_POSITIONS]
    is_plain = all(_is_plain(node) for node in layers) and not any(t.packed for t in tensors)
    weights = sum(tensor.data.size for tensor in tensors if is_plain and tensor.data is not None)
    if not (layers and is_plain and weights <= _MOST_WEIGHTS):
        return False
    for node in nodes:
        bias = node.optional_input(_BIAS_POSITIONS[node.op]) if node in layers else None
        for tensor in node.present_inputs:
            if tensor.type in _WIDE and tensor is not bias:
                _narrow(tensor, has_own_scale=node.op in _WITH_OWN_SCALES)
        for tensor in node.outputs:
            if tensor.type in _WIDE:
                tensor.type, tensor.quantization = "INT8", _FIXED.get(node.op, _ACTIVATION)
        if bias is not None:
            bias.type, bias.data = "INT32", np.zeros(bias.shape, np.int32)
            weight = node.input(1).quantization
            assert weight
            scales = tuple(_ACTIVATION.scales[0] * scale for scale in weight.scales)
            bias.quantization = Quantization(scales, (0,) * len(scales))
    return True


def _is_plain(layer: Node) -> bool:
    kinds = layer.output.type, layer.input(1).type
    return kinds in (("FLOAT32", "FLOAT32"), ("INT16", "INT8")) and layer.input(1).is_constant


def _narrow(tensor: Tensor, has_own_scale: bool) -> None:
    real = None if tensor.data is None else np.nan_to_num(tensor.data * np.float32(tensor.scale))
    tensor.type, tensor.quantization = "INT8", _ACTIVATION
    if real is None:
        return
    if has_own_scale:
        peak = max(float(np.abs(real).max(initial=0)), 1e-6)
        tensor.quantization = Quantization((min(peak / 127, 1.0),), (0,))
    with np.errstate(over="ignore"):
        steps = np.rint(real / np.float32(tensor.scale)) + tensor.zero_point
    tensor.data = np.asarray(np.clip(steps, -128, 127), np.int8)
    tensor.data.flags.writeable = False
