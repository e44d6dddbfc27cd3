"""The native elementwise kernels against their NumPy twins, in every layout."""

import ctypes

import numpy as np
import pytest

from qcompiler.errors import PackageError
from qcompiler.ops import builtin_package
from qcompiler.ops.elementwise import functions, programs
from qcompiler.qhpi import ElementType, Layout, OutputDef, QuantParameters, RuntimeHandle, Tensor
from qcompiler.runtime.executor import instruction_sets
from qcompiler.targets import load_target

U8, I16, F16, F32 = (ElementType[name] for name in ("QUINT8", "QINT16", "FLOAT16", "FLOAT32"))
FLAT = Layout.FLAT_6
LAYOUTS = {
    U8: (FLAT, Layout.CROUTON_8, Layout.WIDE_CROUTON_8),
    I16: (FLAT, Layout.CROUTON_16),
    F16: (FLAT, Layout.CROUTON_16),
    F32: (FLAT,),
}
MACHINE = load_target("sm8650").configure()
NATIVE_SETS = [name for name in instruction_sets() if name != "numpy"]
CALL = ctypes.CFUNCTYPE(ctypes.c_uint32, ctypes.c_char_p, ctypes.c_uint32, ctypes.c_uint32)
FENCE = 64

pytestmark = pytest.mark.skipif(not NATIVE_SETS, reason="the C kernels are not built")


def blank(element, shape, layout=FLAT, quant=(0, 1.0)):
    """Return a tensor of poisoned memory, which has a fence of the same at each end."""
    definition = OutputDef(element, shape, QuantParameters(*quant))
    memory = np.full(Tensor(definition, layout).nbytes + 2 * FENCE, 0xFF, np.uint8)
    return Tensor(definition, layout, memory=memory, offset=FENCE)


def holding(values, layout=FLAT, quant=(0, 1.0)):
    values = np.array(values, ndmin=4)
    tensor = blank(ElementType.of(values.dtype), values.shape, layout, quant)
    tensor.write(values)
    return tensor


def random_values(rng, element, shape):
    if element.is_float:
        return rng.normal(0, 4, shape).astype(element.dtype)
    limits = np.iinfo(element.dtype)
    return rng.integers(limits.min, limits.max, shape, element.dtype, endpoint=True)


def random_quant(rng, element):
    if element.is_float:
        return 0, 1.0
    step = float(np.float32(10 ** rng.uniform(-2, -1)))
    return (int(rng.integers(256)), step) if element == U8 else (0, step / 256)


def clamp_for(element):
    return holding(
        np.array({U8: (3, 250), I16: (-30000, 31000)}.get(element, (-9, 11)), element.dtype)
    )


def bind(op, result, inputs, instruction_set):
    kernel = builtin_package().ops[op].kernels[0]
    return kernel.precompute(
        RuntimeHandle(MACHINE, instruction_set=instruction_set), [result], inputs
    )


def assert_equals_twin(op, result, inputs, parts=3):
    builtin_package().ops[op].kernels[0].function(RuntimeHandle(MACHINE), [result], inputs)
    expected = result.read().copy()
    for instruction_set in NATIVE_SETS:
        result._memory[:] = 0xFF
        call = bind(op, result, inputs, instruction_set)
        for part in reversed(range(parts)):
            assert CALL(call.function)(call.arguments, part, parts) == 0
        np.testing.assert_array_equal(result.read(), expected, f"{op} on {instruction_set}")
        assert (result._memory[:FENCE] == 0xFF).all() and (result._memory[-FENCE:] == 0xFF).all()


@pytest.mark.parametrize(("element", "layout"), [(e, x) for e in LAYOUTS for x in LAYOUTS[e]])
def test_every_broadcast_of_either_operand(element, layout):
    rng = np.random.default_rng(int(element) * 100 + int(layout))
    for pattern in range(48):
        shape = (2, *(int(rng.integers(2, most)) for most in (19, 75, 70)))
        small = tuple(1 if pattern >> dim & 1 else size for dim, size in enumerate(shape))
        operands = [
            holding(random_values(rng, element, own), own_layout, random_quant(rng, element))
            for own, own_layout in ((shape, layout), (small, layout if pattern & 16 else FLAT))
        ][:: -1 if pattern & 32 else 1]
        op = rng.choice(["q::QNN_Add", "q::QNN_Subtract", "q::QNN_Multiply"])
        result = blank(element, shape, layout, random_quant(rng, element))
        assert_equals_twin(op, result, [*operands, clamp_for(element)], int(rng.integers(1, 6)))


