"""Composites that op packages claim by name."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

import qcompiler as qc
from qcompiler.delegate import OpPackageInfo
from qcompiler.qhpi import Kernel, OpInfo, OpPackage, Signature, decode_options
from tests.support.delegate import htp, interpreter_with, invoke
from tests.support.models import ModelBuilder

X = np.float32([[1, -2, 3, -4]])


def composite(m, name, x, body, **attributes):
    inner = m.subgraph()
    inner.set_outputs(body(inner, inner.input(X.shape)))
    options = {"name": name, "decomposition_subgraph_index": inner.index}
    options["composite_attributes"] = list(flexbuffers.Dumps(attributes))
    return m.op("STABLEHLO_COMPOSITE", [x], m.tensor(X.shape), **options)


def scaled(m, x, gain=3.0):
    def body(inner, x):
        return inner.op("MUL", [x, inner.constant(np.float32(gain))], inner.tensor(X.shape))

    return composite(m, "acme.scale", x, body, gain=gain)


def model_of(build):
    m = ModelBuilder()
    return m.build([build(m, m.input(X.shape))])


def scale(handle, outputs, inputs):
    """It adds 100, so that a result tells who made it."""
    outputs[0].write_real(inputs[0].read_real() * inputs[1].read() + 100)


def package():
    info = OpInfo(
        "Scale",
        [Kernel(scale, [Signature()] * 2, [Signature()])],
        claims="acme.scale",
        accepts=lambda node: decode_options(node.options)["gain"] > 0 or f"{node.op} is negative",
        parameters=lambda node: [decode_options(node.options)["gain"]],
    )
    return OpPackage("acme", [info])


@pytest.mark.parametrize("runtime", ["litert", "qnn-delegate", "qnn"])
def test_a_composite_is_taken_with_its_attributes_or_else_compiled_from_its_body(runtime):
    model = model_of(lambda m, x: scaled(m, scaled(m, x, -2.0)))
    context = qc.compile(model, op_packages=[package()], runtime=runtime, strict=True)
    assert context.run([X])[0].tolist() == (X * -6 + 100).tolist()
    assert context.summary.package_nodes == {"acme::Scale": (1,)}
    assert "does not accept it: acme.scale is negative" in str(context.report.story(0))


def test_its_body_gives_its_shapes():
    context = qc.compile(model_of(scaled), op_packages=[package()], input_shapes={0: (2, 4)})
    assert context.run([np.ones((2, 4), np.float32)])[0].tolist() == [[103] * 4] * 2


def test_one_inside_another_is_taken():
    model = model_of(lambda m, x: composite(m, "acme.outer", x, scaled))
    assert qc.compile(model, op_packages=[package()]).run([X])[0].tolist() == (X * 3 + 100).tolist()


def test_one_that_is_declined_gets_the_runtimes_own_verdict():
    def body(inner, x):
        wider = inner.op("EXPAND_DIMS", [x, inner.constant([1])], inner.tensor((1, 1, 4)))
        return inner.op("SQUEEZE", [wider], inner.tensor(X.shape), squeeze_dims=[1])

    model = model_of(lambda m, x: composite(m, "acme.scale", x, body, gain=-1.0))
    plain, declined = (qc.compile(model, op_packages=own).summary for own in ([], [package()]))
    assert declined.fallbacks == plain.fallbacks != ()


def test_one_whose_body_the_npu_lacks_is_taken():
    def body(inner, x):
        return inner.op("ATAN2", [x, x], inner.tensor(X.shape))

    model = model_of(lambda m, x: composite(m, "acme.scale", x, body, gain=1.0))
    context = qc.compile(model, op_packages=[package()], strict=True)
    assert context.run([X])[0].tolist() == (X + 100).tolist()


def test_the_delegate_takes_one_too():
    with htp(htp_precision=1, op_package_options=[OpPackageInfo("", package())]) as delegate:
        (result,) = invoke(interpreter_with(model_of(scaled), delegate), [X])
    assert result.tolist() == (X * 3 + 100).tolist()
