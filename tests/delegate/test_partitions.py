"""What the delegate takes, and how it follows LiteRT's cuts and resizes."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import qcompiler as qc
from qcompiler.delegate import OpPackageInfo
from qcompiler.qhpi import OpPackage
from qcompiler.tflite.digest import constants_digest, structure_digest
from qcompiler.tflite.reader import read_model
from qcompiler.tflite.writer import write_model
from tests.support.delegate import delegated_nodes, htp, interpreter_with, invoke
from tests.support.mixed import QUANTIZED, accumulator, dense, on_the_cpu, sandwich
from tests.support.models import ModelBuilder
from tests.support.oracle import random_inputs, reference_outputs
from tests.support.plugins import BYTES, inverter, values
from tests.support.shared import ROOT


def assert_exact(model, delegate, *shapes):
    """Run at the model's own shapes, or at each of `shapes` for its first input."""
    interpreter = interpreter_with(model, delegate)
    for shape in shapes or [None]:
        inputs = random_inputs(model)
        if shape:
            inputs[0] = np.random.default_rng(1).integers(-99, 99, shape).astype(inputs[0].dtype)
        expected = reference_outputs(model, inputs, input_shapes=shape and {0: shape})
        np.testing.assert_equal(invoke(interpreter, inputs), expected)


def test_each_partition_has_its_params():
    delegate = htp()
    assert_exact(sandwich(), delegate)
    first, second = (subgraph.params for subgraph in delegate.subgraphs)
    assert first.delegate is delegate
    assert (first.nodes_to_replace, first.input_tensors, first.output_tensors) == (
        (0, 1),
        (0, 2),
        (3,),
    )
    assert second.nodes_to_replace == (3, 4)
    assert [(f.node, f.op) for f in delegate.summary.fallbacks] == [(2, "ATAN2")]


def test_stock_litert_needs_nothing_else():
    model, delegate = str(ROOT / "examples" / "shapes_int8.tflite"), htp()
    inputs = random_inputs(model)
    outputs = invoke(Interpreter(model_path=model, experimental_delegates=[delegate]), inputs)
    np.testing.assert_equal(outputs, reference_outputs(model, inputs))


@pytest.mark.parametrize(
    ("options", "nodes"),
    [
        ({"skip_ops": [9]}, [[1], [3]]),
        ({"skip_ops": ["DEQUANTIZE"]}, [[0], [3, 4]]),
        ({"skip_node_ids": [3, 4, 99]}, [[0, 1]]),
        ({"max_partitions": 1, "skip_node_ids": [0]}, [[3, 4]]),
    ],
)
def test_skips_and_limits(options, nodes):
    assert_exact(sandwich(), delegate := htp(**options))
    assert delegated_nodes(delegate) == nodes


def test_strict_reaches_the_user_with_its_message():
    with pytest.raises(RuntimeError, match=r"strict is set(.|\n)*node 2 \(ATAN2\)"):
        interpreter_with(sandwich(), htp(strict=True))


def test_resizes_back_and_forth():
    assert_exact(sandwich(), htp(), (3, 8), (1, 8), (5, 8), (3, 8))


def reshaped_by_a_shape():
    """The second partition folds the SHAPE of a tensor that lies inside the first."""
    m = ModelBuilder()
    inner = dense(m, m.input((1, 8), **QUANTIZED), 6)
    signs = on_the_cpu(m, m.op("DEQUANTIZE", [inner], m.tensor()))
    again = m.op("QUANTIZE", [signs], m.tensor(None, **QUANTIZED))
    flat = m.op("RESHAPE", [again, m.constant([-1])], m.tensor(None, **QUANTIZED))
    shape = m.op("SHAPE", [inner], m.tensor(None, "int32"))
    return m.build([m.op("RESHAPE", [flat, shape], m.tensor(None, **QUANTIZED)), shape])


def test_a_folded_shape_follows_a_resize_across_partitions():
    assert_exact(reshaped_by_a_shape(), delegate := htp(), (1, 8), (4, 8))
    assert delegate.summary.nodes_delegated == 6


def forked():
    """LiteRT starts with node 0, and so makes two partitions where the compiler makes one."""
    m = ModelBuilder()
    x, other = m.input((1, 8), **QUANTIZED), m.input((1, 4))
    left = dense(m, x, 4)
    right = m.op("QUANTIZE", [on_the_cpu(m, other)], m.tensor(None, **QUANTIZED))
    return m.build(m.op("ADD", [left, right], m.tensor(None, **QUANTIZED)))


@pytest.mark.parametrize(("limit", "nodes"), [(0, [[0], [2, 3]]), (1, [[2, 3]])])
def test_litert_may_cut_otherwise(limit, nodes):
    assert_exact(forked(), delegate := htp(max_partitions=limit))
    assert delegated_nodes(delegate) == nodes


