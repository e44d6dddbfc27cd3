"""What became of one source node."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from qcompiler.errors import OptionError
from qcompiler.qhpi.layouts import is_flat, layout_name
from qcompiler.report.analysis import Analysis, TimedPartition
from qcompiler.report.layouts import LayoutPicture
from qcompiler.report.markup import Html, card, joined, prose, tag
from qcompiler.report.overview import LABELS, bar
from qcompiler.report.text import counted, duration, printable, size, table
from qcompiler.runtime.program import Buffer, Format, Launch, Memory, Purpose

_TOPICS = {
    "early_rewrite": "rewrites",
    "late_rewrite": "rewrites",
    "lowering": "rewrites",
    "fold": "rewrites",
    "tile": "tiles",
    "kernel": "kernels",
    "place": "placement",
}
_MOST_TENSORS = 6


class _Result(NamedTuple):
    op: str
    buffer: Buffer
    format: Format


class Story:
    """A node's rewrites, tiles, kernels, layouts, placement and cycles, or why it falls back."""

    def __init__(self, analysis: Analysis, index: int) -> None:
        nodes = analysis.graph.nodes
        if index not in range(len(nodes)):
            raise OptionError(f"there is no node {index!r}: the model has {len(nodes)}")
        self._analysis, self._node = analysis, nodes[int(index)]
        self._cost = analysis.costs[self._node.index]
        self._title = f"Node {self._node.index}: {self._node.op}"

    @cached_property
    def facts(self) -> dict[str, list[str]]:
        """Its sentences, by topic."""
        facts: dict[str, list[str]] = defaultdict(list)
        for topic, text in self._facts():
            facts[topic].append(text)
        return dict(facts)

    def __repr__(self) -> str:
        rows = [
            ("" if position else topic, text)
            for topic, texts in self.facts.items()
            for position, text in enumerate(texts)
        ]
        return f"{printable(f'{self._title} {self._node.name!r}')}\n{table(rows, indent='  ')}"

    def _repr_html_(self) -> str:
        return card(self._html())

    def _html(self) -> Html:
        facts = (
            joined(tag("dt", topic), tag("dd", (tag("p", prose(text)) for text in texts)))
            for topic, texts in self.facts.items()
        )
        time = self._cost.critical
        picture = None
        tiles = [result.format for result in self._results if result.op == self._results[-1].op]
        if tiles and not is_flat((largest := max(tiles, key=_volume)).any_layout):
            picture = LayoutPicture(largest.any_layout, largest.shape, largest.type.size)._html()
        return tag(
            "div.story",
            tag("h3", self._title),
            tag("p.name", self._node.name),
            bar(vars(time), time.total) if time.total else None,
            tag("dl", facts),
            picture and joined(tag("h4", "One tile of its result"), picture),
        )

    def _facts(self) -> Iterator[tuple[str, str]]:
        analysis, node = self._analysis, self._node
        for topic, indices in (("inputs", node.inputs), ("outputs", node.outputs)):
            tensors = [analysis.graph.tensors[index] for index in indices if index >= 0]
            listed = [f"{t.type.lower()} {'x'.join(map(str, t.shape))}".strip() for t in tensors]
            if listed:
                yield (
                    topic,
                    ", ".join(listed[:_MOST_TENSORS]) + ", ..." * (len(listed) > _MOST_TENSORS),
                )
        if node.partition is None:
            is_real = not node.refusal or node.refusal.is_real
            yield "runs on", "the CPU" if is_real else "the NPU, where qcompiler cannot model it"
            if refusal := node.refusal:
                yield "why", refusal.offense
                yield "rule", f"{refusal.requirement} [{refusal.rule}]"
                yield "remedy", refusal.remedy
            return
        part, units = analysis.parts[node.partition], analysis.runs_on(node)
        primary = analysis.fused_into.get(node.index)
        places = {"fused": f"the tasks of node {primary}", "no work": "nothing: it needs no task"}
        yield "runs on", f"{places.get(units, units)}, in partition {node.partition}"
        for note in analysis.notes.get(node.index, ()):
            yield _TOPICS.get(note.stage, note.stage), note.text
        yield from self._memory()
        yield from self._time(part)

    @cached_property
    def _results(self) -> list[_Result]:
        if self._node.partition is None:
            return []
        program = self._analysis.parts[self._node.partition].program
        tasks = (program.tasks[index] for index in self._cost.tasks)
        launches = (t for t in tasks if isinstance(t, Launch) and t.purpose == Purpose.COMPUTE)
        written = ((launch.op, program.buffers[launch.outputs[0]]) for launch in launches)
        return [_Result(op, buffer, program.formats[buffer.format]) for op, buffer in written]

    def _memory(self) -> Iterator[tuple[str, str]]:
        if layouts := dict.fromkeys(layout_name(r.format.any_layout) for r in self._results):
            yield "layouts", f"results in {', '.join(layouts)}"
        if in_tcm := [r.buffer for r in self._results if r.buffer.memory == Memory.TCM]:
            low, high = min(b.offset for b in in_tcm), max(b.offset + b.size for b in in_tcm)
            each = f"of {'up to ' * (len(in_tcm) > 1)}{size(max(b.size for b in in_tcm))}"
            where = f"in TCM, between {low:#x} and {high:#x}"
            yield "placement", f"{counted(len(in_tcm), 'result')} {each} {where}"
        if in_ddr := len(self._results) - len(in_tcm):
            yield "placement", f"{counted(in_ddr, 'result')} written straight to DDR"
        if self._cost.ddr_bytes:
            spills = self._cost.spill_bytes
            spilled = f", with {size(spills)} spilled" if spills else ""
            yield "DDR", f"{size(self._cost.ddr_bytes)} read and written{spilled}"

    def _time(self, part: TimedPartition) -> Iterator[tuple[str, str]]:
        time, macs = self._cost.critical, self._node.macs
        if macs:
            padding = self._analysis.padding.get(self._node.index)
            wasted = f"; {padding:.0%} of what HMX does is padding" if padding else ""
            yield "work", f"{macs:,} multiply-accumulates{wasted}"
        if time.total:
            length = duration(part.microseconds(time.total) / 1e3)
            split = (f"{LABELS[kind]} {value:,.0f}" for kind, value in vars(time).items() if value)
            yield (
                "cycles",
                f"{self._cost.cycles:,} ({length}) of the critical path: {', '.join(split)}",
            )
        elif self._cost.tasks:
            yield "cycles", "none of the critical path: other work hides it"
        if busy := self._cost.busy:
            name = (lambda unit: unit.name) if part.program.machine.tcm_bytes else lambda _: "GPU"
            yield "busy", ", ".join(f"{name(u)} {busy[u]:,.0f} cycles" for u in sorted(busy))


def _volume(stored: Format) -> int:
    return stored.definition.nbytes
