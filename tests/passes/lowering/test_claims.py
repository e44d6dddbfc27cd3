"""How TFLite nodes become a package's ops."""

import numpy as np
import pytest

import qcompiler as qc
from qcompiler.qhpi import (
    ElementType,
    Kernel,
    OpInfo,
    OpPackage,
    QuantParameters,
    Signature,
    decode_options,
)
from tests.support.compare import assert_matches_litert
from tests.support.models import ModelBuilder
from tests.support.plugins import (
    BYTES,
    FLAT,
    SHAPE,
    assert_gives,
    chain,
    compiled,
    inverter,
    launches,
    values,
)

X = values()


def parameters_seen(parameters, model):
    seen = []

    def function(handle, outputs, inputs):
        seen.extend(tensor.read().copy() for tensor in inputs[1:])

    kernel = Kernel(function, [Signature()], [Signature()], variable_inputs=True)
    compiled(OpInfo("Op", [kernel], parameters=parameters), model=model).run([X])
    return seen


def test_options_are_raw_bytes_and_come_only_on_request():
    model = chain(options=b"\x01\x00\xff")
    assert parameters_seen(None, model) == []
    assert list(map(bytes, parameters_seen(lambda node: [node.options], model))) == [
        b"\x01\x00\xff"
    ]


def test_a_flexbuffer_is_decoded_on_request():
    options = {"gain": 1.5, "axes": [1, 2], "mode": "same"}
    (stored,) = parameters_seen(lambda node: [node.options], chain(options=options))
    assert decode_options(stored) == options
    assert decode_options(b"") == {}
    for other in (b"\x01\x00\x00\x00", b"\x01"):
        with pytest.raises(qc.PackageError, match="not a FlexBuffer"):
            decode_options(other)


def test_the_types_of_parameters():
    given = [3, (1, 2), 0.5, True, np.ones((2, 3), np.int16), np.array([1 << 40])]
    seen = parameters_seen(lambda node: given, chain())
    assert [p.dtype.name for p in seen] == ["int32", "int32", "float32", "uint8", "int16", "int64"]
    assert [p.shape[2:] for p in seen] == [(1, 1), (1, 2), (1, 1), (1, 1), (2, 3), (1, 1)]


@pytest.mark.parametrize(
    ("details", "text"),
    [
        ({"parameters": lambda node: node.options}, "parameters.* must return a list"),
        ({"parameters": lambda node: [node.options]}, "parameters.* b'' is no parameter"),
        ({"parameters": lambda node: ["same"]}, "parameters.* 'same' is no parameter"),
        ({"infer_shapes": lambda node: SHAPE}, "infer_shapes.* a list of 1 shapes"),
    ],
)
def test_wrong_answers_about_a_node_are_refused(details, text):
    with pytest.raises(qc.PackageError, match=f"package acme, op Op, {text}"):
        compiled(inverter(**details))


def test_the_node_is_shown_as_the_file_has_it():
    nodes = []
    info = inverter(parameters=lambda node: nodes.append(node) or [])
    compiled(info, model=chain(shape=(2, 5), dtype="int8"))
    (x,) = nodes[0].inputs
    assert (nodes[0].op, x.dtype, x.shape, x.data) == ("Op", np.int8, (2, 5), None)
    assert (x.scales.tolist(), x.zero_points.tolist()) == ([0.5], [3])


def test_claims_go_by_any_names():
    context = compiled(inverter("Mine", claims=["One", "Two"]), model=chain("One", "Two", "One"))
    assert_gives(context, [X], ~X)
    with pytest.raises(qc.UnsupportedError, match="must be claimed"):
        compiled(inverter(claims=()))
    with pytest.raises(qc.UnsupportedError, match="acme::Op does not accept it"):
        compiled(inverter(accepts=lambda node: False))


def test_a_custom_op_that_nobody_takes_cannot_run():
    with pytest.raises(qc.ExecutionError, match=r"custom op Op, which .* with an op package"):
        qc.compile(chain(), runtime="qnn").run([X])


def test_a_claimed_op_runs_between_cpu_nodes():
    m = ModelBuilder()
    x, y, z = (m.tensor(SHAPE, "uint8", **BYTES) for _ in range(3))
    m.op("MAXIMUM", [m.input(SHAPE, "uint8", **BYTES), m.constant(np.uint8(9), **BYTES)], x)
    m.op("MAXIMUM", [m.custom("Op", [x], y), x], z)
    context = compiled(inverter(), model=m.build([z]), strict=False, skip_ops=["MAXIMUM"])
    assert context.summary.nodes_delegated == 1
    assert_gives(context, [X], np.maximum(~X.clip(9), X.clip(9)))


