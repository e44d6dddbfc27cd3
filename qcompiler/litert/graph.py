"""A subgraph inside a running LiteRT interpreter, seen through its `TfLiteContext`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, addressof, byref, c_int, c_void_p, cast
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qcompiler.errors import ExecutionError, ModelError
from qcompiler.litert import structs
from qcompiler.litert.structs import Allocation, ints
from qcompiler.tflite import checks
from qcompiler.tflite.constants import decode_constant, fill_empty_constants
from qcompiler.tflite.options import OPTIONS, Enum, name_of
from qcompiler.tflite.records import (
    DTYPES,
    PACKED_TYPES,
    Compressed,
    Node,
    Quantization,
    Shape,
    Sparsity,
    Subgraph,
    Tensor,
)
from qcompiler.tflite.schema import OPERATORS, RUNTIME_TYPES

_IGNORE = CFUNCTYPE(None)(lambda: None)


@dataclass(frozen=True)
class DelegateParams:
    """A partition as LiteRT describes it in a `TfLiteDelegateParams`."""

    delegate: Any
    """The object that was given the partition; None in a preview."""
    nodes_to_replace: tuple[int, ...]
    input_tensors: tuple[int, ...]
    """What the nodes read from outside, constants too."""
    output_tensors: tuple[int, ...]

    @classmethod
    def from_struct(cls, params: structs.TfLiteDelegateParams, delegate: Any) -> "DelegateParams":
        inputs = tuple(index for index in ints(params.input_tensors) if index >= 0)
        return cls(delegate, ints(params.nodes_to_replace), inputs, ints(params.output_tensors))


class LiveGraph:
    """Valid while its interpreter lives, as are the arrays and constants that it hands out.

    Tensors can be reached at any time. LiteRT tells of nodes and subgraphs only while a delegate is
    being applied, that is, in its `choose_nodes` and `create_kernel`.
    """

    def __init__(self, address: int) -> None:
        self.address = address
        self.context = structs.TfLiteContext.from_address(address)

    def shape(self, index: int) -> Shape:
        return ints(self._tensor(index).dims)

    def is_dynamic(self, index: int) -> bool:
        return bool(self._tensor(index).allocation_type == Allocation.DYNAMIC)

    def is_constant(self, index: int) -> bool:
        return self._tensor(index).allocation_type in (Allocation.CONSTANT, Allocation.FOLDED)

    def array(self, index: int) -> NDArray[Any]:
        """Return a view of a tensor's memory, which may move between one run and the next."""
        tensor = self._tensor(index)
        type_name, shape = RUNTIME_TYPES[tensor.type], ints(tensor.dims)
        if type_name not in DTYPES or type_name in PACKED_TYPES:
            raise ExecutionError(f"tensor {index} is {type_name}, which has no NumPy type")
        size = math.prod(shape) * DTYPES[type_name].itemsize
        writable = tensor.allocation_type != Allocation.CONSTANT
        view = structs.memory(tensor.data, min(size, tensor.bytes), writable=writable)
        if len(view) != size:
            raise ExecutionError(f"tensor {index} has no memory yet")
        return np.frombuffer(view, DTYPES[type_name]).reshape(shape)

    def resize(self, index: int, shape: Sequence[int]) -> None:
        """Give an output its shape. This belongs in a kernel's `prepare`."""
        tensor = byref(self._tensor(index))
        self.call("ResizeTensor", tensor, structs.owned_int_array(shape))

    def preview(self, nodes: Sequence[int]) -> list[DelegateParams]:
        """Return the partitions that LiteRT would make of these nodes, in execution order."""
        found, count = POINTER(structs.TfLiteDelegateParams)(), c_int()
        chosen = structs.int_array(nodes)
        self.call("PreviewDelegatePartitioning", chosen, byref(found), byref(count))
        return [DelegateParams.from_struct(found[at], None) for at in range(count.value)]

    def subgraph_index(self) -> int:
        index, other = -1, c_void_p()
        while other.value != self.address:
            index += 1
            self.call("AcquireSubgraphContext", index, byref(other))
            self.call("ReleaseSubgraphContext", index)
        return index

    @contextmanager
    def subgraphs(self) -> Iterator[list["LiveGraph"]]:
        """Open all the subgraphs of the interpreter, so that their nodes can be read."""
        graphs: list[LiveGraph] = []
        other, context = c_void_p(), self.context
        try:
            with self.muted():  # Only a failure tells how many there are.
                while not context.AcquireSubgraphContext(self.address, len(graphs), byref(other)):
                    graphs.append(LiveGraph(other.value or 0))
            yield graphs
        finally:
            for index in range(len(graphs)):
                self.call("ReleaseSubgraphContext", index)

    def result_shapes(self, node: int, inputs: Mapping[int, Shape]) -> list[Shape | None]:
        """Ask a node's own kernel, given its computed inputs' shapes. None is a dynamic shape.

        LiteRT prepares nodes in this way for some delegates, so kernels expect to be asked twice.
        """
        live, registration = self.node_and_registration(node)
        results = [index for index in ints(live.outputs) if index >= 0]
        before = {i: (self.shape(i), self._tensor(i).allocation_type) for i in (*inputs, *results)}
        with self.muted():
            for index, shape in inputs.items():
                if shape != self.shape(index):
                    self.resize(index, shape)
            failed = registration.prepare and registration.prepare(self.address, addressof(live))
        shapes = [None if failed or self.is_dynamic(i) else self.shape(i) for i in results]
        for index, (shape, allocation) in before.items():
            tensor = self._tensor(index)
            if not tensor.data:
                tensor.allocation_type = allocation
                if shape != self.shape(index):
                    self.resize(index, shape)
        return shapes

    def node_indices(self) -> tuple[int, ...]:
        """Return the nodes in execution order."""
        plan = c_void_p()
        self.call("GetExecutionPlan", byref(plan))
        return ints(plan.value)

    def has_kernel(self, node: int) -> bool:
        """Say whether LiteRT can run a node itself: it cannot an unknown custom op."""
        registration = self.node_and_registration(node)[1]
        return OPERATORS[registration.builtin_code] != "CUSTOM" or bool(registration.prepare)

    def op_name(self, node: int) -> str:
        """Return a builtin op's name in the schema, or a custom op's own."""
        registration = self.node_and_registration(node)[1]
        op = name_of(registration.builtin_code, OPERATORS, f"the operator code of node {node}")
        return (registration.custom_name or b"").decode(errors="replace") if op == "CUSTOM" else op

    def read(self) -> Subgraph:
        """Return the records that the file's reader gives, as far as a context tells them.

        The subgraph has no name. Its inputs and outputs are those that nodes read and write, by
        rising index. Kernels' scratch tensors follow the file's, and shapes may be stale.
        """
        tensors = [self._read_tensor(index) for index in range(self.context.tensors_size)]
        nodes = [self._read_node(index, tensors) for index in self.node_indices()]
        subgraph = Subgraph(self.subgraph_index(), "", tensors, nodes, [], [])
        for whole in self.preview([node.index for node in nodes]):
            subgraph.inputs += [tensors[at] for at in whole.input_tensors if self._is_fed(at)]
            subgraph.outputs += [tensors[at] for at in whole.output_tensors]
        fill_empty_constants(subgraph)
        return subgraph

    def call(self, method: str, *arguments: Any) -> None:
        if getattr(self.context, method)(self.address, *arguments) != structs.OK:
            raise ExecutionError(f"LiteRT's {method} failed")

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Keep LiteRT's complaints out of the message of some later failure."""
        report = c_void_p.from_address(self.address + structs.TfLiteContext.ReportError.offset)
        original, report.value = report.value, cast(_IGNORE, c_void_p).value
        try:
            yield
        finally:
            report.value = original

    def _tensor(self, index: int) -> structs.TfLiteTensor:
        if not 0 <= index < self.context.tensors_size:
            raise ExecutionError(f"the subgraph has no tensor {index}")
        tensor: structs.TfLiteTensor = self.context.tensors[index]
        return tensor

    def _is_fed(self, index: int) -> bool:
        tensor = self._tensor(index)
        is_constant = tensor.allocation_type == Allocation.CONSTANT or 0 in ints(tensor.dims)
        return not is_constant and not tensor.is_variable

    def _read_tensor(self, index: int) -> Tensor:
        live = self._tensor(index)
        name = (live.name or b"").decode(errors="replace")
        tensor = Tensor(index, name, RUNTIME_TYPES[live.type], ints(live.dims))
        tensor.is_variable = live.is_variable
        tensor.is_dynamic = live.allocation_type == Allocation.DYNAMIC
        signature = ints(live.dims_signature)
        if -1 in signature and len(signature) == len(tensor.shape):
            tensor.shape_signature = signature
        try:
            tensor.quantization = _quantization(live.quantization, tensor)
            if live.allocation_type == Allocation.CONSTANT and tensor.type in DTYPES:
                checks.check_shape(tensor.shape, tensor.type)
                sparsity = _sparsity(live.sparsity.contents) if live.sparsity else None
                stored = structs.memory(live.data, live.bytes)
                tensor.data = decode_constant(stored, tensor.type, tensor.shape, sparsity)
        except ModelError as error:
            raise ModelError(f"{tensor}: {error}") from None
        return tensor

    def node_and_registration(
        self, index: int
    ) -> tuple[structs.TfLiteNode, structs.TfLiteRegistration]:
        node, registration = POINTER(structs.TfLiteNode)(), POINTER(structs.TfLiteRegistration)()
        self.call("GetNodeAndRegistration", index, byref(node), byref(registration))
        return node.contents, registration.contents

    def _read_node(self, index: int, tensors: list[Tensor]) -> Node:
        live, registration = self.node_and_registration(index)
        node = Node(
            index,
            name_of(registration.builtin_code, OPERATORS, f"the operator code of node {index}"),
            tuple(None if at < 0 else tensors[at] for at in ints(live.inputs)),
            tuple(tensors[at] for at in ints(live.outputs) if at >= 0),
            intermediates=tuple(tensors[at] for at in ints(live.intermediates) if at >= 0),
        )
        if node.op == "CUSTOM":
            node.op = (registration.custom_name or b"").decode(errors="replace")
            node.is_custom = True
            size = live.custom_initial_data_size
            node.custom_options = bytes(structs.memory(live.custom_initial_data, size))
        elif node.op in OPTIONS:
            try:
                node.options = _options(node.op, live.builtin_data)
            except ModelError as error:
                raise ModelError(f"{node}: {error}") from None
        return node


