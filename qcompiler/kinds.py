"""What kind of file some bytes begin, for messages and so that no output replaces another kind."""

import re
from typing import NamedTuple

HEAD_BYTES = 256
"""How much of a file tells its kind."""


class Kind(NamedTuple):
    name: str
    start: bytes
    """A regular expression for the first bytes."""
    to_model: str = ""
    """How to get a TFLite model from such a file."""

    def begins(self, head: bytes | memoryview) -> bool:
        return bool(re.match(self.start, bytes(head[:HEAD_BYTES]), re.DOTALL))


MODEL = Kind("a TFLite model", rb"....TFL3")
BLOB = Kind("a context blob", rb"QCONTEXT", "it is compiled already, so load or run it")
ARRAY = Kind("a NumPy array", rb"\x93NUMPY")
PAGE = Kind("an HTML page", rb"(?i)\s*<(!doctype html|html)", "download the raw file")
KINDS = (
    *(MODEL, BLOB, ARRAY, PAGE),
    Kind(
        "a zip archive, such as a .task bundle",
        rb"\0{0,8}PK\x03\x04",  # MediaPipe pads the front, to align the models inside.
        "unzip it, and give a .tflite file from inside",
    ),
    Kind("a .litertlm bundle", rb"LITERTLM", "give the .tflite file that was packed into it"),
    Kind(
        "a Git LFS pointer",
        rb"version https://git-lfs\.github\.com/spec/",
        "fetch the file itself with `git lfs pull`",
    ),
    Kind("a gzip file", rb"\x1f\x8b\x08", "unpack it first"),
    Kind("an HDF5 file, as Keras saves", rb"\x89HDF\r\n", "convert it to .tflite first"),
    Kind("a GGUF model", rb"GGUF", "export the original model to .tflite"),
)


def kind_of(head: bytes | memoryview) -> Kind | None:
    return next((kind for kind in KINDS if kind.begins(head)), None)
