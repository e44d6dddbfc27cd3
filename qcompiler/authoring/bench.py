"""Compiles a model of one node through the real pipeline, in a chosen way, and runs it."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qcompiler.authoring.findings import Fault, Inapplicable, Mistake
from qcompiler.authoring.halos import Halos
from qcompiler.authoring.probe import probe
from qcompiler.authoring.sample import Sample
from qcompiler.errors import Error, PlanError, UnsupportedError
from qcompiler.ops import builtin_package
from qcompiler.passes.pipeline import Pipeline, Source
from qcompiler.passes.qhpi.tiling.footprint import in_pages
from qcompiler.passes.settings import Settings
from qcompiler.passes.tfl.support import judge
from qcompiler.qhpi import (
    AnyLayout,
    Array,
    CostFunction,
    Kernel,
    Layout,
    Machine,
    MemLoc,
    Op,
    OpInfo,
    OpPackage,
    RuntimeHandle,
    Shape,
    Signature,
    Tensor,
    TileShapeLegalized,
    Work,
    chunked_layout,
)
from qcompiler.qhpi.layouts import is_flat, layout_name
from qcompiler.qhpi.package import Registry
from qcompiler.runtime.executor import Executor, instruction_sets
from qcompiler.runtime.program import PACKAGE_STAGE, Launch
from qcompiler.tflite.records import Model, Node, Subgraph

_FEED = "qcompiler.Feed"
_FED = f"{__name__}::{_FEED}"
_ROOM = 8


class Setup(NamedTuple):
    """One way to compile and run a sample. The default is the plainest."""

    kernel: Kernel | None = None
    """The only one that the op is left with."""
    layout: AnyLayout = Layout.FLAT_4
    """The layout in which a producer leaves the inputs."""
    threads: int = 1
    tile_counts: Shape = (1, 1, 1, 1)
    in_place: bool = False
    uses_native_calls: bool = True

    @property
    def is_tiled(self) -> bool:
        return max(self.tile_counts) > 1

    def __str__(self) -> str:
        parts = (
            self.kernel and f"kernel {self.kernel.name}",
            f"from {layout_name(self.layout)}",
            f"cut into {self.tile_counts} tiles at most" if self.is_tiled else "untiled",
            f"{self.threads} HVX thread{'s' * (self.threads > 1)}",
            self.in_place and "in place",
            not self.uses_native_calls and "without native calls",
        )
        return ", ".join(part for part in parts if isinstance(part, str))


class Bench:
    """For one op of a package."""

    def __init__(
        self, package: OpPackage, name: str, others: Sequence[OpPackage], machine: Machine
    ) -> None:
        self.info = package.ops[name]
        self.runs = 0
        self.launched: set[tuple[str, str]] = set()
        """The ops and kernels that have run."""
        self._package = package
        self._others = [builtin_package(), *others]
        self._machine = machine
        self._claim = next(iter(self.info.claimed_ops), name)

    def run(self, sample: Sample, setup: Setup, halos: Halos) -> list[Array]:
        """Return the real values of the results. A mistake on the way raises a Fault."""
        try:
            with np.errstate(all="ignore"):
                return self._run(sample, setup, halos)
        except UnsupportedError as error:
            raise Inapplicable(str(error)) from None
        except Error as error:
            if isinstance(error.__cause__, Fault):
                raise error.__cause__ from None
            is_stray = isinstance(error, PlanError) and " wrote " in str(error)
            mistake = Mistake.STRAY_WRITE if is_stray else Mistake.CALLBACK_FAILS
            raise Fault(mistake, str(error)) from error.__cause__

    def _run(self, sample: Sample, setup: Setup, halos: Halos) -> list[Array]:
        # However large a sample is, it must run untiled.
        room = _ROOM * in_pages(sum(o.definition.nbytes for o in (*sample.inputs, *sample.outputs)))
        tcm_bytes = max(self._machine.tcm_bytes, room)
        machine = self._machine._replace(hvx_threads=setup.threads, tcm_bytes=tcm_bytes)
        settings = Settings(machine, tile_counts=setup.tile_counts)
        registry = Registry([*self._others, self._watched(setup, halos), _feeder(setup.layout)])
        for is_signed in (True, False):
            graph = self._subgraph(sample, setup.layout, is_signed)
            refusals = (judge(0, node, settings, registry) for node in graph.nodes)
            if not (refusal := next(filter(None, refusals), None)):
                break
        else:
            raise Inapplicable(refusal.offense if refusal else "")
        source = Source(Model([graph]), has_true_shapes=True)
        compiled = Pipeline(settings, registry, "prepare", strict=True).run(source)
        for position, tensor in enumerate(compiled.subgraphs[0][0].outputs):
            if tensor.shape != (shape := sample.outputs[position].real.shape):
                problem = f"it gives output {position} the shape {tensor.shape}, and not {shape}"
                raise Fault(Mistake.WRONG_SHAPE, problem)
        ((edges, program),) = compiled.programs
        if all(note.stage != PACKAGE_STAGE or note.text == _FED for note in program.notes):
            raise Inapplicable("the package takes no node of any case's graph")
        inputs = [sample.inputs[index].in_file(is_signed) for index in edges["inputs"]]
        name = instruction_sets()[0] if setup.uses_native_calls else "numpy"
        if not setup.in_place:
            probe(program, compiled.constants, registry, inputs, self._package.name, name)
        executor = Executor(program, compiled.constants, registry, instruction_set=name)
        results = executor.run(inputs, checked=True)
        self.runs += 1
        self.launched |= {(t.op, t.kernel) for t in program.tasks if isinstance(t, Launch)}
        return [o.from_file(r, is_signed) for o, r in zip(sample.outputs, results, strict=True)]

    def _subgraph(self, sample: Sample, layout: AnyLayout, is_signed: bool) -> Subgraph:
        """Return the case's nodes. Their inputs come from producers that leave them in `layout`."""
        graph = (
            sample.graph(is_signed)[0] if sample.case.graph else self._one_node(sample, is_signed)
        )
        feeds, tensors = list[Node](), graph.tensors
        for tensor in graph.inputs:
            if not is_flat(layout) and chunked_layout(layout).rank == max(len(tensor.shape), 4):
                tensors.append(fed := replace(tensor, index=len(tensors)))
                for node in graph.nodes:
                    node.inputs = tuple(fed if own is tensor else own for own in node.inputs)
                feeds.append(
                    Node(len(graph.nodes) + len(feeds), _FEED, (tensor,), (fed,), {}, True)
                )
        return replace(graph, nodes=feeds + graph.nodes)

    def _one_node(self, sample: Sample, is_signed: bool) -> Subgraph:
        operands = enumerate((*sample.inputs, *sample.outputs))
        tensors = [operand.tensor(index, is_signed) for index, operand in operands]
        given, outputs = tensors[: len(sample.inputs)], tensors[len(sample.inputs) :]
        node = Node(0, self._claim, tuple(given), tuple(outputs), {}, True, sample.options)
        return Subgraph(0, "", tensors, [node], [t for t in given if t.data is None], outputs)

    def _watched(self, setup: Setup, halos: Halos) -> OpPackage:
        """Return the package as the setup wants it, with its callbacks under watch."""
        ops = []
        for info in self._package.ops.values():
            if info is self.info:
                info = replace(
                    info,
                    kernels=[setup.kernel] if setup.kernel else info.kernels,
                    claims=info.claimed_ops or self._claim,
                    build_tile=info.build_tile and halos.watching(info.build_tile),
                )
            kernels = [
                replace(
                    kernel,
                    cost=kernel.cost and _watched_cost(kernel.cost, kernel.name),
                    source_destructive=kernel.source_destructive and setup.in_place,
                )
                for kernel in info.kernels
            ]
            legalize = info.shape_legalized and _watched_legalizer(info.shape_legalized)
            ops.append(replace(info, kernels=kernels, shape_legalized=legalize))
        with warnings.catch_warnings(action="ignore"):  # The package has given them once.
            return OpPackage(self._package.name, ops)


