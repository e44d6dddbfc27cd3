"""Runs the pipeline for some options, and wraps what it gives in a blob."""

import os

from msgspec.structs import replace
from xdsl.dialects.builtin import ModuleOp

from qcompiler.compiling.collector import no_collections
from qcompiler.compiling.manifest import manifest_of
from qcompiler.compiling.options import CompileOptions, Hooks
from qcompiler.compiling.resize import resize_module, resize_records
from qcompiler.files import split_member
from qcompiler.limits import MAX_COPIED_BYTES
from qcompiler.passes.pipeline import Compiled, Pipeline, Source
from qcompiler.passes.settings import Settings
from qcompiler.passes.tfl.fold import forget_results
from qcompiler.qhpi.package import Registry
from qcompiler.runtime.blob import Blob
from qcompiler.runtime.manifest import needs_litert
from qcompiler.runtime.mapping import WatchedFile
from qcompiler.runtime.sections import Sections, is_borrowed, sections_of
from qcompiler.tflite.reader import ModelSource, read_model


def settings_for(options: CompileOptions) -> Settings:
    backend = options.chip.backend
    flags = {
        "fold_relu": options.fold_relu,
        "short_conv_hmx": options.short_conv_hmx,
        "fp16_sums": backend == "gpu" and options.precision == "fp16",
        "narrow_weights": backend == "htp" and options.chosen_runtime == "qnn",
        "block_expansion": options.chip.has_block_expansion,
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
        is_resized=bool(options.input_shapes),
    )


def compile_file(
    model: ModelSource | ModuleOp,
    name: str,
    options: CompileOptions,
    registry: Registry,
    hooks: Hooks,
) -> Blob:
    """Compile a model into a blob that holds its CPU nodes too."""
    source = resized(model, name, options, registry)
    blob, compiled = compile_npu_share(source, options, registry, hooks)
    blob = _detached(blob, model)
    if not any(map(needs_litert, blob.manifest.graphs)):
        return blob
    from qcompiler.compiling.remainder import write_remainder

    return replace(blob, remainder=write_remainder(compiled, blob.manifest.graphs))


def resized(
    model: ModelSource | ModuleOp, name: str, options: CompileOptions, registry: Registry
) -> Source:
    """Return what the pipeline starts from, with the shapes that the options give its inputs."""
    if isinstance(model, ModuleOp):
        forget_results(module := model.clone())
        resize_module(module, options.input_shapes, registry)
        return Source(module, name)
    resize_records(model, records := read_model(model), options.input_shapes, registry)
    return Source(records, name, has_true_shapes=bool(options.input_shapes))


def compile_npu_share(
    source: Source, options: CompileOptions, registry: Registry, hooks: Hooks
) -> tuple[Blob, Compiled]:
    """Return a blob with no remainder, whose constants may lie in the model's file."""
    watch = hooks.watch
    if options.dump_ir:
        from qcompiler.passes.dump import Dumper

        watch = Dumper(options.dump_ir, watch)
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
    with no_collections():
        compiled = pipeline.run(source)
        manifest = manifest_of(compiled, source.name, options, registry)
    return Blob(manifest, compiled.constants), compiled


def _detached(blob: Blob, source: ModelSource | ModuleOp) -> Blob:
    """Copy the constants that lie in the model, which may be written over, unless they are many."""
    arrays, ranges = sections_of(blob.constants)
    if sum(array.size for array in arrays if is_borrowed(array)) > MAX_COPIED_BYTES:
        if isinstance(source, bytes):
            return blob
        if isinstance(source, str | os.PathLike):
            return replace(blob, file=WatchedFile(split_member(source)[0]))
    arrays = [array.copy() if is_borrowed(array) else array for array in arrays]
    for array in arrays:
        array.flags.writeable = False
    return replace(blob, constants=Sections(arrays, ranges).constants())
