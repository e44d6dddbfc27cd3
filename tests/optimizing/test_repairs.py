"""Repairs of patterns that random models do not draw. Each leaves nothing for the CPU."""

import numpy as np
import pytest
from flatbuffers.flexbuffers import Dumps

import qcompiler as qc
from qcompiler.passes.tfl.repairs.repair import builtin_repairs
from qcompiler.tflite.reader import read_model
from tests.support.models import ModelBuilder
from tests.support.repairs import assert_kept, faults, inputs_for, outputs_of, repaired, snr_db
from tests.support.shared import ROOT, fault_path

RANDOM = np.random.default_rng(0)
INT16 = {"dtype": "int16", "scale": 2**-12}


def check(model, name, inputs=None, allow=(), least_db=None):
    new, names = repaired(model, allow)
    assert name in names
    assert faults(new) == []
    inputs = inputs or inputs_for(model)
    actual, expected = outputs_of(new, inputs), outputs_of(model, inputs)
    if least_db:
        assert name not in repaired(model)[1]
        assert min(map(snr_db, actual, expected)) >= least_db
    else:
        assert_kept(actual, expected)
    assert repaired(new, allow)[1] == []
    return new


def ops_of(model):
    return [node.op for node in read_model(model).subgraphs[0].nodes]


def per_channel(m, shape, dtype="int8"):
    scales = RANDOM.uniform(0.01, 0.02, shape[0])
    return m.constant(RANDOM.integers(-7, 8, shape), dtype, scale=scales)


@pytest.mark.parametrize(
    ("fault", "name"),
    [
        ("07", "own-bodies"),
        ("09", "int8-weights"),
        ("10", "float16-weights"),
        ("11", "drop-empty"),
        ("13", "whole-signature"),
        ("16", "int64-as-int32"),
        ("18", "flat-transpose"),
        ("39", "stablehlo-scatter"),
    ],
)
def test_a_reported_fault_is_repaired(fault, name):
    check(fault_path(fault).read_bytes(), name)


@pytest.mark.parametrize(("fault", "name"), [("08", "float16-layer"), ("34", "no-bfloat16")])
def test_a_reported_fault_is_repaired_by_rounding(fault, name):
    check(fault_path(fault).read_bytes(), name, allow=["rounding"], least_db=35)


@pytest.mark.parametrize("start", [-3, 0, 5, 13, 99])
@pytest.mark.parametrize(
    ("shape", "count", "name"),
    [
        ((1, 3, 16, 4), 3, "update-as-select"),
        ((1, 3, 16, 4), 1, "misread-update"),
    ],
)
def test_a_cache_is_written_where_litert_writes_it(shape, count, name, start):
    m = ModelBuilder()
    cache, new = m.input(shape, **INT16), m.input((*shape[:2], count, 4), **INT16)
    starts = [m.constant(0), m.constant(0), m.input((), "int32"), m.constant(0)]
    packed = m.op("PACK", starts, m.tensor((4,), "int32"))
    model = m.build(m.op("DYNAMIC_UPDATE_SLICE", [cache, new, packed], m.tensor(shape, **INT16)))
    new = check(model, name, [*inputs_for(model)[:2], np.array(start, np.int32)])
    assert "DYNAMIC_UPDATE_SLICE" not in ops_of(new)


def cache_update(m):
    cache, new = m.input((1, 3, 16, 4)), m.input((1, 3, 1, 4))
    return m.op(
        "DYNAMIC_UPDATE_SLICE", [cache, new, m.input((4,), "int32")], m.tensor((1, 3, 16, 4))
    )


def in_composite(m):
    body = m.subgraph()
    body.set_outputs(cache_update(body))
    inputs = [m.input((1, 3, 16, 4)), m.input((1, 3, 1, 4)), m.input((4,), "int32")]
    options = {"name": "my.update", "decomposition_subgraph_index": body.index}
    y = m.op("STABLEHLO_COMPOSITE", inputs, m.tensor((1, 3, 16, 4)), **options)
    m.graph.operators[-1].builtinOptions2.compositeAttributes = np.frombuffer(Dumps({}), "u1")
    return y


def indices_alone(m):
    results = [m.tensor((1, 4)), m.tensor((1, 4), "int32")]
    return m.op("TOPK_V2", [m.input((1, 32)), m.constant(4)], results)[1]


def dead_node(m):
    x = m.input((4,))
    return [m.op(op, [x], m.tensor((4,))) for op in ("TANH", "RELU")][1]


