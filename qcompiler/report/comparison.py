"""Two compiles, side by side."""

from typing import Any, Protocol

from qcompiler.report.markup import Html, card, joined, tag
from qcompiler.report.records import Records, cell_text
from qcompiler.report.text import has_several, signature_title, table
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
_SPEEDS = {"tokens_per_second": "tokens per second", "first_token_ms": "first token"}
_MOST_NODES = 10


class Compiled(Protocol):
    """A context."""

    @property
    def report(self) -> Report: ...


class Comparison:
    """What `compare` returns. It shows the figures, and the nodes that changed most."""

    def __init__(self, before: Report, after: Report) -> None:
        summaries = before.summary, after.summary
        rows = [s.signatures.get(s.signature or "") for s in summaries]
        values = {name: [getattr(summary, name) for summary in summaries] for name in _FIGURES}
        for name in _SPEEDS:
            if all(speeds := [getattr(row, name, None) for row in rows]):
                values[name] = speeds
        self.figures = Records(
            {"figure": name, "before": one, "after": other, "ratio": _ratio(one, other)}
            for name, (one, other) in values.items()
        )
        """The summaries' figures."""
        self.nodes = Records(_paired(before.nodes, after.nodes))
        """The nodes that both models have, by op and name, the greatest change first."""
        self._title = " → ".join(dict.fromkeys(f"{s.model} on {s.target}" for s in summaries))
        if any(map(has_several, summaries)):
            self._title += ": " + " → ".join(dict.fromkeys(map(signature_title, summaries)))
        self.signatures: dict[str | None, Comparison] = {before.summary.signature: self}
        """This comparison first, and that of each other signature that both models have."""

    def __repr__(self) -> str:
        return "\n\n".join(own._text() for own in self.signatures.values())

    def _repr_html_(self) -> str:
        return card(own._html() for own in self.signatures.values())

    def _text(self) -> str:
        parts = [table([[self._title]]), table(self._rows(), "<>>>"), str(self._changed())]
        return "\n\n".join(filter(None, parts))

    def _html(self) -> Html:
        heading, *rows = self._rows()
        cells = (
            tag("tr", tag(cell, row[0]), (tag(f"{cell}.number", text) for text in row[1:]))
            for cell, row in [("th", heading), *(("td", row) for row in rows)]
        )
        changed = self._changed()
        nodes = [tag("h4", "The nodes that changed most"), changed._html()] if changed else None
        return joined(tag("h3", self._title), tag("table.records.narrow", cells), nodes)

    def _rows(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = [("", "before", "after", "change")]
        for name, before, after, ratio in (row.values() for row in self.figures):
            change = ""
            if ratio not in (None, 1):
                change = f"{ratio:,.1f} times" if ratio > 2 else f"{ratio - 1:+.1%}"
            rows.append(
                (
                    (_FIGURES | _SPEEDS)[name],
                    cell_text(name, before),
                    cell_text(name, after),
                    change,
                )
            )
        return rows

    def _changed(self) -> Records:
        moved = (row for row in self.nodes if row["before_runs_on"] != row["after_runs_on"])
        changed = {row["node"]: row for row in [*moved, *self.nodes] if _differs(row)}
        rows = list(changed.values())[:_MOST_NODES]
        shown = ["node", "op", "before_cycles", "after_cycles", "cycles_change"]
        for pair in ([f"before_{key}", f"after_{key}"] for key in ("runs_on", "spill_bytes")):
            shown += pair if any(row[pair[0]] != row[pair[1]] for row in rows) else []
        return Records(rows, shown)


def compare(before: Compiled, after: Compiled, signature: str | None = None) -> Comparison:
    """Compare two compiles, of one model under two settings or of two versions of a model.

    It covers `signature`, or all that both have, or else their main subgraphs.
    """
    if signature is not None:
        return Comparison(before.report.only(signature), after.report.only(signature))
    old, new = before.report.signatures, after.report.signatures
    pairs = {key: Comparison(report, new[key]) for key, report in old.items() if key in new}
    first = next(iter(pairs.values()), None) or Comparison(before.report, after.report)
    first.signatures |= pairs
    return first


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
