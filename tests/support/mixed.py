"""Small models that need both the NPU and the CPU."""

import numpy as np

from tests.support.models import ModelBuilder

QUANTIZED = {"dtype": "int8", "scale": 0.1}


def dense(m, x, width, rows=1, seed=0, **details):
    """Add an int8 FULLY_CONNECTED with seeded weights, and return its result."""
    depth = m.graph.tensors[x].shape[-1]
    values = np.random.default_rng(seed).integers(-9, 9, (width, depth), np.int8)
    result = m.tensor((rows, width), **QUANTIZED, **details)
    return m.op("FULLY_CONNECTED", [x, m.constant(values, scale=0.02)], result)


def on_the_cpu(m, x, shape=None):
    """Add a float op that no NPU kernel computes. It gives 0.79 where x > 0, and -2.36 below."""
    return m.op("ATAN2", [x, x], m.tensor(shape))


def sandwich(seed=0):
    """Nodes 0 and 4 can run on the NPU. The float ATAN2 between them, node 2, cannot."""
    m = ModelBuilder()
    x = m.input((1, 8), **QUANTIZED, name="x")
    real = m.op("DEQUANTIZE", [dense(m, x, 6, seed=seed)], m.tensor((1, 6)))
    signs = m.op("QUANTIZE", [on_the_cpu(m, real, (1, 6))], m.tensor((1, 6), **QUANTIZED))
    return m.build(dense(m, signs, 4, seed=seed + 1, name="y"))


def accumulator():
    """Adds a dense layer's results to a variable. The signature `peek` reads it."""
    m = ModelBuilder()

    def variable(builder):
        handle = builder.tensor((), "resource")
        return builder.op("VAR_HANDLE", [], handle, table="VarHandleOptions", sharedName="total")

    start = m.subgraph("start")
    start.op("ASSIGN_VARIABLE", [variable(start), start.constant(np.zeros((1, 4), "f4"))], [])
    m.op("CALL_ONCE", [], [], init_subgraph_index=start.index)
    x, handle = m.input((1, 8), **QUANTIZED, name="x"), variable(m)
    step = m.op("DEQUANTIZE", [dense(m, x, 4)], m.tensor((1, 4)))
    before = m.op("READ_VARIABLE", [handle], m.tensor((1, 4)))
    total = m.op("ADD", [before, step], m.tensor((1, 4)))
    m.op("ASSIGN_VARIABLE", [handle, total], [])
    m.signature("add", {"x": x}, {"total": total})
    peek = m.subgraph("peek")
    peek.set_outputs(peek.op("READ_VARIABLE", [variable(peek)], peek.tensor((1, 4))))
    peek.signature("peek", {}, {"total": peek.graph.outputs[0]})
    return m.build(total)
