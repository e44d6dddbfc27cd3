"""`qcompiler ops`."""

import argparse
import json
from collections.abc import Iterable, Sequence
from difflib import get_close_matches

from qcompiler.compiling.options import RUNTIMES
from qcompiler.errors import OptionError
from qcompiler.passes.lowering.framework import Rule
from qcompiler.passes.tfl import delegate
from qcompiler.passes.tfl.plugin import rules as plugin
from qcompiler.passes.tfl.plugin.forms import MAX_RANKS
from qcompiler.report.ops import COMMON_RULES, OpSupport, markdown_page, supported_ops
from qcompiler.report.text import table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", nargs="?", help="show this op's rules, such as CONV_2D")
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--json", action="store_true", help="print ops and rules as JSON")
    forms.add_argument("--markdown", action="store_true", help="print docs/supported-ops.md")


def run(arguments: argparse.Namespace) -> None:
    ops = [_find(arguments.op)] if arguments.op else supported_ops()
    if arguments.markdown:
        print(markdown_page(), end="")
    elif arguments.json:
        listed = [
            op._asdict()
            | {
                "rules": _plain(op.rules),
                "litert_rules": _plain(_plugin_rules(op)),
                "delegate_rules": _plain(delegate.RULES.of(op.op)),
            }
            for op in ops
        ]
        print(json.dumps({"common_rules": _plain(COMMON_RULES), "ops": listed}, indent=2))
    elif arguments.op:
        print(ops[0].op, table(zip(RUNTIMES, ops[0].cells(), strict=True), indent="  "), sep="\n")
        _print_rules("Rules of litert:", _plugin_rules(ops[0]))
        _print_rules("Rules of qnn-delegate:", delegate.RULES.of(ops[0].op))
        _print_rules("Rules of qnn and qnn-delegate:", (*ops[0].rules, *COMMON_RULES))
    else:
        print(table([("op", *RUNTIMES), *map(_row, ops)]))
        print("\nEach op has rules for its operands: `qcompiler ops CONV_2D` shows them.")


def _plugin_rules(support: OpSupport) -> Sequence[Rule]:
    rules = plugin.RULES.of(support.op)
    if support.op not in MAX_RANKS:
        return [rule for rule in rules if rule.name == "no-builder"]
    return [rule for rule in rules if rule.name not in ("custom-op", "no-builder")]


def _find(name: str) -> OpSupport:
    """Qualcomm's spelling, such as Conv2d, will do too."""
    ops = {_letters(support.op): support for support in supported_ops()}
    if found := ops.get(_letters(name)):
        return found
    near = [ops[key].op for key in get_close_matches(_letters(name), ops, cutoff=0.75)]
    hint = f" (did you mean {' or '.join(near)}?)" if near else ""
    raise OptionError(f"{name!r} is not on the list{hint}: only an op package can claim it")


def _letters(name: str) -> str:
    return name.upper().replace("_", "").removeprefix("TFLITE")


def _row(support: OpSupport) -> list[str]:
    return [support.op, "yes" if support.litert else "-", *support.cells()[1:]]


def _plain(rules: Iterable[Rule]) -> list[dict[str, str]]:
    return [{"name": r.name, "requirement": r.requirement, "remedy": r.remedy} for r in rules]


def _print_rules(title: str, rules: Iterable[Rule]) -> None:
    if lines := [f"  [{rule.name}] {rule.requirement}\n      {rule.remedy}" for rule in rules]:
        print("", title, *lines, sep="\n")
