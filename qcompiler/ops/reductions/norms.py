"""Normalization layers on floats. Statistics are float32, and the result is rounded once.

    q::QNN_RmsNorm    x, gamma, beta, epsilon, [ceiling]  over the last dimension, with no mean
    q::QNN_LayerNorm  x, gamma, beta, epsilon, [ceiling]  over the last dimension
    q::QNN_GroupNorm  x, gamma, beta, epsilon, (groups,)  over a group of channels of a whole image

Each is `(x - mean) / sqrt(variance + epsilon) * gamma + beta`. The last three are constants, and
gamma and beta have one element, or one for each channel. A norm that the model spells out has a
`ceiling`: its squares keep to fp16's range, as on a phone, and its variance ends there. They become

    q::RowNorm    x, affine, (epsilon, whether to take the mean off, the ceiling or 0)
    q::GroupNorm  x, affine, (epsilon, the channels of a group, 0)

where `affine` is FLOAT32 (1, 1, 2, channels), with gamma above beta. If what shares a mean does not
fit in TCM, they become reductions and elementwise ops instead.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from qcompiler.ops.common import PARAMETER, in_tcm, require
from qcompiler.ops.native import native_call
from qcompiler.ops.pixels import (
    BLOCK_BYTES,
    BLOCKED,
    LANES,
    Definition,
    image,
    padded_size,
    pixel_block,
    result_image,
    room,
    vector_kernel,
)
from qcompiler.ops.reductions.reduce import Combine, Finish, Plan, reduction
from qcompiler.ops.reductions.rows import LONGEST_NATIVE_ROW, rows_fit_in_blocks, whole_rows
from qcompiler.qhpi import (
    NO_TILING,
    Array,
    ElementType,
    Kernel,
    Layout,
    NativeCall,
    Op,
    OpInfo,
    OpRef,
    OutputDef,
    PrecomputeFunction,
    Predicate,
    RuntimeHandle,
    Shape,
    Tensor,
    Work,
    fp16,
)

_WIDE = ElementType.FLOAT32
_PUBLIC = "x, gamma, beta, epsilon"
_OF_ROWS = f"{_PUBLIC}, ceiling?"


def _standardized(
    values: Array, axes: Shape, epsilon: float, is_centred: bool = True, ceiling: float = 0
) -> Array:
    if is_centred:
        values = values - values.mean(axes, keepdims=True)
    squares = np.square(values)
    if ceiling:  # Adding a half leaves a multiple of fp16's smallest step.
        squares = np.minimum((squares + 0.5) - 0.5, fp16.MAX)
    variance = np.minimum(squares.mean(axes, keepdims=True), ceiling or np.inf)
    return np.asarray(values / np.sqrt(variance + epsilon))


def row_norm(_: Tensor, inputs: Sequence[Tensor]) -> Array:
    x, affine, settings = (tensor.read_real() for tensor in inputs)
    (gamma, beta), (epsilon, is_centred, ceiling) = affine[0, 0], settings.ravel()
    return np.asarray(_standardized(x, (-1,), epsilon, is_centred, ceiling) * gamma + beta)


def group_norm(_: Tensor, inputs: Sequence[Tensor]) -> Array:
    x, affine, settings = (tensor.read_real() for tensor in inputs)
    (gamma, beta), (epsilon, depth, _) = affine[0, 0], settings.ravel()
    groups = x.reshape(len(x), -1, x.shape[3] // int(depth), int(depth))
    return np.asarray(_standardized(groups, (1, 3), epsilon).reshape(x.shape) * gamma + beta)


def _affine(op: Op) -> OpRef:
    x, gamma, beta, epsilon = op.inputs[:4]
    channels, result = x.shape[-1], op.outputs[0]
    require(x.type.is_float and x.definition == result, f"{op.name} keeps a float's type and shape")
    for value, most in ((gamma, channels), (beta, channels), (epsilon, 1)):
        fits = value.is_constant and value.type.is_float and value.definition.size in (1, most)
        require(fits, f"{op.name} needs constants for gamma, beta and epsilon")
    rows = [np.broadcast_to(value.data.ravel(), channels) for value in (gamma, beta)]
    return op.create_constant(np.array(rows, np.float32))


def _whole(op: Op, name: str, affine: OpRef, *rest: float) -> OpRef:
    settings = op.create_constant(np.array([op.inputs[3].data.item(), *rest], np.float32))
    return op.create(name, [op.inputs[0], affine, settings], op.outputs).reference()


def _rewrite_rows(is_centred: bool, op: Op) -> OpRef:
    affine, x = _affine(op), op.inputs[0]
    if 2 * x.shape[-1] * (x.type.size + _WIDE.size) <= room(op):
        ceiling = op.inputs[4].data.item() if len(op.inputs) > 4 else 0
        return _whole(op, "q::RowNorm", affine, is_centred, ceiling)
    return _in_steps(op, affine, (math.prod(x.shape[:-1]), 1, 1, x.shape[-1]), is_centred)


def _rewrite_groups(op: Op) -> OpRef:
    require(len(op.inputs[0].shape) == 4, f"{op.name} takes an image")
    affine, x, (groups,) = _affine(op), op.inputs[0], op.inputs[4].parameter
    batch, height, width, channels = x.shape
    require(groups > 0 and channels % groups == 0, f"{groups} groups do not divide {channels}")
    depth = channels // groups
    if 2 * _bundle(channels, depth) * (height * width * x.type.size + _WIDE.size) <= room(op):
        return _whole(op, "q::GroupNorm", affine, depth, 0)
    return _in_steps(op, affine, (batch, height * width, groups, depth), True)


def _in_steps(op: Op, affine: OpRef, shape: Shape, is_centred: bool) -> OpRef:
    """Seen in `shape`, the input shares its statistics along dimensions 1 and 3."""
    op.note("what shares a mean does not fit in TCM, so its statistics are passes of their own")
    (x, _, _, epsilon), cells = op.inputs[:4], shape[1] * shape[3]
    wide, per_group = OutputDef(_WIDE, shape), OutputDef(_WIDE, (shape[0], 1, shape[2], 1))

    def make(name: str, result: OutputDef, *inputs: OpRef) -> OpRef:
        return op.create(f"q::QNN_{name}", inputs, [result]).reference()

    def mean(value: OpRef) -> OpRef:
        return reduction(op, value, per_group, Plan(Combine.SUM, Finish.DIVIDE, cells))

    y = make("Cast", wide, make("Reshape", x.definition.with_shape(shape), x))
    if is_centred:
        y = make("Subtract", wide, y, mean(y))
    floor = op.create_constant(epsilon.data.astype(np.float32).ravel())
    scale = make("Rsqrt", per_group, make("Add", per_group, mean(make("Square", wide, y)), floor))
    gamma, beta = (op.create_constant(row.reshape(shape[2:])) for row in affine.data[0, 0])
    y = make("Add", wide, make("Multiply", wide, make("Multiply", wide, y, scale), gamma), beta)
    return make("Reshape", op.outputs[0], make("Cast", x.definition.with_shape(shape), y))


def _bundle(channels: int, depth: int) -> int:
    """Return the fewest channels that are whole groups and whole blocks."""
    return min(math.lcm(depth, LANES), channels)


def _bundle_of(op: Op) -> int:
    return _bundle(op.outputs[0].shape[3], int(op.inputs[2].data.flat[1]))


def _images_fit_in_blocks(op: Op, _: Sequence[Tensor]) -> bool:
    x = op.inputs[0]
    sizes = zip((*x.shape[1:3], _bundle_of(op)), (*pixel_block(x.type), LANES), strict=True)
    return 2 * math.prod(-(-size // side) for size, side in sizes) * BLOCK_BYTES <= room(op)


def _build_tile(op: Op, start: Shape, extent: Shape) -> Op:
    x, affine, settings = op.inputs
    own = affine.slice((0, 0, 0, start[-1]), (1, 1, 2, extent[-1]))
    inputs = [x.slice(start, extent), own, settings]
    return op.create(op.name, inputs, [op.outputs[0].with_shape(extent)])


def _bind(
    function: str, handle: RuntimeHandle, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
) -> NativeCall | None:
    (result,), (x, affine, settings) = outputs, inputs
    channels = x.shape[-1]
    require(x.shape == result.shape, "a normalization changes the shape")
    require(affine.shape == (1, 1, 2, channels), "a normalization lacks gamma or beta")
    require(settings.type == _WIDE and settings.nbytes == 12, "a normalization lacks its settings")
    epsilon, setting, ceiling = settings.read().ravel().tolist()
    if function == "group_norm":
        require(setting >= 1 and channels % setting == setting % 1 == 0, "groups are uneven")
    if channels > LONGEST_NATIVE_ROW:
        return None
    fields = *image(x), *result_image(result), affine.address, epsilon, setting, ceiling
    return native_call(handle, "rows", f"{function}_{x.type.name.lower()}", *fields)


def _cost(handle: RuntimeHandle, inputs: Sequence[Tensor]) -> Work:
    """A pass for each statistic and one to scale, in float32, and a root for each row."""
    x, passes = inputs[0], 2 + bool(inputs[2].read().flat[1])
    roots = Work(hvx_function_elements=math.prod(x.shape[:-1]))
    return roots + Work.arithmetic(_WIDE, passes * padded_size(x) * _WIDE.size)


def _kernels(definition: Definition, fits_in_blocks: Predicate) -> Iterator[Kernel]:
    bind: PrecomputeFunction = partial(_bind, definition.__name__)
    for element in (ElementType.FLOAT16, _WIDE):
        for layout in (*BLOCKED[element], Layout.FLAT_6):
            is_blocked = layout != Layout.FLAT_6
            inputs = [in_tcm(element, layout, is_blocked), in_tcm(_WIDE), PARAMETER]
            fits = fits_in_blocks if is_blocked else None
            yield vector_kernel(definition, inputs, in_tcm(element, layout), _cost, bind, fits)


OPS = [
    OpInfo("QNN_RmsNorm", inputs=_OF_ROWS, early_rewrite=partial(_rewrite_rows, False)),
    OpInfo("QNN_LayerNorm", inputs=_OF_ROWS, early_rewrite=partial(_rewrite_rows, True)),
    OpInfo("QNN_GroupNorm", inputs=f"{_PUBLIC}, groups", early_rewrite=_rewrite_groups),
    OpInfo(
        "RowNorm",
        [*_kernels(row_norm, rows_fit_in_blocks(3))],
        inputs="x, affine, settings",
        shape_required=whole_rows,
        build_tile=_build_tile,
    ),
    OpInfo(
        "GroupNorm",
        [*_kernels(group_norm, _images_fit_in_blocks)],
        inputs="x, affine, settings",
        shape_required=lambda op: (1, NO_TILING, NO_TILING, _bundle_of(op)),
        build_tile=_build_tile,
    ),
]
