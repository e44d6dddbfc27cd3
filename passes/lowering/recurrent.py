"""LSTM, for one step, and UNIDIRECTIONAL_SEQUENCE_LSTM.

One product gives what the input adds to the gates at all steps, and `q::LstmScan` does the rest.
"""

import math
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from qcompiler.passes.lowering.builder import Builder
from qcompiler.passes.lowering.framework import Lowering, Rule, Support
from qcompiler.passes.lowering.operands import FILLED_INPUTS, check
from qcompiler.passes.lowering.route import reshaped
from qcompiler.passes.lowering.rules import DYNAMIC_RANGE, FLOATS, LSTMS, constant, lstm_state
from qcompiler.qhpi import Array, ElementType, OpRef, OutputDef, QuantParameters, Shape
from qcompiler.tflite.records import Node, Tensor

# The positions of each gate's inputs, for the gates forget, cell, output and input.
_WEIGHTS, _RECURRENT, _BIAS = (2, 3, 4, 1), (6, 7, 8, 5), (13, 14, 15, 12)
_PEEPHOLE, _NORM, _INTERMEDIATE = (10, 24, 11, 9), (21, 22, 23, 20), (1, 2, 3, 0)
_PROJECTION, _PROJECTION_BIAS, _OUTPUT_STATE, _CELL_STATE = range(16, 20)
_ACTIVATIONS = ("NONE", "RELU", "RELU_N1_TO_1", "RELU6", "TANH")


def _is_basic(node: Node) -> bool:
    return node.options.get("kernel_type") == "BASIC"


def _of_gates(node: Node, positions: Sequence[int]) -> list[Tensor | None]:
    return [node.optional_input(at) for at in positions[: 3 + bool(node.optional_input(1))]]


def _sizes(node: Node) -> Shape:
    """Return the batch, the steps, and the depths of the input, the cell and the output."""
    shape, recurrent = node.input(0).shape, node.input(_RECURRENT[0]).shape
    rank = 2 if node.op == "LSTM" else 3
    check(node, len(shape) in (rank, 3), f"its input has the shape {shape}")
    check(node, len(recurrent) in (1, 2), f"its recurrent weights have the shape {recurrent}")
    steps, batch, depth = shape if len(shape) == 3 else (1, *shape)
    if not node.options.get("time_major", True):
        batch, steps = steps, batch
    return batch, steps, depth, recurrent[0], recurrent[-1]


def _shapes(node: Node) -> list[Shape]:
    if _is_basic(node):
        x, output, weights, bias, cell = (node.input(at).shape for at in range(5))
        check(node, len(x) == len(cell) == 2, f"the shapes {x} and {cell} are not of matrices")
        joined, gates = x[1] + cell[1], 4 * cell[1]
        agree = (output, weights, bias, x[0]) == (cell, (gates, joined), (gates,), cell[0])
        check(node, agree, f"the weights {weights} do not suit {x} and a state of {cell}")
        return [cell, cell, (x[0], joined), (x[0], gates)]
    batch, _, depth, cells, width = _sizes(node)
    recurrent = cells if node.options.get("diagonal_recurrent_tensors") else cells * width
    counts = {
        **dict.fromkeys(_WEIGHTS, cells * depth),
        **dict.fromkeys(_RECURRENT, recurrent),
        **dict.fromkeys((*_BIAS, *_PEEPHOLE, *_NORM), cells),
        _PROJECTION: width * cells,
        _PROJECTION_BIAS: width,
        _OUTPUT_STATE: batch * width,
        _CELL_STATE: batch * cells,
    }
    for at, count in counts.items():
        own = node.optional_input(at)
        check(node, not own or math.prod(own.shape) == count, f"{own} needs {count} values")
    needed = [*(t for at in (_WEIGHTS, _RECURRENT, _BIAS) for t in _of_gates(node, at))]
    check(node, all(needed) and len(lstm_state(node)) == 2, "a gate lacks its weights or its bias")
    check(node, node.optional_input(_PROJECTION) or cells == width, "it lacks a projection")
    return [(*node.input(0).shape[:-1], width)]


def _lower_basic(builder: Builder, node: Node) -> list[OpRef]:
    x, output, weights, bias, cell = map(builder.value, node.present_inputs)

    def make(name: str, *inputs: OpRef) -> OpRef:
        return builder.op(f"q::QNN_{name}", inputs, cell.definition)

    joined, no_clamp = (
        builder.root.concat(3, [x, output]),
        np.array([-np.inf, np.inf], x.type.dtype),
    )
    operands = [joined, weights, bias, builder.constant(no_clamp)]
    sums = builder.op("q::QNN_FullyConnected", operands, node.outputs[3])
    admit, added, forget, show = (
        make("Tanh" if n == 1 else "Sigmoid", sums.slice((0, 0, 0, n * cell.shape[3]), cell.shape))
        for n in range(4)
    )
    cell = make("Add", make("Multiply", admit, added), make("Multiply", forget, cell))
    output = make("Multiply", show, make("Tanh", cell))
    _keep(builder, node, [output, cell])
    return [output, cell, joined, sums]


