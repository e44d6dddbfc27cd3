"""Records to a `.tflite` file: a user's model, the CPU's remainder or a delegate's partition.

Weights never pass through the flatbuffer's builder. They follow it in the file, straight from where
they lie, and past 2 GB the buffers name them by offset.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import xxhash
from flatbuffers import Builder
from numpy.typing import NDArray

from qcompiler.tflite import schema
from qcompiler.tflite.archive import archive_at
from qcompiler.tflite.constants import stored_bytes
from qcompiler.tflite.options import ALL_OPTIONS, Enum, Field, needs_table, stored_as
from qcompiler.tflite.records import Compressed, Model, Node, Sparsity, Subgraph, Tensor
from qcompiler.tflite.schema import (
    BlockwiseQuantizationSlot,
    BufferSlot,
    DimensionMetadataSlot,
    MetadataSlot,
    ModelSlot,
    OperatorCodeSlot,
    OperatorSlot,
    QuantizationParametersSlot,
    SignatureDefSlot,
    SparsityParametersSlot,
    SubGraphSlot,
    TensorMapSlot,
    TensorSlot,
    VariantSubTypeSlot,
)

_ALIGNMENT = 16
_VECTOR_BYTES = 64
"""Smaller buffers are aligned only as their elements need."""
_MOST_INLINE_BYTES = (2 << 30) - (128 << 20)
"""Of weights. A flatbuffer holds 2 GB, and the tables need their share."""
_LOWEST_VERSIONS = {"BROADCAST_TO": 2}
_OFFSET = "offset"
_Value = tuple[str, Any]
"""A field's `struct` code, or `_OFFSET`, and its value."""


def write_model(model: Model, merge_equal: bool = False) -> bytes:
    return b"".join(model_chunks(model, merge_equal))


def model_chunks(model: Model, merge_equal: bool = False) -> Iterator[bytes | memoryview]:
    """Yield a file's bytes. A tensor's index must be its position.

    Constants share a buffer if they share their memory or, with `merge_equal`, their content.
    """
    writer = _Writer(merge_equal, model.states_ranks)
    head, gaps = writer.finish(model)
    yield head
    for gap, data in zip(gaps, writer.buffers, strict=True):
        yield from (gap, data.data)
    size = len(head) + sum(map(len, gaps)) + sum(data.size for data in writer.buffers)
    yield archive_at(model.archive, size)


