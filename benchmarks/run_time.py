"""Prints the CPU time of runs beside XNNPACK's, as the tables of docs/performance.md."""

import argparse
import ctypes
import math
import multiprocessing
import subprocess
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from compile_time import THE_SET
from measure import best_of, host, mean, milliseconds, print_table

import qcompiler as qc
from qcompiler.litert.inputs import seeded_inputs
from qcompiler.runtime.executor import instruction_sets
from qcompiler.runtime.program import Transfer
from qcompiler.tflite.reader import read_model

LEVELS = {"avx2": 0, "avxvnni": 1, "avx512": 2, "avx512vnni": 3}
NATIVE = ctypes.CFUNCTYPE(ctypes.c_uint32, ctypes.c_char_p, ctypes.c_uint32, ctypes.c_uint32)
LEAST_SHARE = 0.01


def cpu_time(function, *arguments):
    start = time.thread_time()
    function(*arguments)
    return time.thread_time() - start


def least(*functions, budget):
    """Return each function's least CPU time. They take turns, to see the same machine."""
    times = []
    while len(times) < 3 or np.sum(times) < budget:
        times.append([cpu_time(function) for function in functions])
    return np.min(times, 0)


def inputs_of(path):
    return seeded_inputs(read_model(path).subgraphs[0], 0)


def xnnpack(path):
    interpreter = Interpreter(str(path), num_threads=1)
    interpreter.allocate_tensors()
    for details, array in zip(interpreter.get_input_details(), inputs_of(path), strict=True):
        interpreter.set_tensor(details["index"], array)
    return interpreter.invoke


def measure(name, models, library, budget):
    """Time one instruction set. This takes a process of its own, in which XNNPACK starts afresh."""
    if name != instruction_sets()[0]:
        features = ctypes.CDLL(library)
        if features.hide_above(LEVELS[name]):
            raise RuntimeError(f"this host cannot hold XNNPACK to {name}")
        xnnpack(models[0][0])()
        features.stop_hiding()
    pairs = []
    for path, blob in models:
        run = partial(qc.load(blob, instruction_set=name).run, inputs_of(path), threads=1)
        pairs.append(least(run, xnnpack(path), budget=budget))
    return pairs


def runs(models, names, library, budget):
    columns, header = [], ["Model"]
    for name in names:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pairs = pool.apply(measure, (name, models, library, budget))
        ratios = [own / peer for own, peer in pairs]
        floats = [r for r, (path, _) in zip(ratios, models, strict=True) if "fp32" in path.stem]
        header += [f"`{name}`", "XNNPACK", "Ratio"]
        columns += [[*map(milliseconds, times), "", ""] for times in zip(*pairs, strict=True)]
        columns.append(
            [*(f"{r:.2f}" for r in ratios), mean(ratios), mean(floats) if floats else ""]
        )
    labels = [*(path.stem for path, _ in models), "geometric mean", "of the floats"]
    print_table("Runs", header, [*zip(labels, *columns, strict=True)])


def first_run(blob, inputs):
    qc.load(blob).run(inputs, threads=1)


def threads_and_loading(models, budget):
    """These are wall times, so they need an idle host."""
    rows = []
    for path, blob in models:
        inputs, context = inputs_of(path), qc.load(blob)
        runs = (partial(context.run, inputs, threads=count) for count in (1, 2))
        loading = partial(qc.load, blob), partial(first_run, blob, inputs)
        times = [*best_of(*runs, budget=budget), *best_of(*loading, budget=0)]
        rows.append([path.stem, *map(milliseconds, times)])
    header = ["Model", "1 thread", "2 threads", "`qc.load`", "Load and first run"]
    print_table("Threads and loading", header, rows)


def symbol_at(address):
    found = (ctypes.c_char_p * 4)()
    ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), found)
    return found[2].decode().split("_avx")[0].removesuffix("_amx")


def work_of(kernel, task, bound):
    """Return the products that a call stands for, or else the bytes that it reads and writes."""
    if isinstance(task, Transfer):
        return 2 * math.prod(count for count, _, _ in bound._axes)
    result, (source, *others) = bound._outputs[0], bound._inputs
    if kernel.startswith("convolve"):
        is_batched = others[4].parameter[0] == 2
        return math.prod(result.shape) * math.prod(others[0].shape[2 * is_batched : 3])
    if kernel.startswith("depthwise"):
        return math.prod(result.shape) * math.prod(others[0].shape[1:3])
    is_epilogue = task.op.startswith("q::Hmx")
    return sum(
        math.prod(t.shape) * t.type.size for t in (result, result if is_epilogue else source)
    )


