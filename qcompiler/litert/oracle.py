"""What LiteRT itself computes for a model: the yardstick for qcompiler's results."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qcompiler.errors import InputError, OptionError
from qcompiler.litert.child import call_in_child
from qcompiler.litert.inputs import InputShapes, shapes_by_tensor
from qcompiler.litert.interpreter import Kernels, open_interpreter, path_or_bytes, read_tensor
from qcompiler.tflite.reader import ModelSource, read_model
from qcompiler.tflite.records import DTYPES, Model, Shape, Subgraph

Inputs = Sequence[NDArray[Any]] | Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class OracleResult:
    outputs: list[NDArray[Any]]
    """In the subgraph's order."""
    tensors: dict[int, NDArray[Any]]
    """Every input and computed tensor by index, if they were asked for."""


@dataclass(frozen=True)
class _Job:
    model: str | bytes
    kernels: Kernels
    subgraph: int
    shapes: dict[int, Shape]
    calls: list[dict[int, NDArray[Any]]]
    outputs: list[int]
    tensors: list[int]


def run_oracle(
    model: ModelSource,
    inputs: Inputs,
    *,
    kernels: Kernels = "reference",
    all_tensors: bool = False,
    input_shapes: InputShapes | None = None,
    signature: str | None = None,
) -> OracleResult:
    """Run the main subgraph, or a signature's, once. Inputs go in its order, or by name."""
    return run_oracle_calls(
        model,
        [inputs],
        kernels=kernels,
        all_tensors=all_tensors,
        input_shapes=input_shapes,
        signature=signature,
    )[0]


def run_oracle_calls(
    model: ModelSource,
    calls: Sequence[Inputs],
    *,
    kernels: Kernels = "reference",
    all_tensors: bool = False,
    input_shapes: InputShapes | None = None,
    signature: str | None = None,
) -> list[OracleResult]:
    """Run each set of inputs in turn on one interpreter, so that a model's state carries over."""
    subgraph, aliases = _entry_point(read_model(model), signature)
    job = _Job(
        path_or_bytes(model),
        kernels,
        subgraph.index,
        shapes_by_tensor(subgraph, input_shapes, aliases),
        [_inputs_by_tensor(subgraph, inputs, aliases) for inputs in calls],
        [tensor.index for tensor in subgraph.outputs],
        _activations(subgraph) if all_tensors else [],
    )
    return call_in_child(_run, job)


def _entry_point(model: Model, key: str | None) -> tuple[Subgraph, Mapping[str, int]]:
    for signature in model.signatures:
        if signature.key == key or (key is None and signature.subgraph == 0):
            return model.subgraphs[signature.subgraph], signature.inputs
    if key is not None:
        keys = [signature.key for signature in model.signatures]
        raise OptionError(f"the model has no signature {key!r}; it has {keys}")
    return model.subgraphs[0], {}


def _inputs_by_tensor(
    subgraph: Subgraph, inputs: Inputs, aliases: Mapping[str, int]
) -> dict[int, NDArray[Any]]:
    if len(inputs) != len(subgraph.inputs):
        raise InputError(f"the model takes {len(subgraph.inputs)} inputs, not {len(inputs)}")
    if not isinstance(inputs, Mapping):
        pairs = zip(subgraph.inputs, inputs, strict=True)
        return {tensor.index: np.asarray(array) for tensor, array in pairs}
    indices = {**{tensor.name: tensor.index for tensor in subgraph.inputs}, **aliases}
    if unknown := sorted(inputs.keys() - indices.keys()):
        raise InputError(f"the model has no input {unknown[0]!r}; it has {list(indices)}")
    return {indices[name]: np.asarray(array) for name, array in inputs.items()}


def _activations(subgraph: Subgraph) -> list[int]:
    tensors = [*subgraph.inputs, *(tensor for node in subgraph.nodes for tensor in node.outputs)]
    return [tensor.index for tensor in tensors if tensor.type in DTYPES and tensor.type != "INT4"]


def _run(job: _Job) -> list[OracleResult]:
    interpreter = open_interpreter(job.model, job.kernels, preserve_tensors=bool(job.tensors))
    # Only the wrapper underneath takes a subgraph's index.
    wrapper = interpreter._interpreter
    for index, shape in job.shapes.items():
        wrapper.ResizeInputTensor(index, np.array(shape, np.int32), False, job.subgraph)
    wrapper.AllocateTensors(job.subgraph)

    results = []
    for inputs in job.calls:
        for index, array in inputs.items():
            wrapper.SetTensor(index, array, job.subgraph)
        wrapper.Invoke(job.subgraph)
        tensors = {}
        for index in job.tensors:
            with contextlib.suppress(ValueError):  # A loop's unused results are given no memory.
                tensors[index] = read_tensor(wrapper, index, job.subgraph)
        outputs = [read_tensor(wrapper, index, job.subgraph) for index in job.outputs]
        results.append(OracleResult(outputs, tensors))
    return results
