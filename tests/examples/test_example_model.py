"""The committed example is what its script promises."""

import numpy as np
import pytest

from tests.support.oracle import reference_outputs
from tests.support.shared import ROOT

CLASSES = ["circle", "square", "triangle", "cross", "ring"]


@pytest.mark.parametrize("name", CLASSES)
def test_litert_names_each_picture(name):
    picture = np.load(ROOT / "examples" / "inputs" / f"{name}.npy")
    (probabilities,) = reference_outputs(ROOT / "examples" / "shapes_int8.tflite", [picture])
    assert CLASSES[probabilities.argmax()] == name
    assert probabilities.max() > 100