def _watched_cost(cost: CostFunction, kernel: str) -> CostFunction:
    def watched(handle: RuntimeHandle, inputs: Sequence[Tensor]) -> Work | float:
        work = cost(handle, inputs)
        if min(work.counts().values(), default=0) < 0 if isinstance(work, Work) else work < 0:
            shapes = ", ".join(str(tensor.shape) for tensor in inputs)
            raise Fault(Mistake.NEGATIVE_COST, f"kernel {kernel} costs {work} for {shapes}")
        return work

    return watched


def _watched_legalizer(legalize: TileShapeLegalized) -> TileShapeLegalized:
    def watched(op: Op, shape: Shape) -> Shape:
        legal = tuple(map(int, legalize(op, shape)))
        if any(map(int.__lt__, legal, shape)):
            problem = f"shape_legalized turns {shape} into {legal}, and may only enlarge"
            raise Fault(Mistake.LEGALIZER_SHRINKS, problem)
        return legal

    return watched


def _feeder(layout: AnyLayout) -> OpPackage:
    """A producer whose tiles lie in a layout, so that the op meets views of its neighbours."""

    def feed(handle: RuntimeHandle, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        outputs[0].write(inputs[0].read_bits())

    def build_tile(op: Op, start: Shape, extent: Shape) -> Op:
        part = op.inputs[0].slice(start, extent)
        return op.create(op.name, [part], [part.definition])

    result = Signature(layout=layout, mem_placement=MemLoc.TCM_ONLY)
    info = OpInfo(_FEED, [Kernel(feed, [Signature()], [result])], build_tile=build_tile)
    return OpPackage(__name__, [info])
