"""Fused recurrent layers, unrolled. Their state becomes inputs and outputs.

A quantized layer works in floats between its own quantized input, state and result, as the NPU's
ops cannot round as its kernel does.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from qcompiler.dialects import tfl
from qcompiler.passes.tfl.repairs.edit import Edit, element_of, shape_of
from qcompiler.passes.tfl.repairs.faults import tensor_of
from qcompiler.passes.tfl.repairs.repair import BOTH, Replacement, repair
from qcompiler.passes.tfl.repairs.state import Carried
from qcompiler.qhpi import Array
from qcompiler.tflite.constants import real_values

_MOST_STEPS = 512
_ACTIVATIONS = ("NONE", "RELU", "RELU_N1_TO_1", "RELU6", "TANH")
# The positions of an LSTM's operands, for the gates forget, cell, output and input.
_WEIGHTS, _RECURRENT, _BIAS = (2, 3, 4, 1), (6, 7, 8, 5), (13, 14, 15, 12)
_PEEPHOLE, _NORM = (10, None, 11, 9), (21, 22, 23, 20)
_FORGET, _CELL, _OUTPUT, _INPUT = range(4)
_PROJECTION, _PROJECTION_BIAS, _OUTPUT_STATE, _CELL_STATE = range(16, 20)


def _constant(op: Any, position: int | None) -> Any:
    value = op.inputs[position] if position is not None and position < len(op.inputs) else None
    return None if value is None else real_values(tensor_of(value))


def _real(b: Edit, x: SSAValue) -> Any:
    return b.dequantize(x) if tfl.type_of(x).quantization else x


def _stored(b: Edit, x: SSAValue, like: SSAValue) -> Any:
    kind = tfl.type_of(like)
    return (
        b.quantize(x, result=tfl.TensorType.of(kind.element, shape_of(x), kind.quantization))
        if kind.quantization
        else x
    )


def _activated(b: Edit, x: SSAValue, name: str) -> Any:
    return x if name == "NONE" else b.builtin(name, x)


def _clipped(b: Edit, x: SSAValue, limit: float) -> Any:
    return b.minimum(b.maximum(x, -limit), limit) if limit > 0 else x


def _steps(op: Any, b: Edit, weights: Array, bias: Array | None) -> list[SSAValue]:
    """Return what the input adds at each step. One product serves them all."""
    shape, is_time_major = shape_of(op.input), op.options.get("time_major", True)
    sums = b.fully_connected(_real(b, op.input), weights, bias, keep_num_dims=True)
    if len(shape) == 2:
        return [sums]
    count, batch = shape[:2] if is_time_major else shape[1::-1]
    rows = b.reshaped(
        sums if is_time_major else b.permuted(sums, (1, 0, 2)), (count * batch, len(weights))
    )
    return [b.along(rows, 0, range(at * batch, (at + 1) * batch)) for at in range(count)]


def _sequence(op: Any, b: Edit, outputs: Sequence[SSAValue]) -> SSAValue:
    is_time_major = op.options.get("time_major", True)
    return b.joined(outputs, 0 if is_time_major else 1)


def _carried(op: Any, b: Edit, state: SSAValue, shape: Sequence[int]) -> Carried:
    return Carried(op.parent_op(), tfl.type_of(state).replace(shape=shape), b)


def _lstm(op: Any, b: Edit) -> SSAValue:
    gates = range(3 + (op.inputs[_WEIGHTS[_INPUT]] is not None))
    weights, recurrent, biases, peepholes, gains = (
        [_constant(op, positions[gate]) for gate in gates]
        for positions in (_WEIGHTS, _RECURRENT, _BIAS, _PEEPHOLE, _NORM)
    )
    if op.options.get("diagonal_recurrent_tensors"):
        recurrent = [np.diag(own) for own in recurrent]
    has_norm, activation = gains[_FORGET] is not None, op.fused_activation_function
    steps = _steps(op, b, np.concatenate(weights), None if has_norm else np.concatenate(biases))
    (cells, width), batch = recurrent[0].shape, shape_of(steps[0])[0]
    matrix, projection = b.constant(np.concatenate(recurrent)), _constant(op, _PROJECTION)
    projection = None if projection is None else b.constant(projection)
    output_state = _carried(op, b, op.inputs[_OUTPUT_STATE], (batch, width))
    cell_state = _carried(op, b, op.inputs[_CELL_STATE], (batch, cells))
    scales, limit = tfl.type_of(cell_state.value).quantization, op.cell_clip
    if scales:
        limit, activation = min(limit or np.inf, scales.scales[0] * 2**15), "TANH"

    def gate(number: int) -> Any:
        x = sums[number]
        x = x if peepholes[number] is None else b.add(x, b.mul(cell, peepholes[number]))
        if has_norm:
            x = b.sub(x, b.mean(x, [1], keep_dims=True))
            x = b.mul(x, b.rsqrt(b.add(b.mean(b.mul(x, x), [1], keep_dims=True), 1e-8)))
            x = b.add(b.mul(x, gains[number]), biases[number])
        return _activated(b, x, activation) if number == _CELL else b.logistic(x)

    outputs, cell = [output_state.value], _real(b, cell_state.value)
    for given in steps:
        past = b.fully_connected(_real(b, outputs[-1]), matrix, None)
        sums = b.split(1, b.add(given, past), num_splits=len(gates))
        forget = gate(_FORGET)
        admit = gate(_INPUT) if _INPUT in gates else b.sub(1.0, forget)
        cell = _clipped(b, b.add(b.mul(forget, cell), b.mul(admit, gate(_CELL))), limit)
        output = b.mul(gate(_OUTPUT), _activated(b, cell, activation))
        if projection:
            output = b.fully_connected(output, projection, _constant(op, _PROJECTION_BIAS))
            output = _clipped(b, output, op.proj_clip)
        outputs.append(_stored(b, output, op.result))
    output_state.leave(outputs[-1])
    cell_state.leave(_stored(b, cell, cell_state.value))
    return _sequence(op, b, outputs[1:])


def _rnn(op: Any, b: Edit) -> SSAValue:
    steps, matrix = _steps(op, b, _constant(op, 1), _constant(op, 3)), b.constant(_constant(op, 2))
    state = _carried(op, b, op.state, shape_of(steps[0]))
    outputs = [state.value]
    for given in steps:
        sums = b.add(given, b.fully_connected(outputs[-1], matrix, None))
        outputs.append(_activated(b, sums, op.fused_activation_function))
    state.leave(outputs[-1])
    return _sequence(op, b, outputs[1:])


def _svdf(op: Any, b: Edit) -> Replacement:
    """Its filter over time is a depthwise convolution. The state is the window but for its end."""
    batch, (filters, memory) = shape_of(op.input)[0], shape_of(op.time_weights)
    features = b.fully_connected(_real(b, op.input), _constant(op, 1), None)
    window = b.reshaped(_stored(b, features, op.state), (batch, 1, 1, filters))
    if memory > 1:
        state = _carried(op, b, op.state, (batch, memory - 1, 1, filters))
        window = b.joined([state.value, window], 1)
        state.leave(b.along(window, 1, range(1, memory)))
    bias = np.zeros((filters // op.rank, op.rank), np.float32)
    bias[:, 0] = 0 if op.bias is None else _constant(op, 3)
    taps = _constant(op, 2).T.reshape(1, memory, 1, filters)
    sums = b.depthwise_conv_2d(_real(b, window), taps, bias.ravel(), padding="VALID")
    sums = b.sum(b.reshaped(sums, (batch, *bias.shape)), [2]) if op.rank > 1 else sums
    if element_of(op.result) == "FLOAT32":  # The integer kernel only saturates.
        sums = _activated(b, sums, op.fused_activation_function)
    return _stored(b, sums, op.result)


_LAYERS = {"SVDF": _svdf, "RNN": _rnn, "UNIDIRECTIONAL_SEQUENCE_RNN": _rnn}
_LAYERS |= {"LSTM": _lstm, "UNIDIRECTIONAL_SEQUENCE_LSTM": _lstm}


def _may_wrap(bias: SSAValue | None) -> bool:
    """LiteRT's int32 sums overflow beside such a bias, and floats would not follow them."""
    values = tfl.values_of(bias)
    return values is not None and values.dtype.kind == "i" and np.abs(values / 2**30).max() > 1


