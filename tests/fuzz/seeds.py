"""Small models to damage. Between them they have every op that has a lowering."""

from functools import cache

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tests.support import mixed, movement
from tests.support.elementwise import TESTS, Elementwise
from tests.support.lstm import lstm_model
from tests.support.products import KINDS, blockwise_model, product_model

TYPES = ("int8", "uint8", "int16", "float32")
PICTURE = (1, 11, 9, 35)
_QUANTIZED_CURVES = "RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1 LEAKY_RELU LOGISTIC TANH GELU ELU ABS"
_FLOAT_CURVES = "HARD_SWISH EXP LOG SQRT RSQRT SIN COS SQUARE FLOOR CEIL ROUND SIGN NEG"


@cache
def seed_models():
    """Return the bytes of each, by name."""
    families = (_products, _moves, _elementwise, _windows, _indexed, _folded, _graphs)
    models = [pair for family in families for pair in family()]
    return {f"{number}-{name}": model for number, (name, model) in enumerate(models)}


def _single(op, dtype, *operands, result=None, quantization=None, **options):
    """Tuples are the shapes of inputs, arrays are inputs with their type, the rest constants."""
    m = Elementwise(dtype)

    def operand(value):
        if isinstance(value, tuple):
            return m.variable(*value)
        return m.given(value) if isinstance(value, np.ndarray) else m.constant(value)

    inputs = list(map(operand, operands))
    if quantization == "same":
        source = m.graph.tensors[inputs[0]].quantization
        quantization = source and {"scale": source.scale, "zero_point": source.zeroPoint}
    output = m.apply(op, *inputs, dtype=result, quantization=quantization, **options)
    return f"{op}-{dtype}", m.build(output)


def _products():
    for kind in KINDS:
        if kind.startswith("16x16"):
            yield f"dense-{kind}", product_model("FULLY_CONNECTED", kind, (3, 70), (40, 70))
        else:
            yield (
                f"conv-{kind}",
                product_model("CONV_2D", kind, PICTURE, (34, 3, 3, 35), stride_w=2),
            )
    for kind in ("int8", "16x8", "float"):
        for op, shape, weights, details in [
            ("CONV_2D", (1, 12, 13, 3), (8, 3, 3, 3), {"dilation_h_factor": 2}),
            ("CONV_2D", (1, 5, 6, 64), (64, 1, 3, 8), {"padding": "VALID"}),
            ("FULLY_CONNECTED", (3, 700), (40, 700), {}),
            ("BATCH_MATMUL", (2, 3, 5, 40), (1, 3, 40, 9), {"computed": ["weights"]}),
            ("TRANSPOSE_CONV", (1, 4, 5, 6), (7, 3, 3, 6), {"result": [1, 8, 5, 7], "stride_h": 2}),
        ]:
            kind_here = "16x16" if (op, kind) == ("BATCH_MATMUL", "16x8") else kind
            yield f"{op}-{kind}", product_model(op, kind_here, shape, weights, **details)
    volume, weights = (1, 3, 4, 5, 2), (2, 2, 2, 2, 2)
    yield "CONV_3D", product_model("CONV_3D", "float", volume, weights)
    op = "CONV_3D_TRANSPOSE"
    yield op, product_model(op, "float", volume, weights, result=list(volume))


def _moves():
    more = [movement.case("BROADCAST_TO", movement.data(3, 1), [2, 3, 40])]
    for number, (op, operands, options) in enumerate(movement.SMALL + more):
        dtype = TYPES[number % 4] if number % 2 else "int8"
        yield op, movement.one_node(op, operands, dtype, **options)
        if number % 4 == 1:
            yield f"{op}-folded", movement.one_node(op, operands, dtype, constant=True, **options)
    yield _single("PADV2", "int8", (2, 3), [[1, 0], [2, 2]], np.int8(3), quantization="same")


def _elementwise():
    for dtype, ops in (("int8", _QUANTIZED_CURVES), ("float32", _FLOAT_CURVES)):
        for op in ops.split():
            yield _single(op, dtype, (2, 5, 9))
    for dtype in (*TYPES, "int32"):
        for op in ("ADD", "SUB", "MUL"):
            yield _single(op, dtype, PICTURE, (1, 1, 35) if op == "MUL" else PICTURE)
    for op in ("DIV", "POW", "PRELU", "FLOOR_DIV", "FLOOR_MOD", "MINIMUM", "ADD_N", *TESTS):
        yield _single(op, "float32", (3, 7), (3, 7))
    for op in ("SQUARED_DIFFERENCE", "PRELU", "MAXIMUM", "LESS"):
        yield _single(op, "int8", (3, 1, 7), (4, 7))
    for op in ("LOGISTIC", "TANH", "LEAKY_RELU"):
        yield _single(op, "int16", (70,))
    yield _single("LOGICAL_NOT", "bool", (9,))
    for op in ("LOGICAL_AND", "LOGICAL_OR"):
        yield _single(op, "bool", (9,), (2, 9))
    for op in ("SELECT", "SELECT_V2"):
        yield _single(op, "float32", np.ones((2, 9), bool), (2, 9), (2, 9))
    for source, result in (("float32", "int8"), ("int8", "uint8"), ("int16", "int8")):
        yield _single("QUANTIZE", source, PICTURE, result=result)
    yield _single("DEQUANTIZE", "int8", PICTURE, result="float32")
    yield _single("CAST", "int32", (4, 5), result="float32")


