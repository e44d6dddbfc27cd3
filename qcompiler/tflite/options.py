"""Each builtin operator's options, declared once for the flatbuffer and for LiteRT's C structs.

Fields are listed in the order of the C struct (`builtin_op_data.h`), each with its flatbuffer slot.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from qcompiler.errors import ModelError
from qcompiler.tflite.flatbuffer import Table
from qcompiler.tflite.schema import RUNTIME_TYPES, TENSOR_TYPES


class Enum(NamedTuple):
    """An enum's names by their numbers, which differ between a file and the runtime."""

    in_file: tuple[str, ...]
    in_runtime: tuple[str, ...]


class Stored(NamedTuple):
    """A value's Python type, and the `struct` code of it or of its items."""

    type: type
    code: str


class Field(NamedTuple):
    name: str
    slot: int
    kind: type | Enum | Stored = int
    """`tuple` is a short vector of int32."""
    default: Any = 0
    """The stored value of a field that a table leaves out. With None, records leave it out too."""


class OptionsTable(NamedTuple):
    name: str
    member: int
    """The table's number in the schema's union."""
    fields: tuple[Field, ...]
    second_union: bool = False


_ACTIVATIONS = ("NONE", "RELU", "RELU_N1_TO_1", "RELU6", "TANH", "SIGN_BIT")
_TYPE = Enum(TENSOR_TYPES, RUNTIME_TYPES)
_WEIGHTS_FORMAT = Enum(("DEFAULT", "SHUFFLED4x16INT8"), ("DEFAULT", "SHUFFLED4x16INT8"))
_LSTM_KERNEL = Enum(("FULL", "BASIC"), ("FULL", "BASIC"))
# LiteRT's kernel takes an unset mode as symmetric.
_MIRROR_MODE = Enum(("REFLECT", "SYMMETRIC"), ("SYMMETRIC", "REFLECT", "SYMMETRIC"))
_PADDING = Field("padding", 0, Enum(("SAME", "VALID"), ("UNKNOWN", "SAME", "VALID")))
_WINDOW = (_PADDING, Field("stride_w", 1), Field("stride_h", 2))


def _table(name: str, member: int, *fields: Field) -> OptionsTable:
    return OptionsTable(f"{name}Options", member, fields)


def _activation(slot: int) -> Field:
    return Field("fused_activation_function", slot, Enum(_ACTIVATIONS, _ACTIVATIONS))


def _dilation(axis: str, slot: int) -> Field:
    return Field(f"dilation_{axis}_factor", slot, default=1)


def _flag(name: str, slot: int, default: bool = False) -> Field:
    return Field(name, slot, bool, default)


def _asymmetric(slot: int) -> Field:
    return _flag("asymmetric_quantize_inputs", slot)


def _bias_type(slot: int) -> Field:
    return Field("quantized_bias_type", slot, _TYPE)


_ADD_FIELDS = (_activation(0), _flag("pot_scale_int16", 1, default=True))
_LSTM_FIELDS = (_activation(0), Field("cell_clip", 1, float), Field("proj_clip", 2, float))

