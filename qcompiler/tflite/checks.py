"""What a model must satisfy before the compiler, or LiteRT, sees it."""

import math
from collections.abc import Collection, Iterator, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import TypeVar

from qcompiler.errors import ModelError
from qcompiler.kinds import MODEL, kind_of
from qcompiler.limits import MAX_RANK, MAX_TENSOR_BYTES
from qcompiler.tflite.records import DTYPES, Model, Node, Quantization, Shape, Subgraph

_Item = TypeVar("_Item")
_INT32_RANGE = (-(2**31), 2**31 - 1)
_ZERO_POINT_RANGES = {"INT8": (-128, 127), "UINT8": (0, 255), "INT16": (-32768, 32767)}
_POSITIVE_OPTIONS = ("stride_", "dilation_", "filter_", "block_size", "num_splits")
# The custom ops that vendors' compilers leave in place of the nodes that they took.
_COMPILED_FOR = {
    "DISPATCH_OP": "an NPU, by LiteRT",
    "edgetpu-custom-op": "an Edge TPU",
    "ethos-u": "an Ethos-U NPU",
    "NeutronGraph": "a Neutron NPU",
    "vsi-npu": "a VeriSilicon NPU",
}


def within(place: object, error: ModelError) -> ModelError:
    return ModelError(f"{place}: {error}")


def pick(items: Sequence[_Item], index: int, what: str) -> _Item:
    if not 0 <= index < len(items):
        raise ModelError(f"it refers to {what} {index}, but there are {len(items)}")
    return items[index]


def check_identifier(data: memoryview) -> None:
    kind = kind_of(data)
    if kind is None:
        raise ModelError(f"not a TFLite model: it starts with {bytes(data[:8])!r}")
    if kind != MODEL:
        raise ModelError(f"not a TFLite model, but {kind.name}: {kind.to_model}".rstrip(": "))


def check_not_compiled(custom_op: str) -> None:
    if custom_op in _COMPILED_FOR:
        raise ModelError(
            f"the model is already compiled for {_COMPILED_FOR[custom_op]}, and this node holds "
            "that compiler's program: give the .tflite file that it was compiled from"
        )


def check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ModelError(f"it has {count} {what}, and the limit is {limit}")


def check_shape(shape: Shape, type_name: str) -> None:
    check_limit(len(shape), MAX_RANK, "dimensions")
    if shape and min(shape) < 0:
        raise ModelError(f"its shape {list(shape)} has a negative dimension")
    item_bytes = DTYPES[type_name].itemsize if type_name in DTYPES else 1
    if math.prod(filter(None, shape)) * item_bytes > MAX_TENSOR_BYTES:
        raise ModelError(
            f"its shape {list(shape)} of {type_name} passes the limit of {MAX_TENSOR_BYTES} bytes"
        )


def checked_quantization(
    scales: tuple[float, ...], zero_points: tuple[int, ...], axis: int, type_name: str, shape: Shape
) -> Quantization | None:
    """Return a tensor's quantization, or None where the parameters mean that it has none."""
    if scales in ((), (0.0,)) or "INT" not in type_name:
        return None
    if len(zero_points) != len(scales):
        raise ModelError(f"it has {len(scales)} scales but {len(zero_points)} zero points")
    if min(scales) < 0:
        raise ModelError(f"it has a scale of {min(scales)}, and scales must not be negative")
    lowest, highest = _ZERO_POINT_RANGES.get(type_name, _INT32_RANGE)
    for zero_point in set(zero_points):
        if not lowest <= zero_point <= highest:
            raise ModelError(f"its zero point {zero_point} is outside {lowest} to {highest}")
    # Old converters gave a bias the axis of its weights.
    if len(scales) == 1 or len(shape) == 1:
        axis = 0
    if len(scales) > 1 and not (0 <= axis < len(shape) and shape[axis] == len(scales)):
        raise ModelError(f"it has {len(scales)} scales for axis {axis} of the shape {list(shape)}")
    return Quantization(scales, zero_points, axis)


def check_options(options: dict[str, object]) -> None:
    for name, value in options.items():
        if isinstance(value, int):
            if value < 1 and name.startswith(_POSITIVE_OPTIONS):
                raise ModelError(f"{name} is {value}, and must be at least 1")
        elif name in ("new_shape", "squeeze_dims") and isinstance(value, tuple):
            check_limit(len(value), MAX_RANK, f"entries in {name}")
        elif isinstance(value, float) and math.isnan(value):
            raise ModelError(f"{name} is not a number")


def check_dataflow(subgraph: Subgraph, constants: Collection[int]) -> None:
    """Check that each tensor has one source, which comes before its uses."""
    sources: dict[int, Node | str] = dict.fromkeys(constants, "a constant")
    sources.update((tensor.index, "an input") for tensor in subgraph.inputs)
    for node in subgraph.nodes:
        for tensor in node.inputs:
            if tensor is not None and tensor.index not in sources and not tensor.is_variable:
                writer = next((other for other in subgraph.nodes if tensor in other.outputs), None)
                if writer is None:
                    raise ModelError(f"{node} reads {tensor}, which has no data and no producer")
                raise ModelError(
                    f"{node} reads {tensor} before {writer} writes it: "
                    "the graph has a cycle or is out of order"
                )
        for tensor in node.outputs:
            if tensor.index in sources:
                source = sources[tensor.index]
                role = source if isinstance(source, str) else f"a result of {source}"
                raise ModelError(f"{node} writes {tensor}, which is already {role}")
            sources[tensor.index] = node
    for tensor in subgraph.outputs:
        if tensor.index not in sources and not tensor.is_variable:
            raise ModelError(f"the output {tensor} has no data and no producer")


def check_calls(model: Model) -> None:
    """Check that nodes call only subgraphs that exist, and that none calls itself."""
    calls = {subgraph.index: set(_callees(subgraph, model)) for subgraph in model.subgraphs}
    try:
        TopologicalSorter(calls).prepare()
    except CycleError as error:
        raise ModelError(f"subgraph {error.args[1][0]} calls itself") from None


def _callees(subgraph: Subgraph, model: Model) -> Iterator[int]:
    for node in subgraph.nodes:
        for callee in node.called_subgraphs:
            if not 0 <= callee < len(model.subgraphs):
                raise ModelError(
                    f"subgraph {subgraph.index}: {node} calls subgraph {callee}, "
                    f"but there are {len(model.subgraphs)}"
                )
            yield callee
