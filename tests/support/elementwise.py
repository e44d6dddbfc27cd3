"""Builds models of elementwise ops, with seeded quantization."""

import numpy as np

from tests.support.compare import assert_matches_litert
from tests.support.models import ModelBuilder
from tests.support.outcomes import ops_of

QUANTIZED = ("int8", "uint8", "int16")
TESTS = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")


class Elementwise(ModelBuilder):
    """Keeps `values` for the model's inputs, and gives each tensor a quantization of its own."""

    def __init__(self, dtype="int8", seed=0):
        super().__init__()
        self.dtype, self.rng, self.values = dtype, np.random.default_rng(seed), []

    def quantization(self, dtype=None, reach=(2, 12)):
        dtype = dtype or self.dtype
        if dtype not in QUANTIZED:
            return {}
        limits = np.iinfo(dtype)
        zero_point = 0 if dtype == "int16" else int(self.rng.integers(limits.min, limits.max))
        return {"scale": 2 * self.rng.uniform(*reach) / 2**limits.bits, "zero_point": zero_point}

    def noise(self, shape, dtype=None):
        dtype = dtype or self.dtype
        if dtype in QUANTIZED:
            limits = np.iinfo(dtype)
            return np.asarray(self.rng.integers(limits.min, limits.max, shape, dtype, True))
        if dtype.startswith("float"):
            return self.rng.normal(0, 2, shape).astype(np.float16).astype(dtype)
        low, high = (0, 2) if dtype == "bool" else (-40, 40)
        return np.asarray(self.rng.integers(low, high, shape)).astype(dtype)

    def given(self, values, **quantization):
        """Add an input that will hold `values`."""
        self.values.append(values)
        dtype = values.dtype.name
        return self.input(values.shape, dtype, **(quantization or self.quantization(dtype)))

    def variable(self, *shape, dtype=None):
        return self.given(self.noise(shape, dtype))

    def fixed(self, *shape):
        return self.constant(self.noise(shape), **self.quantization())

    def apply(self, op, *inputs, dtype=None, quantization=None, **options):
        dtype = dtype or ("bool" if op in TESTS else self.dtype)
        if quantization is None:
            quantization = _fixed_quantization(op, dtype) or self.quantization(dtype)
        return self.op(op, list(inputs), self.tensor(None, dtype, **quantization), **options)


def launched(m, outputs, **options):
    """Check a model against LiteRT, and return its ops but for casts and copies."""
    names = ops_of(assert_matches_litert(m.build(outputs), m.values, **options))
    return {name.removeprefix("q::").removeprefix("QNN_") for name in names} - {"Cast", "Copy"}


def convolved(m, x, depth=40, **result):
    """Return a 1x1 convolution of `x`, which is in blocks."""
    weights = m.rng.normal(0, 0.2, (depth, 1, 1, depth)).astype(np.float32)
    if m.dtype == "float32":
        return m.apply("CONV_2D", x, m.constant(weights), m.constant(weights[0, 0, 0]))
    bias = m.constant(np.zeros(depth, "int64" if m.dtype == "int16" else "int32"), scale=1.0)
    weights = m.constant((weights * 100).astype(np.int8), scale=0.004)
    return m.apply("CONV_2D", x, weights, bias, quantization=result or None)


def _fixed_quantization(op, dtype):
    if op not in ("LOGISTIC", "TANH") or dtype not in QUANTIZED:
        return None
    if dtype == "int16":
        return {"scale": 2**-15}
    lowest = np.iinfo(dtype).min
    scale, zero_point = (1 / 256, lowest) if op == "LOGISTIC" else (1 / 128, lowest + 128)
    return {"scale": scale, "zero_point": zero_point}
