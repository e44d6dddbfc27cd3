"""The `qcompiler` program. Each command is a module with `add_arguments` and `run`."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module

from qcompiler.cli.program import expanded, guarded
from qcompiler.cli.startup import tune_process
from qcompiler.version import __version__

COMMANDS = {
    "compile": "compile a TFLite model to a context blob, and print its summary",
    "optimize": "rewrite a model so that the phone's NPU takes it whole, and prove it the same",
    "run": "run a context blob, or a model, on input files",
    "verify": "compare a model's tensors with LiteRT's, and find the first that differs",
    "evaluate": "compare quantized variants with their float model, on your own samples",
    "check": "hold a model to budgets and to a baseline, as a gate in CI",
    "inspect": "show what a context blob or a profile holds",
    "report": "say why a model is slow: findings, a page of pictures, a trace",
    "sweep": "compile models over targets, VTCM sizes and options, into one table",
    "ops": "list the ops that run on the NPU, or show one's rules",
    "targets": "list the chips, or show one",
    "calibrate": "fit a target to latencies measured on your own device",
    "package": "start an op package, or check one against its NumPy references",
}


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:
        arguments = expanded(sys.argv[1:])
        tune_process(is_compile="compile" in arguments[:1])
    parser = argparse.ArgumentParser(
        prog="qcompiler",
        description="Compile TFLite models for a model of Qualcomm's Hexagon NPU, and run them.",
        epilog="Start with `qcompiler compile model.tflite`. Each command has its own --help.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"qcompiler {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, purpose in COMMANDS.items():
        description = f"{purpose[0].upper()}{purpose[1:]}."
        command = commands.add_parser(
            name, help=purpose, description=description, allow_abbrev=False
        )
        if name in arguments[:1]:  # Importing the others would slow every start.
            module = import_module(f"{__package__}.commands.{name}")
            module.add_arguments(command)
            # Files may stand on both sides of flags, which argparse cannot allow with subcommands.
            parse = command.parse_args if name == "package" else command.parse_intermixed_args
            return guarded("qcompiler", partial(module.run, parse(arguments[1:])))
    parser.parse_args(arguments)  # It prints the help, the version or an error, and exits.
    return 2
