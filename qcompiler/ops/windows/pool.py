"""Pools. They work on stored values, whatever the result's quantization.

    q::QNN_PoolMax2d, q::QNN_PoolAvg2d, q::QNN_L2Pool2d  x, clamp, window, (origin,)[, border]

An average rounds away from `origin`: 128 for what was int8, else 0. Cells outside the input are
left out, unless there is a `border`: a constant with their stored value, from a pad folded in.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from qcompiler.ops.common import PARAMETER, lane_bytes
from qcompiler.ops.native import native_call
from qcompiler.ops.pixels import BLOCKED, Definition, bounds, widened
from qcompiler.ops.reductions.reduce import Combine, Finish, Plan, extremes, reduction
from qcompiler.ops.streaming import with_streaming
from qcompiler.ops.windows.geometry import (
    padding_before,
    read_window,
    taps,
    tile_input,
    window_parameter,
)
from qcompiler.ops.windows.sliding import sliding, sliding_kernels, tile_bytes, whole_groups
from qcompiler.qhpi import (
    Array,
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

_MAX, _AVERAGE = "q::QNN_PoolMax2d", "q::QNN_PoolAvg2d"


def _rewrite(op: Op) -> Op | OpRef:
    if len(op.inputs) > 4:
        return op
    return _as_reduction(op) if op.outputs[0].shape[1:3] == (1, 1) else _fold_padding(op)


def _as_reduction(op: Op) -> OpRef:
    """A pool with one window is a reduction, which can be split if it is large."""
    source, clamp, window, origin = op.inputs
    result = op.outputs[0]
    channels = 0, result.shape[3]
    cells, _ = tile_input(source, read_window(window.parameter), (0,) * 4, result.shape, channels)
    plan = Plan(Combine.MAX)
    if op.name == _AVERAGE:
        finish = Finish.DIVIDE if source.type.is_float else Finish.AVERAGE
        plan = Plan(Combine.SUM, finish, cells.shape[1] * cells.shape[2], *origin.parameter)
    return reduction(op, cells, result, plan, clamp)


def _fold_padding(op: Op) -> Op:
    source, clamp, parameter, origin = op.inputs
    window = read_window(parameter.parameter)
    found = padding_before(source, window)
    if found is None:
        return op
    inner, wider, fill = found
    inputs = [inner, clamp, window_parameter(op, wider), origin]
    if op.name == _MAX and fill.data.item() == extremes(source.type)[0]:
        return op.create(op.name, inputs, op.outputs)
    sizes = zip(window, op.outputs[0].shape[1:], source.shape[1:], strict=False)
    if any(axis.is_padded(count, size) for axis, count, size in sizes):
        return op  # Two kinds of border: one that counts, and one that does not.
    return op.create(op.name, [*inputs, fill], op.outputs)


def _build_tile(op: Op, start: Shape, extent: Shape) -> Op:
    source, clamp, window, *rest = op.inputs
    channels = start[3], extent[3]
    part, own_window = tile_input(source, read_window(window.parameter), start, extent, channels)
    inputs = [part, clamp, window_parameter(op, own_window), *rest]
    return op.create(op.name, inputs, [op.outputs[0].with_shape(extent)])


def _border(inputs: Sequence[Tensor], otherwise: float) -> float:
    return float(widened(inputs[4]).item()) if len(inputs) > 4 else otherwise


def pool_max(result: Tensor, inputs: Sequence[Tensor]) -> Array:
    source, clamp, window = inputs[:3]
    fill = _border(inputs, extremes(source.type)[0])
    cells = taps(widened(source), read_window(window.parameter), result.shape, fill)
    return np.asarray(np.clip(reduce(np.fmax, cells), *clamp.read().ravel()))


def _sums(values: Array, fill: float, result: Tensor, inputs: Sequence[Tensor]) -> list[Array]:
    """Return the sum of each window, and how many cells it counts."""
    window = read_window(inputs[2].parameter)
    ones = np.ones((1, *values.shape[1:3], 1), values.dtype)
    return [
        reduce(np.add, taps(cells, window, result.shape, outside))
        for cells, outside in ((values, fill), (ones, len(inputs) > 4))
    ]


def pool_average(result: Tensor, inputs: Sequence[Tensor]) -> Array:
    source, (origin,) = inputs[0], inputs[3].parameter
    values = widened(source) - origin
    sums, counts = _sums(values, _border(inputs, origin) - origin, result, inputs)
    if source.type.is_float:
        means = sums / counts
    else:
        means = np.sign(sums) * ((np.abs(sums) + counts // 2) // counts) + origin
    return np.asarray(np.clip(means, *bounds(inputs[1])))


def pool_l2(result: Tensor, inputs: Sequence[Tensor]) -> Array:
    squares = np.square(inputs[0].read_real())
    sums, counts = _sums(squares, _border(inputs, 0) ** 2, result, inputs)
    return np.asarray(np.clip(np.sqrt(sums / counts), *bounds(inputs[1])))


def _bind(
    is_average: bool, handle: RuntimeHandle, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
) -> NativeCall | None:
    source, clamp, window, origin = inputs[:4]
    zero = origin.parameter[0] if is_average else 0
    fill = _border(inputs, zero if is_average else extremes(source.type)[0]) - zero
    geometry = sliding(outputs[0], source, read_window(window.parameter), zero, fill)
    if geometry is None:
        return None
    function = f"{'average' if is_average else 'max'}_{source.type.name.lower()}"
    return native_call(handle, "pool", function, *geometry, len(inputs) > 4, *bounds(clamp))


def _cost(sums: bool, handle: RuntimeHandle, inputs: Sequence[Tensor]) -> Work:
    """Vector code pools down the rows first, and then across."""
    down, across = read_window(inputs[2].parameter)
    steps = down.kernel * min(across.stride, across.kernel) + across.kernel
    result = handle.outputs[0]
    lane = lane_bytes(result.type) if sums else result.type.size
    passes = result.nbytes // result.type.size * lane * steps
    return Work(hvx_copy_bytes=inputs[0].nbytes) + Work.arithmetic(result.type, passes)


def _pool(name: str, definition: Definition, bind: PrecomputeFunction | None) -> list[OpInfo]:
    cost = partial(_cost, name != _MAX)
    kernels = [
        replace(kernel, variable_inputs=True)
        for element in BLOCKED
        if bind or element.is_float
        for kernel in sliding_kernels(definition, element, [PARAMETER] * 3, cost, bind)
    ]
    info = OpInfo(
        name,
        kernels,
        inputs="x, clamp, window, origin, border?",
        early_rewrite=_rewrite if bind else None,
        shape_required=whole_groups,
        build_tile=_build_tile,
    )
    return with_streaming(info, lambda op: tile_bytes(op.inputs[0], op.inputs[2]))


OPS = [
    *_pool(_MAX, pool_max, partial(_bind, False)),
    *_pool(_AVERAGE, pool_average, partial(_bind, True)),
    *_pool("QNN_L2Pool2d", pool_l2, None),
]