@pytest.mark.parametrize(
    ("build", "rule", "name"),
    [
        (cache_update, "update-axis", "misread-update"),
        (in_composite, "update-axis", "miscomputed-part"),
        (indices_alone, "unread-result", "read-both"),
        (dead_node, "unread-result", "unread-node"),
    ],
)
def test_what_a_phone_would_miscompute_fails_check_and_is_repaired(build, rule, name):
    m = ModelBuilder()
    new = check(model := m.build(build(m)), name)
    before = qc.load(qc.compile(model).to_bytes()).summary
    (found,) = before.miscomputed
    assert found.rule == rule and found.remedy.startswith("`qcompiler optimize` repairs this")
    assert "a phone would miscompute" in str(before) and "gets it WRONG" in before._repr_html_()
    assert (qc.check(model).ok, qc.check(new).ok) == (False, True)
    assert not qc.compile(model, runtime="qnn").summary.miscomputed
    with pytest.raises(qc.UnsupportedError, match=rf"(?s)would miscompute.*\[{rule}\]"):
        qc.compile(model, strict=True)
    assert not qc.compile(new, strict=True).summary.miscomputed


def test_verify_and_evaluate_say_what_a_phone_would_miscompute():
    m = ModelBuilder()
    model = m.build(cache_update(m))
    text = str(qc.verify(model))
    assert "[update-axis]" in text and text.endswith("But a phone gets it WRONG.")
    rows = qc.evaluate(model, [model, repaired(model)[0]], [inputs_for(model)], layer_samples=0)
    assert [row["obstacles"] for row in rows[1:]] == [1, 0] and "would miscompute" in str(rows)
    assert rows.best is rows[2]


def update_in_loop(shape, count=None):
    """Each step writes position 1 along axis 1 or 2. With no `count`, that is an input."""
    m, cache = ModelBuilder(), (1, 3, 16, 4)
    graphs = test, body = m.subgraph(), m.subgraph()
    (i, n, *_), (j, limit, old, new) = (
        [g.input((), "int32"), g.input((), "int32"), g.input(cache), g.input(shape)] for g in graphs
    )
    test.set_outputs(test.op("LESS", [i, n], test.tensor((), "bool")))
    step = body.op("ADD", [j, body.constant(1)], body.tensor((), "int32"))
    start = body.constant([0, 1, 1, 0])
    written = body.op("DYNAMIC_UPDATE_SLICE", [old, new, start], body.tensor(cache))
    body.set_outputs([step, limit, written, new])
    given = [m.constant(0), m.constant(count) if count else m.input((), "int32")]
    results = [m.tensor((), "int32"), m.tensor((), "int32"), m.tensor(cache), m.tensor(shape)]
    calls = {"cond_subgraph_index": test.index, "body_subgraph_index": body.index}
    return m.build(m.op("WHILE", [*given, m.input(cache), m.input(shape)], results, **calls)[2])


def test_a_miscomputed_update_is_found_in_a_loops_body():
    assert not qc.compile(update_in_loop((1, 1, 16, 4))).summary.miscomputed
    result = qc.optimize(update_in_loop((1, 3, 1, 4)))
    for (found,) in (result.before.miscomputed, result.after.miscomputed):
        assert (found.rule, found.subgraph, found.node) == ("update-axis", 2, 1)
        assert "optimize" not in found.remedy
    assert "[update-axis]" in str(result)

    result = qc.optimize(model := update_in_loop((1, 3, 1, 4), count=2))
    assert (len(result.before.miscomputed), result.after.miscomputed) == (1, ())
    assert_kept(outputs_of(result.model, inputs_for(model)), outputs_of(model, inputs_for(model)))


def choice(m, kind, x, y):
    inputs = [m.input((2, 4, 8), "bool"), *(m.input(own, kind, scale=0.1) for own in (x, y))]
    return m.op("SELECT_V2", inputs, m.tensor((2, 4, 8), kind, scale=0.1))


def position_update(m, is_computed=False):
    cache, new = m.input((1, 16, 3, 4), **INT16), m.input((1, 1, 3, 4), **INT16)
    new = m.op("ADD", [new, new], m.tensor((1, 1, 3, 4), **INT16)) if is_computed else new
    inputs = [cache, new, m.input((4,), "int32")]
    return m.op("DYNAMIC_UPDATE_SLICE", inputs, m.tensor((1, 16, 3, 4), **INT16))


