"""IR as text, with the weights in a folder beside it."""

import io
import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import Builtin, ModuleOp, UnknownLoc
from xdsl.ir import Operation
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import DiagnosticException, ParseError
from xdsl.utils.lexer import Token
from xdsl.utils.mlir_lexer import MLIRLexer, MLIRToken, MLIRTokenKind

from qcompiler.dialects.constants import WEIGHTS_FOLDER, Constant
from qcompiler.errors import ModelError
from qcompiler.files import make_folder, save, user_path, write_atomically
from qcompiler.kinds import IR
from qcompiler.universe import UNIVERSE


class IRPrinter(Printer):
    """Prints each location that is known, since the source nodes are in it."""

    @cached_property
    def weights(self) -> dict[str, Constant]:
        """The constants that it has left out of the text."""
        return {}

    def print_op(self, op: Operation) -> None:
        outer, self.print_debuginfo = self.print_debuginfo, not isinstance(op.location, UnknownLoc)
        super().print_op(op)
        self.print_debuginfo = outer

    def print_string(self, text: str, *, indent: int | None = None) -> None:
        """xDSL's own keeps count of columns, which takes a third of the time."""
        if "\n" in text:
            super().print_string(text, indent=indent)
        else:
            self._write(text)


class _TextLexer(MLIRLexer):
    """xDSL prints a name that is not ASCII with escapes, and would read those back as bytes."""

    def _lex_string_literal(self, start_pos: int) -> MLIRToken:
        return Token(MLIRTokenKind.STRING_LIT, super()._lex_string_literal(start_pos).span)


class _PlacingParser(Parser):
    @cached_property
    def places(self) -> dict[Operation, int]:
        return {}

    def parse_operation(self) -> Operation:
        start, op = self.pos, super().parse_operation()
        self.places[op] = start
        return op


def ir_context() -> Context:
    context = Context()
    context.load_dialect(Builtin)
    for name, dialect in UNIVERSE.all_dialects.items():
        context.register_dialect(name, dialect)
    return context


def read_module(path: str | os.PathLike[str]) -> tuple[ModuleOp, Callable[[Operation], str]]:
    """Parse a file. Return its module, not yet verified, and what gives an op's `file:line: `."""
    try:
        text = (path := user_path(path)).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ModelError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error
    parser = _PlacingParser(ir_context(), text, os.fspath(path))
    parser.lexer.__class__ = _TextLexer

    def place(position: int | None) -> str:
        return "" if position is None else f"{path}:{len(text[: position + 1].splitlines())}: "

    try:
        return parser.parse_module(), lambda op: place(parser.places.get(op))
    except ParseError as error:
        raise ModelError(str(error).strip()) from error
    except (DiagnosticException, ValueError, RecursionError) as error:
        raise ModelError(f"{place(parser.pos)}{error.args[0]}") from error


def print_module(module: ModuleOp) -> tuple[str, dict[str, Constant]]:
    """Return a module's text, and the constants that it names by key."""
    printer = IRPrinter(stream=(text := io.StringIO()))
    printer.print_op(module)
    return text.getvalue() + "\n", printer.weights


def write_module(module: ModuleOp, path: Path) -> None:
    text, weights = print_module(module)
    for key, constant in weights.items():
        if not (file := path.parent / WEIGHTS_FOLDER / f"{key}.npy").exists():
            make_folder(file.parent)
            np.save(content := io.BytesIO(), constant.values)
            write_atomically(file, [content.getbuffer()])
    save(path, IR, [text.encode()])


class Dumper:
    """A pipeline's watcher, which hands each module on to another."""

    def __init__(
        self, folder: str | os.PathLike[str], then: Callable[[str, ModuleOp], None] | None = None
    ) -> None:
        self._folder = user_path(folder)
        self._then = then
        self._count = 0

    def __call__(self, stage: str, module: ModuleOp) -> None:
        self._count = 0 if stage == "import" else self._count + 1
        make_folder(self._folder)
        write_module(module, self._folder / f"{self._count:02}-{stage}.mlir")
        if self._then:
            self._then(stage, module)
