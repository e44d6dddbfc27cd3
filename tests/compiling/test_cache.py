import logging
import os
import resource
import signal
import subprocess
import sys

import numpy as np
import pytest

import qcompiler as qc
from qcompiler.compiling import driver
from qcompiler.qhpi import Kernel, OpInfo, OpPackage, Signature
from tests.support.delegate import delegated_nodes, htp, interpreter_with, invoke
from tests.support.mixed import accumulator, sandwich
from tests.support.oracle import random_inputs, reference_outputs
from tests.support.plugins import FLAT, chain, inverter
from tests.support.shared import ROOT

EXAMPLE = ROOT / "examples" / "shapes_int8.tflite"
COMPILE = (
    "import sys, qcompiler; c = qcompiler.compile(sys.argv[1], cache_dir='.', model_token='t')"
)


@pytest.fixture
def compile_cached(tmp_path, caplog):
    caplog.set_level(logging.INFO, "qcompiler")

    def compile_cached(model, **options):
        caplog.clear()
        return qc.compile(model, **{"cache_dir": tmp_path, "model_token": "t"} | options)

    return compile_cached


def python(script, folder, **details):
    return subprocess.Popen([sys.executable, "-P", "-c", script, EXAMPLE], cwd=folder, **details)


def test_a_hit_gives_the_same_blob(compile_cached, caplog):
    saved = compile_cached(sandwich())
    assert "no entry yet" in caplog.text
    restored = compile_cached(sandwich())
    assert "restored" in caplog.text
    assert restored.to_bytes() == saved.to_bytes() == qc.compile(sandwich()).to_bytes()
    inputs = random_inputs(sandwich())
    np.testing.assert_equal(restored.run(inputs), reference_outputs(sandwich(), inputs))


