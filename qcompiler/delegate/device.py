"""An accelerator as the delegates of a process share it: its clock, and whose turn it is."""

import itertools
import math
import os
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from qcompiler.forks import after_fork
from qcompiler.runtime.profile import Conditions
from qcompiler.targets import Target

_NO_VOTE = "default"
# Qualcomm gives no figure for either of these.
IDLE_SECONDS = 0.3
_QUICK_RESPONSE_SHARE = 0.5


class Device:
    """Runs one partition at a time."""

    def __init__(self) -> None:
        self.clients: weakref.WeakSet[Client] = weakref.WeakSet()
        self.busy_us = 0.0
        """The simulated time of all runs so far."""
        self.arrivals = itertools.count()
        self._make_idle()
        after_fork(self._make_idle)

    def _make_idle(self) -> None:
        self.changed = threading.Condition()
        self.waiting: list[tuple[int, int]] = []
        self.is_busy = False


_devices: "weakref.WeakValueDictionary[object, Device]" = weakref.WeakValueDictionary()
_devices_locks: dict[int, threading.Lock] = {}
"""By process id, as a fork may copy a lock that is held."""


@dataclass(eq=False)
class Client:
    """One delegate's share of a device."""

    target: Target
    device_id: int
    mode: str
    is_automatic: bool
    priority: int

    def __post_init__(self) -> None:
        self.wants_quick_response = False
        self._votes_until = -math.inf if self.is_automatic else math.inf
        with _devices_locks.setdefault(os.getpid(), threading.Lock()):
            key = self.target.name, self.device_id
            self._device = _devices.setdefault(key, Device())
        with self._device.changed:
            self._device.clients.add(self)

    def vote(self, is_held: bool) -> None:
        if not self.is_automatic:
            self._votes_until = math.inf if is_held else -math.inf

    def leave(self) -> None:
        with self._device.changed:
            self._device.clients.discard(self)

    def device_mode(self) -> str:
        """Return the fastest mode that anyone votes for."""
        modes = self.target.performance_modes
        votes = [c.mode for c in self._neighbours() if c._is_voting() and c.mode != _NO_VOTE]
        return max(votes, key=lambda m: (modes[m].clock, -modes[m].wake_us), default=_NO_VOTE)

    def can_respond_quickly(self) -> bool:
        return self.target.backend == "htp" and any(c.mode == "burst" for c in self._neighbours())

    @contextmanager
    def acquire(self, cycles: float) -> Iterator[Conditions]:
        """Hold the device for one run. The highest priority goes next, then the longest wait."""
        device = self._device
        with device.changed:
            ticket, arrived_us = (-self.priority, next(device.arrivals)), device.busy_us
            device.waiting.append(ticket)
            try:
                device.changed.wait_for(
                    lambda: not device.is_busy and min(device.waiting) == ticket
                )
            finally:
                device.waiting.remove(ticket)
                device.changed.notify_all()
            device.is_busy = True
        run_us = 0.0
        try:
            conditions = self._conditions(device.busy_us - arrived_us)
            run_us = cycles / (1e3 * conditions.clock_ghz)
            yield conditions
        finally:
            self._vote_for(IDLE_SECONDS)
            with device.changed:
                device.is_busy = False
                device.busy_us += run_us
                device.changed.notify_all()

    def _conditions(self, waited_us: float) -> Conditions:
        before = self.device_mode()
        self._vote_for(math.inf)
        mode = self.device_mode()
        machine = self.target.configure(performance_mode=mode)
        is_quick = mode == "burst" and any(c.wants_quick_response for c in self._neighbours())
        call_us = machine.call_us * (_QUICK_RESPONSE_SHARE if is_quick else 1)
        power_on_us = self.target.performance_modes[before].wake_us if before != mode else 0.0
        return Conditions(mode, machine.clock_ghz, call_us, power_on_us, waited_us)

    def _vote_for(self, seconds: float) -> None:
        if self.is_automatic:
            self._votes_until = time.monotonic() + seconds

    def _is_voting(self) -> bool:
        return time.monotonic() < self._votes_until

    def _neighbours(self) -> list["Client"]:
        with self._device.changed:
            return list(self._device.clients)
