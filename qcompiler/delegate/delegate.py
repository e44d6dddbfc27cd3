"""`QnnDelegate`: Qualcomm's Java interface, for LiteRT's Python interpreter."""

import logging
import os
import threading
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

from msgspec import structs

from qcompiler.compiling.compiler import warn_of_surprise
from qcompiler.delegate.device import Client
from qcompiler.delegate.enums import BackendType, Capability, GraphPriority, LogLevel
from qcompiler.delegate.options import Options, checked, compile_options
from qcompiler.delegate.partition import extract
from qcompiler.delegate.planning import Plan, plan
from qcompiler.delegate.profiler import Profiler
from qcompiler.delegate.subgraph import DelegateData, QnnSubgraph
from qcompiler.errors import ExecutionError
from qcompiler.litert.bridge import Delegate
from qcompiler.litert.corrections import correct_kernels
from qcompiler.litert.graph import DelegateParams, LiveGraph
from qcompiler.report.summary import Summary, summarize
from qcompiler.running.packages import DeferredRegistry, registry_of
from qcompiler.runtime.manifest import Graph, Manifest, Refusal
from qcompiler.runtime.memory import Workspace
from qcompiler.runtime.profile import Level
from qcompiler.targets import list_targets, load_target

_NAME = "TfLiteQnnDelegate"
_API_VERSION = (1, 0, 0)
_PROFILE_LEVELS: tuple[Level | None, ...] = (None, "basic", "detailed", "linting")
_LOG_LEVELS = (logging.CRITICAL + 1, logging.ERROR, logging.WARNING, logging.INFO, logging.DEBUG, 1)


class _Applying(NamedTuple):
    """LiteRT goes through an interpreter's subgraphs in order, on one thread."""

    plan: Plan
    graph: Graph | None
    taken: frozenset[int]


