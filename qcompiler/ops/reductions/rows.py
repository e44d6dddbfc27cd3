"""Ops that scale each row, the last dimension, by a total of its own elements.

An op `Name` is a `RowFunction`. `q::QNN_Name` (x, setting) becomes `q::Name` (x, table). A row that
is too long for TCM goes through it in pieces, three times:

    peak = max(x)
    total = sum(q::NameTerms (x, table, peak))
    result = q::NameFinish (x, table, peak, total)
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from qcompiler.ops.common import PARAMETER, in_tcm
from qcompiler.ops.pixels import (
    BLOCK_BYTES,
    BLOCKED,
    LANES,
    padded_size,
    room,
    vector_kernel,
    widened,
)
from qcompiler.ops.reductions.reduce import Combine, Plan, reduction
from qcompiler.qhpi import (
    NO_TILING,
    Array,
    ElementType,
    Kernel,
    Layout,
    Op,
    OpInfo,
    OpRef,
    OutputDef,
    PrecomputeFunction,
    Predicate,
    RuntimeHandle,
    Shape,
    Tensor,
    Work,
)

LONGEST_NATIVE_ROW = 1 << 16
"""`native/rows.c` keeps a row on its stack."""


class Rows(NamedTuple):
    """Values as float32 or int64, less their zero offset."""

    type: ElementType
    values: Array
    table: Array
    peak: Array


class RowFunction(NamedTuple):
    name: str
    table: Callable[[OutputDef, float], Array]
    """Works out the constants, from the input and the op's setting."""
    terms: Callable[[Rows], Array]
    """What each element adds to its row's total."""
    finish: Callable[[Rows, Array, ElementType], Array]
    """The stored results of some type, given the totals."""
    types: Sequence[tuple[ElementType, ElementType]]
    """Of the input and the result."""
    bind: PrecomputeFunction | None = None
    setting: str = "beta"
    """The name of the op's second input."""
    needs_peak: bool = True


def rows_fit_in_blocks(copies: int) -> Predicate:
    """Ask that TCM hold some `copies` of the rows that share blocks."""

    def fits(op: Op, inputs: Sequence[Tensor]) -> bool:
        return copies * math.ceil(op.inputs[0].shape[-1] / LANES) * BLOCK_BYTES <= room(op)

    return fits


def whole_rows(op: Op) -> Shape:
    return (*[1] * (len(op.outputs[0].shape) - 1), NO_TILING)


def build_row_tile(op: Op, start: Shape, extent: Shape) -> Op:
    """Tile an op of (x, a constant, then any values for each row) whose result is like `x`."""
    source, constant, *per_row = op.inputs
    per_row = [value.slice((*start[:-1], 0), (*extent[:-1], 1)) for value in per_row]
    inputs = [source.slice(start, extent), constant, *per_row]
    return op.create(op.name, inputs, [op.outputs[0].with_shape(extent)])


def _total_type(element: ElementType) -> ElementType:
    return ElementType.FLOAT32 if element.is_float else ElementType.INT64


def _centred(tensor: Tensor) -> Array:
    return widened(tensor) - tensor.quant.zero_offset


def _rows(source: Tensor, table: Tensor, peak: Tensor | None = None) -> Rows:
    values = _centred(source)
    highest = values.max(-1, keepdims=True) if peak is None else _centred(peak)
    return Rows(source.type, values, table.read().ravel(), highest)


def _rewrite(function: RowFunction, op: Op) -> Op:
    (source, setting), result, name = op.inputs, op.outputs[0], f"q::{function.name}"
    table = op.create_constant(function.table(source.definition, setting.data.item()))
    if source.shape[-1] * (source.type.size + result.type.size) <= room(op):
        return op.create(name, [source, table], [result])
    op.note(f"a row of {source.shape[-1]} does not fit in TCM, so it is summed in pieces")
    per_row, wide = source.definition.with_shape((*source.shape[:-1], 1)), _total_type(source.type)
    peak: OpRef = source.slice((0,) * len(source.shape), per_row.shape)
    if function.needs_peak:
        peak = reduction(op, source, per_row, Plan(Combine.MAX))
    terms = op.create(f"{name}Terms", [source, table, peak], [OutputDef(wide, source.shape)])
    total = reduction(op, terms.reference(), OutputDef(wide, per_row.shape), Plan(Combine.SUM))
    return op.create(f"{name}Finish", [source, table, peak, total], [result])


def _cost(is_exponential: bool, handle: RuntimeHandle, inputs: Sequence[Tensor]) -> Work:
    """Two passes of arithmetic and one of a function, and a division for each row."""
    source = inputs[0]
    functions, passes = padded_size(source), 2 * source.nbytes + handle.outputs[0].nbytes
    if not is_exponential:
        functions, passes = 0, 2 * passes
    elif source.type.is_float:  # In float32, which doubles the vectors, with three look-ups each.
        functions, passes = 6 * functions, 2 * passes
    functions += math.prod(source.shape[:-1])
    return Work(hvx_function_elements=functions) + Work.arithmetic(source.type, passes)


def _piece_cost(handle: RuntimeHandle, inputs: Sequence[Tensor]) -> Work:
    return Work(hvx_function_elements=padded_size(inputs[0]))


def row_ops(function: RowFunction) -> list[OpInfo]:
    def whole(result: Tensor, inputs: Sequence[Tensor]) -> Array:
        rows = _rows(*inputs)
        return function.finish(rows, function.terms(rows).sum(-1, keepdims=True), result.type)

    def terms(result: Tensor, inputs: Sequence[Tensor]) -> Array:
        return function.terms(_rows(*inputs))

    def finish(result: Tensor, inputs: Sequence[Tensor]) -> Array:
        return function.finish(_rows(*inputs[:3]), inputs[3].read(), result.type)

    def kernels() -> Iterator[Kernel]:
        cost = partial(_cost, function.name.endswith("Softmax"))
        for source, result in function.types:
            for layout in (*(BLOCKED[source] if source == result else ()), Layout.FLAT_6):
                is_blocked = layout != Layout.FLAT_6
                inputs = [in_tcm(source, layout, is_blocked), PARAMETER]
                fits = rows_fit_in_blocks(2) if is_blocked else None
                output = in_tcm(result, layout)
                yield vector_kernel(whole, inputs, output, cost, function.bind, fits)

    name, flat = function.name, in_tcm(ElementType.ANY)
    in_pieces = {
        "Terms": vector_kernel(terms, [flat, PARAMETER, flat], flat, _piece_cost),
        "Finish": vector_kernel(finish, [flat, PARAMETER, flat, flat], flat, _piece_cost),
    }
    return [
        OpInfo(
            f"QNN_{name}",
            inputs=("x", function.setting),
            early_rewrite=lambda op: _rewrite(function, op),
        ),
        OpInfo(
            name,
            [*kernels()],
            inputs="x, table",
            shape_required=whole_rows,
            build_tile=build_row_tile,
        ),
        *(
            OpInfo(name + step, [k], inputs="x, table, peak, total?", build_tile=build_row_tile)
            for step, k in in_pieces.items()
        ),
    ]
