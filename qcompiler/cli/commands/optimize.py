"""`qcompiler optimize`."""

import argparse
import json
import sys
from contextlib import redirect_stdout

from qcompiler.cli.data_flags import add_data_flags, data_keywords
from qcompiler.cli.flags import add_compile_flags, compile_keywords, option_files
from qcompiler.cli.program import is_standard_output
from qcompiler.files import check_outputs
from qcompiler.kinds import MODEL
from qcompiler.optimizing.optimize import NOT_FOR_A_FILE, optimize
from qcompiler.report.text import echo, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a .tflite file, or a bundle")
    add("-o", "--output", metavar="FILE", help="the .tflite to write; without it, only report")
    add(
        "--allow", action="append", default=[], metavar="KIND,...",
        help="rounding: results may move slightly; interface: inputs and outputs may change form",
    )  # fmt: skip
    add(
        "--repair", "--repairs", action="append", default=[], dest="repairs", metavar="FILE",
        help="a .py file with repairs of your own; may be repeated",
    )  # fmt: skip
    add("--signature", metavar="KEY", help="that --data is for; by default, the main subgraph")
    add("--seed", type=int, default=0, metavar="N", help="of the proof's random inputs")
    add("--json", action="store_true", help="print the result as JSON")
    add_data_flags(parser)
    add_compile_flags(parser, NOT_FOR_A_FILE)


def run(arguments: argparse.Namespace) -> int:
    output, given = arguments.output, arguments.data
    inputs = [arguments.model, *arguments.repairs, *option_files(arguments), *filter(None, [given])]
    check_outputs([(output, MODEL)], inputs)
    result = optimize(
        arguments.model,
        allow=",".join(arguments.allow),
        repairs=arguments.repairs,
        data=given,
        signature=arguments.signature,
        seed=arguments.seed,
        **data_keywords(arguments),
        **compile_keywords(arguments),
    )
    if output is not None:
        result.save(output)
    with redirect_stdout(sys.stderr if output and is_standard_output(output) else sys.stdout):
        if arguments.json:
            print(json.dumps(result.to_dict(), indent=2))
        else:
            echo(result)
            print(printable(f"Wrote {output}." if output else "Nothing was written: give -o FILE."))
    return 0
