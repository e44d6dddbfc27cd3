"""The C convolutions against their NumPy twins, on scattered blocks with poisoned padding."""

import ctypes
import math

import numpy as np
import pytest

from qcompiler.errors import PackageError
from qcompiler.ops.arithmetic.requantize import scaling_table
from qcompiler.ops.convolution import dot, im2col
from qcompiler.ops.convolution import kernels as conv_kernels
from qcompiler.ops.convolution.kernels import SUMS, WEIGHT_TYPES, Form
from qcompiler.ops.windows.geometry import Axis
from qcompiler.qhpi import (
    ElementType,
    OutputDef,
    QuantParameters,
    RuntimeHandle,
    Tensor,
    chunked_layout,
)
from qcompiler.qhpi.layouts import is_flat, stored_bytes
from qcompiler.qhpi.tensor import block_offsets
from qcompiler.runtime.executor import instruction_sets
from qcompiler.targets import load_target

MACHINE = load_target("sm8650").machine
SETS = [name for name in instruction_sets() if name != "numpy"]
KERNELS = conv_kernels.OPS[-1].kernels


def placed(rng, signature, values, zero=0, scatters=True):
    """Return a tensor that holds `values` as a signature asks, with 0xFF all around them."""
    definition = OutputDef(ElementType.of(values.dtype), values.shape, QuantParameters(zero))
    layout = signature.layout_for(definition)
    padding, offsets, whole = None, None, definition
    if signature.allow_padding:
        padding = (0, *(int(rng.integers(size)) for size in chunked_layout(layout).chunk[1:3]), 0)
        whole = definition.with_shape(tuple(np.add(values.shape, padding).tolist()))
    if signature.is_indirect(layout):
        offsets = block_offsets(layout, whole)
        offsets = rng.permutation(offsets.ravel()).reshape(offsets.shape) if scatters else offsets
    memory = np.full(stored_bytes(whole, layout), 0xFF, np.uint8)
    places = {"padding": padding, "memory": memory, "block_offsets": offsets}
    tensor = Tensor(definition, layout, indirect=offsets is not None, **places)
    if is_flat(layout):
        tensor.write(values)
    else:
        tensor._elements()[tensor._element_indices((slice(None),) * 4)] = values
    return tensor


def call(bound, parts):
    types = (ctypes.c_uint32, ctypes.c_char_p, ctypes.c_uint32, ctypes.c_uint32)
    function = ctypes.CFUNCTYPE(*types)(bound.function)
    for part in reversed(range(parts)):
        assert function(bound.arguments, part, parts) == 0


def noise(rng, element, shape):
    if element.is_float:
        return (rng.integers(-8, 9, shape) / 8).astype(element.dtype)  # Sums are exact.
    limits = np.iinfo(element.dtype if element.is_quantized else np.int16)
    return rng.integers(limits.min, limits.max, shape, element.dtype, endpoint=True)


def random_axis(rng):
    return Axis(*(int(rng.choice(own)) for own in ([1, 1, 2, 3], [1, 1, 2, 5], [1, 1, 3], [0, 2])))