@pytest.mark.parametrize(
    ("model", "options", "parts"),
    [
        (sandwich(5), {}, "constants"),
        (accumulator(), {}, "graph, constants"),
        (sandwich() + bytes(4), {}, "file"),
        (sandwich(), {"vtcm_mb": 1}, "options"),
        (sandwich(), {"skip_nodes": range(1)}, "options"),
        (sandwich(), {"input_shapes": {"x": (2, 8)}}, "options"),
        (sandwich(), {"target": "sm8550"}, "target"),
        (sandwich(), {"op_packages": [OpPackage("acme", [inverter()], cache_key="1")]}, "packages"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_miss_says_what_differs(compile_cached, caplog, model, options, parts):
    compile_cached(sandwich())
    assert compile_cached(model, **options).to_bytes() == qc.compile(model, **options).to_bytes()
    assert caplog.messages[0].endswith(parts)


def test_another_compiler_misses(compile_cached, caplog, monkeypatch):
    compile_cached(sandwich())
    monkeypatch.setattr("qcompiler.compiling.cache.__version__", "99")
    compile_cached(sandwich())
    assert "differs in: compiler" in caplog.text


def costing(cycles, **details):
    kernel = Kernel(lambda *_: None, [FLAT], [FLAT], cost=lambda *_: cycles)
    return OpPackage("acme", [OpInfo("Op", [kernel])], **details)


def test_a_package_without_a_key_is_never_cached(compile_cached, caplog, tmp_path, monkeypatch):
    def add(handle, outputs, inputs):
        outputs[0].write(inputs[0].read() + inputs[1].read().item())

    info = OpInfo(
        "Op",
        [Kernel(add, [FLAT, Signature()], [FLAT])],
        parameters=lambda _: [int(os.environ["STEP"])],
    )
    for step in (1, 2):
        monkeypatch.setenv("STEP", str(step))
        context = compile_cached(chain(), op_packages=[OpPackage("acme", [info])])
        zeros = np.zeros(context.inputs[0].shape, context.inputs[0].dtype)
        assert (context.run([zeros])[0] == step).all()
    assert "the op package 'acme' declares no cache_key" in caplog.text
    assert not list(tmp_path.iterdir())


def test_a_packages_key_decides(compile_cached, caplog):
    def cycles(cost, key):
        return compile_cached(chain(), op_packages=[costing(cost, cache_key=key)]).summary.cycles

    first = cycles(1000, "a")
    assert (cycles(9000, "a"), cycles(9000, b"b")) == (first, first + 8000)
    assert "differs in: packages" in caplog.text
    with pytest.raises(qc.PackageError, match="cache_key of acme is 1: give a string or bytes"):
        costing(1, cache_key=1)


@pytest.mark.parametrize(("op", "entries"), [("Op", 0), ("Other", 1)])
def test_an_installed_package_counts_if_it_is_used(
    compile_cached, tmp_path, monkeypatch, op, entries
):
    for module in ("compiling.cache", "running.packages"):
        monkeypatch.setattr(f"qcompiler.{module}.installed_packages", lambda: [costing(1)])
    compile_cached(chain(op))
    assert len(list(tmp_path.iterdir())) == entries


def test_a_hit_warns_of_fallbacks_again(compile_cached):
    options = {"op_packages": [OpPackage("acme", [inverter()], cache_key="1")], "vtcm_mb": 0.1}
    for _ in range(2):
        with pytest.warns(qc.FallbackWarning, match="node 0 runs on the CPU"):
            compile_cached(chain(shape=(1, 64, 64, 32)), **options)


@pytest.mark.parametrize("damage", ["cut", "flipped", "swapped", "folder"])
def test_a_damaged_entry_is_logged_and_passed_over(compile_cached, caplog, tmp_path, damage):
    expected = compile_cached(sandwich()).to_bytes()
    (path,) = tmp_path.iterdir()
    content = path.read_bytes()
    path.unlink()
    if damage == "folder":
        path.mkdir()
    else:
        other = qc.compile(sandwich(5)).to_bytes()
        flipped = content[:200] + bytes([content[200] ^ 1]) + content[201:]
        path.write_bytes({"cut": content[:99], "flipped": flipped, "swapped": other}[damage])
    assert compile_cached(sandwich()).to_bytes() == expected
    assert "the entry cannot be used" in caplog.text
    assert damage == "folder" or path.read_bytes() == content


def test_an_unwritable_cache_is_logged(compile_cached, caplog, tmp_path):
    (tmp_path / "file").touch()
    assert compile_cached(sandwich(), cache_dir=tmp_path / "file" / "cache").summary.partitions == 2
    assert "going on without it" in caplog.text


def test_a_token_is_a_name(compile_cached, tmp_path):
    tokens = ["../up", "/abs", "a/b", "a_b", "*", "\0\udc80", "x" * 999]
    for token in tokens:
        compile_cached(sandwich(), cache_dir=tmp_path / "cache", model_token=token)
    assert [path.name for path in tmp_path.iterdir()] == ["cache"]
    assert [path.is_file() for path in (tmp_path / "cache").iterdir()] == [True] * len(tokens)


def test_the_cache_needs_both_options_and_no_dump(compile_cached, tmp_path):
    compile_cached(sandwich(), model_token=None)
    compile_cached(sandwich(), dump_ir=tmp_path / "ir")
    assert [path.name for path in tmp_path.iterdir()] == ["ir"]


def test_the_delegate_restores_its_partitions_and_its_resizes(tmp_path, monkeypatch):
    inputs = [np.ones((3, 8), np.int8)]

    def run(model):
        delegate = htp(cache_dir=tmp_path, model_token="t")
        outputs = invoke(interpreter_with(model, delegate), inputs)
        assert delegated_nodes(delegate) == [[0, 1], [3, 4]]
        np.testing.assert_equal(outputs, reference_outputs(model, inputs, input_shapes={0: (3, 8)}))

    run(sandwich())
    run(sandwich(5))
    monkeypatch.delattr(driver, "compile_npu_share")
    run(sandwich())


def test_a_hit_does_not_import_xdsl(tmp_path):
    script = (
        f"{COMPILE}; from qcompiler.delegate import *; from ai_edge_litert.interpreter import *;"
        "d = QnnDelegate(Options(backend_type=2, cache_dir='.', model_token='t'));"
        "i = Interpreter(sys.argv[1], experimental_delegates=[d]); i.allocate_tensors();"
        "i.invoke(); sys.exit(10 + ('xdsl' in sys.modules))"
    )
    assert [python(script, tmp_path).wait() for _ in range(2)] == [11, 10]


def test_a_full_disk_leaves_nothing(tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    with python(COMPILE, tmp_path, preexec_fn=limit, stderr=subprocess.PIPE, text=True) as process:
        assert "going on without it" in process.stderr.read()
    assert (process.returncode, list(tmp_path.iterdir())) == (0, [])


def test_what_a_killed_save_leaves_is_never_read_and_is_swept(compile_cached, caplog, tmp_path):
    kill = "import os, pathlib; pathlib.Path.replace = lambda *_: os.kill(os.getpid(), 9);"
    assert python(kill + COMPILE, tmp_path).wait() == -signal.SIGKILL
    (partial,) = tmp_path.iterdir()
    os.utime(partial, (0, 0))
    compile_cached(EXAMPLE)
    assert "no entry yet" in caplog.text
    assert [path.suffix for path in tmp_path.iterdir()] == [".qctx"]


@pytest.mark.full
def test_eight_processes_share_a_cache(tmp_path):
    script = f"{COMPILE}; sys.stdout.buffer.write(c.to_bytes())"
    processes = [python(script, tmp_path, stdout=subprocess.PIPE) for _ in range(8)]
    assert {process.communicate()[0] for process in processes} == {qc.compile(EXAMPLE).to_bytes()}
    assert len(list(tmp_path.iterdir())) == 1
