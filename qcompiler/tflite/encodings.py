"""Reads the rarer forms of weights: scales in blocks, and sparse levels."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qcompiler import limits
from qcompiler.errors import ModelError
from qcompiler.tflite import schema
from qcompiler.tflite.checks import check_limit, pick, within
from qcompiler.tflite.flatbuffer import Table
from qcompiler.tflite.records import Blocks, Compressed, Sparsity, Tensor
from qcompiler.tflite.schema import (
    BlockwiseQuantizationSlot,
    DimensionMetadataSlot,
    QuantizationParametersSlot,
    SparsityParametersSlot,
    TensorSlot,
)

_SPARSE_INDEX_TYPES = dict(enumerate(map(np.dtype, schema.SPARSE_INDEX_CODES), start=1))


def read_blocks(table: Table, tensor: Tensor, tensors: list[Tensor]) -> Blocks:
    """LiteRT checks the details of multi-axis quantization, but uses the others as they come."""
    outer, slot = QuantizationParametersSlot, BlockwiseQuantizationSlot
    parameters = table.table(TensorSlot.QUANTIZATION)
    assert parameters and tensor.blocks
    details = parameters.table(outer.DETAILS)
    is_multi_axis = parameters.number(outer.DETAILS_TYPE, "B") == schema.MULTI_AXIS

    def constant(index: int, what: str) -> Tensor:
        if not (found := pick(tensors, index, f"the {what} in tensor")).is_constant:
            raise ModelError(f"its {what} are in {found}, which is not a constant")
        if 0 in found.shape:
            raise ModelError(f"its {what} are in {found}, which has no elements")
        return replace(found, blocks=None)

    try:
        dimensions = details.numbers(slot.BLOCK_SHAPE, "i") if details else ()
        if details is None or details.number(slot.BLOCK_SIZE, "i") < (not dimensions):
            raise ModelError("it is quantized in blocks, which must have a size of at least 1")
        zero_points = details.number(slot.ZERO_POINTS, "i")
        return Blocks(
            details.number(slot.BLOCK_SIZE, "i"),
            constant(details.number(slot.SCALES, "i"), "scales"),
            None if zero_points == -1 else constant(zero_points, "zero points"),
            tensor.blocks.axis,
            dimensions,
            is_multi_axis,
        )
    except ModelError as error:
        raise within(tensor, error) from None


def read_sparsity(table: Table) -> Sparsity:
    slot = SparsityParametersSlot
    check_limit(table.length(slot.DIM_METADATA), 2 * limits.MAX_RANK, "sparse levels")
    return Sparsity(
        table.numbers(slot.TRAVERSAL_ORDER, "i"),
        table.numbers(slot.BLOCK_MAP, "i"),
        [_sparse_level(level) for level in table.tables(slot.DIM_METADATA)],
    )


def _sparse_level(table: Table) -> int | Compressed:
    slot = DimensionMetadataSlot
    if table.number(slot.FORMAT, "b") == 0:
        return int(table.number(slot.DENSE_SIZE, "i"))
    return Compressed(
        _sparse_indices(table, slot.ARRAY_SEGMENTS_TYPE, slot.ARRAY_SEGMENTS),
        _sparse_indices(table, slot.ARRAY_INDICES_TYPE, slot.ARRAY_INDICES),
    )


def _sparse_indices(level: Table, type_slot: int, slot: int) -> NDArray[Any]:
    dtype, vector = _SPARSE_INDEX_TYPES.get(level.number(type_slot, "B")), level.table(slot)
    if dtype is None or vector is None:
        raise ModelError("a sparse level lacks its segments or indices")
    return np.frombuffer(vector.view(0, dtype.itemsize), dtype)
