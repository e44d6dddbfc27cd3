"""What each elementwise op computes, in NumPy. Tables and native kernels are made to agree."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from qcompiler.ops.elementwise import curves, quantized
from qcompiler.ops.elementwise.curves import from_c_library, sampled
from qcompiler.ops.elementwise.operand import Definition, Operand
from qcompiler.qhpi import Array, OutputDef, fp16


@dataclass(frozen=True, eq=False)
class Function:
    name: str
    plain: Callable[..., Array] | None
    """Of float32 arrays, or of integers that are not quantized."""
    quantized: Definition | None = None
    """Of quantized operands, or of any if there is no `plain`. By default, `plain` of reals."""
    _: KW_ONLY
    arity: int = 1
    """The inputs that broadcast against each other."""
    constants: Sequence[str] = ()
    """The names of the constants of one element that follow them."""
    clamped: bool = False
    """Whether a clamp may follow them."""
    is_slow: bool = False
    """Whether it takes a function such as an exponential, a root or a division."""

    @property
    def scalars(self) -> int:
        return len(self.constants)

    @property
    def inputs(self) -> str:
        tensors = {1: "x", 2: "a, b", 3: "test, a, b"}[self.arity]
        return ", ".join([tensors, *self.constants, *["clamp?"] * self.clamped])

    @property
    def op(self) -> str:
        return f"q::{self.name}"

    def __call__(self, result: OutputDef, operands: Sequence[Operand]) -> Array:
        """Return the stored results. A clamp is the last operand."""
        count = self.arity + self.scalars
        with np.errstate(all="ignore"):
            values = self._unclamped(result, operands[:count])
            if operands[count:]:
                values = np.clip(values, *operands[count].stored.ravel())
            return fp16.convert(values, result.type.dtype)

    def _unclamped(self, result: OutputDef, operands: Sequence[Operand]) -> Array:
        dtype = operands[0].stored.dtype
        if self.plain is None or (dtype.kind != "f" and dtype.itemsize <= 2 and self.quantized):
            assert self.quantized
            return self.quantized(result, *operands)
        if dtype.kind != "f" and dtype.itemsize > 2:
            return self.plain(*(operand.stored for operand in operands))
        plain = _divide_halves if self is DIVIDE and dtype == np.float16 else self.plain
        reals = plain(*(operand.real for operand in operands))
        return result.quant.quantize(reals, result.type.dtype) if _rounds(reals, result) else reals


def _rounds(values: Array, result: OutputDef) -> bool:
    return values.dtype.kind == "f" and result.type.is_quantized


def _on_stored(function: Callable[..., Array]) -> Definition:
    return lambda _, *operands: function(*(operand.stored for operand in operands))


def _select(result: OutputDef, test: Operand, *choices: Operand) -> Array:
    return np.where(test.stored, *(fp16.convert(x.stored, result.type.dtype) for x in choices))


def _by_width(narrow: Definition, wide: Definition) -> Definition:
    return lambda result, x: (narrow if x.stored.itemsize == 1 else wide)(result, x)


def _cast(result: OutputDef, x: Operand) -> Array:
    size, kinds = result.type.size, {x.stored.dtype.kind, result.type.dtype.kind}
    if x.stored.itemsize == size and kinds == {"i", "u"}:
        return np.asarray(x.stored.view(f"u{size}") ^ (1 << 8 * size - 1))
    return x.stored


def _static_cast(result: OutputDef, x: Operand, is_unsigned: Operand) -> Array:
    if x.stored.dtype.kind == "f" and not result.type.is_float:
        return _truncated(x.real, 64)
    return x.stored.view(f"u{x.stored.itemsize}") if is_unsigned.stored.item() else x.stored


def _quantize(result: OutputDef, x: Operand) -> Array:
    if x.stored.dtype.kind == "f":
        return result.quant.quantize(x.real, result.type.dtype)
    return quantized.requantize(result, x)


def _divide(a: Array, b: Array) -> Array:
    return np.asarray(a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b)


def _divide_halves(a: Array, b: Array) -> Array:
    """The HTP multiplies by a reciprocal, which saturates: 1 / 0 is 65,504, and 0 / 0 is 0."""
    return np.asarray(a / np.copysign(np.maximum(np.abs(b), np.float32(1 / fp16.IEEE_MAX)), b))


def _floor_divide(a: Array, b: Array) -> Array:
    return np.asarray(np.floor(a / b) if a.dtype.kind == "f" else a // b)


def _power(a: Array, b: Array) -> Array:
    """LiteRT refuses negative powers of integers. Here they are truncated."""
    if a.dtype.kind == "f":
        return np.asarray(a**b)
    return _truncated(a.astype(np.float64) ** b, np.iinfo(a.dtype).bits)


def _truncated(reals: Array, bits: int) -> Array:
    """Out of range, C's conversion depends on the CPU. This is x86's: the lowest integer."""
    end = 2.0 ** (bits - 1)
    return np.where(np.abs(reals) < end, reals, -end).astype(np.int64)


_exp = from_c_library("expf", np.exp)
_expm1 = from_c_library("expm1f", np.expm1)
_log = from_c_library("logf", np.log)
_tanh = from_c_library("tanhf", np.tanh)
_erfc = from_c_library("erfcf", np.vectorize(math.erfc, [np.float32]))


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + _exp(-x)))


def _elu(x: Array) -> Array:
    return np.where(x < 0, _expm1(x), x)


def _gelu(x: Array) -> Array:
    return np.asarray(0.5 * x * _erfc(x * -math.sqrt(0.5)))


def _gelu_tanh(x: Array) -> Array:
    return np.asarray(0.5 * x * (1 + _tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))))


def _hard_swish(x: Array) -> Array:
    return np.asarray(x * np.clip(x + 3, 0, 6) / 6)


def _leaky(x: Array, slope: Array) -> Array:
    return np.where(x >= 0, x, x * slope)


def _quantized_log(result: OutputDef, x: Operand) -> Array:
    lowest = result.quant.dequantize(np.array(np.iinfo(result.type.dtype).min))
    return sampled(lambda real: np.where(real > 0, _log(real), lowest))(result, x)


def _rsqrt_16(result: OutputDef, x: Operand) -> Array:
    highest = 32767 * np.float32(result.quant.stepsize)
    return sampled(lambda real: np.where(real > 0, 1 / np.sqrt(real), highest))(result, x)


def _smooth(name: str, curve: curves.Curve, definition: Definition | None = None) -> Function:
    return Function(f"QNN_{name}", curve, definition or sampled(curve), is_slow=True)


def _binary(
    name: str, plain: Callable[..., Array], definition: Definition | None, is_slow: bool = False
) -> Function:
    return Function(f"QNN_{name}", plain, definition, arity=2, clamped=True, is_slow=is_slow)


def _test(name: str, compare: Callable[[Array, Array], Array]) -> Function:
    return Function(f"QNN_{name}", compare, quantized.comparison(compare), arity=2)


ADD = _binary("Add", np.add, quantized.add)
SUBTRACT = _binary("Subtract", np.subtract, quantized.subtract)
MULTIPLY = _binary("Multiply", np.multiply, quantized.multiply)
DIVIDE = _binary("Divide", _divide, quantized.divide, is_slow=True)
MAXIMUM = _binary("Maximum", np.maximum, _on_stored(np.maximum))
MINIMUM = _binary("Minimum", np.minimum, _on_stored(np.minimum))
PRELU = _binary("Prelu", _leaky, quantized.prelu)
SQUARED_DIFFERENCE = _binary(
    "SquaredDifference", lambda a, b: np.square(a - b), quantized.squared_difference
)
RELU = Function("QNN_Relu", lambda x: np.maximum(x, 0), quantized.relu)
RELU_MIN_MAX = Function(
    "QNN_ReluMinMax", np.clip, quantized.relu_min_max, constants=("low", "high")
)
SQUARE = Function("QNN_Square", np.square)
CAST = Function("QNN_Cast", None, _cast)
STATIC_CAST = Function("StaticCast", None, _static_cast, constants=("is_unsigned",))
QUANTIZE = Function("QNN_Quantize", None, _quantize)
DEQUANTIZE = Function("QNN_Dequantize", None, lambda _, x: x.real)
HARD_SWISH = Function(
    "QNN_HardSwish", _hard_swish, _by_width(quantized.hard_swish, sampled(_hard_swish))
)
COMPARISONS = (
    _test("Equal", np.equal),
    _test("NotEqual", np.not_equal),
    _test("Less", np.less),
    _test("LessEqual", np.less_equal),
    _test("Greater", np.greater),
    _test("GreaterEqual", np.greater_equal),
)

# Blobs hold positions in this list, so it only grows at its end.
FUNCTIONS = (
    *(ADD, SUBTRACT, MULTIPLY, DIVIDE, MAXIMUM, MINIMUM, PRELU, SQUARED_DIFFERENCE),
    *(RELU, RELU_MIN_MAX, SQUARE, CAST, STATIC_CAST, QUANTIZE, DEQUANTIZE),
    _binary("Power", _power, None, is_slow=True),
    _binary("FloorDivide", _floor_divide, None, is_slow=True),
    _binary("FloorMod", np.mod, None, is_slow=True),
    *COMPARISONS,
    Function("QNN_And", None, _on_stored(np.logical_and), arity=2),
    Function("QNN_Or", None, _on_stored(np.logical_or), arity=2),
    Function("QNN_Not", None, _on_stored(np.logical_not)),
    Function("QNN_Select", None, _select, arity=3),
    Function("QNN_LeakyRelu", _leaky, quantized.leaky_relu, constants=("slope",)),
    Function("QNN_Abs", np.abs, quantized.absolute),
    Function("QNN_Negate", np.negative),
    Function("QNN_Sign", np.sign),
    Function("QNN_Floor", np.floor),
    Function("QNN_Ceil", np.ceil),
    Function("QNN_Round", np.rint),
    HARD_SWISH,
    Function("ShiftRight", None, quantized.shift_right, constants=("bits",)),
    _smooth("Sigmoid", _sigmoid, _by_width(sampled(_sigmoid), curves.sigmoid_16)),
    _smooth("Tanh", _tanh, _by_width(sampled(_tanh), curves.tanh_16)),
    _smooth("Elu", _elu),
    _smooth("Gelu", _gelu),
    _smooth("GeluTanh", _gelu_tanh),
    _smooth("Exp", _exp),
    _smooth("Log", _log, _quantized_log),
    _smooth("Sin", np.sin),
    _smooth("Cos", np.cos),
    _smooth("Sqrt", np.sqrt, quantized.sqrt),
    _smooth("Rsqrt", lambda x: 1 / np.sqrt(x), _by_width(quantized.rsqrt, _rsqrt_16)),
)
BY_OP = {function.op: function for function in FUNCTIONS}
