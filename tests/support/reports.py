"""Models whose reports are known to hold something."""

import numpy as np

from tests.support.mixed import QUANTIZED, dense
from tests.support.models import ModelBuilder
from tests.support.shared import ROOT

EXAMPLE = ROOT / "examples" / "shapes_int8.tflite"
SCRIPT = "<script>alert(1)</script>"
IMAGE = '"><img src=x onerror=alert(2)>$$x$$'
FORMULA = "=1+1"


def convolution(m, x, channels, size=1):
    *pixels, depth = m.graph.tensors[x].shape
    values = np.random.default_rng(x).integers(-9, 9, (channels, size, size, depth), np.int8)
    constants = m.constant(values, scale=0.02), m.constant([0] * channels, scale=0.002)
    return m.op("CONV_2D", [x, *constants], m.tensor((*pixels, channels), **QUANTIZED))


def one_convolution(shape, channels, size=1):
    m = ModelBuilder()
    return m.build(convolution(m, m.input(shape, **QUANTIZED), channels, size))


def squeeze_and_excite():
    """A 288 KB tensor must wait, whole, for its own mean."""
    m = ModelBuilder()
    wide = convolution(m, m.input((1, 96, 96, 32), **QUANTIZED), 32)
    mean = m.op(
        "MEAN", [wide, m.constant([1, 2])], m.tensor((1, 1, 1, 32), **QUANTIZED), keep_dims=True
    )
    return m.build(m.op("MUL", [wide, mean], m.tensor((1, 96, 96, 32), **QUANTIZED)))


def hostile():
    """Nodes 0 and 1 run on the NPU, and node 2 is a custom op. All have troublesome names."""
    m = ModelBuilder(SCRIPT)
    x = dense(m, m.input((1, 8), **QUANTIZED, name=IMAGE), 6, name=SCRIPT)
    y = dense(m, x, 6, name=FORMULA)
    return m.build(m.custom(SCRIPT, [y], m.tensor((1, 6), **QUANTIZED, name=IMAGE)))


LONG = "W" * 300


def troubled():
    """Signature `first` has twelve tiled layers, weights that stop the phone's compile, a custom op
    and three float outputs. Its names are long, or hostile. `second` has two nodes."""
    m, shape = ModelBuilder(SCRIPT), (1, 16, 32, 32)
    x = y = m.input(shape, **QUANTIZED, name=IMAGE)
    for number in range(12):
        y = convolution(m, y, 32)
        m.graph.tensors[y].name = f"Net/features/block_{number}/Relu;Net/features/{LONG}"
    m.graph.tensors[y].name = f"Net/features/{LONG}"
    reals = m.input((1, 8))
    narrow = m.constant(np.ones((8, 8), np.int8), scale=np.linspace(1, 2, 8))
    weights = m.op("DEQUANTIZE", [narrow], m.tensor((8, 8), name=FORMULA))
    z = m.op("FULLY_CONNECTED", [reals, weights, None], m.tensor((1, 8), name=LONG))
    outputs = [z, *(m.op(op, [z], m.tensor((1, 8), name=op.lower())) for op in ("TANH", "EXP"))]
    outputs.append(m.custom(SCRIPT, [y], m.tensor(shape, **QUANTIZED, name=IMAGE + SCRIPT)))
    m.set_outputs(outputs)
    m.signature("first", {"x": x, "reals": reals}, {f"y{n}": y for n, y in enumerate(outputs)})
    other = m.subgraph()
    x = other.input((1, 8, 8, 8), **QUANTIZED)
    other.set_outputs(y := convolution(other, convolution(other, x, 8), 8))
    other.graph.tensors[y].name = "only_in_second"
    other.signature(f"second{SCRIPT}", {"x": x}, {"y": y})
    return m.build()
