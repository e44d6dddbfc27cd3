"""Prints the CPU time of compiles beside a peer's, as the table of docs/performance.md."""

import argparse
import gc
import math
import os
import shlex
import subprocess
import sys
import tempfile
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
from measure import best_of, host, mean, milliseconds, print_table

import qcompiler as qc

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT))
from tests.support.models import ModelBuilder  # noqa: E402

THE_SET = [
    *("mlperf_tiny_vww_int8", "mobilenet_v2_224_int8", "resnet50_int8", "mobilenetv3_fp32"),
    *("resnet18_fp32", "resnet18_dyn8", "yolov8n_fp32", "yolov8n_w8a8"),
    *("minilm_fp32", "minilm_w8a8", "minilm_dyn8", "dinov2s_fp32", "dinov2s_w8a8"),
]
MB = 1e6
_SHARING = 10
_ONE_AFTER_ANOTHER = """
import sys, time, qcompiler
for path in sys.argv[2:]:
    qcompiler.compile(path).save(sys.argv[1])
    print(time.process_time())
"""


def run(command, scratch):
    """Return a command's output and CPU time. It has cached bytecode, as after an install."""
    environment = os.environ | {"PYTHONPYCACHEPREFIX": str(scratch / "bytecode")}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    with (scratch / "log").open("w+") as log:
        child = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=log)
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{(scratch / 'log').read_text()}")
    return output, usage.ru_utime + usage.ru_stime


def in_one_process(paths, scratch):
    """Return each model's time, with its share of what the process takes to start and end."""
    first = ROOT / "examples" / "shapes_int8.tflite"  # It is tiny, and has all imported.
    command = [sys.executable, "-c", _ONE_AFTER_ANOTHER, scratch / "out.qctx", first, *paths]
    output, total = run(command, scratch)
    times = np.diff([*map(float, output.split())])
    return times + (total - times.sum()) / _SHARING


def beside_peer(paths, peer, rounds, scratch):
    program = Path(sys.executable).with_name("qcompiler")

    def in_turn(path):
        commands = [
            [word.format(model=path, output=scratch / "peer.out") for word in peer],
            [program, "compile", path, "-o", scratch / "out.qctx"],
        ]
        return [run(command, scratch)[1] for command in commands]

    def one_round():
        return np.column_stack([[*map(in_turn, paths)], in_one_process(paths, scratch)])

    in_turn(paths[0])  # It fills the cache of bytecode.
    times = np.min([one_round() for _ in range(rounds)], axis=0)
    ratios = times[:, 1:] / times[:, :1]
    rows = [
        [path.stem, *map(milliseconds, own), *(f"{ratio:.2f}" for ratio in of_peer)]
        for path, own, of_peer in zip(paths, times, ratios, strict=True)
    ]
    header = ["Model", "Peer", "Process", "One of ten", "Process / peer", "One of ten / peer"]
    print_table("Compiling", header, [*rows, ["geometric mean", "", "", "", *map(mean, ratios.T)]])


def residual_network(layers, pixels, channels=64):
    """Return a model of 3 x 3 convolutions, with a sum around each pair."""
    rng, m, side = np.random.default_rng(0), ModelBuilder(), round(math.sqrt(pixels))
    x = skipped = m.input((1, side, side, channels), "int8", scale=0.05)
    for layer in range(layers):
        weights = rng.integers(-127, 128, (channels, 3, 3, channels), np.int8)
        bias = m.constant(rng.integers(-99, 99, channels, np.int32), scale=0.05 * 0.001)
        operands = [x, m.constant(weights, scale=0.001), bias]
        x = m.op("CONV_2D", operands, m.tensor(None, "int8", scale=0.05, zero_point=layer % 99))
        if layer % 2:
            x = skipped = m.op("ADD", [x, skipped], m.tensor(None, "int8", scale=0.05))
    return m.build([x])


def allocated_bytes(model):
    gc.collect()
    tracemalloc.start()
    qc.compile(model)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def growth(layers=40, pixels=160 * 160):
    sizes = {
        f"{layers} layers, {pixels} pixels": (layers, pixels),
        "10 times the layers": (10 * layers, pixels),
        "10 times the pixels": (layers, 10 * pixels),
    }
    models = [residual_network(*size) for size in sizes.values()]
    times = best_of(*(partial(qc.compile, model) for model in models), budget=0)
    peaks = list(map(allocated_bytes, models))
    rows = [
        [name, milliseconds(t), f"{t / times[0]:.1f}", f"{p / MB:.1f} MB", f"{p / peaks[0]:.1f}"]
        for name, t, p in zip(sizes, times, peaks, strict=True)
    ]
    header = ["Residual network", "`qc.compile`", "Ratio", "Peak allocated", "Ratio"]
    print_table("Compiling as a model grows", header, rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, help="where the .tflite files are")
    parser.add_argument("--peer", type=shlex.split, help="its command, with {model} and {output}")
    parser.add_argument("--models", nargs="+", default=THE_SET, help="file names, less .tflite")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--growth", action="store_true", help="time a model as it grows")
    arguments = parser.parse_args()
    if not (arguments.peer or arguments.growth):
        parser.error("give --peer, --growth or both")
    print(f"Host: {host()}\n")
    if arguments.peer:
        files = {p.stem: p for folder in arguments.folders for p in folder.glob("*.tflite")}
        if missing := [name for name in arguments.models if name not in files]:
            parser.error(f"the folders lack {', '.join(missing)}")
        with tempfile.TemporaryDirectory() as scratch:
            paths = [files[name] for name in arguments.models]
            beside_peer(paths, arguments.peer, arguments.rounds, Path(scratch))
    if arguments.growth:
        growth()


if __name__ == "__main__":
    main()
