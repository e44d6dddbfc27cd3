import sys
from dataclasses import replace

import pytest

import qcompiler as qc
from qcompiler.ops import builtin_package
from qcompiler.qhpi import OpInfo, OpPackage, Status
from qcompiler.qhpi.inputs import InputNames


@pytest.mark.parametrize(
    ("names", "count", "each"),
    [
        ("x, bias?, scales?", 2, ["x", "bias"]),
        (["parts...", "axis"], 3, ["parts", "parts", "axis"]),
        ("a b rest...", 2, ["a", "b"]),
    ],
)
def test_each_input_gets_its_name(names, count, each):
    assert InputNames(names).of(count) == each
    assert InputNames(names).objection(count) is None


def test_other_counts_are_refused():
    assert InputNames("a, b").objection(3) == "takes 2 inputs (a, b), not 3"
    assert InputNames("a, b...").objection(0) == "takes 1 or more inputs (a, b...), not 0"


@pytest.mark.parametrize("names", ["x, x", "x?, y", "a..., b...", "a..., b?", "1x", 3])
def test_ambiguous_names_are_refused(names):
    with pytest.raises(qc.PackageError, match="cannot register acme::Op"):
        OpPackage("acme", [OpInfo("Op", inputs=names, early_rewrite=lambda op: op)])


def test_every_builtin_op_names_its_inputs():
    assert [name for name, info in builtin_package().ops.items() if info.inputs is None] == []


def test_the_builtin_ops_keep_the_rules_of_registration():
    names = builtin_package().ops.keys()
    modules = [module for name, module in sys.modules.items() if name.startswith("qcompiler.ops.")]
    ops = [info for module in modules for info in getattr(module, "OPS", ())]
    twin = OpPackage("twin", [replace(info, name=info.name.removeprefix("q::")) for info in ops])
    assert twin.status == Status.SUCCESS
    assert {name.replace("twin::", "q::") for name in twin.ops} == names
