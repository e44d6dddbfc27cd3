"""The tensors that kernels, predicates and cost functions see."""

import math
from collections.abc import Sequence
from copy import copy
from typing import Any, overload

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from qcompiler.errors import PackageError
from qcompiler.qhpi.fp16 import as_ieee, convert
from qcompiler.qhpi.layouts import AnyLayout, chunked_layout, is_flat
from qcompiler.qhpi.types import Array, ElementType, MemLoc, OutputDef, QuantParameters, Shape


class Tensor:
    """A view of planned memory, in a planned layout.

    A direct tensor is one run of bytes of `memory`, from `offset`. An indirect one has
    `block_offsets` instead, an array with an entry for each block along each dimension.
    While a graph is prepared there is no memory yet: only constants can be read.
    """

    __slots__ = (
        *("_base", "_block_offsets", "_memory", "_offset", "definition"),
        *("is_indirect", "layout", "padding", "placement"),
    )

    def __init__(
        self,
        definition: OutputDef,
        layout: AnyLayout,
        *,
        placement: MemLoc = MemLoc.TCM_ONLY,
        indirect: bool = False,
        padding: Shape | None = None,
        memory: Array | None = None,
        base: int = 0,
        offset: int = 0,
        block_offsets: Array | None = None,
    ) -> None:
        self.definition = definition
        self.layout = layout
        self.placement = placement
        self.is_indirect = indirect
        self.padding = padding or (0,) * len(definition.shape)
        """Where the first element lies inside the first block."""
        self._memory = memory
        self._base = base  # The address of `memory`, if known: NumPy is slow to tell.
        self._offset = offset
        self._block_offsets = block_offsets

    def __repr__(self) -> str:
        return f"Tensor({self.definition}, {self.layout!r}, padding={self.padding})"

    @property
    def shape(self) -> Shape:
        return self.definition.shape

    @property
    def type(self) -> ElementType:
        return self.definition.type

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.definition.type.dtype

    @property
    def quant(self) -> QuantParameters:
        return self.definition.quant

    @property
    def is_flat(self) -> bool:
        return is_flat(self.layout)

    @property
    def padded_shape(self) -> Shape:
        """The allocated shape: `shape` after `padding`, rounded up to whole blocks."""
        if self.is_flat or not self.type.size:
            return self.shape
        return chunked_layout(self.layout).padded_shape(self.shape, self.padding)

    @property
    def nbytes(self) -> int:
        """The bytes of `padded_shape`."""
        return math.prod(self.padded_shape) * self.type.size

    @property
    def block_shape(self) -> Shape:
        """The extent of one block, or zeros for a layout without blocks."""
        if self.is_flat or not self.type.size or chunked_layout(self.layout).block_size == 1:
            return (0,) * len(self.shape)
        return chunked_layout(self.layout).chunk

    @property
    def block_table(self) -> Sequence[Array]:
        """A view of each block, such as (8, 8, 32) for CROUTON_8. Empty for a direct tensor."""
        return _BlockTable(self) if self.is_indirect else ()

    @property
    def raw_data(self) -> Array | None:
        """A view of a direct tensor: in `shape` if it is flat, else one run. None if indirect."""
        return None if self.is_indirect or not self.type.size else self._run()

    @property
    def parameter(self) -> tuple[int, ...]:
        """The integers of a parameter, as `Op.create_parameter` took them."""
        return tuple(self._run().ravel().tolist())

    def with_quant(self, quant: QuantParameters) -> "Tensor":
        """Return the same memory under another quantization, for a stage of a fused kernel."""
        other = copy(self)
        other.definition = self.definition._replace(quant=quant)
        return other

    def read(self) -> Array:
        """Return the stored values in `shape`, whatever the layout. Do not write to them.

        NumPy's float16 ends at 65,504, so an fp16 value past that comes as an infinity.
        """
        stored = self.read_bits()
        return as_ieee(stored) if stored.dtype == np.float16 else stored

    def read_bits(self) -> Array:
        """Like `read`, for an op that only moves data: every fp16 value keeps its bits."""
        if self.is_flat or not self.type.size:
            return self._run()
        layout = chunked_layout(self.layout)
        if self._block_offsets is None:
            return layout.unpack(self._run(), self.shape, self.padding)
        windows = sliding_window_view(self._bytes, layout.block_size * self.type.size)
        return layout.unpack(windows[self._table()].view(self.dtype), self.shape, self.padding)

    def write(self, values: ArrayLike, start: Shape | None = None) -> None:
        """Store values over the whole tensor, or over the box that begins at `start`."""
        values = convert(values, self.dtype) if self.type.is_float else np.asarray(values)
        if start is None:
            start, values = (0,) * len(self.shape), np.broadcast_to(values, self.shape)
        elif not len(start) == values.ndim == len(self.shape) or not all(
            0 <= at <= size - n for at, n, size in zip(start, values.shape, self.shape, strict=True)
        ):
            raise IndexError(f"a box of {values.shape} at {start} does not fit in {self.shape}")
        box = tuple(slice(at, at + size) for at, size in zip(start, values.shape, strict=True))
        if self.is_flat:
            self._run()[box] = values
        elif values.shape == self.shape and self._block_offsets is None:
            self._run()[:] = chunked_layout(self.layout).pack(values.astype(self.dtype, copy=False))
        else:
            self._elements()[self._element_indices(box)] = values

    def read_real(self) -> Array:
        """Return the real values that the tensor stands for, as float32."""
        return self._to_real(self.read_bits())

    def write_real(self, values: ArrayLike, start: Shape | None = None) -> None:
        """Like `write`, for real values: integers round them, and quantized ones saturate."""
        real = np.asarray(values)
        if self.type.is_quantized:
            real = self.quant.quantize(real, self.dtype)
        elif real.dtype.kind == "f" and not self.type.is_float:
            real = np.rint(real)
        self.write(real, start)

    def get(self, *index: int) -> float:
        """Return the real value of one element."""
        box = tuple(slice(at, at + 1) for at in self._checked(index))
        stored = self._run()[box] if self.is_flat else self._elements()[self._element_indices(box)]
        return float(self._to_real(np.asarray(stored)).item())

    def set(self, *index: int, value: float) -> None:
        """Store a real value in one element."""
        self.write_real(np.full((1,) * len(index), value), self._checked(index))

    @property
    def address(self) -> int:
        """The host address of a direct tensor, for a native call."""
        return (self._base or int(self._bytes.__array_interface__["data"][0])) + self._offset

    @property
    def block_addresses(self) -> Array:
        """The host address of each block, indexed by dimension, for a native call."""
        return np.add(self._grid(), self.address - self._offset)

    @property
    def _bytes(self) -> Array:
        if self._memory is None:
            if not self.type.size:
                raise PackageError("this tensor is SHAPE_ONLY, so it has no data")
            raise PackageError("this tensor has no data yet: only constants do before a run")
        return self._memory

    def _run(self) -> Array:
        memory = self._bytes
        shape = self.shape if self.is_flat else (math.prod(self.padded_shape),)
        return np.ndarray(shape, self.dtype, memory, self._offset)

    def _grid(self) -> Array:
        if self._block_offsets is not None:
            return self._block_offsets
        layout = chunked_layout(self.layout)
        return self._offset + block_offsets(layout, self.definition)

    def _table(self) -> Array:
        return np.ravel(self._grid().transpose(chunked_layout(self.layout).table_order))

    def _elements(self) -> Array:
        return np.ndarray(self._bytes.size // self.type.size, self.dtype, self._bytes)

    def _element_indices(self, box: tuple[slice, ...]) -> Array:
        layout = chunked_layout(self.layout)
        tables = layout.offsets(self.shape, self.padding)
        offsets = np.asarray(sum(np.ix_(*(t[part] for t, part in zip(tables, box, strict=True)))))
        if self._block_offsets is None:
            return np.asarray(offsets + self._offset // self.type.size)
        block, within = np.divmod(offsets, layout.block_size)
        return np.asarray(self._table()[block] // self.type.size + within)

    def _to_real(self, stored: Array) -> Array:
        if self.type.is_quantized:
            return self.quant.dequantize(stored)
        return np.array(convert(stored, np.float32))

    def _checked(self, index: Shape) -> Shape:
        if len(index) != len(self.shape) or not all(
            0 <= at < size for at, size in zip(index, self.shape, strict=True)
        ):
            raise IndexError(f"{index} is outside a tensor of shape {self.shape}")
        return index


def block_offsets(layout: AnyLayout, definition: OutputDef) -> Array:
    """Return the byte offset of each block of a contiguous tensor, indexed by dimension."""
    chunked = chunked_layout(layout)
    grid, order = chunked.grid(definition.shape), chunked.table_order
    step = chunked.block_size * definition.type.size
    table = np.arange(0, math.prod(grid) * step, step).reshape([grid[dim] for dim in order])
    return table.transpose([order.index(dim) for dim in range(len(order))])


class _BlockTable(Sequence[Array]):
    """Views made on demand, so that a cost function can take the length without any memory."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._layout = chunked_layout(tensor.layout)
        self._offsets: list[int] = []

    def __len__(self) -> int:
        return math.prod(self._layout.grid(self._tensor.shape, self._tensor.padding))

    @overload
    def __getitem__(self, index: int) -> Array: ...
    @overload
    def __getitem__(self, index: slice) -> list[Array]: ...
    def __getitem__(self, index: int | slice) -> Array | list[Array]:
        if isinstance(index, slice):
            return [self[at] for at in range(len(self))[index]]
        tensor = self._tensor
        self._offsets = self._offsets or tensor._table().tolist()
        digits = self._layout.block_digits
        return np.ndarray(digits, tensor.dtype, tensor._bytes, self._offsets[index])