def profile(models, name):
    """Return each kernel's seconds and work, in the models that are one partition."""
    times, work = Counter(), Counter()
    for path, blob in models:
        context, inputs = qc.load(blob, instruction_set=name), inputs_of(path)
        context.run(inputs, threads=1)
        executor, *others = context._runner._executors.values()
        if others:
            continue
        executor._set_inputs(inputs)
        calls = [
            (task, bound, call)
            for task, bound in zip(executor.program.tasks, executor._tasks, strict=True)
            for call in (bound.loop_call.sequence() if bound.loop_call else ())
        ]
        bound_calls = [partial(NATIVE(call.function), call.arguments, 0, 1) for *_, call in calls]
        for (task, bound, call), took in zip(calls, least(*bound_calls, budget=0), strict=True):
            kernel = symbol_at(call.function)
            times[kernel] += took
            work[kernel] += work_of(kernel, task, bound)
    return times, work


def peak_of(kernel, name, library):
    """Return a rate: of bare products in the kernel's instructions, or of a copy within L2."""
    if not kernel.startswith(("convolve", "depthwise")):
        source, target = np.ones((2, 256 << 10), np.uint8)
        sources = [source] * 50  # One copy is too short for a virtual machine's CPU clock.
        [took] = least(lambda: [np.copyto(target, each) for each in sources], budget=0.05)
        return 2 * len(sources) * source.size / took
    if kernel.startswith("depthwise") and name == "amx":
        name = "avx512vnni"
    of_floats = {"avxvnni": "avx2", "avx512vnni": "avx512"}.get(name, name)
    function = f"floats_{of_floats}" if "float" in kernel else f"bytes_{name}"
    function = getattr(ctypes.CDLL(library), function)
    function.restype = ctypes.c_long
    return function() / least(function, budget=0.05)[0]


def kernels(models, names, library):
    profiles = [profile(models, name) for name in names]
    first, rows = profiles[0][0], []
    for kernel, took in first.most_common():
        if took < LEAST_SHARE * first.total():
            break
        unit = "GMAC/s" if kernel.startswith(("convolve", "depthwise")) else "GB/s"
        rows.append([f"`{kernel}`, {unit}"])
        for name, (times, work) in zip(names, profiles, strict=True):
            rate, peak = work[kernel] / times[kernel], peak_of(kernel, name, library)
            share = times[kernel] / times.total()
            rows[-1] += [
                f"{share:.0%}",
                f"{rate / 1e9:.3g} of {peak / 1e9:.0f}",
                f"{rate / peak:.0%}",
            ]
    header = [title for name in names for title in (f"`{name}`: time", "Rate", "Of peak")]
    print_table("Kernels", ["Kernel", *header], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="where the .tflite files are")
    parser.add_argument("--models", nargs="+", default=THE_SET, help="file names, less .tflite")
    parser.add_argument("--sets", nargs="+", default=instruction_sets()[:1], help="of instructions")
    tables = ["runs", "kernels", "threads"]
    parser.add_argument("--tables", nargs="+", default=tables[:1], choices=tables)
    parser.add_argument("--seconds", type=float, default=2, help="for each model and set")
    arguments = parser.parse_args()
    files = {p.stem: p for folder in arguments.folders for p in folder.glob("*.tflite")}
    if missing := [name for name in arguments.models if name not in files]:
        parser.error(f"the folders lack {', '.join(missing)}")
    print(f"Host: {host()}\n", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        library = f"{scratch}/host.so"
        if arguments.sets != instruction_sets()[:1] or "kernels" in arguments.tables:
            source = Path(__file__).with_name("host.c")
            subprocess.run(["cc", "-O1", "-shared", "-fPIC", source, "-o", library], check=True)
        models = [(files[name], Path(scratch, f"{name}.qctx")) for name in arguments.models]
        for path, blob in models:
            qc.compile(path).save(blob)
        if "runs" in arguments.tables:
            runs(models, arguments.sets, library, arguments.seconds)
        if "kernels" in arguments.tables:
            kernels(models, arguments.sets, library)
        if "threads" in arguments.tables:
            threads_and_loading(models, arguments.seconds)


if __name__ == "__main__":
    main()
