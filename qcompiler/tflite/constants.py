"""A constant's stored bytes as a dense array: plain, packed, sparse, or dequantized."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qcompiler.errors import ModelError
from qcompiler.tflite.records import DTYPES, Compressed, Node, Shape, Sparsity, Subgraph, Tensor

BITS = {"INT2": 2, "INT4": 4, "INT8": 8}
"""The types of signed weights."""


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


class Dequantized:
    """The real values of an integer constant. An op that keeps it narrow never asks for them."""

    sparsity: Sparsity | None = None

    def __init__(self, source: Tensor) -> None:
        self.source = source
        self._dense: NDArray[Any] | None = None

    @property
    def stored(self) -> NDArray[np.uint8]:
        return self.dense("FLOAT32", self.source.shape).reshape(-1).view(np.uint8)

    def dense(self, type_name: str, shape: Shape) -> NDArray[Any]:
        if self._dense is None:
            self._dense = real_values(self.source)
            self._dense.flags.writeable = False
        return self._dense


def dequantize_lazily(node: Node) -> bool:
    """Make the result of a DEQUANTIZE of weights a constant, if that is what the node is."""
    if node.op != "DEQUANTIZE" or node.is_custom or len(node.present_inputs) != 1:
        return False
    source, result = node.input(0), node.output
    is_weights = len(source.shape) > 1 and integer_source(source) is source
    if not (is_weights and source.has_finite_scales and result.type == "FLOAT32"):
        return False
    result.packed = Dequantized(source)
    vars(result).pop("data", None)
    return True


def integer_source(tensor: Tensor) -> Tensor | None:
    """Return the constant of signed integers that a tensor is, or is dequantized from."""
    source = tensor.packed.source if isinstance(tensor.packed, Dequantized) else tensor
    return (
        source if source.is_constant and source.type in BITS and has_real_values(source) else None
    )


def has_real_values(tensor: Tensor) -> bool:
    """Tell whether it is quantized for the whole, along an axis, or in blocks along the last."""
    if not (blocks := tensor.blocks):
        return tensor.quantization is not None
    count, length = math.prod(tensor.shape), (*tensor.shape[-1:], 1)[0]
    parts = [part for part in (blocks.scales, blocks.zero_points) if part]
    return (
        not blocks.dimensions
        and len(tensor.shape) == 2
        and length % blocks.size == 0
        and all(p.type in DTYPES and math.prod(p.shape) * blocks.size == count for p in parts)
    )


@np.errstate(all="ignore")  # Weights may be NaN, and overflow, as in LiteRT.
def real_values(tensor: Tensor) -> NDArray[np.float32]:
    values, found = tensor.values.astype(np.float32), tensor.quantization
    if blocks := tensor.blocks:
        own = values.reshape(-1, blocks.size)
        own -= blocks.zero_points.values.reshape(-1, 1) if blocks.zero_points else 0
        own *= blocks.scales.values.reshape(-1, 1)
    elif found:
        shape = (-1,) + (1,) * (values.ndim - 1 - found.axis) if found.per_channel else ()
        values -= np.array(found.zero_points, np.float32).reshape(shape)
        values *= np.array(found.scales, np.float32).reshape(shape)
    return values


def stored_bytes(tensor: Tensor) -> NDArray[np.uint8]:
    """Return a constant as a file holds it, without a copy where that is how it lies."""
    if tensor.packed:
        return tensor.packed.stored
    stored = np.ascontiguousarray(tensor.values).reshape(-1).view(np.uint8)
    if (bits := BITS.get(tensor.type, 8)) == 8:
        return stored
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    fields = np.pad(stored & (1 << bits) - 1, (0, -stored.size % len(shifts)))
    return np.asarray(np.bitwise_or.reduce(fields.reshape(-1, len(shifts)) << shifts, 1), np.uint8)


def check_size(size: int, type_name: str, count: int) -> int:
    """Return the bytes that `count` values take. LiteRT too allows padding at the end."""
    expected = -(-count * BITS.get(type_name, 8 * DTYPES[type_name].itemsize) // 8)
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
    if (bits := BITS.get(type_name, 8)) < 8:
        fields = [values << left >> (8 - bits) for left in range(8 - bits, -1, -bits)]
        return np.stack(fields, axis=1).ravel()[:count]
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
