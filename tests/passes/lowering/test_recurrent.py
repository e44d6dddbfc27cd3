import numpy as np

import qcompiler as qc
from tests.support.compare import assert_same
from tests.support.models import ModelBuilder
from tests.support.movement import noise
from tests.support.oracle import random_inputs, reference_outputs


def test_an_lstm_stays_on_the_cpu_and_its_stored_shapes_are_not_trusted():
    m = ModelBuilder()
    x, previous, state = m.input((2, 3)), m.input((2, 4)), m.input((2, 4))
    weights, bias = m.constant(noise((16, 7), "float32")), m.constant(np.ones(16, np.float32))
    results = [m.tensor(()) for _ in range(4)]
    options = {"table": "LSTMOptions", "kernelType": 1, "fusedActivationFunction": 4}
    m.op("LSTM", [x, previous, weights, bias, state], results, **options)
    model = m.build(m.op("ABS", [results[0]], m.tensor(())))
    context, inputs = qc.compile(model, runtime="qnn"), random_inputs(model)
    assert [fallback.rule for fallback in context.summary.fallbacks] == ["not-implemented"]
    assert context.outputs[0].shape == (2, 4)
    assert_same(context.run(inputs), reference_outputs(model, inputs))
