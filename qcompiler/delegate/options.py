"""The delegate's options, and what they ask of the compiler."""

import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from enum import IntEnum
from numbers import Integral, Real
from typing import Any

from qcompiler.compiling.options import CompileOptions
from qcompiler.delegate import enums as e
from qcompiler.delegate.packages import OpPackageInfo, packages_of
from qcompiler.errors import OptionError
from qcompiler.targets import load_target
from qcompiler.targets.catalog import for_backend
from qcompiler.tflite.schema import OPERATORS

_Path = str | os.PathLike[str]
_DEFAULT_DSP = "sm8250"
_LISTS = ("skip_ops", "skip_node_ids")
_COUNTS = ("htp_num_hvx_threads", "htp_device_id", "max_partitions", "threads")
_TEXTS = ("library_path", "skel_library_dir", "cache_dir", "model_token", "target")


@dataclass(kw_only=True, slots=True)
class Options:
    """Java's setters and getters, as fields. A delegate checks and copies them when it is made.

    An enum may also be given as its number, or as its name in short, such as "burst".
    """

    backend_type: e.BackendType = e.BackendType.UNDEFINED_BACKEND
    library_path: _Path | None = None
    skel_library_dir: _Path | None = None
    log_level: e.LogLevel = e.LogLevel.LOG_OFF
    profiling: e.ProfilingOptions = e.ProfilingOptions.PROFILING_OFF
    graph_priority: e.GraphPriority = e.GraphPriority.QNN_PRIORITY_NORMAL
    cache_dir: _Path | None = None
    model_token: str | None = None
    op_package_options: Sequence[OpPackageInfo] = ()
    skip_ops: Sequence[int | str] = ()
    """Builtin operator codes, or names."""
    skip_node_ids: Sequence[int] = ()

    gpu_precision: e.GpuPrecision = e.GpuPrecision.GPU_PRECISION_FP16
    gpu_performance_mode: e.GpuPerformanceMode = e.GpuPerformanceMode.GPU_PERFORMANCE_DEFAULT

    htp_performance_mode: e.HtpPerformanceMode = e.HtpPerformanceMode.PERFORMANCE_DEFAULT
    htp_perf_ctrl_strategy: e.HtpPerfCtrlStrategy = e.HtpPerfCtrlStrategy.HTP_PERF_CTRL_MANUAL
    htp_precision: e.HtpPrecision = e.HtpPrecision.HTP_PRECISION_FP16
    htp_pd_session: e.HtpPdSession = e.HtpPdSession.HTP_PD_SESSION_UNSIGNED
    htp_optimization_strategy: e.HtpOptimizationStrategy = (
        e.HtpOptimizationStrategy.HTP_OPTIMIZE_FOR_INFERENCE
    )
    htp_use_conv_hmx: e.HtpUseConvHmx = e.HtpUseConvHmx.HTP_CONV_HMX_ON
    htp_use_fold_relu: e.HtpUseFoldRelu = e.HtpUseFoldRelu.HTP_FOLD_RELU_OFF
    htp_vtcm_size: float = 0
    """In megabytes. 0 is all of the target's."""
    htp_num_hvx_threads: int = 0
    htp_device_id: int = 0

    dsp_performance_mode: e.DspPerformanceMode = e.DspPerformanceMode.PERFORMANCE_DEFAULT
    dsp_perf_ctrl_strategy: e.DspPerfCtrlStrategy = e.DspPerfCtrlStrategy.DSP_PERF_CTRL_MANUAL
    dsp_pd_session: e.DspPdSession = e.DspPdSession.DSP_PD_SESSION_UNSIGNED
    dsp_encoding_mode: e.DspEncodingMode = e.DspEncodingMode.DSP_ENCODING_STATIC

    # These are qcompiler's own.
    target: _Path | None = None
    """The chip to stand in for. By default sm8650, or sm8250 for the DSP."""
    max_partitions: int = 0
    strict: bool = False
    threads: int = 0
    """The host's threads for a run. 0 is all of them."""

    @classmethod
    def from_strings(cls, settings: Mapping[str, str]) -> "Options":
        """Read an external delegate's keys, which are the names of the fields."""
        known = [field.name for field in fields(cls) if field.name != "op_package_options"]
        values: dict[str, Any] = {}
        for key, text in settings.items():
            if key == "op_packages":
                paths = filter(None, map(str.strip, text.split(",")))
                values["op_package_options"] = [OpPackageInfo("", path) for path in paths]
            elif key not in known:
                raise OptionError(f"there is no option {key!r}: choose from {', '.join(known)}")
            elif key in _LISTS:
                values[key] = [_number(item) for item in re.findall(r"[^\s,]+", text)]
            else:
                values[key] = text if key in _TEXTS else _number(text.strip())
        return checked(cls(**values))

    def set_gpu_options(self, precision: e.GpuPrecision) -> None:
        self.gpu_precision = precision

    def set_htp_options(
        self,
        mode: e.HtpPerformanceMode,
        precision: e.HtpPrecision,
        pd_session: e.HtpPdSession,
        optimization_strategy: e.HtpOptimizationStrategy,
    ) -> None:
        self.htp_performance_mode, self.htp_precision = mode, precision
        self.htp_pd_session, self.htp_optimization_strategy = pd_session, optimization_strategy

    def set_dsp_options(self, mode: e.DspPerformanceMode, pd_session: e.DspPdSession) -> None:
        self.dsp_performance_mode, self.dsp_pd_session = mode, pd_session


