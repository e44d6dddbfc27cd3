"""`qtld-net-run`: Qualcomm's tool of that name, with its flags and its files."""

import argparse
import contextlib
import os
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import IntEnum
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Any

import numpy as np

from qcompiler.cli.input_list import InputFile, read_input_list, result_paths
from qcompiler.cli.program import guarded
from qcompiler.delegate import Options, QnnDelegate
from qcompiler.delegate.options import choices_of
from qcompiler.errors import OptionError, OutputError
from qcompiler.files import check_outputs, make_folder, save, user_path
from qcompiler.kinds import PROFILE, RAW
from qcompiler.litert.child import LiteRTError
from qcompiler.litert.interpreter import open_interpreter, read_tensor
from qcompiler.report.text import printable
from qcompiler.running.runner import CPU_KERNELS
from qcompiler.running.tensors import TensorSpec
from qcompiler.tflite.reader import read_model
from qcompiler.tflite.records import DTYPES, Model, Subgraph

PROFILE_FILE = "qnn_delegate_profiling_result.bin"

_NO_EFFECT = "has no effect off a device"
# Each flag's value goes to the option of its name, or of the name in _KEYS.
_VALUES = {
    "library_path": ("FILE", f"the QNN library; {_NO_EFFECT}"),
    "skel_library_dir": ("DIR", f"the folder of the skel library; {_NO_EFFECT}"),
    "log_level": ("N", "what the delegate logs"),
    "gpu_precision": ("N", "how the GPU computes"),
    "gpu_performance_mode": ("N", "the GPU's clock"),
    "htp_performance_mode": ("N", "the HTP's clock"),
    "htp_precision": ("N", "whether the HTP takes float ops too"),
    "htp_optimization_strategy": ("N", "how long to compile"),
    "htp_vtcm_size": ("MB", "by default, all of the target's"),
    "htp_num_hvx_threads": ("N", "by default, all of the target's"),
    "htp_device_id": ("N", "which HTP of the chip"),
    "dsp_performance_mode": ("N", "the DSP's clock"),
    "dsp_pd_session": ("NAME", _NO_EFFECT),
    "skip_delegate_ops": ("ID,...", "builtin operator codes, or names, to leave to the CPU"),
    "skip_delegate_node_ids": ("ID,...", "nodes to leave to the CPU"),
    "graph_priority": ("N", "the order among the graphs of one process"),
    "cache_dir": ("DIR", "save or restore the compiled model there, under --model_token"),
    "model_token": ("TOKEN", "the model's name in the cache"),
    "profiling": ("N", "what to record, for `qcompiler inspect`"),
}
_OWN_VALUES = {
    "target": ("NAME", "the chip to stand in for; see `qcompiler targets`"),
    "op_packages": ("PATH,...", "op packages, as .py files or modules"),
    "max_partitions": ("N", "delegate only the N largest partitions"),
}
_KEYS = {"skip_delegate_ops": "skip_ops", "skip_delegate_node_ids": "skip_node_ids"}


def main(arguments: Sequence[str] | None = None) -> int:
    parsed = _parser().parse_args(arguments)
    return guarded("qtld-net-run", lambda: _run(parsed))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="qtld-net-run",
        description="Run a TFLite model on raw files, with the QNN delegate or on LiteRT's CPU.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--model", required=True, metavar="FILE", help="a .tflite file")
    add("--input", required=True, metavar="FILE", help="a line of PATH or NAME:=PATH per inference")
    add("--output", default="outputs", metavar="DIR", help="for Result_<i>/<tensor name>.raw")
    add("--backend", action="append", choices=("gpu", "htp", "dsp"), help="by default, the CPU")
    for name, (metavar, text) in _VALUES.items():
        if isinstance(default := getattr(Options(), name, None), IntEnum):
            text += f": {choices_of(type(default))}; by default, {default.value}"
        add(f"--{name}", metavar=metavar, help=text)
    add("--htp_use_conv_hmx", action="store_true", help="the default: see the next flag")
    add("--htp_disable_conv_hmx", action="store_true", help="run shallow convolutions on HVX")
    add("--htp_use_fold_relu", action="store_true", help="drop the clamps after convolutions")
    add("--profiling_output_dir", metavar="DIR", help=f"for {PROFILE_FILE}; by default, --output")
    add("--verbose", type=int, choices=(0, 1), default=0, help="1 tells of each inference")
    add = parser.add_argument_group("beyond Qualcomm's tool").add_argument
    for name, (metavar, text) in _OWN_VALUES.items():
        add(f"--{name}", metavar=metavar, help=text)
    add("--strict", action="store_true", help="make any fallback to the CPU an error")
    add("--cpu_kernels", choices=CPU_KERNELS, default="auto", help="LiteRT's, for CPU nodes")
    return parser


