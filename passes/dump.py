"""Writes the IR after each stage to a folder, with the weights beside the text."""

import io
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from qcompiler.dialects.constants import WEIGHTS_FOLDER, Constant, WeightsPrinter
from qcompiler.files import make_folder, write_atomically


def print_module(module: ModuleOp, locations: bool = False) -> tuple[str, dict[str, Constant]]:
    """Return a module's text, and the constants that it names by key."""
    text = io.StringIO()
    printer = WeightsPrinter(stream=text, print_debuginfo=locations)
    printer.print_op(module)
    return text.getvalue() + "\n", printer.weights


def write_module(module: ModuleOp, path: Path, locations: bool = False) -> None:
    text, weights = print_module(module, locations)
    for key, constant in weights.items():
        if not (file := path.parent / WEIGHTS_FOLDER / f"{key}.npy").exists():
            make_folder(file.parent)
            np.save(content := io.BytesIO(), constant.values)
            write_atomically(file, [content.getbuffer()])
    write_atomically(path, [text.encode()])


class Dumper:
    """A pipeline's watcher, which hands each module on to another."""

    def __init__(
        self, folder: str | os.PathLike[str], then: Callable[[str, ModuleOp], None] | None = None
    ) -> None:
        self._folder = Path(folder)
        self._then = then
        self._count = 0

    def __call__(self, stage: str, module: ModuleOp) -> None:
        self._count = 0 if stage == "import" else self._count + 1
        make_folder(self._folder)
        write_module(module, self._folder / f"{self._count:02}-{stage}.mlir")
        if self._then:
            self._then(stage, module)
