"""Handles on the graph, as rewrites use them."""

import traceback
from typing import get_origin

import numpy as np
import pytest

import qcompiler as qc
from qcompiler.qhpi import (
    DEFAULT_PACKAGE,
    MAX_RANK,
    ElementType,
    Kernel,
    Layout,
    Op,
    OpInfo,
    OpRef,
    OutputDef,
    QuantParameters,
    Shape,
    Signature,
)
from tests.support.models import ModelBuilder
from tests.support.plugins import (
    BYTES,
    FLAT,
    SHAPE,
    assert_gives,
    chain,
    compiled,
    invert,
    inverter,
    pointwise,
    program_of,
    values,
)

X = values()
DEFINITION = OutputDef(ElementType.QUINT8, SHAPE, QuantParameters(zero_offset=3, stepsize=0.5))


def seen_by_rewrite(look, model=None, others=(), **options):
    found = []

    def rewrite(op):
        found.append(look(op))
        return op

    compiled(inverter(early_rewrite=rewrite), *others, model=model, **options)
    return found[0]


def rewritten(rewrite, *others, **options):
    return compiled(OpInfo("Op", early_rewrite=rewrite), *others, **options)


def test_inspecting_an_op():
    def look(op):
        (x,) = op.inputs
        assert (op.name, list(op.outputs)) == ("acme::Op", [DEFINITION])
        assert (x.definition, x.shape, x.type, x.quant) == (DEFINITION, SHAPE, *DEFINITION[::2])
        for handle, protocol in ((op, Op), (x, OpRef)):
            assert {name for name in vars(protocol) if name[0] != "_"} <= set(dir(handle))
        assert isinstance(x.shape, get_origin(Shape))
        assert x.op.reference(x.output_number) is x
        assert not (op.is_constant or op.is_error or x.is_constant)
        assert op.constant_data is op.error_description is None
        return x.op.name

    assert seen_by_rewrite(look, chain("First", "Op"), [inverter("First")]) == "acme::First"


def test_uses_and_consumers():
    m = ModelBuilder()
    tensors = [m.tensor(SHAPE, "uint8", **BYTES) for _ in range(3)]
    y = m.custom("Op", [m.input(SHAPE, "uint8", **BYTES)], tensors[0])
    model = m.build([y, m.custom("Next", [y], tensors[1]), m.op("ADD", [y, y], tensors[2])])

    def look(op):
        return op.num_uses, [op.producer_for(n) for n in ("acme::Next", "q::QNN_Add", "acme::Op")]

    assert seen_by_rewrite(look, model, [inverter("Next")]) == (3, [True, True, False])


def test_only_qnn_ops_of_the_builtin_package_have_names():
    m = ModelBuilder()
    x = m.op(
        "TRANSPOSE",
        [m.input(SHAPE, "uint8", **BYTES), m.constant([0, 2, 1, 3])],
        m.tensor(None, "uint8", **BYTES),
    )
    model = m.build([m.custom("Op", [x], m.tensor((1, 10, 9, 33), "uint8", **BYTES))])
    assert seen_by_rewrite(lambda op: op.inputs[0].op.name, model) == "q::QNN_Transpose"
    late = []
    compiled(inverter(late_rewrite=lambda op: late.append(op.inputs[0].op.name) or op), model=model)
    assert late == ["<internal>"]
    made = seen_by_rewrite(lambda op: op.create("QNN_Relu", op.inputs, op.outputs).name)
    assert made == f"{DEFAULT_PACKAGE}::QNN_Relu"


def test_options():
    names = ("tcm_size", "tcm_size_for_tiling", "no_such_option")
    found = seen_by_rewrite(lambda op: [*map(op.option_int, names)], vtcm_mb=2)
    assert found == [2 << 20, 1 << 20, None]


def test_constants_are_copied_and_merged():
    def look(op):
        data = np.arange(4, dtype=np.int32)
        constant = op.create_constant(data)
        data[:] = 9
        assert constant.op.is_constant and constant.op.name == "$Const"
        assert constant is op.create_parameter(0, 1, 2, 3)
        assert constant.slice((0, 0, 0, 1), (1, 1, 1, 2)).parameter == (1, 2)
        raw = op.create_constant(b"\1\0\2\0", OutputDef(ElementType.QUINT16, (1, 1, 1, 2)))
        return constant.op.constant_data.tolist(), raw.data.tolist()

    assert seen_by_rewrite(look) == ([[[[0, 1, 2, 3]]]], [[[[1, 2]]]])


def test_a_shape_reaches_a_kernel_without_data():
    def fill(handle, outputs, inputs):
        shape = inputs[1]
        assert (shape.layout, shape.raw_data, shape.nbytes) == (Layout.SHAPE_ONLY, None, 0)
        with pytest.raises(qc.PackageError, match="SHAPE_ONLY"):
            shape.read()
        outputs[0].write(inputs[0].read() + np.uint8(sum(shape.shape)))

    def rewrite(op):
        return op.create("acme::Fill", [*op.inputs, op.create_shape((1, 0, 2, 3, 7))], op.outputs)

    kernel = Kernel(fill, [FLAT, Signature(layout=Layout.SHAPE_ONLY)], [FLAT])
    assert_gives(rewritten(rewrite, OpInfo("Fill", [kernel])), [X], X + np.uint8(13))


