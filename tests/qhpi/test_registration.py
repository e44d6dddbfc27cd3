"""What a package is checked for when it is made."""

import pytest

import qcompiler as qc
from qcompiler.qhpi import (
    ElementType,
    Kernel,
    Layout,
    MemLoc,
    OpInfo,
    OpPackage,
    RegistrationWarning,
    Resource,
    Status,
    Storage,
)
from tests.support.plugins import CROUTON, FLAT, chain, invert, inverter


def op(function=invert, inputs=(FLAT,), outputs=(FLAT,), **details):
    return OpInfo("Op", [Kernel(function, inputs, outputs, **details)])


def test_a_sound_package():
    package = OpPackage("acme", [inverter("acme::One"), inverter("Two")], version="1.2")
    assert (package.status, list(package.ops)) == (Status.SUCCESS, ["acme::One", "acme::Two"])


ERRORS = {
    "the name is taken": [inverter(), inverter("acme::Op")],
    "must be `Op` or `acme::Op`": [inverter("other::Op")],
    "no kernel, and no callback": [OpInfo("Op")],
    "must be OpInfo objects": [invert],
    "must be a list of Kernel": [OpInfo("Op", [invert])],
    "shape_required must be a function": [inverter(shape_required=(1, 8, 8, 32))],
    "callbacks must be functions": [op(cost=20)],
    "tile_output is negative": [inverter(tile_output=-1)],
    "one of MAIN, HVX, HMX and EXCLUSIVE": [op(resources=Resource.HVX | Resource.HMX)],
    "cannot be multithreaded": [op(resources=Resource.HMX, multithreaded=True)],
    "it has no function": [op(None)],
    "exclude each other": [op(precompute=invert, function_with_precomputed_data=invert)],
    "needs precompute": [op(None, function_with_precomputed_data=invert)],
    "it has no output": [op(outputs=[])],
    "lists of Signature": [op(inputs=FLAT)],
    "a size is negative": [op(sync_block_size=-1)],
    "needs INDIRECT storage": [op(inputs=[CROUTON._replace(storage=Storage.DIRECT)])],
    "needs DIRECT storage": [op(inputs=[FLAT._replace(storage=Storage.INDIRECT)])],
    "CUSTOM is no layout": [op(inputs=[FLAT._replace(layout=Layout.CUSTOM)])],
    "a MemLoc, in order": [op(inputs=[FLAT._replace(storage=MemLoc.TCM_ONLY)])],
    "holds INVALID": [op(inputs=[FLAT._replace(mem_placement=MemLoc.INVALID)])],
    "signature holds INVALID": [op(inputs=[FLAT._replace(element_type=ElementType.INVALID)])],
}


@pytest.mark.parametrize("text", ERRORS)
def test_errors(text):
    with pytest.raises(qc.PackageError, match=text):
        OpPackage("acme", ERRORS[text])


@pytest.mark.parametrize(
    ("info", "text"),
    [
        (inverter(shape_required=lambda op: ()), "no effect without build_tile"),
        (op(multithreaded=True), "MAIN is one thread"),
        (op(precomputed_data_size=4), "no precompute"),
    ],
)
def test_warnings(info, text):
    with pytest.warns(RegistrationWarning, match=f"acme::Op: .*{text}") as caught:
        assert OpPackage("acme", [info]).status == Status.REGISTRATION_WARNING
    assert caught[0].filename == __file__


def test_packages_must_not_clash():
    with pytest.raises(qc.PackageError, match="cannot name a package"):
        OpPackage("a::b", [])
    for names, text in (["a", "a"], "named 'a'"), (["q"], "named 'q'"), (["a", "b"], "both claim"):
        with pytest.raises(qc.PackageError, match=text):
            qc.compile(
                chain(),
                runtime="qnn",
                op_packages=[OpPackage(name, [inverter()]) for name in names],
            )
