"""A `.tflite` file to plain records, checked on the way."""

import math
import mmap
import os
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from qcompiler import limits
from qcompiler.errors import ModelError
from qcompiler.files import file_name, split_member
from qcompiler.host import contents
from qcompiler.kinds import LITERTLM, TASK, kind_of
from qcompiler.tflite import checks, schema
from qcompiler.tflite.archive import appended_archive
from qcompiler.tflite.checks import pick, within
from qcompiler.tflite.constants import (
    PackedConstant,
    check_size,
    decode_constant,
    fill_empty_constants,
)
from qcompiler.tflite.flatbuffer import Flatbuffer, Table
from qcompiler.tflite.options import ALL_OPTIONS, name_of, read_options
from qcompiler.tflite.records import (
    DTYPES,
    PACKED_TYPES,
    Blocks,
    Extras,
    Model,
    ModelSignature,
    Node,
    RawOptions,
    Subgraph,
    Tensor,
)
from qcompiler.tflite.schema import (
    BufferSlot,
    MetadataSlot,
    ModelSlot,
    OperatorCodeSlot,
    OperatorSlot,
    QuantizationParametersSlot,
    SignatureDefSlot,
    SubGraphSlot,
    TensorMapSlot,
    TensorSlot,
    VariantSubTypeSlot,
)

if TYPE_CHECKING:
    from qcompiler.tflite.bundle import Member

ModelSource = str | os.PathLike[str] | bytes | bytearray | memoryview | mmap.mmap
"""The path of a `.tflite` file or a bundle, or its content. `BUNDLE#MODEL` picks a model."""

_PAGE_BYTES = 4096


def map_model(source: ModelSource) -> memoryview:
    """Return a model's bytes, read-only and not copied, also from within a bundle."""
    data = _map_file(source)
    path, choice = split_member(source) if isinstance(source, str | os.PathLike) else (None, None)
    if choice is None and kind_of(data) not in (LITERTLM, TASK):
        return data
    from qcompiler.tflite.bundle import model_in

    try:
        return model_in(data, choice, file_name(path) if path else "")
    except ModelError as error:
        raise within(source if path else "model", error) from None


def read_bundle(source: ModelSource) -> "dict[str, Member]":
    """Return the files in a `.litertlm` or `.task` bundle by name: models, tokenizers and so on."""
    from qcompiler.tflite.bundle import members_of

    data = _map_file(source)
    try:
        return members_of(data)
    except ModelError as error:
        raise within(source if isinstance(source, str | os.PathLike) else "bundle", error) from None


def is_bundle(source: ModelSource) -> bool:
    try:
        return kind_of(_map_file(source)) in (LITERTLM, TASK)
    except ModelError:
        return False


def _map_file(source: ModelSource) -> memoryview:
    if isinstance(source, bytes | bytearray | memoryview | mmap.mmap):
        return memoryview(source).toreadonly().cast("B")
    if not isinstance(source, str | os.PathLike):
        raise ModelError(f"a model is a path or bytes, not {type(source).__name__}")
    try:
        with split_member(source)[0].open("rb") as file:
            if not file.peek(1):
                raise ModelError(f"{source}: the file is empty")
            return memoryview(contents(file.fileno()))
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise ModelError(f"cannot read the model {source}: {reason}") from error


