"""`qcompiler evaluate`."""

import argparse
import pkgutil
import runpy
import sys
from itertools import chain
from typing import Any

import msgspec

from qcompiler.cli.data_flags import add_data_flags, data_keywords, output_choice
from qcompiler.cli.flags import add_compile_flags, compile_keywords, option_files
from qcompiler.cli.program import FAILED_CHECK
from qcompiler.cli.worker_flags import add_worker_flags, worker_keywords
from qcompiler.data.dataset import Data
from qcompiler.errors import OptionError
from qcompiler.evaluating.budgets import number
from qcompiler.evaluating.evaluate import LAYER_SAMPLES, evaluate
from qcompiler.evaluating.recipe import Recipe
from qcompiler.evaluating.result import Evaluation
from qcompiler.evaluating.search import find_recipe
from qcompiler.files import check_outputs, save, user_path
from qcompiler.kinds import CSV, JSON, PAGE
from qcompiler.report.text import echo, printable

_FORMATS = {kind.suffix: kind for kind in (PAGE, CSV, JSON)}
_GOALS = {"min_top1_agreement": "SHARE", "min_snr_db": "DB", "min_cosine": "SHARE"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "For example: qcompiler evaluate float.tflite int8.tflite --data samples"
    add = parser.add_argument
    add("reference", metavar="FLOAT", help="the model to compare with, which LiteRT runs")
    add("variants", nargs="*", metavar="VARIANT", help="by default, FLOAT itself on the NPU")
    add("-o", "--output", action="append", default=[], metavar="FILE", help=".html, .csv or .json")
    add("--metric", metavar="FILE.py:NAME", help="a function of outputs, expected and label")
    add("--scores", type=output_choice, metavar="OUTPUT", help="the output that scores classes")
    add("--signature", metavar="KEY", help="by default, the main subgraph")
    add("--layers", action="store_true", help="print each layer's error too")
    text = "compare layers on the first N samples; %(default)s by default"
    add("--layer-samples", type=int, default=LAYER_SAMPLES, metavar="N", help=text)
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--csv", action="store_true", help="print CSV, not a table")
    forms.add_argument("--json", action="store_true", help="print JSON, not a table")
    add_worker_flags(parser)
    add_data_flags(parser, with_labels=True)
    text = "The goal is 20 dB and, where there are classes, a top-1 agreement of 95%."
    add = parser.add_argument_group("recipe", text).add_argument
    add("--recipe", metavar="OUT.json", help="write a recipe for ai-edge-quantizer")
    for name, metavar in _GOALS.items():
        add(f"--{name.replace('_', '-')}", metavar=metavar, help="a goal for the recipe")
    add_compile_flags(parser, leave_out=("cache_dir", "model_token", "dump_ir"))


def run(arguments: argparse.Namespace) -> int:
    """Exit with 1 if a variant could not be evaluated."""
    goals = {name: number(name, x) for name in _GOALS if (x := vars(arguments)[name]) is not None}
    if goals and not arguments.recipe:
        raise OptionError("a goal needs --recipe OUT.json; to hold a model to one, use `check`")
    if arguments.data is None:
        raise OptionError("give samples with --data: a folder, a stacked array or an input list")
    data = Data(arguments.data, **data_keywords(arguments))
    _check_outputs(arguments, data)
    metric = arguments.metric and _function(arguments.metric)
    with worker_keywords(arguments) as how:
        how |= {"signature": arguments.signature, "scores": arguments.scores}
        how |= compile_keywords(arguments)
        models = arguments.reference, arguments.variants
        rows = evaluate(*models, data, metric=metric, layer_samples=arguments.layer_samples, **how)
        if arguments.csv:
            print(rows.to_csv(), end="")
        elif not arguments.json:
            echo(f"{rows}\n\n{rows.layers}" if arguments.layers else rows)
        sys.stdout.flush()  # The search for a recipe takes a while.
        how.update(goals)
        recipe = find_recipe(models[0], data, **how) if arguments.recipe else None
    if arguments.json:
        print(_json(rows, recipe).decode())
    if recipe:
        recipe.save(arguments.recipe)
        if not (arguments.csv or arguments.json):
            echo(f"\n{recipe}")
    for path in arguments.output:
        _save(path, rows, recipe)
    failed = [row for row in rows if row["error"]]
    for row in failed:
        print(printable(f"qcompiler: error: {row['model']}: {row['error']}"), file=sys.stderr)
    return 1 if failed else FAILED_CHECK if recipe and not recipe.is_met else 0


def _check_outputs(arguments: argparse.Namespace, data: Data) -> None:
    outputs = [(arguments.recipe, JSON)]
    for path in arguments.output:
        if (kind := _FORMATS.get(user_path(path).suffix.lower())) is None:
            raise OptionError(f"cannot tell the format of {path}: end it in .html, .csv or .json")
        if kind == PAGE:
            import qcompiler.report.canvas  # noqa: F401 (It fails now if Bokeh is missing.)
        outputs.append((path, kind))
    models = [arguments.reference, *arguments.variants]
    check_outputs(outputs, chain(models, option_files(arguments), data.named_files()))


def _function(name: str) -> Any:
    source, _, attribute = name.rpartition(":")
    try:
        if source.endswith(".py"):
            return runpy.run_path(str(user_path(source)))[attribute]
        return pkgutil.resolve_name(name)
    except Exception as error:
        forms = "give FILE.py:NAME or MODULE:NAME"
        raise OptionError(f"cannot load the metric {name} ({error!r}): {forms}") from error


def _json(rows: Evaluation, recipe: Recipe | None) -> bytes:
    """A list of the rows, each with its layers. An infinite ratio to noise becomes null."""
    listed = [
        row | {"layers": [x for x in rows.layers if number and x["model"] == row["model"]]}
        for number, row in enumerate(rows)
    ]
    listed[0] |= {"recipe": recipe.to_dict()} if recipe else {}
    return msgspec.json.format(msgspec.json.encode(listed, enc_hook=list))


def _save(path: str, rows: Evaluation, recipe: Recipe | None) -> None:
    kind = _FORMATS[user_path(path).suffix.lower()]
    if kind == PAGE:
        rows.save_html(path, recipe)
    elif kind == CSV:
        rows.save_csv(path)
    else:
        save(path, JSON, [_json(rows, recipe), b"\n"])
