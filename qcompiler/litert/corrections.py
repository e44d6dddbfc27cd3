"""Where LiteRT's kernels abort, overflow or read out of bounds, and the right values there.

A correction wraps a node's own kernel, which still computes every element that it can.
"""

import ctypes
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from qcompiler.litert import structs
from qcompiler.litert.bridge import forever
from qcompiler.litert.graph import LiveGraph
from qcompiler.qhpi import Array, QuantParameters
from qcompiler.tflite.schema import OPERATORS, RUNTIME_TYPES

_BYTES = ("INT8", "UINT8")
_CLAMPS = {1: (0, np.inf), 2: (-1, 1), 3: (0, 6)}
"""By `TfLiteFusedActivation`."""


class Correction(NamedTuple):
    fault: str
    """Completes "LiteRT's kernel ..."."""
    elements: Array
    """A mask of the results that were not taken from it."""


class Operand(NamedTuple):
    stored: Array
    quant: QuantParameters


class Call(NamedTuple):
    """One invocation of a node."""

    graph: LiveGraph
    node: structs.TfLiteNode
    invoke: Callable[[], int]

    def operand(self, position: int) -> Operand:
        return self._operand(structs.ints(self.node.inputs)[position])

    @property
    def result(self) -> Operand:
        return self._operand(structs.ints(self.node.outputs)[0])

    def options(self, op: str) -> Any:
        return structs.params_struct(op).from_address(self.node.builtin_data)

    def correct(self, elements: Array, steps: Array, fault: str) -> None:
        """Store some elements of the result, given in steps from its zero point."""
        stored, quant = self.result
        limits = np.iinfo(stored.dtype)
        stored[elements] = np.clip(np.rint(steps) + quant.zero_offset, limits.min, limits.max)
        if (record := _record.get()) is not None:
            key = self.graph.address, structs.ints(self.node.outputs)[0]
            record[key] = Correction(fault, np.broadcast_to(elements, stored.shape))

    def _operand(self, index: int) -> Operand:
        live = self.graph.context.tensors[index]
        return Operand(self.graph.array(index), QuantParameters(live.zero_point, live.scale or 1))


Wrapper = Callable[[Call], int]
"""Stands in for a kernel's `invoke`, and returns a status."""

_record: ContextVar[dict[tuple[int, int], Correction] | None] = ContextVar("record", default=None)
_wrapped: set[int | None] = set()


@contextmanager
def recorded_corrections() -> Iterator[dict[tuple[int, int], Correction]]:
    """Collect the corrections made meanwhile, by the address of a subgraph and a tensor's index."""
    record: dict[tuple[int, int], Correction] = {}
    token = _record.set(record)
    try:
        yield record
    finally:
        _record.reset(token)


def correct_kernels(graph: LiveGraph, nodes: Iterable[int]) -> None:
    """Mend the kernels of these nodes, while a delegate is being applied."""
    for index in nodes:
        node, registration = graph.node_and_registration(index)
        op, inputs = OPERATORS[registration.builtin_code], structs.ints(node.inputs)
        if op not in (*_WRAPPERS, "DEPTHWISE_CONV_2D", "ADD", "SUB") or min(inputs[:2] or [-1]) < 0:
            continue
        tensors = [graph.context.tensors[at] for at in (*inputs[:2], *structs.ints(node.outputs))]
        kind = RUNTIME_TYPES[tensors[0].type]
        if op == "BATCH_MATMUL" and not _has_channel_scales(tensors[1]):
            continue
        if op in _WRAPPERS:
            wrapper, types = _WRAPPERS[op]
            if kind in types and address_of(registration.invoke) not in _wrapped:
                registration.invoke = wrapped(wrapper, address_of(registration.invoke))
        elif op == "DEPTHWISE_CONV_2D" and kind == "FLOAT32" and len(tensors) == 3:
            _repeat_scale(tensors[1])
        elif op in ("ADD", "SUB") and kind in _BYTES and len(tensors) == 3:
            first, second, result = (tensor.scale for tensor in tensors)
            if 0 < result * 2**19 <= max(first, second):  # Its last multiplier must be under 1.
                registration.prepare = _REFUSE_SUM


