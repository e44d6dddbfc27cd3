"""The compiler's own data movement.

`q::Copy` takes (source, parameter (*source_start, *target_start, *extent)). The source and the
output are whole buffers of one rank and element size, in any layouts. It writes the box and no
other element, since other launches may be filling the rest.
"""

from collections.abc import Sequence

from qcompiler.ops.common import PARAMETER, require
from qcompiler.ops.movement.index_map import IndexMap
from qcompiler.ops.movement.moves import Move, bind_moves, touched_bytes, write_share
from qcompiler.qhpi import (
    Kernel,
    MemLoc,
    NativeCall,
    OpInfo,
    Resource,
    RuntimeHandle,
    Signature,
    Tensor,
    Work,
)


def _move(inputs: Sequence[Tensor]) -> Move:
    source, box = inputs[0], inputs[1].parameter
    rank = len(source.shape)
    require(len(box) == 3 * rank and min(box[-rank:], default=0) > 0, "a copy has no box")
    return Move(source, IndexMap.box(box[:rank], box[-rank:]), box[rank:-rank])


def copy(handle: RuntimeHandle, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    write_share(handle, outputs[0], [_move(inputs)])


def _bind(
    handle: RuntimeHandle, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
) -> NativeCall | None:
    return bind_moves(handle, outputs[0], [_move(inputs)])


def _cost(handle: RuntimeHandle, inputs: Sequence[Tensor]) -> Work:
    extent = inputs[1].parameter[-len(inputs[0].shape) :]
    touched = [(touched_bytes(t, extent), t.placement) for t in (inputs[0], handle.outputs[0])]
    return Work(
        hvx_copy_bytes=sum(size for size, _ in touched) / 2,
        ddr_bytes=sum(size for size, placement in touched if placement == MemLoc.DDR_ONLY),
    )


_KERNEL = Kernel(
    copy,
    [Signature(), PARAMETER],
    [Signature()],
    Resource.HVX,
    multithreaded=True,
    cost=_cost,
    precompute=_bind,
)

OPS = [OpInfo("Copy", [_KERNEL], inputs="x, box")]
