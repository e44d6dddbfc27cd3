"""A `.tflite` file to plain records, checked on the way."""

import mmap
import os
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from qcompiler import limits
from qcompiler.errors import ModelError
from qcompiler.files import user_path
from qcompiler.tflite import checks, schema
from qcompiler.tflite.constants import Compressed, Sparsity, decode_constant, fill_empty_constants
from qcompiler.tflite.flatbuffer import Flatbuffer, Table
from qcompiler.tflite.options import OPTIONS, name_of, read_options
from qcompiler.tflite.records import (
    DTYPES,
    Model,
    ModelSignature,
    Node,
    Quantization,
    Subgraph,
    Tensor,
)
from qcompiler.tflite.schema import (
    BlockwiseQuantizationSlot,
    BufferSlot,
    DimensionMetadataSlot,
    ModelSlot,
    OperatorCodeSlot,
    OperatorSlot,
    QuantizationParametersSlot,
    SignatureDefSlot,
    SparsityParametersSlot,
    SubGraphSlot,
    TensorMapSlot,
    TensorSlot,
)

ModelSource = str | os.PathLike[str] | bytes | bytearray | memoryview | mmap.mmap
"""The path of a `.tflite` file, or its content."""

_Item = TypeVar("_Item")
_SPARSE_INDEX_TYPES: dict[int, np.dtype[Any]] = {
    1: np.dtype("<i4"),
    2: np.dtype("<u2"),
    3: np.dtype("u1"),
}


def map_model(source: ModelSource) -> memoryview:
    """Return a model's bytes, read-only and not copied."""
    if isinstance(source, bytes | bytearray | memoryview | mmap.mmap):
        return memoryview(source).toreadonly().cast("B")
    if not isinstance(source, str | os.PathLike):
        raise ModelError(f"a model is a path or bytes, not {type(source).__name__}")
    try:
        with user_path(source).open("rb") as file:
            if not file.peek(1):
                raise ModelError(f"{source}: the file is empty")
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise ModelError(f"cannot read the model {source}: {reason}") from error


def read_model(source: ModelSource) -> Model:
    """Read and check a model. Its constants are views of `source`, where they are stored plainly.

    The shapes of results are the stored ones, which may be stale.
    """
    data = map_model(source)
    try:
        return _Reader(data).model()
    except ModelError as error:
        raise _within(source if isinstance(source, str | os.PathLike) else "model", error) from None


def _within(place: object, error: ModelError) -> ModelError:
    return ModelError(f"{place}: {error}")


def _pick(items: Sequence[_Item], index: int, what: str) -> _Item:
    if not 0 <= index < len(items):
        raise ModelError(f"it refers to {what} {index}, but there are {len(items)}")
    return items[index]


