"""The area of DDR that spills go to, packed first-fit."""

from bisect import bisect_left, bisect_right

from qcompiler.runtime.program import DDR_ALIGNMENT

_ENDLESS = 1 << 60


class Scratch:
    def __init__(self) -> None:
        self._holes = [(0, _ENDLESS)]
        self._borders = [0]
        self._owners: list[int | None] = [None]
        """The last buffer that lay from each border to the next."""

    def take(self, size: int, buffer: int) -> tuple[int, set[int]]:
        """Return an offset for a buffer, and the buffers that lay there last."""
        size = aligned(size)
        at = next(at for at, (low, high) in enumerate(self._holes) if high - low >= size)
        start, high = self._holes[at]
        end = start + size
        self._holes[at : at + 1] = [(end, high)] if end < high else []
        first, last = bisect_right(self._borders, start) - 1, bisect_left(self._borders, end)
        previous = {owner for owner in self._owners[first:last] if owner is not None}
        low, after = bisect_left(self._borders, start), bisect_right(self._borders, end)
        self._owners[low:after] = [buffer, self._owners[after - 1]]
        self._borders[low:after] = [start, end]
        return start, previous

    def release(self, start: int, size: int) -> None:
        end = start + aligned(size)
        low = high = bisect_left(self._holes, (start, end))
        if low and self._holes[low - 1][1] == start:
            low -= 1
            start = self._holes[low][0]
        if self._holes[high][0] == end:
            end = self._holes[high][1]
            high += 1
        self._holes[low:high] = [(start, end)]


def aligned(size: int) -> int:
    return -(-size // DDR_ALIGNMENT) * DDR_ALIGNMENT