def test_what_follows_a_dynamic_shape_stays_on_the_cpu():
    m = ModelBuilder()
    x = m.input((6,), "int32")
    unique, _ = m.op("UNIQUE", [x], [m.tensor((1,), "int32"), m.tensor(None, "int32")],
                     table="UniqueOptions", idx_out_type="INT32")  # fmt: skip
    model = m.build([m.op("ADD", [t, t], m.tensor(None, "int32")) for t in (unique, x)])
    assert_exact(model, delegate := htp())
    assert delegate.summary.fallbacks == qc.compile(model, runtime="qnn-delegate").summary.fallbacks
    assert delegated_nodes(delegate) == [[2]]


def test_a_model_whose_stored_shapes_are_only_placeholders():
    m = ModelBuilder()
    x = m.input((1, 1, 1, 2), **QUANTIZED, shape_signature=(1, -1, -1, 2))
    window = {"filter_width": 5, "filter_height": 5, "padding": "VALID"}
    model = m.build(m.op("MAX_POOL_2D", [x], m.tensor(None, **QUANTIZED), **window))
    assert_exact(model, delegate := htp(), (1, 9, 7, 2))
    assert delegated_nodes(delegate) == [[0]]


def test_a_node_that_does_not_fit_falls_back_alone_even_after_a_resize():
    def model(side):
        m = ModelBuilder()
        x = m.input((1, side, side, 32), "uint8", **BYTES)
        for op in ("RELU", "RELU6", "RELU"):
            x = m.op(op, [x], m.tensor(None, "uint8", **BYTES))
        return m.build(x)

    # It claims RELU6 and inverts instead, so the result tells who ran the node.
    whole = inverter(claims="RELU6", infer_shapes=lambda node: [node.inputs[0].shape])
    packages = [OpPackageInfo("acme", OpPackage("acme", [whole]))]
    delegate = htp(htp_vtcm_size=0.1, op_package_options=packages)
    small, large = values((1, 2, 2, 32)), values((1, 64, 64, 32))
    interpreter = interpreter_with(model(2), delegate)
    np.testing.assert_equal(invoke(interpreter, [small]), [np.maximum(~np.maximum(small, 3), 3)])
    with pytest.warns(qc.FallbackWarning, match="node 1 runs on the CPU: it needs"):
        np.testing.assert_equal(invoke(interpreter, [large]), [large.clip(3, 15)])
    with pytest.warns(qc.FallbackWarning, match="node 1 runs on the CPU: it needs"):
        assert_exact(model(64), delegate)
    assert delegated_nodes(delegate) == [[0], [2]]


def test_a_composites_operands_need_not_be_in_the_order_of_their_indices():
    m = ModelBuilder()
    body = m.subgraph()
    b, unread, a = (body.tensor((1, 4), "int32") for _ in range(3))
    body.graph.inputs = [a, unread, b]
    total, difference = (body.op(op, [a, b], body.tensor((1, 4), "int32")) for op in ("ADD", "SUB"))
    body.set_outputs([difference, total])
    x = m.input((1, 4), "int32")
    operands = [x, m.constant([[0, 0, 0, 0]]), m.constant([[5, 6, 7, 8]])]
    results = [m.tensor((1, 4), "int32") for _ in range(2)]
    details = {"name": "acme.pair", "composite_attributes": [0]}
    m.op("STABLEHLO_COMPOSITE", operands, results, decomposition_subgraph_index=1, **details)
    model = m.build(results)
    assert_exact(model, delegate := htp(), (1, 4), (3, 4))
    assert delegated_nodes(delegate) == [[0]]
    assert_exact(model, htp(skip_node_ids=[0]))


def test_a_loops_body_stays_on_the_cpu():
    m = ModelBuilder()
    test, body = m.subgraph(), m.subgraph()
    limit = test.constant([20])
    test.set_outputs(test.op("LESS", [test.input((1,), "int32"), limit], test.tensor((1,), "bool")))
    step = body.constant([3])
    body.set_outputs(body.op("ADD", [body.input((1,), "int32"), step], body.tensor((1,), "int32")))
    x = m.input((1,), "int32")
    y = m.op("WHILE", [x], m.tensor((1,), "int32"), cond_subgraph_index=1, body_subgraph_index=2)
    model = m.build(m.op("MUL", [y, x], m.tensor((1,), "int32")))
    assert_exact(model, delegate := htp())
    assert [(s.subgraph_index, s.params.nodes_to_replace) for s in delegate.subgraphs] == [
        (0, (1,))
    ]
    assert delegate.summary.fallbacks == qc.compile(model, runtime="qnn-delegate").summary.fallbacks


def test_every_signature_is_delegated():
    m = ModelBuilder()
    for seed, builder in enumerate((m, m.subgraph())):
        x = builder.input((1, 8), **QUANTIZED)
        builder.set_outputs(y := dense(builder, x, 4, seed=seed))
        builder.signature(f"s{seed}", {"x": x}, {"y": y})
    model, delegate = m.build(), htp()
    interpreter, (x,) = interpreter_with(model, delegate), random_inputs(model)
    assert [delegated_nodes(delegate, index) for index in (0, 1)] == [[[0]], [[0]]]
    for key in ("s1", "s0"):
        expected = reference_outputs(model, [x], signature=key)
        np.testing.assert_equal([interpreter.get_signature_runner(key)(x=x)["y"]], expected)


