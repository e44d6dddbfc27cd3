"""`qcompiler report`."""

import argparse
import sys

from qcompiler.cli.flags import add_compile_flags, open_context, option_files
from qcompiler.files import check_outputs
from qcompiler.kinds import CSV, PAGE, TRACE
from qcompiler.report.text import echo, printable, summary_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "For example: qcompiler report model.tflite --vtcm-mb 2 -o report.html"
    parser.add_argument("model", help="a .tflite file, or a context blob, which has no IR")
    parser.add_argument(
        "-o", "--output", metavar="HTML", help="write every view into one page, for use offline"
    )
    parser.add_argument("--no-ir", action="store_true", help="leave the IR out of the page")
    parser.add_argument("--trace", metavar="JSON", help="write the timeline for Perfetto")
    parser.add_argument("--nodes-csv", metavar="CSV", help="write the table of nodes")
    parser.add_argument("--nodes", action="store_true", help="print the table of nodes too")
    add_compile_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    outputs = arguments.output, arguments.trace, arguments.nodes_csv
    inputs = [arguments.model, *option_files(arguments)]
    check_outputs(zip(outputs, (PAGE, TRACE, CSV), strict=True), inputs)
    context = open_context(arguments.model, arguments)
    report = context.report
    if arguments.output:
        report.save(arguments.output, ir=not arguments.no_ir)
    if arguments.trace:
        report.save_trace(arguments.trace)
    if arguments.nodes_csv:
        report.nodes.save_csv(arguments.nodes_csv)
    echo(f"{summary_text(context.summary, with_fallbacks=False)}\n\n{report.findings}")
    if arguments.nodes:
        print()
        echo(report.nodes)
    sys.stdout.flush()
    for path in filter(None, outputs):
        print(f"wrote {printable(path)}", file=sys.stderr)
