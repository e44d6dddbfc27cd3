"""The small models of `shared/faults`, and the floats of the real ones."""

import numpy as np
import pytest

import qcompiler as qc
from qcompiler.litert.inputs import seeded_inputs
from qcompiler.litert.oracle import run_oracle
from tests.support.shared import (
    EXPORT_NAMES,
    FAULT_NAMES,
    MODEL_NAMES,
    export_path,
    fault_inputs,
    fault_path,
    input_shapes,
    model_path,
)

WRONG_IN_FP16 = {
    "15": ("rounded integers", "cast_1"),
    "25": ("rounded integers", "cast_0"),
    "43": ("rounded integers", "cast_2"),
    "44": ("overflow", "pow_0"),
}
UNREADABLE = "29"
RIGHT = [name for name in FAULT_NAMES if name[:2] not in (*WRONG_IN_FP16, UNREADABLE)]


def verify(name, **options):
    inputs = fault_inputs(name) or None
    return qc.verify(fault_path(name), inputs, input_shapes=input_shapes(name), **options)


@pytest.mark.parametrize("name", RIGHT)
def test_it_is_right_with_all_that_the_npu_can_take(name):
    result = verify(name, runtime="qnn")
    assert result.ok and result.first_overflow is None, str(result)
    assert all(layer.accumulated for layer in result.outputs)


@pytest.mark.parametrize("name", ["08", "09", "14", "17", "33", "40", "45"])
def test_it_is_right_on_the_cpu(name):
    assert verify(name, skip_nodes=range(3)).ok


@pytest.mark.parametrize("name", WRONG_IN_FP16)
def test_verify_says_why_it_is_wrong_and_what_mends_it(name):
    result = verify(name, runtime="qnn")
    assert not result.ok
    assert (result.range_loss.kind, result.range_loss.layer.name) == WRONG_IN_FP16[name]
    assert verify(name, runtime="qnn", **result.remedy.options).ok


@pytest.mark.full
@pytest.mark.parametrize(
    "name", [*MODEL_NAMES, *(n for n in EXPORT_NAMES if "w8a" not in n and "w4a" not in n)]
)
@pytest.mark.parametrize("runtime", ["litert", "qnn"])
def test_floats_are_finite_where_literts_are(name, runtime):
    path = model_path(name) if name in MODEL_NAMES else export_path(name)
    context = qc.compile(path, runtime=runtime, input_shapes=input_shapes(name))
    for signature in context.signatures or [None]:
        if not any(spec.dtype.kind == "f" for spec in context.signature_outputs(signature)):
            continue
        usual = seeded_inputs(context.signature_inputs(signature))
        shapes = {position: values.shape for position, values in enumerate(usual)}
        # Silence with no token attended to, the usual range, and raw pixels or samples.
        for gain in (0, 1, 255, 32768):
            inputs = [
                x * x.dtype.type(gain) if x.dtype.kind == "f" or not gain else x for x in usual
            ]
            context.reset()
            outputs = context.run(inputs, signature=signature)
            if not all(np.isfinite(values).all() for values in outputs):
                options = {"kernels": "default", "signature": signature, "input_shapes": shapes}
                expected = run_oracle(path, inputs, **options).outputs
                for actual, wanted in zip(outputs, expected, strict=True):
                    assert np.isfinite(actual[np.isfinite(wanted)]).all(), (signature, gain)
