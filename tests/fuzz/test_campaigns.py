"""Damaged models, bundles and blobs each end in a result or a `qc.Error`."""

import os
import subprocess
import sys
from collections import Counter

import pytest

from qcompiler.passes.lowering.table import builtin_lowerings
from qcompiler.tflite.reader import read_model
from qcompiler.tflite.schema import OPERATORS
from tests.fuzz.blobs import seed_blobs
from tests.fuzz.campaign import SOUND
from tests.fuzz.seeds import seed_models
from tests.support.shared import ROOT

WHOLE = 10_000


def python(*arguments, **variables):
    command = [sys.executable, "-P", *map(str, arguments)]
    variables = os.environ | {"PYTHONPATH": str(ROOT)} | variables
    return subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)


def assert_sound(kind, count, **variables):
    done = python("-m", "tests.fuzz.campaign", kind, 0, count, **variables)
    lines = done.stdout.splitlines()
    assert [line for line in lines if line.split()[2] not in SOUND] == [], done.stderr[:5000]
    assert len(lines) == count, done.stderr[:5000]
    outcomes = Counter(line.split()[2] for line in lines)
    assert min(outcomes["ran"], outcomes["refused"]) > count / 10, "the damage is too one-sided"


def test_the_seeds_have_every_op():
    graphs = (graph for model in seed_models().values() for graph in read_model(model).subgraphs)
    ops = {node.op for graph in graphs for node in graph.nodes}
    assert {op for op in builtin_lowerings() if op in OPERATORS} - ops == set()


def test_every_seed_compiles():
    assert all(seed_blobs().values())


@pytest.mark.parametrize("count", [60, pytest.param(WHOLE, marks=pytest.mark.full)])
@pytest.mark.parametrize("kind", ["models", "exports", "bundles", "blobs"])
def test_a_campaign(kind, count):
    assert_sound(kind, count)


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    """Return the variables under which Python uses a build with AddressSanitizer."""
    folder = tmp_path_factory.mktemp("sanitized")
    places = ("--build-lib", folder / "lib", "--build-temp", folder / "temp")
    python("setup.py", "build", *places, CC="gcc", CFLAGS="-fsanitize=address").check_returncode()
    assert len(list(folder.glob("lib/**/*.so"))) == len(list(folder.glob("temp/**/*.o"))) > 0
    return {
        "PYTHONPATH": os.pathsep.join([str(folder / "lib"), str(ROOT)]),
        # The sanitizer must come first, and find C++'s exceptions there already.
        "LD_PRELOAD": " ".join(map(gcc_library, ["libasan.so", "libstdc++.so"])),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
    }


def gcc_library(name):
    return subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="the sanitizer is preloaded as on Linux")
def test_kernels_keep_to_their_operands(sanitized):
    assert_sound("blobs", WHOLE, **sanitized)
