"""Small programs built by hand, and a toy package to run them."""

import random

import numpy as np
from msgspec.structs import replace

from qcompiler.qhpi import (
    ElementType,
    Kernel,
    Layout,
    OpInfo,
    OpPackage,
    OutputDef,
    Resource,
    Signature,
)
from qcompiler.qhpi.layouts import stored_bytes
from qcompiler.qhpi.package import Registry
from qcompiler.runtime.executor import Executor
from qcompiler.runtime.program import (
    Buffer,
    Format,
    Launch,
    Memory,
    Piece,
    Program,
    Purpose,
    Transfer,
    Unit,
    View,
)
from qcompiler.targets import load_target

PAGE = 2048
SHAPE = (1, 8, 8, 32)  # One page.
ORIGIN = (0, 0, 0, 0)
MACHINE = load_target("sm8650").configure(vtcm_mb=0.0625)._replace(sync_cycles=0.0)
UNITS = {
    Resource.MAIN: Unit.MAIN,
    Resource.HVX: Unit.HVX,
    Resource.HMX: Unit.HMX,
    Resource.EXCLUSIVE: Unit.ALL,
}


def total(handle, outputs, inputs):
    """One more than the sum of the inputs."""
    outputs[0].write(sum(tensor.read() for tensor in inputs) + np.uint8(1))


def kernel(function=total, resources=Resource.HVX, **fields):
    return Kernel(function, [Signature()], [Signature()], resources, variable_inputs=True, **fields)


TOTAL = kernel(source_destructive=True)


class Plan:
    """Collects buffers and tasks. It works out waits byte by byte, and is slow and plain."""

    def __init__(self, machine=MACHINE):
        self.machine = machine
        self.formats, self.buffers, self.tasks, self.constants = [], [], [], []
        self.kernels = {}
        self._owners = {memory: np.full(1 << 16, -1) for memory in Memory}
        self._displaced, self._writers, self._users = {}, {}, {}

    def format(self, shape=SHAPE, layout=Layout.FLAT_4, type=ElementType.QUINT8):
        stored = Format.of(OutputDef(type, shape), layout)
        if stored not in self.formats:
            self.formats.append(stored)
        return self.formats.index(stored)

    def buffer(self, memory, offset, *format, regions=()):
        stored = self.formats[index := self.format(*format)]
        size = stored_bytes(stored.definition, stored.any_layout)
        self.buffers.append(Buffer(memory, offset, size, index, regions))
        return len(self.buffers) - 1

    def tcm(self, page, *format, **fields):
        return self.buffer(Memory.TCM, page * PAGE, *format, **fields)

    def constant(self, values):
        self.constants.append(values.reshape(-1).view(np.uint8))
        return self.buffer(Memory.CONSTANT, len(self.constants) - 1, values.shape)

    def transfer(self, source, target, *box, purpose=Purpose.LOAD, cycles=100.0):
        waits = self._waits([source], [target])
        self.tasks.append(Transfer(purpose, Unit.DMA, cycles, waits, (0,), source, target, *box))
        return target

    def launch(self, output, *inputs, kernel=TOTAL, cycles=100.0, node=0, purpose=Purpose.COMPUTE):
        """An input is a buffer, or a view."""
        views = tuple(
            View(self.buffers[i].format, (Piece(i, ORIGIN),)) if isinstance(i, int) else i
            for i in inputs
        )
        op = self.kernels.setdefault(kernel, f"toy::Op{len(self.kernels)}")
        waits = self._waits([piece.buffer for view in views for piece in view.pieces], [output])
        head = (purpose, UNITS[kernel.resources], cycles, waits, (node,), op, kernel.name)
        slices, together = kernel.slices(self.machine), kernel.sync_block_size > 0
        self.tasks.append(Launch(*head, slices, (output,), views, together))
        return output

    @property
    def program(self):
        inputs, outputs = (
            [index for index, buffer in enumerate(self.buffers) if buffer.memory == memory]
            for memory in (Memory.INPUT, Memory.OUTPUT)
        )
        order = list(range(len(self.tasks)))
        lists = map(list, (self.formats, self.buffers, self.tasks, order, inputs, outputs, []))
        return Program(self.machine, *lists)

    @property
    def registry(self):
        ops = [OpInfo(op, [kernel]) for kernel, op in self.kernels.items()]
        return Registry([OpPackage("toy", ops)])

    def executor(self, program=None, **keywords):
        return Executor(program or self.program, self.constants, self.registry, **keywords)

    def _waits(self, sources, targets):
        index = len(self.tasks)
        waits = {writer for source in sources for writer in self._writers.get(source, ())}
        for target in targets:
            buffer = self.buffers[target]
            owners = self._owners[buffer.memory][buffer.offset : buffer.offset + buffer.size]
            for old in self._displaced.setdefault(target, set(owners.tolist()) - {-1}):
                waits |= self._users[old]
            owners[:] = target
            self._writers.setdefault(target, []).append(index)
        for buffer in (*sources, *targets):
            self._users.setdefault(buffer, set()).add(index)
        return tuple(sorted(waits))


