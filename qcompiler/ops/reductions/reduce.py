"""Reductions. The result has the input's rank, with 1 for each dimension that is reduced.

    q::QNN_ReduceSum, q::QNN_ReduceMean, q::QNN_ReduceMax, q::QNN_ReduceMin, q::QNN_ReduceProd  x

Each becomes `q::Reduce` (x, clamp, a `Plan`, box), in which each result combines one box of the
input; the last may be cut short. One whose boxes outgrow TCM becomes two, and the first gives wide
partial results for smaller boxes, so that integer sums stay exact.
"""

import math
from collections.abc import Iterator, Sequence
from enum import IntEnum
from operator import floordiv, mul, sub
from typing import NamedTuple

import numpy as np

from qcompiler.ops.arithmetic.fixed_point import scale_double, split_multiplier
from qcompiler.ops.common import PARAMETER, in_tcm, require
from qcompiler.ops.native import native_call
from qcompiler.ops.pixels import (
    BLOCK_BYTES,
    BLOCKED,
    LANES,
    bounds,
    image,
    result_image,
    room,
    vector_kernel,
    widened,
)
from qcompiler.qhpi import (
    AnyLayout,
    Array,
    ElementType,
    Kernel,
    Layout,
    NativeCall,
    Op,
    OpInfo,
    OpRef,
    OutputDef,
    Predicate,
    RuntimeHandle,
    Shape,
    Tensor,
    Work,
    chunked_layout,
)

_NAME = "q::Reduce"
_PICTURE_BLOCK = (8, 8, LANES)
"""What tiles and parts read starts on this lattice, in the last three dimensions."""


class Combine(IntEnum):
    SUM = 0
    MAX = 1
    MIN = 2
    PRODUCT = 3


class Finish(IntEnum):
    """What becomes of the combination of `count` stored values."""

    KEEP = 0
    DIVIDE = 1
    """By the count; integers are truncated."""
    AVERAGE = 2
    """Divide, rounding away from `zero`."""
    SCALE = 3
    """Take `zero` off each value, apply the multiplier, and add the result's zero offset."""


class Plan(NamedTuple):
    combine: int
    finish: int = Finish.KEEP
    cells: int = 1
    zero: int = 0
    mantissa: int = 0
    exponent: int = 0


def extremes(element: ElementType) -> tuple[float, float]:
    """Return the lowest and the highest stored value."""
    if element.is_float:
        return -math.inf, math.inf
    limits = np.iinfo(element.dtype)
    return limits.min, limits.max


def reduction(
    op: Op,
    source: OpRef,
    result: OutputDef,
    plan: Plan,
    clamp: OpRef | None = None,
    box: Shape = (),
) -> OpRef:
    """Make a `q::Reduce`. By default it combines all of each dimension that the result has 1 of."""
    clamp = clamp or op.create_constant(np.array(extremes(result.type), result.type.dtype))
    box = box or tuple(map(floordiv, source.shape, result.shape))
    inputs = [source, clamp, op.create_parameter(*plan), op.create_parameter(*box)]
    return op.create(_NAME, inputs, [result]).reference()


def _sum_plan(source: OpRef, result: OutputDef, is_mean: bool) -> Plan:
    cells = source.definition.size // result.size
    if not source.type.is_quantized:
        return Plan(Combine.SUM, Finish.DIVIDE if is_mean else Finish.KEEP, cells)
    mantissa, exponent = map(int, split_multiplier(source.quant.stepsize / result.quant.stepsize))
    if is_mean:
        shift = min(cells.bit_length() - 1, 32, 31 + exponent)
        mantissa, exponent = (mantissa << shift) // cells, exponent - shift
    return Plan(Combine.SUM, Finish.SCALE, cells, source.quant.zero_offset, mantissa, exponent)