def test_a_second_delegate_takes_what_the_first_left():
    first, second = htp(skip_node_ids=[3, 4]), htp(skip_node_ids=[3])
    interpreter, inputs = interpreter_with(sandwich(), first, second), random_inputs(sandwich())
    assert (delegated_nodes(first), delegated_nodes(second)) == ([[0, 1]], [[4]])
    np.testing.assert_equal(invoke(interpreter, inputs), reference_outputs(sandwich(), inputs))


def test_one_delegate_serves_several_interpreters():
    delegate, models = htp(), [sandwich(1), accumulator(), sandwich(2)]
    interpreters = [interpreter_with(model, delegate) for model in models]
    for model, interpreter in zip(models, interpreters, strict=True):
        inputs = random_inputs(model)
        np.testing.assert_equal(invoke(interpreter, inputs), reference_outputs(model, inputs))


def test_written_records_read_back_the_same():
    m = ModelBuilder()
    m.op("CAST", [m.input((2,))], m.tensor((2,), "int32"), table=False)
    nibbles = m.constant([-8, 7, 1], "int4", scale=0.5)
    m.custom("Acme", [m.input((2,)), None, nibbles], m.tensor((2,)), {"gain": 2})
    for source in (m.build(m.graph.operators[0].outputs), ROOT / "examples" / "shapes_int8.tflite"):
        (before,) = (model := read_model(source)).subgraphs
        (after,) = read_model(write_model(model)).subgraphs
        assert structure_digest(after) == structure_digest(before)
        assert constants_digest(after) == constants_digest(before)


@pytest.mark.parametrize(("is_counted", "nodes"), [(True, [[1]]), (False, [])])
def test_a_growing_loop_has_a_fixed_shape_only_if_its_turns_are_fixed(is_counted, nodes):
    m = ModelBuilder()
    test, body = m.subgraph(), m.subgraph()
    turn, _ = test.input((1,), "int32"), test.input((1,), "int32")
    test.set_outputs(test.op("LESS", [turn, test.constant([4])], test.tensor((1,), "bool")))
    turn, items = body.input((1,), "int32"), body.input((1,), "int32")
    following = body.op("ADD", [turn, body.constant([1])], body.tensor((1,), "int32"))
    body.set_outputs(
        [following, body.op("CONCATENATION", [items, turn], body.tensor((2,), "int32"))]
    )
    x = m.input((1,), "int32")
    operands = [m.constant([0]) if is_counted else x, x]
    results = [m.tensor((1,), "int32") for _ in range(2)]
    m.op("WHILE", operands, results, cond_subgraph_index=1, body_subgraph_index=2)
    model = m.build(m.op("MUL", [results[1], results[1]], m.tensor((1,), "int32")))
    context, interpreter = (
        qc.compile(model, runtime="qnn-delegate"),
        interpreter_with(model, delegate := htp()),
    )
    assert (delegated_nodes(delegate), context.summary.nodes_delegated) == (nodes, len(nodes))
    for inputs in ([np.int32([2])], [np.int32([-1])]):
        np.testing.assert_equal(invoke(interpreter, inputs), reference_outputs(model, inputs))
        np.testing.assert_equal(context.run(inputs), reference_outputs(model, inputs))


def test_resizes_beside_litert_s_own_delegate():
    m = ModelBuilder()
    for seed, builder in enumerate((m, m.subgraph())):
        x = builder.input((1, 8), **QUANTIZED)
        real = builder.op("DEQUANTIZE", [dense(builder, x, 4, seed=seed)], builder.tensor((1, 4)))
        builder.set_outputs(y := builder.op("ABS", [real], builder.tensor((1, 4))))
        builder.signature(f"s{seed}", {"x": x}, {"y": y})
    model, delegate = m.build(), htp()
    interpreter = Interpreter(model_content=model, experimental_delegates=[delegate])
    for key, rows in [("s0", 1), ("s0", 3), ("s1", 1), ("s1", 2), ("s0", 4)]:
        x = np.arange(8 * rows, dtype=np.int8).reshape(rows, 8)
        expected = reference_outputs(model, [x], signature=key, input_shapes={0: x.shape})
        np.testing.assert_equal([interpreter.get_signature_runner(key)(x=x)["y"]], expected)
        assert [delegated_nodes(delegate, index) for index in (0, 1)] == [[[0, 1]], [[0, 1]]]


def test_threads_share_a_delegate():
    delegate, models = htp(), [sandwich(seed) for seed in range(4)]
    inputs = random_inputs(models[0])
    with ThreadPoolExecutor(4) as pool:
        outputs = [
            *pool.map(lambda model: invoke(interpreter_with(model, delegate), inputs), models)
        ]
    np.testing.assert_equal(outputs, [reference_outputs(model, inputs) for model in models])
