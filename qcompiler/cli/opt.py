"""The `qcompiler-opt` program: runs passes on a `.mlir` or `.tflite` file, and writes either."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass, PassPipeline
from xdsl.universe import Universe
from xdsl.utils.exceptions import ParseError

from qcompiler.cli.flags import add_compile_flags, compile_keywords, is_model, option_files
from qcompiler.cli.program import guarded
from qcompiler.compiling.driver import settings_for
from qcompiler.compiling.modules import export_tflite, import_model
from qcompiler.compiling.options import CompileOptions
from qcompiler.compiling.resize import resize_module
from qcompiler.dialects.verify import problem_in
from qcompiler.errors import ModelError, OptionError
from qcompiler.files import check_outputs, user_path
from qcompiler.kinds import IR, MODEL
from qcompiler.passes.dump import ir_context, print_module, read_module, write_module
from qcompiler.passes.pipeline import PASSES
from qcompiler.passes.settings import configure, settings_of
from qcompiler.running.packages import registry_of


def main(arguments: Sequence[str] | None = None) -> int:
    names = [stage.name for stage in PASSES]
    parser = argparse.ArgumentParser(
        prog="qcompiler-opt",
        description="Run passes on IR or on a TFLite model, and print the IR.",
        epilog=f"The compiler's passes are, in order: {', '.join(names)}.",
        allow_abbrev=False,
    )
    parser.add_argument("input", help="a .mlir or a .tflite file")
    parser.add_argument(
        "-p", "--passes", dest="pipeline", default="", metavar="PASS,...",
        help="such as tfl-fold,'qhpi-tile{room=0.5}'",
    )  # fmt: skip
    parser.add_argument(
        "--through", choices=names, metavar="PASS", help="first run all up to this one"
    )
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="write a .tflite file, or IR with weights beside it"
    )
    add_compile_flags(parser, ("optimization", "strict", "cache_dir", "model_token", "dump_ir"))
    parsed = parser.parse_args(arguments)
    count = names.index(parsed.through) + 1 if parsed.through else 0
    return guarded("qcompiler-opt", lambda: _run(parsed, PASSES[:count]))


def _run(arguments: argparse.Namespace, first: Sequence[ModulePass]) -> None:
    kind = MODEL if (arguments.output or "").lower().endswith(".tflite") else IR
    check_outputs([(arguments.output, kind)], [arguments.input, *option_files(arguments)])
    try:
        chosen = PassPipeline.parse_spec(Universe.get_multiverse().all_passes, arguments.pipeline)
    except (ValueError, TypeError, ParseError) as error:
        raise OptionError(f"cannot run the passes {arguments.pipeline!r}: {error}") from error
    module = _read(arguments.input, compile_keywords(arguments))
    for stage in (*first, *chosen.passes):
        stage.apply(ir_context(), module)
        if problem := problem_in(module):
            raise ModelError(f"the IR is invalid after {stage.name}: {problem}")
    if kind == MODEL:
        export_tflite(module, arguments.output)
    elif arguments.output:
        write_module(module, user_path(arguments.output))
    else:
        sys.stdout.write(print_module(module)[0])


def _read(path: str, keywords: dict[str, Any]) -> ModuleOp:
    """Read a file, and give it the op packages and, if it has none, the settings."""
    options = CompileOptions(**keywords)
    registry = registry_of(options.op_packages)
    if is_model(path):
        module, place = import_model(path), None
    else:
        module, place = read_module(path)
    kept = settings_of(module)
    if kept and keywords.keys() - {"op_packages"}:
        raise OptionError(f"{path} holds its own settings: edit its first line in place of flags")
    configure(module, kept or settings_for(options), registry)
    if place and (problem := problem_in(module, place)):
        raise ModelError(f"the IR is invalid: {problem}")
    if options.input_shapes:
        resize_module(module, options.input_shapes, registry)
    return module
