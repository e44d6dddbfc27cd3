"""`compile`: from a `.tflite` file to a context."""

import logging
import os
import warnings
from typing import Any

from msgspec.structs import replace

from qcompiler.compiling.collector import no_collections
from qcompiler.compiling.options import CompileOptions, Hooks, check_keywords
from qcompiler.compiling.origin import SourceModel
from qcompiler.compiling.sources import AnyModel, as_file, named
from qcompiler.errors import FallbackWarning, InexactWarning
from qcompiler.files import user_path
from qcompiler.qhpi.package import Registry
from qcompiler.report.packages import idle_packages
from qcompiler.running.context import Context
from qcompiler.running.packages import DeferredRegistry, registry_of
from qcompiler.runtime.blob import Blob
from qcompiler.runtime.manifest import Manifest, NodeInfo
from qcompiler.tflite.reader import map_model, read_model

_log = logging.getLogger(__name__)


def compile(model: AnyModel, **options: Any) -> Context:
    """Compile a TFLite model, given as a path, as bytes, or as a module from `import_model`.

    The keywords, which `docs/compiling.md` describes, are: target, backend, runtime, vtcm_mb,
    hvx_threads, precision, optimization, performance_mode, input_shapes, op_packages, strict,
    skip_ops, skip_nodes, max_partitions, fold_relu, short_conv_hmx, cache_dir, model_token,
    dump_ir, passes.
    """
    check_keywords(options)
    return compile_with(model, CompileOptions(**options))


def compile_with(
    source: AnyModel,
    options: CompileOptions,
    hooks: Hooks | None = None,
    *,
    warn: bool = True,
) -> Context:
    """`warn=False` leaves out FallbackWarnings. A filter would do so for every thread."""
    registry = registry_of(options.op_packages) if options.op_packages else DeferredRegistry()
    source, name = named(source)
    blob = blob_of(source, name, options, registry, hooks or Hooks())
    for graph in blob.manifest.graphs:
        for node in graph.nodes:
            if warn or not node.refusal:
                warn_of_surprise(node, node.index, graph.index)
    _warn_of_idle_options(options, blob.manifest)
    for text in idle_packages(registry.named if options.op_packages else (), blob.manifest):
        _log.warning("%s", text)
    origin = user_path(source).absolute() if isinstance(source, str | os.PathLike) else source
    again = SourceModel(origin, name, options, registry)
    return Context(blob, registry, origin=again, op_packages=options.op_packages or ())


def blob_of(
    source: AnyModel,
    name: str,
    options: CompileOptions,
    registry: Registry,
    hooks: Hooks,
    log: logging.Logger | None = None,
) -> Blob:
    """Compile a model, or restore it from the cache."""

    def build() -> Blob:
        with no_collections():
            from qcompiler.compiling.driver import compile_file  # It imports xDSL.

            return compile_file(source, name, options, registry, hooks)

    if not options.uses_cache or hooks.watch:
        return build()
    from qcompiler.compiling.cache import cached

    file, _ = as_file(source)
    blob = cached(read_model(file), map_model(file), options, registry, build, log)
    return replace(blob, manifest=replace(blob.manifest, model=name))


def warn_of_surprise(node: NodeInfo, index: int, subgraph: int = 0) -> None:
    """Warn of what the list of supported ops would not lead one to expect."""
    place = f"node {index} of subgraph {subgraph}" if subgraph else f"node {index}"
    if node.refusal and node.refusal.rule in ("fits-tcm", "kernel"):
        text = f"{place} runs on the CPU: {node.refusal.offense}"
        warnings.warn(text, FallbackWarning, stacklevel=4)
    elif node.inexact and node.inexact.startswith("fold relu"):
        text = f"{place} may give other results: {node.inexact}"
        warnings.warn(text, InexactWarning, stacklevel=4)


def _warn_of_idle_options(options: CompileOptions, manifest: Manifest) -> None:
    """One script often serves many models, so these are no errors."""
    ops = {node.op for graph in manifest.graphs for node in graph.nodes}
    nodes = range(len(manifest.graphs[0].nodes))
    if absent := [op for op in options.skip_ops if op not in ops]:
        _log.warning("skip_ops names %s, and the model has only %s", absent, sorted(ops))
    if beyond := [index for index in options.skip_nodes if index not in nodes]:
        _log.warning("skip_nodes names %s, and the model has %d nodes", beyond, len(nodes))
    if bool(options.cache_dir) != bool(options.model_token):
        _log.warning("nothing is cached: that takes both cache_dir and model_token")
