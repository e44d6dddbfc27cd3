"""Tensors as rows of pixels, whatever their layout: the Python side of `native/pixels.h`."""

import math
from collections.abc import Callable, Sequence
from functools import cache, wraps

import numpy as np

from qcompiler.ops.common import require
from qcompiler.qhpi import (
    AnyLayout,
    Array,
    ChunkedLayout,
    CostFunction,
    ElementType,
    Kernel,
    KernelFunction,
    Layout,
    MemLoc,
    Op,
    PrecomputeFunction,
    Predicate,
    Resource,
    RuntimeHandle,
    Signature,
    Storage,
    Tensor,
    Work,
)

LANES = 32
"""The channels of a block, which the C kernels work on at once."""
BLOCK_BYTES = 2048

BLOCKED = {
    ElementType.QUINT8: (Layout.CROUTON_8, Layout.WIDE_CROUTON_8),
    ElementType.QINT16: (Layout.CROUTON_16,),
    ElementType.FLOAT16: (Layout.CROUTON_16,),
    ElementType.FLOAT32: (),
}
"""The types of pictures, each with the layouts, besides flat, that `image` describes."""

# For each: the bits of a block's rows and of its columns, then the bytes of a row and of a pixel.
_BLOCKS: dict[AnyLayout, tuple[int, ...]] = {
    Layout.CROUTON_8: (3, 3, 256, 32),
    Layout.WIDE_CROUTON_8: (0, 6, 0, 32),
    Layout.CROUTON_16: (3, 2, 256, 64),
}
_ALL_BITS = 62

Definition = Callable[[Tensor, Sequence[Tensor]], Array]


def image(tensor: Tensor) -> tuple[int | Array, ...]:
    """Return the fields of a `struct image`. Dimensions before the last three count as batches."""
    require(len(tensor.shape) >= 4 and min(tensor.shape) > 0, "a tensor is empty or of low rank")
    *leading, height, width, channels = tensor.shape
    batches, size = math.prod(leading), tensor.type.size
    sizes = (int(tensor.type), batches, height, width, channels)
    if tensor.is_flat:
        pixel = channels * size
        table = np.arange(tensor.address, tensor.address + pixel, LANES * size)
        if batches > 1:
            table = table + np.arange(batches)[:, None] * (height * width * pixel)
        return table, *sizes, 1, 0, 0, 1, 1, _ALL_BITS, _ALL_BITS, width * pixel, pixel
    layout = tensor.layout
    require(layout in BLOCKED.get(tensor.type, ()), "a layout does not suit its element type")
    table, (first, top, left, shallow) = tensor.block_addresses, tensor.padding
    require(first == shallow == 0 <= min(top, left), "batches or channels begin inside a block")
    return table, *sizes, 0, top, left, *table.shape[1:3], *_BLOCKS[layout]


def result_image(tensor: Tensor) -> tuple[int | Array, ...]:
    """Like `image`, for a tensor that is written: neighbouring pixels are stored in pairs."""
    require(not any(tensor.padding), "a result begins inside a block")
    return image(tensor)


def twin(definition: Definition) -> KernelFunction:
    """Make a kernel of `definition(result, inputs)`. NumPy does it all in the first slice."""

    @wraps(definition)
    def kernel(handle: RuntimeHandle, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        if handle.slice_number == 0:
            with np.errstate(all="ignore"):
                outputs[0].write(definition(outputs[0], inputs))

    return kernel


def vector_kernel(
    definition: Definition,
    inputs: Sequence[Signature],
    output: Signature,
    cost: CostFunction,
    bind: PrecomputeFunction | None = None,
    predicate: Predicate | None = None,
) -> Kernel:
    """Make a kernel for all the HVX threads."""
    return Kernel(
        twin(definition),
        inputs,
        [output],
        Resource.HVX,
        multithreaded=True,
        cost=cost,
        precompute=bind,
        predicate=predicate,
    )


def room(op: Op) -> float:
    """Return the bytes that an op's smallest tile may read, leaving some for what it writes."""
    return 0.75 * (op.option_int("tcm_size_for_tiling") or math.inf)


def pixel_block(element: ElementType) -> tuple[int, int]:
    """Return the rows and columns of a picture's block, which has BLOCK_BYTES."""
    return 8, 8 // element.size


def bytes_spanned(element: ElementType, lengths: Sequence[int]) -> int:
    """Return the bytes of the most blocks that (rows, columns) of one group can touch."""
    sides = zip(lengths, pixel_block(element), strict=True)
    return BLOCK_BYTES * math.prod((length + 2 * side - 2) // side for length, side in sides)


def widened(tensor: Tensor) -> Array:
    """Return floats as float32, and stored integers as int64."""
    return tensor.read_real() if tensor.type.is_float else tensor.read().astype(np.int64)


def bounds(clamp: Tensor) -> tuple[float, float]:
    """Return a clamp as two doubles, which hold every stored value that C kernels compute."""
    values = clamp.read().ravel().tolist()
    require(len(values) == 2, "a clamp has two bounds")
    return float(values[0]), float(values[1])


@cache
def packed_weights(element: ElementType) -> Signature:
    """For each 32 channels, then each tap and word of the depth: that word of every channel."""
    word = [] if element.is_float else [(2, 4 // element.size)]
    layout = ChunkedLayout(4, [(3, 0), (0, 0), (1, 0), (2, 0), (3, LANES), *word])
    either_sign = ElementType.ANY if element.size == 1 else element
    return Signature(either_sign, layout, Storage.DIRECT, MemLoc.TCM_ONLY)


def matrix_products(like: Tensor, count: float) -> Work:
    """Return `count` multiply-accumulates of such activations on the matrix unit."""
    if like.type.is_float:
        return Work(hmx_fp16_macs=count)
    return Work(hmx_int16_macs=count) if like.type.size == 2 else Work(hmx_int8_macs=count)


def matrix_traffic(inputs: Sequence[Tensor], written: float) -> Work:
    """Return the matrix unit's reads of (activations, weights, ...) and its writes of results."""
    read = sum(tensor.definition.nbytes for tensor in inputs[:2])
    return Work(hmx_input_bytes=read, hmx_output_bytes=written)


def pixel_runs(tensor: Tensor) -> int:
    """Return the short runs that it takes to handle a tensor pixel by pixel.

    Flat pixels of a block's depth or more, or of one channel, fill whole vectors instead.
    """
    *pixels, depth = tensor.shape
    each = 1 < depth < LANES if tensor.is_flat else -(-depth // LANES)
    return math.prod(pixels) * each * tensor.type.size


def padded_size(tensor: Tensor) -> int:
    """Return the elements that vector code passes over."""
    return math.prod(tensor.padded_shape)
