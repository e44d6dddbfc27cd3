"""One-op models of the ops that multiply by weights."""

import math

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tests.support.models import ModelBuilder

# The types of the input, the weights and the bias.
KINDS = {
    "int8": ("int8", "int8", "int32"),
    "uint8": ("uint8", "uint8", "int32"),
    "int4": ("int8", "int4", "int32"),
    "16x8": ("int16", "int8", "int64"),
    "16x8-narrow": ("int16", "int8", "int32"),
    "16x4": ("int16", "int4", "int64"),
    "16x16": ("int16", "int16", "int64"),
    "16x16-narrow": ("int16", "int16", "int32"),
    "float": ("float32", "float32", "float32"),
}
_ZERO_POINTS = {"int8": -7, "uint8": 119}
_LIMITS = {"int4": (-7, 8), "int8": (-127, 128), "uint8": (0, 256), "int16": (-32767, 32768)}


def quantized(dtype, span, zero_point=None):
    """Return the keywords of a tensor whose values reach about `span` on either side of 0."""
    if dtype == "float32":
        return {}
    low, high = _LIMITS[dtype]
    zero_point = _ZERO_POINTS.get(dtype, 0) if zero_point is None else zero_point
    return {"scale": 2 * np.asarray(span) / (high - low), "zero_point": zero_point}


def product_model(
    op, kind, shape, weights, *, result=None, bias=True, computed=(), per_channel=True,
    weight_zero=0, before=None, seed=0, **options,
):  # fmt: skip
    """`computed` names which of "weights" and "bias" are inputs. `before(m, x)` may add ops."""
    rng, m = np.random.default_rng(seed), ModelBuilder()
    x_type, w_type, b_type = KINDS[kind]
    channels = weights[{"CONV_3D": 4, "CONV_3D_TRANSPOSE": 3}.get(op, 0)]
    terms = (
        math.prod(weights[-2:]) ** 0.5 if op == "BATCH_MATMUL" else math.prod(weights) / channels
    )
    per_channel &= w_type in ("int8", "int4") and op != "BATCH_MATMUL" and not computed
    spans = rng.uniform(0.5, 1.5, channels if per_channel else 1) / terms**0.5
    x_quant = quantized(x_type, 4)
    w_quant = quantized(w_type, spans, None if w_type == "uint8" else weight_zero)
    x = m.input(shape, x_type, **x_quant)

    def operand(role, values, dtype, quant):
        if role in computed:
            return m.input(values.shape, dtype, **quant)
        return m.constant(values, dtype, **quant)

    if w_quant:
        values, offsets = rng.integers(*_LIMITS[w_type], weights), rng.normal(0, 0.3, channels)
        b_quant = {"scale": x_quant["scale"] * w_quant["scale"]}
        offsets = np.clip(offsets / b_quant["scale"], -(2**30), 2**30)
    else:
        values, offsets = rng.normal(0, terms**-0.5, weights), rng.normal(0, 0.3, channels)
        b_quant = {}
    inputs = [before(m, x) if before else x, operand("weights", values, w_type, w_quant)]
    if result:
        inputs = [m.constant(result), *inputs[::-1]]
    if bias and op != "BATCH_MATMUL":
        inputs.append(operand("bias", offsets, b_type, b_quant))
    return m.build([m.op(op, inputs, m.tensor(None, x_type, **quantized(x_type, 5)), **options)])


def blockwise_model(blocks=2, **details):
    """A lookup in a 4-bit table with a scale for each 32 values, and a stale scale for them all."""
    m, rng = ModelBuilder(), np.random.default_rng(0)
    table = m.constant(rng.integers(-8, 8, (8, 64)), "int4", scale=1.0)
    scales = m.constant(rng.uniform(0.1, 0.2, (8, 2)).astype(np.float16))
    m.graph.tensors[scales].shape = [8, blocks]
    quantization = m.graph.tensors[table].quantization
    quantization.detailsType = schema.QuantizationDetails.BlockwiseQuantization
    details = {"scales": scales, "zeroPoints": -1, "blockSize": 32} | details
    quantization.details = schema.BlockwiseQuantizationT(**details)
    rows = m.op("EMBEDDING_LOOKUP", [m.input((1,), "int32"), table], m.tensor((1, 64)))
    return m.build(m.op("RELU", [rows], m.tensor((1, 64))))
