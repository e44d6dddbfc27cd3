"""A fusion: x * rsqrt(mean(x * x) + epsilon), spelled out in six or seven nodes, becomes one op.

The pattern is rooted at the last multiplication, and looks back through the producers.
"""

import numpy as np

from qcompiler import qhpi
from qcompiler.qhpi import ElementType, Layout, MemLoc, Resource, Signature, Storage

ROWS = Signature(ElementType.FLOAT16, Layout.FLAT_6, Storage.DIRECT, MemLoc.TCM_ONLY)


def made_by(value, name):
    """Return the inputs of the op behind a value and its reshapes, if it is a plain `name`."""
    while value.op.name == "q::QNN_Reshape":
        value = value.op.inputs[0]
    clamp = value.op.input("clamp")
    is_plain = clamp is None or np.isinf(clamp.data).all()
    return value.op.inputs if value.op.name == f"q::QNN_{name}" and is_plain else ()


def with_scalar(value, name):
    """For `name`(a, a constant of one element), return a and that number."""
    match made_by(value, name):
        case (a, b, *_) if b.is_constant and b.definition.size == 1:
            return a, b.data.item()
    return None, None


def is_mean_square(value, x):
    total, count = with_scalar(value, "Divide")
    reduced = made_by(total, "ReduceSum") if count == x.shape[-1] else made_by(value, "ReduceMean")
    while reduced and value.op.name not in ("q::QNN_ReduceSum", "q::QNN_ReduceMean"):
        value = value.op.inputs[0]
    is_of_rows = reduced and value.shape == (*x.shape[:-1], 1)
    return is_of_rows and made_by(reduced[0], "Multiply")[:2] == (x, x)


def fuse(op):
    factors = made_by(op.reference(), "Multiply")[:2]
    for x, gain in (factors, factors[::-1]) if factors else ():
        if x.type == ElementType.FLOAT16 and gain.shape == (*x.shape[:-1], 1):
            for shifted in made_by(gain, "Rsqrt"):
                mean, epsilon = with_scalar(shifted, "Add")
                if mean and is_mean_square(mean, x):
                    constant = op.create_constant(np.float32(epsilon))
                    return op.create("norms::RmsNorm", [x, constant], op.outputs)
    return None


def rms_norm(handle, outputs, inputs):
    (x, epsilon), (y,) = inputs, outputs
    rows = handle.share(x.shape[-2])
    own = x.read_real()[..., rows.start : rows.stop, :]
    gain = 1 / np.sqrt(np.mean(own * own, axis=-1, keepdims=True) + epsilon.read().item())
    y.write_real(own * gain, start=(0,) * (len(y.shape) - 2) + (rows.start, 0))


def cost(handle, inputs):
    """A square, a sum and a product for each element, and a root for each row."""
    x = inputs[0]
    return qhpi.Work(hvx_float_bytes=3 * x.nbytes, hvx_function_elements=np.prod(x.shape[:-1]))


def build_tile(op, start, extent):
    x, epsilon = op.inputs
    return op.create(op.name, [x.slice(start, extent), epsilon], [op.outputs[0].with_shape(extent)])


def as_a_sum(g, x):
    mean = g.DIV(g.SUM(g.MUL(x, x), [-1]), float(x.shape[-1]))
    return g.MUL(x, g.RSQRT(g.RESHAPE(g.ADD(mean, 1e-3), [*x.shape[:-1], 1])))


def as_a_mean(g, x):
    return g.MUL(g.RSQRT(g.ADD(g.MEAN(g.MUL(x, x), [-1], keep_dims=True), 1e-3)), x)


kernel = qhpi.Kernel(
    rms_norm, [ROWS, Signature()], [ROWS], Resource.HVX, multithreaded=True, cost=cost
)
info = qhpi.OpInfo(
    "RmsNorm",
    [kernel],
    inputs="x, epsilon",
    patterns={"q::QNN_Multiply": fuse},
    shape_required=lambda op: (1,) * (len(op.outputs[0].shape) - 1) + (qhpi.NO_TILING,),
    build_tile=build_tile,
    cases=lambda x: [qhpi.Case([x], graph=graph) for graph in (as_a_sum, as_a_mean)],
)
package = qhpi.OpPackage("norms", [info], version="1")