def _depthwise(m, x, channels, **options):
    weight_type = "int8" if m.dtype == "int16" else m.dtype
    quantization = {} if m.dtype == "float32" else {"scale": 0.01}
    weights = m.constant(m.noise((1, 3, 3, channels), weight_type), **quantization)
    bias = np.ones(channels, {"float32": "f4", "int16": "i8"}.get(m.dtype, "i4"))
    return m.apply("DEPTHWISE_CONV_2D", x, weights, m.constant(bias, **quantization), **options)


def _windows():
    same, window = {"quantization": "same"}, {"filter_width": 3, "filter_height": 2, "stride_w": 2}
    for dtype in TYPES:
        for multiplier in (1, 2):
            m = Elementwise(dtype)
            result = _depthwise(m, m.variable(*PICTURE), 35 * multiplier, stride_h=multiplier)
            yield f"depthwise-{dtype}", m.build(result)
        for op in ("AVERAGE_POOL_2D", "MAX_POOL_2D"):
            yield _single(op, dtype, PICTURE, **same, **window)
        for op in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"):
            yield _single(op, dtype, PICTURE, [17, 20], **same, half_pixel_centers=True)
        yield _single("MEAN", dtype, PICTURE, [1, 2])
        yield _single("SUM", dtype, (3, 4, 50), [-1], keep_dims=True)
        yield _single("REDUCE_MAX", dtype, (3, 4, 50), [0], **same)
        shares = {"int8": (2**-8, -128), "uint8": (2**-8, 0), "int16": (2**-15, 0)}.get(dtype, ())
        fixed = dict(zip(("scale", "zero_point"), shares, strict=False))
        yield _single("SOFTMAX", dtype, (3, 70), quantization=fixed)
    yield _single("LOG_SOFTMAX", "int8", (3, 70), quantization={"scale": 1 / 16, "zero_point": 127})
    yield _single("L2_NORMALIZATION", "int8", (3, 70), quantization={"scale": 2**-7})
    for op in ("LOG_SOFTMAX", "L2_NORMALIZATION"):
        yield _single(op, "float32", (3, 70))
    yield _single("L2_POOL_2D", "float32", PICTURE, **window)
    details = {"radius": 2, "bias": 1.0, "alpha": 0.5}
    yield _single("LOCAL_RESPONSE_NORMALIZATION", "float32", PICTURE, **details)
    for op in ("REDUCE_MIN", "REDUCE_PROD", "CUMSUM"):
        yield _single(op, "float32", (3, 4, 5), 1)
    for op in ("REDUCE_ANY", "REDUCE_ALL"):
        yield _single(op, "bool", (3, 4, 5), [1])
    for op, dtype in (("ARG_MAX", "int8"), ("ARG_MIN", "float32")):
        yield _single(op, dtype, (3, 4, 40), 2, result="int32")


def _indexed():
    ids = np.zeros((3, 1), np.int32)
    yield _single("GATHER", "int8", (9, 5, 2), ids, quantization="same")
    yield _single("GATHER_ND", "int8", (9, 5), ids, quantization="same")
    yield _single("EMBEDDING_LOOKUP", "float32", ids[:, 0], [[1.0, 2.0]] * 9)
    yield _single("ONE_HOT", "float32", ids, 7, 1.0, 0.0, axis=-1)
    yield _single("SCATTER_ND", "float32", ids, (3, 4), [9, 4])
    yield _single("DYNAMIC_UPDATE_SLICE", "int8", (4, 5), (2, 3), [1, 1])
    yield "UNIDIRECTIONAL_SEQUENCE_LSTM", lstm_model("int8", norm=True, projection=3)
    m = Elementwise("float32")
    results = [m.tensor(), m.tensor(None, "int32")]
    yield "TOPK_V2", m.build(m.op("TOPK_V2", [m.variable(2, 9), m.constant(3)], results))
    m = Elementwise("float32")
    inputs = [m.variable(1, 20, 4), m.variable(1, 20, 3), m.constant(abs(m.noise((20, 4))))]
    options = {f"{side}_scale": 5.0 for side in "yxhw"} | {"num_classes": 2, "max_detections": 4}
    options |= {"nms_score_threshold": 0.2, "nms_iou_threshold": 0.3}
    options |= {"max_classes_per_detection": 1}
    results = [m.tensor() for _ in range(4)]
    yield "detection", m.build(m.custom("TFLite_Detection_PostProcess", inputs, results, options))


