"""LSTM nodes in each of LiteRT's variants."""

import numpy as np

from tests.support.models import ModelBuilder

_STATE = {"scale": 1 / 128, "zero_point": -3}


def add_lstm(
    m, x, shape, dtype, *, cells=5, coupled=False, peephole=False, norm=False,
    projection=0, seed=0, **options,
):  # fmt: skip
    """Add a step for an input of rank 2, or a sequence. Return the result and its quantization."""
    rng, is_float, width = np.random.default_rng(seed), dtype == "float32", projection or cells
    batch = shape[1] if options.get("time_major") else shape[0]

    def constant(shape, kind, span):
        values = rng.uniform(-span, span, shape)
        if is_float:
            return m.constant(values, "float32")
        step = span / {"int8": 127, "int16": 32767, "int32": 3000}[kind]
        return m.constant(np.round(values / step), kind, scale=step)

    def gates(shape, kind, span, present=True, count=4):
        return [
            constant(shape, kind, span) if present and (gate or not coupled) else None
            for gate in range(count)
        ]

    quant, cell = ({}, {}) if is_float else (_STATE, {"scale": 2.0 ** rng.integers(-13, -9)})
    inputs = [
        x,
        *gates((cells, shape[-1]), "int8", 2 / shape[-1] ** 0.5),
        *gates((cells, width), "int8", 1),
        *gates(cells, "int16", 1, peephole, count=3),
        *gates(cells, "int32", 1),
        constant((width, cells), "int8", 0.5) if projection else None,
        constant(width, "int32", 0.2) if projection else None,
        m.tensor((batch, width), dtype, is_variable=True, **quant),
        m.tensor((batch, cells), dtype if is_float else "int16", is_variable=True, **cell),
        *gates(cells, "int16", 1.5, norm),
    ]
    op = "LSTM" if len(shape) == 2 else "UNIDIRECTIONAL_SEQUENCE_LSTM"
    y = m.tensor((*shape[:-1], width), dtype, **quant)
    m.op(op, inputs, y, **{"fused_activation_function": "TANH"} | options)
    if not is_float:
        inner = [m.tensor((0,), "int16", scale=rng.uniform(2e-4, 4e-4)) for _ in range(4)]
        m.graph.operators[-1].intermediates = [*inner, m.tensor((0,), "int8", **_STATE)]
    return y, quant


def lstm_model(dtype, shape=(2, 4, 7), **details):
    m = ModelBuilder()
    x = m.input(shape, dtype, **({} if dtype == "float32" else {"scale": 0.02, "zero_point": 5}))
    return m.build(add_lstm(m, x, shape, dtype, **details)[0])
