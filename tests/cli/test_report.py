"""`qcompiler report`, and colour."""

import json
import subprocess
import sys

import pytest

import qcompiler as qc
from qcompiler.cli.main import main
from tests.support.reports import EXAMPLE


def test_a_blob_gives_every_file(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    qc.compile(EXAMPLE, skip_nodes=[9]).save("m.qctx")
    files = ["-o", "m.html", "--trace", "m.json", "--nodes-csv", "m.csv"]
    assert main(["report", "m.qctx", "--nodes", *files]) == 0
    out = capsys.readouterr().out
    assert "Node 9 (SOFTMAX) falls back to the CPU" in out
    assert "MAX_POOL_2D" in out
    assert "A blob holds none" in (tmp_path / "m.html").read_text()
    assert json.loads((tmp_path / "m.json").read_text())["traceEvents"]
    assert len((tmp_path / "m.csv").read_text().splitlines()) == 11
    assert main(["report", "m.qctx", "-o", "m.qctx"]) == 1
    assert "would replace the input m.qctx" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("is_terminal", "no_color", "is_coloured"),
    [(True, "", True), (True, "1", False), (False, "", False)],
)
def test_colour_is_for_terminals(is_terminal, no_color, is_coloured, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    monkeypatch.setenv("NO_COLOR", no_color)
    monkeypatch.setenv("TERM", "xterm")
    main(["report", str(EXAMPLE)])
    assert ("\x1b[" in capsys.readouterr().out) == is_coloured


def test_only_the_page_needs_the_extra_and_a_blobs_needs_no_xdsl(tmp_path):
    qc.compile(EXAMPLE).save(tmp_path / "m.qctx")
    script = (
        "import sys; sys.modules.update(bokeh=None, xdsl=None)\n"
        "from qcompiler.cli.main import main\n"
        "assert main(['report', 'm.qctx', '--trace', 'm.json']) == 0\n"
        "sys.exit(main(['report', 'm.qctx', '-o', 'm.html']))"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert done.returncode == 1
    assert done.stderr.decode().endswith("install qcompiler with its extra `report`\n")
