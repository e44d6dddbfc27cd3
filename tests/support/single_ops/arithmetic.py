"""Elementwise ops, conversions, reductions and normalizations."""

import numpy as np
from flatbuffers import flexbuffers

from tests.support.single_ops.draw import ANY, QUANTIZED, USUAL, makes

_FIXED_RANGES = {
    "LOGISTIC": (1 / 256, -128),
    "SOFTMAX": (1 / 256, -128),
    "TANH": (1 / 128, 0),
    "L2_NORMALIZATION": (1 / 128, 0),
    "LOG_SOFTMAX": (1 / 16, 127),
}


@makes(
    """ABS CEIL COS ELU EXP FLOOR GELU HARD_SWISH L2_NORMALIZATION LEAKY_RELU LOG LOG_SOFTMAX
    LOGICAL_NOT LOGISTIC NEG RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 ROUND RSQRT SIGN SIN SOFTMAX SQRT
    SQUARE TANH ZEROS_LIKE"""
)
def unary(d, op):
    kind = d.kind("bool") if op == "LOGICAL_NOT" else d.kind()
    shape, scales = d.shape(least=int(op.endswith(("MAX", "TION")))), None
    if op in _FIXED_RANGES and kind in QUANTIZED:
        scale, offset = (2**-15, 0) if kind == "int16" else _FIXED_RANGES[op]
        scales = d.mostly({"scale": scale, "zero_point": offset + 128 * (kind == "uint8")}, kind)
    options = {
        "GELU": {"approximate": d.chance(0.5)},
        "LEAKY_RELU": {"alpha": d.choice([0.01, 0.2, 0.2, 0.0, 1.5, -0.5])},
        "SOFTMAX": {"beta": d.choice([1.0, 1.0, 0.5, 2.0])},
    }.get(op, {})
    source = d.operand(shape, kind, constant=0.03)
    d.m.op(op, [source], d.result(shape, kind, scales), **options)


def _broadcast(d, shape):
    """Return a shape that broadcasts to the given one."""
    if d.chance(0.5):
        return shape
    return [d.choice([size, 1]) for size in shape[d.randint(0, len(shape)) :]]


@makes(
    """ADD DIV FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM MUL POW PRELU SQUARED_DIFFERENCE SUB
    EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL LOGICAL_AND LOGICAL_OR"""
)
def binary(d, op):
    kind, shape = d.kind("bool") if op.startswith("LOGICAL") else d.kind(), d.shape()
    scales = d.scales(kind) if op.endswith("IMUM") and d.chance(0.8) else None
    inputs = [d.input(shape, kind, scales), d.operand(_broadcast(d, shape), kind, scales, 0.5)]
    if op != "PRELU":
        d.shuffle(inputs)
    is_test = op.startswith(("GREATER", "LESS")) or op.endswith("EQUAL")
    options = d.activation() if op in ("ADD", "DIV", "MUL", "SUB") else {}
    d.m.op(op, inputs, d.result(shape, "bool" if is_test else kind, scales), **options)


@makes("SELECT SELECT_V2")
def select(d, op):
    kind, shape = d.kind(), d.shape()
    scales = d.scales(kind)
    if op == "SELECT":
        shapes = [d.choice([shape, shape, shape, shape[:1], []]), shape, shape]
    else:
        shapes = d.sample([shape, _broadcast(d, shape), _broadcast(d, shape)], 3)
    sides = [d.operand(own, kind, d.mostly(scales, kind)) for own in shapes[1:]]
    d.m.op(op, [d.input(shapes[0], "bool"), *sides], d.result(shape, kind, scales))


@makes("ADD_N")
def add_n(d, op):
    kind, shape = d.kind("float32", "int32"), d.shape()
    d.m.op(op, [d.input(shape, kind) for _ in range(3)], d.result(shape, kind))


@makes("CAST")
def cast(d, op):
    shape, kinds = d.shape(), ("float32", "int32", "bool", "int64") * 3 + ANY
    d.m.op(op, [d.input(shape, d.choice(kinds))], d.result(shape, d.choice(kinds)))


