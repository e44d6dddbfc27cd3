"""Each kind of mistake, planted in a sound op, is caught and named."""

import ctypes
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import qcompiler as qc
from qcompiler.authoring.findings import Mistake
from qcompiler.qhpi import (
    NO_TILING,
    Case,
    ElementType,
    Kernel,
    Layout,
    NativeCall,
    OpInfo,
    OpPackage,
    Resource,
    Signature,
    chunked_layout,
    decode_options,
)
from tests.support.plugins import CROUTON, FLAT, example, pointwise

SHAPES = [(1, 2, 2, 2), (1, 26, 19, 40)]


def negate(handle, outputs, inputs):
    outputs[0].write_real(-inputs[0].read_real())


def negation(function=negate, signature=FLAT, kernel=(), **details):
    kernels = [Kernel(function, [signature], [signature], **dict(kernel))]
    return OpInfo("Op", kernels, **{"build_tile": pointwise, "reference": lambda x: -x} | details)


def check(*ops, shapes=SHAPES):
    return qc.check_package(OpPackage("acme", ops), shapes=shapes)


def finding_of(*ops, **options):
    with pytest.raises(qc.CheckError) as caught:
        check(*ops, **options)
    (finding,) = caught.value.report.findings
    assert f"{finding.op}: {finding.mistake}" in str(caught.value)
    return finding


def test_a_sound_op_passes():
    report = check(negation())
    assert report.runs["acme::Op"] > 4 and not report.findings and not report.remarks


def test_the_target_must_have_tcm():
    with pytest.raises(qc.OptionError, match="gpu has no TCM"):
        qc.check_package(OpPackage("acme", [negation()]), target="gpu")


@pytest.mark.full
def test_a_shape_larger_than_tcm():
    assert check(negation(), shapes=[(1, 1, 1, 5 << 20)]).runs == {"acme::Op": 3}


def test_a_wrong_result():
    finding = finding_of(negation(reference=lambda x: -x * (1.1 if x.shape[2] > 10 else 1)))
    assert (finding.mistake, finding.shape) == (Mistake.WRONG_RESULT, (1, 1, 11, 1))


def test_tiled_differs_from_untiled():
    def from_the_top(op, start, extent):
        """It reads all that it needs, and then uses the wrong rows."""
        return op.create(op.name, op.inputs, [op.outputs[0].with_shape(extent)])

    def cropped(handle, outputs, inputs):
        outputs[0].write_real(-inputs[0].read_real()[tuple(map(slice, outputs[0].shape))])

    finding = finding_of(negation(cropped, build_tile=from_the_top))
    assert (finding.mistake, finding.shape) == (Mistake.TILED_DIFFERS, (1, 2, 1, 1))
    assert "cut into (1, 3, 1, 1) tiles" in finding.case


@pytest.mark.parametrize(("side", "dim"), [("before", 1), ("after", 2)])
def test_a_short_halo(side, dim):
    def build_tile(op, start, extent):
        x, parameter = op.inputs
        halo = np.array([0, 1, 1, 0]) * parameter.parameter[0]
        short = np.eye(4, dtype=int)[dim]
        low = np.maximum(start - halo + short * (side == "before"), 0)
        high = np.minimum(np.add(start, extent) + halo - short * (side == "after"), x.shape)
        inputs = [x.slice(low, high - low), op.create_parameter(halo[1], *(start - low)[1:3])]
        return op.create(op.name, inputs, [op.outputs[0].with_shape(extent)])

    blur = example("box_blur").ops["blur::BoxBlur"]
    finding = finding_of(replace(blur, build_tile=build_tile), shapes=[(1, 12, 12, 2)])
    assert finding.mistake == Mistake.SHORT_HALO
    assert finding.detail.endswith(f"along dimension {dim}, but also needs what lies {side}")
    assert finding.shape[dim] == 9 and np.prod(finding.shape) == 9


def test_an_element_that_is_never_written():
    def whole_blocks_only(handle, outputs, inputs):
        outputs[0].write_real(-inputs[0].read_real()[..., :32], (0, 0, 0, 0))

    finding = finding_of(negation(whole_blocks_only, CROUTON))
    assert (finding.mistake, finding.shape) == (Mistake.NEVER_WRITTEN, (1, 1, 1, 33))
    assert "element (0, 0, 0, 32) of output 0" in finding.detail