class _Reader:
    def __init__(self, data: memoryview) -> None:
        if not data:
            raise ModelError("the file is empty")
        checks.check_identifier(data)
        checks.check_limit(len(data), limits.MAX_FILE_BYTES, "bytes")
        self._file = Flatbuffer(data)
        self._root = self._file.root()
        if (version := self._root.number(ModelSlot.VERSION, "I")) != schema.VERSION:
            raise ModelError(f"its schema version is {version}, not {schema.VERSION}")
        self._buffers = self._root.tables(ModelSlot.BUFFERS)
        self._ops = [_op_name(code) for code in self._root.tables(ModelSlot.OPERATOR_CODES)]
        self._expanded_bytes = 0

    def model(self) -> Model:
        model = Model([])
        for index, table in enumerate(self._subgraph_tables()):
            try:
                model.subgraphs.append(self._subgraph(index, table))
            except ModelError as error:
                raise _within(f"subgraph {index}", error) from None
        checks.check_calls(model)
        for index, table in enumerate(self._root.tables(ModelSlot.SIGNATURE_DEFS)):
            try:
                model.signatures.append(_signature(table, model))
            except ModelError as error:
                raise _within(f"signature {index}", error) from None
        return model

    def _subgraph_tables(self) -> list[Table]:
        tables = self._root.tables(ModelSlot.SUBGRAPHS)
        if not tables:
            raise ModelError("it has no subgraph")
        checks.check_limit(len(tables), limits.MAX_SUBGRAPHS, "subgraphs")
        for slot, limit, what in (
            (SubGraphSlot.OPERATORS, limits.MAX_NODES, "nodes"),
            (SubGraphSlot.TENSORS, limits.MAX_TENSORS, "tensors"),
        ):
            checks.check_limit(sum(table.length(slot) for table in tables), limit, what)
        return tables

    def _subgraph(self, index: int, table: Table) -> Subgraph:
        constants: set[int] = set()
        stored = table.tables(SubGraphSlot.TENSORS)
        tensors = [self._tensor(position, stored, constants) for position in range(len(stored))]
        nodes = [
            self._node(position, node, tensors)
            for position, node in enumerate(table.tables(SubGraphSlot.OPERATORS))
        ]
        inputs = _tensors_at(table, SubGraphSlot.INPUTS, tensors)
        outputs = _tensors_at(table, SubGraphSlot.OUTPUTS, tensors)
        subgraph = Subgraph(index, table.text(SubGraphSlot.NAME), tensors, nodes, inputs, outputs)
        constants.update(fill_empty_constants(subgraph))
        checks.check_dataflow(subgraph, constants)
        return subgraph

    def _tensor(self, index: int, tables: list[Table], constants: set[int]) -> Tensor:
        table, tensor = tables[index], Tensor(index, "", "", ())
        try:
            tensor.name = table.text(TensorSlot.NAME)
            tensor.type = name_of(table.number(TensorSlot.TYPE, "b"), schema.TENSOR_TYPES, "type")
            tensor.shape = table.numbers(TensorSlot.SHAPE, "i")
            checks.check_shape(tensor.shape, tensor.type)
            signature = table.numbers(TensorSlot.SHAPE_SIGNATURE, "i")
            if -1 in signature and len(signature) == len(tensor.shape):
                tensor.shape_signature = signature
            tensor.is_variable = table.number(TensorSlot.IS_VARIABLE, "?", False)
            if quantization := table.table(TensorSlot.QUANTIZATION):
                tensor.quantization = _quantization(quantization, tensor, tables)
            stored = self._stored_bytes(table)
            sparsity = table.table(TensorSlot.SPARSITY)
            if stored or sparsity:
                constants.add(index)
                if tensor.type in DTYPES:
                    tensor.data = self._constant(tensor, stored, sparsity)
        except ModelError as error:
            raise _within(tensor, error) from None
        return tensor

    def _stored_bytes(self, tensor: Table) -> memoryview:
        if tensor.number(TensorSlot.EXTERNAL_BUFFER, "I"):
            raise ModelError("its data is in another file; convert with the weights in the model")
        index = tensor.number(TensorSlot.BUFFER, "I")
        if index == 0:
            return memoryview(b"")
        buffer = _pick(self._buffers, index, "buffer")
        if (offset := buffer.number(BufferSlot.OFFSET, "Q")) > 1:
            return self._file.span(offset, buffer.number(BufferSlot.SIZE, "Q"))
        return buffer.view(BufferSlot.DATA)

    def _constant(self, tensor: Tensor, stored: memoryview, table: Table | None) -> NDArray[Any]:
        if tensor.is_variable:
            raise ModelError("it is both a variable and a constant")
        if table or tensor.type == "INT4":
            self._expanded_bytes += int(np.prod(tensor.shape)) * DTYPES[tensor.type].itemsize
            checks.check_limit(
                self._expanded_bytes, limits.MAX_EXPANDED_BYTES, "bytes of expanded constants"
            )
        sparsity = _sparsity(table) if table else None
        return decode_constant(stored, tensor.type, tensor.shape, sparsity)

    def _node(self, index: int, table: Table, tensors: list[Tensor]) -> Node:
        node = Node(index, "unknown op", (), ())
        try:
            code = table.number(OperatorSlot.OPCODE_INDEX, "I")
            node.op, node.is_custom = _pick(self._ops, code, "operator code")
            node.inputs = tuple(
                None if at == -1 else _pick(tensors, at, "tensor")
                for at in table.numbers(OperatorSlot.INPUTS, "i")
            )
            node.outputs = tuple(_tensors_at(table, OperatorSlot.OUTPUTS, tensors))
            _tensors_at(table, OperatorSlot.INTERMEDIATES, tensors)
            if node.is_custom:
                checks.check_not_compiled(node.op)
                node.custom_options = self._custom_options(table)
            elif node.op in OPTIONS:
                node.options = _options(node.op, table)
        except ModelError as error:
            raise _within(node, error) from None
        return node

    def _custom_options(self, node: Table) -> bytes:
        view = node.view(OperatorSlot.CUSTOM_OPTIONS)
        offset = node.number(OperatorSlot.LARGE_CUSTOM_OPTIONS_OFFSET, "Q")
        if not view and offset > 1:
            view = self._file.span(offset, node.number(OperatorSlot.LARGE_CUSTOM_OPTIONS_SIZE, "Q"))
        self._file.charge(len(view))
        return bytes(view)


