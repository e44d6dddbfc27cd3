"""Signatures and checks that the op families share."""

from qcompiler.errors import PackageError
from qcompiler.qhpi import AnyLayout, ElementType, Layout, MemLoc, Signature, Storage

PARAMETER = Signature(ElementType.ANY, Layout.FLAT_6, Storage.DIRECT, MemLoc.DDR_ONLY)
"""A small constant, which stays in DDR, where precomputation can read it."""


def in_tcm(
    element: ElementType, layout: AnyLayout = Layout.FLAT_6, allow_padding: bool = False
) -> Signature:
    """An operand in TCM: flat and of any rank, or else in blocks."""
    return Signature(element, layout, Storage.DIRECT_OR_INDIRECT, MemLoc.TCM_ONLY, allow_padding)


def anywhere(element: ElementType) -> Signature:
    """A flat operand that stays in DDR if it is a constant or too large for TCM."""
    return Signature(element, Layout.FLAT_6, Storage.DIRECT, MemLoc.DDR_OR_TCM)


def lane_bytes(element: ElementType) -> int:
    """Return the room that an element takes in a vector while it is summed or rescaled."""
    return 4 if element.is_quantized else element.size


def require(condition: object, what: str) -> None:
    """Refuse operands that would take a C kernel outside them. A blob may hold anything."""
    if not condition:
        raise PackageError(f"the operands are inconsistent: {what}")