def single_launch(kernel=TOTAL, **fields):
    """A load, one launch and a store."""
    plan = Plan()
    loaded = plan.transfer(plan.buffer(Memory.INPUT, 0), plan.tcm(0))
    result = plan.launch(plan.tcm(2), loaded, kernel=kernel, **fields)
    plan.transfer(result, plan.buffer(Memory.OUTPUT, 0), purpose=Purpose.STORE)
    return plan


WEIGHTS = np.arange(PAGE, dtype=np.uint32).astype(np.uint8).reshape(SHAPE)
IMAGE = np.random.default_rng(0).integers(0, 256, SHAPE, np.uint8)
RESIDUAL_RESULT = (2 * IMAGE + WEIGHTS + np.uint8(3)).ravel()


def residual():
    """A plan with every kind of task: a weight load, a spill, a fill, reuse, and work in place."""
    plan = Plan()
    x = plan.transfer(plan.buffer(Memory.INPUT, 0), plan.tcm(0))
    w = plan.transfer(plan.constant(WEIGHTS), plan.tcm(1))
    a = plan.launch(plan.tcm(2), x, w, kernel=kernel(resources=Resource.HMX))
    spilled = plan.transfer(x, plan.buffer(Memory.SCRATCH, 0), purpose=Purpose.SPILL)
    b = plan.launch(plan.tcm(0), a)
    filled = plan.transfer(spilled, plan.tcm(1), purpose=Purpose.FILL)
    c = plan.launch(plan.tcm(0), b, filled)
    plan.transfer(c, plan.buffer(Memory.OUTPUT, 0), purpose=Purpose.STORE)
    return plan


def random_plan(seed, launches=12):
    """Return a sound plan that reuses a few pages for tiles of two sizes, and its result."""
    generator, plan = random.Random(seed), Plan()
    kernels = [kernel(resources=r) for r in (Resource.MAIN, Resource.HVX, Resource.HMX)]
    live = {0: (plan.transfer(plan.buffer(Memory.INPUT, 0), plan.tcm(0)), IMAGE)}
    for _ in range(launches):
        pages = generator.sample(sorted(live), min(len(live), 2))
        page = generator.choice([page for page in range(5) if page not in pages])
        if page + 1 not in pages and generator.random() < 0.3:
            wide = np.zeros((2, *SHAPE[1:]), np.uint8)
            plan.transfer(plan.constant(wide), plan.tcm(page, wide.shape))
            live.pop(page + 1, None)
        result = plan.launch(
            plan.tcm(page),
            *[live[source][0] for source in pages],
            kernel=generator.choice(kernels),
            cycles=float(generator.randrange(1, 500)),
        )
        live[page] = result, sum(live[source][1] for source in pages) + np.uint8(1)
    plan.transfer(result, plan.buffer(Memory.OUTPUT, 0), purpose=Purpose.STORE)
    return plan, live[page][1].ravel()


def edited(program, field, index, **changes):
    """Return a program with one record of one of its lists changed."""
    records = list(getattr(program, field))
    records[index] = replace(records[index], **changes)
    return replace(program, **{field: records})


def without_each_wait(program):
    for index, task in enumerate(program.tasks):
        for wait in task.waits:
            yield edited(program, "tasks", index, waits=tuple(w for w in task.waits if w != wait))
