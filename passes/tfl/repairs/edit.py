"""The builder that a repair is given: `tfl.Builder`, with the moves that repairs share."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter

from qcompiler.dialects import tfl
from qcompiler.dialects.tfl.types import PackedAttr
from qcompiler.passes.tfl.rewriting import Builder, Operand
from qcompiler.qhpi import Array
from qcompiler.tflite.records import DTYPES, Shape, Sparsity

if TYPE_CHECKING:
    from qcompiler.passes.tfl.repairs.mender import Mender


def shape_of(value: SSAValue) -> Shape:
    return tfl.type_of(value).shape


def element_of(value: SSAValue) -> str:
    return tfl.type_of(value).element


def integers(value: SSAValue | None) -> list[int] | None:
    """Return a parameter's numbers in a flat list, if they are known."""
    known = tfl.values_of(value)
    return None if known is None else [int(number) for number in known.ravel()]


def made_by(value: SSAValue, *ops: str) -> Any:
    """Return the node that gives a value, if it is one of `ops`."""
    owner = value.owner
    return owner if isinstance(owner, tfl.NodeOp) and owner.op in ops else None


def is_widening(cast: Any) -> bool:
    """Tell whether a CAST keeps every value."""
    source, result = (DTYPES.get(element_of(value)) for value in (cast.input, cast.result))
    return source is not None and result is not None and np.can_cast(source, result)


