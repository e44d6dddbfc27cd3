"""The way through: a model in, a program for each partition out."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.passes import ModulePass

from qcompiler.dialects.tfl.importer import module_of
from qcompiler.dialects.tfl.view import View, entry_views, model_of
from qcompiler.dialects.verify import problem_in
from qcompiler.errors import (
    DoesNotFitError,
    NoKernelError,
    OptionError,
    PlanError,
    UnsupportedError,
)
from qcompiler.passes.htp.emit import Emitter
from qcompiler.passes.htp.placement.builder import Placed
from qcompiler.passes.htp.search import Strategy, search
from qcompiler.passes.htp.stages import ValidatePass
from qcompiler.passes.htp.validate import validate
from qcompiler.passes.lowering.lower import LowerPass, lowered_graphs
from qcompiler.passes.qhpi.graph.model import Graph
from qcompiler.passes.qhpi.kernels.layouts import ChooseLayoutsPass
from qcompiler.passes.qhpi.rewrite import EarlyRewritePass
from qcompiler.passes.settings import Settings, configure
from qcompiler.passes.tfl.fold import FoldPass, fold_module
from qcompiler.passes.tfl.judge import MISCOMPUTED, obstacles_of
from qcompiler.passes.tfl.partition import Verdicts
from qcompiler.passes.tfl.regions import (
    PartitionPass,
    keep_placement,
    partition_module,
    read_verdicts,
)
from qcompiler.passes.tfl.shapes import TRUE_SHAPES
from qcompiler.qhpi import Array
from qcompiler.qhpi.package import Registry
from qcompiler.runtime.manifest import Obstacle, Refusal
from qcompiler.runtime.program import Program
from qcompiler.tflite.records import Model, Subgraph

IMPORT, EMIT = "import", "emit"
_ON_TFL: tuple[ModulePass, ...] = (FoldPass(), PartitionPass())
_ON_WHOLE_OPS = (LowerPass(), EarlyRewritePass(), ChooseLayoutsPass())
_ON_TILES = (*Strategy(), ValidatePass())
PASSES: tuple[ModulePass, ...] = (*_ON_TFL, *_ON_WHOLE_OPS, *_ON_TILES)
_MOST_LISTED = 10


class Source(NamedTuple):
    """What a compile starts from. It is not changed."""

    model: Model | ModuleOp
    name: str = "model"
    has_true_shapes: bool = False
    """Whether LiteRT has nothing to add to the records' shapes."""

    def module(self) -> ModuleOp:
        model = self.model
        module = model.clone() if isinstance(model, ModuleOp) else module_of(model, self.name)
        if self.has_true_shapes:
            module.attributes[TRUE_SHAPES] = UnitAttr()
        return module


class Compiled(NamedTuple):
    model: Model
    """As it was when it was lowered, with all that passes had done to it."""
    subgraphs: list[tuple[Subgraph, Verdicts]]
    """Those that are compiled in their own right, with their composites opened."""
    programs: list[tuple[Mapping[str, Any], Program]]
    """Each with its edges: its subgraph, its partition, and its input and output tensors."""
    constants: list[Array]
    obstacles: tuple[Obstacle, ...]
    miscomputed: tuple[Obstacle, ...]


