"""The bodies of the `odml` normalization composites, as exporters spell them."""

import math

import numpy as np
from flatbuffers import flexbuffers


def norm_composite(m, name, x, shape, *, groups=None, epsilon=1e-5, seed=0):
    """Add `odml.NAME` to a model, and return its result.

    A group_norm is over channels-last images, through PyTorch's order; with no `groups` it is a
    LayerNorm.
    """
    rng, b, channels = np.random.default_rng(seed), m.subgraph(), shape[-1]
    count = {"l2_norm": 0, "rms_norm": 1, "group_norm": 2}[name]
    constants = [m.constant(rng.uniform(0.5, 2, channels).astype("f4")) for _ in range(count)]
    y, parameters = b.input(shape), [b.input((channels,)) for _ in constants]

    def op(name, inputs, shape, **options):
        inputs = [v if isinstance(v, int) else b.constant(v) for v in inputs]
        return b.op(name, inputs, b.tensor(shape), **options)

    own = shape
    if groups:
        order = [0, len(shape) - 1, *range(1, len(shape) - 1)]
        first = [shape[axis] for axis in order]
        own = (shape[0], groups, math.prod(shape[1:]) // groups)
        y = op("RESHAPE", [op("TRANSPOSE", [y, order], first), own], own)
    kept = (*own[:-1], 1)
    if name == "group_norm":
        y = op("SUB", [y, op("MEAN", [y, [-1]], kept, keep_dims=True)], own)
    combine = "SUM" if name == "l2_norm" else "MEAN"
    squares = op(combine, [op("MUL", [y, y], own), [-1]], kept, keep_dims=True)
    y = op("MUL", [y, op("RSQRT", [op("ADD", [squares, float(epsilon)], kept)], kept)], own)
    if groups:
        y = op("TRANSPOSE", [op("RESHAPE", [y, first], first), np.argsort(order).tolist()], shape)
    for step, parameter in zip(("MUL", "ADD"), parameters, strict=False):
        y = op(step, [y, parameter], shape)
    b.set_outputs(y)
    attributes = {"epsilon": epsilon} | ({"num_groups": groups or 1} if count == 2 else {})
    return m.op(
        "STABLEHLO_COMPOSITE",
        [x, *constants],
        m.tensor(shape),
        name=f"odml.{name}",
        decomposition_subgraph_index=b.index,
        composite_attributes=list(flexbuffers.Dumps(attributes)),
    )
