"""LiteRT's C structs (`tflite/core/c/common.h`), which its wheel offers no functions to read.

Each has its fields up to the last that we use, or all where LiteRT copies it or keeps an array.
`check_layout` holds them against the running LiteRT.
"""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_bool,
    c_char_p,
    c_float,
    c_int,
    c_int64,
    c_size_t,
    c_uint64,
    c_void_p,
)
from enum import IntEnum
from typing import Any

from qcompiler.errors import ExecutionError
from qcompiler.host import c_library
from qcompiler.tflite.options import OPTIONS, Enum
from qcompiler.tflite.schema import RUNTIME_TYPES

OK, ERROR = 0, 1
ALLOW_DYNAMIC_TENSORS = 1
AFFINE_QUANTIZATION = 1
_NO_BUFFER_HANDLE = -1
_MAX_OPTION_DIMENSIONS = 8


class Allocation(IntEnum):
    NONE, CONSTANT, ARENA, PERSISTENT_ARENA, DYNAMIC, FOLDED, CUSTOM, VARIANT, NON_CPU = range(9)


# A TfLiteIntArray or TfLiteFloatArray is a count followed by its items, so it goes by address.
_Array = c_void_p


class TfLiteAffineQuantization(Structure):
    _fields_ = (("scale", _Array), ("zero_point", _Array), ("quantized_dimension", c_int))


class TfLiteQuantization(Structure):
    _fields_ = (("type", c_int), ("params", POINTER(TfLiteAffineQuantization)))


class TfLiteDimensionMetadata(Structure):
    _fields_ = (
        ("format", c_int),
        ("dense_size", c_int),
        ("array_segments", _Array),
        ("array_indices", _Array),
    )


class TfLiteSparsity(Structure):
    _fields_ = (
        ("traversal_order", _Array),
        ("block_map", _Array),
        ("dim_metadata", POINTER(TfLiteDimensionMetadata)),
        ("dim_metadata_size", c_int),
    )


class TfLiteTensor(Structure):
    _fields_ = (
        ("type", c_int),
        ("data", c_void_p),
        ("dims", _Array),
        ("scale", c_float),
        ("zero_point", c_int),
        ("allocation_type", c_int),
        ("bytes", c_size_t),
        ("allocation", c_void_p),
        ("name", c_char_p),
        ("delegate", c_void_p),
        ("buffer_handle", c_int),
        ("data_is_stale", c_bool),
        ("is_variable", c_bool),
        ("quantization", TfLiteQuantization),
        ("sparsity", POINTER(TfLiteSparsity)),
        ("dims_signature", _Array),
    )


class TfLiteNode(Structure):
    _fields_ = (
        ("inputs", _Array),
        ("outputs", _Array),
        ("intermediates", _Array),
        ("temporaries", _Array),
        ("user_data", c_void_p),
        ("builtin_data", c_void_p),
        ("custom_initial_data", c_void_p),
        ("custom_initial_data_size", c_int),
    )


class TfLiteDelegateParams(Structure):
    _fields_ = (
        ("delegate", c_void_p),
        ("nodes_to_replace", _Array),
        ("input_tensors", _Array),
        ("output_tensors", _Array),
    )


# The first argument of each function is the address of the TfLiteContext.
InitFunction = CFUNCTYPE(c_void_p, c_void_p, c_void_p, c_size_t)
FreeFunction = CFUNCTYPE(None, c_void_p, c_void_p)
StatusFunction = CFUNCTYPE(c_int, c_void_p, c_void_p)


class TfLiteRegistration(Structure):
    _fields_ = (
        ("init", InitFunction),
        ("free", FreeFunction),
        ("prepare", StatusFunction),
        ("invoke", StatusFunction),
        ("profiling_string", c_void_p),
        ("builtin_code", c_int),
        ("custom_name", c_char_p),
        ("version", c_int),
        ("registration_external", c_void_p),
        ("async_kernel", c_void_p),
        ("inplace_operator", c_uint64),
    )


class TfLiteDelegate(Structure):
    _fields_ = (
        ("data_", c_void_p),
        ("Prepare", StatusFunction),
        ("CopyFromBufferHandle", c_void_p),
        ("CopyToBufferHandle", c_void_p),
        ("FreeBufferHandle", c_void_p),
        ("flags", c_int64),
        ("opaque_delegate_builder", c_void_p),
    )


def _method(*arguments: Any) -> Any:
    return CFUNCTYPE(c_int, c_void_p, *arguments)


