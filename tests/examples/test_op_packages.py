"""The example packages, alone and inside models."""

import struct
from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import qcompiler as qc
from qcompiler.qhpi import (
    ElementType,
    Kernel,
    Layout,
    MemLoc,
    OpInfo,
    OpPackage,
    QuantParameters,
    Resource,
    Signature,
    Storage,
)
from qcompiler.runtime.program import Memory
from tests.support.compare import assert_same, decibels
from tests.support.models import ModelBuilder
from tests.support.oracle import random_inputs, reference_outputs
from tests.support.plugins import EXAMPLES, chain, example, launches, program_of, values
from tests.support.shared import SHARED, model_path, needs_shared

PATHS = sorted(EXAMPLES.glob("*.py"))
QUANT = QuantParameters(3, 0.5)


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_each_example_passes_its_check(path):
    assert not qc.check_package(path, shapes=[(2, 3, 5, 2), (1, 18, 11, 34)]).remarks


@pytest.mark.full
@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_each_example_passes_on_every_shape(path):
    assert not qc.check_package(path).remarks


def test_the_package_of_the_design_works_as_written():
    crouton = Signature(ElementType.QUINT8, Layout.CROUTON_8, Storage.INDIRECT, MemLoc.TCM_ONLY)

    def swish(handle, outputs, inputs):
        (x,), (y,) = inputs, outputs
        for at in range(handle.slice_number, len(x.block_table), handle.num_slices):
            real = x.quant.dequantize(x.block_table[at])
            y.block_table[at][...] = y.quant.quantize(real / (1 + np.exp(-real)), y.dtype)

    def cost(handle, inputs):
        return 20 * len(inputs[0].block_table)

    def build_tile(op, start, extent):
        inputs = [op.inputs[0].slice(start, extent)]
        return op.create(op.name, inputs, [op.outputs[0].with_shape(extent)])

    kernel = Kernel(swish, [crouton], [crouton], Resource.HVX, multithreaded=True, cost=cost)
    info = OpInfo(
        "Swish", kernels=[kernel], shape_required=lambda op: (1, 8, 8, 32), build_tile=build_tile
    )
    x = values((1, 50, 50, 40))
    model = chain("Swish", shape=x.shape, options={"ignored": 1})
    ours, theirs = (
        qc.compile(model, op_packages=[package], vtcm_mb=0.25)
        for package in (OpPackage("acme", [info]), example("swish"))
    )
    real = QUANT.dequantize(x)
    for context in (ours, theirs):
        assert_same(context.run([x]), [QUANT.quantize(real / (1 + np.exp(-real)), x.dtype)])
    assert len(launches(ours, "acme::Swish")) > 1


PICTURE = (1, 96, 64, 32)


