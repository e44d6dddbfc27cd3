"""`qcompiler compile`."""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

from qcompiler.cli.flags import add_compile_flags, compile_keywords, option_files
from qcompiler.cli.program import is_standard_output
from qcompiler.compiling.compiler import compile_with
from qcompiler.compiling.options import CompileOptions, Hooks
from qcompiler.files import check_outputs
from qcompiler.kinds import BLOB
from qcompiler.report.text import echo, table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a .tflite file, or a .litertlm or .task bundle")
    parser.add_argument("-o", "--output", metavar="BLOB", help="where to save the context blob")
    parser.add_argument("--json", action="store_true", help="print the summary alone, as JSON")
    parser.add_argument(
        "--signature", metavar="KEY", help="whose figures to give in full; all are compiled"
    )
    parser.add_argument("--time-passes", action="store_true", help="show each pass's time")
    add_compile_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    check_outputs([(arguments.output, BLOB)], [arguments.model, *option_files(arguments)])
    with _progress() as on_stage:
        hooks = Hooks(on_stage=on_stage)
        context = compile_with(
            arguments.model, CompileOptions(**compile_keywords(arguments)), hooks
        )
    if arguments.output:
        is_piped = is_standard_output(arguments.output)
        context.save(arguments.output)
        if is_piped:
            return  # A summary would be taken for a part of the blob.
    summary = context.signature_summary(arguments.signature)
    if arguments.json:
        import json

        print(json.dumps(summary.to_dict(), indent=2))
    else:
        echo(summary)
    if arguments.time_passes:
        times = [*hooks.seconds.items(), ("in all", sum(hooks.seconds.values()))]
        rows = [(name, f"{seconds * 1e3:.1f} ms") for name, seconds in times]
        print(table(rows, "<>"), file=sys.stderr)


@contextmanager
def _progress() -> Iterator[Callable[[str], None] | None]:
    """On a terminal, name the running pass once the compile has taken two seconds."""
    if not sys.stderr.isatty():
        yield None
        return
    start = time.monotonic()
    with ExitStack() as stack:

        @cache
        def bar() -> Any:
            from tqdm import tqdm  # It takes a tenth of a short compile to import.

            return stack.enter_context(tqdm(bar_format="compiling: {desc}", leave=False))

        def show(stage: str) -> None:
            if time.monotonic() - start > 2:
                bar().set_description_str(stage)

        yield show
