"""A chip, and the machine that a compile's options make of it."""

import logging
import math
from collections.abc import Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from qcompiler.errors import OptionError
from qcompiler.qhpi import Machine
from qcompiler.targets.figures import TCM_PAGE_BYTES

BACKENDS = ("htp", "dsp", "gpu")
LEAST_FAMILIES = 5
"""Of a calibration. With fewer, those left out say too little for an error to be stated."""

CpuFigure = Annotated[float, Meta(ge=1e-6, le=1e9)]

_MB = 1 << 20
_log = logging.getLogger(__name__)


class Accuracy(NamedTuple):
    """The relative error of predicted latencies, on models left out of the fit: 0.1 is 10%."""

    median: float
    p90: float


class Cpu(NamedTuple):
    """Rough rates of LiteRT's default kernels on the big cores. These are an 8 Gen 3's."""

    float_macs_per_ns: CpuFigure = 60.0
    int8_macs_per_ns: CpuFigure = 150.0
    elements_per_ns: CpuFigure = 3.0
    """Results of any op."""
    bytes_per_ns: CpuFigure = 25.0
    node_us: CpuFigure = 2.0


class PerformanceMode(Struct, frozen=True, forbid_unknown_fields=True):
    """What a vote does. The bus follows the core, so a schedule's cycles are the same in all."""

    clock: Annotated[float, Meta(ge=0.001, le=1000)]
    """As a share of the target's `clock_ghz`."""
    wake_us: Annotated[float, Meta(ge=0, le=1e9)] = 0.0
    """Added to each call."""


class Target(Struct, frozen=True, kw_only=True):
    """A chip, at burst clocks and with all of its VTCM."""

    name: str
    title: str
    aliases: tuple[str, ...]
    backend: str
    architecture: str
    machine: Machine
    grades: Mapping[str, str]
    """For each of the machine's figures: documented, fitted, estimated or borrowed."""
    lender: str | None = None
    """The chip whose figures it borrows."""
    cpu: Cpu = Cpu()
    error: Accuracy | None
    """None if these figures were not held against measurements."""
    errors_by_kind: Mapping[str, Accuracy] = {}
    is_edited: bool = False
    """Its file states an error that was measured for other figures."""
    performance_modes: Mapping[str, PerformanceMode]
    path: Path
    """The file that describes it."""

    @property
    def has_block_expansion(self) -> bool:
        """Whether the NPU scales weights block by block as it reads them."""
        return self.backend == "htp" and self.architecture >= "v79"

    def configure(
        self,
        *,
        vtcm_mb: float | None = None,
        hvx_threads: int | None = None,
        performance_mode: str = "burst",
    ) -> Machine:
        """Return the machine that a graph gets. Asking for more than there is logs a warning."""
        machine, mode = self.machine, self._mode(performance_mode)
        return machine._replace(
            tcm_bytes=machine.tcm_bytes if vtcm_mb is None else self._tcm_bytes(vtcm_mb),
            hvx_threads=machine.hvx_threads if hvx_threads is None else self._threads(hvx_threads),
            clock_ghz=machine.clock_ghz * mode.clock,
            call_us=machine.call_us + mode.wake_us,
        )

    def unmeasured(self, machine: Machine) -> tuple[str, ...]:
        """Name what the measurements behind `error` do not cover of a configured machine."""
        own = self.machine
        reasons = {
            f"this chip, whose figures are borrowed from {self.lender}": self.lender
            and not self.error,
            "these figures, which were edited or are of an earlier release": self.is_edited,
            "less VTCM than the chip has": machine.tcm_bytes < own.tcm_bytes,
            "fewer HVX threads than the chip has": machine.hvx_threads < own.hvx_threads,
            "clocks below burst": machine.clock_ghz < own.clock_ghz,
        }
        found = tuple(reason for reason, holds in reasons.items() if holds)
        if self.error or self.lender or self.is_edited:
            return found if self.error else found[:1]
        fitted = f"this target's fitted figures, as that takes {LEAST_FAMILIES} families of models"
        return (fitted,) if "fitted" in self.grades.values() else ()

    def _mode(self, name: object) -> PerformanceMode:
        if not isinstance(name, str) or name not in self.performance_modes:
            raise OptionError(
                f"performance_mode is {name!r}: the {self.backend} backend has "
                f"{', '.join(self.performance_modes)}"
            )
        return self.performance_modes[name]

    def _tcm_bytes(self, vtcm_mb: float) -> int:
        is_number = isinstance(vtcm_mb, Real) and not isinstance(vtcm_mb, bool)
        if not (is_number and 0 < vtcm_mb < math.inf):
            raise OptionError(f"vtcm_mb is {vtcm_mb!r}: give a number of megabytes above 0")
        most = self.machine.tcm_bytes
        if vtcm_mb > most / _MB:
            _log.warning("vtcm_mb=%s is more than %s has: using %g", vtcm_mb, self.name, most / _MB)
            return most
        pages = int(float(vtcm_mb) * _MB) // TCM_PAGE_BYTES
        if not pages:
            _log.warning("vtcm_mb=%s is less than a page: using %d bytes", vtcm_mb, TCM_PAGE_BYTES)
        return max(pages, 1) * TCM_PAGE_BYTES

    def _threads(self, count: object) -> int:
        if not isinstance(count, Integral) or isinstance(count, bool) or int(count) < 1:
            raise OptionError(f"hvx_threads is {count!r}: give a whole number, 1 or more")
        most = self.machine.hvx_threads
        if int(count) > most:
            _log.warning("hvx_threads=%s is more than %s has: using %d", count, self.name, most)
        return min(int(count), most)
