"""`qcompiler targets`."""

import argparse

from qcompiler.report.text import echo, size, table
from qcompiler.targets import Target, list_targets, load_target
from qcompiler.targets.writer import target_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", help="print this target's file, to copy and change")


def run(arguments: argparse.Namespace) -> None:
    if arguments.name:
        print(target_text(load_target(arguments.name)), end="")
        return
    heading = ("target", "chip", "backend", "arch", "VTCM", "HVX", "fp16", "latency error")
    echo(table([heading, *map(_row, list_targets())], "<<<<>>"))


def _row(target: Target) -> tuple[object, ...]:
    machine, error = target.machine, target.error
    uncalibrated = "uncalibrated" + (f": borrows from {target.lender}" if target.lender else "")
    return (
        *(target.name, target.title, target.backend, target.architecture),
        *((size(machine.tcm_bytes), machine.hvx_threads) if machine.tcm_bytes else ("-", "-")),
        "yes" if machine.has_fp16 else "no",
        f"{error.median:.0%} median, {error.p90:.0%} at p90" if error else uncalibrated,
    )