# fmt: off
_TABLES = {
    "ADD": _table("Add", 11, *_ADD_FIELDS),
    "ARG_MAX": _table("ArgMax", 40, Field("output_type", 0, _TYPE)),
    "ARG_MIN": _table("ArgMin", 57, Field("output_type", 0, _TYPE)),
    "AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D": _table(
        "Pool2D", 5, *_WINDOW, Field("filter_width", 3), Field("filter_height", 4), _activation(5)),
    "BATCH_MATMUL": _table(
        "BatchMatMul", 101, _flag("adj_x", 0), _flag("adj_y", 1), _asymmetric(2)),
    "CALL_ONCE": _table("CallOnce", 103, Field("init_subgraph_index", 0)),
    "CAST": _table("Cast", 37, Field("in_data_type", 0, _TYPE), Field("out_data_type", 1, _TYPE)),
    "CONCATENATION": _table("Concatenation", 10, Field("axis", 0), _activation(1)),
    "CONV_2D": _table(
        "Conv2D", 1, *_WINDOW, _activation(3), _dilation("w", 4), _dilation("h", 5), _bias_type(6)),
    "CONV_3D CONV_3D_TRANSPOSE": _table(
        "Conv3D", 106, _PADDING, Field("stride_w", 2), Field("stride_h", 3), Field("stride_d", 1),
        _dilation("w", 6), _dilation("h", 7), _dilation("d", 5), _activation(4)),
    "CUMSUM": _table("Cumsum", 102, _flag("exclusive", 0), _flag("reverse", 1)),
    "DEPTH_TO_SPACE": _table("DepthToSpace", 94, Field("block_size", 0)),
    "DEPTHWISE_CONV_2D": _table(
        "DepthwiseConv2D", 2, *_WINDOW, Field("depth_multiplier", 3), _activation(4),
        _dilation("w", 5), _dilation("h", 6)),
    "DIV": _table("Div", 29, _activation(0)),
    "FULLY_CONNECTED": _table(
        "FullyConnected", 8, _activation(0), Field("weights_format", 1, _WEIGHTS_FORMAT),
        _flag("keep_num_dims", 2), _asymmetric(3), _bias_type(4)),
    "GATHER": _table("Gather", 23, Field("axis", 0), Field("batch_dims", 1)),
    "GELU": _table("Gelu", 116, _flag("approximate", 0)),
    "IF": _table("If", 92, Field("then_subgraph_index", 0), Field("else_subgraph_index", 1)),
    "L2_NORMALIZATION": _table("L2Norm", 12, _activation(0)),
    "LEAKY_RELU": _table("LeakyRelu", 75, Field("alpha", 0, float)),
    "LOCAL_RESPONSE_NORMALIZATION": _table(
        "LocalResponseNormalization", 13, Field("radius", 0), Field("bias", 1, float),
        Field("alpha", 2, float), Field("beta", 3, float)),
    "LSTM": _table(
        "LSTM", 14, *_LSTM_FIELDS, Field("kernel_type", 3, _LSTM_KERNEL), _asymmetric(4)),
    "MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_PROD REDUCE_ANY REDUCE_ALL": _table(
        "Reducer", 27, _flag("keep_dims", 0)),
    "MIRROR_PAD": _table("MirrorPad", 77, Field("mode", 0, _MIRROR_MODE)),
    "MUL": _table("Mul", 21, _activation(0)),
    "ONE_HOT": _table("OneHot", 61, Field("axis", 0)),
    "PACK": _table("Pack", 59, Field("values_count", 0), Field("axis", 1)),
    "RESHAPE": _table("Reshape", 17, Field("new_shape", 0, tuple)),
    "RESIZE_BILINEAR": _table(
        "ResizeBilinear", 15, _flag("align_corners", 2), _flag("half_pixel_centers", 3)),
    "RESIZE_NEAREST_NEIGHBOR": _table(
        "ResizeNearestNeighbor", 74, _flag("align_corners", 0), _flag("half_pixel_centers", 1)),
    "SHAPE": _table("Shape", 55, Field("out_type", 0, _TYPE)),
    "SOFTMAX": _table("Softmax", 9, Field("beta", 0, float)),
    "SPACE_TO_DEPTH": _table("SpaceToDepth", 19, Field("block_size", 0)),
    "SPLIT": _table("Split", 35, Field("num_splits", 0)),
    "SPLIT_V": _table("SplitV", 79, Field("num_splits", 0)),
    "SQUEEZE": _table("Squeeze", 30, Field("squeeze_dims", 0, tuple)),
    "STABLEHLO_COMPOSITE": _table(
        "StableHLOComposite", 21, Field("name", 0, str), Field("decomposition_subgraph_index", 1),
        Field("version", 4), Field("composite_attributes", 2, bytes),
    )._replace(second_union=True),
    "STRIDED_SLICE": _table(
        "StridedSlice", 32, Field("begin_mask", 0), Field("end_mask", 1), Field("ellipsis_mask", 2),
        Field("new_axis_mask", 3), Field("shrink_axis_mask", 4), _flag("offset", 5)),
    "SUB": _table("Sub", 28, *_ADD_FIELDS),
    "SVDF": _table("SVDF", 6, Field("rank", 0), _activation(1), _asymmetric(2)),
    "TRANSPOSE_CONV": _table("TransposeConv", 49, *_WINDOW, _activation(3), _bias_type(4)),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _table(
        "UnidirectionalSequenceLSTM", 71, *_LSTM_FIELDS, _flag("time_major", 3), _asymmetric(4),
        _flag("diagonal_recurrent_tensors", 5)),
    "UNPACK": _table("Unpack", 64, Field("num", 0), Field("axis", 1)),
    "WHILE": _table("While", 93, Field("cond_subgraph_index", 0), Field("body_subgraph_index", 1)),
}
_KINDS: dict[str, type | Enum | Stored] = {
    "": int, "f": float, "?": bool, "s": str, "bytes": bytes, "q": Stored(int, "q"),
    "b": Stored(int, "b"), "[i]": tuple, "[q]": Stored(tuple, "q"), "[f]": Stored(tuple, "f"),
    "[?]": Stored(tuple, "?"), "type": _TYPE, "activation": Enum(_ACTIVATIONS, _ACTIVATIONS),
}


