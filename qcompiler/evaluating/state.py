"""The inputs through which `optimize --allow interface` has a model take its state."""

import re
from collections.abc import Sequence

import numpy as np

from qcompiler.dialects.tfl.importer import symbols_of
from qcompiler.errors import ModelError
from qcompiler.qhpi import Array
from qcompiler.running.kept import zero_of
from qcompiler.running.tensors import TensorSpec
from qcompiler.tflite.records import Model


def first_state(model: Model, subgraph: int, added: Sequence[TensorSpec]) -> list[Array]:
    """Return the values with which `added` inputs start, or none unless they are all state."""
    if not all(re.fullmatch(r"state_\d+", spec.name) for spec in added):
        return []
    metadata, symbol = dict(model.metadata), symbols_of(model.subgraphs)[subgraph]
    arrays = [np.full(spec.shape, zero_of(spec), spec.dtype) for spec in added]
    for spec, array in zip(added, arrays, strict=True):
        if (stored := metadata.get(key := f"{symbol}/{spec.name}")) is not None:
            if stored.size != array.nbytes:
                raise ModelError(f"its metadata {key!r} has {stored.size} bytes, for {spec}")
            array[...] = stored.view(spec.dtype).reshape(spec.shape)
    return arrays
