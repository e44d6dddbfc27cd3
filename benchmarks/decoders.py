"""Builds decoders with seeded 4-bit weights and 16-bit activations, as litert-torch exports them.

The dimensions are those of each model's public `config.json`. All four tie their embedding to the
last layer. Scales keep a signal alive, but the outputs mean nothing.
"""

import math
from typing import NamedTuple

import numpy as np

from qcompiler.files import write_atomically
from qcompiler.tflite.constants import PackedConstant
from qcompiler.tflite.options import ALL_OPTIONS, read_options
from qcompiler.tflite.records import Model, ModelSignature, Node, Quantization, Subgraph, Tensor
from qcompiler.tflite.writer import model_chunks


class Dimensions(NamedTuple):
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head: int
    vocabulary: int
    normalizes_heads: bool = False


DECODERS = {
    "qwen3_0_6b": Dimensions(28, 1024, 3072, 16, 8, 128, 151936, normalizes_heads=True),
    "qwen3_1_7b": Dimensions(28, 2048, 6144, 16, 8, 128, 151936, normalizes_heads=True),
    "llama_v3_2_1b_instruct": Dimensions(16, 2048, 8192, 32, 8, 64, 128256),
    "llama_v3_2_3b_instruct": Dimensions(28, 3072, 8192, 24, 8, 128, 128256),
}
PREFILL_TOKENS = 128
_SPAN = 8
"""How far activations reach."""


def write_decoder(path, size, context, tokens=PREFILL_TOKENS):
    """Write a model with the signatures `prefill` and `decode`, and a cache of `context` tokens."""
    weights, model = {}, Model([])
    for key, count in (("prefill", tokens), ("decode", 1)):
        graph = _Graph(len(model.subgraphs), key, weights)
        _decoder(graph, size, context, count, gives_logits=key == "decode")
        model.subgraphs.append(graph.subgraph)
        inputs = {tensor.name: tensor.index for tensor in graph.subgraph.inputs}
        model.signatures.append(ModelSignature(key, graph.subgraph.index, inputs, graph.results))
    write_atomically(path, model_chunks(model))


