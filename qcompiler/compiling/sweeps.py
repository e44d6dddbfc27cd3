"""`sweep`: many compiles, a row for each signature of each."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, as_completed
from itertools import product
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from qcompiler.compiling.compiler import compile_with
from qcompiler.compiling.options import CompileOptions, Hooks, check_keywords
from qcompiler.errors import Error, OptionError
from qcompiler.files import file_name, user_path
from qcompiler.report.records import Records
from qcompiler.report.summary import Summary, summaries, summarize

_Model = str | os.PathLike[str]
_Job = tuple[str, str | None, dict[str, Any]]
_Row = dict[str, Any]
_Rows = list[_Row]

_LATENCY = ("latency_ms", "npu_ms", "cpu_ms", "latency_is_partial")
_FIGURES = (
    *_LATENCY,
    *("cycles", "lower_bound_cycles", "nodes", "nodes_delegated", "partitions"),
    *("ddr_read_bytes", "ddr_write_bytes", "spill_bytes", "tcm_peak_bytes", "tcm_size_bytes"),
)
_SPEEDS = ("tokens_per_second", "first_token_ms", "bound")
_SHOWN = (
    *_LATENCY,
    *_SPEEDS[:2],
    "cycles",
    "nodes_delegated",
    "nodes",
    "partitions",
    "spill_bytes",
    "tcm_peak_bytes",
)


def sweep(
    models: _Model | Iterable[_Model],
    over: Mapping[str, Iterable[Any]] | None = None,
    *,
    signature: str | None = None,
    executor: Executor | None = None,
    workers: int | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Records:
    """Compile each model under every combination of the values in `over`.

        sweep("model.tflite", {"target": ["sm8550", "sm8650"], "vtcm_mb": [1, 2, 4]})

    Other keywords are `compile`'s, and hold for every row; `cache_dir` needs no token. A compile
    gives a row for each signature, or for `signature`; one that fails, a row with an `error`. The
    work goes to `executor`, or else to `workers` local processes.
    By default, a `progress` bar shows in a terminal.
    """
    from tqdm import tqdm

    axes = {name: _values(name, values) for name, values in (over or {}).items()}
    _check(axes, options, workers)
    paths = [*models] if isinstance(models, Iterable) and not isinstance(models, str) else [models]
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise OptionError("sweep takes its models as paths")
    given = [os.fspath(path) for path in paths]
    settings = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    cases = list(product(given, settings))
    jobs = [
        (str(user_path(path).absolute()), signature, anchored(options | own)) for path, own in cases
    ]
    outcomes = _on(executor, jobs) if executor else _on_processes(jobs, workers)
    hidden = None if progress is None else not progress
    results = dict(tqdm(outcomes, total=len(jobs), unit="compile", leave=False, disable=hidden))
    names = short_names(given)
    rows = [
        {"model": names[path]} | {k: _plain(v) for k, v in own.items()} | row
        for number, (path, own) in enumerate(cases)
        for row in results[number]
    ]
    named = ["signature"] * (signature is not None or len(rows) > len(cases))
    return Records(rows, ("model", *axes, *named, *_SHOWN, "error"))


def _values(name: str, values: Iterable[Any]) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable) or not (listed := list(values)):
        raise OptionError(f"{name} is {values!r}: give a list of the values to try")
    return listed


def _check(axes: Mapping[str, Any], options: Mapping[str, Any], workers: int | None) -> None:
    check_keywords([*axes, *options])
    for name in axes.keys() & options.keys():
        raise OptionError(f"{name} is both swept and fixed: give it once")
    if workers is not None and not (isinstance(workers, Integral) and workers >= 1):
        raise OptionError(f"workers is {workers!r}: give a whole number, 1 or more")


def anchored(options: dict[str, Any]) -> dict[str, Any]:
    """Make paths absolute, as a worker may have another working folder."""

    def anchor(value: Any, suffix: str = "") -> Any:
        is_path = isinstance(value, str | os.PathLike) and os.fspath(value).endswith(suffix)
        return str(user_path(value).absolute()) if is_path and value else value

    suffixes = {"cache_dir": "", "dump_ir": "", "target": ".toml", "op_packages": ".py"}
    return options | {
        name: [anchor(one, suffix) for one in value]
        if isinstance(value := options[name], list | tuple)
        else anchor(value, suffix)
        for name, suffix in suffixes.items()
        if name in options
    }


def _on(executor: Executor, jobs: Sequence[_Job]) -> Iterator[tuple[int, _Rows]]:
    for number, future in _finished(executor, dict(enumerate(jobs))):
        yield number, _outcome(future)


def _on_processes(jobs: Sequence[_Job], workers: int | None) -> Iterator[tuple[int, _Rows]]:
    """Loky needs no `__main__` guard, and can send packages and passes defined in a notebook."""
    from loky import ProcessPoolExecutor, cpu_count

    batches = [dict(enumerate(jobs))] if jobs else []
    while batches:
        batch, lost = batches.pop(), []
        pool = ProcessPoolExecutor(min(workers or cpu_count(), len(batch)))
        try:
            for number, future in _finished(pool, batch):
                if len(batch) > 1 and isinstance(future.exception(), BrokenExecutor):
                    lost.append(number)
                else:
                    yield number, _outcome(future)
        finally:
            pool.shutdown(kill_workers=True)
        # A dead worker fails every job in its pool. Halving them leaves the culprit alone.
        batches += [{n: batch[n] for n in half} for half in (lost[::2], lost[1::2]) if half]


def _finished(executor: Executor, jobs: Mapping[int, _Job]) -> Iterator[tuple[int, Future[_Rows]]]:
    numbers: dict[Future[_Rows], int] = {}
    try:
        for number, job in jobs.items():
            try:
                future = executor.submit(_compile, *job)
            except BrokenExecutor as error:
                (future := Future()).set_exception(error)
            numbers[future] = number
        yield from ((numbers[future], future) for future in as_completed(numbers))
    finally:
        for future in numbers:
            future.cancel()


def _outcome(future: Future[_Rows]) -> _Rows:
    try:
        return future.result()
    except BrokenExecutor:
        return _failure("its process died, perhaps for want of memory")
    except Exception as error:
        return _failure(f"{type(error).__name__}: {error}")


def _compile(path: str, signature: str | None, options: dict[str, Any]) -> _Rows:
    if options.get("cache_dir") and not options.get("model_token"):
        options = options | {"model_token": Path(path).stem}
    try:
        hooks = Hooks()
        manifest = compile_with(path, CompileOptions(**options), hooks, warn=False).manifest
        found = (
            summaries(manifest).values() if signature is None else [summarize(manifest, signature)]
        )
    except Error as error:
        return _failure(str(error))
    return [_figures(summary) | {"cached": not hooks.seconds, "error": None} for summary in found]


def _figures(summary: Summary) -> _Row:
    own = summary.signatures.get(summary.signature or "")
    figures = {name: getattr(summary, name) for name in (*_FIGURES, "signature")}
    return figures | {name: getattr(own, name, None) for name in _SPEEDS}


def _failure(message: str) -> _Rows:
    empty = dict.fromkeys((*_FIGURES, "signature", *_SPEEDS, "cached"))
    return [empty | {"error": " ".join(message.split())}]


def short_names(paths: list[str]) -> dict[str, str]:
    """Name models by their files, unless two would then look alike."""
    names = {path: file_name(path) for path in paths}
    return names if len({*names.values()}) == len(names) else {path: path for path in paths}


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    return str(value)
