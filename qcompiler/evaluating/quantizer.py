"""Static quantization by ai-edge-quantizer's rules, to try a recipe before it is used.

Its tables and its calibration follow version 0.10 of that tool, with `min_max_uniform_quantize`.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qcompiler.qhpi import Array
from qcompiler.tflite.records import DTYPES, Model, Node, Quantization, Subgraph, Tensor

_KEEPS_INPUT_SCALE = {
    *("AVERAGE_POOL_2D", "BROADCAST_TO", "GATHER", "GATHER_ND", "MAX_POOL_2D", "MIRROR_PAD"),
    *("PAD", "REDUCE_MIN", "RESHAPE", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "SLICE"),
    *("SPACE_TO_DEPTH", "SPLIT", "STRIDED_SLICE", "TRANSPOSE", "UNPACK"),
}
_IMPOSES_OUTPUT_SCALE = {
    *("CONCATENATION", "DYNAMIC_UPDATE_SLICE", "MAXIMUM", "PACK", "PADV2", "SELECT", "SELECT_V2"),
}
_FIXED_SCALES = {
    "SOFTMAX": {8: (2**-8, -128), 16: (2**-15, 0)},
    "LOGISTIC": {8: (2**-8, -128), 16: (2**-15, 0)},
    "TANH": {8: (2**-7, 0), 16: (2**-15, 0)},
}
_PRODUCTS = {
    "CONV_2D": (0, 2, 0),
    "DEPTHWISE_CONV_2D": (0, 2, 3),
    "FULLY_CONNECTED": (0, 2, 0),
    "TRANSPOSE_CONV": (2, 3, 0),
}
"""The positions of the input and of the bias, and the axis of the weights' channels."""
_OPS = {
    *(*_KEEPS_INPUT_SCALE, *_IMPOSES_OUTPUT_SCALE, *_FIXED_SCALES, *_PRODUCTS),
    *("ADD", "BATCH_MATMUL", "DIV", "EQUAL", "GELU", "HARD_SWISH", "MEAN", "MUL", "NOT_EQUAL"),
    *("RELU", "RSQRT", "SQRT", "SQUARED_DIFFERENCE", "SUB", "SUM"),
}
_ONLY_8_BITS = ("HARD_SWISH", "SPACE_TO_DEPTH", "SQUARED_DIFFERENCE")
_SMOOTHING = 0.95
_LEAST_HALVED = 4096
_LEAST_RANGE, _MOST_RANGE = 1e-9, 1e30

Ranges = dict[int, tuple[float, float]]
"""Each float tensor's calibrated least and greatest value, by index."""


class _Form(NamedTuple):
    type: str = "FLOAT32"
    quantization: Quantization | None = None


def calibrate(ranges: Ranges, tensors: Mapping[int, Array]) -> None:
    """Move the ranges towards one sample's. As a moving average, they clip the largest values."""
    for index, values in tensors.items():
        if values.dtype == np.float32 and values.size:
            own = np.array([values.min(), values.max()], np.float64)
            with np.errstate(invalid="ignore"):
                low, high = _SMOOTHING * np.array(ranges.get(index, own)) + (1 - _SMOOTHING) * own
            ranges[index] = float(low), float(high)


def widths(node: Node, ranges: Ranges) -> tuple[int, ...]:
    """Return the bits that a node's activations may be given: none if it must stay as it is."""
    floats = [t for t in (*node.present_inputs, *node.outputs) if t.type == "FLOAT32"]
    computed = [tensor for tensor in floats if not tensor.is_constant]
    if node.op not in _OPS or node.is_custom or not computed:
        return ()
    if not all(tensor.index in ranges for tensor in computed):
        return ()
    if not all(np.abs(_range(tensor, ranges)).max() < _MOST_RANGE for tensor in floats):
        return ()
    if node.op == "BATCH_MATMUL" and node.input(0).is_constant:
        return ()  # The quantizer would take it for weights, which no kernel has on the left.
    if node.op in _PRODUCTS:
        fixed = filter(None, (node.input(1), node.optional_input(_PRODUCTS[node.op][1])))
        if not all(tensor.is_constant and tensor.type == "FLOAT32" for tensor in fixed):
            return ()
    return (8,) if node.op in _ONLY_8_BITS else (8, 16)