class _Graph:
    def __init__(self, index, name, weights):
        self.subgraph, self.results = Subgraph(index, name, [], [], [], []), {}
        self._weights = weights

    def tensor(self, shape, kind="INT16", span=_SPAN, name=None, **details):
        tensors = self.subgraph.tensors
        if kind == "INT16":
            details["quantization"] = Quantization((span / 32768,), (0,))
        tensors.append(Tensor(len(tensors), name or f"t{len(tensors)}", kind, shape, **details))
        return tensors[-1]

    def input(self, name, shape, kind="INT16", span=_SPAN):
        self.subgraph.inputs.append(self.tensor(shape, kind, span, name))
        return self.subgraph.inputs[-1]

    def output(self, name, tensor):
        self.subgraph.outputs.append(tensor)
        self.results[name] = tensor.index

    def integers(self, values):
        return self.tensor(np.shape(values), "INT32", data=np.array(values, np.int32))

    def reals(self, values):
        span = 2 * np.abs(values).max()
        data = np.round(np.multiply(values, 32768 / span)).astype(np.int16)
        return self.tensor(data.shape, span=span, data=np.asarray(data))

    def matrix(self, name, rows, depth):
        """Signatures share the matrix of a name."""
        if name not in self._weights:
            rng = np.random.default_rng(len(self._weights))
            stored = np.frombuffer(rng.bytes(rows * depth // 2), np.uint8)
            scales = rng.uniform(0.1, 0.2, rows).astype(np.float32) / math.sqrt(depth)
            self._weights[name] = stored, Quantization(tuple(scales.tolist()), (0,) * rows)
        stored, quantization = self._weights[name]
        details = {"packed": PackedConstant(stored), "quantization": quantization, "data": None}
        return self.tensor((rows, depth), "INT4", name=name, **details)

    def op(self, name, inputs, shape=None, kind="INT16", span=_SPAN, **options):
        inputs = tuple(t if isinstance(t, Tensor) else self.integers(t) for t in inputs)
        result = self.tensor(inputs[0].shape if shape is None else shape, kind, span)
        options = (read_options(ALL_OPTIONS[name], None) if name in ALL_OPTIONS else {}) | options
        nodes = self.subgraph.nodes
        nodes.append(Node(len(nodes), name, inputs, (result,), options))
        return result

    def move(self, name, inputs, shape, **options):
        return self.op(name, inputs, shape, inputs[0].type, inputs[0].scale * 32768, **options)

    def reshape(self, x, *shape):
        return self.move("RESHAPE", [x, shape], shape)

    def transpose(self, x, *order):
        shape = tuple(x.shape[dim] for dim in order)
        if x.shape[1] == 1 or x.shape[2] == 1:  # One token: the converter makes this a reshape.
            return self.reshape(x, *shape)
        return self.move("TRANSPOSE", [x, order], shape)

    def dense(self, x, name, rows):
        inputs = [x, self.matrix(name, rows, x.shape[-1])]
        return self.op("FULLY_CONNECTED", inputs, (*x.shape[:-1], rows), keep_num_dims=True)

    def rms_norm(self, x):
        """The body of a quantized `odml.rms_norm`, which runs node by node."""
        squares, kept = self.op("MUL", [x, x], span=_SPAN**2), (*x.shape[:-1], 1)
        mean = self.op("MEAN", [squares, [-1]], kept, span=_SPAN**2, keep_dims=True)
        mean = self.op("ADD", [mean, self.reals(0.01)], span=_SPAN**2)
        scaled = self.op("MUL", [x, self.op("RSQRT", [mean], span=16)])
        return self.op("MUL", [scaled, self.reals(np.linspace(0.5, 1.5, x.shape[-1]))])

    def rotated(self, x, cos, sin):
        half = (*x.shape[:3], x.shape[3] // 2)
        low, high = (self.move("SLICE", [x, (0, 0, 0, at), half], half) for at in (0, half[3]))
        turned = [self.op("MUL", [high, self.reals(-1.0)]), low]
        turned = self.move("CONCATENATION", turned, x.shape, axis=3)
        return self.op("ADD", [self.op("MUL", [x, cos]), self.op("MUL", [turned, sin])])


def _decoder(g, size, context, tokens, gives_logits):
    ids, places = g.input("tokens", (1, tokens), "INT32"), g.input("input_pos", (tokens,), "INT32")
    mask = g.input("mask", (1, 1, tokens, context), span=4 * _SPAN)
    lookup = [g.reshape(ids, tokens), g.matrix("embedding", size.vocabulary, size.width)]
    x = g.op("EMBEDDING_LOOKUP", lookup, (tokens, size.width), "FLOAT32")
    x = g.reshape(g.op("QUANTIZE", [x]), 1, tokens, size.width)

    rates = np.tile(1e-6 ** np.linspace(0, 1, size.head // 2, False, dtype=np.float32), 2)
    turns = [g.op("CAST", [g.reshape(places, 1, tokens, 1)], kind="FLOAT32")]
    turns.append(g.tensor(rates.shape, "FLOAT32", data=rates.astype(np.float32)))
    angles = g.op("MUL", turns, (1, tokens, size.head), "FLOAT32")
    rotation = [
        g.op("QUANTIZE", [g.op(f, [angles], kind="FLOAT32")], span=1) for f in ("COS", "SIN")
    ]
    first, zero = g.reshape(g.move("SLICE", [places, [0], [1]], (1,))), g.integers(0)
    starts = [
        g.op("PACK", parts, (4,), "INT32", values_count=4)
        for parts in ([zero, zero, first, zero], [zero, zero, zero, first])
    ]
    group = size.heads // size.kv_heads
    mask = g.move("CONCATENATION", [mask] * group, (1, 1, group * tokens, context), axis=2)

    for layer in range(size.layers):
        normed = g.rms_norm(x)
        keys, values = _updated_cache(g, size, layer, normed, context, rotation, starts)
        if layer + 1 == size.layers and not gives_logits:
            return  # The exporter drops what only the logits need.
        queries = g.rotated(_heads(g, size, normed, f"q{layer}", size.heads), *rotation)
        queries = g.op("MUL", [queries, g.reals(size.head**-0.5)])
        queries = g.reshape(queries, 1, size.kv_heads, group * tokens, size.head)
        scores = g.op("BATCH_MATMUL", [queries, keys], (*queries.shape[:3], context), adj_y=True)
        scores = g.op("ADD", [scores, mask], span=4 * _SPAN)
        scores = g.op("SOFTMAX", [scores], span=1, beta=1.0)
        mixed = g.op("BATCH_MATMUL", [scores, values], queries.shape, adj_y=True)
        mixed = g.transpose(g.reshape(mixed, 1, size.heads, tokens, size.head), 0, 2, 1, 3)
        mixed = g.reshape(mixed, 1, tokens, size.heads * size.head)
        x = g.op("ADD", [x, g.dense(mixed, f"o{layer}", size.width)])
        normed = g.rms_norm(x)
        gate = g.dense(normed, f"gate{layer}", size.hidden)
        gate = g.op("MUL", [gate, g.op("LOGISTIC", [gate], span=1)])
        hidden = g.op("MUL", [gate, g.dense(normed, f"up{layer}", size.hidden)])
        x = g.op("ADD", [x, g.dense(hidden, f"down{layer}", size.width)])
    g.output("logits", g.dense(g.rms_norm(x), "embedding", size.vocabulary))


def _heads(g, size, x, name, count, normalizes=True):
    heads = g.reshape(g.dense(x, name, count * size.head), 1, x.shape[1], count, size.head)
    heads = g.rms_norm(heads) if normalizes and size.normalizes_heads else heads
    return g.transpose(heads, 0, 2, 1, 3)


def _updated_cache(g, size, layer, x, context, rotation, starts):
    """Keys lie along the context, and values across it, so that both products read rows."""
    keys = g.rotated(_heads(g, size, x, f"k{layer}", size.kv_heads), *rotation)
    values = g.transpose(_heads(g, size, x, f"v{layer}", size.kv_heads, False), 0, 1, 3, 2)
    shapes = (1, size.kv_heads, context, size.head), (1, size.kv_heads, size.head, context)
    for kind, new, shape, start in zip("kv", (keys, values), shapes, starts, strict=True):
        name = f"kv_cache_{kind}_{layer}"
        cache = g.op("DYNAMIC_UPDATE_SLICE", [g.input(name, shape), new, start])
        g.output(name, cache)
        yield cache
