"""`qcompiler verify`."""

import argparse
import json
from functools import partial

from qcompiler.cli.data_flags import add_data_flags, data_keywords, given_data
from qcompiler.cli.flags import add_compile_flags, compile_keywords
from qcompiler.cli.program import FAILED_CHECK
from qcompiler.compiling.compiler import compile
from qcompiler.compiling.sources import as_file
from qcompiler.data.dataset import inputs_of
from qcompiler.report.text import echo
from qcompiler.verifying.samples import worst_sample
from qcompiler.verifying.text import verification_text
from qcompiler.verifying.verify import MIN_SNR_DB, verify_context


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a .tflite file, or a bundle")
    parser.add_argument(
        "inputs", nargs="*", metavar="INPUT", help="a file for each; by default, random values"
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="of the random inputs")
    parser.add_argument("--signature", metavar="KEY", help="by default, the main subgraph")
    parser.add_argument(
        "--min-snr-db",
        type=float,
        default=MIN_SNR_DB,
        metavar="DB",
        help="the ratio of signal to noise that floats must reach; %(default)g by default",
    )
    parser.add_argument("--checked", action="store_true", help="check each access against the plan")
    parser.add_argument("--all", action="store_true", help="list every tensor")
    parser.add_argument("--json", action="store_true", help="print every tensor, as JSON")
    add_data_flags(parser)
    add_compile_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    model, signature = arguments.model, arguments.signature
    context = compile(model, **compile_keywords(arguments))
    how = {name: vars(arguments)[name] for name in ("seed", "signature", "min_snr_db", "checked")}
    check = partial(verify_context, context, as_file(model)[0], **how)
    if arguments.inputs or arguments.data is not None or data_keywords(arguments):
        taken = inputs_of(context, signature)
        data = given_data(arguments, arguments.inputs, taken[0])
        result = worst_sample(check, data, *taken)
    else:
        result = check()
    if arguments.json:
        print(json.dumps(result.to_dict(), indent=2))
    else:
        echo(verification_text(result, arguments.all))
    return 0 if result.ok else FAILED_CHECK
