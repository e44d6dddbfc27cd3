"""The models in the `shared` folder beside the checkout. Tests that need them skip without it."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"
CACHE = ROOT / ".cache"

_ABSENT = "there is no ../shared folder of models beside the checkout"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason=_ABSENT)


def _names(folder, suffix=".tflite"):
    return sorted(path.name.removesuffix(suffix) for path in (SHARED / folder).glob(f"*{suffix}"))


MODEL_NAMES = _names("models")
CASE_NAMES = _names("cases")
FAULT_NAMES = _names("faults")
EXPORT_NAMES = _names("exports", ".tflite.skeleton")
ZOO_NAMES = _names("zoo", ".tflite.xz")
# The models whose files leave a size open.
_INPUT_SHAPES = {
    "ncnet_superres_x3_int8": {0: (1, 24, 32, 3)},
    "47_free_length_long_window": {0: (1, 1, 1600, 1)},
}


def input_shapes(model):
    """Return the `input_shapes` that a shared model needs, by name or path: None for most."""
    return _INPUT_SHAPES.get(Path(model).name.removesuffix(".tflite"))


def model_path(name):
    """Return the path of a model or a case. A case may go by its number alone, such as "07"."""
    if not SHARED.is_dir():
        pytest.skip(_ABSENT)
    name = name.removesuffix(".tflite")
    for case in CASE_NAMES:
        if name in (case, case[:2]):
            return SHARED / "cases" / f"{case}.tflite"
    assert name in MODEL_NAMES, f"there is no shared model named {name}"
    return SHARED / "models" / f"{name}.tflite"


def fault_path(name):
    """Return the path of a model of `shared/faults`, by its name or its number."""
    if not SHARED.is_dir():
        pytest.skip(_ABSENT)
    (path,) = (SHARED / "faults").glob(f"{name.removesuffix('.tflite')}*.tflite")
    return path


def fault_inputs(name):
    """Return the inputs that show a fault. There are none where any will do."""
    path = fault_path(name)
    return [np.load(file) for file in sorted(path.parent.glob(f"{path.stem}.in*.npy"))]


def export_path(name):
    """Return the path of a PyTorch export, such as "minilm_w8a8", unpacked on first use."""
    return _unpacked("exports", name if "." in name else f"{name}.tflite")


def zoo_path(name):
    """Return the path of a zoo model, such as "resnet50_int8", unpacked on first use."""
    return _unpacked("zoo", f"{name.removesuffix('.tflite')}.tflite")


def _unpacked(folder, file):
    if not SHARED.is_dir():
        pytest.skip(_ABSENT)
    path = CACHE / folder / file
    if not path.exists():
        command = [sys.executable, SHARED / folder / "unpack.py", path.parent, path.stem]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return path