def lookup(m, rank, kind="int32"):
    indices = m.constant(RANDOM.integers(0, 4, (1,) * (rank - 2) + (6, 2)), "int32")
    result = m.tensor((1,) * (rank - 2) + (6,), kind)
    return m.op("GATHER_ND", [m.input((4, 16), kind), indices], result)


def window(m, rows):
    parts = [m.input((1, size, 1, 8), **INT16) for size in (4, rows)]
    joined = m.op("CONCATENATION", parts, m.tensor((1, 4 + rows, 1, 8), **INT16), axis=1)
    bounds = map(m.constant, ([0, -4, 0, 0], [0] * 4, [1] * 4))
    y = m.tensor((1, 4, 1, 8), **INT16)
    return m.op("STRIDED_SLICE", [joined, *bounds], y, begin_mask=13, end_mask=15)


@pytest.mark.parametrize(
    ("build", "obstacle", "name"),
    [
        (lambda m: choice(m, "int8", (8,), (2, 4, 8)), "broadcast-select", "broadcast-inputs"),
        (lambda m: choice(m, "int16", (1,), (4, 1)), "broadcast-select", "broadcast-inputs"),
        (lambda m: choice(m, "int8", (2, 4, 8), (8,)), None, None),
        (lambda m: choice(m, "uint8", (8,), (2, 4, 8)), None, None),
        (position_update, "broadcast-select", "broadcast-inputs"),
        (lambda m: position_update(m, is_computed=True), None, None),
        (lambda m: lookup(m, 5), "gather-nd-rank", "gather-nd-as-gather"),
        (lambda m: lookup(m, 4), None, None),
        (lambda m: window(m, 1), "sliding-window", "plain-window"),
        (lambda m: window(m, 2), None, None),
    ],
)
def test_what_qualcomms_compiler_has_no_kernel_for_is_an_obstacle(build, obstacle, name):
    m = ModelBuilder()
    model = m.build(build(m))
    assert faults(model) == [obstacle] * bool(obstacle)
    if obstacle:
        check(model, name)
        assert "qcompiler optimize" in qc.compile(model).summary.obstacles[0].remedy


@pytest.mark.parametrize("is_dequantized", [False, True])
def test_a_table_of_embeddings_stays_narrow(is_dequantized):
    m = ModelBuilder()
    table = per_channel(m, (500, 64))
    if is_dequantized:
        table = m.op("DEQUANTIZE", [table], m.tensor((500, 64)))
    model = m.build(m.op("EMBEDDING_LOOKUP", [m.input((6,), "int32"), table], m.tensor((6, 64))))
    assert len(check(model, "narrow-lookup")) < 1.1 * len(model)


def test_weights_that_signatures_share_are_stored_once():
    first = ModelBuilder()
    weights = first.graph.tensors[per_channel(first, (128, 128))]
    for key, m, rows in (("prefill", first, 8), ("decode", first.subgraph("decode"), 1)):
        m.graph.tensors.append(weights)
        real = m.op("DEQUANTIZE", [len(m.graph.tensors) - 1], m.tensor((128, 128)))
        x = m.input((rows, 128))
        m.set_outputs(y := m.op("FULLY_CONNECTED", [x, real], m.tensor((rows, 128))))
        m.signature(key, {"x": x}, {"y": y})
    result = qc.optimize(first.build())
    assert [change.nodes for change in result.changes] == [{"main": (0,), "decode": (0,)}]
    assert list(result.signatures) == ["prefill", "decode"]
    assert 2 * 128 * 128 < result.size_after < 3 * 128 * 128
    assert faults(result.model) == []


def test_a_composite_is_opened_only_for_a_part_that_needs_it():
    m = ModelBuilder()
    x = m.input((2, 1, 4))
    for op, shape in (("TANH", (2, 1, 4)), ("SQUEEZE", (2, 4))):
        body = m.subgraph()
        body.set_outputs(body.op(op, [body.input((2, 1, 4))], body.tensor(shape)))
        options = {"name": f"my.{op}", "decomposition_subgraph_index": body.index}
        x = m.op("STABLEHLO_COMPOSITE", [x], m.tensor(shape), **options)
        m.graph.operators[-1].builtinOptions2.compositeAttributes = np.frombuffer(Dumps({}), "u1")
    new = check(m.build(x), "open-composite")
    assert ops_of(new) == ["STABLEHLO_COMPOSITE", "RESHAPE"]
    assert len(read_model(new).subgraphs) == 2


