"""TCM as pages: which buffer lay on each last, and when it is expected to be done with them."""

import math

import numpy as np

from qcompiler.qhpi import Array

NOBODY = -1


class Pages:
    def __init__(self, count: int) -> None:
        self.count = count
        self.owners = np.full(count, NOBODY, np.int32)
        self._free_at = np.zeros(count, np.float32)
        """A predicted cycle, or infinity while the owner is live."""

    def find(self, size: int, wanted_at: float, from_top: bool) -> int | None:
        """Return the first free run that nothing uses by `wanted_at`, or else the earliest.

        The tightest packing would chain each task to the one before it.
        """
        step = -1 if from_top else 1
        at = (self._free_at <= wanted_at)[::step].tobytes().find(b"\1" * size)
        if at < 0:
            latest = sliding(np.maximum, self._free_at, size)[::step]
            if math.isinf(latest[at := int(latest.argmin())]):
                return None
        return self.count - size - at if from_top else at

    def take(self, first: int, size: int, buffer: int) -> set[int]:
        """Give pages to a buffer, and return the buffers that lay there last."""
        owners = self.owners[first : first + size]
        previous = {*owners.tolist()} - {NOBODY}
        owners[:] = buffer
        self._free_at[first : first + size] = math.inf
        return previous

    def release(self, first: int, size: int, free_at: float) -> None:
        self._free_at[first : first + size] = free_at


def sliding(combine: np.ufunc, values: Array, size: int) -> Array:
    """Return the maximum or the minimum of each run of `size` values, in log(size) steps."""
    width = 1
    while width < size:
        step = min(width, size - width)
        values = combine(values[:-step], values[step:])
        width += step
    return values