def read_model(source: ModelSource, name: object = "model") -> Model:
    """Read and check a model. Its constants are views of `source`, where they are stored plainly.

    The shapes of results are the stored ones, which may be stale.
    """
    data = map_model(source)
    try:
        return _Reader(data).model()
    except ModelError as error:
        raise within(source if isinstance(source, str | os.PathLike) else name, error) from None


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
        self._narrow: dict[int, PackedConstant] = {}
        self._offsets = 0
        self._states_ranks = False

    def model(self) -> Model:
        model = Model([])
        for index, table in enumerate(self._subgraph_tables()):
            try:
                model.subgraphs.append(self._subgraph(index, table))
            except ModelError as error:
                raise within(f"subgraph {index}", error) from None
        checks.check_calls(model)
        for index, table in enumerate(self._root.tables(ModelSlot.SIGNATURE_DEFS)):
            try:
                model.signatures.append(_signature(table, model))
            except ModelError as error:
                raise within(f"signature {index}", error) from None
        model.description = self._root.text(ModelSlot.DESCRIPTION)
        model.metadata = self._metadata()
        model.archive = appended_archive(self._file.data)
        model.offset_alignment = self._offsets and math.gcd(self._offsets, _PAGE_BYTES)
        model.states_ranks = self._states_ranks
        return model

    def _metadata(self) -> list[tuple[str, NDArray[np.uint8]]]:
        """LiteRT never looks at the old list of buffers, which may therefore be stale."""
        entries = [
            (entry.text(MetadataSlot.NAME), entry.number(MetadataSlot.BUFFER, "I"))
            for entry in self._root.tables(ModelSlot.METADATA)
        ]
        old = self._root.numbers(ModelSlot.METADATA_BUFFER, "i")
        entries += [("", index) for index in old if 0 <= index < len(self._buffers)]
        try:
            return [(name, np.frombuffer(self._buffer(at), np.uint8)) for name, at in entries]
        except ModelError as error:
            raise within("its metadata", error) from None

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
        for tensor, own in zip(tensors, stored, strict=True):
            if tensor.blocks:
                from qcompiler.tflite.encodings import read_blocks

                tensor.blocks = read_blocks(own, tensor, tensors)
        nodes = [
            self._node(position, node, tensors)
            for position, node in enumerate(table.tables(SubGraphSlot.OPERATORS))
        ]
        inputs = _tensors_at(table, SubGraphSlot.INPUTS, tensors)
        outputs = _tensors_at(table, SubGraphSlot.OUTPUTS, tensors)
        subgraph = Subgraph(index, table.text(SubGraphSlot.NAME), tensors, nodes, inputs, outputs)
        subgraph.debug_index = table.number(SubGraphSlot.DEBUG_METADATA_INDEX, "i", -1)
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
                _read_quantization(quantization, tensor)
            self._states_ranks = self._states_ranks or table.number(TensorSlot.HAS_RANK, "?", False)
            if not tensor.shape:
                tensor.extras += _rank_extras(table)
            if table.number(TensorSlot.EXTERNAL_BUFFER, "I"):
                raise ModelError(
                    "its data is in another file; convert with the weights in the model"
                )
            buffer = table.number(TensorSlot.BUFFER, "I")
            stored, sparsity = self._buffer(buffer), table.table(TensorSlot.SPARSITY)
            if stored or sparsity:
                constants.add(index)
                self._read_constant(tensor, buffer, stored, sparsity)
        except ModelError as error:
            raise within(tensor, error) from None
        return tensor

    def _buffer(self, index: int) -> memoryview:
        if index == 0:
            return memoryview(b"")
        buffer = pick(self._buffers, index, "buffer")
        if (offset := buffer.number(BufferSlot.OFFSET, "Q")) > 1:
            self._offsets |= offset
            return self._file.span(offset, buffer.number(BufferSlot.SIZE, "Q"))
        return buffer.view(BufferSlot.DATA)

    def _read_constant(
        self, tensor: Tensor, buffer: int, stored: memoryview, sparsity: Table | None
    ) -> None:
        if tensor.is_variable:
            raise ModelError("it is both a variable and a constant")
        if tensor.type in DTYPES and tensor.type not in PACKED_TYPES and not sparsity:
            tensor.data = decode_constant(stored, tensor.type, tensor.shape)
            return
        from qcompiler.tflite.encodings import read_sparsity

        count = math.prod(tensor.shape)
        levels = read_sparsity(sparsity) if sparsity else None
        packed = PackedConstant(np.frombuffer(stored, np.uint8), levels)
        if sparsity and tensor.type in DTYPES:
            self._count_expansion(count * DTYPES[tensor.type].itemsize)
            packed.dense(tensor.type, tensor.shape)  # It checks the indices.
        elif tensor.type in PACKED_TYPES:
            check_size(len(stored), tensor.type, count)
            packed = self._narrow.setdefault(buffer, packed)  # Signatures share their weights.
        tensor.packed = packed
        del tensor.data

    def _count_expansion(self, size: int) -> None:
        self._expanded_bytes += size
        limit = limits.MAX_EXPANDED_BYTES
        checks.check_limit(self._expanded_bytes, limit, "bytes of expanded constants")

    def _node(self, index: int, table: Table, tensors: list[Tensor]) -> Node:
        node = Node(index, "unknown op", (), ())
        try:
            code = table.number(OperatorSlot.OPCODE_INDEX, "I")
            node.op, node.is_custom, node.version = pick(self._ops, code, "operator code")
            node.inputs = tuple(
                None if at == -1 else pick(tensors, at, "tensor")
                for at in table.numbers(OperatorSlot.INPUTS, "i")
            )
            node.outputs = tuple(_tensors_at(table, OperatorSlot.OUTPUTS, tensors))
            node.intermediates = tuple(_tensors_at(table, OperatorSlot.INTERMEDIATES, tensors))
            node.mutating_inputs = table.numbers(OperatorSlot.MUTATING_VARIABLE_INPUTS, "?")
            node.debug_index = table.number(OperatorSlot.DEBUG_METADATA_INDEX, "i", -1)
            if node.is_custom:
                checks.check_not_compiled(node.op)
                node.custom_options = self._custom_options(table)
            elif node.op in ALL_OPTIONS:
                node.options = _options(node.op, table)
            elif node.op.startswith(schema.UNKNOWN_OPERATOR):
                node.raw_options = _raw_options(table)
        except ModelError as error:
            raise within(node, error) from None
        return node

    def _custom_options(self, node: Table) -> bytes:
        view = node.view(OperatorSlot.CUSTOM_OPTIONS)
        offset = node.number(OperatorSlot.LARGE_CUSTOM_OPTIONS_OFFSET, "Q")
        if not view and offset > 1:
            view = self._file.span(offset, node.number(OperatorSlot.LARGE_CUSTOM_OPTIONS_SIZE, "Q"))
        self._file.charge(len(view))
        return bytes(view)


