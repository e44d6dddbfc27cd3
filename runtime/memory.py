"""A program's real memories, and the tensors that kernels see in them."""

import math
import threading
import weakref
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from qcompiler.errors import BlobError, ExecutionError
from qcompiler.forks import after_fork
from qcompiler.qhpi import Array, Layout, MemLoc, Shape, Tensor, chunked_layout
from qcompiler.qhpi.layouts import is_flat, stored_bytes
from qcompiler.qhpi.tensor import block_offsets
from qcompiler.runtime.program import Format, Memory, Program, View

_HOST_PAGE_BYTES = 4096
_MOST_ROUNDED_BYTES = 1 << 30


def allocate(size: int) -> Array:
    """Return zeroed bytes that start on a page of the host, with a spare page after them."""
    try:
        whole = np.zeros(size + 2 * _HOST_PAGE_BYTES, np.uint8)
    except MemoryError as error:
        raise ExecutionError(f"this host cannot spare {size} bytes of memory") from error
    start = -address_of(whole) % _HOST_PAGE_BYTES
    return whole[start : start + size]


def address_of(array: Array) -> int:
    return array.ctypes.data


def high_water_marks(program: Program) -> dict[Memory, int]:
    """Return where the last buffer ends in each memory that can be written."""
    ends = dict.fromkeys(Memory, 0)
    for buffer in program.buffers:
        if (end := buffer.offset + buffer.size) > ends[buffer.memory]:
            ends[buffer.memory] = end
    del ends[Memory.CONSTANT]
    return ends


