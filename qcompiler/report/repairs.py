"""What `qcompiler optimize` would change, for the page."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from qcompiler.errors import Error
from qcompiler.report.figures import Figures
from qcompiler.report.markup import Html, joined, tag
from qcompiler.report.origin import Origin, Remedy
from qcompiler.report.summary import summarize
from qcompiler.report.text import counted, duration


class _Offer(NamedTuple):
    remedy: Remedy
    after: Figures


class Offers:
    """The outcome of `optimize` for one signature, with more and more allowed."""

    def __init__(self, origin: Origin | None, before: Figures) -> None:
        self._before, self._offers = before, list[_Offer]()
        self._untried = "a blob cannot be repaired, so report on the model"
        if origin:
            remedies, self._untried = origin.repairs
            for remedy in remedies:
                with suppress(Error):
                    if manifest := remedy.compile():
                        self._offers.append(_Offer(remedy, summarize(manifest, before.signature)))

    def next_step(self) -> Html | None:
        """Name the mildest command that leaves least trouble, if any leaves less."""
        best = min(self._offers, key=lambda offer: _trouble(offer.after), default=None)
        if best is None or _trouble(best.after) >= _trouble(self._before):
            return None
        return tag("p.next", tag("code", best.remedy.change), f" gives {_outcome(best.after)}.")

    def html(self) -> Html:
        if self._untried:
            return tag("p", f"It was not tried: {self._untried}.")
        return joined(self._items()) or tag("p", "It would change nothing.")

    def _items(self) -> Iterator[Html]:
        seen: set[str] = set()
        for remedy, after in self._offers:
            repairs = (
                tag("li", summary, " ", tag("small", f"[{name}]"))
                for name, summary in remedy.repairs.items()
                if name not in seen
            )
            title = tag("p", tag("code", remedy.change), " gives ", tag("b", _outcome(after)))
            yield tag("div.offer", title, tag("ul", repairs))
            seen |= remedy.repairs.keys()


def _trouble(summary: Figures) -> tuple[bool, bool, int]:
    return bool(summary.obstacles), bool(summary.miscomputed), len(summary.fallbacks)


def _outcome(after: Figures) -> str:
    if after.obstacles:
        return "a file that still fails to compile"
    left = len(after.fallbacks)
    place = f"{counted(left, 'node')} on the CPU" if left else "all of it on the NPU"
    return f"{duration(after.latency_ms)}, with {place}"