def address_of(function: Any) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value


@cache
def wrapped(wrapper: Wrapper, address: int) -> Any:
    """Return a C function that calls `wrapper` in place of the `invoke` at this address."""
    kernel = structs.StatusFunction(address)

    def invoke(context: int, node: int) -> int:
        live = structs.TfLiteNode.from_address(node)
        try:
            return wrapper(Call(LiveGraph(context), live, partial(kernel, context, node)))
        except BaseException:  # ctypes would drop it, and report success.
            return structs.ERROR

    function = forever(structs.StatusFunction(invoke))
    _wrapped.add(address_of(function))
    return function


def _has_channel_scales(weights: structs.TfLiteTensor) -> bool:
    is_affine = weights.quantization.type == structs.AFFINE_QUANTIZATION
    return is_affine and RUNTIME_TYPES[weights.type] == "INT8" and len(_scales(weights)) > 1


def _scales(tensor: structs.TfLiteTensor) -> tuple[float, ...]:
    return structs.floats(tensor.quantization.params.contents.scale)


def _repeat_scale(weights: structs.TfLiteTensor) -> None:
    """The dynamic-range kernel reads a scale for each channel, even where there is one for all."""
    if weights.quantization.type != structs.AFFINE_QUANTIZATION:
        return
    affine, shape = weights.quantization.params.contents, structs.ints(weights.dims)
    if len(_scales(weights)) == 1 and len(shape) == 4 and shape[3] > 1:
        affine.scale, affine.zero_point = (
            structs.owned_array(bytes(structs.array_bytes(array)) * shape[3])
            for array in (affine.scale, affine.zero_point)
        )
        affine.quantized_dimension = 3


def _refuse_sum(context: int, _node: int) -> int:
    message = b"the result's scale is so far below an operand's that the kernel would abort\n"
    structs.TfLiteContext.from_address(context).ReportError(context, message)
    return structs.ERROR


_REFUSE_SUM = forever(structs.StatusFunction(_refuse_sum))


def _normalize(is_log: bool, call: Call) -> int:
    """The kernels hold a row's sum of exponentials in 32 bits, and one shifts by its length."""
    x, quant = call.operand(0)
    is_narrow = call.result.stored.itemsize == 1 and not is_log
    limit = 0.999 * (512 if is_narrow else 4096 if x.itemsize == 1 else 65536)
    if not x.size or x.shape[-1] < limit:
        return call.invoke()
    gain = quant.stepsize * (1 if is_log else call.options("SOFTMAX").beta)
    below = (x - x.max(-1, keepdims=True).astype(np.float32)) * np.float32(gain)
    totals = np.exp(below).sum(-1, dtype=np.float64, keepdims=True)
    rows = np.broadcast_to(totals >= limit, x.shape)
    if not rows.any():
        return call.invoke()
    # The kernel gets a copy, in which a sound row stands in for each of the others.
    sound = ~rows[..., 0]
    safe = np.ascontiguousarray(np.where(rows, x[sound][0], x) if sound.any() else x)
    live = call.graph.context.tensors[structs.ints(call.node.inputs)[0]]
    original, live.data = live.data, safe.ctypes.data
    try:
        status = call.invoke() if sound.any() else structs.OK
    finally:
        live.data = original
    reals = below - np.log(totals) if is_log else np.exp(below) / totals
    steps = reals[rows] / call.result.quant.stepsize
    call.correct(rows, steps, "aborts or overflows on a row that is this long and flat")
    return status