def test_rows_that_no_slice_takes():
    def rounded_down(handle, outputs, inputs):
        count = inputs[0].shape[1] // handle.num_slices
        first = count * handle.slice_number
        outputs[0].write_real(-inputs[0].read_real()[:, first : first + count], (0, first, 0, 0))

    kernel = {"resources": Resource.HVX, "multithreaded": True}
    finding = finding_of(negation(rounded_down, kernel=kernel))
    assert finding.mistake == Mistake.NEVER_WRITTEN and "3 HVX threads" in finding.case


def peak_info(function, signature):
    kernel = Kernel(function, [signature], [FLAT])
    return OpInfo(
        "Op",
        [kernel],
        reference=lambda x: x.max(keepdims=True),
        cases=lambda x: [Case([x], outputs=[x])],
    )


def test_padding_that_is_relied_on():
    """With zeros in the padding, this kernel is right."""

    def peak(handle, outputs, inputs):
        outputs[0].write(max(block.max() for block in inputs[0].block_table))

    finding = finding_of(peak_info(peak, CROUTON))
    assert (finding.mistake, finding.shape) == (Mistake.PADDING_RELIED_ON, (1, 1, 1, 1))


def test_a_kernel_of_any_layout_meets_several():
    def peak(handle, outputs, inputs):
        outputs[0].write(inputs[0].raw_data.max())

    finding = finding_of(peak_info(peak, Signature(ElementType.QUINT8)))
    assert "from CROUTON_8" in finding.case and isinstance(finding.cause, AttributeError)


def test_leading_padding_that_is_ignored():
    def from_the_first_block(handle, outputs, inputs):
        x, parameter = inputs
        whole = chunked_layout(x.layout).unpack(np.ravel(list(x.block_table)), x.padded_shape)
        cropped = SimpleNamespace(read=lambda: whole[tuple(map(slice, x.shape))], quant=x.quant)
        kernel.function(handle, outputs, [cropped, parameter])

    blur = example("box_blur").ops["blur::BoxBlur"]
    (kernel,) = blur.kernels
    mistaken = replace(blur, kernels=[replace(kernel, function=from_the_first_block)])
    finding = finding_of(mistaken, shapes=[(1, 12, 2, 1)])
    assert (finding.mistake, finding.shape) == (Mistake.PADDING_RELIED_ON, (1, 9, 1, 1))


def test_a_legalizer_that_shrinks():
    finding = finding_of(negation(shape_legalized=lambda op, s: (s[0], min(s[1], 16), *s[2:])))
    assert (finding.mistake, finding.shape) == (Mistake.LEGALIZER_SHRINKS, (1, 17, 1, 1))


def test_a_negative_cost():
    finding = finding_of(negation(kernel={"cost": lambda handle, inputs: 20 - inputs[0].shape[3]}))
    assert (finding.mistake, finding.shape) == (Mistake.NEGATIVE_COST, (1, 1, 1, 21))


def test_slices_that_change_the_result():
    def scaled(handle, outputs, inputs):
        outputs[0].write_real(-inputs[0].read_real() / handle.num_slices)

    kernel = {"resources": Resource.HVX, "multithreaded": True}
    assert finding_of(negation(scaled, kernel=kernel)).mistake == Mistake.SLICES_DIFFER


def test_a_kernel_that_cannot_work_in_place():
    def in_two_steps(handle, outputs, inputs):
        outputs[0].write(0)
        negate(handle, outputs, inputs)

    finding = finding_of(negation(in_two_steps, kernel={"source_destructive": True}))
    assert finding.mistake == Mistake.IN_PLACE_DIFFERS


def test_a_native_call_that_differs_from_its_twin():
    @ctypes.CFUNCTYPE(ctypes.c_uint32, ctypes.POINTER(ctypes.c_int64), *[ctypes.c_uint32] * 2)
    def copy(arguments, part, parts):
        ctypes.memmove(*arguments[:3])
        return 0

    def bind(handle, outputs, inputs):
        fields = np.array([outputs[0].address, inputs[0].address, inputs[0].nbytes], np.int64)
        call = NativeCall(ctypes.cast(copy, ctypes.c_void_p).value, fields.tobytes())
        return None if handle.instruction_set == "numpy" else call

    details = {"reference": lambda x: x, "cases": lambda x: [Case([x], outputs=[x])]}
    finding = finding_of(negation(kernel={"precompute": bind}, **details))
    assert finding.mistake == Mistake.TWIN_DIFFERS


