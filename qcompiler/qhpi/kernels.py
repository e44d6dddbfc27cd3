"""Kernels: what they accept, and how the runtime calls them."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from qcompiler.qhpi.graph import Op
from qcompiler.qhpi.layouts import (
    FLAT_RANKS,
    AnyLayout,
    ChunkedLayout,
    Layout,
    chunked_layout,
    flat_layout,
    is_flat,
    layout_name,
)
from qcompiler.qhpi.machine import Machine
from qcompiler.qhpi.tensor import Tensor
from qcompiler.qhpi.types import Array, ElementType, MemLoc, OutputDef, Resource, Storage
from qcompiler.qhpi.work import Work


class Signature(NamedTuple):
    """What a kernel accepts in one position. The compiler inserts whatever copy that takes.

    DDR_OR_TCM leaves constants, and tensors too large for TCM, in DDR.
    """

    element_type: ElementType = ElementType.ANY
    layout: AnyLayout = Layout.ANY
    storage: Storage = Storage.DIRECT_OR_INDIRECT
    mem_placement: MemLoc = MemLoc.DDR_OR_TCM
    allow_padding: bool = False
    """Whether an indirect input may begin inside a block, in any dimension but the last.

    A windowed kernel that honours `Tensor.padding` reads its halo in place, with no copy.
    """

    def mismatch(self, definition: OutputDef) -> str | None:
        """Say why no copy could make a tensor acceptable, or return None if one could."""
        if (definition.type == ElementType.UNKNOWN) != (self.layout == Layout.SHAPE_ONLY):
            if self.layout != Layout.ANY:
                return f"does not suit the layout {layout_name(self.layout)}"
        elif self.element_type not in (ElementType.ANY, definition.type):
            return f"is {definition.type.name}, not {self.element_type.name}"
        rank = len(definition.shape)
        if self.layout in (Layout.ANY, Layout.SHAPE_ONLY):
            needs_blocks = self.storage == Storage.INDIRECT and definition.type.size
            return f"has rank {rank}, and blocks need 4" if needs_blocks and rank != 4 else None
        if self.layout == Layout.SINGULAR:
            fits = definition.size == 1
        elif isinstance(self.layout, Layout) and self.layout in FLAT_RANKS:
            fits = rank <= FLAT_RANKS[self.layout]
        else:
            fits = rank == chunked_layout(self.layout).rank
        if fits:
            return None
        return f"has the shape {definition.shape}, which {layout_name(self.layout)} cannot hold"

    def layout_for(self, definition: OutputDef) -> AnyLayout:
        """Return the layout that a tensor is given when it is made for this position."""
        if definition.type == ElementType.UNKNOWN:
            return Layout.SHAPE_ONLY
        if self.layout == Layout.ANY and self.storage == Storage.INDIRECT:
            return _CROUTONS.get(definition.type.size, Layout.DEPTH_32)
        if self.layout == Layout.ANY or is_flat(self.layout):
            return flat_layout(len(definition.shape))
        return self.layout

    def is_indirect(self, layout: AnyLayout) -> bool:
        """Tell whether a tensor in `layout` reaches the kernel behind a block table."""
        if self.storage == Storage.DIRECT or is_flat(layout) or layout == Layout.SHAPE_ONLY:
            return False
        return chunked_layout(layout).is_blocked


_RESOURCES = tuple(Resource)
_CROUTONS = {1: Layout.CROUTON_8, 2: Layout.CROUTON_16, 4: Layout.CROUTON_32}


@dataclass(frozen=True, slots=True)
class NativeCall:
    """A C function bound to its arguments, which the runtime calls without Python.

        uint32_t function(const void *arguments, uint32_t part, uint32_t parts);

    It does share `part` of `parts` of the work and returns 0 for success.
    """

    function: int
    """The function's address."""
    arguments: bytes
    """The argument block, which the runtime keeps at an address aligned to 8 bytes."""
    keep_alive: object = None
    """Whatever the block points at, such as tables of addresses."""
    divisible: bool = True
    """Whether any number of `parts` will do, so that host threads can share the call.

    If not, the parts are the kernel's slices.
    """
    then: "NativeCall | None" = None
    """A call to make once every part of this one has returned."""

    def sequence(self) -> list["NativeCall"]:
        """Return this call and those that follow it."""
        return [self, *self.then.sequence()] if self.then else [self]


