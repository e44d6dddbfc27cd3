"""LiteRT's answers for tests. Those for a model file are kept on disk, as big models are slow."""

import pickle
from importlib.metadata import version
from pathlib import Path

import numpy as np
import xxhash

from qcompiler.files import write_atomically
from qcompiler.litert.inputs import seeded_inputs
from qcompiler.litert.oracle import run_oracle_calls
from qcompiler.tflite.reader import map_model, read_model
from tests.support.shared import CACHE


def random_inputs(model, seed=0):
    """Return seeded inputs for the main subgraph of a model, given as a path or as bytes."""
    return seeded_inputs(read_model(model).subgraphs[0], seed)


def reference_outputs(model, inputs, **options):
    """Return the list of outputs. The options are those of `run_oracle`."""
    return reference_calls(model, [inputs], **options)[0].outputs


def reference_tensors(model, inputs, **options):
    """Return every input and computed tensor, by index."""
    return reference_calls(model, [inputs], all_tensors=True, **options)[0].tensors


def reference_calls(model, calls, **options):
    """Return an `OracleResult` for each of several successive calls on one interpreter."""
    if not isinstance(model, str | Path):
        return run_oracle_calls(model, calls, **options)
    path = CACHE / "oracle" / f"{_key(model, calls, options)}.pickle"
    if path.exists():
        return pickle.loads(path.read_bytes())
    results = run_oracle_calls(model, calls, **options)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, [pickle.dumps(results)])
    return results


def _key(model, calls, options):
    digest = xxhash.xxh3_128(map_model(model))
    digest.update(repr((version("ai-edge-litert"), len(calls), sorted(options.items()))).encode())
    for inputs in calls:
        for name, value in inputs.items() if isinstance(inputs, dict) else enumerate(inputs):
            array = np.asarray(value)
            digest.update(repr((name, array.dtype, array.shape)).encode() + array.tobytes())
    return digest.hexdigest()