@dataclass
class Pipeline:
    settings: Settings
    registry: Registry
    optimization: str = "inference"
    strict: bool = False
    extra_passes: Mapping[str, Sequence[ModulePass]] = field(default_factory=dict)
    """Users' own, by the name of the stage that they follow."""
    watch: Callable[[str, ModuleOp], None] | None = None
    on_stage: Callable[[str], None] | None = None
    seconds: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        stages = [IMPORT, *(stage.name for stage in PASSES)]
        for name in self.extra_passes.keys() - stages:
            raise OptionError(f"passes names the stage {name!r}: choose from {', '.join(stages)}")

    def run(self, source: Source) -> Compiled:
        """Compile, leaving to the CPU each node that turns out not to fit or to have no kernel."""
        while True:
            with self._falling_back():
                if compiled := self._attempt(source):
                    return compiled

    @contextmanager
    def _falling_back(self) -> Iterator[None]:
        """Note the nodes that failed, for the next attempt to leave out."""
        try:
            yield
        except (DoesNotFitError, NoKernelError) as error:
            if self.strict or not error.reasons:
                raise
            rule = "fits-tcm" if isinstance(error, DoesNotFitError) else "kernel"
            new = [(error.subgraph, node, rule, text) for node, text in error.reasons.items()]
            self.settings = self.settings._replace(failures=(*self.settings.failures, *new))

    def _attempt(self, source: Source) -> Compiled | None:
        with self._timer(IMPORT):
            module = source.module()
            configure(module, self.settings, self.registry)
        self._after(IMPORT, module)
        with self._timer(FoldPass.name):
            folded = fold_module(module)
        self._after(FoldPass.name, module)
        with self._timer(PartitionPass.name):
            views = partition_module(module, () if self._is_watched(_ON_TFL) else folded)
        self._after(PartitionPass.name, module)
        if self._is_watched(_ON_TFL):
            views = entry_views(module)
        model = model_of(module, views)
        subgraphs = [(view.opened, read_verdicts(view)) for view in views]
        obstacles, wrong = obstacles_of(module), obstacles_of(module, MISCOMPUTED)
        if self.strict:
            _refuse_obstacles(obstacles, "fails to compile")
            _refuse_obstacles(wrong, "would miscompute")
            _refuse_fallbacks(subgraphs)
        if (planned := self._plan(module, self._lower(module, views))) is None:
            return None
        emitter, emitted = Emitter(), []
        for edges, placed in planned:
            with self._timer(EMIT):
                emitted.append((edges, emitter.emit(placed)))
        with self._timer(EMIT):
            return Compiled(model, subgraphs, emitted, emitter.constants(), obstacles, wrong)

    def _is_watched(self, stages: Sequence[ModulePass]) -> bool:
        return bool(self.watch) or any(stage.name in self.extra_passes for stage in stages)

    def _lower(self, module: ModuleOp, views: Sequence[View]) -> list[Graph]:
        """Run the passes on whole ops. They write the IR only if someone looks."""
        if self._is_watched((*_ON_WHOLE_OPS, *_ON_TILES)):
            from qcompiler.passes.qhpi.graph.ir import graphs

            for stage in _ON_WHOLE_OPS:
                self._apply(stage, module)
            return [graph for _, graph in graphs(module)]
        with self._timer(LowerPass.name):
            lowered = list(lowered_graphs(module, views))
        for graph in lowered:
            for graph_pass in _ON_WHOLE_OPS[1:]:
                with self._timer(graph_pass.name):
                    graph.normalize()
                    graph_pass.transform(graph)
        return lowered

    def _plan(
        self, module: ModuleOp, lowered: Sequence[Graph]
    ) -> Sequence[tuple[Mapping[str, Any], Placed]] | None:
        """Search on plain data. Only if someone looks are the winning passes run on the IR."""
        found, failures = [], self.settings.failures
        for graph in lowered:
            with self._falling_back():  # One attempt finds the failures of every partition.
                found.append((graph.edges, *search(graph, self.optimization, self._timer)))
        if self.settings.failures != failures:
            return None
        if self._is_watched(_ON_TILES):
            from qcompiler.passes.htp.program_ir import programs

            for position, stage in enumerate(Strategy()):
                with self._timer(stage.name):
                    _apply_to_each(module, [strategy[position] for _, strategy, _ in found])
                self._after(stage.name, module)
            self._apply(ValidatePass(), module)
            planned = [(op.edges, placed) for op, placed in programs(module)]
        else:
            planned = [(edges, placed) for edges, _, placed in found]
        with self._timer(ValidatePass.name):
            for _, placed in planned:
                validate(placed.program)
        return planned

    def _apply(self, stage: ModulePass, module: ModuleOp) -> None:
        with self._timer(stage.name):
            stage.apply(Context(), module)
        self._after(stage.name, module)

    def _after(self, name: str, module: ModuleOp) -> None:
        self._show(name, module)
        for extra in self.extra_passes.get(name, ()):
            with self._timer(extra.name):
                extra.apply(Context(), module)
            self._show(extra.name, module, is_suspect=True)
        if self.extra_passes.get(name):
            self._catch_up(name, module)

    def _catch_up(self, name: str, module: ModuleOp) -> None:
        """Users' passes may have edited the model, so what was worked out from it is stale."""
        stages = [IMPORT, *(stage.name for stage in _ON_TFL)]
        if name not in stages:
            return
        module.attributes.pop(TRUE_SHAPES, None)
        if name == PartitionPass.name:
            keep_placement(module)
        for stage in _ON_TFL[: stages.index(name)]:
            with self._timer(stage.name):
                stage.apply(Context(), module)

    def _show(self, name: str, module: ModuleOp, is_suspect: bool = False) -> None:
        if (self.watch or is_suspect) and (problem := problem_in(module)):
            raise PlanError(f"the IR is invalid after {name}: {problem}")
        if self.watch:
            self.watch(name, module)

    @contextmanager
    def _timer(self, name: str) -> Iterator[None]:
        if self.on_stage:
            self.on_stage(name)
        start = time.perf_counter()
        yield
        self.seconds[name] = self.seconds.get(name, 0.0) + time.perf_counter() - start


def _apply_to_each(module: ModuleOp, passes: Sequence[ModulePass]) -> None:
    """Run a pass of its own on each partition."""
    for op, own in zip(list(module.ops), passes, strict=True):
        alone = ModuleOp([module.body.block.detach_op(op)], dict(module.attributes))
        own.apply(Context(), alone)
        module.body.block.add_ops([alone.body.block.detach_op(done) for done in list(alone.ops)])


def _refuse_obstacles(obstacles: Sequence[Obstacle], outcome: str) -> None:
    if obstacles:
        main = obstacles[0].subgraph
        reasons = {
            found.node: _reason(found)
            for found in obstacles
            if found.node is not None and found.subgraph == main
        }
        heading = f"strict is set, and LiteRT's Qualcomm plugin {outcome} this file:"
        raise UnsupportedError(_listing(heading, [*map(_reason, obstacles)]), reasons, main)


def _refuse_fallbacks(subgraphs: Sequence[tuple[Subgraph, Verdicts]]) -> None:
    for subgraph, (_, refusals) in subgraphs:
        ops = {node.index: node.op for node in subgraph.nodes}
        reasons = {at: _reason(found) for at, found in sorted(refusals.items()) if found.is_real}
        if reasons:
            lines = [f"node {index} ({ops[index]}): {text}" for index, text in reasons.items()]
            heading = "strict is set, and these nodes cannot run on the NPU:"
            raise UnsupportedError(_listing(heading, lines), reasons, subgraph.index)


def _reason(found: Refusal | Obstacle) -> str:
    return f"{found.offense}. {found.requirement} {found.remedy} [{found.rule}]"


def _listing(heading: str, lines: Sequence[str]) -> str:
    more = [f"and {len(lines) - _MOST_LISTED} more"] if lines[_MOST_LISTED:] else []
    return "\n  ".join([heading, *lines[:_MOST_LISTED], *more])