def _public(name: str, combine: Combine, is_mean: bool = False) -> OpInfo:
    def rewrite(op: Op) -> OpRef:
        source, result = op.inputs[0], op.outputs[0]
        if source.definition == result:
            return source
        plan = _sum_plan(source, result, is_mean) if combine == Combine.SUM else Plan(combine)
        return reduction(op, source, result, plan)

    return OpInfo(name, inputs="x", early_rewrite=rewrite)


def _count_boxes(source: Shape, box: Shape) -> Shape:
    return tuple([-(-size // length) for size, length in zip(source, box, strict=True)])


def _lattice(rank: int) -> Shape:
    return (1,) * (rank - 3) + _PICTURE_BLOCK


def _steps(op: Op) -> Shape:
    box = op.inputs[3].parameter
    return tuple([1 if n > 1 else step for n, step in zip(box, _lattice(len(box)), strict=True)])


def _wide_type(element: ElementType) -> ElementType:
    """Return the type that LiteRT sums in."""
    if element.is_float:
        return ElementType.FLOAT32
    return ElementType.INT32 if element.is_quantized else ElementType.INT64


def _split(op: Op) -> Op | OpRef:
    (source, clamp, parameter, lengths), result = op.inputs, op.outputs[0]
    box, plan = lengths.parameter, Plan(*parameter.parameter)
    lattice = [max(step, 2) for step in _lattice(len(box))]
    long_axes = [a for a, size in enumerate(source.shape) if size == box[a] > lattice[a]]
    if not long_axes:
        return op
    # Producers give stripes, so all that lies past the first reduced dimension is held at once.
    first = next(a for a, length in enumerate(box) if length > 1)
    stripe = (*map(min, _steps(op), source.shape[:first]), box[first], *source.shape[first + 1 :])
    held = math.prod(stripe) * source.type.size
    parts = math.ceil(2 * held / room(op))  # Half of the room is left for a layout's padding.
    if parts < 2:
        return op
    axis = long_axes[0]
    size, step = source.shape[axis], lattice[axis]
    length = max(size // parts // step, 1) * step
    smaller = (*box[:axis], length, *box[axis + 1 :])
    partial = source.definition.with_shape(_count_boxes(source.shape, smaller))
    if plan.combine in (Combine.SUM, Combine.PRODUCT):
        # Partial sums that are split again stay as wide as they are.
        narrow = result.type if result.type.is_quantized else source.type
        partial = OutputDef(_wide_type(narrow), partial.shape)
    op.note(f"it would hold {held} bytes, so dimension {axis} is reduced {length} at a time first")
    partials = reduction(op, source, partial, Plan(plan.combine), box=smaller)
    return reduction(op, partials, result, plan, clamp)


def _build_tile(op: Op, start: Shape, extent: Shape) -> Op:
    (source, *parameters), box = op.inputs, op.inputs[3].parameter
    corner = tuple(map(mul, start, box))
    reach = tuple(map(min, map(mul, extent, box), map(sub, source.shape, corner)))
    inputs = [source.slice(corner, reach), *parameters]
    return op.create(_NAME, inputs, [op.outputs[0].with_shape(extent)])


def reduce(result: Tensor, inputs: Sequence[Tensor]) -> Array:
    source, clamp, parameter, box = inputs
    plan = Plan(*parameter.parameter)
    combine = (np.add, np.fmax, np.fmin, np.multiply)[plan.combine]
    total = widened(source)
    for axis, length in enumerate(box.parameter):
        if length > 1:
            total = combine.reduceat(total, np.arange(0, source.shape[axis], length), axis)
    if plan.finish == Finish.DIVIDE and source.type.is_float:
        total = total / np.float32(plan.cells)
    elif plan.finish == Finish.DIVIDE:
        total = np.sign(total) * (np.abs(total) // plan.cells)
    elif plan.finish != Finish.KEEP:
        total = (total - plan.zero * plan.cells).astype(np.int32).astype(np.int64)
        if plan.finish == Finish.SCALE:
            total = scale_double(total, plan.mantissa, plan.exponent) + result.quant.zero_offset
        else:
            total = np.sign(total) * ((np.abs(total) + plan.cells // 2) // plan.cells) + plan.zero
    if not (result.type.is_quantized or result.type.is_float):
        total = total.astype(result.dtype)  # Plain integers wrap.
    return np.asarray(np.clip(total, *clamp.read().ravel()))


def _bind(
    handle: RuntimeHandle, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
) -> NativeCall | None:
    (result,), (source, clamp, parameter, lengths) = outputs, inputs
    box = lengths.parameter
    require(len(parameter.parameter) == len(Plan._fields), "a reduction has no plan")
    require(len(box) == len(source.shape) and min(box) > 0, "a reduction has no box")
    require(_count_boxes(source.shape, box) == result.shape, "a reduction's boxes miss its result")
    require(source.type.is_float == result.type.is_float, "a reduction mixes floats and integers")
    plan = Plan(*parameter.parameter)
    require(plan.cells > 0, "a reduction counts no cells")
    if (
        ElementType.INT64 in (source.type, result.type)
        or plan.combine == Combine.PRODUCT
        or (plan.finish == Finish.DIVIDE and not source.type.is_float)
        or result.shape[-1] not in (1, source.shape[-1])
        or math.prod(result.shape[:-3]) not in (1, math.prod(source.shape[:-3]))
    ):
        return None
    fields = *image(source), *result_image(result), *box[-3:-1], *plan
    zero = result.quant.zero_offset
    return native_call(
        handle, "reduce", f"reduce_{source.type.name.lower()}", *fields, zero, *bounds(clamp)
    )


def _cost(handle: RuntimeHandle, inputs: Sequence[Tensor]) -> Work:
    source, result = inputs[0], handle.outputs[0]
    # Channels that are reduced lie side by side in a vector, and are folded in halves.
    folds = math.log2(min(source.shape[-1], LANES)) if result.shape[-1] < source.shape[-1] else 0
    totals = 4 * result.definition.size
    return Work.arithmetic(source.type, source.nbytes + totals * (1 + folds) + result.nbytes)


def _fits_in_blocks(layout: Layout, result_layout: AnyLayout) -> Predicate:
    blocked, result_block = chunked_layout(layout), chunked_layout(result_layout).chunk[:4]

    def fits(op: Op, inputs: Sequence[Tensor]) -> bool:
        read = map(mul, map(max, _steps(op), result_block), op.inputs[3].parameter)
        least = tuple(map(min, read, op.inputs[0].shape))
        return math.prod(blocked.grid(least)) * BLOCK_BYTES <= room(op)

    return fits


def _kernels() -> Iterator[Kernel]:
    for element in (*BLOCKED, ElementType.INT32, ElementType.INT64):
        kin = [other for other in (*BLOCKED, ElementType.INT32) if _wide_type(other) == element]
        flat = [in_tcm(other) for other in dict.fromkeys((element, _wide_type(element), *kin))]
        for layout in BLOCKED.get(element, ()):
            inputs = [in_tcm(element, layout, allow_padding=True), *[PARAMETER] * 3]
            for output in (*flat, in_tcm(element, layout)):
                fits = _fits_in_blocks(layout, output.layout)
                yield vector_kernel(reduce, inputs, output, _cost, _bind, fits)
        for output in flat:
            yield vector_kernel(reduce, [in_tcm(element), *[PARAMETER] * 3], output, _cost, _bind)


OPS = [
    OpInfo(
        _NAME,
        [*_kernels()],
        inputs="x, clamp, plan, box",
        early_rewrite=_split,
        shape_required=_steps,
        build_tile=_build_tile,
    ),
    _public("QNN_ReduceSum", Combine.SUM),
    _public("QNN_ReduceMean", Combine.SUM, is_mean=True),
    _public("QNN_ReduceMax", Combine.MAX),
    _public("QNN_ReduceMin", Combine.MIN),
    _public("QNN_ReduceProd", Combine.PRODUCT),
]
