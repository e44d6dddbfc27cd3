"""What a cost function counts."""

from operator import add
from typing import Annotated, Self

from msgspec import Meta, Struct
from msgspec.structs import astuple

from qcompiler.qhpi.types import ElementType

_Amount = Annotated[int, Meta(ge=0, le=10**18)] | Annotated[float, Meta(ge=0, le=1e18)]
"""Most counts are the integer 0, which takes one byte of a blob."""


class Work(Struct, frozen=True, kw_only=True, array_like=True, omit_defaults=True, gc=False):
    """The work of all of a task's slices together. It adds, and multiplies by a number.

    Each count but the last two is in the unit of the `Machine` rate that has its name. Blobs store
    them by position, so a new one goes last.
    """

    ddr_bytes: _Amount = 0
    """Left at 0, it is every byte of every operand in DDR. State it to read only a part."""
    hvx_copy_bytes: _Amount = 0
    hvx_arithmetic_bytes: _Amount = 0
    hvx_float_bytes: _Amount = 0
    hvx_permute_bytes: _Amount = 0
    hvx_shuffle_runs: _Amount = 0
    hvx_function_elements: _Amount = 0
    hvx_macs: _Amount = 0
    hmx_input_bytes: _Amount = 0
    hmx_output_bytes: _Amount = 0
    hmx_int8_macs: _Amount = 0
    hmx_int16_macs: _Amount = 0
    hmx_fp16_macs: _Amount = 0
    scalar_operations: _Amount = 0
    dma_rows: _Amount = 0
    """The contiguous runs of a transfer."""
    cycles: _Amount = 0
    """Time that no rate changes."""

    @classmethod
    def arithmetic(cls, element: ElementType, nbytes: float) -> Self:
        """Return `nbytes` through one step of vector arithmetic on a type."""
        return cls(hvx_float_bytes=nbytes) if element.is_float else cls(hvx_arithmetic_bytes=nbytes)

    def counts(self) -> dict[str, float]:
        """Return the counts that are not 0."""
        return {n: v for n, v in zip(self.__struct_fields__, astuple(self), strict=True) if v}

    def __add__(self, other: "Work") -> "Work":
        sums = map(add, astuple(self), astuple(other))
        return Work(**dict(zip(self.__struct_fields__, sums, strict=True)))

    def __mul__(self, factor: float) -> "Work":
        return Work(**{name: count * factor for name, count in self.counts().items()})

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return f"Work({', '.join(f'{name}={count:g}' for name, count in self.counts().items())})"
