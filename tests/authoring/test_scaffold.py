"""`qcompiler package new`, and the command that checks what it wrote."""

import os
import subprocess
import sys

import pytest

from qcompiler.authoring.scaffold import new_package
from qcompiler.cli.main import main
from tests.support.plugins import chain


@pytest.fixture(autouse=True)
def fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_new_package_passes_its_check(capsys):
    assert main(["package", "new", "demo"]) == main(["package", "check", "demo"]) == 0
    assert "demo::Softsign: ok in" in capsys.readouterr().out


def test_a_mistake_fails_the_command(capsys, tmp_path):
    main(["package", "new", "demo"])
    source = tmp_path / "demo" / "demo.py"
    source.write_text(source.read_text().replace("share(len(sources))", "share(1)"))
    assert main(["package", "check", "demo", "--shape", "1x9x2x2"]) == 1
    text = capsys.readouterr().err
    assert "demo::Softsign: an output element is never written" in text
    assert "smallest failing case: QUINT8[1, 9, 1, 1]" in text and "Traceback" not in text


def test_nothing_is_overwritten(capsys, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    assert main(["package", "new", "."]) == 1
    assert "README.md is there already" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["README.md"]


@pytest.mark.parametrize(
    ("folder", "module"),
    [
        ("My Ops-2", "my_ops_2"),
        ("3d", "ops_3d"),
        ("numpy", "numpy_ops"),
        ("q", "q_ops"),
        ("é", "ops"),
    ],
)
def test_any_folder_gives_a_usable_name(folder, module):
    assert f"{module}.py" in [path.name for path in new_package(folder)]


def python(*arguments, **details):
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True, **details)


def test_it_builds_a_wheel_that_is_found_once_installed(tmp_path):
    new_package("demo")
    python("-c", "from setuptools import build_meta as b; b.build_wheel('..')", cwd="demo")
    (tmp_path / "model.tflite").write_bytes(chain("Softsign"))
    installed = os.environ | {"PYTHONPATH": str(next(tmp_path.glob("demo-*.whl")))}
    python("-P", "-m", "qcompiler", "compile", "model.tflite", "--strict", env=installed)


@pytest.mark.full
def test_its_own_test_passes():
    new_package("demo")
    python("-m", "pytest", cwd="demo")