def _folded():
    for op in ("SHAPE", "RANK"):
        yield _single(op, "float32", (2, 3), result="int32")
    yield _single("ZEROS_LIKE", "float32", (2, 3))
    yield _single("FILL", "float32", [2, 3], 1.5)
    yield _single("RANGE", "int32", 1, 9, 2)
    yield _single("BROADCAST_ARGS", "int32", [2, 1], [1, 3])
    yield _single("SEGMENT_SUM", "int32", [[1], [2], [3]], [0, 0, 1])
    m = Elementwise("float32")
    weights, bias = m.constant(m.noise((8, 5))), m.constant(m.noise((8,)))
    inputs = [m.variable(1, 3), m.variable(1, 2), weights, bias, m.variable(1, 2)]
    results, cell = [m.tensor() for _ in range(4)], {"fused_activation_function": "TANH"}
    yield "LSTM", m.build(m.op("LSTM", inputs, results, kernel_type="BASIC", **cell)[0])
    m = Elementwise("float32")
    stored, levels = m.tensor((2, 4)), [schema.DimensionMetadataT() for _ in range(2)]
    m.store(stored, np.float32([1, 2, 3]).tobytes())
    rows, columns = levels
    rows.denseSize = 2
    columns.format = columns.arraySegmentsType = columns.arrayIndicesType = 1
    columns.arraySegments, columns.arrayIndices = schema.Int32VectorT(), schema.Int32VectorT()
    columns.arraySegments.values, columns.arrayIndices.values = [0, 2, 3], [0, 3, 1]
    sparsity = m.graph.tensors[stored].sparsity = schema.SparsityParametersT()
    sparsity.traversalOrder, sparsity.dimMetadata = [0, 1], levels
    yield "DENSIFY", m.build(m.apply("ADD", m.variable(2, 4), m.apply("DENSIFY", stored)))


def _graphs():
    """Runs of nodes that the compiler merges, and models with CPU nodes or several subgraphs."""
    for dtype in ("int8", "float32"):
        m = Elementwise(dtype)
        x = m.variable(1, 20, 19, 35)
        padded = m.apply("PAD", x, m.constant([[0, 0], [1, 1], [1, 1], [0, 0]]))
        filtered = m.apply("RELU6", _depthwise(m, padded, 35, padding="VALID"))
        gate = m.apply("LOGISTIC", m.apply("MEAN", filtered, m.constant([1, 2]), keep_dims=True))
        yield f"block-{dtype}", m.build(m.apply("ADD", m.apply("MUL", filtered, gate), x))
    m = Elementwise("int8")
    x, floats = m.variable(2, 6, 40), {"dtype": "float32"}
    x = m.apply("DEQUANTIZE", x, **floats)
    mean = m.apply("MEAN", x, m.constant([2]), keep_dims=True, **floats)
    squares = m.apply("SQUARED_DIFFERENCE", x, mean, **floats)
    variance = m.apply("MEAN", squares, m.constant([2]), keep_dims=True, **floats)
    scaled = m.apply("MUL", x, m.apply("RSQRT", variance, **floats), **floats)
    yield "normalization", m.build(m.apply("QUANTIZE", scaled))
    m = Elementwise("float32")
    block, edges = m.constant([2, 2]), m.constant([[2, 2], [2, 2]])
    batches = m.apply("SPACE_TO_BATCH_ND", m.variable(1, 8, 8, 3), block, edges)
    filtered, crops = _depthwise(m, batches, 3, padding="VALID"), m.constant([[0, 0], [0, 0]])
    yield "dilation", m.build(m.apply("BATCH_TO_SPACE_ND", filtered, block, crops))
    m = Elementwise("float32")
    body, x = m.subgraph(), m.variable(2, 3)
    body.set_outputs(body.op("TANH", [body.input((2, 3))], body.tensor((2, 3))))
    details = {"name": "acme.tanh", "composite_attributes": [0], "decomposition_subgraph_index": 1}
    inner = m.op("STABLEHLO_COMPOSITE", [x], m.tensor((2, 3)), **details)
    result = m.apply("RESHAPE", inner, m.apply("SHAPE", x, dtype="int32"))
    m.signature("serve", {"x": x}, {"y": result})
    yield "composite", m.build(result)
    yield "blockwise", blockwise_model()
    yield "sandwich", mixed.sandwich()
    yield "accumulator", mixed.accumulator()
