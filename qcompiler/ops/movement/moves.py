"""Index maps between tensors of any layouts, run by `native/move.c` or by NumPy."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from qcompiler.ops.common import PARAMETER, in_tcm
from qcompiler.ops.movement.index_map import IndexMap
from qcompiler.ops.movement.move_plan import Addressing, check_move, plans
from qcompiler.ops.native import native_call
from qcompiler.qhpi import (
    Array,
    ElementType,
    Kernel,
    Layout,
    NativeCall,
    Resource,
    RuntimeHandle,
    Shape,
    Tensor,
    Work,
    chunked_layout,
)

BLOCKED_LAYOUTS = {
    ElementType.QUINT8: (Layout.CROUTON_8, Layout.WIDE_CROUTON_8),
    ElementType.QINT16: (Layout.CROUTON_16,),
    ElementType.FLOAT16: (Layout.CROUTON_16,),
}
"""The layouts, beyond flat, that activations of each type are kept in."""


class Move(NamedTuple):
    """Writes the result of `index_map` on `source` to the target, from `start`."""

    source: Tensor
    index_map: IndexMap
    start: Shape


def bind_moves(handle: RuntimeHandle, target: Tensor, moves: Iterable[Move]) -> NativeCall | None:
    """Return the call that makes `moves`, which must write different elements."""
    if handle.instruction_set == "numpy":
        return None
    written, blocks = _addressed(target)
    fields: list[int | Array] = []
    for source, index_map, start in moves:
        read, source_blocks = _addressed(source)
        for plan in plans(read, written, index_map, start):
            fields += (source_blocks, *plan)
    return native_call(handle, "move", "move", blocks, target.type.size, len(fields) // 4, *fields)


def write_share(handle: RuntimeHandle, target: Tensor, moves: Iterable[Move]) -> None:
    """Make this slice's share of `moves` with NumPy."""
    for source, index_map, start in moves:
        check_move(Addressing.of(source), Addressing.of(target), index_map, start)
        shape = index_map.shape
        dim = shape.index(max(shape))
        if share := handle.share(shape[dim]):
            offset = tuple(share.start * (d == dim) for d in range(len(shape)))
            part = index_map.crop(offset, (*shape[:dim], len(share), *shape[dim + 1 :]))
            target.write(part.apply(source.read_bits()), tuple(np.add(start, offset).tolist()))


def kernels_in_each_layout(
    name: str, moves: Callable[[Tensor, Sequence[Tensor]], list[Move]], parameters: int
) -> list[Kernel]:
    """Return the kernels of an op that fills its output with `moves` and keeps the layout."""

    def run(handle: RuntimeHandle, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        write_share(handle, outputs[0], moves(outputs[0], inputs))

    def bind(
        handle: RuntimeHandle, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> NativeCall | None:
        return bind_moves(handle, outputs[0], moves(outputs[0], inputs))

    def cost(handle: RuntimeHandle, _: Sequence[Tensor]) -> Work:
        return Work(hvx_copy_bytes=handle.outputs[0].nbytes)

    blocked = [(element, layout) for element, some in BLOCKED_LAYOUTS.items() for layout in some]
    return [
        Kernel(
            run,
            [in_tcm(element, layout, layout != Layout.FLAT_6), *[PARAMETER] * parameters],
            [in_tcm(element, layout)],
            Resource.HVX,
            name=name,
            multithreaded=True,
            cost=cost,
            precompute=bind,
        )
        for element, layout in [(ElementType.ANY, Layout.FLAT_6), *blocked]
    ]


def touched_bytes(tensor: Tensor, extent: Shape) -> int:
    """Return the bytes of a box, rounded up to whole blocks as vector code moves them."""
    if not tensor.is_flat:
        extent = chunked_layout(tensor.layout).padded_shape(extent)
    return math.prod(extent) * tensor.type.size


def _addressed(tensor: Tensor) -> tuple[Addressing, Array]:
    """Return how a tensor's elements are found, and from which blocks' addresses."""
    addressing = Addressing.of(tensor)
    if not tensor.is_indirect:
        return addressing, np.array([tensor.address], np.int64)
    layout = chunked_layout(tensor.layout)
    blocks = tensor.block_addresses.transpose(layout.table_order).ravel()
    # Blocks of a single row would each be a patch, unless they are seen to follow each other.
    is_thin = layout.chunk[layout.table_order[-1]] == 1 and not any(tensor.padding)
    if is_thin and np.all(np.diff(blocks) == layout.block_size * tensor.type.size):
        return addressing._replace(indirect=False), blocks[:1]
    return addressing, blocks
