"""Kills, full disks, interrupts, threads and files that change: none loses or corrupts anything."""

import gc
import itertools
import os
import resource
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import qcompiler as qc
from qcompiler.files import write_atomically
from qcompiler.litert.inputs import seeded_inputs
from tests.support import mixed
from tests.support.compare import assert_same
from tests.support.models import ModelBuilder
from tests.support.movement import noise
from tests.support.shared import ROOT, model_path

EXAMPLE = ROOT / "examples" / "shapes_int8.tflite"


def python(script, *arguments, **options):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, check=False, **options)


def lookup_model(seed=0):
    """Its table is flat, so the compiler has no other reason to copy it out of the file."""
    m = ModelBuilder()
    table = m.constant(noise((8, 5000), "int8", seed), scale=0.1)
    result = m.tensor(None, "int8", scale=0.1)
    return m.build(m.op("GATHER", [table, m.input((3,), "int32")], result))


@pytest.fixture(scope="module")
def context():
    return qc.compile(EXAMPLE, runtime="qnn", vtcm_mb=1 / 16)


@pytest.mark.skipif(not hasattr(os, "O_TMPFILE"), reason="this system has no nameless files")
def test_a_kill_during_a_save_leaves_the_old_file_and_nothing_else(tmp_path):
    (path := tmp_path / "blob").write_bytes(b"old")
    script = """if True:
        import os, sys
        from qcompiler.files import write_atomically
        def chunks():
            yield bytes(1 << 20)
            os.kill(os.getpid(), 9)
        write_atomically(sys.argv[1], chunks())"""
    assert python(script, path).returncode == -signal.SIGKILL
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")


@pytest.mark.parametrize("has_nameless_files", [True, False])
def test_a_full_disk_leaves_the_old_file(context, tmp_path, monkeypatch, has_nameless_files):
    if not has_nameless_files:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    (path := tmp_path / "blob.qctx").write_bytes(b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(qc.OutputError, match=r"cannot write .*qctx: File too large"):
            context.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")
    context.save(path)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], context.to_bytes())


def test_a_read_only_folder(tmp_path):
    script = """if True:
        import os, sys
        from qcompiler.files import write_atomically
        os.chdir(sys.argv[1])
        if not os.geteuid():  # Root may write anywhere.
            os.seteuid(65534)
        write_atomically("blob", [b"new"])"""
    tmp_path.chmod(0o555)
    assert b"OutputError: cannot write blob: Permission denied" in python(script, tmp_path).stderr


@pytest.mark.parametrize("name", ["", "missing/blob", "nul\0"])
def test_paths_that_cannot_be_written(tmp_path, name):
    with pytest.raises(qc.OutputError, match="cannot write"):
        write_atomically(tmp_path / name, [b"new"])
    assert not list(tmp_path.iterdir())


def test_a_save_keeps_links_permissions_and_pipes(tmp_path):
    private, link, pipe = (tmp_path / name for name in ("private", "link", "pipe"))
    private.touch(0o600)
    link.symlink_to(private)
    write_atomically(link, [b"new"])
    assert (private.read_bytes(), stat.S_IMODE(private.stat().st_mode)) == (b"new", 0o600)
    os.mkfifo(pipe)
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_atomically(pipe, [b"through"])
        assert (reader.read(), pipe.is_fifo()) == (b"through", True)


def test_a_blob_on_standard_output_comes_alone():
    script = "import sys; from qcompiler.cli.main import main; sys.exit(main(sys.argv[1:]))"
    done = python(script, "compile", EXAMPLE, "-o", "/dev/stdout")
    assert (done.returncode, done.stdout) == (0, qc.compile(EXAMPLE).to_bytes())


@pytest.mark.parametrize(
    "other", [b"", qc.compile(lookup_model(1), runtime="qnn").to_bytes()], ids=len
)
def test_a_blob_that_is_written_over_while_it_is_loaded(tmp_path, other):
    qc.compile(lookup_model(), runtime="qnn").save(path := tmp_path / "blob")
    loaded, inputs = qc.load(path), [np.int32([7, 0, 3])]
    expected = loaded.run(inputs)
    os.utime(path, (1, 1))
    assert_same(loaded.run(inputs), expected)
    path.write_bytes(other)
    for use in (lambda: loaded.run(inputs), loaded.to_bytes):
        with pytest.raises(qc.BlobError, match="has been written over since it was loaded"):
            use()