@pytest.mark.parametrize("axis", [1, 2, 3])
def test_slices_and_concatenations(axis):
    def rewrite(op):
        x, cut = op.inputs[0], np.eye(4, dtype=int)[axis] * 4
        head = x.slice((0, 0, 0, 0), np.where(cut, cut, x.shape))
        inverted = op.create("acme::Invert", [head], [head.definition]).reference()
        return op.concat(axis, [x.slice(cut, x.shape - cut), inverted])

    head, tail = np.split(X, [4], axis)
    assert_gives(rewritten(rewrite, inverter("Invert")), [X], np.concatenate([tail, ~head], axis))


def test_a_multi_output_op_stands_in_for_several_results():
    m = ModelBuilder()
    results = [m.tensor(SHAPE, "uint8", **BYTES) for _ in range(2)]
    model = m.build(m.custom("Op", [m.input(SHAPE, "uint8", **BYTES)], results))

    def rewrite(op):
        inverted = op.create("acme::Invert", op.inputs, op.outputs[:1])
        both = op.create_multi_output([op.inputs[0], inverted.reference()])
        assert list(both.outputs) == [DEFINITION] * 2
        return both

    assert_gives(rewritten(rewrite, inverter("Invert"), model=model), [X], X, ~X)


@pytest.mark.parametrize("shape", [(), (5,), [np.int64(2), 3]])
def test_results_may_have_any_rank_and_numpy_sizes(shape):
    def first(handle, outputs, inputs):
        outputs[0].write(inputs[0].read().flat[0])

    def rewrite(op):
        small = OutputDef(ElementType.QUINT8, shape, QuantParameters(np.int32(1), np.float32(2)))
        made = op.create("acme::First", op.inputs, [small]).reference()
        return op.create("acme::First", [made], op.outputs)

    context = rewritten(rewrite, OpInfo("First", [Kernel(first, [FLAT], [FLAT])]))
    assert_gives(context, [X], np.full_like(X, X.flat[0]))


def test_notes_reach_the_story_of_the_node():
    def rewrite(op):
        op.note("left as it is")
        return op

    notes = program_of(compiled(inverter(early_rewrite=rewrite))).notes
    assert (0, "early_rewrite", "left as it is") in [(n.node, n.stage, n.text) for n in notes]


def other_quantization(op):
    other = DEFINITION._replace(quant=QuantParameters())
    return op.create("acme::Invert", op.inputs, [other]).reference()


def half(op):
    return op.inputs[0].slice((0,) * 4, (1, 4, 10, 33))


MARKERS = {
    "not for me": lambda op: op.create_error("not for me").reference(),
    "does not fit in": lambda op: op.inputs[0].slice((0, 1, 0, 0), SHAPE),
    r"slice \(9, 10\)": lambda op: op.inputs[0].slice((0, 0), (9, 10)),
    "cannot concatenate.* axis 2": lambda op: op.concat(2, [op.inputs[0], half(op)]),
    "cannot concatenate.* axis 4": lambda op: op.concat(4, op.inputs),
    "cannot concatenate.* axis 1": lambda op: op.concat(1, [half(op), other_quantization(op)]),
    "op called 'acme::None'": lambda op: op.create("acme::None", op.inputs, op.outputs).reference(),
    "op called 'q::Copy'": lambda op: op.create("q::Copy", op.inputs, op.outputs).reference(),
    "cannot have the results": lambda op: op.create("acme::Invert", op.inputs, []).reference(),
    "cannot make the constant": lambda op: op.create_constant(b"abc", DEFINITION),
    "cannot have the type float64": lambda op: op.create_constant([0.5]),
    "has no result 1": lambda op: op.reference(1),
    "needs an input": lambda op: op.create_multi_output([]).reference(),
    "is no shape": lambda op: op.create_shape((1,) * (MAX_RANK + 1)),
}


@pytest.mark.parametrize("text", MARKERS)
def test_an_error_marker_propagates_into_a_diagnostic(text):
    def rewrite(op):
        marker = MARKERS[text](op)
        assert (marker.op.name, marker.op.inputs, marker.op.outputs) == ("$Error", (), ())
        assert marker.op.is_error and marker.definition.is_error
        assert op.output_error_description(marker.definition) == marker.op.error_description
        assert op.output_error_description(DEFINITION) is None
        joined = op.concat(1, [op.inputs[0], marker.slice((0,) * 4, SHAPE)])
        made = op.create("acme::Invert", op.inputs, [joined.definition.with_shape(SHAPE)])
        made = op.create("acme::Invert", [made.reference()], op.outputs)
        return op.create_multi_output([made.reference()])

    place = "^package acme, op Op, early_rewrite, for node 1: "
    with pytest.raises(qc.PackageError, match=f"{place}.*{text}") as caught:
        rewritten(rewrite, inverter("Invert"), model=chain("Invert", "Op"))
    assert caught.value.__cause__ is None


