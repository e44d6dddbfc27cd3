"""How `evaluate` scales: its memory from 100 samples to 10,000, and its speed from 1 core to 2.

    python benchmarks/evaluate.py FLOAT.tflite VARIANT.tflite [--samples N] [--only memory|speed]

Each figure is of the whole command, on a folder of `.npy` files. Memory is the peak of all of its
processes together. For speed, the command is held to one core and then to two, so it needs Linux.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from qcompiler.litert.inputs import seeded_inputs
from qcompiler.tflite.reader import read_model

DISTINCT = 16


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    parent_cpu_seconds: float
    peak_bytes: int

    def __str__(self):
        cpu = f"{self.cpu_seconds:.1f} s of CPU, {self.parent_cpu_seconds:.1f} in the first process"
        return f"{self.seconds:.1f} s; {cpu}"


def write_samples(folder, model, count):
    """A few distinct files are linked many times, to spare the disk."""
    folder.mkdir()
    subgraph = read_model(model).subgraphs[0]
    for number in range(count):
        if number < DISTINCT:
            np.save(folder / f"{number}.npy", seeded_inputs(subgraph, number)[0])
        else:
            (folder / f"{number}.npy").hardlink_to(folder / f"{number % DISTINCT}.npy")
    return folder


def evaluate(models, folder, cores):
    command = [sys.executable, "-m", "qcompiler", "evaluate", *models, "--data", folder]
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    start, peak, cpu = time.perf_counter(), 0, {}
    child = psutil.Popen(
        [*command, "--workers", str(cores)],
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: os.sched_setaffinity(0, allowed),
    )
    while child.poll() is None:
        with suppress(psutil.Error):
            family = [child, *child.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in family))
            cpu |= {member.pid: sum(member.cpu_times()[:2]) for member in family}
        time.sleep(0.25)
    if child.returncode:
        sys.exit("the command failed")
    return Run(time.perf_counter() - start, sum(cpu.values()), cpu[child.pid], peak)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs=2, metavar="MODEL")
    parser.add_argument("--samples", type=int, default=10_000)
    parser.add_argument("--only", choices=("memory", "speed"))
    arguments = parser.parse_args()
    models, count = arguments.models, arguments.samples
    with tempfile.TemporaryDirectory() as scratch:
        many = write_samples(Path(scratch, "many"), models[0], count)
        print("two cores:", two := evaluate(models, many, 2), flush=True)
        if arguments.only != "speed":
            few = evaluate(models, write_samples(Path(scratch, "few"), models[0], 100), 2)
            peaks = f"{few.peak_bytes >> 20} MB for 100, {two.peak_bytes >> 20} MB for {count:,}"
            print(f"memory: {peaks}: {two.peak_bytes / few.peak_bytes:.2f} times")
        if arguments.only != "memory":
            one = evaluate(models, many, 1)
            print("one core:", one)
            print(f"speed: {one.seconds / two.seconds:.2f} times")


if __name__ == "__main__":
    main()
