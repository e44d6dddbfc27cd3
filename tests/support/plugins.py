"""Small models of custom ops, and the pieces that tests make op packages from."""

import numpy as np

import qcompiler as qc
from qcompiler.qhpi import (
    ElementType,
    Kernel,
    Layout,
    MemLoc,
    OpInfo,
    OpPackage,
    Signature,
    Storage,
)
from qcompiler.running.packages import load_packages
from qcompiler.runtime.program import Launch
from tests.support.models import ModelBuilder
from tests.support.shared import ROOT

EXAMPLES = ROOT / "examples" / "op_packages"
FLAT = Signature(ElementType.QUINT8, Layout.FLAT_4, Storage.DIRECT, MemLoc.TCM_ONLY)
CROUTON = Signature(ElementType.QUINT8, Layout.CROUTON_8, Storage.INDIRECT, MemLoc.TCM_ONLY)
SHAPE = (1, 9, 10, 33)
LARGE = (1, 40, 44, 40)
BYTES = {"scale": 0.5, "zero_point": 3}


def example(name):
    return load_packages(EXAMPLES / f"{name}.py")[0]


def chain(*ops, shape=SHAPE, dtype="uint8", options=b""):
    """Return a model of custom ops in a row, or of the one op `Op`."""
    m = ModelBuilder()
    quantization = BYTES if dtype in ("uint8", "int8", "int16") else {}
    x = m.input(shape, dtype, **quantization)
    for op in ops or ["Op"]:
        x = m.custom(op, [x], m.tensor(shape, dtype, **quantization), options)
    return m.build([x])


def values(shape=SHAPE, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def invert(handle, outputs, inputs):
    outputs[0].write(~inputs[0].read())


def pointwise(op, start, extent):
    parts = [value.slice(start, extent) for value in op.inputs]
    return op.create(op.name, parts, [result.with_shape(extent) for result in op.outputs])


def inverter(name="Op", signature=FLAT, **details):
    return OpInfo(name, [Kernel(invert, [signature], [signature])], **details)


def compiled(*ops, model=None, **options):
    """Compile strictly with the package `acme`, and load the blob again."""
    packages = [OpPackage("acme", ops)]
    context = qc.compile(
        model or chain(), runtime="qnn", op_packages=packages, **{"strict": True} | options
    )
    return qc.load(context.to_bytes(), op_packages=packages)


def assert_gives(context, inputs, *expected):
    for checked in (False, True):
        for actual, wanted in zip(context.run(inputs, checked=checked), expected, strict=True):
            np.testing.assert_array_equal(actual, wanted, strict=True)


def program_of(context):
    return context.manifest.graphs[0].partitions[0].program


def launches(context, op="acme::Op"):
    return [t for t in program_of(context).tasks if isinstance(t, Launch) and t.op == op]
