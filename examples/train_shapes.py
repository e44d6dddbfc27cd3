"""Train the example: a small CNN that names the shape in a 32 x 32 picture.

Draws its own pictures, trains with NumPy, and writes `shapes_float.tflite`, `shapes_int8.tflite`,
`shapes_int4.tflite` and `inputs/<class>.npy` beside this file. LiteRT only writes the files and
measures the result.
"""

from dataclasses import replace
from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.lib.stride_tricks import sliding_window_view

from qcompiler.files import write_atomically
from qcompiler.litert.oracle import run_oracle_calls
from qcompiler.tflite.reader import read_model
from qcompiler.tflite.writer import write_model

HERE = Path(__file__).parent
SIZE = 32
STEPS, BATCH, LEARNING_RATE = 2500, 32, 0.006
INPUT_SCALE = 1 / 128

# Whether the point (x, y) is inside each shape, drawn with a radius of 1.
SHAPES = {
    "circle": lambda x, y: np.hypot(x, y) < 1,
    "square": lambda x, y: np.maximum(abs(x), abs(y)) < 0.8,
    "triangle": lambda x, y: (y > -0.55) & (y + 1.73 * abs(x) < 1.1),
    "cross": lambda x, y: (np.minimum(abs(x), abs(y)) < 0.25) & (np.hypot(x, y) < 1),
    "ring": lambda x, y: abs(np.hypot(x, y) - 0.8) < 0.2,
}


def draw(rng, labels):
    """Return noisy pictures in [-1, 1], each of a light shape at any angle on a dark ground."""
    rows, columns = np.mgrid[:SIZE, :SIZE]
    pictures = rng.normal(0, 0.08, (len(labels), SIZE, SIZE, 3))
    for picture, label in zip(pictures, labels, strict=True):
        centre, radius = complex(*rng.uniform(12, 19, 2)), rng.uniform(7, 11)
        points = (columns + 1j * rows - centre) / radius * np.exp(2j * np.pi * rng.random())
        inside = list(SHAPES.values())[label](points.real, points.imag)
        picture += np.where(inside[..., None], rng.uniform(0, 0.9, 3), rng.uniform(-0.9, -0.2, 3))
    return pictures.clip(-1, 127 / 128).astype(np.float32)


class Layer:
    """`forward` and `backward` compute in float; `export` adds the int8 op to a `Writer`."""

    parameters = ()

    def __call__(self, x):
        self.x = x
        self.y = self.forward(x)
        return self.y


class Weighted(Layer):
    def __init__(self, rng, shape, fan_in, channels):
        self.weights = rng.normal(0, (2 / fan_in) ** 0.5, shape).astype(np.float32)
        self.bias = np.zeros(channels, np.float32)
        self.parameters = (self.weights, self.bias)