def can_unroll(op: Any, b: Edit) -> bool:
    if op.op not in _LAYERS or len(op.results) > 1 or not b.mender.settings.floats:
        return False
    if op.op == "SVDF" and _may_wrap(op.bias):
        return False
    operands, shape = [value for value in op.inputs[1:] if value], shape_of(op.input)
    states = [value for value in operands if value.type.data.is_variable]
    steps = shape[not op.options.get("time_major", True)] if len(shape) == 3 else 1
    return (
        len(states) == 1 + ("LSTM" in op.op)
        and all(
            own.has_one_use() if own in states else isinstance(own.owner, tfl.ConstantOp)
            for own in operands
        )
        and op.fused_activation_function in _ACTIVATIONS
        and 0 < steps <= _MOST_STEPS
        and bool(b.mender.faults(op))  # Some runtimes take an LSTM whole.
    )


def is_float(op: Any) -> bool:
    return all(element_of(value) == "FLOAT32" for value in op.inputs if value)


@repair(
    " ".join(_LAYERS), "unroll, and pass the state in and out", when="always", allow="interface"
)
def unroll_layer(op: Any, b: Edit) -> Replacement:
    """A float LSTM, RNN or SVDF -> FULLY_CONNECTED, LOGISTIC, TANH and MUL for each step"""
    return _LAYERS[op.op](op, b) if can_unroll(op, b) and is_float(op) else None


@repair(
    " ".join(_LAYERS),
    "unroll in floats, which may move a result by some steps, and pass the state in and out",
    when="always",
    allow=BOTH,
)
def unroll_quantized_layer(op: Any, b: Edit) -> Replacement:
    """An LSTM, RNN or SVDF with integer weights -> the same steps on the weights' real values"""
    return _LAYERS[op.op](op, b) if can_unroll(op, b) and not is_float(op) else None