def _options(arguments: argparse.Namespace) -> Options:
    if len(arguments.backend or ()) > 1:
        raise OptionError(f"--backend is given {len(arguments.backend)} times: give one backend")
    given = {_KEYS.get(name, name): getattr(arguments, name) for name in _VALUES | _OWN_VALUES}
    given |= {
        "backend_type": arguments.backend and arguments.backend[0],
        "htp_use_conv_hmx": not arguments.htp_disable_conv_hmx,
        "htp_use_fold_relu": arguments.htp_use_fold_relu,
        "strict": arguments.strict,
    }
    return Options.from_strings({key: str(text) for key, text in given.items() if text is not None})


def _run(arguments: argparse.Namespace) -> None:
    options, model = _options(arguments), read_model(arguments.model)
    inferences = _inferences(arguments.input, model)
    profile = Path(arguments.profiling_output_dir or arguments.output, PROFILE_FILE)
    outputs = [(path, RAW) for path in _earlier_results(arguments.output) if path.suffix == ".raw"]
    read = [arguments.model, arguments.input, *(file.path for line in inferences for file in line)]
    outputs += [(profile, PROFILE)] * bool(options.profiling)
    check_outputs(outputs, read, makes_folders=True)
    print(printable(f"Model: [{arguments.model}]"))
    print(printable(f"Input list: [{arguments.input}]"))
    print(f"Total number of inferences: [{len(inferences)}]")
    print(f"Backend: [{arguments.backend[0] if arguments.backend else 'cpu'}]")
    make_folder(arguments.output)
    allocate = methodcaller("allocate_tensors")
    open_model = partial(
        open_interpreter, arguments.model, arguments.cpu_kernels, allocate=allocate
    )
    if not arguments.backend:
        with _litert_errors():
            interpreter = open_model()
            return _infer(interpreter, model.subgraphs[0], inferences, arguments)
    if options.profiling:
        make_folder(profile.parent)
    with QnnDelegate(options) as delegate, delegate.original_errors():
        interpreter = open_model([delegate])
        if summary := delegate.summary:
            print(replace(summary, model=Path(arguments.model).name))
        _infer(interpreter, model.subgraphs[0], inferences, arguments)
        if options.profiling:
            save(profile, PROFILE, [delegate.get_profiling_result()])
            print(printable(f"Profile: [{profile}]"))


def _inferences(path: str, model: Model) -> list[list[InputFile]]:
    inputs = model.subgraphs[0].inputs
    specs = [
        TensorSpec(t.name, t.shape, DTYPES.get(t.type, np.dtype(object)), None) for t in inputs
    ]
    positions = {tensor.index: position for position, tensor in enumerate(inputs)}
    names = (pair for s in model.signatures if s.subgraph == 0 for pair in s.inputs.items())
    return read_input_list(path, specs, {n: positions[at] for n, at in names if at in positions})


def _infer(
    interpreter: Any, main: Subgraph, inferences: list[list[InputFile]], flags: argparse.Namespace
) -> None:
    from tqdm import tqdm

    paths = result_paths([tensor.name for tensor in main.outputs])
    for number, files in enumerate(tqdm(inferences, unit="inference", leave=False, disable=None)):
        for tensor, file in zip(main.inputs, files, strict=True):
            if (array := file.read()).size:
                interpreter.set_tensor(tensor.index, array)
        start = time.perf_counter()
        interpreter.invoke()
        elapsed_ms = 1e3 * (time.perf_counter() - start)
        if number == 0:  # Only now is it clear that there will be results to take their place.
            _remove_earlier_results(flags.output)
        folder = Path(flags.output, f"Result_{number}")
        for tensor, path in zip(main.outputs, paths, strict=True):
            result = read_tensor(interpreter._interpreter, tensor.index, 0)
            make_folder((folder / path).parent)
            content = b"".join(result.flat) if result.dtype.kind == "O" else result.tobytes()
            save(folder / path, RAW, [content])
        if flags.verbose:
            tqdm.write(
                printable(f"{files[0].place}: {elapsed_ms:.2f} ms on this host, in {folder}")
            )
    print(printable(f"Outputs: [{flags.output}]"))


def _earlier_results(output: str) -> Iterator[Path]:
    """Yield all that the folders Result_N hold, and each folder after its content."""
    for top in user_path(output).glob("Result_*"):
        if re.fullmatch(r"Result_\d+", top.name):
            if top.is_symlink() or not top.is_dir():
                raise OutputError(f"{top} is no folder of results: give another --output")
            for folder, _, names in os.walk(top, topdown=False):
                yield from (Path(folder, name) for name in (*names, ""))


def _remove_earlier_results(output: str) -> None:
    """A file that this program cannot have written stays, and so does its folder."""
    for path in list(_earlier_results(output)):
        try:
            if path.is_dir() and not any(path.iterdir()):
                path.rmdir()
            elif path.suffix == RAW.suffix and not path.is_dir():
                path.unlink()
        except OSError as error:
            raise OutputError(f"cannot remove the old result {path}: {error.strerror}") from error


@contextlib.contextmanager
def _litert_errors() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise LiteRTError.from_exception(error) from error