def test_a_write_past_the_output():
    def overrun(handle, outputs, inputs):
        negate(handle, outputs, inputs)
        run = outputs[0].raw_data.ravel()
        np.lib.stride_tricks.as_strided(run, [run.size + 1])[-1] = 1

    assert finding_of(negation(overrun)).mistake == Mistake.STRAY_WRITE


def test_a_second_kernel_is_checked_though_the_first_always_wins():
    wrong = Kernel(lambda h, outputs, i: outputs[0].write(9), [FLAT], [FLAT], name="spare")
    finding = finding_of(replace(negation(), kernels=[*negation().kernels, wrong]))
    assert finding.mistake == Mistake.WRONG_RESULT and "kernel spare" in finding.case


def test_wrong_shapes():
    assert (
        finding_of(negation(infer_shapes=lambda node: [(1, 1, 1, 1)], build_tile=None)).mistake
        == Mistake.WRONG_SHAPE
    )


@pytest.mark.parametrize("name", ["reference", "cases", "build_tile"])
def test_an_exception_is_the_cause(name):
    with pytest.raises(qc.CheckError, match=f"(?s)a callback fails.*{name}") as caught:
        check(negation(**{name: lambda x, *_: 1 / 0}))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize(
    ("info", "text"),
    [
        (negation(reference=None), "give it a reference"),
        (negation(reference=None, claims=()), "no op has a reference"),
        (negation(accepts=lambda node: False), "does not accept it"),
        (negation(kernel={"predicate": lambda op, inputs: False}), "its predicate refuses"),
    ],
)
def test_checking_nothing_is_no_pass(info, text):
    finding = finding_of(info)
    assert finding.mistake == Mistake.UNCHECKED and text in finding.detail


def test_a_kernel_that_no_case_reaches_is_remarked_on():
    unreached = Kernel(negate, [FLAT], [FLAT], name="rare", predicate=lambda op, inputs: False)
    report = check(replace(negation(), kernels=[unreached, *negation().kernels]), shapes=SHAPES[:1])
    assert report.remarks == ["acme::Op: no case reached its kernel rare"]


@pytest.mark.parametrize("element", ["QUINT8", "QINT16", "FLOAT16", "INT32", "INT64"])
def test_every_type_with_constants_options_and_several_results(element):
    def function(handle, outputs, inputs):
        x, offset, table, gain = (tensor.read_real() for tensor in inputs)
        outputs[0].write(x.argmax(axis=3, keepdims=True))
        outputs[1].write_real((x + offset + table) * gain)

    def build_tile(op, start, extent):
        results = [op.outputs[0].with_shape((*extent[:3], 1)), op.outputs[1].with_shape(extent)]
        return op.create(op.name, [op.inputs[0].slice(start, extent), *op.inputs[1:]], results)

    def reference(x, offset, table, gain):
        return x.argmax(axis=3, keepdims=True), (x + offset + table) * gain

    data = Signature(ElementType[element], Layout.DEPTH_32)
    info = OpInfo(
        "Op",
        [Kernel(function, [data, Signature()], [Signature(), data], variable_inputs=True)],
        shape_required=lambda op: (1, 1, 1, NO_TILING),
        tile_output=1,
        build_tile=build_tile,
        parameters=lambda node: [decode_options(node.options)["gain"]],
        reference=reference,
        cases=lambda x: [Case([x, x.with_shape((1,)), np.array([3])], {"gain": 2}, constants=[1])],
    )
    assert check(info, shapes=[(2, 3, 5, 2)]).runs == {"acme::Op": 6}


def test_an_op_of_any_rank_that_claims_a_builtin():
    info = negation(claims="NEG", cases=lambda x: [Case([x.with_shape(x.shape[2:])])])
    assert check(info, shapes=SHAPES[:1]).runs == {"acme::Op": 4}
