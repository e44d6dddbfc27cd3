"""The import rules of `docs/architecture.md`."""

import ast
import subprocess
import sys

import networkx
import pytest

import qcompiler as qc
from tests.support.shared import ROOT

GROUND = {"errors", "files", "forks", "host", "kinds", "limits", "version"}
TOP = 4
FLOORS = {
    **dict.fromkeys(["xdsl", "ai_edge_litert", *GROUND], 0),
    **dict.fromkeys(["qhpi", "targets", "tflite"], 1),
    **dict.fromkeys(["dialects", "runtime", "ops"], 2),
    **dict.fromkeys(["passes", "litert", "universe"], 3),
}
MAY_IMPORT = {
    "qcompiler/qhpi": {"qhpi"},
    "qcompiler/targets": {"targets", "qhpi"},
    "qcompiler/ops": {"ops", "qhpi"},
    "runtime": {"runtime", "qhpi", "targets"},
    "dialects": {"dialects", "ops", "qhpi", "tflite", "xdsl"},
    "qcompiler/tflite": {"tflite"},
    "qcompiler/litert": {"litert", "tflite", "runtime", "qhpi", "ai_edge_litert"},
    "passes": {"passes", "universe", "dialects", "tflite", "litert"}
    | {"qhpi", "targets", "runtime", "xdsl"},
}


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        for top, *inner in (name.split(".") for name in names):
            if top in ("qcompiler", "xdsl", "ai_edge_litert"):
                yield inner[0] if top == "qcompiler" and inner else top


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_folder_imports_only_what_it_may(folder):
    paths = list((ROOT / folder).rglob("*.py"))
    assert paths
    for path in paths:
        assert set(imported_parts(path)) <= MAY_IMPORT[folder] | GROUND, path


def rooms():
    """Return which of the package's top-level names import which, however lazily."""
    graph = networkx.DiGraph()
    for folder in ("qcompiler", "passes", "dialects", "runtime"):
        for path in (ROOT / folder).rglob("*.py"):
            room = path.relative_to(ROOT / "qcompiler" if folder == "qcompiler" else ROOT).parts[0]
            room = room.removesuffix(".py")
            graph.add_edges_from((room, part) for part in imported_parts(path) if part != room)
    return graph


def test_no_room_imports_from_a_floor_above_or_in_a_circle():
    graph = rooms()
    assert FLOORS.keys() <= graph.nodes
    assert [(a, b) for a, b in graph.edges if FLOORS.get(a, TOP) < FLOORS.get(b, TOP)] == []
    assert list(networkx.simple_cycles(graph)) == []


def modules_after(code):
    script = f"import sys\n{code}\nprint(*{{name.split('.')[0] for name in sys.modules}})"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_a_blob_loads_and_runs_without_xdsl_or_litert(tmp_path):
    qc.compile(ROOT / "examples" / "shapes_int8.tflite").save(path := tmp_path / "shapes.qctx")
    modules = modules_after(
        "import numpy, qcompiler\n"
        f"context = qcompiler.load({str(path)!r})\n"
        "context.run([numpy.zeros((1, 32, 32, 3), 'int8')])\n"
        "str(context.summary)"
    )
    assert "numpy" in modules
    assert not modules & {"xdsl", "ai_edge_litert", "networkx"}


def test_help_imports_nothing_heavy():
    code = "from qcompiler.cli.main import main\ntry: main(['--help'])\nexcept SystemExit: pass"
    assert not modules_after(code) & {"xdsl", "ai_edge_litert", "numpy"}


def test_a_compile_that_nobody_watches_needs_no_lower_dialect_parser_or_executor():
    model = str(ROOT / "examples" / "shapes_int8.tflite")
    modules_after(
        f"import qcompiler\nqcompiler.compile({model!r})\n"
        "assert not {'qcompiler.dialects.qhpi', 'qcompiler.dialects.htp', 'xdsl.parser',"
        " 'qcompiler.runtime.executor'} & {*sys.modules}"
    )