def _divide(call: Call) -> int:
    """The kernel raises both operands to 31 bits, and shifts their quotient back."""
    (a, a_step), (b, b_step) = (
        (stored.astype(np.int32) - quant.zero_offset, quant.stepsize)
        for stored, quant in map(call.operand, (0, 1))
    )
    if status := call.invoke():
        return status
    step, dividend = call.result.quant.stepsize, np.where(b < 0, -a, a)
    multiplier = a_step / (b_step * step) * (1 + 2**-32)  # It is rounded to 31 bits.
    sizes = np.where(dividend < 0, ~dividend, dividend), np.abs(b), multiplier
    dividend_bits, divisor_bits, exponent = (np.frexp(size)[1] for size in sizes)
    is_undefined = (30 - dividend_bits + divisor_bits - exponent) >> 5 != 0
    if is_undefined.any():
        low, high = _CLAMPS.get(call.options("DIV").fused_activation_function, (-np.inf, np.inf))
        reals = np.clip(a * a_step / (b * b_step), low, high)[is_undefined]
        call.correct(is_undefined, reals / step, "shifts a tiny or huge quotient past 31 bits")
    return status


def _multiply(call: Call) -> int:
    """The kernel reads the one scale of its right operand, which is 0 if each channel has one."""
    (x, quant), weights = call.operand(0), call.operand(1).stored
    live = call.graph.context.tensors[structs.ints(call.node.inputs)[1]]
    affine, options = live.quantization.params.contents, call.options("BATCH_MATMUL")
    channels = (-1, *[1] * (weights.ndim - 1 - affine.quantized_dimension))
    zeros = np.reshape(structs.ints(affine.zero_point), channels)
    left = (x.astype(np.float64) - quant.zero_offset) * quant.stepsize
    right = (weights - zeros) * np.reshape(_scales(live), channels)
    left = left.swapaxes(-1, -2) if options.adj_x else left
    right = right.swapaxes(-1, -2) if options.adj_y else right
    steps = left @ right / call.result.quant.stepsize
    call.correct(np.ones(steps.shape, bool), steps.ravel(), "gives zeros for per-channel weights")
    return structs.OK


def _resize(call: Call) -> int:
    """The kernel rounds its step to 1/1024, so far results may lie past the input."""
    if status := call.invoke():
        return status
    x, (stored, quant) = call.operand(0).stored, call.result
    options = call.options("RESIZE_BILINEAR")
    rows, columns = (_positions(x.shape[axis], stored.shape[axis], options) for axis in (1, 2))
    is_past = ((rows >= x.shape[1])[:, None] | (columns >= x.shape[2]))[..., None]
    if is_past.any():
        values = _interpolated(_interpolated(x.astype(np.float32), rows, 1), columns, 2)
        elements = np.broadcast_to(is_past, stored.shape)
        call.correct(elements, values[elements] - quant.zero_offset, "reads past its input")
    return status


def _positions(size: int, count: int, options: Any) -> Array:
    less = options.align_corners and count > 1
    step = (1024 * (size - less) + (count - less) // 2) // (count - less)
    first = step // 2 - 512 if options.half_pixel_centers else 0
    return np.asarray((np.arange(count) * step + first) / 1024)


def _interpolated(values: Array, positions: Array, axis: int) -> Array:
    positions = positions.clip(0, values.shape[axis] - 1)
    low, high = (values.take(ends(positions).astype(int), axis) for ends in (np.floor, np.ceil))
    return np.asarray(low + (high - low) * (positions % 1).reshape(-1, *[1] * (3 - axis)))


_WRAPPERS: dict[str, tuple[Wrapper, tuple[str, ...]]] = {
    "SOFTMAX": (partial(_normalize, False), (*_BYTES, "INT16")),
    "LOG_SOFTMAX": (partial(_normalize, True), _BYTES),
    "BATCH_MATMUL": (_multiply, ("INT8", "INT16")),
    "DIV": (_divide, (*_BYTES, "INT16")),
    "RESIZE_BILINEAR": (_resize, ("INT8", "INT16")),
}