def test_both_operands_broadcast_in_six_dimensions():
    rng = np.random.default_rng(0)
    for _ in range(40):
        shapes = [np.where(rng.random(6) < 0.6, (2, 3, 5, 2, 7, 9), 1) for _ in range(2)]
        operands = [holding(random_values(rng, F16, shape)) for shape in shapes]
        result = blank(F16, tuple(np.maximum(*shapes).tolist()))
        assert_equals_twin("q::QNN_Subtract", result, [*operands, clamp_for(F16)])


@pytest.mark.parametrize("op", ["q::QNN_Add", "q::QNN_Subtract"])
def test_the_estimated_sum_is_exact_for_every_pair_of_bytes(op):
    rng = np.random.default_rng(1)
    every = np.arange(256, dtype=np.uint8)
    ties = [(0.5, 0.5, 1.0), (0.25, 0.5, 1.0), (0.1, 0.1, 0.2), (0.1, 0.3, 0.2), (1, 1, 2 / 3)]
    for steps in [*ties, *10 ** rng.uniform(-2.5, -1, (50, 3))]:
        a, b, quant = ((int(rng.integers(256)), float(np.float32(step))) for step in steps)
        inputs = [holding(every[:, None], quant=a), holding(every, quant=b), clamp_for(U8)]
        assert_equals_twin(op, blank(U8, (1, 1, 256, 256), quant=quant), inputs)


@pytest.mark.parametrize("name", ["Divide", "Maximum", "Minimum", "Prelu", "SquaredDifference"])
@pytest.mark.parametrize("element", [U8, F16, F32])
def test_other_functions_of_two_operands(name, element):
    rng = np.random.default_rng(2)
    a, b = (random_values(rng, element, (1, 3, 11, 37)) for _ in range(2))
    if element.is_float:
        a.flat[:4], b.flat[2:6] = (np.nan, np.inf, 0, -np.inf), (0, np.inf, np.nan, 0)
    inputs = [holding(values, quant=random_quant(rng, element)) for values in (a, b)]
    result = blank(element, a.shape, quant=random_quant(rng, element))
    assert_equals_twin(f"q::QNN_{name}", result, [*inputs, clamp_for(element)])


@pytest.mark.parametrize("depth", [32, 40, 96])
def test_bytes_less_a_value_for_each_pixel(depth):
    rng = np.random.default_rng(depth)
    a, b = (random_values(rng, U8, (1, 3, 11, last)) for last in (depth, 1))
    inputs = [holding(values, quant=random_quant(rng, U8)) for values in (a, b)]
    result = blank(U8, a.shape, quant=random_quant(rng, U8))
    assert_equals_twin("q::QNN_SquaredDifference", result, [*inputs, clamp_for(U8)])


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("function", functions.COMPARISONS, ids=lambda function: function.name)
def test_comparisons_of_wide_integers(function, dtype):
    limits = np.iinfo(dtype)
    values = np.array([limits.min, -1, 0, 1, limits.max - 1, limits.max], dtype)
    operands = [holding(np.tile(values, 7)), holding(values[:, None])]
    assert_equals_twin(function.op, blank(U8, (1, 1, 6, 42)), operands)


@pytest.mark.parametrize("clamp", [(-np.inf, np.inf), (-9, 11)])
@pytest.mark.parametrize("op", ["q::QNN_Add", "q::QNN_Subtract", "q::QNN_Multiply"])
def test_arithmetic_on_halves_of_every_exponent(op, clamp):
    a, b = np.random.default_rng(0).integers(1 << 16, size=(2, 9000), dtype="u2").view("f2")
    operands = [blank(F16, (1, 1, 1, 9000)) for _ in "ab"]
    for operand, values in zip(operands, (a, b), strict=True):
        operand._memory[FENCE:-FENCE] = values.view("u1")
    assert_equals_twin(op, blank(F16, (1, 1, 1, 9000)), [*operands, holding(np.float32(clamp))])


def test_hard_swish_of_every_half():
    x = holding(np.arange(1 << 16, dtype=np.uint16).view(np.float16))
    assert_equals_twin("q::QNN_HardSwish", blank(F16, x.shape), [x])