class Convolution(Weighted):
    """With SAME padding and a ReLU. Without `outputs` it is depthwise."""

    def __init__(self, rng, size, inputs, outputs=None, stride=1):
        self.size, self.stride, self.is_depthwise = size, stride, outputs is None
        fan_in = size * size * (1 if self.is_depthwise else inputs)
        super().__init__(rng, (outputs or 1, size, size, inputs), fan_in, outputs or inputs)
        total = size - stride
        self.padding = [(0, 0), *[(total // 2, total - total // 2)] * 2, (0, 0)]

    def windows(self, padded):
        view = sliding_window_view(padded, (self.size,) * 2, axis=(1, 2), writeable=True)
        return np.moveaxis(view[:, :: self.stride, :: self.stride], 3, 5)

    def forward(self, x):
        self.padded = np.pad(x, self.padding)
        self.taps = np.ascontiguousarray(self.windows(self.padded))
        if self.is_depthwise:
            y = np.einsum("nhwijc,ijc->nhwc", self.taps, self.weights[0])
        else:
            y = np.tensordot(self.taps, self.weights, [(3, 4, 5), (1, 2, 3)])
        return np.maximum(y + self.bias, 0)

    def backward(self, dy):
        dy = dy * (self.y > 0)
        if self.is_depthwise:
            dw = np.einsum("nhwijc,nhwc->ijc", self.taps, dy)[None]
            dtaps = dy[:, :, :, None, None] * self.weights[0]
        else:
            dw = np.tensordot(dy, self.taps, [(0, 1, 2)] * 2)
            dtaps = np.tensordot(dy, self.weights, 1)
        self.gradients = (dw, dy.sum((0, 1, 2)))
        dx = np.zeros_like(self.padded)
        windows = self.windows(dx)
        for i, j in np.ndindex(self.size, self.size):
            windows[:, :, :, i, j] += dtaps[:, :, :, i, j]
        start, length = self.padding[1][0], self.x.shape[1]
        return dx[:, start : start + length, start : start + length]

    def export(self, writer, x):
        op, table, axis = ("CONV_2D", "Conv2DOptions", 0)
        options = {"strideW": self.stride, "strideH": self.stride, "fusedActivationFunction": 1}
        if self.is_depthwise:
            op, table, axis = ("DEPTHWISE_CONV_2D", "DepthwiseConv2DOptions", 3)
            options["depthMultiplier"] = 1
        return writer.op(op, [x, *writer.weights(self, x, axis)], self.y, table, **options)


class Residual(Layer):
    def __init__(self, *layers):
        self.layers = layers

    def forward(self, x):
        return x + forward(self.layers, x)

    def backward(self, dy):
        return dy + backward(self.layers, dy)

    def export(self, writer, x):
        return writer.op("ADD", [x, export(self.layers, writer, x)], self.y, "AddOptions")


class MaxPool(Layer):
    def forward(self, x):
        batch, height, width, channels = x.shape
        return x.reshape(batch, height // 2, 2, width // 2, 2, channels).max((2, 4))

    def backward(self, dy):
        y, dy = (array.repeat(2, 1).repeat(2, 2) for array in (self.y, dy))
        return dy * (self.x == y)

    def export(self, writer, x):
        window = dict.fromkeys(("strideW", "strideH", "filterWidth", "filterHeight"), 2)
        # A pool keeps its input's quantization.
        quantization = writer.quantization(x)
        return writer.op("MAX_POOL_2D", [x], self.y, "Pool2DOptions", quantization, **window)


class Mean(Layer):
    def forward(self, x):
        return x.mean((1, 2))

    def backward(self, dy):
        return np.broadcast_to(dy[:, None, None] / self.x[0, :, :, 0].size, self.x.shape)

    def export(self, writer, x):
        axes = writer.constant("axes", np.array([1, 2], np.int32))
        return writer.op("MEAN", [x, axes], self.y, "ReducerOptions")


class Dense(Weighted):
    def __init__(self, rng, inputs, outputs):
        super().__init__(rng, (outputs, inputs), inputs, outputs)

    def forward(self, x):
        return x @ self.weights.T + self.bias

    def backward(self, dy):
        self.gradients = (dy.T @ self.x, dy.sum(0))
        return dy @ self.weights

    def export(self, writer, x):
        operands = [x, *writer.weights(self, x, axis=0)]
        return writer.op("FULLY_CONNECTED", operands, self.y, "FullyConnectedOptions")


def forward(layers, x):
    for layer in layers:
        x = layer(x)
    return x


def backward(layers, dy):
    for layer in reversed(layers):
        dy = layer.backward(dy)
    return dy


def export(layers, writer, x):
    for layer in layers:
        x = layer.export(writer, x)
    return x


def train(rng):
    """Return the network, trained by Adam on the cross entropy."""
    block = [Convolution(rng, 3, 32), Convolution(rng, 1, 32, 32)]
    layers = [
        Convolution(rng, 3, 3, 12, stride=2),
        Convolution(rng, 3, 12, 32, stride=2),
        Residual(*block),
        MaxPool(),
        Convolution(rng, 3, 32, 64),
        Mean(),
        Dense(rng, 64, len(SHAPES)),
    ]
    trained = [layer for layer in layers + block if layer.parameters]
    parameters = [array for layer in trained for array in layer.parameters]
    moments = [np.zeros((2, *array.shape), np.float32) for array in parameters]
    for step in range(1, STEPS + 1):
        labels = rng.integers(len(SHAPES), size=BATCH)
        logits = forward(layers, draw(rng, labels))
        error = np.exp(logits - logits.max(1, keepdims=True))
        error /= error.sum(1, keepdims=True)
        error[np.arange(BATCH), labels] -= 1
        backward(layers, error / BATCH)
        rate = LEARNING_RATE * (1 - step / STEPS) * (1 - 0.99**step) ** 0.5 / (1 - 0.9**step)
        gradients = [array for layer in trained for array in layer.gradients]
        for array, gradient, (mean, square) in zip(parameters, gradients, moments, strict=True):
            mean += 0.1 * (gradient - mean)
            square += 0.01 * (gradient**2 - square)
            array -= rate * mean / (np.sqrt(square) + 1e-8)
    return layers


class Writer:
    """Collects a model's tensors and ops, and quantizes them."""

    def __init__(self):
        self.graph = schema.SubGraphT(tensors=[], operators=[], name="main")
        self.model = schema.ModelT(3, [], [self.graph], buffers=[schema.BufferT()])

    def tensor(self, name, shape, dtype, scale=None, zero_point=0, axis=0):
        kind = getattr(schema.TensorType, np.dtype(dtype).name.upper())
        tensor = schema.TensorT(list(shape), kind, name=name)
        if scale is not None:
            scales = np.array(scale, np.float32, ndmin=1)
            tensor.quantization = schema.QuantizationParametersT(
                scale=scales, zeroPoint=[zero_point] * len(scales), quantizedDimension=axis
            )
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def set_edges(self, picture, output):
        self.graph.inputs, self.graph.outputs = [picture], [output]

    def quantization(self, index):
        parameters = self.graph.tensors[index].quantization
        return parameters.scale[0], parameters.zeroPoint[0]

    def constant(self, role, values, scale=None, axis=0):
        name = f"{role}_{len(self.graph.operators)}"
        index = self.tensor(name, values.shape, values.dtype, scale, axis=axis)
        self.graph.tensors[index].buffer = len(self.model.buffers)
        self.model.buffers.append(schema.BufferT(values.ravel().view(np.uint8)))
        return index

    def weights(self, layer, x, axis):
        """Add symmetric weights with a scale per channel, and their bias."""
        others = tuple(other for other in range(layer.weights.ndim) if other != axis)
        scales = abs(layer.weights).max(others, keepdims=True) / 127
        weights = np.round(layer.weights / scales).astype(np.int8)
        bias_scales = scales.ravel() * self.quantization(x)[0]
        bias = np.round(layer.bias / bias_scales).astype(np.int32)
        return (
            self.constant("weights", weights, scales.ravel(), axis),
            self.constant("bias", bias, bias_scales),
        )

    def op(self, op, inputs, results, table, quantization=None, **options):
        """Add an op. Unless given, its output's quantization spans the float `results`."""
        low, high = min(results.min(), 0), results.max()
        scale = (high - low) / 255
        quantization = quantization or (scale, round(-low / scale) - 128)
        position = len(self.graph.operators)
        name, shape = f"{op.lower()}_{position}", (1, *results.shape[1:])
        output = self.tensor(name, shape, np.int8, *quantization)
        code = getattr(schema.BuiltinOperator, op)
        self.model.operatorCodes.append(schema.OperatorCodeT(code, builtinCode=code))
        member, filled = getattr(schema.BuiltinOptions, table), getattr(schema, f"{table}T")
        operator = schema.OperatorT(position, inputs, [output], member, filled(**options))
        self.graph.operators.append(operator)
        return output


class FloatWriter(Writer):
    """Writes the same model as it was trained."""

    def tensor(self, name, shape, dtype, *quantization, axis=0):
        return super().tensor(name, shape, np.float32 if dtype == np.int8 else dtype)

    def set_edges(self, picture, output):
        """Quantizers calibrate a model through its signature."""
        super().set_edges(picture, output)
        edges = [schema.TensorMapT("picture", picture)], [schema.TensorMapT("scores", output)]
        self.model.signatureDefs = [schema.SignatureDefT(*edges, "serving_default")]

    def quantization(self, index):
        return None

    def weights(self, layer, x, axis):
        return self.constant("weights", layer.weights), self.constant("bias", layer.bias)


def written_model(writer, layers, calibration_pictures):
    logits = forward(layers, calibration_pictures)
    picture = writer.tensor("picture", (1, SIZE, SIZE, 3), np.int8, INPUT_SCALE)
    x = export(layers, writer, picture)
    output = writer.op("SOFTMAX", [x], logits, "SoftmaxOptions", (1 / 256, -128), beta=1.0)
    writer.graph.tensors[output].name = "probabilities"
    writer.set_edges(picture, output)
    writer.model.description = "Classes: " + ", ".join(SHAPES)
    builder = flatbuffers.Builder()
    builder.Finish(writer.model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def with_int4_convolutions(int8_model):
    """Round the inner convolutions' weights to 4 bits, in the form that quantizers write."""
    model = read_model(int8_model)
    for node in [node for node in model.subgraphs[0].nodes if node.op == "CONV_2D"][1:]:
        for tensor in node.inputs[1:]:
            tensor.data = np.round(tensor.data * (7 / 127)).astype(tensor.data.dtype)
            scales = tuple(scale * 127 / 7 for scale in tensor.quantization.scales)
            tensor.quantization = replace(tensor.quantization, scales=scales)
        node.inputs[1].type, node.version = "INT4", 7
    return write_model(model)


def main():
    rng = np.random.default_rng(0)
    labels = np.arange(2000) % len(SHAPES)
    trained = train(rng), draw(rng, labels[:250])
    write_atomically(HERE / "shapes_float.tflite", [written_model(FloatWriter(), *trained)])
    model = written_model(Writer(), *trained)
    write_atomically(HERE / "shapes_int8.tflite", [model])
    write_atomically(HERE / "shapes_int4.tflite", [with_int4_convolutions(model)])

    pictures = np.round(draw(rng, labels) / INPUT_SCALE).astype(np.int8)[:, None]
    results = run_oracle_calls(model, [[picture] for picture in pictures])
    accuracy = np.mean([result.outputs[0].argmax() for result in results] == labels)
    print(f"{len(model)} bytes; {accuracy:.2%} right on {len(labels)} new pictures, in int8")
    (HERE / "inputs").mkdir(exist_ok=True)
    for name, picture in zip(SHAPES, pictures, strict=False):
        np.save(HERE / "inputs" / f"{name}.npy", picture)


if __name__ == "__main__":
    main()
