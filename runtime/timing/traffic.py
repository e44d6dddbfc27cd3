"""The bytes that a program moves to and from DDR, and the memory that it takes."""

import math
from collections import Counter
from itertools import accumulate
from typing import NamedTuple

from qcompiler.runtime import dataflow
from qcompiler.runtime.memory import BufferGeometry, high_water_marks
from qcompiler.runtime.program import Memory, Program, Transfer
from qcompiler.runtime.timing.costs import CACHED_BYTES
from qcompiler.runtime.timing.simulation import Timeline, simulate


class Traffic(NamedTuple):
    """Figures for one run. They count kernels' operands in DDR as well as transfers."""

    ddr_read_bytes: int
    ddr_write_bytes: int
    spill_bytes: int
    """Written to DDR, and no part of an output."""
    fill_bytes: int
    """Read back from what was spilled."""
    spill_buffer_bytes: int
    """The area of DDR that spills need."""
    tcm_peak_bytes: int
    """The most that is live at once, each buffer from its writer's start to its last use."""


def traffic(program: Program, timeline: Timeline | None = None) -> Traffic:
    """Measure a program. Pass its timeline, if there is one, to save simulating it again."""
    read, written = _moved_bytes(program)
    return Traffic(
        ddr_read_bytes=read.total() - read[Memory.TCM],
        ddr_write_bytes=written.total() - written[Memory.TCM],
        spill_bytes=written[Memory.SCRATCH],
        fill_bytes=read[Memory.SCRATCH],
        spill_buffer_bytes=high_water_marks(program)[Memory.SCRATCH],
        tcm_peak_bytes=max((size for _, size in tcm_use(timeline or simulate(program))), default=0),
    )


def tcm_use(timeline: Timeline) -> list[tuple[float, int]]:
    """Return the live bytes of TCM from each cycle at which they change."""
    program = timeline.program
    changes: dict[float, int] = {}
    users = zip(program.buffers, dataflow.writers(program), dataflow.readers(program), strict=True)
    for index, (buffer, writers, readers) in enumerate(users):
        if buffer.memory != Memory.TCM or not writers:
            continue
        first = program.tasks[writers[0]]
        in_place = dataflow.overwritten_input(program, first) is not None
        # An output that lies on its input takes that memory over when the launch ends.
        moments = (
            timeline.ends if in_place and dataflow.writes(first)[0] == index else timeline.starts
        )
        birth = min([moments[task] for task in writers])
        death = max([timeline.ends[task] for task in writers + readers])
        changes[birth] = changes.get(birth, 0) + buffer.size
        changes[death] = changes.get(death, 0) - buffer.size
    cycles = sorted(changes)
    return list(zip(cycles, accumulate(changes[cycle] for cycle in cycles), strict=True))


def _moved_bytes(program: Program) -> tuple[Counter[Memory], Counter[Memory]]:
    """Return the bytes read from each memory, and those written to it."""
    buffers = program.buffers
    sizes = [BufferGeometry(stored).nbytes for stored in program.formats]
    read: Counter[Memory] = Counter()
    written: Counter[Memory] = Counter()
    constants: dict[int, int] = {}  # Those that stay in the cache count once,
    results: Counter[int] = Counter()  # and so does a buffer that several launches put together.
    for task in program.tasks:
        if isinstance(task, Transfer):
            source = buffers[task.source]
            size = max(sizes[source.format], int(task.work.ddr_bytes))  # Weights are whole pages.
            if task.extent:
                size = math.prod(task.extent) * program.formats[source.format].type.size
            read[source.memory] += size
            written[buffers[task.target].memory] += size
            continue
        most = math.ceil(task.work.ddr_bytes)  # A kernel may touch only a part of an operand.
        results.update({at: most or sizes[buffers[at].format] for at in task.outputs})
        for view in task.inputs:
            if not view.pieces or (source := buffers[view.pieces[0].buffer]).memory == Memory.TCM:
                continue
            size = sizes[view.format]
            if source.memory == Memory.CONSTANT and (size <= CACHED_BYTES or not most):
                constants[source.offset] = sizes[source.format]
            else:
                read[source.memory] += min(size, most or size)
    read[Memory.CONSTANT] += sum(constants.values())
    for result, size in results.items():
        written[buffers[result].memory] += min(size, sizes[buffers[result].format])
    return read, written
