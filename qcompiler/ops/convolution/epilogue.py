"""What the matrix unit does to a layer's results on their way out: an activation, then a residual.

    q::HmxConvFused, q::HmxDepthwiseFused
        the layer's six inputs, stages, slope, bounds, [residual, clamp]

`stages` is a FLOAT32 constant: the activation's number in `FUNCTIONS`, or -1 for none, then the
zero offset and stepsize of the layer's result and of the activation's. `slope` and `bounds` are the
activation's other inputs, if it has any. Every stage rounds as the op that it stands for does, so
fusing changes no result. `elementwise/into_layers.py` makes these ops.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from qcompiler.ops.common import PARAMETER, require
from qcompiler.ops.elementwise import BY_FUNCTION
from qcompiler.ops.elementwise.functions import ADD, MULTIPLY
from qcompiler.ops.elementwise.into_layers import LAYER_INPUTS, Stages, fused_name
from qcompiler.ops.pixels import LANES, matrix_products
from qcompiler.qhpi import (
    Kernel,
    KernelFunction,
    NativeCall,
    Op,
    OpInfo,
    OpRef,
    PrecomputeFunction,
    RuntimeHandle,
    Shape,
    Tensor,
    Work,
)

TileInputs = Callable[[Op, Sequence[OpRef], Shape, Shape], list[OpRef]]
"""Gives the inputs of a box of a layer's results."""
_Call = tuple[KernelFunction, PrecomputeFunction, list[Tensor], Sequence[Tensor]]


def with_epilogue(layer: OpInfo, tile_inputs: TileInputs) -> OpInfo:
    def build_tile(op: Op, start: Shape, extent: Shape) -> Op:
        stages, slope, bounds, *added = op.inputs[LAYER_INPUTS:]
        if slope.definition.size > 1:
            slope = slope.slice((0, 0, 0, start[3]), (1, 1, 1, extent[3]))
        if added:
            added[0] = added[0].slice(start, extent)
        own = tile_inputs(op, op.inputs[:LAYER_INPUTS], start, extent)
        inputs = [*own, stages, slope, bounds, *added]
        return op.create(op.name, inputs, [op.outputs[0].with_shape(extent)])

    assert layer.input_names
    # A RELU that follows must not narrow the layer's own clamp, which comes before the stages.
    names = ", ".join(layer.input_names.of(LAYER_INPUTS)).replace("clamp", "layer_clamp")
    whole = (
        kernel
        for kernel in layer.kernels
        if len(kernel.inputs) == LAYER_INPUTS
        and kernel.inputs[0].element_type == kernel.outputs[0].element_type
    )
    return OpInfo(
        fused_name(layer.name),
        [fused for kernel in whole for fused in _kernels(kernel)],
        inputs=f"{names}, stages, slope, bounds, residual?, clamp?",
        shape_required=layer.shape_required,
        build_tile=build_tile,
    )


def _kernels(layer: Kernel) -> Iterator[Kernel]:
    def calls(result: Tensor, inputs: Sequence[Tensor]) -> Iterator[_Call]:
        """The layer writes the result's memory, and each stage then works on it in place."""
        encoded, slope, bounds, *added = inputs[LAYER_INPUTS:]
        activation, *quants = Stages.decode(encoded.read())
        summed, activated = (result.with_quant(quant) for quant in quants)
        assert layer.function and layer.precompute
        yield layer.function, layer.precompute, [summed], inputs[:LAYER_INPUTS]
        if activation:
            count = activation.arity + activation.scalars + activation.clamped
            op = BY_FUNCTION[activation]
            yield op.compute, op.precompute, [activated], [summed, slope, bounds][:count]
        if added:
            require(added[0].shape == result.shape, "a residual does not have the result's shape")
            op = BY_FUNCTION[ADD]
            yield op.compute, op.precompute, [result], [activated, *added]

    def run(handle: RuntimeHandle, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        for function, _, written, read in calls(outputs[0], inputs):
            function(handle, written, read)

    def bind(
        handle: RuntimeHandle, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> NativeCall | None:
        later: NativeCall | None = None
        for _, precompute, written, read in reversed([*calls(outputs[0], inputs)]):
            if (call := precompute(handle, written, read)) is None:
                return None
            later = replace(call, then=later)
        return later

    def cost(handle: RuntimeHandle, inputs: Sequence[Tensor]) -> Work:
        """A scale is free, and a piecewise activation takes three more passes over the results.

        A residual is one more block of depth, with unit weights.
        """
        assert layer.cost
        work, result = layer.cost(handle, inputs[:LAYER_INPUTS]), handle.outputs[0]
        assert isinstance(work, Work)
        if Stages.decode(inputs[LAYER_INPUTS].read()).activation not in (None, MULTIPLY):
            work += Work(hmx_output_bytes=3 * work.hmx_output_bytes)
        if len(inputs) == LAYER_INPUTS + 3:
            return work
        return work + matrix_products(result, math.prod(result.padded_shape) * LANES)

    for added in ([], [layer.outputs[0], PARAMETER]):
        inputs = [*layer.inputs, PARAMETER, PARAMETER, PARAMETER, *added]
        yield replace(layer, function=run, inputs=inputs, cost=cost, precompute=bind)
