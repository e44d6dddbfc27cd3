"""`verify` finds planted faults, and tells them from rounding."""

import json

import numpy as np
import pytest

import qcompiler as qc
from qcompiler.cli.main import main
from qcompiler.running.tensors import Quantization, TensorSpec
from qcompiler.verifying.measure import difference, saturation
from tests.support.mixed import QUANTIZED, accumulator, dense, sandwich
from tests.support.models import ModelBuilder
from tests.support.products import product_model
from tests.support.shared import ROOT

EXAMPLE = ROOT / "examples" / "shapes_int8.tflite"
PACKAGE = """
from qcompiler.qhpi import *

FLAT = Signature(ElementType.QUINT8, Layout.FLAT_4, Storage.DIRECT, MemLoc.TCM_ONLY)

def off_by_five(handle, outputs, inputs):
    outputs[0].write_real(abs(inputs[0].read_real()) + 0.5)

kernel = Kernel(off_by_five, [FLAT], [FLAT], Resource.HVX)
package = OpPackage("planted", [OpInfo("Abs", kernels=[kernel], claims=["ABS", "Unheard"])])
"""


@pytest.fixture
def planted(tmp_path):
    (path := tmp_path / "planted.py").write_text(PACKAGE)
    return str(path)


def between_dense_layers(op):
    m = ModelBuilder()
    x = dense(m, m.input((1, 8), **QUANTIZED), 16, name="before")
    add = m.op if op.isupper() else m.custom
    x = add(op, [x], m.tensor((1, 16), **QUANTIZED, name="middle"))
    return m.build(dense(m, x, 16, seed=1, name="after"))


def scaled(*factors):
    """Return a float model of dense layers, each of which multiplies by a factor."""
    m = ModelBuilder()
    x = m.input((1, 8))
    for at, factor in enumerate(factors):
        weights = m.constant(np.eye(8, dtype="f4") * factor)
        x = m.op("FULLY_CONNECTED", [x, weights], m.tensor((1, 8), name=f"layer{at}"))
    return m.build(x)


def test_a_right_model_is_exact_in_every_tensor():
    result = qc.verify(EXAMPLE, vtcm_mb=0.25, checked=True)
    assert result.ok and result.first_difference is None
    assert {layer.status for layer in result.layers} <= {"exact", "fused", "folded"}
    assert str(result).endswith("OK: the outputs equal LiteRT's, bit for bit.")


def test_the_faulty_layer_is_the_only_one_that_differs_from_clean_inputs(planted):
    result = qc.verify(between_dense_layers("ABS"), op_packages=[planted])
    assert not result.ok and result.first_difference.name == "middle"
    assert [layer.status for layer in result.layers] == ["exact", "differs", "differs"]
    assert [layer.isolated.max_error for layer in result.layers] == [0, 5, 0]
    assert "First to differ: tensor 3 'middle', from node 1 (ABS)" in str(result)


def test_litert_goes_on_from_our_result_for_an_op_that_it_lacks(planted):
    result = qc.verify(between_dense_layers("Unheard"), op_packages=[planted])
    assert [layer.status for layer in result.layers] == ["exact", "unchecked", "exact"]
    assert result.ok and "Not checked: LiteRT lacks Unheard" in str(result)


def test_the_first_overflow_is_named():
    result = qc.verify(scaled(1000, 1000, 1e-3), [np.full((1, 8), 0.5, "f4")])
    layer = result.first_overflow
    assert (layer.name, layer.overflows, layer.reference_peak) == ("layer1", 8, 500_000)
    assert not result.ok and result.first_difference == layer
    assert "First fp16 overflow: tensor 4 'layer1'" in str(result)
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["first_overflow"]["node"] == 1


def test_floats_need_only_be_close_and_the_user_says_how_close():
    result = qc.verify(scaled(0.3, 0.7))
    assert result.ok and [layer.status for layer in result.layers] == ["close", "close"]
    assert not qc.verify(scaled(0.3, 0.7), min_snr_db=100).ok
    assert qc.verify(scaled(0.3, 0.7), precision="quantized", min_snr_db=200).ok


