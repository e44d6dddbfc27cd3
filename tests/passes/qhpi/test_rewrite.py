"""Packages' rewrites go first, and may start from a built-in op."""

import numpy as np
import pytest

import qcompiler as qc
from qcompiler.ops import builtin_package
from qcompiler.qhpi import Kernel, OpInfo, OpPackage, Signature
from qcompiler.qhpi.package import Registry
from tests.support.models import ModelBuilder
from tests.support.plugins import compiled, launches, program_of
from tests.support.reports import EXAMPLE

X = np.linspace(-2, 2, 64, dtype=np.float32).reshape(1, 4, 4, 4)


def gated(shares_gate=False):
    """y = x * sigmoid(x), then y * y."""
    m = ModelBuilder()
    x = m.input(X.shape)
    gate = m.op("LOGISTIC", [x], m.tensor(X.shape))
    y = m.op("MUL", [x, gate], m.tensor(X.shape))
    return m.build([m.op("MUL", [y, y], m.tensor(X.shape)), *[gate] * shares_gate])


def swish(handle, outputs, inputs):
    x = inputs[0].read_real()
    outputs[0].write_real(x / (1 + np.exp(-x)))


def fuse(op):
    x, gate = op.inputs[:2]
    if gate.op.name == "q::QNN_Sigmoid" and gate.op.inputs[0] is x and gate.consumers == (op,):
        return op.create("acme::Swish", [x], op.outputs)


def swish_op(pattern=fuse):
    kernel = Kernel(swish, [Signature()], [Signature()])
    return OpInfo("Swish", [kernel], patterns={"QNN_Multiply": pattern})


def test_a_pattern_fuses_what_it_matches_and_leaves_the_rest():
    context = compiled(swish_op(), model=gated())
    (launch,) = launches(context, "acme::Swish")
    assert launch.nodes == (1, 0)
    np.testing.assert_allclose(context.run([X])[0], (X / (1 + np.exp(-X))) ** 2, atol=5e-3)


def test_a_pattern_that_matches_nothing_changes_nothing():
    model = gated(shares_gate=True)
    assert program_of(compiled(swish_op(), model=model)) == program_of(
        qc.compile(model, runtime="qnn")
    )


def test_a_rewrite_sees_ops_as_lowering_made_them():
    seen = []

    def look(op):
        readers = [reader.name for reader in op.reference().consumers]
        seen.append((op.inputs[0].op.name, readers))

    qc.compile(
        EXAMPLE,
        runtime="qnn",
        op_packages=[OpPackage("acme", [OpInfo("Op", patterns={"QNN_Add": look})])],
    )
    assert seen == [("q::QNN_Conv2d", ["q::QNN_PoolMax2d"])]


def test_a_pattern_that_fails_names_its_own_op():
    with pytest.raises(qc.PackageError, match="op Swish, patterns, for node 1: ZeroDivisionError"):
        compiled(swish_op(lambda op: 1 / 0), model=gated())


@pytest.mark.parametrize("root", ["MUL", "q::Multiply", "QNN_Multipy"])
def test_a_root_must_be_an_op(root):
    package = OpPackage("acme", [OpInfo("Op", patterns={root: fuse})])
    with pytest.raises(qc.PackageError, match="did you mean q::QNN_Multiply"):
        Registry([builtin_package(), package])


def test_a_package_that_nobody_named_has_no_patterns():
    registry = Registry([builtin_package()], lambda: [OpPackage("acme", [swish_op()])])
    registry.discover(name="acme")
    assert ("acme::Swish" in registry.ops, registry.patterns) == (True, {})
