"""The work of one task, and its price in cycles on a machine."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from qcompiler.errors import PackageError
from qcompiler.qhpi import Kernel, Machine, MemLoc, RuntimeHandle, Shape, Tensor, Work

RATES = tuple(name for name in Work.__struct_fields__ if name.startswith(("hvx", "hmx", "scalar")))
"""The kinds of work that a thread does, each at the machine's rate for it."""
PRODUCTS = ("hmx_int8_macs", "hmx_int16_macs", "hmx_fp16_macs")

CACHED_BYTES = 2048
"""An operand this small, such as a parameter or a look-up table, stays in the core's cache."""
_MOST_WORK = 1e18


def launch_work(
    kernel: Kernel, outputs: Sequence[Tensor], inputs: Sequence[Tensor], machine: Machine
) -> Work:
    """Ask a kernel's cost function, and add the kernel's operands in DDR unless that has."""
    tensors = (*outputs, *inputs)
    if kernel.cost:
        cost = kernel.cost(RuntimeHandle(machine, outputs, kernel.slices(machine)), inputs)
    else:
        cost = Work(hvx_arithmetic_bytes=sum(tensor.nbytes for tensor in tensors))
    counts = cost.counts() if isinstance(cost, Work) else {"cycles": cost}
    if not all(0 <= count <= _MOST_WORK for count in counts.values()):
        raise PackageError(f"the cost is {cost}: it must be a finite number, 0 or more")
    if lacking := [name for name in RATES if name in counts and not getattr(machine, name)]:
        raise PackageError(f"the cost counts {lacking[0]}, which this machine cannot do")
    work = Work(**{name: float(count) for name, count in counts.items()})
    if work.ddr_bytes:
        return work
    sizes = [tensor.nbytes for tensor in tensors if tensor.placement == MemLoc.DDR_ONLY]
    return replace(work, ddr_bytes=sum(size for size in sizes if size > CACHED_BYTES))


def launch_cycles(work: Work, slices: int, machine: Machine) -> float:
    """Return the time of each slice of a launch.

    Its kinds of work add up, but HMX reads while it multiplies, and DDR streams beside all else.
    """
    counts = work.counts()
    times = {name: counts[name] / getattr(machine, name) for name in RATES if name in counts}
    hidden = min(times.get("hmx_input_bytes", 0), sum(times.get(name, 0) for name in PRODUCTS))
    busy = work.cycles + sum(times.values()) - hidden
    return machine.launch_cycles + max(busy / slices, work.ddr_bytes / machine.ddr_bytes)


def transfer_work(size: int, rows: int = 1) -> Work:
    """Return the work of a DMA copy of `size` bytes in `rows` contiguous runs."""
    return Work(ddr_bytes=size, dma_rows=rows)


def transfer_cycles(work: Work, machine: Machine) -> float:
    moving = work.ddr_bytes / machine.ddr_bytes + work.dma_rows * machine.dma_row_cycles
    return machine.dma_start_cycles + moving + work.cycles


def contiguous_runs(extent: Shape, source: Shape, target: Shape) -> int:
    """Return how many runs a box makes when it is copied between flat tensors of two shapes."""
    for dim in reversed(range(len(extent))):
        if not extent[dim] == source[dim] == target[dim]:
            return math.prod(extent[:dim])
    return 1