def with_size(shape: Sequence[int], axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def around(shape: Sequence[int], axis: int) -> Shape:
    """Return a shape as three dimensions, with `axis` in the middle."""
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def merged_dimensions(whole: Shape, parts: Sequence[Shape]) -> list[Shape]:
    """Merge the neighbouring dimensions along which the same parts are broadcast."""
    filled = [whole, *((1,) * (len(whole) - len(part)) + part for part in parts)]
    columns = [column for column in zip(*filled, strict=True) if column[0] != 1]
    runs = groupby(columns, lambda column: [size == 1 for size in column])
    sizes = [np.prod(list(run), axis=0).tolist() for _, run in runs] or [[1] * len(filled)]
    return list(zip(*sizes, strict=True))


def without_repeats(values: Array) -> Array:
    """Return the smallest array that broadcasts to these values."""
    for axis in range(values.ndim):
        first = values.take([0], axis)
        values = first if (values == first).all() else values
    return values


def zero_point_of(value: SSAValue) -> int:
    found = tfl.type_of(value).quantization
    return found.zero_points[0] if found else 0


class Deferred:
    """Weights that are worked out when first read, so that trying a repair costs little."""

    sparsity: Sparsity | None = None

    def __init__(self, compute: Callable[[], Array]) -> None:
        self._compute = compute

    @cached_property
    def _values(self) -> Array:
        values = np.ascontiguousarray(self._compute())
        values.flags.writeable = False
        return values

    @property
    def stored(self) -> NDArray[np.uint8]:
        return self._values.reshape(-1).view(np.uint8)

    def dense(self, type_name: str, shape: Shape) -> Array:
        return self._values.reshape(shape)


class Edit(Builder):
    def __init__(self, mender: "Mender", rewriter: PatternRewriter, op: Operation) -> None:
        super().__init__(rewriter, op)
        self.mender, self.rewriter = mender, rewriter

    @property
    def is_fp16(self) -> bool:
        """Whether the target works in fp16."""
        return self.mender.settings.floats and self.mender.settings.precision == "fp16"

    def at(self, op: Operation) -> "Edit":
        """Return a builder for the place in front of another op."""
        return Edit(self.mender, self._rewriter, op)

    def insert(self, op: Operation) -> Operation:
        op.location = self._location
        return self._insert(op)

    def like(self, op: tfl.NodeOp, *operands: Operand, **changes: Any) -> Any:
        """Build `op` again on other operands. `shape` and `element` change its results' types."""
        typed = {k: changes.pop(k) for k in ("shape", "element", "quantization") if k in changes}
        types = [tfl.type_of(result).replace(**typed) for result in op.results]
        fields = {"result": types, "op_version": op.op_version, **op.options, **changes}
        return self.builtin(op.op, *operands, **fields)

    def weights(
        self, kind: tfl.TensorType, compute: Callable[[], Array], key: Hashable
    ) -> SSAValue:
        """A large constant. Those of one `key`, as in several signatures, are stored once."""
        stored = self.mender.weights.setdefault(key, Deferred(compute))
        op = tfl.ConstantOp(result_types=[kind], properties={"value": PackedAttr(stored)})
        op.results[0].name_hint = "weights"
        return self._insert(op).results[0]

    def stored_as(self, like: SSAValue, values: ArrayLike) -> SSAValue:
        """A constant with the type and the scale of another value."""
        kind = tfl.type_of(like)
        return self.constant(values, kind.element, kind.quantization)

    def reshaped(self, x: SSAValue, shape: Sequence[int]) -> SSAValue:
        """It looks through earlier reshapes, and leaves out one that would change nothing."""
        return self.retyped(x, tfl.type_of(x).replace(shape=shape))

    def retyped(self, x: SSAValue, kind: tfl.TensorType) -> SSAValue:
        """Return the same bytes, with another shape or scale."""
        while not is_alike(tfl.type_of(x), kind) and (earlier := made_by(x, "RESHAPE")):
            x = earlier.input
        if is_alike(tfl.type_of(x), kind):
            return x
        is_per_channel = kind.quantization and kind.quantization.per_channel
        known = x.owner.values if isinstance(x.owner, tfl.ConstantOp) else None
        if known is not None and not is_per_channel:
            return self.constant(known.reshape(kind.shape), kind.element, kind.quantization)
        return self.copied(x, kind)

    def copied(self, x: SSAValue, kind: tfl.TensorType) -> SSAValue:
        copy: SSAValue = self.reshape(x, list(kind.shape), result=kind)
        return copy

    def cast_to(self, x: SSAValue, element: str) -> SSAValue:
        """Only for values that `element` holds exactly. So it can undo an earlier widening."""
        earlier = made_by(x, "CAST")
        if earlier and element_of(earlier.input) == element and is_widening(earlier):
            x = earlier.input
        if element_of(x) == element:
            return x
        kind = tfl.TensorType.of(element, shape_of(x))
        if (known := tfl.values_of(x)) is not None:
            return self.constant(known.astype(kind.dtype), element)
        cast: SSAValue = self.cast(x, result=kind)
        return cast

    def sliced(self, x: SSAValue, ranges: Sequence[range]) -> SSAValue:
        """Keep a range of each dimension."""
        backwards = [axis for axis, own in enumerate(ranges) if own.step < 0 and len(own) > 1]
        ranges = [own[::-1] if own.step < 0 else own for own in ranges]
        kind = tfl.type_of(x).replace(shape=map(len, ranges))
        begin = [own.start for own in ranges]
        if any(own.step > 1 and len(own) > 1 for own in ranges):
            end, steps = [own[-1] + 1 for own in ranges], [own.step for own in ranges]
            x = self.strided_slice(x, begin, end, steps, result=kind)
        elif kind.shape != shape_of(x):
            x = self.slice(x, begin, list(kind.shape), result=kind)
        for axis in backwards:
            x = self.reverse_v2(x, [axis], result=kind)
        return x

    def along(self, x: SSAValue, axis: int, kept: range) -> SSAValue:
        return self.sliced(x, [kept if d == axis else range(n) for d, n in enumerate(shape_of(x))])

    def gathered(self, x: SSAValue, axis: int, indices: SSAValue | ArrayLike) -> SSAValue:
        """Take along an axis, with the indices in a flat list. Even steps become a slice."""
        known = tfl.values_of(indices) if isinstance(indices, SSAValue) else np.asarray(indices)
        if known is None:
            assert isinstance(indices, SSAValue)
            flat = self.reshaped(indices, [math.prod(shape_of(indices))])
        else:
            known = known.ravel().astype(np.int32)
            steps, is_inside = np.diff(known), known.size and known.min() >= 0
            step = int(steps[0]) if steps.size else 1
            if is_inside and known.max() < shape_of(x)[axis] and step and (steps == step).all():
                return self.along(x, axis, range(int(known[0]), int(known[-1]) + step, step))
            flat = self.constant(known)
        kind = tfl.type_of(x).replace(shape=with_size(shape_of(x), axis, shape_of(flat)[0]))
        taken: SSAValue = self.gather(x, flat, axis=axis, result=kind)
        return taken

    def joined(self, parts: Sequence[SSAValue], axis: int) -> SSAValue:
        """Concatenate, without the parts that are empty."""
        first, *others = [part for part in parts if 0 not in shape_of(part)] or parts[:1]
        size = sum(shape_of(part)[axis] for part in parts)
        kind = tfl.type_of(first).replace(shape=with_size(shape_of(first), axis, size))
        return self.concatenation(first, *others, axis=axis, result=kind) if others else first

    def padded(self, x: SSAValue, amounts: Sequence[Sequence[int]]) -> SSAValue:
        """Pad with zeros before and after each dimension. A negative amount crops."""
        sizes = zip(shape_of(x), amounts, strict=True)
        x = self.sliced(x, [range(max(-low, 0), n + min(high, 0)) for n, (low, high) in sizes])
        added = np.maximum(amounts, 0)
        kind = tfl.type_of(x).replace(shape=added.sum(axis=1) + shape_of(x))
        return self.pad(x, added.tolist(), result=kind) if added.any() else x

    def permuted(self, x: SSAValue, order: Sequence[int]) -> SSAValue:
        kind = tfl.type_of(x).replace(shape=[shape_of(x)[axis] for axis in order])
        moving = [axis for axis in order if shape_of(x)[axis] != 1]
        if moving == sorted(moving):
            return self.retyped(x, kind)
        moved: SSAValue = self.transpose(x, list(order), result=kind)
        return moved

    def selected(self, condition: SSAValue, x: SSAValue, y: SSAValue) -> SSAValue:
        """On Qualcomm's emulator, a condition that is broadcast over 5 dimensions goes wrong."""
        operands, shapes = [condition, x, y], [*map(shape_of, (condition, x, y))]
        shape = np.broadcast_shapes(*shapes)
        if shape[4:]:
            shape, *shapes = merged_dimensions(shape, shapes)
            operands = [*map(self.reshaped, operands, shapes)]
        chosen: SSAValue = self.select_v2(*operands, shape=shape)
        return chosen

    def _insert(self, op: Operation) -> Operation:
        self.mender.added.append(op)
        return super()._insert(op)


def is_alike(first: tfl.TensorType, second: tfl.TensorType) -> bool:
    """Compare the element, the shape and the scale."""
    return first.data[:3] == second.data[:3]
