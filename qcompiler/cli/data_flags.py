"""The keywords of `Data` as flags, for every command that takes samples."""

import argparse
import os
import re
from collections.abc import Sequence
from typing import Any

from qcompiler.data.dataset import DATA_KEYS, Data
from qcompiler.data.pictures import CHANNEL_ORDERS
from qcompiler.errors import InputError, OptionError
from qcompiler.files import user_path
from qcompiler.running.tensors import TensorSpec


def _numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in re.split(r"[\s,x]+", text.strip("[]() ,"))]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is no list such as 0.5,0.5,0.5") from None


def output_choice(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def add_data_flags(parser: argparse.ArgumentParser, with_labels: bool = False) -> None:
    add = parser.add_argument_group("data").add_argument
    add("--data", metavar="PATH", help="a folder of samples, a stacked array or an input list")
    if with_labels:
        add("--labels", metavar="FILE", help="rows of file,label; by default, folders' names")
        add("--classes", metavar="FILE", help="a name on each line, in the order of the outputs")
    add("--limit", type=int, metavar="N", help="take only the first N samples")
    add("--size", type=_numbers, metavar="N|HxW", help="resize pictures so, then crop the centre")
    add("--mean", type=_numbers, metavar="R,G,B", help="pictures become (x / 255 - mean) / std")
    add("--std", type=_numbers, metavar="R,G,B", help="see --mean")
    add("--channel-order", choices=CHANNEL_ORDERS, help="of pictures; rgb by default")


def data_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the keywords of the flags that were given, `--data` aside."""
    return {key: value for key in DATA_KEYS if (value := vars(arguments).get(key)) is not None}


def given_data(
    arguments: argparse.Namespace, files: Sequence[str], specs: Sequence[TensorSpec]
) -> Data:
    """Return `--data`, or else the `files` of one sample, which are in order or as NAME=PATH."""
    source = arguments.data
    if source is not None and files:
        raise OptionError("give input files or --data, not both")
    if len(files) == 1 and (files[0].endswith(".npz") or os.path.isdir(user_path(files[0]))):  # noqa: PTH112
        source = files[0]
    return Data(
        [input_paths(files, specs)] if source is None else source, **data_keywords(arguments)
    )


def input_paths(files: Sequence[str], specs: Sequence[TensorSpec]) -> list[str]:
    names = [spec.name for spec in specs]
    named = {
        position: file.removeprefix(f"{name}=")
        for file in files
        for position, name in enumerate(names)
        if name and file.startswith(f"{name}=")
    }
    rest = [file for file in files if not any(n and file.startswith(f"{n}=") for n in names)]
    if not len(files) == len(named) + len(rest) == len(specs):
        wanted = ", ".join(f"{spec.name!r} {spec}" for spec in specs)
        raise InputError(f"give one file for each input ({wanted}), not {len(files)}; or --data")
    return [named[at] if at in named else rest.pop(0) for at in range(len(specs))]
