"""Fuses activations and residual adds into the layer on the matrix unit that comes before them.

    %c = "q::HmxConv" (...);  %a = "q::QNN_HardSwish" (%c);  %y = "q::QNN_Add" (%a, %x)
becomes
    %y = "q::HmxConvFused" (..., residual %x)

The activations are those that Qualcomm documents as fused, and a scale for each channel. Sigmoid,
Tanh, Gelu and Elu are not among them. `convolution/epilogue.py` has the fused ops.
"""

from typing import NamedTuple

import numpy as np

from qcompiler.ops.common import require
from qcompiler.ops.elementwise.functions import ADD, BY_OP, FUNCTIONS, MULTIPLY, PRELU, Function
from qcompiler.qhpi import Array, ElementType, Op, OpRef, QuantParameters

LAYER_INPUTS = 6
_LAYERS = ("q::HmxConv", "q::HmxDepthwise")
_ACTIVATIONS = (BY_OP["q::QNN_HardSwish"], BY_OP["q::QNN_LeakyRelu"], PRELU, MULTIPLY)


class Stages(NamedTuple):
    activation: Function | None
    summed: QuantParameters
    """Of the layer's own result."""
    activated: QuantParameters

    def encode(self) -> Array:
        number = FUNCTIONS.index(self.activation) if self.activation else -1
        return np.array([number, *self.summed, *self.activated], np.float32)

    @classmethod
    def decode(cls, values: Array) -> "Stages":
        require(values.size == 5 and np.isfinite(values).all(), "a layer's stages are cut short")
        number, first_zero, first_step, zero, step = values.ravel().tolist()
        activation = next((f for f in _ACTIVATIONS if FUNCTIONS.index(f) == number), None)
        require(activation or number == -1, "a layer names no activation")
        quants = QuantParameters(int(first_zero), first_step), QuantParameters(int(zero), step)
        return cls(activation, *quants)


def fused_name(layer: str) -> str:
    return f"{layer}Fused"


def fuse_activation(op: Op, function: Function) -> Op | None:
    if function not in _ACTIVATIONS or not _is_fusable(op, x := op.inputs[0]):
        return None
    others = op.inputs[1:]
    if function.arity == 2:
        slope = others[0]
        by_channel = slope.is_constant and slope.definition.size == slope.shape[-1]
        # There is no native PRELU of 16-bit integers, and the layer would go to NumPy with it.
        is_native = function is not PRELU or x.type != ElementType.QINT16
        if not (by_channel and is_native and slope.type == x.type and len(others) == 2):
            return None
    stages = Stages(function, x.quant, op.outputs[0].quant)
    op.note("fused into the layer before it")
    return _fused(op, x.op, stages, *others)


def fuse_residual(op: Op, function: Function) -> Op | None:
    if function is not ADD:
        return None
    (a, b, clamp), result = op.inputs, op.outputs[0]
    for x, residual in ((b, a), (a, b)):
        if x is residual or residual.is_constant or residual.type != result.type:
            continue
        if residual.shape != result.shape:
            continue
        if _is_fusable(op, x):
            layer = _fused(op, x.op, Stages(None, x.quant, x.quant))
        elif _is_fusable(op, x, activated=True):
            layer = x.op
        else:
            continue
        op.note("fused into the layer before it, as a residual")
        return layer.create(layer.name, [*layer.inputs, residual, clamp], op.outputs)
    return None


def _is_fusable(op: Op, x: OpRef, activated: bool = False) -> bool:
    layer, result = x.op, op.outputs[0]
    return (
        layer.name in (map(fused_name, _LAYERS) if activated else _LAYERS)
        and len(layer.inputs) == LAYER_INPUTS + 3 * activated
        and layer.num_uses == 1
        and (x.type, x.shape) == (result.type, result.shape)
    )


def _fused(op: Op, layer: Op, stages: Stages, *others: OpRef) -> Op:
    unused = op.create_parameter(0)
    constants = (op.create_constant(stages.encode()), *others, unused, unused)[:3]
    return layer.create(fused_name(layer.name), [*layer.inputs, *constants], op.outputs)