def _op_name(code: Table) -> tuple[str, bool, int]:
    """Return an operator's name, whether it is a custom one, and its version."""
    number = max(
        code.number(OperatorCodeSlot.DEPRECATED_BUILTIN_CODE, "b"),
        code.number(OperatorCodeSlot.BUILTIN_CODE, "i"),
    )
    version = code.number(OperatorCodeSlot.VERSION, "i", 1)
    if number >= len(schema.OPERATORS):
        return f"{schema.UNKNOWN_OPERATOR}{number}", False, version
    if (name := name_of(number, schema.OPERATORS, "an operator code")) == "CUSTOM":
        return code.text(OperatorCodeSlot.CUSTOM_CODE), True, version
    return name, False, version


def _tensors_at(table: Table, slot: int, tensors: list[Tensor]) -> list[Tensor]:
    return [pick(tensors, index, "tensor") for index in table.numbers(slot, "i")]


def _options(op: str, node: Table) -> dict[str, Any]:
    declared = ALL_OPTIONS[op]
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


def _raw_options(node: Table) -> RawOptions | None:
    for slot in (OperatorSlot.BUILTIN_OPTIONS, OperatorSlot.BUILTIN_OPTIONS_2):
        if (member := node.number(slot - 1, "B")) and (table := node.table(slot)):
            return RawOptions(slot == OperatorSlot.BUILTIN_OPTIONS_2, member, table.raw())
    return None


def _rank_extras(tensor: Table) -> Extras:
    """Return what a file says of a tensor with no dimensions: it may be unranked, or a list."""
    slot = VariantSubTypeSlot
    extras: Extras = () if tensor.number(TensorSlot.HAS_RANK, "?") else (("unranked", ()),)
    for item in tensor.tables(TensorSlot.VARIANT_TENSORS)[:1]:  # Converters write no more.
        head = item.number(slot.TYPE, "b"), int(item.number(slot.HAS_RANK, "?"))
        extras += (("variant", head + item.numbers(slot.SHAPE, "i")),)
    return extras


def _read_quantization(table: Table, tensor: Tensor) -> None:
    """Scales that are kept in other tensors override the plain ones, and are read later."""
    slot = QuantizationParametersSlot
    kind = table.number(slot.DETAILS_TYPE, "B")
    scales, zero_points = table.numbers(slot.SCALE, "f"), table.numbers(slot.ZERO_POINT, "q")
    axis = table.number(slot.QUANTIZED_DIMENSION, "i")
    if kind in (schema.BLOCKWISE, schema.MULTI_AXIS):
        tensor.blocks = Blocks(0, tensor, axis=axis)
    else:
        tensor.quantization = checks.checked_quantization(
            scales, zero_points, axis, tensor.type, tensor.shape
        )
    extras = {"min": table.numbers(slot.MIN, "f"), "max": table.numbers(slot.MAX, "f")}
    if not tensor.quantization and len(scales) == len(zero_points) == 1:
        extras |= {"scale": scales, "zero_point": zero_points}
    if kind == schema.CUSTOM_QUANTIZATION and (details := table.table(slot.DETAILS)):
        extras["custom"] = details.numbers(0, "B")
    tensor.extras = tuple(item for item in extras.items() if item[1])


def _signature(table: Table, model: Model) -> ModelSignature:
    index = table.number(SignatureDefSlot.SUBGRAPH_INDEX, "I")
    tensors = pick(model.subgraphs, index, "subgraph").tensors

    def names(slot: int) -> dict[str, int]:
        return {
            entry.text(TensorMapSlot.NAME): pick(
                tensors, entry.number(TensorMapSlot.TENSOR_INDEX, "I"), "tensor"
            ).index
            for entry in table.tables(slot)
        }

    key = table.text(SignatureDefSlot.SIGNATURE_KEY)
    return ModelSignature(
        key, index, names(SignatureDefSlot.INPUTS), names(SignatureDefSlot.OUTPUTS)
    )
