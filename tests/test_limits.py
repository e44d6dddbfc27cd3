"""Past a limit the refusal is prompt and cheap, and large graphs within them compile."""

import re
import tracemalloc

import numpy as np
import pytest

import qcompiler as qc
from qcompiler import limits
from qcompiler.compiling.compiler import compile_with
from qcompiler.compiling.options import CompileOptions, Hooks
from qcompiler.litert import shapes
from qcompiler.litert.child import call_in_child
from tests.support.compare import assert_matches_litert
from tests.support.models import ModelBuilder
from tests.support.shared import ROOT

QUANTIZED = {"dtype": "int8", "scale": 0.1}
PICTURE = (1, 16, 16, 32)


def convolution(m, x, side=1):
    shape = m.graph.tensors[x].shape
    weights = m.constant(np.ones((shape[3], side, side, shape[3]), np.int8), scale=0.01)
    bias = m.constant(np.zeros(shape[3], np.int32), scale=0.001)
    return m.op("CONV_2D", [x, weights, bias], m.tensor(shape, **QUANTIZED))


def outer_sum(size):
    m = ModelBuilder()
    sides = [m.input(shape, **QUANTIZED) for shape in ((size, 1), (1, size))]
    return m.build(m.op("ADD", sides, m.tensor(None, **QUANTIZED)))


def pools(count):
    m = ModelBuilder()
    x = m.input((1, 4096, 4096, 32), **QUANTIZED)
    for _ in range(count):
        x = m.op("MAX_POOL_2D", [x], m.tensor(None, **QUANTIZED), filter_width=2)
    return m.build(x)


def doublings(count):
    m = ModelBuilder()
    x = m.input((1,))
    for _ in range(count):
        x = m.op("CONCATENATION", [x, x], m.tensor())
    return m.build(x)


def filled(op, count):
    """A constant of 16 MB from a few bytes, and then a chain of nodes on it."""
    m = ModelBuilder()
    x = m.op("FILL", [m.constant([4 << 20]), m.constant(1.0)], m.tensor())
    for _ in range(count):
        x = m.op(op, [x, m.constant([2])] if op == "TILE" else [x], m.tensor())
    return m.build(x)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: outer_sum(1 << 20), {}, r"node 0 \(ADD\).* passes the limit of 2147483648 bytes"),
        (lambda: outer_sum(46_000), {"vtcm_mb": 0.125}, "up to node 0 .* tiles, over the limit"),
        (lambda: pools(300), {"vtcm_mb": 1}, r"up to node \d\d? .* tiles, over the limit"),
        (lambda: doublings(28), {}, "concatenated from more than 32768 parts"),
        (lambda: filled("TILE", 7), {}, r"\(TILE\): .* from constants alone passes the limit"),
        (lambda: filled("TANH", 99), {}, r"\(TANH\): .* from constants alone passes the limit"),
    ],
    ids=["broadcast", "tiles", "tiles of many nodes", "concatenations", "folds", "rewrites"],
)
def test_a_small_file_cannot_ask_for_endless_work(make, options, message):
    with pytest.raises(qc.Error, match=message):
        qc.compile(make(), runtime="qnn", **options)


def test_folding_stops_well_within_a_gigabyte():
    tracemalloc.start()
    try:
        with pytest.raises(qc.ModelError):
            qc.compile(filled("TILE", 7), runtime="qnn")
        assert tracemalloc.get_traced_memory()[1] < 800 << 20
    finally:
        tracemalloc.stop()


def test_a_file_past_the_limit_is_not_read(tmp_path):
    with (path := tmp_path / "sparse.tflite").open("wb") as file:
        file.write(outer_sum(1))
        file.truncate(limits.MAX_FILE_BYTES + 1)
    with pytest.raises(qc.ModelError, match=f"bytes, and the limit is {limits.MAX_FILE_BYTES}"):
        qc.compile(path, runtime="qnn")


def test_one_attempt_finds_what_does_not_fit_in_every_partition():
    m, stages = ModelBuilder(), []
    x = m.input(PICTURE, **QUANTIZED)
    for _ in range(5):
        x = m.op("RELU", [convolution(m, x, 3)], m.tensor(PICTURE, **QUANTIZED))
    options = CompileOptions(vtcm_mb=1 / 128, skip_ops=["RELU"])
    with pytest.warns(qc.FallbackWarning):
        context = compile_with(m.build(x), options, Hooks(on_stage=stages.append))
    assert [fallback.rule for fallback in context.summary.fallbacks].count("fits-tcm") == 5
    assert stages.count("import") == 2


def test_a_loop_that_never_ends_does_not_hang_the_compiler():
    m = ModelBuilder()
    test, body = m.subgraph(), m.subgraph()
    for inner in (test, body):
        counter, values = inner.input((), "int32"), inner.input((2,))
    test.set_outputs(test.op("EQUAL", [counter, counter], test.tensor((), "bool")))
    longer = body.op("CONCATENATION", [values, body.constant([1.0])], body.tensor((3,)))
    body.set_outputs([counter, longer])
    results = [m.tensor((), "int32"), m.tensor((2,))]
    calls = {"cond_subgraph_index": test.index, "body_subgraph_index": body.index}
    m.op("WHILE", [m.constant(0), m.input((2,))], results, **calls)
    model = m.build(m.op("TANH", [results[1]], m.tensor((2,))))
    call_in_child(exec, f"import {shapes.__name__} as shapes; shapes.MAX_PROBE_SECONDS = 0.1")
    assert [f.rule for f in qc.compile(model, runtime="qnn").summary.fallbacks] == [
        "op-list",
        "static-shape",
    ]


def test_a_chain_of_expressions_needs_no_recursion():
    m = ModelBuilder()
    x, factor = m.input((8,)), m.constant([-1.0])
    for _ in range(200):
        x = m.op("MUL", [x, factor], m.tensor())
    assert_matches_litert(m.build(x))


@pytest.mark.full
@pytest.mark.parametrize("ops", ["CONV_2D ADD MAX_POOL_2D RELU", "RELU", "ADD"])
def test_a_chain_of_5000_nodes(ops):
    m, ops = ModelBuilder(), ops.split()
    first = x = m.input((1, 4, 4, 8), **QUANTIZED)
    for op in ops * (5000 // len(ops)):
        if op == "CONV_2D":
            x = convolution(m, x)
        else:
            x = m.op(op, [x, first] if op == "ADD" else [x], m.tensor((1, 4, 4, 8), **QUANTIZED))
    assert assert_matches_litert(m.build(x)).summary.nodes_delegated == 5000


def test_the_docs_state_every_limit():
    stated = dict(re.findall(r"`(MAX_\w+)` \| ([^|]+) \|", (ROOT / "docs/limits.md").read_text()))
    units = {"": 1, "s": 1, "MB": 1 << 20, "GB": 1 << 30}
    for name in (name for name in vars(limits) if name.startswith("MAX_")):
        number, _, unit = stated[name].replace(",", "").partition(" ")
        assert int(number) * units[unit] == getattr(limits, name), name