@makes("QUANTIZE")
def quantize(d, op):
    shape, kind = d.shape(), d.choice([*QUANTIZED, "float32", "float32", "float16"])
    scales, to = d.scales(kind), d.choice(QUANTIZED)
    shifted = None
    if {kind, to} == {"int8", "uint8"} and d.chance(0.5):
        shifted = scales | {"zero_point": scales["zero_point"] + (128 if to == "uint8" else -128)}
    d.m.op(op, [d.input(shape, kind, scales)], d.result(shape, to, shifted))


@makes("DEQUANTIZE")
def dequantize(d, op):
    shape, kind = d.shape(), d.choice([*QUANTIZED, "float16"])
    if shape and d.chance(0.3):
        kind, count = d.choice(["int8", "int4"]), d.choice([1, shape[0]])
        source = d.constant(shape, kind, {"scale": [0.1] * count})
    else:
        source = d.operand(shape, kind)
    d.m.op(op, [source], d.result(shape, "float32"))


@makes("MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_PROD REDUCE_ALL REDUCE_ANY")
def reduce(d, op):
    kind = "bool" if op in ("REDUCE_ALL", "REDUCE_ANY") else d.kind()
    shape, keeps, scales = d.shape(least=1), d.chance(0.5), d.scales(kind)
    axes = dict(d.axis(shape) for _ in range(d.choice([1, 1, 2, 3])))
    left = [1 if at in axes else size for at, size in enumerate(shape) if keeps or at not in axes]
    spelled = [*axes.values()]
    spelled = spelled[0] if len(axes) == 1 and d.chance(0.3) else spelled
    kept = d.mostly(scales, kind) if op.startswith("REDUCE") else None
    inputs = [d.input(shape, kind, scales), d.parameter(spelled, wide=0)]
    d.m.op(op, inputs, d.result(left, kind, kept), keep_dims=keeps)


@makes("ARG_MAX ARG_MIN")
def arg_extreme(d, op):
    shape, to = d.shape(least=1), d.choice(["int32", "int32", "int64"])
    axis, spelled = d.axis(shape)
    inputs = [d.input(shape, d.kind()), d.parameter(d.choice([spelled, [spelled]]))]
    d.m.op(op, inputs, d.result(shape[:axis] + shape[axis + 1 :], to), output_type=to.upper())


@makes("CUMSUM")
def cumsum(d, op):
    shape, kind = d.shape(least=1), d.kind("float32", "int32", *USUAL)
    inputs = [d.input(shape, kind), d.parameter(d.axis(shape)[1], wide=0)]
    d.m.op(op, inputs, d.result(shape, kind), exclusive=d.chance(0.5), reverse=d.chance(0.5))


@makes("TOPK_V2")
def top_k(d, op):
    shape, kind = d.shape(least=1), d.kind()
    scales, kept = d.scales(kind), [*shape[:-1], d.randint(1, shape[-1])]
    results = [d.result(kept, kind, d.mostly(scales, kind)), d.result(kept, "int32")]
    d.m.op(op, [d.input(shape, kind, scales), d.parameter(kept[-1], wide=0)], results)


@makes("odml.rms_norm odml.group_norm odml.l2_norm")
def norm(d, name):
    """The body is a FILL, which the plugin never takes, so its verdict is on the whole."""
    kind, groups = d.choice(USUAL[:11]), d.choice([1, 2, 4])
    shape = [*d.shape(most=4), groups * d.size()]
    count = {"odml.l2_norm": 0, "odml.rms_norm": 1, "odml.group_norm": 2}[name]
    inputs = [d.input(shape, kind), *(d.operand(shape[-1:], kind, None, 0.9) for _ in range(count))]
    body = d.m.subgraph()
    for operand in inputs:
        body.input(d.m.graph.tensors[operand].shape, kind)
    filled = [body.constant(shape), body.constant(0, kind)]
    body.set_outputs(body.op("FILL", filled, body.tensor(shape, kind)))
    attributes = flexbuffers.Dumps({"epsilon": 1e-5, "num_groups": groups})
    options = {"name": name, "decomposition_subgraph_index": body.index}
    d.m.op("STABLEHLO_COMPOSITE", inputs, d.result(shape, kind), **options)
    d.m.graph.operators[-1].builtinOptions2.compositeAttributes = np.frombuffer(attributes, "u1")
