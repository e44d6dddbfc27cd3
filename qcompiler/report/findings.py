"""Why a model is slow, in plain words.

A cost is measured by simulating the same schedule with the cause taken away.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from textwrap import fill
from typing import NamedTuple

from msgspec.structs import replace

from qcompiler.report.analysis import Analysis, Part, Task
from qcompiler.report.markup import Html, card, tag
from qcompiler.report.text import counted, duration, printable, size
from qcompiler.runtime.program import Launch, Purpose, Transfer, Unit
from qcompiler.runtime.timing.simulation import simulate

_LEAST_SHARE = 0.02
_NOTABLE_PADDING = 0.2
_MOST_NODES = 8


@dataclass(frozen=True)
class Finding:
    kind: str
    title: str
    detail: str
    cost_ms: float | None
    """What the latency would lose without the cause. None for fallbacks: no CPU is modelled."""
    share: float
    """Of the latency or, for fallbacks, of the model's operations."""
    nodes: tuple[int, ...]
    """The nodes at fault, the worst first."""

    @property
    def _cost(self) -> tuple[str, str]:
        share = f"{self.share:.0%}" if self.share >= 0.005 else "<1%"
        if self.cost_ms is None:
            return "CPU", f"{share} of ops"
        return duration(self.cost_ms), share


class Remedy(NamedTuple):
    text: str
    saved_ms: float = 0.0
    """By a compile with more TCM, whose tiles are larger as well."""


class Findings(list[Finding]):
    """Fallbacks first, then the costliest. Units work side by side, so costs do not add up."""

    def __str__(self) -> str:
        return "\n\n".join(map(_text, self)) or "Nothing stands out."

    def _repr_html_(self) -> str:
        return card(self._html())

    def _html(self, brief: bool = False) -> Html:
        items = [_html(finding, brief) for finding in self]
        return tag("ol.findings", items) if items else tag("p.hint", "Nothing stands out.")


def _text(finding: Finding) -> str:
    nodes = ", ".join(map(str, finding.nodes[:_MOST_NODES]))
    more = "..." if finding.nodes[_MOST_NODES:] else ""
    detail = printable(finding.detail) + (f" Nodes: {nodes}{more}" if nodes else "")
    title = "{} [{}, {}]".format(printable(finding.title), *finding._cost)
    return f"{title}\n{fill(detail, 96, initial_indent='  ', subsequent_indent='  ')}"


def _html(finding: Finding, brief: bool) -> Html:
    cost, share = finding._cost
    meter = tag("span.meter", tag("span", style=f"width:{min(finding.share, 1):.1%}"))
    chips = [tag("button.chip", node, data_node=node) for node in finding.nodes[:_MOST_NODES]]
    rest = len(finding.nodes) - len(chips)
    nodes = tag("span.chips", chips, f" +{rest}" if rest else None)
    detail = None if brief else tag("p", finding.detail, " ", nodes)
    return tag(
        f"li.{finding.kind}-finding",
        tag("div.cost", tag("b", cost), tag("span", share), meter),
        tag("div", tag("strong", finding.title), detail),
    )


def _large(count: int) -> str:
    for word, scale in (("billion", 1e9), ("million", 1e6)):
        if count >= scale:
            return f"{count / scale:,.1f} {word}"
    return f"{count:,}"


def find(analysis: Analysis, spill_remedy: Callable[[], Remedy]) -> Findings:
    finder = _Finder(analysis)
    timed = [
        finder.spills(spill_remedy),
        finder.padding(),
        finder.weights(),
        finder.edges(),
        finder.layouts(),
        *finder.kernels(),
        finder.handovers(),
        finder.launches(),
        finder.calls(),
    ]
    notable = [f for f in timed if f and (f.share >= _LEAST_SHARE or f.kind == "spills")]
    return Findings([*finder.fallbacks(), *sorted(notable, key=lambda finding: -finding.share)])


