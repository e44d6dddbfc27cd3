"""Moves a shallow convolution's taps into its depth, which the matrix unit would pad to 32.

`q::Im2Col` takes (x, window). Channel `(i * columns + j) * depth + c` of a result is channel `c`
of what tap (i, j) reads, or zero in the padding. With a kernel equal to the stride, that is space
to depth.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, product
from typing import NamedTuple

import numpy as np

from qcompiler.ops.common import PARAMETER, in_tcm, require
from qcompiler.ops.native import native_call
from qcompiler.ops.pixels import BLOCKED, LANES, image, result_image
from qcompiler.ops.windows.geometry import (
    Axis,
    Window,
    read_window,
    taps,
    tile_input,
    window_parameter,
)
from qcompiler.qhpi import (
    NO_TILING,
    ElementType,
    Kernel,
    Layout,
    NativeCall,
    Op,
    OpInfo,
    OpRef,
    Resource,
    RuntimeHandle,
    Shape,
    Tensor,
    Work,
)

_NAME = "q::Im2Col"
_DEEPEST_INPUT = 16


class _Split(NamedTuple):
    """One axis of a window, as a fold and then a convolution."""

    fold: Axis
    rest: Axis
    size: int
    """Of the folded tensor."""


def _splits(axis: Axis, size: int, count: int) -> Iterator[_Split]:
    yield _Split(Axis(1), axis, size)
    yield _Split(axis, Axis(1), count)
    if axis.dilation == 1:
        for folded in range(axis.stride, min(axis.kernel, LANES + 1), axis.stride):
            rest = Axis(-(-axis.kernel // folded), 1, folded // axis.stride)
            yield _Split(axis._replace(kernel=folded), rest, rest.reach(count))


def im2col(
    op: Op, source: OpRef, weights: OpRef, window: Window, result: Shape
) -> tuple[OpRef, OpRef, Window]:
    """Return the input, weights and window of the same convolution in the fewest matrix steps."""
    (batch, *sizes, depth), size = source.shape, source.type.size
    if depth > _DEEPEST_INPUT or not weights.is_constant or weights.shape[:2] == (1, 1):
        return source, weights, window
    budget = op.option_int("tcm_size_for_tiling") or 0

    def blocks(splits: tuple[_Split, ...]) -> int:
        return -(-splits[0].fold.kernel * splits[1].fold.kernel * depth // LANES)

    def fits(splits: tuple[_Split, ...]) -> bool:
        rows, columns = (1, 64) if splits[0].size == 1 else (8, 8)
        read = splits[0].fold.reach(rows) * splits[1].fold.reach(columns) * depth
        return (read + 64 * LANES * blocks(splits)) * size <= budget

    def work(splits: tuple[_Split, ...]) -> int:
        steps = splits[0].rest.kernel * splits[1].rest.kernel * -(-result[3] // LANES)
        return blocks(splits) * (steps * result[1] * result[2] + splits[0].size * splits[1].size)

    unfolded, *others = product(*map(_splits, window, sizes, result[1:3]))
    rows, columns = best = min([unfolded, *filter(fits, others)], key=work)
    if best is unfolded:
        return source, weights, window
    high, wide = rows.fold.kernel, columns.fold.kernel
    op.note(f"{high}x{wide} taps were folded into a depth of {high * wide * depth}, from {depth}")
    folded = source.definition.with_shape((batch, rows.size, columns.size, high * wide * depth))
    parameter = window_parameter(op, (rows.fold, columns.fold))
    source = op.create(_NAME, [source, parameter], [folded]).reference()
    return source, _folded_weights(op, weights, rows, columns), (rows.rest, columns.rest)


def _folded_weights(op: Op, weights: OpRef, rows: _Split, columns: _Split) -> OpRef:
    height, width, depth, channels = weights.shape
    digits = (rows.rest.kernel, rows.fold.kernel, columns.rest.kernel, columns.fold.kernel)
    shape = (digits[0] * digits[1], digits[2] * digits[3], depth, channels)
    padded = np.full(shape, weights.quant.zero_offset, weights.type.dtype)
    padded[:height, :width] = weights.data
    values = padded.reshape(*digits, depth, channels).swapaxes(1, 2)
    values = values.reshape(*digits[::2], -1, channels)
    return op.create_constant(values, weights.definition.with_shape(values.shape))


def _build_tile(op: Op, start: Shape, extent: Shape) -> Op:
    source, window = op.inputs[0], read_window(op.inputs[1].parameter)
    source, window = tile_input(source, window, start, extent, (0, source.shape[3]))
    inputs = [source, window_parameter(op, window)]
    return op.create(_NAME, inputs, [op.outputs[0].with_shape(extent)])


def _zero(source: Tensor) -> int:
    return source.quant.zero_offset if source.type == ElementType.QUINT8 else 0


def gather_taps(handle: RuntimeHandle, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    if handle.slice_number == 0:
        source, window = inputs[0], read_window(inputs[1].parameter)
        read = taps(source.read_bits(), window, outputs[0].shape, _zero(source))
        outputs[0].write(np.concatenate(list(read), axis=3))


def _bind(
    handle: RuntimeHandle, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
) -> NativeCall | None:
    source, result, window = inputs[0], outputs[0], read_window(inputs[1].parameter)
    require(len(source.shape) == len(result.shape) == 4, "a picture has four dimensions")
    require(source.shape[0] == result.shape[0] and source.shape[3] <= LANES, "the input's shape")
    depth = window[0].kernel * window[1].kernel * source.shape[3]
    require(result.shape[3] == depth, "the result's depth is not the window's")
    fields = (*image(source), *result_image(result), *chain(*window), _zero(source))
    return native_call(handle, "im2col", "im2col", *fields)


def _cost(handle: RuntimeHandle, inputs: Sequence[Tensor]) -> Work:
    return Work(hvx_copy_bytes=(inputs[0].nbytes + handle.outputs[0].nbytes) / 2)


def _kernel(element: ElementType, source: Layout, result: Layout) -> Kernel:
    def has_small_tiles(op: Op, inputs: Sequence[Tensor]) -> bool:
        """Tell whether the least tile stays as small as `im2col` took it to be."""
        window = read_window(op.inputs[1].parameter)
        if source != Layout.FLAT_6 and max(axis.reach(8) for axis in window) > 17:
            return False
        return result == BLOCKED[element][0] or op.outputs[0].shape[1] == 1

    return Kernel(
        gather_taps,
        [in_tcm(element, source, allow_padding=source != Layout.FLAT_6), PARAMETER],
        [in_tcm(element, result)],
        Resource.HVX,
        multithreaded=True,
        cost=_cost,
        predicate=has_small_tiles,
        precompute=_bind,
    )


_KERNELS = [
    _kernel(element, source, result)
    for element, layouts in BLOCKED.items()
    if layouts
    for source in (Layout.FLAT_6, layouts[0])
    for result in (*layouts, Layout.FLAT_6)[:2]
]

OPS = [
    OpInfo(
        "Im2Col",
        _KERNELS,
        inputs="x, window",
        shape_required=lambda op: (1, 1, 1, NO_TILING),
        build_tile=_build_tile,
    )
]
