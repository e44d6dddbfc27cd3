"""Values as the tensors that predicates and cost functions see, before any has an address."""

import numpy as np

from qcompiler.passes.qhpi.graph.nodes import Value
from qcompiler.qhpi import AnyLayout, Array, MemLoc, Shape, Signature, Tensor, chunked_layout
from qcompiler.qhpi.layouts import is_flat


def packed(values: Array, layout: AnyLayout) -> Array:
    """Return the read-only bytes of a constant in a layout."""
    run = np.ascontiguousarray(values) if is_flat(layout) else chunked_layout(layout).pack(values)
    data = run.reshape(-1).view(np.uint8)
    data.flags.writeable = False
    return data


class _ConstantTensor(Tensor):
    """Packed only if something reads it, since most weights are not read until they are emitted."""

    __slots__ = ("values",)
    values: Array

    @property
    def _bytes(self) -> Array:
        if self._memory is None:
            self._memory = packed(self.values, self.layout)
        return self._memory

    @property
    def parameter(self) -> tuple[int, ...]:
        return tuple(self.values.ravel().tolist()) if self.is_flat else super().parameter


def unplaced(
    value: Value,
    signature: Signature,
    layout: AnyLayout,
    memory: MemLoc,
    padding: Shape | None = None,
) -> Tensor:
    indirect = signature.is_indirect(layout)
    if value.is_constant:
        constant = _ConstantTensor(value.definition, layout, placement=memory, indirect=indirect)
        constant.values = value.op.detail
        return constant
    return Tensor(value.definition, layout, placement=memory, indirect=indirect, padding=padding)