class TfLiteContext(Structure):
    _fields_ = (
        ("tensors_size", c_size_t),
        ("GetExecutionPlan", _method(c_void_p)),
        ("tensors", POINTER(TfLiteTensor)),
        ("impl_", c_void_p),
        ("ResizeTensor", _method(c_void_p, _Array)),
        ("ReportError", CFUNCTYPE(None, c_void_p, c_char_p)),
        ("AddTensors", _method(c_int, c_void_p)),
        ("GetNodeAndRegistration", _method(c_int, c_void_p, c_void_p)),
        ("ReplaceNodeSubsetsWithDelegateKernels", _method(TfLiteRegistration, _Array, c_void_p)),
        ("recommended_num_threads", c_int),
        ("GetExternalContext", c_void_p),
        ("SetExternalContext", c_void_p),
        ("allow_fp32_relax_to_fp16", c_bool),
        ("profiler", c_void_p),
        ("AllocatePersistentBuffer", c_void_p),
        ("AllocateBufferForEval", c_void_p),
        ("RequestScratchBufferInArena", c_void_p),
        ("GetScratchBuffer", c_void_p),
        ("ResizeTensorExplicit", c_void_p),
        ("PreviewDelegatePartitioning", _method(_Array, c_void_p, c_void_p)),
        ("GetTensor", c_void_p),
        ("GetEvalTensor", c_void_p),
        ("GetModelMetadata", c_void_p),
        ("AcquireSubgraphContext", _method(c_int, c_void_p)),
        ("ReleaseSubgraphContext", _method(c_int)),
    )


class _ShortVector(Structure):
    _fields_ = (("items", c_int * _MAX_OPTION_DIMENSIONS), ("count", c_int))


class _Bytes(Structure):
    _fields_ = (("address", c_void_p), ("size", c_size_t))


_OPTION_TYPES: dict[object, Any] = {
    bytes: _Bytes,
    int: c_int,
    float: c_float,
    bool: c_bool,
    str: c_char_p,
    tuple: _ShortVector,
}


@functools.cache
def params_struct(op: str) -> type[Structure]:
    """Return the struct behind the `builtin_data` of an op's nodes."""
    fields = [
        (name, c_int if isinstance(kind, Enum) else _OPTION_TYPES[kind])
        for name, _, kind, _ in OPTIONS[op].fields
    ]
    return type(f"{OPTIONS[op].name}Params", (Structure,), {"_fields_": fields})


def check_layout(context: TfLiteContext) -> None:
    """Check, following no pointer in them, that the tensors lie as `TfLiteTensor` says."""
    for index in range(context.tensors_size):
        tensor = context.tensors[index]
        if not (
            0 <= tensor.type < len(RUNTIME_TYPES)
            and 0 <= tensor.allocation_type < len(Allocation)
            and (tensor.buffer_handle == _NO_BUFFER_HANDLE or tensor.delegate)
        ):
            raise ExecutionError(
                f"this LiteRT lays out tensor {index} in a way that qcompiler does not know; "
                "install a version of ai-edge-litert that qcompiler's requirements allow"
            )


_malloc = CFUNCTYPE(c_void_p, c_size_t)(("malloc", c_library()))
_view_memory = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_ssize_t, c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_READ, _WRITE = 0x100, 0x200


def memory(address: int | None, size: int, *, writable: bool = False) -> memoryview:
    """Return a view of memory that LiteRT owns."""
    if not address:
        return memoryview(bytearray())
    view: memoryview = _view_memory(address, size, _WRITE if writable else _READ)
    return view


def array_bytes(address: int | None) -> memoryview:
    """Return the items of a TfLiteIntArray or a TfLiteFloatArray. A null one is empty."""
    return memory(address + 4, 4 * c_int.from_address(address).value) if address else memory(0, 0)


def ints(address: int | None) -> tuple[int, ...]:
    return tuple(array_bytes(address).cast("i"))


def floats(address: int | None) -> tuple[float, ...]:
    return tuple(array_bytes(address).cast("f"))


def int_array(values: Sequence[int]) -> "ctypes.Array[c_int]":
    """Return a TfLiteIntArray to lend to LiteRT."""
    return (c_int * (len(values) + 1))(len(values), *values)


def owned_int_array(values: Sequence[int]) -> int:
    """Return the address of a TfLiteIntArray for LiteRT to keep and free."""
    return owned_array(bytes(int_array(values))[4:])


def owned_array(items: bytes) -> int:
    """The same for the bytes of any items, ints or floats."""
    content = bytes(c_int(len(items) // 4)) + items
    address: int = _malloc(len(content))
    ctypes.memmove(address, content, len(content))
    return address