class Workspace:
    """The TCM and DDR of programs that take turns. None keeps anything there between its runs."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        """Held during a run, of one program or of several."""
        self.generation = 0
        """A program that was bound in an earlier one must be bound again."""
        self._areas = weakref.WeakValueDictionary[Memory, Array]()
        after_fork(self._recover)

    def area(self, memory: Memory, size: int) -> Array:
        """Return at least `size` bytes. Programs that are bound to a smaller area keep that one."""
        area = self._areas.get(memory)
        if area is None or area.size < size:
            # Untouched pages cost nothing, and doubling bounds what the outgrown areas add up to.
            is_rounded = area is not None and size < _MOST_ROUNDED_BYTES
            area = self._areas[memory] = allocate(2 * size if is_rounded else size)
        return area

    def abandon(self) -> None:
        """Leave the memory to threads that could not be stopped."""
        self._areas.clear()
        self.generation += 1

    def _recover(self) -> None:
        """The run that a fork cut off has lost its threads."""
        if self.lock.acquire(blocking=False):
            self.lock.release()
        else:
            self.lock = threading.RLock()
            self.abandon()


class BufferGeometry:
    """What follows from a format, worked out once for all the buffers and views that have it."""

    def __init__(self, stored: Format) -> None:
        self.definition = stored.definition
        self.shape = stored.shape
        self.layout = stored.any_layout
        self.is_flat = is_flat(self.layout)
        self.item_size = stored.type.size
        self.nbytes = stored_bytes(self.definition, self.layout)

    @cached_property
    def strides(self) -> Shape:
        """The bytes between neighbours in each dimension of a flat tensor."""
        shape = self.shape
        return tuple(math.prod(shape[dim + 1 :]) * self.item_size for dim in range(len(shape)))

    @cached_property
    def block_offsets(self) -> Array:
        return block_offsets(self.layout, self.definition)

    def offset(self, index: Shape) -> int:
        """Return the byte at which an element lies."""
        if not any(index):
            return 0
        if self.is_flat:
            return sum(at * stride for at, stride in zip(index, self.strides, strict=True))
        return chunked_layout(self.layout).offset(index, self.shape) * self.item_size


class _Store(NamedTuple):
    """A memory, a constant, or the bytes that an input shares with an output."""

    array: Array
    read_only: Array
    base: int
    placement: MemLoc


def _store(array: Array, memory: Memory) -> _Store:
    read_only = array.view()
    read_only.flags.writeable = False
    placement = MemLoc.TCM_ONLY if memory == Memory.TCM else MemLoc.DDR_ONLY
    return _Store(array, read_only, address_of(array), placement)


class Arenas:
    """TCM and the areas of DDR, as byte arrays. The program must have passed `check_program`."""

    def __init__(
        self,
        program: Program,
        constants: Sequence[Array],
        workspace: Workspace,
        apart: Mapping[int, Array],
    ) -> None:
        """`apart` has the bytes of the buffers that lie outside their areas."""
        self.apart = apart
        self._apart_stores = {
            at: _store(own, program.buffers[at].memory) for at, own in apart.items()
        }
        sizes = high_water_marks(program) | {Memory.TCM: program.machine.tcm_bytes}
        self._shared = {memory: workspace.area(memory, size) for memory, size in sizes.items()}
        self.areas = {memory: self._shared[memory][:size] for memory, size in sizes.items()}
        self.geometries = [BufferGeometry(stored) for stored in program.formats]
        self._buffers = program.buffers
        self._constants = constants
        self._stores = {memory: _store(area, memory) for memory, area in self.areas.items()}
        self._constant_stores: dict[int, _Store] = {}
        self._tensors: dict[tuple[View, bool], Tensor] = {}
        self._block_maps: dict[object, tuple[Shape, Array, Array]] = {}

    def geometry(self, buffer: int) -> BufferGeometry:
        return self.geometries[self._buffers[buffer].format]

    def is_constant(self, buffer: int) -> bool:
        return self._buffers[buffer].memory == Memory.CONSTANT

    def address(self, buffer: int) -> int:
        """Return where a buffer lies on the host."""
        store, offset = self._place(buffer)
        return store.base + offset

    def bytes_of(self, buffer: int) -> Array:
        """Return the bytes that hold a buffer's elements, its layout's padding included."""
        store, offset = self._place(buffer)
        return store.array[offset : offset + self.geometry(buffer).nbytes]

    def output(self, buffer: int, indirect: bool) -> Tensor:
        """Return a whole buffer as a tensor that can be written."""
        geometry, (store, offset) = self.geometry(buffer), self._place(buffer)
        return Tensor(
            geometry.definition,
            geometry.layout,
            placement=store.placement,
            indirect=indirect,
            memory=store.array,
            base=store.base,
            offset=0 if indirect else offset,
            block_offsets=geometry.block_offsets + offset if indirect else None,
        )

    def input(self, view: View, indirect: bool) -> Tensor:
        """Return a view as a read-only tensor."""
        key = (view, indirect)
        if (tensor := self._tensors.get(key)) is None:
            tensor = self._tensors[key] = self._input(view, indirect)
        return tensor

    def _input(self, view: View, indirect: bool) -> Tensor:
        geometry = self.geometries[view.format]
        if not geometry.nbytes:
            return self._empty(geometry, indirect)
        store, offset = self._place(view.pieces[0].buffer)
        padding, table = self._block_table(view, offset) if indirect else (None, None)
        return Tensor(
            geometry.definition,
            geometry.layout,
            placement=store.placement,
            indirect=indirect,
            padding=padding,
            memory=store.read_only,
            base=store.base,
            offset=0 if indirect else offset + self._start_of_run(view),
            block_offsets=table,
        )

    def _empty(self, geometry: BufferGeometry, indirect: bool) -> Tensor:
        if geometry.layout == Layout.SHAPE_ONLY:
            return Tensor(geometry.definition, geometry.layout)
        return Tensor(
            geometry.definition,
            geometry.layout,
            indirect=indirect,
            memory=self._stores[Memory.TCM].read_only,
            block_offsets=geometry.block_offsets if indirect else None,
        )

    def _place(self, index: int) -> tuple[_Store, int]:
        if store := self._apart_stores.get(index):
            return store, 0
        buffer = self._buffers[index]
        if store := self._stores.get(buffer.memory):
            return store, buffer.offset
        if (store := self._constant_stores.get(buffer.offset)) is None:
            constant = self._constants[buffer.offset].ravel().view(np.uint8)
            store = self._constant_stores[buffer.offset] = _store(constant, buffer.memory)
        return store, 0

    def _is_whole(self, view: View) -> bool:
        piece = view.pieces[0]
        same = self._buffers[piece.buffer].format == view.format
        return same and len(view.pieces) == 1 and not any(piece.origin)

    def _start_of_run(self, view: View) -> int:
        if self._is_whole(view):
            return 0
        piece = view.pieces[0]
        whole, part = self.geometry(piece.buffer), self.geometries[view.format]
        start = tuple([-at for at in piece.origin])
        if len(view.pieces) == 1 and all(
            0 <= a < n for a, n in zip(start, whole.shape, strict=True)
        ):
            offset = whole.offset(start)
            if offset + part.nbytes <= whole.nbytes and not offset % part.item_size:
                return offset
        raise BlobError(f"its view of shape {part.shape} is not one run of buffer {piece.buffer}")

    def _block_table(self, view: View, first_offset: int) -> tuple[Shape | None, Array]:
        """Return a view's leading padding, and the offset of each of its blocks."""
        if self._is_whole(view):
            return None, self.geometries[view.format].block_offsets + first_offset
        buffers = self._buffers
        key = (view.format, *[(buffers[p.buffer].format, p.origin) for p in view.pieces])
        if (block_map := self._block_maps.get(key)) is None:
            block_map = self._block_maps[key] = self._block_map(view)
        padding, owners, offsets = block_map
        if len(view.pieces) == 1:
            return padding, offsets + first_offset
        starts = np.array([buffers[piece.buffer].offset for piece in view.pieces])
        return padding, offsets + starts.take(owners)

    def _block_map(self, view: View) -> tuple[Shape, Array, Array]:
        """Return a view's padding, and for each block its piece and its offset in that piece."""
        geometry = self.geometries[view.format]
        layout = chunked_layout(geometry.layout)
        for piece in view.pieces:
            under = self.geometry(piece.buffer)
            if (under.layout, under.item_size) != (geometry.layout, geometry.item_size):
                raise BlobError(f"buffer {piece.buffer} has other blocks than the view of it")
        first = view.pieces[0].origin
        padding = tuple([-at % chunk for at, chunk in zip(first, layout.chunk, strict=True)])
        grid = layout.grid(geometry.shape, padding)
        owners, offsets = np.full(grid, -1, np.intp), np.zeros(grid, np.int64)
        for position, piece in enumerate(view.pieces):
            blocks = self.geometry(piece.buffer).block_offsets
            here, there = [], []
            for dim, chunk in enumerate(layout.chunk):
                corner, off_lattice = divmod(piece.origin[dim] + padding[dim], chunk)
                low, high = max(corner, 0), min(corner + blocks.shape[dim], grid[dim])
                if off_lattice or low > high:
                    raise BlobError(f"buffer {piece.buffer} does not line up with the view of it")
                here.append(slice(low, high))
                there.append(slice(low - corner, high - corner))
            owners[tuple(here)] = position
            offsets[tuple(here)] = blocks[tuple(there)]
        if owners.min() < 0:
            raise BlobError(f"its buffers do not cover its view of shape {geometry.shape}")
        return padding, owners, offsets
