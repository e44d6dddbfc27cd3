"""Runs the kernels' tests again on two special builds of the C code."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from qcompiler.runtime.executor import instruction_sets

ROOT = Path(__file__).parents[2]
SOURCES = [*ROOT.glob("qcompiler/**/native/*.c"), *ROOT.glob("runtime/**/native/*.c")]
FLAGS = ["-shared", "-fPIC", "-O1", "-std=gnu11", "-ffp-contract=off", "-fwrapv", "-pthread"]
SUITES = ["tests/ops", "tests/passes/lowering", "tests/runtime/test_executor.py", "tests/running"]

pytestmark = [pytest.mark.full, pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")]


def build(folder, flags):
    def library(source):
        output = folder / f"_{source.stem}.so"
        subprocess.run(["gcc", *FLAGS, *flags, source, "-o", output, "-lm"], check=True)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(library, SOURCES))


def python(folder, *arguments, **variables):
    environment = os.environ | {"REBUILT_LIBRARIES": str(folder)} | variables
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def run_suites(folder, **variables):
    # A sanitizer's report would be lost with the captured file descriptors.
    options = ["-p", "tests.native.rebuilt", "-q", "-x", "--capture=sys"]
    python(folder, "-m", "pytest", *options, *SUITES, **variables)


def test_vnni_kernels_under_emulation(tmp_path):
    if instruction_sets()[0] != "avx512":
        pytest.skip("is for a host that has AVX-512 without VNNI")
    build(tmp_path, ["-include", Path(__file__).with_name("emulated_vnni.h")])
    best = "import tests.native.rebuilt, qcompiler.runtime.native as n; print(n.instruction_sets())"
    assert "avx512vnni" in python(tmp_path, "-c", best)
    run_suites(tmp_path)


def test_kernels_under_address_sanitizer(tmp_path):
    found = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    if not Path(found).is_absolute():
        pytest.skip("needs gcc's AddressSanitizer")
    build(tmp_path, ["-fsanitize=address", "-g1"])
    # The sanitizer must find the C++ library at its start, or LiteRT could throw no exception.
    run_suites(tmp_path, LD_PRELOAD=f"{found} libstdc++.so.6", ASAN_OPTIONS="detect_leaks=0")
