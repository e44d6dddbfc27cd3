"""Brings a manifest of an earlier blob format up to this one."""

from msgspec.structs import replace

from qcompiler.qhpi import Work
from qcompiler.runtime.manifest import Manifest
from qcompiler.runtime.program import Launch, Program, Transfer

RENAMED_OPS = {
    "q::FoldTaps": "q::Im2Col",
    "q::Formula": "q::FusedUnary",
    "q::Chain": "q::FusedBinary",
    "q::Island": "q::DequantizeOpQuantize",
}
"""Built-in ops, by their names in format 1."""


def from_format_1(manifest: Manifest) -> Manifest:
    """Format 1 is format 2 without the fields that have defaults, and with some other names."""
    graphs = [
        replace(
            graph, partitions=[replace(p, program=_program(p.program)) for p in graph.partitions]
        )
        for graph in manifest.graphs
    ]
    return replace(manifest, graphs=graphs)


def _program(program: Program) -> Program:
    """Its tasks have cycles and no counts, so all of their work is time that no rate changes."""
    machine = program.machine

    def with_work(task: Launch | Transfer) -> Launch | Transfer:
        if isinstance(task, Transfer):
            cycles = task.cycles - machine.dma_start_cycles
        else:
            cycles = (task.cycles - machine.launch_cycles) * task.slices
            task = replace(task, op=RENAMED_OPS.get(task.op, task.op))
        return replace(task, work=Work(cycles=min(max(cycles, 0.0), 1e18)))

    return replace(program, tasks=list(map(with_work, program.tasks)))
