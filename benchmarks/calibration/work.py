"""A compiled model's latency as a function of the machine's figures."""

from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

import qcompiler as qc
from qcompiler.qhpi import Array, Machine
from qcompiler.running.packages import registry_of
from qcompiler.runtime.blob import read_blob
from qcompiler.runtime.timing.simulation import retime, simulate

RATES = (
    *("hmx_int8_macs", "hmx_fp16_macs", "hmx_output_bytes", "hvx_macs", "hvx_arithmetic_bytes"),
    *("hvx_copy_bytes", "hvx_shuffle_runs", "hvx_function_elements", "ddr_bytes"),
)
OVERHEADS = ("dma_start_cycles", "dma_row_cycles", "launch_cycles", "sync_cycles")
FIGURES = RATES + OVERHEADS
_NEAR = 0.1
"""Prices this close are taken to have the same critical path."""


def prices(machine: Machine) -> Array:
    """Return the cycles of one unit of each kind of work."""
    rates = [getattr(machine, name) for name in RATES]
    return np.array([1 / r if r else 0 for r in rates] + [getattr(machine, n) for n in OVERHEADS])


class Workload:
    """A schedule, with how much of each kind of work each task does.

    Under any prices its length is that of its longest path, so the critical paths met so far
    give a bound that is exact where they were met, and cheap enough for an optimizer.
    """

    def __init__(self, model: Path, **options: Any) -> None:
        blob = read_blob(qc.compile(model, strict=True, **options).to_bytes())
        (partition,) = blob.manifest.graphs[0].partitions
        self.program = program = partition.program
        machine, registry = program.machine, registry_of(())
        own = np.array([task.cycles for task in program.tasks])
        self.work = np.zeros((len(own), len(FIGURES)))
        for column, (name, price) in enumerate(zip(FIGURES, prices(machine), strict=True)):
            if price and name != "sync_cycles":  # That one lies between tasks.
                dearer = getattr(machine, name) * (1 / 1.01 if name in RATES else 1.01)
                cycles = retime(
                    program, blob.constants, registry, machine._replace(**{name: dearer})
                )
                self.work[:, column] = (cycles - own) / (0.01 * price)
        self.paths = np.zeros((0, len(FIGURES)))
        self._met: list[Array] = []

    def meet(self, own_prices: Array) -> None:
        """Simulate the schedule under some prices, and remember its critical path."""
        if any(np.allclose(own_prices, met, rtol=_NEAR, atol=0) for met in self._met):
            return
        self._met.append(own_prices)
        path = simulate(
            self.program, (self.work @ own_prices).tolist(), own_prices[-1]
        ).critical_path
        total = self.work[[span.task for span in path]].sum(axis=0)
        total[-1] = sum(later.start > earlier.end for earlier, later in pairwise(path))
        self.paths = np.unique(np.vstack([self.paths, total]), axis=0)