def checked(options: Options) -> Options:
    """Return a copy in which each value has its field's type."""
    if not isinstance(options, Options):
        raise OptionError(f"the options are {options!r}: give an Options")
    values = {
        f.name: _checked(f.name, f.default, getattr(options, f.name)) for f in fields(Options)
    }
    return replace(options, **values)


def compile_options(options: Options, log: logging.Logger) -> CompileOptions:
    """Each backend ignores the options of the others."""
    if not options.backend_type:
        raise OptionError("backend_type is undefined: choose the htp, dsp or gpu backend")
    backend = _brief(options.backend_type)
    target = options.target or (_DEFAULT_DSP if backend == "dsp" else CompileOptions.target)
    own: dict[str, Any] = {"precision": "quantized"}
    if backend == "gpu":
        own["precision"] = ("fp32", "fp32", "fp16", "hybrid")[options.gpu_precision]
    elif backend == "htp":
        most = for_backend(load_target(target), backend).machine
        own = {
            "precision": ("quantized", "fp16")[options.htp_precision],
            "optimization": ("inference", "prepare", "o3")[options.htp_optimization_strategy],
            "short_conv_hmx": bool(options.htp_use_conv_hmx),
            "fold_relu": bool(options.htp_use_fold_relu),
            "vtcm_mb": _clamped(options, "htp_vtcm_size", most.tcm_bytes / 2**20, log),
            "hvx_threads": _clamped(options, "htp_num_hvx_threads", most.hvx_threads, log),
        }
    return CompileOptions(
        target=target,
        backend=backend,
        runtime="qnn-delegate",
        performance_mode=_brief(getattr(options, f"{backend}_performance_mode")),
        skip_ops=[op if isinstance(op, str) else OPERATORS[op] for op in options.skip_ops],
        op_packages=packages_of(options.op_package_options),
        skip_nodes=options.skip_node_ids,
        max_partitions=options.max_partitions or None,
        strict=options.strict,
        cache_dir=options.cache_dir,
        model_token=options.model_token,
        **own,
    )


def _clamped(options: Options, name: str, most: float, log: logging.Logger) -> float:
    value: float = getattr(options, name)
    if value > most:
        log.warning("%s=%s is more than the target has: using %g", name, value, most)
    return min(value or most, most)


def _number(text: str) -> int | float | str:
    if re.fullmatch(r"[-+]?[0-9]{1,18}", text):
        return int(text)
    if re.fullmatch(r"[0-9]*\.[0-9]+", text):
        return float(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def _checked(name: str, default: object, value: Any) -> Any:
    def require(is_right: bool, what: str) -> None:
        if not is_right:
            raise OptionError(f"{name} is {value!r}: give {what}")

    if isinstance(default, IntEnum):
        return _member(name, type(default), value)
    if isinstance(default, tuple):
        require(isinstance(value, Iterable | None) and not isinstance(value, str), "a list")
        value = () if value is None else tuple(value)
    if name == "op_package_options":
        require(all(isinstance(info, OpPackageInfo) for info in value), "a list of OpPackageInfo")
    elif name == "skip_ops":
        is_known = all(isinstance(op, str) or op in range(len(OPERATORS)) for op in value)
        require(is_known, f"builtin operator codes, from 0 to {len(OPERATORS) - 1}, or names")
        return tuple(op if isinstance(op, str) else int(op) for op in value)
    elif name == "skip_node_ids":
        require(all(map(_is_count, value)), "node indices")
        return tuple(map(int, value))
    elif name in _COUNTS:
        require(_is_count(value), "a whole number, 0 or more")
        return int(value)
    elif name in _TEXTS:
        is_text = isinstance(value, str | os.PathLike | None)
        require(is_text and "\0" not in str(value), "a string")
    elif name == "htp_vtcm_size":
        require(isinstance(value, Real) and float(value) >= 0, "megabytes, or 0 for all")
    elif name == "strict":
        require(value in (0, 1), "true or false")
        return bool(value)
    return value


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and int(value) >= 0


def _member(name: str, kind: type[IntEnum], value: object) -> IntEnum:
    """A member of another enum is a mistake, unless this one has its name too."""
    given = value.name if isinstance(value, IntEnum) else value
    for member in kind:
        is_named = isinstance(given, str) and given.upper() in (member.name, _brief(member).upper())
        if is_named or (isinstance(given, Integral) and int(given) == member):
            return member
    raise OptionError(f"{name} is {value!r}: choose from {choices_of(kind)}")


def choices_of(kind: type[IntEnum]) -> str:
    return ", ".join(f"{member.value} ({_brief(member)})" for member in kind)


def _brief(member: IntEnum) -> str:
    """Drop the words that all of an enum's names begin with."""
    columns = zip(*(other.name.split("_") for other in type(member)), strict=False)
    shared = next(at for at, words in enumerate(columns) if len(set(words)) > 1)
    rest = member.name.split("_", shared)[-1]
    return re.sub("^LEVEL_|_BACKEND$|_?PROFILING_?", "", rest).lower()
