import numpy as np

from tests.support.compare import assert_matches_litert
from tests.support.models import ModelBuilder
from tests.support.movement import noise


def test_a_basic_cell_gives_all_its_results_whatever_shapes_are_stored():
    m = ModelBuilder()
    x, previous, state = m.input((2, 3)), m.input((2, 4)), m.input((2, 4))
    weights, bias = m.constant(noise((16, 7), "float32")), m.constant(np.ones(16, np.float32))
    results = [m.tensor(()) for _ in range(4)]
    options = {"kernel_type": "BASIC", "fused_activation_function": "TANH"}
    m.op("LSTM", [x, previous, weights, bias, state], results, **options)
    assert_matches_litert(m.build(results), runtime="qnn")
