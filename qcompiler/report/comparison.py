"""Two compiles, side by side."""

from typing import Any, Protocol

from qcompiler.report.figures import Figures
from qcompiler.report.markup import card, tag
from qcompiler.report.records import Records, cell_text
from qcompiler.report.text import table
from qcompiler.report.views import Report

_FIGURES = {
    "latency_ms": "latency",
    "npu_ms": "on the NPU",
    "cpu_ms": "on the CPU (rough)",
    "latency_is_partial": "uses the CPU",
    "cycles": "cycles",
    "lower_bound_cycles": "lower bound",
    "nodes_delegated": "nodes delegated",
    "partitions": "partitions",
    "ddr_read_bytes": "DDR read",
    "ddr_write_bytes": "DDR written",
    "spill_bytes": "spilled",
    "tcm_peak_bytes": "TCM at the peak",
    "tcm_size_bytes": "TCM",
}
_MOST_NODES = 10


class Compiled(Protocol):
    """A context."""

    @property
    def summary(self) -> Figures: ...

    @property
    def report(self) -> Report: ...


class Comparison:
    """What `compare` returns. It shows the figures, and the nodes that changed most."""

    def __init__(self, before: Compiled, after: Compiled) -> None:
        summaries = before.summary, after.summary
        self.figures = Records(
            {"figure": name, "before": one, "after": other, "ratio": _ratio(one, other)}
            for name in _FIGURES
            for one, other in [[getattr(summary, name) for summary in summaries]]
        )
        """The summaries' figures."""
        self.nodes = Records(_paired(before.report.nodes, after.report.nodes))
        """The nodes that both models have, by op and name, the greatest change first."""
        self._title = " → ".join(dict.fromkeys(f"{s.model} on {s.target}" for s in summaries))

    def __repr__(self) -> str:
        parts = [table([[self._title]]), table(self._rows(), "<>>>"), str(self._changed())]
        return "\n\n".join(filter(None, parts))

    def _repr_html_(self) -> str:
        heading, *rows = self._rows()
        cells = (
            tag("tr", tag(cell, row[0]), (tag(f"{cell}.number", text) for text in row[1:]))
            for cell, row in [("th", heading), *(("td", row) for row in rows)]
        )
        changed = self._changed()
        nodes = [tag("h4", "The nodes that changed most"), changed._html()] if changed else None
        return card(tag("h3", self._title), tag("table.records.narrow", cells), nodes)

    def _rows(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = [("", "before", "after", "change")]
        for name, before, after, ratio in (row.values() for row in self.figures):
            change = ""
            if ratio not in (None, 1):
                change = f"{ratio:,.1f} times" if ratio > 2 else f"{ratio - 1:+.1%}"
            rows.append((_FIGURES[name], cell_text(name, before), cell_text(name, after), change))
        return rows

    def _changed(self) -> Records:
        moved = (row for row in self.nodes if row["before_runs_on"] != row["after_runs_on"])
        changed = {row["node"]: row for row in [*moved, *self.nodes] if _differs(row)}
        rows = list(changed.values())[:_MOST_NODES]
        shown = ["node", "op", "before_cycles", "after_cycles", "cycles_change"]
        for pair in ([f"before_{key}", f"after_{key}"] for key in ("runs_on", "spill_bytes")):
            shown += pair if any(row[pair[0]] != row[pair[1]] for row in rows) else []
        return Records(rows, shown)


def compare(before: Compiled, after: Compiled) -> Comparison:
    """Compare two compiles, of one model under two settings or of two versions of a model."""
    return Comparison(before, after)


def _ratio(before: float, after: float) -> float | None:
    return after / before if before and not isinstance(before, bool) else None


def _paired(before: Records, after: Records) -> list[dict[str, Any]]:
    partners: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for row in reversed(after):
        partners.setdefault((row["op"], row["name"]), []).append(row)
    rows = []
    for row in before:
        if left := partners.get((row["op"], row["name"])):
            sides = {"before": row, "after": left.pop()}
            rows.append(
                {key: row[key] for key in ("node", "op", "name")}
                | {"cycles_change": sides["after"]["cycles"] - row["cycles"]}
                | {
                    f"{side}_{key}": own[key]
                    for key in ("cycles", "runs_on", "spill_bytes")
                    for side, own in sides.items()
                }
            )
    return sorted(rows, key=lambda row: -abs(row["cycles_change"]))


def _differs(row: dict[str, Any]) -> bool:
    return bool(row["cycles_change"]) or row["before_runs_on"] != row["after_runs_on"]
