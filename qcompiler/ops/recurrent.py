"""The recurrence of an LSTM. What its input adds to the gates is a product, made beforehand.

    q::LstmScan  gates (1, batch, steps, G * cells), state (1, batch, 1, outputs + cells),
                 recurrent (1, 1, G * cells, outputs), vectors (1, 1, 3, G * cells), settings,
                 [projection (1, 1, outputs, cells), projection bias]
              -> the state after each step (1, batch, steps, outputs + cells)

The G gates are forget, cell, output and, unless it is coupled to the first, input. A state is the
output, then the cell. `vectors` has the peephole weights, then the gain and the bias of the layer
norm. `settings` is a FLOAT32 `Settings`.

Tensors are floats, or else QINT16 with no zero offset, with QINT8 matrices and INT32 vectors. Such
integers follow LiteRT's 8x8 to 16-bit kernel.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from qcompiler.ops.arithmetic.fixed_functions import inverse_root
from qcompiler.ops.arithmetic.fixed_point import rounding_shift, scale_double, split_multiplier
from qcompiler.ops.arithmetic.short_functions import logistic, tanh
from qcompiler.ops.common import PARAMETER, in_tcm, require
from qcompiler.ops.native import native_call
from qcompiler.ops.pixels import room, vector_kernel
from qcompiler.ops.streaming import with_streaming
from qcompiler.qhpi import (
    NO_TILING,
    Array,
    ElementType,
    Kernel,
    MemLoc,
    NativeCall,
    Op,
    OpInfo,
    OpRef,
    RuntimeHandle,
    Shape,
    Tensor,
    Work,
)

_FORGET, _CELL, _OUTPUT, _INPUT = range(4)
_ACTIVATIONS: tuple[Callable[[Array], Array], ...] = (
    np.positive,
    lambda x: np.maximum(x, 0),
    lambda x: np.clip(x, -1, 1),
    lambda x: np.clip(x, 0, 6),
    np.tanh,
)
_TYPES = {
    ElementType.FLOAT16: (ElementType.FLOAT16, ElementType.FLOAT32),
    ElementType.QINT16: (ElementType.QINT8, ElementType.INT32),
}
"""What the C kernels take: by the type of the state, that of the matrices and of the vectors."""


class Settings(NamedTuple):
    """For integers, three multipliers follow for each gate: of its recurrent sums, its peephole
    and its layer norm. Clips are in stored values."""

    activation: float
    """NONE, RELU, RELU_N1_TO_1, RELU6 or TANH, by position."""
    has_norm: float
    cell_clip: float
    projection_clip: float
    cell_bits: float = 0
    """The cell's fractional bits."""
    hidden_multiplier: float = 0
    hidden_zero: float = 0
    projection_multiplier: float = 0
    output_zero: float = 0


@dataclass
class _FloatCell:
    settings: Settings
    multipliers: Array
    recurrent: Array
    vectors: Array
    projection: Sequence[Array]

    def step(self, given: Array, output: Array, cell: Array) -> tuple[Array, Array]:
        activation = _ACTIVATIONS[int(self.settings.activation)]
        sums = given + (output @ self.recurrent.T).reshape(given.shape)

        def gate(number: int, cell: Array) -> Array:
            peephole, gain, bias = self.vectors[:, number]
            x = sums[:, number] + peephole * cell
            if self.settings.has_norm:
                x = x - x.mean(-1, keepdims=True)
                x = x / np.sqrt(np.square(x).mean(-1, keepdims=True) + 1e-8) * gain + bias
            return activation(x) if number == _CELL else 1 / (1 + np.exp(-x))

        forget = gate(_FORGET, cell)
        admit = gate(_INPUT, cell) if given.shape[1] > _INPUT else 1 - forget
        cell = _clipped(forget * cell + admit * gate(_CELL, cell), self.settings.cell_clip)
        output = gate(_OUTPUT, cell) * activation(cell)
        if self.projection:
            weights, bias = self.projection
            output = _clipped(output @ weights.T + bias, self.settings.projection_clip)
        return output, cell


