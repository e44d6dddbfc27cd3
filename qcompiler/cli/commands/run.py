"""`qcompiler run`."""

import argparse
from pathlib import Path

import numpy as np

from qcompiler.cli.arrays import input_paths, npy_bytes, read_inputs
from qcompiler.cli.flags import add_compile_flags, open_context, option_files
from qcompiler.files import check_outputs, make_folder, save
from qcompiler.kinds import ARRAY, RAW
from qcompiler.qhpi import Array
from qcompiler.report.text import table
from qcompiler.running.runner import CPU_KERNELS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("blob", help="a context blob, or a .tflite file to compile first")
    parser.add_argument(
        "inputs", nargs="*", metavar="INPUT", help=".npy or raw files, in order or as NAME=PATH"
    )
    parser.add_argument("-o", "--output", metavar="DIR", help="save each output as output_<n>.npy")
    parser.add_argument("--raw", action="store_true", help="save raw bytes in place of .npy")
    parser.add_argument("--signature", metavar="KEY", help="by default, the main subgraph")
    parser.add_argument("--threads", type=int, metavar="N", help="host threads; by default, all")
    parser.add_argument("--checked", action="store_true", help="check each access against the plan")
    parser.add_argument("--seed", type=int, default=0, help="of a checked run's order")
    parser.add_argument(
        "--cpu-kernels", choices=CPU_KERNELS, default=CPU_KERNELS[0], help="LiteRT's, for CPU nodes"
    )
    add_compile_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    context, signature = open_context(arguments.blob, arguments), arguments.signature
    taken, specs = context.signature_inputs(signature), context.signature_outputs(signature)
    inputs, kind = read_inputs(arguments.inputs, taken), RAW if arguments.raw else ARRAY
    names = (f"output_{position}{kind.suffix}" for position in range(len(specs)))
    paths = [Path(arguments.output, name) for name in names] if arguments.output else []
    read = [arguments.blob, *input_paths(arguments.inputs, taken), *option_files(arguments)]
    check_outputs([(path, kind) for path in paths], read)
    outputs = context.run(
        inputs,
        signature=signature,
        threads=arguments.threads,
        checked=arguments.checked,
        seed=arguments.seed,
        cpu_kernels=arguments.cpu_kernels,
    )
    if arguments.output:
        make_folder(arguments.output)
        for path, array in zip(paths, outputs, strict=True):
            save(path, kind, [array.tobytes() if arguments.raw else npy_bytes(array)])
    rows = [
        (position, spec.name, f"{array.dtype}{list(array.shape)}", _digest(array))
        for position, (spec, array) in enumerate(zip(specs, outputs, strict=True))
    ]
    print(table([("output", "name", "type", "values"), *rows]))


def _digest(array: Array) -> str:
    if not array.size or array.dtype.kind not in "iuf":
        return ""
    return f"from {array.min():.6g} to {array.max():.6g}, the largest at index {np.argmax(array)}"
