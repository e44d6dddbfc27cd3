"""Stores what users store, for later releases to open: `python -m tests.released.freeze FOLDER`.

Run it once for each new version of a format or of the built-in package, into a new folder. A folder
that has been released is never written again.
"""

import shutil
import sys
import warnings
from pathlib import Path

import numpy as np

import qcompiler as qc
from qcompiler.evaluating.baseline import store_entries
from qcompiler.ops import builtin_package
from qcompiler.runtime.blob import read_blob
from qcompiler.runtime.program import Launch
from qcompiler.targets import load_target
from tests.fuzz.seeds import _depthwise, seed_models
from tests.support.compare import assert_same
from tests.support.delegate import htp, interpreter_with, invoke
from tests.support.elementwise import Elementwise, convolved
from tests.support.mixed import sandwich
from tests.support.narrow import float_product
from tests.support.oracle import random_inputs, reference_outputs
from tests.support.shared import ROOT

EXAMPLE = ROOT / "examples" / "shapes_int8.tflite"


def kernel_names():
    ops = builtin_package().ops
    return {f"{name} {kernel.name}" for name, info in ops.items() for kernel in info.kernels}


def launched(blob):
    """Return each launch's op and kernel, with the type that it reads."""
    return {
        (task.op, task.kernel, part.program.formats[task.inputs[0].format].type)
        for graph in read_blob(blob).manifest.graphs
        for part in graph.partitions
        for task in part.program.tasks
        if isinstance(task, Launch)
    }


def case(name, model, blob):
    """Return a blob's inputs and LiteRT's outputs as named arrays."""
    inputs = random_inputs(model)
    # The reference kernel's window is one channel short: docs/window-ops.md.
    kernels = "optimized" if "LOCAL_RESPONSE" in name else "reference"
    outputs = reference_outputs(model, inputs, kernels=kernels)
    assert_same(qc.load(blob).run(inputs), outputs, name)
    kinds = {"input": inputs, "output": outputs}
    return {f"{name}/{kind}/{at}": a for kind in kinds for at, a in enumerate(kinds[kind])}


def fused_models():
    """Yield models for the kernels that only a run of nodes, or narrow weights, lead to."""
    for dtype in ("int8", "float32"):
        for op in ("CONV_2D", "DEPTHWISE_CONV_2D"):
            m = Elementwise(dtype)
            x = m.variable(1, 9, 9, 40)
            layer = convolved(m, x) if op == "CONV_2D" else _depthwise(m, x, 40)
            yield f"fused-{op}-{dtype}", m.build(m.apply("ADD", m.apply("HARD_SWISH", layer), x))
        m = Elementwise(dtype)
        same = m.quantization()
        cache, row = (m.given(m.noise(shape), **same) for shape in ((9, 40), (1, 40)))
        start = m.given(np.int32([3, 0]))
        updated = m.apply("DYNAMIC_UPDATE_SLICE", cache, row, start, quantization=same)
        yield f"update-{dtype}", m.build(updated)
    m = Elementwise("float32")
    x = m.variable(3, 70)
    power = m.apply("MEAN", m.apply("MUL", x, x), m.constant([1]), keep_dims=True)
    scale = m.apply("RSQRT", m.apply("ADD", power, m.constant(np.float32([1e-3]))))
    yield "spelled-norm", m.build(m.apply("MUL", x, scale))
    for rows in (1, 16):
        yield f"narrow-{rows}", float_product("FULLY_CONNECTED", (rows, 64), (40, 64), 4)[0]
    yield "narrow-lookup", float_product("EMBEDDING_LOOKUP", (3,), (9, 64), 4)[0]


def kernel_cases():
    """Return small blobs, each of which launches a kernel that no smaller one does."""
    arrays, seen = {}, set()
    models = [*seed_models().items(), *fused_models()]
    for name, model in sorted(models, key=lambda pair: len(pair[1])):
        try:
            context = qc.compile(model, runtime="qnn", strict=True)
            blob, gives_floats = context.to_bytes(), context.outputs[0].dtype.kind == "f"
            if launched(blob) - seen and (gives_floats or not context.summary.inexact_outputs):
                arrays |= case(name, model, blob) | {f"{name}/blob": np.frombuffer(blob, np.uint8)}
                seen |= launched(blob)
        except qc.Error as error:
            print(f"{name} is left out: {error}")
    return arrays


def freeze(folder):
    folder.mkdir()
    expected = {}
    for name, model in {"shapes": EXAMPLE, "mixed": sandwich()}.items():
        context = qc.compile(model, runtime="qnn", vtcm_mb=1 / 16)
        context.save(folder / f"{name}.qctx")
        expected |= case(name, model, context.to_bytes())
        expected[f"{name}/cycles"] = context.summary.cycles
    np.savez_compressed(folder / "expected.npz", **expected)
    np.savez_compressed(folder / "kernels.npz", **kernel_cases())
    (folder / "kernels.txt").write_text("".join(f"{name}\n" for name in sorted(kernel_names())))
    shutil.copy(load_target("sm8650").path, folder / "target.toml")
    store_entries(folder / "baseline.json", {folder / "model.tflite": qc.check(EXAMPLE).entry()})
    with htp(profiling=3) as delegate:
        invoke(interpreter_with(sandwich(), delegate), random_inputs(sandwich()))
        (folder / "profile.json").write_bytes(delegate.get_profiling_result())


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    freeze(Path(sys.argv[1]))