def worth_halving(subgraph: Subgraph) -> set[int]:
    """Return the layers with large float weights of their own that float16 can hold."""
    uses = Counter(tensor for node in subgraph.nodes for tensor in node.present_inputs)
    weights = {node.index: node.input(1) for node in subgraph.nodes if node.op in _PRODUCTS}
    return {
        node
        for node, tensor in weights.items()
        if (tensor.type, tensor.is_constant, uses[tensor]) == ("FLOAT32", True, 1)
        and tensor.values.size >= _LEAST_HALVED
        and np.abs(tensor.values).max() <= np.finfo(np.float16).max
    }


def clips_bias(node: Node, ranges: Ranges) -> bool:
    """A channel whose weights are all near zero gets a scale too fine for its bias in 32 bits."""
    if node.op not in _PRODUCTS:
        return False
    data_at, bias_at, axis = _PRODUCTS[node.op]
    bias, own = node.optional_input(bias_at), _activation(_range(node.input(data_at), ranges), 8)
    if bias is None or own.quantization is None:
        return False
    scales = _weight_scales(node.input(1).values, axis) * own.quantization.scales[0]
    return bool((np.abs(bias.values) > scales * 2**31).any())


def quantized_model(
    model: Model, index: int, bits: Mapping[int, int], ranges: Ranges, halved: Collection[int] = ()
) -> tuple[Model, list[int]]:
    """Give some nodes of a subgraph activations of so many `bits`, and 8-bit weights.

    Those in `halved` only store their weights as float16. Inputs and outputs stay floats. The list
    has each new node's source, by index.
    """
    rewriter = _Rewriter(model.subgraphs[index], dict(ranges))
    for node in model.subgraphs[index].nodes:
        rewriter.add(rewriter.halved(node) if node.index in halved else node, bits.get(node.index))
    subgraphs = [*model.subgraphs[:index], rewriter.finish(), *model.subgraphs[index + 1 :]]
    return replace(model, subgraphs=subgraphs), rewriter.sources


