"""`input_shapes` gives the model at the new size, or an error: never a part of the work."""

import numpy as np
import pytest

import qcompiler as qc
from tests.support.models import ModelBuilder
from tests.support.shared import export_path, model_path

OLD, NEW = (1, 8, 8, 2), (1, 16, 16, 2)


def model(build, shape=OLD, **details):
    m = ModelBuilder()
    return m.build(build(m, m.input(shape, name="x", **details)))


def op(name, *constants, **options):
    return lambda m, x: m.op(name, [x, *map(m.constant, constants)], m.tensor(), **options)


def mean_as_sum(m, x):
    return op("MUL", 1 / 64)(m, op("SUM", [1, 2])(m, x))


def in_a_composite(m, x):
    body = m.subgraph()
    body.set_outputs(op("SLICE", [0, 1, 0, 0], [1, 7, 8, 2])(body, body.input(OLD)))
    options = {"name": "crop", "decomposition_subgraph_index": body.index}
    return m.op("STABLEHLO_COMPOSITE", [x], m.tensor(), composite_attributes=[0], **options)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (op("SLICE", [0, 1, 0, 0], [1, 7, -1, 2]), r"0 \(SLICE\).* first 8 of 16 .* axis 1"),
        (op("STRIDED_SLICE", [0, 0, 0], [1, 0, 8], [1, 1, 2], end_mask=2), "7 of 16 .* axis 2"),
        (op("GATHER", [1, 0, 7, 6], axis=2), "first 8 of 16 entries along axis 2"),
        (op("GATHER_ND", [[0, 0], [0, 7]]), "first 8 of 16 entries along axis 1"),
        (op("RESIZE_BILINEAR", [16, 16]), "gives 16x16 pixels, whatever"),
        (op("AVERAGE_POOL_2D", filter_width=8, filter_height=8, padding="VALID"), "pools 8x8"),
        (op("RESHAPE", [-1, 128]), "rows of 128 values"),
        (op("FULLY_CONNECTED", np.ones((3, 128), "f")), "rows of 128 values"),
        (mean_as_sum, r"node 1 \(MUL\).* sum of 256 terms by 64"),
        (in_a_composite, r"node 0 \(SLICE\) of subgraph 1"),
    ],
)
def test_a_size_that_is_built_in_is_refused(build, message):
    with pytest.raises(qc.OptionError, match=message):
        qc.compile(model(build), runtime="qnn", input_shapes={"x": NEW})


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (op("SLICE", [0, 0, 0, 0], [1, 1, -1, 1]), lambda x: x[:, :1, :, :1]),
        (op("STRIDED_SLICE", [0, 1], [1, -1], [1, 2]), lambda x: x[:, 1:-1:2]),
        (op("STRIDED_SLICE", [0, -1], [1, 0], [1, 1], shrink_axis_mask=2), lambda x: x[:, -1]),
        (op("RESHAPE", [1, -1]), lambda x: x.reshape(1, -1)),
        (op("RESHAPE", [-1, 2]), lambda x: x.reshape(-1, 2)),
    ],
)
def test_a_node_that_follows_its_input_is_resized(build, expected):
    x = np.arange(512, dtype="f").reshape(NEW)
    context = qc.compile(model(build), runtime="qnn", input_shapes={"x": NEW})
    np.testing.assert_equal(context.run([x]), [expected(x)])


def test_a_dimension_that_the_file_calls_free_may_be_any_size():
    source = model(op("RESIZE_BILINEAR", [4, 4]), (1, 1, 1, 2), shape_signature=(1, -1, -1, 2))
    assert qc.compile(source, runtime="qnn", input_shapes={"x": NEW}).outputs[0].shape == (
        1,
        4,
        4,
        2,
    )


def test_a_detector_exported_at_320_is_refused_at_640():
    with pytest.raises(qc.OptionError, match=r"built into node \d+ \(\w*SLICE\)"):
        qc.compile(export_path("yolov8n_w8a8"), runtime="qnn", input_shapes={0: (1, 3, 640, 640)})


@pytest.mark.parametrize(("shape", "free"), [((1, 1, 4), (-1, -1, 4)), ((1,), (-1,))])
def test_a_free_dimension_needs_a_size(shape, free):
    with pytest.raises(qc.OptionError, match=r"input 'x' has the free .* --input-shape x=\?"):
        qc.compile(model(op("ABS"), shape, shape_signature=free), runtime="qnn")


def test_the_flag_that_is_offered_for_an_unnamed_input_works():
    m = ModelBuilder()
    x = m.input((1, 1, 4), name="", shape_signature=(1, -1, 4))
    unnamed = m.build(m.op("ABS", [x], m.tensor((1, 1, 4))))
    with pytest.raises(qc.OptionError, match="--input-shape 0=1x"):
        qc.compile(unnamed)
    assert qc.compile(unnamed, input_shapes={"0": (1, 5, 4)}).inputs[0].shape == (1, 5, 4)


@pytest.mark.parametrize(("shape", "free"), [((1, 4), (-1, 4)), ((1, 9, 4), (-1, -1, 4))])
def test_a_batch_or_a_stored_size_needs_none(shape, free):
    assert (
        qc.compile(model(op("ABS"), shape, shape_signature=free), runtime="qnn").inputs[0].shape
        == shape
    )


def test_super_resolution_is_not_timed_on_one_pixel():
    with pytest.raises(qc.OptionError, match=r"1x\?x\?x3"):
        qc.compile(model_path("ncnet_superres_x3_int8"), runtime="qnn")


def test_another_signatures_input_goes_by_both_names():
    m = ModelBuilder()
    second = m.subgraph()
    x = second.input((1, 1), shape_signature=(1, -1))
    second.set_outputs(y := op("ABS")(second, x))
    second.signature("decode", {"x": x}, {"y": y})
    source = m.build(op("ABS")(m, m.input((2,))))
    with pytest.raises(qc.OptionError, match="--input-shape decode/x=1x"):
        qc.compile(source, runtime="qnn")
    context = qc.compile(source, runtime="qnn", input_shapes={"decode/x": (1, 3)})
    assert context.run([np.float32([[-1, 2, -3]])], signature="decode")[0].tolist() == [[1, 2, 3]]


@pytest.mark.parametrize(
    ("target", "message"),
    [([1, -1], "packs a batch of 2 into one of 1"), ([1, 128], r"0 \(RESHAPE\).*: export the")],
)
def test_a_batch_that_is_built_in_is_refused(target, message):
    with pytest.raises(qc.Error, match=message):
        qc.compile(model(op("RESHAPE", target)), runtime="qnn", input_shapes={"x": (2, 8, 8, 2)})
