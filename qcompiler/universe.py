"""The dialects, the passes and the `.tflite` frontend, for xDSL's own tools to find."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from xdsl.universe import Universe

_PASSES = {
    "tfl-fold": "tfl.fold:FoldPass",
    "tfl-repair": "tfl.repairs.alone:RepairPass",
    "tfl-partition": "tfl.regions:PartitionPass",
    "tfl-lower": "lowering.lower:LowerPass",
    "qhpi-early-rewrite": "qhpi.rewrite:EarlyRewritePass",
    "qhpi-choose-layouts": "qhpi.kernels.layouts:ChooseLayoutsPass",
    "qhpi-tile": "qhpi.tiling.tile:TilePass",
    "qhpi-late-rewrite": "qhpi.rewrite:LateRewritePass",
    "qhpi-select-kernels": "qhpi.kernels.select:SelectKernelsPass",
    "htp-place": "htp.stages:PlacePass",
    "htp-schedule": "htp.stages:SchedulePass",
    "htp-validate": "htp.stages:ValidatePass",
}


def _lazy(place: str) -> Callable[[], Any]:
    """Every start of `xdsl-opt` loads this module, whether or not it needs anything from it."""
    module, _, name = place.partition(":")
    return lambda: getattr(import_module(f"qcompiler.{module}"), name)


UNIVERSE = Universe(
    all_dialects={
        name: _lazy(f"dialects.{name}:{name.upper()}") for name in ("tfl", "qhpi", "htp")
    },
    all_passes={name: _lazy(f"passes.{place}") for name, place in _PASSES.items()},
    all_frontends={"tflite": _lazy("compiling.modules:TfliteFrontend")},
)
