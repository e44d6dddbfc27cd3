"""Models with narrow weights, each with a twin that has the same weights as floats."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tests.support.models import ModelBuilder


def narrow_constant(m, shape, bits, *, axis=0, block=0, zero_points=False, seed=0):
    """Add integer weights. Return their tensor, and their real values."""
    rng = np.random.default_rng(seed)
    values = rng.integers(-(1 << bits - 1), 1 << bits - 1, shape)
    step = 2.0 ** (2 - bits) / (np.prod(shape) / shape[axis]) ** 0.5
    if block:
        scales = rng.uniform(0.5 * step, step, (shape[0], shape[1] // block)).astype(np.float16)
        tensor, reals = m.tensor(shape, f"int{bits}", scale=1.0), values * scales.repeat(block, 1)
        quantization = m.graph.tensors[tensor].quantization
        quantization.detailsType = schema.QuantizationDetails.BlockwiseQuantization
        quantization.details = schema.BlockwiseQuantizationT(m.constant(scales), -1, block)
    else:
        scales = rng.uniform(0.5 * step, step, shape[axis]).astype(np.float32)
        zeros = rng.integers(-1, 2, shape[axis]) * zero_points
        tensor = m.tensor(shape, f"int{bits}", scale=scales, zero_point=zeros, axis=axis)
        along = (-1,) + (1,) * (len(shape) - 1 - axis)
        reals = (values - zeros.reshape(along)) * scales.reshape(along)
    fields = np.pad(values.ravel(), (0, -values.size % (8 // bits))).reshape(-1, 8 // bits)
    packed = ((fields & (1 << bits) - 1) << np.arange(0, 8, bits)).sum(1)
    m.store(tensor, packed.astype(np.uint8).tobytes())
    return tensor, reals.astype(np.float32)


def float_product(op, shape, weights, bits, *, dequantizes=True, options=None, **details):
    """Return a weight-only or a dynamic-range model of one op, and its twin."""
    models = []
    for is_twin in (False, True):
        m = ModelBuilder()
        x = m.input(shape, "int32" if op == "EMBEDDING_LOOKUP" else "float32")
        w, reals = narrow_constant(ModelBuilder() if is_twin else m, weights, bits, **details)
        if is_twin:
            w = m.constant(reals)
        elif dequantizes:
            w = m.op("DEQUANTIZE", [w], m.tensor(weights))
        channels = weights[3 if op == "DEPTHWISE_CONV_2D" else 0]
        has_bias = op not in ("EMBEDDING_LOOKUP", "BATCH_MATMUL")
        bias = [m.constant(np.linspace(-1, 1, channels, dtype=np.float32))] * has_bias
        models.append(m.build(m.op(op, [x, w, *bias], m.tensor(), **options or {})))
    return models