class _Writer:
    def __init__(self, merge_equal: bool, states_ranks: bool) -> None:
        self.buffers: list[NDArray[np.uint8]] = []
        self._merge_equal, self._states_ranks = merge_equal, states_ranks
        self._builder = Builder()
        self._buffer_numbers: dict[object, int] = {}
        self._codes: dict[tuple[int, str | None, int], int] = {}

    def finish(self, model: Model) -> tuple[bytes, list[bytes]]:
        """Return the flatbuffer, and what goes before each buffer's bytes."""
        slot, builder = ModelSlot, self._builder
        subgraphs = self._tables([self._subgraph(subgraph) for subgraph in model.subgraphs])
        numbers = [(name, self._buffer(data)) for name, data in model.metadata]
        named = [
            self._table({MetadataSlot.NAME: self._text(name), MetadataSlot.BUFFER: ("I", number)})
            for name, number in numbers
            if name
        ]
        unnamed = [number for name, number in numbers if not name]
        fields = {
            slot.VERSION: ("I", schema.VERSION),
            slot.SUBGRAPHS: subgraphs,
            slot.OPERATOR_CODES: self._tables([self._code(*code) for code in self._codes]),
            slot.DESCRIPTION: self._text(model.description or None),
            slot.METADATA: self._tables(named) if named else None,
            slot.METADATA_BUFFER: self._vector("i", unnamed or None),
            slot.SIGNATURE_DEFS: self._signatures(model) if model.signatures else None,
        }
        total = sum(data.size + _ALIGNMENT for data in self.buffers)
        by_offset = bool(model.offset_alignment) or total > _MOST_INLINE_BYTES
        places: list[int] = []
        tables = [
            self._table({}),
            *(self._buffer_table(own, by_offset, places) for own in self.buffers),
        ]
        fields[slot.BUFFERS] = self._tables(tables)
        builder.Finish(self._table(fields), schema.FILE_IDENTIFIER)
        head = bytearray(builder.Output())
        gaps, end = [], len(head)
        for data, from_end in zip(self.buffers, places, strict=True):
            length = b"" if by_offset else struct.pack("<I", data.size)
            step = max(model.offset_alignment, _ALIGNMENT if data.size >= _VECTOR_BYTES else 8)
            gaps.append(bytes(-(end + len(length)) % step) + length)
            start, field = end + len(gaps[-1]), len(head) - from_end
            code, pointer = ("<Q", start) if by_offset else ("<I", start - len(length) - field)
            struct.pack_into(code, head, field, pointer)
            end = start + data.size
        return bytes(head), gaps

    def _buffer_table(self, data: NDArray[np.uint8], by_offset: bool, places: list[int]) -> int:
        """Note in `places` the field that will point at the data, counted from the head's end."""
        builder = self._builder
        builder.StartObject(BufferSlot.SIZE + 1)
        if by_offset:
            builder.PrependUint64Slot(BufferSlot.SIZE, data.size, 0)
            builder.PrependUint64Slot(BufferSlot.OFFSET, 1, 0)
        else:
            builder.PrependUint32Slot(BufferSlot.DATA, 1, 0)
        places.append(builder.Offset())
        return int(builder.EndObject())

    def _buffer(self, data: NDArray[np.uint8]) -> int:
        if not data.size:
            return 0
        key = xxhash.xxh3_128_digest(data.data) if self._merge_equal else _place(data)
        if key not in self._buffer_numbers:
            self.buffers.append(data)
            self._buffer_numbers[key] = len(self.buffers)
        return self._buffer_numbers[key]

    def _subgraph(self, subgraph: Subgraph) -> int:
        slot, tensors = SubGraphSlot, _TensorList(subgraph)
        computed = {tensor for node in subgraph.nodes for tensor in node.outputs}
        # The list grows by the scales of blocks that are in no tensor yet.
        tables = [self._tensor(tensor, tensor in computed, tensors) for tensor in tensors.items]
        return self._table(
            {
                slot.TENSORS: self._tables(tables),
                slot.INPUTS: self._indices(subgraph.inputs),
                slot.OUTPUTS: self._indices(subgraph.outputs),
                slot.OPERATORS: self._tables([self._node(node) for node in subgraph.nodes]),
                slot.NAME: self._text(subgraph.name or None),
                slot.DEBUG_METADATA_INDEX: _unless("i", subgraph.debug_index, -1),
            }
        )

    def _tensor(self, tensor: Tensor, is_computed: bool, tensors: "_TensorList") -> int:
        slot, extras = TensorSlot, dict(tensor.extras)
        is_stored = tensor.is_constant and not is_computed
        sparsity = tensor.packed.sparsity if tensor.packed and is_stored else None
        variant = extras.get("variant")
        # A live interpreter's unused scratch tensors have no type.
        type_number = 0 if tensor.type == "UNKNOWN" else schema.TENSOR_TYPES.index(tensor.type)
        has_rank = self._states_ranks if tensor.shape else "unranked" not in extras
        return self._table(
            {
                slot.SHAPE: self._vector("i", tensor.shape),
                slot.BUFFER: _unless("I", self._buffer(stored_bytes(tensor)) if is_stored else 0),
                slot.NAME: self._text(tensor.name or None),
                slot.QUANTIZATION: self._quantization(tensor, tensors),
                slot.SPARSITY: self._sparsity(sparsity) if sparsity else None,
                slot.SHAPE_SIGNATURE: self._vector("i", tensor.shape_signature),
                slot.VARIANT_TENSORS: self._variant(*variant) if variant else None,
                slot.TYPE: _unless("b", type_number),
                slot.IS_VARIABLE: _unless("?", tensor.is_variable),
                slot.HAS_RANK: _unless("?", has_rank),
            }
        )

    def _variant(self, type_number: Any, has_rank: Any, *shape: Any) -> _Value:
        slot = VariantSubTypeSlot
        fields = {slot.TYPE: ("b", type_number), slot.HAS_RANK: ("?", has_rank)}
        return self._tables([self._table({slot.SHAPE: self._vector("i", shape), **fields})])

    def _quantization(self, tensor: Tensor, tensors: "_TensorList") -> _Value | None:
        slot, extras, own = QuantizationParametersSlot, dict(tensor.extras), tensor.quantization
        kind, details, axis = 0, None, own.axis if own else 0
        if blocks := tensor.blocks:
            inner, axis = BlockwiseQuantizationSlot, blocks.axis
            kind = schema.MULTI_AXIS if blocks.is_multi_axis else schema.BLOCKWISE
            details = {
                inner.SCALES: ("i", tensors.index_of(blocks.scales)),
                inner.ZERO_POINTS: ("i", tensors.index_of(blocks.zero_points)),
                inner.BLOCK_SIZE: ("i", blocks.size),
                inner.BLOCK_SHAPE: self._vector("i", blocks.dimensions or None),
            }
        elif "custom" in extras:
            kind, details = schema.CUSTOM_QUANTIZATION, {0: self._vector("B", extras["custom"])}
        if own:
            extras |= {"scale": own.scales, "zero_point": own.zero_points}
        fields = {
            slot.MIN: self._vector("f", extras.get("min")),
            slot.MAX: self._vector("f", extras.get("max")),
            slot.SCALE: self._vector("f", extras.get("scale")),
            slot.ZERO_POINT: self._vector("q", extras.get("zero_point")),
            slot.DETAILS: (_OFFSET, self._table(details)) if details else None,
            slot.QUANTIZED_DIMENSION: _unless("i", axis),
            slot.DETAILS_TYPE: _unless("B", kind),
        }
        return (_OFFSET, self._table(fields)) if any(fields.values()) else None

    def _sparsity(self, sparsity: Sparsity) -> _Value:
        slot = SparsityParametersSlot
        fields = {
            slot.TRAVERSAL_ORDER: self._vector("i", sparsity.traversal_order),
            slot.BLOCK_MAP: self._vector("i", sparsity.block_map or None),
            slot.DIM_METADATA: self._tables([*map(self._sparse_level, sparsity.levels)]),
        }
        return _OFFSET, self._table(fields)

    def _sparse_level(self, level: int | Compressed) -> int:
        slot = DimensionMetadataSlot
        if not isinstance(level, Compressed):
            return self._table({slot.DENSE_SIZE: ("i", level)})
        fields: dict[int, _Value] = {slot.FORMAT: ("b", 1)}
        for at, values in zip((slot.ARRAY_SEGMENTS, slot.ARRAY_INDICES), level, strict=True):
            code = values.dtype.char if values.dtype.char in schema.SPARSE_INDEX_CODES else "i"
            fields[at] = _OFFSET, self._table({0: self._vector(code, values)})
            fields[at - 1] = "B", schema.SPARSE_INDEX_CODES.index(code) + 1
        return self._table(fields)

    def _node(self, node: Node) -> int:
        slot = OperatorSlot
        version = max(node.version, _LOWEST_VERSIONS.get(node.op, 0))
        number = schema.operator_number("CUSTOM" if node.is_custom else node.op)
        code = number, node.op if node.is_custom else None, version
        custom_options = np.frombuffer(node.custom_options, np.uint8)
        fields = {
            slot.OPCODE_INDEX: _unless("I", self._codes.setdefault(code, len(self._codes))),
            slot.INPUTS: self._indices(node.inputs),
            slot.OUTPUTS: self._indices(node.outputs),
            slot.CUSTOM_OPTIONS: self._vector("B", custom_options) if custom_options.size else None,
            slot.INTERMEDIATES: self._indices(node.intermediates) if node.intermediates else None,
            slot.MUTATING_VARIABLE_INPUTS: self._vector("?", node.mutating_inputs or None),
            slot.DEBUG_METADATA_INDEX: _unless("i", node.debug_index, -1),
        }
        if options := self._options(node):
            second_union, member, table = options
            at = slot.BUILTIN_OPTIONS_2 if second_union else slot.BUILTIN_OPTIONS
            fields |= {at: (_OFFSET, table), at - 1: ("B", member)}
        return self._table(fields)

    def _options(self, node: Node) -> tuple[bool, int, int] | None:
        if raw := node.raw_options:
            self._builder.Prep(8, len(raw.table))
            start = self._builder.CreateByteVector(raw.table) - 4
            return raw.second_union, raw.member, start - struct.unpack_from("<I", raw.table)[0]
        declared = None if node.is_custom else ALL_OPTIONS.get(node.op)
        if not declared or not needs_table(declared, node.options):
            return None
        fields = {
            own.slot: self._option(own, node.options[own.name])
            for own in declared.fields
            if own.name in node.options
        }
        return declared.second_union, declared.member, self._table(fields)

    def _option(self, field: Field, value: Any) -> _Value | None:
        python_type, code = stored_as(field.kind)
        if isinstance(field.kind, Enum):
            return _unless(code, field.kind.in_file.index(value), field.default)
        if python_type is str:
            return self._text(value)
        if python_type in (tuple, bytes):
            return self._vector(code, tuple(value))
        return _unless(code, value, field.default)

    def _code(self, number: int, custom_name: str | None, version: int) -> int:
        slot = OperatorCodeSlot
        return self._table(
            {
                slot.CUSTOM_CODE: self._text(custom_name),
                slot.VERSION: _unless("i", version, 1),
                slot.BUILTIN_CODE: _unless("i", number),
                slot.DEPRECATED_BUILTIN_CODE: _unless("b", min(number, 127)),
            }
        )

    def _signatures(self, model: Model) -> _Value:
        def names(indices: Any) -> _Value:
            slot = TensorMapSlot
            entries = [
                self._table({slot.NAME: self._text(name), slot.TENSOR_INDEX: _unless("I", index)})
                for name, index in indices.items()
            ]
            return self._tables(entries)

        slot = SignatureDefSlot
        described = (
            {
                slot.INPUTS: names(signature.inputs),
                slot.OUTPUTS: names(signature.outputs),
                slot.SIGNATURE_KEY: self._text(signature.key),
                slot.SUBGRAPH_INDEX: _unless("I", signature.subgraph),
            }
            for signature in model.signatures
        )
        return self._tables([*map(self._table, described)])

    def _table(self, fields: Any) -> int:
        """Write the fields, by slot, that are not None."""
        builder = self._builder
        builder.StartObject(max(fields, default=-1) + 1)
        for slot, field in fields.items():
            if field and field[0] == _OFFSET:
                builder.PrependUOffsetTRelative(field[1])
                builder.Slot(slot)
            elif field:
                getattr(builder, _PREPEND[field[0]])(field[1])
                builder.Slot(slot)
        return int(builder.EndObject())

    def _tables(self, tables: Sequence[int]) -> _Value:
        return _OFFSET, self._builder.CreateVectorOfTables(tables)

    def _vector(self, code: str, values: Any) -> _Value | None:
        if values is None:
            return None
        return _OFFSET, self._builder.CreateNumpyVector(np.asarray(values, code))

    def _indices(self, tensors: Sequence[Tensor | None]) -> _Value | None:
        return self._vector("i", [tensor.index if tensor else -1 for tensor in tensors])

    def _text(self, text: str | None) -> _Value | None:
        return None if text is None else (_OFFSET, self._builder.CreateString(text))


_PREPEND = {
    "?": "PrependBool",
    "b": "PrependInt8",
    "B": "PrependUint8",
    "f": "PrependFloat32",
    "i": "PrependInt32",
    "I": "PrependUint32",
    "q": "PrependInt64",
}


class _TensorList:
    """A subgraph's tensors, among which a file keeps the scales and zero points of blocks."""

    def __init__(self, subgraph: Subgraph) -> None:
        self.items = list(subgraph.tensors)

    def index_of(self, parameters: Tensor | None) -> int:
        if parameters is None:
            return -1
        stored, at = stored_bytes(parameters), parameters.index
        own = self.items[at] if 0 <= at < len(self.items) else None
        if own and own.is_constant and (own.type, own.shape) == (parameters.type, parameters.shape):
            other = stored_bytes(own)
            if _place(other) == _place(stored) or np.array_equal(other, stored):
                return at
        self.items.append(parameters)
        return len(self.items) - 1


def _place(data: NDArray[np.uint8]) -> tuple[int, int]:
    return data.__array_interface__["data"][0], data.size


def _unless(code: str, value: Any, default: Any = 0) -> _Value | None:
    return None if value == default else (code, value)