def _keep(builder: Builder, node: Node, values: Sequence[OpRef]) -> None:
    for state, value in zip(lstm_state(node), values, strict=True):
        if state.is_variable:
            builder.bind(state, reshaped(builder, value, state.shape))


def _lower(builder: Builder, node: Node) -> list[OpRef]:
    if _is_basic(node):
        return _lower_basic(builder, node)
    (batch, steps, _, cells, width), (output, cell) = _sizes(node), lstm_state(node)
    is_float, is_time_major = node.output.type in FLOATS, node.options.get("time_major", True)
    gates = _input_gates(builder, node)
    if is_time_major:
        gates = _swapped(builder, gates)
    wide = gates.definition._replace(quant=QuantParameters())
    parts = [
        builder.op("q::QNN_Reshape", [_widened(builder, state)], wide.with_shape((1, batch, 1, n)))
        for state, n in ((output, width), (cell, cells))
    ]
    recurrent = _joined(node, _RECURRENT, cells)
    if node.options.get("diagonal_recurrent_tensors"):
        recurrent = (recurrent.reshape(-1, 1, cells) * np.eye(cells, dtype=recurrent.dtype)).ravel()
    vectors = np.stack([_joined(node, at, cells) for at in (_PEEPHOLE, _NORM, _BIAS)])
    inputs = [
        gates,
        builder.root.concat(3, parts),
        _matrix(builder, node, recurrent.reshape(-1, width)),
        builder.constant(vectors.astype(np.float32 if is_float else np.int32)),
        builder.constant(np.array(_settings(node), np.float32)),
    ]
    if projection := node.optional_input(_PROJECTION):
        inputs.append(_matrix(builder, node, projection.values.reshape(width, cells)))
        inputs.append(builder.constant(_joined(node, [_PROJECTION_BIAS], width, inputs[3].data)))
    states = builder.op("q::LstmScan", inputs, wide.with_shape((1, batch, steps, width + cells)))
    outputs = _narrowed(builder, states.slice((0, 0, 0, 0), (1, batch, steps, width)), output)
    last_cell = states.slice((0, 0, steps - 1, width), (1, batch, 1, cells))
    last_output = outputs.slice((0, 0, steps - 1, 0), (1, batch, 1, width))
    _keep(builder, node, [last_output, _narrowed(builder, last_cell, cell)])
    outputs = _swapped(builder, outputs) if is_time_major else outputs
    return [reshaped(builder, outputs, node.output.shape)]


def _joined(node: Node, positions: Sequence[int], size: int, like: Array | None = None) -> Array:
    """Return the gates' constants end to end, with `size` zeros for each that is absent."""
    parts = [t.values.ravel() if t else np.zeros(size, np.int8) for t in _of_gates(node, positions)]
    return np.concatenate(parts, dtype=None if like is None else like.dtype)


def _matrix(builder: Builder, node: Node, values: Array) -> OpRef:
    if node.output.type not in FLOATS:
        return builder.constant(values, OutputDef(ElementType.QINT8, (1, 1, *values.shape)))
    return builder.value(Tensor(-1, "", node.output.type, values.shape, data=values))


def _swapped(builder: Builder, value: OpRef) -> OpRef:
    _, first, second, depth = value.shape
    definition = value.definition.with_shape((1, second, first, depth))
    return builder.op("q::QNN_Transpose", [value, builder.parameter(0, 2, 1, 3)], definition)


def _widened(builder: Builder, tensor: Tensor) -> OpRef:
    """Return bytes as 16-bit steps from their zero point, and anything else as it is."""
    value = builder.value(tensor)
    if tensor.type != "INT8":
        return value
    wide = OutputDef(ElementType.QINT16, value.shape, value.quant._replace(zero_offset=0))
    return builder.op("q::QNN_Quantize", [value], wide)


def _narrowed(builder: Builder, value: OpRef, like: Tensor) -> OpRef:
    """The reverse of `_widened`."""
    wanted = builder.definition(like).with_shape(value.shape)
    scaled = value.definition._replace(quant=wanted.quant._replace(zero_offset=0))
    value = builder.op("q::QNN_Reshape", [value], scaled)
    return builder.op("q::QNN_Quantize", [value], wanted) if like.type == "INT8" else value


def _input_gates(builder: Builder, node: Node) -> OpRef:
    """This is a convolution, which rounds as LiteRT's LSTM does and a FULLY_CONNECTED does not."""
    (_, _, depth, cells, _), source = _sizes(node), node.input(0)
    x = reshaped(builder, _widened(builder, source), (1, 1, 1, *source.shape)[-4:])
    weights = _matrix(builder, node, _joined(node, _WEIGHTS, 0).reshape(-1, depth))
    channels, bias = weights.shape[2], _joined(node, _BIAS, cells)
    limits = (-np.inf, np.inf) if x.type.is_float else (-32768, 32767)
    inputs = [
        x,
        reshaped(builder, weights, (channels, 1, 1, depth)),
        builder.constant(bias * (not node.optional_input(_NORM[0]))),
        builder.constant(np.array(limits, x.type.dtype)),
        builder.parameter(*(1, 1, 1, 0) * 2),
    ]
    if not x.type.is_float:
        multipliers = _gate_multipliers(node, _WEIGHTS, source.scale)
        inputs.append(builder.constant(np.repeat(multipliers, cells)))
    return builder.op("q::QNN_Conv2d", inputs, x.definition.with_shape((*x.shape[:3], channels)))


