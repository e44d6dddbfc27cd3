"""The keywords of `compile`."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from numbers import Integral
from types import NoneType
from typing import TYPE_CHECKING

from qcompiler.errors import OptionError
from qcompiler.qhpi import Machine
from qcompiler.running.packages import PackageSource
from qcompiler.targets import Target, load_target
from qcompiler.targets.catalog import for_backend

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp
    from xdsl.passes import ModulePass

PRECISIONS = ("fp16", "quantized")
GPU_PRECISIONS = ("fp16", "fp32", "hybrid")
RUNTIMES = ("litert", "qnn-delegate", "qnn")
OPTIMIZATIONS = ("prepare", "inference", "o3")
_OPTIONAL: dict[str, tuple[tuple[type, ...], str]] = {
    "cache_dir": ((str, os.PathLike), "the path of a folder"),
    "dump_ir": ((str, os.PathLike), "the path of a folder"),
    "model_token": ((str,), "a name, as a string"),
    "input_shapes": ((Mapping,), "a dict of shapes, by input name or position"),
    "passes": ((Mapping,), "a dict of lists of passes, by the stage that they follow"),
}


@dataclass(frozen=True, kw_only=True)
class CompileOptions:
    """What `compile` takes as keywords, and `qcompiler compile` as flags."""

    target: str | os.PathLike[str] = "sm8650"
    """A chip's name, or a target file."""
    backend: str | None = None
    """htp, dsp or gpu. By default, the target's own NPU."""
    runtime: str | None = None
    """Whose verdicts to give: litert, qnn-delegate or qnn. By default, litert on the HTP."""
    vtcm_mb: float | None = None
    """By default, all of the target's."""
    hvx_threads: int | None = None
    precision: str = "fp16"
    """fp16, or quantized, which leaves floats to the CPU. On the GPU: fp16, fp32 or hybrid."""
    optimization: str = "inference"
    """prepare, inference or o3: each compiles longer than the last, and never gives more cycles."""
    performance_mode: str = "burst"
    op_packages: Sequence[PackageSource] = ()
    """Objects, module names, `.py` paths, or the names of installed entry points."""
    input_shapes: Mapping[str, Sequence[int]] | Mapping[int, Sequence[int]] | None = None
    """New shapes for inputs, by name or by position."""
    strict: bool = False
    """Make any fallback to the CPU an error."""
    fold_relu: bool = False
    """Drop the clamp of a convolution's fused activation, leaving saturation alone."""
    short_conv_hmx: bool = True
    """Run shallow convolutions on HMX, rather than on HVX."""
    skip_ops: Sequence[str] = ()
    """TFLite ops to leave to the CPU, such as SOFTMAX."""
    skip_nodes: Sequence[int] = ()
    max_partitions: int | None = None
    cache_dir: str | os.PathLike[str] | None = None
    """With `model_token`: where compiled models are saved and restored."""
    model_token: str | None = None
    passes: "Mapping[str, Sequence[ModulePass]] | None" = None
    """Passes of your own, by the name of the stage that they are to follow."""
    dump_ir: str | os.PathLike[str] | None = None
    """A folder for the IR after each pass."""

    def __post_init__(self) -> None:
        precisions = GPU_PRECISIONS if self.chip.backend == "gpu" else PRECISIONS
        _require_choice("precision", self.precision, precisions)
        _require_choice("runtime", self.chosen_runtime, RUNTIMES)
        if self.runtime == "litert" and self.chip.backend != "htp":
            raise OptionError(
                f"the litert runtime is known on the htp backend only, and this is "
                f"{self.chip.backend}: choose qnn-delegate or qnn"
            )
        _require_choice("optimization", self.optimization, OPTIMIZATIONS)
        _require_list("skip_ops", self.skip_ops, str, "names such as SOFTMAX")
        _require_list("skip_nodes", self.skip_nodes, Integral, "node indices")
        for name, (kinds, what) in _OPTIONAL.items():
            if not isinstance(value := getattr(self, name), (*kinds, NoneType)):
                raise OptionError(f"{name} is {value!r}: give {what}")
        limit = self.max_partitions
        if limit is not None and not (isinstance(limit, Integral) and limit >= 1):
            raise OptionError(f"max_partitions is {limit!r}: give a whole number, 1 or more")

    @cached_property
    def chip(self) -> Target:
        """The target, as the chosen backend sees it."""
        return for_backend(load_target(self.target), self.backend)

    @property
    def chosen_runtime(self) -> str:
        default = "litert" if self.chip.backend == "htp" else "qnn-delegate"
        return default if self.runtime is None else self.runtime

    @cached_property
    def machine(self) -> Machine:
        return self.chip.configure(
            vtcm_mb=self.vtcm_mb,
            hvx_threads=self.hvx_threads,
            performance_mode=self.performance_mode,
        )

    @property
    def uses_cache(self) -> bool:
        """Passes and dumps are there to be run, so they leave the cache out."""
        return bool(self.cache_dir and self.model_token) and not (self.passes or self.dump_ir)

    def recorded(self) -> dict[str, str | int | float | bool | None]:
        """Return what a blob keeps of the options. Its programs hold the machine."""
        return {
            "runtime": self.chosen_runtime,
            "vtcm_mb": self.machine.tcm_bytes / 2**20,
            "hvx_threads": self.machine.hvx_threads,
            "precision": self.precision,
            "optimization": self.optimization,
            "performance_mode": self.performance_mode,
            "fold_relu": bool(self.fold_relu),
            "short_conv_hmx": bool(self.short_conv_hmx),
        }


@dataclass
class Hooks:
    """Ways to look into a compile, which do not change its result."""

    watch: "Callable[[str, ModuleOp], None] | None" = None
    """Is shown the verified module after each stage. Another attempt begins again at `import`."""
    on_stage: Callable[[str], None] | None = None
    seconds: dict[str, float] = field(default_factory=dict)
    """Gets the time of each stage."""


def check_keywords(names: Iterable[str]) -> None:
    known = [option.name for option in fields(CompileOptions)]
    for name in names:
        if name not in known:
            raise OptionError(f"there is no option {name!r}: choose from {', '.join(known)}")


def _require_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise OptionError(f"{name} is {value!r}: choose from {', '.join(choices)}")


def _require_list(name: str, values: object, kind: type, what: str) -> None:
    is_list = isinstance(values, list | tuple | set | frozenset | range)
    if not is_list or not all(isinstance(value, kind) for value in values):  # type: ignore[attr-defined]
        raise OptionError(f"{name} is {values!r}: give a list of {what}")
