"""Ops that move elements and compute nothing. Stored values pass through, whatever the output's
quantization.

    q::QNN_Reshape       x
    q::QNN_Transpose     x, permutation
    q::QNN_DepthToSpace  x, (block height, block width)
    q::QNN_SpaceToDepth  x, (block height, block width)
    q::QNN_StridedSlice  x, (begin, end, stride) for each dimension, as `range` takes them
    q::QNN_Tile          x, multiples
    q::QNN_Concat        x..., (axis,)

Each becomes a view, or `q::Rearrange` (x, an encoded `IndexMap`). A run of them merges into one.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import product

from qcompiler.ops.common import PARAMETER, in_tcm, require
from qcompiler.ops.movement.index_map import Axis, Digit, IndexMap
from qcompiler.ops.movement.move_plan import Addressing, irregularity
from qcompiler.ops.movement.moves import BLOCKED_LAYOUTS, Move, bind_moves, write_share
from qcompiler.ops.pixels import LANES, packed_weights, pixel_runs
from qcompiler.qhpi import (
    ElementType,
    Kernel,
    Layout,
    NativeCall,
    Op,
    OpInfo,
    OpRef,
    OutputDef,
    Resource,
    RuntimeHandle,
    Shape,
    Signature,
    Tensor,
    Work,
)

_NAME = "q::Rearrange"
_VECTOR_BYTES = 128
_MOST_IRREGULARITY = 256
_SMALL_BOXES_IN_TCM = 32
_SPARSE = 4
_MOST_BANDS = 64
_MOST_NEIGHBOURS = 32
_TCM_BYTES_PER_NEIGHBOUR = 16 << 10

_decode = lru_cache(maxsize=1024)(IndexMap.decode)


def rearranged(op: Op, source: OpRef, index_map: IndexMap, result: OutputDef) -> OpRef:
    """Make the `q::Rearrange` that applies a map, with the type and quantization of `result`."""
    inputs = [source, op.create_parameter(*index_map.encode())]
    return op.create(_NAME, inputs, [result.with_shape(index_map.shape)]).reference()


def _map_of(op: Op) -> IndexMap:
    return _decode(op.inputs[1].parameter, op.inputs[0].shape, op.outputs[0].shape)


def move_of(value: OpRef) -> tuple[OpRef, IndexMap] | None:
    """Return the source and the map of a value that is a rearrangement."""
    return (value.op.inputs[0], _map_of(value.op)) if value.op.name == _NAME else None


def repeats(value: OpRef, dim: int) -> list[tuple[int, bool]]:
    """Return the radices of a rearranged dimension, each with whether it only repeats values."""
    if value.op.name != _NAME or (axis := _map_of(value.op).axes[dim]).size != axis.span:
        return []
    return [(digit.radix, not digit.stride) for digit in axis.digits]


def mapped(op: Op, source: OpRef, index_map: IndexMap, like: OutputDef | None = None) -> OpRef:
    """Apply a map with as little work as will do: at compile time, as a view, or in one pass."""
    result = (like or source.definition).with_shape(index_map.shape)
    while (move := move_of(source)) and (merged := move[1].then(index_map)):
        if index_map.is_box and source.definition == result:
            break
        source, index_map = move[0], merged
    if index_map.is_box and source.quant == result.quant:
        whole = source.shape == result.shape
        return source if whole else source.slice(index_map.origin, result.shape)
    if source.is_constant and result.size <= source.definition.size:
        return op.create_constant(index_map.apply(source.data), result)
    return rearranged(op, source, index_map, result)


def _simplest(op: Op, source: OpRef, index_map: IndexMap) -> OpRef:
    # A reshape adds no work to the move that it merges with, so the time is not its own.
    is_minor = op.name == "q::QNN_Reshape" and move_of(source)
    value = mapped(source.op if is_minor else op, source, index_map, op.outputs[0])
    if value is source or not (move_of(value) or value.is_constant):
        op.note("moves no data: its result is a view of an earlier tensor")
    elif (move := move_of(value)) and move[0] is not source:
        op.note("merged with the rearrangement before it")
    return value


def _check_result(op: Op, shape: Shape) -> None:
    result = op.outputs[0]
    require(op.inputs[0].type == result.type, f"{op.name} cannot change the element type")
    require(shape == result.shape, f"{op.name} gives the shape {shape}, not {result.shape}")


def _reshape(op: Op) -> OpRef:
    source, shape = op.inputs[0], op.outputs[0].shape
    _check_result(op, shape)
    require(source.definition.size == math.prod(shape), "a reshape changes the number of elements")
    if source.is_constant:
        return op.create_constant(source.data.reshape(shape), op.outputs[0])
    for index_map in _reshaping(source.shape, shape):
        source = _simplest(op, source, index_map)
    return source


@lru_cache(maxsize=1024)
def _reshaping(source: Shape, shape: Shape) -> tuple[IndexMap, ...]:
    """One map, or two if the shapes have no digits in common, as with 6 x 4 and 4 x 6."""
    row = Axis.of(*((size, dim, 1) for dim, size in enumerate(source)))
    flatten = IndexMap((0,) * len(source), (Axis.of(),) * 3 + (row,))
    axes = (Axis.of((size, 3, math.prod(shape[dim + 1 :]))) for dim, size in enumerate(shape))
    split = IndexMap((0,) * 4, tuple(axes))
    return (direct,) if (direct := flatten.then(split)) else (flatten, split)


def _transpose(shape: Shape, permutation: Shape) -> IndexMap:
    require(sorted(permutation) == list(range(len(shape))), f"{permutation} is no permutation")
    return IndexMap((0,) * len(shape), tuple(Axis.of((shape[d], d, 1)) for d in permutation))


def _depth_to_space(shape: Shape, block: Shape) -> IndexMap:
    require(len(shape) == 4 and len(block) == 2 and min(block) > 0, f"{block} is no block")
    (batch, height, width, depth), (high, wide) = shape, block
    depth, rest = divmod(depth, high * wide)
    require(not rest, f"the block {block} does not divide the depth of {shape}")
    rows = Axis.of((height, 1, 1), (high, 3, wide * depth))
    columns = Axis.of((width, 2, 1), (wide, 3, depth))
    return IndexMap((0,) * 4, (Axis.of((batch, 0, 1)), rows, columns, Axis.of((depth, 3, 1))))


def _space_to_depth(shape: Shape, block: Shape) -> IndexMap:
    require(len(shape) == 4 and len(block) == 2 and min(block) > 0, f"{block} is no block")
    (batch, height, width, depth), (high, wide) = shape, block
    require(not (height % high or width % wide), f"the block {block} does not divide {shape}")
    rows, columns = Axis.of((height // high, 1, high)), Axis.of((width // wide, 2, wide))
    channels = Axis.of((high, 1, 1), (wide, 2, 1), (depth, 3, 1))
    return IndexMap((0,) * 4, (Axis.of((batch, 0, 1)), rows, columns, channels))


def _strided_slice(shape: Shape, ranges: Shape) -> IndexMap:
    require(len(ranges) == 3 * len(shape) and all(ranges[2::3]), f"{ranges} are no ranges")
    taken = [range(*ranges[3 * dim : 3 * dim + 3]) for dim in range(len(shape))]
    axes = (Axis.of((len(indices), dim, indices.step)) for dim, indices in enumerate(taken))
    index_map = IndexMap(ranges[::3], tuple(axes))
    require(all(taken) and index_map.fits(shape), f"{ranges} are empty or outside {shape}")
    return index_map


def _tile(shape: Shape, multiples: Shape) -> IndexMap:
    require(len(multiples) == len(shape) and min(multiples) > 0, f"{multiples} are no multiples")
    axes = (Axis.of((multiples[dim], 0, 0), (size, dim, 1)) for dim, size in enumerate(shape))
    return IndexMap((0,) * len(shape), tuple(axes))


def _by_map(name: str, parameter: str, make_map: Callable[[Shape, Shape], IndexMap]) -> OpInfo:
    def rewrite(op: Op) -> OpRef:
        index_map = make_map(op.inputs[0].shape, op.inputs[1].parameter)
        _check_result(op, index_map.shape)
        return _simplest(op, op.inputs[0], index_map)

    return OpInfo(name, inputs=("x", parameter), early_rewrite=rewrite)


def _concat(op: Op) -> OpRef:
    return op.concat(op.inputs[-1].parameter[0], op.inputs[:-1])


def _shape_required(op: Op) -> Shape:
    """Keep neighbours in the source together, wherever a transpose takes its last dimension."""
    source, room = op.inputs[0], _tiling_bytes(op)
    last = max((dim for dim, size in enumerate(source.shape) if size > 1), default=0)
    most = min(max(room // _TCM_BYTES_PER_NEIGHBOUR, 1), _MOST_NEIGHBOURS)
    *slower, _ = _map_of(op).axes
    is_last = ([(dim, abs(stride)) for _, dim, stride in a.digits] == [(last, 1)] for a in slower)
    return (*(1 << most.bit_length() - 1 if is_so else 1 for is_so in is_last), 1)


def _build_tile(op: Op, start: Shape, extent: Shape) -> OpRef:
    index_map = _map_of(op).crop(start, extent)
    corner, reach = index_map.bounds()
    source, index_map = op.inputs[0].slice(corner, reach), index_map.relative_to(corner)
    if source.definition.nbytes > _tiling_bytes(op) // _SMALL_BOXES_IN_TCM:
        for dim, axis in enumerate(index_map.axes):
            # A short tile that wraps from one row of the source to the next needs neither whole.
            if axis.span > 2 * axis.size:
                head = -axis.first % axis.places[0] or axis.places[0]
                parts = (
                    _build_tile(op, _with(start, dim, start[dim] + at), _with(extent, dim, size))
                    for at, size in ((0, head), (head, axis.size - head))
                )
                return op.concat(dim, list(parts))
        for dim in range(len(reach)):
            source, index_map = _without_gaps(op, source, index_map, dim)
    return rearranged(op, source, index_map, op.outputs[0])


def _without_gaps(op: Op, source: OpRef, index_map: IndexMap, dim: int) -> tuple[OpRef, IndexMap]:
    """Where a map reads a few bands that lie far apart, join those and leave out the rest."""
    digits = (digit for axis in index_map.axes for digit in axis.digits if digit.dim == dim)
    widest = max(digits, key=lambda digit: abs(digit.stride), default=Digit(1, dim, 0))
    pitch = abs(widest.stride)
    band = source.shape[dim] - (widest.radix - 1) * pitch
    if pitch < _SPARSE * band or widest.radix > _MOST_BANDS:
        return source, index_map
    corner, extent = (0,) * len(source.shape), _with(source.shape, dim, band)
    bands = [source.slice(_with(corner, dim, n * pitch), extent) for n in range(widest.radix)]
    closer = widest._replace(stride=widest.stride // pitch * band)
    axes = tuple(
        axis._replace(digits=tuple(closer if digit == widest else digit for digit in axis.digits))
        for axis in index_map.axes
    )
    skipped, within = divmod(index_map.origin[dim], pitch)
    origin = _with(index_map.origin, dim, skipped * band + within)
    return op.concat(dim, bands), IndexMap(origin, axes)


def _tiling_bytes(op: Op) -> int:
    return op.option_int("tcm_size_for_tiling") or 0


def _with(shape: Shape, dim: int, size: int) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])


def _move(output: Tensor, inputs: Sequence[Tensor]) -> Move:
    index_map = _decode(inputs[1].parameter, inputs[0].shape, output.shape)
    return Move(inputs[0], index_map, (0,) * len(output.shape))


def rearrange(handle: RuntimeHandle, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    write_share(handle, outputs[0], [_move(outputs[0], inputs)])


def _bind(
    handle: RuntimeHandle, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
) -> NativeCall | None:
    return bind_moves(handle, outputs[0], [_move(outputs[0], inputs)])


def _cost(handle: RuntimeHandle, inputs: Sequence[Tensor]) -> Work:
    source, output = inputs[0], handle.outputs[0]
    axes = _move(output, inputs).index_map.axes
    digits = [digit for axis in axes for digit in axis.digits]
    run = 1
    while digits and digits[-1].stride * math.prod(source.shape[digits[-1].dim + 1 :]) == run:
        run *= digits.pop().radix
    # Each stage of a network of vector shuffles doubles the runs, until they fill a vector.
    stages = max(math.ceil(math.log2(_VECTOR_BYTES / (run * output.type.size))), 0)
    moved = (source.nbytes + output.nbytes) / 2
    last = len(source.shape) - 1
    if all((d.dim == last) == (axis is axes[-1]) for axis in axes for d in axis.digits):
        stages = min(stages, 1)  # Channels that stay in their pixel are permuted in one step.
    runs = 0.0
    if not (source.is_flat and output.is_flat):  # Blocks are taken apart or filled pixel by pixel.
        runs = max(
            pixel_runs(source), min(pixel_runs(output), output.definition.nbytes / min(run, LANES))
        )
    return Work(hvx_copy_bytes=moved, hvx_permute_bytes=stages * moved, hvx_shuffle_runs=runs)


def _kernel(element: ElementType, source: Layout, result: Signature) -> Kernel:
    def is_regular(op: Op, inputs: Sequence[Tensor]) -> bool:
        sides = map(Addressing.of, (inputs[0], Tensor(op.outputs[0], result.layout)))
        return irregularity(*sides, _map_of(op)) <= _MOST_IRREGULARITY

    is_flat = source == result.layout == Layout.FLAT_6
    return Kernel(
        rearrange,
        [in_tcm(element, source, allow_padding=source != Layout.FLAT_6), PARAMETER],
        [result],
        Resource.HVX,
        multithreaded=True,
        cost=_cost,
        predicate=None if is_flat else is_regular,
        precompute=_bind,
    )


def _kernels() -> Iterator[Kernel]:
    yield _kernel(ElementType.ANY, Layout.FLAT_6, in_tcm(ElementType.ANY))
    for element, blocked in BLOCKED_LAYOUTS.items():
        layouts = (Layout.FLAT_6, *blocked)
        for source, result in product(layouts, repeat=2):
            if not source == result == Layout.FLAT_6:
                yield _kernel(element, source, in_tcm(element, result))
        # The right operand of a product, such as attention's keys, is packed as it is moved.
        yield from (_kernel(element, source, packed_weights(element)) for source in layouts)


OPS = [
    OpInfo(
        "Rearrange",
        [*_kernels()],
        inputs="x, index_map",
        shape_required=_shape_required,
        build_tile=_build_tile,
    ),
    OpInfo("QNN_Reshape", inputs="x", early_rewrite=_reshape),
    OpInfo("QNN_Concat", inputs="parts..., axis", early_rewrite=_concat),
    _by_map("QNN_Transpose", "permutation", _transpose),
    _by_map("QNN_DepthToSpace", "block", _depth_to_space),
    _by_map("QNN_SpaceToDepth", "block", _space_to_depth),
    _by_map("QNN_StridedSlice", "ranges", _strided_slice),
    _by_map("QNN_Tile", "multiples", _tile),
]