def _gate_multipliers(node: Node, positions: Sequence[int], scale: float) -> Array:
    """Return what takes each gate's products to its own steps, in float32 as LiteRT has it."""
    weights = np.array([t.scale if t else 0 for t in _of_gates(node, positions)], np.float32)
    has_norm = node.optional_input(_NORM[0])
    steps = [node.intermediates[at].scale if has_norm else 2**-12 for at in _INTERMEDIATE]
    return np.asarray(weights * np.float32(scale) / np.array(steps[: len(weights)], np.float32))


def _settings(node: Node) -> list[float]:
    activation = _ACTIVATIONS.index(node.options["fused_activation_function"])
    first = [activation, bool(node.optional_input(_NORM[0]))]
    clips = np.array([node.options["cell_clip"], node.options["proj_clip"]], np.float32)
    if node.output.type in FLOATS:
        return [*first, *clips, *[0] * 5]
    (output, cell), hidden = lstm_state(node), node.intermediates[4]
    clips = np.minimum(clips / np.array([cell.scale, node.output.scale], "f4"), (32767, 127))
    bits, projection = -round(math.log2(cell.scale)), node.optional_input(_PROJECTION)
    product = np.float32(projection.scale if projection else 0) * np.float32(hidden.scale)
    return [
        *(*first, *np.trunc(clips), bits, 2**-15 / hidden.scale * 2**-15, hidden.zero_point),
        *(float(product / np.float32(output.scale)), output.zero_point),
        *_gate_multipliers(node, _RECURRENT, output.scale),
        *_gate_multipliers(node, _PEEPHOLE, 2.0**-bits),
        *(gain.scale if gain else 0 for gain in _of_gates(node, _NORM)),
    ]


def _type_offense(node: Node, _: Support) -> str | None:
    tensors = (*node.present_inputs, *node.outputs)
    if node.input(0).type in FLOATS or _is_basic(node):
        return next((f"{t} is {t.type.lower()}" for t in tensors if t.type not in FLOATS), None)
    wanted = {
        **dict.fromkeys((0, *_WEIGHTS, *_RECURRENT, _PROJECTION, _OUTPUT_STATE), "INT8"),
        **dict.fromkeys((*_PEEPHOLE, *_NORM, _CELL_STATE), "INT16"),
        **dict.fromkeys((*_BIAS, _PROJECTION_BIAS), "INT32"),
    }
    pairs = [(node.output, "INT8"), *((node.optional_input(at), k) for at, k in wanted.items())]
    for tensor, kind in pairs:
        if tensor and tensor.type != kind:
            return f"{tensor} is {tensor.type.lower()}"
        if (
            tensor
            and kind != "INT32"
            and (not tensor.quantization or tensor.quantization.per_channel)
        ):
            return f"{tensor} has no single scale"
    if len(node.intermediates) != 5 or not node.intermediates[4].quantization:
        return "it lacks the five intermediate tensors of that kernel"
    cell = node.input(_CELL_STATE)
    power = math.log2(cell.scale) if 0 < cell.scale < 1 else 0
    is_power = abs(power - round(power)) < 1e-3 and -15 <= round(power) <= -9
    return None if is_power else f"{cell} has the scale {cell.scale:g}"


def _computed_offense(node: Node, _: Support) -> str | None:
    fixed = (t for t in node.present_inputs[1:] if t not in lstm_state(node))
    return next((f"{t} is computed" for t in fixed if not t.is_constant), None)


def _activation_offense(node: Node, _: Support) -> str | None:
    name = node.options["fused_activation_function"]
    return None if name in _ACTIVATIONS else f"it is {name}"


@np.errstate(all="ignore")
def _multiplier_offense(node: Node, _: Support) -> str | None:
    if node.output.type in FLOATS:
        return None
    numbers = [*_settings(node), *_gate_multipliers(node, _WEIGHTS, node.input(0).scale)]
    return None if np.isfinite(np.array(numbers, np.float32)).all() else "one overflows"


_RULES = (
    DYNAMIC_RANGE,
    Rule(
        "type",
        "Tensors must be floats, or int8 with an int16 cell whose scale is from 2^-15 to 2^-9.",
        "Export the model with LiteRT's standard quantization.",
        _type_offense,
    ),
    replace(constant("weights and biases"), offense=_computed_offense),
    Rule(
        "fused-activation",
        "The activation must be TANH or of the RELU family.",
        "Export the cell unrolled, as fully connected and elementwise ops.",
        _activation_offense,
    ),
    Rule(
        "multipliers",
        "The multipliers that its scales give must fit float32.",
        "Quantize the model again.",
        _multiplier_offense,
    ),
    FILLED_INPUTS,
)

LOWERINGS = [Lowering(op, _lower, _shapes, _RULES) for op in LSTMS]