@dataclass(slots=True)
class RuntimeHandle:
    """The context of one call to a kernel, a precomputation or a cost function."""

    machine: Machine
    outputs: Sequence[Tensor] = ()
    """The op's results, for a cost function."""
    num_slices: int = 1
    slice_number: int = 0
    sync_block: Array | None = None
    """Bytes that the slices share, zeroed before each launch."""
    thread_resources: int = 0
    """0 on the main thread, else Resource.HVX or Resource.HMX."""
    srm_context: int = 0
    """Names the running graph's hold on the NPU; 0 outside a run."""
    precomputed_data: Array | None = None
    """`precomputed_data_size` zeroed bytes, for a precomputation to fill."""
    instruction_set: str = "numpy"
    """What native calls may use: amx, avx512vnni, avx512, avxvnni, avx2, portable, or numpy."""
    next_load: tuple[int, int] = (0, 0)
    """For a precomputation: the address and size of the next large load's source, if any.

    The host makes transfers between kernels, so a native call that prefetches it hides its time.
    """

    def share(self, count: int) -> range:
        """Return this slice's part of `range(count)`."""
        part, parts = self.slice_number, self.num_slices
        return range(count * part // parts, count * (part + 1) // parts)


KernelFunction = Callable[[RuntimeHandle, Sequence[Tensor], Sequence[Tensor]], int | None]
PrecomputeFunction = Callable[[RuntimeHandle, Sequence[Tensor], Sequence[Tensor]], Any]
PrecomputedFunction = Callable[[RuntimeHandle, Any], int | None]
CostFunction = Callable[[RuntimeHandle, Sequence[Tensor]], Work | float]
Predicate = Callable[[Op, Sequence[Tensor]], bool]


@dataclass(frozen=True, eq=False)
class Kernel:
    """One implementation of an op. Of those that accept the same layouts, the first match runs."""

    function: KernelFunction | None
    """Called as `function(handle, outputs, inputs)`, once for each slice."""
    inputs: Sequence[Signature]
    outputs: Sequence[Signature]
    resources: Resource = Resource.MAIN
    _: KW_ONLY
    name: str = field(default="")
    """The function's name by default. A blob finds its kernels by name and signatures."""
    multithreaded: bool = False
    """Self-slicing: one call for each HVX thread, with `handle.slice_number`."""
    source_destructive: bool = False
    """Output 0 may be given the memory of input 0."""
    variable_inputs: bool = False
    """Further inputs are accepted, under the last signature."""
    variable_outputs: bool = False
    cost: CostFunction | None = None
    """`cost(handle, inputs)`: the `Work` of all slices together or, as in QHPI, their cycles."""
    predicate: Predicate | None = None
    sync_block_size: int = 0
    precompute: PrecomputeFunction | None = None
    """Called once, as `precompute(handle, outputs, inputs)`, when addresses are bound.

    It may return a `NativeCall`, which then runs in place of `function`; or else any data, for
    `function_with_precomputed_data`, which gets `handle.precomputed_data` if it returns None.
    An integer is a status, and any but 0 is an error.
    Of the inputs, only constants in DDR hold their values yet.
    """
    precomputed_data_size: int = 0
    function_with_precomputed_data: PrecomputedFunction | None = None

    def __post_init__(self) -> None:
        if type(self.resources) is int and self.resources in _RESOURCES:
            object.__setattr__(self, "resources", Resource(self.resources))
        entry = self.function or self.function_with_precomputed_data or self.precompute
        object.__setattr__(self, "name", self.name or getattr(entry, "__name__", "kernel"))

    def input_signatures(self, count: int) -> Sequence[Signature]:
        """Return a signature for each of `count` inputs."""
        return _extended(self.inputs, count)

    def output_signatures(self, count: int) -> Sequence[Signature]:
        return _extended(self.outputs, count)

    def mismatch(self, outputs: Sequence[OutputDef], inputs: Sequence[OutputDef]) -> str | None:
        """Say why the signatures refuse these operands, or return None if they do not."""
        for role, signatures, variable, given in (
            ("input", self.inputs, self.variable_inputs, inputs),
            ("output", self.outputs, self.variable_outputs, outputs),
        ):
            if len(given) < len(signatures) or (len(given) > len(signatures) and not variable):
                least = "at least " if variable else ""
                return f"it takes {least}{len(signatures)} {role}s, not {len(given)}"
            for position, signature in enumerate(_extended(signatures, len(given))):
                if problem := signature.mismatch(given[position]):
                    return f"{role} {position} {problem}"
        return None

    def accepts(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> bool:
        """Tell whether these tensors suit the signatures as they are, with no copy."""
        if self.mismatch([t.definition for t in outputs], [t.definition for t in inputs]):
            return False
        signatures = (*self.output_signatures(len(outputs)), *self.input_signatures(len(inputs)))
        return all(
            wanted.layout in (Layout.ANY, tensor.layout)
            or wanted.layout_for(tensor.definition) == tensor.layout
            for wanted, tensor in zip(signatures, (*outputs, *inputs), strict=True)
        )

    def slices(self, machine: Machine) -> int:
        """Return how many calls share a launch's work. EXCLUSIVE has the main thread's besides."""
        return machine.hvx_threads if self.multithreaded and self.resources & Resource.HVX else 1

    def problems(self) -> list[str]:
        """List what keeps this kernel from being registered."""
        signatures = (*self.inputs, *self.outputs)
        if not all(isinstance(signature, Signature) for signature in signatures):
            return ["its inputs and outputs must be lists of Signature"]
        precomputed = self.function_with_precomputed_data
        faults = {
            "its resources must be one of MAIN, HVX, HMX and EXCLUSIVE": (
                self.resources not in _RESOURCES
            ),
            "HMX is one unit, so it cannot be multithreaded": (
                self.multithreaded and self.resources == Resource.HMX
            ),
            "its callbacks must be functions": not all(
                callable(callback)
                for callback in (self.function, self.cost, self.predicate, self.precompute)
                if callback is not None
            ),
            "it has no function": not (self.function or precomputed or self.precompute),
            "function and function_with_precomputed_data exclude each other": (
                self.function and precomputed
            ),
            "function_with_precomputed_data needs precompute": precomputed and not self.precompute,
            "it has no output": not self.outputs,
            "variable_inputs needs a signature to repeat": self.variable_inputs and not self.inputs,
            "a size is negative": min(self.sync_block_size, self.precomputed_data_size) < 0,
        }
        found = [text for text, is_so in faults.items() if is_so]
        return found + [text for s in signatures if (text := _signature_problem(s))]


def _extended(signatures: Sequence[Signature], count: int) -> Sequence[Signature]:
    extra = count - len(signatures)
    return [*signatures, *[signatures[-1]] * extra] if extra > 0 else signatures


def _signature_problem(signature: Signature) -> str | None:
    kinds: tuple[Any, ...] = (ElementType, AnyLayout, Storage, MemLoc)
    if not all(map(isinstance, signature, kinds)):
        return f"{signature} must hold an ElementType, a layout, a Storage and a MemLoc, in order"
    return _conflict_in(signature)


@lru_cache(maxsize=1 << 10)  # The built-in kernels have thousands, and few that differ.
def _conflict_in(signature: Signature) -> str | None:
    layout, name = signature.layout, layout_name(signature.layout)
    if layout in (Layout.CUSTOM, Layout.INVALID):
        return f"{name} is no layout: give a standard one or a ChunkedLayout"
    if signature.mem_placement == MemLoc.INVALID or signature.element_type == ElementType.INVALID:
        return "a signature holds INVALID"
    if layout in (Layout.ANY, Layout.SHAPE_ONLY):
        return None
    if signature.storage == Storage.INDIRECT and not chunked_layout(layout).is_blocked:
        return f"{name} has no blocks, so it needs DIRECT storage"
    if signature.storage == Storage.DIRECT and not isinstance(layout, ChunkedLayout):
        return f"{name} needs INDIRECT storage" if "CROUTON" in name else None
    return None
