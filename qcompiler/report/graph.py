"""The source graph, one node to a row, with its edges drawn as a version history's are."""

from collections.abc import Iterator
from typing import NamedTuple

from qcompiler.report.analysis import Analysis
from qcompiler.report.markup import Html, card, layer, tag
from qcompiler.report.overview import bar
from qcompiler.report.text import duration, table, without_names
from qcompiler.runtime.manifest import NodeInfo

_ROW, _LANE, _MOST_WIDTH = 24, 12, 96
_TALLEST = 240
"""On a narrow page a row takes several lines, and its edges must reach the next."""


class _Row(NamedTuple):
    """A lane carries one node's results down to their last reader."""

    lane: int
    reads: list[int]
    passing: list[int]
    is_read: bool


class GraphPicture:
    """The nodes in order, with their partitions, their times and the reasons for fallbacks."""

    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis

    def __repr__(self) -> str:
        return table(
            (n.index, n.op, _place(n), n.refusal.offense if n.refusal else "")
            for n in self._analysis.graph.nodes
        )

    def _repr_html_(self) -> str:
        return card(self._html())

    def _html(self) -> Html:
        analysis = self._analysis
        rows = list(_rows(analysis))
        lanes = 1 + max((max([row.lane, *row.reads, *row.passing]) for row in rows), default=0)
        longest = max((cost.critical.total for cost in analysis.costs), default=0.0)
        width = round(16 + (lanes - 1) * min(_LANE, _MOST_WIDTH / lanes))
        lines = []
        for node, row, cost in zip(analysis.graph.nodes, rows, analysis.costs, strict=True):
            if node.refusal:
                rest = tag("span.reason", without_names(why := node.refusal.offense), title=why)
            else:
                units = tag("span.units", analysis.runs_on(node))
                rest = tag("span.work", units, bar(vars(cost.critical), longest))
            time = analysis.node_ms[node.index]
            is_new = not node.index or _place(analysis.graph.nodes[node.index - 1]) != _place(node)
            kind = "cpu" if node.partition is None else f"npu{node.partition % 2}"
            cells = (
                tag("span.place", _place(node) if is_new else ""),
                tag("span.edges", _edges(row, lanes, width)),
                tag("span.op", tag("span.index", node.index), node.op),
                layer(analysis.layers[node.index], node.name),
                tag("span.shape", analysis.shape_of(node)),
                rest,
                tag("span.time", duration(time) if time else ""),
            )
            lines.append(tag(f"div.row.{kind}", cells, data_node=node.index))
        return tag("div.graph.scroll", lines, style=f"--edges:{width}px")


def _place(node: NodeInfo) -> str:
    return "CPU" if node.partition is None else f"partition {node.partition}"


def _rows(analysis: Analysis) -> Iterator[_Row]:
    graph = analysis.dataflow
    last_reader = {source: max(readers) for source, readers in graph.succ.items() if readers}
    lane_of: dict[int, int] = {}
    for index, read in graph.pred.items():
        reads = sorted(lane_of[source] for source in read)
        for source in read:
            if last_reader[source] == index:
                del lane_of[source]
        passing = sorted(lane_of.values())
        lane = min({*range(len(passing) + 1)} - {*passing})
        if index in last_reader:
            lane_of[index] = lane
        yield _Row(lane, reads, passing, index in last_reader)


def _edges(row: _Row, lanes: int, width: int) -> Html:
    step = min(_LANE, _MOST_WIDTH / lanes)
    middle = _ROW // 2

    def x(lane: int) -> int:
        return round(8 + lane * step)

    own = x(row.lane)
    strokes = [f"M{at} 0V{_TALLEST}" for at in dict.fromkeys(map(x, row.passing))]
    strokes += [f"M{at} 0Q{at} {middle} {own} {middle}" for at in dict.fromkeys(map(x, row.reads))]
    strokes += [f"M{own} {middle}V{_TALLEST}"] * row.is_read
    dot = tag("path.dot", d=f"M{own} {middle}v0")  # A circle would be squeezed with the lanes.
    box = {"viewBox": f"0 0 {width} {_TALLEST}", "preserveAspectRatio": "none"}
    return tag("svg", tag("path", d="".join(strokes)), dot, height=_TALLEST, **box)