def test_a_pad_before_a_max_pool_needs_no_fill():
    m = ModelBuilder()
    x = m.op("RELU", [m.input((1, 6, 6, 4), **INT16)], m.tensor((1, 6, 6, 4), **INT16))
    amounts, fill = m.constant([[0, 0], [1, 1], [1, 1], [0, 0]]), m.constant(-32767, **INT16)
    x = m.op("PADV2", [x, amounts, fill], m.tensor((1, 8, 8, 4), **INT16))
    window = {"filter_height": 3, "filter_width": 3, "padding": "VALID"}
    model = m.build(m.op("MAX_POOL_2D", [x], m.tensor((1, 6, 6, 4), **INT16), **window))
    assert ops_of(check(model, "pad-for-max-pool")) == ["RELU", "PAD", "MAX_POOL_2D"]


@pytest.mark.parametrize(("window", "size"), [(2, 3), (6, 1)])
def test_a_16_bit_pool_rounds_within_a_step(window, size):
    m = ModelBuilder()
    options = dict.fromkeys(["filter_height", "filter_width", "stride_h", "stride_w"], window)
    x, y = m.input((1, 6, 6, 4), **INT16), m.tensor((1, size, size, 4), **INT16)
    model = m.build(m.op("AVERAGE_POOL_2D", [x], y, padding="VALID", **options))
    check(model, "pool-as-convolution", allow=["rounding"], least_db=70)


@pytest.mark.parametrize("part", ["COMPLEX_ABS", "REAL", "IMAG"])
@pytest.mark.parametrize("samples", [20, 32, 40])
def test_an_fft_becomes_a_product(part, samples):
    m = ModelBuilder()
    lengths, spectrum = m.constant([1, 32]), m.tensor((5, 1, 17), "complex64")
    m.op("RFFT2D", [m.input((5, 1, samples)), lengths], spectrum)
    rows = m.op("RESHAPE", [spectrum, m.constant([5, 17])], m.tensor((5, 17), "complex64"))
    model = m.build(m.op(part, [rows], m.tensor((5, 17))))
    check(model, "fft-as-product", allow=["rounding"], least_db=100)


def test_int64_inputs_are_narrowed_only_if_that_is_allowed():
    m = ModelBuilder()
    ids, zero = m.input((1, 8), "int64"), m.constant(0, "int64")
    model = m.build(m.op("EQUAL", [ids, zero], m.tensor((1, 8), "bool")))
    assert repaired(model)[1] == []
    check(model, "int64-trusted", allow=["rounding"], least_db=np.inf)


def test_nodes_for_the_cpu_are_put_together():
    m = ModelBuilder()
    x, results = m.input((4, 4)), []
    for _ in range(3):
        y = m.op("TANH", [x], m.tensor((4, 4)))
        results.append(m.op("ATAN2", [y, x], m.tensor((4, 4))))
    result = qc.optimize(m.build(results))
    assert ops_of(result.model) == ["TANH"] * 3 + ["ATAN2"] * 3
    assert (result.before.partitions, result.after.partitions) == (3, 1)


def test_names_are_given_only_where_they_lack_or_clash():
    m = ModelBuilder()
    inputs = [m.input((4,), name=name) for name in ("a/b", "a_b")]
    new = check(m.build(m.op("ADD", inputs, m.tensor((4,), name=""))), "tensor-names")
    assert [t.name for t in read_model(new).subgraphs[0].tensors] == ["a/b", "a_b_1", "tensor_2"]


@pytest.mark.parametrize("has_sizes", [False, True])
def test_a_free_batch_is_fixed_only_if_a_repair_builds_it_in(has_sizes):
    m = ModelBuilder()
    free = {"shape_signature": (-1, 8)}
    weights = m.op("DEQUANTIZE", [per_channel(m, (8, 8))], m.tensor((8, 8)))
    x = m.op("FULLY_CONNECTED", [m.input((1, 8), **free), weights], m.tensor((1, 8), **free))
    if has_sizes:
        x = m.op("EXPAND_DIMS", [x, m.constant(2)], m.tensor((1, 8, 1), shape_signature=(-1, 8, 1)))
    (given,) = read_model(check(m.build(x), "float16-weights")).subgraphs[0].inputs
    assert given.shape_signature == (None if has_sizes else (-1, 8))


def test_each_repair_has_a_name_a_before_and_after_and_a_line_in_the_docs():
    repairs = builtin_repairs()
    pages = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    assert len({own.name for own in repairs}) == len(repairs)
    assert [own.name for own in repairs if "->" not in own.build.__doc__] == []
    assert [own.name for own in repairs if f"`{own.name}`" not in pages] == []
