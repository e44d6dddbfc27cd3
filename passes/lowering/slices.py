"""Ops that cut pieces out of a tensor."""

from itertools import accumulate, pairwise

from qcompiler.passes.lowering.framework import Rule, Support
from qcompiler.passes.lowering.operands import axis_in, check, integers
from qcompiler.passes.lowering.route import Route, mover
from qcompiler.qhpi import Shape
from qcompiler.tflite.records import Node


def _slice(node: Node, source: Route) -> Route:
    rank = len(source.shape)
    begin, extent = integers(node, 1, rank), integers(node, 2, rank)
    ranges = []
    for start, length, size in zip(begin, extent, source.shape, strict=True):
        stop = size if length == -1 else start + length
        check(node, 0 <= start <= stop <= size, f"{extent} at {begin} is outside {source.shape}")
        ranges.append(range(start, stop))
    return source.take(ranges)


def _is_masked(node: Node, mask: str, entry: int) -> bool:
    return bool(node.options[f"{mask}_mask"] >> entry & 1)


def _strided_slice(node: Node, source: Route) -> Route:
    ranges, shape = strided_ranges(node, source.shape)
    return source.take(ranges).reshape(shape)


def strided_ranges(node: Node, sizes: Shape) -> tuple[list[range], list[int]]:
    """Return what a STRIDED_SLICE takes of each dimension, and its result's shape."""
    begin = integers(node, 1)
    end, strides = integers(node, 2, len(begin)), integers(node, 3, len(begin))
    check(node, len(begin) < 32, f"it has {len(begin)} entries, and its masks hold 31")
    entries = range(len(begin))
    ellipses = [entry for entry in entries if _is_masked(node, "ellipsis", entry)]
    new = [e for e in entries if _is_masked(node, "new_axis", e) and e not in ellipses]
    unnamed = len(sizes) - (len(begin) - len(ellipses) - len(new))
    check(node, len(ellipses) < 2, "it has more than one ellipsis")
    check(node, unnamed >= 0, f"it has more entries than {sizes} has dimensions")

    ranges: list[range] = []
    shape: list[int] = []
    for entry in range(len(begin) + (not ellipses)):
        if entry in new:
            shape.append(1)
        elif entry in ellipses or entry == len(begin):
            whole = sizes[len(ranges) :][:unnamed]
            ranges += map(range, whole)
            shape += whole
        else:
            bounds = (begin[entry], end[entry], strides[entry])
            ranges.append(_indices(node, entry, bounds, sizes[len(ranges)]))
            if not _is_masked(node, "shrink_axis", entry):
                shape.append(len(ranges[-1]))
    return ranges, shape


def _indices(node: Node, entry: int, bounds: Shape, size: int) -> range:
    """Return what one entry takes of a dimension. Bounds wrap and clamp as Python's do."""
    begin, end, stride = bounds
    check(node, stride, "a stride is 0")
    first = None if _is_masked(node, "begin", entry) else begin
    start = slice(first, None, stride).indices(size)[0]
    if _is_masked(node, "shrink_axis", entry):
        check(node, 0 <= start < size, f"the index {begin} is outside a dimension of {size}")
        return range(start, start + 1)
    last = None if _is_masked(node, "end", entry) else end + start * node.options["offset"]
    return range(*slice(first, last, stride).indices(size))


def _pieces(source: Route, axis: int, lengths: list[int]) -> list[Route]:
    bounds = pairwise(accumulate(lengths, initial=0))
    return [source.take_along(axis, range(*pair)) for pair in bounds]


def _split(node: Node, source: Route) -> list[Route]:
    axis, count = axis_in(node, integers(node, 0, 1)[0], len(source.shape)), len(node.outputs)
    size = source.shape[axis]
    check(node, count and not size % count, f"{size} does not split into {count} equal parts")
    return _pieces(source, axis, [size // count] * count)


def _split_v(node: Node, source: Route) -> list[Route]:
    axis = axis_in(node, integers(node, 2, 1)[0], len(source.shape))
    asked, size = integers(node, 1, len(node.outputs)), source.shape[axis]
    lengths = [size - sum(asked) - 1 if length == -1 else length for length in asked]
    fits = asked.count(-1) < 2 and min(lengths, default=-1) >= 0 and sum(lengths) == size
    check(node, fits, f"{size} does not split into {asked}")
    return _pieces(source, axis, lengths)


def _unpack(node: Node, source: Route) -> list[Route]:
    axis, count = axis_in(node, node.options["axis"], len(source.shape)), len(node.outputs)
    check(node, source.shape[axis] == count, f"it gives {source.shape[axis]} results, not {count}")
    shape = source.shape[:axis] + source.shape[axis + 1 :]
    return [piece.reshape(shape) for piece in _pieces(source, axis, [1] * count)]


def _ellipsis_offense(node: Node, _: Support) -> str | None:
    return f"ellipsis_mask is {mask}" if (mask := node.options["ellipsis_mask"]) else None


_NO_ELLIPSIS = Rule(
    "no-ellipsis",
    "A slice must have no ellipsis.",
    "Write x[:, :, 0] in place of x[..., 0].",
    _ellipsis_offense,
)

LOWERINGS = [
    mover("SLICE", _slice, constants=("begin and size", [1, 2])),
    mover(
        "STRIDED_SLICE",
        _strided_slice,
        _NO_ELLIPSIS,
        constants=("begin, end and strides", [1, 2, 3]),
    ),
    mover("SPLIT", _split, data=1, constants=("axis", [0])),
    mover("SPLIT_V", _split_v, constants=("sizes and axis", [1, 2])),
    mover("UNPACK", _unpack),
]
