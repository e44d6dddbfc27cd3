"""Tables as plain records."""

import csv
import io
import os
from collections.abc import Iterable, Sequence
from typing import Any

from qcompiler.files import save
from qcompiler.kinds import CSV
from qcompiler.report.markup import Html, card, layer, tag
from qcompiler.report.text import size, table, without_names

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
_MOST_SHOWN = 1000
_WIDEST = 48


class Records(list[dict[str, Any]]):
    """A list of dicts with the same keys, which `pandas.DataFrame` takes as it is."""

    def __init__(self, rows: Iterable[dict[str, Any]] = (), shown: Sequence[str] = ()) -> None:
        super().__init__(rows)
        self._shown = shown

    def __str__(self) -> str:
        keys = self._keys()
        align = "".join(">" if self._is_numeric(key) else "<" for key in keys)
        rows = ([_shortened(cell_text(key, row[key]), key) for key in keys] for row in self)
        return table([list(map(heading, keys)), *rows], align)

    def _repr_html_(self) -> str:
        rest = len(self) - _MOST_SHOWN
        more = tag("p.hint", f"and {rest:,} more rows") if rest > 0 else None
        return card(Records(self[:_MOST_SHOWN], self._shown)._html(), more)

    def to_csv(self) -> str:
        """Text that a spreadsheet would take for a formula gets an apostrophe before it."""
        writer = csv.writer(text := io.StringIO())
        writer.writerows(self[:1])
        writer.writerows(map(_inert, row.values()) for row in self)
        return text.getvalue()

    def save_csv(self, path: str | os.PathLike[str]) -> None:
        save(path, CSV, [self.to_csv().encode(errors="backslashreplace")])

    def _html(self, is_linked: bool = True) -> Html:
        """A click on a linked row marks its node wherever a page shows that number."""
        kinds = {key: ".number" if self._is_numeric(key) else "" for key in self._keys()}
        header = tag("tr", (tag(f"th{kind}", heading(key)) for key, kind in kinds.items()))
        rows = (
            tag(
                "tr",
                (_cell(key, row, kind) for key, kind in kinds.items()),
                data_node=row.get("node") if is_linked else None,
            )
            for row in self
        )
        return tag("div.scroll", tag("table.records", tag("thead", header), tag("tbody", rows)))

    def _keys(self) -> list[str]:
        """Return the columns to show, less those that are empty."""
        keys = self._shown or (self[0] if self else ())
        return [key for key in keys if any(row[key] is not None for row in self)]

    def _is_numeric(self, key: str) -> bool:
        return any(type(row[key]) in (int, float) for row in self)


def cell_text(key: str, value: object) -> str:
    """Write a value with the unit that its key names."""
    if value is None or isinstance(value, bool):
        return {None: "", True: "yes", False: "no"}[value]
    if not isinstance(value, int | float):
        return without_names(str(value)) if key == "fallback" else str(value)
    if "bytes" in key:
        return size(value)
    if key.endswith("_ms"):
        return f"{value:.3f} ms"
    if key.endswith("_db"):
        return "exact" if value == float("inf") else f"{value:.1f} dB"
    if key.startswith("accuracy") or key.endswith("_agreement"):
        return f"{value:.1%}"
    if key == "tokens_per_second":
        return f"{value:,.1f}"
    if key == "cosine":
        return f"{value:.4f}"
    if key.endswith("_share"):
        return f"{value:.0%}"
    if key.endswith("_change"):
        return f"{value:+,}" if value else "0"
    return f"{value:,}" if isinstance(value, int) else f"{value:g}"


def _shortened(text: str, key: str) -> str:
    if len(text) <= _WIDEST:
        return text
    return f"...{text[3 - _WIDEST :]}" if key == "layer" else f"{text[: _WIDEST - 3]}..."


def _cell(key: str, row: dict[str, Any], kind: str) -> Html:
    value = row[key]
    if key == "layer" and "name" in row:
        return tag("td", layer(value, row["name"]), title=row["name"])
    if kind:
        return tag(f"td{kind}", cell_text(key, value), data_value=value)
    return tag(f"td{'.reason' * (key == 'fallback')}", cell_text(key, value), title=value)


def heading(key: str) -> str:
    key = key.replace("latency_is_", "").removeprefix("is_")
    words = [word for word in key.split("_") if word not in ("bytes", "db", "ms", "share")]
    if len(words) == 2 and words[1] == "cycles" and words[0] not in ("before", "after"):
        words.pop()
    capitals = {"ddr": "DDR", "dma": "DMA", "tcm": "TCM", "vtcm": "VTCM", "mb": "MB"}
    capitals |= {"hmx": "HMX", "hvx": "HVX", "macs": "MACs", "npu": "NPU", "cpu": "CPU"}
    capitals |= {"snr": "SNR", "top1": "top-1"}
    return " ".join(capitals.get(word, word) for word in words)


def _inert(value: object) -> object:
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value