def test_saturation_is_counted():
    model = product_model("FULLY_CONNECTED", "int8", (4, 64), (32, 64))
    loud, quiet = (qc.verify(model, [np.full((4, 64), x, "i1")], runtime="qnn") for x in (127, -7))
    assert loud.layers[0].saturation > quiet.layers[0].saturation == 0
    assert "Most saturated" in str(loud) and "Most saturated" not in str(quiet)


def test_the_zeros_of_a_relu_are_not_saturation():
    values = np.int8([-128, -128, 0, 127])
    specs = [TensorSpec("", (4,), values.dtype, Quantization(1, zero)) for zero in (-128, 0)]
    assert [saturation(values, spec) for spec in specs] == [0.25, 0.75]


def test_a_nan_is_right_only_where_the_reference_has_one():
    spec, values = TensorSpec("", (3,), np.dtype("f4"), None), np.float32([np.nan, np.inf, 1])
    assert difference(values, values, spec).differing == 0
    assert difference(values, np.float32([2, np.inf, 1]), spec).snr_db == -np.inf


def test_it_says_when_literts_default_kernels_differ_from_its_reference():
    result = qc.verify(
        product_model("CONV_2D", "int8", (1, 32, 32, 16), (32, 3, 3, 16)), runtime="qnn"
    )
    ((_, error),) = result.default_kernels
    assert result.ok and error.max_error == 1
    assert "LiteRT's default kernels differ from its own reference" in str(result)


def test_a_float_is_held_against_the_default_kernel_whose_window_is_whole():
    m = ModelBuilder()
    options = {"radius": 1, "bias": 1.0, "alpha": 1.0}
    y = m.op("LOCAL_RESPONSE_NORMALIZATION", [m.input((1, 4, 4, 8))], m.tensor(), **options)
    assert qc.verify(m.build(y), runtime="qnn").outputs[0].status == "close"
    assert qc.verify(m.build(y), skip_nodes=[0]).outputs[0].status == "exact"


def test_fallbacks_state_and_signatures():
    assert qc.verify(sandwich()).outputs[0].status == "exact"
    assert qc.verify(accumulator(), signature="add").outputs[0].status in ("exact", "close")
    m = ModelBuilder()
    for graph, key in ((m, "first"), (m.subgraph(), "second")):
        x = graph.input((1, 8), **QUANTIZED)
        graph.set_outputs(y := dense(graph, x, 4, name=key))
        graph.signature(key, {"x": x}, {"y": y})
    (layer,) = qc.verify(m.build(), {"x": np.ones((1, 8), "i1")}, signature="second").layers
    assert (layer.name, layer.status) == ("second", "exact")


def test_resized_inputs():
    result = qc.verify(scaled(0.5), input_shapes={0: (3, 8)})
    assert result.ok and result.outputs[0].shape == (3, 8)


@pytest.mark.parametrize("keywords", [{"seed": -1}, {"min_snr_db": "high"}])
def test_a_bad_keyword_is_named(keywords):
    with pytest.raises(qc.OptionError, match=next(iter(keywords))):
        qc.verify(EXAMPLE, **keywords)


def test_the_command_reads_inputs_and_lists_every_tensor(capsys):
    assert main(["verify", str(EXAMPLE), str(EXAMPLE.parent / "inputs" / "ring.npy"), "--all"]) == 0
    text = capsys.readouterr().out
    assert "ring.npy" in text and text.count(" exact") > 5


def test_the_command_fails_on_a_mismatch(tmp_path, capsys, planted):
    (path := tmp_path / "model.tflite").write_bytes(between_dense_layers("ABS"))
    assert main(["verify", str(path), "--op-package", planted, "--json", "--seed", "4"]) == 3
    found = json.loads(capsys.readouterr().out)
    assert (found["ok"], found["seed"], found["first_difference"]["name"]) == (False, 4, "middle")
