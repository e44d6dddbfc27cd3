"""The ways in which a package arrives, and what a blob remembers of it."""

import importlib
import sys

import numpy as np
import pytest

import qcompiler as qc
from qcompiler.cli.main import main
from qcompiler.qhpi import OpPackage, RegistrationWarning
from tests.support.models import ModelBuilder
from tests.support.plugins import BYTES, assert_gives, chain, inverter, launches, values

X = values()
SOURCE = """
from qcompiler.qhpi import Kernel, OpInfo, OpPackage, Signature

def fill(handle, outputs, inputs):
    outputs[0].write({value})

kernel = Kernel(fill, [Signature()], [Signature()])
package = OpPackage("acme", [OpInfo("Op", [kernel], claims=["Op", "ABS"])], version="2")
"""


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder on the import path, with the module `acme_ops`."""
    (tmp_path / "acme_ops.py").write_text(SOURCE.format(value=5))
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    sys.modules.pop("acme_ops", None)


def install(site, *points):
    (info := site / "acme-2.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 2\n")
    (info / "entry_points.txt").write_text("\n".join(["[qcompiler.op_packages]", *points]))
    importlib.invalidate_caches()


def assert_fills(value, *packages):
    context = qc.compile(chain(), op_packages=packages, strict=True)
    assert_gives(qc.load(context.to_bytes(), op_packages=packages), [X], np.full_like(X, value))


def test_a_module_its_name_its_path_and_its_entry_point(site):
    install(site, "fancy-name = acme_ops:package")
    module, path = importlib.import_module("acme_ops"), site / "acme_ops.py"
    for source in (module, module.package, "acme_ops", path, str(path), "fancy-name"):
        assert_fills(5, source)


def test_an_edit_takes_effect_at_once(tmp_path):
    for value in (1, 2):
        (path := tmp_path / "ops.py").write_bytes(
            SOURCE.format(value=value).replace("\n", "\r\n").encode("utf-8-sig")
        )
        assert_fills(value, path)


def test_a_project_folder_need_not_be_installed(tmp_path):
    (inner := tmp_path / "src" / "acme").mkdir(parents=True)
    (inner / "__init__.py").write_text("from .ops import package")
    (inner / "ops.py").write_text(SOURCE.format(value=7))
    points = '[project.entry-points."qcompiler.op_packages"]\nacme = "acme:package"'
    (tmp_path / "pyproject.toml").write_text(points)
    assert_fills(7, tmp_path)


def test_an_installed_package_is_found_for_a_custom_op_but_replaces_no_builtin(site):
    install(site, "acme = acme_ops:package")
    assert_fills(5)
    m = ModelBuilder()
    x, y, z = m.input((4,), "int8", **BYTES), *(m.tensor((4,), "int8", **BYTES) for _ in "yz")
    context = qc.compile(m.build([m.op("ABS", [m.custom("Op", [x], y)], z)]))
    assert [launch.nodes for launch in launches(context)] == [(0,)]


def test_a_given_package_comes_before_an_installed_one(site):
    install(site, "acme = acme_ops:package")
    assert_gives(qc.compile(chain(), op_packages=[OpPackage("mine", [inverter()])]), [X], ~X)


def test_a_broken_installed_package_is_passed_over(site):
    install(site, "acme = acme_ops:package", "broken = no_such_module:package")
    with pytest.warns(RegistrationWarning, match="broken is passed over"):
        assert_fills(5)


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("missing.py", "no such file"),
        ("no_such_module.inner", "cannot find the op package no_such_module.inner"),
        ("../nowhere", "cannot find the op package"),
        ("json", "json is no op package, and defines none"),
        (3, "3 is no op package"),
    ],
)
def test_what_is_no_package(source, text):
    with pytest.raises(qc.PackageError, match=text):
        qc.compile(chain(), op_packages=[source])


def test_a_blob_names_what_it_needs():
    used, idle = OpPackage("acme", [inverter()], "1.2"), OpPackage("idle", [inverter("Other")])
    blob = qc.compile(chain(), op_packages=[used, idle]).to_bytes()
    assert_gives(qc.load(blob, op_packages=[used]), [X], ~X)
    with pytest.raises(qc.PackageError, match=r"needs the op package 'acme', version 1\.2"):
        qc.load(blob, op_packages=[idle])
    with pytest.raises(
        qc.PackageError, match=r"needs version 1\.2 of the op package 'acme', not 2"
    ):
        qc.load(blob, op_packages=[OpPackage("acme", [inverter()], "2")])


@pytest.mark.parametrize(
    ("source", "frame", "message"),
    [
        (SOURCE.format(value="1 / 0"), "line 5, in fill", "node 0) failed: ZeroDivisionError"),
        (
            SOURCE.replace("claims=", "early_rewrite=lambda op: op.nothing, claims="),
            "line 8, in <lambda>",
            "package acme, op Op, early_rewrite, for node 0: AttributeError",
        ),
        ("import no_such_module", "line 1, in <module>", "No module named 'no_such_module'"),
    ],
    ids=["kernel", "rewrite", "import"],
)
def test_commands_show_the_authors_frames_and_none_of_ours(
    tmp_path, capsys, source, frame, message
):
    (package := tmp_path / "ops.py").write_text(source)
    (model := tmp_path / "model.tflite").write_bytes(chain())
    np.save(given := tmp_path / "x.npy", X)
    assert main(["run", str(model), str(given), "--op-package", str(package)]) == 1
    text = capsys.readouterr().err
    assert text.startswith(f'Traceback (most recent call last):\n  File "{package}", {frame}\n')
    assert text.count("File ") == 1 and message in text.splitlines()[-1]


def test_a_failure_that_is_not_the_authors_shows_no_traceback(tmp_path, capsys):
    (tmp_path / "pyproject.toml").write_text("[project")
    assert main(["package", "check", str(tmp_path)]) == 1
    assert capsys.readouterr().err.startswith("qcompiler: error: cannot load the op package")