class _Rewriter:
    """Float tensors keep their indices. Each quantized form of one is a new tensor."""

    def __init__(self, subgraph: Subgraph, ranges: Ranges) -> None:
        self._subgraph, self._ranges = subgraph, ranges
        self._tensors, self._nodes = list(subgraph.tensors), list[Node]()
        self._forms: dict[Tensor, dict[_Form, Tensor]] = {}
        """Of each computed tensor. The first is the one that its node writes."""
        self.sources: list[int] = []
        self._source = 0

    def add(self, node: Node, bits: int | None) -> None:
        self._source = node.index
        if bits is None:
            inputs = tuple(tensor and self._read(tensor, _Form()) for tensor in node.inputs)
            self._append(replace(node, inputs=inputs))
            return
        floats = [t for t in node.present_inputs if t.type == "FLOAT32"]
        outputs = [tensor for tensor in node.outputs if tensor.type == "FLOAT32"]
        forms = {t: _activation(_range(t, self._ranges), bits) for t in (*floats, *outputs)}
        if node.op in _KEEPS_INPUT_SCALE:
            forms |= dict.fromkeys(outputs, forms[floats[0]])
            self._ranges |= {t.index: _range(floats[0], self._ranges) for t in outputs}
        elif node.op in _IMPOSES_OUTPUT_SCALE:
            forms |= dict.fromkeys(floats, forms[outputs[0]])
        elif node.op in _FIXED_SCALES:
            scale, zero = _FIXED_SCALES[node.op][bits]
            forms[node.output] = _Form(f"INT{bits}", Quantization((scale,), (zero,)))
            half = 1 << bits - 1
            self._ranges[node.output.index] = (-half - zero) * scale, (half - 1 - zero) * scale
        weights = self._weights(node, forms, bits)
        inputs = tuple(
            weights.get(at) or (tensor and self._read(tensor, forms.get(tensor, _Form())))
            for at, tensor in enumerate(node.inputs)
        )
        self._forms |= {t: {forms[t]: self._new(t, forms[t])} for t in outputs}
        written = tuple(self._forms[t][forms[t]] if t in outputs else t for t in node.outputs)
        self._append(replace(node, inputs=inputs, outputs=written))

    def halved(self, node: Node) -> Node:
        self._source, weights = node.index, node.input(1)
        stored, restored = (self._new(weights, _Form(kind)) for kind in ("FLOAT16", "FLOAT32"))
        stored.data = weights.values.astype(np.float16)
        self._append(Node(0, "DEQUANTIZE", (stored,), (restored,)))
        return replace(node, inputs=(node.inputs[0], restored, *node.inputs[2:]))

    def finish(self) -> Subgraph:
        for tensor in self._subgraph.outputs:
            self._read(tensor, _Form())
        return replace(self._subgraph, tensors=self._tensors, nodes=self._nodes).stripped()

    def _append(self, node: Node) -> None:
        self._nodes.append(replace(node, index=len(self._nodes)))
        self.sources.append(self._source)

    def _new(self, like: Tensor, form: _Form, real: Array | None = None) -> Tensor:
        index, data = len(self._tensors), None if real is None else _stored(real, form)
        name = f"{like.name}_{form.type.lower()}_{index}"
        tensor = Tensor(index, name, form.type, like.shape, form.quantization, data)
        tensor.shape_signature = like.shape_signature
        self._tensors.append(tensor)
        return tensor

    def _read(self, tensor: Tensor, form: _Form) -> Tensor:
        if tensor.type != "FLOAT32":
            return tensor
        if tensor.is_constant:
            return self._new(tensor, form, tensor.values) if form.quantization else tensor
        forms = self._forms.setdefault(tensor, {_Form(): tensor})
        if form not in forms:
            forms[form] = self._new(tensor, form) if form.quantization else tensor
            op = "QUANTIZE" if form.quantization else "DEQUANTIZE"
            self._append(Node(0, op, (next(iter(forms.values())),), (forms[form],)))
        return forms[form]

    def _weights(self, node: Node, forms: Mapping[Tensor, _Form], bits: int) -> dict[int, Tensor]:
        """Return a product's weights and bias, by position."""
        if node.op == "BATCH_MATMUL" and node.input(1).is_constant:
            axis = len(node.input(1).shape) - (2 if node.options.get("adj_y") else 1)
            data, bias = node.input(0), None
        elif node.op in _PRODUCTS:
            data_at, bias_at, axis = _PRODUCTS[node.op]
            data, bias = node.input(data_at), node.optional_input(bias_at)
        else:
            return {}
        real = node.input(1).values
        scales = _weight_scales(real, axis)
        found = {1: self._new(node.input(1), _channels("INT8", scales, axis), real)}
        if bias and (own := forms[data].quantization):
            form = _channels("INT32" if bits == 8 else "INT64", scales * own.scales[0], 0)
            found[bias_at] = self._new(bias, form, bias.values)
        return found


def _weight_scales(real: Array, axis: int) -> Array:
    others = tuple(other for other in range(real.ndim) if other != axis)
    return np.asarray(np.maximum(np.abs(real).max(others), _LEAST_RANGE) / 127)


def _range(tensor: Tensor, ranges: Ranges) -> tuple[float, float]:
    if not tensor.is_constant:
        return ranges[tensor.index]
    return float(tensor.values.min(initial=0)), float(tensor.values.max(initial=0))


def _activation(ends: tuple[float, float], bits: int) -> _Form:
    low, high = min(ends[0], 0), max(ends[1], 0)
    if bits == 16:
        scale, zero = max(-low, high, _LEAST_RANGE) / 32767, 0
    else:
        scale = max(high - low, _LEAST_RANGE) / 255
        zero = round(-128 - low / scale)
    return _Form(f"INT{bits}", Quantization((float(np.float32(scale)),), (zero,)))


def _channels(kind: str, scales: Array, axis: int) -> _Form:
    listed = tuple(scales.astype(np.float32).tolist())
    return _Form(kind, Quantization(listed, (0,) * len(listed), axis))


def _stored(real: Array, form: _Form) -> Array:
    own = form.quantization
    assert own
    shape = [-1 if axis == own.axis else 1 for axis in range(real.ndim)]
    steps = np.rint(real / np.reshape(own.scales, shape)) + own.zero_points[0]
    limits = np.iinfo("int32" if form.type == "INT64" else DTYPES[form.type])  # So are biases.
    return np.asarray(np.clip(steps, limits.min, limits.max), DTYPES[form.type])
