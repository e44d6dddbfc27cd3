"""The keywords of `compile` as flags, for every command that compiles."""

import argparse
import re
from collections.abc import Collection
from dataclasses import fields
from typing import Any

from qcompiler.compiling.options import OPTIMIZATIONS, RUNTIMES, CompileOptions
from qcompiler.compiling.sources import is_ir
from qcompiler.errors import OptionError
from qcompiler.files import split_member
from qcompiler.kinds import BLOB, HEAD_BYTES, IR, MODEL, kind_of
from qcompiler.running.context import Context, load

_MODEL_SUFFIXES = (".tflite", ".litertlm", ".task")
_SWITCH = {"action": argparse.BooleanOptionalAction}


def parse_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    if not re.fullmatch(r"\d{1,12}([x,]\d{1,12})*", sizes := sizes.replace(" ", "").strip("[]()")):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=1x224x224x3")
    return name, tuple(map(int, re.split("[x,]", sizes)))


def _names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _indices(text: str) -> list[int]:
    if not all(map(str.isdecimal, _names(text))):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of numbers such as 2,5")
    return list(map(int, _names(text)))


_FLAGS: dict[str, dict[str, Any]] = {
    "target": {"help": "a chip (see `qcompiler targets`) or a target file; sm8650 by default"},
    "backend": {"choices": ("htp", "dsp", "gpu"), "help": "by default, the target's NPU"},
    "runtime": {"choices": RUNTIMES, "help": "whose verdicts to give; on the HTP, litert"},
    "vtcm_mb": {"type": float, "metavar": "MB", "help": "the size of TCM; by default, all of it"},
    "hvx_threads": {"type": int, "metavar": "N", "help": "by default, all of them"},
    "precision": {
        "help": "fp16 (the default), or quantized, which leaves floats to the CPU; "
        "on the GPU, fp16, fp32 or hybrid"
    },
    "optimization": {"choices": OPTIMIZATIONS, "help": "inference by default"},
    "performance_mode": {"metavar": "MODE", "help": "burst by default"},
    "op_packages": {
        "action": "append",
        "metavar": "PACKAGE",
        "help": "a .py file, a module or an entry point; may be repeated",
    },
    "input_shapes": {
        "action": "append",
        "type": parse_shape,
        "metavar": "[NAME=]1x224x224x3",
        "help": "a new shape for an input, by name or in order; may be repeated",
    },
    "strict": {
        "action": "store_true",
        "help": "fail on any fallback to the CPU, obstacle or miscomputed node",
    },
    "fold_relu": _SWITCH | {"help": "drop the clamps of convolutions' fused activations"},
    "short_conv_hmx": _SWITCH | {"help": "run shallow convolutions on HMX (the default)"},
    "skip_ops": {"action": "extend", "type": _names, "metavar": "OP,...", "help": "for the CPU"},
    "skip_nodes": {"action": "extend", "type": _indices, "metavar": "N,...", "help": "for the CPU"},
    "max_partitions": {"type": int, "metavar": "N", "help": "keep only the largest N"},
    "cache_dir": {"metavar": "DIR", "help": "save or restore the result, under --model-token"},
    "model_token": {"metavar": "NAME", "help": "the model's name in the cache"},
    "dump_ir": {"metavar": "DIR", "help": "write the IR after each pass"},
}
_SINGULAR = {"op_packages": "--op-package", "input_shapes": "--input-shape"}


def add_compile_flags(parser: argparse.ArgumentParser, leave_out: Collection[str] = ()) -> None:
    group = parser.add_argument_group("compiler options")
    for name, details in _FLAGS.items():
        if name not in leave_out:
            flags = filter(None, (_SINGULAR.get(name), f"--{name.replace('_', '-')}"))
            group.add_argument(*flags, dest=name, default=argparse.SUPPRESS, **details)


def add_signature_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--signature", metavar="KEY", help="only this one; by default, all")


def compile_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the keywords of the flags that were given."""
    names = {field.name for field in fields(CompileOptions)}
    keywords = {name: value for name, value in vars(arguments).items() if name in names}
    if "input_shapes" in keywords:
        given = enumerate(keywords["input_shapes"])
        keywords["input_shapes"] = {name or position: shape for position, (name, shape) in given}
    return keywords


def is_model(path: str) -> bool:
    """Tell a `.tflite` file from a blob. The loader words what is wrong with anything else."""
    try:
        with split_member(path)[0].open("rb") as file:
            kind = kind_of(file.read(HEAD_BYTES))
    except OSError:
        kind = None
    # The reader of models opens a bundle, and names any other archive or pointer.
    is_packed = kind is not None and kind.suffix is None and not path.endswith(".qctx")
    return kind == MODEL or is_packed or (kind not in (BLOB, IR) and path.endswith(_MODEL_SUFFIXES))


def option_files(arguments: argparse.Namespace) -> list[str]:
    """Return the files that the compiler's flags may name: inputs, for `check_outputs`."""
    given = vars(arguments)
    return [*filter(None, [given.get("target")]), *given.get("op_packages", ())]


def open_context(path: str, arguments: argparse.Namespace) -> Context:
    """Load a blob, or compile a model."""
    keywords = compile_keywords(arguments)
    if is_model(path) or is_ir(path):
        from qcompiler.compiling.compiler import compile

        return compile(path, **keywords)
    context = load(path, op_packages=keywords.pop("op_packages", ()))
    for name in keywords:
        raise OptionError(f"{path} is compiled already, so --{name.replace('_', '-')} cannot apply")
    return context