def _op_name(code: Table) -> tuple[str, bool]:
    """Return an operator's name, and whether it is a custom one."""
    number = max(
        code.number(OperatorCodeSlot.DEPRECATED_BUILTIN_CODE, "b"),
        code.number(OperatorCodeSlot.BUILTIN_CODE, "i"),
    )
    name = name_of(number, schema.OPERATORS, "an operator code")
    return (code.text(OperatorCodeSlot.CUSTOM_CODE), True) if name == "CUSTOM" else (name, False)


def _tensors_at(table: Table, slot: int, tensors: list[Tensor]) -> list[Tensor]:
    return [_pick(tensors, index, "tensor") for index in table.numbers(slot, "i")]


def _options(op: str, node: Table) -> dict[str, Any]:
    declared = OPTIONS[op]
    member_slot, table_slot = (
        (OperatorSlot.BUILTIN_OPTIONS_2_TYPE, OperatorSlot.BUILTIN_OPTIONS_2)
        if declared.second_union
        else (OperatorSlot.BUILTIN_OPTIONS_TYPE, OperatorSlot.BUILTIN_OPTIONS)
    )
    # LiteRT takes a table of the wrong kind as no table.
    is_present = node.number(member_slot, "B") == declared.member
    options = read_options(declared, node.table(table_slot) if is_present else None)
    checks.check_options(options)
    return options


def _quantization(table: Table, tensor: Tensor, tensors: list[Table]) -> Quantization | None:
    """Scales that are kept in other tensors override these, and only LiteRT can use them."""
    kind = table.number(QuantizationParametersSlot.DETAILS_TYPE, "B")
    if kind == schema.BLOCKWISE:
        _check_blocks(table.table(QuantizationParametersSlot.DETAILS), tensors)
    if kind in (schema.BLOCKWISE, schema.MULTI_AXIS):
        return None
    return checks.checked_quantization(
        table.numbers(QuantizationParametersSlot.SCALE, "f"),
        table.numbers(QuantizationParametersSlot.ZERO_POINT, "q"),
        table.number(QuantizationParametersSlot.QUANTIZED_DIMENSION, "i"),
        tensor.type,
        tensor.shape,
    )


def _check_blocks(details: Table | None, tensors: list[Table]) -> None:
    """LiteRT checks the details of multi-axis quantization, but uses these as they come."""
    slot = BlockwiseQuantizationSlot
    if details is None or details.number(slot.BLOCK_SIZE, "i") < 1:
        raise ModelError("it is quantized in blocks, which must have a size of at least 1")
    _pick(tensors, details.number(slot.SCALES, "i"), "the scales in tensor")
    if (zero_points := details.number(slot.ZERO_POINTS, "i")) != -1:
        _pick(tensors, zero_points, "the zero points in tensor")


def _sparsity(table: Table) -> Sparsity:
    slot = SparsityParametersSlot
    checks.check_limit(table.length(slot.DIM_METADATA), 2 * limits.MAX_RANK, "sparse levels")
    return Sparsity(
        table.numbers(slot.TRAVERSAL_ORDER, "i"),
        table.numbers(slot.BLOCK_MAP, "i"),
        [_sparse_level(level) for level in table.tables(slot.DIM_METADATA)],
    )


def _sparse_level(table: Table) -> int | Compressed:
    slot = DimensionMetadataSlot
    if table.number(slot.FORMAT, "b") == 0:
        return int(table.number(slot.DENSE_SIZE, "i"))
    return Compressed(
        _sparse_indices(table, slot.ARRAY_SEGMENTS_TYPE, slot.ARRAY_SEGMENTS),
        _sparse_indices(table, slot.ARRAY_INDICES_TYPE, slot.ARRAY_INDICES),
    )


def _sparse_indices(level: Table, type_slot: int, slot: int) -> NDArray[Any]:
    dtype, vector = _SPARSE_INDEX_TYPES.get(level.number(type_slot, "B")), level.table(slot)
    if dtype is None or vector is None:
        raise ModelError("a sparse level lacks its segments or indices")
    return np.frombuffer(vector.view(0, dtype.itemsize), dtype)


def _signature(table: Table, model: Model) -> ModelSignature:
    index = table.number(SignatureDefSlot.SUBGRAPH_INDEX, "I")
    tensors = _pick(model.subgraphs, index, "subgraph").tensors

    def names(slot: int) -> dict[str, int]:
        return {
            entry.text(TensorMapSlot.NAME): _pick(
                tensors, entry.number(TensorMapSlot.TENSOR_INDEX, "I"), "tensor"
            ).index
            for entry in table.tables(slot)
        }

    key = table.text(SignatureDefSlot.SIGNATURE_KEY)
    return ModelSignature(
        key, index, names(SignatureDefSlot.INPUTS), names(SignatureDefSlot.OUTPUTS)
    )
