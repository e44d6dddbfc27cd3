"""A compiled model: running it, saving it and loading it."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, cast

from qcompiler.errors import PackageError
from qcompiler.qhpi import DEFAULT_PACKAGE, Array
from qcompiler.qhpi.package import Registry
from qcompiler.running.options import RunOptions
from qcompiler.running.packages import PackageSource, listed, portable, registry_of
from qcompiler.running.tensors import Inputs, TensorSpec, arrange, spec_of
from qcompiler.runtime.blob import Blob, blob_chunks, read_blob, write_blob
from qcompiler.runtime.manifest import Entry, Graph, Manifest, find_signature

if TYPE_CHECKING:
    from qcompiler.report.origin import Origin
    from qcompiler.report.summary import Summary
    from qcompiler.report.views import Report
    from qcompiler.running.inner import InnerTensor, Probe
    from qcompiler.running.kept import Kept
    from qcompiler.running.runner import Runner

_CORES = os.cpu_count() or 1


class Context:
    """What `compile` and `load` return. Several threads may call it."""

    def __init__(
        self,
        blob: Blob,
        registry: Registry,
        instruction_set: str | None = None,
        origin: "Origin | None" = None,
        op_packages: Iterable[PackageSource] = (),
    ) -> None:
        self._blob = blob
        self._registry = registry
        self._instruction_set = instruction_set
        self._calls: dict[str | None, tuple[Graph, list[TensorSpec], dict[str, int]]] = {}
        self._origin = origin
        self._kept: Kept | None = None
        is_built_in = blob.manifest.packages.keys() <= {DEFAULT_PACKAGE}
        self._op_packages = [] if is_built_in else [*map(portable, listed(op_packages))]

    def __reduce__(self) -> tuple[Callable[[bytes], "Context"], tuple[bytes]]:
        """Pickle as the blob, with the op packages that it needs. A model's state stays behind."""
        return partial(load, op_packages=self._op_packages), (self.to_bytes(),)

    def __repr__(self) -> str:
        return f"<Context of {self._blob.manifest.model} for {self._blob.manifest.target}>"

    def _repr_html_(self) -> str:
        return self.report._repr_html_()

    @cached_property
    def _runner(self) -> "Runner":
        """A compile alone need not import the executor. Of two threads' runners, one is kept."""
        from qcompiler.running.runner import Runner

        made = Runner(self._blob, self._registry, self._instruction_set)
        return cast(Runner, vars(self).setdefault("_runner", made))

    @cached_property
    def report(self) -> "Report":
        """Findings, tables, pictures and the IR, for a notebook or for one HTML file."""
        from qcompiler.report.views import Report

        return Report(self._blob.manifest, self.summary, self._origin)

    @cached_property
    def summary(self) -> "Summary":
        """What runs where, how long it takes and what it moves, for the main subgraph.

        Its `signatures` give each signature's latency.
        """
        return self.signature_summary(None)

    @property
    def manifest(self) -> Manifest:
        """The blob's own records: graphs, nodes and programs. They may change between releases."""
        return self._blob.manifest

    @property
    def inputs(self) -> list[TensorSpec]:
        return self.signature_inputs(None)

    @property
    def outputs(self) -> list[TensorSpec]:
        return self.signature_outputs(None)

    @property
    def signatures(self) -> list[str]:
        return [entry.key for entry in self._blob.manifest.signatures]

    def signature_summary(self, signature: str | None) -> "Summary":
        from qcompiler.report.summary import summarize

        return summarize(self._blob.manifest, signature)

    def signature_report(self, signature: str | None) -> "Report":
        return self.report if signature is None else self.report.only(signature)

    def signature_inputs(self, signature: str | None) -> list[TensorSpec]:
        graph, entry = self._find(signature)
        names = {at: name for name, at in entry.inputs.items()} if entry and signature else {}
        return [spec_of(graph.tensors[index], names.get(index)) for index in graph.inputs]

    def signature_outputs(self, signature: str | None) -> list[TensorSpec]:
        graph, entry = self._find(signature)
        named = _named_outputs(graph, entry.outputs if entry and signature else {})
        return [spec_of(graph.tensors[index], name) for index, name in named]

    def run(
        self,
        inputs: Inputs,
        *,
        signature: str | None = None,
        threads: int | None = None,
        checked: bool = False,
        seed: int = 0,
        cpu_kernels: str = "auto",
    ) -> list[Array]:
        """Run on arrays in input order, or by name, and return new arrays in output order.

        `threads` are the host's, all of them by default; results do not depend on them. `checked`
        poisons free memory, checks every access against the plan, and takes the tasks in a random
        legal order, from `seed`. `cpu_kernels` are LiteRT's for the nodes that fall back:
        reference, optimized, default, or auto: reference for integers and default for the rest.
        """
        graph, arrays = self._arranged(inputs, signature)
        if self._kept:
            self._kept.note_run(graph, arrays)
        count = _CORES if threads is None else threads
        outputs = self._runner.run(graph, arrays, RunOptions(count, checked, seed, cpu_kernels))
        if signature and (entry := self._find(signature)[1]):
            further = _named_outputs(graph, entry.outputs)[len(outputs) :]
            outputs += [outputs[graph.outputs.index(index)].copy() for index, _ in further]
        return outputs

    def keep(self, names: Iterable[str] | Mapping[str, str] | None = None) -> dict[str, Array]:
        """Keep inputs, such as a KV cache, in the context. Return their arrays, which start at 0.

        `names` maps each input to the output that replaces it, or lists those whose outputs have
        the same name. By default it is all such inputs, and all that are updated in place. `run`
        may then leave them out, and returns the kept arrays themselves, which the next run changes.
        """
        from qcompiler.running.kept import Kept

        self._kept = Kept(self._blob.manifest, self._registry, names)
        self._runner.keep(self._kept.slots)
        return dict(self._kept.arrays)

    def reset(self) -> None:
        """Forget the state, such as an LSTM's or a kept cache, that lasts from run to run."""
        self._runner.reset()
        if self._kept:
            self._kept.reset()

    def inner_tensors(
        self, inputs: Inputs, *, signature: str | None = None, checked: bool = False
    ) -> "list[InnerTensor]":
        """Run the same schedule from a fresh state, and return every node's results in order."""
        _, arrays, probe = self.probe(inputs, signature)
        return probe.read(arrays, RunOptions(_CORES, checked))

    def probe(self, inputs: Inputs, signature: str | None) -> tuple[Graph, list[Array], "Probe"]:
        """For `verify`: a signature's graph, its inputs in order, and a reader of its tensors."""
        from qcompiler.running.inner import Probe

        graph, arrays = self._arranged(inputs, signature)
        return graph, arrays, Probe(self._blob, self._registry, graph, self._instruction_set)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the context blob. The file appears whole or not at all."""
        write_blob(self._blob, path)

    def to_bytes(self) -> bytes:
        return b"".join(blob_chunks(self._blob))

    def _arranged(self, inputs: Inputs, signature: str | None) -> tuple[Graph, list[Array]]:
        if signature not in self._calls:
            graph, entry = self._find(signature)
            names = entry.inputs.items() if entry else ()
            aliases = {name: graph.inputs.index(at) for name, at in names if at in graph.inputs}
            self._calls[signature] = graph, self.signature_inputs(signature), aliases
        graph, specs, aliases = self._calls[signature]
        if not self._kept:
            return graph, arrange(inputs, specs, aliases)
        slots = self._kept.slots.get(graph.index, ())
        kept = {graph.inputs.index(slot.input): slot.array for slot in slots}
        return graph, arrange(inputs, specs, aliases, kept)

    def _find(self, signature: str | None) -> tuple[Graph, Entry | None]:
        return find_signature(self._blob.manifest, signature)


def load(
    blob: str | os.PathLike[str] | bytes,
    *,
    op_packages: Iterable[PackageSource] = (),
    instruction_set: str | None = None,
) -> Context:
    """Open a context blob, given as a path or as bytes, with the op packages that it needs.

    `instruction_set` is amx, avx512vnni, avx512, avxvnni, avx2, portable or numpy, else the best.
    """
    if instruction_set is not None:
        from qcompiler.runtime.executor import choose_instruction_set

        choose_instruction_set(instruction_set)
    op_packages = listed(op_packages)
    opened, registry = read_blob(blob), registry_of(op_packages)
    for name, version in opened.manifest.packages.items():
        registry.discover(name=name)
        if name not in registry.packages:
            raise PackageError(
                f"the blob needs the op package {name!r}, version {version}: "
                "give it in op_packages (--op-package)"
            )
        given = registry.packages[name].version
        earlier = map(str, range(1, int(given))) if name == DEFAULT_PACKAGE else ()
        if version not in (given, *earlier):
            raise PackageError(
                f"the blob needs version {version} of the op package {name!r}, not {given}: "
                "give that version, or compile the model again"
            )
    return Context(opened, registry, instruction_set, op_packages=op_packages)


def _named_outputs(graph: Graph, names: dict[str, int]) -> list[tuple[int, str | None]]:
    """Give each output a signature's name. A further name for one adds an output at the end."""
    unused: dict[int, list[str]] = {index: [] for index in graph.outputs}
    for name, index in names.items():
        unused.get(index, []).append(name)
    named = [(index, unused[index].pop(0) if unused[index] else None) for index in graph.outputs]
    return named + [(index, name) for index, further in unused.items() for name in further]
