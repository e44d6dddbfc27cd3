"""What kind of file some bytes begin, for messages and so that no output replaces another kind."""

import re
from typing import NamedTuple

HEAD_BYTES = 256
"""How much of a file tells its kind."""


class Kind(NamedTuple):
    name: str
    start: bytes | None
    """A regular expression for the first bytes, unless they may be anything."""
    suffix: str | None = None
    """Of a kind that qcompiler writes."""
    to_model: str = ""
    """How to get a TFLite model from such a file."""

    def begins(self, head: bytes | memoryview) -> bool:
        return bool(self.start and re.match(self.start, bytes(head[:HEAD_BYTES]), re.DOTALL))


MODEL = Kind("a TFLite model", rb"....TFL3", ".tflite")
BLOB = Kind("a context blob", rb"QCONTEXT", ".qctx", "it is compiled already, so load or run it")
ARRAY = Kind("a NumPy array", rb"\x93NUMPY", ".npy")
PAGE = Kind("an HTML page", rb"(?i)\s*<(!doctype html|html)", ".html", "download the raw file")
IR = Kind("MLIR text", rb'\s*"?builtin\.module', ".mlir")
TRACE = Kind("a trace", rb'{"displayTimeUnit"', ".json")
PROFILE = Kind("a profile", rb'{\s*"format":\s*"qcompiler', ".json")
JSON = Kind("a JSON table", None, ".json")
CSV = Kind("a CSV table", rb"\w+(,\w+)+\r\n", ".csv")
TARGET = Kind("a target file", rb"format = \d+\r?\nname = ", ".toml")
RAW = Kind("a raw tensor", None, ".raw")
LITERTLM = Kind("a .litertlm bundle", rb"LITERTLM")
# MediaPipe pads the front, to align the models inside.
TASK = Kind("a zip archive, such as a .task bundle", rb"\0{0,64}PK(\x03\x04|\x05\x06)")
KINDS = (
    *(MODEL, BLOB, ARRAY, PAGE, IR, TRACE, PROFILE, CSV, TARGET, LITERTLM, TASK),
    Kind(
        "a Git LFS pointer",
        rb"version https://git-lfs\.github\.com/spec/",
        to_model="fetch the file itself with `git lfs pull`",
    ),
    Kind("a gzip file", rb"\x1f\x8b\x08", to_model="unpack it first"),
    Kind("an HDF5 file, as Keras saves", rb"\x89HDF\r\n", to_model="convert it to .tflite first"),
    Kind("a GGUF model", rb"GGUF", to_model="export the original model to .tflite"),
)


def kind_of(head: bytes | memoryview) -> Kind | None:
    return next((kind for kind in KINDS if kind.begins(head)), None)