def _listed(name: str, member: int, fields: str) -> OptionsTable:
    """Declare fields in the order of their slots, as `name:kind:default`."""
    parts = (f"{field}::".split(":") for field in fields.split())
    made = (Field(p[0], slot, _KINDS[p[1]], int(p[2] or 0)) for slot, p in enumerate(parts))
    second_union = name.startswith(("Stablehlo", "ReduceWindow"))
    return _table(name, member, *made)._replace(second_union=second_union)


_FUSED, _ASYMMETRIC = "fused_activation_function:activation", "asymmetric_quantize_inputs:?"
# Only LiteRT uses these, so their C structs are not needed.
_FILE_TABLES = {
    "BIDIRECTIONAL_SEQUENCE_LSTM": _listed("BidirectionalSequenceLSTM", 69,
        f"{_FUSED} cell_clip:f proj_clip:f merge_outputs:? time_major:?:1 {_ASYMMETRIC}"),
    "BIDIRECTIONAL_SEQUENCE_RNN": _listed("BidirectionalSequenceRNN", 70,
        f"time_major:? {_FUSED} merge_outputs:? {_ASYMMETRIC}"),
    "BUCKETIZE": _listed("Bucketize", 115, "boundaries:[f]"),
    "CALL": _listed("Call", 16, "subgraph"),
    "CONCAT_EMBEDDINGS": _listed("ConcatEmbeddings", 3,
        "num_channels num_columns_per_channel:[i] embedding_dim_per_channel:[i]"),
    "EMBEDDING_LOOKUP_SPARSE": _listed("EmbeddingLookupSparse", 20, "combiner:b"),
    "FAKE_QUANT": _listed("FakeQuant", 58, "min:f max:f num_bits narrow_range:?"),
    "FULLY_CONNECTED": _TABLES["FULLY_CONNECTED"]._replace(
        fields=(*_TABLES["FULLY_CONNECTED"].fields, Field("quant_spec", 5, bytes, None))),
    "HASHTABLE": _listed("Hashtable", 107, "table_id key_dtype:type value_dtype:type"),
    "LSH_PROJECTION": _listed("LSHProjection", 4, "type:b"),
    "RANDOM_UNIFORM RANDOM_STANDARD_NORMAL MULTINOMIAL": _listed("Random", 114, "seed:q seed2:q"),
    "REDUCE_WINDOW": _listed("ReduceWindow", 20, "reduce_function"),
    "REVERSE_SEQUENCE": _listed("ReverseSequence", 87, "seq_dim batch_dim"),
    "RNN": _listed("RNN", 7, f"{_FUSED} {_ASYMMETRIC}"),
    "SKIP_GRAM": _listed("SkipGram", 18, "ngram_size max_skip_size include_all_ngrams:?"),
    "SPARSE_TO_DENSE": _listed("SparseToDense", 50, "validate_indices:?"),
    "UNIDIRECTIONAL_SEQUENCE_RNN": _listed("SequenceRNN", 31,
        f"time_major:? {_FUSED} {_ASYMMETRIC}"),
    "UNIQUE": _listed("Unique", 80, "idx_out_type:type:2"),
    "VAR_HANDLE": _listed("VarHandle", 111, "container:s shared_name:s"),
    "STABLEHLO_BROADCAST_IN_DIM": _listed("StablehloBroadcastInDim", 2, "broadcast_dimensions:[q]"),
    "STABLEHLO_CASE": _listed("StablehloCase", 23, "branch_subgraph_indices:[i]"),
    "STABLEHLO_COMPARE": _listed("StablehloCompare", 8, "comparison_direction compare_type"),
    "STABLEHLO_CONCATENATE": _listed("StablehloConcatenate", 1, "dimension:q"),
    "STABLEHLO_CONVOLUTION": _listed("StablehloConvolution", 4,
        """window_strides:[q] padding:[q] lhs_dilation:[q] rhs_dilation:[q] window_reversal:[?]
        input_batch_dimension:q input_feature_dimension:q input_spatial_dimensions:[q]
        kernel_input_feature_dimension:q kernel_output_feature_dimension:q
        kernel_spatial_dimensions:[q] output_batch_dimension:q output_feature_dimension:q
        output_spatial_dimensions:[q] feature_group_count:q batch_group_count:q
        precision_config:[i]"""),
    "STABLEHLO_CUSTOM_CALL": _listed("StablehloCustomCall", 5,
        """call_target_name:s has_side_effect:? backend_config:s api_version
        called_computations:[i] custom_attributes:bytes"""),
    "STABLEHLO_DOT_GENERAL": _listed("StablehloDotGeneral", 12,
        """lhs_batching_dimensions:[q] rhs_batching_dimensions:[q] lhs_contracting_dimensions:[q]
        rhs_contracting_dimensions:[q] precision_config:[i]"""),
    "STABLEHLO_DYNAMIC_SLICE": _listed("StablehloDynamicSlice", 9, "slice_sizes:[q]"),
    "STABLEHLO_GATHER": _listed("StablehloGather", 16,
        """offset_dims:[q] collapsed_slice_dims:[q] start_index_map:[q] index_vector_dim:q
        slice_sizes:[q] indices_are_sorted:?"""),
    "STABLEHLO_IOTA": _listed("StablehloIota", 11, "iota_dimension:q"),
    "STABLEHLO_PAD": _listed("StablehloPad", 10,
        "edge_padding_low:[q] edge_padding_high:[q] interior_padding:[q]"),
    "STABLEHLO_REDUCE": _listed("StablehloReduce", 6, "dimensions:[q] body_subgraph_index"),
    "STABLEHLO_REDUCE_WINDOW": _listed("StablehloReduceWindow", 13,
        """window_dimensions:[q] window_strides:[q] base_dilations:[q] window_dilations:[q]
        padding:[q] body_subgraph_index"""),
    "STABLEHLO_RNG_BIT_GENERATOR": _listed("StablehloRngBitGenerator", 19, "algorithm:b"),
    "STABLEHLO_SCATTER": _listed("StablehloScatter", 7,
        """indices_are_sorted:? update_window_dims:[q] inserted_window_dims:[q]
        scatter_dims_to_operand_dims:[q] index_vector_dim:q unique_indices:?
        update_computation_subgraph_index"""),
    "STABLEHLO_SLICE": _listed("StablehloSlice", 3,
        "start_indices:[q] limit_indices:[q] strides:[q]"),
    "STABLEHLO_SORT": _listed("StablehloSort", 14,
        "dimension:q is_stable:? comparator_subgraph_index"),
    "STABLEHLO_TRANSPOSE": _listed("StablehloTranspose", 17, "permutation:[q]"),
    "STABLEHLO_WHILE": _listed("StablehloWhile", 15, "cond_subgraph_index body_subgraph_index"),
}
# fmt: on

