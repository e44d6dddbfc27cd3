"""The tiling callbacks, and rewrites before and after them."""

import numpy as np
import pytest

import qcompiler as qc
from qcompiler.qhpi import NO_TILING, Kernel, OpInfo
from tests.support.models import ModelBuilder
from tests.support.plugins import (
    BYTES,
    CROUTON,
    FLAT,
    LARGE,
    assert_gives,
    chain,
    compiled,
    inverter,
    launches,
    pointwise,
    program_of,
    values,
)

X = values(LARGE)
SMALL_TCM = {"model": chain(shape=LARGE), "vtcm_mb": 0.125}


def tile_shapes(context, op="acme::Op"):
    program = program_of(context)
    buffers = [program.buffers[launch.outputs[0]] for launch in launches(context, op)]
    return [program.formats[buffer.format].shape for buffer in buffers]


def test_tiles_start_at_multiples_and_no_tiling_keeps_a_dimension_whole():
    starts = []

    def build_tile(op, start, extent):
        starts.append(start)
        return pointwise(op, start, extent)

    required = (1, NO_TILING, 3, 20)
    context = compiled(
        inverter(shape_required=lambda op: required, build_tile=build_tile), **SMALL_TCM
    )
    assert_gives(context, [X], ~X)
    assert len(shapes := tile_shapes(context)) > 2
    assert {shape[1] for shape in shapes} == {LARGE[1]}
    assert not np.any(np.mod(starts, required))


def test_a_legalizer_enlarges():
    def legalize(op, shape):
        return (shape[0], max(shape[1], 10), *LARGE[2:])

    context = compiled(inverter(shape_legalized=legalize, build_tile=pointwise), **SMALL_TCM)
    assert tile_shapes(context) == [(1, 10, *LARGE[2:])] * 4
    assert_gives(context, [X], ~X)


def test_callbacks_that_change_nothing():
    info = inverter(
        early_rewrite=lambda op: op,
        shape_required=lambda op: (),
        shape_legalized=lambda op, shape: shape,
        build_tile=lambda op, start, extent: op,
        late_rewrite=lambda op: op,
    )
    context = compiled(info, model=chain(shape=LARGE), vtcm_mb=0.25)
    assert tile_shapes(context) == [LARGE]
    assert_gives(context, [X], ~X)


@pytest.mark.parametrize(
    ("details", "text"),
    [
        ({"shape_legalized": lambda op, shape: (1, 1, 1, 1)}, "shape_legalized.* may only enlarge"),
        ({"shape_required": lambda op: (8, 8)}, r"shape_required.* \(8, 8\) does not suit"),
        ({"tile_output": 1}, "tile_output.* has no result 1"),
        (
            {"build_tile": lambda op, start, extent: pointwise(op, start, (*extent[:3], 1))},
            "build_tile.* for the extent",
        ),
    ],
)
def test_wrong_tiling_is_refused(details, text):
    with pytest.raises(qc.PackageError, match=f"op Op, {text}"):
        compiled(inverter(**{"build_tile": pointwise} | details), **SMALL_TCM)


def test_an_op_that_cannot_be_cut_says_how_much_it_needs():
    with pytest.raises(qc.DoesNotFitError, match=r"node 0 \(acme::Op\) does not fit"):
        compiled(inverter(), **SMALL_TCM)


def two_results(first_shape):
    m = ModelBuilder()
    results = [m.tensor(shape, "uint8", **BYTES) for shape in (first_shape, LARGE)]
    return m.build(m.custom("Op", [m.input(LARGE, "uint8", **BYTES)], results))


def peaks_info(peak_shape, required):
    def peaks(handle, outputs, inputs):
        outputs[0].write(inputs[0].read().max(axis=3).reshape(outputs[0].shape))
        outputs[1].write(~inputs[0].read())

    def build_tile(op, start, extent):
        results = [op.outputs[0].with_shape(peak_shape(extent)), op.outputs[1].with_shape(extent)]
        return op.create(op.name, [op.inputs[0].slice(start, extent)], results)

    kernel = Kernel(peaks, [CROUTON], [FLAT, CROUTON])
    return OpInfo(
        "Op", [kernel], shape_required=lambda op: required, tile_output=1, build_tile=build_tile
    )