@pytest.mark.parametrize(("source", "target"), [("i4", "i8"), ("i8", "i4"), ("i4", "f4")])
def test_casts_of_wide_integers(source, target):
    source, target = (ElementType.of(np.dtype(name)) for name in (source, target))
    x = holding(random_values(np.random.default_rng(0), source, (1, 1, 3, 37)))
    assert_equals_twin("q::StaticCast", blank(target, x.shape), [x, holding(np.int32(0))])


@pytest.mark.parametrize("depth", [3, 16, 17, 48])
def test_tables_of_halves_in_blocks(depth):
    values = random_values(np.random.default_rng(depth), F16, (2, 11, 7, depth))
    result = blank(F16, values.shape, Layout.CROUTON_16)
    assert_equals_twin("q::QNN_Tanh", result, [holding(values, Layout.CROUTON_16)])


@pytest.mark.parametrize("element", [U8, F16, F32, ElementType.INT64])
def test_tables_of_bytes(element):
    rng = np.random.default_rng(3)
    x, table = random_values(rng, U8, (1, 5, 31, 33)), random_values(rng, element, 256)
    assert_equals_twin("q::QNN_Lookup", blank(element, x.shape), [holding(x), holding(table)])


@pytest.mark.parametrize(
    ("op", "source", "target"),
    [
        ("Cast", ElementType.QINT8, U8),
        ("Cast", F32, F16),
        ("Cast", F16, F32),
        ("Quantize", F32, U8),
        ("Quantize", F32, I16),
        ("Quantize", F16, U8),
        ("Dequantize", I16, F32),
        ("Sigmoid", F16, F16),
        ("Tanh", I16, I16),
    ],
)
def test_functions_of_one_operand(op, source, target):
    values = random_values(np.random.default_rng(4), source, (1, 3, 29, 41))
    if source.is_float:
        values.flat[:9] = (np.nan, np.inf, -np.inf, 1e-7, 65504, 0.125, -0.375, 0.12499999, -0.0)
    result = blank(target, values.shape, quant=(7 * (target == U8), 0.25))
    assert_equals_twin(f"q::QNN_{op}", result, [holding(values, quant=(0, 0.001))])


def test_blocks_of_bytes_to_blocks_of_halves_and_back():
    rng, shape = np.random.default_rng(6), (2, 11, 13, 45)
    narrow = holding(random_values(rng, U8, shape), Layout.CROUTON_8, (99, 0.05))
    wide = blank(F16, shape, Layout.CROUTON_16)
    assert_equals_twin("q::QNN_Lookup", wide, [narrow, holding(random_values(rng, F16, 256))])
    assert_equals_twin("q::QNN_Quantize", narrow, [wide])


@pytest.mark.parametrize(("element", "layout"), [(e, x) for e in (U8, F16) for x in LAYOUTS[e]])
def test_a_chain(element, layout):
    rng, shape = np.random.default_rng(5), (1, 11, 13, 45)
    clamp = clamp_for(element)
    links = [
        programs.Link(function, QuantParameters(*random_quant(rng, element)), clamp.parameter)
        for function in (functions.SUBTRACT, functions.MULTIPLY, functions.ADD)
    ]
    a, b, *rest = (
        holding(random_values(rng, element, own), own_layout, random_quant(rng, element))
        for own, own_layout in ((shape, layout), ((1, 11, 13, 1), layout), (45, FLAT), (45, FLAT))
    )
    inputs = [a, b, clamp, holding(programs.encode_links(links)), *rest]
    assert_equals_twin("q::FusedBinary", blank(element, shape, layout, links[-1].quant), inputs)


@pytest.mark.parametrize(
    ("op", "inputs", "problem"),
    [
        ("QNN_Add", [blank(U8, (1, 1, 4, 8)), blank(U8, (1, 1, 3, 8)), clamp_for(U8)], "broadcast"),
        ("QNN_Lookup", [blank(U8, (1, 1, 4, 8)), blank(U8, (1, 1, 1, 255))], "lacks entries"),
        ("QNN_Lookup", [blank(F32, (1, 1, 4, 8)), blank(U8, (1, 1, 1, 256))], "lacks entries"),
        ("QNN_Sigmoid", [blank(U8, (1, 1, 4, 8), Layout.CROUTON_8)], "does not suit"),
    ],
)
def test_operands_that_would_take_a_kernel_outside_them_are_refused(op, inputs, problem):
    with pytest.raises(PackageError, match=problem):
        bind(f"q::{op}", blank(U8, (1, 1, 4, 8)), inputs, NATIVE_SETS[0])