OPTIONS: Mapping[str, OptionsTable] = {
    op: table for ops, table in _TABLES.items() for op in ops.split()
}
"""By operator, those that can be read from a live interpreter too."""
ALL_OPTIONS: Mapping[str, OptionsTable] = {
    op: table for ops, table in (_TABLES | _FILE_TABLES).items() for op in ops.split()
}
"""An operator that is not listed has no options."""

NOT_INLINED = "not_inlined"
"""In a composite's record, and in no file, this option says why it was left whole."""

_CODES = {int: "i", float: "f", bool: "?", tuple: "i", bytes: "B", str: "B"}


def stored_as(kind: type | Enum | Stored) -> Stored:
    if isinstance(kind, Enum):
        return Stored(str, "b")
    return kind if isinstance(kind, Stored) else Stored(kind, _CODES[kind])


def needs_table(declared: OptionsTable, options: Mapping[str, Any]) -> bool:
    """Only the lack of a table says UNKNOWN, and a RESHAPE with no `new_shape` mostly has none."""
    if declared.name == "ReshapeOptions":
        return bool(options["new_shape"])
    enums = (field.name for field in declared.fields if isinstance(field.kind, Enum))
    return bool(options) and all(options[name] != "UNKNOWN" for name in enums)


def read_options(declared: OptionsTable, table: Table | None) -> dict[str, Any]:
    """Return the options in `table`. Without one LiteRT zeroes its struct, whatever the default."""
    if table is None:
        return {
            name: kind.in_runtime[0] if isinstance(kind, Enum) else stored_as(kind).type()
            for name, _, kind, default in declared.fields
            if default is not None
        }
    fields = (own for own in declared.fields if own.default is not None or table.length(own.slot))
    return {field.name: _read_field(field, table) for field in fields}


def _read_field(field: Field, table: Table) -> Any:
    name, slot, kind, default = field
    python_type, code = stored_as(kind)
    if isinstance(kind, Enum):
        return name_of(table.number(slot, code, default), kind.in_file, name)
    if python_type is str:
        return table.text(slot)
    if python_type in (tuple, bytes):
        return python_type(table.numbers(slot, code))
    return python_type(table.number(slot, code, default))


def name_of(number: int, names: tuple[str, ...], what: str) -> str:
    """Return the name of an enum's member."""
    if not 0 <= number < len(names):
        raise ModelError(f"{what} is {number}, and only 0 to {len(names) - 1} are known")
    return names[number]