def test_resized_inputs_need_infer_shapes():
    shape = (1, 4, 4, 2)
    info = inverter(infer_shapes=lambda node: [node.inputs[0].shape])
    context = compiled(info, model=chain("Op", "Op", "Op"), input_shapes={0: shape})
    assert_gives(context, [values(shape)], ~values(shape))
    assert_gives(compiled(inverter(), input_shapes={0: SHAPE}), [X], ~X)
    with pytest.raises(qc.PackageError, match="infer_shapes, for node 0: the op needs one"):
        compiled(inverter(), input_shapes={0: shape})


def leaky_relu(handle, outputs, inputs):
    x, slope = (tensor.read_real() for tensor in inputs)
    outputs[0].write_real(np.where(x > 0, x, x * slope))


LEAKY = OpInfo(
    "Op",
    [Kernel(leaky_relu, [Signature(), Signature()], [Signature()])],
    claims="LEAKY_RELU",
    accepts=lambda node: node.inputs[0].dtype == np.float32,
    parameters=lambda node: [decode_options(node.options)["alpha"]],
)


@pytest.mark.parametrize(("dtype", "count"), [("float32", 1), ("int8", 0)])
def test_a_builtin_is_claimed_or_else_compiled_as_usual(dtype, count):
    m, quantization = ModelBuilder(), BYTES if dtype == "int8" else {}
    x, y = m.input((3, 7), dtype, **quantization), m.tensor(None, dtype, **quantization)
    model = m.build([m.op("LEAKY_RELU", [x], y, alpha=0.3)])
    context = assert_matches_litert(model, op_packages=[OpPackage("acme", [LEAKY])])
    assert len(launches(context)) == count


def test_a_builtin_off_the_delegates_list_can_be_claimed():
    def atan2(handle, outputs, inputs):
        outputs[0].write(np.arctan2(*(tensor.read_real() for tensor in inputs)))

    half = Signature(ElementType.FLOAT16)
    info = OpInfo("Op", [Kernel(atan2, [half, half], [half])], claims="ATAN2")
    m = ModelBuilder()
    y = m.op("ATAN2", [m.input((3, 7)), m.input((3, 7))], m.tensor(None))
    assert_matches_litert(m.build([y]), op_packages=[OpPackage("acme", [info])])


def per_channel_model(op):
    m, scales = ModelBuilder(), [0.01, 0.02, 0.04]
    x = m.input((1, 2, 2, 3), "int8", scale=0.5)
    w = m.constant(np.array([[[[10, -20, 30]]]], np.int8), scale=scales, axis=3)
    y = m.tensor((1, 2, 2, 3), "int8", scale=0.5)
    if op == "Op":
        return m.build([m.custom(op, [x, w], y)])
    bias = m.constant(np.zeros(3, np.int32), scale=np.multiply(scales, 0.5))
    return m.build([m.op(op, [x, w, bias], y, depth_multiplier=1)])


def test_per_channel_constants_keep_their_scales():
    def scale(handle, outputs, inputs):
        x, weights, scales = inputs
        assert weights.quant == QuantParameters(128, 1.0)
        outputs[0].write_real(x.read_real() * weights.read_real() * scales.read())

    info = OpInfo(
        "Op",
        [Kernel(scale, [FLAT, FLAT, Signature()], [FLAT])],
        parameters=lambda node: [node.inputs[1].scales],
        per_channel_constants=True,
    )
    x = np.full((1, 2, 2, 3), 50, np.int8)
    expected = np.broadcast_to(np.array([5, -20, 60], np.int8), x.shape)
    assert_gives(compiled(info, model=per_channel_model("Op")), [x], expected)


def test_an_op_that_does_not_ask_for_per_channel_constants_never_gets_one():
    kernel = Kernel(lambda *_: None, [FLAT, FLAT], [FLAT])
    with pytest.raises(qc.UnsupportedError, match="does not set per_channel_constants"):
        compiled(OpInfo("Op", [kernel]), model=per_channel_model("Op"))
    package = OpPackage("acme", [OpInfo("Op", [kernel], claims="DEPTHWISE_CONV_2D")])
    assert_matches_litert(per_channel_model("DEPTHWISE_CONV_2D"), op_packages=[package])
