"""Runs the pipeline for some options, and wraps what it gives in a blob."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from msgspec.structs import replace

from qcompiler.compiling.options import CompileOptions, Hooks
from qcompiler.files import user_path
from qcompiler.limits import MAX_COPIED_BYTES
from qcompiler.litert.inputs import check_free_dimensions, shapes_by_subgraph
from qcompiler.passes.describe import describe_graph
from qcompiler.passes.dump import Dumper
from qcompiler.passes.lowering.claims import lowering_for, needs_litert_shapes
from qcompiler.passes.pipeline import Compiled, Pipeline
from qcompiler.passes.settings import Settings
from qcompiler.passes.tfl.inline import COMPOSITE
from qcompiler.qhpi.package import Registry
from qcompiler.runtime.blob import Blob
from qcompiler.runtime.manifest import Entry, Graph, Manifest, needs_litert, partition_name
from qcompiler.runtime.mapping import WatchedFile
from qcompiler.runtime.program import Launch
from qcompiler.runtime.sections import Sections, is_borrowed, sections_of
from qcompiler.tflite.reader import ModelSource, read_model
from qcompiler.tflite.records import Model
from qcompiler.version import __version__


def settings_for(options: CompileOptions) -> Settings:
    backend = options.chip.backend
    flags = {
        "fold_relu": options.fold_relu,
        "short_conv_hmx": options.short_conv_hmx,
        "fp16_sums": backend == "gpu" and options.precision == "fp16",
    }
    return Settings(
        options.machine,
        backend,
        "fp16" if options.precision == "hybrid" else options.precision,
        {name: int(value) for name, value in flags.items()},
        tuple(options.skip_ops),
        tuple(map(int, options.skip_nodes)),
        int(options.max_partitions or 0),
        runtime=options.chosen_runtime,
    )


def compile_file(
    source: ModelSource,
    name: str,
    options: CompileOptions,
    registry: Registry,
    hooks: Hooks,
) -> Blob:
    """Compile a model into a blob that holds its CPU nodes too."""
    model = read_resized(source, options, registry)
    blob, compiled = compile_records(model, name, options, registry, hooks)
    blob = _detached(blob, source)
    if not any(map(needs_litert, blob.manifest.graphs)):
        return blob
    from qcompiler.litert.remainder import Partition, write_remainder

    steps: dict[int, list[Partition | int]] = {}
    for graph, (_, (epochs, refusals)) in zip(
        blob.manifest.graphs, compiled.subgraphs, strict=True
    ):
        timed: list[tuple[int, Partition | int]] = [(epochs[n], n) for n in sorted(refusals)]
        for number, (nodes, inputs, outputs) in enumerate(
            (p.nodes, p.inputs, p.outputs) for p in graph.partitions
        ):
            step = Partition(partition_name(graph.index, number), nodes, inputs, outputs)
            timed.append((epochs[nodes[0]], step))
        steps[graph.index] = [step for _, step in sorted(timed, key=lambda pair: pair[0])]
    return replace(blob, remainder=write_remainder(source, model, steps))


def compile_records(
    model: Model, name: str, options: CompileOptions, registry: Registry, hooks: Hooks
) -> tuple[Blob, Compiled]:
    """Compile the NPU's share. The tensors of `model` get the shapes that were worked out."""
    watch = Dumper(options.dump_ir, hooks.watch) if options.dump_ir else hooks.watch
    pipeline = Pipeline(
        settings_for(options),
        registry,
        options.optimization,
        options.strict,
        options.passes or {},
        watch,
        hooks.on_stage,
        hooks.seconds,
    )
    with _no_collections():
        compiled = pipeline.run(model)
        originals = {subgraph.index: subgraph for subgraph in model.subgraphs}
        graphs = [
            describe_graph(originals[subgraph.index], subgraph, verdicts, compiled.programs)
            for subgraph, verdicts in compiled.subgraphs
        ]
    manifest = Manifest(
        __version__,
        name,
        options.chip.name,
        options.chip.backend,
        options.machine.tcm_bytes,
        options.chip.error,
        options.recorded(),
        _needed_packages(graphs, registry),
        graphs,
        [Entry(s.key, s.subgraph, dict(s.inputs), dict(s.outputs)) for s in model.signatures],
        cpu=options.chip.cpu,
        errors_by_kind=dict(options.chip.errors_by_kind),
        unmeasured=options.chip.unmeasured(options.machine),
    )
    return Blob(manifest, compiled.constants), compiled


def read_resized(source: ModelSource, options: CompileOptions, registry: Registry) -> Model:
    """Read a model and give its inputs their shapes. LiteRT works out what no lowering can."""
    model = read_model(source)
    shapes = shapes_by_subgraph(model, options.input_shapes)
    check_free_dimensions(model, shapes)
    for index in filter(shapes.get, shapes):
        from qcompiler.litert.fixed_sizes import check_resize

        check_resize(source, model, index, shapes[index])
    for index in (reached := list(shapes)):  # The bodies of composites are inlined.
        composites = (node for node in model.subgraphs[index].nodes if node.op == COMPOSITE)
        reached += {body for node in composites for body in node.called_subgraphs} - {*reached}
    nodes = [node for index in reached for node in model.subgraphs[index].nodes]
    is_known = all(lowering_for(node, registry) or node.op == COMPOSITE for node in nodes)
    # Some kernels abort on an infinite scale as they are prepared: let that be in the child.
    is_known &= all(
        t.has_finite_scales for index in reached for t in model.subgraphs[index].tensors
    )
    is_resized = bool(options.input_shapes)
    if not is_known or any(needs_litert_shapes(node, registry, is_resized) for node in nodes):
        from qcompiler.litert.shapes import refresh_shapes

        refresh_shapes(source, model, options.input_shapes)
        return model
    for index, resized in shapes.items():
        for at, shape in resized.items():
            model.subgraphs[index].tensors[at].shape = shape
    return model


def _detached(blob: Blob, source: ModelSource) -> Blob:
    """Copy the constants that lie in the model, which may be written over, unless they are many."""
    arrays, ranges = sections_of(blob.constants)
    if sum(array.size for array in arrays if is_borrowed(array)) > MAX_COPIED_BYTES:
        if isinstance(source, bytes):
            return blob
        if isinstance(source, str | os.PathLike):
            return replace(blob, file=WatchedFile(user_path(source)))
    arrays = [np.frombuffer(a.tobytes(), np.uint8) if is_borrowed(a) else a for a in arrays]
    return replace(blob, constants=Sections(arrays, ranges).constants())


def _needed_packages(graphs: list[Graph], registry: Registry) -> dict[str, str]:
    tasks = (task for graph in graphs for part in graph.partitions for task in part.program.tasks)
    ops = {task.op for task in tasks if isinstance(task, Launch)}
    names = sorted({op.partition("::")[0] for op in ops})
    return {name: registry.packages[name].version for name in names}


@contextmanager
def _no_collections() -> Iterator[None]:
    """A compile frees next to nothing until it ends, and collections would take a third of it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