class _IntegerCell(_FloatCell):
    def step(self, given: Array, output: Array, cell: Array) -> tuple[Array, Array]:
        own, (recurrent, peephole, _) = self.settings, self.multipliers[:, :, None]
        bits, zero, hidden_zero = int(own.cell_bits), int(own.output_zero), int(own.hidden_zero)
        sums = (output @ self.recurrent.T).reshape(given.shape)
        sums = _saturated(given + _scaled(sums, recurrent), 16)

        def gate(number: int, cell: Array) -> Array:
            seen = _scaled(self.vectors[0, number] * cell, peephole[number])
            x = _saturated(sums[:, number] + seen, 16)
            x = self._normalized(x, number) if own.has_norm else x
            return tanh(x, 12) if number == _CELL else logistic(x)

        forget = gate(_FORGET, cell)
        admit = gate(_INPUT, cell) if given.shape[1] > _INPUT else 32767 - forget
        added = rounding_shift(admit * gate(_CELL, cell), 30 - bits).astype(np.int16)
        cell = _clipped(_saturated(rounding_shift(forget * cell, 15) + added, 16), own.cell_clip)
        hidden = _scaled(gate(_OUTPUT, cell) * tanh(cell, bits), own.hidden_multiplier)
        if not self.projection:
            return _saturated(hidden + hidden_zero, 8) - zero, cell
        weights, bias = self.projection
        sums = (_saturated(hidden - hidden_zero, 8) + hidden_zero) @ weights.T + bias
        stored = _saturated(_scaled(sums, own.projection_multiplier) + zero, 8)
        return _clipped(stored, own.projection_clip) - zero, cell

    def _normalized(self, x: Array, number: int) -> Array:
        (_, gain, bias), step = self.vectors[:, number], self.multipliers[2, number]
        mean = _truncated(x.sum(-1, keepdims=True) * 1024, len(gain))
        squares = (x * x).sum(-1, keepdims=True) * (2**20 // len(gain))
        variance = _truncated(squares - mean * mean, 2**20)
        variance = np.where(variance < 1, max(int(10000 * step), 1), variance)
        wide = (scale_double(1024 * x - mean, *inverse_root(variance)) * gain + bias).astype("i4")
        mantissa, exponent = split_multiplier(step)
        return _saturated(scale_double(rounding_shift(wide, 10), mantissa, exponent + 12), 16)


def _clipped(values: Array, limit: float) -> Array:
    bound = values.dtype.type(limit)
    return np.asarray(np.clip(values, -bound, bound)) if limit > 0 else values


def _saturated(values: Array, bits: int) -> Array:
    return np.asarray(np.clip(values, -(1 << bits - 1), (1 << bits - 1) - 1))


def _scaled(values: Array, multiplier: Array | float) -> Array:
    return scale_double(values, *split_multiplier(multiplier))


def _truncated(values: Array, divisor: int) -> Array:
    return np.asarray(np.sign(values) * (np.abs(values) // divisor))


def _settings(tensor: Tensor) -> tuple[Settings, Array]:
    numbers, count = tensor.read().ravel(), len(Settings._fields)
    require(numbers.size >= count and numbers[0] in range(len(_ACTIVATIONS)), "an LSTM's settings")
    return Settings(*numbers[:count].tolist()), numbers[count:].reshape(3, -1)


def lstm_scan(result: Tensor, inputs: Sequence[Tensor]) -> Array:
    is_float = result.type.is_float
    gates, state, recurrent, vectors, _, *projection = (
        tensor.read_real()[0] if is_float else tensor.read()[0].astype(np.int64)
        for tensor in inputs
    )
    width = recurrent.shape[2]
    output, cell = np.split(state[:, 0], [width], axis=1)
    gates = gates.reshape(*gates.shape[:2], -1, cell.shape[1])
    step = (_FloatCell if is_float else _IntegerCell)(
        *_settings(inputs[4]),
        recurrent[0],
        vectors.reshape(3, *gates.shape[2:]),
        [array[0] for array in projection],
    ).step
    states = np.empty(result.shape[1:], gates.dtype)
    for time in range(gates.shape[1]):
        output, cell = step(gates[:, time], output, cell)
        states[:, time, :width], states[:, time, width:] = output, cell
    return states


@cache
def _tables(cell_bits: int) -> Array:
    every = np.arange(-32768, 32768)
    return np.array([logistic(every), tanh(every, 12), tanh(every, cell_bits)], np.int16)


def _bind(
    handle: RuntimeHandle, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
) -> NativeCall | None:
    (result,), (gates, state, recurrent, vectors, settings, *projection) = outputs, inputs
    own, multipliers = _settings(settings)
    tensors = [result, gates, state, recurrent, vectors, *projection]
    matrix, vector = _TYPES.get(result.type, (None, None))
    types = [*[result.type] * 3, matrix, vector, matrix, vector]
    if own.has_norm or [tensor.type for tensor in tensors] != types[: len(tensors)]:
        return None
    (_, batch, steps, size), (*_, depth, width) = result.shape, recurrent.shape
    cells = size - width
    count = depth // max(cells, 1)
    sizes = [(batch, steps, size), (batch, steps, count, cells), (batch, size)]
    sizes += [(count, cells, width), (3, count, cells), (width, cells), (width,)]
    fits = all(t.definition.size == math.prod(n) for t, n in zip(tensors, sizes, strict=False))
    require(fits and count in (3, 4) and (projection or width == cells), "an LSTM's shapes differ")
    integers: list[int | Array] = [0] * 5
    if not result.type.is_float:
        require(9 <= own.cell_bits <= 15 and multipliers.shape[1] == count, "an LSTM's settings")
        reals = np.pad(multipliers[:2], [(0, 0), (0, 4 - count)])
        reals = np.append(reals, [own.hidden_multiplier, own.projection_multiplier])
        integers = [int(own.cell_bits), int(own.hidden_zero), int(own.output_zero)]
        integers += [np.stack(split_multiplier(reals), 1), _tables(int(own.cell_bits))]
    return native_call(
        handle,
        "recurrent",
        f"lstm_{result.type.name.lower()}",
        *[*(tensor.address for tensor in tensors), 0, 0][:7],
        *(batch, steps, count, cells, width, int(own.activation)),
        *(own.cell_clip, own.projection_clip, *integers),
    )


def _split(op: Op) -> Op | OpRef:
    """Halve a sequence until one row of the batch leaves half of TCM to the weights."""
    (gates, state, *constants), result = op.inputs, op.outputs[0]
    _, batch, steps, depth = gates.shape
    if steps == 1 or 2 * steps * (depth + state.shape[3]) * gates.type.size <= room(op):
        return op
    parts = []
    for first, count in ((0, steps // 2), (steps // 2, steps - steps // 2)):
        inputs = [gates.slice((0, 0, first, 0), (1, batch, count, depth)), state, *constants]
        own = result.with_shape((1, batch, count, state.shape[3]))
        parts.append(op.create(op.name, inputs, [own]).reference())
        state = parts[-1].slice((0, 0, count - 1, 0), state.shape)
    return op.concat(2, parts)


def _build_tile(op: Op, start: Shape, extent: Shape) -> Op:
    rows = [value.slice(start, (*extent[:2], *value.shape[2:])) for value in op.inputs[:2]]
    return op.create(op.name, [*rows, *op.inputs[2:]], [op.outputs[0].with_shape(extent)])


def _weight_bytes(op: Op) -> int:
    return sum(value.definition.size * value.type.size for value in op.inputs[2:])


def _cost(handle: RuntimeHandle, inputs: Sequence[Tensor]) -> Work:
    """Matrices that stay in DDR are read again at every step."""
    gates, matrices = inputs[0], (inputs[2], *inputs[5:6])
    _, batch, steps, _ = gates.shape
    streamed = sum(t.nbytes for t in inputs[2:] if t.placement == MemLoc.DDR_ONLY)
    return Work(
        ddr_bytes=steps * streamed,
        hvx_macs=batch * steps * sum(matrix.definition.size for matrix in matrices),
        hvx_function_elements=gates.definition.size * 5 / 4,
    ) + Work.arithmetic(gates.type, 4 * gates.nbytes)


def _kernel(has_projection: bool) -> Kernel:
    flat = in_tcm(ElementType.ANY)
    inputs = [*[flat] * 4, PARAMETER, *[flat, flat] * has_projection]
    return vector_kernel(lstm_scan, inputs, flat, _cost, _bind)


OPS = with_streaming(
    OpInfo(
        "LstmScan",
        [_kernel(False), _kernel(True)],
        inputs="gates, state, recurrent, vectors, settings, projection?, projection_bias?",
        early_rewrite=_split,
        shape_required=lambda _: (1, 1, NO_TILING, NO_TILING),
        build_tile=_build_tile,
    ),
    _weight_bytes,
)
