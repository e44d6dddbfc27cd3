"""`qcompiler sweep`."""

import argparse
import json
import math
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from qcompiler.cli.flags import (
    add_compile_flags,
    add_signature_flag,
    compile_keywords,
    option_files,
)
from qcompiler.cli.worker_flags import add_worker_flags, worker_keywords
from qcompiler.compiling.sweeps import sweep
from qcompiler.errors import OptionError
from qcompiler.files import check_outputs, save
from qcompiler.kinds import CSV, JSON
from qcompiler.report.text import counted, echo, printable

_AXES: dict[str, tuple[Callable[[str], Any], str]] = {
    "target": (str, "sm8550,sm8650"),
    "backend": (str, "htp,gpu"),
    "runtime": (str, "litert,qnn"),
    "vtcm_mb": (float, "0.5,2,8"),
    "hvx_threads": (int, "1,4"),
    "precision": (str, "fp16,quantized"),
    "optimization": (str, "prepare,inference,o3"),
    "performance_mode": (str, "burst,balance"),
}
_SWITCHES = ("fold-relu", "short-conv-hmx")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "For example: qcompiler sweep *.tflite --vtcm-mb 1,2,4,8 -o sizes.csv"
    parser.add_argument("models", nargs="+", metavar="MODEL", help="a .tflite file, or a bundle")
    parser.add_argument("-o", "--output", metavar="FILE", help="also save a .csv or a .json file")
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--csv", action="store_true", help="print CSV, not a table")
    forms.add_argument("--json", action="store_true", help="print JSON, not a table")
    add_signature_flag(parser)
    add_worker_flags(parser)
    axes = parser.add_argument_group("what to sweep; every combination is compiled")
    for name, (kind, example) in _AXES.items():
        axes.add_argument(
            f"--{name.replace('_', '-')}",
            dest=f"over_{name}",
            action="extend",
            type=_list_of(kind, example),
            metavar="LIST",
            help=f"such as {example}",
        )
    axes.add_argument(
        "--vary", action="append", default=[], choices=_SWITCHES, help="try a switch off and on"
    )
    axes = parser.add_argument_group("cache")
    axes.add_argument(
        "--cache-dir",
        metavar="DIR",
        default=argparse.SUPPRESS,
        help="keep each compile here, and reuse it in later sweeps",
    )
    add_compile_flags(parser, leave_out=(*_AXES, "cache_dir", "model_token", "dump_ir"))


def run(arguments: argparse.Namespace) -> int:
    """Exit with 1 if every compile failed or, with --strict, if any did."""
    suffix = Path(arguments.output).suffix.lower() if arguments.output else None
    if suffix not in (None, ".csv", ".json"):
        raise OptionError(f"cannot tell the format of {arguments.output}: end it in .csv or .json")
    inputs = [*arguments.models, *(arguments.over_target or ()), *option_files(arguments)]
    check_outputs([(arguments.output, CSV if suffix == ".csv" else JSON)], inputs)
    over = {name: values for name in _AXES if (values := getattr(arguments, f"over_{name}"))}
    over |= {name.replace("-", "_"): [False, True] for name in arguments.vary}
    with worker_keywords(arguments) as where:
        keywords = where | compile_keywords(arguments)
        rows = sweep(arguments.models, over, signature=arguments.signature, **keywords)
    as_json = json.dumps(rows, indent=2) + "\n"
    if arguments.csv or arguments.json:
        print(rows.to_csv() if arguments.csv else as_json, end="")
    else:
        echo(rows)
    if suffix == ".csv":
        rows.save_csv(arguments.output)
    elif suffix:
        save(arguments.output, JSON, [as_json.encode()])
    sys.stdout.flush()
    failures = Counter(row["error"] for row in rows if row["error"])
    compiles = len(arguments.models) * math.prod(map(len, over.values()))
    for message, count in failures.items():
        text = f"qcompiler: {counted(count, 'compile')} of {compiles} failed: {printable(message)}"
        print(text, file=sys.stderr)
    return int(failures.total() >= (1 if "strict" in arguments else compiles))


def _list_of(kind: Callable[[str], Any], example: str) -> Callable[[str], list[Any]]:
    def parse(text: str) -> list[Any]:
        try:
            return [kind(item.strip()) for item in text.strip(", ").split(",")]
        except ValueError:
            raise argparse.ArgumentTypeError(f"{text!r} is no list such as {example}") from None

    return parse