def _options(op: str, address: int | None) -> dict[str, Any]:
    struct = structs.params_struct(op)
    params = struct.from_address(address) if address else struct()
    options = {}
    for name, _, kind, _ in OPTIONS[op].fields:
        value = getattr(params, name)
        if isinstance(kind, Enum):
            value = name_of(value, kind.in_runtime, name)
        elif kind is tuple:
            value = tuple(value.items[: value.count])
        elif kind is bytes:
            value = bytes(structs.memory(value.address, value.size))
        elif kind is str:
            value = (value or b"").decode(errors="replace")
        options[name] = value
    checks.check_options(options)
    return options


def _quantization(live: structs.TfLiteQuantization, tensor: Tensor) -> Quantization | None:
    if live.type != structs.AFFINE_QUANTIZATION:
        return None
    affine = live.params.contents
    scales, zero_points = structs.floats(affine.scale), ints(affine.zero_point)
    if len(zero_points) == 1:  # An interpreter may be asked to store equal zero points once.
        zero_points *= len(scales)
    return checks.checked_quantization(
        scales, zero_points, affine.quantized_dimension, tensor.type, tensor.shape
    )


def _sparsity(live: structs.TfLiteSparsity) -> Sparsity:
    levels = [
        Compressed(np.array(ints(level.array_segments)), np.array(ints(level.array_indices), int))
        if level.format
        else level.dense_size
        for level in live.dim_metadata[: live.dim_metadata_size]
    ]
    return Sparsity(ints(live.traversal_order), ints(live.block_map), levels)
