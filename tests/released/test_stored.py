"""What users stored with any release opens, whole, in this one. Never change the stored files."""

import json
import tomllib
from pathlib import Path

import msgspec
import numpy as np
import pytest

import qcompiler as qc
from qcompiler.delegate import read_profile
from qcompiler.ops import VERSION
from qcompiler.runtime.executor import instruction_sets
from qcompiler.runtime.migration import RENAMED_OPS
from qcompiler.targets import load_target
from tests.released.freeze import EXAMPLE, kernel_names
from tests.support.compare import assert_same

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/kernels.txt"))
each_release = pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)


def stored_kernels(folder):
    pairs = map(str.split, (folder / "kernels.txt").read_text().splitlines())
    return {f"{RENAMED_OPS.get(op, op)} {kernel}" for op, kernel in pairs}


def assert_runs_as_stored(blob, name, arrays):
    inputs, outputs = (
        [arrays[key] for key in arrays if key.startswith(f"{name}/{kind}/")]
        for kind in ("input", "output")
    )
    for instruction_set in (instruction_sets()[0], "numpy"):
        assert_same(qc.load(blob, instruction_set=instruction_set).run(inputs), outputs, name)


@each_release
@pytest.mark.parametrize("name", ["shapes", "mixed"])
def test_a_blob_gives_its_outputs_and_its_time(folder, name):
    path, expected = folder / f"{name}.qctx", np.load(folder / "expected.npz")
    assert_runs_as_stored(path, name, expected)
    assert qc.load(path).summary.cycles == expected[f"{name}/cycles"]


@each_release
def test_kernels_read_their_parameters_as_they_did(folder):
    arrays = np.load(folder / "kernels.npz")
    names = [key.removesuffix("/blob") for key in arrays if key.endswith("/blob")]
    assert len(names) > 50
    for name in names:
        assert_runs_as_stored(arrays[f"{name}/blob"].tobytes(), name, arrays)


@each_release
def test_every_kernel_that_a_blob_may_name_is_still_there(folder):
    assert stored_kernels(folder) <= kernel_names()


def test_new_kernels_come_with_a_new_version_of_the_builtin_package():
    assert kernel_names() == stored_kernels(RELEASES[-1]) or int(VERSION) > int(RELEASES[-1].name)


@each_release
def test_a_target_file_keeps_its_figures(folder):
    stored = tomllib.loads((folder / "target.toml").read_text())
    figures = stored["documented"] | stored["fitted"] | stored["estimated"]
    assert figures.items() <= load_target(folder / "target.toml").machine._asdict().items()
    context = qc.compile(EXAMPLE, target=folder / "target.toml")
    assert_runs_as_stored(context.to_bytes(), "shapes", np.load(folder / "expected.npz"))


@each_release
def test_a_profile_keeps_its_events(folder):
    content = (folder / "profile.json").read_bytes()
    graphs = msgspec.json.decode(msgspec.json.encode(read_profile(content).graphs))
    for read, stored in zip(graphs, json.loads(content)["graphs"], strict=True):
        assert stored["ops"] and stored.items() <= read.items()


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("*/baseline.json")))
def test_a_baseline_keeps_its_figures(path):
    (stored,) = json.loads(path.read_text())["models"].values()
    figures = qc.check(EXAMPLE, baseline=path).figures
    assert {figure.name: figure.baseline for figure in figures} == stored["figures"]
