"""The base of the passes on `qhpi`."""

from abc import abstractmethod
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from qcompiler.passes.qhpi.graph.model import Graph


@dataclass(frozen=True)
class GraphPass(ModulePass):
    """A pass that works on each graph's working copy, and writes the IR once."""

    @abstractmethod
    def transform(self, graph: Graph) -> None: ...

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        # Defining `qhpi` and `htp` takes a tenth of a small compile, which mostly needs neither.
        from qcompiler.passes.qhpi.graph.ir import graphs, write_graph

        for graph_op, graph in graphs(op):
            self.transform(graph)
            Rewriter.replace_op(graph_op, write_graph(graph))