def test_a_blob_that_is_replaced_while_it_is_loaded_runs_on(context, tmp_path):
    qc.compile(lookup_model(), runtime="qnn").save(path := tmp_path / "blob")
    loaded = qc.load(path)
    context.save(path)
    assert_same(loaded.run([np.int32([7, 0, 3])]), [noise((8, 5000), "int8")[[7, 0, 3]]])


def test_a_context_outlives_the_file_of_its_model(tmp_path):
    (path := tmp_path / "model").write_bytes(lookup_model())
    compiled = qc.compile(path, runtime="qnn")
    path.write_bytes(lookup_model(1))
    assert_same(compiled.run([np.int32([7, 0, 3])]), [noise((8, 5000), "int8")[[7, 0, 3]]])


@pytest.mark.parametrize("model", [EXAMPLE, mixed.sandwich()], ids=["npu", "mixed"])
def test_threads_share_a_context_from_its_first_run(model):
    shared, own = (qc.compile(model, runtime="qnn", vtcm_mb=1 / 16) for _ in range(2))
    calls = [seeded_inputs(own.inputs, seed) for seed in range(24)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(shared.run, calls))
    for inputs, outputs in zip(calls, results, strict=True):
        assert_same(outputs, own.run(inputs))


def test_a_failed_run_leaves_the_context_usable():
    compiled = qc.compile(lookup_model(), runtime="qnn")
    with pytest.raises(qc.ExecutionError, match="outside a table of 8 rows"):
        compiled.run([np.int32([0, 8, 1])])
    assert_same(compiled.run([np.int32([7, 0, 3])]), [noise((8, 5000), "int8")[[7, 0, 3]]])


def is_interrupted(action, moment):
    """Press Ctrl-C at one of the points where Python handles signals. False if there are fewer."""
    points = itertools.count()

    def press(frame, event, _):
        if event in ("call", "c_return") and next(points) == moment:
            signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)

    try:
        sys.setprofile(press)
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    assert next(points) <= moment, "the interrupt was lost"
    return False


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("model", [EXAMPLE, mixed.sandwich()], ids=["npu", "mixed"])
def test_ctrl_c_at_any_moment_leaves_the_context_usable(model):
    compiled = qc.compile(model, runtime="qnn", vtcm_mb=1 / 16)
    inputs = seeded_inputs(compiled.inputs)
    expected, moment = compiled.run(inputs), 0
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs lack it.
    gc.disable()  # Python itself drops an interrupt that lands in a finalizer.
    try:
        while is_interrupted(lambda: compiled.run(inputs), moment):
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
            assert_same(compiled.run(inputs), expected)
            moment += 1
    finally:
        gc.enable()
        signal.signal(signal.SIGINT, previous)
    assert moment > 20


def assert_deterministic(paths, seeds, **options):
    script = f"""if True:
        import sys, xxhash, qcompiler as qc
        for path in sys.argv[1:]:
            print(xxhash.xxh3_64_hexdigest(qc.compile(path, **{options}).to_bytes()))"""
    runs = [python(script, *paths, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in seeds]
    assert [run.stdout.split() for run in runs] == [runs[0].stdout.split()] * len(seeds)
    assert len(runs[0].stdout.split()) == len(paths), runs[0].stderr


def test_two_processes_compile_to_the_same_bytes(tmp_path):
    (path := tmp_path / "mixed.tflite").write_bytes(mixed.sandwich())
    assert_deterministic([EXAMPLE, path], "12", vtcm_mb=1 / 16)


@pytest.mark.full
@pytest.mark.parametrize("options", [{"vtcm_mb": 0.5}, {"optimization": "o3"}], ids=str)
def test_real_models_compile_to_the_same_bytes(options):
    names = [
        *("mobilenet_v2_224_int8", "birdcall_attention_int8", "blazeface_short_128_fp16"),
        *("kws_ds_cnn_16x8", "attention_composite_fp32", "wakeword_okay_nabu_int8"),
        *("dtln_stage1_while_fp32", "mnist_lstm_int8"),
    ]
    assert_deterministic(list(map(model_path, names)), "12", **options)
