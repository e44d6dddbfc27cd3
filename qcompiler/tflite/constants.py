"""A constant's stored bytes as a dense array: plain, packed in 4 bits, or sparse."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qcompiler.errors import ModelError
from qcompiler.tflite.records import (
    DTYPES,
    Compressed,
    Shape,
    Sparsity,
    Subgraph,
    Tensor,
)


class PackedConstant:
    """It is made dense when its values are first asked for, and only once."""

    def __init__(self, stored: NDArray[np.uint8], sparsity: Sparsity | None = None) -> None:
        self.stored, self.sparsity = stored, sparsity
        self._dense: dict[tuple[str, Shape], NDArray[Any]] = {}

    def dense(self, type_name: str, shape: Shape) -> NDArray[Any] | None:
        if type_name in DTYPES and (type_name, shape) not in self._dense:
            values = decode_constant(self.stored.data, type_name, shape, self.sparsity)
            self._dense[type_name, shape] = values
        return self._dense.get((type_name, shape))


def stored_bytes(tensor: Tensor) -> NDArray[np.uint8]:
    """Return a constant as a file holds it, without a copy where that is how it lies."""
    if tensor.packed:
        return tensor.packed.stored
    stored = np.ascontiguousarray(tensor.values).reshape(-1).view(np.uint8)
    if tensor.type != "INT4":
        return stored
    halves = np.pad(stored & 15, (0, stored.size % 2))
    return np.asarray(halves[0::2] | halves[1::2] << 4, np.uint8)


def check_size(size: int, type_name: str, count: int) -> int:
    """Return the bytes that `count` values take. LiteRT too allows padding at the end."""
    expected = (count + 1) // 2 if type_name == "INT4" else count * DTYPES[type_name].itemsize
    if size < expected:
        raise ModelError(
            f"it has {size} bytes of data, but {count} {type_name} values take {expected}"
        )
    return expected


def decode_constant(
    stored: memoryview, type_name: str, shape: Shape, sparsity: Sparsity | None = None
) -> NDArray[Any]:
    """Return read-only values. They are a view of `stored`, unless packed or sparse."""
    if sparsity is None:
        values = _flat_values(stored, type_name, math.prod(shape))
    else:
        positions = _stored_positions(shape, sparsity, most=2 * len(stored))
        values = np.zeros(math.prod(shape), DTYPES[type_name])
        values[positions] = _flat_values(stored, type_name, len(positions))
    values.flags.writeable = False
    return values.reshape(shape)


def fill_empty_constants(subgraph: Subgraph) -> list[int]:
    """Give data to the constants that have no elements, and so no bytes. Return their indices."""
    computed = {*subgraph.inputs, *(tensor for node in subgraph.nodes for tensor in node.outputs)}
    empty = [tensor for tensor in subgraph.tensors if 0 in tensor.shape and tensor not in computed]
    for tensor in empty:
        if tensor.type in DTYPES:
            tensor.data = decode_constant(memoryview(b""), tensor.type, tensor.shape)
    return [tensor.index for tensor in empty]


def _flat_values(stored: memoryview, type_name: str, count: int) -> NDArray[Any]:
    values = np.frombuffer(stored[: check_size(len(stored), type_name, count)], DTYPES[type_name])
    if type_name == "INT4":
        return np.stack([values << 4 >> 4, values >> 4], axis=1).ravel()[:count]
    return values


def _stored_positions(shape: Shape, sparsity: Sparsity, most: int) -> NDArray[np.int64]:
    """Return where in the flat dense tensor each stored value goes."""
    sizes, strides = _blocked_axes(shape, sparsity)
    positions = np.zeros(1, np.int64)
    for axis, level in zip(sparsity.traversal_order, sparsity.levels, strict=True):
        if isinstance(level, Compressed):
            if not _is_sound(level, len(positions), sizes[axis]):
                raise ModelError(f"the sparse segments or indices of axis {axis} are out of range")
            offsets = level.indices.astype(np.int64) * strides[axis]
            positions = np.repeat(positions, np.diff(level.segments).astype(np.int64)) + offsets
        else:
            if level != sizes[axis]:
                raise ModelError(f"sparse axis {axis} has size {level}, not {sizes[axis]}")
            if max(len(positions), 1) * level > most + _segment_count(sparsity):
                raise ModelError(f"sparse axis {axis} describes more values than are stored")
            positions = np.add.outer(positions, np.arange(level) * strides[axis]).ravel()
    return positions


def _is_sound(level: Compressed, parents: int, size: int) -> bool:
    segments, indices = level
    return bool(
        len(segments) == parents + 1
        and (segments[0], segments[-1]) == (0, len(indices))
        and len(indices) <= parents * size
        and (segments[:-1] <= segments[1:]).all()
        and ((indices >= 0) & (indices < size)).all()
    )


def _segment_count(sparsity: Sparsity) -> int:
    return sum(len(level.segments) for level in sparsity.levels if isinstance(level, Compressed))


def _blocked_axes(shape: Shape, sparsity: Sparsity) -> tuple[list[int], list[int]]:
    """Return the size and dense stride of each axis of blocks, then of each axis in a block."""
    order, block_map, levels = sparsity
    rank = len(shape)
    if sorted(order) != list(range(rank + len(block_map))) or len(levels) != len(order):
        raise ModelError(f"the sparse traversal order {list(order[:16])} does not suit {shape}")
    sizes = list(shape)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for inner, axis in enumerate(block_map, start=rank):
        block = levels[order.index(inner)]
        if (
            isinstance(block, Compressed)
            or block < 1
            or not 0 <= axis < rank
            or sizes[axis] % block
        ):
            raise ModelError(f"the sparse blocks of axis {axis} do not divide {shape}")
        sizes.append(block)
        strides.append(strides[axis])
        sizes[axis] //= block
        strides[axis] *= block
    return sizes, strides
