"""Coverage-guided fuzzing of the four readers. It needs atheris, which the tests do not.

    python -m tests.fuzz.fuzz {model,bundle,blob,input-list} FOLDER [libFuzzer's flags]

FOLDER gets our own seeds, the corpus that grows from them, and any input that fails.
"""

import contextlib
import os
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["qcompiler"]):
    import numpy as np

    import qcompiler as qc
    from qcompiler.cli.input_list import read_input_list, result_paths
    from qcompiler.running.tensors import TensorSpec
    from qcompiler.runtime.blob import read_blob
    from qcompiler.tflite.bundle import members_of
    from qcompiler.tflite.reader import read_model

FLAGS = ["-max_total_time=900", "-rss_limit_mb=1024", "-timeout=60", "-print_final_stats=1"]


def models():
    from tests.fuzz.seeds import seed_models

    return read_model, seed_models().values()


def bundles():
    from tests.fuzz.bundles import seed_bundles

    def read(data):
        for member in members_of(memoryview(data)).values():
            member.read()

    return read, seed_bundles().values()


def blobs():
    from tests.fuzz.blobs import sealed, seed_blobs

    def read(data):
        read_blob(sealed(data))

    return read, seed_blobs().values()


def input_lists():
    specs = [TensorSpec(name, (2,), np.dtype("int8"), None) for name in ("a", "b:0")]
    os.chdir(tempfile.mkdtemp())
    for name, size in (("x", 2), ("y z", 2), ("short", 1)):
        Path(name).write_bytes(bytes(size))

    def read(data):
        paths = result_paths(data.decode(errors="replace").split("\n")[:8])
        assert not any(path.is_absolute() or ".." in path.parts for path in paths)
        assert len(set(paths)) == len(paths)
        if b"/" not in data:  # Files outside the folder are none of the fuzzer's business.
            Path("list").write_bytes(data)
            for files in read_input_list("list", specs, {"alias": 0}):
                assert [file.read().shape for file in files] == [(2,), (2,)]

    lists = ["x x\n", '\ufeff#y\r\nb:0 := "y z" alias:=x\r\n', "%a\na:=x short\n\nx .\n"]
    return read, [*(text.encode() for text in lists), "x x\r\n".encode("utf-16")]


def main(target, folder, *flags):
    corpus = Path(folder, target).resolve()
    corpus.mkdir(parents=True, exist_ok=True)
    targets = {"model": models, "bundle": bundles, "blob": blobs, "input-list": input_lists}
    read, seeds = targets[target]()
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)

    def attempt(data):
        with contextlib.suppress(qc.Error):
            read(data)

    atheris.Setup(["fuzz", str(corpus), f"-artifact_prefix={corpus}-", *FLAGS, *flags], attempt)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
