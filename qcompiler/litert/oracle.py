"""What LiteRT itself computes for a model: the yardstick for qcompiler's results."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qcompiler.errors import InputError, OptionError
from qcompiler.litert import structs
from qcompiler.litert.child import call_in_child
from qcompiler.litert.corrections import Call, Correction, address_of, recorded_corrections, wrapped
from qcompiler.litert.graph import LiveGraph
from qcompiler.litert.inputs import InputShapes, shapes_by_tensor
from qcompiler.litert.interpreter import Kernels, open_interpreter, path_or_bytes, read_tensor
from qcompiler.litert.kernels import UNPACKING_OPS, KernelChoice, Visitor, hide_from_xnnpack
from qcompiler.tflite.reader import ModelSource, read_model
from qcompiler.tflite.records import DTYPES, PACKED_TYPES, Model, Shape, Subgraph

Inputs = Sequence[NDArray[Any]] | Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class OracleResult:
    outputs: list[NDArray[Any]]
    """In the subgraph's order."""
    tensors: dict[int, NDArray[Any]]
    """Every input and computed tensor by index, if they were asked for."""
    corrections: dict[int, Correction] = field(default_factory=dict)
    """The tensors in which `auto` corrected a fault of LiteRT's kernel."""


@dataclass(frozen=True)
class _Job:
    model: str | bytes
    kernels: Kernels
    subgraph: int
    shapes: dict[int, Shape]
    calls: list[dict[int, NDArray[Any]]]
    outputs: list[int]
    tensors: list[int]
    substitutes: Mapping[int, NDArray[Any]]


def run_oracle(
    model: ModelSource,
    inputs: Inputs,
    *,
    kernels: Kernels = "reference",
    all_tensors: bool | Sequence[int] = False,
    input_shapes: InputShapes | None = None,
    signature: str | None = None,
    substitutes: Mapping[int, NDArray[Any]] | None = None,
) -> OracleResult:
    """Run the main subgraph, or a signature's, once. Inputs go in its order, or by name.

    Later nodes read `substitutes` in place of the tensors with those indices. The result still
    has LiteRT's own values for them. `all_tensors` may also list the indices that are wanted.
    """
    return run_oracle_calls(
        model,
        [inputs],
        kernels=kernels,
        all_tensors=all_tensors,
        input_shapes=input_shapes,
        signature=signature,
        substitutes=substitutes,
    )[0]


def run_oracle_calls(
    model: ModelSource,
    calls: Sequence[Inputs],
    *,
    kernels: Kernels = "reference",
    all_tensors: bool | Sequence[int] = False,
    input_shapes: InputShapes | None = None,
    signature: str | None = None,
    substitutes: Mapping[int, NDArray[Any]] | None = None,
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
        _activations(subgraph) if all_tensors is True else [*(all_tensors or ())],
        substitutes or {},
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
    return [t.index for t in tensors if t.type in DTYPES and t.type not in PACKED_TYPES]


# The child runs one job at a time, and a kernel's wrapper outlives it.
_substitutes: dict[int, NDArray[Any]] = {}
_replaced: dict[int, NDArray[Any]] = {}


def _substitute(call: Call) -> int:
    status = call.invoke()
    for index in _substitutes.keys() & structs.ints(call.node.outputs):
        own, given = call.graph.array(index), _substitutes[index]
        _replaced[index] = own.copy()
        np.copyto(own, given, where=~np.ma.getmaskarray(given))
    return status


def _open(job: _Job) -> tuple[Any, int | None]:
    """Return an interpreter, and the address of the job's subgraph if kernels may be corrected."""
    found, wanted = [], {*job.tensors}

    def prepare(graph: LiveGraph) -> None:
        if graph.subgraph_index() != job.subgraph:
            return
        found.append(graph.address)
        for index in graph.node_indices():
            node, kernel = graph.node_and_registration(index)
            if job.substitutes.keys() & structs.ints(node.outputs):
                kernel.invoke = wrapped(_substitute, address_of(kernel.invoke))
                hide_from_xnnpack(kernel)
            elif graph.op_name(index) in UNPACKING_OPS and wanted & {*structs.ints(node.outputs)}:
                hide_from_xnnpack(kernel)  # It would keep the unpacked weights to itself.

    def allocate(interpreter: Any) -> None:
        wrapper = interpreter._interpreter
        for index, shape in job.shapes.items():
            wrapper.ResizeInputTensor(index, np.array(shape, np.int32), False, job.subgraph)
        wrapper.AllocateTensors(job.subgraph)

    delegates: list[Visitor] = [KernelChoice()] if job.kernels == "auto" else []
    delegates += [Visitor(prepare)] if delegates or job.substitutes else []
    opened = open_interpreter(
        job.model, job.kernels, delegates, preserve_tensors=bool(job.tensors), allocate=allocate
    )
    return opened, found[-1] if found else None


def _run(job: _Job) -> list[OracleResult]:
    interpreter, address = _open(job)
    wrapper = interpreter._interpreter  # Only this takes a subgraph's index.
    _substitutes.clear()
    _substitutes.update(job.substitutes)

    def read(index: int) -> NDArray[Any]:
        return _replaced[index] if index in _replaced else read_tensor(wrapper, index, job.subgraph)

    results = []
    for inputs in job.calls:
        for index, array in inputs.items():
            wrapper.SetTensor(index, array, job.subgraph)
        _replaced.clear()
        with recorded_corrections() as record:
            wrapper.Invoke(job.subgraph)
        tensors = {}
        for index in job.tensors:
            with contextlib.suppress(ValueError):  # A loop's unused results are given no memory.
                tensors[index] = read(index)
        corrections = {index: made for (graph, index), made in record.items() if graph == address}
        results.append(OracleResult([*map(read, job.outputs)], tensors, corrections))
    return results