@pytest.mark.parametrize("stage", ["build_tile", "late_rewrite"])
def test_later_callbacks_give_markers_too(stage):
    with pytest.raises(qc.PackageError, match=f"^package acme, op Op, {stage}, for node 0: no$"):
        compiled(inverter(**{stage: lambda op, *_: op.create_error("no")}))


def test_tripping_over_a_marker_shows_its_text():
    with pytest.raises(qc.PackageError, match=r"not for me; then IndexError"):
        rewritten(lambda op: op.create_error("not for me").outputs[0])


@pytest.mark.parametrize(
    ("rewrite", "text"),
    [
        (lambda op: None, "must return an op or a tensor, not None"),
        (half, r"gave QUINT8\[1, 4, 10, 33\] in place of QUINT8\[1, 9, 10, 33\]"),
        (other_quantization, r"gave QuantParameters\(zero_offset=0"),
        (lambda op: op.create(op.name, op.inputs, op.outputs), "never settles"),
        (lambda op: op.create("acme::Invert", [op.reference()], op.outputs), "reads the op"),
        (lambda op: op.create("acme::Invert", [op], op.outputs), "inputs must be tensors"),
        (lambda op: op.create("acme::Invert", op.inputs, op.inputs), "list of OutputDef"),
    ],
)
def test_a_wrong_replacement_is_refused(rewrite, text):
    with pytest.raises(qc.PackageError, match=f"early_rewrite, for node 0: .*{text}"):
        rewritten(rewrite, inverter("Invert"))


@pytest.mark.parametrize(
    "use",
    [
        lambda op, x: op.inputs,
        lambda op, x: op.outputs,
        lambda op, x: op.num_uses,
        lambda op, x: op.reference(),
        lambda op, x: op.producer_for("acme::Op"),
        lambda op, x: op.option_int("tcm_size"),
        lambda op, x: op.create_parameter(1),
        lambda op, x: op.create("acme::Op", [x], [DEFINITION]),
        lambda op, x: x.slice((0,) * 4, SHAPE),
    ],
)
def test_a_handle_is_refused_after_the_compile(use):
    handles = seen_by_rewrite(lambda op: (op, op.inputs[0], op.create_parameter(1)))
    with pytest.raises(qc.PackageError, match="after the callback that received it ended"):
        use(*handles[:2])


def test_a_handle_is_refused_in_another_graph_and_in_a_kernel():
    op, x = seen_by_rewrite(lambda op: (op, op.inputs[0]))
    with pytest.raises(qc.PackageError, match="inputs must be tensors of this graph"):
        rewritten(lambda new: new.concat(0, [x]))
    with pytest.raises(qc.PackageError, match="an op of another graph"):
        rewritten(lambda new: x)
    context = compiled(OpInfo("Op", [Kernel(lambda *_: op.inputs, [FLAT], [FLAT])]))
    with pytest.raises(qc.ExecutionError, match="after the callback"):
        context.run([X])


def test_a_predicate_may_not_build():
    kernel = Kernel(invert, [FLAT], [FLAT], predicate=lambda op, _: op.create_parameter(1))
    with pytest.raises(qc.PackageError, match="predicate may inspect the graph, but not build"):
        compiled(OpInfo("Op", [kernel]))


def test_a_predicate_sees_consumers_on_tiles_too():
    kernel = Kernel(invert, [FLAT], [FLAT], predicate=lambda op, _: op.num_uses == 1)
    assert_gives(compiled(OpInfo("Op", [kernel], build_tile=pointwise)), [X], ~X)


def broken(*arguments):
    return {}["missing"]


@pytest.mark.parametrize(
    "stage",
    [
        *("accepts", "infer_shapes", "parameters", "early_rewrite", "shape_required"),
        *("shape_legalized", "build_tile", "late_rewrite", "predicate", "cost"),
        *("precompute", "function"),
    ],
)
def test_an_exception_keeps_the_authors_traceback(stage):
    kernel, details = {"function": invert}, {"build_tile": pointwise}
    is_kernels = stage in ("predicate", "cost", "precompute", "function")
    (kernel if is_kernels else details)[stage] = broken
    info = OpInfo("Op", [Kernel(inputs=[FLAT], outputs=[FLAT], **kernel)], **details)
    with pytest.raises(qc.Error, match=r"acme.*Op.*node 0.*KeyError: 'missing'") as caught:
        compiled(info, vtcm_mb=0.0625).run([X])
    assert stage in str(caught.value) or stage == "function"
    assert traceback.extract_tb(caught.value.__cause__.__traceback__)[-1].name == "broken"