def test_tile_output_picks_the_result_that_is_cut():
    info = peaks_info(lambda extent: (*extent[:3], 1), (1, 1, 1, NO_TILING))
    context = compiled(info, model=two_results((*LARGE[:3], 1)), vtcm_mb=0.125)
    assert len({shape[1:3] for shape in tile_shapes(context)}) > 1
    assert_gives(context, [X], X.max(axis=3, keepdims=True), ~X)


def test_the_tiles_of_another_result_must_add_up():
    info = peaks_info(lambda extent: (1, 1, 1, 1), (1, 1, 1, NO_TILING))
    with pytest.raises(qc.PackageError, match="tiles of result 0 do not add up"):
        compiled(info, model=two_results((*LARGE[:3], 1)), vtcm_mb=0.125)


def test_the_early_rewrite_sees_the_whole_op_and_the_late_one_its_tiles():
    early, late = [], []

    def noting(shapes):
        return lambda op: shapes.append(op.outputs[0].shape) or op

    info = inverter(early_rewrite=noting(early), build_tile=pointwise, late_rewrite=noting(late))
    context = compiled(info, **SMALL_TCM, optimization="prepare")
    assert early == [LARGE]
    assert len(late) > 1 and sorted(late) == sorted(tile_shapes(context))


def in_two(op):
    """Invert the first three channels and the rest apart."""
    (x,), parts = op.inputs, []
    for first, count in ((0, 3), (3, x.shape[3] - 3)):
        part = x.slice((0, 0, 0, first), (*x.shape[:3], count))
        parts.append(op.create("acme::Invert", [part], [part.definition]).reference())
    return op.concat(3, parts)


@pytest.mark.parametrize("signature", [FLAT, CROUTON])
@pytest.mark.parametrize("ops", [("Op",), ("Rows", "Op", "Op", "Rows"), ("Op", "Skip", "Rows")])
def test_a_late_rewrite_may_slice_join_and_vanish(signature, ops):
    def tiled(name, rows, **details):
        required = (1, rows, 1, NO_TILING)
        return inverter(
            name, signature, shape_required=lambda op: required, build_tile=pointwise, **details
        )

    infos = [
        *(inverter("Invert", signature), tiled("Rows", 1), tiled("Op", 16, late_rewrite=in_two)),
        tiled("Skip", 3, late_rewrite=lambda op: op.inputs[0]),
    ]
    context = compiled(*infos, model=chain(*ops, shape=LARGE), vtcm_mb=0.25)
    assert len(launches(context, "acme::Invert")) > 2 and not launches(context)
    assert_gives(context, [X], ~X if len(ops) == 1 else X)


def test_build_tile_may_return_several_ops():
    def build_tile(op, start, extent):
        return in_two(pointwise(op, start, extent))

    info = OpInfo("Op", shape_required=lambda op: (1, 1, 1, NO_TILING), build_tile=build_tile)
    context = compiled(info, inverter("Invert"), **SMALL_TCM)
    assert len(launches(context, "acme::Invert")) > 2
    assert_gives(context, [X], ~X)


def rows_by(legal, required=1, signature=CROUTON):
    """Return the heights of tiles whose legalizer takes the next of some heights."""
    shape = (1, 96, 32, 32)
    info = inverter(
        signature=signature,
        shape_required=lambda op: (1, required, NO_TILING, NO_TILING),
        shape_legalized=lambda op, s: (s[0], min(n for n in legal if n >= s[1]), *s[2:]),
        build_tile=pointwise,
    )
    context = compiled(info, model=chain(shape=shape), vtcm_mb=0.125)
    assert_gives(context, [values(shape)], ~values(shape))
    return [own[1] for own in tile_shapes(context)]


def test_tiles_keep_the_legalizers_rule_with_whole_blocks_and_with_the_required_shape():
    assert rows_by(range(12, 200, 12)) == [24] * 4
    assert rows_by(range(6, 200, 6), required=4, signature=FLAT) == [12] * 8


def test_a_legalizer_that_never_meets_the_blocks_is_still_obeyed():
    assert {*rows_by(range(13, 200, 26))[:-1]} == {13}


def test_a_legalizer_that_never_meets_the_required_shape_is_reported():
    with pytest.raises(qc.PackageError, match=r"conflicts with shape_required.* multiple of 2 "):
        rows_by(range(1, 200, 2), required=2, signature=FLAT)
