"""`qcompiler report`."""

import argparse
import json
import sys
from dataclasses import asdict

from qcompiler.cli.flags import add_compile_flags, add_signature_flag, open_context, option_files
from qcompiler.files import check_outputs
from qcompiler.kinds import CSV, PAGE, TRACE
from qcompiler.report.records import Records
from qcompiler.report.text import echo, printable, summary_text
from qcompiler.report.views import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "For example: qcompiler report model.tflite --vtcm-mb 2 -o report.html"
    parser.add_argument("model", help="a .tflite file, a bundle, or a context blob (no IR)")
    parser.add_argument(
        "-o", "--output", metavar="HTML", help="write every view into one page, for use offline"
    )
    parser.add_argument("--no-ir", action="store_true", help="leave the IR out of the page")
    parser.add_argument("--trace", metavar="JSON", help="write the timeline for Perfetto")
    parser.add_argument("--nodes-csv", metavar="CSV", help="write the table of nodes")
    parser.add_argument("--nodes", action="store_true", help="print the table of nodes too")
    parser.add_argument("--json", action="store_true", help="print summaries and findings as JSON")
    add_signature_flag(parser)
    add_compile_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    outputs = arguments.output, arguments.trace, arguments.nodes_csv
    inputs = [arguments.model, *option_files(arguments)]
    check_outputs(zip(outputs, (PAGE, TRACE, CSV), strict=True), inputs)
    context = open_context(arguments.model, arguments)
    report = context.signature_report(arguments.signature)
    reports = list(report.signatures.values())
    if arguments.output:
        report.save(arguments.output, ir=not arguments.no_ir)
    if arguments.trace:
        report.save_trace(arguments.trace)
    if arguments.nodes_csv:
        _all_nodes(reports).save_csv(arguments.nodes_csv)
    if arguments.json:
        print(json.dumps([_record(own, arguments.nodes) for own in reports], indent=2))
    else:
        echo("\n\n".join(_text(own, own is report, arguments.nodes) for own in reports))
    sys.stdout.flush()
    for path in filter(None, outputs):
        print(f"wrote {printable(path)}", file=sys.stderr)


def _text(report: Report, is_first: bool, with_nodes: bool) -> str:
    summary = summary_text(report.summary, with_fallbacks=False, with_model=is_first)
    return f"{summary}\n\n{report.findings}" + (f"\n\n{report.nodes}" if with_nodes else "")


def _record(report: Report, with_nodes: bool) -> dict[str, object]:
    record = {
        "signature": report.summary.signature,
        "summary": report.summary.to_dict(),
        "findings": [*map(asdict, report.findings)],
    }
    return {**record, **({"nodes": report.nodes} if with_nodes else {})}


def _all_nodes(reports: list[Report]) -> Records:
    if len(reports) == 1:
        return reports[0].nodes
    return Records(
        row | {"signature": own.summary.signature} for own in reports for row in own.nodes
    )
