"""The example's models and pictures, for tests of accuracy."""

import runpy

import numpy as np

from qcompiler.tflite.reader import read_model
from qcompiler.tflite.writer import write_model
from tests.support.shared import ROOT, SHARED

FLOAT, INT8 = (ROOT / "examples" / f"shapes_{kind}.tflite" for kind in ("float", "int8"))
PHOTOS = SHARED / "exports" / "photos"
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def pictures(count):
    draw = runpy.run_path(ROOT / "examples" / "train_shapes.py")["draw"]
    labels = np.arange(count) % 5
    return draw(np.random.default_rng(1), labels), labels


def broken(name=""):
    """Return the int8 model with node 6's filters reversed, and one name for all tensors."""
    model = read_model(INT8)
    weights = model.subgraphs[0].nodes[6].input(1)
    weights.data = weights.values[::-1].copy()
    for tensor in model.subgraphs[0].tensors:
        tensor.name = name
    return write_model(model)
