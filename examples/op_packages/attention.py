"""An op that claims a composite: `odml.scaled_dot_product_attention`, with its attributes.

Queries, keys and values have the shape (batch, tokens, heads, depth). A tile is some queries of
some heads, against all of those heads' keys, so the scores never leave the kernel.
"""

import numpy as np

from qcompiler import qhpi
from qcompiler.qhpi import ElementType, Layout, MemLoc, Resource, Signature, Storage

HALVES = Signature(ElementType.FLOAT16, Layout.FLAT_4, Storage.DIRECT, MemLoc.TCM_ONLY)


def reference(queries, keys, values, scale=None):
    scale = queries.shape[3] ** -0.5 if scale is None else scale
    scores = np.einsum("bqhd,bkhd->bhqk", queries, keys) * scale
    weights = np.exp(scores - scores.max(axis=3, keepdims=True))
    return np.einsum("bhqk,bkhd->bqhd", weights / weights.sum(axis=3, keepdims=True), values)


def accepts(node):
    """A composite that is declined is compiled from its body, as usual."""
    if len(node.inputs) != 3:
        return "it has a mask"
    if others := qhpi.decode_options(node.options).keys() - {"scale"}:
        return f"it has the attribute {min(others)}"
    queries, keys, values = node.inputs
    if any(tensor.dtype.kind != "f" or len(tensor.shape) != 4 for tensor in node.inputs):
        return "its inputs are not floats of rank 4"
    if keys.shape != values.shape or keys.shape != (
        queries.shape[0],
        keys.shape[1],
        *queries.shape[2:],
    ):
        return "its keys or values are shared between heads or batches, or have another depth"
    return True


def parameters(node):
    return [float(qhpi.decode_options(node.options).get("scale", node.inputs[0].shape[3] ** -0.5))]


def attend(handle, outputs, inputs):
    queries, keys, values, scale = (tensor.read_real() for tensor in inputs)
    own = handle.share(queries.shape[1])
    results = reference(queries[:, own.start : own.stop], keys, values, scale.item())
    outputs[0].write_real(results, start=(0, own.start, 0, 0))


def cost(handle, inputs):
    """Two products, and between them a softmax: a maximum, an exponential, a sum and a quotient."""
    batch, tokens, heads, depth = inputs[0].shape
    scores = batch * heads * tokens * inputs[1].shape[1]
    return qhpi.Work(
        hvx_macs=2 * scores * depth, hvx_function_elements=scores, hvx_float_bytes=6 * scores
    )


def build_tile(op, start, extent):
    queries, keys, values, scale = op.inputs
    first, size = (start[0], 0, *start[2:]), (extent[0], keys.shape[1], *extent[2:])
    parts = [queries.slice(start, extent), keys.slice(first, size), values.slice(first, size)]
    return op.create(op.name, [*parts, scale], [op.outputs[0].with_shape(extent)])


def cases(x):
    keys = x.with_shape((x.shape[0], x.shape[1] + 3, *x.shape[2:]))
    return [
        qhpi.Case([x, keys, keys], options, between=(-2, 2)) for options in ({}, {"scale": 0.05})
    ]


kernel = qhpi.Kernel(
    attend, [HALVES] * 3 + [Signature()], [HALVES], Resource.HVX, multithreaded=True, cost=cost
)
info = qhpi.OpInfo(
    "Attention",
    [kernel],
    inputs="queries, keys, values, scale",
    claims="odml.scaled_dot_product_attention",
    accepts=accepts,
    parameters=parameters,
    shape_required=lambda op: (1, 1, 1, qhpi.NO_TILING),
    build_tile=build_tile,
    reference=reference,
    cases=cases,
)
package = qhpi.OpPackage("attention", [info], version="1")