def convolutions(*stages):
    """A model of some of the stages: a convolution (by its seed), or the blur (None)."""
    m, quantization = ModelBuilder(), {"scale": 0.5, "zero_point": -7}
    x = m.input(PICTURE, "int8", **quantization)
    for seed in stages:
        y = m.tensor(PICTURE, "int8", **quantization)
        if seed is None:
            x = m.custom("BoxBlur", [x], y, {"radius": 2})
        else:
            weights = m.constant(values((32, 3, 3, 32), seed).view(np.int8) // 2, scale=0.001)
            x = m.op("CONV_2D", [x, weights, m.constant(np.zeros(32, np.int32), scale=0.0005)], y)
    return m.build([x])


def test_the_blur_between_convolutions_is_tiled_stays_in_tcm_and_is_right():
    blur, tiles = example("box_blur").ops["blur::BoxBlur"], set()

    def build_tile(op, start, extent):
        tiles.add((start, extent))
        return blur.build_tile(op, start, extent)

    package = OpPackage("blur", [replace(blur, build_tile=build_tile)])
    context = qc.compile(convolutions(1, None, 2), op_packages=[package], vtcm_mb=0.25, strict=True)
    program, own = program_of(context), launches(context, "blur::BoxBlur")
    assert 4 <= len(own) <= len(tiles)
    pieces = [piece.buffer for launch in own for piece in launch.inputs[0].pieces]
    touched = [*pieces, *(launch.outputs[0] for launch in own)]
    assert {program.buffers[buffer].memory for buffer in touched} == {Memory.TCM}
    assert context.summary.spill_bytes == context.summary.fill_bytes == 0

    inputs, quant = random_inputs(convolutions(1)), QuantParameters(-7, 0.5)
    (first,) = reference_outputs(convolutions(1), inputs)
    blurred = quant.quantize(blur.reference(quant.dequantize(first).astype(float), 2), first.dtype)
    expected = reference_outputs(convolutions(2), [blurred])
    assert len(np.unique(expected[0])) > 20
    for checked in (False, True):
        assert_same(context.run(inputs, checked=checked), expected)


def test_doubling_the_blurs_cost_raises_the_predicted_cycles():
    blur = example("box_blur").ops["blur::BoxBlur"]

    def cycles(factor):
        (kernel,) = blur.kernels
        dearer = replace(kernel, cost=lambda handle, inputs: factor * kernel.cost(handle, inputs))
        package = OpPackage("blur", [replace(blur, kernels=[dearer])])
        return qc.compile(
            convolutions(1, None, 2), op_packages=[package], vtcm_mb=0.25
        ).summary.cycles

    assert cycles(2) > cycles(1)


def test_a_rewrite_leaves_a_blob_that_needs_no_package():
    package, x = example("mish"), np.linspace(-30, 30, 601, dtype=np.float32)
    blob = qc.compile(
        chain("Mish", shape=x.shape, dtype="float32"), op_packages=[package]
    ).to_bytes()
    expected = package.ops["mish::Mish"].reference(x)
    np.testing.assert_allclose(qc.load(blob).run([x])[0], expected, rtol=5e-3, atol=1e-4)


@pytest.mark.parametrize("run", [{"threads": 1}, {"checked": True}])
def test_the_reduction_waits_for_its_slices_on_a_tensor_larger_than_tcm(run):
    package, x, m = example("root_mean_square"), values((2, 100, 100, 40)), ModelBuilder()
    quantization = {"scale": 0.5, "zero_point": 3}
    source, result = (
        m.input(x.shape, "uint8", **quantization),
        m.tensor(None, "uint8", **quantization),
    )
    model = m.build([m.custom("RootMeanSquare", [source], result)])
    context = qc.compile(model, op_packages=[package], vtcm_mb=0.25, strict=True)
    real = package.ops["stats::RootMeanSquare"].reference(QUANT.dequantize(x).astype(float))
    assert_same(context.run([x], **run), [QUANT.quantize(real, x.dtype)])


def as_transpose_conv(model, shape, padding, strides):
    """Return a copy of a model whose one custom op is a TRANSPOSE_CONV."""
    m = ModelBuilder()
    m.model = schema.ModelT.InitFromPackedBuf(model)
    m.graph = m.model.subgraphs[0]
    nodes, codes = m.graph.operators, m.model.operatorCodes
    ((at, node),) = [(at, n) for at, n in enumerate(nodes) if codes[n.opcodeIndex].customCode]
    x, weights, bias = node.inputs
    options = {"padding": padding, "stride_w": strides[0], "stride_h": strides[1]}
    m.op("TRANSPOSE_CONV", [m.constant(shape), weights, x, bias], node.outputs, **options)
    codes[node.opcodeIndex] = codes[nodes[-1].opcodeIndex]
    nodes[at] = nodes.pop()
    return m.build()


@pytest.mark.parametrize(
    ("kernel", "padding", "strides", "sizes"),
    [
        ((2, 2), "SAME", (2, 2), (12, 16)),
        ((3, 3), "SAME", (1, 1), (6, 8)),
        ((3, 4), "VALID", (3, 2), (13, 25)),
    ],
)
def test_mediapipes_op_equals_transpose_conv(kernel, padding, strides, sizes):
    m, generator = ModelBuilder(), np.random.default_rng(0)
    weights, bias = (m.constant(generator.normal(size=s), "float32") for s in [(3, *kernel, 5), 3])
    options = struct.pack("<3i", 1 + (padding == "VALID"), *strides)
    y = m.custom(
        "Convolution2DTransposeBias", [m.input((1, 6, 8, 5)), weights, bias], m.tensor(), options
    )
    model = m.build([m.op("TANH", [y], m.tensor())])
    inputs, copy = random_inputs(model), as_transpose_conv(model, (1, *sizes, 3), padding, strides)
    context = qc.compile(model, op_packages=[example("transpose_conv_bias")], strict=True)
    assert_same(context.run(inputs), reference_outputs(copy, inputs))


@needs_shared
def test_selfie_segmentation_is_wholly_delegated_and_right():
    path = model_path("selfie_segmentation_256_fp16")
    context = qc.compile(path, op_packages=[EXAMPLES / "transpose_conv_bias.py"])
    assert context.summary.nodes_delegated == context.summary.nodes == 246
    copy = as_transpose_conv(path.read_bytes(), (1, 256, 256, 1), "SAME", (2, 2))
    photo = np.load(next(SHARED.glob("models/*/cats_and_dogs_300.npy"))).reshape(1, 300, 300, 3)
    # Noise gives an empty mask, whose decibels are those of a few pixels far down the sigmoid.
    for crop in (photo[:, 22:278, 22:278], photo[:, 44:, 255::-1]):
        inputs = [crop / np.float32(255)]
        (actual,), (expected,) = context.run(inputs), reference_outputs(copy, inputs)
        assert decibels(actual, expected) >= 35


@pytest.mark.parametrize(
    ("name", "model", "op", "count", "vtcm_mb"),
    [
        pytest.param(
            "rms_norm",
            "toy_llm_kv_cache_fp32",
            "norms::RmsNorm",
            3 * 7,
            0.125,
            marks=pytest.mark.full,
        ),
        ("attention", "attention_composite_fp32", "attention::Attention", 1, 0.05),
    ],
)
def test_a_fusion_takes_its_nodes_of_a_real_model_in_tiles(name, model, op, count, vtcm_mb):
    options = {"op_packages": [example(name)], "vtcm_mb": vtcm_mb, "runtime": "qnn"}
    context = qc.compile(model_path(model), strict=True, **options)
    assert {key: len(nodes) for key, nodes in context.summary.package_nodes.items()} == {op: count}
    tasks = launches(context, op)
    assert len(tasks) > len({task.nodes for task in tasks})
    assert all(task.work.hvx_function_elements for task in tasks)
    assert qc.verify(model_path(model), **options).ok
    assert len((EXAMPLES / f"{name}.py").read_text().splitlines()) < 100
