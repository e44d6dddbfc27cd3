"""Elementwise ops. Tensors have the rank of the result, and broadcast where their size is 1.

Quantized operands scale by their own quantization and the result's, with LiteRT's roundings.
Booleans are QUINT8. A `clamp` is a constant (low, high) of stored results, and may be left out.
A scalar is a FLOAT32 constant of one element. Every name here follows `q::QNN_`.

    Add Subtract Multiply Divide Prelu SquaredDifference Power FloorDivide FloorMod    a, b, clamp
    Maximum Minimum (of stored values)                                                 a, b, clamp
    Equal NotEqual Less LessEqual Greater GreaterEqual And Or                          a, b
    Select (of stored values)                                                          test, a, b
    Relu Sigmoid Tanh Elu Gelu GeluTanh HardSwish Exp Log Sin Cos Sqrt Rsqrt           x
    Abs Negate Square Sign Floor Ceil Round Not                                        x
    ReluMinMax    x, scalar low, scalar high
    LeakyRelu     x, scalar slope
    Quantize      x, which holds floats or has another quantization
    Dequantize    x
    Cast          x. Between signed and unsigned it flips the top bit; between floats it rounds
    Lookup        x of 8 bits, and a constant of 256 results that the bits of x index.
                  A table of FLOAT32 is rounded for a result of FLOAT16

`q::StaticCast` (x, whether x is unsigned) converts stored values as C does, and `q::ShiftRight`
(x, bits) rounds. `fusion.py` turns these ops into tables, and into the programs of `programs.py`.
"""

from collections.abc import Sequence

from qcompiler.ops.common import in_tcm
from qcompiler.ops.elementwise import binding, fusion, programs
from qcompiler.ops.elementwise.functions import FUNCTIONS, QUANTIZE, Function
from qcompiler.ops.elementwise.kernels import Effort, Elementwise
from qcompiler.qhpi import ElementType, Layout, NativeCall, RuntimeHandle, Tensor

_BYTES = in_tcm(ElementType.QUINT8, Layout.CROUTON_8)
_HALVES = in_tcm(ElementType.FLOAT16, Layout.CROUTON_16)
_SHORTS = in_tcm(ElementType.QINT16, Layout.CROUTON_16)


def _of_function(function: Function) -> Elementwise:
    def bind(handle: RuntimeHandle, result: Tensor, inputs: Sequence[Tensor]) -> NativeCall | None:
        if function.arity != 2:
            return (
                binding.bind_unary(handle, function, result, inputs)
                if function.arity == 1
                else None
            )
        call = binding.bind_comparison(handle, function, result, inputs)
        for clamp in inputs[2:]:
            link = programs.Link(function, result.quant, tuple(clamp.read().ravel().tolist()))
            call = binding.bind_links(handle, result, inputs[:2], [link])
        return call or binding.bind_pairs(handle, function, result, inputs)

    work = Effort(function.arity, function.is_slow, rescales=function.clamped)
    return Elementwise(
        function.op,
        function.inputs,
        function,
        bind,
        lambda _: work,
        function.arity,
        function.scalars + function.clamped,
        fusion.rewrite,
        has_optional_clamp=function.clamped,
        reblocks=[(_HALVES, _BYTES)] if function is QUANTIZE else (),
    )


def _bind_lookup(
    handle: RuntimeHandle, result: Tensor, inputs: Sequence[Tensor]
) -> NativeCall | None:
    x, table = inputs
    if table.type != result.type:
        return binding.bind_unary(handle, programs.look_up, result, inputs)
    return binding.bind_table(handle, result, x, table.read_bits())


def _bind_unary(
    handle: RuntimeHandle, result: Tensor, inputs: Sequence[Tensor]
) -> NativeCall | None:
    return binding.bind_unary(handle, programs.evaluate_unary, result, inputs)


def _unary_work(inputs: Sequence[Tensor]) -> Effort:
    terms = programs.functions_of(inputs[1].read())
    return Effort(len(terms), sum(term.is_slow for term in terms))


def _bind_binary(
    handle: RuntimeHandle, result: Tensor, inputs: Sequence[Tensor]
) -> NativeCall | None:
    a, b, clamp, rows, *rest = inputs
    links = programs.decode_links(rows.read(), clamp.read())
    return binding.bind_links(handle, result, [a, b, *rest], links)


def _bind_dequantized(
    handle: RuntimeHandle, result: Tensor, inputs: Sequence[Tensor]
) -> NativeCall | None:
    return binding.bind_pairs(handle, programs.evaluate_dequantized, result, inputs)


def _links_work(inputs: Sequence[Tensor]) -> Effort:
    # Each link takes two operands. Quantized ones also rescale both and the result, and clamp it.
    return Effort((2 if inputs[0].type.is_float else 6) * (len(inputs) - 3), rescales=True)


def _dequantized_work(inputs: Sequence[Tensor]) -> Effort:
    # Two look-ups, two operands and the quantization, each on twice the bytes.
    return Effort(10, programs.link_function(inputs[4].read()).is_slow)


BY_FUNCTION = {function: _of_function(function) for function in FUNCTIONS}
_OPS = (
    *BY_FUNCTION.values(),
    Elementwise(
        fusion.LOOKUP,
        "x, table",
        programs.look_up,
        _bind_lookup,
        lambda _: Effort(3),  # A table of 256 entries takes several look-ups.
        1,
        1,
        fusion.rewrite_lookup,
        reblocks=[(_BYTES, _HALVES), (_BYTES, _SHORTS)],
    ),
    Elementwise(
        programs.FUSED_UNARY,
        "x, terms",
        programs.evaluate_unary,
        _bind_unary,
        _unary_work,
        1,
        1,
        fusion.rewrite_unary,
    ),
    Elementwise(
        programs.FUSED_BINARY,
        "a, b, clamp, links, operands...",
        programs.evaluate_binary,
        _bind_binary,
        _links_work,
        arity=2,
        parameters=2,
        has_more=True,
    ),
    Elementwise(
        programs.DEQUANTIZE_OP_QUANTIZE,
        "a, b, a_table, b_table, link",
        programs.evaluate_dequantized,
        _bind_dequantized,
        _dequantized_work,
        2,
        3,
    ),
)
OPS = [op.info() for op in _OPS]