def operands(rng, kernel, form, depth, shape, window, rounding, bits=0):
    element, signatures = kernel.inputs[0].element_type, kernel.inputs
    kinds = [kind for kind in WEIGHT_TYPES[element] if kind.size == 1]
    if signatures[1].element_type != ElementType.ANY:
        kinds = [signatures[1].element_type]
    elif bits or element.is_float:
        kinds, bits = [ElementType.QINT8], bits or 8
    kind, channels = kinds[rng.integers(len(kinds))], shape[3]
    sizes = [max(a.reach(n) - a.before - 1, 1) for a, n in zip(window, shape[1:], strict=False)]
    given, matrices = depth, [axis.kernel for axis in window]
    if form == Form.GROUPED:
        given = -(-channels // 32) * depth - int(rng.integers(depth))
    if form == Form.BATCHED:
        sizes, matrices = shape[1:3], [int(rng.choice([1, size])) for size in shape[:2]]
    terms = depth * math.prod(axis.kernel for axis in window)
    if element.is_float:
        table, clamp = noise(rng, ElementType.FLOAT32, (1, 1, 1 + bool(bits), channels)), (-3, 5)
    else:
        multipliers = rng.uniform(0.1, 2, channels) / terms**0.5 / 2 ** (bits or 8 * kind.size)
        is_wide = element.size == 2 and rounding > 0
        table = scaling_table(noise(rng, SUMS[element], channels), multipliers, rounding, is_wide)
        clamp = (rng.choice([3, 100]), 250) if element.size == 1 else (-30000, 20000)
    values = [
        noise(rng, element, (shape[0], *sizes, given)),
        noise(rng, kind, (*matrices, -(-depth * (bits or 8) // 8), channels)),
        table,
        np.array(clamp, element.dtype),
        np.array(window, np.int32),
        np.array([form, rounding, *[bits, depth] * bool(bits)], np.int32),
        *(noise(rng, signature.element_type, shape) for signature in signatures[6:]),
    ]
    zeros = [int(v.flat[0]) * (v.itemsize == 1) for v in values[:2]]
    zeros[1] *= int(rng.integers(2)) * (not bits)
    return [placed(rng, *each) for each in zip(signatures, values, zeros + [0] * 5, strict=False)]


def assert_equals_twin(rng, kernel, inputs, shape):
    signature = kernel.outputs[0]
    blank = np.full(shape, 77, signature.element_type.dtype)
    zero = 100 * (signature.element_type == ElementType.QUINT8)
    expected = placed(rng, signature, blank, zero)
    kernel.function(RuntimeHandle(MACHINE), [expected], inputs)
    for name in SETS:
        result = placed(rng, signature, blank, zero)
        bound = kernel.precompute(RuntimeHandle(MACHINE, instruction_set=name), [result], inputs)
        call(bound, parts=int(rng.integers(1, 5)))
        np.testing.assert_array_equal(result.read(), expected.read(), name)


@pytest.mark.parametrize("kernel", KERNELS, ids=range(len(KERNELS)))
@pytest.mark.parametrize("rounds", [6, pytest.param(60, marks=pytest.mark.full)])
def test_convolutions_equal_their_twin(kernel, rounds):
    rng = np.random.default_rng([KERNELS.index(kernel), rounds])
    roundings = 3 if kernel.inputs[0].element_type == ElementType.QINT16 else 2
    for turn in range(rounds):
        form = Form(turn % 3)
        depth = int(rng.choice([32, 64] if form == Form.GROUPED else [1, 3, 30, 70, 256, 530]))
        window = [Axis(1) if form == Form.BATCHED else random_axis(rng) for _ in range(2)]
        sizes = ([1, 2], [1, 3, 11], [1, 7, 14, 67] if depth < 256 else [5], [1, 12, 24, 32, 70])
        shape = tuple(int(rng.choice(own)) for own in sizes)
        bits = int(rng.choice([0, 0, 2, 4])) * (kernel.inputs[1].element_type == ElementType.ANY)
        rounding = int(rng.integers(roundings))
        inputs = operands(rng, kernel, form, depth, shape, window, rounding, bits)
        assert_equals_twin(rng, kernel, inputs, shape)


def test_the_largest_products_neither_saturate_nor_overflow():
    rng = np.random.default_rng(0)
    for kernel in KERNELS:
        if kernel.outputs[0].element_type in (ElementType.INT32, ElementType.INT64):
            inputs = operands(rng, kernel, Form.DENSE, 1100, (1, 1, 2, 32), [Axis(1)] * 2, 0)
            for tensor in inputs[:2]:
                limits = np.iinfo(tensor.dtype)
                tensor.write(limits.min or limits.max)
            assert_equals_twin(rng, kernel, inputs, (1, 1, 2, 32))


BYTE_KERNELS = [kernel for kernel in KERNELS if kernel.inputs[0].element_type == ElementType.QUINT8]
HALF_KERNELS = [k for k in KERNELS if k.inputs[1].element_type == ElementType.FLOAT16]
FLOAT_SUMS = next(k for k in HALF_KERNELS if k.outputs[0].element_type == ElementType.FLOAT32)


@pytest.mark.parametrize("rounds", [40, pytest.param(600, marks=pytest.mark.full)])
def test_pointwise_products_of_blocks_in_order_equal_their_twin(rounds):
    """These are read where they lie, beside whatever pads their channels."""
    rng = np.random.default_rng(rounds)
    for turn in range(rounds):
        kernel, form = BYTE_KERNELS[turn % len(BYTE_KERNELS)], Form(rng.choice([0, 0, 2]))
        sizes = ([1, 2], [1, 8, 9, 35], [3, 8, 17, 24, 67], [1, 12, 32, 70])
        shape = tuple(int(rng.choice(own)) for own in sizes)
        strides = rng.choice([1, 1, 1, 2, 3], 2) if form == Form.DENSE else (1, 1)
        window = [Axis(1, int(stride)) for stride in strides]
        depth = int(rng.choice([3, 27, 32, 65, 514]))
        inputs = operands(rng, kernel, form, depth, shape, window, int(rng.integers(2)))
        source, weights = inputs[:2]
        reach = [axis.reach(size) for axis, size in zip(window, shape[1:], strict=False)]
        values = noise(rng, source.type, (shape[0], *reach, depth))
        inputs[0] = placed(rng, kernel.inputs[0], values, source.quant.zero_offset, scatters=False)
        inputs[1] = placed(rng, kernel.inputs[1], weights.read(), 128 * (weights.dtype == np.uint8))
        assert_equals_twin(rng, kernel, inputs, shape)


@pytest.mark.parametrize("channel", [0, 20, 31, 40])
def test_one_weight_with_the_top_exponent_is_a_number(channel):
    """In a later panel too, and when the first pixel multiplies it by zero."""
    rng, shape = np.random.default_rng(channel), (1, 2, 12, 64)
    inputs = operands(rng, FLOAT_SUMS, Form.DENSE, 200, shape, [Axis(1)] * 2, 0)
    x, weights = (tensor.read().copy() for tensor in inputs[:2])
    x[0, 0, 0], weights.view(np.uint16)[0, 0, 150, channel] = 0, 0x7E00
    inputs[:2] = map(placed, [rng] * 2, FLOAT_SUMS.inputs, (x, weights))
    assert_equals_twin(rng, FLOAT_SUMS, inputs, shape)


def test_a_product_of_any_two_halves_is_exact():
    """AMX splits them. Each sum here has one term, of any exponent and all eleven bits."""
    rng, shape, depth = np.random.default_rng(0), (1, 5, 23, 50), 43
    inputs = operands(rng, FLOAT_SUMS, Form.DENSE, depth, shape, [Axis(1)] * 2, 0)
    x, weights = (rng.integers(1 << 16, size=t.shape, dtype=np.uint16) for t in inputs[:2])
    x *= np.arange(depth) == rng.integers(depth, size=(*x.shape[:3], 1))
    halves = (x.view(np.float16), weights.view(np.float16))
    inputs[:2] = map(placed, [rng] * 2, FLOAT_SUMS.inputs, halves)
    assert_equals_twin(rng, FLOAT_SUMS, inputs, shape)


@pytest.mark.parametrize(
    ("shape", "axis"), [((1, 20, 21, 40), Axis(3)), ((1, 90, 3, 8), Axis(3, 2))], ids=str
)
def test_float_sums_do_not_depend_on_the_threads(shape, axis):
    rng = np.random.default_rng(0)
    inputs = operands(rng, FLOAT_SUMS, Form.DENSE, 24, shape, [axis] * 2, 0)
    halves = [rng.normal(size=tensor.shape).astype(np.float16) for tensor in inputs[:2]]
    inputs[:2] = map(placed, [rng] * 2, FLOAT_SUMS.inputs, halves)
    expected, result = (placed(rng, FLOAT_SUMS.outputs[0], np.zeros(shape, "f4")) for _ in range(2))
    FLOAT_SUMS.function(RuntimeHandle(MACHINE), [expected], inputs)
    for name in SETS:
        handle = RuntimeHandle(MACHINE, instruction_set=name)
        call(bound := FLOAT_SUMS.precompute(handle, [result], inputs), 1)
        alone = result.read().copy()
        call(bound, 7)
        np.testing.assert_array_equal(result.read(), alone, name)
        np.testing.assert_allclose(alone, expected.read(), atol=1e-4, err_msg=name)


@pytest.mark.parametrize("rounds", [12, pytest.param(300, marks=pytest.mark.full)])
@pytest.mark.parametrize("kernels", [BYTE_KERNELS, HALF_KERNELS], ids=["bytes", "halves"])
def test_three_by_three_windows_equal_their_twin(kernels, rounds):
    """These take Winograd's products: odd edges, several patches and several panels."""
    rng = np.random.default_rng(rounds)
    for turn in range(rounds):
        kernel, form = kernels[turn % len(kernels)], Form(int(rng.integers(3) == 0))
        depth = int(rng.choice([32, 64] if form == Form.GROUPED else [16, 17, 35, 64, 130, 530]))
        window = [Axis(3, before=int(before)) for before in rng.integers(3, size=2)]
        sizes = ([1, 2], [4, 5, 7, 19], [4, 7, 14, 33, 67], [1, 12, 32, 70])
        shape = tuple(int(rng.choice(own)) for own in sizes)
        rounding = int(rng.integers(2)) * (kernels is BYTE_KERNELS)
        inputs = operands(rng, kernel, form, depth, shape, window, rounding)
        assert_equals_twin(rng, kernel, inputs, shape)


@pytest.mark.parametrize("depth", [917, 918, 1827, 1828])
@pytest.mark.parametrize("weight_type", [np.int8, np.uint8])
def test_the_largest_three_by_three_sums_are_exact(depth, weight_type):
    """On either side of the depths at which Winograd's fourfold sums would overflow."""
    rng, shape = np.random.default_rng(0), (1, 4, 4, 32)
    kernel = next(k for k in BYTE_KERNELS if k.outputs[0].element_type == ElementType.INT32)
    inputs = operands(rng, kernel, Form.DENSE, depth, shape, [Axis(3)] * 2, 0)
    weight = np.iinfo(weight_type).min or 255
    for at, value in enumerate((np.uint8(255), weight_type(weight))):
        inputs[at] = placed(rng, kernel.inputs[at], np.full(inputs[at].shape, value))
    assert_equals_twin(rng, kernel, inputs, shape)


@pytest.mark.parametrize("rounding", [0, 1])
def test_scaled_sums_round_ties_and_saturate_as_their_twin(rounding):
    rng, kernel, shape = np.random.default_rng(0), KERNELS[0], (1, 8, 32, 64)
    inputs = operands(rng, kernel, Form.DENSE, 1, shape, [Axis(1)] * 2, rounding)
    multipliers = np.resize([0.5, 0.25, 0.375, 2**-7, 3, 1e8 if rounding else 1e3, 1e-9], 64)
    table = scaling_table(np.zeros(64, np.int32), multipliers, rounding, False)
    weights = rng.integers(-3, 4, inputs[1].shape, np.int8)
    inputs[1:3] = map(placed, [rng] * 2, kernel.inputs[1:], (weights, table))
    inputs[3].write(np.array([0, 255]))
    assert_equals_twin(rng, kernel, inputs, shape)


@pytest.mark.parametrize("kernel", im2col.OPS[0].kernels, ids=lambda _: "")
def test_folded_taps_equal_their_twin(kernel):
    rng = np.random.default_rng(1)
    element = kernel.inputs[0].element_type
    for _ in range(12):
        window, depth = [random_axis(rng), random_axis(rng)], int(rng.integers(1, 9))
        source = noise(rng, element, (2, *rng.integers(1, 40, 2), depth))
        inputs = [
            placed(rng, kernel.inputs[0], source, 9 * (element.size == 1)),
            placed(rng, kernel.inputs[1], np.array(window, np.int32)),
        ]
        shape = (2, *rng.integers(1, 20, 2).tolist(), window[0].kernel * window[1].kernel * depth)
        assert_equals_twin(rng, kernel, inputs, shape)


@pytest.mark.parametrize(
    ("position", "shape"),
    [(0, (1, 4, 4, 31)), (1, (1, 1, 64, 40)), (1, (3, 3, 64, 8)), (2, (1, 1, 2, 40))],
)
def test_operands_that_disagree_never_reach_c(position, shape):
    rng, kernel = np.random.default_rng(2), KERNELS[0]
    inputs = operands(rng, kernel, Form.DENSE, 64, (1, 2, 2, 40), [Axis(3)] * 2, 0)
    inputs[position] = placed(rng, kernel.inputs[position], np.zeros(shape, inputs[position].dtype))
    result = placed(rng, kernel.outputs[0], np.zeros((1, 2, 2, 40), np.uint8))
    with pytest.raises(PackageError, match="inconsistent"):
        kernel.precompute(RuntimeHandle(MACHINE, instruction_set="portable"), [result], inputs)


def dot_operands(rng, kernel, bits, shape, depth):
    element, (*batches, _, channels) = kernel.inputs[0].element_type, shape
    matrix = (*(int(rng.choice([1, size])) for size in batches), channels)
    kind, length = (element, depth) if bits == 16 else (ElementType.QINT8, depth * bits // 8)
    rounding = 0 if element.is_float else int(rng.integers(1, 1 + element.size))
    if element.is_float:
        table = noise(rng, ElementType.FLOAT32, (1, 1, rng.integers(1, 4), channels))
    else:
        multipliers = rng.uniform(0.1, 2, channels) / depth**0.5 / 2**bits
        table = scaling_table(noise(rng, SUMS[element], channels), multipliers, rounding, bits > 8)
    values = [
        noise(rng, element, (*shape[:3], depth)),
        noise(rng, kind, (*matrix, length)),
        table,
        np.array((3, 250) if element.size == 1 else (-30000, 20000), element.dtype),
        np.array([bits, rounding], np.int32),
        *(noise(rng, element, (1, 1, channels, depth // 32)) for _ in kernel.inputs[5:]),
    ]
    zeros = [99 * (element.size == 1), *[0] * 5]
    return [placed(rng, *each) for each in zip(kernel.inputs, values, zeros, strict=False)]


@pytest.mark.parametrize("kernel", dot.OPS[0].kernels, ids=["bytes", "shorts", "halves", "blocks"])
def test_products_with_rows_equal_their_twin(kernel):
    rng, element = np.random.default_rng(0), kernel.inputs[0].element_type
    has_blocks = len(kernel.inputs) > 5
    widths = [2, 4, *[8] * element.is_float, *[16] * (element.size == 2 and not has_blocks)]
    for bits in widths * 6:
        depth = int(rng.choice([32, 96, 576] if has_blocks else [4, 64, 100, 576, 1028]))
        sizes = ([1, 2], [1, 3], [1, 1, 2, 7], [1, 31, 32, 70])
        shape = tuple(int(rng.choice(own)) for own in sizes)
        assert_equals_twin(rng, kernel, dot_operands(rng, kernel, bits, shape, depth), shape)


@pytest.mark.parametrize("total", [65535, 65536])
def test_rows_as_small_as_a_softmax_s_are_summed_at_once_without_overflow(total):
    rng, kernel, shape = np.random.default_rng(0), dot.OPS[0].kernels[1], (1, 1, 3, 32)
    inputs = dot_operands(rng, kernel, 16, shape, 1024)
    values = np.full(1024, -64)
    values[0] += 65536 - total
    inputs[0].write(np.broadcast_to(values, inputs[0].shape)), inputs[1].write(-32768)
    inputs[2] = placed(rng, kernel.inputs[2], scaling_table(np.zeros(32), 2.0**-17, 2, wide=True))
    inputs[4].write([16, 2])
    assert_equals_twin(rng, kernel, inputs, shape)


@pytest.mark.parametrize(("bits", "stored"), [(2, 0x55), (4, 0x77), (4, -120), (16, -32768)])
def test_the_largest_products_with_rows_do_not_overflow(bits, stored):
    rng, kernel, shape = np.random.default_rng(0), dot.OPS[0].kernels[1], (1, 1, 2, 32)
    inputs = dot_operands(rng, kernel, bits, shape, 20000)
    inputs[0].write(-32768), inputs[1].write(stored)
    table = scaling_table(np.zeros(32), 2.0 ** -(bits + 16), 2, wide=True)
    inputs[2] = placed(rng, kernel.inputs[2], table)
    inputs[4].write([bits, 2])
    assert_equals_twin(rng, kernel, inputs, shape)