class _Finder:
    def __init__(self, analysis: Analysis) -> None:
        self._analysis, self._summary = analysis, analysis.summary
        self._nodes = analysis.graph.nodes

    def fallbacks(self) -> Iterator[Finding]:
        fallbacks = {fallback.node: fallback for fallback in self._summary.fallbacks}
        for blocker in self._summary.blockers:
            first, count = fallbacks[blocker.nodes[0]], len(blocker.nodes)
            who = f"Node {first.node} ({first.op}) falls" if count == 1 else ""
            title = f"{who or f'{count} {first.op} nodes fall'} back to the CPU"
            detail = f"{first.requirement} In node {first.node}, {first.offense}. {first.remedy}"
            yield Finding("fallback", title, detail, None, blocker.share, blocker.nodes)

    def spills(self, find_remedy: Callable[[], Remedy]) -> Finding | None:
        summary, purposes = self._summary, (Purpose.SPILL, Purpose.FILL, Purpose.RELOAD)
        reloaded = sum(
            part.ddr_bytes[index]
            for part in self._analysis.parts
            for index, task in enumerate(part.program.tasks)
            if task.purpose == Purpose.RELOAD
        )
        if not (summary.tcm_size_bytes and (summary.spill_bytes or reloaded)):
            return None
        moved = []
        if summary.spill_bytes:
            moved.append(f"{size(summary.spill_bytes)} of results spill to DDR")
        if reloaded:
            moved.append(f"{size(reloaded)} of weights are loaded again")
        title = f"{size(summary.tcm_size_bytes)} of TCM is too little: {' and '.join(moved)}"
        text, saved_ms = find_remedy()
        found = self._without("spills", title, text, lambda _, task: task.purpose in purposes)
        return self._finding("spills", title, text, max(found.cost_ms or 0, saved_ms), found.nodes)

    def padding(self) -> Finding | None:
        analysis = self._analysis
        wasteful = {n: share for n, share in analysis.padding.items() if share >= _NOTABLE_PADDING}
        if not wasteful:
            return None

        def unpadded(part: Part, index: int, task: Task) -> float:
            if task.unit != Unit.HMX or not isinstance(task, Launch):
                return task.cycles
            machine, kind = part.program.machine, part.program.formats[task.inputs[0].format].type
            integer_rate = machine.hmx_int16_macs if kind.size == 2 else machine.hmx_int8_macs
            wasted = analysis.hmx_macs[part.number][index] * wasteful.get(part.node_of(task), 0)
            rate = machine.hmx_fp16_macs if kind.is_float else integer_rate
            return max(task.cycles - wasted / rate, 0.0)

        nodes = sorted(wasteful, key=lambda n: -wasteful[n] * analysis.costs[n].busy[Unit.HMX])
        worst = self._nodes[nodes[0]]
        title = (
            f"Node {worst.index} ({worst.op}) wastes {wasteful[worst.index]:.0%} "
            "of the matrix unit on padding"
        )
        if nodes[1:]:
            title += f"; {len(nodes) - 1} more waste{'' if nodes[2:] else 's'} a fifth or over"
        detail = (
            f"HMX works on whole blocks of pixels and of 32 channels, and this result is "
            f"{analysis.shape_of(worst)}. Channel counts that are multiples of 32, and heights "
            "and widths that are multiples of 8, waste nothing."
        )
        return self._finding("padding", title, detail, analysis.saved_ms(unpadded), nodes)

    def weights(self) -> Finding:
        def chosen(part: Part, task: Task) -> bool:
            is_load = task.purpose == Purpose.LOAD
            return is_load and isinstance(task, Transfer) and part.is_constant(task.source)

        title = f"The NPU waits for {self._moved(chosen)} of weights to arrive from DDR"
        detail = "Each run loads them all. Only fewer or narrower weights shorten this."
        return self._without("weights", title, detail, chosen)

    def edges(self) -> Finding:
        def chosen(part: Part, task: Task) -> bool:
            is_edge = task.purpose in (Purpose.LOAD, Purpose.STORE)
            return is_edge and isinstance(task, Transfer) and not part.is_constant(task.source)

        title = f"The NPU waits for {self._moved(chosen)} of inputs and outputs to cross DDR"
        detail = "Smaller or quantized tensors at the edges of each partition shorten this."
        return self._without("edges", title, detail, chosen)

    def layouts(self) -> Finding:
        title = "Copying tensors between layouts and tiles holds other work up"
        detail = "A kernel needs its input in another layout, or in one piece."
        return self._without("layouts", title, detail, lambda _, t: t.purpose == Purpose.LAYOUT)

    def kernels(self) -> Iterator[Finding]:
        """Blame the two kinds of op that compute for longest on the critical path."""
        critical: dict[str, float] = {}
        for node, cost in zip(self._nodes, self._analysis.costs, strict=True):
            critical[node.op] = critical.get(node.op, 0.0) + cost.critical.compute
        return map(self._kernel, sorted(critical, key=lambda op: -critical[op])[:2])

    def _kernel(self, op: str) -> Finding:
        costs = self._analysis.costs
        nodes = [node for node in self._nodes if node.op == op and costs[node.index].units]
        launches = sum((costs[node.index].units for node in nodes), Counter[str]())
        units = " and ".join(sorted(launches))
        macs = sum(node.macs for node in nodes)
        work = (
            f"{_large(macs)} multiply-accumulates" if macs else "the time of the kernels themselves"
        )
        detail = f"This is {work}, in {counted(launches.total(), 'launch', 'launches')}."
        if macs and self._summary.backend == "htp" and "HMX" not in launches:
            detail += " None of it uses the matrix unit, which is many times faster."
        return self._without(
            "compute",
            f"{counted(len(nodes), f'{op} node')} compute{'' if nodes[1:] else 's'} on {units}",
            detail,
            lambda part, task: (
                task.purpose == Purpose.COMPUTE and self._nodes[part.node_of(task)].op == op
            ),
        )

    def launches(self) -> Finding:
        def sooner(part: Part, _: int, task: Task) -> float:
            machine = part.program.machine
            start = machine.launch_cycles if isinstance(task, Launch) else machine.dma_start_cycles
            return max(task.cycles - start, 0.0)

        costs = self._analysis.costs
        count = sum(len(cost.tasks) for cost in costs)
        nodes = [n for n, cost in enumerate(costs) if cost.tasks]
        nodes.sort(key=lambda node: -len(costs[node].tasks))
        title = f"Starting {count:,} kernels and transfers takes time of its own"
        detail = "Each has a fixed cost, however little it does. Fewer, larger ops and tiles help."
        return self._finding("launches", title, detail, self._analysis.saved_ms(sooner), nodes)

    def handovers(self) -> Finding:
        costs, parts = self._analysis.costs, self._analysis.parts
        saved = sum(
            part.timeline.latency_ms - simulate(replace(part.program, machine=prompt)).latency_ms
            for part in parts
            for prompt in [part.program.machine._replace(sync_cycles=0)]
        )
        nodes = [node for node, cost in enumerate(costs) if cost.critical.waiting]
        nodes.sort(key=lambda node: -costs[node].critical.waiting)
        title = "Units stand idle between steps that depend on each other"
        detail = (
            "A task starts some time after the one that it waits for ends, and no other work "
            "fills the gap. Fewer, larger layers and tiles help."
        )
        return self._finding("handovers", title, detail, saved, nodes)

    def calls(self) -> Finding:
        count = self._summary.partitions
        title = "Calling the NPU has a fixed cost"
        detail = "Every run pays it, whatever the model. A larger batch spreads it over more work."
        if count > 1:
            title = f"The model is cut into {count} partitions, and each call has a fixed cost"
            detail = "Ending the fallbacks between them would leave one call."
        return self._finding("calls", title, detail, self._analysis.fixed_ms, ())

    def _moved(self, chosen: Callable[[Part, Task], bool]) -> str:
        return size(
            sum(
                moved
                for part in self._analysis.parts
                for task, moved in zip(part.program.tasks, part.ddr_bytes, strict=True)
                if chosen(part, task)
            )
        )

    def _without(
        self, kind: str, title: str, detail: str, chosen: Callable[[Part, Task], bool]
    ) -> Finding:
        """Cost the chosen tasks, by letting them take no time."""
        blame: dict[int, float] = {}

        def cycles(part: Part, _: int, task: Task) -> float:
            if not chosen(part, task):
                return task.cycles
            blame[part.node_of(task)] = blame.get(part.node_of(task), 0.0) + task.cycles
            return 0.0

        saved = self._analysis.saved_ms(cycles)
        return self._finding(kind, title, detail, saved, sorted(blame, key=lambda n: -blame[n]))

    def _finding(
        self, kind: str, title: str, detail: str, cost_ms: float, nodes: Iterable[int]
    ) -> Finding:
        latency = self._summary.latency_ms
        return Finding(kind, title, detail, cost_ms, latency and cost_ms / latency, tuple(nodes))