class QnnDelegate(Delegate):
    """Give it to `Interpreter(experimental_delegates=[...])`. Several interpreters may share it."""

    def __init__(self, options: Options) -> None:
        self.options = options = checked(options)
        self.subgraphs: list[QnnSubgraph] = []
        """One for each partition of the latest interpreter."""
        log = _logger(options.log_level)
        self._compile_options = settings = compile_options(options, log)
        is_htp = options.backend_type == BackendType.HTP_BACKEND
        is_dsp = options.backend_type == BackendType.DSP_BACKEND
        registry = registry_of(settings.op_packages) if settings.op_packages else DeferredRegistry()
        client = Client(
            settings.chip,
            options.htp_device_id if is_htp else 0,
            settings.performance_mode,
            bool(
                options.htp_perf_ctrl_strategy
                if is_htp
                else is_dsp and options.dsp_perf_ctrl_strategy
            ),
            options.graph_priority or GraphPriority.QNN_PRIORITY_NORMAL,
        )
        profiler = Profiler(_PROFILE_LEVELS[options.profiling], settings.chip)
        self._data = DelegateData(registry, client, profiler, log, options.threads, Workspace())
        self._kernels: weakref.WeakSet[QnnSubgraph] = weakref.WeakSet()
        self._applying: dict[int, _Applying] = {}
        self._manifest: Manifest | None = None
        self._partitions = 0
        self._is_closed = False
        super().__init__(_NAME)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the vote and all that was compiled. Its interpreters then refuse to run."""
        self._is_closed = True
        self._data.client.leave()
        for kernel in list(self._kernels):
            kernel.free()
        self.subgraphs, self._applying, self._manifest = [], {}, None

    def get_native_handle(self) -> int:
        """Return the address of the `TfLiteDelegate`, or 0 once it is closed."""
        return 0 if self._is_closed else self._get_native_delegate_pointer()

    @staticmethod
    def get_version() -> list[int]:
        """Return the major, minor and patch version of this interface."""
        return list(_API_VERSION)

    def is_available(self) -> bool:
        return not self._is_closed

    @staticmethod
    def check_capability(capability: int, target: str | os.PathLike[str] | None = None) -> bool:
        """Tell whether a target has a runtime; without a target, whether any built-in one has."""
        chips = list_targets() if target is None else [load_target(target)]
        htps = [chip for chip in chips if chip.backend == "htp"]
        return {
            Capability.HTP_RUNTIME_QUANTIZED.value: bool(htps),
            Capability.HTP_RUNTIME_FP16.value: any(chip.machine.has_fp16 for chip in htps),
            Capability.GPU_RUNTIME.value: True,
            Capability.DSP_RUNTIME.value: any(chip.backend == "dsp" for chip in chips),
        }.get(capability, False)

    def performance_vote(self) -> None:
        """Vote for the performance mode again. Under automatic control this does nothing."""
        self._data.client.vote(is_held=True)

    def performance_release(self) -> None:
        self._data.client.vote(is_held=False)

    def enable_htp_quick_response(self) -> bool:
        """Shorten calls in burst mode. Return whether some delegate on this HTP has that mode."""
        client = self._data.client
        client.wants_quick_response = not self._is_closed and client.can_respond_quickly()
        return client.wants_quick_response

    def get_profiling_result(self) -> bytes:
        """Return all that was recorded since the last call, for `read_profile`; or no bytes."""
        return self._data.profiler.take()

    @property
    def summary(self) -> Summary | None:
        """That of the latest interpreter's model, at the shapes that it was loaded with."""
        if not self._manifest:
            return None
        # LiteRT draws the partitions: one for each node, if it is to preserve all tensors.
        return replace(summarize(self._manifest), partitions=self._partitions)

    def choose_nodes(self, graph: LiveGraph) -> list[int]:
        if self._is_closed:
            raise ExecutionError("the delegate is closed: make a new one")
        index, thread = graph.subgraph_index(), threading.get_ident()
        # After a resize, LiteRT may apply its delegates again, to that one subgraph.
        earlier = self._applying.get(thread)
        is_next = earlier and index and earlier.plan.addresses[index:][:1] == [graph.address]
        whole = earlier.plan if earlier and is_next else self._plan(graph, is_first=index == 0)
        compiled = next((g for g in whole.blob.manifest.graphs if g.index == index), None)
        chosen = [] if compiled is None else self._choose(graph, compiled, whole.node_ids[index])
        correct_kernels(graph, sorted({*graph.node_indices()} - {*chosen}))
        positions = {node: at for at, node in enumerate(whole.node_ids[index])}
        taken = frozenset(positions[node] for node in chosen)
        self._applying[thread] = _Applying(whole, compiled, taken)
        others = {*whole.addresses} - {graph.address}
        self.subgraphs = [
            kernel for kernel in self.subgraphs if kernel._address in others and kernel._live
        ]
        return chosen

    def create_kernel(self, graph: LiveGraph, params: DelegateParams) -> QnnSubgraph:
        whole, compiled, taken = self._applying[threading.get_ident()]
        assert compiled
        replaced = set(params.nodes_to_replace)
        members = [at for at, node in enumerate(whole.node_ids[compiled.index]) if node in replaced]
        part = extract(whole.model, compiled, members, taken)
        kernel = QnnSubgraph(graph, params, whole, part, self._data)
        self._kernels.add(kernel)
        self.subgraphs.append(kernel)
        return kernel

    def _apply(self, graph: LiveGraph) -> None:
        thread, is_done = threading.get_ident(), True
        try:
            super()._apply(graph)
            is_done = graph.subgraph_index() == len(self._applying[thread].plan.addresses) - 1
        finally:
            if is_done:
                self._applying.pop(thread, None)

    def _report(self, text: str) -> None:
        self._data.log.error("%s", text)

    def _plan(self, graph: LiveGraph, is_first: bool) -> Plan:
        options, data = self._compile_options, self._data
        has_own_precision = options.backend == "gpu" and not self.options.gpu_precision
        with graph.subgraphs() as graphs:
            whole = plan(graphs, options, data.registry, data.log, has_own_precision)
        if is_first:
            self._manifest = whole.blob.manifest
        return whole

    def _choose(self, graph: LiveGraph, compiled: Graph, ids: Sequence[int]) -> list[int]:
        log = self._data.log
        for node in compiled.nodes:
            warn_of_surprise(node, ids[node.index])
            if why := node.refusal:
                reason = f"{why.offense}. {why.requirement} {why.remedy} [{why.rule}]"
                log.info("node %d (%s) stays on the CPU: %s", ids[node.index], node.op, reason)
        chosen = [ids[node.index] for node in compiled.nodes if node.partition is not None]
        parts = [params.nodes_to_replace for params in graph.preview(chosen)] if chosen else []
        # LiteRT may begin with the NPU where the compiler begins with the CPU, and cut once more.
        while 0 < self.options.max_partitions < len(parts):
            dropped = min(parts, key=len)
            self._drop(compiled, [ids.index(node) for node in dropped], len(parts))
            log.info("nodes %s stay on the CPU: there are too many partitions", list(dropped))
            chosen = sorted(set(chosen) - set(dropped))
            parts = [params.nodes_to_replace for params in graph.preview(chosen)]
        if compiled.index == 0:
            self._partitions = len(parts)
        counts = len(chosen), len(ids), len(parts)
        log.info(
            "%s delegate: %d nodes delegated out of %d nodes with %d partitions.", _NAME, *counts
        )
        for nodes in parts:
            log.debug("subgraph %d has the partition %s", compiled.index, list(nodes))
        return chosen

    def _drop(self, compiled: Graph, positions: Sequence[int], partitions: int) -> None:
        """Have the summary tell of nodes that were compiled, and then left to the CPU."""
        refusal = Refusal(
            "max-partitions",
            "Its partition must be among the largest that max_partitions allows.",
            f"LiteRT makes {partitions} partitions",
            "Raise max_partitions.",
        )
        if self._manifest and compiled.index == 0:
            main, *others = self._manifest.graphs
            nodes = [
                structs.replace(n, partition=None, refusal=refusal) if n.index in positions else n
                for n in main.nodes
            ]
            graphs = [structs.replace(main, nodes=nodes), *others]
            self._manifest = structs.replace(self._manifest, graphs=graphs)


def _logger(level: LogLevel) -> logging.Logger:
    """Return a logger with a level of its own, that feeds the handlers of `qcompiler.delegate`."""
    log = logging.Logger(__package__, _LOG_LEVELS[level])
    log.parent = logging.getLogger(__package__)
    if not log.hasHandlers():
        log.addHandler(logging.StreamHandler())
    return log
