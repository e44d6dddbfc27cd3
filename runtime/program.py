"""A scheduled program: what the compiler emits for one partition, and a blob stores.

Records refer to each other by position in the program's lists. They form no cycles, so the
garbage collector is spared them.
"""

from enum import IntEnum
from functools import lru_cache
from typing import Annotated

from msgspec import Meta, Struct

from qcompiler.qhpi import (
    AnyLayout,
    ChunkedLayout,
    ElementType,
    Layout,
    Machine,
    OutputDef,
    QuantParameters,
    Work,
)
from qcompiler.targets.figures import TCM_PAGE_BYTES as TCM_PAGE_BYTES

Count = Annotated[int, Meta(ge=0, lt=1 << 40)]
Offset = Annotated[int, Meta(gt=-(1 << 40), lt=1 << 40)]
Cycles = Annotated[float, Meta(ge=0, le=1e18)]

DDR_ALIGNMENT = 128
"""Buffers in DDR start on a multiple of this, and those in TCM on a page."""


class Memory(IntEnum):
    """TCM, or one of the four areas of DDR. Offsets count from the start of each."""

    TCM = 0
    CONSTANT = 1
    INPUT = 2
    OUTPUT = 3
    SCRATCH = 4


class Unit(IntEnum):
    """What a task occupies. ALL is every thread of MAIN, HVX and HMX."""

    MAIN = 0
    HVX = 1
    HMX = 2
    DMA = 3
    ALL = 4


class Purpose(IntEnum):
    """Why a task is in the schedule."""

    COMPUTE = 0
    LAYOUT = 1
    """The compiler's own copy, into another layout or out of several tiles."""
    LOAD = 2
    """The first read of a constant, or a read of part of an input."""
    STORE = 3
    """A write of part of an output."""
    SPILL = 4
    """Any other transfer to DDR."""
    FILL = 5
    """A read of what was spilled."""
    RELOAD = 6
    """Another read of a constant that was dropped from TCM."""


class Format(Struct, frozen=True, array_like=True, gc=False):
    """The type, shape and layout of a buffer or of a view."""

    type: ElementType
    shape: tuple[Count, ...]
    zero_offset: Offset
    stepsize: float
    layout: Layout | tuple[tuple[Count, Count], ...]
    """A standard layout, or the pairs of a package's own."""

    @classmethod
    def of(cls, definition: OutputDef, layout: AnyLayout) -> "Format":
        stored = layout if isinstance(layout, Layout) else tuple(map(tuple, layout.dim_info))
        return cls(definition.type, definition.shape, *definition.quant, stored)  # type: ignore[arg-type]

    @property
    def definition(self) -> OutputDef:
        return OutputDef(self.type, self.shape, QuantParameters(self.zero_offset, self.stepsize))

    @property
    def any_layout(self) -> AnyLayout:
        if isinstance(self.layout, Layout):
            return self.layout
        return _chunked_layout(len(self.shape), self.layout)


_chunked_layout = lru_cache(maxsize=256)(ChunkedLayout)


class Region(Struct, frozen=True, array_like=True, gc=False):
    """Where a buffer's first element lies in a source tensor (its rank filled out to 4)."""

    tensor: Count
    start: tuple[Offset, ...]
    part: tuple[tuple[Count, ...], tuple[Count, ...]] | None = None
    """The start and the extent of the buffer's box that belongs to the tensor, if not all does."""


class Buffer(Struct, frozen=True, array_like=True, gc=False):
    """One live range of a tile, at one address. A tile that is spilled and filled has three."""

    memory: Memory
    offset: Count
    """For a CONSTANT, its position in the blob's list of constants instead."""
    size: Count
    format: Count
    regions: tuple[Region, ...] = ()


class Piece(Struct, frozen=True, array_like=True, gc=False):
    """A buffer under a view, and where its first element lies in the view's coordinates."""

    buffer: Count
    origin: tuple[Offset, ...]


class View(Struct, frozen=True, array_like=True, gc=False):
    """A kernel's input: a box of one or more buffers of its own layout, all in one memory.

    The pieces cover the box and do not overlap. A direct view is a contiguous run of one buffer.
    The pieces of an indirect view lie on one lattice of blocks, so its leading padding is
    `-origin % chunk` for any of them. A SHAPE_ONLY view has no pieces.
    """

    format: Count
    pieces: tuple[Piece, ...]


class Task(Struct, frozen=True, array_like=True, gc=False):
    """What launches and transfers have in common."""

    purpose: Purpose
    unit: Unit
    cycles: Cycles
    """The price of its `work` on the program's machine: its time on each thread that it holds."""
    waits: tuple[Count, ...]
    """Earlier tasks that must end first: the writers of every buffer that it reads, and the
    writers and readers of the last buffers that lay where it writes. None is left out for being
    implied by another."""
    nodes: tuple[Count, ...]
    """The source nodes that it works for, the primary one first."""


class Launch(Task, frozen=True, tag="launch"):
    """A kernel's calls, one for each slice.

    It writes its outputs whole, except that several LAYOUT launches may each write a part of one
    buffer. A source-destructive kernel's output 0 may lie exactly on its input 0.
    """

    op: str
    kernel: str
    slices: Count
    outputs: tuple[Count, ...]
    """Buffers."""
    inputs: tuple[View, ...]
    synchronized: bool = False
    """Whether the slices share a sync block, and so must start together."""
    work: Work = Work()


class Transfer(Task, frozen=True, tag="transfer"):
    """A DMA copy: of all of a buffer's bytes if `extent` is empty, else of a box of flat ones."""

    source: Count
    target: Count
    source_start: tuple[Count, ...] = ()
    target_start: tuple[Count, ...] = ()
    extent: tuple[Count, ...] = ()
    work: Work = Work()


PACKAGE_STAGE = "package"
"""The stage of a note whose text is the op of a package that took the node."""
DECLINED_STAGE = "declined"
"""The stage of a note that says why a package did not take a node that it claims."""
WIDENED_STAGE = "widened"
"""The stage of a note that says why a node's weights take more bits than in the file."""


class Note(Struct, frozen=True, array_like=True, gc=False):
    """Something that a pass decided about a source node."""

    node: Count
    stage: str
    text: str


class Program(Struct, frozen=True):
    """One partition, placed and scheduled."""

    machine: Machine
    formats: list[Format]
    buffers: list[Buffer]
    tasks: list[Launch | Transfer]
    """Every wait points to an earlier task, so this is a legal order to run them in."""
    issue_order: list[Count]
    """The tasks as the units take them: each unit's queue is its own tasks, in this order."""
    inputs: list[Count]
    """The flat INPUT buffers, which hold the source tensors' own bytes."""
    outputs: list[Count]
    notes: list[Note]
