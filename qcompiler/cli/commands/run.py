"""`qcompiler run`."""

import argparse
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from io import BytesIO
from itertools import chain
from pathlib import Path
from typing import IO

import numpy as np

from qcompiler.cli.data_flags import add_data_flags, given_data
from qcompiler.cli.flags import add_compile_flags, open_context, option_files
from qcompiler.data.dataset import inputs_of, with_progress
from qcompiler.data.values import dequantized
from qcompiler.errors import OutputError
from qcompiler.files import check_outputs, make_folder, save, user_path
from qcompiler.kinds import ARRAY, CSV, RAW
from qcompiler.qhpi import Array
from qcompiler.report.records import Records
from qcompiler.report.text import table
from qcompiler.running.runner import CPU_KERNELS

_INDEX = "samples.csv"
_MOST_SHOWN = 100
_CHUNK_BYTES = 1 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("blob", help="a context blob, or a .tflite file to compile first")
    parser.add_argument(
        "inputs", nargs="*", metavar="INPUT", help="a file for each, in order or as NAME=PATH"
    )
    parser.add_argument("-o", "--output", metavar="DIR", help="save each output as output_<n>.npy")
    parser.add_argument("--raw", action="store_true", help="save raw bytes in place of .npy")
    parser.add_argument(
        "--dequantize",
        action=argparse.BooleanOptionalAction,
        help="give real values; the default for --data, pictures and real inputs, but not --raw",
    )
    parser.add_argument("--signature", metavar="KEY", help="by default, the main subgraph")
    parser.add_argument("--threads", type=int, metavar="N", help="host threads; by default, all")
    parser.add_argument("--checked", action="store_true", help="check each access against the plan")
    parser.add_argument("--seed", type=int, default=0, help="of a checked run's order")
    parser.add_argument(
        "--cpu-kernels", choices=CPU_KERNELS, default=CPU_KERNELS[0], help="LiteRT's, for CPU nodes"
    )
    add_data_flags(parser)
    add_compile_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    context, signature = open_context(arguments.blob, arguments), arguments.signature
    taken, specs = inputs_of(context, signature), context.signature_outputs(signature)
    data, kind = given_data(arguments, arguments.inputs, taken[0]), RAW if arguments.raw else ARRAY
    total = data.total(*taken) if data.path else None
    folder = Path(arguments.output or "")
    paths = [folder / f"output_{position}{kind.suffix}" for position in range(len(specs))]
    if arguments.output:
        read = chain([arguments.blob], data.paths(*taken), option_files(arguments))
        written = [*((path, kind) for path in paths), (folder / _INDEX, CSV)]
        check_outputs(written, read, makes_folders=True)
    how = {name: vars(arguments)[name] for name in ("threads", "checked", "seed", "cpu_kernels")}
    names, is_real = [], arguments.dequantize
    rows: list[tuple[object, ...]] = []
    with ExitStack() as open_files:
        stacks = [
            _Stack(open_files.enter_context(tempfile.SpooledTemporaryFile(_CHUNK_BYTES)))
            for _ in specs
        ]
        for sample in with_progress(data.samples(*taken), total):
            inputs = sample.inputs(values=(values := sample.read()))
            if is_real is None:
                is_converted = any(a.dtype != b.dtype for a, b in zip(values, inputs, strict=True))
                is_real = not arguments.raw and bool(
                    is_converted or data.path or sample.has_pictures
                )
            outputs = context.run(inputs, signature=signature, **how)
            outputs = list(map(dequantized, outputs, specs)) if is_real else outputs
            names.append(sample.name)
            for position, (spec, array) in enumerate(zip(specs, outputs, strict=True)):
                if arguments.output:
                    stacks[position].add(array, sample.name)
                if len(names) <= _MOST_SHOWN:
                    form = f"{array.dtype}{list(array.shape)}"
                    rows.append((sample.name, position, spec.name, form, _digest(array)))
        is_set = data.path is not None or len(names) > 1
        if arguments.output:
            make_folder(folder)
            for path, stack in zip(paths, stacks, strict=True):
                save(path, kind, chain([] if arguments.raw else [stack.header(is_set)], stack))
            if is_set or user_path(folder / _INDEX).exists():  # An earlier one would mislead.
                index = Records({"row": row, "sample": name} for row, name in enumerate(names))
                index.save_csv(folder / _INDEX)
    rows.insert(0, ("sample", "output", "name", "type", "values"))
    print(table(row if is_set else row[1:] for row in rows))
    if len(names) > _MOST_SHOWN:
        print(f"and {len(names) - _MOST_SHOWN:,} more samples")


class _Stack:
    """One output of every sample, kept on disk until all have run."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._count, self._first = file, 0, np.empty(0)

    def add(self, array: Array, sample: str) -> None:
        array = array.astype(bytes) if array.dtype.hasobject else array
        if not self._count:
            self._first = array
        elif (array.shape, array.dtype) != (self._first.shape, self._first.dtype):
            shapes = f"{list(array.shape)} after {list(self._first.shape)}"
            raise OutputError(f"{sample} gives an output of {shapes}: run such samples one by one")
        try:
            self._file.write(array.tobytes())
        except OSError as error:
            raise OutputError(f"cannot write a temporary file: {error.strerror}") from error
        self._count += 1

    def header(self, is_stacked: bool) -> bytes:
        shape = (self._count,) * is_stacked + self._first.shape
        fields = {"descr": self._first.dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(text := BytesIO(), fields)
        return text.getvalue()

    def __iter__(self) -> Iterator[bytes]:
        self._file.seek(0)
        return iter(partial(self._file.read, _CHUNK_BYTES), b"")


def _digest(array: Array) -> str:
    if not array.size or array.dtype.kind not in "iuf":
        return ""
    return f"from {array.min():.6g} to {array.max():.6g}, the largest at index {np.argmax(array)}"
