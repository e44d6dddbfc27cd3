"""The passes that make, order and check `htp` programs. They import the dialect only when run."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import IntegerAttr, ModuleOp, i64
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from qcompiler.passes.htp.placement.placer import place
from qcompiler.passes.htp.placement.steps import steps_of
from qcompiler.passes.htp.schedule import schedule
from qcompiler.passes.htp.validate import validate


@dataclass(frozen=True)
class PlacePass(ModulePass):
    """From `qhpi` to `htp`: buffers at addresses, transfers, launches and their waits."""

    name = "htp-place"

    headroom: float = 0.2
    """Where TCM overflows, the share to keep free for prefetches, by sending tiles out early."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        from qcompiler.passes.htp.program_ir import write_program
        from qcompiler.passes.qhpi.graph.ir import graphs

        for graph_op, graph in graphs(op):
            placed = place(graph, steps_of(graph), self.headroom)
            Rewriter.replace_op(graph_op, write_program(placed, graph))


@dataclass(frozen=True)
class SchedulePass(ModulePass):
    """Sets the order in which the units take their tasks."""

    name = "htp-schedule"

    by_path: bool = False
    """Rank ready tasks by their longest path to the end, rather than as they stand."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        from qcompiler.dialects import htp
        from qcompiler.passes.htp.program_ir import programs

        for program_op, placed in programs(op):
            tasks = [task for task in program_op.body.ops if isinstance(task, htp.TaskOp)]
            program, _ = schedule(placed.program, self.by_path)
            for queued, index in enumerate(program.issue_order):
                tasks[index].queued = IntegerAttr(queued, i64)


@dataclass(frozen=True)
class ValidatePass(ModulePass):
    name = "htp-validate"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        from qcompiler.passes.htp.program_ir import programs

        for _, placed in programs(op):
            validate(placed.program)
