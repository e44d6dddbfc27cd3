"""`docs/qhpi.md` maps the whole header, to names that exist and that the tests here use."""

import ast
import re

import pytest

from qcompiler import qhpi
from tests.support.shared import ROOT, SHARED, needs_shared

PAGE = (ROOT / "docs" / "qhpi.md").read_text()
ROWS = re.findall(r"^\| (`.*?) \| `([\w.]+)` \|(.*)\|$", PAGE, re.MULTILINE)
INSTANCES = {
    "ChunkedLayout": qhpi.chunked_layout(qhpi.Layout.FLAT_4),
    "Kernel": qhpi.Kernel(None, [], []),
    "OpInfo": qhpi.OpInfo("Op"),
}


def resolve(name):
    owner, _, member = name.partition(".")
    return (
        getattr(INSTANCES.get(owner) or getattr(qhpi, owner), member)
        if member
        else getattr(qhpi, owner)
    )


def test_each_python_name_exists_with_its_value():
    assert len(ROWS) > 120
    for _, name, note in ROWS:
        found = resolve(name)
        if re.fullmatch(r'\d\w*|"\w+"', note.strip()):
            assert found == ast.literal_eval(note.strip()), name


def test_each_member_is_used_by_a_test():
    """The tests run over every element type and layout, and callbacks are given the handles."""
    folders = (ROOT / "tests" / name for name in ("qhpi", "passes/qhpi", "runtime"))
    others = [p for folder in folders for p in folder.glob("*.py") if p.name != "test_names.py"]
    used = set()
    for node in (node for path in others for node in ast.walk(ast.parse(path.read_text()))):
        used.update(getattr(node, field, None) for field in ("attr", "id", "arg"))
    members = {name for _, name, _ in ROWS if not name.startswith(("ElementType.", "Layout."))}
    assert not {name for name in members if name.rpartition(".")[2] not in used}


@needs_shared
def test_every_name_of_the_header_is_mapped_with_its_number():
    header = (SHARED / "spec" / "qhpi-header.md").read_text()
    names = set(re.findall(r"\b(?:QHPI|qhpi)_\w+", header)) - {
        "qhpi_compat",
        "qhpi_8h",
        "qhpi_tensor_",
    }
    assert not {name for name in names if f"`{name}`" not in PAGE}
    mapped = {c_names.strip("`"): name for c_names, name, _ in ROWS}
    numbers = re.findall(r"(QHPI_\w+) = (\w+)", header)
    assert len(numbers) == 47
    for name, number in numbers:
        assert resolve(mapped[name]) == int(number.replace("INT_MAX", "0x7fffffff"), 0), name


@needs_shared
def test_every_field_of_the_structs_is_mapped():
    notes = (SHARED / "reference" / "qhpi.md").read_text()
    structs = notes[notes.index("## 1.") : notes.index("Version drift")]
    rows = [line.split("|") for line in structs.splitlines() if line.startswith("| `")]
    fields = re.findall(r"`([a-z_]+)[`:\[]", "".join("".join(row[1:-2]) for row in rows))
    assert len(fields) > 40
    assert not {field for field in fields if f"`{field}`" not in PAGE}


@pytest.mark.parametrize(
    ("name", "pairs"), re.findall(r"^\| ([A-Z]\w+) \| `(\(.*)` \|", PAGE, re.M)
)
def test_the_layouts_of_our_own_are_as_documented(name, pairs):
    further = qhpi.chunked_layout(qhpi.Layout[name]).dim_info[4:]
    assert " ".join(f"({dim},{size})" for dim, size in further) == pairs
