"""`qcompiler check`."""

import argparse
import json
import os
from collections import defaultdict
from typing import Any

from qcompiler.cli.data_flags import add_data_flags, data_keywords, output_choice
from qcompiler.cli.flags import add_compile_flags, compile_keywords
from qcompiler.cli.program import FAILED_CHECK
from qcompiler.errors import OptionError
from qcompiler.evaluating.baseline import Entry, read_entry, store_entries
from qcompiler.evaluating.budgets import BUDGET_KEYS, nearest_project, read_project
from qcompiler.evaluating.gate import check
from qcompiler.files import AnyPath, user_path
from qcompiler.report.text import echo

_OTHERS = ("reference", "data", "baseline", "signature", "scores")
_BUDGETS = {
    "max_latency_ms": ("MS", "predicted, for the whole model"),
    "max_partitions": ("N", "on the NPU"),
    "max_cpu_nodes": ("N", "that fall back"),
    "max_size_mb": ("MB", "of the file"),
    "min_accuracy": ("SHARE", "such as 0.9 or 90%%; it needs --data with labels"),
    "min_top1_agreement": ("SHARE", "with --reference, on --data"),
    "min_snr_db": ("DB", "against --reference, on --data"),
    "min_cosine": ("SHARE", "with --reference, on --data"),
    "max_regression": ("SHARE", "of latency and size from the baseline; 0 by default"),
    "max_accuracy_drop": ("SHARE", "of accuracy and agreement from the baseline; 0 by default"),
    "max_snr_drop_db": ("DB", "from the baseline; 1 by default"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Flags override [tool.qcompiler.check] of the nearest pyproject.toml."
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help="by default, those that pyproject.toml lists")
    add("--config", metavar="FILE", help="in place of the nearest pyproject.toml")
    add("--reference", metavar="FLOAT", help="the float model, to measure accuracy against")
    add("--baseline", metavar="FILE", help="stored figures, which the model must not fall behind")
    add("--update-baseline", action="store_true", help="store them, if the budgets are met")
    add("--signature", metavar="KEY", help="only this one; by default, each")
    add("--scores", type=output_choice, metavar="OUTPUT", help="the output that scores classes")
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--markdown", action="store_true", help="print it for a pull request")
    forms.add_argument("--json", action="store_true", help="print JSON")
    budgets = parser.add_argument_group("budgets")
    for name, (metavar, text) in _BUDGETS.items():
        budgets.add_argument(f"--{name.replace('_', '-')}", metavar=metavar, help=text)
    add_data_flags(parser, with_labels=True)
    add_compile_flags(parser, leave_out=("max_partitions", "dump_ir", "strict"))


def run(arguments: argparse.Namespace) -> int:
    results = []
    updates: dict[AnyPath, dict[AnyPath, Entry]] = defaultdict(dict)
    models = _settings(arguments)
    for model, settings in models.items():
        if arguments.update_baseline and not settings.get("baseline"):
            raise OptionError("--update-baseline needs the file's name: give --baseline")
        path = settings.pop("baseline") if arguments.update_baseline else None
        if settings.get("baseline"):
            read_entry(settings["baseline"], model, is_alone=len(models) == 1)
        results.append(result := check(model, **settings))
        if path:
            updates[path][model] = result.entry()
    is_ok = all(result.ok for result in results)
    for path, entries in updates.items() if is_ok else ():
        store_entries(path, entries)
    if arguments.json:
        print(json.dumps({"ok": is_ok, "models": [r.to_dict() for r in results]}, indent=2))
    elif arguments.markdown:
        print("\n".join(result.to_markdown() for result in results), end="")
    else:
        stored = [f"The baseline is {'' if is_ok else 'not '}updated."] * bool(updates)
        echo("\n\n".join([*map(str, results), *stored]))
    return 0 if is_ok else FAILED_CHECK


def _settings(arguments: argparse.Namespace) -> dict[str, dict[str, Any]]:
    """Return each model's keywords: the project's, then its own there, then the flags."""
    project = arguments.config or nearest_project()
    common, listed = read_project(project) if project else ({}, {})
    if arguments.config and not (common or listed):
        raise OptionError(f"{project} has no settings under [tool.qcompiler.check]")
    flags = compile_keywords(arguments) | data_keywords(arguments)
    flags |= {name: vars(arguments)[name] for name in (*BUDGET_KEYS, *_OTHERS)}
    flags = {name: value for name, value in flags.items() if value is not None}
    if not (models := arguments.models or list(map(os.path.relpath, listed))):
        raise OptionError("give a model, or list some under [tool.qcompiler.check.models]")
    own = {os.path.realpath(path): settings for path, settings in listed.items()}
    return {m: common | own.get(os.path.realpath(user_path(m)), {}) | flags for m in models}
