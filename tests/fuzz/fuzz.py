"""Coverage-guided fuzzing of the readers. It needs atheris, which the tests do not.

    python -m tests.fuzz.fuzz {model,bundle,blob,input-list,data} FOLDER [libFuzzer's flags]

FOLDER gets our own seeds, the corpus that grows from them, and any input that fails.
"""

import contextlib
import io
import os
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["qcompiler"]):
    import numpy as np

    import qcompiler as qc
    from qcompiler.calibrating.measurements import read_measurements
    from qcompiler.cli.input_list import read_input_list, result_paths
    from qcompiler.compiling.modules import export_tflite, import_model
    from qcompiler.data.files import Stored, archive_arrays
    from qcompiler.data.labels import _read_labels
    from qcompiler.running.tensors import TensorSpec
    from qcompiler.runtime.blob import read_blob
    from qcompiler.targets import load_target
    from qcompiler.targets.writer import target_text
    from qcompiler.tflite.bundle import members_of

FLAGS = ["-max_total_time=900", "-rss_limit_mb=1024", "-timeout=60", "-print_final_stats=1"]


def models():
    from tests.fuzz.seeds import seed_models

    def read(data):
        exported = export_tflite(import_model(data))
        try:
            import_model(exported)
        except qc.Error as error:
            raise AssertionError("an export does not import") from error

    return read, seed_models().values()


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


def data_files():
    """The first byte says which kind of file the others are."""
    os.chdir(tempfile.mkdtemp())
    array, archive = io.BytesIO(), io.BytesIO()
    np.save(array, np.arange(6, dtype=np.int16).reshape(2, 3))
    np.savez_compressed(archive, x=np.ones((2, 2), np.float32), y=np.arange(2))
    kinds = [
        ("a.npy", lambda path: list(Stored.at(path).rows()), array.getvalue()),
        (
            "a.npz",
            lambda path: [x.read() for x in archive_arrays(path).values()],
            archive.getvalue(),
        ),
        ("labels.npy", _read_labels, array.getvalue()),
        ("labels.csv", _read_labels, b'# cats\nfile;label\n"a b.jpg";3\r\nc/d.png;cat\n'),
        ("times.csv", read_measurements, b"model,target,latency_ms\na.tflite,sm8650,1.25\n"),
        ("chip.toml", load_target, b'like = "sm8650"\nname = "mine"\n'),
        ("chip.toml", load_target, target_text(load_target("sm8650")).encode()),
    ]

    def read(data):
        name, reader, _ = kinds[sum(data[:1]) % len(kinds)]
        Path(name).write_bytes(data[1:])
        reader(Path(name))

    return read, [bytes([number]) + seed for number, (_, _, seed) in enumerate(kinds)]


TARGETS = {
    "model": models,
    "bundle": bundles,
    "blob": blobs,
    "input-list": input_lists,
    "data": data_files,
}


def main(target, folder, *flags):
    corpus = Path(folder, target).resolve()
    corpus.mkdir(parents=True, exist_ok=True)
    read, seeds = TARGETS[target]()
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)

    def attempt(data):
        with contextlib.suppress(qc.Error):
            read(data)

    atheris.Setup(["fuzz", str(corpus), f"-artifact_prefix={corpus}-", *FLAGS, *flags], attempt)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
